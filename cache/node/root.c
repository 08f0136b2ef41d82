/* The root directory, which is made with the catalog and held for as long as the engine runs. */
#include "cache/node/private.h"

#include <sys/random.h>

/* More ids than a run can hand out between two commits. A start after a crash skips them. */
#define UNCOMMITTED_IDS (1 << 24)

static int make_root(struct engine *engine, const struct engine_config *config)
{
	struct nodes *nodes = engine->nodes;
	struct facts *facts = &nodes->facts;
	mode_t permissions = config->root_mode ? config->root_mode & 07777 : 0755;

	if (getrandom(&facts->node_id, sizeof(facts->node_id), 0) != sizeof(facts->node_id))
		return -EIO;
	facts->node_id |= 1; /* 0 means a new catalog */
	facts->next_id = ENGINE_ROOT;
	int err = node_new(engine, S_IFDIR | permissions, &nodes->root);

	if (err)
		return err;
	nodes->root->state = 0;
	nodes->root->row.uid = config->root_uid;
	nodes->root->row.gid = config->root_gid;
	return dir_load_settings(engine, nodes->root);
}

int root_load(struct engine *engine, const struct engine_config *config)
{
	struct facts *facts = &engine->nodes->facts;
	int err;

	if (facts->node_id) {
		facts->next_id += facts->clean ? 0 : UNCOMMITTED_IDS;
		err = node_get(engine, ENGINE_ROOT, &engine->nodes->root);
	} else {
		err = make_root(engine, config);
	}
	if (err)
		return err;
	facts->clean = false;
	node_hold(engine->nodes->root);
	node_refresh(engine, engine->nodes->root);
	facts_changed(engine);
	return 0;
}

struct node *root_node(const struct engine *engine)
{
	return engine->nodes->root;
}
