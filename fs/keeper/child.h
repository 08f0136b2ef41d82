/* Running a server as a child process. */
#pragma once

#include "util/problem.h"

#include <limits.h>
#include <sys/types.h>

/* Gives the path by which this program was started, where an upgrade will put the next one. */
void child_installed_path(const char *folder, char out[PATH_MAX]);
/* Opens a program for child_spawn(). The descriptor stays that program, whatever is installed. */
MUST_CHECK int child_open_program(const char *path, int *out, struct problem *problem);
/* The child is killed when this process ends. If it cannot be run, it says so on the channel. */
MUST_CHECK int child_spawn(int program, pid_t *pid, int *channel, struct problem *problem);
/* Describes a wait status, as in "was killed by signal 9 (Killed)". */
void child_describe_end(int status, char *out, size_t size);
