/* What the library's tests share. */
#pragma once

#include "client/tierfs.h"
#include "tests/support/support.h"

#include <unistd.h>

#define WAIT_MAX_MS (WAIT_MAX / MILLISECOND)

/* The library lists its clients, so one that a test leaves connected is no leak. */
struct tierfs *connect_to(const char *path);

/* Items whose keys are PREFIX0, PREFIX1 and so on, each with a zeroed buffer of `size`. */
struct tierfs_item *blank_items(const char *prefix, size_t count, size_t size);
/* The same, with item i holding the sample of seed + i. */
struct tierfs_item *sample_items(const char *prefix, size_t count, size_t size, uint64_t seed);
void assert_statuses(const struct tierfs_item *items, size_t count, int status);
/* Every item succeeded, and holds what sample_items() makes. */
void assert_samples(const struct tierfs_item *items, size_t count, size_t size, uint64_t seed);
void put_samples(struct tierfs *client, const char *prefix, size_t count, size_t size,
                 uint64_t seed);
/* Gets and verifies them. */
struct tierfs_item *get_samples(struct tierfs *client, const char *prefix, size_t count,
                                size_t size, uint64_t seed);

/* Runs one item, and returns its status. Safe in a forked child. */
#define run_one(client, op, ...) run_item(client, op, &(struct tierfs_item){__VA_ARGS__})
int run_item(struct tierfs *client, enum tierfs_op op, struct tierfs_item *item);

/* Waits until no file is open or lent. */
void assert_nothing_held(const struct test_mount *mount);
