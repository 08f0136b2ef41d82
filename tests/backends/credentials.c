/* The sources of credentials. Every server among them is one mock on loopback. */
#include "backends/s3/credentials.h"

#include "tests/backends/rig.h"

#include <sys/stat.h>
#include <time.h>

#define PAIR(key) "aws_access_key_id = " key "\naws_secret_access_key = secret\n"
#define ROLES "/latest/meta-data/iam/security-credentials/"

static struct proxy *mock;

static void start_with_nothing(void)
{
	keep_log_aside();
	mock = proxy_start(0);
	set_variable("AWS_ACCESS_KEY_ID", NULL);
	set_variable("AWS_SECRET_ACCESS_KEY", NULL);
	set_variable("AWS_CONFIG_FILE", scratch_path("config"));
	set_variable("AWS_SHARED_CREDENTIALS_FILE", scratch_path("credentials"));
	set_variable("AWS_ENDPOINT_URL_STS", strf("%s/sts", proxy_endpoint(mock)));
	set_variable("AWS_EC2_METADATA_SERVICE_ENDPOINT", proxy_endpoint(mock));
}

/* The credentials of a remote, without the remote: nothing here can send to S3. */
struct finder {
	struct s3_settings settings;
	struct remote_meter meter;
	struct credentials credentials;
	struct keys keys;
	struct problem problem;
};

static struct finder *finder_new(struct remote_config config)
{
	struct finder *finder = test_alloc(sizeof(*finder));
	struct http_pool *pool = NULL;

	assert_ok(s3_settings_load("bucket", &config, &finder->settings, &finder->problem));
	assert_ok(http_pool_new(NULL, &pool));
	meter_init(&finder->meter);
	credentials_init(&finder->credentials, &finder->settings, pool, &finder->meter);
	return finder;
}

static int try_find(struct finder *finder)
{
	return credentials_get(&finder->credentials, NULL, &finder->keys, &finder->problem);
}

static const char *find(struct finder *finder)
{
	assert_that(try_find(finder) == 0, "%s", finder->problem.text);
	return strf("%s from %s", finder->keys.access, credentials_source(&finder->credentials));
}

static const char *found(void)
{
	return find(finder_new((struct remote_config){0}));
}

static const char *refusal(void)
{
	struct finder *finder = finder_new((struct remote_config){0});

	assert_error(try_find(finder), EACCES);
	return finder->problem.text;
}

static const char *keys_json(const char *access, int64_t life)
{
	time_t expiry = (time_t)((clock_wall() + life) / SECOND);
	char text[32];

	assert_that(strftime(text, sizeof(text), "%FT%T+00:00", gmtime(&expiry)));
	return strf("{\"Version\": 1, \"AccessKeyId\": \"%s\", \"SecretAccessKey\": \"secret\", "
	            "\"Token\": \"token\", \"Expiration\": \"%s\"}",
	            access, text);
}

static void serve(const char *target, const char *header, const char *body)
{
	proxy_inject(mock, .kind = FAULT_REPLY, .target = target, .header = header, .status = 200,
	             .body = body);
}

static void offer_instance_role(void)
{
	serve("/latest/api/token", "x-aws-ec2-metadata-token-ttl-seconds", "ticket");
	serve(ROLES "worker", "x-aws-ec2-metadata-token: ticket",
	      keys_json("INSTANCE", 3600 * SECOND));
	serve(ROLES, "x-aws-ec2-metadata-token: ticket", "worker\n");
	set_variable("AWS_EC2_METADATA_DISABLED", NULL);
}

static void offer_container(void)
{
	set_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI",
	             strf("%s/agent?id=1", proxy_endpoint(mock)));
}

static const char *script(const char *text)
{
	const char *path = scratch_path("get keys");

	write_text(path, strf("#!/bin/sh\n%s\n", text));
	assert_sys(chmod(path, 0700));
	return path;
}

