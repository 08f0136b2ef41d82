/* What the engine reports about itself. */
#include "cache/lifecycle/private.h"

#include "cache/admin.h"
#include "cache/core/health.h"
#include "cache/index/index.h"
#include "cache/loan/loan.h"
#include "cache/loan/page_cache.h"
#include "cache/namespace/namespace.h"
#include "cache/node/commit.h"
#include "cache/node/offline.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "util/text.h"

void engine_statfs(struct engine *engine, struct statvfs *out)
{
	engine_lock(engine);
	drives_await_samples(engine);
	uint64_t limit = engine->disk_budget.limit;
	uint64_t taken = excess(engine->disk_budget.used, stored_totals(engine)->droppable_bytes);
	fsfilcnt_t spare_files = (fsfilcnt_t)1 << 32;

	*out = (struct statvfs){
	        .f_bsize = DISK_BLOCK,
	        .f_frsize = DISK_BLOCK,
	        .f_blocks = engine->disk_budget.size / DISK_BLOCK,
	        .f_bfree = excess(limit, taken) / DISK_BLOCK,
	        .f_bavail = excess(limit, taken) / DISK_BLOCK,
	        .f_files = stored_totals(engine)->files + spare_files,
	        .f_ffree = spare_files,
	        .f_favail = spare_files,
	        .f_namemax = NAME_MAX,
	};
	engine_unlock(engine);
}

/* Waits. */
static uint64_t backlog_age(struct engine *engine)
{
	int64_t now = engine_time(engine), oldest = now;

	/* The scan must not enter a drive that may hold it (W5). */
	if (!stored_totals(engine)->backlog_files ||
	    drive_is_frozen(engine, &engine->drives[CATALOG_DRIVE]))
		return 0;

	for (enum queue queue = QUEUE_KEEP; queue <= QUEUE_CACHE; queue++) {
		struct position first;
		size_t count = 1;

		if (!rows_scan(engine, SCAN_QUEUE, queue, (struct position){0}, &first, &count) &&
		    count && first.time < oldest)
			oldest = first.time;
	}
	return (uint64_t)((now - oldest) / SECOND);
}

static void describe_drives(const struct engine *engine, struct engine_status *out)
{
	/* NOLINTNEXTLINE(misc-redundant-expression): the two are defined apart */
	_Static_assert(ENGINE_MAX_DRIVES == MAX_DRIVES, "every drive is listed");
	each_drive (drive, engine)
		out->drives[out->drive_count++] = (struct drive_status){
		        .dir = drive->dir,
		        .failure = drive_failure(drive),
		        .limit = drive->failed && !drive->closed ? drive->size : drive->limit,
		        .used = drive->used,
		        .silent_for = drive_silent_for(engine, drive),
		        .draining = drive->closed,
		};
}

int engine_check_restart(struct engine *engine, struct problem *problem)
{
	int err = 0;

	engine_lock(engine);
	each_drive (drive, engine)
		drive_suspect(engine, drive);
	drives_await_verdicts(engine);
	each_drive (drive, engine) {
		if (drive->failed && drive_is_frozen(engine, drive))
			err = problem_set(
			        problem, -EBUSY,
			        "the drive %s does not answer, and the running server cannot end "
			        "until it does; thaw or detach it first",
			        drive->dir);
		else if (drive->failed && drive->number == CATALOG_DRIVE)
			err = problem_set(
			        problem, -EIO,
			        "the drive %s has failed, so a new server could not open the "
			        "catalog; mend it first",
			        drive->dir);
	}
	return unlock_and_return(engine, err);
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
	/* The totals come from the catalog, so it is brought up to date first. */
	commit_by(engine, drives_probe_for_report(engine));
	memory_measure(engine);
	drives_await_samples(engine);
	uint64_t oldest_change = backlog_age(engine);
	const struct totals *totals = stored_totals(engine);

	describe_drives(engine, out);
	out->counters = engine->counters;
	out->gauges = (struct engine_gauges){
	        .files = totals->files,
	        .open_files = handles_count(engine),
	        .memory_limit_bytes = engine->memory_budget.limit,
	        .memory_used_bytes = engine->memory_budget.used,
	        .memory_pinned_bytes = totals->memory_pinned_bytes,
	        .memory_lent_bytes = loans_bytes(engine),
	        .memory_page_cache_bytes = page_cache_bytes(engine),
	        .disk_limit_bytes = engine->disk_budget.limit,
	        .disk_used_bytes = engine->disk_budget.used,
	        .disk_droppable_bytes = totals->droppable_bytes,
	        .remote_bytes = totals->remote_bytes,
	        .unsaved_files = write_back_pending_files(engine),
	        .backlog_files = totals->backlog_files,
	        .backlog_bytes = totals->backlog_bytes,
	        .backlog_age_seconds = oldest_change,
	        .catalog_offline = catalog_is_offline(engine),
	        .remote_failing = engine->remote && remote_failing(engine->remote),
	        .indexed = index_is_complete(engine),
	};
	engine_unlock(engine);
}
