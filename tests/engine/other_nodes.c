/* No node can cost another its data. */
#include "tests/engine/rig.h"

static const struct gc_request everything = {.older_than = -1, .max_size = 0};

static void hold_back_uploads(struct rig *rig)
{
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = 503, .body = S3_ERROR("SlowDown"),
	             .methods = "PUT", .except = ".tierfs");
}

/* Starts a node whose root is `cache`, with a directory d that is `keep` for every node. */
static struct rig *start_with_keep_directory(void)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .class = "cache");

	assert_ok(rig_mkdir(rig, "d"));
	rig_set(rig, "d", "class=keep");
	rig_sync(rig);
	return rig;
}

static void delete_late(const char *server, unsigned count)
{
	struct rig *late = start_engine(.bucket = test_bucket_create_on(server));

	rig_put_many(late, "f", count, 100);
	rig_sync(late);
	struct rig *writer = start_engine(.bucket = late->bucket);

	proxy_inject(late->proxy, .kind = FAULT_DROP);
	for (unsigned i = 0; i < count; i++)
		assert_ok(rig_unlink(late, strf("f%u", i)));
	assert_ok(rig_put(writer, "f0", 77, 100));
	rig_sync(writer);
	proxy_heal(late->proxy);
	rig_sync(late);
	assert_text(test_bucket_files(late->bucket), "f0");
	assert_ok(rig_verify(late, "f0", 77, 100));
	assert_that(proxy_count(late->proxy, "HEAD", KEY("f")) < 20);
}

EngineTest(other_nodes, a_late_deletion_spares_a_newer_version)
{
	delete_late("minio", 1);
}

EngineTest(other_nodes, a_batch_of_deletions_is_checked_by_a_listing)
{
	delete_late("minio", 40);
}

EngineTest(other_nodes, a_deletion_that_the_server_refuses_as_stale_is_looked_at_again)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	int refusal =
	        proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = 412, .methods = "DELETE",
	                     .header = "if-match", .body = S3_ERROR("PreconditionFailed"));

	assert_ok(rig_unlink(rig, "f"));
	wait_until(proxy_hits(rig->proxy, refusal));
	test_bucket_put_sample(rig->bucket, "f", 2, 100);
	rig_sync(rig);
	assert_ok(rig_verify(rig, "f", 2, 100));
}

static void collect_beside_keep_files(struct rig_config config)
{
	struct report report = {0};

	config.class = "cache";
	config.sets = WORDS("d class=keep");
	struct rig *writer = rig_start(rig_create(&config));

	rig_put_many(writer, "d/f", 12, 100);
	rig_put_many(writer, "block", 12, 100);
	rig_sync(writer);
	rig_stop(writer);
	config.sets = NULL;
	struct rig *collector = rig_start(rig_create(&config));

	assert_ok(engine_gc(collector->engine, &as_root, ENGINE_ROOT, &everything, &report));
	assert_equal(report.tally.files, 12);
	assert_text(rig_names(collector, ""), "d");
	rig_verify_many(collector, "d/f", 12, 100);
}

EngineTest(other_nodes, gc_spares_keep_objects_in_a_bucket)
{
	collect_beside_keep_files((struct rig_config){.bucket = test_bucket_create()});
}

EngineTest(other_nodes, gc_spares_keep_objects_in_a_folder)
{
	collect_beside_keep_files((struct rig_config){.folder = scratch_folder("remote")});
}

EngineTest(other_nodes, settings_go_back_while_unsent_files_rely_on_them)
{
	struct rig *writer = start_with_keep_directory();
	struct rig *tidier = start_engine(.bucket = writer->bucket, .class = "cache");

	hold_back_uploads(writer);
	assert_ok(rig_put(writer, "d/f", 1, 100));
	assert_ok(rig_rmdir(tidier, "d"));
	rig_sync(tidier);
	rig_refresh(writer);
	assert_equal(rig_locate(writer, "d").class, CLASS_KEEP);
	proxy_heal(writer->proxy);
	rig_sync(writer);
	rig_refresh(tidier);
	assert_equal(rig_locate(tidier, "d/f").class, CLASS_KEEP);
}

