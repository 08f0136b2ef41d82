/* No node can cost another its data. */
#include "cache/node/commit.h"
#include "tests/engine/rig.h"
#include "util/io.h"

#include <inttypes.h>
#include <sqlite3.h>

#define REMOVED ".tierfs/removed/"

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

/* Objects are dated in whole seconds of the real time, which a test cannot advance. */
static void await_later_date(int64_t gap)
{
	int64_t later = clock_wall() + gap;

	wait_until(clock_wall() > later);
}

static void set_mode(struct rig *rig, const char *path, mode_t mode)
{
	struct attributes changed;

	assert_ok(engine_setattr(rig->engine, &as_root, rig_ino(rig, path),
	                         &(struct stat){.st_mode = mode}, CHANGE_MODE, &changed));
}

static mode_t mode_on_a_cold_node(struct test_bucket *bucket, const char *path)
{
	struct stat status;

	assert_ok(rig_stat(start_engine(.bucket = bucket), path, &status));
	return status.st_mode & ALLPERMS;
}

/* The engine must be stopped. */
static void edit_catalog(struct rig *rig, const char *sql)
{
	sqlite3 *catalog;

	assert_ok(sqlite3_open(strf("%s/catalog.db", rig->disk_dir), &catalog));
	assert_ok(sqlite3_exec(catalog, sql, NULL, NULL, NULL));
	assert_that(sqlite3_changes(catalog) > 0);
	assert_ok(sqlite3_close(catalog));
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
	/*
	 * An attempt whose listing has met the outage would go on with a HEAD for each key. A kill
	 * during one would leave the keys in doubt, which costs a HEAD each too.
	 */
	rig_stop(late);
	proxy_heal(late->proxy);
	proxy_clear_log(late->proxy);
	rig_sync(rig_start(late));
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

static int drop_copies(struct rig *rig)
{
	return proxy_inject(rig->proxy, .kind = FAULT_DROP, .header = "x-amz-copy-source");
}

static void replace_after_a_lost_copy(struct rig *late, int drop, const char *key)
{
	wait_until(proxy_hits(late->proxy, drop));
	proxy_inject(late->proxy, .kind = FAULT_DROP);
	assert_ok(rig_unlink(late, key));
	/* A request that is still being retried would land on top of the newer version. */
	rig_kill(late);
	assert_ok(rig_try_start(late));
	test_bucket_put_sample(late->bucket, key, 77, 100);
	proxy_heal(late->proxy);
	rig_sync(late);
	assert_that(test_bucket_has_sample(late->bucket, key, 77, 100));
}

EngineTest(other_nodes, an_unanswered_copy_is_no_licence_to_delete_a_newer_version)
{
	struct rig *late = start_engine(.bucket = test_bucket_create());

	rig_put_many(late, "f", 2, 100);
	rig_sync(late);
	int drop = drop_copies(late);

	set_mode(late, "f0", 0600);
	replace_after_a_lost_copy(late, drop, "f0");
	drop = drop_copies(late);
	assert_ok(rig_rename(late, "f1", "g", 0));
	replace_after_a_lost_copy(late, drop, "g");
}

EngineTest(other_nodes, an_unanswered_copy_of_anothers_object_is_deleted)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, 100);
	struct rig *rig = start_engine(.bucket = bucket);

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .header = "x-amz-copy-source");
	assert_ok(rig_rename(rig, "f", "g", 0));
	wait_until(test_bucket_has(bucket, "g"));
	assert_ok(rig_unlink(rig, "g"));
	rig_sync(rig);
	assert_text(test_bucket_files(bucket), "");
}

EngineTest(other_nodes, a_look_that_has_grown_old_is_repeated)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	rig_put_many(rig, "f", 2, 100);
	rig_sync(rig);
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "HEAD",
	                        .target = KEY("f1"));

	fake_clock_stop();
	assert_ok(rig_unlink(rig, "f0"));
	assert_ok(rig_unlink(rig, "f1"));
	advance_until(SECOND / 4, proxy_hits(rig->proxy, hold));
	test_bucket_put_sample(rig->bucket, "f0", 77, 100);
	fake_clock_advance(3 * SECOND);
	fake_clock_resume();
	proxy_remove(rig->proxy, hold);
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "f0");
}

EngineTest(other_nodes, a_late_rmdir_spares_a_directory_that_was_made_again)
{
	struct rig *late = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(late, "again"));
	assert_ok(rig_mkdir(late, "once"));
	rig_sync(late);
	struct rig *maker = start_engine(.bucket = late->bucket);

	proxy_inject(late->proxy, .kind = FAULT_DROP);
	assert_ok(rig_rmdir(late, "again"));
	assert_ok(rig_rmdir(late, "once"));
	await_later_date(2 * SECOND);
	assert_ok(rig_rmdir(maker, "again"));
	assert_ok(rig_mkdir(maker, "again"));
	rig_sync(maker);
	proxy_heal(late->proxy);
	rig_sync(late);
	rig_refresh(maker);
	assert_text(rig_names(maker, ""), "again");
	assert_text(rig_names(late, ""), "again");
}

