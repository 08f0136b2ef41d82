/*
 * Comparing a remote's listing with the catalog, to tell whether the catalog describes it.
 *
 * An S3 ETag depends only on the bytes, so any bucket that was given the same file shows the same
 * one. The date of the upload is what tells an original from a copy.
 */
#include "cache/index/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/walk.h"
#include "util/text.h"

#define FOUND_ORIGINAL (-EALREADY) /* from a visit, to end the listing */
/* The catalog dates an upload by its reply, which comes later and counts in whole seconds. */
#define DATE_TOLERANCE (2 * SECOND)
/* The most objects whose tags one comparison asks for. */
#define MAX_HEADS 32
#define COUNT_BATCH 256

struct comparison {
	struct engine *engine;
	const struct cancel *cancel;
	bool own_uploads_only;
	struct evidence *evidence;
	uint64_t matches; /* listed objects whose ETag is the one in the catalog */
	unsigned heads;
};

struct row_batch {
	char after[KEY_SIZE];
	uint64_t inos[COUNT_BATCH];
	size_t count;
};

static int note_row(void *context, uint64_t ino, uint32_t mode, const char *key)
{
	struct row_batch *batch = context;

	(void)mode;
	text_copy(batch->after, sizeof(batch->after), key);
	batch->inos[batch->count++] = ino;
	return 0;
}

/* Moves on to the next batch of rows that have keys. Waits. */
static int next_keys(struct engine *engine, struct row_batch *batch)
{
	char after[KEY_SIZE];

	engine_yield(engine);
	text_copy(after, sizeof(after), batch->after);
	batch->count = 0;
	return rows_each_after(engine, 0, after, COUNT_BATCH, note_row, batch);
}

/* Adds the rows of the batch that have an ETag to *count. Waits. */
static int count_objects(struct engine *engine, const struct row_batch *batch, uint64_t *count)
{
	int err = 0;

	engine_unlock(engine);
	for (size_t i = 0; (!err || err == -ENOENT) && i < batch->count; i++) {
		struct record record;

		err = catalog_read(engine->catalog, batch->inos[i], &record);
		if (!err) {
			*count += record.row.etag != NULL;
			record_free(&record);
		}
	}
	engine_lock(engine);
	return err == -ENOENT ? 0 : err;
}

/*
 * Whether the catalog knows more objects than `limit`. Its totals do not say, since they also count
 * the keys of uploads that never landed. Waits.
 */
static int knows_more_than(struct engine *engine, uint64_t limit, bool *more)
{
	struct row_batch batch = {.count = COUNT_BATCH};
	uint64_t known = 0;
	int err = 0;

	while (!err && batch.count == COUNT_BATCH && known <= limit) {
		err = next_keys(engine, &batch);
		if (!err)
			err = count_objects(engine, &batch, &known);
	}
	*more = known > limit;
	return err;
}

static int is_keep_file(void *context, struct node *node)
{
	(void)context;
	return is_file(node) && is_linked(node) && node->class == CLASS_KEEP;
}

/* 1 if some `keep` file has a key or waits for one, 0 if none does, or an error. Waits. */
static int has_keep_files(struct engine *engine)
{
	struct row_batch batch = {.count = COUNT_BATCH};
	int result = scan_walk(engine, &engine->background, SCAN_QUEUE, QUEUE_KEEP,
	                       &(struct position){0}, is_keep_file, NULL);

	while (!result && batch.count == COUNT_BATCH) {
		result = next_keys(engine, &batch);
		for (size_t i = 0; !result && i < batch.count; i++) {
			struct node *node;
			int err = node_get(engine, batch.inos[i], &node);

			result = err == -ESTALE ? 0 : err ? -EIO : is_keep_file(NULL, node);
		}
	}
	return result;
}

/* What the catalog knows of one object. */
struct known_object {
	bool same_etag;
	int64_t date;
	uint64_t size;
};

/* -ENOENT if the catalog knows no version of the object. Called unlocked. */
static int look_up(struct engine *engine, const char *key, const char *etag,
                   struct known_object *out)
{
	struct record record;
	int err = catalog_find(engine->catalog, 0, key, &record);

	if (err)
		return err;
	if (record.row.etag)
		*out = (struct known_object){!strcmp(record.row.etag, etag),
		                             record.row.object_mtime, record.row.object_size};
	err = record.row.etag ? 0 : -ENOENT;
	record_free(&record);
	return err;
}

/*
 * Whether the object's tags show an upload by tierfs. A date that is close to the catalog's, but
 * not equal, counts only then. Called without the lock.
 */
static bool is_tierfs_upload(struct comparison *comparison, const char *key)
{
	struct engine *engine = comparison->engine;
	struct remote_call call = {.cancel = comparison->cancel, .check = REMOTE_CHECK_NONE};
	struct remote_object object;

	if (comparison->heads++ >= MAX_HEADS || remote_head(engine->remote, &call, key, &object))
		return false;
	engine_lock(engine);
	bool own = is_own_node_id(engine, object.tags.writer);

	engine_unlock(engine);
	return own || (object.tags.writer && !comparison->own_uploads_only);
}

/* The listing's callback, called without the lock. */
static int compare_object(void *context, const char *key, const struct remote_object *object)
{
	struct comparison *comparison = context;
	struct known_object known = {0};
	int err = look_up(comparison->engine, key, object->etag, &known);

	comparison->evidence->has_objects |= !text_starts_with(key, RESERVED_NAME "/");
	if (err)
		return err == -ENOENT ? 0 : err;
	/* A folder's ETags name inodes, so there a copy is known by its size and its date. */
	if (!known.same_etag) {
		comparison->matches += remote_folder(remote_url(comparison->engine->remote)) &&
		                       known.size == object->size && known.date == object->mtime;
		return 0;
	}
	comparison->matches++;
	comparison->evidence->has_original = known.date == object->mtime ||
	                                     (llabs(known.date - object->mtime) < DATE_TOLERANCE &&
	                                      is_tierfs_upload(comparison, key));
	return comparison->evidence->has_original ? FOUND_ORIGINAL : 0;
}

int evidence_gather(struct engine *engine, struct remote_call *call, bool own_uploads_only,
                    struct evidence *out)
{
	struct comparison comparison = {.engine = engine,
	                                .cancel = call->cancel,
	                                .own_uploads_only = own_uploads_only,
	                                .evidence = out};
	struct remote_listing listing = {.visit = compare_object, .context = &comparison};
	bool some_missing = false;

	*out = (struct evidence){0};
	int err = knows_more_than(engine, 0, &out->any_known);

	/* Even with nothing to compare, a remote that has never answered must not be recognised. */
	listing.max_keys = out->any_known ? 0 : 1;
	engine_unlock(engine);
	for (bool more = true; !err && more; more = out->any_known && listing.token)
		err = remote_list(engine->remote, call, &listing);
	engine_lock(engine);
	free(listing.token);
	if (out->has_original)
		return 0;
	if (!err && out->any_known)
		err = knows_more_than(engine, comparison.matches, &some_missing);
	out->has_all = !some_missing;
	if (!err)
		err = has_keep_files(engine);
	out->keep_at_stake = err > 0;
	return err > 0 ? 0 : err;
}
