/* Another bucket or folder under the same URL must not pass for the one that the catalog knows. */
#include "tests/engine/rig.h"

#include <sqlite3.h>
#include <stdio.h>

#define FILES 4
#define IDENTITY_PREFIX ".tierfs/identity/"

static struct rig *with_synced_files(struct rig *rig)
{
	rig_put_many(rig, "f", FILES, KIB);
	rig_sync(rig);
	return rig;
}

static struct rig *on_bucket(void)
{
	return with_synced_files(start_engine(.bucket = test_bucket_create()));
}

static struct rig *on_share(void)
{
	return with_synced_files(start_engine(.folder = scratch_folder("share")));
}

static void delete_all(struct test_bucket *bucket, const char *prefix)
{
	for (const char **key = test_bucket_list(bucket, prefix); *key; key++)
		test_bucket_delete(bucket, *key);
}

static void move_to_new_address(struct rig *rig)
{
	rig->proxy = proxy_start(rig->bucket->port);
}

/* Leaves an empty folder on the same filesystem, as unmounting a bind mount does. */
static void unmount_share(void)
{
	assert_sys(rename(scratch_path("share"), scratch_path("unmounted")));
	scratch_folder("share");
}

/* The rename fails if anything was written to the bare mountpoint. */
static void mount_share(void)
{
	assert_sys(rename(scratch_path("unmounted"), scratch_path("share")));
}

/* Makes the state that the first release left: a stored URL, and no identity object. */
static void make_like_first_release(struct rig *rig)
{
	sqlite3 *catalog;

	assert_equal(sqlite3_open(strf("%s/catalog.db", rig->disk_dir), &catalog), SQLITE_OK);
	assert_equal(sqlite3_exec(catalog,
	                          "DELETE FROM notes WHERE CAST(name AS TEXT) LIKE 'remote-%'",
	                          NULL, NULL, NULL),
	             SQLITE_OK);
	assert_equal(sqlite3_close(catalog), SQLITE_OK);
	if (rig->bucket)
		delete_all(rig->bucket, IDENTITY_PREFIX);
	else
		remove_tree(strf("%s/" IDENTITY_PREFIX, rig->config.folder));
}

static void assert_start_refused(struct rig *rig)
{
	assert_error(rig_try_start(rig), ENXIO);
	assert_contains(rig->problem.text, "is not the remote");
	assert_contains(rig->problem.text, strf("touch %s/accept-remote", rig->disk_dir));
}

static void assert_refresh_refused(struct rig *rig)
{
	struct findings *found = findings_create();

	assert_error(engine_refresh(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &found->report),
	             ENXIO);
	assert_that(gauge_of(rig, remote_failing));
}

static void await_failed_upload(struct rig *rig)
{
	struct findings *found = findings_create();

	assert_that(engine_sync(rig->engine, within(SECOND), ENGINE_ROOT, &found->report) != 0);
	wait_until(counter_of(rig, upload_failures) > 0);
}

/* Only local copies can answer while the bucket is down. */
static void assert_local_copies_remain(struct rig *rig)
{
	proxy_inject(rig->proxy, .kind = FAULT_DROP);
	assert_ok(rig_try_start(rig));
	rig_verify_many(rig, "f", FILES, KIB);
}

EngineTest(identity, an_empty_bucket_of_the_same_name_is_refused)
{
	struct rig *rig = on_bucket();

	rig_stop(rig);
	delete_all(rig->bucket, "");
	assert_start_refused(rig);
	move_to_new_address(rig);
	assert_start_refused(rig);
	assert_local_copies_remain(rig);
}

EngineTest(identity, a_bucket_with_copies_of_some_objects_is_refused)
{
	struct rig *rig = on_bucket();

	rig_stop(rig);
	delete_all(rig->bucket, "");
	test_bucket_put_sample(rig->bucket, "f0", 0, KIB);
	test_bucket_put_sample(rig->bucket, "f1", 7, KIB);
	assert_start_refused(rig);
	make_like_first_release(rig);
	assert_start_refused(rig);
	assert_local_copies_remain(rig);
}

