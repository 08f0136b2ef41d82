/* Bytes on their way through memory, disk and the remote. */
#include "tests/engine/rig.h"

#include <sys/mman.h>

static void spill_and_read_back(enum disk_io disk_io)
{
	static const uint64_t sizes[] = {
	        0, 1, 4095, 4096, ENGINE_PAGE - 1, ENGINE_PAGE, ENGINE_PAGE + 1, 21 * MIB + 13};
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk_io = disk_io);

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		assert_ok(rig_put(rig, strf("f%zu", i), i, sizes[i]));
		assert_that(gauge_of(rig, memory_used_bytes) <= 8 * MIB);
		assert_that(folder_bytes(rig->memory_dir) <= 9 * MIB);
	}
	for (int run = 0; run < 2; run++) {
		for (size_t i = 0; i < COUNT_OF(sizes); i++)
			assert_ok(rig_verify(rig, strf("f%zu", i), i, sizes[i]));
		assert_that(counter_of(rig, disk_read_bytes) >= 13 * MIB);
		rig_stop(rig);
		rig_start(rig);
	}
}

EngineTest(tiers, files_of_any_size_spill_to_disk)
{
	spill_and_read_back(DISK_IO_AUTO);
}

EngineTest(tiers, threads_stand_in_for_io_uring)
{
	spill_and_read_back(DISK_IO_THREADS);
}

EngineTest(tiers, more_than_memory_and_disk_goes_to_the_remote)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 16 * MIB,
	                               .folder = scratch_folder("remote"));

	for (unsigned i = 0; i < 40; i++) {
		assert_ok(rig_put(rig, strf("f%u", i), i, MIB + 1));
		assert_that(gauge_of(rig, disk_used_bytes) <= 16 * MIB);
	}
	rig_sync(rig);
	assert_that(folder_bytes(strf("%s/data", rig->disk_dir)) <= 16 * MIB);
	assert_ok(sample_verify(scratch_path("remote/f7"), 7, MIB + 1));
	rig_verify_many(rig, "f", 40, MIB + 1);
	assert_that(counter_of(rig, downloaded_bytes) >= 16 * MIB);
}

EngineTest(tiers, a_remote_file_larger_than_both_local_tiers_can_be_read)
{
	const char *folder = scratch_folder("remote");

	assert_ok(sample_write(strf("%s/whole", folder), 1, 30 * MIB));
	assert_ok(sample_write(strf("%s/ranged", folder), 2, 70 * MIB));
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 8 * MIB, .folder = folder);

	assert_ok(rig_verify(rig, "whole", 1, 30 * MIB));
	assert_ok(rig_verify(rig, "ranged", 2, 70 * MIB));
}

EngineTest(tiers, a_large_file_is_paged_in_by_ranges)
{
	const char *folder = scratch_folder("remote");

	assert_ok(sample_write(strf("%s/weights", folder), 1, ENGINE_WHOLE_FILE + 30 * MIB));
	struct rig *rig = start_engine(.folder = folder);
	struct handle *reader = rig_opened(rig, "weights", O_RDONLY);

	assert_ok(rig_verify_at(reader, 1, 50 * MIB - 100, 4096));
	engine_close(reader);
	assert_that(counter_of(rig, downloaded_bytes) <= 16 * MIB);
}

EngineTest(tiers, changing_part_of_a_cold_file_keeps_the_rest)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	char *expected = sample_bytes(1, 5 * MIB);
	size_t size;

	assert_ok(rig_put(rig, "f", 1, 5 * MIB));
	for (enum tier tier = TIER_DISK; tier <= TIER_REMOTE; tier++) {
		uint64_t at = (tier - 1) * ENGINE_PAGE - 10;

		rig_evict(rig, "f", tier);
		assert_equal(rig_locate(rig, "f").memory_bytes, 0);
		struct handle *writer = rig_opened(rig, "f", O_WRONLY);

		assert_ok(rig_write_at(writer, tier, at, 20));
		assert_ok(rig_close(writer));
		sample_fill(tier, at, expected + at, 20);
	}
	rig_sync(rig);
	const char *object = test_bucket_get(rig->bucket, "f", &size);

	assert_that(size == 5 * MIB && memcmp(object, expected, size) == 0);
}

EngineTest(tiers, what_was_cut_off_never_comes_back)
{
	struct rig *rig = start_engine(.folder = scratch_folder("remote"));

	for (enum tier tier = TIER_MEMORY; tier <= TIER_REMOTE; tier++) {
		assert_ok(rig_put(rig, "f", 1, 5 * MIB));
		if (tier != TIER_MEMORY)
			rig_evict(rig, "f", tier);
		assert_ok(rig_truncate(rig, "f", MIB + 7));
		assert_ok(rig_truncate(rig, "f", 5 * MIB));
		rig_stop(rig);
		struct handle *reader = rig_opened(rig_start(rig), "f", O_RDONLY);

		assert_ok(rig_verify_at(reader, 1, 0, MIB + 7));
		assert_that(reads_as_zeros(reader, MIB + 7, 4 * MIB - 7));
		engine_close(reader);
	}
}

EngineTest(tiers, holes_cost_nothing)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 64 * MIB);
	struct handle *slots = rig_opened(rig, "slots", O_RDWR | O_CREAT);

	assert_ok(rig_truncate(rig, "slots", 1024 * GIB));
	for (uint64_t i = 0; i < 12; i++)
		assert_ok(rig_write_at(slots, i, i * 80 * GIB + i * 4096, MIB));
	for (uint64_t i = 0; i < 12; i++)
		assert_ok(rig_verify_at(slots, i, i * 80 * GIB + i * 4096, MIB));
	assert_that(reads_as_zeros(slots, 5 * GIB, 4096));
	assert_error(rig_write_at(slots, 1, ENGINE_MAX_FILE_SIZE, 1), EFBIG);
	assert_ok(rig_close(slots));
}

