/* A disk folder of format 1 becomes one of format 2. */
#include "tests/engine/rig.h"

#include <stdlib.h>

static struct rig *with_format_1(struct rig_config config)
{
	struct rig *rig = rig_create(&config);

	assert_sys(mkdir(rig->disk_dir, 0700));
	succeeds(run_program("tar", "--no-same-owner", "--strip-components=1", "-xzf",
	                     "tests/golden/format-1/disk.tar.gz", "-C", rig->disk_dir));
	return rig;
}

/* What an older tierfs reads before it opens the catalog. */
static uint32_t format_in_header(const struct rig *rig)
{
	const char *digits = succeeds(run_program("od", "-An", "-tu1", "-j63", "-N1",
	                                          strf("%s/catalog.db", rig->disk_dir)));

	return (uint32_t)strtoul(digits, NULL, 10);
}

static void assert_old_files_are_whole(struct rig *rig)
{
	struct handle *file = rig_opened(rig, "a name with é and %", O_RDONLY);
	char text[16] = "";
	size_t got;

	assert_ok(rig_read(file, 0, text, sizeof(text) - 1, &got));
	assert_text(text, "123456789");
	assert_ok(rig_close(file));
	assert_text(rig_names(rig, "model"), "cut shards");
	assert_ok(engine_check(rig->engine, &as_root, ENGINE_ROOT, false, &(struct report){0}));
	assert_equal(counter_of(rig, checksum_failures), 0);
}

EngineTest(upgrade, leaves_the_old_files_where_they_are_until_they_go)
{
	struct rig *rig = with_format_1((struct rig_config){.extra_disks = 1});
	const char *folder = strf("%s/data/00", rig->disk_dir), *before = folder_names(folder);

	engine_upgrade_format(rig_start(rig)->engine);
	assert_old_files_are_whole(rig);
	assert_text(folder_names(folder), before);
	struct handle *file = rig_opened(rig, "model/cut", O_WRONLY);

	assert_ok(rig_write_at(file, 1, 0, 10 * MIB));
	assert_ok(rig_close(file));
	rig_stop(rig);
	assert_equal(format_in_header(rig), 2);
	assert_ok(rig_verify(rig_start(rig), "model/cut", 1, 10 * MIB));
	for (const char *const *path =
	             WORDS("a name with é and %", "kv/block", "model/cut", "model/shards/pages");
	     *path; path++)
		assert_ok(rig_unlink(rig, *path));
	wait_until(!gauge_of(rig, disk_used_bytes) && !rig_disk_copies(rig)[0]);
}

EngineTest(upgrade, shows_in_the_header_at_once_although_the_catalog_has_been_read)
{
	struct rig *rig = rig_start(with_format_1((struct rig_config){0}));

	assert_that(rig_has(rig, "model/cut"));
	engine_upgrade_format(rig->engine);
	assert_equal(format_in_header(rig), 2);
}

EngineTest(upgrade, is_not_made_by_a_start_that_is_refused)
{
	struct rig *rig = with_format_1((struct rig_config){.extra_disks = 1});

	assert_sys(mkdir(rig->extra_dirs[0], 0700));
	write_text(strf("%s/catalog.db", rig->extra_dirs[0]), "another's");
	assert_error(rig_try_start(rig), EEXIST);
	assert_equal(format_in_header(rig), 1);
	/* The mount may yet be refused once the engine has started. */
	rig->config.extra_disks = 0;
	rig_stop(rig_start(rig));
	assert_equal(format_in_header(rig), 1);
}

EngineTest(upgrade, is_made_by_the_first_file_that_needs_it)
{
	struct rig *rig = rig_start(with_format_1((struct rig_config){0}));

	assert_ok(rig_put(rig, "small", 1, KIB));
	rig_fsync(rig, "small");
	rig_cut_power(rig);
	assert_ok(rig_verify(rig_start(rig), "small", 1, KIB));
	assert_old_files_are_whole(rig);
	rig_stop(rig);
	assert_equal(format_in_header(rig), 2);
}

/* Returns false if the upgrade was over before it had made that many writes and syncs. */
static bool interrupt_after(struct rig *rig, unsigned calls, void (*crash)(struct rig *rig))
{
	watchdog_set(4 * WAIT_MAX - fake_clock_lead());
	rig_start(rig);
	fail_syscall(SYSCALL_WRITE | SYSCALL_SYNC, .path = "*/catalog.db*", .error = EIO,
	             .skip = calls);
	engine_upgrade_format(rig->engine);
	bool interrupted = syscall_fault_hits();

	crash(rig);
	syscall_fault_clear();
	assert_old_files_are_whole(rig_start(rig));
	engine_upgrade_format(rig->engine);
	assert_ok(rig_put(rig, "small", 1, KIB));
	rig_stop(rig);
	assert_ok(rig_verify(rig_start(rig), "small", 1, KIB));
	rig_stop(rig);
	return interrupted;
}

static void interrupt_everywhere(void (*crash)(struct rig *rig))
{
	unsigned calls = 0;

	while (interrupt_after(with_format_1((struct rig_config){0}), calls, crash))
		calls++;
	assert_that(calls > 4);
}

EngineTest(upgrade, loses_nothing_to_a_kill_at_any_point)
{
	interrupt_everywhere(rig_kill);
}

EngineTest(upgrade, loses_nothing_to_a_power_loss_at_any_point)
{
	interrupt_everywhere(rig_cut_power);
}
