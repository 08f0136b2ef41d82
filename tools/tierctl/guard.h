/*
 * The guard of a mountpoint makes writes to the bare folder fail, so that they cannot fill the disk
 * under it while no tierfs is mounted. It is the folder's immutable flag or, on a filesystem that
 * has no such flag, a cover: an empty read-only tmpfs, which lasts until the next boot.
 */
#pragma once

#include <stdbool.h>

/* Whether the open folder has entries. The immutable flag does not reach into its subfolders. */
bool guard_finds_files(int folder_fd);
