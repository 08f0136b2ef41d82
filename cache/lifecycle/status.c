/* What the engine reports about itself. */
#include "cache/lifecycle/private.h"

#include "cache/admin.h"
#include "cache/index/index.h"
#include "cache/loan/loan.h"
#include "cache/namespace/namespace.h"
#include "cache/node/commit.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "util/text.h"

void engine_statfs(struct engine *engine, struct statvfs *out)
{
	engine_lock(engine);
	disk_has_room(engine, 0);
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

	for (enum queue queue = QUEUE_KEEP; queue <= QUEUE_CACHE; queue++) {
		struct position first;
		size_t count = 1;

		if (!rows_scan(engine, SCAN_QUEUE, queue, (struct position){0}, &first, &count) &&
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
	/* The totals come from the catalog, so it is brought up to date first. */
	commit_if_possible(engine);
	memory_measure(engine);
	disk_has_room(engine, 0);
	const struct totals *totals = stored_totals(engine);

	out->drives[out->drive_count++] = (struct drive_status){
	        .dir = disk_path(engine->disk),
	        .limit = engine->disk_budget.limit,
	        .used = engine->disk_budget.used,
	};
	out->counters = engine->counters;
	out->gauges = (struct engine_gauges){
	        .files = totals->files,
	        .open_files = handles_count(engine),
	        .memory_limit_bytes = engine->memory_budget.limit,
	        .memory_used_bytes = engine->memory_budget.used,
	        .memory_pinned_bytes = totals->memory_pinned_bytes,
	        .memory_lent_bytes = loans_bytes(engine),
	        .disk_limit_bytes = engine->disk_budget.limit,
	        .disk_used_bytes = engine->disk_budget.used,
	        .disk_droppable_bytes = totals->droppable_bytes,
	        .remote_bytes = totals->remote_bytes,
	        .unsaved_files = write_back_pending_files(engine),
	        .backlog_files = totals->backlog_files,
	        .backlog_bytes = totals->backlog_bytes,
	        .backlog_age_seconds = backlog_age(engine),
	        .remote_failing = engine->remote && remote_failing(engine->remote),
	        .indexed = index_is_complete(engine),
	};
	engine_unlock(engine);
}
