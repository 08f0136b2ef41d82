/* Changes that a member could miss, and that must not leave it with an old version. */
#include "cache/feed/entry.h"
#include "cache/fleet/private.h"
#include "tests/engine/cold_catalog.h"
#include "tests/engine/members.h"

#define SIZE 1000

static struct rig *start_cache(void)
{
	return start_member(.class = "cache");
}

/* Gives the file the timestamp that it would have if its writer's clock were a minute fast. */
static void date_ahead(struct rig *rig, const char *path)
{
	engine_lock(rig->engine);
	struct node *node = node_at(rig->engine, path);

	node_set_timestamp(node, clock_wall() + 60 * SECOND);
	node_changed(rig->engine, node, CHANGED_ROW);
	engine_unlock(rig->engine);
}

EngineTest(peer_invalidations, outrank_a_version_from_a_faster_clock_once_it_is_heard_of)
{
	struct rig *fast = start_cache(), *slow = start_cache();

	share(fast, "f", 1, SIZE);
	date_ahead(fast, "f");
	assert_ok(rig_put(fast, "f", 2, SIZE));
	pass_notices(fast, slow);
	put_without_lookup(slow, "f", 3, SIZE);
	pass_notices(slow, fast);
	assert_ok(verify_shared(slow, "f", 3, SIZE));
	assert_ok(verify_shared(fast, "f", 3, SIZE));
}

EngineTest(peer_invalidations, reach_a_file_that_was_open_for_writing_and_stayed_unchanged)
{
	struct rig *a = start_cache(), *b = start_cache();

	share(a, "replaced", 1, SIZE);
	share(a, "removed", 1, SIZE);
	struct handle *replaced = rig_opened(a, "replaced", O_RDWR);
	struct handle *removed = rig_opened(a, "removed", O_RDWR);

	put_without_lookup(b, "replaced", 2, SIZE);
	put_without_lookup(b, "removed", 2, SIZE);
	assert_ok(rig_unlink(b, "removed"));
	pass_notices(b, a);
	assert_ok(rig_close(replaced));
	assert_ok(rig_close(removed));
	await_announcements(a);
	assert_ok(verify_shared(a, "replaced", 2, SIZE));
	assert_that(!rig_has(a, "removed"));
}

EngineTest(peer_invalidations, carry_the_mode_of_a_file_that_is_open_for_writing)
{
	struct rig *a = start_cache(), *b = start_cache();
	struct attributes changed;
	struct stat status;

	share(a, "f", 1, SIZE);
	assert_ok(verify_shared(b, "f", 1, SIZE));
	struct handle *handle = rig_opened(a, "f", O_RDWR);

	assert_ok(engine_setattr(a->engine, &as_root, rig_ino(a, "f"),
	                         &(struct stat){.st_mode = 0600}, CHANGE_MODE, &changed));
	pass_notices(a, b);
	assert_ok(rig_stat(b, "f", &status));
	assert_equal(status.st_mode & ALLPERMS, 0600);
	assert_ok(rig_close(handle));
}

EngineTest(peer_invalidations, outlast_the_version_that_made_them)
{
	struct rig *a = start_cache(), *away = start_cache();

	share(away, "f", 1, SIZE);
	rig_stop(away);
	put_without_lookup(a, "f", 2, SIZE);
	await_announcements(a);
	rig_set(a, "", "ttl=1s");
	wait_until(counter_of(a, disk_evictions) == 1);
	await_announcements(a);
	assert_that(!rig_has(member_start(away), "f"));
}

EngineTest(peer_invalidations, follow_from_an_overwrite_outside_the_cluster)
{
	struct rig *a = start_cache(), *b = start_cache();

	share(a, "f", 1, SIZE);
	assert_ok(verify_shared(b, "f", 1, SIZE));
	await_announcements(b);
	rig_stop(a);
	a->config.cluster = NULL;
	assert_ok(rig_put(rig_start(a), "f", 2, SIZE));
	rig_stop(a);
	a->config.cluster = the_valkey()->url;
	pass_notices(member_start(a), b);
	assert_ok(verify_shared(b, "f", 2, SIZE));
}

static void make_dir(struct rig *rig, const char *path, const char *settings)
{
	assert_ok(rig_mkdir(rig, path));
	rig_set(rig, path, settings);
}

EngineTest(peer_invalidations, do_not_follow_from_the_removal_of_a_local_directory)
{
	struct rig *a = start_cache(), *b = start_cache();

	make_dir(a, "d", "class=local");
	assert_ok(rig_mkdir(b, "d"));
	share(b, "d/f", 1, SIZE);
	assert_ok(rig_rmdir(a, "d"));
	pass_notices(a, b);
	assert_ok(verify_shared(b, "d/f", 1, SIZE));
}

