#include "util/table.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

#define INITIAL_BUCKETS 1024

int table_init(struct table *table)
{
	*table = (struct table){.mask = INITIAL_BUCKETS - 1};
	table->buckets = calloc(INITIAL_BUCKETS, sizeof(struct table_link *));
	return table->buckets ? 0 : -ENOMEM;
}

void table_free(struct table *table)
{
	free(table->buckets);
	table->buckets = NULL;
}

static void grow(struct table *table)
{
	size_t mask = table->mask * 2 + 1;
	struct table_link **buckets = calloc(mask + 1, sizeof(struct table_link *));

	if (!buckets)
		return;
	for (size_t i = 0; i <= table->mask; i++) {
		for (struct table_link *link = table->buckets[i], *next; link; link = next) {
			next = link->next;
			link->next = buckets[link->hash & mask];
			buckets[link->hash & mask] = link;
		}
	}
	free(table->buckets);
	table->buckets = buckets;
	table->mask = mask;
}

void table_add(struct table *table, struct table_link *link, uint64_t hash)
{
	if (table->count++ > table->mask)
		grow(table);
	link->hash = hash;
	link->next = table->buckets[hash & table->mask];
	table->buckets[hash & table->mask] = link;
}

void table_remove(struct table *table, struct table_link *link)
{
	struct table_link **at = &table->buckets[link->hash & table->mask];

	for (; *at != link; at = &(*at)->next)
		assert(*at); /* the entry must be in the table */
	*at = link->next;
	table->count--;
}

struct table_link *table_find(const struct table *table, uint64_t hash,
                              const struct table_link *after)
{
	struct table_link *link = after ? after->next : table->buckets[hash & table->mask];

	while (link && link->hash != hash)
		link = link->next;
	return link;
}
