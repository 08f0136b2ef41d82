/* Folders and files that last as long as the test, on a real disk. */
#pragma once

#include "util/base.h"

#include <sys/types.h>

/* The test's own folder under /var/tmp, which other users may enter. */
const char *scratch_root(void);
/* A path in that folder. Nothing is created. */
const char *scratch_path(const char *name);
/* The same, made as a directory with its parents. */
const char *scratch_folder(const char *name);

/*
 * After this long from now, every process that the test started is killed, which frees calls that
 * hang in a mount, and then the test itself. 90 s unless set.
 */
void watchdog_set(int64_t limit);

void write_text(const char *path, const char *text);
/* The whole file, or NULL with errno set. */
const char *read_text(const char *path);
bool path_exists(const char *path);
/* The sorted names in a directory, with a space between them. */
const char *folder_names(const char *path);
/* The regular files under a folder, as a NULL-ended array. It does not enter other mounts. */
const char **folder_files(const char *path);
/* The bytes allocated to those files, with hard links counted once. */
uint64_t folder_bytes(const char *path);
/* Unmounts whatever is mounted in the tree, and removes it. */
void remove_tree(const char *path);
bool is_mounted(const char *path);
/* Inverts one byte. */
void damage_file(const char *path, uint64_t offset);
