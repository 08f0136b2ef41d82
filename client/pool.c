/*
 * A client's connections. Each running call has one to itself. A call that finds none idle joins a
 * line, whose first call opens another. If the daemon has no more to give, the calls in the line
 * take turns with those that the client has.
 */
#include "client/client.h"

#include "util/thread.h"

#include <assert.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_IDLE 8
#define RETRY_MS 10
#define REFUSAL_LASTS (250 * MILLISECOND)

struct waiter {
	struct list link;
	pthread_cond_t turn;
};

static void close_connection(struct tierfs *client, struct connection *connection)
{
	if (client->reserver == connection)
		client->reserver = NULL;
	list_remove(&connection->link);
	connection_free(connection);
}

static int open_at(struct tierfs *client, struct location *location, int32_t others,
                   const struct cancel *cancel, struct connection **out, struct problem *problem)
{
	struct connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return problem_set(problem, -ENOMEM, "out of memory");

	int err =
	        locate_connect_until(location, PROTOCOL_DATA, cancel, &connection->socket, problem);

	if (err) {
		free(connection);
		if (err == -ECONNREFUSED || err == -ENOENT)
			return -ENOTCONN;
		return err == -EPIPE ? -ECONNRESET : err;
	}
	pthread_mutex_lock(&client->lock);
	connection->busy = true;
	connection->generation = ++client->generations;
	list_append(&client->connections, &connection->link);
	pthread_mutex_unlock(&client->lock);

	err = connection_handshake(connection, location->path, client->umask, others, cancel,
	                           problem);

	pthread_mutex_lock(&client->lock);
	if (err)
		close_connection(client, connection);
	else
		client->location = *location;
	pthread_mutex_unlock(&client->lock);
	*out = err ? NULL : connection;
	if (err == -ECONNRESET)
		return problem_set(problem, err,
		                   "the daemon hung up: it is stopping, or its log says why");
	return err;
}

/*
 * Tries the last known location before asking the mount. After a restart that location may lead
 * nowhere, or to a daemon of another user or with another ticket. A server that hangs up while its
 * mount answers has died, and the next one takes over the same socket.
 */
static int open_once(struct tierfs *client, int32_t others, const struct cancel *cancel,
                     struct connection **out, struct problem *problem)
{
	pthread_mutex_lock(&client->lock);
	struct location location = client->location;
	pthread_mutex_unlock(&client->lock);

	int err = open_at(client, &location, others, cancel, out, problem);

	if (err != -ENOTCONN && err != -ECONNRESET && err != -EPERM && err != -EACCES)
		return err;
	for (int breaks = 0; breaks < MAX_BREAKS; breaks++) {
		err = discover_again(client, &location, cancel, problem);
		if (!err)
			err = open_at(client, &location, others, cancel, out, problem);
		if (err != -ECONNRESET)
			return err;
	}
	return -ENOTCONN;
}

bool pool_wait_to_retry(const struct tierfs *client, int64_t began, const struct cancel *cancel)
{
	int64_t limit_ms = client->options.reconnect_ms;

	if (cancel_check(cancel) ||
	    (limit_ms >= 0 && (clock_now() - began) / MILLISECOND >= limit_ms))
		return false;
	poll(NULL, 0, RETRY_MS);
	return true;
}

static struct connection *take_idle(struct tierfs *client)
{
	list_each (link, &client->connections) {
		struct connection *connection = CONTAINER_OF(link, struct connection, link);

		if (connection->busy || connection == client->reserver)
			continue;
		connection->busy = true;
		return connection;
	}
	return NULL;
}

static void wake_first_in_line(struct tierfs *client)
{
	if (!list_empty(&client->line))
		pthread_cond_signal(&CONTAINER_OF(client->line.next, struct waiter, link)->turn);
}

static int take_reserver(struct tierfs *client, const struct cancel *cancel,
                         struct connection **out, struct problem *problem)
{
	pthread_mutex_lock(&client->lock);
	while (client->reserver_busy) {
		if (cancel_check(cancel)) {
			pthread_mutex_unlock(&client->lock);
			return -ETIMEDOUT;
		}
		clock_cond_wait(&client->changed, &client->lock, cancel->deadline);
	}
	/*
	 * Notice a dead connection now: a commit must not detach bytes whose slot is already gone.
	 */
	if (client->reserver && connection_is_dead(client->reserver))
		close_connection(client, client->reserver);
	client->reserver_busy = true;
	*out = client->reserver;
	pthread_mutex_unlock(&client->lock);
	if (*out)
		return 0;

	int err = open_once(client, 0, cancel, out, problem);

