#include "cache/node/private.h"

#include "cache/node/filter.h"
#include "util/text.h"

/* With this many bits for each entry, a full filter lets 2% of misses through, and a new 0.2%. */
#define BITS_PER_ENTRY 10
#define BITS_SET 5
/* A new filter has room for twice the catalog's names and keys, and for this many more. */
#define SPARE_ENTRIES 16384
/* The timer reads so many at a time, which takes about as long as the pause that follows. */
#define BATCH 2048
#define PAUSE MILLISECOND
#define RETRY (60 * SECOND)

/* All bits of an entry are in one word, so that a miss costs one cache line. */
struct filter {
	size_t word_count;
	uint64_t capacity;
	_Atomic uint64_t entries; /* the timer adds to a new filter without the lock */
	_Atomic uint64_t words[];
};

static size_t word_of(const struct filter *filter, uint64_t hash)
{
	return (hash >> 32) * filter->word_count >> 32;
}

static uint64_t bits_of(uint64_t hash)
{
	uint64_t bits = 0;

	for (int i = 0; i < BITS_SET; i++, hash >>= 6)
		bits |= (uint64_t)1 << hash % 64;
	return bits;
}

static bool has(const struct filter *filter, uint64_t hash)
{
	return !(bits_of(hash) & ~filter->words[word_of(filter, hash)]);
}

/* A node that is loaded and freed again and again counts once. */
static void add(struct filter *filter, uint64_t hash)
{
	if (!filter || has(filter, hash))
		return;
	filter->words[word_of(filter, hash)] |= bits_of(hash);
	filter->entries++;
}

bool filter_denies(const struct engine *engine, uint64_t hash)
{
	const struct filter *filter = engine->nodes->lookups.filter;

	return filter && !has(filter, hash);
}

static uint64_t capacity_needed(const struct engine *engine)
{
	return 2 * (stored_totals(engine)->files + stored_totals(engine)->objects) + SPARE_ENTRIES;
}

static bool is_spent(const struct engine *engine, const struct filter *filter)
{
	return filter->entries > min_u64(filter->capacity, capacity_needed(engine));
}

void filter_note_freed(struct engine *engine, const struct node *node)
{
	const struct lookups *lookups = &engine->nodes->lookups;
	struct filter *both[] = {lookups->filter, lookups->next_filter};

	for (size_t i = 0; i < COUNT_OF(both); i++) {
		if (node->parent)
			add(both[i], node->by_name.hash);
		if (node->row.key)
			add(both[i], node->by_key.hash);
	}
	if (lookups->filter && !lookups->next_filter && !lookups->filter_failed &&
	    is_spent(engine, lookups->filter))
		timer_wake(engine, TIMER_FILTER, 0);
}

/* How far the timer has read the names, or with parent 0, the keys. */
struct cursor {
	struct filter *filter;
	uint64_t parent;
	char text[KEY_SIZE];
	size_t count; /* in the latest batch */
};

static int add_name(void *context, uint64_t parent, uint32_t mode, const char *name)
{
	struct cursor *cursor = context;

	(void)mode;
	add(cursor->filter, name_hash(parent, name));
	if (++cursor->count < BATCH)
		return 0;
	cursor->parent = parent;
	return text_copy(cursor->text, sizeof(cursor->text), name) ? 0 : -EUCLEAN;
}

static int add_key(void *context, uint64_t ino, uint32_t mode, const char *key)
{
	(void)ino;
	return add_name(context, 0, mode, key);
}

/* Called without the lock. */
static int add_all(struct engine *engine, struct filter *filter, bool keys)
{
	struct cursor cursor = {.filter = filter};

	while (!engine->halting) {
		struct cursor from = cursor;

		cursor.count = 0;
		int err = keys ? catalog_each_after(engine->catalog, 0, from.text, BATCH, add_key,
		                                    &cursor)
		               : catalog_each_name(engine->catalog, from.parent, from.text, BATCH,
		                                   add_name, &cursor);

		if (err || cursor.count < BATCH)
			return err;
		nanosleep(&(struct timespec){.tv_nsec = PAUSE}, NULL);
	}
	return -ESHUTDOWN;
}

/* Waits. */
static int build(struct engine *engine)
{
	struct lookups *lookups = &engine->nodes->lookups;
	uint64_t capacity = capacity_needed(engine);
	size_t word_count = min_u64(capacity * BITS_PER_ENTRY / 64, UINT32_MAX);

	engine_unlock(engine);
	struct filter *filter = calloc(1, sizeof(*filter) + word_count * sizeof(filter->words[0]));

	engine_lock(engine);
	if (!filter)
		return -ENOMEM;
	filter->word_count = word_count;
	filter->capacity = capacity;
	lookups->next_filter = filter;
	engine_unlock(engine);
	int err = add_all(engine, filter, false);

	if (!err)
		err = add_all(engine, filter, true);
	engine_lock(engine);
	struct filter *unused = err ? filter : lookups->filter;

	lookups->next_filter = NULL;
	if (!err) {
		lookups->filter = filter;
		lookups->filter_builds++;
	}
	engine_unlock(engine);
	free(unused);
	engine_lock(engine);
	return err;
}

int64_t filter_run(struct engine *engine)
{
	struct lookups *lookups = &engine->nodes->lookups;

	if (lookup_seam.cold || (lookups->filter && !is_spent(engine, lookups->filter)))
		return 0;
	int err = build(engine);

	lookups->filter_failed = err;
	if (err && !engine->halting)
		log_warn("cannot read the catalog's names: %s; misses are slower until that works",
		         strerror(-err));
	return err ? clock_now() + RETRY : 0;
}

struct filter_status filter_status(const struct engine *engine)
{
	const struct lookups *lookups = &engine->nodes->lookups;

	return (struct filter_status){lookups->filter ? lookups->filter->word_count * 8 : 0,
	                              lookups->filter_builds};
}
