/* One attempt to put a node's content at the key where it belongs, by an upload or a copy. */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/space/space.h"
#include "cache/upload/order.h"
#include "util/text.h"
#include "util/units.h"

/* An object cannot be sparse, so a file with more holes than this is not uploaded. */
#define MAX_HOLES GIB
#define PATCH_AFTER_FAILURES 4
/* From a copy in place, whose source is gone or replaced. */
#define OBJECT_REPLACED (-EIDRM)

/* One write of a node to a key. */
struct sending {
	struct node *node;
	struct node *target; /* holds `key` meanwhile: the node itself, or a tombstone */
	char key[KEY_SIZE];
	bool copy; /* the node's object is up to date, and only has to move or be retagged */
	struct frozen frozen; /* what is sent */
	struct remote_retagging retagging;
	struct remote_call call;
	struct remote_object object;
	uint64_t copied; /* of its bytes, by a patch */
};

/* Whether the dispatcher has found that a version which was complete by then may go (O1). */
static bool is_admitted(const struct engine *engine, const struct node *node, int64_t closed_at)
{
	return is_dir(node) || !node_is_ordered(node) ||
	       order_turn(engine, node, closed_at) <= node->turn.admitted;
}

/* Takes the complete version if it has had its turn, or else a spare one that has. Waits. */
static int choose_version(struct engine *engine, struct node *node, struct frozen *out)
{
	const struct frozen *spare = log_spare(node);

	if (spare && is_admitted(engine, node, spare->closed_at) &&
	    (is_half_written(node) ||
	     !is_admitted(engine, node, order_present_turn(engine, node)))) {
		*out = *spare;
		version_hold(out->version);
		return 0;
	}
	int err = log_freeze(engine, &engine->background, node, out);

	if (err == -ERESTART && (spare = log_spare(node))) {
		*out = *spare;
		version_hold(out->version);
		return 0;
	}
	/* An older version must not follow this one into the bucket. */
	if (!err)
		log_drop_spare(engine, node);
	/* A version that has to wait is kept, since each later one would have to wait anew. */
	if (!err && !is_admitted(engine, node, out->closed_at))
		log_keep_spare(engine, out);
	return err;
}

/* Holds the version to send (U4), which needs no object unless it is a patch (U2). Waits. */
static int freeze_version(struct engine *engine, struct sending *sending, struct problem *problem)
{
	struct node *node = sending->node;
	uint64_t filled = 0;
	int err = settle_patch(engine, node, problem);

	if (!err)
		err = node_is_patched(node) ? index_learn_attributes(engine, node, problem)
		                            : detach_from_object(engine, node, problem);
	/* A patch has no checksum, so for a small file it is the last resort. */
	if (err == -ENOSPC && node->row.etag && node->content.origin_limit && node->retry &&
	    node->retry->failures >= PATCH_AFTER_FAILURES)
		err = 0;
	if (err)
		return err;
	if (content_is_stranded(engine, node))
		return problem_set(problem, -EAGAIN,
		                   "part of it is only on a drive that has failed");
	err = choose_version(engine, node, &sending->frozen);
	if (err && err != -ERESTART)
		return problem_set(problem, err == -EIO ? -EAGAIN : err,
		                   "it cannot be staged on disk: %s", strerror(-err));
	const struct version *version = sending->frozen.version;

	if (!version || err)
		return err;
	/* A spare version may have outlived the object that it needs. */
	if (version->origin_limit && !node->row.etag) {
		log_drop_spare(engine, node);
		return -ERESTART;
	}
	filled = version->origin_limit;
	for (uint32_t i = 0; i < version->count; i++)
		filled += page_span(version->extents[i].index, version->size) -
		          page_span(version->extents[i].index, version->origin_limit);
	if (version->size - filled > MAX_HOLES)
		return problem_set(problem, -EFBIG,
		                   "it has %s of holes, so it stays local; give its "
		                   "directory class=local",
		                   units_size(version->size - filled).text);
	return 0;
}

