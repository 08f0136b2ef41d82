/* Bytes as lower-case hexadecimal text. */
#pragma once

#include "util/base.h"

#define HEX_SIZE(bytes) (2 * (size_t)(bytes) + 1)

/* `out` has room for HEX_SIZE(length). Returns out. */
char *hex_encode(char *out, const void *data, size_t length);
/* Decodes `digits` characters into half as many bytes. False if they are not such text. */
MUST_CHECK bool hex_decode(void *out, const char *text, size_t digits);
