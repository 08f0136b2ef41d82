/* Starting and stopping the engine, and its status. */
#include "cache/internal.h"

#include "cache/admin.h"
#include "cache/policy/policy.h"
#include "util/text.h"
#include "util/units.h"

#include <inttypes.h>

#define DISK_WORKERS 12
/* Each file in memory costs the daemon about 1 KiB, so their number is bounded too. */
#define BYTES_PER_MEMORY_FILE (64 * KIB)
#define MIN_MEMORY_FILES 16384
#define DISK_POLICY_ENTRIES (1 << 20)

static bool is_halting(void *context)
{
	return ((const struct engine *)context)->halting;
}

/* The modules that react to a change of a node, in the order in which they must. */
static void notify_modules(struct engine *engine, struct node *node, unsigned changes)
{
	space_node_changed(engine, node, changes);
	prefetch_node_changed(engine, node, changes);
	uploads_node_changed(engine, node, changes);
}

static const struct engine_hooks hooks = {
        .apply_changes = nodes_apply_changes,
        .node_changed = notify_modules,
        .resident_file_detached = loan_end_rest,
        .loans_test_due = loans_test_due,
        .object_lost = index_object_lost,
        .uploads_expedite = uploads_expedite,
        .uploads_progress = uploads_progress,
        .load_pinned = warm_pinned_soon,
};

static void init_state(struct engine *engine, const struct engine_config *config)
{
	struct list *lists[] = {&engine->nodes,
	                        &engine->handles,
	                        &engine->dirty,
	                        &engine->deferred_frees[0],
	                        &engine->deferred_frees[1],
	                        &engine->with_dead_slots,
	                        &engine->unsaved,
	                        &engine->resident,
	                        &engine->large,
	                        &engine->dead,
	                        &engine->droppable,
	                        &engine->lingering,
	                        &engine->resting,
	                        &engine->warm_requests,
	                        &engine->orphan_uploads,
	                        &engine->in_grace,
	                        &engine->changed};
	pthread_mutexattr_t attributes;

	/* It is held for a microsecond or so, which is less than going to sleep takes. */
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP);
	pthread_mutex_init(&engine->lock, &attributes);
	pthread_mutexattr_destroy(&attributes);
	for (size_t i = 0; i < COUNT_OF(lists); i++)
		list_init(lists[i]);
	for (size_t i = 0; i < NODE_CONDITIONS; i++)
		clock_cond_init(&engine->node_conditions[i]);
	clock_cond_init(&engine->space_changed);
	clock_cond_init(&engine->catalog_changed);
	clock_cond_init(&engine->remote_changed);
	engine->hooks = &hooks;
	engine->remote = config->remote;
	engine->read_only = config->read_only;
	engine->refresh = config->refresh;
	engine->upload_workers = config->upload_workers ? config->upload_workers : 8;
	engine->download_workers = config->download_workers ? config->download_workers : 32;
	engine->memory_budget.limit = engine->memory_size = config->memory;
	engine->memory_file_limit =
	        max_u64(config->memory / BYTES_PER_MEMORY_FILE, MIN_MEMORY_FILES);
	engine->wall_offset = clock_wall() - clock_now();
	engine->background.cancel = (struct cancel){.gone = is_halting, .context = engine};
	engine->open_batch = 1;
	engine->warm_due = engine->walk_due = true;
}

static int allocate_parts(struct engine *engine)
{
	uint32_t memory_entries = (uint32_t)min_u64(5 * engine->memory_file_limit, 1 << 25);

	if (table_init(&engine->by_ino) || table_init(&engine->by_name) ||
	    table_init(&engine->by_key) || policy_create(memory_entries, &engine->memory_policy) ||
	    policy_create((uint32_t)max_u64(memory_entries, DISK_POLICY_ENTRIES),
	                  &engine->disk_policy) ||
	    prefetcher_create(engine) || uploads_create(engine) || index_create(engine) ||
	    leftovers_create(engine))
		return -ENOMEM;
	return 0;
}

