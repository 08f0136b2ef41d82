/*
 * The model test of a fleet. Three nodes share a bucket through outages, kills and clonings. The
 * first saves checkpoints and keeps the last three. All write files, and tidy up after each other.
 * After every step:
 *
 *   - the bucket holds a whole checkpoint;
 *   - each file that was fsynced as `keep` is in the bucket, or its writer can read it;
 *   - each `local` file can be read by its writer; and
 *   - the bucket has the last version of `latest` that was synced.
 *
 * In the end, the bucket has every such `keep` file.
 *
 * TIERFS_SEED repeats a sequence, but not the timing of the threads.
 */
#include "tests/engine/walk.h"

#define NODES 3
#define DIRECTORIES 3
#define SHARDS 3
#define KEPT 3
#define SHARD_SIZE (64 * KIB)
#define FILE_SIZE 1000
#define ROUNDS 2
#define SOAK_ROUNDS 60
#define MAX_FILES (16 * SOAK_ROUNDS)

/* A file that its node has promised not to lose. Its seed is its place in fleet.files. */
struct promise {
	const char *path;
	struct rig *writer;
	bool local;
	bool arrived; /* the bucket was seen to have it */
};

struct fleet {
	struct rig *nodes[NODES];
	struct test_bucket *bucket;
	uint64_t random;
	FILE *trace;
	unsigned saved, named; /* checkpoints, and other names */
	uint64_t latest;       /* the seed of that file, or 0 */
	struct promise files[MAX_FILES];
	unsigned file_count;
};

static unsigned roll(struct fleet *fleet, unsigned limit)
{
	return (unsigned)(random_next(&fleet->random) % limit);
}

/* Only the first node knows that ckpt is `keep`. To the others, it is there to be collected. */
static struct rig *create_node(struct fleet *fleet, unsigned node)
{
	return rig_create(&(struct rig_config){
	        .bucket = fleet->bucket,
	        .class = "cache",
	        .sets = node ? WORDS("shared class=keep")
	                     : WORDS("shared class=keep", "ckpt class=keep"),
	});
}

static void reconnect(struct rig *rig)
{
	proxy_heal(rig->proxy);
	advance_until(SECOND / 4, !gauge_of(rig, remote_failing));
}

static void catch_up(struct rig *rig)
{
	reconnect(rig);
	rig_sync(rig);
	rig_refresh(rig);
}

static void save_checkpoint(struct fleet *fleet, unsigned node)
{
	struct rig *rig = fleet->nodes[0];
	unsigned number = fleet->saved++;
	const char *name = strf("ckpt/%u", number);
	const char *dir = node ? name : strf("ckpt/tmp%u", number);

	assert_ok(rig_mkdir(rig, dir));
	rig_put_many(rig, strf("%s/shard", dir), SHARDS, SHARD_SIZE);
	assert_ok(rig_put(rig, strf("%s/done", dir), 0, 10));
	if (dir != name)
		assert_ok(rig_rename(rig, dir, name, 0));
	if (number < KEPT)
		return;
	for (unsigned i = 0; i < SHARDS; i++)
		assert_ok(rig_unlink(rig, strf("ckpt/%u/shard%u", number - KEPT, i)));
	assert_ok(rig_unlink(rig, strf("ckpt/%u/done", number - KEPT)));
	assert_ok(rig_rmdir(rig, strf("ckpt/%u", number - KEPT)));
}

static void slow_down(struct fleet *fleet, unsigned node)
{
	proxy_inject(fleet->nodes[node]->proxy, .kind = FAULT_REPLY, .status = 503,
	             .body = S3_ERROR("SlowDown"), .methods = "PUT",
	             .target = node ? "/file" : "/shard");
}

static void let_time_pass(struct fleet *fleet, unsigned node)
{
	(void)fleet, (void)node;
	fake_clock_advance(UPLOAD_DELAY_PASSED);
	wait_for_idle_threads();
}

static void outrun_the_uploads(struct fleet *fleet, unsigned node)
{
	slow_down(fleet, 0);
	for (unsigned i = 0; i < KEPT; i++)
		save_checkpoint(fleet, node);
	let_time_pass(fleet, node);
}

static void make_with_class(struct rig *rig, const char *dir, const char *assignment)
{
	int made = rig_mkdir(rig, dir);

	assert_that(!made || made == -EEXIST);
	rig_set(rig, dir, assignment);
}

static void write_into(struct fleet *fleet, struct rig *rig, const char *dir)
{
	const char *path = strf("%s/file%u", dir, fleet->named++);

	assert_that(fleet->file_count < MAX_FILES);
	assert_ok(rig_put(rig, path, fleet->file_count, FILE_SIZE));
	rig_fsync(rig, path);
	enum file_class class = rig_locate(rig, path).class;

	assert_that(class != CLASS_CACHE);
	fleet->files[fleet->file_count++] =
	        (struct promise){.path = path, .writer = rig, .local = class == CLASS_LOCAL};
}

