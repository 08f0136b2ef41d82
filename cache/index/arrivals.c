/*
 * Directories that other mounts rename (X6). An arrival is what is known here of one record:
 *
 *          it is open                 it is done, or gone           settle()
 *   UNREAD ----------> ARRIVAL_OPEN ----------------------> ARRIVAL_DUE ----> ARRIVAL_SETTLED
 *      |                                                        ^
 *      +----------------------- it is done ---------------------+
 *
 * While it is open, the keys under the new name are hidden. While it is due, they are being listed,
 * and whoever looks into the directory waits.
 *
 * A record is written before the first such key. So if the records are listed after a key was seen,
 * they include the one that hides it. That check is made only for a key that would be the first in
 * its directory, and one check serves a whole page of a listing or entry of the feed.
 */
#include "cache/index/private.h"

#include "cache/index/rename_record.h"
#include "cache/node/commit.h"
#include "util/text.h"

/* An open record that has not been written for this long gives way to whoever uses its name. */
#define ABANDONED_AFTER (3 * RENAME_HEARTBEAT)
#define OPEN_POLL (10 * SECOND)
/* A finished record stays for mounts that are cut off, but only briefly if there are many. */
#define RETENTION (3600 * SECOND)
#define SHORT_RETENTION (120 * SECOND)
#define MANY_RECORDS 250
/* The remote's dates count in seconds, and so does what is known of its clock. */
#define DATE_TOLERANCE (5 * SECOND)

enum arrival_state { ARRIVAL_UNREAD, ARRIVAL_OPEN, ARRIVAL_DUE, ARRIVAL_SETTLED };

/* Only the timer frees one, and only while no check is running. */
struct arrival {
	struct list link, active_link;
	struct table_link by_id;
	char id[RENAME_ID_SIZE];
	struct rename_record *record; /* while it is open or due */
	enum arrival_state state;
	bool done;
	bool predates_run;  /* it was done before this run, so no listing has shown a part of it */
	uint64_t listed_by; /* the latest check that has begun when a listing showed it */
	int64_t written_at; /* by the remote's clock */
};

/* Guarded by the engine's lock. */
struct arrivals {
	struct list all;
	struct list active; /* those that are open or due */
	struct table by_id;
	uint64_t checks_begun, last_check; /* checks are numbered; the latest that has succeeded */
	unsigned checks_running, due;
	int64_t checked_at;
};

int arrivals_create(struct engine *engine)
{
	struct arrivals *arrivals = engine->index->arrivals = calloc(1, sizeof(*arrivals));

	if (!arrivals)
		return -ENOMEM;
	list_init(&arrivals->all);
	list_init(&arrivals->active);
	return table_init(&arrivals->by_id);
}

static void set_state(struct engine *engine, struct arrival *arrival, enum arrival_state state)
{
	struct arrivals *arrivals = engine->index->arrivals;

	arrivals->due -= arrival->state == ARRIVAL_DUE;
	arrivals->due += state == ARRIVAL_DUE;
	arrival->state = state;
	list_remove(&arrival->active_link);
	if (state == ARRIVAL_SETTLED) {
		free(arrival->record);
		arrival->record = NULL;
		pthread_cond_broadcast(&engine->remote_changed);
		return;
	}
	list_append(&arrivals->active, &arrival->active_link);
	timer_wake(engine, TIMER_ARRIVALS, 0);
}

static void arrival_free(struct arrivals *arrivals, struct arrival *arrival)
{
	list_remove(&arrival->link);
	table_remove(&arrivals->by_id, &arrival->by_id);
	free(arrival->record);
	free(arrival);
}

void arrivals_destroy(struct engine *engine)
{
	struct arrivals *arrivals = engine->index->arrivals;

	if (!arrivals)
		return;
	list_each (link, &arrivals->all)
		arrival_free(arrivals, CONTAINER_OF(link, struct arrival, link));
	table_free(&arrivals->by_id);
	free(arrivals);
}

/* Finds or makes the arrival. NULL without memory. */
static struct arrival *arrival_with_id(struct arrivals *arrivals, const char *id)
{
	struct arrival *arrival;

	for (struct table_link *link = NULL;
	     (link = table_find(&arrivals->by_id, key_hash(id), link));) {
		arrival = CONTAINER_OF(link, struct arrival, by_id);
		if (!strcmp(arrival->id, id))
			return arrival;
	}
	arrival = calloc(1, sizeof(*arrival));
	if (arrival) {
		text_copy(arrival->id, sizeof(arrival->id), id);
		table_add(&arrivals->by_id, &arrival->by_id, key_hash(id));
		list_append(&arrivals->all, &arrival->link);
	}
	return arrival;
}

