/* Asking the kernel about file locks, which it keeps by itself. */
#pragma once

#include "util/base.h"

#include <sys/types.h>

/*
 * Whether the file has a flock, POSIX or OFD lock. The kernel shows the first two only if their
 * holder is in this process's PID namespace. It may take milliseconds.
 */
bool file_is_locked(dev_t device, uint64_t ino);
