/* The drives of the disk tier. */
#include "cache/core/drives.h"

#include "cache/core/health.h"
#include "util/thread.h"

#include <sys/resource.h>

/* Left free on the filesystem, for the catalog and the filesystem's own bookkeeping. */
#define DISK_MARGIN (4 * MIB)

/* How many of the drives that may take slots draw on this one's free space. */
static unsigned count_sharers(const struct engine *engine, const struct disk_drive *drive)
{
	unsigned count = 1;

	each_drive (other, engine)
		count += other != drive && other->disk && !other->closed &&
		         disk_facts(other->disk)->device == disk_facts(drive->disk)->device;
	return count;
}

static void set_limit(const struct engine *engine, struct disk_drive *drive)
{
	uint64_t capacity = drive->written + drive->available / count_sharers(engine, drive);

	/* A share is settled by the end of the start, or when the drive first serves. */
	if (drive->percent > 0 && (!drive->size || !engine->threads_running))
		drive->size = max_u64((uint64_t)((double)capacity * drive->percent / 100),
		                      ENGINE_MIN_DISK);
	drive->limit = min_u64(drive->size, excess(capacity, DISK_MARGIN));
}

/* Other programs use the filesystems too, so the limits follow what they can really give. */
void drives_measure(struct engine *engine)
{
	struct budget *budget = &engine->disk_budget;
	uint64_t size = 0, limit = 0;
	unsigned open = 0;

	engine->unreadable_drives = 0;
	each_drive (drive, engine) {
		engine->unreadable_drives |= (uint64_t)!drive_accepts(drive, DISK_READ)
		                             << drive->number;
		/* What such a drive holds is in neither the others' way nor their reach. */
		if (!drive_takes_slots(drive)) {
			drive->limit = 0;
			size += drive->used;
			limit += drive->used;
			continue;
		}
		set_limit(engine, drive);
		size += drive->size;
		limit += drive->limit;
		open++;
	}
	/* Pages are not split, so all drives but one may be left with too little for one (W2). */
	budget->size = excess(size, excess(open, 1) * ENGINE_PAGE);
	budget->limit = excess(limit, excess(open, 1) * ENGINE_PAGE);
}

/* Having room matters most, and then not being busy. Without room, the emptiest will do. */
static bool is_better(const struct disk_drive *drive, const struct disk_drive *best,
                      uint64_t length)
{
	uint64_t room = excess(drive->limit, drive->used),
	         best_room = excess(best->limit, best->used);
	bool busy = drive->write_batches >= MAX_WRITE_BATCHES;

	if (room < length || best_room < length)
		return room > best_room;
	if (busy != (best->write_batches >= MAX_WRITE_BATCHES))
		return !busy;
	return drive->turn < best->turn;
}

struct disk_drive *drive_choose(struct engine *engine, uint64_t length, uint64_t mask)
{
	struct disk_drive *best = NULL;

	assert_locked(engine);
	each_drive (drive, engine)
		if (drive_takes_slots(drive) && mask >> drive->number & 1 &&
		    (!best || is_better(drive, best, round_up(length, DISK_BLOCK))))
			best = drive;
	return best;
}

/* This is start-time fair queueing. A drive that was passed over saves up no turns. */
void drive_take_turn(struct engine *engine, struct disk_drive *drive, uint64_t bytes)
{
	double now = drive->turn;
	uint64_t room = excess(drive->limit, drive->used) + drive->limit / 64 + 1;

	each_drive (other, engine)
		other->turn = other->turn > now ? other->turn - now : 0;
	drive->turn = (double)(bytes * max_u64(drive->write_batches, 1)) / (double)room;
}

void drive_charge(struct engine *engine, unsigned number, uint64_t bytes)
{
	assert_locked(engine);
	engine->drives[number].used += bytes;
	engine->disk_budget.used += bytes;
}

void drive_refund(struct engine *engine, unsigned number, uint64_t bytes)
{
	assert_locked(engine);
	engine->drives[number].used -= bytes;
	engine->disk_budget.used -= bytes;
	engine->disk_budget.measured_at = 0;
	pthread_cond_broadcast(&engine->space_changed);
}

/* A lack of space says nothing against the drive. */
static bool is_suspicious(int err)
{
	return err && err != -ENOSPC && err != -EOPNOTSUPP && err != -ENODEV;
}

static void batch_ended(void *context)
{
	struct drive_job *job = context;
	struct engine *engine = job->engine;

	engine_lock(engine);
	for (size_t i = 0; i < disk_batch_count(job->batch); i++)
		if (is_suspicious(disk_batch_result(job->batch, i)))
			drive_suspect(engine, job->drive);
	list_remove(&job->link);
	job->ended(job, true);
	engine_unlock(engine);
}