EngineTest(other_nodes, a_late_rmdir_spares_settings_that_files_rely_on)
{
	struct rig *tidier = start_with_keep_directory();

	proxy_inject(tidier->proxy, .kind = FAULT_DROP);
	assert_ok(rig_rmdir(tidier, "d"));
	test_bucket_put_sample(tidier->bucket, "d/f", 1, 100);
	proxy_heal(tidier->proxy);
	rig_sync(tidier);
	assert_that(test_bucket_has(tidier->bucket, ".tierfs/settings/d/.settings"));
}

EngineTest(other_nodes, a_class_that_is_set_elsewhere_does_not_weaken_unsent_files)
{
	struct rig *writer = start_with_keep_directory();
	struct rig *other = start_engine(.bucket = writer->bucket, .class = "cache");

	hold_back_uploads(writer);
	assert_ok(rig_put(writer, "d/tmp", 1, 100));
	rig_set(other, "d", "class=cache");
	rig_sync(other);
	wait_until(rig_locate(writer, "d").class == CLASS_CACHE);
	assert_ok(rig_rename(writer, "d/tmp", "d/f", 0));
	rig_kill(writer);
	assert_ok(rig_try_start(writer));
	assert_equal(rig_locate(writer, "d/f").class, CLASS_KEEP);
	proxy_heal(writer->proxy);
	rig_sync(writer);
	assert_equal(rig_locate(writer, "d/f").class, CLASS_CACHE);
}

EngineTest(other_nodes, removing_a_cache_directory_drops_earlier_blocks_everywhere)
{
	struct rig *writer = start_engine(.bucket = test_bucket_create(), .class = "cache");

	assert_ok(rig_mkdir(writer, "d"));
	assert_ok(rig_put(writer, "d/sent", 1, 100));
	rig_sync(writer);
	struct rig *remover = start_engine(.bucket = writer->bucket, .class = "cache");

	hold_back_uploads(writer);
	assert_ok(rig_put(writer, "d/waiting", 2, 100));
	rig_stop(writer);
	assert_ok(rig_unlink(remover, "d/sent"));
	assert_ok(rig_rmdir(remover, "d"));
	assert_ok(rig_mkdir(remover, "d"));
	assert_ok(rig_put(remover, "d/later", 3, 100));
	rig_sync(remover);
	rig_start(writer);
	proxy_heal(writer->proxy);
	rig_sync(writer);
	assert_text(rig_names(writer, "d"), "later");
	assert_text(test_bucket_files(writer->bucket), "d/later");
}

EngineTest(other_nodes, a_clone_leaves_its_original_the_memory_tier_and_hears_its_feed)
{
	const struct rig_config config = {.bucket = test_bucket_create(),
	                                  .refresh = 3600 * SECOND,
	                                  .memory_parent = "/dev/shm"};
	struct rig *original = rig_start(rig_create(&config)), *clone = rig_create(&config);

	fake_clock_stop();
	assert_ok(rig_put(original, "unsaved", 1, 100));
	rig_kill(original);
	fake_clock_resume();
	succeeds(run_program("cp", "-a", original->disk_dir, clone->disk_dir));
	rig_start(clone);
	rig_start(original);
	assert_ok(rig_verify(original, "unsaved", 1, 100));
	rig_sync(original);
	wait_until(rig_has(clone, "unsaved"));
}

EngineTest(other_nodes, a_folder_that_is_moved_after_a_crash_keeps_its_unsaved_files)
{
	const struct rig_config config = {.memory_parent = "/dev/shm"};
	struct rig *before = rig_start(rig_create(&config)), *after = rig_create(&config);

	fake_clock_stop();
	assert_ok(rig_put(before, "unsaved", 1, 100));
	rig_kill(before);
	fake_clock_resume();
	succeeds(run_program("cp", "-a", before->disk_dir, after->disk_dir));
	remove_tree(before->disk_dir);
	assert_ok(rig_verify(rig_start(after), "unsaved", 1, 100));
}
