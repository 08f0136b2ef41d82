/* Sixteen threads on tiers so small that eviction never stops. It is also run under TSan. */
#include "tests/engine/cold_catalog.h"
#include "tests/engine/rig.h"

#include <stdatomic.h>
#include <stdlib.h>

#define THREADS 16
#define NAMES 24
#define SLOT (192 * KIB) /* so that slots straddle pages */

struct worker {
	struct rig *rig;
	pthread_t thread;
	unsigned number;
	uint64_t random;
	struct handle *slots; /* one file for all, in which each worker has a slot */
	uint64_t slot_seed;
};

static _Atomic uint64_t last_version;

/* A file's size tells which bytes it should have. */
static uint64_t size_of_version(uint64_t version)
{
	return (version % 8 ? 60 * KIB : ENGINE_PAGE + 100 * KIB) + version % (40 * KIB);
}

static const char *pick_name(struct worker *worker)
{
	uint64_t number = random_below(&worker->random, NAMES);

	return strf("%s/f%zu", number % 2 ? "keep" : "cache", (size_t)number);
}

static bool is_miss(int err, const char *path)
{
	return err == -ENOENT && path[0] == 'c';
}

static void replace_file(struct worker *worker, const char *path)
{
	const char *temporary = strf("%s.%u", path, worker->number);
	uint64_t size = size_of_version(++last_version);

	assert_ok(rig_put(worker->rig, temporary, size, size));
	int err = rig_rename(worker->rig, temporary, path, 0);

	assert_that(!err || is_miss(err, path), "%s: %s", path, strerror(-err));
}

static void read_file(struct worker *worker, const char *path)
{
	struct handle_facts facts;
	struct handle *handle;
	int fd, err = rig_open(worker->rig, path, O_RDONLY, &handle);

	if (is_miss(err, path))
		return;
	assert_that(!err, "%s: %s", path, strerror(-err));
	engine_handle_facts(handle, &facts);
	if (random_below(&worker->random, 2) && engine_lend(handle, 0, &fd) == 0) {
		engine_close(handle);
		assert_ok(sample_verify_at(fd, facts.size, 0, facts.size));
		close(fd);
		return;
	}
	assert_ok(rig_verify_at(handle, facts.size, 0, facts.size));
	engine_close(handle);
}

static void use_slot(struct worker *worker)
{
	uint64_t at = worker->number * SLOT;

	if (worker->slot_seed)
		assert_ok(rig_verify_at(worker->slots, worker->slot_seed, at, SLOT));
	worker->slot_seed = ++last_version;
	assert_ok(rig_write_at(worker->slots, worker->slot_seed, at, SLOT));
}

/* These commands may be refused, since other threads change the files, but must do no harm. */
static int administer(struct worker *worker, const char *path)
{
	struct engine *engine = worker->rig->engine;
	const struct caller *caller = within(200 * MILLISECOND);
	struct report report = {0};
	struct stat status;

	if (rig_stat(worker->rig, path, &status))
		return 0;
	switch (random_below(&worker->random, 8)) {
	case 0:
		return engine_evict(engine, caller, status.st_ino, TIER_DISK, &report);
	case 1:
		return engine_evict(engine, caller, status.st_ino, TIER_REMOTE, &report);
	case 2:
		return engine_warm(engine, caller, status.st_ino,
		                   &(struct warm_request){.to = TIER_MEMORY}, &report);
	case 3:
		return engine_sync(engine, caller, ENGINE_ROOT, &report);
	case 4:
		return engine_refresh(engine, caller, ENGINE_ROOT, &report);
	case 5:
		return engine_fsync(engine, caller, rig_ino(worker->rig, "slots"));
	case 6:
		return path[0] == 'c' ? rig_unlink(worker->rig, path) : 0;
	default:
		assert_contains(rig_names(worker->rig, "keep"), "f1");
		rig_check(worker->rig);
		return 0;
	}
}

static void *work(void *context)
{
	struct worker *worker = context;

	for (unsigned left = soaking() ? 5000 : 100; left; left--) {
		const char *path = pick_name(worker);
		uint64_t roll = random_below(&worker->random, 10);

		if (roll < 3)
			replace_file(worker, path);
		else if (roll < 7)
			read_file(worker, path);
		else if (roll < 8)
			use_slot(worker);
		else
			administer(worker, path);
		watchdog_set(4 * WAIT_MAX);
	}
	return NULL;
}

static void stress(struct rig_config config)
{
	struct worker workers[THREADS];
	uint64_t seed = test_seed();

	config.memory = ENGINE_MIN_MEMORY;
	config.sets = WORDS("keep class=keep", "cache class=cache");
	struct rig *rig = rig_start(rig_create(&config));
	struct handle *slots = rig_opened(rig, "slots", O_RDWR | O_CREAT);

	for (unsigned i = 1; i < NAMES; i += 2)
		assert_ok(rig_put(rig, strf("keep/f%u", i), MIB, MIB));
	for (unsigned i = 0; i < THREADS; i++) {
		workers[i] = (struct worker){
		        .rig = rig, .number = i, .random = random_next(&seed), .slots = slots};
		assert_ok(-pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
	for (unsigned i = 0; i < THREADS; i++)
		assert_ok(-pthread_join(workers[i].thread, NULL));
	assert_that(counter_of(rig, memory_evicted_bytes) > ENGINE_MIN_MEMORY);
	assert_equal(counter_of(rig, checksum_failures), 0);
	assert_ok(rig_close(slots));
	rig_sync(rig);
	rig_cut_power(rig);
	slots = rig_opened(rig_start(rig), "slots", O_RDONLY);
	for (unsigned i = 0; i < THREADS; i++)
		if (workers[i].slot_seed)
			assert_ok(rig_verify_at(slots, workers[i].slot_seed, i * SLOT, SLOT));
	engine_close(slots);
	for (unsigned i = 1; i < NAMES; i += 2)
		read_file(&workers[0], strf("keep/f%u", i));
}

EngineTest(concurrency, with_a_folder)
{
	stress((struct rig_config){.folder = scratch_folder("remote"), .disk = 64 * MIB});
}

EngineTest(concurrency, with_a_bucket_and_disk_threads)
{
	stress((struct rig_config){
	        .bucket = test_bucket_create(), .disk = 64 * MIB, .disk_io = DISK_IO_THREADS});
}

EngineTest(concurrency, with_a_cold_catalog)
{
	make_catalog_cold();
	stress((struct rig_config){.folder = scratch_folder("remote"), .disk = 64 * MIB});
}
