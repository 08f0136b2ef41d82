/* Checking the module's bookkeeping against itself, for the tests. */
#include "cache/node/private.h"

#include "cache/node/entry.h"

#include <inttypes.h>

#define REQUIRE(condition)                 \
	do {                               \
		if (!(condition))          \
			return #condition; \
	} while (0)

struct sums {
	uint64_t reserved, evicting, unsaved, dirty, handles;
};

static const char *check_page(const struct node *node, const struct page *page)
{
	const struct content *content = &node->content;
	bool resident = page->flags & PAGE_RESIDENT, loading = page->flags & PAGE_LOADING;

	REQUIRE(page->node == node && !(resident && loading));
	REQUIRE(resident || !(page->flags & (PAGE_DIRTY | PAGE_SAVING | PAGE_EVICTING)));
	REQUIRE(resident || loading || (!page->charge && !page->reserved));
	REQUIRE(!page->charge || content->resident);
	REQUIRE(page->length <= page->charge && page->charge <= ENGINE_PAGE);
	REQUIRE(page->length <= page_span(page->index, node->row.size));
	REQUIRE(page->saved <= page_span(page->index, node->row.size));
	REQUIRE(!(page->flags & PAGE_DROPPING) || !(page->flags & PAGE_DIRTY));
	REQUIRE(page->writers <= page->pins && page->slot <= content->slot_count);
	REQUIRE(!page->slot || (content->slots[page->slot - 1].references &&
	                        page->saved <= content->slots[page->slot - 1].length));
	return NULL;
}

static const char *check_version(const struct node *node, const struct version *version)
{
	for (uint32_t i = 0; version && i < version->count; i++) {
		const struct extent *extent = &version->extents[i];

		REQUIRE(extent->slot ? node->content.slots[extent->slot - 1].references
		                     : version->memory_id);
		REQUIRE(!i || extent->index > extent[-1].index);
	}
	return NULL;
}

static const char *check_slot(const struct engine *engine, const struct node *node,
                              const struct slot *slot)
{
	if (slot->place.slab)
		REQUIRE(slot->references &&
		        cell_is_live(engine, slot->place, footprint(slot->length)));
	else if (slot->length && !slot->stray)
		REQUIRE(node->row.store && node->content.store_drives >> slot->place.drive & 1);
	return NULL;
}

static const char *check_content(const struct engine *engine, const struct node *node,
                                 struct sums *sums)
{
	const struct content *content = &node->content;
	uint64_t charged = 0;
	uint32_t live = 0, pins = 0;
	const char *broken = check_version(node, content->durable);

	for (uint32_t i = 0; !broken && i < content->page_count; i++) {
		const struct page *page = content->pages[i];

		REQUIRE(!i || page->index > content->pages[i - 1]->index);
		broken = check_page(node, page);
		charged += page->charge;
		pins += page->pins;
		sums->reserved += page->reserved;
		sums->evicting += page->flags & PAGE_EVICTING ? page->charge : 0;
	}
	for (uint32_t i = 0; !broken && i < content->slot_count; i++) {
		broken = check_slot(engine, node, &content->slots[i]);
		live += content->slots[i].references != 0;
	}
	if (broken)
		return broken;
	REQUIRE(live == content->live_slots && pins <= content->busy);
	REQUIRE(charged == (content->resident ? content->resident->bytes : 0));
	REQUIRE(!content->resident || content->resident->node == node);
	REQUIRE(!content->durable || !content->durable->memory_id);
	REQUIRE(content->origin_limit <= node->row.size);
	return check_version(node, content->committed);
}

/* Works out again all that changes.c derives, so that a change which nobody reported is found. */
static const char *check_derived(const struct engine *engine, const struct node *node)
{
	const struct content *content = &node->content;
	const struct resident_file *resident = content->resident;
	struct settings settings;

	node_settings(node, &settings);
	REQUIRE(!node->changes && !list_linked(&node->changed_link));
	if (walk_is_due_at(node->parent))
		return NULL;
	REQUIRE(!is_linked(node) || node->class == settings.class);
	/* A writer's changes are reported when it leaves, and an upload's when it ends. */
	if (node->writers || node->state & NODE_SENDING)
		return NULL;
	REQUIRE(node->row.queue == node_queue(engine, node));
	if (content->busy || node->handles)
		return NULL;
	REQUIRE(is_linked(node) || !content->page_count);
	REQUIRE(!resident || resident->pages || resident->loan.users ||
	        resident->loan.mapped_writable);
	return NULL;
}

static const char *check_node(const struct engine *engine, const struct node *node,
                              struct sums *sums)
{
	const struct row *row = &node->row;

	REQUIRE(is_linked(node) == (node->parent || node == engine->nodes->root));
	REQUIRE(!node->parent ||
	        (is_dir(node->parent) && is_linked(node->parent) && node->parent->row.children));
	REQUIRE(row->parent == (node->parent ? node->parent->row.ino : 0));
	REQUIRE(node->handles <= node->holds && node->daemon_routes <= node->handles &&
	        node->cached_handles <= node->daemon_routes);
	REQUIRE(!is_linked(node) || !list_linked(&node->grace_link));
	REQUIRE(row->key || !(row->flags & (ROW_SYNCED | ROW_MOVED)));
	REQUIRE(is_linked(node) || !row->key || row->queue || node->state & NODE_SENDING);
	REQUIRE((is_file(node) || row->subdirs <= row->children) &&
	        row->ino < engine->nodes->facts.next_id);
	/* No other node has its key (U1). */
	for (const struct table_link *link = row->key ? &node->by_key : NULL;
	     link && (link = table_find(&engine->nodes->by_key, link->hash, link));)
		REQUIRE(strcmp(CONTAINER_OF(link, struct node, by_key)->row.key, row->key) != 0);
	sums->unsaved += list_linked(&node->unsaved_link);
	sums->dirty += list_linked(&node->dirty_link);
	sums->handles += node->handles - list_linked(&node->grace_link);
	const char *broken = check_derived(engine, node);

