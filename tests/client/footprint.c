/* The memory that clients cost the daemon, and the kernel's copies of what they write. */
#include "tests/client/helpers.h"

#include <fcntl.h>
#include <stdlib.h>

#ifndef __has_feature
#define __has_feature(feature) 0
#endif

/* A sanitizer brings its own allocator, which holds on to freed memory. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) && \
        !__has_feature(address_sanitizer) && !__has_feature(thread_sanitizer)

#define CLIENTS 6
#define FILES 4000

static uint64_t heap_of(const struct test_mount *mount)
{
	const char *status =
	        succeeds(run_program("cat", strf("/proc/%d/status", test_mount_server(mount))));

	return strtoull(strstr(status, "RssAnon:") + strlen("RssAnon:"), NULL, 10) * KIB;
}

static void put_and_remove(struct tierfs *client)
{
	put_samples(client, "f", FILES, 1, 1);
	assert_ok(tierfs_remove(client, blank_items("f", FILES, 0), FILES));
}

Test(footprint, does_not_grow_when_clients_take_turns)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));
	uint64_t idle = heap_of(mount), alone = 0;

	for (int i = 0; i < CLIENTS; i++) {
		struct tierfs *client = connect_to(mount->path);

		put_and_remove(client);
		wait_until(test_mount_counter(mount, "files") == 0);
		alone = alone ? alone : heap_of(mount) - idle;
	}

	uint64_t together = heap_of(mount) - idle;

	assert_that(together < 3 * alone, "%zu KiB for one client, and %zu KiB for all",
	            (size_t)(alone / KIB), (size_t)(together / KIB));
}

#endif

Test(footprint, leaves_no_stale_bytes_in_the_page_cache)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--page-cache"));
	struct tierfs *client = connect_to(mount->path);

	put_samples(client, "f", 1, MIB, 1);

	int fd = assert_sys(open(in_mount(mount, "f0"), O_RDONLY | O_CLOEXEC));

	for (uint64_t seed = 1; seed < 20; seed++) {
		assert_ok(sample_verify_at(fd, seed, 0, MIB));
		assert_ok(sample_verify(in_mount(mount, "f0"), seed, MIB));
		assert_ok(run_item(client, TIERFS_WRITE, sample_items("f", 1, MIB, seed + 1)));
	}
	assert_sys(close(fd));
}
