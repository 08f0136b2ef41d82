/* Terminal output. All text is escaped here, so that a file name cannot carry control codes. */
#pragma once

#include "util/base.h"

#include <jansson.h>

#define SCREEN_WIDTH 79
#define SCREEN_MAX_BAR 24

/* Styles apply only on a terminal, and never if NO_COLOR is set. */
enum style { STYLE_PLAIN, STYLE_BOLD, STYLE_GOOD, STYLE_WARNING, STYLE_BAD };

/* Prints one line on stdout. */
void screen_print(const char *format, ...) PRINTF_LIKE(1);
/* Prints "tierctl: ..." on stderr. */
void screen_warn(const char *format, ...) PRINTF_LIKE(1);
/* Prints like screen_warn(), and returns `status`. */
int screen_fail(int status, const char *format, ...) PRINTF_LIKE(2);
/* Prints a label in `indent` columns, and text that wraps beside it. */
void screen_row(enum style style, const char *label, int indent, const char *format, ...)
        PRINTF_LIKE(4);
/* Prints one line of ASCII JSON and releases the object. NULL prints an error and gives false. */
bool screen_json(json_t *object);

/* Returns true if stdout is a terminal that understands escape codes. */
bool screen_is_terminal(void);
/* Begins one of a series of screens: it clears a terminal, and elsewhere leaves a blank line. */
void screen_next_page(bool first);

/* This is returned by value, so that a call can be an argument of printf(). */
struct screen_text {
	char text[96];
};

/* Draws a bar of up to SCREEN_MAX_BAR columns, filled in the proportion part / whole. */
struct screen_text screen_bar(uint64_t part, uint64_t whole, unsigned width);
/* Formats a count like 1,234,567. */
struct screen_text screen_count(uint64_t count);
/* Formats a count like "1 file" or "2 files". */
struct screen_text screen_plural(uint64_t count, const char *noun);

/* Redraws a line on stderr from a tally, if that is a terminal. Other output erases it. */
void screen_progress(const char *label, const json_t *tally, int64_t elapsed);
void screen_end_progress(void);
