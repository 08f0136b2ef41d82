/*
 * Carrying on where an engine that was killed left off, with nothing lost.
 *
 * An engine that is given a journal keeps in it all that its catalog lacks: changes that are not
 * committed, files that are being written or are open with no name, and which pages are in memory.
 * The next engine that is started on that journal has the state that the first had when it last
 * released its lock. A journal is of no use once any engine has run without it.
 */
#pragma once

#include "cache/engine.h"
#include "util/shared_log.h"

/*
 * A receipt shows whether a call took effect before its engine was killed, for the calls that must
 * not be made twice: those that make, remove or rename a name, set an extended attribute, truncate
 * at an open, or write. The caller zeroes it, and keeps it in memory that outlives the engine.
 */
struct receipt {
	uint64_t position; /* in the journal; 0 unless the call took effect */
	uint64_t ino;      /* the file that it made or changed */
};

/* Call it for each receipt before an engine is started on the journal. */
static inline void receipt_validate(struct receipt *receipt, const struct shared_log *journal)
{
	if (receipt->position > shared_log_head(journal))
		*receipt = (struct receipt){0};
}

/* A handle of the last engine that had been through engine_route(), and was not closed. */
struct resumed_file {
	uint64_t ino;
	bool writable, readable;
	bool cached; /* engine_choose_caching() gave it the page cache */
	enum route route;
	int backing_id;
	struct handle *handle; /* set by engine_start(); NULL if the file is lost */
};

struct resumption {
	int disk_lock;       /* from engine_disk_lock(); the engine takes a copy */
	bool new_settings;   /* they have not served yet, so a fault in them may fail the start */
	bool remote_changed; /* its address or keys, so that it has to be recognised before the
	                        start */
	struct resumed_file *files;
	size_t file_count;
	/* Needed for the files that have a backing id. Other backing ids are the caller's to end.
	 */
	const struct passthrough *passthrough;
};

/* Returns the descriptor that locks the disk folder for as long as any process holds a copy. */
int engine_disk_lock(const struct engine *engine);
/* Returns once no write to the file has been answered and not yet copied. */
void engine_await_append(struct handle *handle);
/* Bytes that were acknowledged are lost: the file's writers get EIO, and a `cache` file is dropped.
 */
void engine_fail_writers(struct engine *engine, uint64_t ino);
/* Returns once the engine's lock has been free, which shows that the engine is not stuck. */
void engine_ping(struct engine *engine);
