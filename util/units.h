/* Sizes and times as people type and read them. */
#pragma once

#include "util/problem.h"

/* Bytes, or 512M, 8GiB, 1.5g. A percentage is a share of `whole`, and refused if that is 0. */
MUST_CHECK int units_parse_size(const char *text, uint64_t whole, uint64_t *bytes,
                                struct problem *problem);
/* Seconds, or 500ms, 10m, 7d. */
MUST_CHECK int units_parse_time(const char *text, int64_t *nanoseconds, struct problem *problem);

/* Rounded for people. Returned by value, so that it can stand in a printf: units_size(n).text. */
struct units_text {
	char text[24];
};

struct units_text units_size(uint64_t bytes);
struct units_text units_time(int64_t nanoseconds);
