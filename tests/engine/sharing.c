/* The index of the bucket, and several nodes that share one bucket. */
#include "tests/engine/rig.h"

#include "cache/feed/feed.h"
#include "cache/index/index.h"

#define LISTING "list-type=2"
#define EMPTY_PAGE "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"

static struct rig *unstarted(struct test_bucket *bucket, const char *class)
{
	return rig_create(&(struct rig_config){.bucket = bucket, .class = class});
}

EngineTest(index, lookups_and_misses_cost_no_request)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_text(bucket, "d/there", "x");
	struct rig *rig = start_engine(.bucket = bucket);

	proxy_clear_log(rig->proxy);
	for (unsigned i = 0; i < 100; i++)
		assert_that(!rig_has(rig, strf("d/absent%u", i)));
	assert_text(rig_names(rig, "d"), "there");
	assert_equal(rig_requests(rig, "GET HEAD"), 0);
}

EngineTest(index, before_the_first_listing_keep_asks_and_readdir_waits)
{
	struct rig *rig = unstarted(test_bucket_create(), "keep");
	struct dir_entry entries[4];
	size_t count = COUNT_OF(entries);

	test_bucket_put_sample(rig->bucket, "d/f", 1, 100);
	test_bucket_put_sample(rig->bucket, "other", 2, 100);
	/* The feed is answered, or the remote would soon count as failing and not be asked. */
	int feed = proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = "%2Ffeed", .status = 200,
	                        .body = EMPTY_PAGE);

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = "%2Frenames", .status = 200,
	             .body = EMPTY_PAGE);
	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .target = LISTING, .except = "max-keys=1&");
	assert_ok(rig_try_start(rig));
	wait_until(proxy_hits(rig->proxy, feed));
	assert_ok(rig_verify(rig, "d/f", 1, 100));
	assert_that(!rig_has(rig, "absent"));
	assert_that(engine_readdir(rig->engine, within(SECOND / 2), ENGINE_ROOT, "", entries,
	                           &count) != 0);
	proxy_heal(rig->proxy);
	assert_text(rig_names(rig, ""), "d other");
}

EngineTest(index, a_remote_that_is_down_at_the_start_leaves_cache_usable)
{
	struct rig *rig = unstarted(test_bucket_create(), "cache");

	test_bucket_put_sample(rig->bucket, "there", 1, 100);
	proxy_inject(rig->proxy, .kind = FAULT_DROP);
	assert_ok(rig_try_start(rig));
	assert_that(!rig_has(rig, "there"));
	rig_put_many(rig, "f", 2, 100);
	proxy_heal(rig->proxy);
	wait_until(gauge_of(rig, indexed));
	assert_text(rig_names(rig, ""), "f0 f1 there");
}

EngineTest(index, a_refresh_finds_what_other_tools_did)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(rig, "d"));
	rig_put_many(rig, "d/f", 3, 100);
	rig_sync(rig);
	uint64_t same = rig_ino(rig, "d/f0"), replaced = rig_ino(rig, "d/f1");

	test_bucket_put_sample(rig->bucket, "d/f1", 7, 100);
	test_bucket_delete(rig->bucket, "d/f2");
	test_bucket_put_sample(rig->bucket, "d/new/f", 8, 100);
	rig_refresh(rig);
	assert_text(rig_names(rig, "d"), "f0 f1 new");
	assert_equal(rig_ino(rig, "d/f0"), same);
	assert_that(rig_ino(rig, "d/f1") != replaced);
	assert_ok(rig_verify(rig, "d/f1", 7, 100));
	test_bucket_delete(rig->bucket, "d/new/f");
	rig_refresh(rig);
	assert_text(rig_names(rig, "d"), "f0 f1");
}

EngineTest(index, a_refresh_covers_a_key_whose_last_write_is_in_doubt)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .methods = "PUT", .target = KEY("f"),
	             .times = 1);
	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	test_bucket_put_sample(rig->bucket, "f", 2, 100);
	rig_refresh(rig);
	assert_ok(rig_verify(rig, "f", 2, 100));
}

