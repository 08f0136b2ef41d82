/*
 * Bringing one key of the bucket in line with the tree. Nothing is replayed: each attempt compares
 * where a node belongs with the key that it has, and takes the next safe step (U1, U2).
 */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"
#include "util/text.h"
#include "util/units.h"

#define MAX_HOLES GIB
#define DOUBT_LASTS (120 * SECOND)

struct sending {
	struct node *node, *target;
	char key[KEY_SIZE];
	struct version *version; /* of a file that is uploaded */
	bool copy;
	uint64_t revision;
	int64_t taken_at;
	struct remote_call call;
	struct remote_object object;
};

static int freeze_version(struct engine *engine, struct sending *sending, struct problem *problem)
{
	struct node *node = sending->node;
	uint64_t filled = 0;
	int err = detach_from_object(engine, node, problem);

	if (err)
		return err;
	sending->revision = node->content.revision;
	sending->taken_at = engine_time(engine);
	if (!is_file(node))
		return 0;
	if (is_half_written(node))
		return -ERESTART;
	err = write_back(engine, &engine->background, &node, 1);
	if (err)
		return problem_set(problem, err == -EIO ? -EAGAIN : err,
		                   "it cannot be staged on disk: %s", strerror(-err));
	struct version *version = node->content.durable;

	if (!version || version->origin_limit ||
	    (version->revision != sending->revision && !node->remote_fsyncs))
		return -ERESTART;
	for (uint32_t i = 0; i < version->count; i++)
		filled += page_span(version->extents[i].index, version->size);
	if (version->size - filled > MAX_HOLES)
		return problem_set(problem, -EINVAL,
		                   "it has %s of holes, so it stays local; give its "
		                   "directory class=local",
		                   units_size(version->size - filled).text);
	sending->version = version_hold(version);
	return 0;
}

static int transmit(struct engine *engine, struct sending *sending)
{
	struct node *node = sending->node;
	struct remote_tags tags = {.writer = stored_facts(engine)->node_id};

	if (sending->copy)
		return upload_copy(engine, node, sending->key, &sending->call, &sending->object);
	if (sending->version)
		return upload_version(engine, node, sending->version, sending->key, &sending->call,
		                      &sending->object);
	char *body = strdup(node->row.text ? node->row.text : "");

	if (!body)
		return -ENOMEM;
	engine_unlock(engine);
	int err = remote_put_bytes(engine->remote, &sending->call, sending->key, body, strlen(body),
	                           &tags, &sending->object);

	engine_lock(engine);
	free(body);
	return err;
}

static void announce_change(struct engine *engine, const char *key,
                            const struct remote_object *object)
{
	uploads_advance(engine, 1);
	index_publish(engine, key, object);
}

/*
 * These now last as long as the bucket has keys under them. But a `cache` directory that is written
 * to stays: its objects expire as a matter of course, and its users make it only once.
 */
static void imply_dirs(struct engine *engine, struct node *dir)
{
	for (; dir; dir = dir->parent) {
		if ((dir->class != CLASS_CACHE) == !!(dir->row.flags & ROW_IMPLIED))
			continue;
		dir->row.flags ^= ROW_IMPLIED;
		node_changed(engine, dir, CHANGED_ROW);
	}
}

/* The bucket has all that was closed by `taken_at`. What is still open is owed to nobody yet. */
static void note_caught_up(const struct engine *engine, struct node *node, int64_t taken_at)
{
	bool closed_since = node->delayed_at + engine->wall_offset > taken_at;

	node->row.since = taken_at;
	if (is_half_written(node) && !closed_since && !(node->row.flags & ROW_MOVED)) {
		node->row.queue = QUEUE_OPEN;
		node->row.since = 0;
	}
}

static int take_over(struct engine *engine, struct sending *sending)
{
	struct node *node = sending->node;

	if (sending->target != node) {
		int64_t since = sending->target->row.since;

		node_swap_keys(engine, node, sending->target);
		/* It was deleted meanwhile, and whoever waited for the key now waits for it. */
		if (!is_linked(node))
			inherit_wait(engine, node, since);
		inherit_wait(engine, sending->target, node->row.since);
	}
	int err = node_set_object(engine, node, &sending->object);

	if (!err && node->content.revision == sending->revision) {
		node->row.flags |= ROW_SYNCED;
		node->state |= is_file(node) ? NODE_PAGES_CHANGED : 0;
	}
	if (is_dir(node))
		node->row.flags &= ~ROW_UNVERIFIED;
	node->uploaded_revision = sending->revision;
	key_check_place(engine, node);
	if (node->row.since && is_linked(node))
		note_caught_up(engine, node, sending->taken_at);
	imply_dirs(engine, is_dir(node) ? node : node->parent);
	engine->counters.uploads++;
	engine->counters.uploaded_bytes += sending->copy ? 0 : sending->object.size;
	announce_change(engine, sending->key, &sending->object);
	return err;
}

