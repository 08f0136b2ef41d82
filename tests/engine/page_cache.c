/* Which files the kernel is told to keep in its page cache, and what that costs the budget. */
#include "tests/engine/rig.h"

#include <stdatomic.h>

static _Atomic uint64_t last_dropped;

static void drop_pages(void *context, uint64_t ino)
{
	(void)context;
	last_dropped = ino;
}

static struct rig *start_watched(void)
{
	struct rig *rig = start_engine(.memory = 16 * MIB);

	engine_watch(rig->engine, &(struct engine_watcher){.drop_pages = drop_pages});
	return rig;
}

static struct handle *open_as_kernel(struct rig *rig, const char *path, int flags,
                                     enum caching *caching)
{
	struct handle *handle = rig_opened(rig, path, flags);
	enum route route;
	int id;

	assert_ok(engine_route(handle, NULL, &route, &id));
	*caching = engine_choose_caching(handle);
	return handle;
}

/* Opens the file, reads its first `length` bytes and closes it. */
static enum caching read_as_kernel(struct rig *rig, const char *path, uint64_t length)
{
	enum caching caching;
	struct handle *handle = open_as_kernel(rig, path, O_RDONLY, &caching);

	assert_ok(rig_verify_at(handle, 1, 0, length));
	engine_close(handle);
	return caching;
}

/* On a slow machine the file may cool between two reads, so this reads until it has a copy. */
static void heat(struct rig *rig, const char *path, uint64_t size)
{
	wait_until(read_as_kernel(rig, path, size) == CACHING_KEEP);
}

static void put_hot(struct rig *rig, const char *path, uint64_t size)
{
	assert_ok(rig_put(rig, path, 1, size));
	heat(rig, path, size);
}

EngineTest(page_cache, is_not_for_a_file_that_was_only_probed_or_read_long_ago)
{
	struct rig *rig = start_watched();

	assert_ok(rig_put(rig, "f", 1, MIB));
	for (int i = 0; i < 3; i++)
		assert_equal(read_as_kernel(rig, "f", 4 * KIB), CACHING_NONE);
	assert_equal(read_as_kernel(rig, "f", MIB), CACHING_NONE);
	fake_clock_run_for(3 * SECOND);
	assert_equal(read_as_kernel(rig, "f", MIB), CACHING_NONE);
}

EngineTest(page_cache, is_kept_only_once_a_read_shows_that_it_was_emptied)
{
	struct rig *rig = start_watched();

	assert_ok(rig_put(rig, "f", 1, MIB));
	assert_equal(read_as_kernel(rig, "f", MIB), CACHING_NONE);
	while (read_as_kernel(rig, "f", 0) == CACHING_NONE)
		assert_ok(rig_verify(rig, "f", 1, MIB));
	assert_equal(read_as_kernel(rig, "f", 0), CACHING_AFRESH);
	assert_equal(read_as_kernel(rig, "f", 1), CACHING_AFRESH);
	assert_equal(read_as_kernel(rig, "f", 0), CACHING_KEEP);
}

EngineTest(page_cache, is_not_kept_over_a_change_that_the_kernel_did_not_see)
{
	struct rig *rig = start_watched();

	put_hot(rig, "f", MIB);
	struct handle *writer = rig_opened(rig, "f", O_WRONLY);

	assert_ok(rig_write_at(writer, 2, 0, 1));
	assert_ok(rig_close(writer));
	assert_that(read_as_kernel(rig, "f", 0) != CACHING_KEEP);
	assert_equal(last_dropped, rig_ino(rig, "f"));
}

EngineTest(page_cache, takes_in_a_writer_that_joins_its_readers_also_after_a_crash)
{
	struct rig *rig = start_watched();
	enum caching caching;

	put_hot(rig, "f", MIB);
	open_as_kernel(rig, "f", O_RDONLY, &caching);
	assert_ok(rig_close(open_as_kernel(rig, "f", O_WRONLY, &caching)));
	assert_equal(caching, CACHING_AFRESH);
	assert_equal(last_dropped, 0);
	struct resumed_file reader = {.ino = rig_ino(rig, "f"), .readable = true, .cached = true};

	rig_crash_and_resume(rig, (struct resumption){.files = &reader, .file_count = 1});
	engine_watch(rig->engine, &(struct engine_watcher){.drop_pages = drop_pages});
	assert_ok(rig_close(open_as_kernel(rig, "f", O_WRONLY, &caching)));
	assert_equal(caching, CACHING_AFRESH);
	engine_close(reader.handle);
	assert_equal(last_dropped, reader.ino);
	assert_ok(rig_close(open_as_kernel(rig, "f", O_WRONLY, &caching)));
	assert_equal(caching, CACHING_NONE);
}

