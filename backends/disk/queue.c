/*
 * A drive's batches, and the threads that run them. A read or a write goes this way:
 *
 *   submitted --> a worker opens its file --> the ring --> ended
 *       '------ if that is open already -------^  |          ^
 *                                                 '-> a worker, if it failed or fell short
 *
 * Plain system calls finish a short transfer, and name the cause of a failed one.
 */
#include "backends/disk/private.h"

#include "util/clock.h"
#include "util/log.h"
#include "util/thread.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_WORKERS 12
/* A buffer up to this size comes from the heap. A larger one is a huge page, which is used again.
 */
#define SMALL_BUFFER (64 * KIB)
#define MAX_SPARE_BUFFERS 24

/* One request. The first of some neighbours stands for them all. */
struct item {
	struct list link; /* in for_ring or for_workers */
	struct disk_batch *batch;
	struct disk_request request; /* with its length rounded up */
	char *data;
	uint32_t run; /* how many items it stands for; 0 if an earlier one stands for it */
	struct open_file *file;
	int err;
};

struct disk_batch {
	struct disk *disk;
	struct list link; /* in `running`, and then on a list of those that have ended */
	int64_t submitted_at;
	void (*ended)(void *context);
	void *context;
	char *buffer;
	size_t buffer_size, filled, count, room, last_run;
	size_t pending; /* runs that have not ended */
	bool has_results, abandoned, freed;
	struct item items[];
};

struct disk_queue {
	struct ring *ring; /* NULL without io_uring */
	pthread_t ring_thread;

	pthread_mutex_t
	        lock; /* guards the rest, and what changes in a batch once it is submitted */
	pthread_cond_t work;
	struct list running; /* batches, oldest first */
	struct list for_ring, for_workers;
	pthread_t workers[MAX_WORKERS];
	unsigned worker_count, idle_workers, queued;
	bool ring_sleeps, closing;
	void *spare_buffers[MAX_SPARE_BUFFERS];
	size_t spare_count;
};

static bool is_transfer(enum disk_op op)
{
	return op == DISK_READ || op == DISK_WRITE;
}

static void *take_huge_buffer(struct disk_queue *queue)
{
	pthread_mutex_lock(&queue->lock);
	void *buffer = queue->spare_count ? queue->spare_buffers[--queue->spare_count] : NULL;

	pthread_mutex_unlock(&queue->lock);
	/* A huge page goes to the device as one segment. Without one, I/O is only slower. */
	if (!buffer && (buffer = aligned_alloc(DISK_BUFFER_SIZE, DISK_BUFFER_SIZE)))
		madvise(buffer, DISK_BUFFER_SIZE, MADV_HUGEPAGE);
	return buffer;
}

struct disk_batch *disk_batch_new(struct disk *disk, size_t count, size_t bytes)
{
	struct disk_batch *batch = malloc(sizeof(*batch) + count * sizeof(struct item));

	assert(bytes <= DISK_BUFFER_SIZE && bytes % DISK_BLOCK == 0);
	if (!batch)
		return NULL;
	*batch = (struct disk_batch){.disk = disk, .buffer_size = bytes, .room = count};
	if (bytes)
		batch->buffer = bytes > SMALL_BUFFER ? take_huge_buffer(disk->queue)
		                                     : aligned_alloc(DISK_BLOCK, bytes);
	if (bytes && !batch->buffer) {
		free(batch);
		return NULL;
	}
	return batch;
}

/* Called locked. */
static void destroy(struct disk_queue *queue, struct disk_batch *batch)
{
	if (batch->buffer_size > SMALL_BUFFER && queue->spare_count < MAX_SPARE_BUFFERS)
		queue->spare_buffers[queue->spare_count++] = batch->buffer;
	else
		free(batch->buffer);
	free(batch);
}

void disk_batch_free(struct disk_batch *batch)
{
	if (!batch)
		return;
	struct disk_queue *queue = batch->disk->queue;

	pthread_mutex_lock(&queue->lock);
	assert(!batch->pending || batch->abandoned);
	batch->freed = true;
	if (!batch->pending)
		destroy(queue, batch);
	pthread_mutex_unlock(&queue->lock);
}

static bool follows(const struct disk_request *last, const struct disk_request *next)
{
	return is_transfer(next->op) && next->op == last->op && next->name.id == last->name.id &&
	       next->name.ino == last->name.ino && next->name.staged == last->name.staged &&
	       next->offset == last->offset + last->length;
}

void disk_batch_add(struct disk_batch *batch, struct disk_request request)
{
	struct item *item = &batch->items[batch->count];
	uint64_t length = request.length;

	assert(batch->count < batch->room && request.offset % DISK_BLOCK == 0);
	request.length = round_up(length, DISK_BLOCK);
	*item = (struct item){.batch = batch, .request = request};
	if (is_transfer(request.op)) {
		item->data = batch->buffer + batch->filled;
		batch->filled += request.length;
		assert(batch->filled <= batch->buffer_size);
	}
	/* The buffer may hold another file's bytes. */
	if (request.op == DISK_WRITE)
		memset(item->data + length, 0, request.length - length);
	if (!batch->count || !follows(&item[-1].request, &request))
		batch->last_run = batch->count;
	batch->items[batch->last_run].run++;
	batch->count++;
}

