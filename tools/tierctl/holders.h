/* Which processes keep a mount busy. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

/*
 * [{"pid", "name", "how"}] for those with a file, a mapping or a directory on the device, as far
 * as /proc shows them to this user. It asks no filesystem, so a hung one cannot block it.
 */
json_t *holders_find(dev_t device);
