/*
 * Keeping a catalog from an extra drive of another time, as when only one of them is restored from
 * a backup. An old catalog takes the newer files' cells for free ones, and would overwrite them.
 *
 * So each mount and each unmount gives every drive that serves a new generation: a random number,
 * which is on the drive and in a note of the catalog. The two cannot change in one step, so the
 * note has both numbers for as long as a crash may leave the drive with either.
 */
#include "cache/lifecycle/private.h"

#include "cache/core/drives.h"
#include "cache/node/commit.h"
#include "util/text.h"

#include <inttypes.h>
#include <sys/random.h>

#define NOTE_KIND "generation"

static int read_note(void *context, const char *name, const char *value)
{
	struct engine *engine = context;
	uint64_t *generations = engine->drives[strtoul(name, NULL, 10) % MAX_DRIVES].generations;
	char *second;

	generations[0] = strtoull(value, &second, 16);
	generations[1] = strtoull(second, NULL, 16);
	return 0;
}

int generations_load(struct engine *engine)
{
	return catalog_each_note(engine->catalog, NOTE_KIND, read_note, engine);
}

/* Waits. */
static int record(struct engine *engine, struct disk_drive *drive, uint64_t old, uint64_t new)
{
	char name[16], value[40];

	drive->generations[0] = old;
	drive->generations[1] = new;
	text_format(name, sizeof(name), "%u", drive->number);
	text_format(value, sizeof(value), "%" PRIx64 " %" PRIx64, old, new);
	return commit_note(engine, NOTE_KIND, name, value);
}

/* Only the catalog's errors are returned, since a drive can stay at its generation. Waits. */
static int advance(struct engine *engine, struct disk_drive *drive)
{
	uint64_t old, new;

	engine_unlock(engine);
	int drive_err = getrandom(&new, sizeof(new), 0) == sizeof(new)
	                        ? disk_read_generation(drive->dir, &old)
	                        : -EIO;

	engine_lock(engine);
	if (!drive_err) {
		int err = record(engine, drive, old, new);

		facts_changed(engine);
		if (err || (err = commit_durably(engine)))
			return err;
		engine_unlock(engine);
		drive_err = disk_write_generation(drive->disk, new);
		engine_lock(engine);
	}
	if (!drive_err)
		return record(engine, drive, new, new);
	log_warn("cannot renew %s/" DISK_GENERATION_FILE ": %s", drive->dir, strerror(-drive_err));
	return 0;
}

int generations_advance(struct engine *engine)
{
	int err = 0;

	each_drive (drive, engine) {
		if (err || !drive->number || drive->failed)
			continue;
		drive->users++;
		err = advance(engine, drive);
		drive->users--;
	}
	/* A full disk must keep neither a start nor a stop from succeeding. */
	return err == -ENOSPC ? 0 : err;
}