/* The listing's callback, called without the lock. */
static int note_record(void *context, const char *key, const struct remote_object *object)
{
	struct engine *engine = context;
	char id[RENAME_ID_SIZE];
	bool done;

	if (!object || !rename_key_parse(key, id, &done))
		return 0;
	engine_lock(engine);
	struct arrivals *arrivals = engine->index->arrivals;
	struct arrival *arrival = arrival_with_id(arrivals, id);

	if (!arrival)
		return unlock_and_return(engine, -ENOMEM);
	/* A record that was taken for abandoned is back, and so is its node. */
	if (arrival->state == ARRIVAL_SETTLED && !arrival->done &&
	    object->mtime > arrival->written_at)
		arrival->state = ARRIVAL_UNREAD;
	arrival->listed_by = arrivals->checks_begun;
	arrival->written_at = clock_later(arrival->written_at, object->mtime);
	arrival->done |= done;
	if (done && arrival->state == ARRIVAL_UNREAD)
		arrival->predates_run = remote_clock(engine->remote) - object->mtime >
		                        clock_now() - engine->started_at + DATE_TOLERANCE;
	/* A new disk folder has no file that could follow an earlier rename. */
	if (arrival->state == ARRIVAL_UNREAD &&
	    (is_own_node_id(engine, rename_id_node(id)) ||
	     (arrival->predates_run && !stored_facts(engine)->indexed)))
		set_state(engine, arrival, ARRIVAL_SETTLED);
	return unlock_and_return(engine, 0);
}

/* A record that is gone or cannot be understood hides nothing. Waits. */
static int read_record(struct engine *engine, const struct caller *caller, struct arrival *arrival)
{
	struct remote_call call = {.cancel = &caller->cancel, .check = REMOTE_CHECK_NONE};
	struct rename_record *record = malloc(sizeof(*record));
	char key[KEY_SIZE], *text = NULL;
	struct remote_object object;

	if (!record)
		return -ENOMEM;
	rename_key_of(arrival->id, arrival->done, key);
	engine_unlock(engine);
	int err = remote_get_bytes(engine->remote, &call, key, RENAME_RECORD_MAX, &text, &object);

	engine_lock(engine);
	if (!err)
		err = rename_record_decode(arrival->id, text, record);
	free(text);
	bool useless = err == -ENOENT || err == -EBADMSG || err == -EFBIG || err == -EACCES;

	if (useless && err != -ENOENT)
		log_warn("%s is ignored: %s", key, strerror(-err));
	if (arrival->state == ARRIVAL_UNREAD && !err) {
		arrival->record = record;
		set_state(engine, arrival, arrival->done ? ARRIVAL_DUE : ARRIVAL_OPEN);
		return 0;
	}
	if (arrival->state == ARRIVAL_UNREAD && useless)
		set_state(engine, arrival, ARRIVAL_SETTLED);
	free(record);
	return useless ? 0 : err;
}

/* Lists the records, and reads the new ones. Waits. */
static int check_records(struct engine *engine, const struct caller *caller)
{
	struct arrivals *arrivals = engine->index->arrivals;
	struct caller bounded =
	        caller_until(caller, caller_waiting_since(caller, clock_now()) + REMOTE_TIMEOUT);
	struct remote_call call = {.cancel = &bounded.cancel, .check = REMOTE_CHECK_RECENT};
	struct remote_listing listing = {
	        .prefix = RENAMES_PREFIX, .visit = note_record, .context = engine};
	int err;

	if (caller->no_remote_wait)
		return caller_postpone(caller);
	uint64_t number = ++arrivals->checks_begun;

	arrivals->checks_running++;
	caller_blocks(caller);
	engine_unlock(engine);
	do
		err = remote_list(engine->remote, &call, &listing);
	while (!err && listing.token);
	engine_lock(engine);
	free(listing.token);
	bool listed = !err;

	err = unless_denied(RENAMES_PREFIX, err);
	for (struct list *link = arrivals->all.next; listed && !err && link != &arrivals->all;
	     link = link->next) {
		struct arrival *arrival = CONTAINER_OF(link, struct arrival, link);

		if (arrival->state == ARRIVAL_UNREAD && !arrival->predates_run)
			err = read_record(engine, &bounded, arrival);
		if (arrival->state == ARRIVAL_OPEN &&
		    (arrival->done || arrival->listed_by < number))
			set_state(engine, arrival, ARRIVAL_DUE);
	}
	arrivals->checks_running--;
	pthread_cond_broadcast(&engine->remote_changed);
	if (err)
		return err;
	arrivals->last_check = max_u64(arrivals->last_check, number);
	arrivals->checked_at = clock_now();
	if (!list_empty(&arrivals->all))
		timer_wake(engine, TIMER_ARRIVALS, 0);
	return 0;
}

