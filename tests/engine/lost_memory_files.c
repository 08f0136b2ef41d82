/* Finding out which memory files were lost with their folder must not stall the engine. */
#include "tests/engine/rig.h"
#include "tests/engine/syscalls.h"

#include <glob.h>

/* The name of the one memory file, which is its id in hexadecimal. */
static const char *only_memory_file(const struct rig *rig)
{
	glob_t found;

	assert_that(!glob(strf("%s/[0-9a-f]", rig->memory_dir), 0, NULL, &found));
	assert_that(found.gl_pathc == 1);
	const char *name = strf("%s", strrchr(found.gl_pathv[0], '/') + 1);

	globfree(&found);
	return name;
}

static int put_new_file(struct rig *rig)
{
	return rig_put(rig, "new", 1, 100);
}

static int stat_other_file(struct rig *rig)
{
	struct stat found;

	return rig_stat(rig, "other0", &found);
}

EngineTest(lost_memory_files, are_looked_for_without_the_lock)
{
	/* With few descriptors, the other files push the first one out of the set that is open. */
	limit_descriptors();
	struct rig *rig =
	        start_engine(.memory_parent = "/dev/shm", .sets = WORDS("kv class=cache"));

	assert_ok(rig_put(rig, "kv/f", 0, 100));
	const char *name = only_memory_file(rig);

	rig_put_many(rig, "other", 40, 100);
	wait_until(gauge_of(rig, unsaved_files) == 0);
	fail_syscall(SYSCALL_OPEN, .path = name, .freeze = true);
	remove_tree(rig->memory_dir);
	struct background *writer = background_start(put_new_file, rig);

	wait_until(syscall_fault_hits() > 0);
	struct background *reader = background_start(stat_other_file, rig);

	wait_until(background_done(reader));
	syscall_fault_clear();
	assert_ok(background_result(reader));
	assert_ok(background_result(writer));
	wait_until(!rig_has(rig, "kv/f"));
}
