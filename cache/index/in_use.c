/*
 * Changes in the bucket that wait because a program here uses the node (X7). The kernel keeps locks
 * by inode, and a new version is a new inode (X3), so it would let a second holder in.
 */
#include "cache/index/private.h"

#include "cache/node/keys.h"
#include "util/text.h"

#define POLL (500 * MILLISECOND)

/* Each stands for something that is open, which bounds their number. */
struct deferral {
	struct list link;
	uint64_t ino;
};

/* Without memory, the change is left to the next listing. */
static void defer(struct engine *engine, const struct node *node)
{
	list_each (link, &engine->index->deferrals)
		if (CONTAINER_OF(link, struct deferral, link)->ino == node->row.ino)
			return;
	struct deferral *deferral = calloc(1, sizeof(*deferral));

	if (!deferral)
		return;
	deferral->ino = node->row.ino;
	list_append(&engine->index->deferrals, &deferral->link);
	timer_wake(engine, TIMER_IN_USE, POLL);
}

bool defer_if_open(struct engine *engine, const struct node *dir)
{
	const struct engine_watcher *watcher = &engine->watcher;
	bool open = watcher->is_open && watcher->is_open(watcher->context, dir->row.ino);

	if (open)
		defer(engine, dir);
	return open;
}

bool may_be_locked(const struct engine *engine, const struct node *node)
{
	/* A version that is only in the bucket has been replaced there, so it cannot be kept. */
	return engine->watcher.is_locked && is_file(node) && node->handles &&
	       content_source(node) != TIER_REMOTE;
}

bool defer_if_locked(struct engine *engine, struct node *node)
{
	const struct engine_watcher watcher = engine->watcher;
	uint64_t ino = node_hold(node)->row.ino;

	engine_unlock(engine);
	bool locked = watcher.is_locked(watcher.device, ino);

	engine_lock(engine);
	if (locked)
		defer(engine, node);
	node_release(node);
	return locked;
}

/* Applies what has waited, or defers it again. Waits. */
static void catch_up(struct engine *engine, uint64_t ino)
{
	char key[KEY_SIZE];
	struct node *node;
	int err = 0;

	if (node_get(engine, ino, &node) || !is_linked(node))
		return;
	node_hold(node);
	if (is_dir(node))
		err = index_prune(engine, node);
	else if (!(may_be_locked(engine, node) && defer_if_locked(engine, node)) && node->row.key &&
	         text_copy(key, sizeof(key), node->row.key))
		err = index_fetch(engine, &engine->background, key);
	node_release(node);
	if (err)
		timer_wake(engine, TIMER_INDEX, 5 * SECOND);
}

int64_t index_run_deferrals(struct engine *engine)
{
	struct list due;

	list_init(&due);
	for (struct list *link; (link = list_shift(&engine->index->deferrals));)
		list_append(&due, link);
	for (struct list *link; (link = list_shift(&due));) {
		struct deferral *deferral = CONTAINER_OF(link, struct deferral, link);

		catch_up(engine, deferral->ino);
		free(deferral);
	}
	return 0;
}

void deferrals_free(struct engine *engine)
{
	for (struct list *link; (link = list_shift(&engine->index->deferrals));)
		free(CONTAINER_OF(link, struct deferral, link));
}
