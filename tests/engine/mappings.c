/* What is written to a memory file behind the engine's back, as through a shared mapping. */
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

EngineTest(mappings, a_stop_saves_what_a_live_mapping_has_changed)
{
	struct rig *rig = start_engine(0);
	int mapping = -1;
	const struct passthrough passthrough = {attach, detach, &mapping, false};

	assert_ok(rig_put(rig, "f", 1, MIB));
	rig_fsync(rig, "f");
	struct handle *reader = routed(rig, &passthrough, O_RDONLY, ROUTE_DIRECT);

	assert_ok(rig_close(routed(rig, &passthrough, O_RDWR, ROUTE_MIXED)));
	engine_close(reader);
	assert_ok(sample_write_at(mapping, 2, 0, MIB));
	rig_stop(rig);
	assert_sys(close(mapping));
	assert_ok(rig_verify(rig_start(rig), "f", 2, MIB));
}

struct kernel {
	atomic_int attached, detached;
};

static int count_attach(void *context, int fd, int *id)
{
	(void)fd;
	*id = ++((struct kernel *)context)->attached;
	return 0;
}

static void count_detach(void *context, int id)
{
	(void)id;
	((struct kernel *)context)->detached++;
}

EngineTest(mappings, a_loan_at_rest_ends_by_itself_and_gives_way_to_all_that_needs_it)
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
