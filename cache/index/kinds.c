/*
 * Names that change between file, symlink and directory. Each kind has a key of its own, so word of
 * the new key may come before word that the old one is gone. The node that has the name is then
 * marked ROW_COVERS, and when it goes, the remote is asked what the name is now.
 */
#include "cache/index/private.h"

#include "cache/node/departed.h"
#include "cache/node/keys.h"

struct uncovered {
	struct list link;
	char path[KEY_SIZE];
};

static bool dir_is_unused(struct engine *engine, const struct node *dir)
{
	return !dir->row.children && !dir->row.key && !dir->row.queue &&
	       !(dir->settings && dir->settings->given) && !defer_if_open(engine, dir);
}

bool node_gives_way(struct engine *engine, struct node *node, const struct remote_object *object)
{
	node_refresh(engine, node);
	if (is_dir(node) && dir_is_unused(engine, node)) {
		dir_depart(engine, node);
		return true;
	}
	/* If both keys stay, as after two mounts wrote at once, all mounts show the newer. */
	if (!is_dir(node) && follows_bucket(node) && object->mtime > node->row.object_mtime) {
		name_invalidate(engine, node->row.parent, node->row.name);
		remove_locally(engine, node);
		return true;
	}
	if (!(node->row.flags & ROW_COVERS)) {
		node->row.flags |= ROW_COVERS;
		node_changed(engine, node, CHANGED_ROW);
	}
	return false;
}

void note_name_free(struct engine *engine, const struct node *node)
{
	/* The kernel would refuse to enter a name that it knows as a file, without asking. */
	if (!is_dir(node) && node->class != CLASS_CACHE)
		name_invalidate(engine, node->row.parent, node->row.name);
	struct uncovered *name = node->row.flags & ROW_COVERS ? malloc(sizeof(*name)) : NULL;

	if (name && !node_path(node, name->path, sizeof(name->path)))
		list_append(&engine->index->uncovered, &name->link);
	else
		free(name);
}

int fetch_uncovered(struct engine *engine, const struct caller *caller)
{
	int err = 0;

	for (struct list *link; !err && (link = list_shift(&engine->index->uncovered));) {
		struct uncovered *name = CONTAINER_OF(link, struct uncovered, link);
		char key[KEY_SIZE];

		for (enum key_kind kind = KEY_FILE; !err && kind <= KEY_SYMLINK; kind++)
			if (!key_for(name->path, kind, key) &&
			    strlen(key) <= remote_key_room(engine->remote))
				err = unless_denied(key, index_fetch(engine, caller, key));
		free(name);
	}
	if (err)
		timer_wake(engine, TIMER_INDEX, 5 * SECOND);
	return err;
}

void uncovered_free(struct engine *engine)
{
	for (struct list *link; (link = list_shift(&engine->index->uncovered));)
		free(CONTAINER_OF(link, struct uncovered, link));
}
