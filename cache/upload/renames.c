/*
 * Making the rename of a `keep` directory one step for other mounts (U6), by the records that
 * index/rename_record.h describes. A note in the catalog carries a rename through a crash.
 */
#include "cache/upload/renames.h"

#include "cache/index/index.h"
#include "cache/node/commit.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/upload/private.h"
#include "util/text.h"

#include <inttypes.h>
#include <stdio.h>

/* The kind of the notes. Each is named by the record's id, and holds "INO BARRIER RECORD". */
#define NOTES "rename"
#define MAX_RENAMES 1024
/* A file that was closed before the rename may count as open for this long, until its release. */
#define RELEASE_DELAY SECOND
/* A rename is stuck after this long without progress, not counting outages. */
#define STUCK_AFTER (30 * SECOND)
#define POLL (250 * MILLISECOND)
#define AWAIT_TIMEOUT (60 * SECOND)

/* Waits. */
static int write_note(struct engine *engine, struct rename *rename)
{
	char *record = rename_record_encode(&rename->record), *note;

	if (!record || asprintf(&note, "%" PRIu64 " %" PRId64 " %s", rename->dir,
	                        rename->phase == PREPARED ? 0 : rename->barrier, record) < 0) {
		free(record);
		return -ENOMEM;
	}
	int err = commit_note(engine, NOTES, rename->record.id, note);

	free(record);
	free(note);
	return err;
}

/* Waits. */
static void rename_free(struct engine *engine, struct rename *rename)
{
	/* If the note stays, the next run writes the records again, which does no harm. */
	if (commit_note(engine, NOTES, rename->record.id, NULL))
		log_debug("the note of a rename stays in the catalog");
	list_remove(&rename->link);
	engine->uploads->rename_count--;
	free(rename);
	uploads_expedite(engine, 0);
	timer_wake(engine, TIMER_RENAMES, 0);
	pthread_cond_broadcast(&engine->remote_changed);
}

static bool set_paths(struct rename *rename, const struct node *dir, const struct node *new_parent,
                      const char *new_name)
{
	struct rename_record *record = &rename->record;
	char parent[KEY_SIZE];

	return dir_prefix(dir, record->from) && dir_prefix(new_parent, parent) &&
	       text_format(record->to, sizeof(record->to), "%s%s/", parent, new_name) &&
	       text_is_utf8(record->from, strlen(record->from)) &&
	       text_is_utf8(record->to, strlen(record->to));
}

int rename_prepare(struct engine *engine, const struct caller *caller, struct node *dir,
                   const struct node *new_parent, const char *new_name, struct rename **out)
{
	struct uploads *uploads = engine->uploads;

	assert_locked(engine);
	if (!engine->remote || dir->class != CLASS_KEEP)
		return 0;
	if (uploads->rename_count >= MAX_RENAMES) {
		log_warn("too many renames await the remote, so other mounts may see a part of %s",
		         new_name);
		return 0;
	}
	struct rename *rename = calloc(1, sizeof(*rename));

	if (!rename)
		return -ENOMEM;
	struct rename_record *record = &rename->record;

	rename->dir = dir->row.ino;
	rename->largest = UINT64_MAX;
	if (!set_paths(rename, dir, new_parent, new_name)) {
		free(rename);
		return 0;
	}
	int err = index_list_for_rename(engine, caller, record->from, &record->listed_at);

	if (err) {
		free(rename);
		return err;
	}
	record->time = clock_wall();
	record->skew = remote_clock(engine->remote) - record->time;
	uploads->last_rename = clock_later(record->time, uploads->last_rename + 1);
	rename_id_make(uploads->last_rename, stored_facts(engine)->node_id, record->id);
	uploads->rename_count++;
	list_append(&uploads->renames, &rename->link);
	*out = rename;
	return write_note(engine, rename);
}

void rename_begin(struct engine *engine, struct rename *rename, const struct node *dir,
                  const struct node *new_parent, const char *new_name)
{
	if (!rename || rename->dir != dir->row.ino || !set_paths(rename, dir, new_parent, new_name))
		return;
	rename->phase = BEGUN;
	list_remove(&rename->link);
	list_append(&engine->uploads->renames, &rename->link);
}

void rename_end(struct engine *engine, struct rename *rename)
{
	if (!rename)
		return;
	if (rename->phase == PREPARED) {
		rename_free(engine, rename);
		return;
	}
	/* Only now has the directory joined its queue, which dates all the copies. */
	nodes_apply_changes(engine);
	rename->record.time = clock_wall();
	rename->since = rename->barrier = engine_time(engine);
	rename->progress_at = clock_now();
	timer_wake(engine, TIMER_RENAMES, 0);
}

