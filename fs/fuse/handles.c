#include "fs/fuse/handles.h"

#define ONE_USE ((uint64_t)1 << 32)

static uint32_t index_of(uint64_t number)
{
	return (uint32_t)number;
}

static void put_on_free_list(struct handle_table *table, struct handle_entry *entry)
{
	entry->next_free = table->first_free;
	table->first_free = index_of(entry->number) + 1;
}

/* Lists the free entries from `first` on, so that the lowest is taken first. */
static void find_free_entries(struct handle_table *table, size_t first)
{
	for (size_t index = table->array.count; index-- > first;) {
		struct handle_entry *entry = shared_array_at(&table->array, index);

		entry->number |= index;
		if (!entry->open)
			put_on_free_list(table, entry);
	}
}

int handle_table_open(struct handle_table *table, const char *name, int fd, size_t entry_size)
{
	int err = shared_array_open(&table->array, name, fd, entry_size);

	pthread_mutex_init(&table->lock, NULL);
	table->first_free = 0;
	if (!err)
		find_free_entries(table, 0);
	return err;
}

void handle_table_close(struct handle_table *table)
{
	shared_array_close(&table->array);
}

void *handle_take(struct handle_table *table)
{
	struct handle_entry *entry = NULL;

	pthread_mutex_lock(&table->lock);
	size_t count = table->array.count;

	if (!table->first_free && !shared_array_grow(&table->array))
		find_free_entries(table, count);
	if (table->first_free) {
		entry = shared_array_at(&table->array, table->first_free - 1);
		table->first_free = entry->next_free;
		/* The number 0 stands for no handle, so the count skips it as it wraps. */
		entry->number += entry->number + ONE_USE ? ONE_USE : 2 * ONE_USE;
	}
	pthread_mutex_unlock(&table->lock);
	return entry;
}

void handle_publish(struct handle_entry *entry)
{
	order_stores();
	entry->open = true;
	order_stores();
}

void handle_remove(struct handle_table *table, struct handle_entry *entry)
{
	entry->open = false;
	pthread_mutex_lock(&table->lock);
	put_on_free_list(table, entry);
	pthread_mutex_unlock(&table->lock);
}

void *handle_find(const struct handle_table *table, uint64_t number)
{
	if (index_of(number) >= table->array.count)
		return NULL;
	struct handle_entry *entry = shared_array_at(&table->array, index_of(number));

	return entry->open && entry->number == number ? entry : NULL;
}

void *handle_next(const struct handle_table *table, size_t *index)
{
	while (*index < table->array.count) {
		struct handle_entry *entry = shared_array_at(&table->array, (*index)++);

		if (entry->open)
			return entry;
	}
	return NULL;
}
