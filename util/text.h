/* String helpers. File names are arbitrary bytes, so they must be escaped before they are shown. */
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
/* Like text_copy(), for the first `length` bytes of the text. */
bool text_copy_part(char *out, size_t size, const char *text, size_t length);
/* Like text_copy(), without surrounding white space such as a secret file's last newline. */
bool text_copy_trimmed(char *out, size_t size, const char *text);
/* Like snprintf(), but returns false if the text was cut. */
bool text_format(char *out, size_t size, const char *format, ...) PRINTF_LIKE(3);

/* Either may be NULL, which equals only NULL. */
bool text_equal(const char *a, const char *b);
bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);
