/* Choosing and evicting the files of one bound. quotas.h has the rules. */
#include "cache/space/private.h"

#include "cache/node/offline.h"
#include "cache/node/walk.h"
#include "cache/policy/policy.h"

/* The most files that one call of bound_evict() looks at, and that it does in one hold (L5). */
#define BATCH 1024
#define SLICE 128
/* A scan passes so many files that the policy knows, and then lets the policy choose one. */
#define MAX_PASSED 64
/* A policy has an entry for each so many bytes of its bound, within these limits. */
#define BYTES_PER_ENTRY (32 * KIB)
#define MIN_ENTRIES 4096
#define MAX_ENTRIES (1 << 18)
/* Once the policies have so many together, further bounds evict by last use alone. */
#define ALL_ENTRIES (1 << 23)
/* A drive that hangs must not hold a writer up. */
#define COMMIT_TIMEOUT SECOND
/* How long an eviction waits for the memory of a file that is open. */
#define DROP_TIMEOUT (100 * MILLISECOND)

/* NULL if the bound has to do without. One that has grown out of its policy gets a new one. */
static struct policy *policy_of(struct engine *engine, struct account *bound)
{
	struct accounts *accounts = accounts_of(engine);
	uint64_t entries =
	        min_u64(max_u64(bound->max_size / BYTES_PER_ENTRY, MIN_ENTRIES), MAX_ENTRIES);
	uint64_t all = accounts->policy_entries - bound->policy_entries + entries;
	struct policy *policy;

	if (entries <= 2 * (uint64_t)bound->policy_entries || all > ALL_ENTRIES ||
	    policy_create((uint32_t)entries, &policy))
		return bound->policy;
	if (bound->policy)
		account_rescan(bound, engine_time(engine));
	policy_destroy(bound->policy);
	bound->policy = policy;
	bound->policy_entries = (uint32_t)entries;
	accounts->policy_entries = all;
	return policy;
}

void quota_note_use(struct engine *engine, const struct node *node, const struct policy_use *use)
{
	/* A file that is yet to be uploaded is ranked too, since it can go after that. */
	if (node->class == CLASS_LOCAL)
		return;
	each_bound (bound, account_of(node->parent))
		if (policy_of(engine, bound))
			policy_use(bound->policy, use);
}

void quota_admit(struct engine *engine, const struct node *node)
{
	each_bound (bound, node->parent ? account_of(node->parent) : NULL)
		if (policy_of(engine, bound))
			policy_admit(bound->policy, node->by_name.hash, node->row.ino,
			             node->row.size, false);
}

void quota_note_rename(struct engine *engine, const struct node *node, uint64_t old_hash)
{
	if (!is_file(node) || !accounts_of(engine)->bounds)
		return;
	/* The file is still in the account that it has come from. */
	each_bound (bound, node->account)
		if (bound->policy && !(bound->dir && node_is_under(node, bound->dir)))
			policy_remove(bound->policy, old_hash, node->row.ino);
	each_bound (bound, account_of(node->parent))
		if (bound->policy)
			policy_rename(bound->policy, old_hash, node->by_name.hash);
	if (node->content.local_bytes && node->class != CLASS_LOCAL)
		quota_admit(engine, node);
}

void quota_forget(const struct node *node)
{
	each_bound (bound, is_file(node) ? node->account : NULL)
		if (bound->policy)
			policy_remove(bound->policy, node->by_name.hash, node->row.ino);
}

void quota_offer(struct engine *engine, struct node *node)
{
	if (!is_file(node) || !bound_of(node->account))
		return;
	/* A writer may be waiting for this file. */
	pthread_cond_broadcast(&engine->space_changed);
	if (!node->passed_over || !node_may_drop(node))
		return;
	node->passed_over = false;
	quota_admit(engine, node);
	each_bound (bound, node->account)
		if (account_local_bytes(bound) > bound->max_size)
			account_needs_room(engine, bound);
}

/* Of the accounts in the bound that have a scan, the one that has got least far. May be NULL. */
static struct account *earliest_scan(struct account *bound)
{
	struct account *earliest = NULL;

	for (struct account *at = bound; at; at = account_next_within(bound, at, at->scan.below))
		if (at->scan.end &&
		    (!earliest || at->scan.cursor.time < earliest->scan.cursor.time))
			earliest = at;
	bound->scan.below = earliest != NULL;
	return earliest;
}

