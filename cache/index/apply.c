/* Applying one observation of the bucket to the tree (X1, X2, X3). */
#include "cache/index/private.h"

#include "cache/index/history.h"
#include "cache/node/attributes.h"
#include "cache/node/departed.h"
#include "cache/node/extension.h"
#include "cache/node/settings.h"
#include "util/text.h"

/* How often index_apply() asks about a key that changes again during each request. */
#define MAX_FETCHES 8

struct observation {
	const char *key;
	const struct remote_object *object; /* NULL: there is none */
	char path[KEY_SIZE];
	enum key_kind kind;
	char *body;           /* the text of settings, once fetched; apply_dir() takes it over */
	bool weighed, needed; /* of absent settings: whether files here still rely on them */
};

bool follows_bucket(const struct node *node)
{
	return is_linked(node) && is_synced(node) && !node->writers &&
	       !(node->state & NODE_SENDING) && !(node->row.flags & (ROW_MOVED | ROW_IN_DOUBT));
}

void remove_locally(struct engine *engine, struct node *node)
{
	if (engine->fleet)
		engine->hooks->version_ending(engine, node);
	node_set_key(engine, node, NULL, NULL);
	node_remove(engine, node, true);
}

void prune_implied_dirs(struct engine *engine, struct node *dir)
{
	for (struct node *parent; dir && (parent = dir->parent); dir = parent) {
		if (dir->row.children || dir->row.key ||
		    !(dir->row.flags &
		      (dir->class == CLASS_CACHE ? ROW_IMPLIED | ROW_COVERS : ROW_IMPLIED)) ||
		    (dir->settings && dir->settings->given) || defer_if_open(engine, dir))
			break;
		note_name_free(engine, dir);
		dir_depart(engine, dir);
	}
}

int index_prune(struct engine *engine, struct node *dir)
{
	prune_implied_dirs(engine, dir);
	return fetch_uncovered(engine, &engine->background);
}

static void mark_implied(struct engine *engine, struct node *dir)
{
	/* A `cache` directory that is in use here outlasts its objects. */
	if (!dir->parent || dir->class == CLASS_CACHE || dir->row.flags & ROW_IMPLIED)
		return;
	dir->row.flags |= ROW_IMPLIED;
	node_changed(engine, dir, CHANGED_ROW);
}

/* Finds or makes the directories of a path, and marks those above the last as implied. */
static int make_dirs(struct engine *engine, const char *path, struct node **out)
{
	char copy[KEY_SIZE], *rest = copy;
	struct node *dir = root_node(engine), *child;

	text_copy(copy, sizeof(copy), path);
	for (const char *name; (name = strsep(&rest, "/")) && name[0]; dir = child) {
		int err = node_child_if_any(engine, dir, name, &child);

		/* Where another tool has left both `a` and `a/b`, the directory is shown. */
		bool covers = child && !is_dir(child);

		if (covers) {
			if (!follows_bucket(child))
				return -EEXIST;
			name_invalidate(engine, dir->row.ino, name);
			remove_locally(engine, child);
			child = NULL;
		}
		if (!err && !child) {
			child = departed_from(engine, dir, name);
			err = child ? dir_return(engine, child)
			            : node_make_default(engine, dir, name, S_IFDIR, &child);
			if (!err)
				child->row.flags |= ROW_IMPLIED | (covers ? ROW_COVERS : 0);
		}
		if (err)
			return err;
		mark_implied(engine, dir);
	}
	*out = dir;
	return 0;
}

int index_imply_dir(struct engine *engine, const char *path, struct node **out)
{
	int err;

	/* No lookup is cold after the first directory that it makes. */
	atomically (engine)
		err = make_dirs(engine, path, out);
	/* A directory that was made or emptied here still gets a marker of its own. */
	if (!err && !node_is_unsent(engine, *out))
		mark_implied(engine, *out);
	return err;
}

/* Makes the node the holder of the observed key and object. */
static int claim_object(struct engine *engine, struct node *node, const struct observation *seen)
{
	char *key = strdup(seen->key);

	if (!key)
		return -ENOMEM;
	node_set_key(engine, node, key, NULL);
	return node_set_object(engine, node, seen->object);
}

/* Replaces the directory's stored settings. Takes over `text`, which may be NULL. */
static int set_dir_text(struct engine *engine, struct node *dir, char *text)
{
	bool same = text && dir->row.text ? !strcmp(text, dir->row.text) : text == dir->row.text;
	struct settings before;

	node_settings(dir, &before);
	free(dir->row.text);
	dir->row.text = text;
	int err = text ? 0 : extension_store(engine, dir, NULL, NULL);

	if (!err)
		err = dir_load_settings(engine, dir);
	dir_hold_class(engine, dir, before.class);
	if (!same)
		dir_needs_walk(engine, dir);
	return err;
}

