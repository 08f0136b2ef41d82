/*
 * The top of the engine, which wires the other modules together and has no state of its own.
 *
 *   engine_start()   makes the modules           engine.c
 *                    opens the catalog, tiers    startup.c
 *                    restores unsaved files      recover.c, or with a journal, resume.c
 *                    starts the threads          engine.c
 *   engine_stop()    closes handles, saves everything, drains the uploads, stops the threads,
 *                    marks the catalog as clean and removes the memory tier
 *
 * R1  Data is set aside or deleted only on proof of damage. Any other error stops the start.
 * R2  Recovery changes no memory file that another process holds or maps. Resuming changes none
 *     in a way that the last process would not have.
 * R3  A memory tier that outlived a crash is removed only by a stop that has saved everything.
 */
#pragma once

#include "cache/node/journal.h"
#include "cache/resume.h"

/* Opens the tiers and the catalog, and takes up what the last run left. Waits. */
MUST_CHECK int open_tiers(struct engine *engine, const struct engine_config *config,
                          struct problem *problem);
/*
 * Restores each file that was not durable, and clears the memory tier of all else. It fills in the
 * problem only where the error alone would not explain it. Waits.
 */
MUST_CHECK int recover_files(struct engine *engine, struct problem *problem);

/* A start calls these three in this order: before the catalog is open, after, and once it is sure.
 */
MUST_CHECK int main_drive_open(struct engine *engine, const struct engine_config *config,
                               struct problem *problem);
MUST_CHECK int drives_open(struct engine *engine, const struct engine_config *config,
                           struct problem *problem);
/* Gives each new drive its identity, and notes where every drive is. Waits. */
MUST_CHECK int drives_record(struct engine *engine);
/* Lets go of the new drives that could not be recorded, whose data no later start would know. */
void drives_leave_out_new(struct engine *engine);
/* Lets go of a drive that has been emptied. False if that has to be tried again. Waits. */
bool drive_forget(struct engine *engine, struct disk_drive *drive);
/* The body of TIMER_DRAIN. Returns when to run next, or 0. Waits. */
int64_t drain_run(struct engine *engine);
/* Reads the generations that the extra drives may have. Call it before they are opened. */
MUST_CHECK int generations_load(struct engine *engine);
/* Gives each extra drive that serves a new generation. Waits. */
MUST_CHECK int generations_advance(struct engine *engine);
/* Refuses an extra drive of the disk folder that this one is a copy of, while that is there. */
MUST_CHECK int drive_check_user(const struct engine *engine, const char *dir,
                                struct problem *problem);
/* Writes on an extra drive that this disk folder has it. */
void drive_note_user(const struct engine *engine, const char *dir);

/* Restores what cannot wait of the journal, and opens the handles again. Waits. */
MUST_CHECK int resume_files(struct engine *engine, const struct resumption *resumption);
/* The timer that restores the rest, and clears the memory tier of all else. Waits. */
int64_t resume_in_background(struct engine *engine);
/*
 * Removes each memory file but the wanted ones, and sorts their ids. One that another process holds
 * becomes a leftover, of which there must be none yet if threads are running. Waits.
 */
MUST_CHECK int sweep_memory_files(struct engine *engine, struct memory_ids *wanted);

#define NODE_NOTE_SIZE (PATH_MAX + 80)

/* Renews the node id if the disk folder may be a clone, and makes the note to record. */
MUST_CHECK int node_id_choose(struct engine *engine, const struct memory_config *memory,
                              bool resuming, char note[NODE_NOTE_SIZE]);
/* Call once the id has been committed. Waits. */
MUST_CHECK int node_id_record(struct engine *engine, const char *note);
