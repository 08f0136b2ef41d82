/* The keys that sign requests. They are looked up in AWS's order, cached, and renewed in time. */
#pragma once

#include "backends/s3/http.h"
#include "backends/s3/settings.h"

#define KEYS_TOKEN_SIZE 16384

struct keys {
	char access[256]; /* empty for anonymous access */
	char secret[512];
	char token[KEYS_TOKEN_SIZE];
	int64_t expires;     /* clock_wall() units; 0 for never */
	const char *source;  /* static */
	uint64_t generation; /* changes when the keys do */
};

struct credentials {
	const struct s3_settings *settings;
	struct http_pool *pool;
	struct remote_meter *meter; /* for its clock */

	pthread_mutex_t lock; /* guards all below; not held during a search */
	pthread_cond_t searched;
	bool searching;
	struct keys keys;                   /* no source until some are found */
	int64_t renew_at;                   /* in the units of `expires`; 0 for never */
	bool refused;                       /* the remote has refused these keys */
	int64_t refused_at, next_search_at; /* clock_now() values */
	int err;                            /* of the last search */
	struct problem problem;
};

void credentials_init(struct credentials *credentials, const struct s3_settings *settings,
                      struct http_pool *pool, struct remote_meter *meter);
void credentials_destroy(struct credentials *credentials);

/*
 * Gives the current keys. Only one caller searches at a time, and the others use the old keys
 * meanwhile unless those have expired.
 */
MUST_CHECK int credentials_get(struct credentials *credentials, const struct cancel *cancel,
                               struct keys *out, struct problem *problem);
/* Reports that the keys of this generation were refused. Returns whether others were found. */
bool credentials_replace(struct credentials *credentials, const struct cancel *cancel,
                         uint64_t generation);
const char *credentials_source(struct credentials *credentials);
