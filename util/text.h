/* Users' text: names are arbitrary bytes, and must stay text wherever they are shown. */
#pragma once

#include "util/base.h"

bool text_is_utf8(const char *text, size_t length);

/*
 * Copies text for a log or a terminal. Control characters and bytes that are not UTF-8 become
 * \xNN. The copy is cut to fit and always terminated. Returns out.
 */
char *text_escape(char *out, size_t size, const char *text);

/* Copies as much as fits, always terminated. Returns false if the text was cut. */
bool text_copy(char *out, size_t size, const char *text);
/* The same for its first `length` bytes. */
bool text_copy_part(char *out, size_t size, const char *text, size_t length);
/* The same without the white space around it, such as a mounted secret's last newline. */
bool text_copy_trimmed(char *out, size_t size, const char *text);
/* snprintf with the same contract. */
bool text_format(char *out, size_t size, const char *format, ...) PRINTF_LIKE(3);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);
