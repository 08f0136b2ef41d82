/*
 * Write-back: saving a file's dirty pages, syncing them, and making that its durable version.
 *
 * Files go in batches, and each step is done for the whole batch before the next: begin() and
 * start_saves(), take_version(), sync_data(), finish(). Writers go on meanwhile.
 */
#include "cache/space/private.h"

#include "cache/core/health.h"
#include "cache/node/commit.h"
#include "cache/node/journal.h"
#include "cache/node/offline.h"
#include "cache/node/walk.h"

/* The timer writes a file back this long after its first unsaved change. */
#define WRITE_BACK_AGE (2 * SECOND)
/* The most files in one batch. */
#define BATCH 512
/* The most that are chosen from the unsaved list in one hold of the lock. */
#define UNSAVED_PER_HOLD 4096
/* The most saves that are queued at once. It is low, so that other jobs find no long queue. */
#define SAVE_WINDOW 24 /* for each drive */
#define SMALL_SAVE_WINDOW 512

/* One file's write-back. */
struct attempt {
	struct node *node;
	struct version *version; /* which is to become durable */
	/* These five are the file's as of begin(). */
	uint64_t size, revision, origin_limit;
	uint32_t truncations, save_failures;
	int err; /* -ERESTART has the file written back again */
};

/* Whether the file has a name, or is yet to get one. Any other is gone after a restart. */
static bool needs_durability(const struct node *node)
{
	return is_linked(node) || node->state & NODE_ANONYMOUS;
}

/* Notes the state of the file that the attempt is to save. Waits. */
static int begin(struct engine *engine, struct attempt *attempt)
{
	struct node *node = attempt->node;
	const struct content *content = &node->content;
	int err = is_mapped_writable(node) ? content_import_writes(engine, node) : 0;

	while (node->state & NODE_FROZEN)
		node_wait(engine, node, NULL);
	/* A slot on a failed drive cannot be synced, but its bytes may still be in memory. */
	for (uint32_t i = 0; !is_synced(node) && i < content->page_count; i++)
		if (page_is_on_failed_drive(engine, content->pages[i]))
			page_rescue(engine, content->pages[i]);
	node_mark_saved(engine, node);
	*attempt = (struct attempt){
	        .node = node,
	        .size = node->row.size,
	        .revision = content->revision,
	        .origin_limit = content->origin_limit,
	        .truncations = content->truncations,
	        .save_failures = content->save_failures,
	};
	return err;
}

/* The attempt's first page from `index` on. NULL at the end, or if the file was cut or removed. */
static struct page *page_from(const struct attempt *attempt, uint32_t index)
{
	const struct node *node = attempt->node;
	uint32_t at = page_seek(node, index);
	struct page *page = at < node->content.page_count ? node->content.pages[at] : NULL;

	if (!needs_durability(node) || attempt->truncations != node->content.truncations)
		return NULL;
	return page && page_offset(page->index) < attempt->size ? page : NULL;
}

/* Makes sure that each dirty page has a save that covers its bytes as of begin(). Waits. */
static int start_saves(struct engine *engine, const struct caller *caller,
                       const struct attempt *attempt)
{
	struct node *node = attempt->node;
	uint32_t index = 0;
	int err = 0;

	for (struct page *page; !err && (page = page_from(attempt, index));) {
		uint32_t missing = page_unreserved(page);
		bool covered = (page->flags & (PAGE_SAVING | PAGE_REWRITTEN)) == PAGE_SAVING;

		if (!(page->flags & PAGE_DIRTY) || covered) {
			index = page->index + 1;
		} else if (page->flags & PAGE_SAVING || node->state & NODE_FROZEN) {
			err = node_wait(engine, node, caller);
		} else if (engine->space->saves >= (page->length <= 64 * KIB
		                                            ? SMALL_SAVE_WINDOW
		                                            : SAVE_WINDOW * engine->drive_count)) {
			err = engine_wait(engine, &engine->space_changed, caller);
		} else if (!allowance_drives(engine, page)) {
			err = -ENOSPC;
		} else if (!disk_has_room(engine, missing)) {
			err = node->class == CLASS_CACHE ? disk_make_room(engine, missing)
			                                 : disk_await_room_in_write_back(
			                                           engine, caller, node, missing);
		} else {
			page_start_save(engine, page, false);
			index = page->index + 1;
		}
	}
	return err;
}

