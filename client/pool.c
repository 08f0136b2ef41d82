/* A client's connections. Each running call has one to itself, so calls never wait in line. */
#include "client/client.h"

#include <assert.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_IDLE 8
#define RETRY_MS 10

static void close_connection(struct tierfs *client, struct connection *connection)
{
	if (client->reserver == connection)
		client->reserver = NULL;
	list_remove(&connection->link);
	connection_free(connection);
}

static int open_at(struct tierfs *client, struct location *location, const struct cancel *cancel,
                   struct connection **out, struct problem *problem)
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

	err = connection_handshake(connection, location->path, client->umask, cancel, problem);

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
static int open_once(struct tierfs *client, const struct cancel *cancel, struct connection **out,
                     struct problem *problem)
{
	pthread_mutex_lock(&client->lock);
	struct location location = client->location;
	pthread_mutex_unlock(&client->lock);

	int err = open_at(client, &location, cancel, out, problem);

	if (err != -ENOTCONN && err != -ECONNRESET && err != -EPERM && err != -EACCES)
		return err;
	for (int breaks = 0; breaks < MAX_BREAKS; breaks++) {
		err = discover_again(client, &location, cancel, problem);
		if (!err)
			err = open_at(client, &location, cancel, out, problem);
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

static int open_with_retries(struct tierfs *client, const struct cancel *cancel,
                             struct connection **out, struct problem *problem)
{
	int64_t began = clock_now();
	int err;

	do
		err = open_once(client, cancel, out, problem);
	while (err == -ENOTCONN && pool_wait_to_retry(client, began, cancel));
	return err;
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

	int err = open_with_retries(client, cancel, out, problem);

	pthread_mutex_lock(&client->lock);
	client->reserver = err ? NULL : *out;
	client->reserver_busy = !err;
	pthread_cond_broadcast(&client->changed);
	pthread_mutex_unlock(&client->lock);
	return err;
}

int pool_get(struct tierfs *client, bool reserver, const struct cancel *cancel,
             struct connection **out, struct problem *problem)
{
	if (reserver)
		return take_reserver(client, cancel, out, problem);
	pthread_mutex_lock(&client->lock);
	*out = take_idle(client);
	pthread_mutex_unlock(&client->lock);
	return *out ? 0 : open_with_retries(client, cancel, out, problem);
}

/* Closes all but the most recently used idle connections, and after a failure the dead ones. */
static void trim_idle(struct tierfs *client, bool after_failure)
{
	size_t idle = 0;

	list_each (link, &client->connections) {
		struct connection *connection = CONTAINER_OF(link, struct connection, link);

		if (connection->busy || connection == client->reserver)
			continue;
		if (++idle > MAX_IDLE || (after_failure && connection_is_dead(connection)))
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
	pthread_mutex_unlock(&client->lock);
}

void pool_close_all(struct tierfs *client)
{
	list_each (link, &client->connections)
		close_connection(client, CONTAINER_OF(link, struct connection, link));
	client->reserver_busy = false;
	silence_end(client);
}
