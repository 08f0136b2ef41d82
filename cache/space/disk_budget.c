/* The disk budget: its limit, waiting for room in it, and when to say that there will be none. */
#include "cache/space/private.h"

#include "cache/core/health.h"
#include "cache/node/commit.h"
#include "cache/node/grace.h"
#include "cache/node/offline.h"
#include "cache/node/slabs.h"
#include "util/units.h"

/* How long it waits for files that could be dropped if they were not being read or saved. */
#define BUSY_TIMEOUT SECOND

uint64_t disk_headroom(const struct engine *engine)
{
	return min_u64(engine->disk_budget.limit / 32, GIB);
}

bool disk_has_room(struct engine *engine, uint64_t bytes)
{
	struct budget *budget = &engine->disk_budget;
	uint64_t idle = slabs_idle_bytes(engine), headroom = disk_headroom(engine);
	int64_t now = clock_now();

	assert_locked(engine);
	if (now - engine->space->sampled_at > MEASURE_EVERY) {
		engine->space->sampled_at = now;
		each_drive (drive, engine)
			if (drive_takes_slots(drive))
				drive_sample_space(engine, drive);
	}
	if (now - budget->measured_at > MEASURE_EVERY) {
		budget->measured_at = now;
		drives_measure(engine);
	}
	if ((stored_totals(engine)->droppable_bytes &&
	     !budget_fits(budget, excess(bytes + headroom, idle))) ||
	    (idle && !budget_fits(budget, bytes + headroom / 2)))
		timer_wake(engine, TIMER_RECLAIM_DISK, MILLISECOND);
	return budget_fits(budget, bytes);
}

/* Finds a file that was overwritten, and so holds old slots until its next write-back. */
static struct node *find_superseded(struct engine *engine)
{
	list_each (link, &node_lists(engine)->unsaved) {
		struct node *node = CONTAINER_OF(link, struct node, unsaved_link);
		const struct content *content = &node->content;
		uint32_t current = 0;

		for (uint32_t i = 0; i < content->page_count; i++)
			current +=
			        content->pages[i]->slot && !(content->pages[i]->flags & PAGE_DIRTY);
		if (content->live_slots > current)
			return node;
	}
	return NULL;
}

/* Writes such files back, one at a time, until the bytes fit. Waits. */
static int free_superseded(struct engine *engine, const struct caller *caller, uint64_t bytes)
{
	int err = -ENOSPC;

	for (uint64_t left = node_lists(engine)->unsaved_count; left && err == -ENOSPC; left--) {
		struct node *node = find_superseded(engine);

		if (!node)
			break;
		node_hold(node);
		err = write_back(engine, caller, &node, 1);
		node_release(node);
		if (!err)
			err = commit(engine);
		if (err)
			return err == -EINTR || err == -ETIMEDOUT || err == -EINPROGRESS ? err
			                                                                 : -ENOSPC;
		err = disk_make_room(engine, bytes);
	}
	return err;
}

static void explain_refusal(struct engine *engine, const struct node *node)
{
	const struct node *dir = node->parent ? node->parent : root_node(engine);

	engine->counters.space_refusals++;
	if (engine->disk_budget.limit < engine->disk_budget.size)
		log_warn("no space for %s: the filesystem under the disk folder is full; free some",
		         node_display_path(node).text);
	else
		log_warn("no space for %s: "
		         "the disk tier's %s are taken by files that have no other copy; "
		         "raise --disk-size, or if they may be dropped, "
		         "run `tierctl set DIR class=cache` on their directory, such as %s",
		         node_display_path(node).text, units_size(engine->disk_budget.size).text,
		         node_display_path(dir).text);
}

/* A file can be dropped once it is uploaded, but a `cache` file does not wait for that. */
static bool others_uploading(const struct engine *engine, const struct node *node)
{
	uint64_t own_backlog = node->row.since ? node->row.size : 0;

	return stored_totals(engine)->backlog_bytes > own_backlog && node->class != CLASS_CACHE &&
	       !engine->read_only;
}

