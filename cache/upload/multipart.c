/*
 * The journal of multipart uploads, by which those that are cut short get aborted, even after a
 * crash. An upload is recorded twice: by its key before it is created, and then by its id.
 */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

#include <inttypes.h>

/* The kinds of the catalog's notes. One is named by an upload's id, and its value is the key. */
#define BY_ID "upload"
/* The other is named by a key, and its value is the remote's time before the first creation. */
#define BY_KEY "upload-start"

/* A multipart upload that the bucket may still be charging for. */
struct multipart {
	struct list link;
	bool orphan;         /* its request has ended */
	bool cannot_land;    /* it has been aborted once, or never can be */
	bool visited;        /* uploads_abort_orphans() is at it, so nobody else may free it */
	bool leaving;        /* its note is being erased */
	int64_t since;       /* without an id: as in its note */
	int64_t watch_until; /* and when its creation can no longer land */
	char key[KEY_SIZE];
	char id[]; /* empty while it is unknown */
};

static struct multipart *multipart_add(struct engine *engine, const char *key, const char *id)
{
	size_t size = strlen(id) + 1;
	struct multipart *multipart = calloc(1, sizeof(*multipart) + size);

	if (multipart) {
		text_copy(multipart->key, sizeof(multipart->key), key);
		memcpy(multipart->id, id, size);
		list_append(&engine->uploads->multiparts, &multipart->link);
	}
	return multipart;
}

static void multipart_free(struct multipart *multipart)
{
	list_remove(&multipart->link);
	free(multipart);
}

/* Waits. */
static int erase_note(struct engine *engine, struct multipart *multipart)
{
	bool has_id = multipart->id[0];

	multipart->leaving = true;
	int err = commit_note(engine, has_id ? BY_ID : BY_KEY,
	                      has_id ? multipart->id : multipart->key, NULL);

	multipart->leaving = false;
	if (!has_id)
		pthread_cond_broadcast(&engine->remote_changed);
	return err;
}

/* Removes a request's record. If its note stays, aborting the upload later does no harm. Waits. */
static void forget(struct engine *engine, struct multipart **multipart)
{
	if (erase_note(engine, *multipart))
		return;
	multipart_free(*multipart);
	*multipart = NULL;
}

/* Waits. */
static int commit_note_durably(struct engine *engine, const char *kind, const char *name,
                               const char *value)
{
	int err = commit_note(engine, kind, name, value);

	/* commit_durably() syncs nothing unless some change is pending, so this makes one. */
	facts_changed(engine);
	return err ? err : commit_durably(engine);
}

static struct multipart *find(struct engine *engine, const char *key, const char *id)
{
	list_each (link, &engine->uploads->multiparts) {
		struct multipart *multipart = CONTAINER_OF(link, struct multipart, link);

		if (!strcmp(multipart->key, key) && !strcmp(multipart->id, id))
			return multipart;
	}
	return NULL;
}

static void make_orphan(struct engine *engine, struct multipart **multipart)
{
	if (!*multipart)
		return;
	(*multipart)->orphan = true;
	*multipart = NULL;
	timer_wake(engine, TIMER_MAINTENANCE, SECOND);
}

static void journal_abandon(struct journal *journal)
{
	if (journal->creating)
		journal->creating->watch_until = clock_now() + DOUBT_LASTS;
	make_orphan(journal->engine, &journal->creating);
	make_orphan(journal->engine, &journal->unfinished);
}

int journal_finish(struct journal *journal, int err, struct problem *problem)
{
	journal_abandon(journal);
	return err && err == journal->err ? classify_commit_error(err, problem) : err;
}

/* Ends a callback that has made a commit. */
static int end_callback(struct journal *journal, int err)
{
	journal->err = err;
	return unlock_and_return(journal->engine, err);
}

/* Records the key. It has at most one record without an id, so an orphaned one is taken over. */
static int journal_creating(void *context, const char *key)
{
	struct journal *journal = context;
	struct engine *engine = journal->engine;
	struct multipart *record;
	char since[24];

	engine_lock(engine);
	journal_abandon(journal);
	while ((record = find(engine, key, "")) && record->leaving)
		engine_wait(engine, &engine->remote_changed, NULL);
	if (!record && (record = multipart_add(engine, key, "")))
		record->since = remote_clock(engine->remote);
	if (!record)
		return unlock_and_return(engine, -ENOMEM);
	record->orphan = false;
	journal->creating = record;
	text_format(since, sizeof(since), "%" PRId64, record->since);
	return end_callback(journal, commit_note_durably(engine, BY_KEY, key, since));
}

/* The key's record is still needed if it was an orphan's, whose upload has yet to be found. */
static void journal_created(void *context)
{
	struct journal *journal = context;

	engine_lock(journal->engine);
	if (!journal->creating->watch_until && !journal->creating->visited)
		forget(journal->engine, &journal->creating);
	make_orphan(journal->engine, &journal->creating);
	engine_unlock(journal->engine);
}

static int journal_began(void *context, const char *key, const char *upload_id)
{
	struct journal *journal = context;
	struct engine *engine = journal->engine;

	engine_lock(engine);
	make_orphan(engine, &journal->unfinished);
	journal->unfinished = multipart_add(engine, key, upload_id);
	if (!journal->unfinished)
		return unlock_and_return(engine, -ENOMEM);
	/*
	 * Only a bucket calls journal_creating(). A folder calls this for every put, and is spared
	 * the sync, since its listings remove the tmp files that a power loss leaves.
	 */
	return end_callback(journal, journal->creating
	                                     ? commit_note_durably(engine, BY_ID, upload_id, key)
	                                     : commit_note(engine, BY_ID, upload_id, key));
}

