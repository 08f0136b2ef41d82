/*
 * Following the kernel's retry after ESTALE. It looks the name up again once, and passes a second
 * ESTALE on to the program. Other members of a cluster can replace a `cache` file twice in that
 * time, and the program is then owed a miss.
 *
 * Each function takes the result of a request by the client's thread, and returns the answer.
 */
#pragma once

#include "cache/engine.h"

int retry_after_lookup(uint32_t thread, const struct attributes *found, int err);
int retry_after_getattr(uint32_t thread, uint64_t ino, int err);
int retry_after_open(uint32_t thread, uint64_t ino, int err);