EngineTest(peer_invalidations, cover_the_blocks_under_a_keep_directory_that_is_renamed)
{
	struct rig *a = start_cache(), *b = start_cache();

	for (struct rig *const *rig = (struct rig *[]){a, b, NULL}; *rig; rig++) {
		make_dir(*rig, "project", "class=keep");
		make_dir(*rig, "project/kv", "class=cache");
	}
	assert_ok(rig_put(b, "project/kept", 2, SIZE));
	share(a, "project/kv/f", 1, SIZE);
	assert_ok(verify_shared(b, "project/kv/f", 1, SIZE));
	assert_ok(rig_rename(a, "project", "old", 0));
	pass_notices(a, b);
	assert_that(!rig_has(b, "project/kv/f"));
	assert_ok(rig_verify(b, "project/kept", 2, SIZE));
	assert_ok(rig_verify(a, "old/kv/f", 1, SIZE));
}

static bool is_in_memory(struct rig *rig, const char *path)
{
	engine_lock(rig->engine);
	nodes_trim(rig->engine);
	return unlock_and_return(rig->engine, key_nearest_in_memory(rig->engine, path) !=
	                                              root_node(rig->engine));
}

EngineTest(peer_invalidations, reach_a_member_whose_catalog_was_offline)
{
	make_catalog_cold();
	struct rig *a = start_cache(), *b = start_cache();

	share(b, "removed", 1, SIZE);
	share(b, "kept", 1, SIZE);
	rig_stop(b);
	member_start(b);
	wait_until(!is_in_memory(b, "removed"));
	/* A commit makes the catalog's readers forget the pages that they have read. */
	put_without_lookup(b, "other", 1, SIZE);
	assert_ok(engine_fsync(b->engine, &as_root, ENGINE_ROOT));
	fail_syscall(SYSCALL_READ | SYSCALL_WRITE, .path = strf("%s/[!m]*", b->disk_dir),
	             .error = EIO);
	wait_until(gauge_of(b, catalog_offline));

	share(a, "new", 2, SIZE);
	assert_ok(verify_shared(b, "new", 2, SIZE));
	put_without_lookup(a, "removed", 3, SIZE);
	assert_ok(rig_unlink(a, "removed"));
	pass_notices(a, b);
	syscall_fault_clear();
	wait_until(!gauge_of(b, catalog_offline));
	await_announcements(b);
	assert_that(rig_has(b, "kept") && !rig_has(b, "removed"));
}

/* Whether the member would put this change of its own on the stream. `object` may be NULL. */
static bool is_streamed(struct rig *rig, const char *key, const struct remote_object *object)
{
	const struct feed_relay *relay = fleet_relay(rig->engine);
	const struct feed_entry entry = {.changes = &(struct feed_change){key, object}, .count = 1};
	const char *search =
	        "EVAL \"for _, key in ipairs(redis.call('KEYS', '*:changes')) do "
	        "for _, entry in ipairs(redis.call('XRANGE', key, '-', '+')) do "
	        "local change = entry[2][6] "
	        "if change:sub(1, 1) == 'F' and change:find(ARGV[1], 1, true) then return 1 end "
	        "end end return 0\" 0";

	assert_ok(relay->forward(relay->context, 1, clock_wall(), &entry, true));
	return test_valkey_ask(the_valkey(), strf("%s %s", search, strrchr(key, '/') + 1))[1] ==
	       '1';
}

EngineTest(peer_invalidations, go_on_the_stream_unless_a_block_has_only_come_or_expired)
{
	struct rig *rig = start_cache();
	const struct remote_object object = {.size = SIZE, .etag = "etag", .mtime = clock_wall()};

	/* It may have been a `keep` file, in a directory that has gone since. */
	assert_that(is_streamed(rig, "gone/deleted", NULL));

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_rmdir(rig, "d"));
	assert_ok(rig_mkdir(rig, "d"));
	share(rig, "d/fresh", 1, SIZE);
	assert_that(!is_streamed(rig, "d/fresh", &object));
	share(rig, "d/replaced", 1, SIZE);
	share(rig, "d/replaced", 2, SIZE);
	assert_that(is_streamed(rig, "d/replaced", &object));
	share(rig, "d/unlinked", 1, SIZE);
	assert_ok(rig_unlink(rig, "d/unlinked"));
	assert_that(is_streamed(rig, "d/unlinked", NULL));

	rig_set(rig, "d", "ttl=1s");
	wait_until(counter_of(rig, disk_evictions) == 2);
	assert_that(!is_streamed(rig, "d/fresh", NULL));
}