EngineTest(index, listings_repeat_by_themselves)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(), .refresh = SECOND);

	test_bucket_put_text(rig->bucket, "f", "x");
	wait_until(rig_has(rig, "f"));
}

EngineTest(index, unsent_changes_beat_a_listing)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	rig_put_many(rig, "f", 2, 100);
	rig_sync(rig);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = WRITE_METHODS, .status = 400,
	             .body = S3_ERROR("InvalidRequest"));
	assert_ok(rig_unlink(rig, "f0"));
	assert_ok(rig_put(rig, "f1", 7, 200));
	assert_ok(rig_put(rig, "new", 8, 100));
	test_bucket_put_sample(rig->bucket, "f1", 9, 300);
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "f1 new");
	assert_ok(rig_verify(rig, "f1", 7, 200));
}

static int refresh_all(struct rig *rig)
{
	return engine_refresh(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &(struct report){0});
}

/* Returns once the server has answered. The proxy holds that answer back until it is healed. */
static struct background *start_stale_listing(struct rig *rig)
{
	struct proxy_request request;
	bool answered = false;

	proxy_clear_log(rig->proxy);
	int stall = proxy_inject(rig->proxy, .kind = FAULT_STALL, .target = LISTING,
	                         .except = ".tierfs", .times = 1);
	struct background *listing = background_start(refresh_all, rig);

	wait_until(proxy_hits(rig->proxy, stall));
	for (size_t i = 0; !answered && proxy_logged(rig->proxy, i, &request); i++) {
		answered = !strstr(request.target, ".tierfs");
		wait_until(proxy_logged(rig->proxy, i, &request) && request.status);
	}
	return listing;
}

EngineTest(index, a_stale_marker_does_not_bring_a_directory_back)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_text(bucket, "d/f", "x");
	struct rig *rig = start_engine(.bucket = bucket);

	test_bucket_put_text(bucket, "d/", "");
	struct background *listing = start_stale_listing(rig);

	test_bucket_delete(bucket, "d/");
	assert_ok(rig_rename(rig, "d", "e", 0));
	rig_sync(rig);
	proxy_heal(rig->proxy);
	assert_ok(background_result(listing));
	assert_text(rig_names(rig, ""), "e");
}

EngineTest(index, a_stale_listing_undoes_nothing)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	rig_put_many(rig, "f", 2, 100);
	rig_sync(rig);
	struct background *listing = start_stale_listing(rig);

	assert_ok(rig_unlink(rig, "f0"));
	assert_ok(rig_put(rig, "f1", 7, 200));
	assert_ok(rig_put(rig, "new", 8, 100));
	rig_sync(rig);
	proxy_heal(rig->proxy);
	assert_ok(background_result(listing));
	assert_text(rig_names(rig, ""), "f1 new");
	assert_ok(rig_verify(rig, "f1", 7, 200));
}

EngineTest(index, a_listing_that_fails_deletes_nothing)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	rig_put_many(rig, "f", 2, 100);
	rig_sync(rig);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = LISTING, .status = 200,
	             .body = "<ListBucketResult><Contents><Key>kv/f0</Ke");
	assert_that(engine_refresh(rig->engine, within(SECOND), ENGINE_ROOT, &(struct report){0}));
	assert_text(rig_names(rig, ""), "f0 f1");
}

EngineTest(index, another_remote_does_not_take_the_files_away)
{
	struct rig *rig = start_engine(.folder = scratch_folder("first"));

	rig_put_many(rig, "f", 2, 100);
	rig_sync(rig);
	rig_stop(rig);
	rig->config.folder = scratch_folder("second");
	assert_that(rig_try_start(rig) != 0);
	assert_contains(rig->problem.text, "first");
	rig->config.folder = scratch_path("first");
	rig_verify_many(rig_start(rig), "f", 2, 100);
}

EngineTest(index, a_remote_added_later_gets_the_files)
{
	struct rig *rig = start_engine(0);

	rig_put_many(rig, "f", 2, 100);
	rig_stop(rig);
	rig->config.folder = scratch_folder("remote");
	rig_sync(rig_start(rig));
	assert_ok(sample_verify(scratch_path("remote/f1"), 1, 100));
}

