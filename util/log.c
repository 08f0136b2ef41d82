#include "util/log.h"

#include "util/clock.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>

/* One call site may write QUOTA lines in each window, or DEBUG_QUOTA at the debug level. */
#define QUOTA_WINDOW (60 * SECOND)
#define QUOTA 10
#define DEBUG_QUOTA 6000
#define TO_SYSLOG (-1)
#define ESCAPED_SIZE (2 * sizeof(struct problem))

static const struct {
	const char *name;
	int priority;
} levels[] = {
        [LOG_LEVEL_ERROR] = {"error", LOG_ERR},
        [LOG_LEVEL_WARN] = {"warn", LOG_WARNING},
        [LOG_LEVEL_INFO] = {"info", LOG_INFO},
        [LOG_LEVEL_DEBUG] = {"debug", LOG_DEBUG},
};

static _Atomic enum log_level threshold = LOG_LEVEL_INFO;

static struct {
	pthread_mutex_t lock; /* guards these and every log_site; never held across a write */
	struct problem last_problem;
	int64_t last_problem_time;
} history = {.lock = PTHREAD_MUTEX_INITIALIZER};

static struct {
	pthread_mutex_t lock; /* guards fd, and keeps lines whole */
	int fd;
} sink = {PTHREAD_MUTEX_INITIALIZER, STDERR_FILENO};

/*
 * Returns whether the site may log now. If so, *suppressed counts its lines dropped since the last.
 */
static bool admit(struct log_site *site, enum log_level level, unsigned *suppressed)
{
	int64_t now = clock_now();

	if (!site->written || now - site->window_start >= QUOTA_WINDOW) {
		site->window_start = now;
		site->written = 0;
	}
	if (site->written >= (level == LOG_LEVEL_DEBUG ? DEBUG_QUOTA : QUOTA)) {
		site->suppressed++;
		return false;
	}
	site->written++;
	*suppressed = site->suppressed;
	site->suppressed = 0;
	return true;
}

/* Write errors are ignored, because there is nowhere left to report them. */
static void write_line(int fd, const char *line)
{
	for (size_t left = strlen(line); left;) {
		ssize_t put = write(fd, line, left);

		if (put < 0 && errno == EINTR)
			continue;
		if (put <= 0)
			return;
		line += put;
		left -= (size_t)put;
	}
}

static void emit(enum log_level level, const char *message, unsigned suppressed)
{
	char escaped[ESCAPED_SIZE], line[ESCAPED_SIZE + 128], note[64] = "", stamp[32];
	int64_t now = clock_wall();
	time_t seconds = now / SECOND;
	struct tm parts;

	text_escape(escaped, sizeof(escaped), message);
	if (suppressed)
		text_format(note, sizeof(note), " (and %u like it, not logged)", suppressed);
	if (!gmtime_r(&seconds, &parts) || !strftime(stamp, sizeof(stamp), "%FT%T", &parts))
		stamp[0] = '\0';
	text_format(line, sizeof(line), "%s.%03dZ %-5s %s%s\n", stamp,
	            (int)(now % SECOND / MILLISECOND), levels[level].name, escaped, note);

	pthread_mutex_lock(&sink.lock);
	if (sink.fd == TO_SYSLOG)
		syslog(levels[level].priority, "%s%s", escaped, note);
	else
		write_line(sink.fd, line);
	pthread_mutex_unlock(&sink.lock);
}

void log_write(struct log_site *site, enum log_level level, const char *format, ...)
{
	bool wanted = level <= atomic_load_explicit(&threshold, memory_order_relaxed);
	int saved_errno = errno;
	unsigned suppressed = 0;
	struct problem message;
	va_list arguments;

	if (!wanted && level > LOG_LEVEL_WARN)
		return;
	va_start(arguments, format);
	if (vsnprintf(message.text, sizeof(message.text), format, arguments) < 0)
		message.text[0] = '\0';
	va_end(arguments);

	pthread_mutex_lock(&history.lock);
	if (level <= LOG_LEVEL_WARN) {
		history.last_problem = message;
		history.last_problem_time = clock_wall();
	}
	wanted = wanted && admit(site, level, &suppressed);
	pthread_mutex_unlock(&history.lock);

	if (wanted)
		emit(level, message.text, suppressed);
	errno = saved_errno;
}

void log_set_level(enum log_level level)
{
	atomic_store_explicit(&threshold, level, memory_order_relaxed);
}

static void switch_sink(int fd)
{
	pthread_mutex_lock(&sink.lock);
	if (sink.fd != STDERR_FILENO && sink.fd != TO_SYSLOG)
		close(sink.fd);
	sink.fd = fd;
	pthread_mutex_unlock(&sink.lock);
}

int log_to_file(const char *path)
{
	/* The log is private, because it names files that other users may not list. */
	int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0600);

	if (fd < 0)
		return -errno;
	switch_sink(fd);
	return 0;
}

void log_to_syslog(void)
{
	openlog("tierfs", LOG_PID, LOG_DAEMON);
	switch_sink(TO_SYSLOG);
}

int64_t log_last_problem(struct problem *out)
{
	pthread_mutex_lock(&history.lock);
	int64_t when = history.last_problem_time;

	*out = history.last_problem;
	pthread_mutex_unlock(&history.lock);
	return when;
}
