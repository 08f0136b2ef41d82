/* The sentence that goes with an error code: its cause and, where there is one, the fix. */
#pragma once

#include "util/base.h"

struct problem {
	char text[1024]; /* may hold users' text: escape it on the way out */
};

/* Fills in the problem, which may be NULL, and returns err. */
int problem_set(struct problem *problem, int err, const char *format, ...) PRINTF_LIKE(3);
