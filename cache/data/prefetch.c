/*
 * Prefetching. Engines read one block at a time, in the order in which they just statted them, and
 * in which they once wrote or read them. Each of those orders links a file to its successor. A
 * window along the links moves on only when a file in it is really opened.
 */
#include "cache/data/private.h"

#define LINKS 131072
#define THREADS 256
/* A run of stats may be `ls -l`, so it gets only this far by itself. */
#define STAT_WINDOW 16
#define READ_WINDOW 48
#define RUN_GAP SECOND

struct successor {
	uint64_t from, to;
};

struct habit {
	uint32_t thread;
	uint32_t stats; /* in the current run */
	uint64_t stat_bytes;
	uint64_t last_stat, last_use;
	int64_t stat_at;
	bool wrote;
};

/* Both tables are caches: a collision only costs a prefetch. */
struct prefetcher {
	struct successor links[LINKS];
	struct habit habits[THREADS];
};

int prefetcher_create(struct engine *engine)
{
	engine->prefetcher = calloc(1, sizeof(*engine->prefetcher));
	return engine->prefetcher ? 0 : -ENOMEM;
}

void prefetcher_destroy(struct engine *engine)
{
	free(engine->prefetcher);
}

static struct successor *link_from(struct engine *engine, uint64_t ino)
{
	return &engine->prefetcher->links[table_hash_number(ino) % LINKS];
}

static void learn(struct engine *engine, uint64_t from, uint64_t to)
{
	if (from && from != to)
		*link_from(engine, from) = (struct successor){from, to};
}

static struct habit *habit_of(struct engine *engine, uint32_t thread)
{
	struct habit *habit = &engine->prefetcher->habits[thread % THREADS];

	if (habit->thread != thread)
		*habit = (struct habit){.thread = thread};
	return habit;
}

static uint64_t window_bytes(const struct engine *engine)
{
	return min_u64(engine->memory_budget.limit / 4, 512 * MIB);
}

/* Returns false once there is no room for more. */
static bool start(struct engine *engine, struct node *node)
{
	uint32_t count = pages_in(node->row.size);

	if (!is_file(node) || !is_linked(node) || node->writers ||
	    node->row.size > ENGINE_WHOLE_FILE)
		return true;
	enum tier source = content_source(node);

	if (source == TIER_MEMORY || (source == TIER_REMOTE && remote_failing(engine->remote)))
		return true;
	uint32_t reached = pages_start_loads(engine, node, 0, count, false);

	if (reached && !node->handles)
		node->state |= NODE_PREFETCHED;
	return reached == count;
}

void prefetch_on_stat(struct engine *engine, struct node *node, uint32_t thread)
{
	struct habit *habit = habit_of(engine, thread);
	int64_t now = clock_now();

	if (habit->last_stat == node->row.ino)
		return;
	if (now - habit->stat_at > RUN_GAP)
		habit->last_stat = habit->stat_bytes = habit->stats = 0;
	learn(engine, habit->last_stat, node->row.ino);
	habit->last_stat = node->row.ino;
	habit->stat_at = now;
	habit->stat_bytes += node->row.size;
	if (habit->stats++ < STAT_WINDOW && habit->stat_bytes <= window_bytes(engine))
		start(engine, node);
}

void prefetch_on_use(struct engine *engine, struct node *node, uint32_t thread, bool write)
{
	struct habit *habit = habit_of(engine, thread);

	/* A request reads its prefix and writes the rest, so a read after a write is another's. */
	if (write || !habit->wrote)
		learn(engine, habit->last_use, node->row.ino);
	habit->last_use = node->row.ino;
	habit->wrote = write;
	/* This thread reads what it stats, so its next stats start a new run. */
	if (!write)
		habit->last_stat = habit->stat_bytes = habit->stats = 0;
}

void prefetch_successors(struct engine *engine, struct node *node)
{
	uint64_t bytes = 0;

	for (int i = 0; i < READ_WINDOW; i++) {
		const struct successor *link = link_from(engine, node->row.ino);

		if (link->from != node->row.ino || node_get(engine, link->to, &node))
			return;
		bytes += node->row.size;
		if (bytes > window_bytes(engine) || !start(engine, node))
			return;
	}
}

void prefetch_outcome(struct engine *engine, struct node *node, bool used)
{
	if (!(node->state & NODE_PREFETCHED))
		return;
	node->state &= ~NODE_PREFETCHED;
	if (used)
		engine->counters.prefetch_used_bytes += node->row.size;
	else
		engine->counters.prefetch_wasted_bytes += node->row.size;
}

void prefetch_node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	if (changes & (CHANGED_REMOVED | CHANGED_LEFT_MEMORY))
		prefetch_outcome(engine, node, false);
}

/* Returns false once there is no room for more. */
static bool start_range(struct engine *engine, struct node *node, const struct prefetch *range)
{
	uint64_t offset = min_u64(range->offset, node->row.size);
	uint64_t length =
	        min_u64(min_u64(range->length, node->row.size - offset), window_bytes(engine));
	uint32_t first = (uint32_t)(offset / ENGINE_PAGE), end = pages_in(offset + length);

	if (!is_file(node) || !is_linked(node) || !length ||
	    (offset < node->content.origin_limit && remote_failing(engine->remote)))
		return true;
	uint32_t reached = pages_start_loads(engine, node, first, end, false);

	/* They are no guess, so reading them is no reason to read further ahead. */
	for (uint32_t index = first; index < reached; index++) {
		struct page *page = page_find(node, index);

		if (page)
			page->flags &= ~PAGE_READ_AHEAD;
	}
	return reached == end;
}

void engine_prefetch(struct engine *engine, const struct prefetch *wanted, size_t count)
{
	uint64_t bytes = 0;

	engine_lock(engine);
	for (size_t i = 0; i < count && bytes <= window_bytes(engine); i++) {
		struct node *node;

		if (node_get(engine, wanted[i].ino, &node))
			continue;
		bool whole = node->row.size <= ENGINE_WHOLE_FILE;

		bytes += whole ? node->row.size
		               : round_up(min_u64(wanted[i].length, node->row.size), ENGINE_PAGE);
		if (!(whole ? start(engine, node) : start_range(engine, node, &wanted[i])))
			break;
	}
	engine_unlock(engine);
}
