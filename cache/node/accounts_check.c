/* Working the accounts out again, from the nodes in memory and the rows, for the tests. */
#include "cache/node/private.h"

#include "cache/node/offline.h"

#include <inttypes.h>

#define SUBTRACT UINT64_MAX

/* Each part of a total is taken off a copy of it, which has to end up as zero. */
struct audit {
	struct engine *engine;
	struct problem *problem;
	struct remainder {
		const struct account *account;
		struct usage usage;
	} * remainders; /* sorted by inode number */
	size_t count;
};

static int compare_ino(const void *ino, const void *remainder)
{
	uint64_t a = *(const uint64_t *)ino,
	         b = ((const struct remainder *)remainder)->account->ino;

	return (a > b) - (a < b);
}

static int compare_remainders(const void *a, const void *b)
{
	return compare_ino(&((const struct remainder *)a)->account->ino, b);
}

static int take_off(const struct audit *audit, uint64_t account, struct usage usage)
{
	struct remainder *remainder =
	        bsearch(&account, audit->remainders, audit->count, sizeof(*remainder), compare_ino);

	if (remainder)
		usage_add(&remainder->usage, &usage, SUBTRACT);
	else if (memcmp(&usage, &(struct usage){0}, sizeof(usage)) != 0)
		return problem_set(audit->problem, -EUCLEAN,
		                   "account %" PRIu64 " holds bytes and is not in memory (M4)",
		                   account);
	return 0;
}

static int take_row_off(void *context, uint64_t ino, const struct file_usage *usage)
{
	const struct audit *audit = context;

	return node_in_memory(audit->engine, ino)
	               ? 0
	               : take_off(audit, usage->account, usage_of(usage));
}

static const char *check_file(const struct node *node)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < node->content.page_count; i++)
		bytes += page_local_bytes(node->content.pages[i]);
	if (bytes != node->content.local_bytes)
		return "has pages that were not counted";
	if (!is_linked(node))
		return node->live.local_bytes && !node->handles ? "is gone, and counts (M5)" : NULL;
	if (node->account && node->live.local_bytes != bytes)
		return "counts other bytes than it has";
	if (walk_is_due_at(node))
		return NULL;
	if (node->account != account_of(node->parent))
		return "is in the wrong account (M3)";
	if (node->account && !node->handles && !node->writers && !(node->state & NODE_SENDING) &&
	    (node->live.kind == USAGE_DROPPABLE) != node_is_droppable(node))
		return "has the wrong kind of usage";
	return NULL;
}

static int take_nodes_off(const struct audit *audit)
{
	list_each (link, &audit->engine->nodes->lists.all) {
		const struct node *node = CONTAINER_OF(link, struct node, link);
		const struct account *account = node->account;
		const char *broken = is_file(node) ? check_file(node) : NULL;

		if (is_dir(node) && account && node->parent && !walk_is_due_at(node) &&
		    account->parent != account_of(node->parent))
			broken = "has an account that is nested in the wrong one (M3)";
		if (broken)
			return problem_set(audit->problem, -EUCLEAN, "inode %" PRIu64 " (%s) %s",
			                   node->row.ino, node_display_path(node).text, broken);
		int err = is_file(node) && account
		                  ? take_off(audit, account->ino, usage_of(&node->live))
		                  : 0;

		if (err)
			return err;
	}
	return 0;
}

static int audit_totals(struct audit *audit)
{
	int err = take_nodes_off(audit);

	each_account (account, audit->engine)
		if (!err && account->parent)
			err = take_off(audit, account->parent->ino, account->total);
	/* The rows of nodes that are not in memory cannot change while the lock is held (N1). */
	blocking_allow();
	int read = err ? 0 : catalog_each_file_usage(audit->engine->catalog, take_row_off, audit);

	blocking_forbid();
	/* Tests damage the catalog and its drive on purpose, and the totals are then unknown. */
	if (err || read)
		return err ? err : audit->problem->text[0] ? read : 0;
	for (const struct remainder *at = audit->remainders; at < audit->remainders + audit->count;
	     at++)
		if (memcmp(&at->usage, &(struct usage){0}, sizeof(at->usage)) != 0)
			return problem_set(audit->problem, -EUCLEAN,
			                   "account %" PRIu64 " is not the sum of its parts (M1)",
			                   at->account->ino);
	return 0;
}

int accounts_check(struct engine *engine, struct problem *problem)
{
	struct audit audit = {.engine = engine, .problem = problem};

	assert_locked(engine);
	problem->text[0] = '\0';
	audit.remainders = calloc(accounts_of(engine)->by_ino.count + 1, sizeof(*audit.remainders));
	if (!audit.remainders)
		return problem_set(problem, -ENOMEM, "out of memory");
	each_account (account, engine)
		audit.remainders[audit.count++] = (struct remainder){account, account->total};
	qsort(audit.remainders, audit.count, sizeof(*audit.remainders), compare_remainders);
	int err = audit.count && !catalog_is_offline(engine) ? audit_totals(&audit)
	                                                     : take_nodes_off(&audit);

	free(audit.remainders);
	return err;
}
