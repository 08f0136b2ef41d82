/* From the options to a first reply, and the one line that a user sees when that fails. */
#include "backends/open.h"
#include "backends/s3/multipart.h"
#include "tests/backends/rig.h"
#include "util/log.h"

static const char *probe_problem(struct remote_config config, int error)
{
	struct rig *rig = rig_open(config);

	assert_error(remote_probe(rig->remote, &rig->call), error);
	assert_that(!strchr(rig->call.problem.text, '\n'));
	assert_that(!strstr(rig->call.problem.text, TEST_SECRET_KEY));
	return rig->call.problem.text;
}

static const char *open_problem(struct remote_config config)
{
	struct problem *problem = test_alloc(sizeof(*problem));
	struct remote *remote;

	assert_error(remote_open(&config, &remote, problem), EINVAL);
	return problem->text;
}

/* Opening makes no request, so these may name servers that do not exist. */
static const char *address_of(struct remote_config config)
{
	struct s3_settings *settings = test_alloc(sizeof(*settings));
	struct endpoint server;
	bool bucket_in_name;

	assert_ok(s3_settings_load(config.url + strlen("s3://"), &config, settings, NULL));
	s3_settings_address(settings, settings->region, &server, &bucket_in_name);
	return strf("%s%s%s%s", endpoint_scheme(&server), server.name, server.port, server.path);
}

Test(connecting, urls_have_one_spelling)
{
	static const char *const urls[][2] = {
	        {"s3://b", "s3://b"},
	        {"S3://b//x//y/", "s3://b/x/y"},
	        {"s3://", "s3://fallback"},
	        {"s3:///x", "s3://fallback/x"},
	        {"file:///a//b/", "file:///a/b"},
	        {"file://localhost/a", "file:///a"},
	};

	set_variable("AWS_DEFAULT_BUCKET", "fallback");
	for (size_t i = 0; i < COUNT_OF(urls); i++) {
		struct rig *rig = rig_open((struct remote_config){.url = urls[i][0]});

		assert_text(remote_url(rig->remote), urls[i][1]);
		remote_close(rig->remote);
	}
	assert_equal(remote_key_room(rig_open((struct remote_config){.url = "s3://b/kv"})->remote),
	             REMOTE_KEY_MAX - 3);
}

