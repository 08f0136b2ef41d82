/* Turns the text of one option's value into its field of struct options. */
#include "fs/options/private.h"
#include "util/text.h"
#include "util/units.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

int text_list_add(struct text_list *list, const char *text)
{
	if (!text)
		return -ENOMEM;

	/* The room doubles whenever the count is a power of two, so that adding stays linear. */
	if (!(list->count & (list->count - 1))) {
		const char **grown = reallocarray(list->items, 2 * list->count + 2, sizeof(*grown));

		if (!grown)
			return -ENOMEM;
		list->items = grown;
	}
	list->items[list->count++] = text;
	list->items[list->count] = NULL;
	return 0;
}

char *options_sprintf(struct options *options, const char *format, ...)
{
	va_list arguments;
	char *text;

	va_start(arguments, format);
	int length = vasprintf(&text, format, arguments);
	va_end(arguments);
	if (length < 0)
		return NULL;
	if (text_list_add(&options->owned, text)) {
		free(text);
		return NULL;
	}
	return text;
}

void options_free(struct options *options)
{
	for (size_t i = 0; i < options->owned.count; i++)
		free((char *)options->owned.items[i]);
	free(options->owned.items);
	free(options->sets.items);
	free(options->words.items);
	free(options->changes.items);
	free(options->mount_flags.items);
	*options = (struct options){0};
}

/* Finds a value among words separated by |. */
static const char *find_word(const char *words, const char *value, unsigned *position)
{
	for (*position = 0; *words; ++*position) {
		size_t length = strcspn(words, "|");

		if (length == strlen(value) && strncasecmp(words, value, length) == 0)
			return words;
		words += length + (words[length] ? 1 : 0);
	}
	return NULL;
}

static int store_text(const char **field, const char *kept, struct problem *problem)
{
	*field = kept;
	return kept ? 0 : problem_set(problem, -ENOMEM, "out of memory");
}

/*
 * Turns no-break spaces into spaces. Otherwise 'DIR class=keep', pasted from a web page, would be
 * one long name with no settings.
 */
static int store_words(struct options *options, struct text_list *field, const char *value,
                       struct problem *problem)
{
	char *words = options_sprintf(options, "%s", value);

	if (text_list_add(field, words))
		return problem_set(problem, -ENOMEM, "out of memory");
	for (const char *at = value; *at; at++) {
		bool no_break_space = text_starts_with(at, "\u00a0");

		at += no_break_space ? 1 : 0;
		*words++ = (char)(no_break_space ? ' ' : *at);
	}
	*words = '\0';
	return 0;
}

static int store_switch(bool *field, const char *value, struct problem *problem)
{
	unsigned position = 1;

	if (value && !find_word("no|yes|off|on|false|true|0|1", value, &position))
		return problem_set(problem, -EINVAL, "'%.64s' is neither yes nor no", value);
	*field = position % 2 == 1;
	return 0;
}

static int store_choice(struct options *options, const struct option_spec *spec, void *field,
                        const char *value, struct problem *problem)
{
	unsigned position;
	const char *word = find_word(spec->argument, value, &position);

	if (!word)
		return problem_set(problem, -EINVAL, "'%.64s' is not one of %s", value,
		                   spec->argument);
	if (spec->type == OPTION_CHOICE_TEXT)
		return store_text(field, options_sprintf(options, "%.*s", (int)strlen(value), word),
		                  problem);
	*(unsigned *)field = position;
	return 0;
}

/* Expands ~/ itself, because no shell does that in a file, a variable or --name=~/dir. */
int option_parse_path(struct options *options, const char **field, const char *value,
                      const char *folder, struct problem *problem)
{
	if (strlen(value) >= PATH_MAX)
		return problem_set(problem, -ENAMETOOLONG, "the path is over %d bytes",
		                   PATH_MAX - 1);
	if (value[0] == '/')
		return store_text(field, options_sprintf(options, "%s", value), problem);
	if (text_starts_with(value, "~/")) {
		folder = getenv("HOME");
		value += 2;
	}
	if (!folder || folder[0] != '/')
		return problem_set(problem, -EINVAL,
		                   "cannot tell where '%.64s' is; give the whole path", value);
	return store_text(field, options_sprintf(options, "%s/%s", folder[1] ? folder : "", value),
	                  problem);
}

static int store_count(const struct option_spec *spec, unsigned *field, const char *value,
                       struct problem *problem)
{
	unsigned long count = strtoul(value, NULL, 10);

