/* Finds the name that a mistyped one most likely meant. */
#pragma once

#include "util/base.h"

/* Start with only `typed` set, offer every valid name, then read `best`. */
struct nearest {
	const char *typed;
	const char *best; /* NULL if no name is close */
	size_t distance;
};

void nearest_offer(struct nearest *nearest, const char *name);
