#include "cache/node/private.h"

#include "cache/node/departed.h"

/* The kernel never forgets a directory that it never knew, so the oldest make room. */
#define MAX_DEPARTURES 8192

/* It holds both nodes. */
struct departure {
	struct list link;
	struct table_link by_place;
	struct node *dir, *parent;
	char name[];
};

void departure_end(struct engine *engine, struct node *node)
{
	struct departure *departure = node->departure;

	if (!departure)
		return;
	list_remove(&departure->link);
	table_remove(&engine->nodes->by_old_place, &departure->by_place);
	node->departure = NULL;
	node_release(departure->parent);
	node_release(node);
	free(departure);
}

void dir_depart(struct engine *engine, struct node *dir)
{
	struct nodes *nodes = engine->nodes;
	size_t size = strlen(dir->row.name) + 1;
	struct departure *departure = calloc(1, sizeof(*departure) + size);
	struct node *parent = dir->parent, *earlier = departed_from(engine, parent, dir->row.name);

	if (!earlier && nodes->by_old_place.count >= MAX_DEPARTURES)
		earlier = CONTAINER_OF(nodes->departures.next, struct departure, link)->dir;
	if (earlier)
		departure_end(engine, earlier);
	if (departure) {
		departure->dir = node_hold(dir);
		departure->parent = node_hold(parent);
		memcpy(departure->name, dir->row.name, size);
		list_append(&nodes->departures, &departure->link);
		table_add(&nodes->by_old_place, &departure->by_place, dir->by_name.hash);
		dir->departure = departure;
	}
	node_remove(engine, dir, true);
	node_invalidate(engine, parent);
}

struct node *departed_from(struct engine *engine, const struct node *parent, const char *name)
{
	uint64_t hash = name_hash(parent->row.ino, name);

	for (struct table_link *link = NULL;
	     (link = table_find(&engine->nodes->by_old_place, hash, link));) {
		struct departure *departure = CONTAINER_OF(link, struct departure, by_place);

		if (departure->parent == parent && !strcmp(departure->name, name))
			return departure->dir;
	}
	return NULL;
}

static int relink(struct engine *engine, struct node *dir)
{
	struct node *parent = dir->departure->parent, *other = NULL;
	int err = is_linked(parent)
	                  ? node_child_if_any(engine, parent, dir->departure->name, &other)
	                  : -ENOENT;

	if (err || other)
		return err ? err : -ENOENT;
	char *name = strdup(dir->departure->name);

	if (!name)
		return -ENOMEM;
	dir->state &= ~(NODE_VANISHED | NODE_LISTED);
	dir->row.flags &= ~ROW_COVERS;
	node_link(engine, dir, parent, name);
	departure_end(engine, dir);
	node_invalidate(engine, dir);
	node_invalidate(engine, parent);
	return dir_load_settings(engine, dir);
}

/* Only the first lookup can be cold, since a directory that returns is empty. */
static int relink_from_top(struct engine *engine, struct node *dir)
{
	int err = dir->departure ? 0 : -ENOENT;

	while (!err && dir->departure) {
		struct node *top = dir;

		while (top->departure->parent->departure)
			top = top->departure->parent;
		err = relink(engine, top);
	}
	return err;
}

int dir_return(struct engine *engine, struct node *dir)
{
	int err;

	node_hold(dir);
	atomically (engine)
		err = relink_from_top(engine, dir);
	node_release(dir);
	return err;
}