EngineTest(identity, the_same_bucket_at_a_new_address_may_have_lost_every_file)
{
	struct rig *rig = on_bucket();

	rig_stop(rig);
	delete_all(rig->bucket, "f");
	move_to_new_address(rig);
	assert_text(rig_names(rig_start(rig), ""), "");
}

EngineTest(identity, a_bucket_that_comes_up_after_the_start_is_checked_then)
{
	struct rig *rig = on_bucket();

	rig_stop(rig);
	delete_all(rig->bucket, "");
	test_bucket_put_text(rig->bucket, "f0", "theirs");
	assert_local_copies_remain(rig);
	assert_ok(rig_unlink(rig, "f0"));
	assert_ok(rig_put(rig, "new", 9, KIB));
	proxy_heal(rig->proxy);
	assert_refresh_refused(rig);
	await_failed_upload(rig);
	assert_text(rig_names(rig, ""), "f1 f2 f3 new");
	assert_text(test_bucket_files(rig->bucket), "f0");
}

EngineTest(identity, an_upload_does_not_count_if_the_bucket_was_replaced_meanwhile)
{
	struct rig *rig = on_bucket();
	int held = proxy_inject(rig->proxy, .kind = FAULT_HOLD, .target = KEY("new"));

	assert_ok(rig_put(rig, "new", 9, KIB));
	wait_until(proxy_hits(rig->proxy, held));
	delete_all(rig->bucket, "");
	proxy_heal(rig->proxy);
	await_failed_upload(rig);
	assert_equal(rig_locate(rig, "new").remote_bytes, 0);
}

EngineTest(identity, pending_uploads_alone_tie_a_disk_folder_to_its_bucket)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	int dropped = proxy_inject(rig->proxy, .kind = FAULT_DROP, .target = KEY("f"));

	rig_put_many(rig, "f", FILES, KIB);
	wait_until(proxy_hits(rig->proxy, dropped));
	rig_stop(rig);
	delete_all(rig->bucket, "");
	move_to_new_address(rig);
	assert_start_refused(rig);
	assert_text(test_bucket_files(rig->bucket), "");
}

EngineTest(identity, a_lost_identity_object_is_made_again)
{
	struct rig *rig = on_bucket();

	delete_all(rig->bucket, IDENTITY_PREFIX);
	test_bucket_delete(rig->bucket, "f0");
	rig_refresh(rig);
	assert_text(rig_names(rig, ""), "f1 f2 f3");
	wait_until(test_bucket_list(rig->bucket, IDENTITY_PREFIX)[0]);
}

EngineTest(identity, nodes_share_one_identity_object)
{
	struct rig *first = on_bucket();

	with_synced_files(start_engine(.bucket = first->bucket));
	const char **keys = test_bucket_list(first->bucket, IDENTITY_PREFIX);

	assert_that(keys[0] && !keys[1]);
}

EngineTest(identity, a_disk_folder_of_the_first_release_knows_its_bucket_by_its_objects)
{
	struct rig *rig = on_bucket();

	rig_stop(rig);
	make_like_first_release(rig);
	test_bucket_delete(rig->bucket, "f0");
	move_to_new_address(rig);
	assert_text(rig_names(rig_start(rig), ""), "f1 f2 f3");
}

EngineTest(identity, a_read_only_mount_needs_no_identity_object)
{
	struct test_bucket *bucket = test_bucket_create();

	for (unsigned i = 0; i < FILES; i++)
		test_bucket_put_sample(bucket, strf("f%u", i), i, KIB);
	test_bucket_put_text(bucket, "old", "x");
	struct rig *rig = start_engine(.bucket = bucket, .read_only = true);

	rig_stop(rig);
	test_bucket_delete(bucket, "old");
	move_to_new_address(rig);
	assert_text(rig_names(rig_start(rig), ""), "f0 f1 f2 f3");
	rig_stop(rig);
	delete_all(bucket, "");
	test_bucket_put_text(bucket, "f0", "theirs");
	move_to_new_address(rig);
	assert_start_refused(rig);
}

