/*
 * Finding the drives at a start. A drive is known by the identity that is written on it, whatever
 * its path and its place among the options. A note in the catalog has its number, that identity,
 * and where it was last. A drive that is not found keeps its number and its slots, as a failed one.
 *
 * The identity also names the disk folder that the drive belongs to, so that even without a catalog
 * one's own drive can be told from another mount's.
 */
#include "cache/lifecycle/private.h"

#include "cache/catalog/places.h"
#include "cache/core/drives.h"
#include "cache/core/health.h"
#include "cache/node/commit.h"
#include "util/text.h"

#include <inttypes.h>
#include <sys/random.h>
#include <unistd.h>

#define NOTE_KIND "drive"
#define OPTION "--extra-disk"

static int set_dir(struct engine *engine, struct disk_drive *drive, const char *dir)
{
	char *copy = strdup(dir);

	if (!copy)
		return -ENOMEM;
	free(drive->dir);
	drive->dir = copy;
	engine->drive_count = (unsigned)max_u64(engine->drive_count, drive->number + 1);
	return 0;
}

static int read_note(void *context, const char *name, const char *value)
{
	struct engine *engine = context;
	unsigned long number = strtoul(name, NULL, 10);
	char *dir;

	if (!number || number >= MAX_DRIVES)
		return -EUCLEAN;
	engine->drives[number].id = strtoull(value, &dir, 16);
	return set_dir(engine, &engine->drives[number], dir + (*dir == ' '));
}

int main_drive_open(struct engine *engine, const struct engine_config *config,
                    struct problem *problem)
{
	struct disk_drive *drive = &engine->drives[0];
	struct disk_identity identity;

	if (!disk_read_identity(config->disk_dir, &identity) && identity.drive)
		return problem_set(problem, -EINVAL,
		                   "%s is an extra drive, and has no catalog; give it to " OPTION
		                   ", and --disk-dir the folder that it was used with",
		                   config->disk_dir);
	if (set_dir(engine, drive, config->disk_dir))
		return problem_set(problem, -ENOMEM, "out of memory");
	int err = disk_open(config->disk_dir, "--disk-dir",
	                    config->resumption ? config->resumption->disk_lock : -1, &drive->disk,
	                    problem);

	engine->disk = drive->disk;
	drive->configured = true;
	drive->failed = err != 0;
	return err;
}

static struct disk_drive *with_id(struct engine *engine, uint64_t id)
{
	each_drive (drive, engine)
		if (drive->number && drive->id == id)
			return drive;
	return NULL;
}

/* The drive that was last at this path, unless it has been found at another. */
static struct disk_drive *expected_at(struct engine *engine, const char *dir)
{
	each_drive (drive, engine)
		if (!drive->configured && !strcmp(drive->dir, dir))
			return drive;
	/* If another drive has taken a missing one's path, the two may have changed places. */
	each_drive (drive, engine)
		each_drive (other, engine)
			if (!drive->configured && other->configured &&
			    !strcmp(drive->dir, other->dir))
				return set_dir(engine, drive, dir) ? NULL : drive;
	return NULL;
}

/* Takes the folder for a drive that the catalog knows, if it has such an identity. */
static int recognise(struct engine *engine, const char *dir, struct disk_drive **out,
                     struct problem *problem)
{
	struct disk_identity identity;

	*out = disk_read_identity(dir, &identity) ? NULL : with_id(engine, identity.drive);
	if (!*out)
		return 0;
	if ((*out)->configured)
		return problem_set(problem, -EINVAL,
		                   "%s and %s are the same drive, or one is a copy of the other; "
		                   "give " OPTION " only one of them",
		                   (*out)->dir, dir);
	int err = drive_check_user(engine, dir, problem);

	if (err)
		return err;
	(*out)->configured = true;
	return set_dir(engine, *out, dir) ? problem_set(problem, -ENOMEM, "out of memory") : 0;
}

