#include "backends/s3/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNRESERVED "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"
#define INITIAL_SIZE 256

static bool reserve(struct buffer *buffer, size_t more)
{
	size_t needed = buffer->length + more + 1;

	if (buffer->failed || needed <= buffer->room)
		return !buffer->failed;
	size_t room = max_u64(needed, max_u64(2 * buffer->room, INITIAL_SIZE));
	char *data = realloc(buffer->data, room);

	if (!data) {
		buffer->failed = true;
		return false;
	}
	buffer->data = data;
	buffer->room = room;
	return true;
}

void buffer_add(struct buffer *buffer, const void *data, size_t length)
{
	if (!reserve(buffer, length))
		return;
	memcpy(buffer->data + buffer->length, data, length);
	buffer->length += length;
	buffer->data[buffer->length] = '\0';
}

void buffer_add_text(struct buffer *buffer, const char *text)
{
	buffer_add(buffer, text, strlen(text));
}

void buffer_format(struct buffer *buffer, const char *format, ...)
{
	va_list arguments;
	char *text;

	va_start(arguments, format);
	int length = vasprintf(&text, format, arguments);
	va_end(arguments);
	if (length < 0) {
		buffer->failed = true;
		return;
	}
	buffer_add(buffer, text, (size_t)length);
	free(text);
}

static void add_encoded(struct buffer *buffer, const char *text, const char *kept)
{
	static const char digits[] = "0123456789ABCDEF";

	for (;;) {
		size_t plain = strspn(text, kept);
		unsigned char byte = (unsigned char)text[plain];

		buffer_add(buffer, text, plain);
		if (!byte)
			return;
		buffer_add(buffer, (char[]){'%', digits[byte >> 4], digits[byte & 15]}, 3);
		text += plain + 1;
	}
}

void buffer_add_path(struct buffer *buffer, const char *path)
{
	add_encoded(buffer, path, UNRESERVED "/");
}

void buffer_add_parameter(struct buffer *buffer, const char *name, const char *value)
{
	buffer_format(buffer, "%s%s=", buffer->length ? "&" : "", name);
	add_encoded(buffer, value, UNRESERVED);
}

void buffer_add_xml(struct buffer *buffer, const char *text)
{
	for (;;) {
		size_t plain = strcspn(text, "&<>");

		buffer_add(buffer, text, plain);
		text += plain;
		if (!*text)
			return;
		buffer_add_text(buffer, *text == '&' ? "&amp;" : *text == '<' ? "&lt;" : "&gt;");
		text++;
	}
}

const char *buffer_text(const struct buffer *buffer)
{
	return buffer->length ? buffer->data : "";
}

void buffer_clear(struct buffer *buffer)
{
	buffer->length = 0;
}

void buffer_free(struct buffer *buffer)
{
	free(buffer->data);
	*buffer = (struct buffer){0};
}
