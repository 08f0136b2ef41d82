/* Asking the bucket about a name or a directory that the index may know already. */
#include "cache/index/private.h"

#include "cache/index/rename_record.h"
#include "util/text.h"

static bool key_fits(const struct engine *engine, const char *path, enum key_kind kind,
                     char key[KEY_SIZE])
{
	return !key_for(path, kind, key) && strlen(key) <= remote_key_room(engine->remote);
}

/* Asks about the path as one kind of thing. For a directory, one key is proof enough. Waits. */
static int ask_as(struct engine *engine, const struct caller *caller, const char *path,
                  enum key_kind kind)
{
	struct caller bounded =
	        caller_until(caller, caller_waiting_since(caller, 0) + REMOTE_TIMEOUT);
	char key[KEY_SIZE];

	if (!key_fits(engine, path, kind, key))
		return 0;
	if (kind != KEY_MARKER)
		return index_fetch(engine, &bounded, key);
	/* Asked for one key, MinIO gives the marker and says that there are no more. */
	return run_exact_pass(engine, caller,
	                      (struct remote_listing){.prefix = key, .max_keys = 2});
}

static enum key_kind kind_to_ask(const struct node *node)
{
	return is_dir(node) ? KEY_MARKER : S_ISLNK(node->row.mode) ? KEY_SYMLINK : KEY_FILE;
}

int index_revalidate_name(struct engine *engine, const struct caller *caller, struct node *dir,
                          const char *name)
{
	char prefix[KEY_SIZE], path[KEY_SIZE];
	struct node *node = NULL;
	int err = node_child_if_any(engine, dir, name, &node);

	if (err || key_check_name(engine, dir, name, S_IFREG, 0) || !dir_prefix(dir, prefix) ||
	    !text_format(path, sizeof(path), "%s%s", prefix, name))
		return err;
	/* No answer could change such a node (X1), and its writer must be able to go on. */
	if (node &&
	    (node->class != CLASS_KEEP || (!is_dir(node) && (!is_synced(node) || node->writers))))
		return 0;
	/* The kind that the name had is the likeliest, so the others are tried only if it is gone.
	 */
	enum key_kind kind = node ? kind_to_ask(node) : KEY_FILE;

	for (int asked = 0; !err && asked <= KEY_MARKER && (!asked || !node); asked++) {
		err = ask_as(engine, caller, path, (kind + asked) % (KEY_MARKER + 1));
		if (!err)
			err = node_child_if_any(engine, dir, name, &node);
		/* An empty directory that has settings has no other key. */
		if (!err && node && is_dir(node) && node->row.text && !node->row.children &&
		    !(err = ask_as(engine, caller, path, KEY_SETTINGS)))
			err = node_child_if_any(engine, dir, name, &node);
	}
	return err;
}

int index_revalidate_dir(struct engine *engine, const struct caller *caller, struct node *dir,
                         bool deep)
{
	char prefix[KEY_SIZE];
	struct remote_listing listing = {.prefix = prefix, .shallow = !deep};

	assert_locked(engine);
	if (!dir_prefix(dir, prefix) || strlen(prefix) > remote_key_room(engine->remote))
		return 0;
	return run_exact_pass(engine, caller, listing);
}
