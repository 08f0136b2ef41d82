/*
 * Passing keys from one node to another, without losing an object that is needed (U1, U2).
 *
 * A key that no name wants is held by a tombstone until it is deleted. A key that a node is about
 * to move to gets a tombstone first, and the two swap keys once the write is done. So both keys are
 * in the catalog throughout, and the tombstone ends up deleting the old one.
 */
#include "cache/upload/private.h"

#include "cache/data/data.h"
#include "cache/index/index.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"
#include "cache/upload/order.h"
#include "util/text.h"

/* Nodes that have waited this long for each other's keys, as after a swap, are in a cycle. */
#define CYCLE_AFTER SECOND
#define MAX_CHAIN 64

int classify_commit_error(int err, struct problem *problem)
{
	return err == -EIO ? problem_set(problem, -EAGAIN, "the catalog cannot record it") : err;
}

void begin_sending(struct node *node)
{
	assert_rule(U1, !(node->state & NODE_SENDING));
	node_hold(node)->state |= NODE_SENDING;
}

void end_sending(struct engine *engine, struct node *node)
{
	assert_rule(U1, node->state & NODE_SENDING);
	node->state &= ~NODE_SENDING;
	node_changed(engine, node, CHANGED_USERS);
	node_release(node);
}

void queue_tombstone(struct engine *engine, struct node *tombstone, int64_t since)
{
	/* node_queue() takes a tombstone in QUEUE_DOUBT without an ETag for already deleted. */
	if (tombstone->row.queue == QUEUE_DOUBT)
		tombstone->row.queue = QUEUE_NONE;
	node_refresh(engine, tombstone);
	if (since && tombstone->row.since > since)
		tombstone->row.since = since;
	tombstone->upload_due = 0;
	node_changed(engine, tombstone, CHANGED_ROW);
	if (tombstone->row.etag)
		uploads_expedite(engine, 0);
}

/* The durable version may need the object even when the live content no longer does. */
static bool depends_on_object(const struct node *node)
{
	const struct version *durable = node->content.durable;

	return node->content.origin_limit || (durable && durable->origin_limit);
}

/*
 * Slots that were filled from the object and never synced rely on it to heal them. A changed file
 * replaces that version before an upload, but if it has moved, it may lose its key sooner.
 */
static bool has_unsynced_download(const struct node *node)
{
	const struct version *durable = node->content.durable;

	return durable && version_has_slots(durable) && !durable->slots_synced &&
	       (is_synced(node) || (node->row.flags & ROW_MOVED && durable->mirrors_object));
}

/* A symlink that was only listed has its target in its object. -ERESTART if that is gone. Waits. */
static int fetch_target(struct engine *engine, struct node *node)
{
	int err = S_ISLNK(node->row.mode) && !node->row.text && is_linked(node)
	                  ? symlink_fetch(engine, &engine->background, node)
	                  : 0;

	if (err != -ENOENT)
		return err;
	index_object_lost(engine, node, err);
	return is_linked(node) ? -EAGAIN : -ERESTART;
}

int detach_from_object(struct engine *engine, struct node *node, struct problem *problem)
{
	int err = index_learn_attributes(engine, node, problem);

	if (err)
		return err;
	if (!is_file(node))
		return fetch_target(engine, node);
	if (!depends_on_object(node) && !has_unsynced_download(node))
		return 0;
	/* A power loss may have damaged such slots, so check them while they can be healed. */
	node->content.sync_in_doubt |= has_unsynced_download(node);
	do {
		err = content_materialize(engine, &engine->background, node);
		node_mark_unsaved(engine, node);
		if (!err)
			err = write_back(engine, &engine->background, &node, 1);
	} while (!err && depends_on_object(node));
	/* A removed file was wanted only by its readers. If they have left, no error matters. */
	if (!is_linked(node) && !node->handles)
		return 0;
	if (err == -ESTALE)
		return problem_set(problem, -EIO,
		                   "part of it was only in an object that has since been "
		                   "replaced or deleted; write the file again, or remove it");
	if (err == -ENOSPC)
		return problem_set(problem, err, "%s; %s",
		                   "it has to be downloaded first, and the disk tier cannot spare "
		                   "the room",
		                   is_linked(node) ? "raise --disk-size"
		                                   : "close it where it is still open");
	/* A failed download may succeed later, so it must not block the upload as -EIO would. */
	return err ? problem_set(problem, err == -EIO ? -EAGAIN : err,
	                         "it has to be downloaded first: %s", strerror(-err))
	           : classify_commit_error(commit_durably(engine), problem);
}

