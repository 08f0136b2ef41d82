/* Visiting every node that is in memory, without keeping the lock for long. */
#include "cache/node/private.h"

#include "cache/node/walk.h"

/* A bucket has about one node. */
#define BUCKETS_PER_HOLD 512

void nodes_each(struct engine *engine, void (*visit)(void *context, struct node *node),
                void *context)
{
	const struct table *table = &engine->nodes->by_ino;

	for (size_t index = 0; index < table->buckets; index++) {
		if (index && index % BUCKETS_PER_HOLD == 0 && table->count > BUCKETS_PER_HOLD)
			engine_pause(engine);
		forbid_waits(engine);
		for (struct table_link *link = table_bucket(table, index); link; link = link->next)
			visit(context, CONTAINER_OF(link, struct node, by_ino));
		allow_waits(engine);
	}
}

int compare_u64(const void *a, const void *b)
{
	uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

	return (first > second) - (first < second);
}
