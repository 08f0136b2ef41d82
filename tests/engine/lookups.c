/* Lookups that read the catalog without the lock, and what may happen while they do. */
#include "tests/engine/cold_catalog.h"
#include "tests/engine/members.h"

#include "cache/node/commit.h"
#include "cache/node/filter.h"
#include "cache/node/keys.h"

#include <stdio.h>

/* More than the smallest filter has room for. */
#define MANY 20000

/* Only the threads that a test has marked are counted and stopped, and never the engine's own. */
static _Thread_local bool marked;
static atomic_uint reads, stop_at;
static atomic_bool stopped;

static void after_read(struct engine *engine)
{
	(void)engine;
	if (!marked || ++reads != stop_at)
		return;
	stopped = true;
	wait_until(!stopped);
}

/* Commits, and frees every node that may go. Returns how many are left. */
static size_t forget_nodes(struct rig *rig)
{
	struct engine *engine = rig->engine;
	bool was_cold = lookup_seam.cold;

	engine_lock(engine);
	assert_ok(commit(engine));
	/* The journal holds the nodes of a commit until it has been written. */
	nodes_apply_changes(engine);
	lookup_seam.cold = true;
	for (size_t before = 0; before != nodes_in_memory(engine);) {
		before = nodes_in_memory(engine);
		nodes_trim(engine);
	}
	lookup_seam.cold = was_cold;
	size_t left = nodes_in_memory(engine);

	engine_unlock(engine);
	return left;
}

/* Another thread's commit or walk may hold many nodes for a while. */
static void forget_all_but_top(struct rig *rig)
{
	wait_until(forget_nodes(rig) <= 2);
}

static uint64_t ino_of_a;

/* An engine with no filter, and with a, a/b and a/b/c only in its catalog. */
static struct rig *start_with_cold_tree(void)
{
	lookup_seam = (struct lookup_seam){.cold = true, .after_read = after_read};
	struct rig *rig = start_engine(.memory = 16 * MIB);

	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_mkdir(rig, "a/b"));
	assert_ok(rig_mkdir(rig, "a/b/c"));
	ino_of_a = rig_ino(rig, "a");
	forget_nodes(rig);
	return rig;
}

/* Starts the call, and returns once it has read so many rows, and has yet to use the last. */
static struct background *stop_after(unsigned count, int (*call)(struct rig *rig), struct rig *rig)
{
	stop_at = count;
	struct background *background = background_start(call, rig);

	wait_until(stopped);
	return background;
}

static int let_finish(struct background *background, struct rig *rig)
{
	forget_nodes(rig);
	stopped = false;
	return background_result(background);
}

static int stat_a(struct rig *rig)
{
	struct stat status;

	marked = true;
	return rig_stat(rig, "a", &status);
}

EngineTest(lookups, a_row_that_is_overtaken_by_a_rename_does_not_count)
{
	struct rig *rig = start_with_cold_tree();
	struct background *lookup = stop_after(1, stat_a, rig);

	assert_ok(rig_rename(rig, "a", "z", 0));
	assert_error(let_finish(lookup, rig), ENOENT);
	assert_that(rig_has(rig, "z/b/c") && !rig_has(rig, "a"));
}

/* It holds the directory, so that the one read which counts is that of the name. */
static int make_a_new(struct rig *rig)
{
	struct engine *engine = rig->engine;
	struct attributes made;
	struct node *dir;

	engine_lock(engine);
	assert_ok(node_get(engine, ino_of_a, &dir));
	node_hold(dir);
	engine_unlock(engine);
	marked = true;
	int err = engine_make(engine, &as_root, ino_of_a, "new",
	                      &(struct new_node){.mode = S_IFDIR | 0755}, &made);

	engine_lock(engine);
	node_release(dir);
	return unlock_and_return(engine, err);
}

EngineTest(lookups, an_absence_that_is_overtaken_by_a_creation_does_not_count)
{
	struct rig *rig = start_with_cold_tree();
	struct background *creation = stop_after(1, make_a_new, rig);

	assert_ok(rig_mkdir(rig, "a/new"));
	assert_error(let_finish(creation, rig), EEXIST);
	forget_nodes(rig);
	assert_text(rig_names(rig, "a"), "b new");
	assert_that(rig_has(rig, "a/new"));
}

EngineTest(lookups, nothing_is_made_in_a_directory_that_is_removed_meanwhile)
{
	struct rig *rig = start_with_cold_tree();
	struct background *creation = stop_after(1, make_a_new, rig);

	assert_ok(rig_rename(rig, "a/b", "b", 0));
	assert_ok(rig_rmdir(rig, "a"));
	assert_error(let_finish(creation, rig), ESTALE);
	assert_equal(gauge_of(rig, files), 2);
}

static uint64_t wanted_ino;
static char found_path[PATH_MAX];

static int find_path(struct rig *rig)
{
	marked = true;
	return engine_path(rig->engine, wanted_ino, found_path, sizeof(found_path));
}