int release_key(struct engine *engine, struct node *node, struct problem *problem)
{
	struct node *tombstone;
	int err = detach_from_object(engine, node, problem);

	/* Without an ETag the object is already lost, so keeping the key would save nothing. */
	if (err == -EIO && !node->row.etag)
		err = 0;
	if (err || !node->row.key)
		return err;
	err = node_new(engine, S_IFREG, &tombstone);
	if (err)
		return err;
	node_swap_keys(engine, node, tombstone);
	if (!is_linked(node))
		order_pass_to_tombstone(engine, node, tombstone);
	/* No other key implies an empty directory, so it needs a new marker. */
	if (is_dir(node) && !node->row.children)
		node->row.flags &= ~ROW_IMPLIED;
	if (is_dir(node) && !(node->row.flags & ROW_ATTRIBUTES_ASSUMED))
		attributes_mark_unsent(node, REMOTE_ALL_ATTRIBUTES);
	queue_tombstone(engine, tombstone, node->row.since);
	return 0;
}

static bool is_long_blocked(const struct node *node)
{
	const struct retry_state *retry = node->retry;

	return retry && retry->blocked_since && clock_now() - retry->blocked_since > CYCLE_AFTER;
}

/* Whether O1 could make the holder wait for the node. */
static bool may_wait_for(const struct node *holder, const struct node *node)
{
	return node_is_pending(holder) && node_is_ordered(holder) &&
	       node->row.size > 2 * holder->row.size;
}

/*
 * Follows who waits for whose key, starting at the holder of the key that `node` wants. False if
 * the chain ends in a node that can move, since it will then clear itself.
 */
static bool is_in_cycle(struct engine *engine, const struct node *node, struct node *holder)
{
	char key[KEY_SIZE];

	for (int hops = 0; hops < MAX_CHAIN && holder != node; hops++) {
		/* One that waits for a larger file may be waiting for this very one (O3). */
		if (holder->row.size < node->row.size && holder->turn.held_by)
			return true;
		/*
		 * held_by is lost when a node leaves memory, and does not show a wait for a rename.
		 * So after a long wait, any holder that could be waiting in either way counts.
		 */
		if (is_long_blocked(node) &&
		    (may_wait_for(holder, node) || rename_before(engine, holder)))
			return true;
		if (holder->state & NODE_SENDING || !is_long_blocked(holder))
			return false;
		/*
		 * If no object is at the key that it wants, it waits for one above or below (U5).
		 * That chain is not followed, and counts as a cycle.
		 */
		if (key_of(engine, holder, key) || node_with_key(engine, key, &holder) ||
		    !holder->row.etag)
			break;
		if (!is_linked(holder))
			return false;
	}
	return true;
}

/* Whether the holder will copy its object to its own key unaided, which spares a download. */
static bool will_move_away(struct engine *engine, const struct node *node, struct node *holder)
{
	bool patches = node_is_patched(holder) && node_is_uploaded(engine, holder) &&
	               !is_half_written(holder);

	return is_linked(holder) && (is_synced(holder) || patches) && !is_dir(holder) &&
	       !(holder->state & NODE_UPLOAD_BLOCKED) && !is_in_cycle(engine, node, holder);
}