/* NULL once it has been removed. Waits. */
static struct node *dir_of(struct engine *engine, const struct rename *rename)
{
	struct node *dir;

	return !node_get(engine, rename->dir, &dir) && is_linked(dir) ? dir : NULL;
}

bool rename_dir_is_at(struct engine *engine, const struct rename *rename, const char *prefix)
{
	const struct node *dir = dir_of(engine, rename);
	char now[KEY_SIZE];

	return dir && dir_prefix(dir, now) && !strcmp(now, prefix);
}

static int load_note(void *context, const char *id, const char *note)
{
	struct engine *engine = context;
	struct rename *rename = calloc(1, sizeof(*rename));
	char *rest;

	if (!rename)
		return -ENOMEM;
	rename->dir = strtoull(note, &rest, 10);
	rename->barrier = strtoll(rest, &rest, 10);
	if (strlen(id) != RENAME_ID_SIZE - 1 || rename_record_decode(id, rest, &rename->record)) {
		log_warn("the catalog's note of the rename %s is damaged, and is ignored", id);
		free(rename);
		return 0;
	}
	rename->largest = UINT64_MAX;
	rename->noted = rename->barrier;
	rename->phase = BEGUN;
	rename->progress_at = clock_now();
	list_append(&engine->uploads->renames, &rename->link);
	engine->uploads->rename_count++;
	return 0;
}

int uploads_load_renames(struct engine *engine)
{
	assert_locked(engine);
	int err = catalog_each_note(engine->catalog, NOTES, load_note, engine);

	list_each (link, &engine->uploads->renames) {
		struct rename *rename = rename_of(link);

		/* The crash may have come between the note and the rename itself. */
		if (!rename->noted && (!dir_of(engine, rename) ||
		                       rename_dir_is_at(engine, rename, rename->record.from)))
			rename_free(engine, rename);
		else if (!rename->noted)
			rename->barrier = engine_time(engine);
	}
	return err;
}

void renames_free(struct uploads *uploads)
{
	for (struct list *link; (link = list_shift(&uploads->renames));)
		free(rename_of(link));
}

/* Whether the node has a change from before the rename that the bucket is yet to see. */
static bool is_awaited(const struct engine *engine, const struct rename *rename,
                       const struct node *node)
{
	const struct row *row = &node->row;

	if (row->queue == QUEUE_NONE || row->queue == QUEUE_DOUBT || row->queue == QUEUE_CACHE)
		return false;
	if (node->state & NODE_UPLOAD_BLOCKED && node->retry && stays_local(node->retry->error))
		return false;
	if (row->queue == QUEUE_OPEN || !log_can_send(node))
		return engine_time(engine) - rename->barrier < RELEASE_DELAY &&
		       row->ctime <= rename->record.time;
	return row->since <= rename->barrier || row->ctime <= rename->record.time;
}

struct search {
	struct engine *engine;
	struct rename *rename;
	struct position last;
	uint64_t largest;
};

static int note_awaited(void *context, struct node *node)
{
	struct search *search = context;
	struct position *last = &search->last;

	search->largest = max_u64(search->largest, node->row.size);
	key_check_place(search->engine, node);
	node_refresh(search->engine, node);
	if (is_awaited(search->engine, search->rename, node) &&
	    (!last->ino || node->row.since > last->time ||
	     (node->row.since == last->time && node->row.ino > last->ino)))
		*last = (struct position){node->row.since, node->row.ino};
	return 0;
}

/* 1 if all that the directory held is at its new key, 0 if not, or an error. Waits. */
static int is_copied(struct engine *engine, struct rename *rename)
{
	struct search search = {.engine = engine, .rename = rename};
	struct node *node, *dir;
	bool still_awaited;

	atomically (engine)
		still_awaited = !node_get(engine, rename->awaited, &node) && is_linked(node) &&
		                is_awaited(engine, rename, node) &&
		                (dir = dir_of(engine, rename)) && node_is_under(node, dir);
	if (still_awaited)
		return 0;
	int err = walk_changed_dirs(engine, &engine->background);

	if (!err && (dir = dir_of(engine, rename)))
		err = tree_walk(engine, &engine->background, dir, note_awaited, &search);
	rename->awaited = search.last.ino;
	rename->largest = search.largest;
	return err ? err : !rename->awaited;
}

