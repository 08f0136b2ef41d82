/*
 * Testing a drive, with one block of the file `probe` in its folder. A call blocks for as long as
 * the drive does. A lack of space or of descriptors is not the drive's fault, and gives 0.
 */
#pragma once

#include "backends/disk/disk.h"

MUST_CHECK int disk_probe_read(const struct disk *disk);
MUST_CHECK int disk_probe_write(const struct disk *disk);
