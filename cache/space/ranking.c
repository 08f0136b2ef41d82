/* Telling the two tiers' eviction policies what happens to files. */
#include "cache/space/private.h"

#include "cache/policy/policy.h"

bool space_note_use(struct engine *engine, const struct node *node, uint32_t thread, bool write)
{
	struct policy_use use = {node->by_name.hash, node->row.ino, node->row.size, thread, write};

	assert_locked(engine);
	policy_use(engine->space->memory_policy, &use);
	bool follows = policy_use(engine->space->disk_policy, &use);

	quota_note_use(engine, node, &use);
	if (write && node->class == CLASS_CACHE)
		fresh_add(engine, node);
	else
		fresh_note_read(engine, node);
	return follows;
}

/* Tells each policy that ranks the directory's files what the thread has done there. */
static void tell_policies(struct engine *engine, const struct node *dir, uint32_t thread,
                          void (*tell)(struct policy *policy, uint32_t thread))
{
	assert_locked(engine);
	tell(engine->space->memory_policy, thread);
	tell(engine->space->disk_policy, thread);
	each_bound (bound, account_of(dir))
		if (bound->policy)
			tell(bound->policy, thread);
}

void space_note_miss(struct engine *engine, const struct node *dir, uint32_t thread)
{
	tell_policies(engine, dir, thread, policy_miss);
}

void space_note_create(struct engine *engine, const struct node *dir, uint32_t thread)
{
	tell_policies(engine, dir, thread, policy_note_create);
}

void space_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash)
{
	assert_locked(engine);
	policy_rename(engine->space->memory_policy, old_hash, node->by_name.hash);
	policy_rename(engine->space->disk_policy, old_hash, node->by_name.hash);
	quota_note_rename(engine, node, old_hash);
	fresh_note_rename(engine, node);
}

void space_forget(struct engine *engine, const struct node *node)
{
	assert_locked(engine);
	policy_remove(engine->space->memory_policy, node->by_name.hash, node->row.ino);
	policy_remove(engine->space->disk_policy, node->by_name.hash, node->row.ino);
	quota_forget(node);
	fresh_remove(engine, node);
}

/* A file that could not be evicted when its turn came is offered again when a user leaves. */
static void offer_for_eviction(struct engine *engine, struct node *node)
{
	const struct content *content = &node->content;
	const struct row *row = &node->row;

	if (!is_file(node) || !is_linked(node) || content->busy || node->writers)
		return;
	if (content->resident && row->pin != TIER_MEMORY)
		policy_admit(engine->space->memory_policy, node->by_name.hash, row->ino, row->size,
		             false);
	if (content->live_slots && node_is_droppable(node))
		policy_admit(engine->space->disk_policy, node->by_name.hash, row->ino, row->size,
		             node->chosen_on_disk);
	node->chosen_on_disk = false;
}

void space_node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	if (changes & CHANGED_REMOVED)
		space_forget(engine, node);
	if (changes & CHANGED_LEFT_MEMORY && is_linked(node))
		policy_remove(engine->space->memory_policy, node->by_name.hash, node->row.ino);
	if (changes & CHANGED_USERS) {
		offer_for_eviction(engine, node);
		quota_offer(engine, node);
		disk_claim_check(engine, node);
	}
}
