#include "util/log.h"

#include "util/clock.h"
#include "util/log_sink.h"
#include "util/text.h"

#include <errno.h>
#include <inttypes.h>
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
static _Atomic uint64_t drops, unreported_drops;

static struct {
	pthread_mutex_t lock; /* guards these and every log_site; never held across a write */
	struct problem last_problem;
	int64_t last_problem_time;
} history = {.lock = PTHREAD_MUTEX_INITIALIZER};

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

static bool emit(enum log_level level, const char *message, unsigned suppressed)
{
	char escaped[ESCAPED_SIZE], line[ESCAPED_SIZE + 128], note[64] = "", stamp[32];
	int64_t now = clock_wall();
	time_t seconds = now / SECOND;
	struct tm parts;

	text_escape(escaped, sizeof(escaped), message);
	if (suppressed)
		text_format(note, sizeof(note), " (and %u like it, not logged)", suppressed);
	if (log_sink_is_syslog()) {
		text_format(line, sizeof(line), "<%d>tierfs[%d]: %s%s\n",
		            LOG_DAEMON | levels[level].priority, (int)getpid(), escaped, note);
		return log_sink_put(line);
	}
	if (!gmtime_r(&seconds, &parts) || !strftime(stamp, sizeof(stamp), "%FT%T", &parts))
		stamp[0] = '\0';
	text_format(line, sizeof(line), "%s.%03dZ %-5s %s%s\n", stamp,
	            (int)(now % SECOND / MILLISECOND), levels[level].name, escaped, note);
	return log_sink_put(line);
}

/* The first line that the sink takes after a gap says how long the gap was. */
static void emit_or_count(enum log_level level, const char *message, unsigned suppressed)
{
	uint64_t gap = atomic_exchange(&unreported_drops, 0);
	char notice[96];

	text_format(notice, sizeof(notice),
	            "the log was blocked, and %" PRIu64 " lines were dropped", gap);
	if (gap && !emit(LOG_LEVEL_WARN, notice, 0))
		unreported_drops += gap;
	else if (emit(level, message, suppressed))
		return;
	unreported_drops++;
	drops++;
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
		emit_or_count(level, message.text, suppressed);
	errno = saved_errno;
}

void log_set_level(enum log_level level)
{
	atomic_store_explicit(&threshold, level, memory_order_relaxed);
}

uint64_t log_dropped(void)
{
	return drops;
}

int64_t log_last_problem(struct problem *out)
{
	pthread_mutex_lock(&history.lock);
	int64_t when = history.last_problem_time;

	*out = history.last_problem;
	pthread_mutex_unlock(&history.lock);
	return when;
}
