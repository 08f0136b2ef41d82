/* Beginning and ending the grace periods of removed files. */
#include "cache/node/private.h"

#include "cache/node/departed.h"
#include "cache/node/grace.h"

void grace_note_put(struct node *node, bool replaces)
{
	node->uncached_until = replaces ? INT64_MAX : clock_now() + GRACE_PERIOD;
}

bool grace_note_lookup(struct node *node)
{
	int64_t now = node->uncached_until ? clock_now() : 0;
	bool uncached = now < node->uncached_until;

	/* Only a file with a name can be looked up, so its grace period has not begun. */
	node->grace_until = uncached ? now + GRACE_PERIOD : 0;
	return uncached;
}

void grace_begin(struct engine *engine, struct node *node, const struct caller *remover)
{
	int64_t now = clock_now();

	/*
	 * A file with bytes only in the bucket would have to be downloaded to outlast its object.
	 * After a removal by the library, the kernel is owed a period only if it has just looked
	 * the file up.
	 */
	if (!is_file(node) || content_needs_object(node) ||
	    (!remover->is_kernel && now >= node->grace_until))
		return;
	node->grace_until = now + GRACE_PERIOD;
	node_hold(node)->handles++;
	list_append(&engine->nodes->lists.in_grace, &node->grace_link);
	timer_wake(engine, TIMER_RECLAIM_MEMORY, GRACE_PERIOD);
}

static void grace_end(struct engine *engine, struct node *node)
{
	list_remove(&node->grace_link);
	node->handles--;
	node_changed(engine, node, CHANGED_USERS);
	node_release(node);
}

int64_t grace_expire(struct engine *engine, int64_t now)
{
	assert_locked(engine);
	list_each (link, &engine->nodes->lists.in_grace) {
		struct node *node = CONTAINER_OF(link, struct node, grace_link);

		if (node->grace_until > now)
			return node->grace_until;
		grace_end(engine, node);
	}
	return 0;
}

void engine_forget(struct engine *engine, uint64_t ino)
{
	engine_lock(engine);
	struct node *node = node_in_memory(engine, ino);

	/* The kernel also forgets a file that the library replaced, while it may yet open it. */
	if (node && list_linked(&node->grace_link) && !(node->state & NODE_VANISHED))
		grace_end(engine, node);
	if (node)
		departure_end(engine, node);
	engine_unlock(engine);
}
