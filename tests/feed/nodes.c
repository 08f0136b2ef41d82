/* Feeds talking to each other through a folder, and through an S3 server that misbehaves. */
#include "backends/open.h"
#include "cache/feed/entry.h"
#include "cache/feed/reader.h"
#include "tests/support/clock/fake_clock.h"
#include "tests/support/support.h"
#include "util/log.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>

#define TICK (20 * MILLISECOND)
#define RETENTION (FEED_RETENTION_TICKS * TICK)
#define NUMBERS 50000

/* The tests' changes are numbered. Number N is an upload of N bytes, or if odd a deletion. */
struct node {
	struct remote *remote;
	struct feed *feed;
	struct proxy *proxy; /* on S3 */
	atomic_uint heard[NUMBERS], changes, gaps;
	atomic_bool out_of_order;
	unsigned long last;
};

static struct test_bucket *bucket; /* NULL for a folder */
static struct node *nodes[8];
static size_t node_count;

static void use_s3(void)
{
	bucket = test_bucket_create();
}

static void stop_nodes(void)
{
	for (size_t i = 0; i < node_count; i++) {
		feed_stop(nodes[i]->feed);
		remote_close(nodes[i]->remote);
	}
}

static void silence_warnings(void)
{
	log_set_level(LOG_LEVEL_ERROR);
}

TestSuite(feed, .init = silence_warnings, .fini = stop_nodes);

static void deliver(void *context, const struct feed_change *changes, size_t count)
{
	struct node *node = context;

	for (size_t i = 0; i < count; i++) {
		unsigned long number = strtoul(changes[i].key, NULL, 10);
		const struct remote_object *object = changes[i].object;

		if (number % 2 ? !object : object && object->size == number)
			node->heard[number % NUMBERS]++;
		if (number < node->last)
			node->out_of_order = true;
		node->last = number;
	}
	node->changes += count;
}

static void gap(void *context)
{
	struct node *node = context;

	node->gaps++;
}

static struct node *connect_node(void)
{
	struct node *node = test_alloc(sizeof(*node));
	struct remote_config config = {
	        .url = bucket ? bucket->url : strf("file://%s", scratch_folder("remote")),
	        .upload_workers = 2,
	        .part_size = 8 * MIB,
	        .multipart_threshold = 8 * MIB,
	};
	struct problem problem;

	if (bucket) {
		node->proxy = proxy_start(bucket->port);
		config.endpoint = proxy_endpoint(node->proxy);
		config.region = TEST_REGION;
	}
	assert_that(!remote_open(&config, &node->remote, &problem), "%s", problem.text);
	nodes[node_count++] = node;
	return node;
}

static struct node *start_with(int64_t tick, bool read_only)
{
	struct node *node = connect_node();
	struct feed_config config = {.remote = node->remote,
	                             .node = node_count,
	                             .read_only = read_only,
	                             .deliver = deliver,
	                             .gap = gap,
	                             .context = node,
	                             .tick = tick};

	assert_ok(feed_start(&config, &node->feed));
	return node;
}

static struct node *start_node(void)
{
	return start_with(TICK, false);
}

static void note(struct node *node, unsigned number)
{
	struct remote_object object = {.size = number, .mtime = 1, .etag = "etag"};
	char key[128];

	snprintf(key, sizeof(key), "%u/%064d", number, 0);
	feed_note(node->feed, &(struct feed_change){key, number % 2 ? NULL : &object});
}

static void announce(struct node *node, unsigned number)
{
	note(node, number);
	assert_ok(feed_flush(node->feed, NULL));
}

static uint64_t requests(struct node *node, enum remote_kind kind)
{
	struct remote_stats stats;

	remote_stats(node->remote, &stats);
	return stats.kinds[kind].requests;
}

static void let_poll(struct node *node, unsigned polls)
{
	uint64_t target = requests(node, REMOTE_KIND_list) + polls + 1;

	wait_until(requests(node, REMOTE_KIND_list) >= target);
}

static void put(struct node *node, const char *key, const char *text, size_t size)
{
	assert_ok(remote_put_bytes(node->remote, &(struct remote_call){0}, key, text, size, NULL,
	                           NULL));
}

/* The key that a node with a clock this far off would choose now. */
static const char *key_at(int64_t skew)
{
	struct feed_name name = {(clock_wall() + skew) / MICROSECOND, 99};

	return strf("%s", feed_key_of(name).text);
}

