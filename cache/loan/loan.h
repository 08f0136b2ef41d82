/*
 * Lending memory files, so that their bytes are read and written without the daemon: to the kernel
 * for passthrough (route.c, direct.c), and to clients of the library as descriptors (clients.c).
 *
 * Nothing reports when a borrower's last descriptor or mapping goes, and the kernel releases a
 * handle while a mapping of it still lives. So a loan outlasts its handles, until a test ends it.
 *
 *   user        a passthrough handle, a handle whose client is filling the file, or a call that is
 *               opening a descriptor for a client
 *   test        taking a write lease on the file, which succeeds only if nobody else holds it
 *   backing id  the kernel's number for a file that it has been given for passthrough
 *   allowance   memory that is set aside for a direct writer, whose file has no known size yet
 *
 * The states of a loan (struct loan, in cache/node/loan_state.h):
 *
 *                          loan_begin()
 *         NONE ---------------------------------> IN USE <-------------------------+
 *          ^ ^                                    | | |                            |
 *          | +--------- loan_take_back() ---------+ | | loan_user_left()           |
 *          |                                        | v                            |
 *          |             loan_user_left(), if the   | CACHED ----------------------+
 *          | loan_end()  file is mapped writable    | |                            |
 *          |             or has no name             | | loan_drain()               | loan_begin()
 *          |                                        v v                            |
 *       TESTING <--------- test_loans() --------- DRAINING ------------------------+
 *          | |                                      ^                              |
 *          | +--- test_loans(): it is still held ---+                              |
 *          +-----------------------------------------------------------------------+
 *
 * A test, and giving the file to the kernel, cost more than the rest of an open. So a loan stays
 * CACHED for a second, with its backing id, in case the file is opened again, unless its room is
 * wanted. A DRAINING loan is tested again and again, less often as it gets older.
 *
 * B1  While a file is lent, none of its lent pages is evicted, and its memory file is not recycled,
 *     even after the node has given it up.
 * B2  A loan ends only when a lease has shown that nobody else holds the file, and it has had no
 *     user since before that lease was taken.
 * B3  A loan is on the list of cached loans or that of draining ones exactly while it has no users.
 * B4  A new loan must fit, with all others, in half of the memory that is not pinned. Loans of
 *     files that are pinned in memory count as nothing.
 * B5  The kernel's handles of one file all have the same backing id, or none has any.
 * B6  A loan that may be written through a mapping counts as a writer of its node. What was written
 *     is imported before the loan ends.
 *
 * Start with loan.c. The calls that begin a loan are in cache/engine.h. A mount without passthrough
 * lends the kernel nothing, and page_cache.h says what it does instead.
 */
#pragma once

#include "cache/data/data.h"

/* A handle's use of a loan. */

/* Ends a closing handle's route, and its use of a loan if it has one. Waits. */
void handle_unroute(struct handle *handle);
/*
 * Ends the loan that engine_lend_writable() began. Gives -EBUSY while the client still holds the
 * file, and -EINVAL if it has changed the size. Waits.
 */
MUST_CHECK int loan_take_back(struct handle *handle);

/* Ending the loans that have no users. */

/* Makes a cached loan a draining one, as for a file that will not be opened again. */
void loan_drain(struct engine *engine, struct resident_file *resident);
/* Tests the node's loan now, if it has one with no users. Waits. */
void loan_test(struct engine *engine, struct node *node);
/*
 * Tests the loans that are due. With `eager`, so are all cached loans. Returns when to call again,
 * or 0. Waits.
 */
int64_t loans_test_due(struct engine *engine, bool eager);
/* loan_test() for each file under `top` that is mapped writable, due or not. Waits. */
MUST_CHECK int loans_test_writable(struct engine *engine, const struct node *top);
/* Returns once the kernel has no backing id left. Every routed handle must be closed. Waits. */
void loans_detach_all(struct engine *engine);

/* Taking up the loans of an engine that was killed, in the order of the calls. */

/* Begins the loan that the journal had, with one user that stands for all that it had. */
void loan_resume(struct engine *engine, struct node *node, const struct loan *saved);
/* Gives a handle the route that the kernel already uses for it. */
void handle_reroute(struct handle *handle, enum route route, int backing_id,
                    const struct passthrough *passthrough);
/* Takes that one user away again. Waits. */
void loan_resume_end(struct engine *engine, struct node *node, const struct loan *saved);

/* The module as a whole. */

MUST_CHECK int loans_create(struct engine *engine);
void loans_destroy(struct engine *engine);
/* What the loans count against their share of memory (B4). */
uint64_t loans_bytes(const struct engine *engine);
