/* `cache` files that members read from each other. */
#include "cache/node/node.h"
#include "tests/engine/members.h"

#define BLOCK (300 * KIB)

static struct rig *start_cache(void)
{
	return start_member(.class = "cache");
}

/* Its uploads wait until the test heals its proxy. */
static struct rig *start_held_back(struct test_bucket *bucket)
{
	struct rig *rig = start_member(.bucket = bucket, .class = "cache");

	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .except = ".tierfs");
	return rig;
}

static void set_access(struct rig *rig, const char *path, mode_t mode, uid_t uid)
{
	struct attributes changed;

	assert_ok(engine_setattr(rig->engine, &as_root, rig_ino(rig, path),
	                         &(struct stat){.st_mode = mode, .st_uid = uid},
	                         CHANGE_MODE | CHANGE_UID, &changed));
}

static const char *access_of(struct rig *rig, const char *path)
{
	struct stat status;

	assert_ok(rig_stat(rig, path, &status));
	return strf("%o %u", status.st_mode & ALLPERMS, status.st_uid);
}

EngineTest(peer_blocks, are_read_from_memory_and_disk_however_they_were_written)
{
	struct rig *a = start_cache(), *b = start_cache();

	assert_that(!rig_has(b, "plain"));
	assert_ok(rig_mkdir(a, "d"));
	assert_ok(rig_mkdir(a, "d/e"));
	assert_ok(rig_put(a, "plain", 1, 1000));
	assert_ok(rig_put(a, "empty", 0, 0));
	assert_ok(rig_put(a, "d/e/temporary", 2, BLOCK));
	assert_ok(rig_rename(a, "d/e/temporary", "d/e/renamed", 0));
	put_without_lookup(a, "put", 3, BLOCK);
	assert_ok(rig_put(a, "cold", 4, 9 * MIB + 1));
	assert_ok(rig_put(a, "sparse", 5, 1000));
	assert_ok(rig_truncate(a, "sparse", 5 * MIB));
	await_announcements(a);
	rig_evict(a, "cold", TIER_DISK);

	assert_ok(verify_shared(b, "plain", 1, 1000));
	assert_ok(verify_shared(b, "empty", 0, 0));
	assert_ok(verify_shared(b, "d/e/renamed", 2, BLOCK));
	assert_that(!rig_has(b, "d/e/temporary"));
	assert_ok(verify_shared(b, "put", 3, BLOCK));
	assert_ok(verify_shared(b, "cold", 4, 9 * MIB + 1));
	struct handle *sparse;

	wait_until(rig_open(b, "sparse", O_RDONLY, &sparse) == 0);
	assert_ok(rig_verify_at(sparse, 5, 0, 1000));
	assert_that(reads_as_zeros(sparse, 1000, MIB) && reads_as_zeros(sparse, 4 * MIB, MIB));
	engine_close(sparse);
	assert_equal(counter_of(b, peer_hits), 5);
	assert_equal(counter_of(b, remote_hits) + counter_of(b, checksum_failures), 0);
}

EngineTest(peer_blocks, may_be_larger_than_memory)
{
	struct rig *a = start_cache(), *b = start_cache();

	share(a, "large", 1, ENGINE_WHOLE_FILE + 5);
	assert_ok(verify_shared(b, "large", 1, ENGINE_WHOLE_FILE + 5));
	assert_that(counter_of(b, peer_hits) && !counter_of(b, remote_hits));
}

EngineTest(peer_blocks, are_only_closed_cache_files_of_the_same_remote)
{
	struct rig *a = start_member(.class = "cache",
	                             .sets = WORDS("l class=local", "k class=keep")),
	           *b = start_cache();
	struct rig *elsewhere = start_member(.class = "cache", .folder = scratch_folder("remote"));
	struct handle *open = rig_opened(a, "open", O_WRONLY | O_CREAT);

	assert_ok(rig_write_at(open, 1, 0, 1000));
	assert_ok(rig_mkdir(b, "l"));
	assert_ok(rig_mkdir(b, "k"));
	share(a, "l/f", 1, 1000);
	share(a, "k/f", 1, 1000);
	assert_that(!rig_has(b, "l/f") && !rig_has(b, "k/f") && !rig_has(b, "open"));
	assert_ok(rig_close(open));
	await_announcements(a);
	assert_that(rig_has(b, "open") && !rig_has(elsewhere, "open"));

	/* The record is still there, and is no key to a file that has become `local`. */
	assert_ok(rig_mkdir(a, "d"));
	share(a, "d/f", 1, 1000);
	rig_set(a, "d", "class=local");
	assert_error(rig_verify(b, "d/f", 1, 1000), ENOENT);
}

