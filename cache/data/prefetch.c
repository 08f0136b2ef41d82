/*
 * Prefetching: loading the files that a client is about to open.
 *
 * Inference engines read one block at a time, in the order in which they just statted the blocks,
 * or once wrote or read them. Each of those orders links a file to its successor. Opening a file
 * starts the loads of a window of its successors, so the window moves on only while the guess is
 * right.
 */
#include "cache/data/private.h"

#define LINKS 131072
#define THREADS 256
/* A series of stats may be only `ls -l`, so by itself it loads no more files than this. */
#define STAT_WINDOW 16
/* The most successors that one open loads. */
#define READ_WINDOW 48
/* A pause this long ends a series of stats. */
#define SERIES_GAP SECOND

struct successor {
	uint64_t from, to;
};

/* What a client thread did last. */
struct history {
	uint32_t thread;
	uint32_t stats;               /* how many files the current series has statted */
	uint64_t stat_bytes;          /* their total size */
	uint64_t last_stat, last_use; /* inode numbers, or 0 */
	int64_t stat_at;
	bool wrote; /* the last use was a write */
};

/* How far one open has got among the successors of its file. */
struct window {
	uint64_t ino; /* the last file that it has come to */
	uint64_t files, bytes;
};

/* Both tables are caches: a collision only costs a prefetch. */
struct prefetcher {
	struct successor links[LINKS];
	struct history histories[THREADS];
	/* One job goes on with a window whose next node has to be read from the catalog. */
	struct job job;
	struct window cold_window; /* the job's; its `ino` is 0 while there is no job */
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

static struct history *history_of(struct engine *engine, uint32_t thread)
{
	struct history *history = &engine->prefetcher->histories[thread % THREADS];

	if (history->thread != thread)
		*history = (struct history){.thread = thread};
	return history;
}

static uint64_t window_bytes(const struct engine *engine)
{
	return min_u64(engine->memory_budget.limit / 4, 512 * MIB);
}

/* Starts loading a small file. Returns false once there is no room for more. */
static bool prefetch_file(struct engine *engine, struct node *node)
{
	uint32_t count = pages_in(node->row.size);

	if (!is_file(node) || !is_linked(node) || node->writers ||
	    node->row.size > ENGINE_WHOLE_FILE)
		return true;
	enum tier source = content_source(node);

	if (source == TIER_MEMORY || (source == TIER_REMOTE && is_out_of_reach(engine, node)))
		return true;
	uint32_t reached = pages_start_loads(engine, node, 0, count, false);

	if (reached && !node->handles)
		node->state |= NODE_PREFETCHED;
	return reached == count;
}

void prefetch_on_stat(struct engine *engine, struct node *node, uint32_t thread)
{
	struct history *history = history_of(engine, thread);
	int64_t now = clock_now();

	assert_locked(engine);
	if (history->last_stat == node->row.ino)
		return;
	if (now - history->stat_at > SERIES_GAP)
		history->last_stat = history->stat_bytes = history->stats = 0;
	learn(engine, history->last_stat, node->row.ino);
	history->last_stat = node->row.ino;
	history->stat_at = now;
	history->stat_bytes += node->row.size;
	if (history->stats++ < STAT_WINDOW && history->stat_bytes <= window_bytes(engine))
		prefetch_file(engine, node);
}

void prefetch_on_use(struct engine *engine, struct node *node, uint32_t thread, bool write)
{
	struct history *history = history_of(engine, thread);

	assert_locked(engine);
	/*
	 * An inference request reads the blocks of its prefix and then writes the rest. So a read
	 * after a write belongs to another request, and is no successor.
	 */
	if (write || !history->wrote)
		learn(engine, history->last_use, node->row.ino);
	history->last_use = node->row.ino;
	history->wrote = write;
	/* This thread reads what it stats, so its next stats start a new series. */
	if (!write)
		history->last_stat = history->stat_bytes = history->stats = 0;
}

/* Returns true if it has stopped at a node that is not in memory. Waits only if `may_wait`. */
static bool fill_window(struct engine *engine, struct window *window, bool may_wait)
{
	for (; window->files < READ_WINDOW && !engine->halting; window->files++) {
		const struct successor link = *link_from(engine, window->ino);
		struct node *node;

		if (link.from != window->ino)
			break;
		if (!may_wait && !node_in_memory(engine, link.to))
			return true;
		if (node_get(engine, link.to, &node))
			break;
		window->ino = link.to;
		window->bytes += node->row.size;
		if (window->bytes > window_bytes(engine) || !prefetch_file(engine, node))
			break;
	}
	return false;
}

/* Waits. */
static void fill_cold_window(struct worker *worker, struct job *job)
{
	struct prefetcher *prefetcher = CONTAINER_OF(job, struct prefetcher, job);

	fill_window(worker->engine, &prefetcher->cold_window, true);
	prefetcher->cold_window.ino = 0;
}

void prefetch_successors(struct engine *engine, struct node *node)
{
	struct prefetcher *prefetcher = engine->prefetcher;
	struct window window = {.ino = node->row.ino};

	assert_locked(engine);
	/* If the job is taken, the client's next open tries again. */
	if (!fill_window(engine, &window, false) || prefetcher->cold_window.ino)
		return;
	prefetcher->cold_window = window;
	prefetcher->job.run = fill_cold_window;
	pool_add(engine, POOL_DOWNLOAD, &prefetcher->job, true);
}

void prefetch_outcome(struct engine *engine, struct node *node, bool used)
{
	assert_locked(engine);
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

/* Starts loading a part of a large file. Returns false once there is no room for more. */
static bool prefetch_range(struct engine *engine, struct node *node, const struct prefetch *range)
{
	uint64_t offset = min_u64(range->offset, node->row.size);
	uint64_t length =
	        min_u64(min_u64(range->length, node->row.size - offset), window_bytes(engine));
	uint32_t first = (uint32_t)(offset / ENGINE_PAGE), end = pages_in(offset + length);

	if (!is_file(node) || !is_linked(node) || !length ||
	    (offset < node->content.origin_limit && is_out_of_reach(engine, node)))
		return true;
	uint32_t reached = pages_start_loads(engine, node, first, end, false);

	/* The client asked for exactly these pages, so reading them must not start a read-ahead. */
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
		if (!(whole ? prefetch_file(engine, node)
		            : prefetch_range(engine, node, &wanted[i])))
			break;
	}
	engine_unlock(engine);
}