	return broken ? broken : check_content(engine, node, sums);
}

static const char *check_image_pages(const struct node *node, const struct image_pages *image)
{
	uint32_t count = 0;

	for (uint32_t i = 0; i < node->content.page_count; i++) {
		struct entry_page live;

		if (!entry_describe_page(node->content.pages[i], &live))
			continue;
		REQUIRE(count < image->count);
		const struct entry_page *saved = &image->pages[count++];

		/* A reservation may be out of date, since a replay works out the least one. */
		live.reserved = saved->reserved;
		REQUIRE(!memcmp(&live, saved, sizeof(live)));
	}
	REQUIRE(count == image->count);
	return NULL;
}

/* Finds a change that nobody told the journal of (J1). */
static const char *check_image(const struct engine *engine, const struct node *node,
                               const struct image *image)
{
	bool has_base = list_linked(&node->journal.base_link);

	REQUIRE(has_base ? image != NULL
	                 : !node->content.resident && !list_linked(&node->dirty_link));
	/* An image from before the node was last loaded may have hints that its row does not keep.
	 */
	if (!has_base)
		return NULL;
	const struct entry *saved = image->latest->entry;
	struct image_pages pages;
	struct row row = entry_row(saved);
	struct entry live;

	entry_describe(engine, node, &live);
	row_copy_derived(&row, &node->row);
	REQUIRE(rows_match(&node->row, &row));
	REQUIRE(!(saved->flags & ENTRY_SETTLED) ||
	        (node_is_committed(engine, node) &&
	         !((live.flags ^ saved->flags) & ENTRY_UNSTABLE)));
	REQUIRE(live.memory_bytes == saved->memory_bytes);
	REQUIRE(live.origin_limit == saved->origin_limit && live.memory_id == saved->memory_id);
	REQUIRE(live.lent == saved->lent && live.write_error == saved->write_error);
	/* The first two flags matter only once the bytes change, and that is noted. */
	REQUIRE(!((live.flags ^ saved->flags) &
	          ~(ENTRY_RESIZING | ENTRY_WRITTEN | ENTRY_SETTLED | ENTRY_UNSTABLE)));
	const char *broken =
	        image_pages(image, &pages) ? "out of memory" : check_image_pages(node, &pages);

	free(pages.pages);
	return broken;
}

static const char *check_sums(const struct engine *engine, const struct sums *sums,
                              uint64_t handles, unsigned saves)
{
	const struct nodes *nodes = engine->nodes;
	uint64_t memory = nodes->journal.unrestored_bytes, disk = sums->reserved;

	for (unsigned i = 0; i < MAX_DRIVES; i++) {
		REQUIRE(engine->drives[i].used < INT64_MAX);
		disk += engine->drives[i].used;
	}
	REQUIRE(disk == engine->disk_budget.used);
	list_each (link, &nodes->usage.resident) {
		const struct resident_file *resident =
		        CONTAINER_OF(link, struct resident_file, link);

		memory += resident->bytes + resident->copy.charge;
	}
	/* Files that are being removed this moment are on no list, and still count. */
	REQUIRE(nodes->usage.dead_files || handles ? memory <= engine->memory_budget.used
	                                           : memory == engine->memory_budget.used);
	REQUIRE(saves ? sums->reserved <= engine->unwritten : sums->reserved == engine->unwritten);
	REQUIRE(engine->unwritten <= engine->disk_budget.used &&
	        engine->disk_budget.used < INT64_MAX);
	REQUIRE(sums->evicting == nodes->usage.evicting && sums->handles == handles);
	REQUIRE(sums->unsaved == nodes->lists.unsaved_count &&
	        sums->dirty == nodes->commits.dirty_count);
	REQUIRE(nodes->commits.synced_batch <= nodes->commits.committed_batch &&
	        nodes->commits.committed_batch < nodes->commits.open_batch);
	return NULL;
}

int nodes_check(const struct engine *engine, uint64_t handles, unsigned saves,
                struct problem *problem)
{
	const struct shared_log *log = engine->nodes->journal.log;
	struct images *images = NULL;
	struct sums sums = {0};
	int err = log ? images_read(log, &images) : 0;

	assert_locked(engine);
	if (err)
		return problem_set(problem, err, "cannot read the journal: %s", strerror(-err));
	list_each (link, &engine->nodes->lists.all) {
		const struct node *node = CONTAINER_OF(link, struct node, link);
		const char *broken = check_node(engine, node, &sums);

		if (!broken && log && !(node->state & NODE_ANONYMOUS))
			broken = check_image(engine, node, images_find(images, node->row.ino));
		if (broken && !err)
			err = problem_set(problem, -EUCLEAN, "inode %" PRIu64 " (%s) breaks %s",
			                  node->row.ino, node_display_path(node).text, broken);
	}
	images_free(images);
	const char *broken = err ? NULL : check_sums(engine, &sums, handles, saves);

	return broken ? problem_set(problem, -EUCLEAN, "the engine breaks %s", broken) : err;
}
