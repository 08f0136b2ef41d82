/* The settings that have an object of their own. */
#include "tests/engine/rig.h"

#define BASIC ".tierfs/settings/d/.settings"
#define EXTENSION BASIC "2"

static struct settings settings_of(struct rig *rig, const char *path)
{
	struct settings settings;

	assert_ok(engine_settings(rig->engine, rig_ino(rig, path), &settings));
	return settings;
}

static struct rig *start_with_settings(const char *assignments)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_mkdir(rig, "d/sub"));
	rig_set(rig, "d", assignments);
	rig_sync(rig);
	return rig;
}

EngineTest(extension, is_stored_apart_inherited_and_followed)
{
	struct rig *rig = start_with_settings("fsync=remote order=any");
	struct rig *other = start_engine(.bucket = rig->bucket);
	size_t listed = 0;

	assert_text(test_bucket_get(rig->bucket, BASIC, NULL), "fsync=remote");
	assert_text(test_bucket_get(rig->bucket, EXTENSION, NULL), "order=any");
	assert_equal(settings_of(other, "d/sub").order, ORDER_ANY);
	assert_ok(engine_listxattr(other->engine, rig_ino(other, "d"), NULL, &listed));
	assert_equal(listed, 0);
	rig_set(rig, "d", "order=inherit");
	rig_sync(rig);
	wait_until(settings_of(other, "d/sub").order == ORDER_SAFE);
}

EngineTest(extension, keeps_the_words_of_later_versions)
{
	struct rig *rig = start_with_settings("order=any");

	test_bucket_put_text(rig->bucket, EXTENSION, "colour=red order=any\nconsistency=strict");
	rig_refresh(rig);
	assert_equal(settings_of(rig, "d").order, ORDER_ANY);
	rig_set(rig, "d", "order=safe");
	rig_kill(rig);
	rig_sync(rig_start(rig));
	assert_text(test_bucket_get(rig->bucket, EXTENSION, NULL),
	            "order=safe colour=red consistency=strict");
}

EngineTest(extension, moves_and_goes_with_its_directory)
{
	struct rig *rig = start_with_settings("order=any");

	assert_ok(rig_rename(rig, "d", "e", 0));
	rig_sync(rig);
	assert_that(!test_bucket_has(rig->bucket, EXTENSION));
	assert_equal(settings_of(start_engine(.bucket = rig->bucket), "e").order, ORDER_ANY);
	assert_ok(rig_rmdir(rig, "e/sub"));
	assert_ok(rig_rmdir(rig, "e"));
	assert_ok(rig_mkdir(rig, "e"));
	rig_set(rig, "e", "fsync=remote");
	rig_sync(rig);
	assert_equal(settings_of(start_engine(.bucket = rig->bucket), "e").order, ORDER_SAFE);
}

static void make_again(struct rig *rig)
{
	assert_ok(rig_rmdir(rig, "d/sub"));
	assert_ok(rig_rmdir(rig, "d"));
	assert_ok(rig_mkdir(rig, "d"));
	rig_set(rig, "d", "fsync=remote");
	rig_sync(rig);
}

EngineTest(extension, goes_elsewhere_too_when_the_other_settings_stay_the_same)
{
	struct rig *rig = start_with_settings("fsync=remote order=any");
	struct rig *listener = start_engine(.bucket = rig->bucket, .refresh = 3600 * SECOND);

	make_again(rig);
	wait_until(rig_has(listener, "d") && settings_of(listener, "d").order == ORDER_SAFE);
}

EngineTest(extension, is_missed_by_a_listing)
{
	struct rig *rig = start_with_settings("fsync=remote order=any");

	test_bucket_delete(rig->bucket, EXTENSION);
	rig_refresh(rig);
	assert_equal(settings_of(rig, "d").order, ORDER_SAFE);
}

/* 0.1.0 deletes only the basic settings of a directory that it removes. */
EngineTest(extension, that_was_left_behind_does_not_pass_to_a_new_directory)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	test_bucket_put_text(rig->bucket, EXTENSION, "order=any");
	assert_ok(rig_mkdir(rig, "d"));
	rig_set(rig, "d", "fsync=remote");
	rig_sync(rig);
	assert_equal(settings_of(start_engine(.bucket = rig->bucket), "d").order, ORDER_SAFE);
}

EngineTest(extension, does_not_keep_settings_from_a_bucket_that_forbids_deletions)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "DELETE", .status = 403,
	             .body = S3_ERROR("AccessDenied"));
	rig_set(rig, "", "fsync=remote");
	wait_until(test_bucket_has(rig->bucket, ".tierfs/settings/.settings"));
}
