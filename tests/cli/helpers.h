/* What the tests of the two programs share. */
#pragma once

#include "tests/support/support.h"

/* A newline, quotes, a backslash, a terminal's escape code and a percent sign. */
#define ODD_NAME "a\nb\"c'\\d\033[31m%41"
#define ODD_NAME_ESCAPED "a\\x0ab\"c'\\d\\x1b[31m%41"

#define tierctl_as(who, ...)                                                                 \
	run_command(&(struct command){.words = WORDS(built_program("tierctl"), __VA_ARGS__), \
	                              .user = (who)})
#define tierctl_json(...) json_parsed(succeeds(run_tierctl(__VA_ARGS__, "--json")))

/* The program must have ended with that status and one line on stderr, which is returned. */
const char *one_complaint(struct outcome outcome, int status);
/* Returns the string that json_find() finds. */
const char *json_text_at(json_t *root, const char *name);
/* Returns "verdict: detail" of one check in the JSON of tierctl doctor. */
const char *verdict_on(json_t *report, const char *name);
size_t count_lines(const char *text);
size_t widest_line(const char *text);
/* Runs a shell command on a terminal of 80 columns, and returns all that it showed. */
const char *on_terminal(const char *command);
