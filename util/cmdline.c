#include "util/cmdline.h"

#include "util/nearest.h"
#include "util/text.h"

#include <assert.h>
#include <errno.h>
#include <getopt.h>
#include <string.h>

#define SCREEN_WIDTH 79
#define NAME_SIZE 48
/* getopt_long() returns an operand as code 1. Long options get codes above those of all letters. */
#define OPERAND_CODE 1
#define FIRST_LONG_CODE 256

struct getopt_tables {
	char letters[2 * CMDLINE_MAX_OPTIONS + 3];
	struct option names[CMDLINE_MAX_OPTIONS + 1];
};

static void build_tables(const struct cmdline *cmdline, struct getopt_tables *out)
{
	/* "-" returns operands in place, despite POSIXLY_CORRECT. ":" leaves the errors to us. */
	*out = (struct getopt_tables){.letters = "-:"};

	char *letter = out->letters + strlen(out->letters);
	struct option *name = out->names;
	int for_switch = cmdline->switch_values ? optional_argument : no_argument;

	assert(cmdline->count <= CMDLINE_MAX_OPTIONS);
	for (size_t i = 0; i < cmdline->count; i++) {
		const struct cmdline_option *option = &cmdline->options[i];

		if (option->name)
			*name++ = (struct option){option->name,
			                          option->argument ? required_argument : for_switch,
			                          NULL, FIRST_LONG_CODE + (int)i};
		if (option->letter)
			*letter++ = option->letter;
		if (option->letter && option->argument)
			*letter++ = ':';
	}
}

/* Copies the name out of -name or --name=value, and finds the closest one in the table. */
static struct nearest match_name(const struct cmdline *cmdline, const char *word,
                                 char name[NAME_SIZE])
{
	const char *typed = word + (word[1] == '-' ? 2 : 1);
	struct nearest nearest = {.typed = name};

	text_format(name, NAME_SIZE, "%.*s", (int)strcspn(typed, "="), typed);
	for (size_t i = 0; i < cmdline->count; i++)
		if (cmdline->options[i].name)
			nearest_offer(&nearest, cmdline->options[i].name);
	return nearest;
}

/* The message leaves out any value, because it might be a secret. */
static int refuse_unknown(const struct cmdline *cmdline, const char *word, struct problem *problem)
{
	char name[NAME_SIZE];
	const char *meant = match_name(cmdline, word, name).best;

	if (word[1] != '-')
		return problem_set(problem, -EINVAL, "-%c is not an option; see %s --help", optopt,
		                   cmdline->command);
	if (cmdline->refuse)
		return cmdline->refuse(name, problem);
	if (meant)
		return problem_set(problem, -EINVAL, "--%s is not an option; did you mean --%s?",
		                   name, meant);
	return problem_set(problem, -EINVAL, "--%s is not an option; see %s --help", name,
	                   cmdline->command);
}

/* Refuses what getopt_long() would let through: an abbreviation, or a name taken for letters. */
static int check_name(const struct cmdline *cmdline, const char *word, struct problem *problem)
{
	char name[NAME_SIZE];

	if (!word || word[0] != '-' || strcmp(word, "--") == 0)
		return 0;

	struct nearest nearest = match_name(cmdline, word, name);
	bool exact = nearest.best && nearest.distance == 0;

	if (word[1] != '-')
		return exact ? problem_set(problem, -EINVAL, "write --%s, with two dashes", name)
		             : 0;
	return exact || cmdline->lenient ? 0 : refuse_unknown(cmdline, word, problem);
}

static size_t index_of(const struct cmdline *cmdline, int code)
{
	size_t index = 0;

	if (code >= FIRST_LONG_CODE)
		return (size_t)(code - FIRST_LONG_CODE);
	while (cmdline->options[index].letter != code)
		index++;
	return index;
}

/* Handles what getopt_long() returned for the option in word[0]. */
static int take_option(const struct cmdline *cmdline, char *const *word, int code,
                       struct problem *problem)
{
	if (code == '?' && optopt < FIRST_LONG_CODE)
		return refuse_unknown(cmdline, *word, problem);

	size_t index = index_of(cmdline, code == '?' || code == ':' ? optopt : code);
	const struct cmdline_option *option = &cmdline->options[index];
	bool is_long = word[0][1] == '-', missing = code == ':';
	int err;

	/* In "--memory --read-only", the second word is an option and the value was forgotten. */
	if (!missing && is_long && option->argument && !cmdline->lenient)
		missing = !optarg[0] || (optarg == word[1] && text_starts_with(optarg, "--"));
	if (code == '?')
		err = problem_set(problem, -EINVAL, "takes no value");
	else if (missing)
		err = problem_set(problem, -EINVAL, "needs a value: %s", option->argument);
	else
		err = cmdline->take(cmdline->context, index, optarg, problem);
	if (err && is_long)
		return problem_set(problem, err, "--%s: %s", option->name, problem->text);
	return err ? problem_set(problem, err, "-%c: %s", option->letter, problem->text) : 0;
}

int cmdline_parse(const struct cmdline *cmdline, char *const *words, struct problem *problem)
{
	struct getopt_tables tables;
	int count = 0, err = 0;

	build_tables(cmdline, &tables);
	while (words[count])
		count++;
	optind = 0; /* makes getopt_long() forget any earlier command line */
	while (!err) {
		char *const *word = &words[optind ? optind : 1];

		err = check_name(cmdline, *word, problem);

		int code = err ? -1 : getopt_long(count, words, tables.letters, tables.names, NULL);

		if (code == -1)
			break;
		if (code == OPERAND_CODE)
			err = cmdline->take(cmdline->context, CMDLINE_OPERAND, optarg, problem);
		else
			err = take_option(cmdline, word, code, problem);
	}
	for (int i = optind; !err && i < count; i++)
		err = cmdline->take(cmdline->context, CMDLINE_OPERAND, words[i], problem);
	return err;
}

void cmdline_print_option(FILE *out, const struct cmdline_option *option, int column)
{
	const size_t room = (size_t)(SCREEN_WIDTH - column);
	char usage[64], help[256];
	const char *rest = option->preset ? help : option->help, *blank;

	text_format(usage, sizeof(usage), "  --%s %s", option->name,
	            option->argument ? option->argument : "");
	if ((int)strlen(usage) < column - 1)
		fprintf(out, "%-*s", column, usage);
	else
		fprintf(out, "%s\n%*s", usage, column, "");
	if (option->preset)
		text_format(help, sizeof(help), "%s (default: %s)", option->help, option->preset);
	for (; strlen(rest) > room && (blank = memrchr(rest, ' ', room + 1)); rest = blank + 1)
		fprintf(out, "%.*s\n%*s", (int)(blank - rest), rest, column, "");
	fprintf(out, "%s\n", rest);
}

void cmdline_hide_passwords(char *const *words)
{
	for (; *words; words++) {
		char *scheme = strcasestr(*words, "redis"), *other = strcasestr(*words, "valkey");

		if (!scheme || (other && other < scheme))
			scheme = other;

		char *start = scheme ? strstr(scheme, "://") : NULL;
		const char *end = start ? strrchr(start, '@') : NULL;

		if (end)
			memset(start + strlen("://"), '*', (size_t)(end - start) - strlen("://"));
	}
}
