/* Reads a client's requests, runs their steps in order, and sends the results. */
#include "fs/service/service.h"

#include "fs/service/private.h"
#include "util/log.h"
#include "util/thread.h"

#include <assert.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static const struct {
	step_handler *serve;
	bool writes; /* it writes by key, so a read-only mount refuses it */
	bool reads;  /* it looks its key up, which may be a peer's file */
} handlers[WIRE_OP_COUNT] = {
        [WIRE_LIMITS] = {.serve = serve_limits},
        [WIRE_STAT] = {.serve = serve_stat, .reads = true},
        [WIRE_LOCATE] = {.serve = serve_locate, .reads = true},
        [WIRE_HINT] = {.serve = serve_locate, .reads = true},
        [WIRE_GET] = {.serve = serve_get, .reads = true},
        [WIRE_VIEW] = {.serve = serve_get, .reads = true},
        [WIRE_RANGE] = {.serve = serve_get, .reads = true},
        [WIRE_READ] = {.serve = serve_read},
        [WIRE_PUT] = {.serve = serve_put, .writes = true},
        [WIRE_CREATE] = {.serve = serve_create, .writes = true},
        [WIRE_RESERVE] = {.serve = serve_create, .writes = true},
        [WIRE_EDIT] = {.serve = serve_edit, .writes = true},
        [WIRE_WRITE] = {.serve = serve_write},
        [WIRE_PUBLISH] = {.serve = serve_publish},
        [WIRE_CLOSE] = {.serve = serve_close},
        [WIRE_REMOVE] = {.serve = serve_remove, .writes = true},
        [WIRE_ALLOCATE] = {.serve = serve_allocate, .writes = true},
        [WIRE_FLUSH] = {.serve = serve_flush},
        [WIRE_WARM] = {.serve = serve_admin},
        [WIRE_PIN] = {.serve = serve_admin},
        [WIRE_UNPIN] = {.serve = serve_admin},
        [WIRE_EVICT] = {.serve = serve_admin},
        [WIRE_SYNC] = {.serve = serve_admin},
        [WIRE_REFRESH] = {.serve = serve_admin},
        [WIRE_REVISION] = {.serve = serve_revision},
};

struct connection {
	struct session session;
	struct mount *mount;
	int socket;
	struct wire_request request;
	char body[WIRE_MAX_STEPS * sizeof(struct wire_step) + WIRE_MAX_KEY_BYTES];
	struct step steps[WIRE_MAX_STEPS];
	struct wire_result results[WIRE_MAX_STEPS];
	struct step_event event;
};

/* Accepts no descriptors, so the kernel closes any that a client sends. */
static int receive_all(int socket, void *data, size_t length)
{
	for (size_t done = 0; done < length;) {
		ssize_t got = wire_receive(socket, (char *)data + done, length - done, NULL, 0);

		if (got < 0)
			return (int)got;
		done += (size_t)got;
	}
	return 0;
}

/* Closes the descriptors, whether or not they were sent. */
static int send_all(int socket, const void *data, size_t length, struct wire_fds *fds)
{
	for (size_t done = 0; done < length;) {
		ssize_t sent = wire_send(socket, (const char *)data + done, length - done, fds, 0);

		wire_close_fds(fds);
		if (sent < 0)
			return (int)sent;
		done += (size_t)sent;
	}
	return 0;
}