/* Heartbeats and the stream make round trips too, so this takes the least of several counts. */
static uint64_t round_trips_for(struct rig *rig, const char *const *paths, size_t count)
{
	uint64_t least = UINT64_MAX;

	for (int i = 0; i < 20; i++) {
		struct cluster_stats before, after;
		struct caller caller = as_root;
		struct attributes found;

		cluster_stats(rig->cluster, &before);
		if (count > 1)
			caller.looked_ahead_at =
			        engine_look_ahead(rig->engine, &caller, "", paths, count);
		for (size_t at = 0; at < count; at++)
			assert_error(engine_resolve(rig->engine, &caller, ENGINE_ROOT, paths[at],
			                            &found),
			             ENOENT);
		cluster_stats(rig->cluster, &after);
		least = min_u64(least, after.round_trips - before.round_trips);
	}
	return least;
}

EngineTest(peer_blocks, cost_one_round_trip_for_a_miss_or_a_batch)
{
	struct rig *a = start_cache(), *b = start_cache();

	assert_ok(rig_mkdir(a, "d"));
	assert_ok(rig_mkdir(a, "d/e"));
	share(a, "d/e/f", 1, 1000);
	engine_look_ahead(b->engine, &as_root, "./d", WORDS("e//f", "../x"), 2);
	assert_text(rig_names(b, "d/e"), "f");
	assert_equal(round_trips_for(b, WORDS("d/e/absent"), 1), 1);
	assert_equal(round_trips_for(b, WORDS("x", "d/x", "d/e/x", "y/z/x"), 4), 1);
}

EngineTest(peer_blocks, keep_their_permissions_and_those_of_their_directories)
{
	struct rig *a = start_cache(), *b = start_cache();

	assert_ok(rig_mkdir(b, "open-there"));
	for (const char *const *dir = WORDS("private", "open-there"); *dir; dir++) {
		assert_ok(rig_mkdir(a, *dir));
		assert_ok(rig_put(a, strf("%s/f", *dir), 1, 1000));
		set_access(a, strf("%s/f", *dir), 04644, 7);
	}
	pass_notices(a, b);
	assert_text(access_of(b, "private/f"), "644 7");
	set_access(a, "private", 0700, 7);
	set_access(a, "private/f", 0640, 8);
	pass_notices(a, b);
	assert_text(access_of(b, "private"), "700 7");
	assert_text(access_of(b, "private/f"), "640 8");

	/* A member that was away still has the directory as it was. */
	rig_stop(b);
	set_access(a, "open-there", 0700, 7);
	share(a, "open-there/g", 1, 1000);
	assert_text(access_of(member_start(b), "open-there/g"), "600 0");
	assert_text(access_of(start_cache(), "private"), "700 7");
}

EngineTest(peer_blocks, follow_an_overwrite_and_an_unlink_by_any_member)
{
	struct rig *a = start_cache(), *b = start_cache(), *c = start_cache();

	share(a, "f", 1, BLOCK);
	assert_ok(verify_shared(b, "f", 1, BLOCK));
	assert_ok(rig_put(a, "f", 2, BLOCK));
	pass_notices(a, b);
	assert_ok(verify_shared(b, "f", 2, BLOCK));

	/* A put looks nothing up, so its writer does not know that it replaces anything. */
	put_without_lookup(c, "f", 3, BLOCK);
	pass_notices(c, a);
	pass_notices(c, b);
	assert_ok(verify_shared(a, "f", 3, BLOCK));
	assert_ok(verify_shared(b, "f", 3, BLOCK));

	assert_ok(rig_unlink(b, "f"));
	assert_that(!rig_has(b, "f"));
	pass_notices(b, a);
	pass_notices(b, c);
	assert_that(!rig_has(a, "f") && !rig_has(c, "f"));
	share(a, "f", 4, BLOCK);
	assert_ok(verify_shared(b, "f", 4, BLOCK));
}

