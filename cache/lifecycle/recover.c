/*
 * Taking up the files that the last run left. If the memory tier is still there, the machine has
 * stayed up, and each file comes back as its committed version. If not, it is rolled back to its
 * durable version.
 *
 * A process that has outlived the last run may hold or map any memory file. Such a file is never
 * changed (R2): it becomes a leftover, and the bytes that only it has are copied out.
 */
#include "cache/lifecycle/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/node/node.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "util/units.h"

#include <inttypes.h>

/* A memory file that the catalog names. */
struct named_file {
	uint64_t id;
	struct node *node;          /* held, if its bytes are yet to be copied out */
	struct memory_file *shared; /* the leftover that has them */
};

struct recovery {
	struct engine *engine;
	struct problem *problem;
	struct named_file *files;
	size_t file_count, file_room;
	uint64_t rolled_back, lost;
	bool memory_matches; /* the memory tier is still as the catalog describes it */
};

static int remember(struct recovery *recovery, struct named_file file)
{
	if (recovery->file_count == recovery->file_room) {
		size_t room = 2 * recovery->file_room + 1024;
		struct named_file *files = realloc(recovery->files, room * sizeof(*files));

		if (!files)
			return -ENOMEM;
		recovery->files = files;
		recovery->file_room = room;
	}
	recovery->files[recovery->file_count++] = file;
	return 0;
}

/*
 * Punches out all that the version does not name, for P1: the file may also hold clean pages, half-
 * done loads, and writes that came after the commit.
 */
static int punch_uncommitted(struct memory_file *file, const struct version *version)
{
	uint64_t from = 0;
	int err = memory_resize(file, version->size);

	for (uint32_t i = 0; !err && i <= version->count; i++) {
		if (i < version->count && version->extents[i].slot)
			continue;
		uint64_t to = i < version->count ? page_offset(version->extents[i].index)
		                                 : round_up(version->size, ENGINE_PAGE);

		if (to > from)
			err = memory_punch(file, from, to - from);
		from = to + ENGINE_PAGE;
	}
	return err;
}

/* The least size that the memory file must have to hold the version's pages. */
static uint64_t memory_needed(const struct version *version)
{
	for (uint32_t i = version->count; i--;)
		if (!version->extents[i].slot)
			return page_offset(version->extents[i].index) + version->extents[i].length;
	return 0;
}

static int roll_back(struct recovery *recovery, struct node *node)
{
	struct engine *engine = recovery->engine;
	struct version *durable = node->content.durable;
	struct row *row = &node->row;

	if (!durable) {
		struct node *dir = node->parent;

		/*
		 * The file had no durable version. A `cache` file keeps its key, so that the
		 * outdated object is deleted. Any other gives its key up, and comes back from the
		 * bucket.
		 */
		if (node->class != CLASS_CACHE)
			node_set_key(engine, node, NULL, NULL);
		recovery->lost += node->class != CLASS_CACHE;
		node_remove(engine, node, false);
		dir_changed(engine, dir);
		return 0;
	}
	recovery->rolled_back++;
	row->flags &= ~ROW_SYNCED;
	if (durable->mirrors_object && row->key && row->etag)
		row->flags |= ROW_SYNCED | (durable->origin_limit ? ROW_UNVERIFIED : 0);
	durable->revision = node->content.revision;
	node_set_committed(engine, node, version_hold(durable));
	return content_restore(engine, node, durable);
}

/* Gives the file its committed pages. Those that are only in memory are in its memory file. */
static int restore_committed(struct engine *engine, struct node *node)
{
	const struct version *committed = node->content.committed;

	if (committed->memory_id)
		node->row.flags &= ~ROW_SYNCED;
	node->state |= NODE_PAGES_CHANGED;
	/* The last run may have ended because its syncs were failing. */
	node->content.sync_in_doubt = version_has_slots(committed);
	node_mark_unsaved(engine, node);
	node_changed(engine, node, CHANGED_ROW);
	return content_restore(engine, node, committed);
}

