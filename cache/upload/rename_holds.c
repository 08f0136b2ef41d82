/*
 * Which writes and deletions wait for a directory's rename. If this mount dies at any moment, other
 * mounts must find the directory whole under one of its names (U6). Under order=safe, they must not
 * see a marker or a deletion before they see the renamed files that it had to follow.
 */
#include "cache/upload/private.h"

#include "cache/upload/order.h"
#include "cache/upload/renames.h"
#include "util/text.h"

/* Whether a node with this turn had to follow files that the rename hides, or would have had to. */
static bool goes_after(const struct rename *rename, int64_t turn)
{
	return rename->phase != PREPARED && !rename->stuck && turn >= rename->since;
}

/* Whether a file, in the directory with the prefix `above`, could be a marker of the renamed one.
 */
static bool may_be_marker(const struct rename *rename, const struct node *node, const char *above)
{
	/* The rename itself waits for a file that has been moved out of the new name. */
	return node->row.size * 2 < rename->largest && text_starts_with(rename->record.to, above) &&
	       !(node->row.key && key_is_under(node->row.key, rename->record.to));
}

/* Whether writing the key would replace an object of the old name, which has to stay whole. */
static bool spoils_old_name(struct engine *engine, const struct rename *rename,
                            const struct node *node, const char *key)
{
	struct node *holder;

	/* While the rename is COPIED, it may be waiting for this node to leave the new name. */
	return rename->phase != PREPARED && !rename->stuck &&
	       key_is_under(key, rename->record.from) &&
	       !(rename->phase == COPIED && node->row.key &&
	         key_is_under(node->row.key, rename->record.to)) &&
	       !node_with_key(engine, key, &holder) && holder != node && holder->row.etag &&
	       holder->row.since <= rename->barrier &&
	       rename_dir_is_at(engine, rename, rename->record.to);
}

static const struct rename *rename_before_write(struct engine *engine, const struct node *node)
{
	char key[KEY_SIZE], above[KEY_SIZE];

	if (key_of(engine, node, key))
		return NULL;
	bool ordered = !is_dir(node) && node_is_ordered(node) && dir_prefix(node->parent, above);
	int64_t turn = order_present_turn(engine, node);

	list_each (link, &engine->uploads->renames) {
		const struct rename *rename = rename_of(link);

		if (key_is_under(key, rename->record.to)
		            ? rename->phase == BEGUN
		            : spoils_old_name(engine, rename, node, key) ||
		                      (ordered && goes_after(rename, turn) &&
		                       may_be_marker(rename, node, above)))
			return rename;
	}
	return NULL;
}

/* Whether a node of another kind needs the key to go before it can be written (U5). */
static bool is_in_the_way(const char *key, const struct node *node)
{
	return node && is_dir(node) == (node_path_length(node) == strlen(key));
}

static const struct rename *rename_before_deletion(struct engine *engine,
                                                   const struct node *tombstone)
{
	const char *key = tombstone->row.key;

	if (!key || renames_hide_key(engine, key) ||
	    is_in_the_way(key, key_nearest_node(engine, key)))
		return NULL;
	bool ordered = order_binds_deletion(engine, tombstone);
	int64_t turn = order_present_turn(engine, tombstone);

	list_each (link, &engine->uploads->renames) {
		const struct rename *rename = rename_of(link);

		if ((rename->phase != PREPARED && key_is_under(key, rename->record.from)) ||
		    (ordered && goes_after(rename, turn)))
			return rename;
	}
	return NULL;
}

const struct rename *rename_before(struct engine *engine, const struct node *node)
{
	if (!engine->uploads->rename_count)
		return NULL;
	if (is_linked(node))
		return rename_before_write(engine, node);
	return node->row.queue == QUEUE_DOUBT ? NULL : rename_before_deletion(engine, node);
}

bool renames_hide_key(const struct engine *engine, const char *key)
{
	list_each (link, &engine->uploads->renames)
		if (rename_of(link)->phase >= OPEN && key_is_under(key, rename_of(link)->record.to))
			return true;
	return false;
}

bool renames_lack_room(const struct engine *engine)
{
	list_each (link, &engine->uploads->renames)
		if (rename_of(link)->refusals >= ROOM_ATTEMPTS)
			return true;
	return false;
}

void renames_note_sent(struct engine *engine, const struct node *node, const char *key)
{
	list_each (link, &engine->uploads->renames) {
		struct rename *rename = rename_of(link);

		if (!key_is_under(key, rename->record.to))
			continue;
		if (node_is_pending(node))
			rename->since = clock_earlier(rename->since, node->row.since);
		/* A file that is written all the time must not pass for the rename's progress. */
		if (node->row.since <= rename->barrier) {
			rename->progress_at = clock_now();
			rename->stuck = false;
		}
	}
}
