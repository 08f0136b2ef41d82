/* How a blocking call learns that its caller has stopped waiting. */
#pragma once

#include "util/clock.h"

#include <errno.h>
#include <stdbool.h>

/* Whoever blocks calls cancel_check() at least this often. */
#define CANCEL_POLL (50 * MILLISECOND)

struct cancel {
	int64_t deadline;            /* a clock_now() value, or 0 for none */
	bool (*gone)(void *context); /* optional; any thread, never blocks */
	void *context;
};

/* 0, -ETIMEDOUT or -EINTR. NULL never cancels. */
static inline int cancel_check(const struct cancel *cancel)
{
	if (!cancel)
		return 0;
	if (cancel->gone && cancel->gone(cancel->context))
		return -EINTR;
	return cancel->deadline && clock_now() >= cancel->deadline ? -ETIMEDOUT : 0;
}