EngineTest(identity, credentials_that_cannot_write_an_identity_object_still_upload)
{
	struct rig *rig = rig_create(&(struct rig_config){.bucket = test_bucket_create()});

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .target = IDENTITY_PREFIX,
	             .status = 403, .body = S3_ERROR("AccessDenied"));
	with_synced_files(rig_start(rig));
	assert_text(test_bucket_files(rig->bucket), "f0 f1 f2 f3");
}

EngineTest(identity, uploads_do_not_wait_long_for_an_identity_object)
{
	struct rig *rig = rig_create(&(struct rig_config){.bucket = test_bucket_create()});

	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT", .target = IDENTITY_PREFIX);
	with_synced_files(rig_start(rig));
	assert_text(test_bucket_files(rig->bucket), "f0 f1 f2 f3");
}

EngineTest(identity, only_an_answer_that_changes_something_is_checked)
{
	struct rig *rig = on_bucket();

	delete_all(rig->bucket, "");
	assert_error(engine_refresh(rig->engine, within(WAIT_MAX), rig_ino(rig, "f0"),
	                            &findings_create()->report),
	             ENXIO);
	rig_verify_many(rig, "f", FILES, KIB);

	/* Until its first listing is over, a mount asks the bucket about each name. */
	struct rig *fresh = rig_create(&(struct rig_config){.bucket = test_bucket_create()});

	/* Without an identity object, the next start would begin with a listing of its own. */
	rig_start(fresh);
	wait_until(proxy_count(fresh->proxy, "HEAD", IDENTITY_PREFIX));
	wait_for_idle_threads();
	rig_stop(fresh);
	int held = proxy_inject(fresh->proxy, .kind = FAULT_HOLD,
	                        .target = "list-type=2&prefix=" TEST_PREFIX "%2F",
	                        .except = ".tierfs", .times = 1);

	assert_ok(rig_try_start(fresh));
	wait_until(proxy_hits(fresh->proxy, held));
	proxy_clear_log(fresh->proxy);
	assert_that(!rig_has(fresh, "absent"));
	assert_equal(proxy_count(fresh->proxy, "HEAD", KEY("absent")), 2);
	assert_that(proxy_count(fresh->proxy, "HEAD", IDENTITY_PREFIX) <= 1);
}

EngineTest(identity, an_emptied_bucket_is_accepted_on_request_and_gets_the_local_copies)
{
	struct rig *rig = on_bucket();
	const char *request = strf("%s/accept-remote", rig->disk_dir);

	rig_evict(rig, "f3", TIER_REMOTE);
	rig_stop(rig);
	delete_all(rig->bucket, "");
	write_text(request, "");
	rig_sync(rig_start(rig));
	assert_text(rig_names(rig, ""), "f0 f1 f2");
	assert_text(test_bucket_files(rig->bucket), "f0 f1 f2");
	wait_until(!path_exists(request));

	/* The share also goes away while the engine runs. */
	delete_all(rig->bucket, "");
	assert_refresh_refused(rig);
	write_text(request, "");
	wait_until(!path_exists(request));
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f2", 2, KIB));
}

EngineTest(identity, a_share_that_is_not_mounted_is_refused)
{
	struct rig *rig = on_share();

	rig_stop(rig);
	unmount_share();
	assert_start_refused(rig);
	mount_share();
	make_like_first_release(rig);
	unmount_share();
	assert_start_refused(rig);
	mount_share();
	rig_verify_many(rig_start(rig), "f", FILES, KIB);
}

EngineTest(identity, a_share_that_was_never_written_to_is_missed_too)
{
	struct rig *rig = start_engine(.folder = scratch_folder("share"));

	rig_stop(rig);
	unmount_share();
	assert_start_refused(rig);
}

