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

void invalidation_note_own(struct fleet *fleet, const char *path, int64_t timestamp)
{
	invalidation_note(fleet, KEY_OF_NAME, path, strlen(path), timestamp, true);
	struct invalidation *entry = entry_for(fleet, hash_of(KEY_OF_NAME, path, strlen(path)));

	entry->own = clock_later(entry->own, timestamp);
}

void invalidation_note_object(struct fleet *fleet, const struct node *node, int64_t timestamp)
{
	const char *key = node->row.key;

	invalidation_note(fleet, KEY_OF_NAME, key, strlen(key), timestamp, true);
	entry_for(fleet, hash_of(KEY_OF_NAME, key, strlen(key)))->object = key_hash(node->row.etag);
}

static struct invalidation find(struct fleet *fleet, char kind, const char *path, size_t length)
{
	uint64_t hash = hash_of(kind, path, length);
	const struct invalidation *entry = entry_for(fleet, hash);

	assert_locked(fleet->engine);
	return entry->hash == hash ? *entry : (struct invalidation){0};
}

struct invalidation invalidation_of_name(struct fleet *fleet, const char *path)
{
	return find(fleet, KEY_OF_NAME, path, strlen(path));
}

struct invalidation invalidation_of(struct fleet *fleet, const char *path)
{
	struct invalidation sum = invalidation_of_name(fleet, path);

	for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
		struct invalidation tree = find(fleet, KEY_OF_TREE, path, (size_t)(slash - path));

		sum.here = clock_later(sum.here, tree.here);
		sum.everywhere = clock_later(sum.everywhere, tree.everywhere);
	}
	return sum;
}
