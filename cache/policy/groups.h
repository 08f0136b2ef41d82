/*
 * Sorting files into groups whose members are about equally likely to be used again.
 *
 * Two things tell: how often a file has been used, and how many new blocks the request that used it
 * last has added. A short turn of a conversation has other prospects than a pasted document, and a
 * request's last block is often incomplete. Which of them is worth more is learnt (hazard.h).
 */
#pragma once

#include "cache/policy/hazard.h"

/* Uses are counted up to this. A block with so many is taken to be shared by conversations. */
#define MANY_USES 13
/* The group of the files that were admitted, and have not been used since. */
#define GROUP_ADMITTED (HAZARD_GROUPS - 1)

/* What is known of the request that used a file last. */
enum request_kind {
	REQUEST_UNKNOWN,
	REQUEST_ENDS_HERE, /* the file is the newest block of its chain */
	/* It added few, some or many blocks to nothing, or to a prefix that many share. */
	REQUEST_STARTS_FEW,
	REQUEST_STARTS_SOME,
	REQUEST_STARTS_MANY,
	/* It added them to the blocks of an earlier request. */
	REQUEST_EXTENDS_FEW,
	REQUEST_EXTENDS_SOME,
	REQUEST_EXTENDS_MANY,
	REQUEST_KINDS,
};

enum request_kind request_kind_of(uint32_t added, bool extends);
/* `uses` is from 1 to MANY_USES. */
unsigned group_for(unsigned uses, enum request_kind request);
/* For each group, how likely a use is before anything is learnt, relative to a new file's. */
extern const double group_priors[HAZARD_GROUPS];
