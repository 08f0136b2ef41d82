/*
 * Restoring nodes from the journal. A node gets its row and its pages from its image, and its
 * versions from the catalog, so that V2 goes on protecting exactly what the catalog points to.
 * A memory file is looked at only if the last process was in the middle of changing it.
 */
#include "cache/node/private.h"

#include "cache/node/entry.h"

#define SET_BY_READS (ROW_WAS_READ | ROW_UNVERIFIED)

/* The most nodes that are restored in the background for one release of the lock. */
#define REPLAY_BATCH 32

static bool is_settled(const struct image *image)
{
	return image->flags & ENTRY_SETTLED;
}

/* No other file may get a cell that the image points to, however late it is restored (Z2). */
static int claim_cell(struct engine *engine, const struct image *image)
{
	struct image_pages saved;

	if (image->restored || !image->latest->entry->slot_count)
		return 0;
	int err = image_pages(image, &saved);

	if (!err && saved.count && saved.pages->place.slab)
		err = cell_claim(engine, saved.pages->place, footprint(saved.pages->slot_length));
	free(saved.pages);
	return err;
}

int journal_load(struct engine *engine, const struct shared_log *log)
{
	struct journal *journal = &engine->nodes->journal;
	struct facts *facts = &engine->nodes->facts;
	int err = images_read(log, &journal->images);

	if (err || !journal->images->last)
		return err;
	facts->next_id = max_u64(facts->next_id, journal->images->last->next_id);
	facts->longest_path = max_u64(facts->longest_path, journal->images->last->longest_path);
	for (size_t i = 0; !err && i < journal->images->count; i++) {
		struct image *image = &journal->images->all[i];

		/* Such an image says nothing that the row does not. */
		image->restored =
		        is_settled(image) && !image->memory_id && !(image->flags & ENTRY_UNSTABLE);
		journal->unrestored_bytes += is_settled(image) ? image->memory_bytes : 0;
		err = claim_cell(engine, image);
	}
	engine->memory_budget.used += journal->unrestored_bytes;
	return err;
}

bool journal_has_image(const struct engine *engine, uint64_t ino)
{
	const struct image *image = images_find(engine->nodes->journal.images, ino);

	return image && !image->restored;
}

int journal_override_row(struct engine *engine, struct node *node)
{
	const struct image *image = images_find(engine->nodes->journal.images, node->row.ino);
	struct row stored = node->row, live = entry_row(image->latest->entry);

	row_copy_derived(&live, &stored);
	/* A read changes these flags of many files, which is not worth a commit. */
	node->row.flags = (stored.flags & ~SET_BY_READS) | (live.flags & SET_BY_READS);
	if (node->state & NODE_IN_CATALOG && rows_match(&node->row, &live))
		return 0;
	if (node->content.durable && !rows_share_object(&stored, &live))
		node->content.durable->mirrors_object = false;
	node->state |= NODE_PAGES_CHANGED;
	int err = row_copy(&node->row, &live);

	row_free(&stored);
	return err;
}

/* A memory file is created at its first use, so one that never held a byte may not exist. */
static int restore_memory_file(struct engine *engine, struct node *node, uint64_t id,
                               const struct image_pages *saved)
{
	struct memory_file *file = NULL;
	bool has_bytes = false;

	for (uint32_t i = 0; i < saved->count && !has_bytes; i++)
		has_bytes = saved->pages[i].length;
	int err = has_bytes ? 0 : memory_file_adopt(engine->memory, id, &file);

	if (has_bytes)
		file = memory_file_existing(engine->memory, id);
	else if (err == -ENOENT)
		file = memory_file_new(engine->memory, id, node->row.size);
	else if (err)
		return err;
	return resident_file_attach(engine, node, file);
}

static int restore_slot(struct engine *engine, struct page *page, const struct entry_page *saved)
{
	struct content *content = &page->node->content;
	int err = slots_extend(content, saved->slot);

	if (err)
		return err;
	struct slot *slot = &content->slots[saved->slot - 1];

	/* The catalog's totals count only the slots of its versions. */
	if (!slot->references++) {
		content->live_slots++;
		drive_charge(engine, saved->place.drive, footprint(saved->slot_length));
	}
	slot->length = saved->slot_length;
	slot->hash = saved->slot_hash;
	slot->place = saved->place;
	page->slot = saved->slot;
	page->saved = saved->saved;
	page_recount(engine, page);
	return 0;
}