uint64_t arrivals_ticket(const struct engine *engine)
{
	return engine->index->arrivals->checks_begun + 1;
}

int arrivals_check(struct engine *engine, const struct caller *caller, uint64_t ticket)
{
	assert_locked(engine);
	return engine->index->arrivals->last_check < ticket ? check_records(engine, caller) : 0;
}

static bool is_under_arrival(const struct engine *engine, const char *key, enum arrival_state state)
{
	list_each (link, &engine->index->arrivals->active) {
		const struct arrival *arrival = CONTAINER_OF(link, struct arrival, active_link);

		if (arrival->state == state && key_is_under(key, arrival->record->to))
			return true;
	}
	return false;
}

bool arrivals_hide(const struct engine *engine, const char *key)
{
	return is_under_arrival(engine, key, ARRIVAL_OPEN);
}

/* Whether the key would be the first sign of its directory, or the first entry of an empty one.
 * Waits. */
static bool opens_directory(struct engine *engine, const char *key)
{
	const struct node *node = key_nearest_node(engine, key);
	char path[KEY_SIZE];
	enum key_kind kind;

	if (!node || node->class == CLASS_CACHE || key_parse(key, path, &kind))
		return false;
	const char *slash = strrchr(path, '/');
	bool of_dir = kind == KEY_MARKER || kind == KEY_SETTINGS;
	size_t dir_length = of_dir ? strlen(path) : slash ? (size_t)(slash - path) : 0;

	if (!is_dir(node))
		return node_path_length(node) <= dir_length;
	return node_path_length(node) < dir_length ||
	       (!of_dir && dir_length && !node->row.children && engine->index->complete);
}

int arrivals_screen(struct engine *engine, const struct caller *caller, const char *key,
                    uint64_t ticket)
{
	if (engine->index->arrivals->last_check >= ticket)
		return 0;
	return arrivals_hide(engine, key) || opens_directory(engine, key)
	               ? check_records(engine, caller)
	               : 0;
}

bool arrivals_are_due(const struct engine *engine)
{
	return engine->index->arrivals->due;
}

int arrivals_await(struct engine *engine, const struct caller *caller, const struct node *dir)
{
	int64_t deadline = caller_waiting_since(caller, 0) + REMOTE_TIMEOUT;
	char prefix[KEY_SIZE];
	int err = 0;

	assert_locked(engine);
	while (!err && arrivals_are_due(engine) && dir_prefix(dir, prefix) &&
	       is_under_arrival(engine, prefix, ARRIVAL_DUE))
		err = remote_failing(engine->remote)
		              ? -EIO
		              : engine_wait_for_remote(engine, &engine->remote_changed, caller,
		                                       deadline);
	return err == -ETIME ? -EIO : err;
}

/* Waits. */
static int delete_record(struct engine *engine, const char *id)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	char key[KEY_SIZE];
	int err = 0, result;

	/* Without its `.done`, a record would be open again, so that goes last. */
	for (int done = 0; !err && done <= 1; done++) {
		rename_key_of(id, done, key);
		engine_unlock(engine);
		err = remote_remove(engine->remote, &call, &(const char *){key}, 1, &result);
		engine_lock(engine);
	}
	return err;
}

/* Finds an open record that is older than `record`, and hides its new name. */
static struct arrival *find_superseded(struct engine *engine, const struct rename_record *record)
{
	list_each (link, &engine->index->arrivals->active) {
		struct arrival *arrival = CONTAINER_OF(link, struct arrival, active_link);

		if (arrival->state == ARRIVAL_OPEN && !strcmp(arrival->record->to, record->to) &&
		    arrival->record->time + arrival->record->skew < record->time + record->skew)
			return arrival;
	}
	return NULL;
}

/* Deletes an open record, so that the keys under its name show. Waits. */
static int take_over(struct engine *engine, struct arrival *arrival)
{
	log_warn("another mount has not finished renaming %s to %s, and that name is now used here",
	         arrival->record->from, arrival->record->to);
	engine->index->arrivals->checks_running++;
	int err = delete_record(engine, arrival->id);

	engine->index->arrivals->checks_running--;
	if (!err && arrival->state == ARRIVAL_OPEN)
		set_state(engine, arrival, ARRIVAL_DUE);
	return err;
}

