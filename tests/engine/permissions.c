/* tierctl's commands allow a user nothing that the modes refuse. */
#include "tests/engine/rig.h"

static const struct caller owner = {.uid = 1000, .gid = 1000};
static const struct caller stranger = {.uid = 1001, .gid = 1001};

static uint64_t give(struct rig *rig, const char *path, mode_t mode)
{
	struct stat wanted = {.st_mode = mode, .st_uid = owner.uid};
	struct attributes changed;

	assert_ok(engine_setattr(rig->engine, &as_root, rig_ino(rig, path), &wanted,
	                         CHANGE_MODE | CHANGE_UID, &changed));
	return changed.stat.st_ino;
}

EngineTest(permissions, only_its_owner_sets_a_sticky_directory)
{
	struct rig *rig = start_engine(0);
	struct report report = {0};

	assert_ok(rig_mkdir(rig, "shared"));
	uint64_t dir = give(rig, "shared", 01777);

	assert_error(engine_set(rig->engine, &stranger, dir, "class=cache ttl=1", &report), EACCES);
	assert_ok(engine_set(rig->engine, &owner, dir, "class=cache", &report));
}

EngineTest(permissions, gc_leaves_the_files_of_others_in_a_sticky_directory)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"), .class = "cache");
	struct gc_request everything = {.older_than = -1, .max_size = 0};
	struct report report = {0};

	assert_ok(rig_mkdir(rig, "shared"));
	assert_ok(rig_put(rig, "shared/f", 1, 100));
	rig_sync(rig);
	uint64_t dir = give(rig, "shared", 01777);

	assert_ok(engine_gc(rig->engine, &stranger, dir, &everything, &report));
	assert_text(rig_names(rig, "shared"), "f");
	assert_ok(engine_gc(rig->engine, &owner, dir, &everything, &report));
	assert_text(rig_names(rig, "shared"), "");
}
