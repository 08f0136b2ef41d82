/* How full the tiers are, for those who ask often. */
#include "cache/admin.h"
#include "cache/core/core.h"

struct engine_room engine_room(struct engine *engine)
{
	engine_lock(engine);
	const struct engine_room room = {engine->memory_budget.used, engine->memory_budget.limit,
	                                 engine->disk_budget.used, engine->disk_budget.limit};

	engine_unlock(engine);
	return room;
}
