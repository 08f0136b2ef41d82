#include "cache/core/health.h"

#include "backends/disk/probe.h"
#include "cache/core/threads.h"
#include "util/thread.h"

#define DEFAULT_TIMEOUT (4 * SECOND)
/* These are in eighths of the timeout, which is that of a probe. */
#define SUSPECT_AFTER 1    /* a request has the drive probed */
#define REPORT_WAIT 4      /* a report stops waiting */
#define READ_TIMEOUT 4     /* a read shows that a failed drive cannot be read either */
#define REQUEST_TIMEOUT 60 /* a request shows that the drive is frozen, whatever the probe says */
#define THAW_TIMEOUT 60    /* see W7 */

#define TICK (250 * MILLISECOND)
#define PROBE_EVERY SECOND

#define MISSING                                                                               \
	"it is missing; mount it, or for a blank replacement, create a file `" DISK_NEW_DRIVE \
	"` in it"
#define LEFT_OUT "no --extra-disk names it; give it again, or with a size of 0 to give it up"
#define OTHER_TIME                                                                                 \
	"it is older or newer than the catalog; restore both from one backup, or to use it as it " \
	"is, remove its file `" DISK_GENERATION_FILE "`"
#define BROKEN "it gives errors; check it, and mount it again"
#define READ_ONLY "it refuses writes; check it, and make it writable"
#define FROZEN "it does not answer; thaw it, or look at the kernel's log"

/* Counts the runs of one of a thread's duties, so that a caller can wait for one that is to begin.
 */
struct duty {
	uint64_t wanted, begun, ended;
};

struct watch {
	struct engine *engine;
	struct disk_drive *drive;
	pthread_t thread;
	pthread_cond_t work;
	struct duty probes, samples;
	int64_t busy_since; /* while the thread is at a duty */
	int64_t probed_at;
	int error; /* of the latest probe */
	bool started, frozen;
	bool opening;  /* a start waits for it */
	bool has_read; /* the probe that is under way has got that far */
};

struct health {
	struct watch watches[MAX_DRIVES];
	struct list catalog_calls; /* oldest first */
	pthread_cond_t changed;    /* a duty has ended, or a drive has failed */
	int64_t timeout;
	bool stopping;
};

static struct watch *watch_of(const struct engine *engine, const struct disk_drive *drive)
{
	return &engine->health->watches[drive->number];
}

static int64_t eighths(const struct engine *engine, int count)
{
	return engine->health->timeout / 8 * count;
}

static int64_t age_of(int64_t began)
{
	return began ? clock_now() - began : 0;
}

/* Changes of state. */

static void announce(struct engine *engine, const struct disk_drive *drive)
{
	pthread_cond_broadcast(&engine->health->changed);
	pthread_cond_broadcast(&engine->catalog_changed);
	pthread_cond_broadcast(&engine->space_changed);
	engine->hooks->drive_changed(engine, drive);
}

static void fail(struct watch *watch, const char *failure, bool readable, int err)
{
	struct disk_drive *drive = watch->drive;

	if (drive->failure != failure)
		log_error("the drive %s has failed%s%s: %s", drive->dir, err ? " with " : "",
		          err ? strerror(-err) : "", failure);
	drive->failure = failure;
	watch->frozen = !err;
	drive_set_readable(watch->engine, drive, readable);
	if (drive->failed)
		return;
	drive_set_failed(watch->engine, drive, true);
	announce(watch->engine, drive);
}

static void restore(struct watch *watch)
{
	struct disk_drive *drive = watch->drive;

	if (drive->failure)
		log_warn("the drive %s serves again", drive->dir);
	drive->failure = NULL;
	watch->frozen = false;
	drive_set_failed(watch->engine, drive, false);
	announce(watch->engine, drive);
}

/* The drive's thread. */

/* Waits. */
static bool close_if_unused(struct engine *engine, struct disk_drive *drive)
{
	struct disk *disk = drive->disk;

	if (!disk || drive->users || drive->write_batches || drive_oldest_request(drive))
		return !disk;
	drive_set_readable(engine, drive, false);
	drive->disk = NULL;
	engine_unlock(engine);
	disk_close(disk);
	engine_lock(engine);
	return true;
}

