#include "tests/engine/cold_catalog.h"

#include "cache/node/node.h"

static void trim_and_yield(struct engine *engine)
{
	engine_lock(engine);
	engine_yield(engine);
	nodes_trim(engine);
	engine_unlock(engine);
}

void make_catalog_cold(void)
{
	lookup_seam = (struct lookup_seam){.cold = true, .after_read = trim_and_yield};
}

__attribute__((constructor)) static void obey_environment(void)
{
	if (getenv("TIERFS_COLD_CATALOG"))
		make_catalog_cold();
}
