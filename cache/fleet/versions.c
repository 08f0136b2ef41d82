/* Describing a node's version, comparing it with other members', and giving it up for theirs. */
#include "cache/fleet/private.h"

#include "cache/index/index.h"
#include "cache/node/attributes.h"
#include "util/text.h"

/* How far ahead of this machine's another member's clock may be. */
#define MAX_CLOCK_LEAD (3600 * SECOND)

bool has_object(const struct node *node)
{
	return is_synced(node) && node->row.etag && !(node->row.flags & ROW_MOVED);
}

bool is_shareable(const struct node *node)
{
	if (!is_file(node) || !is_linked(node) || node->writers || node->class == CLASS_LOCAL)
		return false;
	return has_object(node) ||
	       (node->class == CLASS_CACHE && node->row.size <= MAX_HASHED_SIZE);
}

bool is_held(const struct node *node)
{
	return is_shareable(node) && content_source(node) <= TIER_DISK;
}

uint64_t version_checksum(const struct node *node)
{
	if (mirrors_origin(node) && node->row.checksum)
		return node->row.checksum;
	return node->sharing.checksum_revision == node->content.revision ? node->sharing.checksum
	                                                                 : 0;
}

bool needs_checksum(const struct node *node)
{
	return !has_object(node) && !version_checksum(node) && is_held(node);
}

bool is_same_version(const struct node *node, const struct fleet_record *record)
{
	uint64_t checksum = version_checksum(node);

	if (record->kind != RECORD_FILE || record->size != node->row.size)
		return false;
	if (checksum && record->checksum)
		return checksum == record->checksum;
	return has_object(node) && !strcmp(node->row.etag, record->etag);
}

bool shared_path(const struct engine *engine, const struct node *node, char path[KEY_SIZE])
{
	if (is_file(node))
		return !key_of(engine, node, path);
	return is_dir(node) && node->parent && !node_path(node, path, KEY_SIZE);
}

struct node *node_at(struct engine *engine, const char *path)
{
	struct node *node = key_nearest_node(engine, path);
	char found[KEY_SIZE];

	if (!node || node_path(node, found, sizeof(found)) || strcmp(found, path) != 0)
		return NULL;
	node_refresh(engine, node);
	return node;
}

/* Sets the record's `reach` and `ancestry`, given its `gid`. Each mount has a root of its own. */
static void describe_ancestors(const struct node *node, struct fleet_record *record)
{
	uint64_t hash = 0;

	record->reach = ALLPERMS;
	for (const struct node *dir = node->parent; dir && dir->parent; dir = dir->parent) {
		const struct row *row = &dir->row;
		uint32_t mode = attributes_are_provisional(dir) ? S_IRWXU : row->mode & ACCESSPERMS;
		const uint64_t words[] = {hash, mode, row->uid, row->gid};

		hash = page_hash(words, sizeof(words));
		if (mode & S_IXGRP && mode & S_IXOTH)
			continue;
		record->reach &=
		        ~(mode & S_IXGRP && row->gid == record->gid ? S_IRWXO : S_IRWXG | S_IRWXO);
	}
	record->ancestry = (uint32_t)hash;
}

void record_describe(const struct node *node, struct fleet_record *out)
{
	const struct row *row = &node->row;
	bool assumed = row->flags & ROW_ATTRIBUTES_ASSUMED && !node_timestamp(node) &&
	               !(attributes_unsent(node) & ACCESS_FIELDS);

	*out = (struct fleet_record){
	        .kind = is_dir(node) ? RECORD_DIR : RECORD_FILE,
	        .flags = (node->class == CLASS_CACHE ? RECORD_CACHE : 0) |
	                 (assumed ? RECORD_ASSUMED : 0),
	        .mode = (uint16_t)(row->mode & ALLPERMS),
	        .uid = row->uid,
	        .gid = row->gid,
	        .mtime = row->mtime,
	};
	describe_ancestors(node, out);
	if (is_dir(node))
		return;
	out->timestamp = node_timestamp(node);
	out->size = row->size;
	out->checksum = version_checksum(node);
	if (has_object(node)) {
		text_copy(out->etag, sizeof(out->etag), row->etag);
		out->object_mtime = row->object_mtime;
	}
}

void record_adopt(struct engine *engine, struct node *node, const struct fleet_record *record)
{
	struct fleet_record here = {.gid = record->gid};
	struct row *row = &node->row;

	if (is_file(node))
		node_set_timestamp(node, record->timestamp);
	node_changed(engine, node, CHANGED_ROW);
	if (record->flags & RECORD_ASSUMED)
		return;
	describe_ancestors(node, &here);
	/* A directory is not narrowed, as the files under it are. */
	mode_t reach = is_dir(node) || here.ancestry == record->ancestry ? ALLPERMS : record->reach;

	row->mode = (row->mode & S_IFMT) | (record->mode & reach);
	row->uid = record->uid;
	row->gid = record->gid;
	row->flags = (row->flags & ~ROW_ATTRIBUTES_ASSUMED) | ROW_ATTRIBUTES_CHECKED;
}

void timestamp_renew(struct engine *engine, struct node *node)
{
	int64_t earlier = node_timestamp(node);
	char path[KEY_SIZE];

	/* A version voids all timestamps before its own, so the next one may be taken already. */
	if (shared_path(engine, node, path))
		earlier = clock_later(earlier, invalidation_of(engine->fleet, path).here + 1);
	node_set_timestamp(node, clock_later(clock_wall(), earlier + 1));
}

int64_t timestamp_limit(void)
{
	return clock_wall() + MAX_CLOCK_LEAD;
}

bool invalidate_file(struct engine *engine, struct node *node, int64_t timestamp, int64_t slack,
                     bool orphaned)
{
	const struct row *row = &node->row;
	int64_t own = node_timestamp(node);

	if (!timestamp || !is_file(node) || !is_linked(node) || node->class != CLASS_CACHE ||
	    node->writers || row->flags & ROW_KEEP_OBJECT)
		return false;
	if (!own && has_object(node)) {
		orphaned = false;
		own = row->object_mtime - (remote_clock(engine->remote) - clock_wall()) + slack;
	}
	/* A pin passes to the next version only if the bucket's news brings that. */
	if ((own ? own : row->ctime) > timestamp || (row->pin && has_object(node) && !orphaned))
		return false;
	/* A listing may show the object again before it is replaced or deleted. */
	if (has_object(node))
		invalidation_note_object(engine->fleet, node, timestamp);
	if ((orphaned && !engine->read_only) || !index_forget(engine, node))
		node_remove(engine, node, true);
	return true;
}