/* A new drive may hold only what a catalog of this disk folder wrote, and has lost since. */
static int check_unknown(struct engine *engine, struct disk *disk, const char *dir,
                         struct problem *problem)
{
	static const char *const names[] = {DISK_IDENTITY_FILE, DISK_GENERATION_FILE, NULL};
	struct disk_identity identity, own;
	char path[PATH_MAX], folder[64];
	bool has_data = false;
	int err = disk_read_identity(dir, &identity);
	bool is_own = !err && identity.drive && !disk_read_identity(engine->drives[0].dir, &own) &&
	              own.owner == identity.owner;
	bool is_foreign = !err && !is_own;

	if (!err || err == -ENOENT)
		err = disk_has_data(disk, &has_data);
	text_format(path, sizeof(path), "%s/catalog.db", dir);
	if (!err && (is_foreign || (has_data && (!is_own || stored_facts(engine)->node_id)) ||
	             !access(path, F_OK)))
		return problem_set(problem, -EEXIST,
		                   "%s holds data of another disk folder than %s; "
		                   "empty it, or choose another " OPTION,
		                   dir, engine->drives[0].dir);
	if (!err && has_data && !(err = disk_set_aside(disk, names, folder, sizeof(folder))))
		log_error("the catalog does not know what %s held, which is set aside in %s", dir,
		          folder);
	return err ? problem_set(problem, err,
	                         "cannot read %s: %s; mend that, or choose another " OPTION, dir,
	                         strerror(-err))
	           : 0;
}

/* It has no identity yet, and takes no slots, until drives_record(). */
static int add_new(struct engine *engine, const char *dir, struct disk_drive **out,
                   struct problem *problem)
{
	struct disk_drive *drive = &engine->drives[1];

	while (drive < engine->drives + MAX_DRIVES && (drive->dir || drive->used))
		drive++;
	if (drive == engine->drives + MAX_DRIVES)
		return problem_set(problem, -E2BIG,
		                   "%s would make more than %d drives; leave out an " OPTION, dir,
		                   MAX_DRIVES);
	if (set_dir(engine, drive, dir))
		return problem_set(problem, -ENOMEM, "out of memory");
	int err = disk_open(dir, OPTION, -1, &drive->disk, problem);

	if (!err)
		err = check_unknown(engine, drive->disk, dir, problem);
	if (!err)
		err = drive_prepare(engine, drive->disk, problem);
	drive->configured = true;
	*out = drive;
	return err;
}

static void set_size(struct disk_drive *drive, uint64_t size, double percent)
{
	drive->size = size;
	drive->percent = size ? 0 : percent > 0 ? percent : 80;
}

/* Only a drive that another process has stops the start. Any other that is amiss has failed. */
static int open_known(struct engine *engine, struct disk_drive *drive, struct problem *problem)
{
	drive->configured = true;
	if (drive_open_in_time(engine, drive) != -EBUSY)
		return 0;
	return problem_set(problem, -EBUSY,
	                   "the drive %s is in use by another tierfs; stop that one, or choose "
	                   "another " OPTION,
	                   drive->dir);
}

static int open_extra(struct engine *engine, const struct engine_config *config,
                      struct problem *problem)
{
	struct disk_drive *found[MAX_DRIVES];
	int err = config->extra_disk_count < MAX_DRIVES
	                  ? 0
	                  : problem_set(problem, -E2BIG, OPTION " may be given %d times at most",
	                                MAX_DRIVES - 1);

	for (size_t i = 0; !err && i < config->extra_disk_count; i++)
		err = recognise(engine, config->extra_disks[i].dir, &found[i], problem);
	for (size_t i = 0; !err && i < config->extra_disk_count; i++) {
		const struct extra_disk *extra = &config->extra_disks[i];
		struct disk_drive *drive = found[i] ? found[i] : expected_at(engine, extra->dir);

		/* It has been emptied and forgotten. */
		if (!drive && extra->drain)
			continue;
		err = drive ? open_known(engine, drive, problem)
		            : add_new(engine, extra->dir, &drive, problem);
		if (err)
			break;
		drive->closed = extra->drain;
		set_size(drive, extra->size, extra->percent);
	}
	return err;
}

