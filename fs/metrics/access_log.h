/* A line of JSON for every request. A log that cannot keep up loses lines; requests never wait. */
#pragma once

#include "fs/fuse/mount.h"

/* A regular file that reaches `rotate_at` bytes replaces PATH.1, and a new one begins. */
#define ACCESS_LOG_ROTATE_AT (256 * MIB)

struct access_log;

MUST_CHECK int access_log_open(const char *path, uint64_t rotate_at, struct access_log **out,
                               struct problem *problem);
/* Writes what is waiting, if the file takes it within a second. */
void access_log_close(struct access_log *log);

/* Any thread. `path` is that of event->ino, or NULL if it has none any more. */
void access_log_add(struct access_log *log, const struct mount_event *event, const char *path);
/* Opens the path again before the next line, for logrotate. */
void access_log_reopen(struct access_log *log);
uint64_t access_log_dropped(struct access_log *log);
