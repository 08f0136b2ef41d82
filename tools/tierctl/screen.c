#include "tools/tierctl/screen.h"

#include "util/clock.h"
#include "util/message.h"
#include "util/text.h"
#include "util/units.h"

#include <assert.h>
#include <inttypes.h>
#include <langinfo.h>
#include <limits.h>
#include <locale.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define LINE_SIZE (2 * PATH_MAX)
#define ERASE_LINE "\r\033[K"
#define CLEAR_SCREEN "\033[H\033[J"
#define PROGRESS_BAR 16

struct line {
	char text[4 * LINE_SIZE];
};

static bool progress_shown;

static bool is_terminal(int fd)
{
	const char *term = getenv("TERM");

	return isatty(fd) && term && term[0] && strcmp(term, "dumb") != 0;
}

bool screen_is_terminal(void)
{
	return is_terminal(STDOUT_FILENO);
}

void screen_next_page(bool first)
{
	fputs(screen_is_terminal() ? CLEAR_SCREEN : first ? "" : "\n", stdout);
}

static bool has_colour(void)
{
	const char *refused = getenv("NO_COLOR");

	return screen_is_terminal() && !(refused && refused[0]);
}

static bool has_unicode(void)
{
	locale_t chosen = newlocale(LC_CTYPE_MASK, "", (locale_t)0);

	if (!chosen)
		return false;

	bool unicode = strcmp(nl_langinfo_l(CODESET, chosen), "UTF-8") == 0;

	freelocale(chosen);
	return unicode;
}

static void format_line(struct line *out, const char *format, va_list arguments)
{
	char raw[LINE_SIZE];

	if (vsnprintf(raw, sizeof(raw), format, arguments) < 0)
		raw[0] = '\0';
	text_escape(out->text, sizeof(out->text), raw);
	screen_end_progress();
}

void screen_print(const char *format, ...)
{
	va_list arguments;
	struct line line;

	va_start(arguments, format);
	format_line(&line, format, arguments);
	va_end(arguments);
	puts(line.text);
}

static void print_error(const char *format, va_list arguments)
{
	struct line line;

	format_line(&line, format, arguments);
	fflush(stdout);
	fprintf(stderr, "tierctl: %s\n", line.text);
}

void screen_warn(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	print_error(format, arguments);
	va_end(arguments);
}

int screen_fail(int status, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	print_error(format, arguments);
	va_end(arguments);
	return status;
}

/*
 * Estimates a character's width from its first UTF-8 byte. From U+3000 on, most are double width.
 */
static int columns_of(unsigned char byte)
{
	if ((byte & 0xc0) == 0x80)
		return 0;
	return byte >= 0xe3 ? 2 : 1;
}

/* Returns how many bytes fit in `room` columns, breaking between words if possible. */
static size_t fitting_length(const char *text, int room)
{
	size_t length = 0;

	while (text[length] && (room -= columns_of((unsigned char)text[length])) >= 0)
		length++;
	if (!text[length])
		return length;

	const char *blank = memrchr(text, ' ', length + 1);

	return blank && blank > text ? (size_t)(blank - text) : length;
}

void screen_row(enum style style, const char *label, int indent, const char *format, ...)
{
	static const char *const codes[] = {[STYLE_BOLD] = "1",
	                                    [STYLE_GOOD] = "32",
	                                    [STYLE_WARNING] = "1;33",
	                                    [STYLE_BAD] = "1;31"};
	va_list arguments;
	struct line line;

	va_start(arguments, format);
	format_line(&line, format, arguments);
	va_end(arguments);
	if (style != STYLE_PLAIN && has_colour())
		printf("\033[%sm%-*s\033[0m", codes[style], indent, label);
	else
		printf("%-*s", indent, label);
	for (const char *rest = line.text;;) {
		size_t length = fitting_length(rest, SCREEN_WIDTH - indent);

		printf("%.*s\n", (int)length, rest);
		rest += length + strspn(rest + length, " ");
		if (!*rest)
			return;
		printf("%*s", indent, "");
	}
}

bool screen_json(json_t *object)
{
	const size_t format = JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12);
	char *text = object ? json_dumps(object, format) : NULL;

	json_decref(object);
	if (!text) {
		screen_warn("out of memory");
		return false;
	}
	screen_end_progress();
	puts(text);
	free(text);
	return true;
}

struct screen_text screen_bar(uint64_t part, uint64_t whole, unsigned width)
{
	static const char *const ascii[] = {".", "#"}, *const blocks[] = {"\u2591", "\u2588"};
	const char *const *cells = has_unicode() ? blocks : ascii;
	double share = whole ? (double)min_u64(part, whole) / (double)whole : 0;
	unsigned filled = (unsigned)(share * width);
	struct screen_text out = {""};
	char *end = out.text;

	assert(width <= SCREEN_MAX_BAR);
	if (part && whole && !filled) /* any amount above zero must be visible */
		filled = 1;
	for (unsigned i = 0; i < width; i++)
		end = stpcpy(end, cells[i < filled]);
	return out;
}

struct screen_text screen_count(uint64_t count)
{
	struct screen_text out = {""};
	char digits[24], *end = out.text;

	text_format(digits, sizeof(digits), "%" PRIu64, count);
	for (size_t i = 0, length = strlen(digits); i < length; i++) {
		if (i && (length - i) % 3 == 0)
			*end++ = ',';
		*end++ = digits[i];
	}
	return out;
}

struct screen_text screen_plural(uint64_t count, const char *noun)
{
	struct screen_text out;

	text_format(out.text, sizeof(out.text), "%s %s%s", screen_count(count).text, noun,
	            count == 1 ? "" : "s");
	return out;
}

/* The progress line must fit the terminal, because a wrapped line cannot be redrawn. */
static int progress_room(void)
{
	struct winsize window;

	if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) || !window.ws_col)
		return SCREEN_WIDTH;
	return window.ws_col - 1;
}

void screen_progress(const char *label, const json_t *tally, int64_t elapsed)
{
	uint64_t files = message_get_count(tally, "files");
	uint64_t bytes = message_get_count(tally, "bytes");
	uint64_t all_files = message_get_count(tally, "total_files");
	uint64_t all_bytes = message_get_count(tally, "total_bytes");
	double rate = (double)bytes * (double)SECOND / (double)(elapsed + MILLISECOND);
	char line[256];

	if (!is_terminal(STDERR_FILENO))
		return;
	if (all_files)
		text_format(line, sizeof(line), "%s %s %s of %s, %s left, %s/s", label,
		            screen_bar(all_bytes ? bytes : files, all_bytes ? all_bytes : all_files,
		                       PROGRESS_BAR)
		                    .text,
		            units_size(bytes).text, units_size(all_bytes).text,
		            screen_plural(excess(all_files, files), "file").text,
		            units_size((uint64_t)rate).text);
	else
		text_format(line, sizeof(line), "%s %s, %s so far, %s", label,
		            screen_plural(files, "file").text, units_size(bytes).text,
		            units_time(elapsed / SECOND * SECOND).text);
	fprintf(stderr, ERASE_LINE "%.*s", (int)fitting_length(line, progress_room()), line);
	progress_shown = true;
}

void screen_end_progress(void)
{
	if (progress_shown)
		fputs(ERASE_LINE, stderr);
	progress_shown = false;
}
