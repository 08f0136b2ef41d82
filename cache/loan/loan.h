/* Lending memory files to the kernel and to clients. */
#pragma once

#include "cache/data/data.h"

/* loan.c */

/* The file will not be opened again, so its loan is to be tested soon. */
void loan_end_rest(struct engine *engine, struct resident_file *resident);
/* Ends the node's loan, if it has one that nobody uses any more. Waits. */
void loan_test(struct engine *engine, struct node *node);
/* The same for all that are due. Returns when to look again, or 0. Waits. */
int64_t loans_test_due(struct engine *engine, bool eager);
/* loan_test() for each file under `top` that a mapping may have changed, due or not. Waits. */
MUST_CHECK int loans_test_writable(struct engine *engine, const struct node *top);
/* Ends a blank's loan. Waits. */
MUST_CHECK int blank_take_back(struct handle *handle);
/* Returns once the kernel has no backing file left. Waits. */
void loans_detach_all(struct engine *engine);
MUST_CHECK int loans_create(struct engine *engine);
void loans_destroy(struct engine *engine);
/* What the loans count against their half of the memory budget. */
uint64_t loans_bytes(const struct engine *engine);

/* route.c */

/* Waits. */
void handle_unroute(struct handle *handle);
