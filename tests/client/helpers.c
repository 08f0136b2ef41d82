#include "tests/client/helpers.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

struct tierfs *connect_to(const char *path)
{
	struct tierfs *client;
	int err = tierfs_connect(path, NULL, &client);

	assert_that(err == 0, "%s", tierfs_error());
	return client;
}

struct tierfs_item *blank_items(const char *prefix, size_t count, size_t size)
{
	struct tierfs_item *items = test_alloc(count * sizeof(*items));
	char *bytes = test_alloc(count * size + 1);

	for (size_t i = 0; i < count; i++)
		items[i] = (struct tierfs_item){
		        .key = strf("%s%zu", prefix, i), .data = bytes + i * size, .length = size};
	return items;
}

struct tierfs_item *sample_items(const char *prefix, size_t count, size_t size, uint64_t seed)
{
	struct tierfs_item *items = blank_items(prefix, count, size);

	for (size_t i = 0; i < count; i++)
		sample_fill(seed + i, 0, items[i].data, size);
	return items;
}

void assert_statuses(const struct tierfs_item *items, size_t count, int status)
{
	for (size_t i = 0; i < count; i++)
		assert_that(items[i].status == status, "item %zu has %d (%s)", i, items[i].status,
		            tierfs_error());
}

void assert_samples(const struct tierfs_item *items, size_t count, size_t size, uint64_t seed)
{
	assert_statuses(items, count, 0);
	for (size_t i = 0; i < count; i++) {
		assert_equal(items[i].size, size);
		assert_that(sample_matches(seed + i, 0, items[i].data, size), "item %zu", i);
	}
}

void put_samples(struct tierfs *client, const char *prefix, size_t count, size_t size,
                 uint64_t seed)
{
	struct tierfs_item *items = sample_items(prefix, count, size, seed);

	assert_ok(tierfs_put(client, items, count));
	assert_statuses(items, count, 0);
}

struct tierfs_item *get_samples(struct tierfs *client, const char *prefix, size_t count,
                                size_t size, uint64_t seed)
{
	struct tierfs_item *items = blank_items(prefix, count, size);

	assert_ok(tierfs_get(client, items, count));
	assert_samples(items, count, size, seed);
	return items;
}

int run_item(struct tierfs *client, enum tierfs_op op, struct tierfs_item *item)
{
	int err = tierfs_run(client, op, item, 1, WAIT_MAX_MS);

	return err ? err : item->status;
}

void assert_nothing_held(const struct test_mount *mount)
{
	wait_until(test_mount_counter(mount, "open_files") == 0);
	wait_until(test_mount_counter(mount, "memory_lent_bytes") == 0);
}
