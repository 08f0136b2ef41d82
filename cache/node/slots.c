/* The slots of a node's disk file: taking them, and giving them back to the filesystem. */
#include "cache/node/private.h"

int slots_extend(struct content *content, uint32_t count)
{
	if (count > content->slot_room) {
		uint32_t room = (uint32_t)max_u64(count, 2 * (uint64_t)content->slot_room);
		struct slot *slots = realloc(content->slots, room * sizeof(*slots));

		if (!slots)
			return -ENOMEM;
		content->slots = slots;
		content->slot_room = room;
	}
	while (content->slot_count < count)
		content->slots[content->slot_count++] = (struct slot){0};
	return 0;
}

int slot_take(struct engine *engine, struct node *node, uint32_t length, uint32_t *slot)
{
	struct content *content = &node->content;
	uint32_t at = content->first_free_slot;

	assert_locked(engine);
	while (at < content->slot_count && content->slots[at].length)
		at++;
	int err = slots_extend(content, at + 1);

	if (err)
		return err;
	if (!node->row.store)
		node->row.store = engine->nodes->facts.next_id++;
	content->slots[at] = (struct slot){.length = length, .references = 1};
	content->live_slots++;
	*slot = content->first_free_slot = at + 1;
	journal_note(engine, node);
	return 0;
}

void slot_put(struct engine *engine, struct node *node, uint32_t slot)
{
	struct content *content = &node->content;

	assert_locked(engine);
	if (--content->slots[slot - 1].references)
		return;
	content->live_slots--;
	content->dead_slots++;
	if (!list_linked(&node->dead_slots_link)) {
		list_append(&engine->nodes->with_dead_slots, &node->dead_slots_link);
		timer_wake(engine, TIMER_RECLAIM_DISK, 10 * MILLISECOND);
	}
}

int slots_free_orphans(struct engine *engine, struct node *node, uint64_t file_length)
{
	struct content *content = &node->content;
	int err = slots_extend(content, (uint32_t)max_u64(pages_in(file_length), 1));

	for (uint32_t i = 0; !err && i < content->slot_count; i++) {
		if (content->slots[i].length)
			continue;
		/* The slot is taken and released, so that it is freed like any other. */
		content->slots[i] = (struct slot){.length = DISK_BLOCK, .references = 1};
		content->live_slots++;
		engine->disk_budget.used += DISK_BLOCK;
		slot_put(engine, node, i + 1);
	}
	return err;
}

static void give_back(struct engine *engine, uint64_t bytes, int err)
{
	if (err) {
		engine->counters.disk_errors++;
		log_warn("cannot free space in the disk folder: %s", strerror(-err));
	}
	engine->disk_budget.used -= bytes;
	engine->disk_budget.measured_at = 0;
	pthread_cond_broadcast(&engine->space_changed);
}

/*
 * Removes the disk file, all of whose slots are dead. A save that comes meanwhile starts a file of
 * another name, so it cannot write to the one that is being removed. Waits.
 */
static void remove_store(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	struct disk_name name = disk_name_of(node);
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < content->slot_count; i++)
		bytes += footprint(content->slots[i].length);
	content->slot_count = content->first_free_slot = content->dead_slots = 0;
	node->row.store = 0;
	journal_note(engine, node);
	if (is_linked(node))
		node_changed(engine, node, CHANGED_ROW);
	engine_unlock(engine);
	int err = disk_remove(engine->disk, name);

	engine_lock(engine);
	give_back(engine, bytes, err);
}

/* Waits. */
static void punch_dead_slots(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	struct disk_name name = disk_name_of(node);

	for (uint32_t i = 0; i < content->slot_count && content->dead_slots; i++) {
		if (!content->slots[i].length || content->slots[i].references)
			continue;
		engine_unlock(engine);
		int err = disk_punch(engine->disk, name, page_offset(i), ENGINE_PAGE);

		engine_lock(engine);
		/* Where holes cannot be punched, the slot can at least be reused. */
		give_back(engine, footprint(content->slots[i].length),
		          err == -EOPNOTSUPP ? 0 : err);
		content->slots[i].length = 0;
		content->dead_slots--;
		content->first_free_slot = (uint32_t)min_u64(content->first_free_slot, i);
	}
}

void slots_free_dead(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;

	for (struct list *link;
	     !engine->abandoned && (link = list_shift(&nodes->with_dead_slots));) {
		struct node *node = CONTAINER_OF(link, struct node, dead_slots_link);
		struct content *content = &node->content;

		/* The thread that is at work on this node will find its new dead slots too. */
		if (node->state & NODE_FREEING_SLOTS)
			continue;
		node_hold(node)->state |= NODE_FREEING_SLOTS;
		nodes->freeing_slots++;
		while (content->dead_slots || (!content->live_slots && node->row.store)) {
			if (content->live_slots)
				punch_dead_slots(engine, node);
			else
				remove_store(engine, node);
		}
		nodes->freeing_slots--;
		node->state &= ~NODE_FREEING_SLOTS;
		node_release(node);
	}
}

int disk_collect(struct engine *engine)
{
	int err = commit(engine);

	if (!err && !list_empty(&engine->nodes->free_after_sync))
		err = commit_durably(engine);
	slots_free_dead(engine);
	while (engine->nodes->freeing_slots)
		engine_wait(engine, &engine->space_changed, &engine->background);
	return err;
}

bool disk_has_garbage(const struct engine *engine)
{
	const struct nodes *nodes = engine->nodes;

	return !list_empty(&nodes->free_after_commit) || !list_empty(&nodes->free_after_sync) ||
	       !list_empty(&nodes->with_dead_slots) || nodes->freeing_slots;
}

bool slots_are_dead(const struct engine *engine)
{
	return !list_empty(&engine->nodes->with_dead_slots);
}
