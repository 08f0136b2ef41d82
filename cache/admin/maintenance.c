/* Slow work in the background: orphaned files, unfinished uploads, pins and ttl. */
#include "cache/admin/private.h"

#include "cache/data/data.h"
#include "cache/fleet/fleet.h"
#include "cache/node/commit.h"
#include "cache/node/settings.h"
#include "cache/node/slabs.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "cache/upload/upload.h"

#define END_OF_EXPIRED 1

int maintenance_create(struct engine *engine)
{
	engine->maintenance = calloc(1, sizeof(*engine->maintenance));
	if (!engine->maintenance)
		return -ENOMEM;
	list_init(&engine->maintenance->warm_requests);
	engine->maintenance->warm_due = true;
	return 0;
}

void maintenance_destroy(struct engine *engine)
{
	if (engine->maintenance)
		warm_requests_free(engine);
	free(engine->maintenance);
}

void maintenance_begin_run(struct engine *engine, bool crashed)
{
	engine->maintenance->unswept = crashed ? UINT64_MAX : 0;
	engine->maintenance->first_id = stored_facts(engine)->next_id;
}

void maintenance_drive_returned(struct engine *engine, unsigned drive)
{
	if (disk_has_leaks(engine)) {
		engine->maintenance->unswept |= (uint64_t)1 << drive;
		engine->maintenance->first_id = stored_facts(engine)->next_id;
	}
	timer_wake(engine, TIMER_MAINTENANCE, 0);
}

bool maintenance_sweep_is_due(const struct engine *engine)
{
	each_drive (drive, engine)
		if (engine->maintenance->unswept >> drive->number & 1)
			return true;
	return false;
}

struct sweep {
	struct engine *engine;
	const struct disk_drive *drive;
	uint64_t first_id;
};

/* Returns 1 if no row names the file, and otherwise frees its unnamed slots. Waits. */
static int is_orphan(const struct sweep *sweep, struct disk_name name, uint64_t length)
{
	struct node *node;

	if (!name.ino)
		return !slab_exists(sweep->engine, sweep->drive->number, name.id);
	int err = node_get(sweep->engine, name.ino, &node);

	if (err == -ESTALE || (!err && node->row.store != name.id))
		return 1;
	return err ? err
	           : slots_free_orphans(sweep->engine, node, (uint64_t)1 << sweep->drive->number,
	                                length);
}

/* Removes a disk file or a slab that no row names (A2). Called unlocked. */
static int sweep_file(void *context, struct disk_name name, uint64_t length)
{
	const struct sweep *sweep = context;
	struct engine *engine = sweep->engine;
	struct drive_request removal = {.drive = sweep->drive->number,
	                                .request = {.op = DISK_REMOVE, .name = name}};

	if (engine->halting || name.id >= sweep->first_id)
		return engine->halting ? -ESHUTDOWN : 0;
	engine_lock(engine);
	int result = is_orphan(sweep, name, length);

	nodes_trim(engine);
	return unlock_and_return(engine, result == 1 ? drives_run(engine, &removal, 1) : result);
}

/* A crash leaves files and slots that the catalog never named, or names no longer. Waits. */
static int sweep_drive(struct engine *engine, struct disk_drive *drive)
{
	struct sweep sweep = {engine, drive, engine->maintenance->first_id};
	int err = commit_durably(engine);

	if (!err)
		err = slabs_sweep(engine, drive->number);
	if (err || drive->failed)
		return err ? err : -ENODEV;
	drive->users++;
	engine_unlock(engine);
	err = disk_each(drive->disk, sweep_file, &sweep);
	engine_lock(engine);
	drive->users--;
	return err;
}

/* A drive that has failed is swept once it is back. Waits. */
static void sweep_drives(struct engine *engine)
{
	each_drive (drive, engine) {
		uint64_t bit = (uint64_t)1 << drive->number;
		uint64_t changes = engine->drive_changes;

		if (engine->maintenance->unswept & bit && !drive->failed &&
		    !sweep_drive(engine, drive) && changes == engine->drive_changes)
			engine->maintenance->unswept &= ~bit;
	}
}

static void expire_node(struct engine *engine, struct node *node)
{
	struct settings settings;

	node_settings(node, &settings);
	/* A node's `used` may lag by an eighth of the shortest ttl, which is allowed for here. */
	if (!settings.ttl || settings.class != CLASS_CACHE || node->handles || node->content.busy ||
	    engine_time(engine) - node->row.used <=
	            settings.ttl + (int64_t)stored_facts(engine)->shortest_ttl / 8)
		return;
	node_refresh(engine, node);
	if (!node_may_drop(node) || !node->content.page_count)
		return;
	if (engine->fleet && !is_synced(node))
		fleet_version_ending(engine, node);
	node_drop(engine, node);
	if (is_linked(node))
		content_forget_local(engine, node);
}

static int expire_row(void *context, struct node *node)
{
	struct engine *engine = context;
	bool young =
	        engine_time(engine) - node->row.used < (int64_t)stored_facts(engine)->shortest_ttl;

	/*
	 * Rows come oldest first, so the first young one ends the scan, unless its node has been
	 * used since the row was written.
	 */
	if (young && node_is_committed(engine, node))
		return END_OF_EXPIRED;
	expire_node(engine, node);
	return 0;
}

static void expire_resident(void *context, struct node *node)
{
	if (node->content.resident)
		expire_node(context, node);
}

static void expire(struct engine *engine)
{
	struct position position = {0};
	int64_t began = clock_now();

	engine->maintenance->expiry_ttl = stored_facts(engine)->shortest_ttl;
	nodes_each(engine, expire_resident, engine);
	int err = scan_walk(engine, &engine->background, SCAN_DROPPABLE, QUEUE_NONE, &position,
	                    expire_row, engine);

	if (err < 0 && !engine->halting)
		log_warn("cannot look for expired files: %s", strerror(-err));
	uint64_t period = max_u64(min_u64(stored_facts(engine)->shortest_ttl / 8, 60 * SECOND),
	                          100 * MILLISECOND);

	engine->maintenance->expiry_due =
	        clock_now() + (int64_t)max_u64(period, 50 * (uint64_t)(clock_now() - began));
}

int64_t maintenance_run(struct engine *engine)
{
	int err = engine->remote && !engine->read_only
	                  ? uploads_abort_orphans(engine, &engine->background)
	                  : 0;

	warm_in_background(engine);
	sweep_drives(engine);
	if (maintenance_sweep_is_due(engine))
		err = -EAGAIN;
	if (stored_facts(engine)->shortest_ttl &&
	    (stored_facts(engine)->shortest_ttl != engine->maintenance->expiry_ttl ||
	     clock_now() >= engine->maintenance->expiry_due))
		expire(engine);
	int64_t next = stored_facts(engine)->shortest_ttl ? engine->maintenance->expiry_due : 0;
	int64_t retry = clock_now() + 5 * SECOND;

	return (err || engine->maintenance->warm_due) && (!next || retry < next) ? retry : next;
}