Test(credentials, each_source_beats_those_after_it)
{
	start_with_nothing();
	assert_contains(refusal(), "no credentials were found");
	assert_equal(proxy_count(mock, NULL, NULL), 0);
	offer_instance_role();
	assert_text(found(), "INSTANCE from instance metadata");

	offer_container();
	write_text(scratch_path("pass"), "word\n");
	set_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", scratch_path("pass"));
	serve("/agent?id=1", "authorization: word\r\n", keys_json("CONTAINER", 3600 * SECOND));
	assert_text(found(), "CONTAINER from container");

	write_text(scratch_path("config"), "[default]\n" PAIR("CONFIG"));
	assert_text(found(), "CONFIG from profile");
	write_text(scratch_path("config"),
	           strf("[default]\n" PAIR("CONFIG") "credential_process = \"%s\" '%s' # why\n",
	                script("echo \"$1$2\""), keys_json("PROCESS", 3600 * SECOND)));
	assert_text(found(), "PROCESS from credential_process");
	write_text(scratch_path("credentials"),
	           "[default]\n" PAIR("FILE") "[named]\n" PAIR("NAMED"));
	assert_text(found(), "FILE from profile");
	set_variable("AWS_PROFILE", "named");
	assert_text(found(), "NAMED from profile");

	set_variable("AWS_WEB_IDENTITY_TOKEN_FILE", scratch_path("pass"));
	set_variable("AWS_ROLE_ARN", "arn:aws:iam::1:role/r");
	serve("/sts/", NULL,
	      "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
	      "<AccessKeyId>WEB</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
	      "<SessionToken>t</SessionToken><Expiration>2070-01-01T00:00:00Z</Expiration>"
	      "</Credentials></AssumeRoleWithWebIdentityResult></"
	      "AssumeRoleWithWebIdentityResponse>");
	assert_text(found(), "WEB from web identity");

	set_variable("S3_ACCESS_KEY_ID", "INTERN");
	set_variable("S3_SECRET_ACCESS_KEY_ID", "secret");
	assert_text(found(), "INTERN from environment");
	set_variable("AWS_ACCESS_KEY_ID", " ENV\n");
	set_variable("AWS_SECRET_ACCESS_KEY", "secret");
	assert_text(found(), "ENV from environment");
	assert_text(find(finder_new((struct remote_config){.profile = "named"})),
	            "NAMED from profile");
	assert_text(find(finder_new((struct remote_config){.anonymous = true})), " from anonymous");
}

Test(credentials, the_instance_is_never_asked_with_a_custom_endpoint)
{
	start_with_nothing();
	offer_instance_role();
	set_variable("AWS_ENDPOINT_URL", proxy_endpoint(mock));
	assert_contains(refusal(), "no credentials were found");
	assert_equal(proxy_count(mock, NULL, NULL), 0);
}

/* A finder only reads these names, and asks nobody but the mock. */
Test(credentials, the_instances_role_is_for_the_hosts_of_s3_itself)
{
	const char *const own[] = {"https://s3-fips.dualstack.us-gov-west-1.amazonaws.com",
	                           "https://bucket.vpce-1a-2b.s3.eu-west-1.vpce.amazonaws.com"};
	const char *const others[] = {"http://s3.eu-west-1.amazonaws.com",
	                              "https://s3-1.eu-west-1.elb.amazonaws.com",
	                              "https://s3.amazonaws.com.example"};

	start_with_nothing();
	offer_instance_role();
	for (size_t i = 0; i < COUNT_OF(others); i++)
		assert_error(try_find(finder_new((struct remote_config){.endpoint = others[i]})),
		             EACCES);
	assert_equal(proxy_count(mock, NULL, NULL), 0);
	for (size_t i = 0; i < COUNT_OF(own); i++)
		assert_text(find(finder_new((struct remote_config){.endpoint = own[i]})),
		            "INSTANCE from instance metadata");
}

Test(credentials, a_containers_token_goes_only_to_its_agent)
{
	start_with_nothing();
	set_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI",
	             strf("http://other.localhost:%d/", proxy_port(mock)));
	assert_contains(refusal(), "over plain HTTP");
	assert_equal(proxy_count(mock, NULL, NULL), 0);
}

Test(credentials, files_as_people_save_them)
{
	const char *texts[] = {
	        "\xef\xbb\xbf[default]\r\naws_access_key_id=KEY\r\naws_secret_access_key=a/b+c=",
	        "[default]\raws_access_key_id=KEY\raws_secret_access_key=a/b+c=\r",
	        "# note\n [ Default ] ; note\n\n  AWS_ACCESS_KEY_ID\t= \"KEY\" # note\n"
	        "aws_session_token =\n    Aws_Secret_Access_Key = 'a/b+c='  \n",
	        "[profile default]\naws_access_key_id: KEY\naws_secret_access_key : a/b+c=\n",
	        "[default]\n" PAIR("OLD") "[other]\n" PAIR(
	                "OTHER") "[default]\n"
	                         "aws_access_key_id = KEY\xc2\xa0\naws_secret_access_key = a/b+c= "
	                         "; note\n",
	};

	start_with_nothing();
	for (size_t i = 0; i < COUNT_OF(texts); i++) {
		write_text(scratch_path("credentials"), texts[i]);
		struct finder *finder = finder_new((struct remote_config){0});

		assert_text(find(finder), "KEY from profile");
		assert_text(finder->keys.secret, "a/b+c=");
		assert_text(finder->keys.token, "");
	}
}

