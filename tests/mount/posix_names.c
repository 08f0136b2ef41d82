#include "tests/mount/helpers.h"
#include "tests/mount/posix.h"

#include <dirent.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/xattr.h>

static void renames(void)
{
	assert_sys(mkdir("d", 0755));
	assert_ok(sample_write("d/f", 1, MIB));
	assert_ok(sample_write("new", 2, MIB));
	int replaced = opened("d/f", O_RDONLY), moved = opened("new", O_RDWR);
	ino_t ino = stat_of("new").st_ino;

	assert_errno(renameat2(AT_FDCWD, "new", AT_FDCWD, "d/f", RENAME_NOREPLACE), EEXIST);
	assert_sys(rename("new", "d/f"));
	assert_sys(rename("d", "e"));
	assert_ok(sample_write_at(moved, 2, MIB, 10));
	assert_ok(sample_verify_at(replaced, 1, 0, MIB));
	assert_sys(close(replaced) || close(moved) ? -1 : 0);
	assert_ok(sample_verify("e/f", 2, MIB + 10));
	assert_equal(stat_of("e/f").st_ino, ino);
	assert_sys(mkdir("d", 0755));
	assert_errno(rename("d", "e"), ENOTEMPTY);
	assert_sys(renameat2(AT_FDCWD, "d", AT_FDCWD, "e", RENAME_EXCHANGE));
	assert_text(folder_names("d"), "f");
	assert_sys(rename("d", "e"));
	assert_text(folder_names("."), "e");
}

static void unlink_while_open(void)
{
	int fd = opened("f", O_RDWR | O_CREAT);
	struct stat status;

	assert_sys(unlink("f"));
	write_text("f", "another");
	assert_ok(sample_write_at(fd, 1, 0, 3 * MIB));
	assert_sys(fchmod(fd, 0600));
	assert_sys(fsync(fd));
	assert_sys(fstat(fd, &status));
	assert_that(status.st_nlink == 0 && status.st_size == 3 * MIB);
	assert_ok(sample_verify_at(fd, 1, 0, 3 * MIB));
	assert_sys(close(fd));
	assert_text(read_text("f"), "another");
}

static void links_and_special_files(void)
{
	char target[PATH_MAX] = "";
	const char *longest = strf("%0*d", PATH_MAX - 1, 0);

	write_text("f", "text");
	assert_sys(symlink("f", "link"));
	assert_text(read_text("link"), "text");
	assert_that(S_ISLNK(stat_of("link").st_mode) && stat_of("link").st_size == 1);
	assert_sys(symlink(longest, "dangling"));
	assert_sys(readlink("dangling", target, sizeof(target) - 1));
	assert_text(target, longest);
	assert_errno(link("f", "hard"), EPERM);
	assert_sys(mkfifo("fifo", 0644));
	assert_that(S_ISFIFO(stat_of("fifo").st_mode));
	assert_sys(mknod("socket", S_IFSOCK | 0644, 0));
	assert_that(S_ISSOCK(stat_of("socket").st_mode));
}

static void modes_and_owners(void)
{
	assert_sys(close(assert_sys(open("f", O_WRONLY | O_CREAT, 0666))));
	assert_equal(stat_of("f").st_mode, S_IFREG | 0644);
	assert_equal(stat_of("f").st_uid, geteuid());
	assert_sys(chmod("f", 04750));
	assert_equal(stat_of("f").st_mode, S_IFREG | 04750);
	if (geteuid() != 0)
		return;
	assert_sys(chown("f", 12, 34));
	assert_that(stat_of("f").st_uid == 12 && stat_of("f").st_gid == 34);
	assert_equal(stat_of("f").st_mode, S_IFREG | 0750);
	assert_sys(chown(".", 0, 56));
	assert_sys(chmod(".", 02755));
	assert_sys(mkdir("d", 0755));
	write_text("d/f", "");
	assert_that(stat_of("d").st_mode & S_ISGID);
	assert_equal(stat_of("d/f").st_gid, 56);
}

static void timestamps(void)
{
	const struct timespec past[2] = {{1000000000, 1}, {1234567890, 987654321}};
	int fd = opened("f", O_WRONLY | O_CREAT);

	/* As cp -p does: the time is set before the file is closed. */
	assert_ok(sample_write_at(fd, 1, 0, MIB));
	assert_sys(futimens(fd, past));
	assert_sys(close(fd));
	assert_ok(sample_verify("f", 1, MIB));
	assert_equal(stat_of("f").st_mtim.tv_sec, 1234567890);
	assert_equal(stat_of("f").st_mtim.tv_nsec, 987654321);
	fd = opened("f", O_WRONLY);
	assert_ok(sample_write_at(fd, 2, 0, 1));
	assert_sys(close(fd));
	assert_that(stat_of("f").st_mtime > 1234567890);
	assert_sys(utimensat(AT_FDCWD, ".", past, 0));
	assert_sys(unlink("f"));
	assert_that(stat_of(".").st_mtime > 1234567890);
}