/* -ENOENT if the memory file cannot give what was recorded. */
static int adopt_memory(struct recovery *recovery, struct node *node)
{
	struct engine *engine = recovery->engine;
	const struct version *version = node->content.committed;
	struct memory_file *file;
	uint64_t size = 0;
	int err = memory_file_adopt(engine->memory, version->memory_id, &file);

	if (err)
		return err;
	err = memory_size(file, &size);
	if (!err && size < memory_needed(version))
		err = -ENOENT;
	if (!err && memory_is_shared(file)) {
		err = leftovers_add(engine, file);
		return err ? err
		           : remember(recovery, (struct named_file){version->memory_id,
		                                                    node_hold(node), file});
	}
	if (!err)
		err = punch_uncommitted(file, version);
	if (!err)
		err = remember(recovery, (struct named_file){.id = version->memory_id});
	if (err) {
		memory_file_free(file, false);
		return err;
	}
	err = resident_file_attach(engine, node, file);
	return err ? err : restore_committed(engine, node);
}

static int recover_file(void *context, struct node *node)
{
	struct recovery *recovery = context;
	struct engine *engine = recovery->engine;
	const struct version *committed = node->content.committed;

	if (!is_linked(node))
		return 0;
	int err = !committed || !recovery->memory_matches ? -ENOENT
	          : committed->memory_id                  ? adopt_memory(recovery, node)
	                                                  : restore_committed(engine, node);

	if (err == -ENOENT)
		err = roll_back(recovery, node);
	node_changed(engine, node, CHANGED_USERS);
	return err;
}

/* A file that was open for writing at the crash has no writer now, and can be uploaded. */
static int requeue_file(void *context, struct node *node)
{
	node_changed(((struct recovery *)context)->engine, node, CHANGED_STATE);
	return 0;
}

/* Waits. */
static int sweep_unnamed(const struct recovery *recovery)
{
	struct memory_ids named = {calloc(recovery->file_count + 1, sizeof(*named.ids)),
	                           recovery->file_count, UINT64_MAX};

	if (!named.ids)
		return -ENOMEM;
	for (size_t i = 0; i < named.count; i++)
		named.ids[i] = recovery->files[i].id;
	int err = sweep_memory_files(recovery->engine, &named);

	free(named.ids);
	return err;
}

/* Writes a restored page, whose bytes are in `buffer`, to a slot instead of to memory. */
static int spill_page(struct engine *engine, struct page *page, void *buffer)
{
	struct node *node = page->node;
	uint32_t slot, length = page->length;
	struct disk_drive *drive = disk_has_room(engine, page_unreserved(page))
	                                   ? drive_choose(engine, length, UINT64_MAX)
	                                   : NULL;
	int err = drive ? slot_take(engine, page, drive, &slot) : -ENOSPC;

	if (err)
		return err;
	struct drive_request write = slot_request(node, slot, DISK_WRITE);

	write.data = buffer;
	node->content.slots[slot - 1].hash = page_hash(buffer, length);
	err = drives_run(engine, &write, 1);
	page_set_slot(engine, page, slot, length);
	page_left_memory(engine, page);
	return err;
}

static int copy_page(struct engine *engine, struct memory_file *from, struct page *page,
                     void *buffer)
{
	const struct budget *budget = &engine->memory_budget;
	struct memory_file *to = page->node->content.resident->file;
	uint64_t offset = page_offset(page->index);
	int err = memory_read(from, buffer, page->length, offset);

	if (err)
		return err;
	if (budget->used > budget->limit)
		return spill_page(engine, page, buffer);
	err = memory_write(to, buffer, page->length, offset);
	if (err == -ENOSPC && !(err = memory_punch(to, offset, ENGINE_PAGE)))
		err = spill_page(engine, page, buffer);
	return err;
}

