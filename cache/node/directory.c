/* A directory's entries, as both clients and the bucket change them. */
#include "cache/node/private.h"

#include "cache/node/settings.h"

void dir_changed(struct engine *engine, struct node *dir)
{
	dir->row.mtime = dir->row.ctime = clock_wall();
	if (!dir->row.children)
		dir->row.flags &= ~ROW_IMPLIED;
	node_changed(engine, dir, CHANGED_ROW);
}

int node_child_if_any(struct engine *engine, struct node *dir, const char *name, struct node **out)
{
	int err = node_child(engine, dir, name, out);

	if (err)
		*out = NULL;
	return err == -ENOENT ? 0 : err;
}

int node_make_default(struct engine *engine, struct node *dir, const char *name, mode_t type,
                      struct node **out)
{
	mode_t permissions = S_ISLNK(type) ? 0777 : dir->row.mode & (S_ISDIR(type) ? 07777 : 0664);
	char *copy = strdup(name);
	int err = copy ? node_new(engine, type | permissions, out) : -ENOMEM;

	if (err) {
		free(copy);
		return err;
	}
	(*out)->row.uid = dir->row.uid;
	(*out)->row.gid = dir->row.gid;
	(*out)->class = dir->class;
	node_link(engine, *out, dir, copy);
	if (!S_ISDIR(type))
		return 0;
	node_invalidate(engine, dir);
	return dir_load_settings(engine, *out);
}
