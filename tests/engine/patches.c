/* Changes to large objects, which are copied inside the remote, and uploads that are cut short. */
#include "tests/engine/rig.h"

#define SIZE (ENGINE_WHOLE_FILE + 3 * MIB + 123)
#define COMPLETION .methods = "POST", .target = "uploadId="
#define CREATION .methods = "POST", .target = "?uploads"

/* The disk tier has room for a quarter of the file. */
static struct rig *with_huge_object(void)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "f", 1, SIZE);
	return start_engine(.bucket = bucket, .memory = 16 * MIB, .disk = 16 * MIB,
	                    .refresh = 3600 * SECOND);
}

static void write_at(struct rig *rig, uint64_t seed, uint64_t offset, uint64_t length)
{
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_write_at(file, seed, offset, length));
	assert_ok(rig_close(file));
}

static int read_at(struct rig *rig, const char *path, uint64_t seed, uint64_t offset,
                   uint64_t length)
{
	struct handle *file = rig_opened(rig, path, O_RDONLY);
	int err = rig_verify_at(file, seed, offset, length);

	engine_close(file);
	return err;
}

/* The caller has stopped the clock before its change, so that the upload has yet to begin. */
static int hit_once(struct rig *rig, struct fault fault)
{
	fault.times = 1;
	int number = proxy_add(rig->proxy, &fault);

	fake_clock_resume();
	advance_until(SECOND / 4, proxy_hits(rig->proxy, number));
	return number;
}

static uint64_t bytes_put(struct rig *rig)
{
	struct remote_stats stats;

	remote_stats(rig->remote, &stats);
	return stats.kinds[REMOTE_KIND_put].bytes_sent;
}

EngineTest(patches, an_append_needs_neither_a_download_nor_room)
{
	struct rig *rig = with_huge_object();

	write_at(rig, 1, SIZE, 3 * MIB);
	rig_sync(rig);
	write_at(rig, 1, SIZE + 3 * MIB, 10);
	assert_ok(rig_rename(rig, "f", "g", 0));
	assert_ok(rig_put(rig, "f", 2, 10));
	rig_sync(rig);
	/* The proxy would count a slow GET twice, since a second one is started beside it. */
	assert_that(counter_of(rig, downloaded_bytes) <= ENGINE_PAGE);
	assert_that(bytes_put(rig) < 5 * MIB);
	assert_that(test_bucket_has_sample(rig->bucket, "g", 1, SIZE + 3 * MIB + 10));
	assert_that(test_bucket_has_sample(rig->bucket, "f", 2, 10));
	assert_ok(read_at(rig, "g", 1, 0, MIB));
}

EngineTest(patches, a_log_that_stays_open_is_patched_as_far_as_it_was_fsynced)
{
	struct rig *rig = with_huge_object();
	struct handle *file = rig_opened(rig, "f", O_RDWR);

	for (uint64_t end = SIZE; end < SIZE + 40; end += 20) {
		assert_ok(rig_write_at(file, 1, end, 10));
		rig_fsync(rig, "f");
		assert_ok(rig_write_at(file, 1, end + 10, 10));
		rig_sync(rig);
		assert_that(test_bucket_has_sample(rig->bucket, "f", 1, end + 10));
	}
	assert_ok(rig_verify_at(file, 1, SIZE - 4 * MIB, 4 * MIB + 40));
	assert_ok(rig_close(file));
}

EngineTest(patches, a_file_that_is_all_here_is_copied_only_if_it_has_merely_grown)
{
	struct rig *rig = start_engine(.folder = scratch_folder("share"), .disk = 256 * MIB);

	assert_ok(rig_put(rig, "f", 1, SIZE));
	rig_sync(rig);
	write_at(rig, 1, SIZE, 10);
	rig_sync(rig);
	assert_that(bytes_put(rig) < SIZE + 3 * MIB);
	write_at(rig, 2, 0, 10);
	write_at(rig, 1, SIZE + 10, 10);
	rig_sync(rig);
	rig_evict(rig, "f", TIER_REMOTE);
	assert_ok(read_at(rig, "f", 2, 0, 10));
	assert_ok(read_at(rig, "f", 1, 10, SIZE + 10));
}

