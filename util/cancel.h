/* How a blocking call learns that its caller has stopped waiting. */
#pragma once

#include "util/clock.h"

#include <errno.h>
#include <stdbool.h>

/* A function that blocks must call cancel_check() at least this often. */
#define CANCEL_POLL (50 * MILLISECOND)

struct cancel {
	int64_t deadline; /* a clock_now() value, or 0 for none */
	/*
	 * The optional callback says whether the caller has left. Any thread may call it, and it
	 * must not block.
	 */
	bool (*gone)(void *context);
	void *context;
};

/* Returns 0 to go on, -EINTR if the caller has left, or -ETIMEDOUT. NULL never cancels. */
static inline int cancel_check(const struct cancel *cancel)
{
	if (!cancel)
		return 0;
	if (cancel->gone && cancel->gone(cancel->context))
		return -EINTR;
	return cancel->deadline && clock_now() >= cancel->deadline ? -ETIMEDOUT : 0;
}
