/*
 * The kernel resolves a name and opens the file in separate requests, and a rename or an unlink may
 * come between the two. It retries after one ESTALE, but passes a second on to the program. So a
 * removed file stays readable for a grace period, as if it were open, which is what the program
 * would have got had it been a moment quicker.
 *
 * That is right only for a caller who resolved the name before the removal. The kernel drops the
 * names that it removes itself. It cannot know that libtierfs has replaced one, so a file that the
 * library is likely to replace is one whose name the kernel is not allowed to cache.
 */
#include "cache/node/private.h"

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

	/* A file whose bytes are only in the bucket would have to be downloaded to outlast its key.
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

	/* Checking an uncached name can also bring a FORGET, for a file that is still in use. */
	if (node && list_linked(&node->grace_link) && !(node->state & NODE_VANISHED))
		grace_end(engine, node);
	engine_unlock(engine);
}
