/* tierctl's commands, and the arguments that they take. */
#pragma once

#include "util/problem.h"

#include <stdio.h>
#include <stdlib.h>

#define EXIT_USAGE 2
#define EXIT_TIMEOUT 3

enum flag {
	FLAG_JSON,
	FLAG_TIMEOUT,
	FLAG_WATCH,
	FLAG_INTERVAL,
	FLAG_SORT,
	FLAG_ENDURANCE,
	FLAG_TO,
	FLAG_PIN,
	FLAG_NO_WAIT,
	FLAG_OLDER_THAN,
	FLAG_MAX_SIZE,
	FLAG_BY_USE,
	FLAG_DRY_RUN,
	FLAG_REPAIR,
	FLAG_LAZY,
	FLAG_REMOVE,
	FLAG_DISK_DIR,
	FLAG_REMOTE,
	FLAG_ENDPOINT,
	FLAG_REGION,
	FLAG_PROFILE,
	FLAG_ANONYMOUS,
	FLAG_SSE,
	FLAG_SSE_KMS_KEY,
	FLAG_READ_ONLY,
	FLAG_COUNT
};

#define FLAG_BIT(name) (1U << FLAG_##name)

struct arguments {
	const char *command;
	bool help;
	struct {
		const char *text; /* NULL if absent, empty for a switch */
		int64_t number;   /* the value of a time or a size; -1 if absent */
	} flags[FLAG_COUNT];
	char **operands;
	size_t operand_count;
	int64_t deadline; /* from --timeout, for all the paths together; 0 for none */
};

static inline bool has_flag(const struct arguments *arguments, enum flag flag)
{
	return arguments->flags[flag].text != NULL;
}

/*
 * `words` starts at the command's name, and is overwritten with the operands. `allowed` has a
 * FLAG_BIT() for each flag that the command accepts.
 */
MUST_CHECK int arguments_parse(char **words, unsigned allowed, struct arguments *out,
                               struct problem *problem);
void arguments_print_help(unsigned allowed);

/* Runs a command on each operand, or on the default mount, and returns the worst exit status. */
int run_on_each_path(const struct arguments *arguments,
                     int (*run)(const struct arguments *arguments, const char *path));

/* Gives EXIT_USAGE, with a message, if --interval is too short or the command does not repeat. */
int watch_check_interval(const struct arguments *arguments, bool repeats);
/* Shows the screen, and waits until the next is due. Returns false if nobody reads them. */
bool watch_pause(const struct arguments *arguments);

/* Each command returns the exit status. */
int command_status(const struct arguments *arguments);
int command_stat(const struct arguments *arguments);
int command_peers(const struct arguments *arguments);
int command_top(const struct arguments *arguments);
int command_advise(const struct arguments *arguments);
int command_set(const struct arguments *arguments);
int command_sync(const struct arguments *arguments);
int command_warm(const struct arguments *arguments);
int command_unpin(const struct arguments *arguments);
int command_evict(const struct arguments *arguments);
int command_gc(const struct arguments *arguments);
int command_refresh(const struct arguments *arguments);
int command_check(const struct arguments *arguments);
int command_doctor(const struct arguments *arguments);
int command_guard(const struct arguments *arguments);
int command_unmount(const struct arguments *arguments);
/* This one parses its own `words`, which start at the command's name. */
int command_restart(char **words);