/* Finishes or undoes the load or the drop that the page was in (P1), and says where it is now. */
static int settle_page(const struct page *page, uint32_t flags, bool *resident)
{
	const struct resident_file *memory = page->node->content.resident;
	uint64_t offset = page_offset(page->index), data = UINT64_MAX;

	*resident = flags & PAGE_RESIDENT;
	if (!(flags & (PAGE_LOADING | PAGE_DROPPING)))
		return 0;
	if (flags & PAGE_LOADING)
		return memory_punch(memory->file, offset, ENGINE_PAGE);
	/* The catalog may still place the page in memory (V2), and no signal cuts a punch short. */
	int err = memory_next_data(memory->file, offset, &data);

	*resident = data < offset + ENGINE_PAGE;
	return memory_file_was_removed(memory->file) ? 0 : err;
}

static int restore_page(struct engine *engine, struct node *node, const struct entry_page *saved)
{
	struct page *page;
	bool resident = false;
	int err = page_make(node, saved->index, &page);

	if (!err && saved->slot)
		err = restore_slot(engine, page, saved);
	if (!err)
		err = settle_page(page, saved->flags, &resident);
	if (err)
		return err;
	page->hash = saved->hash;
	page->flags =
	        saved->flags & (resident ? PAGE_RESIDENT | PAGE_DIRTY | PAGE_HASHED : PAGE_HASHED);
	if (!resident)
		return 0;
	page->length = saved->length;
	page_set_charge(engine, page, saved->charge);
	/* A page that was being saved had passed its reservation on to a slot. */
	if (page->flags & PAGE_DIRTY && node->class != CLASS_CACHE)
		page_set_reserved(engine, page,
		                  (uint32_t)max_u64(saved->reserved, footprint(saved->length)));
	return 0;
}

/* Whether the version, which may be NULL, has the same bytes in the same places as `live`. */
static bool describes(const struct version *version, const struct version *live)
{
	return version && version->memory_id == live->memory_id &&
	       versions_share_layout(version, live);
}

/* Works out what the catalog's versions lack, which the last process had only in its flags. */
static int compare_versions(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	struct version *live;
	int err = version_take(node, node->row.size, true, &live);

	if (err)
		return err;
	if (!describes(content->committed, live) || node->state & NODE_WRITTEN)
		node->state |= NODE_PAGES_CHANGED;
	if (describes(content->durable, live)) {
		content->durable->revision = content->revision;
	} else if (!is_synced(node)) {
		/* The last process may have been about to learn that a sync had failed. */
		content->sync_in_doubt = version_has_slots(live);
		node_mark_unsaved(engine, node);
	}
	version_put(engine, node, live);
	return 0;
}

static int restore_pages(struct engine *engine, struct node *node, const struct image *image)
{
	struct image_pages saved;
	int err = image_pages(image, &saved);

	if (!err && image->memory_id)
		err = restore_memory_file(engine, node, image->memory_id, &saved);
	for (uint32_t i = 0; !err && i < saved.count; i++)
		err = restore_page(engine, node, &saved.pages[i]);
	free(saved.pages);
	return err;
}

static int restore_content(struct engine *engine, struct node *node, const struct image *image)
{
	const struct entry *entry = image->latest->entry;
	struct content *content = &node->content;
	int err = restore_pages(engine, node, image);

	content->origin_limit = entry->origin_limit;
	content->store_drives |= entry->store_drives;
	content->write_error = entry->write_error;
	/* Only its memory file knows how long a direct writer has made the file. */
	if (!err && content->resident && entry->flags & ENTRY_RESIZING &&
	    !(entry->flags & ENTRY_DIRECT_WRITER)) {
		err = memory_resize(content->resident->file, node->row.size);
		err = memory_file_was_removed(content->resident->file) ? 0 : err;
	}
	/*
	 * A write to an unnamed slot may outlive the process that queued it. Freeing the slot waits
	 * for that write, so it cannot land on the slot's next content.
	 */
	if (!err && entry->slot_count > content->live_slots)
		err = slots_free_orphans(engine, node, 0, page_offset(entry->slot_count));
	if (err || is_linked(node))
		return err ? err : compare_versions(engine, node);
	if (content->committed || content->durable) {
		node_set_committed(engine, node, NULL);
		node_set_durable(engine, node, NULL);
	}
	return 0;
}

