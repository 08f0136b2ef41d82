/* Names that another mount changes or removes while programs here use them. */
#include "tests/mount/helpers.h"

#include <limits.h>
#include <sys/file.h>

/* Well under the time for which the kernel would keep a name by itself. */
#define INVALIDATED_WITHIN (6 * SECOND)

enum kind { FILE_KIND, LINK_KIND, DIR_KIND, KINDS };

static void pass_on(const struct test_mount *from, const struct test_mount *to)
{
	test_mount_sync(from);
	tierctl("refresh", to->path);
}

static void make_name(const char *path, enum kind kind)
{
	if (kind == LINK_KIND)
		assert_sys(symlink("target", path));
	if (kind == DIR_KIND)
		assert_sys(mkdir(path, 0755));
	if (kind != LINK_KIND)
		write_text(kind == DIR_KIND ? strf("%s/f", path) : path, "text");
}

/* Uses the name as that kind, without a stat that would refresh the kernel's cache. */
static bool works_as(const char *path, enum kind kind)
{
	char byte;

	if (kind == LINK_KIND)
		return readlink(path, &byte, 1) == 1;
	int fd = open(kind == DIR_KIND ? strf("%s/f", path) : path,
	              O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
	bool works = fd >= 0 && read(fd, &byte, 1) == 1;

	if (fd >= 0)
		assert_sys(close(fd));
	return works;
}

Test(shared_names, change_between_all_kinds)
{
	struct test_mount *a = mount_bucket(0), *b = mount_bucket(.bucket = a->config.bucket);

	for (int i = 0; i < KINDS * KINDS; i++)
		make_name(in_mount(a, "%d", i), i / KINDS);
	pass_on(a, b);
	for (int i = 0; i < KINDS * KINDS; i++) {
		assert_that(works_as(in_mount(b, "%d", i), i / KINDS));
		succeeds(run_program("rm", "-r", in_mount(a, "%d", i)));
		make_name(in_mount(a, "%d", i), i % KINDS);
	}
	pass_on(a, b);
	for (int i = 0; i < KINDS * KINDS; i++)
		wait_within(INVALIDATED_WITHIN, works_as(in_mount(b, "%d", i), i % KINDS));
	assert_errno(symlink("target", in_mount(a, "%0241d", 0)), ENAMETOOLONG);
	assert_errno(rename(in_mount(a, "1"), in_mount(a, "%0241d", 0)), ENAMETOOLONG);
	test_mount_stop(a);
	test_mount_stop(b);
}

Test(shared_names, a_lock_outlasts_a_new_version)
{
	struct test_mount *a = mount_bucket(0), *b = mount_bucket(.bucket = a->config.bucket);
	const char *path = in_mount(b, "lock");

	assert_ok(sample_write(in_mount(a, "lock"), 1, MIB));
	pass_on(a, b);
	int holder = opened(path, O_RDONLY);

	assert_sys(flock(holder, LOCK_EX));
	assert_ok(sample_write(in_mount(a, "lock"), 2, 2 * MIB));
	pass_on(a, b);
	int second = opened(path, O_RDONLY);

	assert_errno(flock(second, LOCK_EX | LOCK_NB), EAGAIN);
	assert_ok(sample_verify(path, 1, MIB));
	assert_sys(close(second));
	assert_sys(flock(holder, LOCK_UN));
	wait_within(INVALIDATED_WITHIN, sample_verify(path, 2, 2 * MIB) == 0);
	assert_sys(close(holder));
	test_mount_stop(a);
	test_mount_stop(b);
}

Test(shared_names, a_directory_in_use_outlasts_its_removal_elsewhere)
{
	struct test_mount *a = mount_bucket(0), *b = mount_bucket(.bucket = a->config.bucket);
	struct stat status;

	make_name(in_mount(a, "open"), DIR_KIND);
	make_name(in_mount(a, "again"), DIR_KIND);
	assert_sys(mkdir(in_mount(a, "run"), 0755));
	make_name(in_mount(a, "run/cwd"), DIR_KIND);
	pass_on(a, b);
	/* The daemon learns no more of such a descriptor than of a working directory. */
	int cwd = opened(in_mount(b, "run/cwd"), O_PATH),
	    again = opened(in_mount(b, "again"), O_PATH);
	int dir = opened(in_mount(b, "open"), O_RDONLY | O_DIRECTORY);

	succeeds(run_program("rm", "-r", in_mount(a, "open"), in_mount(a, "run"),
	                     in_mount(a, "again")));
	pass_on(a, b);
	assert_text(folder_names(b->path), "open");
	assert_errno(unlinkat(dir, "f", 0), ENOENT);
	assert_errno(unlinkat(cwd, "f", 0), ENOENT);
	assert_sys(fstat(cwd, &status));
	assert_sys(close(assert_sys(openat(cwd, "new", O_CREAT | O_WRONLY | O_CLOEXEC, 0644))));
	make_name(in_mount(a, "again"), DIR_KIND);
	pass_on(a, b);
	assert_sys(fstatat(again, "f", &status, 0));
	assert_sys(close(dir));
	wait_until(!path_exists(in_mount(b, "open")));
	pass_on(b, a);
	assert_text(folder_names(in_mount(a, "run/cwd")), "new");
	assert_sys(close(cwd));
	assert_sys(close(again));
	test_mount_stop(a);
	test_mount_stop(b);
}

static bool kernel_has_dropped_name(int fd)
{
	char target[PATH_MAX] = "";

	assert_sys(readlink(strf("/proc/self/fd/%d", fd), target, sizeof(target) - 1));
	return strstr(target, "(deleted)");
}

Test(shared_names, a_file_that_was_replaced_and_then_removed_is_absent)
{
	struct test_mount *mount = mount_bucket(0);
	const char *path = in_mount(mount, "f");

	write_text(path, "first");
	test_mount_sync(mount);
	int fd = opened(path, O_PATH);

	test_bucket_put_text(mount->config.bucket, "f", "second");
	tierctl("refresh", mount->path);
	wait_until(kernel_has_dropped_name(fd));
	assert_sys(close(fd));
	test_bucket_delete(mount->config.bucket, "f");
	assert_errno(open(path, O_RDONLY | O_CLOEXEC), ENOENT);
	test_mount_stop(mount);
}
