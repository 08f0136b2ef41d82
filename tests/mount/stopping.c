/* What a stop does to files that are still open. */
#include "tests/mount/helpers.h"

Test(stopping, drops_a_cache_file_that_is_half_written_and_keeps_the_rest)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--class", "cache", "--set", "ckpt class=keep"));
	int block = opened(in_mount(mount, "half"), O_WRONLY | O_CREAT);
	int checkpoint = opened(in_mount(mount, "ckpt/half"), O_WRONLY | O_CREAT);

	assert_ok(sample_write_at(block, 1, 0, MIB));
	assert_ok(sample_write_at(checkpoint, 2, 0, MIB));
	assert_ok(sample_write(in_mount(mount, "whole"), 3, MIB));
	test_mount_stop(mount);
	close(block);
	close(checkpoint);
	test_mount_start(mount);
	assert_errno(access(in_mount(mount, "half"), F_OK), ENOENT);
	assert_ok(sample_verify(in_mount(mount, "ckpt/half"), 2, MIB));
	assert_ok(sample_verify(in_mount(mount, "whole"), 3, MIB));
	test_mount_stop(mount);
}