EngineTest(other_nodes, a_late_rmdir_leaves_the_files_of_a_private_directory_private)
{
	struct rig *tidier = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(tidier, "used"));
	assert_ok(rig_mkdir(tidier, "unused"));
	set_mode(tidier, "used", 0700);
	set_mode(tidier, "unused", 0700);
	assert_ok(rig_put(tidier, "unused/f", 1, 100));
	rig_sync(tidier);
	proxy_inject(tidier->proxy, .kind = FAULT_DROP);
	assert_ok(rig_rmdir(tidier, "used"));
	assert_ok(rig_unlink(tidier, "unused/f"));
	assert_ok(rig_rmdir(tidier, "unused"));
	test_bucket_put_sample(tidier->bucket, "used/f", 1, 100);
	proxy_heal(tidier->proxy);
	rig_sync(tidier);
	assert_equal(mode_on_a_cold_node(tidier->bucket, "used"), 0700);
	assert_that(!test_bucket_has(tidier->bucket, "unused/"));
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
	rig_download_many(collector, "d/f", 12, 100);
}

EngineTest(other_nodes, gc_spares_keep_objects_in_a_bucket)
{
	collect_beside_keep_files((struct rig_config){.bucket = test_bucket_create()});
}

EngineTest(other_nodes, gc_spares_keep_objects_in_a_folder)
{
	collect_beside_keep_files((struct rig_config){.folder = scratch_folder("remote")});
}

EngineTest(other_nodes, gc_spares_keep_objects_that_were_learnt_before_an_upgrade)
{
	struct rig *collector = start_engine(.bucket = test_bucket_create(), .class = "cache");
	struct rig *writer = start_engine(.bucket = collector->bucket);

	rig_put_many(writer, "f", 12, 100);
	rig_sync(writer);
	rig_refresh(collector);
	rig_download_many(collector, "f", 12, 100);
	rig_stop(collector);
	/* These are the flags that 0.1.0 knows. */
	edit_catalog(collector, strf("UPDATE nodes SET flags = flags & %d", ROW_ORDERED - 1));
	rig_start(collector);
	assert_ok(engine_gc(collector->engine, &as_root, ENGINE_ROOT, &everything,
	                    &(struct report){0}));
	assert_equal(proxy_count(collector->proxy, "POST DELETE", NULL), 0);
	rig_verify_many(collector, "f", 12, 100);
}

EngineTest(other_nodes, a_change_that_expires_unsent_leaves_the_keep_object)
{
	struct rig *writer = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(writer, "f", 1, 100));
	rig_sync(writer);
	struct rig *server = start_engine(.bucket = writer->bucket, .class = "cache",
	                                  .sets = WORDS(". upload=never ttl=1s"));

	assert_ok(rig_put(server, "f", 2, 100));
	advance_until(SECOND, counter_of(server, dropped_files));
	rig_sync(server);
	assert_that(test_bucket_has_sample(writer->bucket, "f", 1, 100));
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

static const char *record_name(const char *dir, int64_t time)
{
	return strf(REMOVED "%s/.%016" PRIx64 "-0000000000000001", dir, (uint64_t)time);
}

EngineTest(other_nodes, a_removal_that_is_dated_by_a_fast_clock_spares_later_blocks)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .class = "cache");

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_put(rig, "d/earlier", 1, 100));
	test_bucket_put_text(rig->bucket, record_name("d", clock_wall() + 3600 * SECOND), "");
	await_later_date(3 * SECOND);
	assert_ok(rig_put(rig, "d/later", 1, 100));
	rig_refresh(rig);
	assert_text(rig_names(rig, "d"), "later");
}

EngineTest(other_nodes, one_record_stands_for_a_tree_that_is_removed_again_and_again)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .class = "cache");

	for (unsigned round = 0; round < 2; round++) {
		assert_ok(rig_mkdir(rig, "d"));
		for (unsigned i = 0; i < 3; i++) {
			assert_ok(rig_mkdir(rig, strf("d/%u", i)));
			assert_ok(rig_rmdir(rig, strf("d/%u", i)));
		}
		assert_ok(rig_rmdir(rig, "d"));
	}
	rig_sync(rig);
	const char *latest = test_bucket_list(rig->bucket, REMOVED)[1];

	rig_refresh(rig);
	const char **left = test_bucket_list(rig->bucket, REMOVED);

	assert_text(left[0], latest);
	assert_that(!left[1], "%s", left[1]);
}

