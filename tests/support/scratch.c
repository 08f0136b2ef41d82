#include "tests/support/scratch.h"

#include "tests/support/check.h"
#include "tests/support/janitor.h"
#include "util/io.h"
#include "util/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <mntent.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOUNT_TABLE "/proc/thread-self/mounts"

static char root[] = "/var/tmp/tierfs-test-XXXXXX";
static struct janitor *janitor;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void finish(void)
{
	if (getpid() == janitor->owner)
		janitor_finish(janitor);
}

static void begin(void)
{
	assert_that(mkdtemp(root), "%s", strerror(errno));
	assert_sys(chmod(root, 0755));
	janitor = janitor_start(getpid(), root);
	janitor->deadline = clock_now() + 90 * SECOND;
	assert_ok(atexit(finish));
}

struct janitor *test_janitor(void)
{
	pthread_once(&once, begin);
	return janitor;
}

const char *scratch_root(void)
{
	test_janitor();
	return root;
}

const char *scratch_path(const char *name)
{
	return strf("%s/%s", scratch_root(), name);
}

const char *scratch_folder(const char *name)
{
	const char *path = scratch_path(name);

	assert_ok(io_make_folders(path, 0755));
	return path;
}

void watchdog_set(int64_t limit)
{
	test_janitor()->deadline = clock_now() + limit;
}

void write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);

	assert_that(fd >= 0, "%s: %s", path, strerror(errno));
	assert_ok(io_write_at(fd, text, strlen(text), 0));
	assert_sys(close(fd));
}

const char *read_text(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	char *text = NULL;
	size_t length = 0;
	int err = 0;

	if (fd < 0)
		return NULL;
	/* Files in /proc have no size to go by. */
	for (size_t room = 512; !err; room *= 8) {
		text = test_alloc(room + 1);
		err = io_read_at(fd, text, room, 0, &length);
		if (length < room)
			break;
	}
	close(fd);
	errno = -err;
	return err ? NULL : text;
}

bool path_exists(const char *path)
{
	struct stat status;

	if (lstat(path, &status) == 0)
		return true;
	assert_that(errno == ENOENT || errno == ENOTDIR, "%s: %s", path, strerror(errno));
	return false;
}

const char *folder_names(const char *path)
{
	struct dirent **entries;
	int count = scandir(path, &entries, NULL, alphasort);
	size_t room = 1;

	assert_that(count >= 0, "%s: %s", path, strerror(errno));
	for (int i = 0; i < count; i++)
		room += strlen(entries[i]->d_name) + 1;
	char *names = test_alloc(room), *end = names;

	for (int i = 0; i < count; i++) {
		const char *name = entries[i]->d_name;

		if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
			end = stpcpy(stpcpy(end, end == names ? "" : " "), name);
		free(entries[i]);
	}
	free(entries);
	return names;
}

static FTS *walk(const char *path)
{
	char *paths[] = {(char *)path, NULL};

	return fts_open(paths, FTS_PHYSICAL | FTS_XDEV | FTS_NOCHDIR, NULL);
}

const char **folder_files(const char *path)
{
	FTS *tree = walk(path);
	size_t count = 0, room = 64;
	const char **files = test_alloc(room * sizeof(*files));

	assert_that(tree, "%s: %s", path, strerror(errno));
	for (const FTSENT *entry; (entry = fts_read(tree));) {
		if (entry->fts_info != FTS_F)
			continue;
		files[count++] = strf("%s", entry->fts_path);
		if (count == room) {
			room *= 2;
			files = memcpy(test_alloc(room * sizeof(*files)), files,
			               count * sizeof(*files));
		}
	}
	fts_close(tree);
	return files;
}

uint64_t folder_bytes(const char *path)
{
	uint64_t bytes = 0;

	for (const char **file = folder_files(path); *file; file++) {
		struct stat status;

		if (lstat(*file, &status) == 0 && status.st_nlink)
			bytes += (uint64_t)status.st_blocks * 512 / status.st_nlink;
	}
	return bytes;
}

/* Reads the mount table, since a dead or hung mount cannot be asked. Gives the last match. */
static bool find_mount(const char *path, bool whole, char found[PATH_MAX])
{
	FILE *table = setmntent(MOUNT_TABLE, "re");
	char line[2 * PATH_MAX];
	struct mntent entry;
	bool any = false;

	while (table && getmntent_r(table, &entry, line, sizeof(line)))
		if (whole ? strcmp(entry.mnt_dir, path) == 0
		          : text_starts_with(entry.mnt_dir, path))
			any = text_copy(found, PATH_MAX, entry.mnt_dir);
	if (table)
		endmntent(table);
	return any;
}

bool is_mounted(const char *path)
{
	char found[PATH_MAX];

	return find_mount(path, true, found);
}

static bool detach(char *path)
{
	char *words[] = {"fusermount3", "-uzq", path, NULL};
	pid_t helper;
	int status;

	if (umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW) == 0)
		return true;
	return errno == EPERM && posix_spawnp(&helper, words[0], NULL, NULL, words, environ) == 0 &&
	       waitpid(helper, &status, 0) == helper && status == 0;
}

static void unmount_matches(const char *path, bool whole)
{
	char found[PATH_MAX];

	/* A mount's owner may remove it under our hands, so one failure is not the end. */
	for (int failures = 0; failures < 8 && find_mount(path, whole, found);)
		failures += !detach(found);
}

void unmount_all(const char *prefix)
{
	unmount_matches(prefix, false);
}

void remove_tree(const char *path)
{
	unmount_matches(strf("%s/", path), false);
	unmount_matches(path, true);
	FTS *tree = walk(path);

	for (const FTSENT *entry; tree && (entry = fts_read(tree));) {
		if (entry->fts_info == FTS_D)
			chmod(entry->fts_path, 0700);
		else
			(void)remove(entry->fts_path);
	}
	if (tree)
		fts_close(tree);
}

void damage_file(const char *path, uint64_t offset)
{
	int fd = assert_sys(open(path, O_RDWR | O_CLOEXEC));
	unsigned char byte = 0;

	assert_equal(pread(fd, &byte, 1, (off_t)offset), 1);
	byte ^= 0xff;
	assert_ok(io_write_at(fd, &byte, 1, offset));
	assert_sys(close(fd));
}