void drive_submit(struct drive_job *job)
{
	assert_locked(job->engine);
	if (!drive_accepts(job->drive, disk_batch_op(job->batch, 0))) {
		job->ended(job, false);
		return;
	}
	job->began = clock_now();
	list_append(&job->drive->jobs, &job->link);
	disk_batch_submit(job->batch, batch_ended, job);
}

/* One request of drives_run(). */
struct awaited {
	struct drive_job job;
	size_t *left;
	pthread_cond_t *all_ended;
};

static void awaited_ended(struct drive_job *job, bool on_drive_thread)
{
	struct awaited *awaited = CONTAINER_OF(job, struct awaited, job);

	(void)on_drive_thread;
	if (!--*awaited->left)
		pthread_cond_signal(awaited->all_ended);
}

/* Called unlocked. */
static struct disk_batch *batch_of(struct disk *disk, const struct drive_request *request)
{
	size_t length = request->data ? request->request.length : 0;
	struct disk_batch *batch = disk_batch_new(disk, 1, round_up(length, DISK_BLOCK));

	if (batch)
		disk_batch_add(batch, request->request);
	if (batch && length && request->request.op == DISK_WRITE)
		memcpy(disk_batch_data(batch, 0), request->data, length);
	return batch;
}

/* Called unlocked. Frees the batch. */
static int result_of(const struct drive_job *job, const struct drive_request *request)
{
	if (!job->batch)
		return job->drive ? -ENOMEM : -ENODEV;
	int err = disk_batch_result(job->batch, 0);

	if (!err && request->request.op == DISK_READ)
		memcpy(request->data, disk_batch_data(job->batch, 0), request->request.length);
	disk_batch_free(job->batch);
	return err;
}

/* Returns the first error. Waits. */
static int settle_errors(struct engine *engine, struct drive_request *requests, size_t count)
{
	uint64_t probed = 0;
	int err = 0;

	for (struct drive_request *request = requests; request < requests + count; request++) {
		uint64_t bit = (uint64_t)1 << request->drive;

		if (is_suspicious(request->err)) {
			if (probed & bit ? drive_has_failed(engine, request->drive)
			                 : drive_confirm_failure(engine, request->drive))
				request->err = -ENODEV;
			probed |= bit;
		}
		err = err ? err : request->err;
	}
	return err;
}

int drives_run(struct engine *engine, struct drive_request *requests, size_t count)
{
	struct awaited *all = count ? calloc(count, sizeof(*all)) : NULL;
	pthread_cond_t all_ended;
	size_t left = 0;

	for (size_t i = 0; i < count; i++) {
		struct disk_drive *drive = &engine->drives[requests[i].drive];
		bool accepted = drive_accepts(drive, requests[i].request.op);

		requests[i].err = -ENOMEM;
		drive->users += all && accepted;
		if (all)
			all[i] = (struct awaited){{.engine = engine,
			                           .drive = accepted ? drive : NULL,
			                           .ended = awaited_ended},
			                          &left,
			                          &all_ended};
	}
	if (!all)
		return count ? -ENOMEM : 0;
	engine_unlock(engine);
	for (size_t i = 0; i < count; i++)
		if (all[i].job.drive)
			left += (all[i].job.batch =
			                 batch_of(all[i].job.drive->disk, &requests[i])) != NULL;
	thread_cond_init(&all_ended);
	engine_lock(engine);
	for (size_t i = 0; i < count; i++)
		if (all[i].job.batch)
			drive_submit(&all[i].job);
	while (left)
		engine_wait(engine, &all_ended, NULL);
	engine_unlock(engine);
	pthread_cond_destroy(&all_ended);
	for (size_t i = 0; i < count; i++)
		requests[i].err = result_of(&all[i].job, &requests[i]);
	engine_lock(engine);
	for (size_t i = 0; i < count; i++)
		if (all[i].job.drive)
			all[i].job.drive->users--;
	free(all);
	return settle_errors(engine, requests, count);
}

int drives_sync(struct engine *engine)
{
	struct drive_request requests[MAX_DRIVES];
	size_t count = 0;

	each_drive (drive, engine)
		if (!drive->failed)
			requests[count++] = (struct drive_request){.drive = drive->number,
			                                           .request.op = DISK_SYNC_ALL};
	drives_run(engine, requests, count);
	for (size_t i = 0; i < count; i++)
		if (requests[i].err && requests[i].err != -ENODEV)
			return requests[i].err;
	return 0;
}