EngineTest(lookups, a_node_follows_an_ancestor_that_moves_while_they_are_loaded)
{
	struct rig *rig = start_with_cold_tree();

	wanted_ino = rig_ino(rig, "a/b/c");
	forget_nodes(rig);
	struct background *lookup = stop_after(3, find_path, rig);

	assert_ok(rig_rename(rig, "a/b", "moved", 0));
	assert_ok(rig_rmdir(rig, "a"));
	assert_ok(let_finish(lookup, rig));
	assert_text(found_path, "moved/c");
}

static int rename_a_to_z(struct rig *rig)
{
	marked = true;
	return engine_rename(rig->engine, &as_root, ENGINE_ROOT, "a", ENGINE_ROOT, "z", 0);
}

EngineTest(lookups, a_rename_sees_both_of_its_ends_at_one_instant)
{
	struct rig *rig = start_with_cold_tree();
	struct background *renaming = stop_after(2, rename_a_to_z, rig);

	assert_ok(rig_rename(rig, "a", "y", 0));
	assert_error(let_finish(renaming, rig), ENOENT);
	assert_text(rig_names(rig, ""), "y");
}

static int find_without_bytes(struct rig *rig, struct attributes *out)
{
	struct caller caller = as_root;

	caller.no_prefetch = true;
	return engine_lookup(rig->engine, &caller, ENGINE_ROOT, "f", out);
}

static int stat_f(struct rig *rig)
{
	struct attributes found;

	marked = true;
	return find_without_bytes(rig, &found);
}

/* The cluster's answer names an object, so the lookup reads the catalog for that key's holder. */
EngineTest(lookups, an_answer_of_the_cluster_that_is_overtaken_by_a_removal_does_not_count)
{
	lookup_seam = (struct lookup_seam){.cold = true, .after_read = after_read};
	struct test_bucket *bucket = test_bucket_create();
	struct rig *writer = start_member(.bucket = bucket, .class = "cache"),
	           *reader = start_member(.bucket = bucket, .class = "cache");
	struct attributes found;

	proxy_inject(reader->proxy, .kind = FAULT_HOLD, .methods = "GET HEAD");
	proxy_inject(writer->proxy, .kind = FAULT_HOLD, .methods = "PUT", .except = ".tierfs");
	share(writer, "f", 1, KIB);
	assert_ok(find_without_bytes(reader, &found));
	proxy_heal(writer->proxy);
	rig_sync(writer);
	await_announcements(writer);
	/* A copy that knows of no holder is asked about again. */
	engine_lock(reader->engine);
	node_in_memory(reader->engine, found.stat.st_ino)->sharing.holders[0] = 0;
	engine_unlock(reader->engine);
	struct background *lookup = stop_after(1, stat_f, reader);

	assert_ok(engine_unlink(reader->engine, &as_root, ENGINE_ROOT, "f"));
	assert_error(let_finish(lookup, reader), ENOENT);
	assert_that(!rig_has(reader, "f"));
	proxy_heal(reader->proxy);
}

static atomic_uint next_cold;

static int stat_next_cold(struct rig *rig)
{
	struct stat status;

	return rig_stat(rig, strf("kv/%u", 500 * ++next_cold), &status);
}

static void make_many(struct rig *rig, unsigned first, unsigned count)
{
	for (unsigned i = first; i < first + count; i++)
		assert_ok(rig_mkdir(rig, strf("kv/%u", i)));
}

EngineTest(lookups, a_frozen_catalog_stops_no_hit_and_is_read_side_by_side)
{
	lookup_seam = (struct lookup_seam){0};
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache"));
	struct background *lookups[3];

	make_many(rig, 0, 2000);
	/* The walk that --set has queued would load the nodes again. */
	rig_sync(rig);
	forget_all_but_top(rig);
	assert_that(rig_has(rig, "kv"));
	/* Its commit empties the readers' caches. */
	assert_ok(rig_put(rig, "hot", 1, 64 * KIB));
	fail_syscall(SYSCALL_READ, .path = "*/catalog.db*", .freeze = true);
	for (size_t i = 0; i < COUNT_OF(lookups); i++)
		lookups[i] = background_start(stat_next_cold, rig);
	wait_until(next_cold == COUNT_OF(lookups) && syscall_fault_hits() >= COUNT_OF(lookups));
	assert_ok(rig_verify(rig, "hot", 1, 64 * KIB));
	for (size_t i = 0; i < COUNT_OF(lookups); i++)
		assert_that(!background_done(lookups[i]));
	syscall_fault_clear();
	for (size_t i = 0; i < COUNT_OF(lookups); i++)
		assert_ok(background_result(lookups[i]));
}

EngineTest(lookups, an_open_does_not_wait_for_the_rows_of_the_files_that_it_prefetches)
{
	lookup_seam = (struct lookup_seam){.after_read = after_read};
	struct rig *rig = start_engine(.class = "cache");

	rig_put_many(rig, "b", 10, 64 * KIB);
	rig_evict(rig, "", TIER_DISK);
	forget_all_but_top(rig);
	assert_that(rig_has(rig, "b0"));
	marked = true;
	assert_ok(rig_verify(rig, "b0", 0, 64 * KIB));
	assert_equal(reads, 0);
	wait_until(gauge_of(rig, memory_used_bytes) >= 640 * KIB);
}