/* 1 if the new name has no key that is yet to go, 0 if it has, or an error. Waits. */
static int is_cleared(struct engine *engine, struct rename *rename)
{
	const char *prefix = rename->record.to;
	/* If the directory has moved on, all that was copied here has to go. */
	int64_t barrier = rename_dir_is_at(engine, rename, prefix) ? rename->barrier : INT64_MAX;
	char key[KEY_SIZE];
	int err = commit(engine);

	text_copy(key, sizeof(key), prefix);
	for (unsigned i = 1; !err && text_starts_with(key, prefix); i++) {
		struct node *holder;

		if (!node_with_key(engine, key, &holder) && holder->row.queue == QUEUE_KEEP &&
		    holder->row.since <= barrier && !holder->handles &&
		    (!is_linked(holder) || holder->row.flags & ROW_MOVED)) {
			rename->awaited = holder->row.ino;
			return 0;
		}
		if (i % 128 == 0)
			engine_yield(engine);
		err = next_written_key(engine, key);
	}
	rename->awaited = 0;
	return err ? err : 1;
}

/* Waits. */
static int put_record(struct engine *engine, struct rename *rename, bool done)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	struct remote_tags tags = {.writer = stored_facts(engine)->node_id};
	char key[KEY_SIZE], *text = rename_record_encode(&rename->record);
	struct remote_object object;

	if (!text)
		return -ENOMEM;
	rename_key_of(rename->record.id, done, key);
	engine_unlock(engine);
	int err = remote_put_bytes(engine->remote, &call, key, text, strlen(text), &tags, &object);

	engine_lock(engine);
	free(text);
	rename->refusals = err && call.full ? rename->refusals + 1 : 0;
	if (!err && (done || rename->phase == BEGUN)) {
		index_publish(engine, key, &object);
		uploads_advance(engine);
	}
	if (err && !engine->halting)
		log_warn("cannot record the rename of %s to %s yet: %s", rename->record.from,
		         rename->record.to, call.problem.text);
	return err;
}

/* Waits. */
static void run_write(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	struct rename *rename = CONTAINER_OF(job, struct rename, job);
	bool done = rename->phase == WHOLE;
	int err = engine->halting ? -ESHUTDOWN : 0;

	/* After a power loss, some run must still know that it has a record to finish. */
	if (!err && !rename->noted && !(err = write_note(engine, rename)))
		err = commit_durably(engine);
	rename->noted |= !err;
	if (!err && done)
		err = index_supersede_renames(engine, &rename->record, rename->ticket);
	if (!err)
		err = put_record(engine, rename, done);
	rename->due = err ? clock_now() + SECOND : 0;
	if (!err) {
		rename->written_at = clock_now();
		if (rename->phase == BEGUN) {
			rename->phase = OPEN;
			rename->progress_at = clock_now();
			rename->ticket = arrivals_ticket(engine);
		}
		uploads_expedite(engine, 0);
	}
	if (!err && done) {
		rename_free(engine, rename);
		return;
	}
	rename->writing = false;
	timer_wake(engine, TIMER_RENAMES, 0);
}

/*
 * The rename that has to get further before this one writes its next record, or NULL. Without these
 * waits, a crash could leave a directory whole under none of its names:
 *
 *   mv a old; mv b a   The second must not hide `a` before `old` has its keys.
 *   mv a b; mv b c     The first must not end, and let the keys of `a` go, before `c` shows.
 */
static const struct rename *awaited_rename(struct engine *engine, const struct rename *rename)
{
	const struct node *dir = rename->phase == COPIED ? dir_of(engine, rename) : NULL;
	char prefix[KEY_SIZE];
	bool earlier = true;

	if (rename->phase != BEGUN && !(dir && dir_prefix(dir, prefix)))
		return NULL;
	list_each (link, &engine->uploads->renames) {
		const struct rename *other = rename_of(link);

		earlier &= other != rename;
		if (rename->phase == BEGUN && earlier && !other->stuck &&
		    (other->phase == BEGUN || other->phase == OPEN) &&
		    prefixes_overlap(other->record.from, rename->record.to) &&
		    rename_dir_is_at(engine, other, other->record.to))
			return other;
		if (dir && !earlier && other->phase != PREPARED &&
		    text_starts_with(prefix, other->record.to) &&
		    !prefixes_overlap(other->record.to, rename->record.to))
			return other;
	}
	return NULL;
}

/* Waits. */
static bool awaits_another(struct engine *engine, const struct rename *rename)
{
	bool awaits;

	atomically (engine)
		awaits = awaited_rename(engine, rename);
	return awaits;
}