EngineTest(other_nodes, the_record_of_a_parent_keeps_stale_blocks_from_outliving_their_settings)
{
	struct rig *writer = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(writer, "d"));
	assert_ok(rig_mkdir(writer, "d/sub"));
	rig_set(writer, "d/sub", "class=cache upload=never");
	rig_sync(writer);
	assert_ok(rig_put(writer, "d/sub/stale", 1, 100));
	test_bucket_put_text(writer->bucket, record_name("d", clock_wall()), "");
	test_bucket_delete(writer->bucket, ".tierfs/settings/d/sub/.settings");
	rig_refresh(writer);
	assert_that(!rig_has(writer, "d/sub/stale"));
}

EngineTest(other_nodes, settings_that_are_taken_out_on_purpose_stay_out)
{
	struct rig *rig = start_with_keep_directory();

	assert_ok(rig_put(rig, "d/f", 1, 100));
	rig_sync(rig);
	test_bucket_delete(rig->bucket, ".tierfs/settings/d/.settings");
	rig_refresh(rig);
	assert_equal(rig_locate(rig, "d/f").class, CLASS_CACHE);
}

static size_t count_records(const char *folder)
{
	return strlen(succeeds(
	        run_program("find", strf("%s/" REMOVED, folder), "-type", "f", "-printf", "x")));
}

EngineTest(other_nodes, records_of_removals_go_early_if_there_are_thousands)
{
	const char *folder = scratch_folder("remote");
	struct rig *rig = start_engine(.folder = folder, .class = "cache");
	const struct timespec yesterday[] = {{time(NULL) - 86400, 0}, {time(NULL) - 86400, 0}};

	for (unsigned i = 0; i < 2100; i++) {
		const char *path = strf("%s/%s", folder,
		                        record_name(strf("%u", i), yesterday->tv_sec * SECOND));

		assert_ok(io_make_folders(strf("%s/" REMOVED "%u", folder, i), 0755));
		assert_ok(sample_write(path, 0, 0));
		assert_sys(utimensat(AT_FDCWD, path, yesterday, 0));
	}
	rig_refresh(rig);
	assert_equal(count_records(folder), 2000);
}

static uint64_t node_id_of(struct rig *rig)
{
	engine_lock(rig->engine);
	uint64_t id = stored_facts(rig->engine)->node_id;

	engine_unlock(rig->engine);
	return id;
}

/* The note of lifecycle/clones.c reads "ID 0 BOOT ...", where 0 is the former id. Replaces "0 ". */
static void edit_node_note(struct rig *rig, const char *replacement)
{
	edit_catalog(rig, strf("WITH note(text, space) AS (SELECT CAST(value AS TEXT), "
	                       "instr(CAST(value AS TEXT), ' ') FROM notes "
	                       "WHERE CAST(name AS TEXT) = 'node') "
	                       "UPDATE notes SET value = (SELECT CAST(substr(text, 1, space) || "
	                       "'%s' || substr(text, space + 3) AS BLOB) FROM note) "
	                       "WHERE CAST(name AS TEXT) = 'node'",
	                       replacement));
}

EngineTest(other_nodes, after_a_reboot_an_unanswered_upload_is_still_its_own)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .methods = "PUT", .target = KEY("f"));
	assert_ok(rig_put(rig, "f", 1, 100));
	rig_fsync(rig, "f");
	advance_until(SECOND / 4, test_bucket_has(rig->bucket, "f"));
	uint64_t before = node_id_of(rig);

	rig_stop(rig);
	/* The digit goes in front of the boot's number, which makes it that of another boot. */
	edit_node_note(rig, "0 1");
	assert_that(node_id_of(rig_start(rig)) != before);
	assert_ok(rig_unlink(rig, "f"));
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "");
}

EngineTest(other_nodes, an_image_does_not_take_its_running_original_for_its_former_self)
{
	struct rig *original = start_engine(.bucket = test_bucket_create());
	struct rig *image = start_engine(.bucket = original->bucket);

	rig_stop(image);
	edit_node_note(image, strf("%" PRIx64 " ", node_id_of(original)));
	rig_start(image);
	await_later_date(4 * SECOND);
	assert_ok(rig_put(original, "greeting", 1, 100));
	rig_sync(original);
	wait_until(rig_has(image, "greeting"));
	int drop = proxy_inject(image->proxy, .kind = FAULT_DROP, .target = KEY("f"));

	assert_ok(rig_put(image, "f", 1, 100));
	wait_until(proxy_hits(image->proxy, drop));
	assert_ok(rig_unlink(image, "f"));
	/* The deletion looks at the key only once the upload has made its last attempt. */
	wait_until(proxy_count(image->proxy, "HEAD", KEY("f")));
	assert_ok(rig_put(original, "f", 2, 100));
	rig_sync(original);
	proxy_heal(image->proxy);
	rig_sync(image);
	assert_that(test_bucket_has_sample(image->bucket, "f", 2, 100));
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
