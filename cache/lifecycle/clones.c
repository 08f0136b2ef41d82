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

#include "cache/node/commit.h"
#include "cache/node/tree.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/random.h>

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

/* Tells a catalog file from its copies, and with `device` from those in snapshots. 0 if absent. */
static uint64_t catalog_mark(const char *dir, uint64_t *device)
{
	char path[PATH_MAX];
	struct statx file = {0};

	if (!text_format(path, sizeof(path), "%s/catalog.db", dir) ||
	    statx(AT_FDCWD, path, 0, STATX_INO | STATX_BTIME, &file))
		return 0;
	*device = (uint64_t)file.stx_dev_major << 32 | file.stx_dev_minor;
	return file.stx_ino ^ ((uint64_t)file.stx_btime.tv_sec << 32 | file.stx_btime.tv_nsec);
}

static void describe(const char *dir, struct birthplace *out)
{
	char boot[64];
	uint64_t device = 0;

	out->numbers[CATALOG] = catalog_mark(dir, &device);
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
