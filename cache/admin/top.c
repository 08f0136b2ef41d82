/* tierctl top: the traffic and the bytes of each subdirectory, in one walk. */
#include "cache/admin/private.h"

#include "cache/node/walk.h"
#include "cache/traffic/traffic.h"
#include "util/text.h"

/* A visit ends the walk with this once it has all that was asked for. */
#define ALL_SEEN (-ECANCELED)

struct top {
	struct admin_walk walk;
	bool with_placement;
	void (*each)(void *context, const struct directory_use *use);
	uint32_t subdirs; /* seen so far */
	struct directory_use whole;
	struct directory_use current; /* the subdirectory that the walk is in, if it has a name */
	char name[NAME_MAX + 1];
};

/* Reports the line, if one has been begun, and clears it. Waits. */
static void finish_line(struct top *top, struct directory_use *use)
{
	if (!use->name)
		return;
	engine_unlock(top->walk.engine);
	top->each(top->walk.report->context, use);
	engine_lock(top->walk.engine);
	*use = (struct directory_use){0};
}

/* Waits. */
static int visit_dir(struct top *top, struct node *dir, bool is_child)
{
	int err = admin_walk_learn_rights(&top->walk, dir);

	if (err)
		return err;

	bool readable = caller_may(top->walk.caller, dir, ACCESS_READ);

	if (is_child && is_linked(dir)) {
		text_copy(top->name, sizeof(top->name), dir->row.name);
		top->current = (struct directory_use){.name = top->name, .refused = !readable};
		if (readable)
			top->current.traffic = traffic_of(top->walk.engine, dir);
		top->subdirs++;
	}
	top->current.partial |= !readable;
	top->whole.partial |= !readable;
	return readable && top->with_placement ? 0 : TREE_SKIP;
}

/* The walk finishes one subdirectory before it comes to the next entry of the top. Waits. */
static int visit(void *context, struct node *node)
{
	struct top *top = context;
	bool is_child = node->parent == top->walk.top;

	if (!top->with_placement && top->subdirs >= top->walk.top->row.subdirs)
		return ALL_SEEN;
	if (node == top->walk.top)
		return 0;
	if (is_child)
		finish_line(top, &top->current);
	if (is_dir(node))
		return visit_dir(top, node, is_child);
	if (is_file(node) && top->with_placement) {
		placement_add(&top->whole.placement, node);
		placement_add(&top->current.placement, node);
		admin_walk_advance(&top->walk, node->row.size);
	}
	return 0;
}

int engine_top(struct engine *engine, const struct caller *caller, uint64_t dir,
               bool with_placement, void (*each)(void *context, const struct directory_use *use),
               struct report *report)
{
	struct top top = {.with_placement = with_placement, .each = each, .whole.name = "."};
	int err = admin_walk_begin(&top.walk, engine, caller, dir, ACCESS_READ, report);

	if (!err && !is_dir(top.walk.top))
		err = problem_set(&report->problem, -ENOTDIR,
		                  "top compares directories; tierctl stat shows a file");
	if (!err)
		err = tree_walk(engine, caller, top.walk.top, visit, &top);
	if (err && err != ALL_SEEN)
		return admin_walk_end(&top.walk, err);
	finish_line(&top, &top.current);
	top.whole.traffic = traffic_of(engine, top.walk.top);
	finish_line(&top, &top.whole);
	return admin_walk_end(&top.walk, 0);
}
