/* Wiring the modules together, and starting and stopping them. */
#include "cache/lifecycle/private.h"

#include "cache/admin.h"
#include "cache/admin/maintenance.h"
#include "cache/core/health.h"
#include "cache/data/data.h"
#include "cache/fleet/fleet.h"
#include "cache/index/index.h"
#include "cache/index/uses.h"
#include "cache/loan/loan.h"
#include "cache/loan/page_cache.h"
#include "cache/namespace/namespace.h"
#include "cache/node/commit.h"
#include "cache/node/filter.h"
#include "cache/node/grace.h"
#include "cache/node/hits.h"
#include "cache/node/node.h"
#include "cache/node/settings.h"
#include "cache/node/setup.h"
#include "cache/space/quotas.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"
#include "cache/upload/upload.h"
#include "util/text.h"
#include "util/units.h"

#include <inttypes.h>

#define DISK_WORKERS 12
#define LAST_ABORTS SECOND

/* The modules that react to a change of a node, in the order in which they must. */
static void notify_modules(struct engine *engine, struct node *node, unsigned changes)
{
	traffic_node_changed(engine, node, changes);
	space_node_changed(engine, node, changes);
	prefetch_node_changed(engine, node, changes);
	if (engine->fleet)
		fleet_node_changed(engine, node, changes);
	uploads_node_changed(engine, node, changes);
}

static void drive_changed(struct engine *engine, const struct disk_drive *drive)
{
	space_drive_changed(engine);
	if (drive->failed)
		return;
	maintenance_drive_returned(engine, drive->number);
	uploads_expedite(engine, clock_now());
	timer_wake(engine, TIMER_DRAIN, 0);
}

static void resident_file_detached(struct engine *engine, struct resident_file *resident)
{
	loan_drain(engine, resident);
	page_cache_end_copy(engine, resident);
}

static const struct engine_hooks hooks = {
        .apply_changes = nodes_apply_changes,
        .node_changed = notify_modules,
        .resident_file_detached = resident_file_detached,
        .loans_test_due = loans_test_due,
        .page_cache_expire = page_cache_expire,
        .object_lost = index_object_lost,
        .uploads_expedite = uploads_expedite,
        .uploads_progress_at = uploads_progress_at,
        .uploads_drop_spares = uploads_drop_spares,
        .load_pinned = warm_pinned_soon,
        .drive_changed = drive_changed,
        .name_ending = fleet_name_ending,
        .version_ending = fleet_version_ending,
        .download_from_peers = fleet_download,
        .peer_was_wrong = fleet_peer_was_wrong,
};

