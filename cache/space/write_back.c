/* Checkpoints: saving a file's dirty pages, syncing them, and making that its stable version. */
#include "cache/space/private.h"

#include "cache/node/commit.h"

#define WRITE_BACK_AGE (2 * SECOND)
#define BATCH 512
/* Beyond this many files, one sync of the filesystem is quicker than one for each. */
#define SYNC_EACH_UP_TO 16
/* Saves queued at once. Few, so that evictions and loads never stand behind a long line. */
#define SAVE_WINDOW 24

struct attempt {
	struct node *node;
	struct version *version;
	struct disk_name name;
	uint64_t size, revision, origin_limit;
	uint32_t truncations, save_failures;
	bool needs_sync;
	int err;
};

static bool is_kept(const struct node *node)
{
	return is_linked(node) || node->state & NODE_ANONYMOUS;
}

static int begin(struct engine *engine, struct attempt *attempt)
{
	struct node *node = attempt->node;
	const struct content *content = &node->content;
	int err = is_mapped_writable(node) ? content_import_writes(engine, node) : 0;

	while (node->state & NODE_FROZEN)
		node_wait(engine, node, NULL);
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

static struct page *page_from(const struct attempt *attempt, uint32_t index)
{
	const struct node *node = attempt->node;
	uint32_t at = page_seek(node, index);
	struct page *page = at < node->content.page_count ? node->content.pages[at] : NULL;

	if (!is_kept(node) || attempt->truncations != node->content.truncations)
		return NULL;
	return page && page_offset(page->index) < attempt->size ? page : NULL;
}

/* Sees to it that each dirty page has a save that began no earlier than the attempt. */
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
		} else if (engine->space->saving >= SAVE_WINDOW) {
			err = engine_wait(engine, &engine->space_changed, caller);
		} else if (!disk_has_room(engine, missing)) {
			err = node->class == CLASS_CACHE ? disk_make_room(engine, missing)
			                                 : disk_await_room_in_write_back(
			                                           engine, caller, node, missing);
		} else {
			page_set_reserved(engine, page, page->reserved + missing);
			page_start_save(engine, page, false);
			index = page->index + 1;
		}
	}
	return err;
}

static int freeze(struct engine *engine, const struct caller *caller, struct attempt *attempt)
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
	if (err || !is_kept(node))
		return err;
	if (attempt->truncations != content->truncations)
		return -ERESTART;
	if (attempt->save_failures != content->save_failures)
		return content->save_error;
	err = version_take(node, attempt->size, false, &attempt->version);
	if (err)
		return err;
	struct version *version = attempt->version;

	version->origin_limit = max_u64(version->origin_limit, attempt->origin_limit);
	if (attempt->revision != content->revision)
		version->revision = 0;
	attempt->name = disk_name_of(node);
	return 0;
}

static bool needs_sync(const struct attempt *attempt)
{
	return attempt->version && version_has_slots(attempt->version) &&
	       (attempt->node->class != CLASS_CACHE || attempt->size > ENGINE_WHOLE_FILE);
}

/* Reads a slot back, checks it, and writes it again. -ERESTART if its page was healed. Waits. */
static int rewrite_slot(struct engine *engine, const struct attempt *attempt,
                        const struct extent *extent, void *buffer)
{
	struct slot slot = attempt->node->content.slots[extent->slot - 1];
	uint64_t offset = page_offset(extent->slot - 1);

	engine_unlock(engine);
	int err = disk_read(engine->disk, NULL, attempt->name, buffer, slot.length, offset);
	bool damaged =
	        err ? disk_error_is_damage(err) : page_hash(buffer, slot.length) != slot.hash;

	if (!err && !damaged)
		err = disk_write(engine->disk, NULL, attempt->name, buffer, slot.length, offset);
	engine_lock(engine);
	engine->counters.disk_written_bytes += err || damaged ? 0 : slot.length;
	if (!damaged)
		return err;
	struct page *page = page_find(attempt->node, extent->index);

	if (page && page->slot == extent->slot)
		return !(page->flags & PAGE_LOADING) && page_heal(engine, page) ? -ERESTART : -EIO;
	return -ERESTART;
}

