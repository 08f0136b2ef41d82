/* Without passthrough the kernel keeps copies of hot files, and none of them is ever stale. */
#include "tests/mount/exerciser.h"

#include <signal.h>
#include <sys/mman.h>

#define SIZE (MIB + 1)

static struct test_mount *mount_without_passthrough(void)
{
	return mount_tierfs(.options = WORDS("--passthrough", "off"));
}

/* Reads the file until an open has found its copy. */
static void heat(const struct test_mount *mount, uint64_t seed)
{
	uint64_t before = test_mount_counter(mount, "page_cache_opens");

	do
		for (int i = 0; i < 4; i++)
			assert_ok(sample_verify(in_mount(mount, "f"), seed, SIZE));
	while (test_mount_counter(mount, "page_cache_opens") == before);
}

/* Whether the page cache has the first page of the open file. */
static bool is_in_page_cache(int fd)
{
	void *view = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0);
	unsigned char resident = 0;

	assert_that(view != MAP_FAILED);
	assert_sys(mincore(view, 1, &resident));
	assert_sys(munmap(view, 1));
	return resident & 1;
}

Test(page_cache, has_a_hot_file_before_it_is_read_again)
{
	struct test_mount *mount = mount_without_passthrough();

	assert_ok(sample_write(in_mount(mount, "f"), 1, SIZE));
	heat(mount, 1);
	int fd = opened(in_mount(mount, "f"), O_RDONLY);

	assert_that(is_in_page_cache(fd));
	assert_sys(close(fd));
	assert_that(test_mount_counter(mount, "memory_page_cache_bytes") >= SIZE);
	assert_sys(unlink(in_mount(mount, "f")));
	wait_until(!test_mount_counter(mount, "memory_used_bytes"));
	test_mount_stop(mount);
}

Test(page_cache, shows_every_change_to_new_and_to_open_readers)
{
	struct test_mount *mount = mount_without_passthrough();
	const char *path = in_mount(mount, "f");

	assert_ok(sample_write(path, 1, SIZE));
	heat(mount, 1);
	assert_ok(sample_write(path, 2, SIZE));
	for (uint64_t seed = 2; seed < 4; seed++) {
		heat(mount, seed);
		int reader = opened(path, O_RDONLY);

		if (seed == 3)
			test_mount_crash_server(mount, SIGKILL);
		int writer = opened(path, O_WRONLY);

		assert_ok(sample_verify_at(reader, seed, 0, SIZE));
		assert_ok(sample_write_at(writer, seed + 1, 0, SIZE));
		assert_ok(sample_verify_at(reader, seed + 1, 0, SIZE));
		assert_sys(close(writer));
		assert_sys(close(reader));
	}
	heat(mount, 4);
	test_mount_stop(mount);
}

Test(page_cache, takes_no_memory_for_readers_that_bypass_it)
{
	struct test_mount *mount = mount_without_passthrough();

	assert_ok(sample_write(in_mount(mount, "f"), 1, SIZE));
	wait_until(!test_mount_counter(mount, "open_files"));
	for (int i = 0; i < 4; i++) {
		int fd = opened(in_mount(mount, "f"), O_RDONLY | O_DIRECT);

		assert_ok(sample_verify_at(fd, 1, 0, SIZE));
		assert_sys(close(fd));
	}
	assert_equal(test_mount_counter(mount, "memory_page_cache_bytes"), 0);
	test_mount_stop(mount);
}

/* The kernel asks for a close-to-open file's size before each read of the page cache. */
Test(page_cache, reads_of_an_open_file_need_no_bucket_and_stay_with_their_version)
{
	struct test_mount *mount = mount_bucket(.options = WORDS("--passthrough", "off"));
	const char *path = in_mount(mount, "f");

	assert_ok(sample_write(path, 1, SIZE));
	test_mount_sync(mount);
	heat(mount, 1);
	int reader = opened(path, O_RDONLY);

	tierctl("set", mount->path, "consistency=close-to-open");
	test_mount_sync(mount);
	int fault = proxy_inject(mount->config.proxy, .kind = FAULT_DELAY, .target = KEY("f"));

	assert_ok(sample_verify_at(reader, 1, 0, SIZE));
	assert_equal(proxy_hits(mount->config.proxy, fault), 0);
	test_bucket_put_text(mount->config.bucket, "f", "new");
	assert_text(read_text(path), "new");
	assert_ok(sample_verify_at(reader, 1, 0, SIZE));
	assert_sys(close(reader));
	test_mount_stop(mount);
}

Test(page_cache, gives_no_wrong_byte_under_a_random_load)
{
	struct test_mount *mount =
	        mount_tierfs(.memory = "32M",
	                     .options = WORDS("--set", "keep class=keep", "--set",
	                                      "cache class=cache", "--passthrough", "off"));
	struct load *load = load_start(mount, test_seed());

	while (test_mount_counter(mount, "page_cache_opens") < (soaking() ? 10000 : 50)) {
		watchdog_set(4 * WAIT_MAX);
		load_await_progress(load);
	}
	load_finish(load);
	tierctl("check", mount->path);
	test_mount_stop(mount);
}
