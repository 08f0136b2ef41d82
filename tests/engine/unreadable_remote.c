/* What the remote refuses to list or return must not be taken to be deleted. */
#include "tests/engine/rig.h"

#include <linux/capability.h>
#include <stdio.h>
#include <sys/syscall.h>

/* Makes file permissions apply to root too, in this thread and in those that it starts. */
static void obey_permissions(void)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];

	assert_sys(syscall(SYS_capget, &header, sets));
	sets[0].effective &= ~(1U << CAP_DAC_OVERRIDE | 1U << CAP_DAC_READ_SEARCH);
	assert_sys(syscall(SYS_capset, &header, sets));
}

static struct rig *with_checkpoint(struct rig *rig)
{
	assert_ok(rig_mkdir(rig, "run"));
	assert_ok(rig_mkdir(rig, "run/step"));
	rig_put_many(rig, "run/f", 2, KIB);
	rig_put_many(rig, "run/step/f", 2, KIB);
	assert_ok(rig_put(rig, "run-log", 1, KIB));
	rig_sync(rig);
	rig_evict(rig, "run/f1", TIER_REMOTE);
	return rig;
}

static void assert_checkpoint_remains(struct rig *rig)
{
	assert_text(rig_names(rig, "run"), "f0 f1 step");
	rig_verify_many(rig, "run/step/f", 2, KIB);
}

EngineTest(unreadable_remote, a_folder_keeps_its_names_while_the_rest_is_listed)
{
	static const mode_t modes[] = {0, S_IRUSR, S_IXUSR};

	obey_permissions();
	struct rig *rig = with_checkpoint(start_engine(.folder = scratch_folder("share")));

	assert_sys(unlink(scratch_path("share/run-log")));
	write_text(scratch_path("share/new"), "by another tool");
	for (size_t i = 0; i < COUNT_OF(modes); i++) {
		assert_sys(chmod(scratch_path("share/run"), modes[i]));
		rig_refresh(rig);
		assert_sys(chmod(scratch_path("share/run"), S_IRWXU));
		assert_text(rig_names(rig, ""), "new run");
		assert_checkpoint_remains(rig);
	}
	assert_contains(read_text(scratch_path("engine.log")), "share/run");
}

EngineTest(unreadable_remote, the_folder_of_settings_does_not_stop_the_listing)
{
	obey_permissions();
	struct rig *rig = with_checkpoint(start_engine(.folder = scratch_folder("share")));

	rig_set(rig, "run", "class=cache");
	rig_sync(rig);
	write_text(scratch_path("share/new"), "by another tool");
	assert_sys(chmod(scratch_path("share/.tierfs"), 0));
	rig_refresh(rig);
	assert_sys(chmod(scratch_path("share/.tierfs"), S_IRWXU));
	assert_that(rig_has(rig, "new"));
	assert_equal(rig_locate(rig, "run/f0").class, CLASS_CACHE);
}

EngineTest(unreadable_remote, a_folder_that_became_a_symlink_keeps_its_names)
{
	struct rig *rig = with_checkpoint(start_engine(.folder = scratch_folder("share")));

	assert_sys(rename(scratch_path("share/run"), scratch_path("moved")));
	assert_sys(symlink(scratch_path("moved"), scratch_path("share/run")));
	rig_refresh(rig);
	assert_ok(engine_refresh(rig->engine, within(WAIT_MAX), rig_ino(rig, "run/step"),
	                         &findings_create()->report));
	assert_checkpoint_remains(rig);
}

EngineTest(unreadable_remote, a_404_from_a_proxy_removes_nothing)
{
	struct rig *rig = with_checkpoint(start_engine(.bucket = test_bucket_create()));

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = KEY("run/f0"), .status = 404);
	assert_error(engine_refresh(rig->engine, within(WAIT_MAX), rig_ino(rig, "run/f0"),
	                            &findings_create()->report),
	             EAGAIN);
	assert_checkpoint_remains(rig);
}

EngineTest(unreadable_remote, settings_stay_as_they_were_and_the_listing_goes_on)
{
	static const char key[] = ".tierfs/settings/run/.settings";
	struct rig *rig = with_checkpoint(start_engine(.bucket = test_bucket_create()));
	char *oversized = memset(test_alloc(8 * KIB + 1), ' ', 8 * KIB);

	rig_set(rig, "run", "class=cache");
	rig_sync(rig);
	test_bucket_put_text(rig->bucket, key, oversized);
	rig_refresh(rig);
	assert_equal(rig_locate(rig, "run/f0").class, CLASS_CACHE);

	test_bucket_put_text(rig->bucket, "new", "by another tool");
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = key, .status = 403,
	             .body = S3_ERROR("AccessDenied"));
	rig_refresh(rig);
	assert_equal(rig_locate(rig, "run/f0").class, CLASS_CACHE);
	assert_that(rig_has(rig, "new"));
	assert_contains(read_text(scratch_path("engine.log")), key);
}

EngineTest(unreadable_remote, a_forbidden_object_costs_only_itself)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "secret", 1, KIB);
	test_bucket_put_sample(bucket, "kv/block", 2, KIB);
	struct rig *rig = start_engine(.bucket = bucket, .sets = WORDS("kv class=cache"));

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = KEY("secret"), .status = 403,
	             .body = S3_ERROR("AccessDenied"));
	fake_clock_stop();
	for (int i = 0; i < 3; i++)
		assert_that(rig_verify(rig, "secret", 1, KIB));
	assert_that(!remote_failing(rig->remote));
	assert_ok(rig_verify(rig, "kv/block", 2, KIB));
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "kv secret");
}
