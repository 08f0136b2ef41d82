#include "util/ini.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0" /* comes along with text pasted from a web page */

struct reader {
	const char *origin;
	ini_visitor *visit;
	void *context;
	struct problem *problem;
	struct ini_entry entry;
	char *scratch; /* room for any one value */
};

static bool is_blank(char c)
{
	return c == ' ' || c == '\t' || c == '\f' || c == '\v';
}

static char *skip_blanks(char *text)
{
	for (;;) {
		if (is_blank(*text))
			text++;
		else if (strncmp(text, NO_BREAK_SPACE, 2) == 0)
			text += 2;
		else
			return text;
	}
}

static char *trim(char *text)
{
	text = skip_blanks(text);
	size_t length = strlen(text);

	for (;;) {
		if (length >= 1 && is_blank(text[length - 1]))
			length--;
		else if (length >= 2 && memcmp(text + length - 2, NO_BREAK_SPACE, 2) == 0)
			length -= 2;
		else
			break;
	}
	text[length] = '\0';
	return text;
}

static bool is_end_or_comment(const char *text)
{
	return *text == '\0' || *text == '#' || *text == ';';
}

static char *without_comment(char *text)
{
	for (char *at = text; *at; at++) {
		if (is_blank(at[0]) && is_end_or_comment(at + 1)) {
			*at = '\0';
			break;
		}
	}
	return trim(text);
}

static char *plain_value(char *text)
{
	char *first = skip_blanks(text);
	char *close = *first == '"' || *first == '\'' ? strchr(first + 1, *first) : NULL;

	if (!close)
		return without_comment(text);
	if (is_end_or_comment(skip_blanks(close + 1))) {
		*close = '\0';
		return first + 1;
	}
	without_comment(close);
	return first;
}

static int read_section(struct reader *reader, char *line)
{
	char *close = strchr(line, ']');

	if (!close)
		return problem_set(reader->problem, -EINVAL,
		                   "%s, line %u: the section's name is not closed; add the ]",
		                   reader->origin, reader->entry.line);
	*close = '\0';
	reader->entry.section = trim(line + 1);
	return 0;
}

static int read_line(struct reader *reader, char *line)
{
	struct ini_entry *entry = &reader->entry;

	/* A byte order mark may start any line, because people join files with cat. */
	if (strncmp(line, BYTE_ORDER_MARK, 3) == 0)
		line += 3;
	char *start = skip_blanks(line);

	if (is_end_or_comment(start))
		return 0;
	if (*start == '[')
		return read_section(reader, start);

	char *equals = strchr(start, '=');
	bool assigns = equals && !memchr(start, '#', (size_t)(equals - start));

	entry->indent = (unsigned)(start - line);
	entry->value = entry->raw = NULL;
	if (assigns) {
		*equals = '\0';
		memcpy(reader->scratch, equals + 1, strlen(equals + 1) + 1);
		entry->value = plain_value(reader->scratch);
		entry->raw = trim(equals + 1);
	}
	entry->name = without_comment(start);
	return reader->visit(reader->context, entry);
}

static int read_lines(struct reader *reader, char *text)
{
	int err = 0;

	while (*text && !err) {
		char *end = text + strcspn(text, "\r\n");
		char *next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');

		*end = '\0';
		reader->entry.line++;
		err = read_line(reader, text);
		text = next;
	}
	return err;
}

/* Writes at most twice `length` bytes, and returns their number, or -1 for invalid UTF-16. */
static ssize_t to_utf8(const char *text, size_t length, char *out)
{
	if (length < 2 || (memcmp(text, "\xff\xfe", 2) != 0 && memcmp(text, "\xfe\xff", 2) != 0)) {
		memcpy(out, text, length);
		return (ssize_t)length;
	}
	iconv_t converter = iconv_open("UTF-8", "UTF-16");

	if ((intptr_t)converter == -1)
		return -1;
	char *from = (char *)text, *to = out;
	size_t room = 2 * length;
	size_t result = iconv(converter, &from, &length, &to, &room);

	iconv_close(converter);
	return result == (size_t)-1 ? -1 : to - out;
}

int ini_parse(const char *text, size_t length, const char *origin, ini_visitor *visit,
              void *context, struct problem *problem)
{
	size_t room = 2 * length + 1;
	char *copy = calloc(2, room);

	if (!copy)
		return problem_set(problem, -ENOMEM, "out of memory while reading %s", origin);
	struct reader reader = {origin, visit, context, problem, {.section = ""}, copy + room};
	ssize_t converted = to_utf8(text, length, copy);
	int err;

	if (converted < 0 || memchr(copy, '\0', (size_t)converted))
		err = problem_set(problem, -EINVAL, "%s is not a text file; save it as UTF-8",
		                  origin);
	else
		err = read_lines(&reader, copy);
	explicit_bzero(copy, 2 * room); /* the text may hold secret keys */
	free(copy);
	return err;
}

/* Uses read() rather than pread(), so that a pipe works. Returns the length, or -errno. */
static ssize_t slurp(const char *path, char *text, size_t room)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
	ssize_t length = 0, got = 1;

	if (fd < 0)
		return -errno;
	while (got != 0 && (size_t)length < room) {
		got = read(fd, text + length, room - (size_t)length);
		if (got > 0) {
			length += got;
		} else if (got < 0 && errno != EINTR) {
			length = -errno;
			break;
		}
	}
	close(fd);
	return length;
}

int ini_read(const char *path, ini_visitor *visit, void *context, struct problem *problem)
{
	char *text = malloc(INI_SIZE_MAX + 1);

	if (!text)
		return problem_set(problem, -ENOMEM, "out of memory while reading %s", path);
	ssize_t length = slurp(path, text, INI_SIZE_MAX + 1);
	int err;

	if (length < 0)
		err = problem_set(problem, (int)length, "cannot read %s: %s", path,
		                  strerror((int)-length));
	else if ((size_t)length > INI_SIZE_MAX)
		err = problem_set(problem, -EFBIG, "%s is over %u MiB; is it the right file?", path,
		                  (unsigned)(INI_SIZE_MAX / MIB));
	else
		err = ini_parse(text, (size_t)length, path, visit, context, problem);
	if (length > 0)
		explicit_bzero(text, (size_t)length);
	free(text);
	return err;
}
