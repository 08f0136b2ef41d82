/* The arithmetic of the two budgets, which several modules charge. */
#include "cache/core/core.h"

bool budget_fits(const struct budget *budget, uint64_t bytes)
{
	return !bytes || budget->used + bytes <= budget->limit;
}

uint64_t memory_headroom(const struct engine *engine)
{
	return min_u64(max_u64(engine->memory_budget.limit / 8, ENGINE_PAGE), 256 * MIB);
}
