/*
 * A folder as a remote, for NFS, Lustre and the like. An object is the regular file at its key.
 * Directories follow S3: they come with their first object and go with their last, unless a
 * marker keeps them. Anything else in the folder, symlinks above all, is treated as absent.
 */
#pragma once

#include "backends/remote/ops.h"

/* A version that is being written, beside its final place. Followed by random digits. */
#define DIR_TMP_PREFIX ".tierfs-tmp."
/* The object `a/` is the file a/.tierfs-marker. As a file, it keeps rmdir() away with no race. */
#define DIR_MARKER ".tierfs-marker"
#define DIR_CURSORS_MAX 32

extern const struct remote_ops dir_ops;