EngineTest(peer_blocks, are_not_brought_back_by_a_member_that_was_away)
{
	struct rig *a = start_cache(), *away = start_cache();

	assert_ok(rig_mkdir(away, "d"));
	for (const char *const *path = WORDS("replaced", "removed", "d/f", "kept"); *path; path++)
		share(away, *path, 1, BLOCK);
	assert_that(rig_has(a, "d") && rig_has(a, "removed"));
	assert_ok(verify_shared(a, "removed", 1, BLOCK));
	rig_stop(away);
	assert_ok(rig_put(a, "replaced", 2, BLOCK));
	assert_ok(rig_unlink(a, "removed"));
	assert_ok(rig_rmdir(a, "d"));
	assert_ok(rig_mkdir(a, "d"));
	await_announcements(a);
	member_start(away);

	for (struct rig *const *rig = (struct rig *[]){away, start_cache(), a, NULL}; *rig; rig++) {
		assert_ok(verify_shared(*rig, "replaced", 2, BLOCK));
		assert_that(!rig_has(*rig, "removed") && !rig_has(*rig, "d/f"));
		wait_until(rig_verify(*rig, "kept", 1, BLOCK) == 0);
	}
}

EngineTest(peer_blocks, that_were_written_after_a_removal_outrank_it_after_a_restart)
{
	struct rig *a = start_cache(), *b = start_cache();

	share(b, "f", 1, BLOCK);
	assert_ok(rig_unlink(b, "f"));
	pass_notices(b, a);
	share(a, "f", 2, BLOCK);
	rig_stop(a);
	assert_ok(verify_shared(member_start(a), "f", 2, BLOCK));
	assert_ok(verify_shared(b, "f", 2, BLOCK));
}

EngineTest(peer_blocks, go_with_their_directory_when_it_is_removed_or_renamed)
{
	struct rig *a = start_cache(), *b = start_cache();

	assert_ok(rig_mkdir(a, "d"));
	share(a, "d/unknown-there", 1, 1000);
	assert_that(rig_has(b, "d"));
	assert_ok(rig_rmdir(b, "d"));
	assert_that(!rig_has(b, "d"));
	pass_notices(b, a);
	assert_that(!rig_has(a, "d/unknown-there"));
	share(a, "d/later", 2, 1000);
	assert_ok(verify_shared(b, "d/later", 2, 1000));

	assert_ok(rig_rename(a, "d", "e", 0));
	pass_notices(a, b);
	assert_that(!rig_has(b, "d") && !rig_has(a, "d"));
	assert_ok(verify_shared(b, "e/later", 2, 1000));
}

EngineTest(peer_blocks, stay_expired_although_a_peer_has_a_copy)
{
	struct rig *a = start_cache(), *b = start_cache();

	share(a, "f", 1, 1000);
	assert_ok(verify_shared(b, "f", 1, 1000));
	await_announcements(b);
	rig_set(a, "", "ttl=1s");
	wait_until(counter_of(a, disk_evictions) == 1);
	assert_that(!rig_has(a, "f"));
}

EngineTest(peer_blocks, become_a_members_own_when_it_changes_or_renames_them)
{
	struct rig *a = start_cache(), *b = start_cache();

	for (const char *const *path = WORDS("appended", "cut", "moved"); *path; path++)
		share(a, *path, 1, 3 * MIB);
	struct handle *handle;

	wait_until(rig_open(b, "appended", O_WRONLY, &handle) == 0);
	assert_ok(rig_write_at(handle, 1, 3 * MIB, MIB));
	assert_ok(rig_close(handle));
	assert_ok(rig_truncate(b, "cut", MIB));
	assert_that(rig_has(b, "moved"));
	assert_ok(rig_rename(b, "moved", "there", 0));
	pass_notices(b, a);
	assert_text(rig_names(a, ""), "");
	rig_evict(b, "", TIER_DISK);
	assert_ok(verify_shared(a, "appended", 1, 4 * MIB));
	assert_ok(verify_shared(a, "cut", 1, MIB));
	assert_ok(verify_shared(a, "there", 1, 3 * MIB));
}

EngineTest(peer_blocks, are_announced_under_a_name_that_they_got_while_open)
{
	struct rig *a = start_cache(), *b = start_cache();

	share(a, "old", 1, 1000);
	struct handle *unchanged = rig_opened(a, "old", O_RDWR);
	struct handle *written = rig_opened(a, "temporary", O_WRONLY | O_CREAT);

	assert_ok(rig_write_at(written, 2, 0, 1000));
	assert_ok(rig_rename(a, "old", "f", 0));
	assert_ok(rig_rename(a, "temporary", "g", 0));
	assert_ok(rig_close(unchanged));
	assert_ok(rig_close(written));
	rig_check(a);
	await_announcements(a);
	assert_ok(verify_shared(b, "f", 1, 1000));
	assert_ok(verify_shared(b, "g", 2, 1000));
	assert_that(!rig_has(b, "old") && !rig_has(b, "temporary"));
}