static void write_file(struct fleet *fleet, unsigned node)
{
	const char *dir = strf("d%u", roll(fleet, DIRECTORIES));

	make_with_class(fleet->nodes[node], dir, "class=keep");
	write_into(fleet, fleet->nodes[node], dir);
}

static void drop_what_may_go(struct fleet *fleet, unsigned node)
{
	struct rig *rig = fleet->nodes[node];
	int err = engine_evict(rig->engine, within(SECOND / 10), ENGINE_ROOT, TIER_REMOTE,
	                       &(struct report){0});

	fprintf(fleet->trace, "  evict: %s\n", strerror(-err));
}

/* Another node removes a directory, or makes it a cache, while one node alone has a file in it. */
static void interfere(struct fleet *fleet, unsigned node, bool removes)
{
	struct rig *writer = fleet->nodes[1 + node % 2], *tidier = fleet->nodes[2 - node % 2];
	const char *dir = strf("e%u", fleet->named++);

	make_with_class(writer, dir, roll(fleet, 3) ? "class=keep" : "class=local");
	catch_up(writer);
	catch_up(tidier);
	slow_down(fleet, 1 + node % 2);
	write_into(fleet, writer, dir);
	if (removes)
		assert_ok(rig_rmdir(tidier, dir));
	else
		rig_set(tidier, dir, "class=cache");
	rig_sync(tidier);
	rig_refresh(writer);
	drop_what_may_go(fleet, 1 + node % 2);
	/* Nothing but `cache` files expires, so this loses a file whose class has been weakened. */
	rig_set(writer, dir, "ttl=1s");
	fake_clock_run_for(2 * SECOND);
}

static void tidy_up(struct fleet *fleet, unsigned node)
{
	interfere(fleet, node, true);
}

static void weaken_class(struct fleet *fleet, unsigned node)
{
	interfere(fleet, node, false);
}

static void collect(struct fleet *fleet, unsigned node)
{
	struct rig *rig = fleet->nodes[1 + node % 2];
	struct gc_request everything = {.older_than = -1, .max_size = 0};

	reconnect(rig);
	assert_ok(engine_gc(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &everything,
	                    &(struct report){0}));
}

static void cut_off(struct fleet *fleet, unsigned node)
{
	proxy_inject(fleet->nodes[node]->proxy, .kind = FAULT_DROP);
}

static void come_back(struct fleet *fleet, unsigned node)
{
	catch_up(fleet->nodes[node]);
}

static void delete_while_cut_off(struct fleet *fleet, unsigned node)
{
	struct rig *late = fleet->nodes[node], *writer = fleet->nodes[(node + 1) % NODES];

	catch_up(late);
	cut_off(fleet, node);
	int err = rig_unlink(late, "shared/latest");

	assert_that(!err || err == -ENOENT);
	reconnect(writer);
	assert_ok(rig_put(writer, "shared/latest", ++fleet->latest, FILE_SIZE));
	rig_sync(writer);
}

static void kill_node(struct fleet *fleet, unsigned node)
{
	if (roll(fleet, 2)) {
		rig_crash_and_resume(fleet->nodes[node], (struct resumption){0});
		return;
	}
	rig_kill(fleet->nodes[node]);
	assert_ok(rig_try_start(fleet->nodes[node]));
}

/* One of the last two nodes retires, and a clone of the other takes its place. */
static void clone_node(struct fleet *fleet, unsigned node)
{
	struct rig **place = &fleet->nodes[1 + node % 2], *original = fleet->nodes[2 - node % 2];
	const char *greeting = strf("shared/hello%u", fleet->named++);

	catch_up(*place);
	rig_stop(*place);
	rig_stop(original);
	*place = create_node(fleet, 1);
	succeeds(run_program("cp", "-a", original->disk_dir, (*place)->disk_dir));
	proxy_heal(original->proxy);
	rig_start(*place);
	rig_start(original);
	assert_ok(rig_put(original, greeting, 0, FILE_SIZE));
	rig_sync(original);
	wait_until(rig_has(*place, greeting));
}

static bool has_whole_checkpoint(const struct fleet *fleet, const char *files)
{
	for (unsigned number = fleet->saved; number--;) {
		bool whole = strstr(files, strf(" ckpt/%u/done ", number));

		for (unsigned i = 0; whole && i < SHARDS; i++)
			whole = strstr(files, strf(" ckpt/%u/shard%u ", number, i));
		if (whole)
			return true;
	}
	return false;
}

