/* The error message that goes with an error code. It names the cause and, if known, the fix. */
#pragma once

#include "util/base.h"

struct problem {
	char text[1024]; /* may hold users' text, so escape it before showing it */
};

/* Fills in the problem, which may be NULL, and returns err. */
int problem_set(struct problem *problem, int err, const char *format, ...) PRINTF_LIKE(3);
