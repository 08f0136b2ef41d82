#include "fs/metrics/access_log.h"

#include "fs/metrics/latency.h"
#include "util/log.h"
#include "util/message.h"
#include "util/text.h"
#include "util/thread.h"

#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define BATCH_SIZE MIB
/* Lines gather for this long, so that a busy mount costs few wake-ups and few writes. */
#define GATHER_TIME (20 * MILLISECOND)
#define STALL_TIMEOUT_MS 1000
#define CLOSE_TIMEOUT (3 * SECOND)

struct batch {
	size_t used;
	char text[BATCH_SIZE];
};

struct access_log {
	char path[PATH_MAX];
	uint64_t rotate_at;
	int fd; /* used only by the writer thread */
	_Atomic bool reopen;
	_Atomic uint64_t dropped;

	/* The writer's lock guards `filling` and its batch. Only the writer uses the other batch.
	 */
	struct stoppable writer;
	struct batch *filling, batches[2];
};

/* The log has mode 0600, because it names files that other users may not list. */
static int open_file(const char *path)
{
	return open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);
}

static bool is_full(const struct access_log *log)
{
	struct stat file;

	return lstat(log->path, &file) == 0 && S_ISREG(file.st_mode) &&
	       (uint64_t)file.st_size >= log->rotate_at;
}

static int rotate_or_reopen(struct access_log *log)
{
	char previous[PATH_MAX + 2];

	if (is_full(log)) {
		text_format(previous, sizeof(previous), "%s.1", log->path);
		if (rename(log->path, previous))
			return -errno;
		log->reopen = true;
	}
	if (!atomic_exchange(&log->reopen, false))
		return 0;

	int fd = open_file(log->path);

	if (fd < 0) {
		log->reopen = true;
		return -errno;
	}
	close(log->fd);
	log->fd = fd;
	return 0;
}

/* Removes the half line that a full disk may leave, as it would spoil the next line too. */
static void cut_partial_line(int fd, const struct batch *batch, size_t done)
{
	const char *newline = memrchr(batch->text, '\n', done);
	off_t partial = batch->text + done - (newline ? newline + 1 : batch->text);
	off_t end = lseek(fd, 0, SEEK_END);

	if (partial && end >= partial && ftruncate(fd, end - partial))
		log_debug("the access log ends in half a line");
}

static void write_batch(struct access_log *log, const struct batch *batch)
{
	int err = rotate_or_reopen(log);
	size_t done = 0;

	while (!err && done < batch->used) {
		ssize_t put = write(log->fd, batch->text + done, batch->used - done);
		struct pollfd room = {.fd = log->fd, .events = POLLOUT};

		if (put >= 0)
			done += (size_t)put;
		else if (errno != EAGAIN && errno != EINTR)
			err = -errno;
		else if (poll(&room, 1, STALL_TIMEOUT_MS) == 0 && log->writer.stopping)
			err = -ETIMEDOUT;
	}
	if (!err)
		return;
	log_warn("cannot write the access log %s: %s", log->path, strerror(-err));
	cut_partial_line(log->fd, batch, done);
	for (; done < batch->used; done++)
		if (batch->text[done] == '\n')
			log->dropped++;
}

/* Waits for lines and swaps the batches. Returns NULL once the log is closing and empty. */
static struct batch *next_batch(struct access_log *log)
{
	pthread_mutex_lock(&log->writer.lock);
	while (!log->filling->used && !log->writer.stopping)
		clock_cond_wait(&log->writer.changed, &log->writer.lock, 0);
	if (!log->writer.stopping && log->filling->used < BATCH_SIZE / 2)
		clock_cond_wait(&log->writer.changed, &log->writer.lock, clock_now() + GATHER_TIME);

	struct batch *full = log->filling;

	log->filling = &log->batches[full == log->batches ? 1 : 0];
	log->filling->used = 0;
	pthread_mutex_unlock(&log->writer.lock);
	return full->used ? full : NULL;
}

