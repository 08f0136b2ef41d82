/*
 * The renames of `keep` directories that other mounts cannot see yet (U6). renames.c takes each
 * through these phases, and rename_holds.c says which writes and deletions wait for it meanwhile.
 *
 *   rename_prepare()          rename_begin()        its record is written
 *   ----------------> PREPARED ------------> BEGUN ----------------------> OPEN
 *                                                                           | all is at its new key
 *               `.done` is written         what the new name had is deleted v
 *      freed <--------------------- WHOLE <------------------------------- COPIED
 */
#pragma once

#include "cache/index/rename_record.h"

enum phase { PREPARED, BEGUN, OPEN, COPIED, WHOLE };

struct rename {
	struct list link; /* in uploads.renames, oldest first */
	struct job job;
	struct rename_record record;
	uint64_t dir;
	uint64_t awaited; /* the node that keeps it in its phase, as of the last look; or 0 */
	int64_t barrier;  /* the time of the rename, by engine_time() */
	int64_t since;    /* the earliest `since` of the files that have reached the new name */
	int64_t due;      /* of its next walk, or next attempt at a write that has failed */
	int64_t written_at, progress_at;
	uint64_t largest;  /* the size of a file in it; UINT64_MAX before the first walk */
	uint64_t ticket;   /* taken once the record is written */
	unsigned refusals; /* writes of its record in a row that the remote had no room for */
	enum phase phase;
	bool writing;
	bool noted; /* its note in the catalog says all that the struct does */
	/*
	 * What it waits for has made no progress for a long time. That may be waiting for something
	 * which the rename holds back, so the rename lets go of all but its old keys.
	 */
	bool stuck;
};

static inline struct rename *rename_of(struct list *link)
{
	return CONTAINER_OF(link, struct rename, link);
}

/* Whether the renamed directory still exists, and has this path. */
bool rename_dir_is_at(struct engine *engine, const struct rename *rename, const char *prefix);