static int choose_disk_io(struct engine *engine, enum disk_io wanted, struct problem *problem)
{
	struct disk_ring *ring = NULL;
	int err = wanted == DISK_IO_THREADS ? 0 : disk_ring_open(&ring);

	engine->io_uring = ring != NULL;
	disk_ring_close(ring);
	if (wanted == DISK_IO_THREADS)
		text_copy(engine->io_uring_why, sizeof(engine->io_uring_why),
		          "--disk-io is threads");
	else if (err)
		text_format(engine->io_uring_why, sizeof(engine->io_uring_why),
		            "the kernel refuses it (%s); "
		            "allow it in the seccomp profile and in kernel.io_uring_disabled",
		            strerror(-err));
	if (err && wanted == DISK_IO_URING)
		return problem_set(problem, err, "no io_uring: %s, or use --disk-io threads",
		                   engine->io_uring_why);
	return 0;
}

static int start_threads(struct engine *engine)
{
	int err = pool_start(engine, &engine->disk_workers, "disk", DISK_WORKERS, true);

	engine->started_at = clock_now();
	if (!err)
		err = pool_start(engine, &engine->downloaders, "download", engine->download_workers,
		                 false);
	if (!err)
		err = pool_start(engine, &engine->uploaders, "upload", engine->upload_workers + 1,
		                 false);
	if (!err && engine->remote)
		err = index_start_feed(engine);
	if (!err && engine->remote)
		err = timer_start(engine, &engine->indexer, "index", index_run);
	if (!err)
		err = timer_start(engine, &engine->reclaimer, "reclaim", reclaim_memory);
	if (!err)
		err = timer_start(engine, &engine->janitor, "janitor", reclaim_disk);
	if (!err)
		err = timer_start(engine, &engine->write_back_timer, "write-back", write_back_run);
	if (!err)
		err = timer_start(engine, &engine->dispatcher, "dispatch", dispatch_run);
	return err ? err : timer_start(engine, &engine->maintenance, "chores", maintenance_run);
}

/* Each stage's threads may still need those of the stages after it. */
static void halt(struct engine *engine)
{
	struct timer *timers[] = {&engine->indexer,    &engine->maintenance,
	                          &engine->dispatcher, &engine->write_back_timer,
	                          &engine->janitor,    &engine->reclaimer};

	engine->halting = true;
	index_stop_feed(engine);
	for (size_t i = 0; i < COUNT_OF(timers); i++)
		timer_stop(engine, timers[i]);
	pool_stop(engine, &engine->uploaders);
	pool_stop(engine, &engine->downloaders);
	pool_stop(engine, &engine->disk_workers);
}

static void free_resident_files(struct list *head)
{
	for (struct list *link; (link = list_shift(head));) {
		struct resident_file *resident = CONTAINER_OF(link, struct resident_file, link);

		memory_file_free(resident->file, false);
		free(resident);
	}
}

/* Called locked, with no other thread left. */
static void destroy(struct engine *engine, bool discard_memory)
{
	nodes_apply_changes(engine);
	for (struct list *link; (link = list_shift(&engine->handles));)
		free(CONTAINER_OF(link, struct handle, link));
	deferred_frees_release(engine, true);
	free_resident_files(&engine->resident);
	free_resident_files(&engine->dead);
	leftovers_free(engine);
	nodes_free_all(engine);
	uploads_free_orphans(engine);
	warm_requests_free(engine);
	index_free(engine);
	if (engine->catalog)
		catalog_close(engine->catalog);
	if (engine->memory)
		memory_close(engine->memory, discard_memory);
	if (engine->disk)
		disk_close(engine->disk);
	if (engine->memory_policy)
		policy_destroy(engine->memory_policy);
	if (engine->disk_policy)
		policy_destroy(engine->disk_policy);
	for (size_t i = 0; i < engine->override_count; i++)
		free(engine->overrides[i].path);
	free(engine->overrides);
	free(engine->prefetcher);
	free(engine->uploads);
	table_free(&engine->by_ino);
	table_free(&engine->by_name);
	table_free(&engine->by_key);
	engine_unlock(engine);
	pthread_mutex_destroy(&engine->lock);
	free(engine);
}