static void change_all_over(struct rig *rig)
{
	write_at(rig, 2, 3 * MIB, 10);
	assert_ok(rig_truncate(rig, "f", SIZE - 2 * MIB));
	assert_ok(rig_truncate(rig, "f", SIZE));
	rig_evict(rig, "f", TIER_REMOTE);
	struct handle *file = rig_opened(rig, "f", O_RDONLY);

	assert_ok(rig_verify_at(file, 1, 0, 3 * MIB));
	assert_ok(rig_verify_at(file, 2, 3 * MIB, 10));
	assert_ok(rig_verify_at(file, 1, 3 * MIB + 10, SIZE - 5 * MIB - 10));
	assert_that(reads_as_zeros(file, SIZE - 2 * MIB, MIB));
	engine_close(file);
}

EngineTest(patches, other_changes_are_patched_in_a_folder_too)
{
	const char *folder = scratch_folder("share");

	assert_ok(sample_write(scratch_path("share/f"), 1, SIZE));
	change_all_over(start_engine(.folder = folder, .memory = 16 * MIB, .disk = 16 * MIB));
}

EngineTest(patches, a_server_that_cannot_copy_gets_the_pages_passed_through)
{
	struct rig *rig = with_huge_object();

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .header = "x-amz-copy-source", .status = 501,
	             .body = S3_ERROR("NotImplemented"));
	change_all_over(rig);
}

/* Cuts the power, and lets the completion that is held land. Until healed, no other write does. */
static void land_during_power_loss(struct rig *rig, int hold)
{
	/* This spares the upload from being aborted. */
	proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = "DELETE");
	rig_cut_power(rig);
	proxy_remove(rig->proxy, hold);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
}

/* Appends, and has the patch land without the engine hearing of it. Leaves the engine stopped. */
static void append_unanswered(struct rig *rig, uint64_t offset)
{
	int hold = proxy_inject(rig->proxy, .kind = FAULT_HOLD, COMPLETION, .times = 1);

	write_at(rig, 1, offset, 10);
	advance_until(SECOND / 4, proxy_hits(rig->proxy, hold));
	land_during_power_loss(rig, hold);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, offset + 10));
}

EngineTest(patches, one_that_landed_during_a_power_loss_is_recognised)
{
	struct rig *rig = with_huge_object();

	append_unanswered(rig, SIZE);
	assert_ok(read_at(rig_start(rig), "f", 1, 0, MIB));
	proxy_heal(rig->proxy);
	rig_sync(rig);

	/* This time the next upload is the first to find out. */
	append_unanswered(rig, SIZE + 10);
	write_at(rig_start(rig), 1, SIZE + 20, 10);
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, SIZE + 30));
}

EngineTest(patches, a_reader_need_not_wait_for_the_answer_to_the_completion)
{
	struct rig *rig = with_huge_object();

	fake_clock_stop();
	write_at(rig, 1, SIZE, 10);
	int stall = hit_once(rig, (struct fault){.kind = FAULT_STALL, COMPLETION});

	wait_until(test_bucket_has_sample(rig->bucket, "f", 1, SIZE + 10));
	assert_ok(read_at(rig, "f", 1, 0, MIB));
	proxy_remove(rig->proxy, stall);
	rig_sync(rig);
	assert_ok(read_at(rig, "f", 1, SIZE - 4 * MIB, 4 * MIB + 10));
}

EngineTest(patches, a_late_completion_cannot_undo_a_later_one)
{
	struct rig *rig = with_huge_object();

	fake_clock_stop();
	write_at(rig, 1, SIZE, 10);
	int hold = hit_once(rig, (struct fault){.kind = FAULT_HOLD, COMPLETION});
	int drop = proxy_inject(rig->proxy, .kind = FAULT_DROP, .methods = "DELETE");

	rig_kill(rig);
	write_at(rig_start(rig), 1, SIZE + 10, 10);
	advance_until(SECOND / 4, counter_of(rig, upload_failures));
	proxy_remove(rig->proxy, drop);
	rig_sync(rig);
	proxy_remove(rig->proxy, hold);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, SIZE + 20));
}