/* Ends the jobs that the drive no longer accepts. */
static void abandon_jobs(struct disk_drive *drive)
{
	list_each (link, &drive->jobs) {
		struct drive_job *job = CONTAINER_OF(link, struct drive_job, link);

		/* If it cannot be abandoned it has just ended, and its thread waits for the lock.
		 */
		if (!drive_accepts(drive, disk_batch_op(job->batch, 0)) &&
		    disk_batch_abandon(job->batch)) {
			list_remove(link);
			job->ended(job, false);
		}
	}
}

void drive_set_failed(struct engine *engine, struct disk_drive *drive, bool failed)
{
	assert_locked(engine);
	assert_rule(W4,
	            failed || !drive->failed || (drive->disk && !drive_has_old_requests(drive)));
	engine->drive_changes += failed != drive->failed;
	if (failed && !drive->failed) {
		drive->failed_at = clock_now();
		drive->sync_failures++;
	}
	drive->failed = failed;
	drive_set_readable(engine, drive, failed && drive->readable);
}

void drive_set_readable(struct engine *engine, struct disk_drive *drive, bool readable)
{
	drive->readable = readable;
	drives_measure(engine);
	abandon_jobs(drive);
}

bool drive_has_old_requests(const struct disk_drive *drive)
{
	int64_t oldest = drive_oldest_request(drive);

	return oldest && oldest <= drive->failed_at;
}

int64_t drive_transfer_age(const struct disk_drive *drive)
{
	list_each (link, &drive->jobs) {
		const struct drive_job *job = CONTAINER_OF(link, struct drive_job, link);
		enum disk_op op = disk_batch_op(job->batch, 0);

		if (op == DISK_READ || op == DISK_WRITE)
			return clock_now() - job->began;
	}
	return 0;
}

int64_t drive_oldest_request(const struct disk_drive *drive)
{
	return drive->disk ? disk_oldest_request(drive->disk) : 0;
}

int drive_prepare(const struct engine *engine, struct disk *disk, struct problem *problem)
{
	struct rlimit descriptors;
	int err = disk_prepare(disk, problem);

	if (getrlimit(RLIMIT_NOFILE, &descriptors))
		descriptors.rlim_cur = 0;
	if (!err && (err = disk_start(disk, engine->io_uring,
	                              (unsigned)min_u64(descriptors.rlim_cur / 128 + 2, 8192))))
		problem_set(problem, err, "cannot start a thread: %s; raise the limit on processes",
		            strerror(-err));
	return err;
}

/* The slots of the old drive stay, and are found to be damaged when they are read. */
static int replace_with_blank(const struct engine *engine, const struct disk_drive *drive,
                              struct disk_identity *identity)
{
	if (disk_read_identity(engine->drives[0].dir, identity))
		return -ENOENT;
	identity->drive = drive->id;
	int err = disk_adopt_blank(drive->dir, identity);

	if (!err)
		log_warn("the blank folder %s takes the place of the drive that was there",
		         drive->dir);
	return err;
}

int drive_check_generation(const struct disk_drive *drive)
{
	uint64_t found;
	int err = disk_read_generation(drive->dir, &found);

	if (err || !found)
		return err;
	return found == drive->generations[0] || found == drive->generations[1] ? 0 : -ESTALE;
}

int drive_attach(struct engine *engine, struct disk_drive *drive, struct problem *problem)
{
	struct disk_identity identity;
	struct disk *disk;
	int err = disk_read_identity(drive->dir, &identity);

	if (err == -ENOENT)
		err = replace_with_blank(engine, drive, &identity);
	if (err || identity.drive != drive->id)
		return !err || err == -ENOENT || err == -ENOTDIR ? -ENODEV : err;
	err = disk_open(drive->dir, "--extra-disk", -1, &disk, problem);
	if (err)
		return err;
	err = drive_check_generation(drive);
	if (!err)
		err = drive_prepare(engine, disk, problem);
	if (err) {
		disk_close(disk);
		return err;
	}
	engine_lock(engine);
	drive->disk = disk;
	return unlock_and_return(engine, 0);
}

int drives_create(struct engine *engine)
{
	engine->drives = calloc(MAX_DRIVES, sizeof(*engine->drives));
	for (unsigned i = 0; engine->drives && i < MAX_DRIVES; i++) {
		engine->drives[i] = (struct disk_drive){.number = i, .failed = true};
		list_init(&engine->drives[i].jobs);
	}
	return engine->drives ? 0 : -ENOMEM;
}

void drives_destroy(struct engine *engine)
{
	/* A drive's thread may still be releasing the lock, but none is waiting for it. */
	for (unsigned i = 0; engine->drives && i < MAX_DRIVES; i++) {
		assert(list_empty(&engine->drives[i].jobs));
		if (engine->drives[i].disk)
			disk_close(engine->drives[i].disk);
		free(engine->drives[i].dir);
		free(engine->drives[i].former_dir);
	}
	free(engine->drives);
}
