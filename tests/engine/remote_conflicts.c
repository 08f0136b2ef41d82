/* Conflicts with changes in the bucket that a node has not learnt of yet, or learns of late. */
#include "tests/engine/rig.h"

#include <stdio.h>

static struct rig *start_without_refresh(struct test_bucket *bucket, const char *class)
{
	return start_engine(.bucket = bucket, .class = class, .refresh = 3600 * SECOND);
}

EngineTest(remote_conflicts, a_replaced_object_can_be_opened_for_writing)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, 100);
	struct rig *rig = start_without_refresh(bucket, "keep");

	test_bucket_put_sample(bucket, "f", 2, 200);
	struct handle *writer = rig_opened(rig, "f", O_RDWR);

	assert_ok(rig_write_at(writer, 2, 200, 100));
	assert_ok(rig_close(writer));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(bucket, "f", 2, 300));
}

EngineTest(remote_conflicts, a_writer_that_only_read_does_not_hide_the_new_version)
{
	const char *folder = scratch_folder("remote"), *object = strf("%s/f", folder);

	assert_ok(sample_write(object, 1, 100));
	assert_sys(truncate(object, ENGINE_WHOLE_FILE + MIB));
	struct rig *rig = start_engine(.folder = folder);
	struct handle *writer = rig_opened(rig, "f", O_RDWR);

	assert_ok(sample_write(object, 2, 200));
	assert_error(rig_verify_at(writer, 1, 0, 100), EIO);
	assert_ok(rig_close(writer));
	rig_refresh(rig);
	assert_ok(rig_verify(rig, "f", 2, 200));
	rig_sync(rig);
}

EngineTest(remote_conflicts, a_rename_does_not_delete_a_newer_version_of_its_source)
{
	struct rig *rig = start_without_refresh(test_bucket_create(), "keep");

	assert_ok(rig_put(rig, "a", 1, 100));
	rig_sync(rig);
	test_bucket_put_sample(rig->bucket, "a", 2, 200);
	assert_ok(rig_rename(rig, "a", "b", 0));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "b", 1, 100));
	assert_that(test_bucket_has_sample(rig->bucket, "a", 2, 200));
	assert_ok(rig_verify(rig, "a", 2, 200));
}

EngineTest(remote_conflicts, renaming_a_link_that_is_gone_does_not_stall_the_queue)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_text(bucket, "a.tierfs-symlink", "target");
	struct rig *rig = start_without_refresh(bucket, "keep");

	test_bucket_delete(bucket, "a.tierfs-symlink");
	assert_ok(rig_rename(rig, "a", "b", 0));
	assert_ok(engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &(struct report){0}));
	assert_text(rig_names(rig, ""), "");
}

EngineTest(remote_conflicts, a_newcomer_does_not_show_a_name_that_has_since_been_renamed)
{
	struct rig *old = start_without_refresh(test_bucket_create(), "keep");

	assert_ok(rig_put(old, "before", 1, 100));
	rig_sync(old);
	/* This rename bypasses the feed, so the new node has to ask the bucket. */
	test_bucket_put_sample(old->bucket, "after", 1, 100);
	test_bucket_delete(old->bucket, "before");
	struct rig *new = start_without_refresh(old->bucket, "keep");

	wait_until(proxy_count(new->proxy, "HEAD", KEY("before")) || rig_has(new, "before"));
	assert_ok(rig_put(old, "later", 2, 100));
	rig_sync(old);
	wait_until(rig_has(new, "later"));
	assert_text(rig_names(new, ""), "after later");
}

EngineTest(remote_conflicts, a_read_only_node_sees_the_block_that_replaces_a_damaged_one)
{
	struct rig *writer = start_without_refresh(test_bucket_create(), "cache");

	assert_ok(rig_put(writer, "f", 1, 100));
	rig_sync(writer);
	struct rig *reader =
	        start_engine(.bucket = writer->bucket, .class = "cache", .read_only = true);

	proxy_inject(reader->proxy, .kind = FAULT_FLIP, .methods = "GET", .target = KEY("f"));
	assert_error(rig_verify(reader, "f", 1, 100), ENOENT);
	proxy_heal(reader->proxy);
	assert_ok(rig_put(writer, "f", 2, 100));
	rig_sync(writer);
	rig_refresh(reader);
	wait_until(rig_verify(reader, "f", 2, 100) == 0);
	rig_sync(reader);
}

/* Each waits for the other's key, and breaking that cycle needs a target that is gone. */
EngineTest(remote_conflicts, swapped_symlinks_whose_objects_were_deleted_go_away)
{
	struct rig *writer = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_symlink(writer, "one", "a"));
	assert_ok(rig_symlink(writer, "two", "b"));
	rig_sync(writer);
	rig_stop(writer);
	struct rig *rig = start_engine(.bucket = writer->bucket);

	for (const char **key = test_bucket_list(rig->bucket, ""); *key; key++)
		if (!strstr(*key, ".tierfs/"))
			test_bucket_delete(rig->bucket, *key);
	/* A copy begins with a HEAD of its source. */
	int copying = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "HEAD",
	                           .target = ".tierfs-symlink");

	assert_ok(rig_rename(rig, "a", "b", RENAME_EXCHANGE));
	wait_until(proxy_hits(rig->proxy, copying));
	rig_check(rig);
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_text(rig_names(rig, ""), "");
}
