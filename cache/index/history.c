/* The history of changed keys, as two generations of a hash table. */
#include "cache/index/history.h"

#include "cache/node/keys.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define ENTRIES 131072

struct entry {
	uint64_t hash;
	int64_t time; /* 0 for a free entry */
};

/* Two open-addressed tables. When the newer is half full, the older is emptied and takes over. */
struct history {
	struct entry generations[2][ENTRIES];
	unsigned newer;
	size_t count;        /* of the entries in the newer table */
	int64_t newer_since; /* when that table took over */
	int64_t reach;       /* changes before this may have been forgotten */
};

int history_create(struct history **out)
{
	*out = calloc(1, sizeof(**out));
	return *out ? 0 : -ENOMEM;
}

/* The position of the hash's entry, or else of the free entry where it would go. */
static size_t probe(const struct entry *entries, uint64_t hash)
{
	size_t at = hash % ENTRIES;

	while (entries[at].time && entries[at].hash != hash)
		at = (at + 1) % ENTRIES;
	return at;
}

void history_note(struct history *history, uint64_t key_hash, int64_t now)
{
	if (history->count == ENTRIES / 2) {
		history->newer ^= 1;
		memset(history->generations[history->newer], 0, sizeof(history->generations[0]));
		history->count = 0;
		history->reach = history->newer_since + 1;
		history->newer_since = now;
	}
	struct entry *entries = history->generations[history->newer];
	struct entry *entry = &entries[probe(entries, key_hash)];

	history->count += !entry->time;
	*entry = (struct entry){key_hash, now};
}

bool history_changed_since(const struct history *history, uint64_t key_hash, int64_t time)
{
	bool changed = time < history->reach;

	for (size_t i = 0; i < COUNT_OF(history->generations); i++) {
		const struct entry *entries = history->generations[i];
		int64_t at = entries[probe(entries, key_hash)].time;

		changed |= at && at >= time;
	}
	return changed;
}

int64_t history_reach(const struct history *history)
{
	return history->reach;
}
