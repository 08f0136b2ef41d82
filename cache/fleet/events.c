/* Turning what happens to nodes into timestamps, invalidations and announcements. */
#include "cache/fleet/private.h"

/* Whether any member may have learned of the file. */
static bool has_been_closed(const struct node *node)
{
	return node_timestamp(node) || node->row.key || is_peer_copy(node);
}

/* Gives a `cache` file a timestamp if it needs one. Returns the flags of its announcement. */
static unsigned stamp(struct engine *engine, struct node *node)
{
	struct sharing *sharing = &node->sharing;
	uint64_t revision = node->content.revision;
	bool written = !node->writers && node->content.complete.closed_revision == revision &&
	               sharing->stamped_revision != revision && !mirrors_origin(node);
	bool replaces = written && has_been_closed(node);
	bool renamed = sharing->renamed && !(node->state & NODE_WRITTEN);

	sharing->renamed = false;
	if (!written && !renamed)
		return 0;
	if (!has_been_closed(node))
		sharing->announced = ANNOUNCED_NOTHING;
	sharing->stamped_revision = revision;
	/* The close or the rename has reported a change of the row. */
	timestamp_renew(engine, node);
	return ANNOUNCE_CHECK | (replaces ? ANNOUNCE_NOTIFY : 0);
}

void fleet_node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	if (!is_file(node))
		return;
	copies_node_changed(engine, node, changes);
	if (changes & (CHANGED_LEFT_MEMORY | CHANGED_WRITERS) && !node->content.busy)
		node->sharing.loaded = false;
	if (!is_linked(node) || node->class == CLASS_LOCAL)
		return;
	unsigned flags = node->class == CLASS_CACHE ? stamp(engine, node) : 0;
	bool left = changes & (CHANGED_LEFT_MEMORY | CHANGED_LEFT_DISK);

	/* Notices have spared the file while it had writers (G9), who may not have changed it. */
	if (changes & CHANGED_WRITERS && node->class == CLASS_CACHE && has_been_closed(node))
		flags |= ANNOUNCE_CHECK;
	/* Most changes are the end of a read, and a large file's pages are too many to look at. */
	if (node->writers || (!flags && !left && is_announced_as_held(node)))
		return;
	uint64_t summary = announcement_summary(engine->fleet, node);
	uint64_t announced = node->sharing.announced;

	/* A file that is only in the bucket has no record, unless it has just left this machine. */
	if (!announced && summary == ANNOUNCED_NOTHING && !left)
		announced = summary;
	if (flags || (summary != announced && !node->sharing.queued))
		announce_node(engine, node, flags | (announced ? 0 : ANNOUNCE_CHECK));
}

void fleet_name_ending(struct engine *engine, struct node *node)
{
	uint64_t announced = node->sharing.announced;
	char path[KEY_SIZE];

	/* Its object is about to be deleted or moved, and peers' records still name it. */
	if (node->row.key)
		fleet_version_ending(engine, node);
	if (!is_file(node) || node->class == CLASS_LOCAL || announced == ANNOUNCED_NOTHING)
		return;
	node->sharing.announced = ANNOUNCED_NOTHING;
	if ((announced || node_timestamp(node) || (node->content.page_count && !node->writers)) &&
	    shared_path(engine, node, path))
		announce_path(engine, path, NULL);
}

void fleet_version_ending(struct engine *engine, struct node *node)
{
	int64_t timestamp = node_timestamp(node);
	char path[KEY_SIZE];

	if (!is_file(node) || node->class != CLASS_CACHE || is_peer_copy(node) ||
	    !shared_path(engine, node, path))
		return;
	invalidation_note(engine->fleet, KEY_OF_NAME, path, strlen(path),
	                  timestamp ? timestamp : clock_earlier(node->row.mtime, clock_wall()),
	                  false);
}

/* Tells all members that the node's path, and what is under it, has nothing from before now. */
static void invalidate(struct engine *engine, struct node *node, bool orphans)
{
	struct fleet *fleet = engine->fleet;
	struct fleet_record removal = {.kind = is_dir(node) ? RECORD_TREE_REMOVAL : RECORD_REMOVAL,
	                               .flags = orphans ? RECORD_ORPHANS : 0};
	char path[KEY_SIZE];

	if (!shared_path(engine, node, path))
		return;
	removal.timestamp = clock_later(clock_wall(), invalidation_of(fleet, path).here);
	if (is_file(node))
		removal.timestamp = clock_later(removal.timestamp, node_timestamp(node));
	invalidation_note_own(fleet, path, removal.timestamp);
	if (is_dir(node))
		invalidation_note(fleet, KEY_OF_TREE, path, strlen(path), removal.timestamp, true);
	/* The record of the removal takes the place of the node's. */
	node->sharing.announced = ANNOUNCED_NOTHING;
	announce_path(engine, path, &removal);
}

void fleet_note_removal(struct engine *engine, struct node *node, bool replaced)
{
	bool cache = node->class == CLASS_CACHE;

	/* A `keep` directory has a record if it is in a `cache` one, which takes settings. */
	if (is_dir(node) && (cache || (node->class == CLASS_KEEP && node->row.text)))
		invalidate(engine, node, !replaced);
	else if (is_file(node) && cache && (has_been_closed(node) || !node->writers))
		invalidate(engine, node, !replaced && !node->row.key);
}

/* Whether the file's name is the temporary one of a block, which is not worth a notice (G8). */
static bool has_temporary_name(const struct node *node)
{
	return !has_been_closed(node) ||
	       (!node->row.key && !is_peer_copy(node) && !node->sharing.served &&
	        !announcement_notifies(node) && clock_wall() - node_timestamp(node) < UPLOAD_DELAY);
}

void fleet_note_rename(struct engine *engine, struct node *node)
{
	if (is_dir(node))
		sweep_renamed(engine, node);
	/* A `keep` directory may have `cache` ones under it. */
	if (is_dir(node) && node->class != CLASS_LOCAL)
		invalidate(engine, node, false);
	if (!is_file(node) || node->class != CLASS_CACHE)
		return;
	if (!has_temporary_name(node))
		invalidate(engine, node, !node->row.key);
	node->sharing.renamed = true;
	/* The writer uploads the old name at most, so the file is this member's own from now on. */
	if (is_peer_copy(node) && !node->content.origin_limit)
		node_end_peer_copy(node);
}

void fleet_note_access(struct engine *engine, struct node *node)
{
	if (node->class != CLASS_CACHE || !is_linked(node) ||
	    !(is_dir(node) || (is_file(node) && has_been_closed(node))))
		return;
	/* A file that is being written gets its timestamp and its notice when it is closed. */
	if (is_file(node) && !(node->state & NODE_WRITTEN))
		timestamp_renew(engine, node);
	announce_node(engine, node, ANNOUNCE_NOTIFY | ANNOUNCE_RENEW);
}

enum tier fleet_note_open(struct node *node, enum tier found)
{
	struct sharing *sharing = &node->sharing;
	bool from_peer = sharing->unread || (found == TIER_REMOTE && is_peer_copy(node));

	sharing->unread = sharing->loaded = false;
	sharing->hit_awaited =
	        !from_peer && found == TIER_REMOTE && node->row.size > ENGINE_WHOLE_FILE;
	return from_peer ? TIER_PEER : found;
}
