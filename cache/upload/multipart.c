/*
 * The journal of multipart uploads, by which those that are cut short get aborted, even after a
 * crash.
 */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

/* The kind of the catalog's notes. Each is named by an upload's id, and its value is the key. */
#define JOURNAL "upload"

/* A multipart upload that the bucket may still be charging for. */
struct multipart {
	struct list link;
	char key[KEY_SIZE];
	char id[];
};

static struct multipart *multipart_new(const char *key, const char *id)
{
	size_t size = strlen(id) + 1;
	struct multipart *multipart = calloc(1, sizeof(*multipart) + size);

	if (multipart) {
		text_copy(multipart->key, sizeof(multipart->key), key);
		memcpy(multipart->id, id, size);
	}
	return multipart;
}

void journal_abandon(struct journal *journal)
{
	if (!journal->unfinished)
		return;
	list_append(&journal->engine->uploads->orphans, &journal->unfinished->link);
	journal->unfinished = NULL;
	timer_wake(journal->engine, TIMER_MAINTENANCE, SECOND);
}

static int journal_began(void *context, const char *key, const char *upload_id)
{
	struct journal *journal = context;

	engine_lock(journal->engine);
	journal_abandon(journal);
	journal->unfinished = multipart_new(key, upload_id);
	return unlock_and_return(journal->engine,
	                         journal->unfinished
	                                 ? commit_note(journal->engine, JOURNAL, upload_id, key)
	                                 : -ENOMEM);
}

static void journal_ended(void *context, const char *upload_id)
{
	struct journal *journal = context;

	engine_lock(journal->engine);
	/* If the note stays, aborting the upload later does no harm. */
	if (!commit_note(journal->engine, JOURNAL, upload_id, NULL)) {
		free(journal->unfinished);
		journal->unfinished = NULL;
	}
	engine_unlock(journal->engine);
}

struct remote_journal journal_callbacks(struct journal *journal)
{
	return (struct remote_journal){journal_began, journal_ended, journal};
}

static int load_orphan(void *context, const char *id, const char *key)
{
	struct engine *engine = context;
	struct multipart *orphan = multipart_new(key, id);

	if (orphan)
		list_append(&engine->uploads->orphans, &orphan->link);
	return orphan ? 0 : -ENOMEM;
}

int uploads_load_orphans(struct engine *engine)
{
	assert_locked(engine);
	return catalog_each_note(engine->catalog, JOURNAL, load_orphan, engine);
}

void orphans_free(struct uploads *uploads)
{
	for (struct list *link; (link = list_shift(&uploads->orphans));)
		free(CONTAINER_OF(link, struct multipart, link));
}

int uploads_abort_orphans(struct engine *engine)
{
	int err = 0;

	assert_locked(engine);
	for (struct list *link; !err && (link = list_shift(&engine->uploads->orphans));) {
		struct multipart *orphan = CONTAINER_OF(link, struct multipart, link);
		struct remote_call call = {.cancel = &engine->background.cancel};

		engine_unlock(engine);
		err = remote_abort(engine->remote, &call, orphan->key, orphan->id);
		engine_lock(engine);
		/* -EINVAL means that the remote will never accept this abort, so it is given up. */
		if (!err || err == -EINVAL)
			err = commit_note(engine, JOURNAL, orphan->id, NULL);
		if (err)
			list_append(&engine->uploads->orphans, link);
		else
			free(orphan);
	}
	return err;
}
