/* Output for people. Every text that passes through here is escaped, so names stay text. */
#pragma once

#include "util/base.h"

#include <jansson.h>

#define SCREEN_WIDTH 79
#define SCREEN_MAX_BAR 24

/* Only on a terminal, and never with NO_COLOR. */
enum style { STYLE_PLAIN, STYLE_BOLD, STYLE_GOOD, STYLE_WARNING, STYLE_BAD };

/* One line on stdout. */
void screen_say(const char *format, ...) PRINTF_LIKE(1);
/* "tierctl: ..." on stderr. */
void screen_warn(const char *format, ...) PRINTF_LIKE(1);
/* The same, and returns the status. */
int screen_fail(int status, const char *format, ...) PRINTF_LIKE(2);
/* A label of `indent` columns, and text that wraps beside it. */
void screen_row(enum style style, const char *label, int indent, const char *format, ...)
        PRINTF_LIKE(4);
/* One line of JSON, all in ASCII. Releases it. NULL is reported, and gives false. */
bool screen_json(json_t *object);

/* Whether stdout is a terminal that understands escape codes. */
bool screen_is_live(void);

/* Returned by value, so that a call can stand in a printf. */
struct screen_text {
	char text[96];
};

/* Up to 24 columns, filled by part / whole. */
struct screen_text screen_bar(uint64_t part, uint64_t whole, unsigned width);
/* 1,234,567 */
struct screen_text screen_count(uint64_t count);
/* "1 file", "2 files" */
struct screen_text screen_plural(uint64_t count, const char *noun);

/* Redraws a line on stderr from a tally, if that is a terminal. Other output erases it. */
void screen_progress(const char *label, const json_t *tally, int64_t elapsed);
void screen_end_progress(void);
