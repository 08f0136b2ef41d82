/* Checking a key in doubt, and repairing it if an unanswered write has landed late. */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

static void end_doubt(struct engine *engine, struct node *node)
{
	if (is_linked(node))
		node->row.flags &= ~ROW_DOUBTS;
	else
		node_set_key(engine, node, NULL, NULL);
	node_changed(engine, node, CHANGED_ROW);
}

/*
 * Records a late write for a node that is not uploaded, such as a file that has become `local`, or
 * a directory that its files imply. The node then counts as changed, and a directory's attributes
 * are sent again. `object` is what the key holds, or NULL.
 */
static int note_outdated(struct engine *engine, struct node *node,
                         const struct remote_object *object)
{
	node_upload_again(engine, node);
	if (is_dir(node) && !(node->row.flags & ROW_ATTRIBUTES_ASSUMED))
		attributes_mark_unsent(node, REMOTE_ALL_ATTRIBUTES);
	if (object)
		return node_set_object(engine, node, object);
	node_clear_object(engine, node);
	/* Some servers find no marker by a HEAD, so a second absence would prove nothing. */
	node->row.flags &= ~ROW_MAY_VANISH;
	return 0;
}

int reconcile_doubt(struct engine *engine, struct node *node, struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	struct remote_object object;
	char key[KEY_SIZE];

	assert_locked(engine);
	if (node->state & NODE_SENDING || !node->row.key)
		return -ERESTART;
	int64_t asked_at = clock_now();

	text_copy(key, sizeof(key), node->row.key);
	begin_sending(node);
	engine_unlock(engine);
	int err = remote_head(engine->remote, &call, key, &object);

	engine_lock(engine);
	end_sending(engine, node);
	*problem = call.problem;
	if ((err && err != -ENOENT) || node->row.queue != QUEUE_DOUBT || !node->row.key)
		return err == -ENOENT ? 0 : err;
	bool absent = err == -ENOENT;
	bool unchanged =
	        absent ? !node->row.etag : node->row.etag && !strcmp(node->row.etag, object.etag);
	/* An object names its writer. An absence is ours if a deletion of ours is in doubt. */
	bool ours = absent ? node->row.flags & ROW_MAY_VANISH
	                   : is_own_node_id(engine, object.tags.writer);
	bool data_lost = is_linked(node) && content_needs_object(node);

	if (unchanged) {
		if (engine_time(engine) - node->row.since > DOUBT_LASTS)
			end_doubt(engine, node);
		return 0;
	}
	if (ours)
		log_warn("an earlier request for %s landed late, %s", key,
		         data_lost ? "over the only copy" : "and is put right");
	/*
	 * Accept what the bucket has if somebody else wrote it, or if it is all that is left of a
	 * `keep` file. An older version of a `cache` file must not come back, so that is removed
	 * below.
	 */
	if (!ours || (data_lost && node->class != CLASS_CACHE)) {
		end_doubt(engine, node);
		if (index_is_stale_marker(engine, key, asked_at))
			return 0;
		return index_apply(engine, &engine->background, key, absent ? NULL : &object,
		                   asked_at);
	}
	if (data_lost)
		node_remove(engine, node, true);
	else if (is_linked(node) && !node_is_uploaded(engine, node))
		return note_outdated(engine, node, absent ? NULL : &object);
	else
		node_upload_again(engine, node);
	return 0;
}
