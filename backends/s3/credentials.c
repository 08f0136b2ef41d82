#include "backends/s3/credentials.h"

#include "backends/remote/ops.h"
#include "backends/s3/providers.h"
#include "util/log.h"

#include <string.h>

#define RENEW_AHEAD (900 * SECOND)
/* A caller with less time than this leaves an early renewal to others... */
#define HURRY (5 * SECOND)
/* ...unless the keys have less than this to live. */
#define LAST_CHANCE (120 * SECOND)
/* Pauses between searches, with and without keys that work. */
#define LONG_REST (30 * SECOND)
#define SHORT_REST SECOND
#define REFUSAL_REST (5 * SECOND)

void credentials_init(struct credentials *credentials, const struct s3_settings *settings,
                      struct http_pool *pool, struct remote_meter *meter)
{
	*credentials = (struct credentials){.settings = settings, .pool = pool, .meter = meter};
	pthread_mutex_init(&credentials->lock, NULL);
	clock_cond_init(&credentials->searched);
}

void credentials_destroy(struct credentials *credentials)
{
	pthread_cond_destroy(&credentials->searched);
	pthread_mutex_destroy(&credentials->lock);
	explicit_bzero(&credentials->keys, sizeof(credentials->keys));
}

static int64_t time_left(struct credentials *credentials)
{
	int64_t expires = credentials->keys.expires;

	return expires ? expires - meter_clock(credentials->meter) : INT64_MAX;
}

static bool have_live_keys(struct credentials *credentials)
{
	return credentials->keys.source && time_left(credentials) > 0;
}

static bool search_is_due(struct credentials *credentials, const struct cancel *cancel)
{
	bool hurried = cancel && cancel->deadline && cancel->deadline - clock_now() < HURRY;

	if (clock_now() < credentials->rest_until)
		return false;
	if (!have_live_keys(credentials) || credentials->refused)
		return true;
	return credentials->renew_at && meter_clock(credentials->meter) >= credentials->renew_at &&
	       (!hurried || time_left(credentials) < LAST_CHANCE);
}

static void adopt(struct credentials *credentials, struct keys *found)
{
	struct keys *keys = &credentials->keys;
	bool same = keys->source && strcmp(keys->access, found->access) == 0 &&
	            strcmp(keys->secret, found->secret) == 0 &&
	            strcmp(keys->token, found->token) == 0;

	found->generation = keys->generation + !same;
	*keys = *found;
	int64_t half = time_left(credentials) / 2;

	credentials->renew_at = 0;
	if (keys->expires)
		credentials->renew_at = keys->expires - (half < RENEW_AHEAD ? half : RENEW_AHEAD);
	credentials->rest_until = half > 0 ? 0 : clock_now() + SHORT_REST;
}

static void note_failure(struct credentials *credentials, int err, const struct problem *problem)
{
	int64_t left = have_live_keys(credentials) ? time_left(credentials) : 0;
	int64_t rest = left / 4 < LONG_REST ? left / 4 : LONG_REST;

	/* That one caller gave up says nothing to the next, unless it has keys to go on with. */
	if (err == -EINTR || err == -ETIMEDOUT) {
		credentials->rest_until = clock_now() + rest;
		return;
	}
	credentials->err = err;
	credentials->problem = *problem;
	credentials->rest_until = clock_now() + (rest > SHORT_REST ? rest : SHORT_REST);
	if (left)
		log_warn("cannot renew the credentials yet: %s", problem->text);
}

/* Drops the lock meanwhile. */
static void search(struct credentials *credentials, const struct cancel *cancel)
{
	struct problem problem = {0};
	struct keys found = {0};
	const struct key_search request = {
	        .settings = credentials->settings,
	        .pool = credentials->pool,
	        .cancel = cancel,
	        .now = meter_clock(credentials->meter),
	        .last_source = credentials->keys.source,
	        .problem = &problem,
	};

	credentials->searching = true;
	pthread_mutex_unlock(&credentials->lock);
	int err = keys_find(&request, &found);

	pthread_mutex_lock(&credentials->lock);
	credentials->searching = credentials->refused = false;
	credentials->err = 0;
	if (err)
		note_failure(credentials, err, &problem);
	else
		adopt(credentials, &found);
	pthread_cond_broadcast(&credentials->searched);
	explicit_bzero(&found, sizeof(found));
}

/* Returns with no search under way, unless `patient` is off and there are keys to go on with. */
static int bring_up_to_date(struct credentials *credentials, const struct cancel *cancel,
                            bool patient, struct problem *problem)
{
	while (credentials->searching && (patient || !have_live_keys(credentials))) {
		int err = remote_cancelled(cancel, problem);

		if (err)
			return err;
		clock_cond_wait(&credentials->searched, &credentials->lock,
		                clock_now() + CANCEL_POLL);
	}
	if (!credentials->searching && search_is_due(credentials, cancel))
		search(credentials, cancel);
	return remote_cancelled(cancel, problem);
}

int credentials_get(struct credentials *credentials, const struct cancel *cancel, struct keys *out,
                    struct problem *problem)
{
	pthread_mutex_lock(&credentials->lock);
	int err = bring_up_to_date(credentials, cancel, false, problem);

	/* Keys that their source hands out past their time are still worth a try. */
	if (!err && credentials->err && !have_live_keys(credentials))
		err = problem_set(problem, credentials->err, "%s", credentials->problem.text);
	else if (!err && !credentials->keys.source)
		err = problem_set(problem, -EAGAIN, "the search for credentials was interrupted");
	if (!err)
		*out = credentials->keys;
	pthread_mutex_unlock(&credentials->lock);
	return err;
}

bool credentials_replace(struct credentials *credentials, const struct cancel *cancel,
                         uint64_t generation)
{
	pthread_mutex_lock(&credentials->lock);
	/* A policy that denies something would otherwise start a search with every request. */
	if (credentials->keys.generation == generation &&
	    clock_now() >= credentials->refused_at + REFUSAL_REST) {
		credentials->refused_at = clock_now();
		credentials->refused = true;
		credentials->rest_until = 0;
	}
	bool replaced = credentials->keys.generation != generation ||
	                (bring_up_to_date(credentials, cancel, true, NULL) == 0 &&
	                 credentials->keys.generation != generation);

	pthread_mutex_unlock(&credentials->lock);
	return replaced;
}

const char *credentials_source(struct credentials *credentials)
{
	pthread_mutex_lock(&credentials->lock);
	const char *source = credentials->keys.source;

	pthread_mutex_unlock(&credentials->lock);
	return source ? source : "none";
}
