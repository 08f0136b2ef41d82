/* Other programs. A sanitizer's report in what they print fails the test. */
#pragma once

#include "util/base.h"

#include <sys/types.h>

/* A NULL-ended list of words. */
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NOBODY 65534

/* A copy of such a list, which may be NULL, that outlasts the block that made it. */
const char *const *words_kept(const char *const *words);

struct command {
	const char *const *words;       /* the first is a path, or a name on PATH */
	const char *const *environment; /* optional: NAME=value sets, and a bare NAME unsets */
	const char *input;              /* optional: its stdin */
	const char *folder;             /* optional: where it runs */
	uid_t user;                     /* 0: unchanged. Also its only group. Needs root */
};

struct outcome {
	int status; /* the exit status, or 128 + the signal */
	const char *out, *err;
};

struct process {
	pid_t pid; /* 0 once it has been waited for */
	int status;
	const char *out_path, *err_path;
};

/* The absolute path of a program in $TIERFS_BUILD, which defaults to build. */
const char *built_program(const char *name);
/* NULL if it is not on PATH. */
const char *find_program(const char *name);

/* Runs to the end: run_program("cmp", a, b). */
#define run_program(...) run_command(&(struct command){.words = WORDS(__VA_ARGS__)})
#define run_tierfs(...) run_program(built_program("tierfs"), __VA_ARGS__)
#define run_tierctl(...) run_program(built_program("tierctl"), __VA_ARGS__)
struct outcome run_command(const struct command *command);
/* Fails the test, showing stderr, unless the status is 0. Returns stdout. */
const char *succeeds(struct outcome outcome);
/* Fails the test if the status is 0 or a signal's. Returns stderr. */
const char *fails(struct outcome outcome);

struct process *process_start(const struct command *command);
/* Runs a function in a forked child, whose exit status is its result. It must not assert. */
struct process *process_fork(int (*work)(void *context), void *context, uid_t user);
bool process_running(struct process *process);
void process_signal(struct process *process, int signal);
struct outcome process_wait(struct process *process);
/* Has a process that the test started indirectly, such as a daemon, killed when the test ends. */
void process_adopt(pid_t pid);

/* A loopback port that nothing listened on a moment ago. */
int free_port(void);
/* One that refuses connections. It stays bound, so that no other test's server can take it. */
int refusing_port(void);