/* Waits for the file's saves, and describes what they have left on disk in attempt->version. */
static int take_version(struct engine *engine, const struct caller *caller, struct attempt *attempt)
{
	struct node *node = attempt->node;
	const struct content *content = &node->content;
	uint32_t index = 0;
	int err = 0;

	for (struct page *page; !err && (page = page_from(attempt, index));) {
		if (page->flags & PAGE_SAVING)
			err = node_wait(engine, node, caller);
		else
			index = page->index + 1;
	}
	if (err || !needs_durability(node))
		return err;
	if (attempt->truncations != content->truncations)
		return -ERESTART;
	if (attempt->save_failures != content->save_failures)
		return content->save_error;
	err = version_take(node, attempt->size, false, &attempt->version);
	if (err)
		return err;
	struct version *version = attempt->version;

	/* A page that was written since begin() and has no slot still needs the object. */
	version->origin_limit = max_u64(version->origin_limit, attempt->origin_limit);
	if (attempt->revision != content->revision)
		version->revision = 0;
	return 0;
}

/* Whether the version has slots, and is not of a small `cache` file (S5). */
static bool needs_sync(const struct attempt *attempt)
{
	return attempt->version && version_has_slots(attempt->version) &&
	       (attempt->node->class != CLASS_CACHE || attempt->size > ENGINE_WHOLE_FILE);
}

/* Waits. */
static void sync_data(struct engine *engine, struct attempt *attempts, size_t count)
{
	struct unsynced *files = calloc(count + 1, sizeof(*files));
	size_t total = 0;

	for (size_t i = 0; files && i < count; i++)
		if (needs_sync(&attempts[i]))
			files[total++] = (struct unsynced){.node = attempts[i].node,
			                                   .version = attempts[i].version};
	if (total)
		sync_slots(engine, files, total);
	for (size_t i = 0, at = 0; i < count; i++)
		if (!files || (at < total && files[at].node == attempts[i].node))
			attempts[i].err = files ? files[at++].err : -ENOMEM;
	free(files);
}

/* Makes the attempt's version durable, or else marks the file as unsaved again. */
static void finish(struct engine *engine, struct attempt *attempt)
{
	struct node *node = attempt->node;
	/* A `cache` file that was written meanwhile may have pages of both its contents. */
	bool withdrawn =
	        node->class == CLASS_CACHE &&
	        (node->state & NODE_WRITTEN || attempt->revision != node->content.revision);

	assert_rule(S4, node->state & NODE_WRITING_BACK);
	if (attempt->err || !needs_durability(node) || withdrawn) {
		version_put(engine, node, attempt->version);
		node_mark_unsaved(engine, node);
	} else {
		attempt->version->slots_synced = true;
		node_set_durable(engine, node, attempt->version);
		node->state |= NODE_PAGES_CHANGED;
		if (node->class != CLASS_CACHE)
			engine->space->write_back_batch = commit_status(engine)->open_batch;
	}
	node->state &= ~NODE_WRITING_BACK;
	node_changed(engine, node, CHANGED_USERS);
}

static struct node *find_writing_back(struct node **nodes, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (nodes[i]->state & NODE_WRITING_BACK)
			return nodes[i];
	return NULL;
}

bool node_is_durable(const struct node *node)
{
	const struct content *content = &node->content;

	return content->durable && content->durable->revision == content->revision &&
	       content->durable->origin_limit <= content->origin_limit &&
	       !list_linked(&node->unsaved_link) && !(node->state & NODE_WRITING_BACK) &&
	       !is_mapped_writable(node) && !content->append_pending;
}

/* Gives -ERESTART if that is the only error of any file. Waits. */
static int run_batch(struct engine *engine, const struct caller *caller, struct node **nodes,
                     struct attempt *attempts, size_t count)
{
	size_t taken = 0;
	int err = 0;

