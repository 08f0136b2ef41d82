/* Making nodes from their rows, which are read without the lock (L2, N6). */
#include "cache/node/private.h"

#include "cache/core/health.h"

#include <inttypes.h>

/* A longer chain of parents can only be a cycle in a damaged catalog. */
#define MAX_DEPTH MIB

bool read_begin(struct engine *engine)
{
	/* A start keeps the lock, since releasing it would apply changes to half-restored nodes. */
	bool shared = engine->threads_running;

	assert_rule(L3, !engine->waits_forbidden);
	if (shared)
		engine_unlock(engine);
	return shared;
}

void read_end(struct engine *engine, bool unlocked)
{
	if (!unlocked)
		return;
	if (lookup_seam.after_read)
		lookup_seam.after_read(engine);
	engine_lock(engine);
}

/* Every lookup's read of the catalog is made here. Waits. */
static int read_row(struct engine *engine, const struct wanted *wanted, struct record *out)
{
	struct catalog_call call;

	/* Only a client asks by name, so no timer waits for the drive (W7). */
	if (catalog_is_unreadable(engine) &&
	    (!wanted->text || !wanted->number || drive_await_return(engine, NULL, CATALOG_DRIVE)))
		return -EIO;
	catalog_call_begin(engine, &call, true);
	bool unlocked = read_begin(engine);
	int err = wanted->text ? catalog_find(engine->catalog, wanted->number, wanted->text, out)
	                       : catalog_read(engine->catalog, wanted->number, out);

	read_end(engine, unlocked);
	catalog_call_end(&call);
	if (err != -EIO && err != -EUCLEAN)
		return err;
	engine->nodes->offline.read_failed |= drive_confirm_failure(engine, CATALOG_DRIVE);
	return -EIO;
}

static int load_content(struct engine *engine, struct node *node, const struct record *record)
{
	struct content *content = &node->content;
	int err = record->durable.data
	                  ? version_decode(engine, node, record->durable, &content->durable)
	                  : 0;

	if (!err && record->committed.data)
		err = version_decode(engine, node, record->committed, &content->committed);
	if (err)
		return err;
	/* Only a crash leaves an unstable row with no node, and recovery picks its version. */
	bool stable = !node->row.unstable && content->durable;

	if (stable)
		content->committed = version_hold(content->durable);
	if (journal_has_image(engine, node->row.ino))
		return journal_override_row(engine, node);
	if (!stable)
		return 0;
	content->durable->revision = content->revision;
	return content_restore(engine, node, content->durable);
}

/* Gives a node that is in no table. -ENOENT if no row has it, or if it is in memory. Waits. */
static int read_node(struct engine *engine, const struct wanted *wanted, struct node **out)
{
	struct record record;
	int err = read_row(engine, wanted, &record);
	bool only_journaled =
	        err == -ENOENT && !wanted->text && journal_has_image(engine, wanted->number);

	if (only_journaled)
		record = (struct record){.row.ino = wanted->number};
	else if (err)
		return err;
	bool overridden = node_in_memory(engine, record.row.ino);
	struct node *node = overridden ? NULL : calloc(1, sizeof(*node));

	if (!node) {
		record_free(&record);
		return overridden ? -ENOENT : -ENOMEM;
	}
	node->row = record.row;
	node->stored = record.usage;
	node->content.revision = 1;
	node->state = only_journaled ? 0 : NODE_IN_CATALOG;
	err = node->row.parent && !node->row.name ? -EUCLEAN : load_content(engine, node, &record);
	node->state |= node->row.parent || node->row.ino == ENGINE_ROOT ? 0 : NODE_UNLINKED;
	free(record.durable.data);
	free(record.committed.data);
	if (err == -EUCLEAN)
		log_error("the catalog's entry for inode %" PRIu64 " is damaged", node->row.ino);
	if (err)
		node_free(node);
	else
		*out = node;
	return err;
}

static int enter_loaded(struct engine *engine, struct node *node, struct node *dir)
{
	struct settings settings;
	bool outdated;
	int err = guess_check_row(engine, node, &outdated);

	node->parent = dir;
	if (!err && is_dir(node) && is_linked(node))
		err = dir_load_settings(engine, node);
	if (err)
		return err;
	node_settings(node, &settings);
	node->class = (uint8_t)settings.class;
	node_enter(engine, node);
	key_table_add(engine, node);
	if (dir)
		name_table_add(engine, node, dir);
	node_enter_account(engine, node);
	journal_restore_settled(engine, node);
	if (outdated)
		node_remove(engine, node, false);
	return 0;
}

/*
 * Reads the ancestors of *top that are not in memory (N4), and leaves the highest there. Each
 * borrows its `parent` to point at the node below. Waits.
 */
static int read_ancestors(struct engine *engine, struct node **top)
{
	for (size_t depth = 0; depth < MAX_DEPTH; depth++) {
		uint64_t ino = (*top)->row.parent;
		struct node *dir;

		if (!ino || node_in_memory(engine, ino))
			return 0;
		int err = read_node(engine, &(struct wanted){.number = ino}, &dir);

		if (err)
			return err != -ENOENT ? err : node_in_memory(engine, ino) ? 0 : -ESTALE;
		dir->parent = *top;
		*top = dir;
	}
	log_error("the catalog's entry for inode %" PRIu64 " is damaged", (*top)->row.ino);
	return -EUCLEAN;
}

/* The lowest node of that chain that another thread has loaded meanwhile, or NULL. */
static const struct node *lowest_overtaken(struct engine *engine, const struct node *top)
{
	const struct node *lowest = NULL;

	for (; top; top = top->parent)
		if (node_in_memory(engine, top->row.ino))
			lowest = top;
	return lowest;
}

int node_load(struct engine *engine, const struct wanted *wanted)
{
	struct node *top;
	int err = read_node(engine, wanted, &top);

	if (err)
		return err == -ENOENT ? 0 : err;
	err = read_ancestors(engine, &top);
	/* An overtaken node's row does not count (N1), and neither do those that it has led to. */
	const struct node *overtaken = lowest_overtaken(engine, top);

	if (overtaken)
		err = 0;
	for (struct node *below; top; top = below) {
		bool discard = overtaken || err;

		below = top->parent;
		if (top == overtaken)
			overtaken = NULL;
		if (discard ||
		    (err = enter_loaded(engine, top, node_in_memory(engine, top->row.parent))))
			node_free(top);
	}
	return err;
}