void *disk_batch_data(const struct disk_batch *batch, size_t index)
{
	return batch->items[index].data;
}

size_t disk_batch_count(const struct disk_batch *batch)
{
	return batch->count;
}

enum disk_op disk_batch_op(const struct disk_batch *batch, size_t index)
{
	return batch->items[index].request.op;
}

int disk_batch_result(const struct disk_batch *batch, size_t index)
{
	int err = batch->has_results ? batch->items[index].err : -ENODEV;

	return err == -EDQUOT ? -ENOSPC : err;
}

static struct disk_request run_request(const struct item *item)
{
	const struct disk_request *last = &item[item->run - 1].request;
	struct disk_request request = item->request;

	request.length = last->offset + last->length - request.offset;
	return request;
}

static void *work(void *context);

/* Called locked. */
static int add_worker(struct disk *disk)
{
	struct disk_queue *queue = disk->queue;
	int err = thread_start(&queue->workers[queue->worker_count], "drive", work, disk);

	queue->worker_count += !err;
	queue->idle_workers += !err;
	return err;
}

/* Called locked. */
static void give_to_workers(struct disk *disk, struct item *item)
{
	struct disk_queue *queue = disk->queue;

	list_append(&queue->for_workers, &item->link);
	if (++queue->queued > queue->idle_workers && queue->worker_count < MAX_WORKERS &&
	    !queue->closing) {
		int err = add_worker(disk);

		if (err)
			log_warn("cannot start another drive thread: %s", strerror(-err));
	}
	pthread_cond_signal(&queue->work);
}

/* Called locked. */
static void give_to_ring(struct disk_queue *queue, struct item *item)
{
	list_append(&queue->for_ring, &item->link);
	if (queue->ring_sleeps)
		ring_wake(queue->ring);
	queue->ring_sleeps = false;
}

void disk_batch_submit(struct disk_batch *batch, void (*ended)(void *context), void *context)
{
	struct disk *disk = batch->disk;
	struct disk_queue *queue = disk->queue;

	assert(batch->count && !batch->ended);
	batch->ended = ended;
	batch->context = context;
	pthread_mutex_lock(&queue->lock);
	batch->submitted_at = clock_now();
	list_append(&queue->running, &batch->link);
	for (size_t i = 0; i < batch->count; i += batch->items[i].run) {
		struct item *item = &batch->items[i];
		struct disk_request request = run_request(item);

		batch->pending++;
		if (queue->ring && is_transfer(request.op) &&
		    (item->file = open_file_if_ready(disk, &request)))
			give_to_ring(queue, item);
		else
			give_to_workers(disk, item);
	}
	pthread_mutex_unlock(&queue->lock);
}

bool disk_batch_abandon(struct disk_batch *batch)
{
	struct disk_queue *queue = batch->disk->queue;

	pthread_mutex_lock(&queue->lock);
	bool abandoned = batch->abandoned = batch->pending > 0;

	pthread_mutex_unlock(&queue->lock);
	return abandoned;
}

int64_t disk_oldest_request(struct disk *disk)
{
	struct disk_queue *queue = disk->queue;

	pthread_mutex_lock(&queue->lock);
	int64_t since =
	        list_empty(&queue->running)
	                ? 0
	                : CONTAINER_OF(queue->running.next, struct disk_batch, link)->submitted_at;

	pthread_mutex_unlock(&queue->lock);
	return since;
}

/* Ends a run whose items have their results, and tells the owner if it was the batch's last. */
static void end_run(struct disk *disk, struct item *item)
{
	struct disk_queue *queue = disk->queue;
	struct disk_batch *batch = item->batch;

	if (item->file)
		open_file_release(disk, item->file, item->err != 0);
	pthread_mutex_lock(&queue->lock);
	bool last = !--batch->pending, tell = last && !batch->abandoned;

	if (last)
		list_remove(&batch->link);
	if (tell)
		batch->has_results = true;
	else if (last && batch->freed)
		destroy(queue, batch);
	pthread_mutex_unlock(&queue->lock);
	if (tell)
		batch->ended(batch->context);
}

static void set_results(struct item *item, int err)
{
	for (uint32_t i = 0; i < item->run; i++)
		item[i].err = err;
}

static void transfer_by_syscall(struct item *item)
{
	struct disk_request request = run_request(item);

	set_results(item, open_file_transfer(item->file, &request, item->data));
	if (!item->err || item->run == 1 || request.op != DISK_READ)
		return;
	/* One bad block must not condemn its neighbours. */
	for (uint32_t i = 0; i < item->run; i++)
		item[i].err = open_file_transfer(item->file, &item[i].request, item[i].data);
}