	pthread_mutex_lock(&client->lock);
	client->reserver = err ? NULL : *out;
	client->reserver_busy = !err;
	pthread_cond_broadcast(&client->changed);
	/* While it was being opened, the line took this connection for one that it could share. */
	wake_first_in_line(client);
	pthread_mutex_unlock(&client->lock);
	return err;
}

/* How many connections the calls in the line can take turns with. */
static int32_t count_shared(const struct tierfs *client)
{
	int32_t count = 0;

	list_each (link, &client->connections)
		count += CONTAINER_OF(link, struct connection, link) != client->reserver;
	return count;
}

/*
 * Returns with an idle connection, or with NULL once it is this call's turn to open one. The caller
 * holds the client's lock. A call that was refused goes back to the `front`.
 */
static int await_turn(struct tierfs *client, bool front, const struct cancel *cancel,
                      struct connection **out)
{
	struct waiter waiter;
	int err = 0;

	thread_cond_init(&waiter.turn);
	(front ? list_prepend : list_append)(&client->line, &waiter.link);
	for (;;) {
		int64_t now = clock_now(), until = cancel->deadline ? cancel->deadline : INT64_MAX;
		bool first = client->line.next == &waiter.link;

		if (first && (*out = take_idle(client)))
			break;
		if (first && !client->opening) {
			if (now >= client->refused_until || !count_shared(client))
				break;
			until = clock_earlier(until, client->refused_until);
		}
		if (cancel_check(cancel)) {
			err = -ETIMEDOUT;
			break;
		}
		if (cancel->gone)
			until = clock_earlier(until, now + STOP_POLL);
		clock_cond_wait(&waiter.turn, &client->lock, until == INT64_MAX ? 0 : until);
	}
	list_remove(&waiter.link);
	pthread_cond_destroy(&waiter.turn);
	wake_first_in_line(client);
	return err;
}

static int take_shared(struct tierfs *client, const struct cancel *cancel, struct connection **out,
                       struct problem *problem)
{
	int err = 0;

	pthread_mutex_lock(&client->lock);
	*out = list_empty(&client->line) ? take_idle(client) : NULL;
	for (bool refused = false;
	     !*out && !(err = await_turn(client, refused, cancel, out)) && !*out; refused = true) {
		int32_t others = count_shared(client);

		client->opening = true;
		pthread_mutex_unlock(&client->lock);
		err = open_once(client, others, cancel, out, problem);
		pthread_mutex_lock(&client->lock);
		client->opening = false;
		wake_first_in_line(client);
		if (err != -EUSERS || !others)
			break;
		problem->text[0] = '\0';
		client->refused_until = clock_now() + REFUSAL_LASTS;
	}
	pthread_mutex_unlock(&client->lock);
	return err;
}

/* A call waits for an absent daemon outside the line, so that the others can find that out too. */
int pool_get(struct tierfs *client, bool reserver, const struct cancel *cancel,
             struct connection **out, struct problem *problem)
{
	int64_t began = clock_now();
	int err;

	do
		err = (reserver ? take_reserver : take_shared)(client, cancel, out, problem);
	while (err == -ENOTCONN && pool_wait_to_retry(client, began, cancel));
	return err;
}

/* Closes all but the most recently used idle connections, and after a failure the dead ones. */
static void trim_idle(struct tierfs *client, bool after_failure)
{
	size_t idle = 0;

	list_each (link, &client->connections) {
		struct connection *connection = CONTAINER_OF(link, struct connection, link);

		if (connection->busy || connection == client->reserver)
			continue;
		if ((++idle > MAX_IDLE && list_empty(&client->line)) ||
		    (after_failure && connection_is_dead(connection)))
			close_connection(client, connection);
	}
}

void pool_put(struct tierfs *client, struct connection *connection, bool reusable)
{
	pthread_mutex_lock(&client->lock);
	if (connection == client->reserver) {
		client->reserver_busy = false;
		pthread_cond_broadcast(&client->changed);
	}
	assert(connection->busy || connection == client->reserver);
	connection->busy = false;
	list_remove(&connection->link);
	if (reusable) {
		list_prepend(&client->connections, &connection->link);
		silence_end(client);
	} else {
		close_connection(client, connection);
	}
	trim_idle(client, !reusable);
	wake_first_in_line(client);
	pthread_mutex_unlock(&client->lock);
}

void pool_close_all(struct tierfs *client)
{
	list_each (link, &client->connections)
		close_connection(client, CONTAINER_OF(link, struct connection, link));
	client->reserver_busy = client->opening = false;
	list_init(&client->line);
	silence_end(client);
}
