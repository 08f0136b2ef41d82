/* Replacing a file's committed and durable versions, and releasing the old ones when V2 allows. */
#include "cache/node/private.h"

/* A replaced version that the catalog may still point to. */
struct deferred_free {
	struct list link;
	struct node *node; /* held */
	struct version *version;
	uint64_t batch; /* the one that replaces it in the catalog */
};

/* Releases the version once `list` has been worked off up to the open batch. */
static void defer_free(struct engine *engine, struct node *node, struct version *version,
                       struct list *list)
{
	if (!version || !version_has_slots(version) || !(node->state & NODE_IN_CATALOG)) {
		version_put(engine, node, version);
		return;
	}
	struct deferred_free *deferred = malloc(sizeof(*deferred));

	node_hold(node);
	if (!deferred) {
		log_error("out of memory: some disk space stays taken until the next start");
		return;
	}
	*deferred = (struct deferred_free){
	        .node = node, .version = version, .batch = engine->nodes->commits.open_batch};
	list_append(list, &deferred->link);
}

static void release_up_to(struct engine *engine, struct list *list, uint64_t batch)
{
	list_each (link, list) {
		struct deferred_free *deferred = CONTAINER_OF(link, struct deferred_free, link);

		if (deferred->batch > batch)
			break;
		list_remove(link);
		version_put(engine, deferred->node, deferred->version);
		node_release(deferred->node);
		free(deferred);
	}
}

void deferred_frees_release(struct engine *engine, bool all)
{
	struct nodes *nodes = engine->nodes;

	forbid_waits(engine);
	release_up_to(engine, &nodes->free_after_commit,
	              all ? UINT64_MAX : nodes->commits.committed_batch);
	release_up_to(engine, &nodes->free_after_sync,
	              all ? UINT64_MAX : nodes->commits.synced_batch);
	allow_waits(engine);
}

void node_set_durable(struct engine *engine, struct node *node, struct version *version)
{
	struct nodes *nodes = engine->nodes;
	struct version *old = node->content.durable;
	/* A small `cache` file whose slots are gone after a power loss is just a miss at open(). */
	bool needs_sync = node->class != CLASS_CACHE || (old && old->size > ENGINE_WHOLE_FILE);

	assert_locked(engine);
	assert_rule(V3, !version || !version->memory_id);
	node->content.durable = version;
	node_mark_dirty(engine, node);
	defer_free(engine, node, old,
	           needs_sync ? &nodes->free_after_sync : &nodes->free_after_commit);
}

void node_set_committed(struct engine *engine, struct node *node, struct version *version)
{
	struct version *old = node->content.committed;

	assert_locked(engine);
	node->content.committed = version;
	node_mark_dirty(engine, node);
	defer_free(engine, node, old, &engine->nodes->free_after_commit);
}

int content_snapshot(struct engine *engine, struct node *node)
{
	struct version *durable = node->content.durable, *version = NULL;
	bool cache = node->class == CLASS_CACHE;
	/* With no version, a `cache` file that was being written does not outlive a crash. */
	int err = cache && node->state & NODE_WRITTEN
	                  ? 0
	                  : version_take(node, node->row.size, true, &version);

	if (err)
		return err;
	if (version && durable && versions_match(version, durable)) {
		/* With one version for both, the row is not unstable, and recovery can skip it. */
		durable->mirrors_object = version->mirrors_object;
		version_put(engine, node, version);
		version = version_hold(durable);
	} else if (version && !version->memory_id &&
	           (is_synced(node) || (cache && version->size <= ENGINE_WHOLE_FILE))) {
		/* Unsynced slots will do if the bucket can heal them, or open() checks them all. */
		node_set_durable(engine, node, version_hold(version));
	}
	if (version && version == node->content.committed)
		version_put(engine, node, version);
	else
		node_set_committed(engine, node, version);
	return 0;
}