EngineTest(peer_blocks, are_uploaded_once_and_settle_when_the_bucket_has_them)
{
	struct test_bucket *bucket = test_bucket_create();
	struct rig *a = start_held_back(bucket),
	           *b = start_member(.bucket = bucket, .class = "cache");

	share(a, "f", 1, BLOCK);
	assert_ok(verify_shared(b, "f", 1, BLOCK));
	uint64_t ino = rig_ino(b, "f");

	rig_sync(b);
	rig_refresh(b);
	assert_equal(rig_ino(b, "f"), ino);
	assert_equal(rig_locate(b, "f").remote_bytes, 0);
	proxy_heal(a->proxy);
	rig_sync(a);
	rig_refresh(b);
	assert_equal(rig_ino(b, "f"), ino);
	assert_equal(rig_locate(b, "f").remote_bytes, BLOCK);
	assert_equal(proxy_count(b->proxy, "PUT GET", KEY("f")), 0);
	rig_stop(a);
	rig_evict(b, "f", TIER_REMOTE);
	assert_ok(verify_shared(b, "f", 1, BLOCK));
}

EngineTest(peer_blocks, outrank_an_older_object_and_are_deleted_from_the_bucket)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, BLOCK);
	struct rig *a = start_held_back(bucket),
	           *b = start_member(.bucket = bucket, .class = "cache");

	assert_ok(verify_shared(b, "f", 1, BLOCK));
	assert_ok(rig_put(a, "f", 2, BLOCK));
	pass_notices(a, b);
	rig_refresh(b);
	assert_ok(verify_shared(b, "f", 2, BLOCK));
	rig_refresh(b);
	assert_ok(verify_shared(b, "f", 2, BLOCK));

	assert_ok(rig_unlink(b, "f"));
	pass_notices(b, a);
	proxy_heal(a->proxy);
	rig_sync(a);
	assert_that(!test_bucket_has(bucket, "f"));
}

EngineTest(peer_blocks, are_found_in_the_bucket_before_any_listing_shows_them)
{
	struct test_bucket *bucket = test_bucket_create();
	struct rig *a = start_member(.bucket = bucket, .class = "cache", .serves_nobody = true);
	struct rig *b = start_member(.bucket = bucket, .class = "cache");

	proxy_inject(b->proxy, .kind = FAULT_HOLD, .target = "feed");
	share(a, "f", 1, BLOCK);
	rig_sync(a);
	await_announcements(a);
	assert_ok(verify_shared(b, "f", 1, BLOCK));
	/* The lookup starts a prefetch, so the open may already count as a hit in memory. */
	assert_equal(counter_of(b, downloaded_bytes), BLOCK);
	share(b, "g", 2, BLOCK);
	assert_ok(verify_shared(a, "g", 2, BLOCK));
}

EngineTest(peer_blocks, stay_collected_although_a_peer_has_a_copy)
{
	struct test_bucket *bucket = test_bucket_create();
	struct rig *a = start_member(.bucket = bucket, .class = "cache");
	struct rig *b = start_member(.bucket = bucket, .class = "cache");
	const struct gc_request everything = {.older_than = -1, .max_size = 0};

	share(a, "f", 1, BLOCK);
	rig_sync(a);
	await_announcements(a);
	assert_ok(verify_shared(b, "f", 1, BLOCK));
	await_announcements(b);
	assert_ok(engine_gc(a->engine, &as_root, ENGINE_ROOT, &everything,
	                    &findings_create()->report));
	assert_that(!rig_has(a, "f"));
}

EngineTest(peer_blocks, are_withdrawn_on_eviction_and_have_records_that_expire)
{
	struct rig *a = start_member(.class = "cache", .memory = 8 * MIB, .disk = 8 * MIB);
	uint64_t before = valkey_keys();

	rig_put_many(a, "f", 60, MIB);
	await_announcements(a);
	wait_until(valkey_keys() > before && valkey_keys() <= before + 16);
	assert_contains(
	        test_valkey_ask(the_valkey(),
	                        "EVAL \"for _, key in ipairs(redis.call('KEYS', '*')) do if "
	                        "redis.call('TTL', key) == -1 then return key end end return "
	                        "'all expire'\" 0"),
	        "all expire");
}

