/* The module's state, and the record of this mount's own writes, which make observations stale. */
#include "cache/index/private.h"

#include "cache/index/history.h"
#include "cache/node/keys.h"
#include "cache/node/walk.h"
#include "util/text.h"

int index_create(struct engine *engine)
{
	struct index *index = calloc(1, sizeof(*index));

	if (!index)
		return -ENOMEM;
	engine->index = index;
	list_init(&index->passes);
	list_init(&index->deferrals);
	list_init(&index->uncovered);
	list_init(&index->questions);
	index->complete = index->settings_known = !engine->remote;
	return arrivals_create(engine) ? -ENOMEM : history_create(&index->history);
}

void index_destroy(struct engine *engine)
{
	if (!engine->index)
		return;
	identity_free(engine);
	arrivals_destroy(engine);
	deferrals_free(engine);
	uncovered_free(engine);
	free(engine->index->history);
	free(engine->index);
}

bool index_is_complete(const struct engine *engine)
{
	assert_locked(engine);
	return engine->index->complete && !arrivals_are_due(engine);
}

void index_mark_changed(struct engine *engine, const char *key)
{
	assert_locked(engine);
	history_note(engine->index->history, key_hash(key), clock_now());
	passes_note_key(engine, key);
}

/* Differs from key_hash(), so that a deletion under a marker is not a change of the marker. */
static uint64_t prefix_hash(const char *prefix)
{
	return name_hash(1, prefix);
}

void index_note_deletion(struct engine *engine, const char *key)
{
	char prefix[KEY_SIZE];

	assert_locked(engine);
	for (const char *slash = strchr(key, '/'); slash; slash = strchr(slash + 1, '/')) {
		text_copy(prefix, (size_t)(slash - key) + 2, key);
		history_note(engine->index->history, prefix_hash(prefix), clock_now());
	}
}

static int starts_with(void *context, uint64_t ino, uint32_t mode, const char *key)
{
	(void)ino, (void)mode;
	return text_starts_with(key, context);
}

/* Whether this mount may have been writing or deleting the file `a`, for the prefix `a/`. */
static bool file_was_changing(struct engine *engine, const char *prefix, int64_t seen_at)
{
	char key[KEY_SIZE];
	struct node *holder;

	text_copy(key, strlen(prefix), prefix);
	return history_changed_since(engine->index->history, key_hash(key), seen_at) ||
	       (!node_with_key(engine, key, &holder) &&
	        (holder->state & NODE_SENDING || holder->row.flags & ROW_IN_DOUBT));
}

/* Whether the marker has no holder, and its directory does not exist here. */
static bool is_unknown_marker(struct engine *engine, const char *key)
{
	struct node *node;

	/* A marker that has a holder is judged like any other key, by X1 and X2. */
	if (!node_with_key(engine, key, &node))
		return false;
	node = key_nearest_node(engine, key);
	return node && !(is_dir(node) && node_path_length(node) + 1 == strlen(key));
}

bool index_is_stale_marker(struct engine *engine, const char *key, int64_t seen_at)
{
	bool stale;

	assert_locked(engine);
	atomically (engine)
		stale = text_ends_with(key, "/") && is_unknown_marker(engine, key);
	if (!stale)
		return false;
	/*
	 * A deletion under it that has yet to end is in the catalog (U1). One that has ended since
	 * `seen_at` is in the history, which therefore has to be asked second.
	 */
	bool deleting = rows_each_after(engine, 0, key, 1, starts_with, (void *)key) == 1;

	atomically (engine)
		stale = is_unknown_marker(engine, key) &&
		        (deleting || file_was_changing(engine, key, seen_at) ||
		         history_changed_since(engine->index->history, prefix_hash(key), seen_at));
	return stale;
}
