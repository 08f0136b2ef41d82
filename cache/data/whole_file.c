/* Passing every page of a file through memory, to fetch it, verify it, or keep it locally. */
#include "cache/data/private.h"

#include "cache/node/journal.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"

/*
 * Loads each page in turn, while reading ahead, and calls `visit` with it resident. A `visit` that
 * has waited returns -ERESTART, to have the page loaded again. Waits.
 */
static int
for_each_page(struct engine *engine, const struct caller *caller, struct node *node, bool urgent,
              int (*visit)(struct engine *engine, const struct caller *caller, struct page *page))
{
	uint32_t window = read_ahead_limit(engine, content_source(node)), ahead = 0;

	for (uint32_t index = 0; index < pages_in(node->row.size);) {
		const struct content *content = &node->content;
		uint32_t at = page_seek(node, index);

		/* Holes are jumped over, so that a sparse file costs what it holds. */
		if (page_offset(index) >= content->origin_limit) {
			if (at == content->page_count)
				break;
			index = content->pages[at]->index;
		}
		ahead = pages_start_loads(engine, node, (uint32_t)max_u64(ahead, index),
		                          read_ahead_end(engine, node, index, window), urgent);
		int err = pages_load(engine, caller, node, index, index + 1);
		struct page *page = err ? NULL : page_find(node, index);

		if (page && page->flags & PAGE_RESIDENT)
			err = visit(engine, caller, page);
		if (err && err != -ERESTART)
			return err;
		index += !err;
	}
	return 0;
}

/* Lets eviction take the page, which it avoids while a page is read ahead. */
static int mark_read(struct engine *engine, const struct caller *caller, struct page *page)
{
	(void)engine, (void)caller;
	page->flags &= ~PAGE_READ_AHEAD;
	return 0;
}

/* 1 if the pages match the object's checksum, 0 if not, and -EAGAIN if a page's hash is unknown. */
static int matches_checksum(const struct node *node)
{
	uint64_t hashes[WHOLE_FILE_PAGES];
	uint32_t count = pages_in(node->row.size);

	for (uint32_t index = 0; index < count; index++) {
		const struct page *page = page_find(node, index);
		const struct slot *slot =
		        page && page->slot ? &node->content.slots[page->slot - 1] : NULL;

		if (page && page->flags & PAGE_HASHED)
			hashes[index] = page->hash;
		else if (slot && slot->length == page_span(index, node->row.size))
			hashes[index] = slot->hash;
		else
			return -EAGAIN;
	}
	return checksum_add_up(hashes, count) == node->row.checksum;
}

/* Forgets what was downloaded, so that it is fetched again. -EIO if it is on loan. Waits. */
static int discard_download(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct content *content = &node->content;
	int err = 0;

	while (!err && (content->busy || node->state & (NODE_FROZEN | NODE_WRITING_BACK)))
		err = node_wait(engine, node, caller);
	if (err || !mirrors_origin(node))
		return err;
	if (content->resident &&
	    (content->resident->loan.users || content->resident->loan.mapped_writable))
		return -EIO;
	content_forget_local(engine, node);
	return 0;
}

static bool needs_verifying(const struct node *node)
{
	return node->row.flags & ROW_UNVERIFIED && mirrors_origin(node) &&
	       node->row.size <= ENGINE_WHOLE_FILE;
}

static void note_verified(struct engine *engine, struct node *node)
{
	engine->counters.healed_files += node->content.mismatches > 0;
	node->content.mismatches = 0;
	node->row.flags &= ~ROW_UNVERIFIED;
	node_changed(engine, node, node->content.live_slots ? CHANGED_ROW : CHANGED_STATE);
}

int content_fetch(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct row *row = &node->row;
	uint8_t *mismatches = &node->content.mismatches;

	assert_locked(engine);
	/* One mismatch may be damage in transit. An attempt that lacks a hash proves nothing. */
	for (int attempt = 0; attempt < 8 && *mismatches < 2; attempt++) {
		int err = for_each_page(engine, caller, node, row->size <= ENGINE_WHOLE_FILE,
		                        mark_read);

		if (err || !needs_verifying(node))
			return err;
		int matches = matches_checksum(node);

		if (matches > 0) {
			note_verified(engine, node);
			return 0;
		}
		/* A peer's bytes say nothing about the object. */
		if (!matches && node->sharing.supplier)
			engine->hooks->peer_was_wrong(engine, node);
		else
			*mismatches += !matches;
		engine->counters.checksum_failures += !matches;
		err = discard_download(engine, caller, node);
		if (err)
			return err;
	}
	*mismatches = 0;
	log_error("the object for %s does not match its checksum%s", node_display_path(node).text,
	          node->class == CLASS_CACHE ? "; it is dropped" : "");
	if (node->class != CLASS_CACHE || !is_linked(node))
		return -EIO;
	/* A read-only mount never sends the deletion, whose tombstone would hide later versions. */
	if (engine->read_only)
		node_set_key(engine, node, NULL, NULL);
	node_remove(engine, node, true);
	return -EIO;
}

