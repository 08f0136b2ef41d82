/* A node's slots: taking them, reading them, and giving them back to the filesystem. */
#include "cache/node/private.h"

#include "cache/core/health.h"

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

int slot_take(struct engine *engine, const struct page *page, struct disk_drive *drive,
              uint32_t *slot)
{
	struct node *node = page->node;
	struct content *content = &node->content;
	struct slot_place place = {.drive = drive->number};
	uint32_t at = content->first_free_slot, size = footprint(page->length);
	bool small = node->row.size <= MAX_CELL;

	assert_locked(engine);
	while (at < content->slot_count && content->slots[at].length)
		at++;
	int err = slots_extend(content, at + 1);

	if (!err && small)
		err = cell_take(engine, drive->number, size, &place);
	if (err)
		return err;
	if (!small) {
		if (!node->row.store)
			node->row.store = engine->nodes->facts.next_id++;
		content->store_drives |= (uint64_t)1 << drive->number;
		drive_charge(engine, drive->number, size);
	}
	drive_take_turn(engine, drive, size);
	content->slots[at] = (struct slot){.place = place, .length = page->length, .references = 1};
	content->live_slots++;
	*slot = content->first_free_slot = at + 1;
	journal_note(engine, node);
	return 0;
}

static void set_free(struct content *content, uint32_t at)
{
	content->slots[at] = (struct slot){0};
	content->first_free_slot = (uint32_t)min_u64(content->first_free_slot, at);
}

void slot_put(struct engine *engine, struct node *node, uint32_t slot)
{
	struct content *content = &node->content;
	struct slot_place place = content->slots[slot - 1].place;

	assert_locked(engine);
	if (--content->slots[slot - 1].references)
		return;
	content->live_slots--;
	if (place.slab) {
		cell_put(engine, place);
		set_free(content, slot - 1);
	} else {
		content->dead_slots++;
	}
	if (node->row.store && !list_linked(&node->dead_slots_link)) {
		list_append(&engine->nodes->with_dead_slots, &node->dead_slots_link);
		timer_wake(engine, TIMER_RECLAIM_DISK, 10 * MILLISECOND);
	}
}

struct drive_request slot_request(const struct node *node, uint32_t slot, enum disk_op op)
{
	const struct slot *at = &node->content.slots[slot - 1];
	struct disk_request request = {op, disk_name_of(node), page_offset(slot - 1), at->length};

	if (at->place.slab) {
		request.name = (struct disk_name){.id = at->place.slab};
		request.offset = (uint64_t)at->place.cell * footprint(at->length);
	}
	return (struct drive_request){.drive = at->place.drive, .request = request};
}

int slot_read(struct engine *engine, const struct node *node, uint32_t slot, bool staged,
              void *buffer)
{
	struct drive_request read = slot_request(node, slot, DISK_READ);
	struct slot expected = node->content.slots[slot - 1];

	read.data = buffer;
	read.request.name.staged = staged;
	int err = drives_run(engine, &read, 1);

	engine_unlock(engine);
	bool corrupt = !err && page_hash(buffer, expected.length) != expected.hash;

	engine_lock(engine);
	engine->counters.disk_read_bytes += expected.length;
	engine->counters.disk_errors += err != 0;
	engine->counters.checksum_failures += corrupt;
	if (corrupt && drive_confirm_failure(engine, expected.place.drive))
		return -ENODEV;
	return corrupt || disk_error_is_damage(err) ? -EBADMSG : err;
}

size_t store_requests(const struct node *node, uint64_t drives, enum disk_op op,
                      struct drive_request *out)
{
	size_t count = 0;

	for (; drives; drives &= drives - 1)
		out[count++] =
		        (struct drive_request){.drive = (unsigned)__builtin_ctzll(drives),
		                               .request = {.op = op, .name = disk_name_of(node)}};
	return count;
}

int slots_free_orphans(struct engine *engine, struct node *node, uint64_t drives,
                       uint64_t file_length)
{
	struct content *content = &node->content;

	if (!node->row.store)
		return 0;
	int err = slots_extend(content, (uint32_t)max_u64(pages_in(file_length), 1));

	content->store_drives |= drives;
	for (uint32_t i = 0; !err && i < content->slot_count; i++) {
		if (content->slots[i].length)
			continue;
		/* The slot is taken and released, so that it is freed like any other. */
		content->slots[i] =
		        (struct slot){.length = DISK_BLOCK, .references = 1, .stray = true};
		content->live_slots++;
		drive_charge(engine, 0, DISK_BLOCK);
		slot_put(engine, node, i + 1);
	}
	return err;
}

void note_freed(struct engine *engine, int err)
{
	pthread_cond_broadcast(&engine->space_changed);
	/* Where holes cannot be punched, the slot can at least be reused. */
	if (!err || err == -EOPNOTSUPP)
		return;
	engine->nodes->leaked = true;
	if (err == -ENODEV)
		return;
	engine->counters.disk_errors++;
	log_warn("cannot free space in the disk folder: %s", strerror(-err));
}

/*
 * Removes the disk file, all of whose slots are dead. A save that comes meanwhile starts a file of
 * another name, so it cannot write to the one that is being removed. Waits.
 */
static void remove_store(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	struct drive_request removals[MAX_DRIVES];
	size_t count = store_requests(node, content->store_drives, DISK_REMOVE, removals);
	uint64_t bytes[MAX_DRIVES] = {0};

	for (uint32_t i = 0; i < content->slot_count; i++)
		bytes[content->slots[i].place.drive] += footprint(content->slots[i].length);
	content->slot_count = content->first_free_slot = content->dead_slots = 0;
	content->store_drives = node->row.store = 0;
	journal_note(engine, node);
	if (is_linked(node))
		node_changed(engine, node, CHANGED_ROW);
	note_freed(engine, drives_run(engine, removals, count));
	for (unsigned drive = 0; drive < MAX_DRIVES; drive++)
		if (bytes[drive])
			drive_refund(engine, drive, bytes[drive]);
}

/* Waits. */
static void punch_dead_slots(struct engine *engine, struct node *node)
{
	struct content *content = &node->content;
	struct drive_request punches[MAX_DRIVES];

	for (uint32_t i = 0; i < content->slot_count && content->dead_slots; i++) {
		struct slot slot = content->slots[i];

		if (!slot.length || slot.references)
			continue;
		size_t count = store_requests(
		        node, slot.stray ? content->store_drives : (uint64_t)1 << slot.place.drive,
		        DISK_PUNCH, punches);

		for (size_t at = 0; at < count; at++) {
			punches[at].request.offset = page_offset(i);
			punches[at].request.length = ENGINE_PAGE;
		}
		note_freed(engine, drives_run(engine, punches, count));
		drive_refund(engine, slot.place.drive, footprint(slot.length));
		set_free(content, i);
		content->dead_slots--;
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

int slots_collect(struct engine *engine)
{
	int err = commit_unless_offline(engine);

	if (!err && !list_empty(&engine->nodes->free_after_sync))
		err = commit_durably_unless_offline(engine);
	slots_free_dead(engine);
	while (engine->nodes->freeing_slots)
		engine_wait(engine, &engine->space_changed, &engine->background);
	return err;
}

int disk_collect(struct engine *engine)
{
	int err = slots_collect(engine);

	slabs_trim(engine, UINT64_MAX);
	return err;
}

bool disk_has_leaks(const struct engine *engine)
{
	return engine->nodes->leaked;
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