/* After a failed sync, only writing the bytes again makes the next one cover them. Waits. */
static int rewrite_unsynced(struct engine *engine, const struct attempt *attempt)
{
	void *buffer = aligned_alloc(DISK_BLOCK, ENGINE_PAGE);
	int err = buffer ? 0 : -ENOMEM;

	for (uint32_t i = 0; (!err || err == -ERESTART) && i < attempt->version->count; i++) {
		const struct extent *extent = &attempt->version->extents[i];
		const struct extent *durable =
		        version_find(attempt->node->content.durable, extent->index);
		int result = durable && durable->slot == extent->slot
		                     ? 0
		                     : rewrite_slot(engine, attempt, extent, buffer);

		err = result ? result : err;
	}
	free(buffer);
	return err;
}

static int sync_file(struct engine *engine, const struct attempt *attempt)
{
	int err = attempt->node->content.sync_in_doubt ? rewrite_unsynced(engine, attempt) : 0;

	if (err)
		return err;
	engine_unlock(engine);
	err = disk_sync(engine->disk, attempt->name);
	engine_lock(engine);
	engine->counters.disk_errors += err != 0;
	attempt->node->content.sync_in_doubt = err != 0;
	return err;
}

static void sync_data(struct engine *engine, struct attempt *attempts, size_t count)
{
	size_t total = 0;

	for (size_t i = 0; i < count; i++)
		total += attempts[i].needs_sync = needs_sync(&attempts[i]);
	/* A failure is reported once, to whoever asks first, and may be any file's. */
	while (total > SYNC_EACH_UP_TO && engine->space->in_syncfs)
		engine_wait(engine, &engine->space_changed, NULL);
	bool at_once = total > SYNC_EACH_UP_TO && disk_facts(engine->disk)->reliable_syncfs &&
	               !engine->space->syncfs_failed;
	int err = 0;

	if (at_once) {
		engine->space->in_syncfs = true;
		engine_unlock(engine);
		err = disk_sync_all(engine->disk);
		engine_lock(engine);
		engine->space->in_syncfs = false;
		engine->space->syncfs_failed = err != 0;
		pthread_cond_broadcast(&engine->space_changed);
	}
	for (size_t i = 0; i < count; i++) {
		struct content *content = &attempts[i].node->content;

		if (!attempts[i].needs_sync)
			continue;
		content->sync_in_doubt |= err != 0;
		if (!at_once || content->sync_in_doubt)
			attempts[i].err = sync_file(engine, &attempts[i]);
	}
}

static void finish(struct engine *engine, struct attempt *attempt)
{
	struct node *node = attempt->node;
	/* A `cache` file that was written meanwhile may have pages of both its contents. */
	bool withdrawn =
	        node->class == CLASS_CACHE &&
	        (node->state & NODE_WRITTEN || attempt->revision != node->content.revision);

	if (attempt->err || !is_kept(node) || withdrawn) {
		version_put(engine, node, attempt->version);
		node_mark_unsaved(engine, node);
	} else {
		node_set_durable(engine, node, attempt->version);
		node->state |= NODE_PAGES_CHANGED;
		if (node->class != CLASS_CACHE)
			engine->space->write_back_batch = commit_status(engine)->open_batch;
	}
	node->state &= ~NODE_WRITING_BACK;
	node_changed(engine, node, CHANGED_USERS);
}

static bool any_writing_back(struct node **nodes, size_t count, size_t *which)
{
	for (*which = 0; *which < count; ++*which)
		if (nodes[*which]->state & NODE_WRITING_BACK)
			return true;
	return false;
}

bool node_is_durable(const struct node *node)
{
	const struct content *content = &node->content;

	return content->durable && content->durable->revision == content->revision &&
	       content->durable->origin_limit <= content->origin_limit &&
	       !list_linked(&node->unsaved_link) && !(node->state & NODE_WRITING_BACK) &&
	       !is_mapped_writable(node) && !content->append_pending;
}

static int run_batch(struct engine *engine, const struct caller *caller, struct node **nodes,
                     struct attempt *attempts, size_t count)
{
	size_t busy, taken = 0;
	int err = 0;

