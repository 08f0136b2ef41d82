/* The order of the sources, and those that need nothing but the environment and the profiles. */
#include "backends/s3/providers.h"

#include "backends/s3/environment.h"
#include "util/text.h"

#include <jansson.h>
#include <string.h>
#include <strings.h>

#define ROLE_CHAIN_MAX 8

static bool copy_key(char *out, size_t size, const char *text)
{
	if (!text_copy_trimmed(out, size, text ? text : ""))
		return false;
	for (; *out; out++)
		if ((unsigned char)*out < ' ' || *out == '\x7f')
			return false;
	return true;
}

int keys_fill(const struct key_search *search, const char *source, const struct key_texts *texts,
              struct keys *out)
{
	bool expires = texts->expiry && texts->expiry[0];

	*out = (struct keys){.source = source, .expires = expires ? reply_time(texts->expiry) : 0};
	if (!copy_key(out->access, sizeof(out->access), texts->access) ||
	    !copy_key(out->secret, sizeof(out->secret), texts->secret) ||
	    !copy_key(out->token, sizeof(out->token), texts->token))
		return problem_set(search->problem, -EACCES,
		                   "the credentials (%s) have a line break in them "
		                   "or are far too long; copy them again",
		                   source);
	if (!out->access[0] || !out->secret[0])
		return problem_set(search->problem, -EACCES,
		                   "the credentials (%s) lack the %s; give both it and the %s",
		                   source, out->access[0] ? "secret key" : "access key",
		                   out->access[0] ? "access key" : "secret key");
	if (expires && !out->expires)
		return problem_set(search->problem, -EACCES,
		                   "the credentials (%s) have an Expiration "
		                   "that is not a time like 2030-01-31T12:00:00Z",
		                   source);
	return 0;
}

int keys_from_json(const struct key_search *search, const char *source, const struct buffer *json,
                   struct keys *out)
{
	json_t *root = json_loadb(buffer_text(json), json->length, 0, NULL);
	const json_t *version = json_object_get(root, "Version");
	const char *token = json_string_value(json_object_get(root, "SessionToken"));
	const struct key_texts texts = {
	        json_string_value(json_object_get(root, "AccessKeyId")),
	        json_string_value(json_object_get(root, "SecretAccessKey")),
	        token ? token : json_string_value(json_object_get(root, "Token")),
	        json_string_value(json_object_get(root, "Expiration")),
	};
	int err;

	/* The parser's own message would quote the text, secrets and all. */
	if (!json_is_object(root) || (version && json_integer_value(version) != 1))
		err = problem_set(search->problem, -EACCES,
		                  "the credentials (%s) are not JSON of Version 1, "
		                  "with AccessKeyId and SecretAccessKey",
		                  source);
	else
		err = keys_fill(search, source, &texts, out);
	json_decref(root);
	return err;
}

static const char *either(const char *first, const char *second)
{
	return first ? first : second;
}

