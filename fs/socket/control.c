#include "fs/socket/control.h"

#include "cache/admin.h"
#include "fs/service/service.h"
#include "fs/socket/commands.h"
#include "fs/socket/listener.h"
#include "fs/socket/ticket.h"
#include "util/list.h"
#include "util/log.h"
#include "util/thread.h"

#include <assert.h>
#include <openssl/crypto.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* A client has this long after connecting to send its greeting and, for tierctl, its request. */
#define GREETING_TIMEOUT (10 * SECOND)
/* The pause after accept() fails, for example because descriptors have run out. */
#define ACCEPT_BACKOFF_MS 100
/*
 * Once a user can open no more connections than this, a library client may have only a part of
 * those that are left. Its calls then take turns, and other clients still get in.
 */
#define SCARCE_ROOM 256
#define SHARES 16

struct connection {
	struct list link;
	struct control *control;
	struct caller peer;
	pthread_t thread;
	int fd;
	uint64_t room;  /* how many more its user could open when it came, this one included */
	bool finished;  /* its thread is done, and only has to be joined */
	bool following; /* a `tierctl unmount` that awaits the stop, without a thread */
	int64_t drain_deadline; /* set for a follower; read only after its thread is joined */
};

struct control {
	struct listener listener;
	struct control_targets targets; /* zero until control_start() */
	bool accepting;                 /* the acceptor thread was started */
	pthread_t acceptor;
	int wake_fd; /* signalled when a connection finishes, or the acceptor must stop */

	/*
	 * The lists need no lock: only the acceptor uses them, or the main thread after joining it.
	 */
	struct list connections, followers;

	pthread_mutex_t lock; /* guards `stopping`, and each connection's two flags */
	bool stopping;
};

static bool has_hung_up(void *context)
{
	const struct connection *connection = context;
	struct pollfd socket = {.fd = connection->fd};

	return poll(&socket, 1, 0) > 0;
}

static void wake_acceptor(struct control *control)
{
	if (eventfd_write(control->wake_fd, 1))
		log_error("cannot wake the control socket's thread: %s", strerror(errno));
}

/* Reads exactly the greeting, because the bytes after it belong to the chosen protocol. */
static int read_greeting(const struct connection *connection, int64_t deadline, char *protocol)
{
	const char *ticket = connection->control->listener.location.ticket;
	char greeting[1 + LOCATE_TICKET_LENGTH];

	for (size_t used = 0; used < sizeof(greeting);) {
		size_t size = sizeof(greeting) - used;
		int err = message_read_bytes(connection->fd, deadline, greeting + used, &size);

		if (err)
			return err;
		used += size;
	}
	*protocol = greeting[0];
	return CRYPTO_memcmp(greeting + 1, ticket, LOCATE_TICKET_LENGTH) ? -EACCES : 0;
}

static int read_request(int fd, int64_t deadline, struct request *out, struct problem *problem)
{
	struct message_reader reader = {.fd = fd};
	json_t *message;
	int err = message_receive(&reader, deadline, &message);

	if (err) {
		problem_set(problem, err, "cannot read the request: %s", strerror(-err));
		return err;
	}
	err = request_parse(message, out, problem);
	json_decref(message);
	return err;
}

/*
 * Marks the connection as one that control_stop() leaves open. That must happen before the reply,
 * because the client unmounts as soon as it has the reply.
 */
static int follow(struct connection *connection, int64_t timeout, struct problem *problem)
{
	if (!caller_is_privileged(&connection->peer))
		return problem_set(problem, -EPERM,
		                   "only root or the user who mounted it may stop it");
	if (timeout < 0)
		timeout = connection->control->targets.options->drain_timeout;
	connection->drain_deadline = clock_now() + timeout;
	pthread_mutex_lock(&connection->control->lock);
	connection->following = true;
	pthread_mutex_unlock(&connection->control->lock);
	return 0;
}

/* The keeper answers, as this server will be gone by then. */
static void restart(struct connection *connection, const struct request *request)
{
	const char *words[REQUEST_MAX_ARGUMENTS + 1] = {NULL}, *word = request->arguments;
	struct problem problem = {""};
	int err;

	for (size_t i = 0; i < request->argument_count; i++, word += strlen(word) + 1)
		words[i] = word;
	if (caller_is_privileged(&connection->peer))
		err = engine_check_restart(connection->control->targets.engine, &problem);
	else
		err = problem_set(&problem, -EPERM,
		                  "only root or the user who mounted it may restart it");
	if (!err)
		err = link_request_restart(connection->control->targets.keeper, words,
		                           request->folder, connection->fd);
	if (err)
		commands_send_result(connection->fd, err, &problem, NULL);
}

