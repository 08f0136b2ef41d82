/* Work that must go on while a backlog of uploads keeps every worker busy. */
#include "tests/engine/rig.h"

/* Enough for several seconds, so that the workers never run out between two commits. */
#define BACKLOG_FILES 160

struct backlog {
	struct rig *rig;
	int slow; /* the fault that delays, and counts, the uploads of its files */
	unsigned written;
};

/* Writes a new file for each one whose upload has begun. Returns how many have begun. */
static unsigned top_up(struct backlog *backlog)
{
	unsigned begun = proxy_hits(backlog->rig->proxy, backlog->slow);

	while (backlog->written < begun + BACKLOG_FILES)
		assert_ok(rig_put(backlog->rig, strf("other%u", backlog->written++), 0, 100));
	return begun;
}

EngineTest(backlog, does_not_keep_a_late_upload_from_being_put_right)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .refresh = 3600 * SECOND);
	int late = proxy_inject(rig->proxy, .kind = FAULT_LATE, .methods = "PUT",
	                        .target = KEY("f"), .times = 1);
	struct backlog backlog = {.rig = rig};

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	assert_ok(rig_put(rig, "f", 2, 200));
	rig_sync(rig);
	backlog.slow = proxy_inject(rig->proxy, .kind = FAULT_DELAY, .methods = "PUT",
	                            .target = KEY("other"), .delay = 250 * MILLISECOND);
	wait_until(top_up(&backlog) >= 16);
	size_t sent = proxy_count(rig->proxy, "PUT", KEY("f"));

	proxy_remove(rig->proxy, late);
	wait_until(top_up(&backlog) && proxy_count(rig->proxy, "PUT", KEY("f")) > sent);
	wait_until(top_up(&backlog) && test_bucket_has_sample(rig->bucket, "f", 2, 200));
	proxy_heal(rig->proxy);
}