static void journal_ended(void *context, const char *upload_id)
{
	struct journal *journal = context;

	(void)upload_id;
	engine_lock(journal->engine);
	forget(journal->engine, &journal->unfinished);
	engine_unlock(journal->engine);
}

/*
 * The new object may be in place before this node hears of it, and is then known by its mark (U7).
 * The same sync makes the version that was sent the oldest that a power loss can bring back.
 */
static int journal_completing(void *context, uint64_t mark)
{
	struct journal *journal = context;
	struct engine *engine = journal->engine;

	if (!journal->patched)
		return 0;
	engine_lock(engine);
	journal->patched->row.checksum = mark;
	node_changed(engine, journal->patched, CHANGED_ROW);
	return end_callback(journal, commit_durably(engine));
}

struct remote_journal journal_callbacks(struct journal *journal)
{
	return (struct remote_journal){.began = journal_began,
	                               .ended = journal_ended,
	                               .context = journal,
	                               .creating = journal_creating,
	                               .created = journal_created,
	                               .completing = journal_completing};
}

static int load_by_id(void *engine, const char *id, const char *key)
{
	struct multipart *multipart = multipart_add(engine, key, id);

	if (multipart)
		multipart->orphan = true;
	return multipart ? 0 : -ENOMEM;
}

static int load_by_key(void *engine, const char *key, const char *since)
{
	struct multipart *multipart = multipart_add(engine, key, "");

	if (!multipart)
		return -ENOMEM;
	multipart->orphan = true;
	multipart->since = strtoll(since, NULL, 10);
	multipart->watch_until = clock_now() + DOUBT_LASTS;
	return 0;
}

int uploads_load_orphans(struct engine *engine)
{
	assert_locked(engine);
	int err = catalog_each_note(engine->catalog, BY_ID, load_by_id, engine);

	return err ? err : catalog_each_note(engine->catalog, BY_KEY, load_by_key, engine);
}

void multiparts_free(struct uploads *uploads)
{
	for (struct list *link; (link = list_shift(&uploads->multiparts));)
		free(CONTAINER_OF(link, struct multipart, link));
}

/* One search for the uploads of a key that have no record. */
struct sweep {
	struct engine *engine;
	const struct multipart *record;
	bool put_off; /* an upload was spared that may be a stray after all */
};

static bool is_in_use(void *context, const char *upload_id)
{
	struct sweep *sweep = context;

	engine_lock(sweep->engine);
	bool known = find(sweep->engine, sweep->record->key, upload_id);
	bool creating = !sweep->record->orphan;

	engine_unlock(sweep->engine);
	sweep->put_off |= creating;
	return known || creating;
}

/* Returns 0 once the orphan can be forgotten, and -EINPROGRESS while it is watched. Waits. */
static int abort_orphan(struct engine *engine, const struct caller *caller,
                        const struct multipart *orphan)
{
	struct remote_call call = {.cancel = &caller->cancel};
	struct sweep sweep = {.engine = engine, .record = orphan};
	const struct remote_strays strays = {orphan->key, orphan->since, is_in_use, &sweep};
	int64_t asked_at = clock_now();

	engine_unlock(engine);
	int err = orphan->id[0] ? remote_abort(engine->remote, &call, orphan->key, orphan->id)
	                        : remote_abort_strays(engine->remote, &call, &strays);

	engine_lock(engine);
	if (!orphan->orphan || sweep.put_off)
		return -EINPROGRESS;
	/* A policy that forbids the search will go on doing so, unlike expired credentials. */
	if (err == -EINVAL || (err == -EACCES && !call.locked_out && !orphan->id[0] &&
	                       asked_at > orphan->watch_until)) {
		log_warn("an unfinished upload of %s may be left in the remote: %s", orphan->key,
		         call.problem.text);
		return 0;
	}
	return !err && !orphan->id[0] && asked_at < orphan->watch_until ? -EINPROGRESS : err;
}

int uploads_abort_orphans(struct engine *engine, const struct caller *caller)
{
	struct list *all = &engine->uploads->multiparts;
	int result = 0;

	assert_locked(engine);
	for (struct list *link = all->next; link != all;) {
		struct multipart *multipart = CONTAINER_OF(link, struct multipart, link);

		if (!multipart->orphan) {
			link = link->next;
			continue;
		}
		/* Its place in the list has to outlast the waits. */
		multipart->visited = true;
		int err = abort_orphan(engine, caller, multipart);

		if (!err)
			err = erase_note(engine, multipart);
		multipart->visited = false;
		link = link->next;
		if (!err)
			multipart_free(multipart);
		else if (err == -EINPROGRESS || err == -EACCES)
			result = err;
		else
			return err;
	}
	return result;
}

int orphans_fence(struct engine *engine, const char *key, struct problem *problem)
{
	struct list *all = &engine->uploads->multiparts;

	for (struct list *link = all->next; link != all;) {
		struct multipart *orphan = CONTAINER_OF(link, struct multipart, link);
		struct remote_call call = {.cancel = &engine->background.cancel};

		link = link->next;
		if (!orphan->orphan || !orphan->id[0] || orphan->cannot_land ||
		    strcmp(orphan->key, key) != 0)
			continue;
		char *id = strdup(orphan->id);

		engine_unlock(engine);
		int err = id ? remote_abort(engine->remote, &call, key, id) : -ENOMEM;

		engine_lock(engine);
		/* An abort that will never be allowed must not hold up the file for ever. */
		if ((err == -EACCES && !call.locked_out) || err == -EINVAL)
			err = 0;
		if (!err && (orphan = find(engine, key, id)))
			orphan->cannot_land = true;
		free(id);
		*problem = call.problem;
		if (err)
			return err;
		link = all->next;
	}
	return 0;
}