static int restore(struct engine *engine, struct node *node, struct image *image)
{
	image->restored = true;
	node->state |= (image->flags & ENTRY_VANISHED ? NODE_VANISHED : 0) |
	               (image->flags & ENTRY_WRITTEN ? NODE_WRITTEN : 0);
	if (!is_linked(node))
		node->class = (uint8_t)image->latest->entry->class;
	int err = is_file(node) ? restore_content(engine, node, image) : 0;

	if (node->state & NODE_PAGES_CHANGED)
		node_mark_dirty(engine, node);
	return err;
}

void journal_restore_settled(struct engine *engine, struct node *node)
{
	struct journal *journal = &engine->nodes->journal;
	struct image *image = images_find(journal->images, node->row.ino);

	if (!image || image->restored || !is_settled(image))
		return;
	journal->unrestored_bytes -= image->memory_bytes;
	engine->memory_budget.used -= image->memory_bytes;
	/* Only memory can be lacking. Half a file must not be served, and the next server has all.
	 */
	if (restore(engine, node, image))
		abort();
	journal_note(engine, node);
	node_changed(engine, node, CHANGED_USERS);
}

static int replay(struct engine *engine, struct image *image, struct replayed *out)
{
	const struct entry *entry = image->latest->entry;
	struct node *node;
	int err = node_get(engine, entry->ino, &node);

	if (err)
		return err;
	*out = (struct replayed){
	        .node = node_hold(node),
	        .loan = {.lent = entry->lent,
	                 .direct = !!(entry->flags & ENTRY_DIRECT_WRITER),
	                 .mapped_writable = entry->flags & ENTRY_MAPPED_WRITABLE,
	                 .written_directly = entry->flags & ENTRY_WRITTEN_DIRECTLY,
	                 .preallocated = entry->preallocated},
	        .lost = entry->flags & ENTRY_REALLOCATING,
	};
	return restore(engine, node, image);
}

int journal_replay(struct engine *engine, struct replayed **out, size_t *count)
{
	const struct images *images = engine->nodes->journal.images;

	assert_rule(J4, !engine->nodes->journal.log);
	*count = 0;
	*out = calloc(images->count + 1, sizeof(**out));
	int err = *out ? 0 : -ENOMEM;

	for (size_t i = 0; !err && i < images->count; i++)
		if (!is_settled(&images->all[i]))
			err = replay(engine, &images->all[i], *out + (*count)++);
	return err;
}

int journal_memory_ids(const struct engine *engine, struct memory_ids *out)
{
	const struct journal *journal = &engine->nodes->journal;
	const struct images *images = journal->images;

	*out = (struct memory_ids){.ids = calloc(images->count + 1, sizeof(*out->ids)),
	                           .first_new = journal->first_id};
	for (size_t i = 0; out->ids && i < images->count; i++)
		if (images->all[i].memory_id)
			out->ids[out->count++] = images->all[i].memory_id;
	return out->ids ? 0 : -ENOMEM;
}

int journal_replay_rest(struct engine *engine)
{
	struct journal *journal = &engine->nodes->journal;

	/* Another thread may go on with this, and finish it, whenever the lock is released. */
	for (unsigned loaded = 0;
	     journal->images && journal->next_image < journal->images->count;) {
		size_t at = journal->next_image;
		const struct image *image = &journal->images->all[at];
		struct node *node;
		int err = image->restored ? 0 : node_get(engine, image->latest->entry->ino, &node);

		if (err || engine->halting)
			return err ? err : -ESHUTDOWN;
		journal->next_image = max_u64(journal->next_image, at + 1);
		if (++loaded % REPLAY_BATCH == 0)
			engine_yield(engine);
	}
	return 0;
}

void journal_end_replay(struct engine *engine)
{
	struct journal *journal = &engine->nodes->journal;

	assert_rule(J5,
	            journal->next_image == journal->images->count && !journal->unrestored_bytes);
	images_free(journal->images);
	journal->images = NULL;
}