/* Readers that overlap would otherwise fill it for ever, with pages that no budget counts. */
EngineTest(page_cache, takes_in_no_new_reader_once_the_copy_has_ended)
{
	struct rig *rig = start_watched();
	enum caching caching;

	put_hot(rig, "f", MIB);
	struct handle *first = open_as_kernel(rig, "f", O_RDONLY, &caching);

	rig_evict(rig, "f", TIER_DISK);
	struct handle *second = open_as_kernel(rig, "f", O_RDONLY, &caching);

	assert_equal(caching, CACHING_NONE);
	engine_close(first);
	engine_close(second);
}

/* Any handle may be mapped, and a drop would then wait for a page that comes from the remote. */
EngineTest(page_cache, is_dropped_only_once_the_kernel_has_closed_the_file)
{
	struct rig *rig = start_watched();
	enum caching caching;

	assert_ok(rig_put(rig, "f", 1, MIB));
	struct handle *direct = open_as_kernel(rig, "f", O_RDONLY, &caching);

	assert_equal(caching, CACHING_NONE);
	heat(rig, "f", MIB);
	rig_evict(rig, "f", TIER_DISK);
	assert_equal(last_dropped, 0);
	engine_close(direct);
	assert_equal(last_dropped, rig_ino(rig, "f"));
}

EngineTest(page_cache, counts_against_memory_until_it_lies_unused)
{
	struct rig *rig = start_watched();

	put_hot(rig, "f", MIB);
	assert_equal(gauge_of(rig, memory_page_cache_bytes), MIB);
	assert_equal(gauge_of(rig, memory_used_bytes), 2 * MIB);
	fake_clock_run_for(31 * SECOND);
	wait_until(gauge_of(rig, memory_used_bytes) == MIB);
	assert_equal(last_dropped, rig_ino(rig, "f"));
}

EngineTest(page_cache, ends_when_its_file_leaves_memory)
{
	struct rig *rig = start_watched();

	put_hot(rig, "f", MIB);
	rig_evict(rig, "f", TIER_DISK);
	assert_equal(gauge_of(rig, memory_page_cache_bytes), 0);
	assert_equal(last_dropped, rig_ino(rig, "f"));
}

EngineTest(page_cache, takes_a_quarter_of_memory_and_gives_a_cooled_files_place_away)
{
	struct rig *rig = start_watched();
	enum caching caching;

	put_hot(rig, "a", 3 * MIB);
	struct handle *reader = open_as_kernel(rig, "a", O_RDONLY, &caching);

	assert_ok(rig_put(rig, "b", 1, 3 * MIB));
	for (int i = 0; i < 3; i++)
		assert_equal(read_as_kernel(rig, "b", 3 * MIB), CACHING_NONE);
	engine_close(reader);
	fake_clock_run_for(3 * SECOND);
	heat(rig, "b", 3 * MIB);
	assert_equal(gauge_of(rig, memory_page_cache_bytes), 3 * MIB);
	assert_equal(last_dropped, rig_ino(rig, "a"));
}

EngineTest(page_cache, gives_up_what_later_pins_have_taken_from_its_quarter)
{
	struct rig *rig = start_watched();
	enum caching caching;

	assert_ok(rig_mkdir(rig, "pinned"));
	assert_ok(rig_put(rig, "pinned/cold", 1, 6 * MIB));
	put_hot(rig, "pinned/hot", 3 * MIB);
	struct handle *reader = open_as_kernel(rig, "pinned/hot", O_RDONLY, &caching);

	assert_ok(engine_warm(rig->engine, &as_root, rig_ino(rig, "pinned"),
	                      &(struct warm_request){.to = TIER_MEMORY, .pin = true},
	                      &(struct report){0}));
	rig_put_many(rig, "other", 6, MIB);
	wait_until(!gauge_of(rig, memory_page_cache_bytes));
	engine_close(reader);
}

EngineTest(page_cache, gives_way_to_a_writer_that_has_no_other_room)
{
	struct rig *rig = start_engine(.memory = 8 * MIB);
	struct handle *readers[2];
	enum caching caching;
	int loan;

	put_hot(rig, "hot", 2 * MIB);
	readers[0] = open_as_kernel(rig, "hot", O_RDONLY, &caching);
	assert_ok(engine_lend(readers[0], 0, &loan));
	assert_ok(rig_put(rig, "lent", 1, 2 * MIB));
	readers[1] = rig_opened(rig, "lent", O_RDONLY);
	int second_loan;

	assert_ok(engine_lend(readers[1], 0, &second_loan));
	struct handle *writer = rig_opened(rig, "new", O_RDWR | O_CREAT);
	void *bytes = calloc(1, 2 * MIB);

	/* This write needs two whole pages at once, which is all that the loans leave. */
	assert_ok(rig_truncate(rig, "new", 4 * MIB));
	assert_ok(engine_write(writer, &as_root, MIB, bytes, 2 * MIB));
	assert_equal(gauge_of(rig, memory_page_cache_bytes), 0);
	free(bytes);
	assert_ok(rig_close(writer));
	assert_sys(close(loan));
	assert_sys(close(second_loan));
	engine_close(readers[0]);
	engine_close(readers[1]);
}
