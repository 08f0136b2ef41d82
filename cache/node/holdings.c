/* What one file counts in its account, live and as it is stored. accounts.h has the rules. */
#include "cache/node/private.h"

#define SUBTRACT UINT64_MAX

static uint32_t whole_blocks(uint32_t length)
{
	return (uint32_t)round_up(length, DISK_BLOCK);
}

uint32_t page_local_bytes(const struct page *page)
{
	return (uint32_t)max_u64(page->charge, page->slot ? whole_blocks(page->saved) : 0);
}

void page_recount(struct engine *engine, struct page *page)
{
	uint32_t bytes = page_local_bytes(page);

	if (bytes == page->counted)
		return;
	page->node->content.local_bytes += (uint64_t)bytes - page->counted;
	page->counted = bytes;
	/* A file that has no account yet gets one when it is entered or its changes are applied. */
	if (page->node->account)
		node_recount(engine, page->node);
}

/* The standing that follows from the row alone. */
static enum standing stored_standing(const struct engine *engine, const struct node *node)
{
	if (node_is_droppable(node))
		return STANDING_DROPPABLE;
	return engine->remote && node->class == CLASS_KEEP && !node->row.pin ? STANDING_PENDING
	                                                                     : STANDING_KEPT;
}

static enum standing live_standing(const struct engine *engine, const struct node *node)
{
	if (!is_linked(node))
		return STANDING_OPEN;
	enum standing standing = stored_standing(engine, node);

	if (standing == STANDING_PENDING && node->state & NODE_UPLOAD_BLOCKED)
		return STANDING_KEPT;
	return standing != STANDING_KEPT && node->writers ? STANDING_OPEN : standing;
}

/* Only the objects that remote-size may delete count towards it. */
static uint64_t remote_bytes(const struct node *node)
{
	return is_linked(node) && node->class == CLASS_CACHE && node->row.key &&
	                       !(node->row.flags & ROW_KEEP_OBJECT)
	               ? node->row.object_size
	               : 0;
}

/* The holding to store with a version of so many bytes. Fields that say nothing stay zero. */
static struct holding holding_to_store(const struct engine *engine, const struct node *node,
                                       uint64_t local_bytes)
{
	if (!node->account || !is_linked(node) || !accounts_of(engine)->stored)
		return (struct holding){0};
	struct holding holding = {
	        .local_bytes = local_bytes,
	        .remote_bytes = remote_bytes(node),
	        .standing = local_bytes ? stored_standing(engine, node) : 0,
	        .evictable = (local_bytes || node->content.local_bytes) &&
	                     node_is_droppable(node) && bound_of(node->account),
	};

	if (local_bytes || holding.remote_bytes || holding.evictable)
		holding.account = node->account->ino;
	return holding;
}

static uint64_t committed_bytes(const struct node *node)
{
	const struct version *version = node->content.committed;
	uint64_t bytes = 0;

	for (uint32_t i = 0; version && i < version->count; i++)
		bytes += whole_blocks(version->extents[i].length);
	return bytes;
}

/* Replaces the file's live holding. */
static void count(struct engine *engine, struct node *node, struct account *account,
                  struct holding holding)
{
	struct account *former = node->account;
	struct usage before = usage_of(&node->live), after = usage_of(&holding);

	node->live = holding;
	if (account == former) {
		usage_add(&after, &before, SUBTRACT);
		account_add(engine, account, &after, 1);
		return;
	}
	node->account = account ? account_hold(account) : NULL;
	account_add(engine, former, &before, SUBTRACT);
	account_add(engine, account, &after, 1);
	account_release(engine, former);
}

/* Whether the catalog's holding is out of date in more than the size of the version (M2). */
static bool needs_storing(const struct engine *engine, const struct node *node)
{
	const struct holding *stored = &node->stored;
	/* A file that had no account may have a version all the same. */
	uint64_t bytes = stored->account || !node->content.committed || !node->account
	                         ? stored->local_bytes
	                         : node->content.committed->count;
	struct holding due = holding_to_store(engine, node, bytes);

	return due.account != stored->account || due.remote_bytes != stored->remote_bytes ||
	       due.standing != stored->standing || due.evictable != stored->evictable;
}

void node_recount(struct engine *engine, struct node *node)
{
	if (!is_file(node) || (!accounts_of(engine)->by_ino.count && !node->stored.account))
		return;
	struct account *account = node->parent ? account_of(node->parent) : node->account;
	bool counts = is_linked(node) || node->handles > list_linked(&node->grace_link);

	count(engine, node, account,
	      (struct holding){.local_bytes = counts ? node->content.local_bytes : 0,
	                       .remote_bytes = remote_bytes(node),
	                       .standing = live_standing(engine, node)});
	if (!list_linked(&node->dirty_link) && needs_storing(engine, node))
		node_mark_dirty(engine, node);
}

void node_join_account(struct engine *engine, struct node *node, const struct node *dir)
{
	count(engine, node, account_of(dir), (struct holding){.standing = STANDING_OPEN});
}

struct holding node_store_holding(struct engine *engine, struct node *node)
{
	node_recount(engine, node);
	if (is_file(node))
		node->stored =
		        holding_to_store(engine, node, node->account ? committed_bytes(node) : 0);
	return node->stored;
}

void node_enter_account(struct engine *engine, struct node *node)
{
	struct account *account =
	        node->stored.account ? account_find(engine, node->stored.account) : NULL;

	/* The account's total has the stored holding already (M1). */
	if (account && is_file(node)) {
		node->account = account_hold(account);
		node->live = node->stored;
	}
	node_recount(engine, node);
}

void node_leave_account(struct engine *engine, struct node *node)
{
	struct account *account = node->account;

	if (!account)
		return;
	if (is_file(node))
		count(engine, node, account, node->stored);
	else
		account->dir = NULL;
	account_release(engine, account);
}