EngineTest(patches, an_object_that_others_have_replaced_is_never_mixed_in)
{
	struct rig *rig = with_huge_object();

	fake_clock_stop();
	write_at(rig, 1, SIZE, 10);
	int hold = hit_once(rig, (struct fault){.kind = FAULT_HOLD, .header = "x-amz-copy-source"});

	test_bucket_put_sample(rig->bucket, "f", 2, SIZE);
	proxy_remove(rig->proxy, hold);
	advance_until(SECOND / 4, counter_of(rig, upload_failures));
	assert_error(read_at(rig, "f", 1, 0, 10), EIO);
	assert_ok(read_at(rig, "f", 1, SIZE, 10));
	struct findings *findings = findings_create();

	assert_that(engine_sync(rig->engine, within(5 * SECOND), ENGINE_ROOT, &findings->report));
	assert_contains(findings->text, "has since been replaced");
	assert_that(test_bucket_has_sample(rig->bucket, "f", 2, SIZE));
	assert_equal(test_bucket_unfinished_uploads(rig->bucket), 0);
	assert_ok(rig_unlink(rig, "f"));
}

static const char *etag_of(struct rig *rig)
{
	struct remote_call call = {0};
	struct remote_object object;

	assert_ok(remote_head(rig->remote, &call, "f", &object));
	return strf("%s", object.etag);
}

static void make_private(struct rig *rig, const char *path)
{
	struct attributes changed;

	assert_ok(engine_setattr(rig->engine, &as_root, rig_ino(rig, path),
	                         &(struct stat){.st_mode = 0600}, CHANGE_MODE, &changed));
}

static void assert_private_and_appended(struct rig *rig)
{
	struct stat stat;

	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, SIZE + 10));
	assert_ok(rig_stat(start_engine(.bucket = rig->bucket), "f", &stat));
	assert_equal(stat.st_mode, S_IFREG | 0600);
}

/*
 * On AWS, a copy in place changes the ETag of most large objects. MinIO keeps it unless the copy
 * has other parts, so this object gets as many parts as that copy will have, but of other sizes.
 */
static struct rig *with_object_whose_etag_will_change(void)
{
	struct rig *rig = with_huge_object();
	struct handle *file = rig_opened(rig, "f", O_WRONLY);

	for (uint64_t part = 0; part < SIZE / MULTIPART_THRESHOLD; part++)
		assert_ok(rig_write_at(file, 1, part * 6 * MIB, 1));
	assert_ok(rig_close(file));
	rig_sync(rig);
	return rig;
}

EngineTest(patches, an_append_outlasts_a_chmod_that_landed_during_a_power_loss)
{
	struct rig *rig = with_object_whose_etag_will_change();
	const char *before = etag_of(rig);

	fake_clock_stop();
	make_private(rig, "f");
	int hold = hit_once(rig, (struct fault){.kind = FAULT_HOLD, COMPLETION});

	write_at(rig, 1, SIZE, 10);
	rig_fsync(rig, "f");
	land_during_power_loss(rig, hold);
	rig_start(rig);
	assert_that(strcmp(etag_of(rig), before) != 0);
	assert_ok(read_at(rig, "f", 1, 40 * MIB, MIB));
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_private_and_appended(rig);
}

EngineTest(patches, an_append_outlasts_another_nodes_chmod)
{
	struct rig *rig = with_object_whose_etag_will_change();
	struct rig *other = start_engine(.bucket = rig->bucket);
	struct handle *file = rig_opened(rig, "f", O_WRONLY);
	const char *before = etag_of(rig);

	assert_ok(rig_write_at(file, 1, SIZE, 10));
	make_private(other, "f");
	rig_sync(other);
	assert_that(strcmp(etag_of(rig), before) != 0);
	assert_ok(rig_close(file));
	rig_sync(rig);
	assert_private_and_appended(rig);
}

EngineTest(patches, one_that_landed_unanswered_is_recognised_after_another_nodes_chmod)
{
	struct rig *rig = with_huge_object();

	append_unanswered(rig, SIZE);
	struct rig *other = start_engine(.bucket = rig->bucket);

	make_private(other, "f");
	rig_sync(other);
	assert_ok(read_at(rig_start(rig), "f", 1, 0, MIB));
	proxy_heal(rig->proxy);
	rig_sync(rig);
	assert_private_and_appended(rig);
}