EngineTest(index, keys_that_are_no_paths_are_passed_over)
{
	struct test_bucket *bucket = test_bucket_create_on("garage");
	static const char *const keys[] = {"a", "a/b", "c//d", "c/./e", "../f", "g/"};

	for (size_t i = 0; i < COUNT_OF(keys); i++)
		test_bucket_put_text(bucket, keys[i], i == 5 ? "" : "x");
	test_bucket_put_text(bucket, strf("%0300d", 0), "x");
	struct rig *rig = start_engine(.bucket = bucket);

	rig_refresh(rig);
	rig_sync(rig);
	assert_text(rig_names(rig, ""), "a g");
	assert_text(rig_names(rig, "a"), "b");
	assert_equal(rig_requests(rig, WRITE_METHODS), 0);
}

EngineTest(nodes, hear_of_each_others_changes_without_a_listing)
{
	struct rig *a = start_engine(.bucket = test_bucket_create(), .refresh = 3600 * SECOND);
	struct rig *b = start_engine(.bucket = a->bucket, .refresh = 3600 * SECOND);

	assert_ok(rig_mkdir(a, "d"));
	rig_put_many(a, "d/f", 2, 100);
	rig_sync(a);
	wait_until(rig_has(b, "d/f0") && rig_has(b, "d/f1"));
	struct handle *reader = rig_opened(b, "d/f0", O_RDONLY);

	assert_ok(rig_put(a, "d/f0", 7, 200));
	assert_ok(rig_unlink(a, "d/f1"));
	rig_sync(a);
	wait_until(rig_verify(b, "d/f0", 7, 200) == 0 && !rig_has(b, "d/f1"));
	assert_ok(rig_verify_at(reader, 0, 0, 100));
	engine_close(reader);
	assert_equal(counter_of(b, listings), 1);
	assert_text(rig_names(b, ""), "d");
}

EngineTest(nodes, a_newcomer_believes_its_listing_over_older_feed_entries)
{
	struct rig *old = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(old, "deleted", 1, 100));
	rig_sync(old);
	test_bucket_delete(old->bucket, "deleted");
	struct rig *new = start_engine(.bucket = old->bucket);

	assert_ok(rig_put(old, "later", 2, 100));
	rig_sync(old);
	wait_until(rig_has(new, "later"));
	assert_text(rig_names(new, ""), "later");
}

EngineTest(nodes, agree_on_the_last_writer)
{
	struct rig *a = start_engine(.bucket = test_bucket_create(), .refresh = 3600 * SECOND);
	struct rig *b = start_engine(.bucket = a->bucket, .refresh = 3600 * SECOND);
	int hold = proxy_inject(b->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = KEY("f"));

	assert_ok(rig_put(a, "f", 1, 100));
	assert_ok(rig_put(b, "f", 2, 100));
	rig_sync(a);
	proxy_remove(b->proxy, hold);
	rig_sync(b);
	assert_ok(rig_put(a, "after", 3, 1));
	rig_sync(a);
	wait_until(rig_verify(a, "f", 2, 100) == 0 && rig_has(b, "after"));
	assert_ok(rig_verify(b, "f", 2, 100));
}

EngineTest(nodes, a_replacement_has_the_settings_links_and_empty_directories)
{
	struct rig *old = start_engine(.bucket = test_bucket_create());
	struct settings settings;
	char target[PATH_MAX];

	assert_ok(rig_mkdir(old, "kv"));
	assert_ok(rig_mkdir(old, "empty"));
	assert_ok(rig_symlink(old, "empty/../kv", "link"));
	rig_set(old, "kv", "class=cache ttl=1h");
	rig_sync(old);
	assert_that(test_bucket_has(old->bucket, "empty/"));
	assert_that(test_bucket_has(old->bucket, "link.tierfs-symlink"));
	struct rig *new = start_engine(.bucket = old->bucket);

	assert_text(rig_names(new, ""), "empty kv link");
	assert_ok(engine_readlink(new->engine, &as_root, rig_ino(new, "link"), target));
	assert_text(target, "empty/../kv");
	assert_ok(engine_settings(new->engine, rig_ino(new, "kv"), &settings));
	assert_that(settings.class == CLASS_CACHE && settings.ttl == 3600 * SECOND);
	assert_ok(rig_rmdir(new, "empty"));
	assert_ok(rig_rename(new, "link", "moved", 0));
	rig_sync(new);
	wait_until(strcmp(rig_names(old, ""), "kv moved") == 0);
}

