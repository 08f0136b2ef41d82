#include "tests/mount/helpers.h"

#include <sys/ioctl.h>
#include <sys/mount.h>

/* From linux/ext4.h, which older systems lack. */
#define EXT4_IOC_SHUTDOWN _IOR('X', 125, uint32_t)
#define EXT4_GOING_FLAGS_NOLOGFLUSH 2

__attribute__((constructor)) static void configure(void)
{
	tests_mostly_wait();
}

struct test_mount *start_on_bucket(struct test_mount_config config)
{
	require_fuse();
	config.bucket = config.bucket ? config.bucket : test_bucket_create();
	config.proxy = proxy_start(config.bucket->port);
	return test_mount_await_listing(test_mount_start(test_mount_create(&config)));
}

void write_many(const struct test_mount *mount, const char *prefix, unsigned count, uint64_t size)
{
	for (unsigned i = 0; i < count; i++) {
		int err = sample_write(in_mount(mount, "%s%u", prefix, i), i, size);

		assert_that(!err, "%s%u: %s", prefix, i, strerror(-err));
	}
}

void verify_many(const struct test_mount *mount, const char *prefix, unsigned count, uint64_t size)
{
	for (unsigned i = 0; i < count; i++) {
		int err = sample_verify(in_mount(mount, "%s%u", prefix, i), i, size);

		assert_that(!err, "%s%u: %s", prefix, i, strerror(-err));
	}
}

int opened(const char *path, int flags)
{
	int fd = open(path, flags | O_CLOEXEC, 0644);

	assert_that(fd >= 0, "%s: %s", path, strerror(errno));
	return fd;
}

void write_and_fsync(const char *path, uint64_t seed, uint64_t size)
{
	int fd = opened(path, O_WRONLY | O_CREAT | O_TRUNC);

	assert_ok(sample_write_at(fd, seed, 0, size));
	assert_sys(fsync(fd));
	assert_sys(close(fd));
}

struct stat stat_of(const char *path)
{
	struct stat status;

	assert_that(lstat(path, &status) == 0, "%s: %s", path, strerror(errno));
	return status;
}

void assert_no_garbage(const char *path, uint64_t seed)
{
	if (path_exists(path))
		assert_ok(sample_verify(path, seed, stat_of(path).st_size));
}

void volume_mount(struct volume volume)
{
	struct outcome outcome = run_program("mount", "-o", "loop", volume.image, volume.path);

	if (outcome.status)
		test_skip("cannot mount a loop device: %s", outcome.err);
}

struct volume volume_create(uint64_t size)
{
	struct volume volume = {scratch_path("volume.img"), scratch_folder("volume")};

	require_root();
	require_fuse();
	if (!find_program("mkfs.ext4"))
		test_skip("mkfs.ext4 is not installed");
	write_text(volume.image, "");
	assert_sys(truncate(volume.image, (off_t)size));
	succeeds(run_program("mkfs.ext4", "-qF", "-b", "4096", "-m", "0", volume.image));
	volume_mount(volume);
	return volume;
}

void volume_sync(struct volume volume)
{
	succeeds(run_program("sync", "-f", volume.path));
}

void volume_shut_down(struct volume volume)
{
	int fd = opened(volume.path, O_RDONLY | O_DIRECTORY);

	assert_sys(ioctl(fd, EXT4_IOC_SHUTDOWN, &(uint32_t){EXT4_GOING_FLAGS_NOLOGFLUSH}));
	assert_sys(close(fd));
}

void volume_unmount(struct volume volume)
{
	/* The kernel takes a moment to tear down an io_uring. */
	wait_until(umount(volume.path) == 0);
	wait_until(!succeeds(run_program("losetup", "-j", volume.image))[0]);
}