static bool is_within(const struct account *account, const struct account *bound)
{
	while (account && account != bound)
		account = account->parent;
	return account;
}

/* Moves the held account's cursor to its next file. Waits. */
static void peek(struct engine *engine, struct account *account)
{
	struct account_scan *scan = &account->scan;
	struct position from = scan->cursor, found = from;
	int err = rows_next_evictable(engine, account->ino, &found);

	/* Another thread may have moved the cursor on, or back to the start. */
	if (!scan->peeked && scan->cursor.ino == from.ino && scan->cursor.time == from.time) {
		scan->cursor = found;
		scan->peeked = true;
		if (err || found.time > scan->end)
			scan->end = 0;
	}
}

/* Peeks from `at` on in one pass, since earliest_scan() makes a pass for each answer. Waits. */
static void peek_all(struct engine *engine, struct account *bound, struct account *at)
{
	for (account_hold(at); at;) {
		struct account *next = NULL;

		if (at->scan.end && !at->scan.peeked)
			peek(engine, at);
		if (!engine->halting && is_within(at, bound))
			next = account_next_within(bound, at, at->scan.below);
		if (next)
			account_hold(next);
		account_release(engine, at);
		at = next;
	}
}

/* The scans are merged, so that the files of nested accounts come in order too. Waits. */
static uint64_t next_scanned(struct engine *engine, struct account *bound)
{
	for (struct account *account; !engine->halting && (account = earliest_scan(bound));) {
		if (account->scan.peeked) {
			account->scan.peeked = false;
			return account->scan.cursor.ino;
		}
		peek_all(engine, bound, account);
	}
	return 0;
}

static bool is_being_dropped(const struct node *node)
{
	for (uint32_t i = 0; i < node->content.page_count; i++)
		if (node->content.pages[i]->flags & PAGE_EVICTING)
			return true;
	return false;
}

void node_give_up_copies(struct engine *engine, struct node *node)
{
	uint64_t before = node->content.local_bytes;
	int64_t deadline = clock_now() + DROP_TIMEOUT;

	assert_rule(Q3, node_may_drop(node));
	node_drop(engine, node_hold(node));
	if (is_linked(node) && !node->handles && !node->content.busy)
		content_forget_local(engine, node);
	else if (is_linked(node))
		node_evict_unsaved(engine, node);
	engine->counters.quota_evictions += node->content.local_bytes < before;
	/* Until the pages have gone they count, and other files would be evicted in their place. */
	while (is_being_dropped(node) && clock_now() < deadline && !engine->halting)
		engine_wait_until(engine, &engine->space_changed, deadline);
	if (is_linked(node) && node->content.local_bytes)
		node->passed_over = true;
	else
		quota_forget(node);
	node_release(node);
}

/* One call of bound_evict(). */
struct eviction {
	struct engine *engine;
	struct account *bound;
	uint64_t bytes;
	const struct node *own;
	size_t looked_at;
	size_t passed; /* by the scans, since a file was last evicted */
	uint64_t freed;
	uint64_t may_spare; /* how many more bytes of fresh files */
	struct spared_file {
		uint64_t name, ino, size;
	} spared[MAX_FRESH];
	size_t spared_count;
};

static bool is_done(const struct eviction *eviction)
{
	const struct account *bound = eviction->bound;

	return !bound->max_size || eviction->engine->halting ||
	       account_local_bytes(bound) + eviction->bytes <= bound->max_size;
}

/*
 * A policy may rank a file that has just been written lowest, as the tail of a chain. It stays if
 * its rename is due, and otherwise as long as that takes little from the rest (S8).
 */
static bool spare_if_fresh(struct eviction *eviction, const struct node *node)
{
	enum freshness freshness = fresh_state(eviction->engine, node);
	uint64_t bytes = node->content.local_bytes;

	if (freshness == NOT_FRESH || (freshness == FRESH && bytes > eviction->may_spare))
		return false;
	eviction->may_spare = excess(eviction->may_spare, bytes);
	if (eviction->spared_count < COUNT_OF(eviction->spared))
		eviction->spared[eviction->spared_count++] =
		        (struct spared_file){node->by_name.hash, node->row.ino, node->row.size};
	return true;
}

