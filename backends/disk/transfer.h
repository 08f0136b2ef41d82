/* Moves one aligned buffer to or from a descriptor, through io_uring or without. */
#pragma once

#include "backends/disk/disk.h"

/* `length` is a multiple of DISK_BLOCK. A read that meets the end of the file gives -EIO. */
MUST_CHECK int disk_transfer(struct disk_ring *ring, int fd, bool write, char *buffer,
                             size_t length, uint64_t offset);