static bool is_in_bucket(struct fleet *fleet, unsigned number)
{
	return test_bucket_has_sample(fleet->bucket, fleet->files[number].path, number, FILE_SIZE);
}

/* `listed` spares a request for each file that has arrived earlier. */
static void check_file(struct fleet *fleet, unsigned number, const char *listed)
{
	struct promise *file = &fleet->files[number];

	if (file->local) {
		/* A node that has retired has taken its `local` files along. */
		assert_that(!file->writer->engine ||
		                    !rig_verify(file->writer, file->path, number, FILE_SIZE),
		            "%s is lost", file->path);
		return;
	}
	if (file->arrived) {
		assert_that(strstr(listed, strf(" %s ", file->path)), "%s is deleted", file->path);
		return;
	}
	file->arrived = is_in_bucket(fleet, number);
	/* It may be uploaded and evicted between two looks, so the bucket gets the last one. */
	assert_that(file->arrived ||
	                    (file->writer->engine &&
	                     !rig_verify(file->writer, file->path, number, FILE_SIZE)) ||
	                    is_in_bucket(fleet, number),
	            "%s is lost", file->path);
}

static const char *list_bucket(struct fleet *fleet)
{
	return strf(" %s ", test_bucket_files(fleet->bucket));
}

static void check(struct fleet *fleet)
{
	const char *listed = list_bucket(fleet);

	/* A listing is not a snapshot, so one that overlaps the uploads is not believed alone. */
	assert_that(has_whole_checkpoint(fleet, listed) ||
	                    has_whole_checkpoint(fleet, list_bucket(fleet)),
	            "no checkpoint is whole:%s", listed);
	for (unsigned i = 0; i < fleet->file_count; i++)
		check_file(fleet, i, listed);
	assert_that(!fleet->latest || test_bucket_has_sample(fleet->bucket, "shared/latest",
	                                                     fleet->latest, FILE_SIZE));
	for (size_t i = 0; i < NODES; i++)
		rig_check(fleet->nodes[i]);
}

#define STEP(take, count)          \
	{                          \
		take, #take, count \
	}

/* A round takes each step `count` times, in a random order, so that no seed leaves a step out. */
static const struct {
	void (*take)(struct fleet *fleet, unsigned node);
	const char *name;
	unsigned count;
} steps[] = {
        STEP(save_checkpoint, 3),  STEP(outrun_the_uploads, 1), STEP(write_file, 4),
        STEP(tidy_up, 1),          STEP(weaken_class, 1),       STEP(collect, 1),
        STEP(drop_what_may_go, 1), STEP(slow_down, 1),          STEP(cut_off, 1),
        STEP(come_back, 2),        STEP(let_time_pass, 2),      STEP(delete_while_cut_off, 1),
        STEP(kill_node, 3),        STEP(clone_node, 1),
};

static void take_round(struct fleet *fleet)
{
	unsigned left[COUNT_OF(steps)], total = 0;

	for (size_t i = 0; i < COUNT_OF(steps); i++)
		total += left[i] = steps[i].count;
	for (; total; total--) {
		unsigned rest = roll(fleet, total), node = roll(fleet, NODES);
		size_t i = 0;

		while (rest >= left[i])
			rest -= left[i++];
		left[i]--;
		fprintf(fleet->trace, "%s, with %u\n", steps[i].name, node);
		watchdog_set(4 * WAIT_MAX - fake_clock_lead());
		steps[i].take(fleet, node);
		check(fleet);
	}
}

EngineTest(model, with_three_nodes_that_lose_nothing)
{
	struct fleet fleet = {.bucket = test_bucket_create(),
	                      .random = test_seed(),
	                      .trace = fopen(scratch_path("steps"), "we")};

	assert_that(fleet.trace && setvbuf(fleet.trace, NULL, _IOLBF, 0) == 0);
	show_on_failure(scratch_path("steps"));
	for (unsigned i = 0; i < NODES; i++)
		fleet.nodes[i] = rig_start(create_node(&fleet, i));
	save_checkpoint(&fleet, 1);
	rig_sync(fleet.nodes[0]);
	for (unsigned round = 0; round < (soaking() ? SOAK_ROUNDS : ROUNDS); round++)
		take_round(&fleet);
	for (unsigned i = 0; i < NODES; i++)
		catch_up(fleet.nodes[i]);
	check(&fleet);
	for (unsigned i = 0; i < fleet.file_count; i++)
		assert_that(fleet.files[i].local || is_in_bucket(&fleet, i), "%s has not arrived",
		            fleet.files[i].path);
	assert_sys(fclose(fleet.trace));
}