int engine_start(const struct engine_config *config, struct engine **out, struct problem *problem)
{
	if (config->memory < ENGINE_MIN_MEMORY)
		return problem_set(problem, -EINVAL, "--memory must be at least %s",
		                   units_size(ENGINE_MIN_MEMORY).text);
	if (config->disk_size && config->disk_size < ENGINE_MIN_DISK)
		return problem_set(problem, -EINVAL, "--disk-size must be at least %s",
		                   units_size(ENGINE_MIN_DISK).text);
	struct engine *engine = calloc(1, sizeof(*engine));

	if (!engine)
		return problem_set(problem, -ENOMEM, "out of memory");
	init_state(engine, config);
	engine_lock(engine);
	int err = allocate_parts(engine) ? problem_set(problem, -ENOMEM, "out of memory") : 0;

	if (!err)
		err = overrides_parse(engine, config, problem);
	if (!err)
		err = choose_disk_io(engine, config->disk_io, problem);
	if (!err)
		err = open_tiers(engine, config, problem);
	if (!err)
		err = overrides_apply(engine, problem);
	if (!err && (err = start_threads(engine)))
		problem_set(problem, err, "cannot start a thread: %s; raise the limit on processes",
		            strerror(-err));
	if (err) {
		/* A crashed run's memory tier stays: without it, closed files would be set back. */
		bool empty = engine->memory && !memory_facts(engine->memory)->survived;

		halt(engine);
		destroy(engine, empty);
		return err;
	}
	index_await_settings(engine);
	*out = engine;
	return unlock_and_return(engine, 0);
}

void engine_abandon(struct engine *engine)
{
	engine_lock(engine);
	engine->abandoned = true;
	halt(engine);
	destroy(engine, false);
}

static int save_everything(struct engine *engine)
{
	const struct caller patient = {0};

	/* Nothing tells us of writes through a mapping, but a checkpoint looks for them. */
	list_each (link, &engine->resident) {
		const struct resident_file *resident =
		        CONTAINER_OF(link, struct resident_file, link);

		if (resident->mapped_writable)
			node_mark_unsaved(engine, resident->node);
	}
	int err = write_back_unsaved(engine, &patient, engine->root, INT64_MAX);

	while (engine->write_backs)
		engine_wait(engine, &engine->space_changed, &patient);
	/* Once more for what the write-back thread had in hand, if that failed. */
	if (!err)
		err = write_back_unsaved(engine, &patient, engine->root, INT64_MAX);
	return err ? err : commit_durably(engine);
}

static void finish_uploads(struct engine *engine, int64_t time)
{
	struct caller caller = {.cancel.deadline = clock_now() + time};
	struct report report = {0};

	if (engine->remote && !engine->read_only &&
	    sync_tree(engine, &caller, engine->root, &report) && engine->totals.backlog_files)
		log_warn("stopping with %" PRIu64 " changes (%s) that the bucket has not seen; "
		         "they are kept on disk, and are sent after the next start",
		         engine->totals.backlog_files,
		         units_size(engine->totals.backlog_bytes).text);
}

int engine_stop(struct engine *engine, int64_t drain)
{
	engine_lock(engine);
	engine->watcher = (struct engine_watcher){0};
	handles_close_all(engine);
	grace_expire(engine, INT64_MAX);
	loans_test_due(engine, true);
	int err = save_everything(engine);

	finish_uploads(engine, drain);
	if (write_back_cached(engine, &(struct caller){0}, engine->root))
		log_warn("some `cache` files could not be saved, and are dropped");
	/* Uploads that ended may have made the room that was missing. */
	if (err)
		err = save_everything(engine);
	halt(engine);
	int collected = disk_collect(engine);

	/* Slots that only the memory tier's record knew would be strays at the next start. */
	engine->facts.clean = !collected && !engine->sweep_due;
	list_each (link, &engine->nodes) {
		const struct node *node = CONTAINER_OF(link, struct node, link);

		if (node->state & NODE_PAGES_CHANGED && node->content.live_slots)
			engine->facts.clean = false;
	}
	facts_changed(engine);
	if (!err)
		err = disk_sync_all(engine->disk);
	if (!err)
		err = commit_durably(engine);
	if (err)
		log_error("not everything could be saved to disk: %s; the memory tier stays, "
		          "so free some space and start tierfs again before this machine restarts",
		          strerror(-err));
	destroy(engine, !err);
	return err;
}

