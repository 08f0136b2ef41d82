/* Walking over the catalog in batches, with the lock released in between. */
#include "cache/node/private.h"

#include "cache/node/walk.h"
#include "util/text.h"

#define BATCH 128

/* How far tree_walk() has got in one directory. */
struct level {
	uint64_t dir;
	uint64_t inos[BATCH];
	size_t count, at;
	char after[NAME_MAX + 1];
	bool last; /* no batch comes after this one */
	struct level *up;
};

int rows_each_after(struct engine *engine, uint64_t parent, const char *after, size_t limit,
                    text_visit *visit, void *context)
{
	if (catalog_is_unreadable(engine))
		return -EIO;
	engine_unlock(engine);
	int err = catalog_each_after(engine->catalog, parent, after, limit, visit, context);

	read_end(engine, true);
	return err;
}

int rows_scan(struct engine *engine, enum scan scan, enum queue queue, struct position after,
              struct position *found, size_t *count)
{
	if (catalog_is_unreadable(engine)) {
		*count = 0;
		return -EIO;
	}
	bool unlocked = read_begin(engine);
	int err = catalog_scan(engine->catalog, scan, queue, after, found, count);

	read_end(engine, unlocked);
	return err;
}

int rows_next_evictable(struct engine *engine, uint64_t account, struct position *position)
{
	if (catalog_is_unreadable(engine))
		return -EIO;
	bool unlocked = read_begin(engine);
	int err = catalog_next_evictable(engine->catalog, account, position);

	read_end(engine, unlocked);
	return err;
}

static int collect(void *context, uint64_t ino, uint32_t mode, const char *name)
{
	struct level *level = context;

	(void)mode;
	level->inos[level->count++] = ino;
	text_copy(level->after, sizeof(level->after), name);
	return 0;
}

/* Waits. */
static int pause_walk(struct engine *engine, const struct caller *caller)
{
	caller_blocks(caller);
	engine_yield(engine);
	/* A walk that changes every node must not outrun the commits. */
	int err = engine->nodes->commits.dirty_count > MAX_DIRTY ? commit(engine) : 0;

	return err ? err : caller_check(engine, caller);
}

/* Waits. */
static int refill(struct engine *engine, struct level *level)
{
	char after[sizeof(level->after)];

	text_copy(after, sizeof(after), level->after);
	level->count = level->at = 0;
	int err = rows_each_after(engine, level->dir, after, BATCH, collect, level);

	level->last = level->count < BATCH;
	return err;
}

/* Returns 1 if the walk goes on inside the node, 0 if not, or an error. Waits. */
static int visit_held(struct node *node, int (*visit)(void *context, struct node *node),
                      void *context)
{
	int result = visit(context, node_hold(node));

	node_release(node);
	if (result)
		return result == TREE_SKIP ? 0 : result;
	return is_dir(node) && node->row.children;
}

static int descend(struct level **level, uint64_t dir)
{
	struct level *below = calloc(1, sizeof(*below));

	if (!below)
		return -ENOMEM;
	below->dir = dir;
	below->up = *level;
	*level = below;
	return 0;
}

int tree_walk(struct engine *engine, const struct caller *caller, struct node *top,
              int (*visit)(void *context, struct node *node), void *context)
{
	struct level *level = NULL;
	size_t visited = 0;
	int err = visit_held(top, visit, context);

	if (err > 0)
		err = descend(&level, top->row.ino);
	/* The names come from the catalog, so it has to be up to date. */
	if (!err && level)
		err = commit(engine);
	while (level) {
		struct level *up = level->up;
		struct node *node;

		if (err || (level->at == level->count && level->last)) {
			free(level);
			level = up;
		} else if (level->at == level->count) {
			err = refill(engine, level);
		} else if ((err = node_get(engine, level->inos[level->at++], &node))) {
			err = err == -ESTALE ? 0 : err == -EUCLEAN ? -EIO : err;
		} else if (node->row.parent == level->dir) {
			err = visit_held(node, visit, context);
			if (err > 0)
				err = descend(&level, node->row.ino);
			if (!err && ++visited % BATCH == 0)
				err = pause_walk(engine, caller);
		}
	}
	return err;
}

int scan_walk(struct engine *engine, const struct caller *caller, enum scan scan, enum queue queue,
              struct position *position, int (*visit)(void *context, struct node *node),
              void *context)
{
	for (;;) {
		struct position found[BATCH];
		size_t count = BATCH;
		int err = rows_scan(engine, scan, queue, *position, found, &count);

		for (size_t i = 0; !err && i < count; i++) {
			struct node *node;

			err = node_get(engine, found[i].ino, &node);
			if (!err) {
				err = visit(context, node_hold(node));
				node_release(node);
			} else if (err == -ESTALE || err == -EUCLEAN) {
				/* A damaged row has been logged, and must not stop the others. */
				err = 0;
			}
			if (!err)
				*position = found[i];
		}
		if (!err && count == BATCH)
			err = pause_walk(engine, caller);
		if (err || count < BATCH)
			return err;
	}
}
