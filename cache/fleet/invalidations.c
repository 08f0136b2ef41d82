/*
 * The invalidations that this member has made or heard of lately, in a set-associative table. They
 * keep G4 while a removal is on its way to the cluster, and after Valkey has lost it.
 */
#include "cache/fleet/private.h"

static uint64_t hash_of(char kind, const char *path, size_t length)
{
	return page_hash(path, length) + (uint64_t)kind;
}

/* The entry with this hash, or else the one that is to make room for it. */
static struct invalidation *entry_for(struct fleet *fleet, uint64_t hash)
{
	struct invalidation *set = fleet->invalidations[hash % INVALIDATION_SETS], *oldest = set;

	for (size_t way = 0; way < INVALIDATION_WAYS; way++) {
		if (set[way].hash == hash)
			return &set[way];
		if (set[way].here < oldest->here)
			oldest = &set[way];
	}
	return oldest;
}

void invalidation_note(struct fleet *fleet, char kind, const char *path, size_t length,
                       int64_t timestamp, bool everywhere)
{
	uint64_t hash = hash_of(kind, path, length);
	struct invalidation *entry = entry_for(fleet, hash);

	assert_locked(fleet->engine);
	if (entry->hash != hash)
		*entry = (struct invalidation){.hash = hash};
	entry->here = clock_later(entry->here, timestamp);
	if (everywhere)
		entry->everywhere = clock_later(entry->everywhere, timestamp);
}

void invalidation_note_object(struct fleet *fleet, const struct node *node, int64_t timestamp)
{
	const char *key = node->row.key;

	invalidation_note(fleet, KEY_OF_NAME, key, strlen(key), timestamp, true);
	entry_for(fleet, hash_of(KEY_OF_NAME, key, strlen(key)))->object = key_hash(node->row.etag);
}

static void add_entry(struct fleet *fleet, uint64_t hash, struct invalidation *sum)
{
	const struct invalidation *entry = entry_for(fleet, hash);

	if (entry->hash != hash)
		return;
	sum->here = clock_later(sum->here, entry->here);
	sum->everywhere = clock_later(sum->everywhere, entry->everywhere);
	sum->object = sum->object ? sum->object : entry->object;
}

struct invalidation invalidation_of(struct fleet *fleet, const char *path)
{
	struct invalidation sum = {0};

	assert_locked(fleet->engine);
	add_entry(fleet, hash_of(KEY_OF_NAME, path, strlen(path)), &sum);
	for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))
		add_entry(fleet, hash_of(KEY_OF_TREE, path, (size_t)(slash - path)), &sum);
	return sum;
}
