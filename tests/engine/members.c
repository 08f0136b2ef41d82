#include "tests/engine/members.h"

#include "cache/fleet/private.h"
#include "cache/index/index.h"
#include "cache/node/offline.h"

struct test_valkey *the_valkey(void)
{
	static struct test_valkey *valkey;

	return valkey = valkey ? valkey : test_valkey_start(NULL);
}

struct rig *member_create(struct rig_config config)
{
	config.cluster = the_valkey()->url;
	return rig_create(&config);
}

/* On a slow machine, a first member may join before the remote has its identity object. */
static bool has_final_scope(struct engine *engine)
{
	uint64_t identity = 0;

	engine_lock(engine);
	if (engine->remote)
		index_await_settings(engine);
	int err = engine->remote ? index_shared_identity(engine, &identity) : 0;

	return unlock_and_return(engine,
	                         !err && strtoull(engine->fleet->scope, NULL, 16) == identity);
}

struct rig *member_start(struct rig *rig)
{
	await_announcements(rig_start(rig));
	wait_until(has_final_scope(rig->engine));
	await_announcements(rig);
	return rig;
}

static bool has_caught_up(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;

	engine_lock(engine);
	bool swept = !fleet->sweep_due && !fleet->sweeping && !fleet->walk_count &&
	             (!fleet->rows_unchecked || catalog_is_offline(engine)) &&
	             fleet->swept_generation == cluster_generation(fleet->cluster);

	return unlock_and_return(engine, fleet->steady_at && !fleet->queued && swept);
}

void await_announcements(struct rig *rig)
{
	wait_until(has_caught_up(rig->engine));
}

static bool has_heard_of(struct engine *engine, const char *path)
{
	engine_lock(engine);
	return unlock_and_return(engine, invalidation_of(engine->fleet, path).everywhere != 0);
}

void pass_notices(struct rig *from, struct rig *to)
{
	static unsigned count;
	const char *marker = strf("marker%u", count++);

	/* The stream keeps its order, so one more notice shows when the others have arrived. */
	await_announcements(from);
	engine_lock(from->engine);
	announce_path(from->engine, marker,
	              &(struct fleet_record){.kind = RECORD_REMOVAL, .timestamp = clock_wall()});
	engine_unlock(from->engine);
	wait_until(has_heard_of(to->engine, marker));
}

void share(struct rig *rig, const char *path, uint64_t seed, uint64_t size)
{
	assert_ok(rig_put(rig, path, seed, size));
	await_announcements(rig);
}

void put_without_lookup(struct rig *rig, const char *name, uint64_t seed, uint64_t size)
{
	struct handle *handle;

	assert_ok(engine_create_unnamed(rig->engine, &as_root, ENGINE_ROOT, 0644, &handle));
	assert_ok(rig_write_at(handle, seed, 0, size));
	assert_ok(engine_publish(handle, &as_root, name));
	engine_close(handle);
}

int verify_shared(struct rig *rig, const char *path, uint64_t seed, uint64_t size)
{
	int err = 0;

	if (!rig_has(rig, path))
		return -ENOENT;
	wait_until((err = rig_verify(rig, path, seed, size)) != -ENOENT && err != -EIO);
	return err;
}

uint64_t valkey_keys(void)
{
	return strtoull(test_valkey_ask(the_valkey(), "DBSIZE") + 1, NULL, 10);
}