void engine_watch(struct engine *engine, const struct engine_watcher *watcher)
{
	engine_lock(engine);
	engine->watcher = watcher ? *watcher : (struct engine_watcher){0};
	engine_unlock(engine);
}

void engine_statfs(struct engine *engine, struct statvfs *out)
{
	engine_lock(engine);
	disk_has_room(engine, 0);
	uint64_t limit = engine->disk_budget.limit;
	uint64_t taken = excess(engine->disk_budget.used, engine->totals.droppable_bytes);
	fsfilcnt_t spare_files = (fsfilcnt_t)1 << 32;

	*out = (struct statvfs){
	        .f_bsize = DISK_BLOCK,
	        .f_frsize = DISK_BLOCK,
	        .f_blocks = engine->disk_size / DISK_BLOCK,
	        .f_bfree = excess(limit, taken) / DISK_BLOCK,
	        .f_bavail = excess(limit, taken) / DISK_BLOCK,
	        .f_files = engine->totals.files + spare_files,
	        .f_ffree = spare_files,
	        .f_favail = spare_files,
	        .f_namemax = NAME_MAX,
	};
	engine_unlock(engine);
}

static uint64_t backlog_age(struct engine *engine)
{
	int64_t now = engine_time(engine), oldest = now;

	for (enum queue queue = QUEUE_KEEP; queue <= QUEUE_CACHE; queue++) {
		struct position first;
		size_t count = 1;

		if (!catalog_scan(engine->catalog, SCAN_QUEUE, queue, (struct position){0}, &first,
		                  &count) &&
		    count && first.time < oldest)
			oldest = first.time;
	}
	return (uint64_t)((now - oldest) / SECOND);
}

void engine_status(struct engine *engine, struct engine_status *out)
{
	const struct memory_facts *memory = memory_facts(engine->memory);
	const struct disk_facts *disk = disk_facts(engine->disk);

	*out = (struct engine_status){
	        .huge_pages = memory->huge_pages,
	        .io_uring = engine->io_uring,
	        .direct_io = disk->direct_io,
	        .memory_bounded = memory->bounded,
	        .leases = memory->leases,
	        .memory_file_limit = engine->memory_file_limit,
	        .upload_workers = engine->upload_workers,
	        .download_workers = engine->download_workers,
	        .refresh = engine->refresh ? engine->refresh : DEFAULT_REFRESH,
	};
	text_copy(out->huge_pages_why, sizeof(out->huge_pages_why), memory->huge_pages_why);
	text_copy(out->io_uring_why, sizeof(out->io_uring_why), engine->io_uring_why);
	text_copy(out->direct_io_why, sizeof(out->direct_io_why), disk->direct_io_why);
	text_copy(out->memory_dir, sizeof(out->memory_dir), memory->path);
	if (engine->remote)
		remote_stats(engine->remote, &out->remote);
	engine_lock(engine);
	/* The sums are the catalog's. */
	commit_if_possible(engine);
	memory_measure(engine);
	disk_has_room(engine, 0);
	const struct totals *totals = &engine->totals;

	out->counters = engine->counters;
	out->gauges = (struct engine_gauges){
	        .files = totals->files,
	        .open_files = engine->handle_count,
	        .memory_limit_bytes = engine->memory_budget.limit,
	        .memory_used_bytes = engine->memory_budget.used,
	        .memory_pinned_bytes = totals->memory_pinned_bytes,
	        .memory_lent_bytes = engine->lent,
	        .disk_limit_bytes = engine->disk_budget.limit,
	        .disk_used_bytes = engine->disk_budget.used,
	        .disk_droppable_bytes = totals->droppable_bytes,
	        .remote_bytes = totals->remote_bytes,
	        .unsaved_files = engine->unsaved_count + engine->write_backs +
	                         (engine->synced_batch < engine->write_back_batch),
	        .backlog_files = totals->backlog_files,
	        .backlog_bytes = totals->backlog_bytes,
	        .backlog_age_seconds = backlog_age(engine),
	        .remote_failing = engine->remote && remote_failing(engine->remote),
	        .indexed = index_is_complete(engine),
	};
	engine_unlock(engine);
}
