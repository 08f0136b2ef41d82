/*
 * Puts from the bounce buffer. Most of such a put is the kernel making and filling a memory file,
 * so a second thread, the filler, shares that work when puts follow each other in a request.
 *
 * The files of such a run are opened together, filled by whichever thread takes them first, and
 * published in order, each by its own step.
 */
#include "fs/service/private.h"

#include "util/thread.h"

#include <assert.h>

/* A shorter run is almost over by the time that a thread has woken. */
#define MIN_SHARED_PUTS 4
/*
 * A file cannot be dropped until it is published. So all shared runs together take no more than
 * this part of the memory tier, or of a max-size.
 */
#define ROOM_DIVISOR 16

static atomic_uint shared_runs;

/*
 * The smallest puts form no run. Most of their work is making a file, which takes the folder's
 * lock, so two threads would only take turns.
 */
static size_t run_length(const struct step *first)
{
	size_t count = 0;

	for (uint64_t bytes = 0; count <= first->following && count < MAX_RUN_PUTS; count++) {
		const struct wire_step *wire = &first[count].wire;

		if (wire->op != WIRE_PUT || wire->length <= WIRE_SMALL ||
		    !wire_fits(bytes, wire->length, WIRE_BOUNCE_SIZE))
			break;
		bytes += wire->length;
	}
	return max_u64(count, 1);
}

/* Fills the first file that no thread has taken. Returns false if there is none. */
static bool fill_next(struct put_run *run)
{
	size_t index = run->taken++;

	if (index >= run->count)
		return false;
	struct put *put = &run->puts[index];

	if (!put->slot.failure)
		put->slot.failure = write_from_bounce(put->slot.handle, &run->caller, 0,
		                                      run->bounce, put->wire);
	put->filled = true;
	return true;
}

static void await_post(sem_t *semaphore)
{
	while (sem_wait(semaphore))
		assert(errno == EINTR);
}

static void *run_filler(void *context)
{
	struct put_run *run = context;

	for (await_post(&run->filler.offered); !run->filler.stopping;
	     await_post(&run->filler.offered)) {
		while (fill_next(run))
			continue;
		sem_post(&run->filler.finished);
	}
	return NULL;
}

/* The filler stays until the connection ends, as starting one for each run cost all of the gain. */
static bool start_filler(struct put_run *run)
{
	struct filler *filler = &run->filler;

	if (!filler->started)
		filler->started = !sem_init(&filler->offered, 0, 0) &&
		                  !sem_init(&filler->finished, 0, 0) &&
		                  !thread_start(&filler->thread, "fill", run_filler, run);
	return filler->started;
}

/* Takes the offer of a run back, or else waits until the filler has left the run. */
static void recall_filler(struct filler *filler)
{
	if (filler->busy && sem_trywait(&filler->offered))
		await_post(&filler->finished);
	filler->busy = false;
}

/* The smallest of the memory tier and of every max-size above the run's files. */
static uint64_t room_for_run(const struct session *session)
{
	const struct put_run *run = &session->run;
	uint64_t room = session->memory_size, parent = 0;

	for (size_t i = 0; i < run->count; i++) {
		struct statvfs bound = {.f_frsize = KIB, .f_blocks = room / KIB};

		if (!run->puts[i].slot.handle || run->puts[i].slot.parent == parent)
			continue;
		parent = run->puts[i].slot.parent;
		engine_bound_statfs(session->engine, parent, &bound);
		room = min_u64(room, bound.f_blocks * KIB);
	}
	return room;
}

/* Offers the run to the filler, unless other runs use all the processors or all the room. */
static void share(struct session *session)
{
	struct put_run *run = &session->run;
	uint64_t most = min_u64(session->processors / 2,
	                        room_for_run(session) / ROOM_DIVISOR / WIRE_BOUNCE_SIZE);

	run->shared = ++shared_runs <= most && start_filler(run);
	shared_runs -= !run->shared;
	run->filler.busy = run->shared;
	if (run->shared)
		sem_post(&run->filler.offered);
}

static void begin_run(struct session *session, const struct step *first)
{
	struct put_run *run = &session->run;

	run->caller = session->caller;
	run->bounce = session->bounce;
	run->count = run_length(first);
	run->taken = run->served = 0;
	for (size_t i = 0; i < run->count; i++) {
		struct put *put = &run->puts[i];
		int err = put_begin(session, &first[i], &put->slot);

		if (err)
			put->slot = (struct slot){.failure = err};
		put->wire = &first[i].wire;
		put->filled = false;
	}
	if (run->count >= MIN_SHARED_PUTS)
		share(session);
}

/* Discards the puts whose steps have not run. */
static void end_run(struct put_run *run)
{
	run->taken = run->count;
	recall_filler(&run->filler);
	for (; run->served < run->count; run->served++)
		if (run->puts[run->served].slot.handle)
			engine_close(run->puts[run->served].slot.handle);
	shared_runs -= run->shared;
	run->shared = false;
}

int serve_put(struct session *session, const struct step *step)
{
	struct put_run *run = &session->run;

	if (run->served == run->count)
		begin_run(session, step);
	struct put *put = &run->puts[run->served];
	struct slot *slot = &put->slot;

	assert(put->wire == &step->wire);
	while (!put->filled)
		if (!fill_next(run))
			recall_filler(&run->filler);
	/* The puts before this one may have changed what its name stands for. */
	int err = run->served || slot->failure ? put_publish_slot(session, slot)
	                                       : put_publish(session, slot->handle, slot->name);

	step->result->size = slot->size;
	if (slot->handle)
		engine_close(slot->handle);
	if (++run->served == run->count)
		end_run(run);
	return err;
}

void put_runs_stop(struct put_run *run)
{
	struct filler *filler = &run->filler;

	end_run(run);
	if (!filler->started)
		return;
	filler->stopping = true;
	sem_post(&filler->offered);
	pthread_join(filler->thread, NULL);
	sem_destroy(&filler->offered);
	sem_destroy(&filler->finished);
}
