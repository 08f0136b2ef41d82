/*
 * Parses a command line against a table of options, with getopt_long(), and prints the table as
 * help. Options and operands may come in any order, and "--" ends the options.
 */
#pragma once

#include "util/problem.h"

#include <stdio.h>

#define CMDLINE_MAX_OPTIONS 64
/* The index with which take() receives a word that is not an option. */
#define CMDLINE_OPERAND SIZE_MAX

/* An entry that has neither a name nor a letter is skipped. */
struct cmdline_option {
	const char *name;     /* the long form, without its dashes */
	const char *argument; /* what help calls the value; NULL for a switch */
	const char *help;
	const char *preset; /* optional: the default, for help; the caller applies it */
	char letter;        /* optional: the short form */
};

struct cmdline {
	const char *command; /* as errors name it, such as "tierctl sync" */
	const struct cmdline_option *options;
	size_t count;
	/* A switch may carry a value, as in --name=no. */
	bool switch_values;
	/*
	 * Accepts abbreviated names, and values that are empty or begin with "--". Leave it off for
	 * a new command, because adding an option later can make an abbreviation ambiguous.
	 */
	bool lenient;
	/* Receives each option and operand in order. `value` is NULL for a bare switch. */
	int (*take)(void *context, size_t index, const char *value, struct problem *problem);
	/* Optional: writes the error for an unknown long option, in place of the usual one. */
	int (*refuse)(const char *name, struct problem *problem);
	void *context;
};

/*
 * `words` ends with NULL, and its first word is skipped like argv[0]. An error from take() gets
 * the option's name in front. Only one thread may parse at a time, as getopt's state is global.
 */
MUST_CHECK int cmdline_parse(const struct cmdline *cmdline, char *const *words,
                             struct problem *problem);

/*
 * Overwrites the user and the password of each cluster's URL among a program's own arguments, which
 * every user can read in the process list.
 */
void cmdline_hide_passwords(char *const *words);

/* Prints an option's line of help. The description starts at `column`, and wraps. */
void cmdline_print_option(FILE *out, const struct cmdline_option *option, int column);
