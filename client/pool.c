/* A client's connections. Each running call has one to itself, so calls never wait in line. */
#include "client/client.h"

#include "util/text.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_IDLE 8
#define RETRY_MS 10

/* Drops the last component. False if there is none. */
static bool go_up(char *path)
{
	char *slash = strrchr(path, '/');

	if (!path[0])
		return false;
	*(slash ? slash : path) = '\0';
	return true;
}

/* Asks the mount who serves it now. What the client connected by may have been removed since. */
static int relocate(const struct tierfs *client, struct location *location, struct problem *problem)
{
	char path[PATH_MAX], inner_path[PATH_MAX];
	struct location found;
	int err;

	text_copy(path, sizeof(path), client->path);
	text_copy(inner_path, sizeof(inner_path), client->inner_path);
	do
		err = locate_path(path, &found, problem);
	while (err == -ENOENT && go_up(path) && go_up(inner_path));
	if (err == -ENOTCONN)
		return err;
	if (err || strcmp(found.path, inner_path) != 0)
		return problem_set(problem, -ENOTCONN,
		                   "%s is no longer mounted; run tierfs on it again", client->path);
	text_copy(found.path, sizeof(found.path), location->path);
	*location = found;
	return 0;
}

static int dial(struct tierfs *client, struct location *location, int *socket,
                struct problem *problem)
{
	if (locate_connect(location, PROTOCOL_DATA, socket, problem) == 0)
		return 0;

	int err = relocate(client, location, problem);

	if (!err)
		err = locate_connect(location, PROTOCOL_DATA, socket, problem);
	return err == -ECONNREFUSED || err == -ENOENT || err == -EPIPE || err == -EAGAIN ? -ENOTCONN
	                                                                                 : err;
}

static void close_connection(struct tierfs *client, struct connection *connection)
{
	if (client->reserver == connection)
		client->reserver = NULL;
	list_remove(&connection->link);
	connection_free(connection);
}

static int open_once(struct tierfs *client, const struct cancel *cancel, struct connection **out,
                     struct problem *problem)
{
	struct connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return problem_set(problem, -ENOMEM, "out of memory");
	pthread_mutex_lock(&client->lock);
	struct location location = client->location;
	pthread_mutex_unlock(&client->lock);

	int err = dial(client, &location, &connection->socket, problem);

	if (err) {
		free(connection);
		return err;
	}
	pthread_mutex_lock(&client->lock);
	connection->busy = true;
	connection->generation = ++client->generations;
	list_append(&client->connections, &connection->link);
	pthread_mutex_unlock(&client->lock);

	err = connection_greet(connection, location.path, client->umask, cancel, problem);

	pthread_mutex_lock(&client->lock);
	if (err)
		close_connection(client, connection);
	else
		client->location = location;
	pthread_mutex_unlock(&client->lock);
	*out = err ? NULL : connection;
	if (err == -ECONNRESET)
		return problem_set(problem, -ENOTCONN,
		                   "the daemon hung up: it is stopping, or its log says why");
	return err;
}

static int open_patiently(struct tierfs *client, const struct cancel *cancel,
                          struct connection **out, struct problem *problem)
{
	int64_t began = clock_now();

	for (;;) {
		int err = open_once(client, cancel, out, problem);
		int64_t patience = client->options.reconnect_ms;

		if (err != -ENOTCONN || cancel_check(cancel) ||
		    (patience >= 0 && (clock_now() - began) / MILLISECOND >= patience))
			return err;
		poll(NULL, 0, RETRY_MS);
	}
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
	/* A commit must know before it lets go of the bytes that their slot is gone. */
	if (client->reserver && connection_is_dead(client->reserver))
		close_connection(client, client->reserver);
	client->reserver_busy = true;
	*out = client->reserver;
	pthread_mutex_unlock(&client->lock);
	if (*out)
		return 0;

	int err = open_patiently(client, cancel, out, problem);

	pthread_mutex_lock(&client->lock);
	client->reserver = err ? NULL : *out;
	client->reserver_busy = !err;
	pthread_cond_broadcast(&client->changed);
	pthread_mutex_unlock(&client->lock);
	return err;
}

int pool_take(struct tierfs *client, bool reserver, const struct cancel *cancel,
              struct connection **out, struct problem *problem)
{
	if (reserver)
		return take_reserver(client, cancel, out, problem);
	pthread_mutex_lock(&client->lock);
	*out = take_idle(client);
	pthread_mutex_unlock(&client->lock);
	return *out ? 0 : open_patiently(client, cancel, out, problem);
}

/* Keeps the most recently used, and after a failure only those that still have a daemon. */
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

void pool_give_back(struct tierfs *client, struct connection *connection, bool reusable)
{
	pthread_mutex_lock(&client->lock);
	if (connection == client->reserver) {
		client->reserver_busy = false;
		pthread_cond_broadcast(&client->changed);
	}
	connection->busy = false;
	list_remove(&connection->link);
	if (reusable)
		list_prepend(&client->connections, &connection->link);
	else
		close_connection(client, connection);
	trim_idle(client, !reusable);
	pthread_mutex_unlock(&client->lock);
}

void pool_close_all(struct tierfs *client)
{
	list_each (link, &client->connections)
		close_connection(client, CONTAINER_OF(link, struct connection, link));
	client->reserver_busy = false;
}