static int choose_disk_io(struct engine *engine, enum disk_io wanted, struct problem *problem)
{
	int err = wanted == DISK_IO_THREADS ? 0 : disk_probe_io_uring();

	engine->io_uring = wanted != DISK_IO_THREADS && !err;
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

/* The modules are made from the bottom up, and freed from the top down. */
static int create_modules(struct engine *engine)
{
	int (*const creators[])(struct engine *) = {
	        drives_create,     nodes_create,   traffic_create,    space_create,
	        prefetcher_create, loans_create,   index_create,      uses_create,
	        uploads_create,    handles_create, maintenance_create};
	int err = 0;

	for (size_t i = 0; !err && i < COUNT_OF(creators); i++)
		err = creators[i](engine);
	return err;
}

/* Called locked, with no other thread left. */
static void destroy(struct engine *engine, bool discard_memory)
{
	if (engine->changes_pending)
		nodes_apply_changes(engine);
	maintenance_destroy(engine);
	handles_destroy(engine);
	uploads_destroy(engine);
	if (engine->fleet)
		fleet_destroy(engine);
	uses_destroy(engine);
	index_destroy(engine);
	loans_destroy(engine);
	prefetcher_destroy(engine);
	space_destroy(engine);
	traffic_destroy(engine);
	nodes_destroy(engine);
	if (engine->catalog)
		catalog_close(engine->catalog);
	if (engine->memory)
		memory_close(engine->memory, discard_memory);
	health_destroy(engine);
	drives_destroy(engine);
	core_destroy(engine);
}

static int start_threads(struct engine *engine, bool resuming)
{
	static const struct {
		enum timer_id id;
		const char *name;
		int64_t (*run)(struct engine *engine);
		bool needs_remote;
	} timers[] = {
	        {TIMER_INDEX, "index", index_run, true},
	        {TIMER_ARRIVALS, "arrivals", index_run_arrivals, true},
	        {TIMER_IN_USE, "in-use", index_run_deferrals, true},
	        {TIMER_RENAMES, "renames", renames_run, true},
	        {TIMER_RECLAIM_MEMORY, "reclaim-memory", reclaim_memory, false},
	        {TIMER_RECLAIM_DISK, "reclaim-disk", reclaim_disk, false},
	        {TIMER_WRITE_BACK, "write-back", write_back_run, false},
	        {TIMER_DISPATCH, "dispatch", dispatch_run, false},
	        {TIMER_FILTER, "filter", filter_run, false},
	        {TIMER_SIMULATE, "simulate", traffic_simulate, false},
	        {TIMER_QUOTAS, "quotas", quotas_run, false},
	        {TIMER_REMOTE_SIZE, "remote-size", remote_size_run, true},
	        {TIMER_MAINTENANCE, "maintenance", maintenance_run, false},
	        {TIMER_HEALTH, "health", health_run, false},
	        {TIMER_ALLOWANCE, "allowance", allowance_run, false},
	        {TIMER_DRAIN, "drain", drain_run, false},
	};
	int err = pool_start(engine, POOL_DISK, "disk", DISK_WORKERS);

	engine->started_at = clock_now();
	/* One thread commits, and one syncs. */
	if (!err)
		err = pool_start(engine, POOL_COMMIT, "commit", 2);
	if (!err)
		err = pool_start(engine, POOL_DROP, "drop", MAX_DROPPERS);
	if (!err)
		err = pool_start(engine, POOL_DOWNLOAD, "download", engine->download_workers);
	if (!err)
		err = pool_start(engine, POOL_UPLOAD, "upload", engine->upload_workers + 1);
	/* These requests have a pool of their own, so that no stat waits behind downloads. */
	if (!err && engine->remote)
		err = pool_start(engine, POOL_ATTRIBUTES, "attributes", engine->download_workers);
	if (!err && engine->remote)
		err = index_start_feed(engine, engine->fleet ? fleet_relay(engine) : NULL);
	for (size_t i = 0; !err && i < COUNT_OF(timers); i++)
		if (engine->remote || !timers[i].needs_remote)
			err = timer_start(engine, timers[i].id, timers[i].name, timers[i].run);
	if (!err && engine->fleet)
		err = fleet_join(engine);
	if (!err && resuming)
		err = timer_start(engine, TIMER_RESUME, "resume", resume_in_background);
	return err;
}

static void halt(struct engine *engine)
{
	engine->halting = true;
	if (engine->fleet)
		fleet_halt(engine);
	if (engine->index)
		index_stop_feed(engine);
	threads_stop(engine);
}

int engine_start(const struct engine_config *config, struct engine **out, struct problem *problem)
{
	if (config->memory < ENGINE_MIN_MEMORY)
		return problem_set(problem, -EINVAL, "--memory must be at least %s",
		                   units_size(ENGINE_MIN_MEMORY).text);
	if (config->disk_size && config->disk_size < ENGINE_MIN_DISK)
		return problem_set(problem, -EINVAL, "--disk-size must be at least %s",
		                   units_size(ENGINE_MIN_DISK).text);
	struct engine *engine;

	if (core_create(config, &hooks, &engine))
		return problem_set(problem, -ENOMEM, "out of memory");
	engine_lock(engine);
	int err = create_modules(engine) || health_create(engine, config) ||
	                          fleet_create(engine, config)
	                  ? problem_set(problem, -ENOMEM, "out of memory")
	                  : 0;

	if (!err)
		err = overrides_parse(engine, config, problem);
	if (!err)
		err = choose_disk_io(engine, config->disk_io, problem);
	if (!err)
		err = open_tiers(engine, config, problem);
	if (!err)
		err = overrides_apply(
		        engine, !config->resumption || config->resumption->new_settings, problem);
	if (!err && (err = start_threads(engine, config->resumption)))
		problem_set(problem, err, "cannot start a thread: %s; raise the limit on processes",
		            strerror(-err));
	if (err) {
		/* R3: without a crashed run's memory tier, closed files would be rolled back. */
		bool empty = engine->memory && !memory_facts(engine->memory)->survived &&
		             !config->resumption;

		halt(engine);
		destroy(engine, empty);
		return err;
	}
	if (!config->resumption)
		index_await_settings(engine);
	*out = engine;
	return unlock_and_return(engine, 0);
}

void engine_upgrade_format(struct engine *engine)
{
	engine_lock(engine);
	int err = commit_upgrade(engine);

	rules_note_upgrade(engine);
	engine_unlock(engine);
	if (err)
		log_warn("the disk folder keeps its old format for now: %s", strerror(-err));
}

void engine_abandon(struct engine *engine)
{
	engine_lock(engine);
	engine->abandoned = true;
	halt(engine);
	destroy(engine, false);
}

static void finish_uploads(struct engine *engine, int64_t time)
{
	struct caller caller = {.cancel.deadline = clock_now() + time};
	struct report report = {0};

	if (engine->remote && !engine->read_only &&
	    sync_tree(engine, &caller, root_node(engine), &report) &&
	    stored_totals(engine)->backlog_files)
		log_warn("stopping with %" PRIu64 " changes (%s) that the bucket has not seen; "
		         "they are kept on disk, and are sent after the next start",
		         stored_totals(engine)->backlog_files,
		         units_size(stored_totals(engine)->backlog_bytes).text);
}

/* There may never be a next start, so the uploads that the stop has cut short get one more try. */
static void abort_orphans(struct engine *engine)
{
	const struct caller caller = {.cancel.deadline = clock_now() + LAST_ABORTS};

	if (engine->remote && !engine->read_only && !remote_failing(engine->remote) &&
	    uploads_abort_orphans(engine, &caller))
		log_info("the next start looks for unfinished uploads");
}

int engine_stop(struct engine *engine, int64_t drain)
{
	engine_lock(engine);
	engine->watcher = (struct engine_watcher){0};
	handles_close_all(engine);
	grace_expire(engine, INT64_MAX);
	loans_test_due(engine, true);
	hits_save_all(engine);
	int err = write_back_all(engine);

	finish_uploads(engine, drain);
	if (write_back_cached(engine, &(struct caller){0}, root_node(engine)))
		log_warn("some `cache` files could not be saved, and are dropped");
	/* The uploads may have freed the disk space that the first attempt lacked. */
	if (err)
		err = write_back_all(engine);
	if (engine->fleet)
		fleet_flush(engine);
	halt(engine);
	allowance_stop(engine);
	uploads_drop_spares(engine);
	abort_orphans(engine);
	int collected = disk_collect(engine);

	/*
	 * A file that is not durable may have slots that the next start will find no row for, so
	 * that start must sweep the disk folder.
	 */
	stored_facts(engine)->clean =
	        !collected && !disk_has_leaks(engine) && !maintenance_sweep_is_due(engine);
	list_each (link, &node_lists(engine)->all) {
		const struct node *node = CONTAINER_OF(link, struct node, link);

		if (node->state & NODE_PAGES_CHANGED && node->content.live_slots)
			stored_facts(engine)->clean = false;
	}
	if (!err)
		err = drives_sync(engine);
	if (!err)
		err = generations_advance(engine);
	facts_changed(engine);
	if (!err)
		err = commit_durably(engine);
	if (err)
		log_error("not everything could be saved to disk: %s; the memory tier stays, "
		          "so free some space and start tierfs again before this machine restarts",
		          strerror(-err));
	destroy(engine, !err);
	return err;
}

int engine_check_invariants(struct engine *engine, struct problem *problem)
{
	engine_lock(engine);
	int err =
	        nodes_check(engine, handles_count(engine), space_saves_in_flight(engine), problem);

	return unlock_and_return(engine, err ? err : accounts_check(engine, problem));
}

void engine_watch(struct engine *engine, const struct engine_watcher *watcher)
{
	engine_lock(engine);
	engine->watcher = watcher ? *watcher : (struct engine_watcher){0};
	engine_unlock(engine);
}

int engine_disk_lock(const struct engine *engine)
{
	return disk_lock(engine->disk);
}

void engine_ping(struct engine *engine)
{
	engine_lock(engine);
	engine_unlock(engine);
}