static int apply_dir(struct engine *engine, struct observation *seen)
{
	struct node *dir;
	int err = index_imply_dir(engine, seen->path, &dir);

	if (err)
		return err;
	/* A directory has one key: unsent settings outrank settings, which outrank a marker. */
	if (dir->state & NODE_SENDING || (dir->row.text && !is_synced(dir)) ||
	    dir->row.flags & ROW_MOVED || (dir->row.text && seen->kind == KEY_MARKER))
		return 0;
	err = claim_object(engine, dir, seen);
	dir->row.flags &= ~ROW_UNVERIFIED;
	if (!err)
		dir->row.flags |= ROW_SYNCED | (seen->kind == KEY_MARKER ? ROW_UNVERIFIED : 0);
	if (!err && seen->kind == KEY_SETTINGS) {
		err = set_dir_text(engine, dir, seen->body);
		seen->body = NULL;
	}
	if (!err && dir->parent)
		attributes_note_new_object(engine, dir, seen->object);
	return err;
}

/*
 * A local file that has yet to be uploaded hides the object at its path. If that object is the
 * older of the two, the file becomes its holder, so that removing the file deletes the object. A
 * file that has lost its own object must not, or it would take its missing pages from this one.
 */
static int claim_hidden_object(struct engine *engine, struct node *node,
                               const struct observation *seen)
{
	int64_t skew = remote_clock(engine->remote) - clock_wall();

	if (seen->kind != KEY_FILE || !is_file(node) || node->row.key ||
	    node->content.origin_limit || node->class == CLASS_LOCAL ||
	    node->state & NODE_SENDING || seen->object->mtime > node->row.ctime + skew)
		return 0;
	return claim_object(engine, node, seen);
}

/*
 * Makes a new node for the object (X3). It replaces `old`, if any, and keeps its mode, owner and
 * pin.
 */
