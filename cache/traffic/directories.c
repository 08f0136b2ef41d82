/* Counting hits, misses and bytes for each directory above a file. */
#include "cache/traffic/private.h"

static size_t set_of(uint64_t ino)
{
	return table_hash_number(ino) % DIRECTORY_SETS;
}

/* The way of its set that the directory has, or DIRECTORY_WAYS. */
static size_t way_of(const struct directories *directories, uint64_t ino)
{
	const uint64_t *inos = directories->inos[set_of(ino)];
	size_t way = 0;

	while (way < DIRECTORY_WAYS && inos[way] != ino)
		way++;
	return way;
}

/* A free way, or else the least recently used of the deepest. */
static size_t way_to_take(const struct directories *directories, size_t set)
{
	const struct directory_entry *entries = directories->entries[set];
	size_t best = 0;

	for (size_t way = 0; way < DIRECTORY_WAYS; way++) {
		if (!directories->inos[set][way])
			return way;
		if (entries[way].depth != entries[best].depth
		            ? entries[way].depth > entries[best].depth
		            : entries[way].used_at < entries[best].used_at)
			best = way;
	}
	return best;
}

/* Finds the directory's entry, or makes it. */
static struct directory_entry *entry_for(struct directories *directories, const struct node *dir)
{
	size_t set = set_of(dir->row.ino), way = way_of(directories, dir->row.ino);

	if (way < DIRECTORY_WAYS)
		return &directories->entries[set][way];
	way = way_to_take(directories, set);

	struct directory_entry *entry = &directories->entries[set][way];

	directories->inos[set][way] = dir->row.ino;
	*entry = (struct directory_entry){0};
	for (; dir->parent; dir = dir->parent)
		entry->depth++;
	return entry;
}

/* Adds to `dir` and each directory above it. The root has the engine's own counters. */
static void add(struct engine *engine, const struct node *dir, struct traffic added)
{
	struct directories *directories = &engine->traffic->directories;

	assert_locked(engine);
	for (; dir && dir->parent; dir = dir->parent) {
		struct directory_entry *entry = entry_for(directories, dir);

#define X(name, help) entry->traffic.name += added.name;
		TRAFFIC_COUNTERS(X)
#undef X
		entry->used_at = ++directories->clock;
		if (dir->settings)
			entry->depth = 0;
	}
}

void directories_count_hit(struct engine *engine, const struct node *node)
{
	add(engine, node->parent, (struct traffic){.hits = 1});
}

void traffic_count_miss(struct engine *engine, const struct node *dir)
{
	engine->counters.misses++;
	add(engine, dir, (struct traffic){.misses = 1});
}

void traffic_count_read(struct engine *engine, const struct node *node, uint64_t bytes)
{
	engine->counters.read_bytes += bytes;
	add(engine, node->parent, (struct traffic){.read_bytes = bytes});
}

void traffic_count_written(struct engine *engine, const struct node *node, uint64_t bytes)
{
	engine->counters.written_bytes += bytes;
	add(engine, node->parent, (struct traffic){.written_bytes = bytes});
}

void traffic_note_published(struct engine *engine, const struct node *node)
{
	add(engine, node->parent, (struct traffic){.written_bytes = node->row.size});
}

struct traffic traffic_of(const struct engine *engine, const struct node *dir)
{
	const struct directories *directories = &engine->traffic->directories;
	const struct engine_counters *all = &engine->counters;
	size_t way = way_of(directories, dir->row.ino);

	if (dir->row.ino == ENGINE_ROOT)
		return (struct traffic){all->memory_hits + all->disk_hits + all->remote_hits +
		                                all->peer_hits,
		                        all->misses, all->read_bytes, all->written_bytes};
	return way < DIRECTORY_WAYS ? directories->entries[set_of(dir->row.ino)][way].traffic
	                            : (struct traffic){0};
}

void traffic_node_changed(struct engine *engine, struct node *node, unsigned changes)
{
	struct directories *directories = &engine->traffic->directories;

	if (!(changes & CHANGED_REMOVED) || !is_dir(node))
		return;

	size_t way = way_of(directories, node->row.ino);

	if (way < DIRECTORY_WAYS)
		directories->inos[set_of(node->row.ino)][way] = 0;
}
