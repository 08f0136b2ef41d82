/*
 * Directories that have gone because another mount removed their keys. A program may still have one
 * as its working directory, which nothing reports. So the node remembers its place until the kernel
 * forgets it, and takes that place again when a file is made in it or the bucket shows it again.
 */
#pragma once

#include "cache/node/node.h"

/* Removes an empty directory. Its key, if it has one, is deleted. */
void dir_depart(struct engine *engine, struct node *dir);
/* The directory that has departed from this name, or NULL. */
struct node *departed_from(struct engine *engine, const struct node *parent, const char *name);
/* Links it again, and those above it. -ENOENT if it has not departed, or its place is no more. */
MUST_CHECK int dir_return(struct engine *engine, struct node *dir);
/* Makes the removal final. Does nothing to a node that has not departed. */
void departure_end(struct engine *engine, struct node *node);
