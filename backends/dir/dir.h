/*
 * A folder as a remote, for NFS, Lustre and the like. An object is the regular file at its key.
 * Directories follow S3: they come with their first object and go with their last, unless a
 * marker keeps them. Anything else in the folder, symlinks above all, is treated as absent.
 */
#pragma once

#include "backends/remote/ops.h"

/* A new version is written beside its final place, under this prefix and random digits. */
#define DIR_TMP_PREFIX ".tierfs-tmp."
/*
 * The object `a/` is stored as the file a/.tierfs-marker. Being a file, it makes another node's
 * rmdir() fail, with no race.
 */
#define DIR_MARKER ".tierfs-marker"
#define DIR_CURSORS_MAX 32

extern const struct remote_ops dir_ops;
