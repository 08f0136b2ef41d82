#include "backends/cluster/link.h"

#include "util/list.h"
#include "util/log.h"
#include "util/thread.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define FIRST_PAUSE (50 * MILLISECOND)
#define LONGEST_PAUSE SECOND
#define MAX_QUEUED_BYTES (32 * MIB)
#define IDLE_POLL_MS 500

static const char asking_command[] = "*1\r\n$6\r\nASKING\r\n";

/* A command that has yet to be answered. It outlives a caller who stops waiting. */
struct pending {
	struct list link;
	struct command *command; /* NULL once it is abandoned */
	unsigned replies;        /* that are still due, of which the last is the command's */
	size_t length, staged;
	char text[];
};

struct link {
	struct link_shared *shared;
	struct endpoint endpoint;
	struct stoppable thread;
	int wake; /* an eventfd that ends the thread's poll() */

	/* The shared lock guards the rest. */
	struct connection *connection; /* only the thread changes it */
	bool down, closing, unflushed;
	struct problem trouble;
	struct list unsent, sent;
	size_t queued_bytes;
	int64_t silent_since;
	/* Commands are gathered here, so that many go in one write. */
	size_t stage_start, stage_end;
	char stage[64 * KIB];
};

void valkey_link_abandon(struct command *command)
{
	command->pending->command = NULL;
	command->pending = NULL;
	command->link = NULL;
	if (!--command->batch->outstanding)
		pthread_cond_signal(&command->batch->ended);
}

static void end_pending(struct link *link, struct pending *pending, redisReply *reply)
{
	if (pending->command) {
		pending->command->reply = reply;
		valkey_link_abandon(pending->command);
	} else {
		freeReplyObject(reply);
	}
	link->queued_bytes -= pending->length;
	list_remove(&pending->link);
	free(pending);
}

static void go_down(struct link *link, const struct problem *problem)
{
	if (!link->down && !link->closing)
		log_warn("the cluster's server %s is out of reach: %s",
		         endpoint_text(&link->endpoint).text, problem->text);
	link->down = true;
	problem_set(&link->trouble, 0, "%s: %s", endpoint_text(&link->endpoint).text,
	            problem->text);
	list_each (at, &link->sent)
		end_pending(link, CONTAINER_OF(at, struct pending, link), NULL);
	list_each (at, &link->unsent)
		end_pending(link, CONTAINER_OF(at, struct pending, link), NULL);
	link->silent_since = 0;
	link->stage_start = link->stage_end = 0;
}

static void fill_stage(struct link *link)
{
	link->stage_start = link->stage_end = 0;
	list_each (at, &link->unsent) {
		struct pending *pending = CONTAINER_OF(at, struct pending, link);
		size_t part = min_u64(pending->length - pending->staged,
		                      sizeof(link->stage) - link->stage_end);

		memcpy(link->stage + link->stage_end, pending->text + pending->staged, part);
		link->stage_end += part;
		pending->staged += part;
		if (pending->staged < pending->length)
			break;
		list_remove(at);
		list_append(&link->sent, at);
	}
}

static bool has_unsent(const struct link *link)
{
	return link->stage_start < link->stage_end || !list_empty(&link->unsent);
}

static int send_queued(struct link *link, struct problem *problem)
{
	size_t sent = 1;
	int err = 0;

	while (!err && sent && has_unsent(link)) {
		if (link->stage_start == link->stage_end)
			fill_stage(link);
		err = valkey_send(link->connection, link->stage + link->stage_start,
		                  link->stage_end - link->stage_start, &sent, problem);
		link->stage_start += sent;
	}
	return err;
}

/* Takes a reply for the oldest command, which may be partly unsent if this is its ASKING's. */
static int take_reply(struct link *link, redisReply *reply, struct problem *problem)
{
	struct list *queue = list_empty(&link->sent) ? &link->unsent : &link->sent;
	struct list *first = list_shift(queue);
	struct pending *oldest = first ? CONTAINER_OF(first, struct pending, link) : NULL;
	/* After a failover, the name may lead to the new primary while this one is a replica. */
	bool fits = oldest && (queue == &link->sent || oldest->replies > 1) &&
	            !reply_is_error(reply, "READONLY");
	int err = fits ? 0 : problem_from_reply(problem, -EAGAIN, reply);

	if (fits && !--oldest->replies) {
		end_pending(link, oldest, reply);
	} else {
		freeReplyObject(reply);
		if (first)
			list_prepend(queue, first);
	}
	link->silent_since = link->queued_bytes ? clock_now() : 0;
	return err;
}

static int receive_replies(struct link *link, struct problem *problem)
{
	redisReply *reply;
	int err;

	while (!(err = valkey_receive(link->connection, &reply, problem)) && reply)
		if ((err = take_reply(link, reply, problem)))
			break;
	return err;
}