static int apply_file(struct engine *engine, struct observation *seen, struct node *old)
{
	char *slash = strrchr(seen->path, '/');
	const char *name = slash ? slash + 1 : seen->path;
	struct row before = old ? old->row : (struct row){0};
	struct node *dir, *node = NULL;

	if (seen->object->size > (seen->kind == KEY_SYMLINK ? PATH_MAX - 1 : ENGINE_MAX_FILE_SIZE))
		return 0;
	if (slash)
		*slash = '\0';
	/* The kernel retries after one ESTALE, which the new version may need for itself. */
	if (old && old->class != CLASS_CACHE)
		name_invalidate(engine, old->row.parent, old->row.name);
	if (old)
		remove_locally(engine, old);
	int err = make_dirs(engine, slash ? seen->path : "", &dir);

	if (err)
		return err;
	mark_implied(engine, dir);
	err = node_child_if_any(engine, dir, name, &node);
	if (node && is_peer_copy(node)) {
		if (copy_outlasts(engine, node, seen->key, seen->object))
			return 0;
		node = NULL;
	}
	if (err || (node && !node_gives_way(engine, node, seen->object)))
		return err ? err : claim_hidden_object(engine, node, seen);
	err = node_make_default(engine, dir, name, seen->kind == KEY_SYMLINK ? S_IFLNK : S_IFREG,
	                        &node);
	if (err)
		return err;
	struct row *row = &node->row;

	row->flags |= before.flags & ROW_COVERS;
	row->size = seen->object->size;
	row->atime = row->mtime = seen->object->mtime;
	node->content.origin_limit = is_file(node) ? row->size : 0;
	node->state |= is_file(node) ? NODE_PAGES_CHANGED : 0;
	if (old) {
		attributes_succeed(node, &before);
		row->pin = before.pin;
		if (row->pin)
			engine->hooks->load_pinned(engine, SECOND);
	}
	err = claim_object(engine, node, seen);
	if (err)
		remove_locally(engine, node);
	else
		row->flags |= ROW_SYNCED;
	if (!err)
		attributes_note_new_object(engine, node, seen->object);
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

/*
 * Whether a remote that the user is accepting gets the node again if it lacks the object. That
 * lasts for one listing, so it does not wait for the node's writers to leave.
 */
static bool is_restored(const struct engine *engine, const struct node *node)
{
	return identity_is_accepting(engine) && is_linked(node) && is_synced(node) &&
	       !(node->state & NODE_SENDING) && can_restore(engine, node);
}

static void restore(struct engine *engine, struct node *holder)
{
	node_set_key(engine, holder, NULL, NULL);
	node_upload_again(engine, holder);
}

/*
 * The holder's object is gone. A directory only loses its settings, and stays while it has entries.
 */
static int apply_absence(struct engine *engine, struct node *holder)
{
	struct node *dir = is_dir(holder) ? holder : holder->parent;
	int err = 0;

	/* A remote that the user has accepted never had the object, so it has not deleted it. */
	if (is_restored(engine, holder)) {
		restore(engine, holder);
		return 0;
	}
	if (is_dir(holder)) {
		node_set_key(engine, holder, NULL, NULL);
		holder->row.flags |= ROW_IMPLIED;
		attributes_mark_sent(holder, REMOTE_MTIME);
		err = set_dir_text(engine, holder, NULL);
	} else {
		note_name_free(engine, holder);
		remove_locally(engine, holder);
	}
	prune_implied_dirs(engine, dir);
	return err;
}

static int apply(struct engine *engine, struct observation *seen, struct node *holder)
{
	int err = 0;

	assert_rule(X1, !holder || follows_bucket(holder) || is_restored(engine, holder));
	/* New keys are left out of the history, which the first pass would otherwise overflow. */
	if (holder)
		index_mark_changed(engine, seen->key);
	else
		passes_note_key(engine, seen->key);
	engine->counters.remote_changes += holder || engine->index->complete;
	/* A rename that is not done has replaced the holder's object, and its own stays hidden. */
	if (seen->object && arrivals_hide(engine, seen->key))
		err = holder && !is_dir(holder) ? apply_absence(engine, holder) : 0;
	else if (!seen->object && holder && seen->needed)
		restore(engine, holder);
	else if (!seen->object)
		err = holder ? apply_absence(engine, holder) : 0;
	else if (seen->kind == KEY_MARKER || seen->kind == KEY_SETTINGS)
		err = apply_dir(engine, seen);
	else
		err = apply_file(engine, seen, holder);
	return err == -EEXIST ? 0 : err;
}

int index_would_change(struct engine *engine, const char *key, const struct remote_object *object,
                       struct node **holder)
{
	int err = node_with_key(engine, key, holder);

	if (err) {
		*holder = NULL;
		return err == -ENOENT ? object && !arrivals_hide(engine, key) : err;
	}
	if (object && (*holder)->row.etag && !strcmp((*holder)->row.etag, object->etag))
		return 0;
	/* A directory above may have been renamed a moment ago. */
	key_check_place(engine, *holder);
	node_refresh(engine, *holder);
	/* A chmod elsewhere may change the ETag. The file keeps its readers and its local copy. */
	if (object && follows_bucket(*holder) && is_file(*holder) && (*holder)->row.etag &&
	    remote_is_retagged(object, (*holder)->row.etag, (*holder)->row.object_size)) {
		index_mark_changed(engine, key);
		return node_set_object(engine, *holder, object);
	}
	if ((*holder)->row.queue == QUEUE_DOUBT && (object || (*holder)->row.etag))
		node_changed(engine, *holder, CHANGED_OBJECT_SEEN);
	if (!object && is_restored(engine, *holder))
		return 1;
	return follows_bucket(*holder) && !node_is_unsent(engine, *holder);
}

/* Replaces the observation with a fresh one, from a remote that is confirmed (X5). Waits. */
static int fetch(struct engine *engine, const struct caller *caller, struct observation *seen,
                 struct remote_object *object)
{
	const struct caller bounded = for_next_request(engine, caller, clock_now());
	struct remote_call call = {.cancel = &bounded.cancel, .check = REMOTE_CHECK_NONE};
	struct node *holder;

	free(seen->body);
	seen->body = NULL;
	if (caller->no_remote_wait)
		return caller_postpone(caller);
	caller_blocks(caller);
	engine_unlock(engine);
	int err = seen->kind == KEY_SETTINGS
	                  ? remote_get_bytes(engine->remote, &call, seen->key, SETTINGS_OBJECT_MAX,
	                                     &seen->body, object)
	                  : remote_head(engine->remote, &call, seen->key, object);

	engine_lock(engine);
	seen->object = err ? NULL : object;
	if (err && err != -ENOENT)
		return err;
	/* The absence of a key that no node has changes nothing, whichever remote says so. */
	if (err && node_with_key(engine, seen->key, &holder) == -ENOENT)
		return 0;
	call.check = REMOTE_CHECK_ANEW;
	engine_unlock(engine);
	err = remote_confirm(engine->remote, &call);
	engine_lock(engine);
	return err || !seen->object
	               ? err
	               : arrivals_screen(engine, caller, seen->key, arrivals_ticket(engine));
}

/* Whether the observation can be applied as it is (X2). Only fetch() gives the text of settings. */
static bool is_usable(const struct engine *engine, const struct observation *seen, int64_t seen_at)
{
	return seen_at &&
	       !history_changed_since(engine->index->history, key_hash(seen->key), seen_at) &&
	       (seen->kind != KEY_SETTINGS || !seen->object || seen->body);
}

/* index_would_change(), which also loads all that apply() looks up (N5). Waits. */
static int prepare_to_apply(struct engine *engine, const struct observation *seen,
                            struct node **holder)
{
	struct node *nearest;
	int result;

	atomically (engine) {
		result = index_would_change(engine, seen->key, seen->object, holder);
		int err = result > 0 ? key_find_nearest(engine, seen->key, &nearest) : 0;

		result = err ? err : result;
	}
	return result;
}

/* A `seen_at` of 0 means that nothing has been observed yet. */
int index_apply(struct engine *engine, const struct caller *caller, const char *key,
                const struct remote_object *object, int64_t seen_at)
{
	struct observation seen = {.key = key, .object = object};
	struct remote_object fresh;
	struct node *holder = NULL;
	bool unlocked = false;
	int err = 0;

	assert_locked(engine);
	if (extension_base_key(key, seen.path))
		return extension_observe(engine, caller, seen.path, object);
	if (key_parse(key, seen.path, &seen.kind) || !text_is_utf8(key, strlen(key))) {
		if (key[0] && !text_starts_with(key, RESERVED_NAME "/"))
			log_warn("the key %s cannot be a path, and is not shown", key);
		return 0;
	}
	for (int tries = 0; !err;) {
		err = seen_at ? prepare_to_apply(engine, &seen, &holder) : 1;
		if (!err)
			attributes_note_same_object(engine, holder, seen.object, seen_at);
		if (err <= 0)
			break;
		if (seen_at && !unlocked && seen.object && holder &&
		    may_be_locked(engine, holder)) {
			err = 0;
			if (defer_if_locked(engine, holder))
				break;
			unlocked = true;
			continue;
		}
		if (seen_at && seen.kind == KEY_SETTINGS && !seen.object && holder &&
		    !seen.weighed) {
			err = settings_are_needed(engine, caller, holder);
			seen.weighed = true;
			seen.needed = err > 0;
			err = err > 0 ? 0 : err;
			continue;
		}
		if (is_usable(engine, &seen, seen_at) &&
		    (seen.object == &fresh || !copy_needs_checksum(engine, key, seen.object))) {
			forbid_waits(engine);
			err = apply(engine, &seen, holder);
			allow_waits(engine);
			break;
		}
		seen_at = clock_now();
		unlocked = false;
		err = tries++ < MAX_FETCHES ? fetch(engine, caller, &seen, &fresh) : -EAGAIN;
	}
	free(seen.body);
	if (!err)
		err = fetch_uncovered(engine, caller);
	/* Whenever settings have been asked for, so is their extension. */
	if (!err && seen.kind == KEY_SETTINGS && seen.object == &fresh)
		err = extension_fetch(engine, caller, key);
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

	assert_locked(engine);
	if (err == -ESTALE && is_tied_to_object(node) &&
	    index_adopt_object(engine, node, NULL) != -ESTALE)
		return;
	if (!node->row.key)
		return;
	text_copy(key, sizeof(key), node->row.key);
	key_check_place(engine, node);
	/* Fetching swaps one version for the next, with no moment at which the name is missing. */
	if (err == -ESTALE && follows_bucket(node)) {
		if (index_fetch(engine, &engine->background, key))
			log_warn("%s has changed in the bucket, which does not say how", key);
		return;
	}
	index_mark_changed(engine, key);
	/* The new object may be an older upload of ours that landed late, and must not be shown. */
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
		note_name_free(engine, node);
		remove_locally(engine, node);
		if (index_prune(engine, dir))
			log_debug("the next listing will show what has the name of %s", key);
		return;
	}
	/*
	 * The node has local changes or no name. It keeps its pages and key; other reads fail at
	 * once.
	 */
	free(node->row.etag);
	node->row.etag = NULL;
	node->row.flags &= ~ROW_SYNCED;
	node_changed(engine, node, CHANGED_ROW);
}