static void extended_attributes(void)
{
	char value[64];

	write_text("f", "");
	assert_errno(getxattr("f", "user.a", value, sizeof(value)), ENODATA);
	assert_errno(setxattr("f", "user.a", "1", 1, XATTR_REPLACE), ENODATA);
	assert_sys(setxattr("f", "user.a", "12345", 5, 0));
	assert_sys(setxattr("f", "user.empty", "", 0, 0));
	assert_errno(setxattr("f", "user.a", "1", 1, XATTR_CREATE), EEXIST);
	assert_equal(getxattr("f", "user.a", NULL, 0), 5);
	assert_errno(getxattr("f", "user.a", value, 2), ERANGE);
	assert_equal(getxattr("f", "user.empty", value, sizeof(value)), 0);
	assert_sys(removexattr("f", "user.empty"));
	assert_errno(removexattr("f", "user.empty"), ENODATA);
	assert_equal(listxattr("f", value, sizeof(value)), sizeof("user.a"));
	assert_text(value, "user.a");
}

static void locks(void)
{
	int first = opened("f", O_RDWR | O_CREAT), second = opened("f", O_RDWR);
	struct flock range = {.l_type = F_WRLCK, .l_start = 10, .l_len = 10};

	assert_sys(flock(first, LOCK_EX));
	assert_errno(flock(second, LOCK_SH | LOCK_NB), EWOULDBLOCK);
	assert_sys(fcntl(first, F_OFD_SETLK, &range));
	assert_errno(fcntl(second, F_OFD_SETLK, &range), EAGAIN);
	assert_sys(close(first));
	assert_sys(flock(second, LOCK_SH | LOCK_NB));
	assert_sys(fcntl(second, F_OFD_SETLK, &range));
	assert_sys(close(second));
}

static const struct dirent *next_entry(DIR *dir)
{
	const struct dirent *entry = readdir(dir);

	assert_that(entry);
	return entry;
}

/* Long names, so that the listing takes the kernel several requests. */
static void listing_while_deleting(void)
{
	unsigned files = 0, folders = 0;

	for (unsigned i = 0; i < 300; i++)
		write_text(strf("%0200u", i), "");
	assert_sys(mkdir("folder", 0755));
	DIR *dir = opendir(".");

	assert_that(dir);
	for (int i = 0; i < 250; i++)
		next_entry(dir);
	long place = telldir(dir);
	const char *name = strf("%s", next_entry(dir)->d_name);

	while (readdir(dir))
		continue;
	seekdir(dir, place);
	assert_text(next_entry(dir)->d_name, name);
	rewinddir(dir);
	for (const struct dirent *entry; (entry = readdir(dir));) {
		folders += entry->d_type == DT_DIR;
		if (entry->d_type != DT_REG)
			continue;
		assert_equal(entry->d_ino, stat_of(entry->d_name).st_ino);
		assert_sys(unlink(entry->d_name));
		files++;
	}
	assert_sys(closedir(dir));
	assert_equal(files, 300);
	assert_equal(folders, 3);
}

static void directories(void)
{
	assert_sys(mkdir("d", 0755));
	assert_errno(mkdir("d", 0755), EEXIST);
	assert_errno(mkdir(strf("%0256d", 0), 0755), ENAMETOOLONG);
	assert_errno(access(strf("%0256d", 0), F_OK), ENAMETOOLONG);
	write_text("d/f", "");
	assert_errno(open("d/f", O_WRONLY | O_CREAT | O_EXCL, 0644), EEXIST);
	assert_errno(rmdir("d"), ENOTEMPTY);
	int dir = opened("d", O_RDONLY | O_DIRECTORY);
	struct stat status;

	assert_sys(fsync(dir));
	assert_sys(unlink("d/f"));
	assert_sys(rmdir("d"));
	assert_errno(mkdirat(dir, "late", 0755), ENOENT);
	assert_sys(fstat(dir, &status));
	assert_sys(close(dir));
}

const struct posix_check posix_name_checks[] = {
        {"rename", renames},
        {"unlink", unlink_while_open},
        {"links", links_and_special_files},
        {"modes", modes_and_owners},
        {"times", timestamps},
        {"xattrs", extended_attributes},
        {"locks", locks},
        {"readdir", listing_while_deleting},
        {"mkdir", directories},
        {NULL, NULL},
};
