#include "backends/s3/settings.h"

#include "backends/remote/ops.h"
#include "backends/s3/environment.h"
#include "util/text.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEFAULT_REGION "us-east-1"
#define DNS_LABEL_MAX 63
/* The keys under .tierfs/ have to fit behind any prefix. */
#define PREFIX_MAX 768

static struct choice first_of(const struct choice *choices, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (choices[i].value && choices[i].value[0])
			return choices[i];
	return (struct choice){0};
}

static struct choice from_variable(const char *name)
{
	return (struct choice){variable(name), name};
}

static bool is_bucket_name(const char *name)
{
	for (const char *at = name; *at; at++)
		if (!isalnum((unsigned char)*at) && !strchr("._-", *at))
			return false;
	return isalnum((unsigned char)name[0]);
}

static int load_location(const char *location, struct s3_settings *out, struct problem *problem)
{
	size_t length = strcspn(location, "/");
	const char *fallback = variable("AWS_DEFAULT_BUCKET");
	char prefix[PREFIX_MAX];

	if (memchr(location, '@', length) || memchr(location, ':', length))
		return problem_set(problem, -EINVAL,
		                   "--remote takes s3://bucket/prefix; "
		                   "give the server with --endpoint, "
		                   "and keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
	if (!length && !fallback)
		return problem_set(problem, -EINVAL,
		                   "the remote names no bucket; "
		                   "write s3://bucket/prefix, or set AWS_DEFAULT_BUCKET");
	bool fits = length ? text_copy_part(out->bucket, sizeof(out->bucket), location, length)
	                   : text_copy_trimmed(out->bucket, sizeof(out->bucket), fallback);

	if (!fits || !is_bucket_name(out->bucket))
		return problem_set(problem, -EINVAL,
		                   "'%s' cannot be a bucket's name; "
		                   "use letters, digits, dots and hyphens",
		                   out->bucket);
	if (!remote_tidy_path(prefix, sizeof(prefix), location + length) ||
	    !remote_path_is_plain(prefix) || !text_is_utf8(prefix, strlen(prefix)))
		return problem_set(problem, -EINVAL,
		                   "the remote's prefix must be UTF-8 and under %d bytes, "
		                   "with no . or .. in it",
		                   PREFIX_MAX);
	text_format(out->prefix, sizeof(out->prefix), "%s%s", prefix, prefix[0] ? "/" : "");
	return 0;
}

static int load_profile(const struct remote_config *config, const struct profiles *profiles,
                        struct s3_settings *out, struct problem *problem)
{
	const struct choice choices[] = {
	        {config->profile, "--profile"},
	        from_variable("AWS_PROFILE"),
	        from_variable("AWS_DEFAULT_PROFILE"),
	};
	struct choice profile = first_of(choices, COUNT_OF(choices));

	text_copy_trimmed(out->profile, sizeof(out->profile),
	                  profile.value ? profile.value : "default");
	out->profile_option = config->profile && config->profile[0];
	if (strcmp(out->profile, "default") == 0 || profiles_have(profiles, out->profile))
		return 0;
	return problem_set(problem, -EINVAL, "there is no profile '%s' in %s or %s; check %s",
	                   out->profile, out->paths.files[PROFILE_CONFIG],
	                   out->paths.files[PROFILE_CREDENTIALS], profile.origin);
}

static int load_region(const struct remote_config *config, const struct profiles *profiles,
                       struct s3_settings *out, struct problem *problem)
{
	const struct choice choices[] = {
	        {config->region, "--region"},
	        from_variable("AWS_REGION"),
	        from_variable("AWS_DEFAULT_REGION"),
	        {profiles_get(profiles, out->profile, "region"), "the profile's region"},
	};
	struct choice region = first_of(choices, COUNT_OF(choices));

	out->region_chosen = region.value != NULL;
	if (text_copy_trimmed(out->region, sizeof(out->region),
	                      region.value ? region.value : DEFAULT_REGION) &&
	    is_region_name(out->region))
		return 0;
	return problem_set(problem, -EINVAL,
	                   "%s is '%s', which cannot be a region; write one like " DEFAULT_REGION,
	                   region.origin, out->region);
}

struct choice s3_settings_endpoint(const struct profiles *profiles, const char *profile,
                                   const char *service_variable, const char *service_setting)
{
	const char *ignore = variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
	const struct choice choices[] = {
	        from_variable(service_variable),
	        from_variable("AWS_ENDPOINT_URL"),
	        {profiles_get_service(profiles, profile, service_setting),
	         "endpoint_url in the profile's services"},
	        {profiles_get(profiles, profile, "endpoint_url"), "the profile's endpoint_url"},
	        {profiles_get(profiles, profile, service_setting), "the profile's endpoint_url"},
	};

	if (!ignore)
		ignore = profiles_get(profiles, profile, "ignore_configured_endpoint_urls");
	return is_true(ignore) ? (struct choice){0} : first_of(choices, COUNT_OF(choices));
}

static int load_endpoint(const struct remote_config *config, const struct profiles *profiles,
                         struct s3_settings *out, struct problem *problem)
{
	const struct choice choices[] = {
	        {config->endpoint, "--endpoint"},
	        s3_settings_endpoint(profiles, out->profile, "AWS_ENDPOINT_URL_S3",
	                             "s3.endpoint_url"),
	};
	struct choice url = first_of(choices, COUNT_OF(choices));
	const char *style = profiles_get(profiles, out->profile, "s3.addressing_style");

	if (!style || strcasecmp(style, "auto") == 0)
		out->addressing = ADDRESSING_AUTO;
	else if (strcasecmp(style, "path") == 0)
		out->addressing = ADDRESSING_PATH;
	else if (strcasecmp(style, "virtual") == 0)
		out->addressing = ADDRESSING_VIRTUAL;
	else
		return problem_set(
		        problem, -EINVAL,
		        "the profile's addressing_style is '%s'; use auto, path or virtual", style);
	out->custom = url.value != NULL;
	return url.value ? endpoint_parse(url.value, url.origin, &out->endpoint, problem) : 0;
}

static bool is_switched_on(const struct profiles *profiles, const char *profile, const char *name,
                           const char *setting)
{
	return is_true(variable(name) ? variable(name) : profiles_get(profiles, profile, setting));
}

static int load_variant(const struct profiles *profiles, struct s3_settings *out,
                        struct problem *problem)
{
	const char *s3_only = profiles_get(profiles, out->profile, "s3.use_dualstack_endpoint");

	out->variant = out->sts_variant = (struct aws_variant){
	        .fips = is_switched_on(profiles, out->profile, "AWS_USE_FIPS_ENDPOINT",
	                               "use_fips_endpoint"),
	        .dualstack = is_switched_on(profiles, out->profile, "AWS_USE_DUALSTACK_ENDPOINT",
	                                    "use_dualstack_endpoint")};
	if (s3_only)
		out->variant.dualstack = is_true(s3_only);
	if (out->variant.fips && !out->custom && text_starts_with(out->region, "cn-"))
		return problem_set(problem, -EINVAL,
		                   "%s has no FIPS endpoint; unset AWS_USE_FIPS_ENDPOINT and the "
		                   "profile's use_fips_endpoint",
		                   out->region);
	return 0;
}

/* Copies a value that goes into a header. False unless it is printable, with no space in it. */
static bool copy_word(char *out, size_t size, const char *text)
{
	if (!text_copy_trimmed(out, size, text ? text : ""))
		return false;
	while (isgraph((unsigned char)*out))
		out++;
	return !*out;
}

static int load_encryption(const struct remote_config *config, struct s3_settings *out,
                           struct problem *problem)
{
	static const char *const kinds[] = {"AES256", "aws:kms", "aws:kms:dsse"};

	if (!copy_word(out->sse_kms_key, sizeof(out->sse_kms_key), config->sse_kms_key))
		return problem_set(problem, -EINVAL,
		                   "--sse-kms-key takes a key's id, alias or ARN");
	bool has_key = out->sse_kms_key[0];
	const char *kind = config->sse && config->sse[0] ? config->sse : has_key ? "aws:kms" : NULL;

	for (size_t i = 0; kind && i < COUNT_OF(kinds); i++)
		if (strcasecmp(kind, kinds[i]) == 0)
			text_copy(out->sse, sizeof(out->sse), kinds[i]);
	if (kind && !out->sse[0])
		return problem_set(problem, -EINVAL,
		                   "--sse is '%s'; use AES256, aws:kms or aws:kms:dsse", kind);
	if (has_key && !text_starts_with(out->sse, "aws:kms"))
		return problem_set(problem, -EINVAL,
		                   "--sse AES256 uses no KMS key; drop it, or --sse-kms-key");
	return 0;
}

/* Servers have classes of their own, so any name passes that is not known to be unreadable. */
static int load_storage_class(const struct remote_config *config, struct s3_settings *out,
                              struct problem *problem)
{
	char *name = out->storage_class;

	if (!copy_word(name, sizeof(out->storage_class), config->storage_class))
		return problem_set(problem, -EINVAL,
		                   "--storage-class takes a name such as INTELLIGENT_TIERING");
	for (char *at = name; *at; at++)
		*at = (char)toupper((unsigned char)*at);
	if (strcmp(name, "GLACIER") == 0 || strcmp(name, "DEEP_ARCHIVE") == 0)
		return problem_set(problem, -EINVAL,
		                   "objects of --storage-class %s cannot be read; use GLACIER_IR",
		                   name);
	return 0;
}

static int load_ca_bundle(const struct profiles *profiles, struct s3_settings *out,
                          struct problem *problem)
{
	const struct choice choices[] = {
	        from_variable("AWS_CA_BUNDLE"),
	        {profiles_get(profiles, out->profile, "ca_bundle"), "the profile's ca_bundle"},
	};
	struct choice path = first_of(choices, COUNT_OF(choices));
	struct stat status;

	if (!path.value || (out->custom && !out->endpoint.secure))
		return 0;
	if (profile_paths_resolve(&out->paths, path.value, out->ca_bundle) &&
	    stat(out->ca_bundle, &status) == 0 && !S_ISDIR(status.st_mode) &&
	    access(out->ca_bundle, R_OK) == 0)
		return 0;
	return problem_set(problem, -EINVAL,
	                   "%s is '%s', which is not a file that can be read; "
	                   "name a file of PEM certificates",
	                   path.origin, path.value);
}

int s3_settings_load(const char *location, const struct remote_config *config,
                     struct s3_settings *out, struct problem *problem)
{
	struct profiles profiles = {0};

	*out = (struct s3_settings){.anonymous = config->anonymous};
	profile_paths_init(&out->paths);
	int err = load_location(location, out, problem);

	if (!err)
		err = profiles_load(&out->paths, &profiles, problem);
	if (!err)
		err = load_profile(config, &profiles, out, problem);
	if (!err)
		err = load_region(config, &profiles, out, problem);
	if (!err)
		err = load_endpoint(config, &profiles, out, problem);
	if (!err)
		err = load_ca_bundle(&profiles, out, problem);
	if (!err)
		err = load_variant(&profiles, out, problem);
	if (!err)
		err = load_encryption(config, out, problem);
	if (!err)
		err = load_storage_class(config, out, problem);
	profiles_free(&profiles);
	return err;
}

/* Whether the bucket can be part of a host name. A dot would not match a wildcard certificate. */
static bool is_dns_label(const char *bucket)
{
	size_t length = strlen(bucket);

	return length <= DNS_LABEL_MAX &&
	       strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-") == length;
}

static bool wants_bucket_in_name(const struct s3_settings *settings)
{
	/* These services refuse path-style addresses. */
	static const char *const domains[] = {".aliyuncs.com", ".myqcloud.com", ".cwobject.com"};
	char dotted[ENDPOINT_HOST_SIZE + 1];
	bool wanted = !settings->custom;

	if (settings->addressing != ADDRESSING_AUTO)
		return settings->addressing == ADDRESSING_VIRTUAL;
	text_format(dotted, sizeof(dotted), ".%s", settings->endpoint.name);
	for (size_t i = 0; i < COUNT_OF(domains); i++)
		wanted |= text_ends_with(dotted, domains[i]);
	return wanted && is_dns_label(settings->bucket);
}

void s3_settings_address(const struct s3_settings *settings, const char *region,
                         struct endpoint *out, bool *bucket_in_name)
{
	struct endpoint server = settings->endpoint;

	if (!settings->custom)
		endpoint_of_s3(region, settings->variant, &server);
	*out = server;
	*bucket_in_name = wants_bucket_in_name(settings);
	if (*bucket_in_name)
		text_format(out->name, sizeof(out->name), "%s.%s", settings->bucket, server.name);
}