EngineTest(peer_blocks, take_little_of_a_readers_memory_and_none_of_its_disk)
{
	struct rig *a = start_cache(), *b = start_cache();

	rig_put_many(a, "f", 60, MIB);
	await_announcements(a);
	for (unsigned i = 0; i < 60; i++)
		assert_ok(verify_shared(b, strf("f%u", i), i, MIB));
	assert_equal(counter_of(b, disk_written_bytes) + counter_of(b, dropped_files), 0);
}

EngineTest(peer_blocks, are_served_from_disk_without_flushing_the_holders_memory)
{
	struct rig *a = start_cache(), *b = start_cache();

	rig_put_many(a, "cold", 48, MIB);
	rig_evict(a, "", TIER_DISK);
	rig_put_many(a, "hot", 16, MIB);
	await_announcements(a);
	for (unsigned i = 0; i < 48; i++) {
		assert_ok(verify_shared(b, strf("cold%u", i), i, MIB));
		wait_until(rig_locate(a, strf("cold%u", i)).memory_bytes == 0);
	}
	rig_verify_many(a, "hot", 16, MIB);
	assert_equal(counter_of(a, memory_hits), 16);
}

EngineTest(peer_blocks, are_shared_again_after_a_crash_and_after_valkey_has_lost_them)
{
	struct rig *a = start_cache(), *b = start_cache();

	rig_put_many(a, "f", 6, BLOCK);
	rig_evict(a, "f1", TIER_DISK);
	rig_evict(a, "f3", TIER_DISK);
	await_announcements(a);
	assert_ok(verify_shared(b, "f4", 4, BLOCK));
	assert_that(rig_has(b, "f5"));
	rig_crash_and_resume(a, (struct resumption){0});
	rig_crash_and_resume(b, (struct resumption){0});
	for (unsigned i = 0; i < 2; i++)
		wait_until(rig_verify(b, strf("f%u", i), i, BLOCK) == 0);
	wait_until(rig_verify(b, "f5", 5, BLOCK) == 0);

	test_valkey_kill(the_valkey());
	assert_ok(rig_put(a, "meanwhile", 9, BLOCK));
	assert_ok(rig_unlink(a, "f4"));
	assert_that(!rig_has(b, "meanwhile"));
	assert_ok(verify_shared(b, "f0", 0, BLOCK));
	test_valkey_restart(the_valkey());
	wait_until(rig_verify(b, "meanwhile", 9, BLOCK) == 0);
	for (unsigned i = 2; i < 4; i++)
		wait_until(rig_verify(b, strf("f%u", i), i, BLOCK) == 0);
	wait_until(!rig_has(b, "f4"));
}

EngineTest(peer_blocks, leave_no_name_behind_unless_they_are_read)
{
	struct rig *a = start_cache(), *b = start_cache();
	const struct caller unhurried = {.no_prefetch = true};
	struct attributes found;

	share(a, "read", 1, 1000);
	share(a, "statted", 2, 1000);
	share(a, "no key \xff", 3, 1000);
	assert_ok(verify_shared(b, "read", 1, 1000));
	assert_ok(engine_resolve(b->engine, &unhurried, ENGINE_ROOT, "statted", &found));
	assert_text(rig_names(b, ""), "read statted");
	fake_clock_advance(3 * WAIT_MAX);
	wait_until(!strcmp(rig_names(b, ""), "read"));
}

EngineTest(peer_blocks, are_misses_on_a_mount_that_has_left_the_cluster)
{
	struct rig *a = start_cache(), *b = start_cache();

	share(a, "f", 1, BLOCK);
	assert_ok(verify_shared(b, "f", 1, BLOCK));
	rig_stop(b);
	b->config.cluster = NULL;
	assert_that(!rig_has(rig_start(b), "f"));
	assert_ok(rig_put(b, "f", 2, BLOCK));
	assert_ok(verify_shared(b, "f", 2, BLOCK));
}

EngineTest(peer_blocks, are_hits_in_a_directory_that_is_at_its_max_size)
{
	struct rig *a = start_cache(), *b = start_cache();

	assert_ok(rig_mkdir(b, "d"));
	rig_set(b, "d", "max-size=8M");
	rig_put_many(b, "d/own", 8, MIB);
	await_announcements(b);
	rig_put_many(a, "d/f", 16, MIB);
	await_announcements(a);
	for (unsigned i = 0; i < 16; i++)
		assert_ok(verify_shared(b, strf("d/f%u", i), i, MIB));
	assert_that(counter_of(b, peer_hits) >= 16);
}