/* Starts a node whose listing of the settings hangs. `empty` and `full` are of class cache. */
static struct rig *newcomer_without_settings(void)
{
	struct rig *rig = unstarted(test_bucket_create(), NULL);
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .target = "settings", .times = 1);

	test_bucket_put_text(rig->bucket, ".tierfs/settings/empty/.settings", "class=cache");
	test_bucket_put_text(rig->bucket, ".tierfs/settings/full/.settings", "class=cache");
	test_bucket_put_text(rig->bucket, "full/f", "x");
	assert_ok(rig_try_start(rig));
	wait_until(proxy_hits(rig->proxy, hold));
	return rig;
}

static void expect_cache_directories(struct rig *rig)
{
	struct settings settings;

	for (const char *const *dir = WORDS("empty", "full"); *dir; dir++) {
		uint64_t ino = rig_ino(rig, *dir);

		assert_ok(engine_settings(rig->engine, ino, &settings));
		assert_that(settings.given & 1U << SETTING_CLASS);
		/* A directory that has files holds its old class until a walk has seen them. */
		wait_until(!engine_settings(rig->engine, ino, &settings) &&
		           settings.class == CLASS_CACHE);
	}
}

EngineTest(nodes, a_readdir_that_is_ahead_of_the_settings_lists_them)
{
	struct rig *rig = newcomer_without_settings();

	assert_text(rig_names(rig, ""), "empty full");
	expect_cache_directories(rig);
}

EngineTest(nodes, a_lookup_that_is_ahead_of_the_settings_asks_for_them)
{
	expect_cache_directories(newcomer_without_settings());
}

EngineTest(nodes, a_set_that_is_ahead_of_the_settings_adds_to_them)
{
	struct rig *rig = newcomer_without_settings();
	struct settings settings;

	test_bucket_put_text(rig->bucket, ".tierfs/settings/.settings", "class=cache");
	rig_set(rig, "", "ttl=1h");
	assert_ok(engine_settings(rig->engine, ENGINE_ROOT, &settings));
	assert_equal(settings.class, CLASS_CACHE);
	assert_equal(settings.ttl, 3600 * SECOND);
}

EngineTest(nodes, one_that_is_read_only_never_writes_to_the_bucket)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, 100);
	struct rig *rig = start_engine(.bucket = bucket, .read_only = true,
	                               .sets = WORDS("scratch class=local"));

	assert_ok(rig_verify(rig, "f", 1, 100));
	assert_error(rig_unlink(rig, "f"), EROFS);
	assert_error(rig_put(rig, "f", 2, 100), EROFS);
	assert_ok(rig_put(rig, "scratch/f", 2, 100));
	rig_sync(rig);
	rig_stop(rig);
	assert_equal(proxy_count(rig->proxy, WRITE_METHODS, NULL), 0);
}

