/*
 * Giving a cloned disk folder or machine image a node id of its own.
 *
 * Nodes that share an id ignore each other's feed, and take each other's writes for their own. So a
 * note says in which boot, and with which catalog file, the id was last used, and the id is renewed
 * if either has changed.
 *
 * An image differs from its original in nothing but the boot, so a reboot renews the id too. The
 * old one becomes the former id, by which the node still knows its unanswered writes. It gives that
 * up if the feed shows another node using it (index/feed_apply.c).
 *
 * The id also names the memory tier, so it stays for as long as that holds a crashed run's files.
 */
#include "cache/lifecycle/private.h"

#include "cache/core/drives.h"
#include "cache/node/commit.h"
#include "cache/node/tree.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/random.h>
#include <unistd.h>

#define NOTE_KIND "setup"
#define NOTE_NAME "node"

/* The note: these numbers in hexadecimal, and then the disk folder's path. */
enum { NODE, FORMER_NODE, BOOT, CATALOG, NUMBER_COUNT };

struct birthplace {
	uint64_t numbers[NUMBER_COUNT];
	char dir[PATH_MAX];
};

static int read_note(void *context, const char *name, const char *value)
{
	struct birthplace *last = context;
	char *rest = (char *)value;

	if (strcmp(name, NOTE_NAME) != 0)
		return 0;
	for (int i = 0; i < NUMBER_COUNT; i++)
		last->numbers[i] = strtoull(rest, &rest, 16);
	text_copy(last->dir, sizeof(last->dir), rest + (*rest == ' '));
	return 0;
}

/* Tells a file from its copies, and with `device` from those in snapshots. 0 if it is absent. */
static uint64_t file_mark(const char *dir, const char *name, uint64_t *device)
{
	char path[PATH_MAX];
	struct statx file = {0};

	if (!text_format(path, sizeof(path), "%s/%s", dir, name) ||
	    statx(AT_FDCWD, path, 0, STATX_INO | STATX_BTIME, &file))
		return 0;
	*device = (uint64_t)file.stx_dev_major << 32 | file.stx_dev_minor;
	return file.stx_ino ^ ((uint64_t)file.stx_btime.tv_sec << 32 | file.stx_btime.tv_nsec);
}

static void describe(const char *dir, struct birthplace *out)
{
	char boot[64];
	uint64_t device = 0;

	out->numbers[CATALOG] = file_mark(dir, "catalog.db", &device);
	out->numbers[BOOT] =
	        io_read_text(AT_FDCWD, "/proc/sys/kernel/random/boot_id", boot, sizeof(boot))
	                ? (uint64_t)clock_wall()
	                : name_hash(device, boot);
	if (!realpath(dir, out->dir))
		out->dir[0] = '\0';
}

int node_id_choose(struct engine *engine, const struct memory_config *memory, bool resuming,
                   char note[NODE_NOTE_SIZE])
{
	struct birthplace last = {0}, now = {0}, original = {0};
	uint64_t *id = &stored_facts(engine)->node_id;
	int err = catalog_each_note(engine->catalog, NOTE_KIND, read_note, &last);
	bool noted = last.numbers[NODE] == *id;

	note[0] = '\0';
	engine->former_node_id = noted ? last.numbers[FORMER_NODE] : 0;
	if (err || resuming)
		return err;
	describe(memory->disk_dir, &now);
	bool copied = noted && now.numbers[CATALOG] != last.numbers[CATALOG];

	if (!memory->new_owner && (!noted || copied || now.numbers[BOOT] != last.numbers[BOOT])) {
		if (copied)
			describe(last.dir, &original);
		/* The note stays too, so that a later start takes the new id. */
		if (memory_survives(memory,
		                    copied && original.numbers[CATALOG] == last.numbers[CATALOG]))
			return 0;
		/* A copy's original may go on writing under the old id. */
		engine->former_node_id = copied ? 0 : *id;
		if (getrandom(id, sizeof(*id), 0) != sizeof(*id))
			return -EIO;
		*id |= 1;
	}
	text_format(note, NODE_NOTE_SIZE, "%" PRIx64 " %" PRIx64 " %" PRIx64 " %" PRIx64 " %s", *id,
	            engine->former_node_id, now.numbers[BOOT], now.numbers[CATALOG], now.dir);
	return 0;
}

int node_id_record(struct engine *engine, const char *note)
{
	return note[0] ? commit_note(engine, NOTE_KIND, NOTE_NAME, note) : 0;
}

/*
 * A copy of a disk folder knows the original's extra drives, and would free their files. So each
 * drive has the marks of its own identity and of its catalog, and that catalog's folder.
 */
static void describe_user(const char *drive_dir, const char *disk_dir, char out[NODE_NOTE_SIZE])
{
	uint64_t device;

	text_format(out, NODE_NOTE_SIZE, "%016" PRIx64 " %016" PRIx64 " %s",
	            file_mark(drive_dir, DISK_IDENTITY_FILE, &device),
	            file_mark(disk_dir, "catalog.db", &device), disk_dir);
}

#define MARKS_LENGTH 34

static bool read_user(const char *dir, char path[PATH_MAX], char out[NODE_NOTE_SIZE])
{
	return text_format(path, PATH_MAX, "%s/" DISK_USER_FILE, dir) &&
	       !io_read_text(AT_FDCWD, path, out, NODE_NOTE_SIZE) && strlen(out) > MARKS_LENGTH;
}

int drive_check_user(const struct engine *engine, const char *dir, struct problem *problem)
{
	char path[PATH_MAX], noted[NODE_NOTE_SIZE], own[NODE_NOTE_SIZE], other[NODE_NOTE_SIZE];

	if (!read_user(dir, path, noted))
		return 0;
	describe_user(dir, engine->drives[0].dir, own);
	describe_user(dir, noted + MARKS_LENGTH, other);
	if (!strncmp(noted, own, MARKS_LENGTH) || strcmp(noted, other) != 0)
		return 0;
	return problem_set(problem, -EEXIST,
	                   "%s belongs to the disk folder %s, of which this one is a copy; "
	                   "give --extra-disk a copy of the drive too, or move that folder away",
	                   dir, noted + MARKS_LENGTH);
}

void drive_note_user(const struct engine *engine, const char *dir)
{
	char path[PATH_MAX], noted[NODE_NOTE_SIZE], own[NODE_NOTE_SIZE];

	describe_user(dir, engine->drives[0].dir, own);
	if (read_user(dir, path, noted) && !strcmp(noted, own))
		return;
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	int err = fd < 0 ? -errno : io_write_at(fd, own, strlen(own), 0);

	if (fd >= 0)
		close(fd);
	if (err)
		log_warn("cannot write %s: %s", path, strerror(-err));
}
