/* Making and freeing the module's state. */
#include "cache/space/private.h"

#include "cache/policy/policy.h"

#define MIN_DISK_POLICY_ENTRIES (1 << 20)

int space_create(struct engine *engine)
{
	uint32_t entries = (uint32_t)min_u64(5 * engine->memory_file_limit, 1 << 25);
	struct space *space = engine->space = calloc(1, sizeof(*space));

	if (!space || policy_create(entries, &space->memory_policy) ||
	    policy_create((uint32_t)max_u64(entries, MIN_DISK_POLICY_ENTRIES), &space->disk_policy))
		return -ENOMEM;
	return leftovers_create(engine);
}

void space_destroy(struct engine *engine)
{
	struct space *space = engine->space;

	if (!space)
		return;
	leftovers_free(engine);
	if (space->memory_policy)
		policy_destroy(space->memory_policy);
	if (space->disk_policy)
		policy_destroy(space->disk_policy);
	free(space);
}

unsigned space_saves_in_flight(const struct engine *engine)
{
	return engine->space->saving;
}