/* Opens the drive if need be, and reads from it. -ENODEV if it is not there. Called unlocked. */
static int find_and_read(struct engine *engine, struct disk_drive *drive)
{
	struct disk_identity identity;
	struct problem problem;
	int err = drive->disk ? 0 : drive_attach(engine, drive, &problem);

	if (err || drive->number == CATALOG_DRIVE)
		return err ? err : disk_probe_read(drive->disk);
	err = disk_read_identity(drive->dir, &identity);
	if (err == -ENOENT || (!err && identity.drive != drive->id))
		return -ENODEV;
	return disk_probe_read(drive->disk);
}

/* Waits. */
static void sample(struct watch *watch)
{
	struct engine *engine = watch->engine;
	struct disk_drive *drive = watch->drive;
	uint64_t written = excess(drive->used, drive->writing), available;

	engine_unlock(engine);
	int err = disk_available(drive->disk, &available);

	engine_lock(engine);
	if (err || engine->health->stopping)
		return;
	/* Bytes that were freed meanwhile may be among the available ones too. */
	drive->written = min_u64(written, excess(drive->used, drive->writing));
	drive->available = available;
	drives_measure(engine);
	pthread_cond_broadcast(&engine->space_changed);
}

static const char *failure_of(int err)
{
	return err == -ENODEV ? MISSING : err == -ESTALE ? OTHER_TIME : BROKEN;
}

/* Waits. */
static void probe(struct watch *watch)
{
	struct engine *engine = watch->engine;
	struct disk_drive *drive = watch->drive;

	engine_unlock(engine);
	int err = find_and_read(engine, drive);

	engine_lock(engine);
	watch->has_read = !err;
	bool returning = drive->failed;

	engine_unlock(engine);
	if (!err)
		err = disk_probe_write(drive->disk);
	if (!err && returning)
		err = disk_clear_staging(drive->disk);
	engine_lock(engine);
	bool read_only = watch->has_read && (err == -EROFS || err == -EACCES || err == -EPERM);

	watch->has_read = false;
	watch->error = err;
	watch->probed_at = clock_now();
	if (!err && drive->failed)
		sample(watch);
	if (engine->health->stopping || engine->abandoned || !drive->configured ||
	    (err == -EBUSY && !engine->threads_running))
		return;
	if (err)
		fail(watch, read_only ? READ_ONLY : failure_of(err), read_only, err);
	else if (drive->failed && !drive_has_old_requests(drive))
		restore(watch);
	/* Its files would keep it from being unmounted. */
	if (err && !read_only && drive->number != CATALOG_DRIVE)
		close_if_unused(engine, drive);
}

static void *watch_main(void *argument)
{
	struct watch *watch = argument;
	struct engine *engine = watch->engine;

	engine_lock(engine);
	while (!engine->health->stopping) {
		struct duty *duty = watch->probes.wanted > watch->probes.begun ? &watch->probes
		                                                               : &watch->samples;

		if (duty->wanted == duty->begun) {
			engine_wait_until(engine, &watch->work, 0);
			continue;
		}
		duty->begun++;
		watch->busy_since = clock_now();
		if (duty == &watch->probes && watch->drive->configured)
			probe(watch);
		else if (!watch->drive->failed)
			sample(watch);
		watch->busy_since = 0;
		duty->ended++;
		pthread_cond_broadcast(&engine->health->changed);
	}
	engine_unlock(engine);
	return NULL;
}

/* Asks for a run that begins from now on, unless there can be none. Returns its number, or 0. */
static uint64_t request(struct watch *watch, struct duty *duty)
{
	struct engine *engine = watch->engine;

	assert_locked(engine);
	if (!watch->drive->configured || !(engine->threads_running || watch->opening))
		return 0;
	int err = watch->started ? 0
	                         : thread_start(&watch->thread, "drive-health", watch_main, watch);

	if (err) {
		log_warn("cannot start a thread to watch %s: %s", watch->drive->dir,
		         strerror(-err));
		return 0;
	}
	watch->started = true;
	duty->wanted = duty->begun + 1;
	pthread_cond_signal(&watch->work);
	return duty->wanted;
}

/* Deadlines. */