/* Returns false if the run is for the ring to make. */
static bool perform(struct disk *disk, struct item *item)
{
	struct disk_request request = run_request(item);

	if (!is_transfer(request.op)) {
		item->err = disk_perform(disk, &request);
		return true;
	}
	if (!item->file) {
		set_results(item, open_file_prepare(disk, &request, &item->file));
		if (item->err || disk->queue->ring)
			return item->err;
	}
	transfer_by_syscall(item);
	return true;
}

static void *work(void *context)
{
	struct disk *disk = context;
	struct disk_queue *queue = disk->queue;

	pthread_mutex_lock(&queue->lock);
	while (!queue->closing) {
		struct list *link = list_shift(&queue->for_workers);

		if (!link) {
			pthread_cond_wait(&queue->work, &queue->lock);
			continue;
		}
		struct item *item = CONTAINER_OF(link, struct item, link);
		bool abandoned = item->batch->abandoned;

		queue->queued--;
		queue->idle_workers--;
		pthread_mutex_unlock(&queue->lock);
		bool ended = abandoned || perform(disk, item);

		if (ended)
			end_run(disk, item);
		pthread_mutex_lock(&queue->lock);
		if (!ended)
			give_to_ring(queue, item);
		queue->idle_workers++;
	}
	pthread_mutex_unlock(&queue->lock);
	return NULL;
}

/* Returns how many requests it has taken out of the ring. */
static unsigned take_ended(struct disk *disk)
{
	struct disk_queue *queue = disk->queue;
	unsigned count = 0;
	int moved;

	for (struct item *item; (item = ring_take_ended(queue->ring, &moved)); count++) {
		if (moved >= 0 && (uint64_t)moved == run_request(item).length) {
			end_run(disk, item);
			continue;
		}
		pthread_mutex_lock(&queue->lock);
		give_to_workers(disk, item);
		pthread_mutex_unlock(&queue->lock);
	}
	return count;
}

static void *drive_ring(void *context)
{
	struct disk *disk = context;
	struct disk_queue *queue = disk->queue;
	unsigned in_flight = 0;

	pthread_mutex_lock(&queue->lock);
	while (!queue->closing) {
		/* One place in the ring is for its wake-ups. */
		for (struct list *link;
		     in_flight < RING_DEPTH - 1 && (link = list_shift(&queue->for_ring));
		     in_flight++) {
			struct item *item = CONTAINER_OF(link, struct item, link);
			struct disk_request request = run_request(item);

			ring_add(queue->ring, open_file_descriptor(item->file), &request,
			         item->data, item);
		}
		queue->ring_sleeps = true;
		pthread_mutex_unlock(&queue->lock);
		ring_wait(queue->ring);
		pthread_mutex_lock(&queue->lock);
		queue->ring_sleeps = false;
		pthread_mutex_unlock(&queue->lock);
		in_flight -= take_ended(disk);
		pthread_mutex_lock(&queue->lock);
	}
	pthread_mutex_unlock(&queue->lock);
	return NULL;
}

int disk_start(struct disk *disk, bool io_uring, unsigned open_files)
{
	disk->files = open_files_new(open_files);
	struct disk_queue *queue = disk->queue = disk->files ? calloc(1, sizeof(*queue)) : NULL;

	if (!queue)
		return -ENOMEM;
	pthread_mutex_init(&queue->lock, NULL);
	pthread_cond_init(&queue->work, NULL);
	list_init(&queue->running);
	list_init(&queue->for_ring);
	list_init(&queue->for_workers);
	int err = io_uring ? ring_open(&queue->ring) : 0;

	if (err)
		log_warn("%s has no io_uring: %s", disk->path, strerror(-err));
	err = queue->ring ? thread_start(&queue->ring_thread, "drive-ring", drive_ring, disk) : 0;
	if (err) {
		ring_close(queue->ring);
		queue->ring = NULL;
		return err;
	}
	pthread_mutex_lock(&queue->lock);
	err = add_worker(disk);
	pthread_mutex_unlock(&queue->lock);
	return err;
}

bool disk_stop(struct disk *disk)
{
	struct disk_queue *queue = disk->queue;

	if (!queue)
		return true;
	pthread_mutex_lock(&queue->lock);
	bool stuck = !list_empty(&queue->running);

	queue->closing = true;
	pthread_cond_broadcast(&queue->work);
	if (queue->ring)
		ring_wake(queue->ring);
	pthread_mutex_unlock(&queue->lock);
	for (unsigned i = 0; i < queue->worker_count + (queue->ring != NULL); i++) {
		pthread_t thread = i < queue->worker_count ? queue->workers[i] : queue->ring_thread;

		if (stuck)
			pthread_detach(thread);
		else
			pthread_join(thread, NULL);
	}
	if (stuck)
		return false;
	ring_close(queue->ring);
	while (queue->spare_count)
		free(queue->spare_buffers[--queue->spare_count]);
	pthread_cond_destroy(&queue->work);
	pthread_mutex_destroy(&queue->lock);
	free(queue);
	return true;
}
