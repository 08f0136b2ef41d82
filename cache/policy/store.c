/* The table of the policy's entries, and the lists that they are on. */
#include "cache/policy/store.h"

#include <errno.h>
#include <sys/mman.h>

/* One mapping holds the entries, of which number 0 is never used, and then the buckets. */
static size_t mapping_size(uint32_t limit)
{
	return ((size_t)limit + 1) * (sizeof(struct policy_entry) + sizeof(uint32_t));
}

int policy_store_open(struct policy_store *store, uint32_t limit)
{
	struct policy_entry *entries = mmap(NULL, mapping_size(limit), PROT_READ | PROT_WRITE,
	                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (entries == MAP_FAILED)
		return -ENOMEM;
	*store = (struct policy_store){
	        .entries = entries,
	        .buckets = (uint32_t *)(entries + limit + 1),
	        .limit = limit,
	};
	return 0;
}

void policy_store_close(struct policy_store *store)
{
	munmap(store->entries, mapping_size(store->limit));
}

/* The largest power of two that is not above a nonzero value. */
static uint32_t top_bit(uint32_t value)
{
	return 1U << (31 - __builtin_clz(value));
}

/* Linear hashing: a bucket that does not exist yet is still part of the one it will split from. */
static uint32_t *bucket_of(const struct policy_store *store, uint64_t name)
{
	uint32_t half = top_bit(store->reached | 1);
	uint32_t bucket = (uint32_t)((name * 0x9e3779b97f4a7c15) >> 32) & (2 * half - 1);

	return &store->buckets[bucket < store->reached ? bucket : bucket & (half - 1)];
}

static void bucket_add(struct policy_store *store, uint32_t index)
{
	uint32_t *bucket = bucket_of(store, store->entries[index].name);

	store->entries[index].next = *bucket;
	*bucket = index;
}

static void bucket_remove(struct policy_store *store, uint32_t index)
{
	uint32_t *link = bucket_of(store, store->entries[index].name);

	while (*link != index)
		link = &store->entries[*link].next;
	*link = store->entries[index].next;
}

/* Brings one more entry into use, and adds one bucket by splitting another. */
static void grow(struct policy_store *store)
{
	uint32_t added = store->reached++;

	if (!added)
		return;

	uint32_t *split = &store->buckets[added - top_bit(added)];
	uint32_t index = *split;

	*split = 0;
	while (index) {
		uint32_t next = store->entries[index].next;

		bucket_add(store, index);
		index = next;
	}
}

uint32_t policy_store_find(const struct policy_store *store, uint64_t name)
{
	uint32_t index = *bucket_of(store, name);

	while (index && store->entries[index].name != name)
		index = store->entries[index].next;
	return index;
}

uint32_t policy_store_add(struct policy_store *store, uint64_t name)
{
	uint32_t index = store->first_free;

	if (index) {
		store->first_free = store->entries[index].next;
	} else if (store->reached < store->limit) {
		grow(store);
		index = store->reached;
	} else {
		return 0;
	}
	store->entries[index] = (struct policy_entry){.name = name};
	bucket_add(store, index);
	return index;
}

void policy_store_drop(struct policy_store *store, uint32_t index)
{
	bucket_remove(store, index);
	store->entries[index] = (struct policy_entry){.next = store->first_free};
	store->first_free = index;
}

void policy_store_rename(struct policy_store *store, uint32_t index, uint64_t name)
{
	bucket_remove(store, index);
	store->entries[index].name = name;
	bucket_add(store, index);
}

void policy_store_link(struct policy_store *store, struct policy_list *list, uint32_t index,
                       uint32_t hotter)
{
	struct policy_entry *entry = &store->entries[index];
	uint32_t *from_hotter = hotter ? &store->entries[hotter].colder : &list->hottest;

	entry->hotter = hotter;
	entry->colder = *from_hotter;
	*from_hotter = index;
	*(entry->colder ? &store->entries[entry->colder].hotter : &list->coldest) = index;
}

void policy_store_unlink(struct policy_store *store, struct policy_list *list, uint32_t index)
{
	const struct policy_entry *entry = &store->entries[index];

	*(entry->hotter ? &store->entries[entry->hotter].colder : &list->hottest) = entry->colder;
	*(entry->colder ? &store->entries[entry->colder].hotter : &list->coldest) = entry->hotter;
}
