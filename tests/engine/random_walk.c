/*
 * The model test. A seeded sequence of operations, faults and restarts is applied to engines with
 * tiny tiers and to the model (model.h), and the two must agree. TIERFS_SEED repeats a sequence,
 * and the choices of each power loss, but not the timing of the threads.
 *
 * Each node has a `keep` folder and a `cache` folder that it alone writes to, and the `local`
 * folder l. Two nodes on one bucket read each other's `keep` folder, and both write to s.
 */
#include "tests/engine/cold_catalog.h"
#include "tests/engine/walk.h"

#define ROUNDS 3
#define SOAK_ROUNDS 150

/* A round takes each step `count` times, in a random order, so that no seed leaves a step out. */
static const struct {
	void (*take)(struct walk *walk);
	unsigned count;
} steps[] = {
        {step_write, 26},
        {step_use_open_file, 8},
        {step_read, 14},
        {step_mkdir, 6},
        {step_remove, 9},
        {step_rename, 20},
        {step_fsync, 5},
        {step_move_between_tiers, 9},
        {step_block, 14},
        {step_advance_clock, 6},
        {step_await_write_back, 1},
        {step_restart, 3},
        {step_resume, 4},
        {step_disk_error, 2},
        {step_frozen_drive, 2},
        {step_failed_drive, 2},
        {step_change_during_write_back, 2},
        {step_tempt_to_reuse_a_cell, 2},
        {step_sync, 1},
        {step_remote_fault, 3},
        {step_change_during_upload, 1},
        {step_outside_change, 1},
        {step_peer_reads, 1},
        {step_write_shared_file, 1},
};

static void take_step(struct walk *walk, void (*take)(struct walk *walk))
{
	if (walk->peer && pick(walk, 2))
		walk = walk->peer;
	/* The watchdog is a process of its own, which keeps the real time. */
	watchdog_set(4 * WAIT_MAX - fake_clock_lead());
	take(walk);
	walk_prune(walk);
	rig_check(walk->rig);
}

static void take_round(struct walk *walk)
{
	unsigned left[COUNT_OF(steps)], total = 0;

	for (size_t i = 0; i < COUNT_OF(steps); i++)
		total += left[i] = steps[i].count;
	for (; total; total--) {
		uint64_t roll = pick(walk, total);
		size_t i = 0;

		while (roll >= left[i])
			roll -= left[i++];
		left[i]--;
		take_step(walk, steps[i].take);
	}
}

static struct walk *start_node(struct rig_config config, FILE *trace, const char *name,
                               const char *keep_folder, const char *cache_folder)
{
	struct walk *walk = test_alloc(sizeof(*walk));

	config.memory = ENGINE_MIN_MEMORY;
	config.disk = (config.bucket || config.folder ? 48 : 160) * MIB / (1 + config.extra_disks) +
	              config.extra_disks * MIB;
	/* Only the bound on `c` is reached. The invariants check the sums of them all. */
	config.sets =
	        WORDS("k class=keep max-size=1G", "m class=keep", "s class=keep",
	              "l class=local max-size=1G", "c class=cache max-size=10M", "d class=cache");
	walk->rig = rig_start(rig_create(&config));
	walk->name = name;
	walk->keep_folder = keep_folder;
	walk->cache_folder = cache_folder;
	walk->buffer = test_alloc(MAX_SIZE + 1);
	walk->trace = trace;
	model_add(&walk->model, keep_folder, false);
	model_add(&walk->model, "l", false);
	return walk;
}

static void check_at_the_end(struct walk *walk)
{
	walk_compare_tree(walk, walk->keep_folder, true);
	walk_compare_tree(walk, "l", true);
	step_sync(walk);
}

/* Whatever the crashes were, no cell, slab or disk file has leaked. */
static void check_that_the_drives_empty(struct walk *walk)
{
	struct rig *rig = walk->rig;
	char *blocks = (char *)rig_names(rig, walk->cache_folder), *rest;

	walk_close_all(walk);
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (walk->model.entries[i].path[0] && walk->model.entries[i].file)
			assert_ok(rig_unlink(rig, walk->model.entries[i].path));
	for (char *name = strtok_r(blocks, " ", &rest); name; name = strtok_r(NULL, " ", &rest)) {
		int err = rig_unlink(rig, strf("%s/%s", walk->cache_folder, name));

		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
	}
	advance_until(SECOND, !gauge_of(rig, disk_used_bytes) && !rig_disk_copies(rig)[0]);
	for (size_t i = 0; i < rig->config.extra_disks; i++)
		advance_until(SECOND, !folder_files(strf("%s/data", rig->extra_dirs[i]))[0]);
}

static void take_a_walk(struct rig_config config, bool two_nodes)
{
	FILE *trace = fopen(scratch_path("steps"), "we");

	assert_that(trace && setvbuf(trace, NULL, _IOLBF, 0) == 0);
	show_on_failure(scratch_path("steps"));
	struct walk *walk = start_node(config, trace, "first", "k", "c");

	walk->random = test_seed();
	if (two_nodes) {
		walk->peer = start_node(config, trace, "second", "m", "d");
		walk->peer->peer = walk;
		walk->peer->random = random_next(&walk->random);
	}
	for (unsigned round = 0; round < (soaking() ? SOAK_ROUNDS : ROUNDS); round++) {
		take_round(walk);
		/* Without a remote the disk has to be large, and filling it takes long. */
		if (round % ROUNDS == 0 && (walk->rig->remote || soaking()))
			take_step(walk, step_fill_disk);
	}
	check_at_the_end(walk);
	if (two_nodes)
		check_at_the_end(walk->peer);
	if (walk->rig->remote) {
		struct walk *newcomer = start_node(config, trace, "new", "k", "c");

		assert_that(!walk_tree_difference(newcomer, walk));
		assert_that(!two_nodes || !walk_tree_difference(newcomer, walk->peer));
	}
	if (!two_nodes)
		check_that_the_drives_empty(walk);
	assert_sys(fclose(trace));
}

EngineTest(model, without_a_remote)
{
	take_a_walk((struct rig_config){0}, false);
}

EngineTest(model, with_three_drives)
{
	take_a_walk((struct rig_config){.extra_disks = 2}, false);
}

EngineTest(model, with_a_folder)
{
	take_a_walk((struct rig_config){.folder = scratch_folder("remote"),
	                                .extra_disks = 1,
	                                .disk_io = DISK_IO_THREADS},
	            false);
}

EngineTest(model, with_two_nodes_on_a_failing_bucket)
{
	take_a_walk((struct rig_config){.bucket = test_bucket_create()}, true);
}

EngineTest(model, with_a_cold_catalog)
{
	make_catalog_cold();
	if (soaking())
		take_a_walk((struct rig_config){.bucket = test_bucket_create()}, true);
	else
		take_a_walk((struct rig_config){.folder = scratch_folder("remote")}, false);
}