static void serve_tierctl(struct connection *connection, int64_t deadline)
{
	struct problem problem = {""};
	struct request request;
	int err = read_request(connection->fd, deadline, &request, &problem);

	if (err)
		commands_send_result(connection->fd, err, &problem, NULL);
	else if (request.command == COMMAND_follow)
		commands_send_result(connection->fd, follow(connection, request.timeout, &problem),
		                     &problem, NULL);
	else if (request.command == COMMAND_restart)
		restart(connection, &request);
	else
		commands_run(&connection->control->targets, &request, &connection->peer,
		             connection->fd);
}

static void serve_library(struct connection *connection)
{
	const struct control_targets *targets = &connection->control->targets;
	int32_t share =
	        connection->room > SCARCE_ROOM ? INT32_MAX : (int32_t)connection->room / SHARES;
	struct service service = {targets->engine, targets->mount, targets->options->mounted_ro,
	                          share, targets->metrics};

	service_run(&service, connection->fd, &connection->peer);
}

static void *run_connection(void *context)
{
	struct connection *connection = context;
	struct control *control = connection->control;
	int64_t deadline = clock_now() + GREETING_TIMEOUT;
	char protocol = 0;

	connection->peer.thread = (uint32_t)gettid();
	if (read_greeting(connection, deadline, &protocol))
		log_debug("a connection of user %u did not greet", connection->peer.uid);
	else if (protocol == PROTOCOL_CONTROL)
		serve_tierctl(connection, deadline);
	else if (protocol == PROTOCOL_DATA)
		serve_library(connection);

	pthread_mutex_lock(&control->lock);
	connection->finished = true;
	pthread_mutex_unlock(&control->lock);
	wake_acceptor(control);
	return NULL;
}

static void connection_free(struct connection *connection)
{
	list_remove(&connection->link);
	close(connection->fd);
	free((gid_t *)connection->peer.groups);
	free(connection);
}

/* The socket admits the same users as the mount, which depends on allow_other. */
static bool may_connect(const struct control *control, const struct caller *peer)
{
	return caller_is_privileged(peer) || geteuid() == 0 ||
	       control->targets.options->allow_other;
}

static uint64_t room_for(struct control *control, const struct caller *peer)
{
	unsigned all = 0, others = 0, own = 0;

	list_each (link, &control->connections) {
		const struct caller *present = &CONTAINER_OF(link, struct connection, link)->peer;

		all++;
		others += caller_is_privileged(present) ? 0 : 1;
		own += present->uid == peer->uid ? 1 : 0;
	}
	list_each (link, &control->followers)
		all++;
	uint64_t room = excess(CONTROL_MAX_CONNECTIONS, all);

	if (caller_is_privileged(peer))
		return room;
	return min_u64(room, min_u64(excess(CONTROL_MAX_PER_USER, own),
	                             excess(CONTROL_MAX_UNPRIVILEGED, others)));
}

static int admit(struct control *control, struct connection *connection)
{
	struct caller *peer = &connection->peer;
	int err = listener_identify(connection->fd, peer);

	if (err)
		return err;
	if (!may_connect(control, peer))
		return -EACCES;
	connection->room = room_for(control, peer);
	if (!connection->room)
		return -EUSERS;
	peer->cancel = (struct cancel){.gone = has_hung_up, .context = connection};
	list_append(&control->connections, &connection->link);
	return thread_start(&connection->thread, "connection", run_connection, connection);
}

static void accept_one(struct control *control, int listening_fd)
{
	int fd = accept4(listening_fd, NULL, NULL, SOCK_CLOEXEC);
	struct connection *connection = fd < 0 ? NULL : calloc(1, sizeof(*connection));

	if (!connection) {
		if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
			log_warn("cannot accept a control connection: %s", strerror(errno));
			poll(NULL, 0, ACCEPT_BACKOFF_MS);
		}
		if (fd >= 0)
			close(fd);
		return;
	}
	connection->control = control;
	connection->fd = fd;

	int err = admit(control, connection);

	if (err) {
		log_warn("refused a control connection of user %u: %s", connection->peer.uid,
		         err == -EUSERS ? "too many are open" : strerror(-err));
		connection_free(connection);
	}
}

static void connection_join(struct control *control, struct connection *connection)
{
	pthread_join(connection->thread, NULL);
	assert(connection->finished);
	if (!connection->following) {
		connection_free(connection);
		return;
	}
	list_remove(&connection->link);
	list_append(&control->followers, &connection->link);
}

static void drop_disconnected_followers(struct control *control)
{
	list_each (link, &control->followers) {
		struct connection *follower = CONTAINER_OF(link, struct connection, link);

		if (has_hung_up(follower))
			connection_free(follower);
	}
}