int pages_load_verified(struct engine *engine, const struct caller *caller, struct node *node,
                        uint32_t first, uint32_t end)
{
	for (;;) {
		int err = pages_load(engine, caller, node, first, end);

		if (err || !needs_verifying(node))
			return err;
		/* Pages that have left keep their hashes, so this seldom needs another download. */
		if (matches_checksum(node) > 0) {
			note_verified(engine, node);
			return 0;
		}
		err = content_fetch(engine, caller, node);
		if (err)
			return err;
	}
}

int content_probe(struct engine *engine, const struct caller *caller, struct node *node)
{
	assert_locked(engine);
	for (uint32_t index = 0; index < pages_in(node->content.origin_limit); index++) {
		const struct page *page = page_find(node, index);

		if (page_source(node, page, index) == TIER_REMOTE)
			return pages_load(engine, caller, node, index, index + 1);
	}
	return 0;
}

/* Starts the page's save, unless it has one or the disk has its bytes. Waits. */
static int save_page(struct engine *engine, const struct caller *caller, struct page *page)
{
	uint32_t missing = page_unreserved(page);

	(void)caller;
	page->flags &= ~PAGE_READ_AHEAD;
	if (page->flags & PAGE_SAVING || (page->slot && !(page->flags & PAGE_DIRTY)))
		return 0;
	if (!disk_has_room(engine, missing)) {
		int err = page->node->row.pin ? disk_force_room(engine, missing)
		                              : disk_make_room(engine, missing);

		return err ? err : -ERESTART;
	}
	page_set_evicting(engine, page, false);
	page_start_save(engine, page, false);
	return 0;
}

int content_copy_to_disk(struct engine *engine, const struct caller *caller, struct node *node)
{
	const struct content *content = &node->content;
	uint32_t failures = content->save_failures;

	assert_locked(engine);
	if (content_disk_bytes(node) >= node->row.size)
		return 0;
	int err = disk_check_copy(engine, node);

	if (!err && node->row.size <= ENGINE_WHOLE_FILE)
		err = content_fetch(engine, caller, node);
	if (!err)
		err = for_each_page(engine, caller, node, false, save_page);
	for (uint32_t at = 0; !err && at < content->page_count;) {
		if (content->pages[at]->flags & PAGE_SAVING)
			err = node_wait(engine, node, caller);
		else
			at++;
	}
	return !err && failures != content->save_failures ? content->save_error : err;
}

/* Makes a page that has no slot dirty, so that it is saved before it can be evicted. Waits. */
static int keep_locally(struct engine *engine, const struct caller *caller, struct page *page)
{
	uint32_t missing = page_unreserved(page);

	page->flags &= ~PAGE_READ_AHEAD;
	if (page->slot || page->flags & PAGE_DIRTY)
		return 0;
	if (!(page->flags & PAGE_SAVING) && !disk_has_room(engine, missing)) {
		int err = disk_await_room(engine, caller, page->node, missing);

		return err ? err : -ERESTART;
	}
	page_set_reserved(engine, page, page->reserved + missing);
	page_make_dirty(engine, page);
	page->flags |= PAGE_IN_OBJECT;
	return 0;
}

int content_materialize(struct engine *engine, const struct caller *caller, struct node *node)
{
	assert_locked(engine);
	int err = 0;

	/* More room would not help a file whose object is lost. */
	if (content_needs_object(node) && !is_peer_copy(node))
		err = node->row.etag ? disk_claim(engine, node) : -ESTALE;

	while (!err && content_needs_object(node)) {
		if (node->row.size <= ENGINE_WHOLE_FILE)
			err = content_fetch(engine, caller, node);
		if (!err)
			err = for_each_page(engine, caller, node, false, keep_locally);
	}
	if (!err && node->content.origin_limit) {
		node->content.origin_limit = 0;
		node->state |= NODE_PAGES_CHANGED;
		journal_note(engine, node);
	}
	return err;
}
