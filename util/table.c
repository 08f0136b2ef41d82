/*
 * Linear hashing: the table grows by one bucket at a time, which takes its entries from one older
 * bucket. The buckets are in segments, so no step moves or allocates more than a few pages.
 */
#include "util/table.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

#define SEGMENT_BUCKETS 1024

static bool add_segment(struct table *table)
{
	size_t index = table->buckets / SEGMENT_BUCKETS;

	/* The array of segments doubles whenever their number is a power of two. */
	if (!(index & (index - 1))) {
		struct table_link ***segments =
		        reallocarray(table->segments, max_u64(2 * index, 1), sizeof(*segments));

		if (!segments)
			return false;
		table->segments = segments;
	}
	table->segments[index] = calloc(SEGMENT_BUCKETS, sizeof(struct table_link *));
	return table->segments[index];
}

int table_init(struct table *table)
{
	*table = (struct table){.mask = SEGMENT_BUCKETS - 1};
	if (!add_segment(table))
		return -ENOMEM;
	table->buckets = SEGMENT_BUCKETS;
	return 0;
}

void table_free(struct table *table)
{
	for (size_t first = 0; first < table->buckets; first += SEGMENT_BUCKETS)
		free(table->segments[first / SEGMENT_BUCKETS]);
	free(table->segments);
	*table = (struct table){0};
}

static struct table_link **bucket_at(const struct table *table, size_t index)
{
	return &table->segments[index / SEGMENT_BUCKETS][index % SEGMENT_BUCKETS];
}

/* A bucket that does not exist yet is still part of the one that it will split from. */
static struct table_link **bucket_of(const struct table *table, uint64_t hash)
{
	size_t index = hash & table->mask;

	return bucket_at(table, index < table->buckets ? index : index & table->mask / 2);
}

static void push(struct table *table, struct table_link *link)
{
	struct table_link **bucket = bucket_of(table, link->hash);

	link->next = *bucket;
	*bucket = link;
}

static void grow(struct table *table)
{
	if (table->buckets % SEGMENT_BUCKETS == 0 && !add_segment(table))
		return;
	if (table->buckets > table->mask)
		table->mask = 2 * table->mask + 1;
	struct table_link **split = bucket_at(table, table->buckets++ & table->mask / 2);
	struct table_link *link = *split, *next;

	for (*split = NULL; link; link = next) {
		next = link->next;
		push(table, link);
	}
}

void table_add(struct table *table, struct table_link *link, uint64_t hash)
{
	if (++table->count > table->buckets)
		grow(table);
	link->hash = hash;
	push(table, link);
}

void table_remove(struct table *table, struct table_link *link)
{
	struct table_link **at = bucket_of(table, link->hash);

	for (; *at != link; at = &(*at)->next)
		assert(*at); /* the entry must be in the table */
	*at = link->next;
	table->count--;
}

struct table_link *table_find(const struct table *table, uint64_t hash,
                              const struct table_link *after)
{
	struct table_link *link = after ? after->next : *bucket_of(table, hash);

	while (link && link->hash != hash)
		link = link->next;
	return link;
}

struct table_link *table_bucket(const struct table *table, size_t index)
{
	assert(index < table->buckets);
	return *bucket_at(table, index);
}