/* Whether something that is under way may still free disk space for the node. */
static bool room_may_come(const struct engine *engine, const struct node *node, int64_t waited,
                          bool in_write_back)
{
	const struct totals *totals = stored_totals(engine);
	bool others_writing_back = engine->space->write_backs > in_write_back;
	bool files_busy =
	        (engine->space->saves || totals->droppable_bytes) && waited < BUSY_TIMEOUT;
	bool removed_files_in_grace =
	        !list_empty(&node_lists(engine)->in_grace) && waited < 2 * GRACE_PERIOD;

	return drives_may_thaw(engine) || others_uploading(engine, node) || others_writing_back ||
	       files_busy || removed_files_in_grace;
}

/* Tries each way to free disk space, for as long as one may still work. Waits. */
static int await_disk(struct engine *engine, const struct caller *caller, const struct node *node,
                      uint64_t bytes, bool in_write_back)
{
	uint64_t saved = engine->counters.disk_written_bytes;
	int64_t began = clock_now(), progress_at = caller_waiting_since(caller, 0);

	assert_locked(engine);
	engine->counters.space_waits++;
	caller_blocks(caller);
	for (;;) {
		drives_await_samples(engine);
		int err = disk_force_room(engine, bytes);

		if (err == -ENOSPC && engine->hooks->uploads_drop_spares(engine))
			err = disk_force_room(engine, bytes);
		if (err == -ENOSPC && !in_write_back)
			err = free_superseded(engine, caller, bytes);
		/* The commit brings the totals up to date. -EAGAIN means that waiting may help. */
		if (err == -ENOSPC)
			err = commit(engine) ? -ENOSPC : -EAGAIN;
		if (disk_has_room(engine, bytes))
			return 0;
		if (err != -EAGAIN && err != -ENOSPC)
			return err;
		bool needs_remote = others_uploading(engine, node);

		/* A file is saved before it is uploaded, which is no use while the remote fails. */
		if (saved != engine->counters.disk_written_bytes &&
		    !(needs_remote && engine->remote && remote_failing(engine->remote)))
			progress_at = clock_now();
		if (drives_may_thaw(engine))
			progress_at = clock_now();
		saved = engine->counters.disk_written_bytes;
		progress_at = clock_later(progress_at,
		                          needs_remote ? engine->hooks->uploads_progress_at(engine)
		                                       : began);
		if (err == -ENOSPC ||
		    !room_may_come(engine, node, clock_now() - began, in_write_back) ||
		    clock_now() - progress_at > UPLOAD_TIMEOUT) {
			/* The last upload may have ended while the catalog was being written. */
			if (!disk_force_room(engine, bytes))
				return 0;
			if (catalog_is_offline(engine))
				return -EIO;
			explain_refusal(engine, node);
			return -ENOSPC;
		}
		engine->hooks->uploads_expedite(engine, clock_now() - 100 * MILLISECOND);
		if (needs_remote && caller->no_remote_wait)
			return caller_postpone(caller);
		err = engine_wait(engine, &engine->space_changed, caller);
		if (err)
			return err;
	}
}

int disk_await_room(struct engine *engine, const struct caller *caller, const struct node *node,
                    uint64_t bytes)
{
	return await_disk(engine, caller, node, bytes, false);
}

int disk_await_room_in_write_back(struct engine *engine, const struct caller *caller,
                                  const struct node *node, uint64_t bytes)
{
	return await_disk(engine, caller, node, bytes, true);
}

void space_drive_changed(struct engine *engine)
{
	engine->space->saves_paused_until = engine->space->memory_stuck_since = 0;
	timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	timer_wake(engine, TIMER_RECLAIM_DISK, 0);
	timer_wake(engine, TIMER_WRITE_BACK, 0);
}

void disk_budget_start(struct engine *engine)
{
	each_drive (drive, engine)
		if (drive->disk)
			drive_sample_space(engine, drive);
	drives_measure(engine);
	/* The policy starts empty, so every file of earlier runs is untracked. */
	engine->space->untracked_end = stored_totals(engine)->droppable_bytes ? INT64_MAX : 0;
}