EngineTest(tiers, fallocate_refuses_what_cannot_fit_and_punches)
{
	struct rig *rig = start_engine(.disk = 16 * MIB);
	struct handle *file = rig_opened(rig, "f", O_RDWR | O_CREAT);

	assert_error(engine_fallocate(file, &as_root, 0, 0, 20 * MIB), ENOSPC);
	assert_ok(engine_fallocate(file, &as_root, 0, 0, 10 * MIB));
	assert_ok(rig_write_at(file, 1, 0, 10 * MIB));
	assert_ok(engine_fallocate(file, &as_root, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 100,
	                           5 * MIB));
	assert_ok(rig_verify_at(file, 1, 0, 100));
	assert_that(reads_as_zeros(file, 100, 5 * MIB));
	assert_ok(rig_verify_at(file, 1, 5 * MIB + 100, 5 * MIB - 100));
	assert_ok(rig_close(file));
}

EngineTest(tiers, an_unlinked_file_lives_until_closed_and_then_frees_its_space)
{
	struct rig *rig = start_engine(.memory = 8 * MIB);
	struct handle *file = rig_opened(rig, "f", O_RDWR | O_CREAT);

	assert_ok(rig_unlink(rig, "f"));
	assert_ok(rig_write_at(file, 1, 0, 20 * MIB));
	assert_ok(rig_verify_at(file, 1, 0, 20 * MIB));
	assert_ok(rig_close(file));
	wait_until(gauge_of(rig, disk_used_bytes) + gauge_of(rig, memory_used_bytes) == 0);
	wait_until(!rig_disk_copies(rig)[0]);
}

EngineTest(tiers, an_open_file_stays_readable_when_its_object_is_deleted)
{
	struct rig *rig = start_engine(.memory = 8 * MIB, .disk = 16 * MIB, .class = "cache",
	                               .bucket = test_bucket_create());

	assert_ok(rig_put(rig, "block", 1, 3 * MIB));
	rig_evict(rig, "block", TIER_REMOTE);
	fake_clock_stop();
	struct handle *reader = rig_opened(rig, "block", O_RDONLY);

	fake_clock_resume();
	test_bucket_delete(rig->bucket, "block");
	rig_put_many(rig, "flood", 30, MIB);
	assert_ok(rig_verify_at(reader, 1, 0, 3 * MIB));
	engine_close(reader);
}

EngineTest(loans, a_mapping_outlives_its_handle_eviction_and_rewriting)
{
	struct rig *rig = start_engine(.memory = 16 * MIB);
	int fd;

	assert_ok(rig_put(rig, "f", 1, 4 * MIB));
	struct handle *reader = rig_opened(rig, "f", O_RDONLY);

	assert_ok(engine_lend(reader, 0, &fd));
	void *view = mmap(NULL, 4 * MIB, PROT_READ, MAP_SHARED, fd, 0);

	assert_that(view != MAP_FAILED);
	assert_errno(write(fd, "x", 1), EBADF);
	close(fd);
	engine_close(reader);
	rig_put_many(rig, "flood", 12, 2 * MIB);
	assert_that(sample_matches(1, 0, view, 4 * MIB));
	assert_equal(gauge_of(rig, memory_lent_bytes), 4 * MIB);
	assert_sys(munmap(view, 4 * MIB));
	wait_until(gauge_of(rig, memory_lent_bytes) == 0);
}

EngineTest(loans, take_at_most_half_of_memory_and_no_file_being_written)
{
	struct rig *rig = start_engine(.memory = 16 * MIB);
	int fd, other;

	rig_put_many(rig, "f", 2, 6 * MIB);
	struct handle *first = rig_opened(rig, "f0", O_RDONLY);
	struct handle *second = rig_opened(rig, "f1", O_RDONLY);
	struct handle *writer = rig_opened(rig, "f0", O_WRONLY);

	assert_error(engine_lend(first, 0, &fd), EAGAIN);
	assert_ok(rig_close(writer));
	assert_ok(engine_lend(first, 0, &fd));
	assert_error(engine_lend(second, 0, &other), EAGAIN);
	close(fd);
	engine_close(first);
	engine_close(second);
}

EngineTest(loans, a_writable_loan_appears_whole_or_not_at_all)
{
	struct rig *rig = start_engine(0);
	struct handle *unnamed;
	int fd;

	assert_ok(rig_put(rig, "f", 1, 100));
	assert_ok(engine_create_unnamed(rig->engine, &as_root, ENGINE_ROOT, 0644, &unnamed));
	assert_ok(rig_write_at(unnamed, 9, 0, MIB));
	engine_close(unnamed);
	assert_ok(engine_create_unnamed(rig->engine, &as_root, ENGINE_ROOT, 0644, &unnamed));
	assert_ok(engine_lend_writable(unnamed, &as_root, 3 * MIB, &fd));
	assert_ok(sample_write_at(fd, 2, 0, 3 * MIB));
	assert_error(engine_publish(unnamed, &as_root, "f"), EBUSY);
	assert_ok(rig_verify(rig, "f", 1, 100));
	close(fd);
	assert_ok(engine_publish(unnamed, &as_root, "f"));
	engine_close(unnamed);
	rig_kill(rig);
	assert_text(rig_names(rig_start(rig), ""), "f");
	assert_ok(rig_verify(rig, "f", 2, 3 * MIB));
}
