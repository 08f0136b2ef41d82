#include "util/units.h"

#include "util/clock.h"
#include "util/text.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)
#define DAY (24 * HOUR)
/* This limit keeps the sum of a parsed time and a clock reading within an int64_t. */
#define MAX_TIME (36500 * DAY)

__extension__ typedef unsigned __int128 wide;

/* The number whole + fraction / scale. Integers keep 1.5g exact, and independent of the locale. */
struct decimal {
	uint64_t whole, fraction, scale;
};

static const char *skip_blanks(const char *text)
{
	return text + strspn(text, " \t");
}

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

/* Returns what follows the number and its blanks, or NULL. Too large a number saturates. */
static const char *read_decimal(const char *text, struct decimal *out)
{
	*out = (struct decimal){.scale = 1};
	if (!is_digit(text[0]) && !(text[0] == '.' && is_digit(text[1])))
		return NULL;
	for (; is_digit(*text); text++) {
		wide next = (wide)out->whole * 10 + (unsigned)(*text - '0');

		out->whole = next > UINT64_MAX ? UINT64_MAX : (uint64_t)next;
	}
	if (text[0] != '.' || !is_digit(text[1]))
		return skip_blanks(text);
	for (text++; is_digit(*text); text++) {
		if (out->scale > UINT64_MAX / 100)
			continue;
		out->fraction = out->fraction * 10 + (unsigned)(*text - '0');
		out->scale *= 10;
	}
	return skip_blanks(text);
}

static wide times(const struct decimal *number, uint64_t unit)
{
	return (wide)number->whole * unit + (wide)number->fraction * unit / number->scale;
}

static size_t word_length(const char *text)
{
	size_t length = 0;

	while (isalpha((unsigned char)text[length]))
		length++;
	return length;
}

static bool word_is(const char *word, size_t length, const char *name)
{
	return strlen(name) == length && strncasecmp(word, name, length) == 0;
}

/* G, GB, Gi and GiB are all powers of two, as in Docker and mount(8). An unknown unit gives 0. */
static uint64_t size_unit(const char *word, size_t length)
{
	static const char prefixes[] = "kmgtp";

	if (!length || word_is(word, length, "b"))
		return 1;
	const char *prefix = strchr(prefixes, tolower((unsigned char)word[0]));

	word++;
	length--;
	if (!prefix || (length && !word_is(word, length, "b") && !word_is(word, length, "i") &&
	                !word_is(word, length, "ib")))
		return 0;
	return KIB << 10 * (prefix - prefixes);
}

static int parse_share(const char *text, const struct decimal *percent, uint64_t whole,
                       uint64_t *bytes, struct problem *problem)
{
	if (!whole)
		return problem_set(problem, -EINVAL,
		                   "'%.64s' is a percentage of nothing here; give a size like 8GiB",
		                   text);
	if (percent->whole > 100 || (percent->whole == 100 && percent->fraction))
		return problem_set(problem, -ERANGE, "'%.64s' is more than 100%%", text);
	*bytes = (uint64_t)(times(percent, whole) / 100);
	return 0;
}

int units_parse_size(const char *text, uint64_t whole, uint64_t *bytes, struct problem *problem)
{
	struct decimal number;
	const char *rest = read_decimal(skip_blanks(text), &number);

	if (rest && rest[0] == '%' && !*skip_blanks(rest + 1))
		return parse_share(text, &number, whole, bytes, problem);

	size_t length = rest ? word_length(rest) : 0;
	uint64_t unit = rest ? size_unit(rest, length) : 0;

	if (!unit || *skip_blanks(rest + length) || (unit == 1 && number.fraction))
		return problem_set(problem, -EINVAL,
		                   "'%.64s' is not a size; write bytes, or like 512M, 8GiB%s", text,
		                   whole ? ", 1.5g or 25%" : " or 1.5g");
	if (times(&number, unit) > INT64_MAX)
		return problem_set(problem, -ERANGE, "'%.64s' is too large a size", text);
	*bytes = (uint64_t)times(&number, unit);
	return 0;
}

