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

/* The kind of usage that follows from the row alone. */
static enum usage_kind stored_kind(const struct engine *engine, const struct node *node)
{
	if (node_is_droppable(node))
		return USAGE_DROPPABLE;
	return engine->remote && node->class == CLASS_KEEP && !node->row.pin ? USAGE_PENDING
	                                                                     : USAGE_KEPT;
}

static enum usage_kind live_kind(const struct engine *engine, const struct node *node)
{
	if (!is_linked(node))
		return USAGE_OPEN;
	enum usage_kind kind = stored_kind(engine, node);

	if (kind == USAGE_PENDING && node->state & NODE_UPLOAD_BLOCKED)
		return USAGE_KEPT;
	return kind != USAGE_KEPT && node->writers ? USAGE_OPEN : kind;
}

/* Only the objects that remote-size may delete count towards it. */
static uint64_t remote_bytes(const struct node *node)
{
	return is_linked(node) && node->class == CLASS_CACHE && node->row.key &&
	                       !(node->row.flags & ROW_KEEP_OBJECT)
	               ? node->row.object_size
	               : 0;
}

/* The usage to store with a version of so many bytes. Fields that say nothing stay zero. */
static struct file_usage usage_to_store(const struct engine *engine, const struct node *node,
                                        uint64_t local_bytes)
{
	if (!node->account || !is_linked(node) || !accounts_of(engine)->stored)
		return (struct file_usage){0};
	struct file_usage usage = {
	        .local_bytes = local_bytes,
	        .remote_bytes = remote_bytes(node),
	        .kind = local_bytes ? stored_kind(engine, node) : 0,
	        .evictable = (local_bytes || node->content.local_bytes) &&
	                     node_is_droppable(node) && bound_of(node->account),
	};

	if (local_bytes || usage.remote_bytes || usage.evictable)
		usage.account = node->account->ino;
	return usage;
}

static uint64_t committed_bytes(const struct node *node)
{
	const struct version *version = node->content.committed;
	uint64_t bytes = 0;

	for (uint32_t i = 0; version && i < version->count; i++)
		bytes += whole_blocks(version->extents[i].length);
	return bytes;
}

/* Replaces the file's live usage. */
static void count(struct engine *engine, struct node *node, struct account *account,
                  struct file_usage usage)
{
	struct account *former = node->account;
	struct usage before = usage_of(&node->live), after = usage_of(&usage);

	node->live = usage;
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

/* Whether the catalog's usage is out of date in more than the size of the version (M2). */
static bool needs_storing(const struct engine *engine, const struct node *node)
{
	const struct file_usage *stored = &node->stored;
	/* A file that had no account may have a version all the same. */
	uint64_t bytes = stored->account || !node->content.committed || !node->account
	                         ? stored->local_bytes
	                         : node->content.committed->count;
	struct file_usage due = usage_to_store(engine, node, bytes);

	return due.account != stored->account || due.remote_bytes != stored->remote_bytes ||
	       due.kind != stored->kind || due.evictable != stored->evictable;
}

void node_recount(struct engine *engine, struct node *node)
{
	if (!is_file(node) || (!accounts_of(engine)->by_ino.count && !node->stored.account))
		return;
	struct account *account = node->parent ? account_of(node->parent) : node->account;
	bool counts = is_linked(node) || node->handles > list_linked(&node->grace_link);

	count(engine, node, account,
	      (struct file_usage){.local_bytes = counts ? node->content.local_bytes : 0,
	                          .remote_bytes = remote_bytes(node),
	                          .kind = live_kind(engine, node)});
	if (!list_linked(&node->dirty_link) && needs_storing(engine, node))
		node_mark_dirty(engine, node);
}

void node_join_account(struct engine *engine, struct node *node, const struct node *dir)
{
	count(engine, node, account_of(dir), (struct file_usage){.kind = USAGE_OPEN});
}

struct file_usage node_store_usage(struct engine *engine, struct node *node)
{
	node_recount(engine, node);
	if (is_file(node))
		node->stored =
		        usage_to_store(engine, node, node->account ? committed_bytes(node) : 0);
	return node->stored;
}

void node_enter_account(struct engine *engine, struct node *node)
{
	struct account *account =
	        node->stored.account ? account_find(engine, node->stored.account) : NULL;

	/* The account's total has the stored usage already (M1). */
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