Test(connecting, a_bad_configuration_names_its_fix)
{
	static const struct {
		struct remote_config config;
		const char *words;
	} cases[] = {
	        {{.url = "bucket/kv"}, "s3://bucket/prefix"},
	        {{.url = "https://host/bucket"}, "--endpoint"},
	        {{.url = "/shared/kv"}, "file:///shared/kv"},
	        {{.url = "file://shared/kv"}, "file:///shared/kv"},
	        {{.url = "s3://"}, "AWS_DEFAULT_BUCKET"},
	        {{.url = "s3://a b"}, "bucket's name"},
	        {{.url = "s3://b/../x"}, "prefix"},
	        {{.url = "s3://key:hunter2@b"}, "AWS_ACCESS_KEY_ID"},
	        {{.url = "s3://key:hunter2/x@b"}, "AWS_ACCESS_KEY_ID"},
	        {{.url = "s3://b", .endpoint = "http://key:hunter2@host"}, "AWS_ACCESS_KEY_ID"},
	        {{.url = "s3://b", .endpoint = "host:9000"}, "https://"},
	        {{.url = "s3://b", .endpoint = "http://host:port"}, "--endpoint"},
	        {{.url = "s3://b", .region = "x.example/"}, "--region"},
	        {{.url = "s3://b", .profile = "nobody"}, "--profile"},
	        {{.url = "s3://b", .sse = "yes"}, "aws:kms"},
	        {{.url = "s3://b", .sse = "AES256", .sse_kms_key = "k"}, "--sse-kms-key"},
	        {{.url = "s3://b", .sse_kms_key = "a\nb"}, "--sse-kms-key"},
	        {{.url = "s3://b", .storage_class = "glacier"}, "GLACIER_IR"},
	        {{.url = "s3://b", .part_size = MIB}, "--part-size"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		const char *problem = open_problem(cases[i].config);

		assert_contains(problem, cases[i].words);
		assert_that(!strstr(problem, "hunter2"));
	}
	set_variable("AWS_CA_BUNDLE", scratch_path("absent.pem"));
	assert_contains(open_problem((struct remote_config){.url = "s3://b"}), "AWS_CA_BUNDLE");
}

Test(connecting, addresses_on_aws)
{
	assert_text(address_of((struct remote_config){"s3://b", .region = "eu-west-1"}),
	            "https://b.s3.eu-west-1.amazonaws.com");
	assert_text(address_of((struct remote_config){"s3://b.c", .region = "cn-north-1"}),
	            "https://s3.cn-north-1.amazonaws.com.cn");
	set_variable("AWS_USE_FIPS_ENDPOINT", "true");
	assert_text(address_of((struct remote_config){"s3://b", .region = "us-east-2"}),
	            "https://b.s3-fips.us-east-2.amazonaws.com");
	set_variable("AWS_CONFIG_FILE", scratch_path("config"));
	write_text(scratch_path("config"), "[default]\nuse_dualstack_endpoint = true\n");
	assert_text(address_of((struct remote_config){"s3://b", .region = "us-east-2"}),
	            "https://b.s3-fips.dualstack.us-east-2.amazonaws.com");
}

Test(connecting, the_endpoint_and_the_region_follow_the_order_of_the_aws_cli)
{
	struct remote_config config = {.url = "s3://b"};
	const char *path = scratch_path("config");

	set_variable("AWS_CONFIG_FILE", path);
	set_variable("AWS_REGION", NULL);
	write_text(path, "[default]\nregion = from-file\nendpoint_url = http://profile\n"
	                 "dynamodb =\n  endpoint_url = http://other\n");
	assert_text(address_of(config), "http://profile");
	write_text(path,
	           strf("%sservices = s\n[services s]\ns3 =\n  endpoint_url = http://service\n",
	                read_text(path)));
	assert_text(address_of(config), "http://service");
	set_variable("AWS_ENDPOINT_URL", "HTTP://General:80/");
	assert_text(address_of(config), "http://general");
	set_variable("AWS_ENDPOINT_URL_S3", "https://[::1]:9000/base/");
	assert_text(address_of(config), "https://[::1]:9000/base");
	set_variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true");
	assert_text(address_of(config), "https://b.s3.from-file.amazonaws.com");
	set_variable("AWS_DEFAULT_REGION", "second");
	assert_text(address_of(config), "https://b.s3.second.amazonaws.com");
	set_variable("AWS_REGION", "first");
	assert_text(address_of(config), "https://b.s3.first.amazonaws.com");
	config.endpoint = "http://option";
	assert_text(address_of(config), "http://option");
}

Test(connecting, parts_grow_to_fit_ten_thousand)
{
	assert_equal(s3_part_size(GIB, 8 * MIB), 8 * MIB);
	assert_equal(s3_part_size(GIB, 5 * MIB), 6 * MIB);
	assert_equal(s3_part_size(8 * MIB * 10000, 8 * MIB), 8 * MIB);
	assert_equal(s3_part_size(8 * MIB * 10000 + 1, 8 * MIB), 10 * MIB);
	assert_equal(s3_part_size(5 * GIB * 10000, 8 * MIB), 5 * GIB);
}

Test(connecting, wrong_or_missing_keys)
{
	struct test_bucket *bucket = test_bucket_create_on("minio");
	struct remote_config config = {.url = bucket->url, .endpoint = bucket->endpoint};

	/* MinIO loads its users in the background, and cannot judge a key until then. */
	set_variable("AWS_ACCESS_KEY_ID", "wrong");
	struct rig *stranger = rig_open(config);

	wait_until(remote_probe(stranger->remote, &stranger->call) != -EAGAIN);
	set_variable("AWS_ACCESS_KEY_ID", TEST_ACCESS_KEY);
	set_variable("AWS_SESSION_TOKEN", "made-up");
	assert_contains(probe_problem(config, EACCES), "AWS_SESSION_TOKEN");
	set_variable("AWS_SESSION_TOKEN", NULL);
	set_variable("AWS_SECRET_ACCESS_KEY", "wrong");
	assert_contains(probe_problem(config, EACCES), "the secret key is wrong");
	set_variable("AWS_ACCESS_KEY_ID", "wrong");
	assert_contains(probe_problem(config, EACCES), "the access key is unknown");
	set_variable("AWS_ACCESS_KEY_ID", NULL);
	assert_contains(probe_problem(config, EACCES), "AWS_ACCESS_KEY_ID is not");
	set_variable("AWS_SECRET_ACCESS_KEY", NULL);
	assert_contains(probe_problem(config, EACCES), "no credentials were found");
	config.anonymous = true;
	assert_contains(probe_problem(config, EACCES), "drop --anonymous");
}

Test(connecting, a_reply_that_quotes_a_secret_is_not_repeated)
{
	struct rig *rig = rig_on_mock();

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = 403,
	             .body = "<Error><Code>No</Code><Message>" TEST_SECRET_KEY
	                     "</Message></Error>");
	assert_contains(probe_problem(rig->config, EACCES), "s3:ListBucket");
}

Test(connecting, a_wrong_region_is_corrected_or_named)
{
	struct test_bucket *bucket = test_bucket_create_on("garage");
	struct remote_config config = {bucket->url, bucket->endpoint, .region = "mars-1"};
	struct rig *mock = rig_on_mock();

	test_bucket_put_text(bucket, "f", "text");
	assert_text(get_text(rig_open(config), "f"), "text");
	assert_ok(try_head(rig_open(config), "f"));
	proxy_inject(mock->proxy, .kind = FAULT_REPLY, .status = 400,
	             .body = S3_ERROR("AuthorizationHeaderMalformed"));
	assert_contains(probe_problem(mock->config, EACCES), "check --region");
}