/* A copy that cannot be made is replaced by an upload, or shows that the file is gone. */
static int copy_failed(struct engine *engine, struct node *node, int err, struct problem *problem)
{
	bool needs_object = is_file(node) ? content_needs_object(node) : !node->row.text;
	/* Then the old key holds somebody else's work, which is not this rename's to delete. */
	bool replaced = err == -ESTALE && node->row.key && !(node->row.flags & ROW_IN_DOUBT);
	char key[KEY_SIZE];

	text_copy(key, sizeof(key), replaced ? node->row.key : "");
	if (err != -EOPNOTSUPP && needs_object) {
		index_object_lost(engine, node, err);
		if (is_linked(node) && is_synced(node))
			return problem_set(problem, -EAGAIN, "its object was deleted or replaced");
	} else if ((err = replaced ? detach_from_object(engine, node, problem)
	                           : release_key(engine, node, problem))) {
		return err;
	} else if (replaced) {
		node_set_key(engine, node, NULL, NULL);
	}
	if (replaced && index_fetch(engine, &engine->background, key))
		log_debug("the next listing will show what %s now holds", key);
	return -ERESTART;
}

static int send(struct engine *engine, struct sending *sending, struct problem *problem)
{
	struct node *node = sending->node, *target = sending->target;
	bool doubted = target->row.flags & ROW_IN_DOUBT;

	if (node->retry)
		node->retry->blocked_since = 0;
	if (target != node) {
		begin_sending(target);
		inherit_wait(engine, target, node->row.since);
	}
	/* Should we die now, the next run knows that this key may change under it. */
	target->row.flags |= ROW_IN_DOUBT;
	node_changed(engine, target, CHANGED_ROW);
	/* After a power loss, the catalog must not point to an object that has been replaced. */
	int err = target->row.etag && node->class != CLASS_CACHE ? commit_durably(engine)
	                                                         : commit(engine);

	index_mark_changed(engine, sending->key);
	if (!err)
		err = transmit(engine, sending);
	index_mark_changed(engine, sending->key);
	if (!doubted && !sending->call.in_doubt)
		target->row.flags &= ~ROW_IN_DOUBT;
	node_changed(engine, target, CHANGED_ROW);
	if (!err)
		err = target->row.key ? take_over(engine, sending) : -ERESTART;
	else if (sending->copy && (err == -ENOENT || err == -ESTALE || err == -EOPNOTSUPP))
		err = copy_failed(engine, node, err, problem);
	else
		*problem = sending->call.problem;
	if (target != node)
		end_sending(engine, target);
	return err;
}

static int place(struct engine *engine, struct node *node, struct problem *problem)
{
	struct sending sending = {
	        .node = node,
	        .copy = is_synced(node) && !is_dir(node),
	        .revision = node->content.revision,
	        .taken_at = engine_time(engine),
	        .call.cancel = &engine->background.cancel,
	        /* A `cache` file may be lost, so it is not worth a second request. */
	        .call.check = node->class == CLASS_CACHE ? REMOTE_CHECK_RECENT : REMOTE_CHECK_ANEW,
	};
	int err = sending.copy ? 0 : freeze_version(engine, &sending, problem);

	/* From here to the commit in send(), the lock is let go only on the way to -ERESTART. */
	if (!err && !is_linked(node))
		err = -ERESTART;
	if (!err && (err = key_of(engine, node, sending.key)))
		err = problem_set(problem, -EINVAL, "its path cannot be a key (%s); rename it",
		                  strerror(-err));
	if (!err)
		err = claim_key(engine, node, sending.key, &sending.target, problem);
	if (!err)
		err = send(engine, &sending, problem);
	version_put(engine, node, sending.version);
	return err;
}

/* Whether its object goes along when it is renamed, rather than being deleted. */
static bool follows_name(const struct engine *engine, const struct node *node)
{
	return node_is_uploaded(engine, node) || (is_synced(node) && !is_dir(node));
}

int reconcile(struct engine *engine, struct node *node, struct problem *problem)
{
	int err = 0;

	if (node->state & NODE_SENDING)
		return -ERESTART;
	key_check_place(engine, node);
	bool moved = node->row.flags & ROW_MOVED;

	begin_sending(node);
	if (node_is_unsent(engine, node) || (moved && follows_name(engine, node)))
		err = place(engine, node, problem);
	else if (moved || (!is_linked(node) && node->handles))
		err = release_key(engine, node, problem);
	end_sending(engine, node);
	return err;
}