	while (!err && any_writing_back(nodes, count, &busy))
		err = node_wait(engine, nodes[busy], caller);
	if (err)
		return err;
	for (size_t i = 0; i < count; i++) {
		if (node_is_durable(nodes[i]) || !is_kept(nodes[i]))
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
			attempts[i].err = freeze(engine, caller, &attempts[i]);
	sync_data(engine, attempts, taken);
	err = 0;
	for (size_t i = 0; i < taken; i++) {
		finish(engine, &attempts[i]);
		if (attempts[i].err && is_kept(attempts[i].node) && (!err || err == -ERESTART))
			err = attempts[i].err;
	}
	engine->space->write_backs--;
	pthread_cond_broadcast(&engine->space_changed);
	return err;
}

int write_back(struct engine *engine, const struct caller *caller, struct node **nodes,
               size_t count)
{
	struct attempt *attempts = calloc(count, sizeof(*attempts));
	int err = attempts ? -ERESTART : -ENOMEM;

	caller_blocks(caller);
	while (err == -ERESTART)
		err = run_batch(engine, caller, nodes, attempts, count);
	free(attempts);
	return err;
}

/* The inode numbers are taken first, since the lists change whenever the lock is let go. */
static int write_back_inodes(struct engine *engine, const struct caller *caller, uint64_t *inos,
                             size_t total)
{
	int first_err = inos ? 0 : -ENOMEM;

	for (size_t at = 0; inos && at < total && !cancel_check(&caller->cancel);) {
		struct node *nodes[BATCH];
		size_t count = 0;

		for (uint64_t bytes = 0; at < total && count < BATCH && bytes < 256 * MIB; at++)
			if (!node_get(engine, inos[at], &nodes[count]))
				bytes += node_hold(nodes[count++])->row.size;
		int err = count ? write_back(engine, caller, nodes, count) : 0;

		while (count)
			node_release(nodes[--count]);
		first_err = first_err ? first_err : err;
		if (at < total && !first_err)
			first_err = commit_durably(engine);
	}
	free(inos);
	return first_err || !total ? first_err : cancel_check(&caller->cancel);
}

int write_back_unsaved(struct engine *engine, const struct caller *caller, const struct node *top,
                       int64_t before)
{
	uint64_t *inos = malloc((node_lists(engine)->unsaved_count + 1) * sizeof(*inos));
	size_t count = 0;

	list_each (link, &node_lists(engine)->unsaved) {
		const struct node *node = CONTAINER_OF(link, struct node, unsaved_link);

		if (!inos || node->unsaved_since > before)
			break;
		if (node_is_under(node, top))
			inos[count++] = node->row.ino;
	}
	return write_back_inodes(engine, caller, inos, count);
}

int write_back_cached(struct engine *engine, const struct caller *caller, const struct node *top)
{
	uint64_t *inos = malloc(nodes_in_memory(engine) * sizeof(*inos));
	size_t count = 0;

	list_each (link, &node_lists(engine)->all) {
		const struct node *node = CONTAINER_OF(link, struct node, link);

		if (inos && is_file(node) && node->class == CLASS_CACHE && !node->writers &&
		    !is_synced(node) && !node_is_durable(node) && node_is_under(node, top))
			inos[count++] = node->row.ino;
	}
	int err = write_back_inodes(engine, caller, inos, count);

	return err == -ENOSPC ? 0 : err;
}

int64_t write_back_run(struct engine *engine)
{
	int64_t now = clock_now();
	int err = write_back_unsaved(engine, &engine->background, root_node(engine),
	                             now - WRITE_BACK_AGE + 250 * MILLISECOND);

	if (err && !engine->halting)
		log_error("cannot save files to disk: %s; they stay in memory", strerror(-err));
	if (engine->halting)
		return 0;
	if (commit_status(engine)->synced_batch < commit_status(engine)->committed_batch ||
	    commit_status(engine)->dirty_count)
		err = commit_durably(engine);
	commit_maintain_log(engine);
	if (err)
		return clock_now() + SECOND;
	if (list_empty(&node_lists(engine)->unsaved))
		return 0;
	return CONTAINER_OF(node_lists(engine)->unsaved.next, struct node, unsaved_link)
	               ->unsaved_since +
	       WRITE_BACK_AGE;
}

int write_back_all(struct engine *engine)
{
	const struct caller patient = {0};

	/* Nothing tells us of writes through a mapping, but a checkpoint looks for them. */
	list_each (link, &memory_usage(engine)->resident) {
		const struct resident_file *resident =
		        CONTAINER_OF(link, struct resident_file, link);

		if (resident->loan.mapped_writable)
			node_mark_unsaved(engine, resident->node);
	}
	int err = write_back_unsaved(engine, &patient, root_node(engine), INT64_MAX);

	while (engine->space->write_backs)
		engine_wait(engine, &engine->space_changed, &patient);
	/* Once more for what the write-back thread had in hand, if that failed. */
	if (!err)
		err = write_back_unsaved(engine, &patient, root_node(engine), INT64_MAX);
	return err ? err : commit_durably(engine);
}

uint64_t write_back_pending_files(const struct engine *engine)
{
	return node_lists(engine)->unsaved_count + engine->space->write_backs +
	       (commit_status(engine)->synced_batch < engine->space->write_back_batch);
}
