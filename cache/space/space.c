/* Making and freeing the module's state. */
#include "cache/space/private.h"

#include "cache/policy/policy.h"

#define MIN_DISK_POLICY_ENTRIES (1 << 20)

int space_create(struct engine *engine)
{
	/* A policy remembers several ghosts for each resident file, as far as there is room. */
	uint32_t entries = (uint32_t)min_u64(5 * engine->memory_file_limit, 1 << 25);
	uint32_t disk_entries = (uint32_t)max_u64(entries, MIN_DISK_POLICY_ENTRIES);
	struct space *space = engine->space = calloc(1, sizeof(*space));

	if (!space)
		return -ENOMEM;
	list_init(&space->leftovers.files);
	list_init(&space->slab_syncs);
	page_queue_init(&space->queued_saves);
	for (size_t i = 0; i < MAX_DRIVES; i++)
		page_queue_init(&space->drives[i].loads);
	int err = policy_create(entries, &space->memory_policy);

	return err ? err : policy_create(disk_entries, &space->disk_policy);
}

void space_destroy(struct engine *engine)
{
	struct space *space = engine->space;

	if (!space)
		return;
	leftovers_free(engine);
	policy_destroy(space->memory_policy);
	policy_destroy(space->disk_policy);
	free(space);
}