	if (value[strspn(value, "0123456789")] || count < spec->min || count > spec->max)
		return problem_set(problem, -EINVAL,
		                   "'%.64s' is not a whole number from %" PRIu64 " to %" PRIu64,
		                   value, spec->min, spec->max);
	*field = (unsigned)count;
	return 0;
}

static int store_mask(const struct option_spec *spec, struct optional_number *field,
                      const char *value, struct problem *problem)
{
	unsigned long mask = strtoul(value, NULL, 8);

	if (value[strspn(value, "01234567")] || mask > spec->max)
		return problem_set(problem, -EINVAL, "'%.64s' is not an octal mask such as 022",
		                   value);
	*field = (struct optional_number){true, (unsigned)mask};
	return 0;
}

static int store_id(const struct option_spec *spec, struct optional_number *field,
                    const char *value, struct problem *problem)
{
	field->given = true;
	return store_count(spec, &field->value, value, problem);
}

static int store_size(const struct option_spec *spec, uint64_t *field, const char *value,
                      uint64_t whole, struct problem *problem)
{
	int err = units_parse_size(value, whole, field, problem);

	if (!err && *field < spec->min)
		return problem_set(problem, -ERANGE, "'%.64s' is %s; give at least %s", value,
		                   units_size(*field).text, units_size(spec->min).text);
	if (!err && spec->max && *field > spec->max)
		return problem_set(problem, -ERANGE, "'%.64s' is too large; give at most %s", value,
		                   units_size(spec->max).text);
	return err;
}

/* A percentage is stored as it is, because only the engine knows the filesystem's capacity. */
int option_parse_disk_size(const struct option_spec *spec, struct disk_limit *field,
                           const char *value, struct problem *problem)
{
	const uint64_t steps_per_percent = 1000000;
	uint64_t steps = 0;

	*field = (struct disk_limit){0};
	if (!strchr(value, '%'))
		return store_size(spec, &field->bytes, value, 1, problem);

	int err = units_parse_size(value, 100 * steps_per_percent, &steps, problem);

	if (!err && !steps)
		return problem_set(problem, -ERANGE, "'%.64s' is nothing; give at least %s", value,
		                   units_size(spec->min).text);
	field->percent = (double)steps / (double)steps_per_percent;
	return err;
}

static int store_size_or_off(const struct option_spec *spec, struct optional_size *field,
                             const char *value, struct problem *problem)
{
	*field = (struct optional_size){.given = strcasecmp(value, "off") != 0};
	return field->given ? store_size(spec, &field->bytes, value, 0, problem) : 0;
}

static int store_time(const struct option_spec *spec, int64_t *field, const char *value,
                      struct problem *problem)
{
	int err = units_parse_time(value, field, problem);

	if (!err && *field < (int64_t)spec->min)
		return problem_set(problem, -ERANGE, "'%.64s' is too short; give at least %s",
		                   value, units_time((int64_t)spec->min).text);
	return err;
}

int option_store(struct options *options, const struct option_spec *spec, const char *value,
                 const char *folder, struct problem *problem)
{
	void *field = (char *)options + spec->offset;

	if (spec->type == OPTION_SWITCH)
		return store_switch(field, value, problem);
	if (!value || !value[0])
		return problem_set(problem, -EINVAL, "needs a value: %s", spec->argument);
	switch (spec->type) {
	case OPTION_TEXT_LIST:
		return store_words(options, field, value, problem);
	case OPTION_PATH:
		return option_parse_path(options, field, value, folder, problem);
	case OPTION_CHOICE:
	case OPTION_CHOICE_TEXT:
		return store_choice(options, spec, field, value, problem);
	case OPTION_COUNT:
		return store_count(spec, field, value, problem);
	case OPTION_ID:
		return store_id(spec, field, value, problem);
	case OPTION_MASK:
		return store_mask(spec, field, value, problem);
	case OPTION_SIZE:
		return store_size(spec, field, value, 0, problem);
	case OPTION_MEMORY_SIZE:
		return store_size(spec, field, value, options->machine_memory, problem);
	case OPTION_DISK_SIZE:
		return option_parse_disk_size(spec, field, value, problem);
	case OPTION_SIZE_OR_OFF:
		return store_size_or_off(spec, field, value, problem);
	case OPTION_TIME:
		return store_time(spec, field, value, problem);
	default:
		return store_text(field, options_sprintf(options, "%s", value), problem);
	}
}