/* The age of the oldest of SQLite's calls on this drive, or of those that read. */
static int64_t catalog_call_age(const struct watch *watch, bool only_reads)
{
	const struct list *calls = &watch->engine->health->catalog_calls;

	list_each (link, calls) {
		const struct catalog_call *call = CONTAINER_OF(link, struct catalog_call, link);

		if (watch->drive->number == CATALOG_DRIVE && (call->reads || !only_reads))
			return age_of(call->began);
	}
	return 0;
}

static int64_t silence(const struct watch *watch)
{
	return clock_later(clock_later(age_of(watch->busy_since), catalog_call_age(watch, false)),
	                   age_of(drive_oldest_request(watch->drive)));
}

static void check_deadlines(struct watch *watch)
{
	struct engine *engine = watch->engine;
	struct disk_drive *drive = watch->drive;

	if (age_of(watch->busy_since) >= engine->health->timeout && !watch->frozen)
		fail(watch, FROZEN, watch->has_read, 0);
	else if (!drive->failed && drive_transfer_age(drive) >= eighths(engine, REQUEST_TIMEOUT))
		fail(watch, FROZEN, false, 0);
	else if (drive->failed && drive->readable &&
	         clock_later(drive_transfer_age(drive), catalog_call_age(watch, true)) >=
	                 eighths(engine, READ_TIMEOUT))
		drive_set_readable(engine, drive, false);
}

int64_t health_run(struct engine *engine)
{
	each_drive (drive, engine) {
		struct watch *watch = watch_of(engine, drive);

		check_deadlines(watch);
		if (!watch->busy_since &&
		    age_of(watch->probed_at) >= (watch->probed_at ? PROBE_EVERY : 0) &&
		    (drive->failed || silence(watch) >= eighths(engine, SUSPECT_AFTER)))
			drive_suspect(engine, drive);
	}
	return clock_now() + TICK;
}

/* Returns once that run has ended, or the drive is frozen, or at the deadline. Waits. */
static void await_run(struct watch *watch, const struct duty *duty, uint64_t run, int64_t deadline)
{
	struct engine *engine = watch->engine;

	while (duty->ended < run && !watch->frozen && clock_now() < deadline) {
		engine_wait_until(engine, &engine->health->changed,
		                  clock_earlier(deadline, clock_now() + TICK));
		/* The timer ends first at a stop. */
		check_deadlines(watch);
	}
}

/* What the other modules ask. */

void drive_suspect(struct engine *engine, struct disk_drive *drive)
{
	request(watch_of(engine, drive), &watch_of(engine, drive)->probes);
}

bool drive_confirm_failure(struct engine *engine, unsigned number)
{
	struct watch *watch = &engine->health->watches[number];

	if (!watch->drive->failed)
		await_run(watch, &watch->probes, request(watch, &watch->probes), INT64_MAX);
	return watch->drive->failed;
}

bool drives_are_slow(const struct engine *engine)
{
	each_drive (drive, engine)
		if (!drive->failed &&
		    silence(watch_of(engine, drive)) >= eighths(engine, SUSPECT_AFTER))
			return true;
	return false;
}

void drives_await_verdicts(struct engine *engine)
{
	each_drive (drive, engine) {
		struct watch *watch = watch_of(engine, drive);

		if (!drive->failed)
			await_run(watch, &watch->probes, watch->probes.wanted, INT64_MAX);
	}
}

static bool may_thaw(const struct watch *watch)
{
	return watch->frozen &&
	       age_of(watch->drive->failed_at) < eighths(watch->engine, THAW_TIMEOUT);
}

int drive_await_return(struct engine *engine, const struct caller *caller, unsigned number)
{
	struct watch *watch = &engine->health->watches[number];
	int err = 0;

	if (watch->drive->failed && !watch->frozen)
		await_run(watch, &watch->probes, request(watch, &watch->probes), INT64_MAX);
	while (!err && may_thaw(watch))
		err = engine_wait(engine, &engine->health->changed,
		                  caller ? caller : &engine->background);
	return err && caller ? err : watch->drive->failed ? -EIO : 0;
}

bool drives_may_thaw(const struct engine *engine)
{
	each_drive (drive, engine)
		if (may_thaw(watch_of(engine, drive)))
			return true;
	return false;
}