Test(connecting, a_proxy_that_captures_the_endpoint_is_warned_of)
{
	struct proxy *server = proxy_start(0), *proxy = proxy_start(0);
	struct remote_config config = {.url = "s3://b", .endpoint = proxy_endpoint(server)};
	struct problem warning;

	set_variable("http_proxy", proxy_endpoint(proxy));
	set_variable("no_proxy", "example.org, 127.0.0.1");
	assert_that(!strstr(probe_problem(config, EAGAIN), "proxy"));
	assert_equal(log_last_problem(&warning), 0);
	assert_equal(proxy_count(proxy, NULL, NULL), 0);
	set_variable("no_proxy", "example.org");
	assert_contains(probe_problem(config, EAGAIN), "through the proxy in http_proxy");
	assert_that(log_last_problem(&warning) && proxy_count(proxy, NULL, NULL));
	assert_contains(warning.text, "no_proxy");
	set_variable("http_proxy", strf("wrong://user:hunter2@127.0.0.1:%d", proxy_port(proxy)));
	assert_that(!strstr(probe_problem(config, EAGAIN), "hunter2"));
}

/* The mock stands in as an HTTP proxy, so that the name needs no resolver. */
Test(connecting, the_virtual_hosted_style_puts_the_bucket_in_the_name)
{
	struct proxy *mock = proxy_start(0);
	const char *host = strf("localhost:%d", proxy_port(mock));
	struct proxy_request request;

	set_variable("http_proxy", proxy_endpoint(mock));
	set_variable("AWS_CONFIG_FILE", scratch_path("config"));
	write_text(scratch_path("config"), "[default]\ns3 =\n\taddressing_style = virtual\n");
	struct rig *rig = rig_open(
	        (struct remote_config){.url = "s3://b/kv", .endpoint = strf("http://%s", host)});

	proxy_inject(mock, .kind = FAULT_REPLY, .status = 200, .headers = "ETag: \"e\"\r\n");
	put_text(rig, "a b", "x");
	assert_that(proxy_logged(mock, 0, &request));
	assert_text(request.target, strf("http://b.%s/kv/a%%20b", host));
	assert_contains(request.headers, strf(": b.%s\r\n", host));
}

/* Returns the port of a MinIO that has a certificate of its own, and a bucket named "bucket". */
static int start_minio_with_tls(const char *certificates)
{
	int port = free_port();

	if (!find_program("minio") || !find_program("openssl"))
		test_skip("minio and openssl are needed");
	succeeds(run_program("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
	                     "ec_paramgen_curve:prime256v1", "-nodes", "-subj", "/CN=test",
	                     "-addext", "subjectAltName=IP:127.0.0.1", "-keyout",
	                     strf("%s/private.key", certificates), "-out",
	                     strf("%s/public.crt", certificates)));
	scratch_folder("data/bucket");
	process_start(&(struct command){
	        .words =
	                WORDS("minio", "server", "--quiet", "--address", strf("127.0.0.1:%d", port),
	                      "--certs-dir", certificates, scratch_path("data")),
	        .environment =
	                WORDS(strf("MINIO_ROOT_USER=%s", TEST_ACCESS_KEY),
	                      strf("MINIO_ROOT_PASSWORD=%s", TEST_SECRET_KEY), "MINIO_UPDATE=off",
	                      "MINIO_BROWSER=off", "MINIO_CALLHOME_ENABLE=off"),
	});
	return port;
}

Test(connecting, tls_is_verified)
{
	const char *certificates = scratch_folder("certificates");
	int port = start_minio_with_tls(certificates);
	struct remote_config config = {"s3://bucket",
	                               .endpoint = strf("https://127.0.0.1:%d", port)};

	set_variable("AWS_CA_BUNDLE", strf("%s/public.crt", certificates));
	struct rig *rig = rig_open(config);

	/* MinIO answers other requests a moment before it can store anything. */
	wait_until(try_put_text(rig, "f", "x") == 0);
	call_succeeds(rig, remote_probe(rig->remote, &rig->call));
	put_sample(rig, "f", 1, PUTS_IN_PARTS);
	assert_ok(get_sample(rig->remote, &rig->call, "f", NULL, 1, 0, PUTS_IN_PARTS));

	config.endpoint = strf("https://localhost:%d", port);
	assert_contains(probe_problem(config, EACCES), "check the host name");
	config.endpoint = strf("http://127.0.0.1:%d", port);
	assert_contains(probe_problem(config, EINVAL), "with https://");
	config = rig->config;
	set_variable("AWS_CA_BUNDLE", strf("%s/private.key", certificates));
	assert_contains(probe_problem(config, EACCES), "PEM certificates");
	set_variable("AWS_CA_BUNDLE", NULL);
	assert_contains(probe_problem(config, EACCES), "set AWS_CA_BUNDLE");

	config.endpoint = strf("https://127.0.0.1:%d", test_bucket_create_on("minio")->port);
	assert_contains(probe_problem(config, EINVAL), "with http://");
}