	/* All the nodes are claimed at once, so that two batches cannot wait for each other. */
	for (struct node *busy; !err && (busy = find_writing_back(nodes, count));)
		err = node_wait(engine, busy, caller);
	if (err)
		return err;
	for (size_t i = 0; i < count; i++) {
		if (node_is_durable(nodes[i]) || !needs_durability(nodes[i]))
			continue;
		nodes[i]->state |= NODE_WRITING_BACK;
		attempts[taken++] = (struct attempt){.node = nodes[i]};
	}
	engine->space->write_backs++;
	for (size_t i = 0; i < taken; i++) {
		err = begin(engine, &attempts[i]);
		attempts[i].err = err ? err : start_saves(engine, caller, &attempts[i]);
	}
	for (size_t i = 0; i < taken; i++)
		if (!attempts[i].err)
			attempts[i].err = take_version(engine, caller, &attempts[i]);
	sync_data(engine, attempts, taken);
	err = 0;
	for (size_t i = 0; i < taken; i++) {
		finish(engine, &attempts[i]);
		if (attempts[i].err && needs_durability(attempts[i].node) &&
		    (!err || err == -ERESTART))
			err = attempts[i].err;
	}
	engine->space->write_backs--;
	pthread_cond_broadcast(&engine->space_changed);
	return err;
}

/*
 * After an error, gives -ERESTART if a drive has failed or come back since there had been so many
 * changes, or if one may yet thaw (W7). The timer does not wait for that. Waits.
 */
static int outlast_drive(struct engine *engine, const struct caller *caller, uint64_t drive_changes,
                         int err)
{
	drives_await_verdicts(engine);
	while (engine->drive_changes == drive_changes) {
		if (caller == &engine->background || !drives_may_thaw(engine))
			return err;
		int gave_up = engine_wait(engine, &engine->space_changed, caller);

		if (gave_up)
			return gave_up;
	}
	return -ERESTART;
}

int write_back(struct engine *engine, const struct caller *caller, struct node **nodes,
               size_t count)
{
	struct attempt *attempts = calloc(count, sizeof(*attempts));
	int err = attempts ? -ERESTART : -ENOMEM;

	assert_locked(engine);
	caller_blocks(caller);
	while (err == -ERESTART) {
		uint64_t drive_changes = engine->drive_changes;

		err = run_batch(engine, caller, nodes, attempts, count);
		if (err == -EIO || err == -EROFS)
			err = outlast_drive(engine, caller, drive_changes, err);
	}
	free(attempts);
	return err;
}

/*
 * The files under `top` that are to be written back. It has inode numbers because the lists of
 * nodes change whenever the lock is released.
 */
struct selection {
	const struct node *top;
	int64_t before; /* an unsaved file is chosen if it has been so since then */
	uint64_t *inos;
	size_t count, room;
	int err;
};

static void select_node(struct selection *selection, const struct node *node)
{
	if (selection->err || !node_is_under(node, selection->top))
		return;
	if (selection->count == selection->room) {
		size_t room = max_u64(2 * selection->room, BATCH);
		uint64_t *inos = reallocarray(selection->inos, room, sizeof(*inos));

		selection->err = inos ? 0 : -ENOMEM;
		if (!inos)
			return;
		selection->inos = inos;
		selection->room = room;
	}
	selection->inos[selection->count++] = node->row.ino;
}

static void select_if_unsaved(void *context, struct node *node)
{
	struct selection *selection = context;

	if (list_linked(&node->unsaved_link) && node->unsaved_since <= selection->before)
		select_node(selection, node);
}

static void select_if_cached(void *context, struct node *node)
{
	if (is_file(node) && node->class == CLASS_CACHE && !node->writers && !is_synced(node) &&
	    !node_is_durable(node))
		select_node(context, node);
}

/* Chooses from the head of the unsaved list. Returns false if that leaves some out (L5). */
static bool select_oldest(struct engine *engine, struct selection *selection)
{
	size_t left = UNSAVED_PER_HOLD;

	list_each (link, &node_lists(engine)->unsaved) {
		const struct node *node = CONTAINER_OF(link, struct node, unsaved_link);

		if (node->unsaved_since > selection->before)
			break;
		if (!left--)
			return false;
		select_node(selection, node);
	}
	return true;
}