static void put_deletion(struct node *node, const char *key, unsigned number)
{
	char *text = (char *)strf("%*s{\"key\":\"%u\",\"deleted\":true}\n", (int)FEED_HEADER_SIZE,
	                          "", number);

	feed_entry_seal(text, strlen(text));
	put(node, key, text, strlen(text));
}

static const char *feed_folder(void)
{
	return folder_names(scratch_path("remote/.tierfs/feed"));
}

static void check_all_hear_the_others_once(void)
{
	for (unsigned i = 0; i < 3; i++)
		start_with(5 * TICK, false);
	for (unsigned number = 0; number < 30; number++)
		announce(nodes[number % 3], number);
	for (unsigned i = 0; i < 3; i++) {
		wait_until(nodes[i]->changes >= 20);
		let_poll(nodes[i], 2);
		for (unsigned number = 0; number < 30; number++)
			assert_equal(nodes[i]->heard[number], number % 3 != i);
		assert_equal(nodes[i]->gaps, 0);
	}
}

Test(feed, nodes_hear_each_other_through_a_folder)
{
	check_all_hear_the_others_once();
}

Test(feed, nodes_hear_each_other_through_s3)
{
	use_s3();
	check_all_hear_the_others_once();
}

Test(feed, a_burst_goes_out_unasked_in_few_entries_and_in_order)
{
	struct node *writer = start_with(0, false), *reader = start_with(5 * TICK, true);

	for (unsigned number = 0; number < 10000; number++)
		note(writer, number);
	wait_until(reader->changes == 10000);
	assert_that(!reader->out_of_order && !reader->gaps);
	assert_that(requests(writer, REMOTE_KIND_put) < 30);
}

Test(feed, a_flush_does_not_wait_for_the_next_batch)
{
	struct node *writer = start_with(3600 * SECOND, false), *reader = start_node();

	announce(writer, 1);
	announce(writer, 2);
	wait_until(reader->heard[2]);
}

Test(feed, an_idle_node_makes_one_listing_a_tick_and_nothing_else)
{
	use_s3();

	int64_t began = clock_now();
	struct node *node = start_node();

	let_poll(node, 20);
	assert_ok(feed_flush(node->feed, NULL));
	assert_equal(proxy_count(node->proxy, WRITE_METHODS " HEAD", NULL), 0);

	int64_t made = (int64_t)proxy_count(node->proxy, NULL, NULL);

	assert_that(made <= (clock_now() - began) / TICK + 1);
}

Test(feed, entries_named_by_wrong_clocks_arrive_once)
{
	use_s3();

	struct node *reader = start_with(TICK, true), *other = connect_node();

	put_deletion(other, key_at(0), 1);
	wait_until(reader->heard[1]);
	put_deletion(other, key_at(86400 * SECOND), 3);
	put_deletion(other, key_at(-86400 * SECOND), 5);
	wait_until(reader->heard[3] && reader->heard[5]);
	put_deletion(other, key_at(0), 7);
	wait_until(reader->heard[7]);
	let_poll(reader, 20);
	assert_equal(reader->changes, 4);
}

Test(feed, a_new_node_skips_old_entries)
{
	struct node *other = connect_node();
	const char *old = key_at(-60 * SECOND);
	struct timespec then = {.tv_sec = clock_wall() / SECOND - 60};

	put_deletion(other, old, 1);
	assert_sys(utimensat(AT_FDCWD, scratch_path(strf("remote/%s", old)),
	                     (struct timespec[]){then, then}, 0));
	put_deletion(other, key_at(0), 3);

	struct node *reader = start_node();

	wait_until(reader->changes);
	assert_equal(reader->heard[3], 1);
	assert_equal(reader->changes, 1);
}

Test(feed, an_entry_that_was_slow_to_land_is_sent_again_under_a_fresh_name)
{
	use_s3();

	struct node *writer = start_with(0, false);

	let_poll(writer, 0);
	proxy_inject(writer->proxy, .kind = FAULT_DELAY, .methods = "PUT", .times = 1,
	             .delay = FEED_LOOKBACK - SECOND);
	announce(writer, 1);

	const char **keys = test_bucket_list(bucket, FEED_PREFIX);

	assert_that(keys[0] && keys[1] && !keys[2]);
}

