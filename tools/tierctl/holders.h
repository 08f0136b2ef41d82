/* Finds the processes that keep a mount busy. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

/*
 * Returns [{"pid", "name", "how"}] for each process with a file, a mapping or a directory on the
 * device, as far as /proc shows them to this user. It sends no request to any filesystem, so a hung
 * mount cannot block it.
 */
json_t *holders_find(dev_t device);