/* Waits. */
static int send_request(struct engine *engine, struct sending *sending)
{
	struct node *node = sending->node;

	sending->retagging = retagging_for(engine, node);
	const struct remote_tags tags = {.writer = sending->retagging.writer,
	                                 .attributes = sending->retagging.attributes};

	if (sending->copy)
		return upload_copy(engine, node, sending->key, &sending->retagging, &sending->call,
		                   &sending->object);
	if (sending->frozen.version)
		return upload_version(engine, node, sending->frozen.version, sending->key, &tags,
		                      &sending->call, &sending->object, &sending->copied);
	/* A symlink's body is its target, and a directory's is its settings or nothing. */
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

/*
 * After an upload, the directories above it last as long as the bucket has keys under them. A
 * `cache` directory that is written to stays regardless: its objects expire as a matter of course,
 * and its users make it only once.
 */
static void imply_dirs(struct engine *engine, struct node *dir)
{
	for (; dir; dir = dir->parent) {
		dir_mark_if_restricted(engine, dir);
		if ((dir->class != CLASS_CACHE) == !!(dir->row.flags & ROW_IMPLIED))
			continue;
		dir->row.flags ^= ROW_IMPLIED;
		node_changed(engine, dir, CHANGED_ROW);
	}
}

/* After a successful write: gives the node its new key and object, and the tombstone the old. */
static int finish_write(struct engine *engine, struct sending *sending)
{
	struct node *node = sending->node;
	bool grew = node->row.etag && sending->object.size > node->row.object_size;

	renames_note_sent(engine, node, sending->key);
	order_note_sent(engine, &sending->frozen, sending->key);
	if (sending->target != node) {
		int64_t since = sending->target->row.since;
		struct version *durable = node->content.durable;
		bool mirrors_copy = sending->copy && durable && durable->mirrors_object;

		node_swap_keys(engine, node, sending->target);
		/* The copy can heal the durable version, even if the file has changed since. */
		if (mirrors_copy)
			durable->mirrors_object = true;
		order_pass_to_tombstone(engine, node, sending->target);
		/* If the node was removed meanwhile, it is now the tombstone of the new key. */
		if (!is_linked(node))
			queue_tombstone(engine, node, since);
		queue_tombstone(engine, sending->target, node->row.since);
	}
	int err = node_set_object(engine, node, &sending->object);
	bool from_memory = sending->frozen.version && sending->frozen.version->memory_id;

	if (!err && node->content.revision == sending->frozen.revision &&
	    !(from_memory && (node->writers || node->row.pin))) {
		node->row.flags |= ROW_SYNCED;
		if (from_memory)
			node_rely_on_object(engine, node);
		node->state |= is_file(node) ? NODE_PAGES_CHANGED : 0;
		/* The next patch can then copy what this one has sent. */
		if (sending->frozen.version && node->content.origin_limit)
			node->content.origin_limit = node->row.size;
	}
	if (is_dir(node))
		node->row.flags &= ~ROW_UNVERIFIED;
	note_attributes_sent(engine, node, &sending->retagging, &sending->object);
	node->uploaded_revision = sending->frozen.revision;
	node->uploaded_at = clock_wall();
	key_check_place(engine, node);
	log_note_sent(engine, &sending->frozen, grew && node->class == CLASS_KEEP);
	imply_dirs(engine, is_dir(node) ? node : node->parent);
	engine->counters.uploads++;
	engine->counters.uploaded_bytes +=
	        sending->copy ? 0 : sending->object.size - sending->copied;
	uploads_advance(engine);
	index_publish(engine, sending->key, &sending->object);
	return err;
}

/*
 * The copy failed because its source is gone (-ENOENT) or replaced (-ESTALE), or because the remote
 * cannot copy. The next attempt uploads the node instead, unless its data is lost. Waits.
 */
static int recover_from_copy(struct engine *engine, struct node *node, int err,
                             struct problem *problem)
{
	bool needs_object = is_file(node) ? content_needs_object(node) : !node->row.text;
	/* If so, the old key holds somebody else's object, which this rename must not delete. */
	bool replaced = err == -ESTALE && node->row.key && !(node->row.flags & ROW_IN_DOUBT);
	char key[KEY_SIZE];

	text_copy(key, sizeof(key), replaced ? node->row.key : "");
	if (err != -EOPNOTSUPP && needs_object) {
		index_object_lost(engine, node, err);
		if (is_linked(node) && is_synced(node))
			return problem_set(problem, -EAGAIN, "its object was deleted or replaced");
	} else {
		err = replaced ? detach_from_object(engine, node, problem)
		               : release_key(engine, node, problem);
		if (err)
			return err;
		if (replaced)
			node_set_key(engine, node, NULL, NULL);
	}
	if (replaced && index_fetch(engine, &engine->background, key))
		log_debug("the next listing will show what %s now holds", key);
	return -ERESTART;
}

/* The same for a copy in place, which was to change only attributes. Waits. */
static int recover_in_place(struct engine *engine, struct node *node, int err,
                            struct problem *problem)
{
	return err == -EOPNOTSUPP ? upload_instead_of_retagging(engine, node, problem)
	                          : OBJECT_REPLACED;
}

/* The next attempt sends the file if all of it is here, and otherwise reports the loss. Waits. */
static int recover_from_patch(struct engine *engine, struct node *node, int err,
                              struct problem *problem)
{
	index_object_lost(engine, node, err);
	return node->row.etag ? problem_set(problem, -EAGAIN, "its object has changed") : -ERESTART;
}

/* Commits the claim on the key, sends the write, and records its outcome. Waits. */
static int send_write(struct engine *engine, struct sending *sending, struct problem *problem)
{
	struct node *node = sending->node, *target = sending->target;
	uint32_t doubts = ROW_IN_DOUBT & ~target->row.flags;

	assert_rule(U1, target->row.key && node->state & NODE_SENDING);
	assert_rule(U2, target == node || (!is_linked(target) && !readers_need_object(target)));
	if (node->retry)
		node->retry->blocked_since = 0;
	node->turn.unsent_since = 0;
	if (target != node) {
		begin_sending(target);
		queue_tombstone(engine, target, node->row.since);
	}
	/* After a crash, the next run must know that this write may still land (U3). */
	target->row.flags |= doubts;
	node_changed(engine, target, CHANGED_ROW);
	/* After a power loss, the catalog must not point to an object that has been replaced. */
	int err = target->row.etag && node->class != CLASS_CACHE ? commit_durably(engine)
	                                                         : commit(engine);

	err = classify_commit_error(err, &sending->call.problem);
	/* A listing that overlaps either end of the write may show the old object. */
	index_mark_changed(engine, sending->key);
	if (!err && !sending->copy)
		err = extension_send(engine, node, target, &sending->call);
	if (!err)
		err = send_request(engine, sending);
	index_mark_changed(engine, sending->key);
	if (!sending->call.in_doubt)
		target->row.flags &= ~doubts;
	node_changed(engine, target, CHANGED_ROW);
	if (!err)
		err = target->row.key ? finish_write(engine, sending) : -ERESTART;
	else if (sending->copy && (err == -ENOENT || err == -ESTALE || err == -EOPNOTSUPP))
		err = target == node ? recover_in_place(engine, node, err, problem)
		                     : recover_from_copy(engine, node, err, problem);
	else if (sending->frozen.version && (err == -ENOENT || err == -ESTALE))
		err = recover_from_patch(engine, node, err, problem);
	else
		*problem = sending->call.problem;
	if (target != node)
		end_sending(engine, target);
	return err && sending->call.full ? -EDQUOT : err;
}

/*
 * Gives the key where the node belongs, or -ERESTART if it may not go now. Call in an atomic
 * section.
 */
static int key_to_send(struct engine *engine, const struct sending *sending, char key[KEY_SIZE],
                       struct problem *problem)
{
	const struct node *node = sending->node;

	if (!is_linked(node) || rename_before(engine, node) || section_will_repeat(engine) ||
	    !is_admitted(engine, node, sending->frozen.closed_at))
		return -ERESTART;
	int err = key_of(engine, node, key);

	return err ? problem_set(problem, -EILSEQ, "its path cannot be a key (%s); rename it",
	                         strerror(-err))
	           : 0;
}

/* Sets sending->key and its target. Waits, but not between the last check and a success. */
static int claim_place(struct engine *engine, struct sending *sending, struct problem *problem)
{
	struct node *node = sending->node;
	struct holder holder = {0};
	char key[KEY_SIZE];
	int err;

	atomically (engine)
		err = key_to_send(engine, sending, sending->key, problem);
	if (!err)
		err = clear_conflicts(engine, node, sending->key, problem);
	if (err)
		return err;
	/* The node may have been moved or removed during that wait. */
	atomically (engine) {
		err = key_to_send(engine, sending, key, problem);
		if (!err)
			err = strcmp(key, sending->key) ? -ERESTART
			                                : holder_find(engine, node, key, &holder);
	}
	return err ? err : claim_key(engine, node, key, holder, &sending->target, problem);
}

/* Uploads the node to the key where it belongs, or copies its object there. Waits. */
static int write_object(struct engine *engine, struct node *node, struct problem *problem)
{
	struct sending sending = {
	        .node = node,
	        .copy = is_synced(node) && (!is_dir(node) || !(node->row.flags & ROW_MOVED ||
	                                                       node_is_unsent(engine, node))),
	        .frozen = {.node = node,
	                   .revision = node->content.revision,
	                   .rewrites = node->content.complete.rewrites,
	                   .taken_at = engine_time(engine),
	                   .closed_at = order_closed_at(engine, node)},
	        .call.cancel = &engine->background.cancel,
	        /* A `cache` file may be lost, so it is not worth a fresh check of the remote. */
	        .call.check = node->class == CLASS_CACHE ? REMOTE_CHECK_RECENT : REMOTE_CHECK_ANEW,
	};
	int err = sending.copy ? 0 : freeze_version(engine, &sending, problem);

	if (!err)
		err = claim_place(engine, &sending, problem);
	if (!err)
		err = send_write(engine, &sending, problem);
	version_put(engine, node, sending.frozen.version);
	return err;
}

bool object_follows_name(const struct engine *engine, const struct node *node)
{
	if (node_is_uploaded(engine, node) || attributes_await_write(engine, node))
		return true;
	/* A marker that states no attributes is not needed where other keys imply its directory. */
	if (is_dir(node))
		return node->row.key && attributes_travel(node) &&
		       (node->row.flags & (ROW_ATTRIBUTES_CHECKED | ROW_ATTRIBUTES_ASSUMED)) !=
		               (ROW_ATTRIBUTES_CHECKED | ROW_ATTRIBUTES_ASSUMED);
	return is_synced(node);
}

int reconcile(struct engine *engine, struct node *node, struct problem *problem)
{
	int err = 0;

	if (node->state & NODE_SENDING)
		return -ERESTART;
	key_check_place(engine, node);
	bool moved = node->row.flags & ROW_MOVED;

	begin_sending(node);
	/* A node that has left the bucket, or was removed while open, only gives up its key. */
	if (node_is_unsent(engine, node) || attributes_await_write(engine, node) ||
	    (moved && object_follows_name(engine, node)))
		err = write_object(engine, node, problem);
	else if (moved || (!is_linked(node) && node->handles))
		err = release_key(engine, node, problem);
	end_sending(engine, node);
	return err == OBJECT_REPLACED ? follow_replaced_object(engine, node) : err;
}
