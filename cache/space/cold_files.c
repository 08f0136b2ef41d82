/*
 * Disk room for the part of a file that only its object has. That part is downloaded before the
 * object is replaced or deleted (U2), and cannot be dropped meanwhile, so it is rationed (S7).
 */
#include "cache/space/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/units.h"

/* What the disk has yet to give for the object's first `end` bytes. */
static uint64_t missing_bytes(const struct node *node, uint64_t end)
{
	const struct content *content = &node->content;
	uint64_t limit = min_u64(content->origin_limit, end), missing = limit;

	for (uint32_t i = 0, count = page_seek(node, pages_in(limit)); i < count; i++) {
		const struct page *page = content->pages[i];

		if (page->slot || page->flags & PAGE_DIRTY)
			missing -= page_span(page->index, limit);
	}
	return missing;
}

/* The room that there is once the other files have been dropped, as far as they may be now. */
static uint64_t room_now(const struct engine *engine, const struct node *node)
{
	const struct budget *budget = &engine->disk_budget;
	uint64_t own = node->row.droppable ? node->row.disk_bytes : 0;

	return excess(budget->limit,
	              excess(budget->used, excess(stored_totals(engine)->droppable_bytes, own)));
}

/*
 * The same once the other files have been uploaded too. The backlog counts bytes that are not on
 * disk, so this may be too much.
 */
static uint64_t room_in_time(const struct engine *engine, const struct node *node)
{
	const struct totals *totals = stored_totals(engine);
	uint64_t own = node->row.since && !is_synced(node) ? node->row.size : 0;
	uint64_t staying = max_u64(totals->disk_pinned_bytes, content_disk_bytes(node));

	return min_u64(room_now(engine, node) + excess(totals->backlog_bytes, own),
	               excess(engine->disk_budget.limit, node->row.pin ? 0 : staying));
}

/* What downloads for an upload may take of some room. The rest is for writers. */
static uint64_t upload_share(uint64_t room)
{
	return room - min_u64(room / 8, GIB);
}

/* The least room of which `bytes` are no more than that share. */
static uint64_t room_for_share(uint64_t bytes)
{
	return bytes + min_u64(bytes / 7 + 1, GIB);
}

static int refuse_change(struct engine *engine, const struct node *node, uint64_t missing,
                         uint64_t added)
{
	engine->counters.space_refusals++;
	log_warn("no space to change %s: %s of it would have to be downloaded, and the disk tier "
	         "can spare %s; raise --disk-size, or write the file anew",
	         node_display_path(node).text, units_size(missing).text,
	         units_size(excess(upload_share(room_in_time(engine, node)), added)).text);
	return -ENOSPC;
}

/* The download for an upload is never refused, so the change that calls for it is. Waits. */
static int await_quota_to_change(struct engine *engine, const struct caller *caller,
                                 struct node *node, uint64_t end, uint64_t added)
{
	uint64_t limit = min_u64(node->content.origin_limit, end);
	uint64_t missing = excess(limit, node->content.local_bytes);

	return missing && limit <= ENGINE_WHOLE_FILE && node->class != CLASS_CACHE
	               ? quota_await_room(engine, caller, node, missing + added)
	               : 0;
}

/*
 * A change is accepted only while the rest of its file would fit at once. So the file that was
 * changed last can always be uploaded, which gives the one before it its room back.
 */
int disk_await_room_to_change(struct engine *engine, const struct caller *caller, struct node *node,
                              uint64_t end, uint64_t added)
{
	int err = await_quota_to_change(engine, caller, node, end, added);

	assert_locked(engine);
	for (bool collected = false; !err; collected = true) {
		uint64_t limit = min_u64(node->content.origin_limit, end);

		/* The upload of a large file copies the rest, or passes it through memory. */
		if (limit > ENGINE_WHOLE_FILE && node->row.etag)
			return 0;
		/* This spares most writes a pass over the pages. */
		if (!limit || limit + added <= upload_share(room_now(engine, node)) ||
		    !node_is_uploaded(engine, node))
			return 0;
		uint64_t missing = missing_bytes(node, end);

		disk_has_room(engine, 0);
		if (!missing || missing + added <= upload_share(room_now(engine, node)))
			return 0;
		/* The totals are as of the last commit. */
		if (!collected)
			err = disk_collect(engine);
		else if (missing + added > upload_share(room_in_time(engine, node)))
			err = refuse_change(engine, node, missing, added);
		else
			err = disk_await_room(engine, caller, node,
			                      room_for_share(missing + added));
	}
	return err;
}

static bool copy_could_fit(const struct engine *engine, const struct node *node)
{
	return missing_bytes(node, node->row.size) <= room_in_time(engine, node);
}

int disk_check_copy(struct engine *engine, const struct node *node)
{
	int err = copy_could_fit(engine, node) ? 0 : disk_collect(engine);

	if (err || copy_could_fit(engine, node))
		return err;
	log_warn("no space to load %s onto the disk tier, which can spare %s; raise --disk-size",
	         node_display_path(node).text, units_size(room_in_time(engine, node)).text);
	return -ENOSPC;
}

bool disk_is_half_free(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	return room_now(engine, node) >= engine->disk_budget.limit / 2 + bytes;
}

static void release_claim(struct space *space, struct content *content)
{
	*(content->claimed_for_readers ? &space->claimed_for_readers
	                               : &space->claimed_for_uploads) -= content->claim;
	content->claim = 0;
	content->claimed_for_readers = false;
}

/* Claims the file's slots, and `missing` more, if removed files then have half the room at most. */
static bool claim_for_readers(struct space *space, struct node *node, uint64_t missing,
                              uint64_t room)
{
	uint64_t local = content_disk_bytes(node);

	if (space->claimed_for_readers + local + missing > (room + local) / 2)
		return false;
	node->content.claimed_for_readers = true;
	node->content.claim = local + missing;
	space->claimed_for_readers += node->content.claim;
	return true;
}

void space_note_delete(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	if (node->handles && is_synced(node) && node_may_give_way(node) &&
	    !claim_for_readers(engine->space, node, 0, room_in_time(engine, node)))
		node_drop(engine, node);
}

int disk_claim(struct engine *engine, struct node *node)
{
	struct space *space = engine->space;
	struct content *content = &node->content;

	assert_locked(engine);
	assert_rule(S7, node->state & NODE_SENDING);
	int err = commit(engine);
	uint64_t missing = missing_bytes(node, node->row.size);

	if (err || !missing)
		return err;
	release_claim(space, content);
	disk_has_room(engine, 0);
	/* Busy writers keep the disk full, so a small download waits for room among them. */
	uint64_t room = min_u64(room_in_time(engine, node),
	                        max_u64(room_now(engine, node), engine->disk_budget.limit / 8));

	if (!is_linked(node))
		return claim_for_readers(space, node, missing, room) ? 0 : -ENOSPC;
	if (space->claimed_for_uploads + missing > upload_share(room)) {
		if (space->claimed_for_uploads)
			return -EBUSY;
		/* Changed files must not each hold a part of the room that the others wait for. */
		if (missing <= upload_share(room_in_time(engine, node)))
			drop_copies_in_use(engine, room_for_share(missing) - room, false);
		return -ENOSPC;
	}
	content->claim = missing;
	space->claimed_for_uploads += content->claim;
	return 0;
}

void disk_claim_check(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;

	if (content->claim && !(node->state & NODE_SENDING) &&
	    !(content->claimed_for_readers && node->handles))
		release_claim(engine->space, content);
}
