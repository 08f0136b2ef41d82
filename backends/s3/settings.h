/* Where the bucket is: the options, then the environment, then the profile, as in the AWS CLI. */
#pragma once

#include "backends/remote/remote.h"
#include "backends/s3/endpoint.h"
#include "backends/s3/profiles.h"
#include "backends/s3/reply.h"

enum addressing { ADDRESSING_AUTO, ADDRESSING_PATH, ADDRESSING_VIRTUAL };

/* The settings never change after loading, so they need no lock. */
struct s3_settings {
	char bucket[256];
	char prefix[REMOTE_KEY_MAX]; /* empty, or with a slash at the end */
	char region[S3_REGION_SIZE]; /* the first guess */
	bool region_chosen;
	bool custom; /* if not, the endpoint is AWS's and follows the region */
	struct endpoint endpoint;
	struct aws_variant variant, sts_variant;
	enum addressing addressing;
	char ca_bundle[PATH_MAX];

	/* How objects are stored. Each is empty for the bucket's default. */
	char sse[16], sse_kms_key[2049], storage_class[64];

	bool anonymous;
	char profile[128];
	bool profile_option; /* --profile was given, which overrides keys in the environment */
	struct profile_paths paths;
};

MUST_CHECK int s3_settings_load(const char *location, const struct remote_config *config,
                                struct s3_settings *out, struct problem *problem);
/* Gives the server for the bucket in this region, and whether the bucket is in its host name. */
void s3_settings_address(const struct s3_settings *settings, const char *region,
                         struct endpoint *out, bool *bucket_in_name);

/* A value, and where it came from. */
struct choice {
	const char *value, *origin;
};

/* The configured endpoint of a service, given its own variable and its nested setting. */
struct choice s3_settings_endpoint(const struct profiles *profiles, const char *profile,
                                   const char *service_variable, const char *service_setting);
