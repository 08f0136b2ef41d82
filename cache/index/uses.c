#include "cache/index/uses.h"

#include "cache/index/lease.h"
#include "cache/node/accounts.h"
#include "cache/node/commit.h"
#include "cache/node/hits.h"
#include "cache/node/keys.h"
#include "util/text.h"

#include <inttypes.h>

#define PUBLISH_DELAY (30 * SECOND)
#define MIN_SPACING SECOND
/* The table of recent uses is written out once it is half full, and takes none over 3/4. */
#define SLOTS (1 << 17)
/* Records are merged once there are this many. A mount looks after writing as many itself. */
#define MANY_RECORDS 16
/* One pass reads no more records than this. */
#define MAX_RECORDS 4096
#define RECORD_KEY_SIZE (sizeof(USES_PREFIX) + 16 + 1 + 16)
/* A record's date may be this much earlier than its uses. */
#define DATE_TOLERANCE (2 * SECOND)

/* Guarded by the engine's lock. */
struct uses {
	struct use
	        *slots; /* a hash table of the uses since the last record; a free one has no time */
	size_t count;
	int64_t due_at, not_before; /* of the next record */
	uint64_t records;           /* that this run has written */
	struct lease lease;         /* on merging, which only the timer's thread uses */
};

static uint32_t seconds_of(int64_t time)
{
	return (uint32_t)min_u64((uint64_t)clock_later(time, 0) / SECOND + 1, UINT32_MAX);
}

static void remember(struct uses *uses, struct use use)
{
	if (!uses->slots && !(uses->slots = calloc(SLOTS, sizeof(*uses->slots))))
		return;
	size_t at = use.hash % SLOTS;

	while (uses->slots[at].time && uses->slots[at].hash != use.hash)
		at = (at + 1) % SLOTS;
	if (use.time <= uses->slots[at].time ||
	    (!uses->slots[at].time && uses->count >= SLOTS / 4 * 3))
		return;
	uses->count += !uses->slots[at].time;
	uses->slots[at] = use;
}

void uses_note(struct engine *engine, const struct node *node)
{
	const struct account *account = node->account;
	struct uses *uses = engine->uses;
	size_t before = uses->count;
	char key[KEY_SIZE];

	while (account && !account->remote_size)
		account = account->parent;
	if (!account || node->class != CLASS_CACHE || !engine->remote || engine->read_only ||
	    key_of(engine, node, key))
		return;
	remember(uses, (struct use){key_hash(key), seconds_of(remote_clock(engine->remote))});
	if (!before)
		uses->due_at = clock_now() + PUBLISH_DELAY;
	if (uses->count != before && (!before || uses->count == SLOTS / 2))
		timer_wake(engine, TIMER_REMOTE_SIZE, 0);
}

/* Makes a set of a table of uses, in place. */
static struct use_set set_of(struct use *slots)
{
	struct use_set set = {slots, 0};

	for (size_t i = 0; slots && i < SLOTS; i++)
		if (slots[i].time)
			slots[set.count++] = slots[i];
	use_set_sort(&set);
	return set;
}

struct record_name {
	char key[RECORD_KEY_SIZE];
	uint64_t size;
	bool taken; /* it is part of the set, or proved damaged */
};

/* Requests about records. It is used without the lock. */
struct session {
	struct remote *remote;
	struct cancel cancel;
	struct remote_call call;
	uint64_t node;
	struct record_name *names; /* smallest first */
	size_t count;
	struct use_set set;
};

/* Releases the lock until session_end(). */
static void session_begin(struct session *session, struct engine *engine,
                          const struct caller *caller)
{
	*session = (struct session){.remote = engine->remote,
	                            .cancel = caller->cancel,
	                            .call.cancel = &session->cancel,
	                            .node = stored_facts(engine)->node_id};
	engine_unlock(engine);
}

static void session_end(struct session *session, struct engine *engine)
{
	free(session->names);
	free(session->set.all);
	engine_lock(engine);
}