EngineTest(gc, deletes_the_oldest_cache_objects_and_no_others)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create(),
	                               .sets = WORDS("kv class=cache", "kv/ckpt class=keep"));
	struct gc_request request = {.older_than = -1, .max_size = 250, .dry_run = true};
	struct report report = {0};

	assert_ok(rig_put(rig, "kv/ckpt/f", 1, 100));
	rig_put_many(rig, "kv/old", 2, 100);
	rig_sync(rig);
	/* The server dates objects in whole seconds, by a clock that the test cannot advance. */
	let_pass(1100 * MILLISECOND);
	rig_put_many(rig, "kv/new", 2, 100);
	rig_sync(rig);
	assert_that(engine_gc(rig->engine, &as_root, rig_ino(rig, "kv/ckpt"), &request, &report));
	assert_ok(engine_gc(rig->engine, &as_root, rig_ino(rig, "kv"), &request, &report));
	assert_that(report.tally.files == 2 && report.tally.bytes == 200);
	assert_that(test_bucket_has(rig->bucket, "kv/old0"));
	request.dry_run = false;
	assert_ok(engine_gc(rig->engine, &as_root, rig_ino(rig, "kv"), &request,
	                    &(struct report){0}));
	assert_text(test_bucket_files(rig->bucket), "kv/ckpt/f kv/new0 kv/new1");
	request = (struct gc_request){.older_than = 3600 * SECOND, .max_size = UINT64_MAX};
	assert_ok(engine_gc(rig->engine, &as_root, rig_ino(rig, "kv"), &request,
	                    &(struct report){0}));
	assert_text(test_bucket_files(rig->bucket), "kv/ckpt/f kv/new0 kv/new1");
}

static int refresh(struct rig *rig)
{
	rig_refresh(rig);
	return 0;
}

EngineTest(sharing, a_refresh_takes_in_a_deletion_that_the_feed_is_still_checking)
{
	struct rig *remover = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(remover, "gone", 1, 100));
	rig_sync(remover);
	struct rig *rig = start_engine(.bucket = remover->bucket);

	assert_ok(rig_verify(rig, "gone", 1, 100));
	int listing =
	        proxy_inject(rig->proxy, .kind = FAULT_HOLD, .target = LISTING, .except = "tierfs");
	int check = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "HEAD",
	                         .target = KEY("gone"), .times = 1);
	struct background *call = background_start(refresh, rig);

	wait_until(proxy_hits(rig->proxy, listing));
	assert_ok(rig_unlink(remover, "gone"));
	rig_sync(remover);
	wait_until(proxy_hits(rig->proxy, check));
	proxy_remove(rig->proxy, listing);
	assert_ok(background_result(call));
	assert_text(rig_names(rig, ""), "");
	proxy_heal(rig->proxy);
}

/* MinIO keeps each object in a folder, which it lists while the object is being made or deleted. */
EngineTest(index, a_file_that_is_being_deleted_does_not_come_back_as_a_directory)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	int deletion = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "POST DELETE");

	assert_ok(rig_unlink(rig, "f"));
	wait_until(proxy_hits(rig->proxy, deletion));
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = LISTING, .except = "tierfs",
	             .status = 200,
	             .body = "<ListBucketResult><IsTruncated>false</IsTruncated><CommonPrefixes>"
	                     "<Prefix>kv/f/</Prefix></CommonPrefixes></ListBucketResult>");
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "");
	proxy_heal(rig->proxy);
}

/* Settings take the place of a directory's marker, and this node is slow to check them. */
EngineTest(sharing, an_empty_directory_stays_while_another_node_gives_it_settings)
{
	struct test_bucket *bucket = test_bucket_create();
	const struct feed_change settings = {".tierfs/settings/d/.settings",
	                                     &(struct remote_object){.etag = "old"}};

	test_bucket_put_text(bucket, "d/", "");
	struct rig *rig = start_engine(.bucket = bucket, .refresh = 3600 * SECOND);
	uint64_t changes = counter_of(rig, remote_changes);
	int check =
	        proxy_inject(rig->proxy, .kind = FAULT_HOLD, .target = "d/.settings", .times = 1);

	test_bucket_put_text(bucket, settings.key, "class=local\n");
	test_bucket_delete(bucket, "d/");
	index_take_changes(rig->engine, 1, 0, &settings, 1);
	wait_until(proxy_hits(rig->proxy, check));
	index_take_changes(rig->engine, 1, 0, &(struct feed_change){"d/", NULL}, 1);
	wait_until(counter_of(rig, remote_changes) > changes);
	assert_text(rig_names(rig, ""), "d");
	proxy_heal(rig->proxy);
}
