/*
 * Telling the fleet which files under a remote-size have been read, and learning that of the
 * others. A mount collects its reads in memory, and now and then writes one record of them all
 * (use_record.h). Only whoever is about to delete objects reads the records.
 *
 * I1  A use is a hint. Losing one only makes its file look as old as its upload.
 * I2  A record is never rewritten, and is deleted only by a node that has written one with all its
 *     uses, as far as MAX_USES allows. So any number of nodes may merge records at once.
 * I3  A use is written within PUBLISH_DELAY, and sooner once a directory has taken in an eighth of
 *     its remote-size. So it is known long before its file's turn would come.
 */
#pragma once

#include "cache/index/use_record.h"
#include "cache/node/node.h"

MUST_CHECK int uses_create(struct engine *engine);
void uses_destroy(struct engine *engine);
/* The file has been opened for reading. */
void uses_note(struct engine *engine, const struct node *node);
/* Writes a record if one is due, and merges records now and then. Returns when next, or 0. Waits.
 */
int64_t uses_publish(struct engine *engine);

struct known_uses {
	struct use_set set;
	int64_t skew; /* from engine_time() to the remote's clock */
};

/* Gives every use that the bucket or this mount knows of. The caller frees out->set.all. Waits. */
MUST_CHECK int uses_read(struct engine *engine, const struct caller *caller, struct known_uses *out,
                         struct problem *problem);
/* When a synced file was last uploaded or read, as far as is known, by the remote's clock. */
int64_t uses_latest(const struct known_uses *known, const struct node *node);
