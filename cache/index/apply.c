/*
 * Taking in one fact about the bucket, from a listing, the feed or a request. Local changes that
 * have not been sent beat it, and a new version of an object is a new inode.
 */
#include "cache/index/private.h"

#include "cache/index/history.h"
#include "cache/index/identity.h"
#include "cache/node/keys.h"
#include "cache/node/settings.h"
#include "util/text.h"

struct fact {
	const char *key;
	const struct remote_object *object; /* NULL: there is none */
	char path[KEY_SIZE];
	enum key_kind kind;
	char *body; /* of settings; apply() takes it */
};

int index_create(struct engine *engine)
{
	engine->index = calloc(1, sizeof(*engine->index));
	if (!engine->index)
		return -ENOMEM;
	list_init(&engine->index->passes);
	engine->index->complete = engine->index->settings_known = !engine->remote;
	return history_create(&engine->index->history);
}

void index_destroy(struct engine *engine)
{
	if (!engine->index)
		return;
	identity_free(engine);
	free(engine->index->history);
	free(engine->index);
}

void index_mark_changed(struct engine *engine, const char *key)
{
	history_note(engine->index->history, key_hash(key), clock_now());
	passes_note_key(engine, key);
}

/* Apart from key_hash(), so that deletions under a marker do not contest the marker itself. */
static uint64_t prefix_hash(const char *prefix)
{
	return name_hash(1, prefix);
}

void index_note_deletion(struct engine *engine, const char *key)
{
	char prefix[KEY_SIZE];

	for (const char *slash = strchr(key, '/'); slash; slash = strchr(slash + 1, '/')) {
		text_copy(prefix, (size_t)(slash - key) + 2, key);
		history_note(engine->index->history, prefix_hash(prefix), clock_now());
	}
}

static int starts_with(void *context, uint64_t ino, uint32_t mode, const char *key)
{
	(void)ino, (void)mode;
	return text_starts_with(key, context);
}

bool index_is_stale_marker(struct engine *engine, const char *key, int64_t seen_at)
{
	struct node *node;

	/* What is seen of a key that some node answers for is that node's business. */
	if (!text_ends_with(key, "/") || !node_with_key(engine, key, &node))
		return false;
	node = key_nearest_node(engine, key);
	if (!node || (is_dir(node) && node_path_length(node) + 1 == strlen(key)))
		return false;
	/* A key is in the catalog for as long as a request for it is in flight (U1). */
	return history_changed_since(engine->index->history, prefix_hash(key), seen_at) ||
	       catalog_each_after(engine->catalog, 0, key, 1, starts_with, (void *)key) == 1;
}

/* Whether the node is nothing but what the bucket gave it. */
static bool follows_bucket(const struct node *node)
{
	return is_linked(node) && is_synced(node) && !node->writers &&
	       !(node->state & NODE_SENDING) && !(node->row.flags & (ROW_MOVED | ROW_IN_DOUBT));
}

/* Removes a node without deleting anything in the bucket. */
static void forget(struct engine *engine, struct node *node)
{
	node_set_key(engine, node, NULL, NULL);
	node_remove(engine, node, true);
}

static void prune(struct engine *engine, struct node *dir)
{
	for (struct node *parent; dir && (parent = dir->parent); dir = parent) {
		if (dir->row.children || dir->row.key || !(dir->row.flags & ROW_IMPLIED) ||
		    (dir->settings && dir->settings->given))
			break;
		node_remove(engine, dir, true);
		node_invalidate(engine, parent);
	}
}

static void imply(struct engine *engine, struct node *dir)
{
	/* A `cache` directory that is in use here outlasts its objects. */
	if (!dir->parent || dir->class == CLASS_CACHE || dir->row.flags & ROW_IMPLIED)
		return;
	dir->row.flags |= ROW_IMPLIED;
	node_changed(engine, dir, CHANGED_ROW);
}

/* Finds or makes the directories of a path, and implies those above the last. */
static int reach_dir(struct engine *engine, const char *path, struct node **out)
{
	char copy[KEY_SIZE], *rest = copy;
	struct node *dir = root_node(engine), *child;

	text_copy(copy, sizeof(copy), path);
	for (const char *name; (name = strsep(&rest, "/")) && name[0]; dir = child) {
		int err = node_child_if_any(engine, dir, name, &child);

		/* Where another tool has left both `a` and `a/b`, the directory is shown. */
		if (child && !is_dir(child)) {
			if (!follows_bucket(child))
				return -EEXIST;
			forget(engine, child);
			child = NULL;
		}
		if (!err && !child &&
		    !(err = node_make_default(engine, dir, name, S_IFDIR, &child))) {
			child->row.flags |= ROW_IMPLIED;
		}
		if (err)
			return err;
		imply(engine, dir);
	}
	*out = dir;
	return 0;
}

int index_imply_dir(struct engine *engine, const char *path, struct node **out)
{
	int err = reach_dir(engine, path, out);

	/* One that was made or emptied here still gets a marker of its own. */
	if (!err && !node_is_unsent(engine, *out))
		imply(engine, *out);
	return err;
}

