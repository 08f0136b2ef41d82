/* Random batches against a model, with so little memory that the bytes take every way there is. */
#include "tests/client/helpers.h"

#include <stdlib.h>

#define KEYS 120
#define LARGEST (5 * MIB)

struct model {
	struct tierfs *client;
	uint64_t random;
	struct file {
		const char *key;
		uint64_t seed; /* 0: absent */
		size_t size;
	} files[KEYS];
	struct tierfs_item items[2 * KEYS];
	struct file *chosen[2 * KEYS];
	size_t count;
};

static size_t random_size(struct model *model)
{
	uint64_t kind = random_below(&model->random, 60);

	return random_below(&model->random, kind == 0 ? LARGEST : kind < 20 ? 200 * KIB : 20 * KIB);
}

static void choose(struct model *model)
{
	model->count = 1 + random_below(&model->random, COUNT_OF(model->items));
	for (size_t i = 0; i < model->count; i++) {
		model->chosen[i] = &model->files[random_below(&model->random, KEYS)];
		model->items[i] = (struct tierfs_item){.key = model->chosen[i]->key};
	}
}

static void give_buffer(struct tierfs_item *item, size_t length)
{
	item->data = malloc(length + 1);
	item->length = length;
	assert_that(item->data);
}

static void free_buffers(struct model *model)
{
	for (size_t i = 0; i < model->count; i++)
		free(model->items[i].data);
}

static void put_some(struct model *model)
{
	for (size_t i = 0; i < model->count; i++) {
		struct file *file = model->chosen[i];

		file->seed = random_next(&model->random) | 1;
		file->size = random_size(model);
		give_buffer(&model->items[i], file->size);
		sample_fill(file->seed, 0, model->items[i].data, file->size);
	}
	assert_ok(tierfs_put(model->client, model->items, model->count));
	assert_statuses(model->items, model->count, 0);
	free_buffers(model);
}

static void verify(const struct model *model)
{
	for (size_t i = 0; i < model->count; i++) {
		const struct file *file = model->chosen[i];

		if (file->seed)
			assert_samples(&model->items[i], 1, file->size, file->seed);
		else
			assert_equal(model->items[i].status, TIERFS_MISS);
	}
}

static void get_some(struct model *model)
{
	for (size_t i = 0; i < model->count; i++)
		give_buffer(&model->items[i], model->chosen[i]->size);
	assert_ok(tierfs_get(model->client, model->items, model->count));
	verify(model);
	free_buffers(model);
}

static void view_some(struct model *model)
{
	assert_ok(tierfs_view(model->client, model->items, model->count));
	verify(model);
	tierfs_release(model->client, model->items, model->count);
}

static void remove_some(struct model *model)
{
	assert_ok(tierfs_remove(model->client, model->items, model->count / 8));
	for (size_t i = 0; i < model->count / 8; i++) {
		assert_equal(model->items[i].status, model->chosen[i]->seed ? 0 : TIERFS_MISS);
		model->chosen[i]->seed = 0;
	}
}

Test(mixed, batches_agree_with_a_model)
{
	struct test_mount *mount = mount_tierfs(.memory = "8M", .disk_size = "1G");
	struct model model = {.client = connect_to(mount->path), .random = test_seed()};
	void (*const moves[])(struct model *) = {put_some, get_some, remove_some, view_some};

	/* Some keys are so long that a few of them fill a request. */
	for (size_t i = 0; i < KEYS; i++) {
		const char *key = strf("f%zu", i);

		for (size_t depth = 0; depth < (i % 4 ? i % 2 : 15); depth++)
			key = strf("%0250d/%s", 0, key);
		model.files[i].key = key;
	}
	for (size_t round = 0; round < (soaking() ? 600 : 16); round++) {
		choose(&model);
		moves[round % COUNT_OF(moves)](&model);
	}
	assert_nothing_held(mount);
	test_mount_stop(mount);
}