static int keys_from_environment(const struct key_search *search, struct keys *out)
{
	static const struct {
		const char *access, *secret;
	} pairs[] = {
	        {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"},
	        {"S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY_ID"}, /* what InternLM jobs set */
	};
	const char *token = either(variable("AWS_SESSION_TOKEN"), variable("AWS_SECURITY_TOKEN"));

	for (size_t i = 0; i < COUNT_OF(pairs); i++) {
		struct key_texts texts = {variable(pairs[i].access), variable(pairs[i].secret),
		                          i == 0 ? token : NULL, NULL};

		if (texts.access && texts.secret)
			return keys_fill(search, "environment", &texts, out);
		/* Other programs use S3_ACCESS_KEY_ID too, with a secret by another name. */
		if (i == 0 && (texts.access || texts.secret))
			return problem_set(search->problem, -EACCES,
			                   "%s is set but %s is not; set both, or neither",
			                   texts.access ? pairs[i].access : pairs[i].secret,
			                   texts.access ? pairs[i].secret : pairs[i].access);
	}
	return -ENOENT;
}

static int keys_from_file(const struct key_search *search, const struct profiles *profiles,
                          enum profile_file file, const char *profile, struct keys *out)
{
	const struct key_texts texts = {
	        profiles_get_from(profiles, file, profile, "aws_access_key_id"),
	        profiles_get_from(profiles, file, profile, "aws_secret_access_key"),
	        either(profiles_get_from(profiles, file, profile, "aws_session_token"),
	               profiles_get_from(profiles, file, profile, "aws_security_token")),
	        NULL,
	};

	if (!texts.access && !texts.secret)
		return -ENOENT;
	if (!texts.access || !texts.secret)
		return problem_set(search->problem, -EACCES, "profile '%s' in %s lacks %s; add it",
		                   profile, search->settings->paths.files[file],
		                   texts.access ? "aws_secret_access_key" : "aws_access_key_id");
	return keys_fill(search, "profile", &texts, out);
}

static struct choice sts_endpoint(const struct key_search *search, const struct profiles *profiles)
{
	return s3_settings_endpoint(profiles, search->settings->profile, "AWS_ENDPOINT_URL_STS",
	                            "sts.endpoint_url");
}

static struct role role_of(const struct key_search *search, const struct profiles *profiles,
                           const char *profile)
{
	return (struct role){
	        .arn = profiles_get(profiles, profile, "role_arn"),
	        .session_name = profiles_get(profiles, profile, "role_session_name"),
	        .external_id = profiles_get(profiles, profile, "external_id"),
	        .duration = profiles_get(profiles, profile, "duration_seconds"),
	        .endpoint = sts_endpoint(search, profiles),
	};
}

/* With `variables`, each of those beats the profile's setting of the same meaning. */
static int keys_from_token_file(const struct key_search *search, const struct profiles *profiles,
                                const char *profile, bool variables, struct keys *out)
{
	const char *token_file = profiles_get(profiles, profile, "web_identity_token_file");
	struct role role = role_of(search, profiles, profile);

	if (variables) {
		token_file = either(variable("AWS_WEB_IDENTITY_TOKEN_FILE"), token_file);
		role.arn = either(variable("AWS_ROLE_ARN"), role.arn);
		role.session_name = either(variable("AWS_ROLE_SESSION_NAME"), role.session_name);
	}
	if (!token_file)
		return -ENOENT;
	if (!role.arn)
		return problem_set(search->problem, -EACCES,
		                   "the web identity in %s has no role; "
		                   "set AWS_ROLE_ARN, or the profile's role_arn",
		                   token_file);
	return keys_from_web_identity(search, &role, token_file, out);
}

static int refuse_sign_in(const struct key_search *search, const char *profile, const char *how)
{
	return problem_set(search->problem, -EACCES,
	                   "profile '%s' uses %s, which tierfs cannot; "
	                   "use another that has credential_process = aws configure "
	                   "export-credentials --profile %s",
	                   profile, how, profile);
}

/*
 * Finds the profile's own keys, in botocore's order. A sign-in that only the AWS CLI can do ends
 * the search, unless the profile has a credential_process to stand in for it.
 */
static int keys_in_profile(const struct key_search *search, const struct profiles *profiles,
                           const char *profile, bool variables, struct keys *out)
{
	const char *command = profiles_get(profiles, profile, "credential_process");
	int err = keys_from_token_file(search, profiles, profile, variables, out);

	if (err != -ENOENT)
		return err;
	if (profiles_get(profiles, profile, "sso_account_id") ||
	    profiles_get(profiles, profile, "sso_role_name"))
		return command ? keys_from_process(search, command, out)
		               : refuse_sign_in(search, profile, "SSO");
	err = keys_from_file(search, profiles, PROFILE_CREDENTIALS, profile, out);
	if (err == -ENOENT && command)
		err = keys_from_process(search, command, out);
	if (err == -ENOENT && profiles_get(profiles, profile, "login_session"))
		err = refuse_sign_in(search, profile, "aws login");
	if (err == -ENOENT)
		err = keys_from_file(search, profiles, PROFILE_CONFIG, profile, out);
	if (err == -ENOENT && (profiles_get(profiles, profile, "sso_session") ||
	                       profiles_get(profiles, profile, "sso_start_url")))
		err = refuse_sign_in(search, profile, "SSO");
	return err;
}

static int keys_from_named_source(const struct key_search *search, const char *source,
                                  struct keys *out)
{
	if (strcasecmp(source, "Environment") == 0)
		return keys_from_environment(search, out);
	if (strcasecmp(source, "EcsContainer") == 0)
		return keys_from_container(search, out);
	if (strcasecmp(source, "Ec2InstanceMetadata") == 0)
		return keys_from_instance(search, out);
	return -ENOENT;
}

/* Follows source_profile down to real keys. Notes on the way the roles to assume with them. */
static int find_first_keys(const struct key_search *search, const struct profiles *profiles,
                           struct role roles[ROLE_CHAIN_MAX], size_t *count, struct keys *out)
{
	const char *profile = search->settings->profile;

	for (*count = 0; *count < ROLE_CHAIN_MAX;) {
		struct role role = role_of(search, profiles, profile);
		const char *token_file = profiles_get(profiles, profile, "web_identity_token_file");
		const char *source = profiles_get(profiles, profile, "credential_source");

		if (!role.arn || token_file ||
		    (*count && profiles_get(profiles, profile, "aws_access_key_id")))
			return keys_in_profile(search, profiles, profile,
			                       !*count && !search->settings->profile_option, out);
		roles[(*count)++] = role;
		profile = profiles_get(profiles, profile, "source_profile");
		if (!profile)
			return source ? keys_from_named_source(search, source, out) : -ENOENT;
	}
	return -ENOENT;
}

static int keys_from_profile(const struct key_search *search, const struct profiles *profiles,
                             struct keys *out)
{
	struct role roles[ROLE_CHAIN_MAX];
	size_t count;
	int err = find_first_keys(search, profiles, roles, &count, out);

	if (err == -ENOENT && count)
		return problem_set(search->problem, -EACCES,
		                   "profile '%s' has a role_arn but no keys to assume it with; "
		                   "check its source_profile or credential_source",
		                   search->settings->profile);
	while (!err && count) {
		struct keys caller = *out;

		err = keys_from_role(search, &roles[--count], &caller, out);
		explicit_bzero(&caller, sizeof(caller));
	}
	return err;
}

int keys_find(const struct key_search *search, struct keys *out)
{
	const struct s3_settings *settings = search->settings;
	struct profiles profiles = {0};

	if (settings->anonymous) {
		*out = (struct keys){.source = "anonymous"};
		return 0;
	}
	int err = settings->profile_option ? -ENOENT : keys_from_environment(search, out);

	if (err != -ENOENT)
		return err;
	/* Read the files again each time, because other programs rotate the keys in them. */
	err = profiles_load(&settings->paths, &profiles, search->problem) ? -EACCES : -ENOENT;
	if (err == -ENOENT)
		err = keys_from_profile(search, &profiles, out);
	profiles_free(&profiles);
	if (err == -ENOENT)
		err = keys_from_container(search, out);
	if (err == -ENOENT)
		err = keys_from_instance(search, out);
	if (err != -ENOENT)
		return err;
	if (settings->profile_option)
		return problem_set(search->problem, -EACCES,
		                   "profile '%s' has no credentials; add aws_access_key_id "
		                   "and aws_secret_access_key to it, or drop --profile",
		                   settings->profile);
	return problem_set(search->problem, -EACCES,
	                   "no credentials were found; "
	                   "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, choose a --profile, "
	                   "or use --anonymous for a public bucket");
}
