#include "cache/index/lease.h"

#include "cache/node/commit.h"
#include "cache/node/tree.h"
#include "util/text.h"

#include <inttypes.h>

#define RENEW_AFTER (LEASE_TIME / 3)
#define LEASE_KEY_SIZE 64

/* One attempt to take a lease. It runs without the lock. */
struct attempt {
	struct remote *remote;
	struct remote_call call;
	struct lease *lease;
	char prefix[LEASE_KEY_SIZE], own_key[LEASE_KEY_SIZE];
	uint64_t rivals; /* a hash of the others' objects that count; 0 for none */
	char lapsed[8][LEASE_KEY_SIZE];
	size_t lapsed_count;
};

static int note_object(void *context, const char *key, const struct remote_object *object)
{
	struct attempt *attempt = context;

	if (!object || strlen(key) != strlen(attempt->own_key) || !strcmp(key, attempt->own_key))
		return 0;
	if (remote_clock(attempt->remote) - object->mtime < LEASE_TIME)
		attempt->rivals += name_hash((uint64_t)object->mtime, key) << 1 | 1;
	else if (attempt->lapsed_count < COUNT_OF(attempt->lapsed))
		text_copy(attempt->lapsed[attempt->lapsed_count++], LEASE_KEY_SIZE, key);
	return 0;
}

/* -EBUSY if another node's object counts. */
static int look_for_rivals(struct attempt *attempt)
{
	struct remote_listing listing = {
	        .prefix = attempt->prefix, .visit = note_object, .context = attempt};
	struct lease *lease = attempt->lease;
	int err;

	attempt->rivals = attempt->lapsed_count = 0;
	do
		err = remote_list(attempt->remote, &attempt->call, &listing);
	while (!err && listing.token);
	free(listing.token);
	if (err || !attempt->rivals)
		return err;
	if (attempt->rivals != lease->rivals) {
		lease->rivals = attempt->rivals;
		lease->rivals_since = clock_now();
	}
	/* Whatever their dates say, objects that nobody writes any more have lapsed. */
	return clock_now() - lease->rivals_since < LEASE_TIME ? -EBUSY : 0;
}

/* What stays is deleted by a later attempt. */
static void tidy(struct attempt *attempt, bool own_too)
{
	const char *keys[COUNT_OF(attempt->lapsed) + 1];
	int results[COUNT_OF(keys)];
	size_t count = 0;

	for (; count < attempt->lapsed_count; count++)
		keys[count] = attempt->lapsed[count];
	if (own_too)
		keys[count++] = attempt->own_key;
	if (count && remote_remove(attempt->remote, &attempt->call, keys, count, results))
		log_debug("cannot delete lapsed leases: %s", attempt->call.problem.text);
}

static int write_own(struct attempt *attempt)
{
	struct remote_object object;

	return remote_put_bytes(attempt->remote, &attempt->call, attempt->own_key, "", 0, NULL,
	                        &object);
}

static int take(struct attempt *attempt)
{
	int err = look_for_rivals(attempt);

	if (!err)
		err = write_own(attempt);
	if (err)
		return err;
	err = look_for_rivals(attempt);
	/* Two that have come at the same time both step back, and try again at different times. */
	if (!err || err == -EBUSY)
		tidy(attempt, err);
	return err;
}

int lease_hold(struct engine *engine, struct lease *lease, struct problem *problem)
{
	int64_t now = clock_now(), age = lease->written_at ? now - lease->written_at : LEASE_TIME;

	if (age < RENEW_AFTER)
		return 0;
	struct caller caller = caller_until(&engine->background, now + REMOTE_TIMEOUT);
	struct attempt attempt = {
	        .remote = engine->remote, .call.cancel = &caller.cancel, .lease = lease};

	text_format(attempt.prefix, LEASE_KEY_SIZE, LEASES_PREFIX "%016" PRIx64 "/", lease->name);
	text_format(attempt.own_key, LEASE_KEY_SIZE, "%s%016" PRIx64, attempt.prefix,
	            stored_facts(engine)->node_id);
	engine_unlock(engine);
	int err = age < 2 * RENEW_AFTER ? write_own(&attempt) : take(&attempt);

	engine_lock(engine);
	lease->written_at = err ? 0 : now;
	*problem = attempt.call.problem;
	return err;
}

int64_t lease_jitter(const struct engine *engine, int64_t limit)
{
	uint64_t seed = stored_facts(engine)->node_id + (uint64_t)clock_now();

	return (int64_t)(table_hash_number(seed) % (uint64_t)limit);
}

int64_t lease_retry_at(const struct engine *engine)
{
	return clock_now() + RENEW_AFTER + lease_jitter(engine, RENEW_AFTER);
}
