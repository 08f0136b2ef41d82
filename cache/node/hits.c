/* Moving the hits that a node has counted into its row. */
#include "cache/node/private.h"

#include "cache/node/hits.h"
#include "cache/node/offline.h"
#include "cache/node/walk.h"

void hits_save(struct engine *engine, struct node *node)
{
	/* A count is not worth a dirty node that no commit can take (C7). */
	if (!node->unsaved_hits || !is_linked(node) || catalog_is_offline(engine))
		return;
	node->row.subdirs = (uint32_t)min_u64(hits_of(node), UINT32_MAX);
	node->unsaved_hits = 0;
	/* For a file that has yet to go up, `used` also decides the order of uploads. */
	if (node->row.queue == QUEUE_NONE)
		node->row.used = last_use_of(node);
	node_mark_dirty(engine, node);
}

static void visit(void *engine, struct node *node)
{
	hits_save(engine, node);
}

void hits_save_all(struct engine *engine)
{
	nodes_each(engine, visit, engine);
}
