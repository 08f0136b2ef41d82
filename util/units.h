/* Sizes and times as people type and read them. */
#pragma once

#include "util/problem.h"

/* Parses bytes, or 512M, 8GiB, 1.5g. A percentage is of `whole`, and is refused if that is 0. */
MUST_CHECK int units_parse_size(const char *text, uint64_t whole, uint64_t *bytes,
                                struct problem *problem);
/* Parses seconds, or 500ms, 10m, 7d. */
MUST_CHECK int units_parse_time(const char *text, int64_t *nanoseconds, struct problem *problem);

/* A rounded figure. It is returned by value, so that units_size(n).text fits in a printf(). */
struct units_text {
	char text[24];
};

struct units_text units_size(uint64_t bytes);
struct units_text units_time(int64_t nanoseconds);