Test(credentials, a_source_that_is_broken_ends_the_search_and_says_why)
{
	start_with_nothing();
	offer_instance_role();
	const char *cases[][2] = {
	        {"aws_access_key_id = KEY", "lacks aws_secret_access_key"},
	        {"sso_session = work", "export-credentials"},
	        {"sso_account_id = 1\n" PAIR("KEY"), "uses SSO"},
	        {"login_session = arn:aws:iam::1:user/u\n" PAIR("KEY"), "uses aws login"},
	        {"web_identity_token_file = /token", "role_arn"},
	        {"role_arn = a\nsource_profile = default", "source_profile"},
	        {"role_arn = a\nweb_identity_token_file = /nonexistent/token",
	         "/nonexistent/token"},
	        {"credential_process = /nonexistent/program", "cannot run /nonexistent/program"},
	        {"credential_process = echo 'hunter2", "quotes"},
	        {"credential_process = echo hunter2", "not JSON"},
	        {"credential_process = yes hunter2", "far too much"},
	        {strf("credential_process = '%s'", script("echo hunter2 >&2; exit 3")), "by hand"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		write_text(scratch_path("config"), strf("[default]\n%s\n", cases[i][0]));
		const char *problem = refusal();

		assert_contains(problem, cases[i][1]);
		assert_that(!strstr(problem, "hunter2"));
	}
	assert_equal(proxy_count(mock, NULL, NULL), 0);
}

Test(credentials, a_process_that_hangs_can_be_given_up_on)
{
	start_with_nothing();
	write_text(scratch_path("config"), "[default]\ncredential_process = sleep 1000\n");
	struct finder *finder = finder_new((struct remote_config){0});
	const struct cancel cancel = {.deadline = clock_now() + 100 * MILLISECOND};

	assert_error(credentials_get(&finder->credentials, &cancel, &finder->keys, NULL),
	             ETIMEDOUT);
}

Test(credentials, keys_are_renewed_before_they_expire_and_outlast_a_failed_renewal)
{
	start_with_nothing();
	offer_container();
	serve("/agent", NULL, keys_json("FIRST", 3600 * SECOND));
	struct finder *finder = finder_new((struct remote_config){0});

	assert_text(find(finder), "FIRST from container");
	proxy_heal(mock);
	serve("/agent", NULL, keys_json("SECOND", 7200 * SECOND));
	meter_saw_clock(&finder->meter, clock_wall() + 2000 * SECOND);
	assert_text(find(finder), "FIRST from container");
	meter_saw_clock(&finder->meter, clock_wall() + 3000 * SECOND);
	assert_text(find(finder), "SECOND from container");

	proxy_heal(mock);
	proxy_inject(mock, .kind = FAULT_REPLY, .status = 500);
	meter_saw_clock(&finder->meter, clock_wall() + 7000 * SECOND);
	for (int i = 0; i < 10; i++)
		assert_text(find(finder), "SECOND from container");
	assert_equal(proxy_count(mock, NULL, NULL), 3);
	meter_saw_clock(&finder->meter, clock_wall() + 8000 * SECOND);
	assert_error(try_find(finder), EAGAIN);
}

Test(credentials, keys_that_the_remote_refuses_are_looked_up_again)
{
	start_with_nothing();
	write_text(scratch_path("credentials"), "[default]\n" PAIR("OLD"));
	struct rig *rig = rig_on_mock();
	struct fault accept = {FAULT_REPLY, .header = "Credential=OLD/", .times = 1, .status = 200,
	                       .headers = "ETag: e\r\n"};

	assert_text(remote_credentials_source(rig->remote), "none");
	proxy_add(rig->proxy, &accept);
	put_text(rig, "f", "x");
	assert_text(remote_credentials_source(rig->remote), "profile");
	write_text(scratch_path("credentials"), "[default]\n" PAIR("NEW"));
	accept.header = "Credential=NEW/";
	proxy_add(rig->proxy, &accept);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = 400,
	             .body = S3_ERROR("ExpiredToken"));
	put_text(rig, "f", "x");
}

Test(credentials, a_role_is_assumed_at_a_real_sts)
{
	struct test_bucket *bucket = test_bucket_create_on("minio");

	start_with_nothing();
	set_variable("AWS_ENDPOINT_URL_STS", bucket->endpoint);
	write_text(scratch_path("config"),
	           "[default]\nrole_arn = arn:aws:iam::1:role/r\nsource_profile = base\n"
	           "[profile base]\naws_access_key_id = " TEST_ACCESS_KEY "\n"
	           "aws_secret_access_key = " TEST_SECRET_KEY "\n");
	struct rig *rig = rig_on_bucket(bucket);

	/* MinIO's STS starts later than its storage. */
	wait_until(try_put_text(rig, "f", "text") == 0);
	assert_text(get_text(rig, "f"), "text");
	assert_text(remote_credentials_source(rig->remote), "assumed role");
}