static int claim_object(struct engine *engine, struct node *node, const struct fact *fact)
{
	char *key = strdup(fact->key);

	if (!key)
		return -ENOMEM;
	node_set_key(engine, node, key, NULL);
	return node_set_object(engine, node, fact->object);
}

static int set_dir_text(struct engine *engine, struct node *dir, char *text)
{
	bool same = text && dir->row.text ? !strcmp(text, dir->row.text) : text == dir->row.text;

	free(dir->row.text);
	dir->row.text = text;
	int err = dir_load_settings(engine, dir);

	if (!same)
		dir_needs_walk(engine, dir);
	return err;
}

static int add_dir(struct engine *engine, struct fact *fact)
{
	struct node *dir;
	int err = index_imply_dir(engine, fact->path, &dir);

	if (err)
		return err;
	/* A directory has one key: unsent settings outrank settings, which outrank a marker. */
	if (dir->state & NODE_SENDING || (dir->row.text && !is_synced(dir)) ||
	    dir->row.flags & ROW_MOVED || (dir->row.text && fact->kind == KEY_MARKER))
		return 0;
	err = claim_object(engine, dir, fact);
	dir->row.flags &= ~ROW_UNVERIFIED;
	if (!err)
		dir->row.flags |= ROW_SYNCED | (fact->kind == KEY_MARKER ? ROW_UNVERIFIED : 0);
	if (!err && fact->kind == KEY_SETTINGS) {
		err = set_dir_text(engine, dir, fact->body);
		fact->body = NULL;
	}
	return err;
}

/* An unsent file answers for the older object that it hides, so that this goes when it goes. */
static int shadow_object(struct engine *engine, struct node *node, const struct fact *fact)
{
	int64_t skew = remote_clock(engine->remote) - clock_wall();

	if (fact->kind != KEY_FILE || !is_file(node) || node->row.key ||
	    node->class == CLASS_LOCAL || node->state & NODE_SENDING ||
	    fact->object->mtime > node->row.ctime + skew)
		return 0;
	return claim_object(engine, node, fact);
}

static int add_file(struct engine *engine, struct fact *fact, struct node *old)
{
	char *slash = strrchr(fact->path, '/');
	const char *name = slash ? slash + 1 : fact->path;
	struct row before = old ? old->row : (struct row){0};
	struct node *dir, *node = NULL;

	if (fact->object->size > (fact->kind == KEY_SYMLINK ? PATH_MAX - 1 : ENGINE_MAX_FILE_SIZE))
		return 0;
	if (slash)
		*slash = '\0';
	if (old)
		forget(engine, old);
	int err = reach_dir(engine, slash ? fact->path : "", &dir);

	if (err)
		return err;
	imply(engine, dir);
	err = node_child_if_any(engine, dir, name, &node);
	if (err || node)
		return err ? err : shadow_object(engine, node, fact);
	err = node_make_default(engine, dir, name, fact->kind == KEY_SYMLINK ? S_IFLNK : S_IFREG,
	                        &node);
	if (err)
		return err;
	struct row *row = &node->row;

	row->size = fact->object->size;
	row->atime = row->mtime = fact->object->mtime;
	node->content.origin_limit = is_file(node) ? row->size : 0;
	node->state |= is_file(node) ? NODE_PAGES_CHANGED : 0;
	if (old) {
		row->mode = before.mode;
		row->uid = before.uid;
		row->gid = before.gid;
		row->pin = before.pin;
		if (row->pin)
			engine->hooks->load_pinned(engine, SECOND);
	}
	err = claim_object(engine, node, fact);
	if (err)
		forget(engine, node);
	else
		row->flags |= ROW_SYNCED;
	return err;
}

/* Whether the node is worth uploading again, and this machine has all that it takes. */
static bool can_restore(const struct engine *engine, const struct node *node)
{
	if (engine->read_only)
		return false;
	if (!is_file(node))
		return node->row.text != NULL;
	return node->class == CLASS_KEEP && !content_needs_object(node) &&
	       !(node->row.flags & ROW_UNVERIFIED);
}

static int remove_holder(struct engine *engine, struct node *holder)
{
	struct node *dir = is_dir(holder) ? holder : holder->parent;
	int err = 0;

	/* A remote that the user has accepted never had the object, so it has not deleted it. */
	if (identity_is_accepting(engine) && can_restore(engine, holder)) {
		node_set_key(engine, holder, NULL, NULL);
		node_upload_again(engine, holder);
		return 0;
	}
	if (is_dir(holder)) {
		node_set_key(engine, holder, NULL, NULL);
		holder->row.flags |= ROW_IMPLIED;
		err = set_dir_text(engine, holder, NULL);
	} else {
		forget(engine, holder);
	}
	prune(engine, dir);
	return err;
}

static int apply(struct engine *engine, struct fact *fact, struct node *holder)
{
	int err;

	if (holder)
		index_mark_changed(engine, fact->key);
	else
		passes_note_key(engine, fact->key);
	engine->counters.remote_changes += holder || engine->index->complete;
	if (!fact->object)
		err = holder ? remove_holder(engine, holder) : 0;
	else if (fact->kind == KEY_MARKER || fact->kind == KEY_SETTINGS)
		err = add_dir(engine, fact);
	else
		err = add_file(engine, fact, holder);
	return err == -EEXIST ? 0 : err;
}

