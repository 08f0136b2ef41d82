/* The feed's writer: a queue of encoded changes, and a thread that publishes it in entries. */
#include "cache/feed/writer.h"

#include "cache/feed/entry.h"
#include "util/log.h"
#include "util/thread.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#define MAX_QUEUE (4 * MIB)
#define LOST_LINE_SIZE (sizeof(FEED_LOST_LINE) - 1)
#define RETRY_TICKS 2

/*
 * How long after the time in its name an entry may land, and still be found by the next poll. The
 * writer's and the reader's idea of the remote's clock may each be a second off.
 */
#define MAX_LATENESS (FEED_LOOKBACK - 2 * SECOND)

struct feed_writer {
	const struct feed_config *config;

	/* Only the writer's thread uses these. */
	uint64_t last_stamp; /* the time in the latest name, in microseconds */
	char entry[FEED_ENTRY_MAX];

	struct stoppable thread; /* its lock guards everything below */
	/* Positions in the stream of all lines. The queue holds those from published to noted. */
	uint64_t published, noted;
	uint64_t flush_target; /* a flush waits for this position, so batching does not delay it */
	bool ends_in_loss;     /* the queue's last line is FEED_LOST_LINE */
	uint64_t attempts, last_failed_attempt; /* so that a flush can ignore earlier failures */
	int last_error;
	char queue[MAX_QUEUE + LOST_LINE_SIZE];
};

/*
 * The time for a new name. It keeps rising when the remote's clock steps back a little (F2), but
 * follows a large step, as the readers do.
 */
static uint64_t next_stamp(struct feed_writer *writer)
{
	uint64_t now = remote_clock(writer->config->remote) / MICROSECOND;
	bool small_step_back =
	        now <= writer->last_stamp && writer->last_stamp - now < MAX_LATENESS / MICROSECOND;

	writer->last_stamp = small_step_back ? writer->last_stamp + 1 : now;
	return writer->last_stamp;
}

/* Every attempt has a new name (F2), so it does not matter if a failed one lands after all. */
static int put_entry(struct feed_writer *writer, uint64_t node, size_t size,
                     struct problem *problem)
{
	const struct feed_config *config = writer->config;
	struct feed_key key = feed_key_of((struct feed_name){next_stamp(writer), node});
	struct cancel cancel = stoppable_cancel(&writer->thread, FEED_REQUEST_TIMEOUT);
	struct remote_call call = {.cancel = &cancel, .check = REMOTE_CHECK_RECENT};
	struct remote_object object;
	int err = remote_put_bytes(config->remote, &call, key.text, writer->entry, size, NULL,
	                           &object);

	*problem = call.problem;
	return err;
}

/* Forwards the entry if there is a relay, and returns the node or the alias for its name (F6). */
static uint64_t forward(struct feed_writer *writer, size_t size)
{
	const struct feed_config *config = writer->config;
	const struct feed_relay *relay = config->relay;
	uint64_t tag = relay ? relay->tag(relay->context) : 0;
	struct feed_entry entry;

	if (!tag || feed_entry_decode(writer->entry, size, &entry))
		return config->node;
	int err = relay->forward(relay->context, config->node, remote_clock(config->remote), &entry,
	                         true);

	feed_entry_free(&entry);
	return err ? config->node : feed_alias(tag, config->node);
}

static int publish(struct feed_writer *writer, size_t size, struct problem *problem)
{
	feed_entry_seal(writer->entry, size);

	uint64_t node = forward(writer, size);
	int err = put_entry(writer, node, size, problem);
	int64_t delay =
	        remote_clock(writer->config->remote) - (int64_t)writer->last_stamp * MICROSECOND;

	/*
	 * Readers have moved past that name and would need a full listing to find it, so send it
	 * again.
	 */
	if (!err && delay > MAX_LATENESS)
		err = put_entry(writer, node, size, problem);
	return err;
}

