/* A node's file in the memory tier, from its first page until it is removed. */
#include "cache/node/private.h"

/* memory_collect() gives the budget its bytes back after at most this much work. */
#define COLLECT_BYTES (16 * MIB)
#define COLLECT_FILES 64

int resident_file_attach(struct engine *engine, struct node *node, struct memory_file *file)
{
	struct resident_file *resident = file ? calloc(1, sizeof(*resident)) : NULL;

	if (!resident) {
		if (file)
			memory_file_free(file, false);
		return -ENOMEM;
	}
	resident->file = file;
	resident->node = node;
	resident->recorded = true;
	list_append(&engine->nodes->usage.resident, &resident->link);
	engine->nodes->usage.files++;
	node->content.resident = resident;
	journal_note(engine, node);
	return 0;
}

int resident_file_make(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	if (node->content.resident)
		return 0;
	int err = resident_file_attach(
	        engine, node,
	        memory_file_new(engine->memory, engine->nodes->facts.next_id++, node->row.size));

	if (!err)
		node->content.resident->recorded = false;
	return err;
}

void resident_file_detach(struct engine *engine, struct node *node, uint64_t bytes)
{
	struct nodes *nodes = engine->nodes;
	struct resident_file *resident = node->content.resident;
	const struct version *committed = node->content.committed;

	assert_locked(engine);
	assert_rule(P4, !resident->pages);
	/* The file may be removed only once no row points to it (V2). */
	if (committed && committed->memory_id)
		node_changed(engine, node, CHANGED_PAGES);
	if (node->state & NODE_IN_CATALOG)
		resident->batch =
		        list_linked(&node->dirty_link) ? nodes->commits.open_batch : node->batch;
	resident->recorded &= node->class != CLASS_CACHE;
	resident->bytes = bytes;
	engine->memory_budget.used += bytes;
	list_remove(&resident->large_link);
	list_remove(&resident->link);
	list_append(&nodes->dead, &resident->link);
	engine->hooks->resident_file_detached(engine, resident);
	resident->node = NULL;
	node->content.resident = NULL;
	journal_note(engine, node);
	nodes->usage.dead_files++;
	node_changed(engine, node, CHANGED_LEFT_MEMORY);
	/* Unless someone is waiting for room, a short delay lets one run remove many files. */
	timer_wake(engine, TIMER_RECLAIM_MEMORY, engine->memory_budget.wanted ? 0 : MILLISECOND);
}

void memory_collect(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;
	struct list ready;
	uint64_t batch = 0, bytes = 0, files = 0;

	nodes_apply_changes(engine);
	list_each (link, &nodes->dead)
		batch = max_u64(batch, CONTAINER_OF(link, struct resident_file, link)->batch);
	if (batch > nodes->commits.committed_batch && commit_unless_offline(engine))
		timer_wake(engine, TIMER_RECLAIM_MEMORY, SECOND);
	list_init(&ready);
	list_each (link, &nodes->dead) {
		const struct resident_file *resident =
		        CONTAINER_OF(link, struct resident_file, link);

		if (resident->loan.lent || resident->loan.testing ||
		    (resident->batch > nodes->commits.committed_batch &&
		     (resident->recorded || !catalog_is_offline(engine))))
			continue;
		list_remove(link);
		list_append(&ready, link);
	}
	while (!list_empty(&ready)) {
		engine_unlock(engine);
		for (bytes = files = 0;
		     bytes < COLLECT_BYTES && files < COLLECT_FILES && !list_empty(&ready);
		     files++) {
			struct resident_file *resident =
			        CONTAINER_OF(list_shift(&ready), struct resident_file, link);

			bytes += resident->bytes;
			memory_file_recycle(resident->file, resident->bytes);
			free(resident);
		}
		engine_lock(engine);
		engine->memory_budget.used -= bytes;
		nodes->usage.files -= files;
		nodes->usage.dead_files -= files;
		pthread_cond_broadcast(&engine->space_changed);
	}
}

static void free_list(struct list *head)
{
	for (struct list *link; (link = list_shift(head));) {
		struct resident_file *resident = CONTAINER_OF(link, struct resident_file, link);

		memory_file_free(resident->file, false);
		free(resident);
	}
}

void resident_files_free(struct engine *engine)
{
	free_list(&engine->nodes->usage.resident);
	free_list(&engine->nodes->dead);
}

const struct memory_usage *memory_usage(const struct engine *engine)
{
	return &engine->nodes->usage;
}

struct resident_file *resident_file_next(struct engine *engine, bool large)
{
	struct list *head = large ? &engine->nodes->usage.large : &engine->nodes->usage.resident;
	struct list *link = list_shift(head);

	if (!link)
		return NULL;
	list_append(head, link);
	return large ? CONTAINER_OF(link, struct resident_file, large_link)
	             : CONTAINER_OF(link, struct resident_file, link);
}