int index_supersede_renames(struct engine *engine, const struct rename_record *record,
                            uint64_t ticket)
{
	const struct arrivals *arrivals = engine->index->arrivals;
	int err = 0;

	/* Many renames may end together, and one check serves them all. */
	while (!err && arrivals->checks_running && arrivals->last_check < ticket)
		err = engine_wait(engine, &engine->remote_changed, &engine->background);
	if (!err)
		err = arrivals_check(engine, &engine->background, ticket);
	for (struct arrival *older; !err && (older = find_superseded(engine, record));)
		err = take_over(engine, older);
	return err;
}

/* Whether the record's node seems dead, and a program here has since written under its name. Waits.
 */
static bool is_in_the_way(struct engine *engine, const struct arrival *arrival)
{
	const struct rename_record *record = arrival->record;
	const struct node *dir = dir_with_prefix(engine, record->to);

	return !engine->read_only && arrival->state == ARRIVAL_OPEN && dir && dir->row.children &&
	       dir->row.ctime > rename_time_here(engine, record, record->time) &&
	       remote_clock(engine->remote) - arrival->written_at > ABANDONED_AFTER;
}

/* Lists the new name, and moves there what is left here under the old one. Waits. */
static int settle(struct engine *engine, struct arrival *arrival)
{
	const struct rename_record *record = arrival->record;
	struct problem problem;
	int err = 0;

	if (!arrival->predates_run || dir_with_prefix(engine, record->from))
		err = unless_denied(record->to, refresh_prefix(engine, &engine->background,
		                                               record->to, &problem));
	if (!err && arrival->done && !engine->read_only)
		err = follow_rename(engine, record);
	if (!err)
		set_state(engine, arrival, ARRIVAL_SETTLED);
	return err;
}

/* A directory may have been renamed twice, so the oldest goes first. */
static struct arrival *oldest_due(const struct arrivals *arrivals)
{
	struct arrival *oldest = NULL;

	list_each (link, &arrivals->active) {
		struct arrival *arrival = CONTAINER_OF(link, struct arrival, active_link);

		if (arrival->state == ARRIVAL_DUE &&
		    (!oldest || strcmp(arrival->id, oldest->id) < 0))
			oldest = arrival;
	}
	return oldest;
}

static bool has_expired(const struct engine *engine, const struct arrival *arrival)
{
	bool many = engine->index->arrivals->by_id.count > MANY_RECORDS;

	return !engine->read_only && arrival->done && arrival->state == ARRIVAL_SETTLED &&
	       remote_clock(engine->remote) - arrival->written_at >
	               (many ? SHORT_RETENTION : RETENTION);
}

/* Does for one arrival what no caller waits for. It may free it. Waits. */
static int tend(struct engine *engine, struct arrival *arrival)
{
	struct arrivals *arrivals = engine->index->arrivals;
	bool gone = arrival->listed_by < arrivals->last_check;
	int err = 0;

	if (arrival->state == ARRIVAL_UNREAD)
		return read_record(engine, &engine->background, arrival);
	if (arrival->state == ARRIVAL_OPEN)
		return is_in_the_way(engine, arrival) ? take_over(engine, arrival) : 0;
	if (!gone && has_expired(engine, arrival)) {
		err = delete_record(engine, arrival->id);
		gone = !err;
	}
	if (gone && arrival->state == ARRIVAL_SETTLED && !arrivals->checks_running)
		arrival_free(arrivals, arrival);
	return err;
}

int64_t index_run_arrivals(struct engine *engine)
{
	struct arrivals *arrivals = engine->index->arrivals;
	bool poll = false;
	int err = 0;

	for (struct arrival *due; !err && (due = oldest_due(arrivals));)
		err = settle(engine, due);
	list_each (link, &arrivals->active) {
		const struct arrival *arrival = CONTAINER_OF(link, struct arrival, active_link);

		/* The feed may lose the end of a rename. A dead node's is left to the passes. */
		poll |= remote_clock(engine->remote) - arrival->written_at < 2 * ABANDONED_AFTER;
	}
	if (!err && poll && clock_now() - arrivals->checked_at >= OPEN_POLL)
		err = check_records(engine, &engine->background);
	list_each (link, &arrivals->all) {
		struct arrival *arrival = CONTAINER_OF(link, struct arrival, link);

		if (!err && (arrival->state == ARRIVAL_UNREAD || !arrivals->due))
			err = tend(engine, arrival);
	}
	if (err)
		return clock_now() + SECOND;
	return poll ? arrivals->checked_at + OPEN_POLL : 0;
}
