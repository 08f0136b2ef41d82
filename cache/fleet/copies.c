/* Copies: making them from records, and removing those that are useless or in the way (G7). */
#include "cache/fleet/private.h"

#include "cache/index/index.h"
#include "cache/node/departed.h"
#include "cache/space/space.h"
#include "util/text.h"

/*
 * A copy with no bytes promises what only its holder can keep, so it lasts no longer than this. By
 * then the holder's upload has usually ended too.
 */
#define RECENT_TIME(fleet) clock_later(5 * SECOND, 2 * (fleet)->patience)
/* The most copies that are looked at without releasing the lock. */
#define COPIES_BATCH 64

static void join(struct list *list, struct list *link, struct node *node)
{
	if (!list_linked(link))
		node_hold(node);
	list_remove(link);
	list_append(list, link);
}

static void leave(struct list *link, struct node *node)
{
	if (list_linked(link))
		node_release(node);
	list_remove(link);
}

static void mark_recent(struct engine *engine, struct node *node)
{
	join(&engine->fleet->recent, &node->sharing.recent_link, node);
	node->sharing.recent_until = clock_now() + RECENT_TIME(engine->fleet);
	timer_wake(engine, TIMER_COPIES, RECENT_TIME(engine->fleet));
}

static void set_kept(struct fleet *fleet, struct node *node, bool kept)
{
	struct sharing *sharing = &node->sharing;

	fleet->kept_bytes -= sharing->kept_bytes;
	sharing->kept_bytes = kept ? node->content.resident->bytes : 0;
	fleet->kept_bytes += sharing->kept_bytes;
	if (kept)
		join(&fleet->kept, &sharing->kept_link, node);
	else
		leave(&sharing->kept_link, node);
}

static int make_dir(struct engine *engine, struct node *dir, const char *name,
                    const struct fleet_record *record, struct node **out)
{
	*out = departed_from(engine, dir, name);
	int err = *out ? dir_return(engine, *out)
	               : node_make_default(engine, dir, name, S_IFDIR, out);

	if (err)
		return err;
	(*out)->row.flags |= ROW_IMPLIED;
	record_adopt(engine, *out, record);
	return 0;
}

int copy_make(struct engine *engine, struct node *dir, const char *name,
              const struct fleet_record *record, struct node **out)
{
	int err = key_check_name(engine, dir, name, record->kind == RECORD_DIR ? S_IFDIR : S_IFREG,
	                         0);

	assert_rule(G1, dir->class == CLASS_CACHE);
	if (err || record->kind == RECORD_DIR)
		return err ? err : make_dir(engine, dir, name, record, out);
	if (!record->checksum && !record->etag[0])
		return -EINVAL;
	err = node_make_default(engine, dir, name, S_IFREG, out);
	if (err)
		return err;
	struct node *node = *out;

	node->row.flags |= ROW_FROM_PEER;
	node->row.size = node->content.origin_limit = record->size;
	node->row.checksum = record->checksum;
	node->row.atime = node->row.mtime = record->mtime;
	node->sharing.announced = ANNOUNCED_NOTHING;
	node_changed(engine, node, CHANGED_PAGES);
	record_adopt(engine, node, record);
	mark_recent(engine, node);
	return 0;
}

void copy_settle_by_record(struct engine *engine, struct node *node,
                           const struct fleet_record *record)
{
	struct remote_object object = {.size = record->size,
	                               .mtime = record->object_mtime,
	                               .tags.checksum = record->checksum};

	text_copy(object.etag, sizeof(object.etag), record->etag);
	if (engine->remote && is_peer_copy(node) && object.etag[0])
		index_settle_copy(engine, node, &object);
}

static bool copies_crowd_memory(const struct engine *engine)
{
	const struct budget *budget = &engine->memory_budget;

	return engine->fleet->kept_bytes > budget->limit / 8 &&
	       !budget_fits(budget, 2 * memory_headroom(engine));
}

static bool lacks_bytes(const struct node *node)
{
	return !node->row.size || content_source(node) == TIER_REMOTE;
}

void copies_node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	struct fleet *fleet = engine->fleet;
	bool is_copy = is_peer_copy(node) && is_linked(node);

	if (!is_copy)
		leave(&node->sharing.recent_link, node);
	else if (lacks_bytes(node) && !list_linked(&node->sharing.recent_link))
		mark_recent(engine, node);
	set_kept(fleet, node, is_copy && node->content.resident && node->row.flags & ROW_WAS_READ);
	if (changes & CHANGED_USERS && copies_crowd_memory(engine))
		timer_wake(engine, TIMER_COPIES, 0);
}

static void review_recent(struct engine *engine, struct node *node)
{
	leave(&node->sharing.recent_link, node);
	if (!is_peer_copy(node) || !is_linked(node))
		return;
	if (node->handles || node->content.busy)
		mark_recent(engine, node);
	else if (lacks_bytes(node))
		node_remove(engine, node, true);
	else if (engine->remote)
		announce_node(engine, node, ANNOUNCE_CHECK);
}

int64_t copies_run(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;

	for (unsigned count = 0; count < COPIES_BATCH; count++) {
		struct node *oldest = list_empty(&fleet->recent)
		                              ? NULL
		                              : CONTAINER_OF(fleet->recent.next, struct node,
		                                             sharing.recent_link);

		if (copies_crowd_memory(engine)) {
			struct node *node =
			        CONTAINER_OF(fleet->kept.next, struct node, sharing.kept_link);

			/* One that is in use joins the list again when its users leave. */
			set_kept(fleet, node, false);
			if (is_peer_copy(node) && node_may_drop(node))
				node_remove(engine, node, true);
		} else if (oldest && oldest->sharing.recent_until <= clock_now()) {
			review_recent(engine, oldest);
		} else {
			return oldest ? oldest->sharing.recent_until : 0;
		}
	}
	engine_yield(engine);
	return clock_now();
}