/* Publishes as many whole lines as fit in an entry. Releases the writer's lock meanwhile. */
static int publish_batch(struct feed_writer *writer)
{
	size_t room = min_u64(writer->noted - writer->published, FEED_ENTRY_MAX - FEED_HEADER_SIZE);
	size_t length = (char *)memrchr(writer->queue, '\n', room) + 1 - writer->queue;
	struct problem problem;

	memcpy(writer->entry + FEED_HEADER_SIZE, writer->queue, length);
	writer->attempts++;
	pthread_mutex_unlock(&writer->thread.lock);

	int err = publish(writer, FEED_HEADER_SIZE + length, &problem);

	if (err && !writer->last_error && !writer->thread.stopping)
		log_warn("other nodes will learn of changes late: %s", problem.text);
	pthread_mutex_lock(&writer->thread.lock);
	writer->last_error = err;
	if (err) {
		writer->last_failed_attempt = writer->attempts;
		writer->flush_target = 0;
	} else {
		writer->published += length;
		memmove(writer->queue, writer->queue + length, writer->noted - writer->published);
	}
	pthread_cond_broadcast(&writer->thread.changed);
	return err;
}

/* Publishes at most twice a tick, unless a flush waits or more than an entry's worth is queued. */
static void *writer_main(void *context)
{
	struct feed_writer *writer = context;
	struct stoppable *thread = &writer->thread;
	int64_t tick = writer->config->tick, due = 0;

	pthread_mutex_lock(&thread->lock);
	while (!thread->stopping) {
		uint64_t backlog = writer->noted - writer->published;
		int64_t now = clock_now();

		if (!backlog)
			clock_cond_wait(&thread->changed, &thread->lock, 0);
		else if (now < due && writer->flush_target <= writer->published)
			clock_cond_wait(&thread->changed, &thread->lock, due);
		else if (publish_batch(writer))
			due = clock_now() + RETRY_TICKS * tick;
		else
			due = backlog > FEED_ENTRY_MAX ? now : now + tick / 2;
	}
	pthread_mutex_unlock(&thread->lock);
	return NULL;
}

int feed_writer_start(const struct feed_config *config, struct feed_writer **out)
{
	struct feed_writer *writer = calloc(1, sizeof(*writer));

	if (!writer)
		return -ENOMEM;
	writer->config = config;

	int err = stoppable_start(&writer->thread, "feed-writer", writer_main, writer);

	if (err)
		free(writer);
	else
		*out = writer;
	return err;
}

void feed_writer_stop(struct feed_writer *writer)
{
	stoppable_stop(&writer->thread);
	free(writer);
}

static void enqueue(struct feed_writer *writer, const char *line, size_t length)
{
	uint64_t backlog = writer->noted - writer->published;

	assert(backlog + length <= sizeof(writer->queue) && "rule F4");
	if (!backlog)
		pthread_cond_broadcast(&writer->thread.changed);
	memcpy(writer->queue + backlog, line, length);
	writer->noted += length;
}

void feed_writer_note(struct feed_writer *writer, const struct feed_change *change)
{
	char line[FEED_LINE_MAX];
	size_t length = 0;
	int err = feed_line_encode(change, line, &length);

	pthread_mutex_lock(&writer->thread.lock);

	uint64_t backlog = writer->noted - writer->published;
	bool lost = err || backlog + length > MAX_QUEUE;

	if (!lost)
		enqueue(writer, line, length);
	else if (!backlog || !writer->ends_in_loss)
		enqueue(writer, FEED_LOST_LINE, LOST_LINE_SIZE);
	writer->ends_in_loss = lost;
	pthread_mutex_unlock(&writer->thread.lock);
}

int feed_writer_flush(struct feed_writer *writer, const struct cancel *cancel)
{
	struct stoppable *thread = &writer->thread;
	int err = 0;

	pthread_mutex_lock(&thread->lock);

	uint64_t target = writer->noted, earlier_attempts = writer->attempts;

	while (!err && writer->published < target) {
		if (writer->flush_target < target) {
			writer->flush_target = target;
			pthread_cond_broadcast(&thread->changed);
		}
		clock_cond_wait(&thread->changed, &thread->lock, clock_now() + CANCEL_POLL);
		if (writer->last_failed_attempt > earlier_attempts)
			err = writer->last_error;
		if (!err)
			err = cancel_check(cancel);
	}
	if (writer->published >= target)
		err = 0;
	pthread_mutex_unlock(&thread->lock);
	return err;
}
