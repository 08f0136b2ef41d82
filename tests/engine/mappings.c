/* Writes to a memory file that bypass the engine, such as those through a shared mapping. */
#include "tests/engine/rig.h"

#include <stdatomic.h>

/* A descriptor of its own stands in for the kernel's mapping of the backing file. */
static int attach(void *context, int fd, int *id)
{
	*(int *)context = assert_sys(open(strf("/proc/self/fd/%d", fd), O_RDWR | O_CLOEXEC));
	*id = 1;
	return 0;
}

static void detach(void *context, int id)
{
	(void)context, (void)id;
}

static struct handle *routed(struct rig *rig, const struct passthrough *passthrough, int flags,
                             enum route expected)
{
	struct handle *handle = rig_opened(rig, "f", flags);
	enum route route;
	int id;

	assert_ok(engine_route(handle, passthrough, &route, &id));
	assert_equal(route, expected);
	return handle;
}

/* Makes the file f, and returns a writable mapping of it that has outlived its handle. */
static int mapping_of_closed_file(struct rig *rig)
{
	int mapping = -1;
	const struct passthrough passthrough = {attach, detach, &mapping, false};

	assert_ok(rig_put(rig, "f", 1, MIB));
	rig_sync(rig);
	struct handle *reader = routed(rig, &passthrough, O_RDONLY, ROUTE_DIRECT);

	assert_ok(rig_close(routed(rig, &passthrough, O_RDWR, ROUTE_MIXED)));
	engine_close(reader);
	return mapping;
}

EngineTest(mappings, a_stop_saves_what_a_live_mapping_has_changed)
{
	struct rig *rig = start_engine(0);
	int mapping = mapping_of_closed_file(rig);

	assert_ok(sample_write_at(mapping, 2, 0, MIB));
	rig_stop(rig);
	assert_sys(close(mapping));
	assert_ok(rig_verify(rig_start(rig), "f", 2, MIB));
}

EngineTest(mappings, a_sync_uploads_what_an_old_mapping_changed_before_it_went)
{
	const char *folder = scratch_folder("remote");
	struct rig *rig = start_engine(.folder = folder);
	int mapping = mapping_of_closed_file(rig);

	/* The engine checks an old mapping less often, so here only the sync can notice it. */
	fake_clock_run_for(10 * SECOND);
	assert_ok(sample_write_at(mapping, 2, 0, MIB));
	assert_sys(close(mapping));
	rig_sync(rig);
	assert_ok(sample_verify(strf("%s/f", folder), 2, MIB));
}

struct kernel {
	atomic_int attached, detached;
	atomic_bool stalling; /* blocks detach(), and so the lease test that follows it */
};

static int count_attach(void *context, int fd, int *id)
{
	(void)fd;
	*id = ++((struct kernel *)context)->attached;
	return 0;
}

static void count_detach(void *context, int id)
{
	struct kernel *kernel = context;

	(void)id;
	kernel->detached++;
	wait_until(!kernel->stalling);
}

EngineTest(mappings, an_idle_loan_ends_by_itself_or_as_soon_as_its_file_is_needed)
{
	struct rig *rig = start_engine(0);
	struct kernel kernel = {0};
	const struct passthrough passthrough = {count_attach, count_detach, &kernel, false};

	assert_ok(rig_put(rig, "f", 1, MIB));
	engine_close(routed(rig, &passthrough, O_RDONLY, ROUTE_DIRECT));
	wait_until(kernel.detached == 1 && !gauge_of(rig, memory_lent_bytes));

	engine_close(routed(rig, &passthrough, O_RDONLY, ROUTE_DIRECT));
	rig_evict(rig, "f", TIER_DISK);
	assert_equal(kernel.detached, 2);
	assert_equal(rig_locate(rig, "f").memory_bytes, 0);

	engine_close(routed(rig, &passthrough, O_RDONLY, ROUTE_DIRECT));
	engine_close_routed(rig->engine);
	assert_equal(kernel.attached, 3);
	assert_equal(kernel.detached, 3);
}

static struct kernel slow_kernel;

static int open_and_close(struct rig *rig)
{
	const struct passthrough passthrough = {count_attach, count_detach, &slow_kernel, false};

	engine_close(routed(rig, &passthrough, O_RDONLY, ROUTE_DIRECT));
	return 0;
}

/* The kernel's own open of the file would meet the lease, and fail if it has O_NONBLOCK. */
EngineTest(mappings, a_file_is_not_given_to_the_kernel_while_its_loan_is_tested)
{
	struct rig *rig = start_engine(0);

	assert_ok(rig_put(rig, "f", 1, MIB));
	slow_kernel.stalling = true;
	assert_ok(open_and_close(rig));
	wait_until(slow_kernel.detached == 1);
	struct background *opener = background_start(open_and_close, rig);

	wait_until(gauge_of(rig, open_files) == 1 || background_done(opener));
	wait_for_idle_threads();
	int attached = slow_kernel.attached;

	slow_kernel.stalling = false;
	assert_ok(background_result(opener));
	assert_equal(attached, 1);
	assert_equal(slow_kernel.attached, 2);
}

static int outgrow_memory(void *writer)
{
	return rig_write_at(writer, 1, MIB, 32 * MIB);
}

EngineTest(mappings, a_writer_waits_only_so_long_for_memory_that_a_stalled_download_holds)
{
	struct test_bucket *bucket = test_bucket_create();
	int mapping = -1;
	const struct passthrough passthrough = {attach, detach, &mapping, false};

	test_bucket_put_sample(bucket, "cold", 1, 2 * MIB);
	struct rig *rig = start_engine(.bucket = bucket, .memory = 32 * MIB);

	assert_ok(rig_put(rig, "f", 1, MIB));
	struct handle *reader = routed(rig, &passthrough, O_RDONLY, ROUTE_DIRECT);
	struct handle *writer = routed(rig, &passthrough, O_RDWR, ROUTE_MIXED);

	fake_clock_stop();
	int slow = proxy_inject(rig->proxy, .kind = FAULT_TRICKLE, .target = KEY("cold"),
	                        .piece = 2 * KIB, .delay = SECOND);

	engine_prefetch(rig->engine, &(struct prefetch){.ino = rig_ino(rig, "cold")}, 1);
	wait_until(proxy_hits(rig->proxy, slow));
	int64_t began = clock_now();
	struct background *call = background_start_with(outgrow_memory, writer);

	wait_until(counter_of(rig, space_waits));
	advance_until(SECOND / 2, background_done(call) || clock_now() - began > 25 * SECOND);
	wait_until(background_done(call));
	assert_error(background_result(call), ENOSPC);
	assert_that(clock_now() - began >= 20 * SECOND);
	proxy_heal(rig->proxy);
	fake_clock_resume();
	engine_close(writer);
	engine_close(reader);
	assert_sys(close(mapping));
}