/* The deletion waits for the marker, until it sees that the marker is waiting for it. */
EngineTest(lookups, a_directory_replaces_a_file_in_the_bucket_although_idle_nodes_are_freed)
{
	const char *folder = scratch_folder("remote");

	make_catalog_cold();
	struct rig *rig = start_engine(.folder = folder);
	struct stat status;

	assert_ok(rig_put(rig, "a", 1, KIB));
	rig_sync(rig);
	assert_ok(rig_unlink(rig, "a"));
	assert_ok(rig_mkdir(rig, "a"));
	rig_sync(rig);
	assert_sys(stat(strf("%s/a", folder), &status));
	assert_that(S_ISDIR(status.st_mode));
}

static struct filter_status filter_of(struct rig *rig)
{
	engine_lock(rig->engine);
	struct filter_status status = filter_status(rig->engine);

	engine_unlock(rig->engine);
	return status;
}

/* How many of these names are found, with `reads` counting from 0. */
static unsigned count_present(struct rig *rig, unsigned first, unsigned count)
{
	unsigned present = 0;

	/* Each pass over many names takes tens of seconds under TSan. */
	watchdog_set(4 * WAIT_MAX);
	marked = true;
	reads = 0;
	for (unsigned i = first; i < first + count; i++)
		present += rig_has(rig, strf("kv/%u", i));
	return present;
}

EngineTest(lookups, the_filter_grows_and_shrinks_and_denies_no_name_that_exists)
{
	lookup_seam = (struct lookup_seam){.after_read = after_read};
	struct rig *rig = start_engine(.sets = WORDS("kv class=cache"));

	wait_until(filter_of(rig).builds == 1);
	uint64_t smallest = filter_of(rig).bytes;

	make_many(rig, 0, MANY);
	forget_all_but_top(rig);
	assert_equal(count_present(rig, 0, MANY), MANY);
	wait_until(filter_of(rig).bytes > smallest);
	assert_that(filter_of(rig).bytes < smallest + (uint64_t)3 * MANY);
	forget_all_but_top(rig);
	assert_equal(count_present(rig, MANY, 1000), 0);
	assert_that(reads < 50, "%u misses read the catalog", reads);
	/* The next run has its filter from the catalog alone. */
	rig_stop(rig);
	rig_start(rig);
	wait_until(filter_of(rig).builds == 1);
	assert_equal(count_present(rig, 0, MANY), MANY);
	for (unsigned i = 10; i < MANY; i++)
		assert_ok(rig_rmdir(rig, strf("kv/%u", i)));
	forget_all_but_top(rig);
	wait_until(filter_of(rig).builds > 1);
	assert_that(filter_of(rig).bytes < smallest + 100);
	assert_equal(count_present(rig, 0, 1000), 10);
	assert_that(reads < 50, "%u lookups read the catalog", reads);
}

EngineTest(lookups, the_filter_has_every_key)
{
	const char *folder = scratch_folder("remote");
	const unsigned count = 2100; /* more than the filter reads at a time */

	lookup_seam = (struct lookup_seam){0};
	for (unsigned i = 0; i < count; i++)
		write_text(strf("%s/%u", folder, i), "");
	struct rig *rig = start_engine(.folder = folder);

	rig_stop(rig);
	rig_start(rig);
	wait_until(filter_of(rig).builds == 1);
	/* No node has been freed in this run, so the keys can only have come from the catalog. */
	engine_lock(rig->engine);
	for (unsigned i = 0; i < count; i++)
		assert_that(!filter_denies(rig->engine, key_hash(strf("%u", i))), "%u", i);
	engine_unlock(rig->engine);
}

static atomic_bool stop_reading;

static int read_without_pause(void *catalog)
{
	int err = 0;

	while (!err && !stop_reading) {
		struct record record;

		err = catalog_read(catalog, 1, &record);
		if (!err)
			record_free(&record);
		reads++;
	}
	return err;
}

Test(lookups, the_log_starts_over_although_reads_never_stop)
{
	struct background *readers[4];
	struct record record = {.row.ino = 1};
	struct catalog *catalog;
	struct problem problem;

	assert_ok(catalog_open(scratch_folder("catalog"), false, &catalog, &problem));
	assert_ok(catalog_write(catalog, &record, 1, &(struct facts){0}));
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		readers[i] = background_start_with(read_without_pause, catalog);
	for (int round = 0; round < 5; round++) {
		for (record.existed = true; catalog_log_size(catalog) < 64 * KIB; record.row.size++)
			assert_ok(catalog_write(catalog, &record, 1, &(struct facts){0}));
		unsigned before = reads;

		wait_until(reads > before + COUNT_OF(readers));
		assert_ok(catalog_checkpoint(catalog));
		assert_ok(catalog_reset_log(catalog, MIB));
		assert_that(catalog_log_size(catalog) < 16 * KIB);
	}
	stop_reading = true;
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		assert_ok(background_result(readers[i]));
	catalog_close(catalog);
}