/* Chooses from all nodes, and leaves each file once, in the order of their creation. Waits. */
static void select_from_all(struct engine *engine, struct selection *selection,
                            void (*select)(void *context, struct node *node))
{
	size_t count = 0;

	nodes_each(engine, select, selection);
	if (!selection->count)
		return;
	engine_unlock(engine);
	qsort(selection->inos, selection->count, sizeof(*selection->inos), compare_u64);
	for (size_t i = 0; i < selection->count; i++)
		if (!count || selection->inos[i] != selection->inos[count - 1])
			selection->inos[count++] = selection->inos[i];
	selection->count = count;
	engine_lock(engine);
}

/* Frees the selection's array. Waits. */
static int write_back_selected(struct engine *engine, const struct caller *caller,
                               const struct selection *selection)
{
	uint64_t *inos = selection->inos;
	size_t total = selection->count;
	int first_err = selection->err;

	for (size_t at = 0; at < total && !caller_check(engine, caller);) {
		struct node *nodes[BATCH];
		size_t count = 0;

		for (uint64_t bytes = 0; at < total && count < BATCH && bytes < 256 * MIB; at++)
			if ((nodes[count] = node_in_memory(engine, inos[at])))
				bytes += node_hold(nodes[count++])->row.size;
		int err = count ? write_back(engine, caller, nodes, count) : 0;

		while (count)
			node_release(nodes[--count]);
		first_err = first_err ? first_err : err;
		if (at < total && !first_err)
			first_err = commit_durably(engine);
	}
	free(inos);
	return first_err || !total ? first_err : caller_check(engine, caller);
}

int write_back_unsaved(struct engine *engine, const struct caller *caller, const struct node *top,
                       int64_t before)
{
	struct selection selection = {.top = top, .before = before};

	assert_locked(engine);
	if (!select_oldest(engine, &selection))
		select_from_all(engine, &selection, select_if_unsaved);
	return write_back_selected(engine, caller, &selection);
}

int write_back_cached(struct engine *engine, const struct caller *caller, const struct node *top)
{
	int err = journal_replay_rest(engine);

	if (err)
		return err;
	struct selection selection = {.top = top};

	select_from_all(engine, &selection, select_if_cached);
	err = write_back_selected(engine, caller, &selection);
	return err == -ENOSPC ? 0 : err;
}

int64_t write_back_run(struct engine *engine)
{
	const struct commit_status *commits = commit_status(engine);
	const struct list *unsaved = &node_lists(engine)->unsaved;

	if (catalog_is_offline(engine))
		return 0;
	/* Files that are nearly due go too, so that batches form. */
	struct selection selection = {.top = root_node(engine),
	                              .before = clock_now() - WRITE_BACK_AGE + 250 * MILLISECOND};

	/* The next run takes those that are left out. */
	select_oldest(engine, &selection);
	int err = write_back_selected(engine, &engine->background, &selection);

	if (err && !engine->halting)
		log_error("cannot save files to disk: %s; they stay in memory", strerror(-err));
	if (engine->halting)
		return 0;
	if (commits->synced_batch < commits->committed_batch || commits->dirty_count)
		err = commit_durably(engine);
	commit_maintain_log(engine);
	if (err)
		return clock_now() + SECOND;
	if (list_empty(unsaved))
		return 0;
	return CONTAINER_OF(unsaved->next, struct node, unsaved_link)->unsaved_since +
	       WRITE_BACK_AGE;
}

int write_back_all(struct engine *engine)
{
	const struct caller patient = {0};

	assert_locked(engine);
	/* Nothing reports writes through a mapping, but a write-back looks for them. */
	list_each (link, &memory_usage(engine)->resident) {
		const struct resident_file *resident =
		        CONTAINER_OF(link, struct resident_file, link);

		if (resident->loan.mapped_writable)
			node_mark_unsaved(engine, resident->node);
	}
	int err = write_back_unsaved(engine, &patient, root_node(engine), INT64_MAX);

	while (engine->space->write_backs)
		engine_wait(engine, &engine->space_changed, &patient);
	/* Files that another thread was writing back are unsaved again if that failed. */
	if (!err)
		err = write_back_unsaved(engine, &patient, root_node(engine), INT64_MAX);
	return err ? err : commit_durably(engine);
}

uint64_t write_back_pending_files(const struct engine *engine)
{
	return node_lists(engine)->unsaved_count + engine->space->write_backs +
	       (commit_status(engine)->synced_batch < engine->space->write_back_batch);
}
