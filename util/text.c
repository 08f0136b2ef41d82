#include "util/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Returns the length of the UTF-8 character at the start of text, or 0 if it is malformed. */
static size_t decode(const unsigned char *text, size_t length, uint32_t *point)
{
	static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
	size_t width = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;

	*point = text[0];
	if (text[0] < 0x80)
		return 1;
	if (text[0] < 0xc0 || text[0] > 0xf4 || width > length)
		return 0;
	*point &= 0x7fU >> width;
	for (size_t i = 1; i < width; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		*point = *point << 6 | (text[i] & 0x3fU);
	}
	if (*point < smallest[width] || *point > 0x10ffff || (*point >= 0xd800 && *point < 0xe000))
		return 0;
	return width;
}

bool text_is_utf8(const char *text, size_t length)
{
	uint32_t point;

	for (size_t at = 0, width; at < length; at += width) {
		width = decode((const unsigned char *)text + at, length - at, &point);
		if (!width)
			return false;
	}
	return true;
}

char *text_escape(char *out, size_t size, const char *text)
{
	size_t length = strlen(text), used = 0;
	uint32_t point;

	for (size_t at = 0; at < length;) {
		size_t width = decode((const unsigned char *)text + at, length - at, &point);
		bool plain = width && point >= 0x20 && (point < 0x7f || point >= 0xa0);

		if (used + (plain ? width : 4) >= size)
			break;
		if (plain)
			memcpy(out + used, text + at, width);
		else
			text_format(out + used, 5, "\\x%02x", (unsigned char)text[at]);
		used += plain ? width : 4;
		at += plain ? width : 1;
	}
	out[used] = '\0';
	return out;
}

bool text_copy(char *out, size_t size, const char *text)
{
	size_t length = strnlen(text, size - 1);

	memcpy(out, text, length);
	out[length] = '\0';
	return text[length] == '\0';
}

bool text_copy_part(char *out, size_t size, const char *text, size_t length)
{
	text_copy(out, min_u64(size, length + 1), text);
	return length < size;
}

bool text_copy_trimmed(char *out, size_t size, const char *text)
{
	while (isspace((unsigned char)*text))
		text++;
	size_t length = strlen(text);

	while (length && isspace((unsigned char)text[length - 1]))
		length--;
	return text_copy_part(out, size, text, length);
}

bool text_format(char *out, size_t size, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int length = vsnprintf(out, size, format, arguments);
	va_end(arguments);
	if (length < 0)
		out[0] = '\0';
	return length >= 0 && (size_t)length < size;
}

bool text_equal(const char *a, const char *b)
{
	return a && b ? !strcmp(a, b) : a == b;
}

bool text_starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix)
{
	size_t length = strlen(text), tail = strlen(suffix);

	return length >= tail && memcmp(text + length - tail, suffix, tail) == 0;
}
