/*
 * The journal: a redo log, in shared memory, of the nodes that the catalog does not describe fully.
 * With it the next process carries on from the live content, and not from a committed version.
 *
 *   entry   a node's row and state, and a range of its pages, which replace all that it had there
 *   base    an entry whose range is the whole file
 *   image   a node's latest base, with the later entries applied to it
 *
 * A change only puts the node on a list. The entries are written, and committed together, before
 * the lock is released. The log is cleaned from its tail: the node with the oldest base gets a new
 * one, or leaves the journal if its row says all.
 *
 * J1  Whenever the lock is free, each node that is_journaled() says needs it has an image, and
 *     every image is the node's live state. So the journal is never behind the catalog, and knows
 *     of each page before its bytes in the memory file change.
 * J2  A receipt counts exactly if the change that it was signed with is in the journal.
 * J3  A file with no name yet is left out. Its writer is a client that will start again.
 * J4  Nothing is written until journal_start(), so a start that dies can be made again.
 * J5  An image is settled if the catalog has its row, nothing is due for it, and restoring it takes
 *     no system call. Most files in memory are. Such a node is restored when it is first loaded, so
 *     that callers need not wait for them all. Until then its bytes only count against the budget.
 *
 * entry.h has the layout. journal.c writes it, images.c reads it, and replay.c restores nodes.
 */
#pragma once

#include "cache/node/node.h"

/* Reporting changes. node_changed() and the functions of pages.c do that by themselves. */

/* Notes a change of the node's row, its loan, or anything else of it but its pages. */
void journal_note(struct engine *engine, struct node *node);
void journal_note_page(struct engine *engine, const struct page *page);
/* Signs the caller's receipt, if it has one. No wait may come between the change and this (J2). */
void journal_sign(struct engine *engine, const struct caller *caller, struct node *node);

/* A start calls these in this order. The first two are only for one that resumes. */

/* Reads the images, which from now on override the rows of the nodes that are loaded. */
MUST_CHECK int journal_load(struct engine *engine, const struct shared_log *log);

/* What is left to do for a node that has been restored, once the modules above have seen it. */
struct replayed {
	struct node *node; /* held */
	struct loan loan;  /* its `lent`, its flags, and whether it had `direct` writers */
	bool lost;         /* its memory file was being rearranged, so its bytes are not known */
};

/* Restores every node whose image is not settled. The caller frees *out, which is set even on
 * failure. */
MUST_CHECK int journal_replay(struct engine *engine, struct replayed **out, size_t *count);
/* Starts writing, with the nodes that are in memory. `log` may be NULL for none. */
void journal_start(struct engine *engine, struct shared_log *log);

/* Once the engine runs, these finish the replay. */

/* Restores the settled nodes that are left, if any. Call it before going through them all. Waits.
 */
MUST_CHECK int journal_replay_rest(struct engine *engine);

/* The memory files that nodes have, or have had since the start. */
struct memory_ids {
	uint64_t *ids;
	size_t count;
	uint64_t first_new; /* and all from this one on */
};

/* The caller frees out->ids. */
MUST_CHECK int journal_memory_ids(const struct engine *engine, struct memory_ids *out);
/* Lets the last process's entries go, once journal_replay_rest() has succeeded. */
void journal_end_replay(struct engine *engine);