int index_would_change(struct engine *engine, const char *key, const struct remote_object *object,
                       struct node **holder)
{
	int err = node_with_key(engine, key, holder);

	if (err) {
		*holder = NULL;
		return err == -ENOENT ? object != NULL : err;
	}
	if (object && (*holder)->row.etag && !strcmp((*holder)->row.etag, object->etag))
		return 0;
	/* A directory above may have been renamed a moment ago. */
	key_check_place(engine, *holder);
	node_refresh(engine, *holder);
	if ((*holder)->row.queue == QUEUE_DOUBT && (object || (*holder)->row.etag))
		node_changed(engine, *holder, CHANGED_OBJECT_SEEN);
	return follows_bucket(*holder) && !node_is_unsent(engine, *holder);
}

/* Replaces the fact with a fresh one. Waits. */
static int fetch(struct engine *engine, const struct caller *caller, struct fact *fact,
                 struct remote_object *object)
{
	struct remote_call call = {.cancel = &caller->cancel, .check = REMOTE_CHECK_NONE};
	struct node *holder;

	free(fact->body);
	fact->body = NULL;
	caller_blocks(caller);
	engine_unlock(engine);
	int err = fact->kind == KEY_SETTINGS
	                  ? remote_get_bytes(engine->remote, &call, fact->key, 4 * KIB, &fact->body,
	                                     object)
	                  : remote_head(engine->remote, &call, fact->key, object);

	engine_lock(engine);
	fact->object = err ? NULL : object;
	if (err && err != -ENOENT)
		return err;
	/* The absence of a key that no node has changes nothing, whichever remote says so. */
	if (err && node_with_key(engine, fact->key, &holder) == -ENOENT)
		return 0;
	call.check = REMOTE_CHECK_ANEW;
	engine_unlock(engine);
	err = remote_confirm(engine->remote, &call);
	engine_lock(engine);
	return err;
}

/* A `seen_at` of 0 means that nothing is known yet. */
int index_apply(struct engine *engine, const struct caller *caller, const char *key,
                const struct remote_object *object, int64_t seen_at)
{
	struct fact fact = {.key = key, .object = object};
	struct remote_object fresh;
	struct node *holder = NULL;
	int err = 0;

	if (key_parse(key, fact.path, &fact.kind) || !text_is_utf8(key, strlen(key))) {
		if (key[0] && !text_starts_with(key, RESERVED_NAME "/"))
			log_warn("the key %s cannot be a path, and is not shown", key);
		return 0;
	}
	for (int tries = 0; !err; tries++) {
		err = seen_at ? index_would_change(engine, key, fact.object, &holder) : 1;
		if (err <= 0)
			break;
		if (seen_at &&
		    !history_changed_since(engine->index->history, key_hash(key), seen_at) &&
		    (fact.kind != KEY_SETTINGS || !fact.object || fact.body)) {
			err = apply(engine, &fact, holder);
			break;
		}
		seen_at = clock_now();
		err = tries < 8 ? fetch(engine, caller, &fact, &fresh) : -EAGAIN;
	}
	free(fact.body);
	if (err != -EFBIG)
		return err;
	log_warn("%s is too large to be settings, and is ignored", key);
	return 0;
}

int index_fetch(struct engine *engine, const struct caller *caller, const char *key)
{
	return index_apply(engine, caller, key, NULL, 0);
}

void index_object_lost(struct engine *engine, struct node *node, int err)
{
	char key[KEY_SIZE];

	if (!node->row.key)
		return;
	text_copy(key, sizeof(key), node->row.key);
	key_check_place(engine, node);
	/* Asking first swaps one version for the next, with no moment at which there is neither. */
	if (err == -ESTALE && follows_bucket(node)) {
		if (index_fetch(engine, &engine->background, key))
			log_warn("%s has changed in the bucket, which does not say how", key);
		return;
	}
	index_mark_changed(engine, key);
	/* What replaced it may be an older upload that landed late, and must not come back. */
	if (err == -ESTALE && node->class == CLASS_CACHE && node->row.flags & ROW_IN_DOUBT &&
	    is_linked(node) && !node->writers) {
		node_remove(engine, node, true);
		return;
	}
	if (is_linked(node) && is_synced(node)) {
		struct node *dir = node->parent;

		/* Unless its writers change it, it follows the bucket again once they have left. */
		if (node->writers)
			return;
		/* Whoever misses a `cache` file is about to write it again, in the same place. */
		if (node->class == CLASS_CACHE)
			dir->row.flags &= ~ROW_IMPLIED;
		else
			log_warn("%s is gone: its object was deleted or replaced",
			         node_display_path(node).text);
		forget(engine, node);
		prune(engine, dir);
		return;
	}
	/* What is left of it stays, and its key with it; reads of the rest fail at once. */
	free(node->row.etag);
	node->row.etag = NULL;
	node->row.flags &= ~ROW_SYNCED;
	node_changed(engine, node, CHANGED_ROW);
}