int drives_open(struct engine *engine, const struct engine_config *config, struct problem *problem)
{
	uint64_t bytes[MAX_DRIVES];
	int err = catalog_each_note(engine->catalog, NOTE_KIND, read_note, engine);

	if (!err)
		err = generations_load(engine);
	if (!err)
		err = catalog_drive_bytes(engine->catalog, bytes);
	for (unsigned i = 0; !err && i < MAX_DRIVES; i++)
		drive_charge(engine, i, bytes[i]);
	set_size(&engine->drives[0], config->disk_size, config->disk_percent);
	if (err)
		return problem_set(
		        problem, err,
		        "cannot read the disk folder %s: %s; choose another with --disk-dir",
		        config->disk_dir, strerror(-err));
	err = open_extra(engine, config, problem);
	return err ? err : drive_prepare(engine, engine->disk, problem);
}

static int choose_id(uint64_t *id)
{
	if (getrandom(id, sizeof(*id), 0) != sizeof(*id))
		return -EIO;
	*id |= 1;
	return 0;
}

static int give_identity(struct engine *engine, struct disk_drive *drive)
{
	struct disk_identity identity = {0};
	int err = disk_read_identity(engine->drives[0].dir, &identity);

	if (err == -ENOENT && !(err = choose_id(&identity.owner)))
		err = disk_write_identity(engine->disk, &identity);
	if (!err)
		err = choose_id(&identity.drive);
	if (!err)
		err = disk_write_identity(drive->disk, &identity);
	if (!err)
		drive->id = identity.drive;
	return err;
}

static int record(struct engine *engine, struct disk_drive *drive)
{
	char name[16], value[PATH_MAX + 32];
	bool is_new = !drive->id;
	int err = is_new ? give_identity(engine, drive) : 0;

	text_format(name, sizeof(name), "%u", drive->number);
	text_format(value, sizeof(value), "%" PRIx64 " %s", drive->id, drive->dir);
	if (!err)
		err = commit_note(engine, NOTE_KIND, name, value);
	/* A drive that had data and no note would be taken for that of a lost catalog. */
	if (!err && is_new && !(err = catalog_sync(engine->catalog)))
		drive_set_failed(engine, drive, false);
	if (err && is_new)
		drive->id = 0;
	if (!err && !drive->failed)
		drive_note_user(engine, drive->dir);
	return err;
}

int drives_record(struct engine *engine)
{
	int err = 0;

	each_drive (drive, engine)
		if (!err && drive->number && drive->disk)
			err = record(engine, drive);
	return err;
}

void drives_leave_out_new(struct engine *engine)
{
	each_drive (drive, engine) {
		if (!drive->number || drive->id)
			continue;
		log_warn("there is no room to record the new drive %s, so it is not used; "
		         "free some space, and run `tierctl restart`",
		         drive->dir);
		disk_close(drive->disk);
		free(drive->dir);
		drive->disk = NULL;
		drive->dir = NULL;
		drive->configured = false;
	}
}

bool drive_forget(struct engine *engine, struct disk_drive *drive)
{
	char name[16];

	/* A power loss must bring back no row that points to it. */
	if (commit_durably(engine))
		return false;
	drive->configured = false;
	drive_set_failed(engine, drive, true);
	text_format(name, sizeof(name), "%u", drive->number);
	if (!drive_try_close(engine, drive) || commit_note(engine, NOTE_KIND, name, NULL))
		return false;
	facts_changed(engine);
	if (commit_durably(engine))
		return false;
	engine_unlock(engine);
	/* A drive of another time may hold what another catalog needs. */
	int err = drive_check_generation(drive) ? 0 : disk_erase(drive->dir, drive->id);

	engine_lock(engine);
	if (err)
		log_warn("cannot remove tierfs's folders from %s: %s", drive->dir, strerror(-err));
	log_info("the drive %s is empty, and no longer used", drive->dir);
	drive->former_dir = drive->dir;
	drive->dir = NULL;
	drives_measure(engine);
	return true;
}