/* Waits. */
static void try_file(struct eviction *eviction, uint64_t ino, bool scanned)
{
	struct engine *engine = eviction->engine;
	struct account *bound = eviction->bound;
	struct node *node;

	if (catalog_is_offline(engine) && !node_in_memory(engine, ino))
		return;
	if (node_get(engine, ino, &node) || !is_file(node))
		return;
	/* A directory above may have been changed or moved a moment ago. */
	node_refresh(engine, node);
	uint64_t before = node->content.local_bytes;

	if (!is_linked(node) || !before || !is_within(node->account, bound))
		return;
	if (scanned && bound->policy && policy_holds(bound->policy, node->by_name.hash)) {
		eviction->passed++;
	} else if (node == eviction->own || !node_may_drop(node)) {
		node->passed_over = true;
	} else if (is_done(eviction)) {
		/* Another thread has made the room during the lookup. */
		quota_admit(engine, node);
	} else if (!spare_if_fresh(eviction, node)) {
		eviction->passed = 0;
		node_give_up_copies(engine, node_hold(node));
		eviction->freed +=
		        is_linked(node) ? excess(before, node->content.local_bytes) : before;
		node_release(node);
	}
}

/* Gives the next file to try, or 0. No writer waits for a scan of all the files. Waits. */
static uint64_t next_file(struct eviction *eviction, bool *scanned)
{
	struct account *bound = eviction->bound;
	uint64_t ino = 0;

	if (eviction->passed >= MAX_PASSED && bound->policy)
		ino = policy_evict(bound->policy);
	*scanned = !ino && (ino = next_scanned(eviction->engine, bound));
	return ino || !bound->policy ? ino : policy_evict(bound->policy);
}

/* Ends when there is room, when the batch is full, or when no file is left. Waits. */
static void evict_files(struct eviction *eviction)
{
	struct engine *engine = eviction->engine;
	struct account *bound = eviction->bound;

	for (; !is_done(eviction) && eviction->looked_at < BATCH; eviction->looked_at++) {
		bool scanned;
		uint64_t ino = next_file(eviction, &scanned);

		if (!ino)
			break;
		try_file(eviction, ino, scanned);
		if (eviction->looked_at % SLICE == SLICE - 1)
			engine_pause(engine);
	}
	for (size_t i = 0; bound->policy && i < eviction->spared_count; i++)
		policy_admit(bound->policy, eviction->spared[i].name, eviction->spared[i].ino,
		             eviction->spared[i].size, true);
	eviction->spared_count = 0;
}

bool bound_evict(struct engine *engine, struct account *bound, uint64_t bytes,
                 const struct node *own, bool insist)
{
	struct eviction eviction = {.engine = engine,
	                            .bound = bound,
	                            .bytes = bytes,
	                            .own = own,
	                            .may_spare = bound->max_size / 8};

	assert_locked(engine);
	if (!bound->scan.below && (!bound->policy || policy_overflowed(bound->policy)))
		account_rescan(bound, engine_time(engine));
	/* The scans read the catalog, which has to have what a walk has changed. */
	if (insist && !own && bound->scan.below)
		commit_by(engine, clock_now() + COMMIT_TIMEOUT);
	evict_files(&eviction);
	/* The catalog has every file that can go, also those that were in use when they came up. */
	bool again = insist && !bound->insisting && !is_done(&eviction) &&
	             eviction.looked_at < BATCH && bound->total.local_bytes[USAGE_DROPPABLE];

	if (again) {
		commit_by(engine, clock_now() + COMMIT_TIMEOUT);
		account_rescan(bound, INT64_MAX);
		eviction.may_spare = 0;
		evict_files(&eviction);
	}
	bool unfinished = eviction.looked_at >= BATCH && !is_done(&eviction);

	/* Such a scan is not begun anew at its end, or many open files would keep a writer here. */
	bound->insisting = unfinished && (again || bound->insisting);
	/* Far over its size, a bound lets writers have half of what goes, so that they go on. */
	bound->ceiling = unfinished ? account_local_bytes(bound) + eviction.freed / 2 : 0;
	return !engine->halting && (eviction.freed || unfinished);
}