/* The window is sealed, so that no client can shrink it under the daemon's mapping, or grow it. */
static int open_window(struct session *session)
{
	int fd = memfd_create("tierfs-window", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (fd < 0)
		return -errno;
	session->fds.fds[session->fds.count++] = fd;
	if (ftruncate(fd, WIRE_WINDOW_SIZE) ||
	    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
		return -errno;

	void *window = mmap(NULL, WIRE_WINDOW_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (window == MAP_FAILED)
		return -errno;
	session->window = window;
	return 0;
}

/* If the client connected by a file's path, its keys are relative to that file's directory. */
static void choose_base(struct session *session, char *path)
{
	struct attributes found;

	if (session_find(session, path, &found) == 0 && !S_ISDIR(found.stat.st_mode)) {
		char *slash = strrchr(path, '/');

		*(slash ? slash : path) = '\0';
	}
	memcpy(session->base, path, strlen(path) + 1);
}

static int handshake(struct connection *connection, int32_t share)
{
	struct session *session = &connection->session;
	struct wire_hello hello, answer = {.magic = WIRE_MAGIC, .version = WIRE_VERSION};
	char path[WIRE_MAX_KEY + 1] = "";
	int err = receive_all(connection->socket, &hello, sizeof(hello));

	if (err)
		return err;
	if (hello.magic != WIRE_MAGIC || hello.path_length > WIRE_MAX_KEY)
		return -EPROTO;
	err = receive_all(connection->socket, path, hello.path_length);
	if (err)
		return err;
	session->umask = hello.umask & 0777;
	choose_base(session, path);
	answer.path_length = (uint16_t)strlen(session->base);
	if (hello.version != WIRE_VERSION)
		answer.status = -EPROTONOSUPPORT;
	else
		answer.status = hello.status > share ? -EUSERS : open_window(session);
	err = send_all(connection->socket, &answer, sizeof(answer), &session->fds);
	return err ? err : answer.status;
}

static int parse_steps(struct connection *connection)
{
	const struct wire_request *request = &connection->request;
	const char *keys[WIRE_MAX_STEPS];
	size_t count = request->step_count, size = sizeof(struct wire_step);

	if (!wire_split_keys(connection->body + count * size, request->key_bytes, keys, count))
		return -EPROTO;
	for (size_t i = 0; i < count; i++) {
		struct step *step = &connection->steps[i];

		*step = (struct step){.key = keys[i],
		                      .result = &connection->results[i],
		                      .following = count - i - 1};
		memcpy(&step->wire, connection->body + i * size, size);
	}
	return 0;
}

static int receive_request(struct connection *connection)
{
	struct wire_request *request = &connection->request;
	int err = receive_all(connection->socket, request, sizeof(*request));

	if (err)
		return err;
	if (!wire_request_is_valid(request))
		return -EPROTO;

	size_t step_bytes = request->step_count * sizeof(struct wire_step);

	err = receive_all(connection->socket, connection->body, step_bytes + request->key_bytes);
	return err ? err : parse_steps(connection);
}

static void flush_hints(struct session *session)
{
	if (session->hint_count)
		engine_prefetch(session->engine, session->hints, session->hint_count);
	session->hint_count = 0;
}

static int run_step(struct session *session, const struct step *step)
{
	uint8_t op = step->wire.op;

	if (op >= WIRE_OP_COUNT)
		return -ENOSYS;
	if (handlers[op].writes && session->read_only)
		return -EROFS;
	if (op != WIRE_HINT)
		flush_hints(session);
	/* A client that watches where its files are must not bring them back by that. */
	session->caller.no_prefetch = op == WIRE_LOCATE;
	return handlers[op].serve(session, step);
}

static bool reads_by_key(struct wire_step step)
{
	return step.op < WIRE_OP_COUNT && handlers[step.op].reads;
}

/* Has the cluster asked once for all the keys that the request reads. */
static int64_t look_ahead(struct connection *connection)
{
	struct session *session = &connection->session;
	const char *keys[WIRE_MAX_STEPS];
	size_t count = 0;

	for (size_t i = 0; i < connection->request.step_count; i++)
		if (reads_by_key(connection->steps[i].wire))
			keys[count++] = connection->steps[i].key;
	return engine_look_ahead(session->engine, &session->caller, session->base, keys, count);
}

static int answer_request(struct connection *connection)
{
	const struct wire_request *request = &connection->request;
	struct session *session = &connection->session;
	size_t reply_size = request->step_count * sizeof(connection->results[0]);
	int64_t timeout = request->timeout_ms * MILLISECOND;

	assert(!session->fds.count && !session->lent_count && !session->hint_count);
	session->caller.cancel.deadline = timeout ? clock_now() + timeout : 0;
	session->bounce = session->window + request->bounce * WIRE_BOUNCE_SIZE;
	session->bounce_used = 0;
	session->dir_cache.known = session->changed = false;
	memset(connection->results, 0, reply_size);
	connection->event.began = clock_now();
	int64_t looked_ahead_at = look_ahead(connection);

	for (size_t i = 0; i < request->step_count; i++) {
		const struct step *step = &connection->steps[i];

		session->caller.looked_ahead_at = reads_by_key(step->wire) ? looked_ahead_at : 0;
		step_event_begin(session, step, &connection->event);
		step->result->status = run_step(session, step);
		step_event_end(session, step, &connection->event);
		if (step->result->status == -EINTR && cancel_check(&session->caller.cancel))
			return -ECONNRESET;
	}
	flush_hints(session);
	if (session->changed && connection->mount)
		mount_flush_invalidations(connection->mount);
	return send_all(connection->socket, connection->results, reply_size, &session->fds);
}

static void close_lent_handles(struct session *session)
{
	wire_close_fds(&session->fds);
	for (size_t i = 0; i < session->lent_count; i++)
		engine_close(session->lent_handles[i]);
	session->lent_count = 0;
}

static void end_session(struct session *session)
{
	put_runs_stop(&session->run);
	close_lent_handles(session);
	for (size_t i = 0; i < WIRE_MAX_SLOTS; i++)
		if (session->slots[i])
			session_free_slot(session, i);
	if (!session->window)
		return;
	/*
	 * The pages are freed first, or a client could keep memory that is charged to the daemon.
	 */
	madvise(session->window, WIRE_WINDOW_SIZE, MADV_REMOVE);
	munmap(session->window, WIRE_WINDOW_SIZE);
}

void service_run(const struct service *service, int socket, const struct caller *peer)
{
	struct connection *connection = calloc(1, sizeof(*connection));

	if (!connection) {
		log_warn("no memory for a client's connection");
		return;
	}
	connection->mount = service->mount;
	connection->socket = socket;
	connection->session.engine = service->engine;
	connection->session.metrics = service->metrics;
	connection->session.caller = *peer;
	connection->session.read_only = service->read_only;
	connection->session.processors = thread_processors();

	int err = handshake(connection, service->share);

	while (!err) {
		err = receive_request(connection);
		if (!err)
			err = answer_request(connection);
		close_lent_handles(&connection->session);
	}
	if (err != -ECONNRESET && err != -EPIPE && err != -EUSERS)
		log_warn("dropped a client of user %u: %s", peer->uid, strerror(-err));
	end_session(&connection->session);
	free(connection);
}
