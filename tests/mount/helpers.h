/* What the tests on real mounts share. */
#pragma once

#include "tests/support/support.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* A mount of a new bucket, through a proxy, that has listed it. */
#define mount_bucket(...) start_on_bucket((struct test_mount_config){__VA_ARGS__})
/* The same on config.bucket, if that is given. */
struct test_mount *start_on_bucket(struct test_mount_config config);

/* The files PREFIX0, PREFIX1 and so on, each with its number as its seed. */
void write_many(const struct test_mount *mount, const char *prefix, unsigned count, uint64_t size);
void verify_many(const struct test_mount *mount, const char *prefix, unsigned count, uint64_t size);
void write_and_fsync(const char *path, uint64_t seed, uint64_t size);
int opened(const char *path, int flags);
struct stat stat_of(const char *path);
/* The file is absent or a beginning of the sample, as an unsaved one may be after a power loss. */
void assert_no_garbage(const char *path, uint64_t seed);

#define tierctl(...) succeeds(run_tierctl(__VA_ARGS__))
#define KEY(name) "/" TEST_PREFIX "/" name

/* A small ext4 of its own, on a loop device. Needs root. */
struct volume {
	const char *image, *path;
};

struct volume volume_create(uint64_t size);
void volume_mount(struct volume volume);
void volume_sync(struct volume volume);
/* The filesystem stops with its cache and journal unwritten, and gives EIO from then on. */
void volume_shut_down(struct volume volume);
/* Waits until nobody uses it. */
void volume_unmount(struct volume volume);
