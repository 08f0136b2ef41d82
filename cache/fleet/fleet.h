/*
 * The fleet: reading files from the other members of a cluster, and letting them read this one's.
 * The bucket stays the truth, and all of this is hints. Without a cluster, engine->fleet is NULL,
 * and every function here but fleet_create() is left uncalled.
 *
 * Terms:
 *   version    a file's content, named by its checksum or by its object's ETag
 *   timestamp  when a `cache` file got its version, name or mode, by its writer's clock. The later
 *              one wins. It is 0 for a file that is known only from the bucket.
 *   record     what one member says in the cluster about one path (record.h)
 *   holder     a member whose record says that it has all of a version in memory or on disk
 *   notice     a record on the stream, which invalidates the earlier versions of its path
 *   copy       a `cache` file that came from a peer, and that the bucket is not known to have. It
 *              has ROW_FROM_PEER, no key, and the version's checksum in its row.
 *   sweep      a paced pass that checks and announces all that this member holds
 *
 * The states of a `cache` file:
 *
 *              written here                           uploaded
 *   (none) -------------------------------> OWN -----------------------> SYNCED
 *     |                                      ^                           ^ ^
 *     |                                      | written or renamed here   | |
 *     |   fleet_ask(): a record names it     |                           | |
 *     +-----------------------------------> COPY ------------------------+ |
 *     |                                      |  copy_settle(): an object   |
 *     |                                      |  has the same checksum      |
 *     |                                      v                             |
 *     |                  removed, if it has no bytes, or to make room      |
 *     |                                                                    |
 *     +---------------- a listing, or a record that names an object -------+
 *
 *   A notice, or a sweep that finds a later version, removes a file in any of the three states.
 *
 * G1  Only a closed `cache` file or a synced one is served, and only for the version that is asked
 *     for. A `local` file never is. Records give names to `cache` files and directories only.
 * G2  Each page from a peer is checked against its hash, and a small file against its checksum. A
 *     peer's failure removes no object, and does not count against the remote.
 * G3  A copy is never uploaded, and no listing takes it for an object that has been deleted.
 * G4  A version does not get a name from a record once a later version, a removal of the path or a
 *     removal of a directory above is known. A new timestamp exceeds all of those.
 * G5  A lookup asks the cluster at most once, and so does a batch.
 * G6  Serving waits only for the disk, or for a download that is running against the bucket. So no
 *     two members wait for each other.
 * G7  Serving pins at most a quarter of the memory, and what it loads from disk leaves again at
 *     once. Copies that have been read share an eighth of it once it is short, and stay off the
 *     disk, so that the fleet's room is not spent on duplicates.
 * G8  The stream carries no news of a new `cache` file, and one member reads the bucket's feed for
 *     all. So a member's work follows from its own clients, and from changes to existing files.
 * G9  No record or notice removes a `keep` or `local` file, or one that has writers. That one is
 *     checked when they have left.
 *
 * Read events.c and announce.c, then lookup.c, fetch.c and serve.c.
 */
#pragma once

#include "cache/data/download.h"
#include "cache/feed/feed.h"
#include "cache/node/tree.h"

/* Starting and stopping. */

/* Sets engine->fleet if the configuration has a cluster. */
MUST_CHECK int fleet_create(struct engine *engine, const struct engine_config *config);
/* Starts the module's threads, joins the cluster in the background, and serves peers. Waits. */
MUST_CHECK int fleet_join(struct engine *engine);
/* The feed's part in the cluster. It lasts as long as the module. */
const struct feed_relay *fleet_relay(struct engine *engine);
/* Gives the announcements that are queued a moment to be sent. Waits. */
void fleet_flush(struct engine *engine);
/* Stops serving, once `halting` is set. Waits. */
void fleet_halt(struct engine *engine);
void fleet_destroy(struct engine *engine);

/* Lookups. */

/* Whether the cluster may know more about an entry of `dir`. `node` is NULL if there is none. */
bool fleet_should_ask(struct engine *engine, const struct caller *caller, const struct node *dir,
                      const struct node *node);
/* Asks the cluster about a name in a held directory, and applies the answer, if any. Waits. */
void fleet_ask(struct engine *engine, const struct caller *caller, struct node *dir,
               const char *name);

/* What clients do. None of these waits. */

/* The node is about to lose its name for good. With `replaced`, another takes it. */
void fleet_note_removal(struct engine *engine, struct node *node, bool replaced);
/* The node is about to get a new name. A copy must have all its bytes. */
void fleet_note_rename(struct engine *engine, struct node *node);
/* Its mode or its owner has changed. */
void fleet_note_access(struct engine *engine, struct node *node);
/* Returns the tier that an open for reading counts for, given the one that it found. */
enum tier fleet_note_open(struct node *node, enum tier found);

/* This module's hooks (struct engine_hooks). */

void fleet_node_changed(struct engine *engine, struct node *node, unsigned changes);
void fleet_name_ending(struct engine *engine, struct node *node);
/* Also for a file that has expired, of which other members need no notice. */
void fleet_version_ending(struct engine *engine, struct node *node);
/* Waits. */
MUST_CHECK int fleet_download(struct engine *engine, struct download *download, uint64_t *hashes);
void fleet_peer_was_wrong(struct engine *engine, struct node *node);