EngineTest(patches, a_reader_outlasts_another_nodes_chmod)
{
	struct rig *rig = with_object_whose_etag_will_change();
	struct rig *other = start_engine(.bucket = rig->bucket);
	struct handle *file = rig_opened(other, "f", O_RDONLY);
	uint64_t ino = rig_ino(other, "f");
	struct stat stat;

	make_private(rig, "f");
	rig_sync(rig);
	wait_until(!rig_stat(other, "f", &stat) && stat.st_mode == (S_IFREG | 0600));
	assert_ok(rig_verify_at(file, 1, 40 * MIB, MIB));
	assert_equal(stat.st_ino, ino);
	engine_close(file);
}

EngineTest(patches, a_file_whose_object_is_lost_takes_no_pages_from_another_at_its_new_name)
{
	struct rig *rig = with_huge_object();
	struct handle *file = rig_opened(rig, "f", O_RDWR);

	rig_set(rig, "", "order=any");
	assert_ok(rig_write_at(file, 1, SIZE, 10));
	test_bucket_put_text(rig->bucket, "f", "replaced");
	assert_error(rig_verify_at(file, 1, 0, 10), EIO);
	assert_ok(rig_rename(rig, "f", "g", 0));
	assert_ok(rig_put(rig, "f", 2, 10));
	advance_until(SECOND / 4, test_bucket_has_sample(rig->bucket, "f", 2, 10));
	test_bucket_put_sample(rig->bucket, "g", 3, SIZE);
	int64_t later = clock_wall() - fake_clock_lead() + 2 * SECOND;

	wait_until(clock_wall() - fake_clock_lead() > later);
	make_private(rig, "g"); /* which makes the file newer than that object */
	rig_refresh(rig);
	char byte;
	size_t got;

	assert_error(rig_read(file, 0, &byte, 1, &got), EIO);
	assert_ok(rig_close(file));
	assert_ok(rig_unlink(rig, "g"));
}

EngineTest(strays, one_is_still_aborted_after_the_credentials_were_refused_for_long)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	int refusal =
	        proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "GET", .target = "uploads",
	                     .status = 403, .body = S3_ERROR("InvalidAccessKeyId"));

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, CREATION, .times = 1);
	assert_ok(rig_put(rig, "f", 1, MULTIPART_THRESHOLD));
	rig_sync(rig);
	fake_clock_advance(180 * SECOND);
	unsigned refused = proxy_hits(rig->proxy, refusal);

	advance_until(SECOND, proxy_hits(rig->proxy, refusal) > refused + 4);
	proxy_heal(rig->proxy);
	advance_until(SECOND, test_bucket_unfinished_uploads(rig->bucket) == 0);
}

EngineTest(strays, an_upload_that_is_created_after_a_power_loss_is_aborted)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	fake_clock_stop();
	assert_ok(rig_put(rig, "f", 1, MULTIPART_THRESHOLD));
	int hold = hit_once(rig, (struct fault){.kind = FAULT_HOLD, CREATION});

	rig_cut_power(rig);
	rig_sync(rig_start(rig));
	proxy_remove(rig->proxy, hold);
	wait_until(proxy_in_flight(rig->proxy) == 0);
	advance_until(SECOND, test_bucket_unfinished_uploads(rig->bucket) == 0);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, MULTIPART_THRESHOLD));
}

EngineTest(strays, one_whose_id_was_lost_is_aborted_but_another_nodes_is_not)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	struct rig *other = start_engine(.bucket = rig->bucket);

	fake_clock_stop();
	assert_ok(rig_put(other, "f", 2, MULTIPART_THRESHOLD));
	int hold = hit_once(other, (struct fault){.kind = FAULT_HOLD, COMPLETION});

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, CREATION, .times = 1);
	assert_ok(rig_put(rig, "f", 1, MULTIPART_THRESHOLD));
	rig_sync(rig);
	/* A stop spends only a second on aborts. */
	fake_clock_stop();
	rig_stop(rig);
	fake_clock_resume();
	assert_equal(test_bucket_unfinished_uploads(rig->bucket), 1);
	proxy_remove(other->proxy, hold);
	rig_sync(other);
	assert_equal(counter_of(other, upload_failures), 0);
}
