/*
 * Going on while the catalog is offline: its drive has failed, or it takes no more changes (K4).
 *
 * Only `cache` files change meanwhile. Their nodes stay dirty and so in memory (N1), and the first
 * commit after the drive's return takes them all. Nothing is uploaded, since that needs a row (U1).
 *
 *   withdrawn   said of a file whose row must not outlive a crash, although it cannot be rewritten
 *
 * C5  Work for `cache` files never enters the catalog's drive. It has a thread of POOL_COMMIT do
 *     that, and stops waiting once the catalog is offline.
 * C6  In place of the commit that V2 asks for, a `cache` file is withdrawn. The memory tier keeps
 *     the list until a commit succeeds, and recovery removes those files.
 * C7  The dirty nodes stay bounded. One that has no row is forgotten once it is removed or has left
 *     memory, and when there are too many of the others, no more of their rows are loaded.
 * C8  A name that cannot be looked up is a miss in a `cache` directory, and may be given out again.
 *     Each such guess is checked before the next commit, so no name has two rows. If that
 *     would lose a directory, or there are too many, the catalog stays offline until the next
 *     mount.
 */
#pragma once

#include "cache/node/commit.h"

bool catalog_is_offline(const struct engine *engine);
/* Returns 0 once it is not. -EIO if it is broken, or stays frozen. The caller may be NULL. Waits.
 */
MUST_CHECK int catalog_await_online(struct engine *engine, const struct caller *caller);

/* Like commit() and commit_durably(), but -EIO as soon as the catalog is offline (C5). Waits. */
MUST_CHECK int commit_unless_offline(struct engine *engine);
MUST_CHECK int commit_durably_unless_offline(struct engine *engine);
/* commit_unless_offline() for a caller that can do without, and waits only so long. Waits. */
void commit_by(struct engine *engine, int64_t deadline);

/* Sees to it that no crash brings back the `cache` file as its row has it (C6). Waits. */
MUST_CHECK int commit_or_withdraw(struct engine *engine, uint64_t ino);
/* Withdraws a `cache` file that is being dropped or replaced, if the catalog is offline. */
void offline_note_removal(struct engine *engine, struct node *node);
/* Whether the file's pages have to stay in memory until the catalog is back (V2). */
bool content_awaits_catalog(const struct engine *engine, const struct node *node);
/* Makes it safe to free some of another file's memory, or the `whole` of it, with no commit. */
MUST_CHECK int content_withdraw(struct engine *engine, struct node *node, bool whole);

/* Whether there are too many dirty nodes (C7). Then none is made for what the bucket shows. */
bool offline_backlog_is_full(const struct engine *engine);
/* Whether a name in a `cache` directory that is not in memory is taken to be absent (C8). */
bool names_are_guessed(const struct engine *engine);
/* Whether a row with this name is outdated, as the name was given out on such a guess. */
bool name_was_guessed(const struct engine *engine, uint64_t parent, const char *name);
/* Notes that the node may have got its name on a guess. */
void guess_add(struct engine *engine, const struct node *node);
