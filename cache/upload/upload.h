/* Bringing the bucket in line with the tree. */
#pragma once

#include "cache/node/node.h"

/* queue.c */

MUST_CHECK int uploads_create(struct engine *engine);
int64_t dispatch_run(struct engine *engine);
/* Uploads that were put off until `before` become due. */
void uploads_expedite(struct engine *engine, int64_t before);
/* Grows while uploads get anywhere. */
uint64_t uploads_progress(const struct engine *engine);
/* Why its upload is not done. */
const char *upload_obstacle(const struct engine *engine, const struct node *node);
void uploads_node_changed(struct engine *engine, struct node *node, unsigned changes);
void uploads_destroy(struct engine *engine);

/* reconcile.c */

MUST_CHECK int reconcile_doubt(struct engine *engine, struct node *node, struct problem *problem);
/* The node that will overwrite this unlinked node's key, which makes deleting it needless. */
struct node *deletion_successor(struct engine *engine, const struct node *node);

/* transfer.c */

/* Takes up the multipart uploads that the last run left unfinished. */
MUST_CHECK int uploads_load_orphans(struct engine *engine);
/* Aborts the multipart uploads that were left unfinished. Waits. */
MUST_CHECK int uploads_abort_orphans(struct engine *engine);
