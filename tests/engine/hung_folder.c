/* A file:// remote whose filesystem hangs, as NFS does when its server has gone. */
#include "tests/engine/rig.h"

#define DAY (86400 * SECOND)

/* The folder has run/f and the symlink run/link, whose target the engine has not read. */
static struct rig *start_on_folder(const char *set)
{
	struct rig *first = start_engine(.folder = scratch_folder("remote"));

	assert_ok(rig_mkdir(first, "run"));
	assert_ok(rig_put(first, "run/f", 1, 100));
	assert_ok(rig_symlink(first, "f", "run/link"));
	rig_sync(first);
	rig_stop(first);
	return start_engine(.folder = first->config.folder, .sets = WORDS(set), .refresh = DAY);
}

/* The call gives EIO while the opens of a name hang, and works once the folder is back. */
static void assert_gives_up_at(const char *name, int (*call)(struct rig *rig), struct rig *rig)
{
	fake_clock_stop();
	fail_syscall(SYSCALL_OPEN, .path = name, .freeze = true);
	struct background *background = background_start(call, rig);

	wait_until(syscall_fault_hits());
	advance_until(5 * SECOND, background_done(background));
	assert_error(background_result(background), EIO);
	syscall_fault_clear();
	fake_clock_resume();
	wait_until(call(rig) == 0);
}

static int stat_file(struct rig *rig)
{
	return rig_stat(rig, "run/f", &(struct stat){0});
}

EngineTest(hung_folder, a_lookup_has_a_deadline)
{
	assert_gives_up_at("run", stat_file, start_on_folder("run consistency=close-to-open"));
}

static int refresh_run(struct rig *rig)
{
	return engine_refresh(rig->engine, &as_root, rig_ino(rig, "run"), &(struct report){0})
	               ? -EIO
	               : 0;
}

EngineTest(hung_folder, a_listing_has_a_deadline)
{
	assert_gives_up_at("run", refresh_run, start_on_folder("run class=keep"));
}

static uint64_t link_ino;

static int read_link(struct rig *rig)
{
	char target[PATH_MAX];

	return engine_readlink(rig->engine, &as_root, link_ino, target);
}

EngineTest(hung_folder, a_readlink_has_a_deadline)
{
	struct rig *rig = start_on_folder("run class=keep");

	link_ino = rig_ino(rig, "run/link");
	assert_gives_up_at("run", read_link, rig);
}

/* NFS can list a directory from its cache, and hang only when a file is opened. */
EngineTest(hung_folder, a_read_that_a_listing_calls_for_has_a_deadline)
{
	struct rig *rig = start_on_folder("run class=keep");

	scratch_folder("remote/.tierfs/settings/run");
	write_text(scratch_path("remote/.tierfs/settings/run/.settings"), "class=keep\n");
	assert_gives_up_at(".settings", refresh_run, rig);
}