bool drive_is_frozen(const struct engine *engine, const struct disk_drive *drive)
{
	const struct watch *watch = watch_of(engine, drive);

	return watch->frozen || age_of(watch->busy_since) >= eighths(engine, SUSPECT_AFTER);
}

void drive_sample_space(struct engine *engine, struct disk_drive *drive)
{
	struct watch *watch = watch_of(engine, drive);

	if (engine->threads_running)
		request(watch, &watch->samples);
	else if (!disk_available(drive->disk, &drive->available))
		drive->written = excess(drive->used, drive->writing);
}

void drives_await_samples(struct engine *engine)
{
	int64_t deadline = clock_now() + eighths(engine, SUSPECT_AFTER);

	each_drive (drive, engine)
		if (!drive->failed)
			drive_sample_space(engine, drive);
	each_drive (drive, engine) {
		struct watch *watch = watch_of(engine, drive);

		if (!drive->failed && watch->probes.ended == watch->probes.wanted)
			await_run(watch, &watch->samples, watch->samples.wanted, deadline);
	}
	drives_measure(engine);
}

int64_t drives_probe_for_report(struct engine *engine)
{
	int64_t deadline = clock_now() + eighths(engine, REPORT_WAIT);

	each_drive (drive, engine) {
		const struct watch *watch = watch_of(engine, drive);

		if (age_of(watch->probed_at ? watch->probed_at : engine->started_at) >= PROBE_EVERY)
			drive_suspect(engine, drive);
	}
	each_drive (drive, engine) {
		struct watch *watch = watch_of(engine, drive);

		await_run(watch, &watch->probes, watch->probes.wanted, deadline);
	}
	return deadline;
}

int64_t drive_silent_for(const struct engine *engine, const struct disk_drive *drive)
{
	const struct watch *watch = watch_of(engine, drive);

	return drive_is_frozen(engine, drive) ? silence(watch) : 0;
}

const char *drive_failure(const struct disk_drive *drive)
{
	if (!drive->failed)
		return NULL;
	return !drive->configured ? LEFT_OUT : drive->failure ? drive->failure : MISSING;
}

void catalog_call_begin(struct engine *engine, struct catalog_call *call, bool reads)
{
	assert_locked(engine);
	*call = (struct catalog_call){.began = clock_now(), .reads = reads};
	list_append(&engine->health->catalog_calls, &call->link);
}

int drive_open_in_time(struct engine *engine, struct disk_drive *drive)
{
	struct watch *watch = watch_of(engine, drive);

	watch->opening = true;
	await_run(watch, &watch->probes, request(watch, &watch->probes), INT64_MAX);
	watch->opening = false;
	return watch->error;
}

bool drive_try_close(struct engine *engine, struct disk_drive *drive)
{
	struct watch *watch = watch_of(engine, drive);

	assert(drive->failed && !drive->configured);
	await_run(watch, &watch->probes, watch->probes.wanted, INT64_MAX);
	await_run(watch, &watch->samples, watch->samples.wanted, INT64_MAX);
	return !watch->busy_since && close_if_unused(engine, drive);
}

int health_create(struct engine *engine, const struct engine_config *config)
{
	struct health *health = engine->health = calloc(1, sizeof(*health));

	if (!health)
		return -ENOMEM;
	health->timeout = config->drive_timeout ? config->drive_timeout : DEFAULT_TIMEOUT;
	list_init(&health->catalog_calls);
	thread_cond_init(&health->changed);
	for (unsigned i = 0; i < MAX_DRIVES; i++) {
		health->watches[i] = (struct watch){.engine = engine, .drive = &engine->drives[i]};
		thread_cond_init(&health->watches[i].work);
	}
	return 0;
}

void health_destroy(struct engine *engine)
{
	struct health *health = engine->health;

	if (!health)
		return;
	health->stopping = true;
	for (struct watch *watch = health->watches; watch < health->watches + MAX_DRIVES; watch++) {
		if (!watch->started)
			continue;
		pthread_cond_signal(&watch->work);
		engine_unlock(engine);
		pthread_join(watch->thread, NULL);
		engine_lock(engine);
	}
	free(health);
}