Test(feed, bad_entries_are_a_gap_and_hold_up_nothing)
{
	/* On the real clock, the writer could trim an entry before a slow reader has seen it. */
	fake_clock_stop();
	struct node *writer = start_node(), *reader = start_with(TICK, true);
	const char *bad[] = {"", "tierfs-feed 1 0000000000000000\n{}\n", "tierfs-feed 2 ?",
	                     strf("%*s", (int)FEED_ENTRY_MAX + 1, "")};

	for (unsigned i = 0; i < COUNT_OF(bad); i++) {
		put(writer, key_at(0), bad[i], strlen(bad[i]));
		announce(writer, i);
		advance_until(TICK, reader->changes > i && reader->gaps > i);
		assert_equal(reader->heard[i], 1);
	}
	assert_equal(reader->changes, COUNT_OF(bad));
}

Test(feed, damage_on_the_way_is_repaired_by_asking_again)
{
	use_s3();

	struct node *writer = start_with(0, false), *reader = start_with(5 * TICK, true);
	int flip = proxy_inject(reader->proxy, .kind = FAULT_FLIP, .methods = "GET",
	                        .except = "list-type", .times = 1);

	announce(writer, 2);
	wait_until(reader->heard[2]);
	assert_equal(proxy_hits(reader->proxy, flip), 1);
	assert_equal(reader->gaps, 0);
}

Test(feed, a_dead_nodes_entries_are_trimmed_in_time_and_foreign_objects_never)
{
	fake_clock_stop();
	struct node *dead = start_node(), *survivor = start_node();
	int64_t began = clock_now();

	put(dead, FEED_PREFIX "README", "hello", 5);
	announce(dead, 1);
	feed_stop(dead->feed);
	dead->feed = NULL;
	advance_until(5 * TICK, !strcmp(feed_folder(), "README"));
	assert_that(clock_now() - began >= RETENTION);
	assert_equal(survivor->changes, 1);
	assert_equal(survivor->gaps, 0);
}

Test(feed, a_read_only_node_neither_publishes_nor_trims)
{
	struct node *reader = start_with(TICK / 10, true);

	put_deletion(connect_node(), key_at(0), 1);
	announce(reader, 2);
	wait_until(reader->heard[1]);
	let_poll(reader, 3 * FEED_RETENTION_TICKS);
	assert_equal(requests(reader, REMOTE_KIND_put), 0);
	assert_equal(folder_files(scratch_path("remote/.tierfs/feed"))[0] != NULL, true);
}

Test(feed, a_short_outage_on_either_side_loses_nothing)
{
	use_s3();

	struct node *writer = start_with(10 * TICK, false), *reader = start_with(10 * TICK, true);

	proxy_inject(reader->proxy, .kind = FAULT_DROP);
	proxy_inject(writer->proxy, .kind = FAULT_DROP);
	note(writer, 2);
	assert_error(feed_flush(writer->feed, NULL), EAGAIN);
	proxy_heal(writer->proxy);
	wait_until(test_bucket_list(bucket, FEED_PREFIX)[0]);
	proxy_heal(reader->proxy);
	wait_until(reader->heard[2]);
	assert_equal(reader->gaps, 0);
}

Test(feed, being_cut_off_for_longer_than_the_retention_is_a_gap)
{
	use_s3();

	struct node *node = start_with(TICK / 2, false);

	let_poll(node, 1);
	proxy_inject(node->proxy, .kind = FAULT_DROP);
	fake_clock_run_for(RETENTION * 3 / 4);
	proxy_heal(node->proxy);
	wait_until(node->gaps);
}

Test(feed, an_overflowing_queue_tells_the_others_to_list)
{
	use_s3();

	struct node *writer = start_with(0, false), *reader = start_with(10 * TICK, true);

	proxy_inject(writer->proxy, .kind = FAULT_DROP);
	for (unsigned number = 0; number < NUMBERS; number++)
		note(writer, number);
	proxy_heal(writer->proxy);
	assert_ok(feed_flush(writer->feed, NULL));
	wait_until(reader->gaps);
	assert_that(reader->heard[0] && !reader->heard[NUMBERS - 1]);
}

Test(feed, a_hanging_remote_holds_up_neither_a_flush_nor_a_stop)
{
	use_s3();

	struct node *node = start_node();
	int hold = proxy_inject(node->proxy, .kind = FAULT_HOLD);

	note(node, 1);
	wait_until(proxy_hits(node->proxy, hold) >= 2);

	int64_t began = clock_now();

	assert_error(feed_flush(node->feed, &(struct cancel){.deadline = began + TICK}), ETIMEDOUT);
	feed_stop(node->feed);
	node->feed = NULL;
	/* The held requests would have timed out by themselves only after 10 s. */
	assert_that(clock_now() - began < 5 * SECOND);
}