EngineTest(identity, a_share_that_goes_away_is_an_outage_until_it_is_back)
{
	struct rig *rig = on_share();

	unmount_share();
	assert_ok(rig_put(rig, "new", 9, KIB));
	assert_ok(rig_unlink(rig, "f3"));
	await_failed_upload(rig);
	assert_refresh_refused(rig);
	rig_verify_many(rig, "f", FILES - 1, KIB);
	mount_share();
	rig_sync(rig);
	assert_text(folder_names(rig->config.folder), ".tierfs f0 f1 f2 new");
	assert_that(!gauge_of(rig, remote_failing));
}

static int read_first_file(struct rig *rig)
{
	return rig_verify(rig, "f0", 0, KIB);
}

EngineTest(identity, a_read_from_a_share_that_is_gone_does_not_remove_the_name)
{
	struct rig *rig = on_share();

	rig_evict(rig, "f0", TIER_REMOTE);
	unmount_share();
	struct background *reading = background_start(read_first_file, rig);

	wait_until(gauge_of(rig, remote_failing) || background_done(reading));
	mount_share();
	assert_ok(background_result(reading));
}

EngineTest(identity, accepting_also_restores_a_file_that_is_open_for_writing)
{
	struct rig *rig = on_bucket();
	struct handle *writer = rig_opened(rig, "f0", O_WRONLY);
	const char *request = strf("%s/accept-remote", rig->disk_dir);

	delete_all(rig->bucket, "");
	assert_refresh_refused(rig);
	write_text(request, "");
	wait_until(!path_exists(request));
	assert_ok(rig_close(writer));
	rig_refresh(rig);
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f0", 0, KIB));
}

/* A lifecycle rule does that, and takes the identity object too. */
EngineTest(identity, a_cache_whose_bucket_was_emptied_goes_on)
{
	struct rig *rig =
	        with_synced_files(start_engine(.bucket = test_bucket_create(), .class = "cache"));

	delete_all(rig->bucket, "");
	rig_refresh(rig);
	assert_text(rig_names(with_synced_files(rig), ""), "f0 f1 f2 f3");
	rig_stop(rig);
	delete_all(rig->bucket, "");
	assert_text(rig_names(rig_start(rig), ""), "");
	rig_stop(with_synced_files(rig));
	delete_all(rig->bucket, "");
	move_to_new_address(rig);
	assert_start_refused(rig);
	make_like_first_release(rig);
	assert_text(rig_names(rig_start(rig), ""), "");
}

EngineTest(identity, a_copy_of_a_share_must_be_complete)
{
	struct rig *rig = on_share();

	rig_stop(rig);
	unmount_share();
	succeeds(run_program("cp", "-a", scratch_path("unmounted/.tierfs"), scratch_path("share")));
	assert_start_refused(rig);
	succeeds(run_program("cp", "-a", scratch_path("unmounted/."), scratch_path("share")));
	rig_verify_many(rig_start(rig), "f", FILES, KIB);
}

EngineTest(identity, an_endpoint_that_never_answered_has_no_claim_on_the_disk_folder)
{
	struct rig *rig = rig_create(&(struct rig_config){.bucket = test_bucket_create()});

	proxy_inject(rig->proxy, .kind = FAULT_DROP);
	assert_ok(rig_try_start(rig));
	assert_ok(rig_put(rig, "f", 1, KIB));
	await_failed_upload(rig);
	rig_stop(rig);
	move_to_new_address(rig);
	rig_sync(rig_start(rig));
	assert_text(test_bucket_files(rig->bucket), "f");
}

EngineTest(identity, the_address_alone_is_not_trusted_while_the_identity_object_is_failing)
{
	struct rig *rig = on_bucket();

	rig_stop(rig);
	make_like_first_release(rig);
	int dropped = proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = "PUT",
	                           .target = IDENTITY_PREFIX);

	rig_start(rig);
	wait_until(proxy_hits(rig->proxy, dropped));
	delete_all(rig->bucket, "");
	fake_clock_advance(11 * SECOND);
	assert_refresh_refused(rig);
	rig_verify_many(rig, "f", FILES, KIB);
}
