/*
 * The socket through which a new keeper takes the mount over from a running one. It is in the disk
 * folder, which is all that two containers are sure to share. Only the same user is admitted.
 */
#pragma once

#include "util/problem.h"

/* Replaces any socket that is there, so the disk folder must be locked. */
MUST_CHECK int succession_listen(const char *disk_dir, int *listener);
MUST_CHECK int succession_accept(int listener, int *channel);
void succession_remove(const char *disk_dir);
/* *channel is -1 if no keeper is running. */
MUST_CHECK int succession_connect(const char *disk_dir, int *channel, struct problem *problem);
