/* How long a directory lasts, here and in the bucket. */
#include "tests/engine/rig.h"

EngineTest(directories, that_are_empty_keep_their_markers_through_a_rename)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_mkdir(rig, "a/empty"));
	rig_sync(rig);
	assert_ok(rig_rename(rig, "a", "b", 0));
	rig_sync(rig);
	assert_that(test_bucket_has(rig->bucket, "b/empty/"));
	assert_that(!test_bucket_list(rig->bucket, "a")[0]);
}

EngineTest(directories, that_others_removed_are_not_put_back)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_put(rig, "d/f", 1, 100));
	rig_sync(rig);
	assert_ok(rig_mkdir(rig, "top"));
	assert_ok(rig_rename(rig, "d", "top/d", 0));
	rig_sync(rig);
	for (const char **key = test_bucket_list(rig->bucket, "top"); *key; key++)
		test_bucket_delete(rig->bucket, *key);
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "");
}

EngineTest(directories, of_a_cache_in_use_outlast_their_objects)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "listed/f", 1, 100);
	test_bucket_put_sample(bucket, "unused/f", 1, 100);
	struct rig *rig = start_engine(.bucket = bucket, .class = "cache");

	assert_ok(rig_mkdir(rig, "made"));
	assert_ok(rig_put(rig, "made/f", 2, 100));
	rig_sync(rig);
	test_bucket_delete(bucket, "listed/f");
	assert_error(rig_verify(rig, "listed/f", 1, 100), ENOENT);
	assert_ok(rig_put(rig, "listed/f", 1, 100));
	rig_sync(rig);
	for (const char *const *dir = WORDS("listed", "made", "unused"); *dir; dir++)
		test_bucket_delete(bucket, strf("%s/f", *dir));
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "listed made");
}

EngineTest(directories, get_their_markers_before_their_last_objects_go)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_put(rig, "d/f", 1, 100));
	rig_sync(rig);
	int hold =
	        proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = KEY("d/"));

	assert_ok(rig_unlink(rig, "d/f"));
	wait_until(proxy_hits(rig->proxy, hold));
	fake_clock_run_for(SECOND);
	assert_equal(rig_requests(rig, "POST DELETE"), 0);
	assert_that(test_bucket_has(rig->bucket, "d/f"));
	proxy_remove(rig->proxy, hold);
	rig_sync(rig);
	assert_that(test_bucket_has(rig->bucket, "d/") && !test_bucket_has(rig->bucket, "d/f"));
}

/* A file:// remote lists an empty directory as a marker, even one that an upload just made. */
EngineTest(directories, outlast_a_marker_that_goes_with_their_last_object)
{
	scratch_folder("remote/d");
	struct rig *rig = start_engine(.folder = scratch_path("remote"));

	assert_ok(rig_put(rig, "d/f", 1, 100));
	rig_sync(rig);
	assert_ok(rig_unlink(rig, "d/f"));
	rig_sync(rig);
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "d");
	assert_that(path_exists(scratch_path("remote/d")));
}

EngineTest(directories, that_are_new_do_not_rely_on_a_marker_that_was_only_listed)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .status = 403);
	assert_ok(rig_mkdir(rig, "d"));
	test_bucket_put_text(rig->bucket, "d/", "");
	rig_refresh(rig);
	test_bucket_delete(rig->bucket, "d/");
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "d");
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_that(test_bucket_has(rig->bucket, "d/"));
}

EngineTest(directories, that_are_being_deleted_are_not_brought_back_by_a_marker)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	test_bucket_put_text(rig->bucket, "d/f", "x");
	rig_refresh(rig);
	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST DELETE");
	assert_ok(rig_rename(rig, "d", "e", 0));
	test_bucket_put_text(rig->bucket, "d/", "");
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "e");
}

EngineTest(directories, that_a_power_loss_empties_get_a_marker)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_put(rig, "d/old", 1, 100));
	rig_sync(rig);
	rig_opened(rig, "d/unsaved", O_WRONLY | O_CREAT);
	assert_ok(rig_unlink(rig, "d/old"));
	rig_cut_power(rig);
	rig_start(rig);
	rig_sync(rig);
	assert_that(test_bucket_list(rig->bucket, "d/")[0]);
}

EngineTest(directories, give_way_to_a_file_only_once_their_last_object_is_gone)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	struct report report = {0};

	assert_ok(rig_mkdir(rig, "d"));
	rig_put_many(rig, "d/f", 80, 10);
	assert_ok(rig_put(rig, "d/z", 1, 10));
	rig_sync(rig);
	/* These deletions go unanswered, so their keys stay in the catalog, ahead of d/z. */
	int lost = proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .methods = "POST DELETE",
	                        .except = ".tierfs");

	for (unsigned i = 0; i < 80; i++)
		assert_ok(rig_unlink(rig, strf("d/f%u", i)));
	wait_until(proxy_hits(rig->proxy, lost));
	proxy_remove(rig->proxy, lost);
	rig_sync(rig);

	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST DELETE",
	                        .except = ".tierfs");

	assert_ok(rig_unlink(rig, "d/z"));
	assert_ok(rig_rmdir(rig, "d"));
	assert_ok(rig_put(rig, "d", 2, 10));
	proxy_clear_log(rig->proxy);
	assert_that(engine_sync(rig->engine, within(SECOND), ENGINE_ROOT, &report));
	assert_equal(rig_requests(rig, "PUT"), 0);
	proxy_remove(rig->proxy, hold);
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "d");
}

EngineTest(directories, that_hold_only_open_files_show_elsewhere)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_text(bucket, "emptied/f", "x");
	test_bucket_put_text(bucket, "left/f", "x");
	struct rig *rig = start_engine(.bucket = bucket);

	assert_ok(rig_mkdir(rig, "new"));
	struct handle *logs[] = {rig_opened(rig, "new/log", O_WRONLY | O_CREAT),
	                         rig_opened(rig, "emptied/log", O_WRONLY | O_CREAT),
	                         rig_opened(rig, "left/log", O_WRONLY | O_CREAT)};

	assert_ok(rig_unlink(rig, "emptied/f"));
	assert_ok(rig_rename(rig, "left/f", "f", 0));
	rig_sync(rig);
	assert_text(rig_names(start_engine(.bucket = bucket), ""), "emptied f left new");
	for (size_t i = 0; i < COUNT_OF(logs); i++)
		assert_ok(rig_close(logs[i]));
}