static void wake_thread(struct link *link)
{
	if (eventfd_write(link->wake, 1))
		log_debug("cannot wake a link: %s", strerror(errno));
}

/* Serves the connection until it fails or the link is closed. It releases the lock to wait. */
static void serve(struct link *link, struct problem *problem)
{
	while (!link->closing && !receive_replies(link, problem) && !send_queued(link, problem)) {
		struct pollfd ready[] = {
		        {valkey_socket(link->connection),
		         has_unsent(link) ? POLLIN | POLLOUT : POLLIN, 0},
		        {link->wake, POLLIN, 0},
		};
		eventfd_t count;

		if (link->silent_since &&
		    clock_now() - link->silent_since > link->shared->max_silence) {
			problem_set(problem, 0, "it does not answer");
			return;
		}
		pthread_mutex_unlock(&link->shared->lock);
		if (poll(ready, COUNT_OF(ready), IDLE_POLL_MS) > 0 && ready[1].revents &&
		    eventfd_read(link->wake, &count))
			log_debug("cannot read a link's event: %s", strerror(errno));
		pthread_mutex_lock(&link->shared->lock);
	}
}

static void come_up(struct link *link, struct connection *connection)
{
	if (link->down)
		log_info("the cluster's server %s answers again",
		         endpoint_text(&link->endpoint).text);
	link->down = false;
	link->connection = connection;
	link->silent_since = link->queued_bytes ? clock_now() : 0;
	link->shared->local = *valkey_local_address(connection);
}

static void *keep_connected(void *context)
{
	struct link *link = context;
	int64_t pause = FIRST_PAUSE;

	do {
		const struct cancel cancel =
		        stoppable_cancel(&link->thread, link->shared->max_silence);
		struct connection *connection = NULL;
		struct problem problem = {""};
		int err = valkey_connect(&link->shared->login, &link->endpoint, &cancel,
		                         &connection, &problem);
		int64_t began = clock_now();

		pthread_mutex_lock(&link->shared->lock);
		if (!err) {
			come_up(link, connection);
			serve(link, &problem);
		}
		link->connection = NULL;
		go_down(link, &problem);
		pthread_mutex_unlock(&link->shared->lock);
		if (connection)
			valkey_disconnect(connection);
		pause = clock_now() - began > LONGEST_PAUSE
		                ? FIRST_PAUSE
		                : clock_earlier(2 * pause, LONGEST_PAUSE);
	} while (stoppable_sleep_until(&link->thread, clock_now() + pause));
	return NULL;
}

int valkey_link_open(struct link_shared *shared, const struct endpoint *endpoint, struct link **out)
{
	struct link *link = calloc(1, sizeof(*link));

	if (!link)
		return -ENOMEM;
	link->shared = shared;
	link->endpoint = *endpoint;
	list_init(&link->unsent);
	list_init(&link->sent);
	link->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	int err = link->wake < 0
	                  ? -errno
	                  : stoppable_start(&link->thread, "cluster-link", keep_connected, link);

	if (!err) {
		*out = link;
		return 0;
	}
	if (link->wake >= 0)
		close(link->wake);
	free(link);
	return err;
}

void valkey_link_close(struct link *link)
{
	pthread_mutex_lock(&link->shared->lock);
	link->closing = true;
	wake_thread(link);
	pthread_mutex_unlock(&link->shared->lock);
	stoppable_stop(&link->thread);
	close(link->wake);
	free(link);
}

const struct problem *valkey_link_trouble(const struct link *link)
{
	return link->down ? &link->trouble : NULL;
}

int64_t valkey_link_silent_since(const struct link *link)
{
	return link->silent_since;
}

void valkey_link_queue(struct link *link, struct batch *batch, struct command *command, bool asking)
{
	size_t lead = asking ? sizeof(asking_command) - 1 : 0, length = lead + command->length;
	bool has_room = !link->down && link->queued_bytes + length <= MAX_QUEUED_BYTES;
	struct pending *pending = has_room ? malloc(sizeof(*pending) + length) : NULL;

	if (!pending)
		return;
	*pending = (struct pending){.command = command, .replies = 1 + asking, .length = length};
	memcpy(pending->text, asking_command, lead);
	memcpy(pending->text + lead, command->text, command->length);
	list_append(&link->unsent, &pending->link);
	if (!link->queued_bytes)
		link->silent_since = clock_now();
	link->queued_bytes += length;
	link->unflushed = true;
	link->shared->commands++;
	command->batch = batch;
	command->link = link;
	command->pending = pending;
	batch->outstanding++;
}

void valkey_link_flush(struct link *link)
{
	if (!link->unflushed)
		return;
	link->unflushed = false;
	link->shared->round_trips++;
	if (link->connection && (send_queued(link, NULL) || has_unsent(link)))
		wake_thread(link);
}