static int write_record(struct session *session)
{
	struct remote_object object;
	char key[RECORD_KEY_SIZE];
	size_t size;
	char *data = use_record_encode(&session->set, &size);

	if (!data)
		return -ENOMEM;
	text_format(key, sizeof(key), USES_PREFIX "%016" PRIx64 "-%016" PRIx64,
	            (uint64_t)remote_clock(session->remote), session->node);
	int err = remote_put_bytes(session->remote, &session->call, key, data, size, NULL, &object);

	free(data);
	/* With a clock that has not moved, this has taken the place of a record that it covers. */
	for (size_t i = 0; i < session->count; i++)
		session->names[i].taken &= strcmp(session->names[i].key, key) != 0;
	return err;
}

static int note_name(void *context, const char *key, const struct remote_object *object)
{
	struct session *session = context;

	if (!object || strlen(key) != RECORD_KEY_SIZE - 1 || object->size > USE_RECORD_MAX ||
	    session->count == MAX_RECORDS)
		return 0;
	struct record_name *name = &session->names[session->count++];

	*name = (struct record_name){.size = object->size};
	text_copy(name->key, sizeof(name->key), key);
	return 0;
}

static int compare_sizes(const void *a, const void *b)
{
	uint64_t first = ((const struct record_name *)a)->size;
	uint64_t second = ((const struct record_name *)b)->size;

	return (first > second) - (first < second);
}

static int list_records(struct session *session)
{
	struct remote_listing listing = {
	        .prefix = USES_PREFIX, .visit = note_name, .context = session};
	int err;

	session->count = 0;
	if (!session->names && !(session->names = calloc(MAX_RECORDS, sizeof(*session->names))))
		return -ENOMEM;
	do
		err = remote_list(session->remote, &session->call, &listing);
	while (!err && listing.token && session->count < MAX_RECORDS);
	free(listing.token);
	qsort(session->names, session->count, sizeof(*session->names), compare_sizes);
	return err;
}

/* Adds the record to the session's set. One that cannot be understood is left out (I1). */
static int read_record(struct session *session, struct record_name *name)
{
	struct remote_object object;
	struct use_set set;
	char *data;
	int err = remote_get_bytes(session->remote, &session->call, name->key, name->size, &data,
	                           &object);

	if (err)
		return err;
	err = use_record_decode(data, object.size, seconds_of(object.mtime + DATE_TOLERANCE), &set);
	free(data);
	if (!err)
		err = use_set_merge(&session->set, &set, MAX_USES);
	free(set.all);
	name->taken = !err || err == -EUCLEAN;
	return err == -EPROTO || err == -EUCLEAN ? 0 : err;
}

static int remove_taken(struct session *session)
{
	const char *keys[REMOTE_REMOVE_MAX];
	int results[REMOTE_REMOVE_MAX], err = 0;

	for (size_t at = 0; !err && at < session->count;) {
		size_t count = 0;

		for (; at < session->count && count < COUNT_OF(keys); at++)
			if (session->names[at].taken)
				keys[count++] = session->names[at].key;
		if (count)
			err = remote_remove(session->remote, &session->call, keys, count, results);
	}
	return err;
}

/* A large record is rewritten only with as much again, so each use is rewritten a few times. */
static int merge_listed(struct session *session)
{
	uint64_t smaller = 0;
	size_t count = 0;
	int err = 0;

	while (count < session->count &&
	       (count < MANY_RECORDS / 2 || session->names[count].size <= smaller))
		smaller += session->names[count++].size;
	for (size_t i = 0; !err && i < count; i++)
		err = read_record(session, &session->names[i]);
	if (!err)
		err = write_record(session);
	return err ? err : remove_taken(session);
}

/* Waits. */
static void merge_records(struct engine *engine)
{
	struct session session;
	struct problem problem;

	session_begin(&session, engine, &engine->background);
	int err = list_records(&session);

	if (!err && session.count >= MANY_RECORDS) {
		engine_lock(engine);
		err = lease_hold(engine, &engine->uses->lease, &problem);
		engine_unlock(engine);
		if (!err)
			err = merge_listed(&session);
	}
	if (err)
		log_debug("the records of uses are left for a later merge: %s", strerror(-err));
	session_end(&session, engine);
}