struct node *deletion_successor(struct engine *engine, const struct node *node)
{
	struct node *successor = node->row.key ? key_nearest_node(engine, node->row.key) : NULL;
	char key[KEY_SIZE];

	if (!successor)
		return NULL;
	bool overwrites =
	        (successor->row.queue == QUEUE_KEEP || successor->row.queue == QUEUE_CACHE) &&
	        follows_name(engine, successor) && !key_of(engine, successor, key) &&
	        !strcmp(key, node->row.key);

	return overwrites ? successor : NULL;
}

static void note_deleted(struct engine *engine, struct node *node)
{
	announce_change(engine, node->row.key, NULL);
	if (!(node->row.flags & ROW_IN_DOUBT)) {
		node_set_key(engine, node, NULL, NULL);
		return;
	}
	free(node->row.etag);
	node->row.etag = NULL;
	node->row.object_size = 0;
	node->row.flags &= ~ROW_SYNCED;
	node->row.queue = QUEUE_DOUBT;
	node->row.since = engine_time(engine);
	node_changed(engine, node, CHANGED_ROW);
}

void reconcile_deletions(struct engine *engine, struct node **nodes, size_t count, int *results,
                         struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	const char *keys[REMOTE_REMOVE_MAX];
	int outcomes[REMOTE_REMOVE_MAX];
	size_t chosen[REMOTE_REMOVE_MAX], taken = 0;
	uint8_t doubts[REMOTE_REMOVE_MAX];

	for (size_t i = 0; i < count; i++) {
		results[i] = -ERESTART;
		if (!nodes[i]->row.key || nodes[i]->state & NODE_SENDING ||
		    deletion_successor(engine, nodes[i]))
			continue;
		begin_sending(nodes[i]);
		index_mark_changed(engine, keys[taken] = nodes[i]->row.key);
		/* Should we die now, the next run knows that this key may be emptied under it. */
		doubts[taken] = nodes[i]->row.flags & ROW_DOUBTS;
		nodes[i]->row.flags |= ROW_DOUBTS;
		node_changed(engine, nodes[i], CHANGED_ROW);
		chosen[taken++] = i;
	}
	/* After a power loss, the catalog must not point to an object that is gone. */
	int err = taken ? commit_durably(engine) : 0;

	if (!err && taken) {
		engine_unlock(engine);
		if (remote_remove(engine->remote, &call, keys, taken, outcomes))
			*problem = call.problem;
		engine_lock(engine);
	}
	for (size_t i = 0; i < taken; i++) {
		struct node *node = nodes[chosen[i]];

		index_mark_changed(engine, node->row.key);
		index_note_deletion(engine, node->row.key);
		if (!call.in_doubt)
			node->row.flags = (node->row.flags & ~ROW_DOUBTS) | doubts[i];
		node_changed(engine, node, CHANGED_ROW);
		results[chosen[i]] = err ? err : outcomes[i];
		if (!results[chosen[i]])
			note_deleted(engine, node);
		end_sending(engine, node);
	}
}

static void end_doubt(struct engine *engine, struct node *node)
{
	if (is_linked(node))
		node->row.flags &= ~ROW_DOUBTS;
	else
		node_set_key(engine, node, NULL, NULL);
	node_changed(engine, node, CHANGED_ROW);
}

int reconcile_doubt(struct engine *engine, struct node *node, struct problem *problem)
{
	struct remote_call call = {.cancel = &engine->background.cancel};
	struct remote_object object;
	char key[KEY_SIZE];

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
	bool as_left =
	        err ? !node->row.etag : node->row.etag && !strcmp(node->row.etag, object.etag);
	bool ours = err ? node->row.flags & ROW_MAY_VANISH
	                : object.tags.writer == stored_facts(engine)->node_id;
	bool lost = is_linked(node) && content_needs_object(node);

	if (as_left) {
		if (engine_time(engine) - node->row.since > DOUBT_LASTS)
			end_doubt(engine, node);
		return 0;
	}
	if (ours)
		log_warn("an earlier request for %s landed late, %s", key,
		         lost ? "over the only copy" : "so it is sent again");
	/* An older `cache` version must not come back. An older `keep` one is all there is. */
	if (!ours || (lost && node->class != CLASS_CACHE)) {
		end_doubt(engine, node);
		if (index_is_stale_marker(engine, key, asked_at))
			return 0;
		return index_apply(engine, &engine->background, key, err ? NULL : &object,
		                   asked_at);
	}
	if (lost)
		node_remove(engine, node, true);
	else
		node_upload_again(engine, node);
	return 0;
}
