/*
 * The daemon's log: one line a message, with control characters escaped. A line is in the sink when
 * its call returns, unless the sink is blocked. Then no call waits, and lines may be dropped.
 */
#pragma once

#include "util/base.h"
#include "util/problem.h"

enum log_level { LOG_LEVEL_ERROR, LOG_LEVEL_WARN, LOG_LEVEL_INFO, LOG_LEVEL_DEBUG };

/* Each call site has a quota, so that no client and no remote can flood the log. */
struct log_site {
	int64_t window_start;
	unsigned written, suppressed;
};

#define log_at(level, ...)                             \
	do {                                           \
		static struct log_site site_;          \
		log_write(&site_, level, __VA_ARGS__); \
	} while (0)
#define log_error(...) log_at(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warn(...) log_at(LOG_LEVEL_WARN, __VA_ARGS__)
#define log_info(...) log_at(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_at(LOG_LEVEL_DEBUG, __VA_ARGS__)

void log_write(struct log_site *site, enum log_level level, const char *format, ...) PRINTF_LIKE(3);

/* Until one of these is called, the log goes to stderr at LOG_LEVEL_INFO. */
void log_set_level(enum log_level level);
MUST_CHECK int log_to_file(const char *path);
void log_to_syslog(void);
/*
 * Has a thread do the writing from now on, which a fork does not inherit. Without it, a file on a
 * frozen drive blocks the caller, and a full pipe loses lines that a queue would have kept.
 */
MUST_CHECK int log_start_thread(void);
/* How many lines a blocked sink has cost. */
uint64_t log_dropped(void);

/* Copies the latest warning or error. Returns its clock_wall() time, or 0 if there is none. */
int64_t log_last_problem(struct problem *out);
