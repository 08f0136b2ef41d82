/* Getting lines to stderr, a file or syslog, any of which may block for ever. */
#include "util/log_sink.h"

#include "util/list.h"
#include "util/log.h"
#include "util/thread.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <syslog.h>
#include <unistd.h>

#define QUEUE_BYTES (256 * KIB)
/* A caller waits this long for its line to be written, so that a crash cannot lose it. */
#define LINE_TIMEOUT (100 * MILLISECOND)
#define EXIT_TIMEOUT SECOND

struct line {
	struct list link;
	char text[];
};

static struct {
	/* Once the sink has a descriptor of its own, that number stays, as a write may be using it.
	 */
	atomic_int fd;
	atomic_bool is_syslog;
	atomic_bool behind; /* a line took too long, so nobody waits until the sink has caught up */

	pthread_mutex_t lock; /* guards the rest; the thread never holds it across a write */
	pthread_cond_t work, progress;
	bool has_thread;
	struct list queue;
	size_t bytes;
	uint64_t queued, written; /* counts of lines */
} sink = {.fd = STDERR_FILENO, .lock = PTHREAD_MUTEX_INITIALIZER};

/* Takes over the descriptor. */
static int switch_to(int fd)
{
	int first = STDERR_FILENO;

	if (atomic_compare_exchange_strong(&sink.fd, &first, fd))
		return 0;
	int err = dup3(fd, sink.fd, O_CLOEXEC) < 0 ? -errno : 0;

	close(fd);
	return err;
}

/*
 * syslog(3) cannot be kept from blocking, so the sink has a socket of its own. One that is not
 * connected fails each write, which brings the next line here again.
 */
static int connect_to_syslog(void)
{
	const struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = _PATH_LOG};

	for (int type = SOCK_DGRAM;; type = SOCK_STREAM) {
		int fd = socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

		if (fd < 0)
			return -errno;
		if (!connect(fd, (const struct sockaddr *)&address, sizeof(address)) ||
		    errno != EPROTOTYPE || type == SOCK_STREAM)
			return switch_to(fd);
		close(fd);
	}
}

/* O_NONBLOCK would affect everyone who shares stderr, so each write asks for itself. */
static ssize_t write_some(int fd, const char *text, size_t length)
{
	struct stat file = {0};
	ssize_t put;

	if (fstat(fd, &file) || S_ISREG(file.st_mode))
		return write(fd, text, length);
	if (S_ISSOCK(file.st_mode))
		return send(fd, text, length, MSG_DONTWAIT | MSG_NOSIGNAL);
	put = pwritev2(fd, &(struct iovec){(char *)text, length}, 1, -1, RWF_NOWAIT);
	if (put >= 0 || errno == EAGAIN)
		return put;
	if (poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) > 0)
		return write(fd, text, length);
	errno = EAGAIN;
	return -1;
}

/* Gives -EAGAIN if there is no room for `timeout_ms`, which is -1 for no limit. */
static int write_all(const char *text, int timeout_ms)
{
	struct pollfd room = {.fd = sink.fd, .events = POLLOUT};

	for (size_t left = strlen(text); left;) {
		ssize_t put = write_some(room.fd, text, left);

		if (put > 0) {
			text += put;
			left -= (size_t)put;
		} else if (!put || (errno != EAGAIN && errno != EINTR)) {
			return put ? -errno : -EIO;
		} else if (poll(&room, 1, timeout_ms) == 0) {
			return -EAGAIN;
		}
	}
	return 0;
}

/* Returns false if the sink is blocked. There is nowhere left to report any other error. */
static bool write_line(const char *text, int timeout_ms)
{
	int err = write_all(text, timeout_ms);

	if (err && err != -EAGAIN && sink.is_syslog && !connect_to_syslog())
		err = write_all(text, timeout_ms);
	return err != -EAGAIN;
}

static void *run_writer(void *context)
{
	pthread_mutex_lock(&sink.lock);
	for (;;) {
		struct list *link = list_shift(&sink.queue);

		if (!link) {
			sink.behind = false;
			clock_cond_wait(&sink.work, &sink.lock, 0);
			continue;
		}
		struct line *line = CONTAINER_OF(link, struct line, link);

		pthread_mutex_unlock(&sink.lock);
		write_line(line->text, -1);
		pthread_mutex_lock(&sink.lock);
		sink.bytes -= strlen(line->text);
		sink.written++;
		free(line);
		pthread_cond_broadcast(&sink.progress);
	}
	return context;
}

/* Waits, with the lock held, for what is queued now. Returns false if the time runs out. */
static bool await_queue(int64_t timeout)
{
	int64_t deadline = clock_now() + timeout;
	uint64_t last = sink.queued;

	while (sink.written < last && clock_now() < deadline)
		clock_cond_wait(&sink.progress, &sink.lock, deadline);
	return sink.written >= last;
}

static bool enqueue(const char *text)
{
	size_t length = strlen(text);
	struct line *line =
	        sink.bytes + length <= QUEUE_BYTES ? malloc(sizeof(*line) + length + 1) : NULL;

	if (!line)
		return false;
	memcpy(line->text, text, length + 1);
	list_append(&sink.queue, &line->link);
	sink.bytes += length;
	sink.queued++;
	pthread_cond_signal(&sink.work);
	if (!sink.behind && !await_queue(LINE_TIMEOUT))
		sink.behind = true;
	return true;
}

bool log_sink_put(const char *line)
{
	bool taken;

	pthread_mutex_lock(&sink.lock);
	if (sink.has_thread) {
		taken = enqueue(line);
	} else {
		taken = write_line(line, sink.behind ? 0 : (int)(LINE_TIMEOUT / MILLISECOND));
		sink.behind = !taken;
	}
	pthread_mutex_unlock(&sink.lock);
	return taken;
}

bool log_sink_is_syslog(void)
{
	return sink.is_syslog;
}

static void drain_at_exit(void)
{
	pthread_mutex_lock(&sink.lock);
	if (sink.has_thread)
		await_queue(EXIT_TIMEOUT);
	pthread_mutex_unlock(&sink.lock);
}

static void forget_thread(void)
{
	pthread_mutex_init(&sink.lock, NULL);
	sink.has_thread = false;
}

int log_start_thread(void)
{
	pthread_t thread;

	if (sink.has_thread)
		return 0;
	if (pthread_atfork(NULL, NULL, forget_thread) || atexit(drain_at_exit))
		return -ENOMEM;
	pthread_mutex_lock(&sink.lock);
	thread_cond_init(&sink.work);
	thread_cond_init(&sink.progress);
	list_init(&sink.queue);
	sink.bytes = sink.queued = sink.written = 0;
	int err = thread_start(&thread, "log", run_writer, NULL);

	if (!err)
		pthread_detach(thread);
	sink.has_thread = !err;
	pthread_mutex_unlock(&sink.lock);
	return err;
}

int log_to_file(const char *path)
{
	/* The log is private, because it names files that other users may not list. */
	int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0600);
	int err = fd < 0 ? -errno : switch_to(fd);

	if (!err)
		sink.is_syslog = false;
	return err;
}

void log_to_syslog(void)
{
	sink.is_syslog = !connect_to_syslog();
}
