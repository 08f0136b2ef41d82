/*
 * The access log: a line of JSON for every request. Requests never wait for it, so lines are
 * dropped if the file cannot keep up.
 */
#pragma once

#include "fs/fuse/mount.h"

/* When a regular file reaches `rotate_at` bytes, it is renamed to PATH.1 and a new one begins. */
#define ACCESS_LOG_ROTATE_AT (256 * MIB)

struct access_log;

MUST_CHECK int access_log_open(const char *path, uint64_t rotate_at, struct access_log **out,
                               struct problem *problem);
/* Writes the remaining lines, but gives up after a few seconds. */
void access_log_close(struct access_log *log);

/* Any thread may call it. `path` is that of event->ino, or NULL if the file no longer has one. */
void access_log_add(struct access_log *log, const struct mount_event *event, const char *path);
/* Reopens the file before the next line is written, for logrotate. */
void access_log_reopen(struct access_log *log);
uint64_t access_log_dropped(struct access_log *log);