static void *run_writer(void *context)
{
	struct access_log *log = context;

	for (const struct batch *batch = next_batch(log); batch; batch = next_batch(log))
		write_batch(log, batch);
	return NULL;
}

int access_log_open(const char *path, uint64_t rotate_at, struct access_log **out,
                    struct problem *problem)
{
	struct access_log *log = calloc(1, sizeof(*log));

	if (!log)
		return problem_set(problem, -ENOMEM, "out of memory");
	text_copy(log->path, sizeof(log->path), path);
	log->rotate_at = rotate_at;
	log->filling = log->batches;
	log->fd = open_file(path);

	int err =
	        log->fd < 0 ? -errno : stoppable_start(&log->writer, "access-log", run_writer, log);

	if (!err) {
		*out = log;
		return 0;
	}
	if (log->fd >= 0)
		close(log->fd);
	free(log);
	return problem_set(problem, err, "cannot write to %s: %s; choose another --access-log",
	                   path, err == -ENXIO ? "nothing reads from it" : strerror(-err));
}

void access_log_close(struct access_log *log)
{
	/* A write to a frozen drive cannot be interrupted, so its thread keeps the log. */
	if (!stoppable_stop_within(&log->writer, CLOSE_TIMEOUT))
		return;
	close(log->fd);
	free(log);
}

static json_t *time_json(void)
{
	int64_t now = clock_wall();
	time_t seconds = now / SECOND;
	struct tm parts;
	char stamp[32];

	if (!gmtime_r(&seconds, &parts) || !strftime(stamp, sizeof(stamp), "%FT%T", &parts))
		return json_null();
	return json_sprintf("%s.%06dZ", stamp, (int)(now % SECOND / MICROSECOND));
}

static json_t *path_json(const char *path, const char *name)
{
	char whole[PATH_MAX + NAME_MAX + 2];

	if (!path)
		return json_null();
	text_format(whole, sizeof(whole), "/%s%s%s", path, path[0] && name ? "/" : "",
	            name ? name : "");
	return message_text(whole);
}

/* Returns the line without a newline, for the caller to free, or NULL if memory runs out. */
static char *format_line(const struct mount_event *event, const char *path)
{
	static const char *const tiers[] = {[TIER_MEMORY] = "memory",
	                                    [TIER_DISK] = "disk",
	                                    [TIER_REMOTE] = "remote",
	                                    [TIER_PEER] = "peer"};
	json_t *line = json_pack("{so ss so so so si sI sI sI ss*}", "time", time_json(), "op",
	                         latency_op_name(event->op), "path", path_json(path, event->name),
	                         "offset", message_count(event->offset), "length",
	                         message_count(event->length), "errno", -event->result,
	                         "microseconds", (json_int_t)(event->duration / MICROSECOND), "uid",
	                         (json_int_t)event->uid, "thread", (json_int_t)event->thread,
	                         "tier", event->result ? NULL : tiers[event->served_by]);
	char *text = line ? json_dumps(line, JSON_COMPACT | JSON_ENSURE_ASCII) : NULL;

	json_decref(line);
	return text;
}

static bool append(struct access_log *log, const char *line)
{
	size_t length = strlen(line);

	pthread_mutex_lock(&log->writer.lock);

	struct batch *batch = log->filling;
	bool fits = length < BATCH_SIZE - batch->used;

	if (fits) {
		if (!batch->used || batch->used + length + 1 >= BATCH_SIZE / 2)
			pthread_cond_signal(&log->writer.changed);
		*(char *)mempcpy(batch->text + batch->used, line, length) = '\n';
		batch->used += length + 1;
	}
	pthread_mutex_unlock(&log->writer.lock);
	return fits;
}

void access_log_add(struct access_log *log, const struct mount_event *event, const char *path)
{
	char *line = format_line(event, path);

	if (!line || !append(log, line))
		log->dropped++;
	free(line);
}

void access_log_reopen(struct access_log *log)
{
	log->reopen = true;
}

uint64_t access_log_dropped(struct access_log *log)
{
	return log->dropped;
}
