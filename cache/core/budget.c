/* The arithmetic of the two budgets, which several modules charge. */
#include "cache/core/core.h"

bool budget_fits(const struct budget *budget, uint64_t bytes)
{
	return !bytes || budget->used + bytes <= budget->limit;
}

uint64_t memory_headroom_of(uint64_t limit)
{
	return min_u64(max_u64(limit / 8, ENGINE_PAGE), 256 * MIB);
}

uint64_t memory_headroom(const struct engine *engine)
{
	return memory_headroom_of(engine->memory_budget.limit);
}