/*
 * Takes over the progress of whatever the rename waits for, so a cycle of waits makes none. Call in
 * an atomic section.
 */
static void note_progress(struct engine *engine, struct rename *rename)
{
	struct uploads *uploads = engine->uploads;
	const struct rename *other = awaited_rename(engine, rename);
	struct node *node;
	int64_t progress_at = other ? other->progress_at : 0;

	if (!node_get(engine, rename->awaited, &node))
		progress_at = upload_progress_at(engine, node);
	if (section_will_repeat(engine))
		return;
	rename->progress_at = clock_later(rename->progress_at, progress_at);
	/* In the other phases it waits only for its own record, which nothing here holds back. */
	rename->stuck =
	        (rename->phase == OPEN || rename->phase == COPIED) &&
	        clock_now() - clock_later(rename->progress_at, uploads->outage_at) > STUCK_AFTER;
}

/* Moves the rename on as far as it can go. Only its job frees it, so it outlasts this. Waits. */
static void advance(struct engine *engine, struct rename *rename)
{
	int64_t began = clock_now();

	if (rename->phase == OPEN && is_copied(engine, rename) > 0)
		rename->phase = COPIED;
	if (rename->phase == COPIED && is_cleared(engine, rename) > 0 &&
	    !awaits_another(engine, rename)) {
		rename->phase = WHOLE;
		rename->stuck = false;
	}
	/* Walking a large directory again and again must take at most a fifth of the time. */
	rename->due = clock_now() + 4 * (clock_now() - began);
	if (rename->phase == BEGUN
	            ? awaits_another(engine, rename)
	            : rename->phase != WHOLE && clock_now() - rename->written_at < RENAME_HEARTBEAT)
		return;
	rename->writing = true;
	rename->job.run = run_write;
	/* The upload workers may all be busy for minutes, and the downloads' are many. */
	pool_add(engine, POOL_DOWNLOAD, &rename->job, false);
}

int64_t renames_run(struct engine *engine)
{
	struct list *renames = &engine->uploads->renames;
	int64_t next = clock_now() + POLL;

	if (engine->read_only)
		return 0;
	for (struct list *link = renames->next; link != renames; link = link->next) {
		struct rename *rename = rename_of(link);

		if (!rename->barrier || rename->writing)
			continue;
		if (clock_now() >= rename->due)
			advance(engine, rename);
		else
			next = clock_earlier(next, rename->due);
	}
	if (remote_failing(engine->remote))
		engine->uploads->outage_at = clock_now();
	/* Each rename looks at all the others for this, so it is not done at every wake-up. */
	if (clock_now() >= engine->uploads->progress_due) {
		engine->uploads->progress_due = clock_now() + SECOND;
		atomically (engine)
			list_each (link, renames)
				note_progress(engine, rename_of(link));
	}
	return list_empty(renames) ? 0 : next;
}

/* Finds a rename from before `before` that concerns the node, or something under it. */
static struct rename *find_rename(struct engine *engine, const struct node *node, int64_t before)
{
	char prefix[KEY_SIZE];

	if (!dir_prefix(node, prefix))
		return NULL;
	list_each (link, &engine->uploads->renames) {
		struct rename *rename = rename_of(link);

		if (rename->phase != PREPARED && rename->barrier <= before &&
		    (prefixes_overlap(prefix, rename->record.to) ||
		     text_starts_with(rename->record.from, prefix)))
			return rename;
	}
	return NULL;
}

/* Whether the rename waits for a file that trying again will not bring into the bucket. */
static bool is_blocked(struct engine *engine, const struct rename *rename, int64_t since)
{
	struct node *node;

	return engine->read_only || (!node_get(engine, rename->awaited, &node) &&
	                             upload_is_stuck(upload_awaited(engine, node), since));
}

int renames_await(struct engine *engine, const struct caller *caller, const struct node *node)
{
	const struct caller begun = caller_begun(caller);
	int64_t before = engine_time(engine);
	int err = 0;

	assert_locked(engine);
	if (find_rename(engine, node, before))
		uploads_expedite(engine, begun.began);
	while (!err) {
		const struct rename *rename;
		bool blocked;

		atomically (engine) {
			rename = find_rename(engine, node, before);
			blocked = rename && is_blocked(engine, rename, begun.began);
		}
		if (!rename || blocked)
			return blocked ? -EIO : 0;
		err = engine_wait_for_remote(engine, &engine->remote_changed, caller,
		                             caller_waiting_since(&begun, rename->progress_at) +
		                                     AWAIT_TIMEOUT);
	}
	return err == -ETIME ? -EIO : err;
}
