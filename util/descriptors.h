/* A small set of descriptors with names, as one process hands them to another. */
#pragma once

#include "util/base.h"

#define MAX_DESCRIPTORS_KEPT 32
#define DESCRIPTOR_NAME_SIZE 32

struct descriptors {
	size_t count;
	int fds[MAX_DESCRIPTORS_KEPT];
	char names[MAX_DESCRIPTORS_KEPT][DESCRIPTOR_NAME_SIZE];
};

/* Makes no copy of the descriptor. A negative one is left out. */
void descriptors_add(struct descriptors *set, const char *name, int fd);
/* Returns -1 if the set has no such name. */
int descriptors_find(const struct descriptors *set, const char *name);
/* The same, but the descriptor leaves the set and becomes the caller's. */
int descriptors_take(struct descriptors *set, const char *name);
/* Closes them all, and empties the set. */
void descriptors_close(struct descriptors *set);
