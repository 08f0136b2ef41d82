/*
 * The POSIX operations of cache/engine.h: lookups, creation, removal, renames, attributes, and
 * opening and closing files. This module checks a request, has the modules below carry it out, and
 * commits what the call has promised. Its only state is the list of open handles.
 *
 * A change is "promised" if it must survive kill -9 once its call has returned. Every change to a
 * `keep` or `local` node is. A `cache` file may be lost, so its changes are committed in batches,
 * except for the removal of one that the catalog has: a crash must not bring an old block back.
 *
 *   engine_open(), engine_create()            engine_close()
 *   ----------------------------->  handle  ------------------>  freed
 *   engine_create_unnamed()           |                            ^
 *                                     +----------------------------+
 *                                      handle_cut_off(), at an unmount or a stop
 *
 * H1  A handle holds its node, and counts in the node's `handles` and, if writable, `writers`.
 * H2  A call that returns 0 has committed its change, if that is promised.
 * H3  A rename or a put does not replace a durable file before the new one is durable too.
 * H4  With close-to-open, a close or a change of a name that returns 0 is in the bucket too.
 */
#pragma once

#include "cache/node/tree.h"
#include "cache/resume.h"

void node_attributes(const struct node *node, struct attributes *out);
/* Finds a directory that still has its name, with its class up to date. Waits. */
MUST_CHECK int dir_get(struct engine *engine, uint64_t ino, struct node **out);
/* Removes a node at a client's request. Returns whether the removal is promised. */
bool node_delete(struct engine *engine, const struct caller *caller, struct node *node);

/*
 * The kernel releases a file some time after close() has returned. This gives the releases of the
 * files under `top` up to a second to arrive, and takes in what mappings have written. Waits.
 */
MUST_CHECK int await_releases(struct engine *engine, const struct caller *caller,
                              const struct node *top);
/* Opens a handle of the last engine again, in file->handle. */
MUST_CHECK int handle_resume(struct engine *engine, struct node *node, struct resumed_file *file,
                             const struct passthrough *passthrough);
uint64_t handles_count(const struct engine *engine);
/* Closes every handle. `cache` files that were being written are dropped. Waits. */
void handles_close_all(struct engine *engine);

MUST_CHECK int handles_create(struct engine *engine);
/* Frees the handles that are still open, without closing them. */
void handles_destroy(struct engine *engine);