/* The uses of a record that could not be written are left for the next. Waits. */
static int publish(struct engine *engine)
{
	struct uses *uses = engine->uses;
	struct use *slots = uses->slots;
	struct session session;

	uses->slots = NULL;
	uses->count = 0;
	accounts_of(engine)->turned_over = false;
	session_begin(&session, engine, &engine->background);
	session.set = set_of(slots);
	int err = write_record(&session);

	engine_lock(engine);
	for (size_t i = 0; err && i < session.set.count; i++) {
		remember(uses, session.set.all[i]);
		if (i % 4096 == 4095)
			engine_pause(engine);
	}
	if (err && !engine->halting)
		log_warn("cannot tell other nodes which files are in use: %s",
		         session.call.problem.text);
	engine_unlock(engine);
	session_end(&session, engine);
	return err;
}

static int64_t due_at(const struct engine *engine)
{
	const struct uses *uses = engine->uses;
	bool urgent = accounts_of(engine)->turned_over || uses->count >= SLOTS / 2;

	return !uses->count ? 0 : clock_later(urgent ? 1 : uses->due_at, uses->not_before);
}

int64_t uses_publish(struct engine *engine)
{
	struct uses *uses = engine->uses;

	if (!due_at(engine) || clock_now() < due_at(engine))
		return due_at(engine);
	int err = publish(engine);

	uses->not_before = clock_now() + (err ? PUBLISH_DELAY : MIN_SPACING);
	if (!err && uses->records++ % MANY_RECORDS == 0)
		merge_records(engine);
	return due_at(engine);
}

static int read_all(struct session *session)
{
	int err = -ENOENT;

	/* A record that has gone since the listing has been merged into one that is not listed. */
	for (int attempt = 0; err == -ENOENT && attempt < 4; attempt++) {
		err = list_records(session);
		for (size_t i = 0; !err && i < session->count; i++)
			err = read_record(session, &session->names[i]);
	}
	return err == -ENOENT ? -EAGAIN : err;
}

int uses_read(struct engine *engine, const struct caller *caller, struct known_uses *out,
              struct problem *problem)
{
	struct use *slots = calloc(SLOTS, sizeof(*slots));
	struct session session;

	if (!slots)
		return -ENOMEM;
	/* The table may be written out between two slices, and the listing then finds its uses. */
	for (size_t at = 0, slice = SLOTS / 16; at < SLOTS && engine->uses->slots; at += slice) {
		memcpy(slots + at, engine->uses->slots + at, slice * sizeof(*slots));
		engine_pause(engine);
	}
	caller_blocks(caller);
	session_begin(&session, engine, caller);
	struct use_set own = set_of(slots);
	int err = read_all(&session);

	if (!err)
		err = use_set_merge(&session.set, &own, MAX_USES);
	free(slots);
	if (err) {
		problem_set(problem, err, "cannot read which files are in use: %s",
		            session.call.problem.text[0] ? session.call.problem.text
		                                         : strerror(-err));
	} else {
		*out = (struct known_uses){session.set,
		                           remote_clock(engine->remote) - engine_time(engine)};
		session.set.all = NULL;
	}
	session_end(&session, engine);
	return err;
}

int64_t uses_latest(const struct known_uses *known, const struct node *node)
{
	const struct row *row = &node->row;
	int64_t latest = clock_later(
	        row->object_mtime, (int64_t)use_set_find(&known->set, key_hash(row->key)) * SECOND);

	/* Of a file that was never here, `used` only says when it was listed. */
	if (!node->content.local_bytes && !hits_of(node))
		return latest;
	return clock_later(latest, last_use_of(node) + known->skew);
}

int uses_create(struct engine *engine)
{
	engine->uses = calloc(1, sizeof(*engine->uses));
	return engine->uses ? 0 : -ENOMEM;
}

void uses_destroy(struct engine *engine)
{
	if (engine->uses)
		free(engine->uses->slots);
	free(engine->uses);
}
