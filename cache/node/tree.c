/* Linking and removing nodes, their paths, and telling the kernel when its cache is out of date. */
#include "cache/node/private.h"

#include "cache/node/attributes.h"
#include "util/text.h"

void node_link(struct engine *engine, struct node *node, struct node *dir, char *name)
{
	struct facts *facts = &engine->nodes->facts;

	assert_locked(engine);
	assert_rule(N4, !is_linked(node) && !node->parent);
	node->row.name = name;
	node->row.parent = dir->row.ino;
	node->state &= ~NODE_UNLINKED;
	name_table_add(engine, node, dir);
	if (names_are_guessed(engine))
		guess_add(engine, node);
	dir->row.children++;
	dir->row.subdirs += is_dir(node);
	facts->longest_path = max_u64(facts->longest_path, node_path_length(node));
	node_changed(engine, dir, CHANGED_ROW);
	node_changed(engine, node, CHANGED_ROW);
}

void node_unlink(struct engine *engine, struct node *node)
{
	struct node *dir = node->parent;

	assert_locked(engine);
	assert_rule(N4, dir);
	if (engine->fleet)
		engine->hooks->name_ending(engine, node);
	name_table_remove(engine, node);
	absence_add(engine, &(struct wanted){dir->row.ino, node->row.name, node->by_name.hash});
	node->row.name = NULL;
	node->row.parent = 0;
	node->state |= NODE_UNLINKED;
	dir->row.children--;
	dir->row.subdirs -= is_dir(node);
	node_changed(engine, dir, CHANGED_ROW);
	node_changed(engine, node, CHANGED_ROW);
}

void node_remove(struct engine *engine, struct node *node, bool invalidate)
{
	if (invalidate) {
		/*
		 * The kernel drops a closed file's name by itself, once it asks for the attributes
		 * and gets ESTALE. The name of anything else has to be invalidated.
		 */
		if (node->handles || is_dir(node))
			name_invalidate(engine, node->row.parent, node->row.name);
		node_invalidate(engine, node);
		node->state |= NODE_VANISHED;
	}
	node->turn.abandoned = node_is_pending(node) ? node->row.since : 0;
	if (engine->remote && node_is_ordered(node)) {
		node->row.flags |= ROW_ORDERED;
		node->row.used = engine_time(engine);
	}
	node_unlink(engine, node);
	node->row.pin = TIER_NONE;
	/* This node's view of the class is no reason to delete what another wrote as `keep`. */
	if (is_file(node) && node->class == CLASS_CACHE)
		node->row.flags |= ROW_DISCARDED;
	offline_note_removal(engine, node);
	node->row.flags &= ~(ROW_WALK | ROW_MOVED);
	/* In that queue, an unlinked node could pass for one whose deletion has been sent. */
	if (node->row.queue == QUEUE_DOUBT)
		node->row.queue = QUEUE_NONE;
	node->state &= ~NODE_UPLOAD_BLOCKED;
	node_mark_saved(engine, node);
	node_set_committed(engine, node, NULL);
	node_set_durable(engine, node, NULL);
	node_changed(engine, node, CHANGED_REMOVED | CHANGED_USERS);
	/* Its name may be given to another node at once, and the policies know files by name. */
	node_refresh(engine, node);
}

int node_make_default(struct engine *engine, struct node *dir, const char *name, mode_t type,
                      struct node **out)
{
	if (offline_backlog_is_full(engine))
		return -EIO;
	char *copy = strdup(name);
	int err = copy ? node_new(engine, type, out) : -ENOMEM;

	if (err) {
		free(copy);
		return err;
	}
	(*out)->class = dir->class;
	node_link(engine, *out, dir, copy);
	attributes_assume(engine, *out);
	if (!S_ISDIR(type))
		return 0;
	/* A new subdirectory changes the link count of its parent. */
	node_invalidate(engine, dir);
	return dir_load_settings(engine, *out);
}

void dir_changed(struct engine *engine, struct node *dir)
{
	dir->row.mtime = dir->row.ctime = clock_wall();
	/* A new mtime alone makes no marker, and a burst of changes is one write. */
	if (dir->class == CLASS_KEEP && dir->parent && (dir->row.key || attributes_unsent(dir))) {
		attributes_mark_unsent(dir, REMOTE_MTIME);
		if (attributes_unsent(dir) == REMOTE_MTIME && !dir->retry &&
		    !(dir->row.flags & ROW_MOVED))
			node_delay_upload(dir, 0);
	}
	/* A directory that a client has emptied stays, with no keys under it to imply it. */
	if (!dir->row.children)
		dir->row.flags &= ~ROW_IMPLIED;
	node_changed(engine, dir, CHANGED_ROW);
}

size_t node_path_length(const struct node *node)
{
	size_t length = 0;

	for (; node->parent && node->row.name; node = node->parent)
		length += strlen(node->row.name) + 1;
	return excess(length, 1);
}

int node_path(const struct node *node, char *out, size_t size)
{
	size_t end = node_path_length(node);

	if (!is_linked(node))
		return -ENOENT;
	if (end >= size)
		return -ENAMETOOLONG;
	out[end] = '\0';
	for (; node->parent && node->row.name; node = node->parent) {
		size_t length = strlen(node->row.name);

		end -= length;
		memcpy(out + end, node->row.name, length);
		if (end)
			out[--end] = '/';
	}
	return 0;
}

struct display_path node_display_path(const struct node *node)
{
	const char *name = node->row.name ? node->row.name : node->row.key;
	struct display_path shown;

	if (node_path(node, shown.text, sizeof(shown.text)))
		text_copy(shown.text, sizeof(shown.text), name ? name : "a deleted file");
	else if (!shown.text[0])
		text_copy(shown.text, sizeof(shown.text), ".");
	return shown;
}

bool node_is_under(const struct node *node, const struct node *top)
{
	while (node && node != top)
		node = node->parent;
	return node != NULL;
}

void node_invalidate(struct engine *engine, const struct node *node)
{
	assert_locked(engine);
	if (engine->watcher.attributes_changed)
		engine->watcher.attributes_changed(engine->watcher.context, node->row.ino);
}

void name_invalidate(struct engine *engine, uint64_t parent, const char *name)
{
	assert_locked(engine);
	if (engine->watcher.name_gone)
		engine->watcher.name_gone(engine->watcher.context, parent, name);
}