int holder_find(struct engine *engine, const struct node *node, const char *key, struct holder *out)
{
	struct node *holder;
	int err = node_with_key(engine, key, &holder);

	*out = (struct holder){.node = err ? NULL : holder};
	if (err || holder == node)
		return err == -ENOENT ? 0 : err;
	key_check_place(engine, holder);
	node_refresh(engine, holder);
	out->busy = holder->state & NODE_SENDING || will_move_away(engine, node, holder);
	return 0;
}

/*
 * Frees a key that is in the way of `node`. Returns 0, without waiting, if its holder is a
 * tombstone that no reader needs. Otherwise it is -EBUSY while the holder is about to move, or
 * -ERESTART once the key has been passed to such a tombstone. Waits.
 */
static int displace_holder(struct engine *engine, struct node *node, struct holder found,
                           struct problem *problem)
{
	struct node *holder = found.node;

	if (found.busy)
		return problem_set(problem, -EBUSY, "its key is still that of %s",
		                   node_display_path(holder).text);
	if (!is_linked(holder) && !readers_need_object(holder))
		return 0;
	if (holder != node)
		begin_sending(holder);
	int err = release_key(engine, holder, problem);

	if (holder != node)
		end_sending(engine, holder);
	return err ? err : -ERESTART;
}

/* Returns 0 if the key has no object. Otherwise it gets the object deleted, and fails. Waits. */
static int clear_key(struct engine *engine, struct node *node, const char *key,
                     struct problem *problem)
{
	struct holder found;
	int err;

	atomically (engine)
		err = holder_find(engine, node, key, &found);
	struct node *holder = found.node;

	if (!holder)
		return err;
	/* This key has been deleted, and is only being watched. */
	if (!is_linked(holder) && holder->row.queue == QUEUE_DOUBT)
		return 0;
	err = displace_holder(engine, node, found, problem);
	if (err)
		return err;
	/* This deletion cannot wait for the upload that waits for it (O3). */
	holder->row.flags &= ~ROW_ORDERED;
	node_changed(engine, holder, CHANGED_ROW);
	holder->upload_due = 0;
	uploads_expedite(engine, 0);
	return problem_set(problem, -EBUSY, "%s has to be deleted first", holder->row.key);
}

static int copy_key(void *next, uint64_t ino, uint32_t mode, const char *key)
{
	(void)ino, (void)mode;
	text_copy(next, KEY_SIZE, key);
	return 0;
}

int next_written_key(struct engine *engine, char *key)
{
	char after[KEY_SIZE];

	text_copy(after, sizeof(after), key);
	key[0] = '\0';
	return rows_each_after(engine, 0, after, 1, copy_key, key);
}

/* Calls clear_key() for each key with the prefix. Waits. */
static int clear_keys_under(struct engine *engine, struct node *node, const char *prefix,
                            struct problem *problem)
{
	char key[KEY_SIZE];
	int err = 0;

	text_copy(key, sizeof(key), prefix);
	while (!err && text_starts_with(key, prefix)) {
		err = clear_key(engine, node, key, problem);
		if (!err)
			err = next_written_key(engine, key);
	}
	return err;
}

int clear_conflicts(struct engine *engine, struct node *node, const char *key,
                    struct problem *problem)
{
	char other[KEY_SIZE];
	int err = 0;

	for (const char *slash = strchr(key, '/'); !err && slash; slash = strchr(slash + 1, '/')) {
		text_copy_part(other, sizeof(other), key, (size_t)(slash - key));
		err = clear_key(engine, node, other, problem);
	}
	if (err || !is_file(node) || !text_format(other, sizeof(other), "%s/", key))
		return err;
	return clear_keys_under(engine, node, other, problem);
}

int claim_key(struct engine *engine, struct node *node, const char *key, struct holder holder,
              struct node **target, struct problem *problem)
{
	*target = holder.node;
	if (holder.node)
		return holder.node == node ? 0 : displace_holder(engine, node, holder, problem);
	char *copy = strdup(key);

	if (!copy || node_new(engine, S_IFREG, target)) {
		free(copy);
		return -ENOMEM;
	}
	node_set_key(engine, *target, copy, NULL);
	return 0;
}