/* Returns the unit in nanoseconds, or 0 if it is unknown. */
static uint64_t time_unit(const char *word, size_t length)
{
	static const struct {
		const char *names[5];
		int64_t value;
	} units[] = {
	        {{"ns"}, 1},
	        {{"us"}, MICROSECOND},
	        {{"ms", "msec"}, MILLISECOND},
	        {{"s", "sec", "secs", "second", "seconds"}, SECOND},
	        {{"m", "min", "mins", "minute", "minutes"}, MINUTE},
	        {{"h", "hr", "hour", "hours"}, HOUR},
	        {{"d", "day", "days"}, DAY},
	        {{"w", "week", "weeks"}, 7 * DAY},
	};

	for (size_t i = 0; i < COUNT_OF(units); i++)
		for (size_t j = 0; j < COUNT_OF(units[i].names) && units[i].names[j]; j++)
			if (word_is(word, length, units[i].names[j]))
				return (uint64_t)units[i].value;
	return 0;
}

int units_parse_time(const char *text, int64_t *nanoseconds, struct problem *problem)
{
	const char *rest = skip_blanks(text);
	bool first = true;
	wide total = 0;

	do {
		struct decimal number;

		rest = read_decimal(rest, &number);
		size_t length = rest ? word_length(rest) : 0;
		uint64_t unit = length ? time_unit(rest, length) : 0;

		if (rest && first && !*rest) /* only a lone number means seconds: 1h30 is unclear */
			unit = SECOND;
		if (!unit)
			return problem_set(
			        problem, -EINVAL,
			        "'%.64s' is not a time; write seconds, or like 500ms, 10m or 7d",
			        text);
		total += times(&number, unit);
		if (total > MAX_TIME)
			return problem_set(problem, -ERANGE, "'%.64s' is over 100 years", text);
		rest = skip_blanks(rest + length);
		first = false;
	} while (*rest);
	*nanoseconds = (int64_t)total;
	return 0;
}

/* Prints one decimal for a value below 100, unless that decimal is a zero. */
static struct units_text scaled(double value, const char *suffix)
{
	uint64_t tenths = (uint64_t)(value * 10 + 0.5);
	struct units_text out;

	text_format(out.text, sizeof(out.text), "%.*f%s", tenths < 1000 && tenths % 10 ? 1 : 0,
	            value, suffix);
	return out;
}

struct units_text units_size(uint64_t bytes)
{
	static const char *const names[] = {" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
	double value = (double)bytes;
	size_t unit = 0;

	for (; value >= 1023.5 && unit + 1 < COUNT_OF(names); unit++)
		value /= 1024;
	return scaled(value, names[unit]);
}

/* Formats a time like 1h30m, or like 1h if the smaller part is zero. */
static struct units_text two_units(int64_t time, int64_t large, int64_t small, const char names[2])
{
	int64_t count = time / large, rest = time % large / small;
	struct units_text out;

	if (rest)
		text_format(out.text, sizeof(out.text), "%" PRId64 "%c%" PRId64 "%c", count,
		            names[0], rest, names[1]);
	else
		text_format(out.text, sizeof(out.text), "%" PRId64 "%c", count, names[0]);
	return out;
}

struct units_text units_time(int64_t nanoseconds)
{
	if (nanoseconds >= DAY)
		return two_units(nanoseconds, DAY, HOUR, "dh");
	if (nanoseconds >= HOUR)
		return two_units(nanoseconds, HOUR, MINUTE, "hm");
	if (nanoseconds >= MINUTE)
		return two_units(nanoseconds, MINUTE, SECOND, "ms");
	if (nanoseconds >= SECOND)
		return scaled((double)nanoseconds / (double)SECOND, "s");
	if (nanoseconds >= MILLISECOND)
		return scaled((double)nanoseconds / (double)MILLISECOND, "ms");
	if (nanoseconds > 0)
		return scaled((double)nanoseconds / (double)MICROSECOND, "us");
	return scaled(0, "s");
}
