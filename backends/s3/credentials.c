#include "backends/s3/credentials.h"

#include "backends/remote/ops.h"
#include "backends/s3/providers.h"
#include "util/log.h"
#include "util/thread.h"

#include <assert.h>
#include <string.h>

#define RENEW_AHEAD (900 * SECOND)
/* A caller whose deadline is nearer than this leaves an early renewal to other callers. */
#define SHORT_DEADLINE (5 * SECOND)
/* Once the keys expire this soon, every caller renews them. */
#define URGENT_RENEWAL (120 * SECOND)
/* The longest and shortest pauses after a failed search, and the pause between refusals. */
#define MAX_BACKOFF (30 * SECOND)
#define MIN_BACKOFF SECOND
#define REFUSAL_BACKOFF (5 * SECOND)

void credentials_init(struct credentials *credentials, const struct s3_settings *settings,
                      struct http_pool *pool, struct remote_meter *meter)
{
	*credentials = (struct credentials){.settings = settings, .pool = pool, .meter = meter};
	pthread_mutex_init(&credentials->lock, NULL);
	thread_cond_init(&credentials->searched);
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
	bool hurried =
	        cancel && cancel->deadline && cancel->deadline - clock_now() < SHORT_DEADLINE;

	if (clock_now() < credentials->next_search_at)
		return false;
	if (!have_live_keys(credentials) || credentials->refused)
		return true;
	return credentials->renew_at && meter_clock(credentials->meter) >= credentials->renew_at &&
	       (!hurried || time_left(credentials) < URGENT_RENEWAL);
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
	credentials->next_search_at = half > 0 ? 0 : clock_now() + MIN_BACKOFF;
}

static void note_failure(struct credentials *credentials, int err, const struct problem *problem)
{
	int64_t left = have_live_keys(credentials) ? time_left(credentials) : 0;
	int64_t backoff = left / 4 < MAX_BACKOFF ? left / 4 : MAX_BACKOFF;

	/*
	 * A cancelled search is not an error for the next caller. It delays the next search only
	 * while the old keys still work.
	 */
	if (err == -EINTR || err == -ETIMEDOUT) {
		credentials->next_search_at = clock_now() + backoff;
		return;
	}
	credentials->err = err;
	credentials->problem = *problem;
	credentials->next_search_at = clock_now() + (backoff > MIN_BACKOFF ? backoff : MIN_BACKOFF);
	if (left)
		log_warn("cannot renew the credentials yet: %s", problem->text);
}

/* The caller holds the lock, which is dropped during the search. */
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

	assert(!credentials->searching);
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

/*
 * Searches if that is due. It waits for another thread's search if `always_wait` is set, or if
 * there are no valid keys.
 */
static int refresh(struct credentials *credentials, const struct cancel *cancel, bool always_wait,
                   struct problem *problem)
{
	while (credentials->searching && (always_wait || !have_live_keys(credentials))) {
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
	int err = refresh(credentials, cancel, false, problem);

	/* If the source itself hands out expired keys, they are still tried. */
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
	    clock_now() >= credentials->refused_at + REFUSAL_BACKOFF) {
		credentials->refused_at = clock_now();
		credentials->refused = true;
		credentials->next_search_at = 0;
	}
	bool replaced = credentials->keys.generation != generation ||
	                (refresh(credentials, cancel, true, NULL) == 0 &&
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