/* Copies what only a shared file has to a new one, or to disk as far as memory has no room. */
static int copy_out(struct recovery *recovery, struct node *node, struct memory_file *shared)
{
	struct engine *engine = recovery->engine;
	const struct content *content = &node->content;
	void *buffer = aligned_alloc(DISK_BLOCK, ENGINE_PAGE);
	int err = buffer ? 0 : -ENOMEM;

	node->row.size = content->committed->size;
	memory_measure(engine);
	if (!err)
		err = resident_file_make(engine, node);
	if (!err)
		err = restore_committed(engine, node);
	for (uint32_t i = 0; !err && i < content->page_count; i++)
		if (content->pages[i]->flags & PAGE_DIRTY)
			err = copy_page(engine, shared, content->pages[i], buffer);
	free(buffer);
	if (err == -ENOSPC && node->class == CLASS_CACHE) {
		engine->counters.dropped_files++;
		node_remove(engine, node, false);
		return 0;
	}
	if (err)
		return problem_set(
		        recovery->problem, err,
		        "a process still holds %s from the last run, and it can be copied "
		        "neither to memory nor to disk: %s; nothing is lost, so end that "
		        "process, or make room on the disk, and start again",
		        node_display_path(node).text, strerror(-err));
	node_changed(engine, node, CHANGED_USERS);
	return 0;
}

static void log_outcome(const struct recovery *recovery)
{
	uint64_t held = leftovers_bytes(recovery->engine);

	if (recovery->file_count)
		log_info("took up %zu files from the memory tier of the last run",
		         recovery->file_count);
	if (held)
		log_info("other processes still hold %s of the last run's memory tier, "
		         "which count against --memory until they let go",
		         units_size(held).text);
	if (recovery->rolled_back || recovery->lost)
		log_warn("the memory tier did not survive: %" PRIu64
		         " files are back at their last saved "
		         "state, and %" PRIu64 " that had none are gone",
		         recovery->rolled_back, recovery->lost);
}

/* Removes a `cache` file that the last run changed while its catalog was offline (C6). */
static int remove_withdrawn(void *context, uint64_t ino)
{
	struct engine *engine = context;
	struct node *node;
	int err = node_get(engine, ino, &node);

	if (!err && is_file(node) && is_linked(node)) {
		dir_changed(engine, node->parent);
		node_remove(engine, node, false);
	}
	return err == -ESTALE ? 0 : err;
}

/* A drive that died may have lost commits, as at a power loss, while the machine stayed up. */
static bool memory_matches_catalog(const struct engine *engine)
{
	struct facts stored;
	struct totals totals;

	catalog_summary(engine->catalog, &stored, &totals);
	return memory_facts(engine->memory)->survived &&
	       memory_mark(engine->memory) <= stored.next_id;
}

int recover_files(struct engine *engine, struct problem *problem)
{
	struct recovery recovery = {.engine = engine,
	                            .problem = problem,
	                            .memory_matches = memory_matches_catalog(engine)};
	int err = memory_each_withdrawn(engine->memory, remove_withdrawn, engine);

	if (!err)
		err = scan_walk(engine, &engine->background, SCAN_UNSTABLE, QUEUE_NONE,
		                &(struct position){0}, recover_file, &recovery);

	/* Sweeping comes first, to make room for the copies. */
	if (!err)
		err = sweep_unnamed(&recovery);
	for (size_t i = 0; !err && i < recovery.file_count; i++) {
		struct node *node = recovery.files[i].node;

		if (node) {
			err = copy_out(&recovery, node, recovery.files[i].shared);
			node_release(node);
		}
	}
	if (!err)
		err = scan_walk(engine, &engine->background, SCAN_QUEUE, QUEUE_OPEN,
		                &(struct position){0}, requeue_file, &recovery);
	if (!err)
		log_outcome(&recovery);
	leftovers_await_commit(engine);
	free(recovery.files);
	return err;
}