/* Joins the threads that have finished. Returns false once the acceptor has to stop. */
static bool reap(struct control *control)
{
	eventfd_t wakes;

	if (eventfd_read(control->wake_fd, &wakes))
		return true;
	pthread_mutex_lock(&control->lock);
	list_each (link, &control->connections) {
		struct connection *connection = CONTAINER_OF(link, struct connection, link);

		/* Joining under the lock is safe, as a finished thread never takes it again. */
		if (connection->finished)
			connection_join(control, connection);
	}

	bool stopping = control->stopping;

	pthread_mutex_unlock(&control->lock);
	drop_disconnected_followers(control);
	return !stopping;
}

static void *run_acceptor(void *context)
{
	struct control *control = context;
	struct pollfd sources[] = {
	        {.fd = control->wake_fd, .events = POLLIN},
	        {.fd = control->listener.abstract_fd, .events = POLLIN},
	        {.fd = control->listener.path_fd, .events = POLLIN},
	};

	while (reap(control)) {
		if (poll(sources, COUNT_OF(sources), -1) <= 0)
			continue;
		for (size_t i = 1; i < COUNT_OF(sources); i++)
			if (sources[i].revents)
				accept_one(control, sources[i].fd);
	}
	return NULL;
}

int control_open(const char *path, const struct location *last, struct descriptors *inherited,
                 struct control **out, struct problem *problem)
{
	struct control *control = calloc(1, sizeof(*control));

	if (!control)
		return problem_set(problem, -ENOMEM, "out of memory");
	control->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

	int err = control->wake_fd < 0 ? problem_set(problem, -errno, "cannot make an eventfd: %s",
	                                             strerror(errno))
	          : last ? listener_resume(&control->listener, last, inherited, problem)
	                 : listener_open(&control->listener, path, problem);

	if (err) {
		if (control->wake_fd >= 0)
			close(control->wake_fd);
		free(control);
		return err;
	}
	list_init(&control->connections);
	list_init(&control->followers);
	pthread_mutex_init(&control->lock, NULL);
	*out = control;
	return 0;
}

void control_keep(const struct control *control, struct descriptors *kept)
{
	listener_keep(&control->listener, kept);
}

int control_listen(struct control *control, const char *mountpoint, const char *disk_dir,
                   struct problem *problem)
{
	struct location *location = &control->listener.location;
	int err = location->socket_path[0]
	                  ? ticket_load_or_save(mountpoint, disk_dir, location->ticket)
	                  : 0;

	if (err)
		log_warn("cannot keep the socket's ticket in %s: %s; after a restart, only clients "
		         "that see the new mount will reconnect",
		         disk_dir, strerror(-err));
	return listener_listen(&control->listener, problem);
}

const struct location *control_location(const struct control *control)
{
	return &control->listener.location;
}

int control_start(struct control *control, const struct control_targets *targets,
                  struct problem *problem)
{
	assert(!control->accepting && !control->stopping);
	control->targets = *targets;

	int err = thread_start(&control->acceptor, "accept", run_acceptor, control);

	control->accepting = !err;
	return err ? problem_set(problem, err, "cannot start a thread: %s", strerror(-err)) : 0;
}

int64_t control_stop(struct control *control)
{
	int64_t drain_deadline = 0;

	pthread_mutex_lock(&control->lock);
	control->stopping = true;
	pthread_mutex_unlock(&control->lock);
	wake_acceptor(control);
	if (control->accepting)
		pthread_join(control->acceptor, NULL);
	listener_close(&control->listener);

	pthread_mutex_lock(&control->lock);
	list_each (link, &control->connections) {
		const struct connection *connection = CONTAINER_OF(link, struct connection, link);

		if (!connection->following)
			shutdown(connection->fd, SHUT_RDWR);
	}
	pthread_mutex_unlock(&control->lock);
	list_each (link, &control->connections)
		connection_join(control, CONTAINER_OF(link, struct connection, link));

	list_each (link, &control->followers) {
		struct connection *follower = CONTAINER_OF(link, struct connection, link);

		if (message_send(follower->fd, json_pack("{sb}", "stopping", true)))
			connection_free(follower);
		else if (follower->drain_deadline > drain_deadline)
			drain_deadline = follower->drain_deadline;
	}
	return drain_deadline;
}

void control_close(struct control *control, int err, const struct problem *problem)
{
	assert(control->stopping && list_empty(&control->connections));
	list_each (link, &control->followers) {
		struct connection *follower = CONTAINER_OF(link, struct connection, link);

		commands_send_result(follower->fd, err, problem, NULL);
		connection_free(follower);
	}
	listener_close(&control->listener);
	close(control->wake_fd);
	pthread_mutex_destroy(&control->lock);
	free(control);
}
