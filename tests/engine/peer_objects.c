/* Objects that members get from each other, peers that misbehave, and the stream. */
#include "cache/fleet/private.h"
#include "tests/engine/members.h"

#define SIZE (3 * MIB)
#define WEIGHTS (17 * MIB)

struct pair {
	struct rig *holder, *reader;
};

/* The holder has uploaded f, and the reader knows of it. */
static struct pair start_pair(const char *class, int64_t peer_timeout)
{
	struct test_bucket *bucket = test_bucket_create();
	struct rig *holder = start_member(.bucket = bucket, .class = class);

	assert_ok(rig_put(holder, "f", 1, SIZE));
	rig_sync(holder);
	await_announcements(holder);
	return (struct pair){holder, start_member(.bucket = bucket, .class = class,
	                                          .peer_timeout = peer_timeout)};
}

EngineTest(peer_objects, come_from_a_holder_of_the_very_version_that_the_bucket_has)
{
	struct pair pair = start_pair("keep", 0);

	assert_ok(verify_shared(pair.reader, "f", 1, SIZE));
	assert_equal(counter_of(pair.reader, peer_hits), 1);
	assert_equal(counter_of(pair.reader, downloaded_bytes), 0);

	test_bucket_put_sample(pair.reader->bucket, "f", 2, SIZE);
	rig_refresh(pair.reader);
	assert_ok(verify_shared(pair.reader, "f", 2, SIZE));
	assert_equal(counter_of(pair.reader, downloaded_bytes), SIZE);
}

EngineTest(peer_objects, do_not_come_from_a_holder_that_has_changed_its_file)
{
	struct pair pair = start_pair("keep", 0);
	struct handle *handle = rig_opened(pair.holder, "f", O_WRONLY);

	proxy_inject(pair.holder->proxy, .kind = FAULT_HOLD, .methods = "PUT");
	assert_ok(rig_write_at(handle, 2, 0, SIZE));
	assert_ok(verify_shared(pair.reader, "f", 1, SIZE));
	assert_equal(counter_of(pair.reader, peer_hits), 0);
	assert_ok(rig_close(handle));
}

static bool can_refresh(struct rig *rig)
{
	return !engine_refresh(rig->engine, &as_root, ENGINE_ROOT, &findings_create()->report);
}

EngineTest(peer_objects, are_hits_while_the_bucket_is_down)
{
	struct pair pair = start_pair("cache", 0);

	proxy_inject(pair.reader->proxy, .kind = FAULT_DROP);
	wait_until(!can_refresh(pair.reader) && gauge_of(pair.reader, remote_failing));
	assert_ok(verify_shared(pair.reader, "f", 1, SIZE));
	assert_equal(counter_of(pair.reader, peer_hits), 1);
}

static int read_weights(struct rig *rig)
{
	return rig_verify(rig, "weights", 1, WEIGHTS);
}

EngineTest(peer_objects, are_downloaded_once_by_members_that_load_them_together)
{
	struct test_bucket *bucket = test_bucket_create();
	struct background *readers[3];
	struct rig *rigs[3];
	uint64_t downloaded = 0, hits = 0;

	test_bucket_put_sample(bucket, "weights", 1, WEIGHTS);
	for (size_t i = 0; i < COUNT_OF(rigs); i++)
		rigs[i] = start_member(.bucket = bucket, .memory = 64 * MIB);
	for (size_t i = 0; i < COUNT_OF(rigs); i++)
		readers[i] = background_start(read_weights, rigs[i]);
	for (size_t i = 0; i < COUNT_OF(rigs); i++)
		assert_ok(background_result(readers[i]));
	for (size_t i = 0; i < COUNT_OF(rigs); i++) {
		downloaded += counter_of(rigs[i], downloaded_bytes);
		hits += counter_of(rigs[i], peer_hits);
	}
	assert_that(downloaded <= WEIGHTS / 5 * 6, "%.2f copies", (double)downloaded / WEIGHTS);
	assert_that(hits >= 2);
}

EngineTest(peer_objects, that_are_large_come_in_part_from_whoever_has_downloaded_that_part)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "large", 1, ENGINE_WHOLE_FILE + MIB);
	for (uint64_t turn = 0; turn < 2; turn++) {
		struct rig *rig = start_member(.bucket = bucket);
		struct handle *handle = rig_opened(rig, "large", O_RDONLY);

		assert_ok(rig_verify_at(handle, 1, 40 * MIB, 1000));
		engine_close(handle);
		assert_equal(counter_of(rig, peer_hits), turn);
		assert_equal(counter_of(rig, downloaded_bytes), turn ? 0 : ENGINE_PAGE);
	}
}

/* A handler in the place of a member's own, which answers every request with other bytes. */
struct impostor {
	bool hashes_match, hangs;
	atomic_uint requests;
};

static int open_wrongly(void *context, const struct peer_range *range, const struct cancel *cancel,
                        struct peer_reply *reply)
{
	struct impostor *impostor = context;

	impostor->requests++;
	while (impostor->hangs && !cancel_check(cancel))
		let_pass(MILLISECOND);
	*reply = (struct peer_reply){.data = sample_bytes(99, range->length),
	                             .fd = -1,
	                             .hash_count = 1 + pages_in(range->length)};
	for (uint32_t i = 0; impostor->hashes_match && i + 1 < reply->hash_count; i++)
		reply->hashes[1 + i] = page_hash((const char *)reply->data + page_offset(i),
		                                 page_span(i, range->length));
	return impostor->hangs ? -EBUSY : 0;
}

static void release_nothing(void *context, struct peer_reply *reply)
{
	(void)context, (void)reply;
}

static struct impostor *replace_handler(struct rig *rig, bool hashes_match, bool hangs)
{
	struct impostor *impostor = test_alloc(sizeof(*impostor));

	impostor->hashes_match = hashes_match;
	impostor->hangs = hangs;
	peer_serve(rig->peers, NULL);
	peer_serve(rig->peers, &(struct peer_handler){open_wrongly, release_nothing, impostor});
	return impostor;
}

static void assert_bucket_serves(struct pair pair)
{
	assert_ok(verify_shared(pair.reader, "f", 1, SIZE));
	rig_sync(pair.reader);
	assert_that(test_bucket_has_sample(pair.reader->bucket, "f", 1, SIZE));
	assert_equal(counter_of(pair.reader, peer_hits) + gauge_of(pair.reader, remote_failing), 0);
}

EngineTest(peer_objects, come_from_the_bucket_if_a_peers_pages_fail_their_hashes)
{
	struct pair pair = start_pair("cache", 0);

	replace_handler(pair.holder, false, false);
	assert_bucket_serves(pair);
	assert_that(counter_of(pair.reader, checksum_failures));
}

EngineTest(peer_objects, come_from_the_bucket_if_a_peers_file_fails_its_checksum)
{
	struct pair pair = start_pair("cache", 0);

	replace_handler(pair.holder, true, false);
	assert_bucket_serves(pair);
	assert_that(counter_of(pair.reader, checksum_failures));
}

EngineTest(peer_objects, come_from_the_bucket_if_a_peer_hangs)
{
	struct pair pair = start_pair("keep", PEER_PATIENCE);
	struct impostor *impostor = replace_handler(pair.holder, false, true);

	assert_bucket_serves(pair);
	assert_that(impostor->requests <= 1);
}

EngineTest(peer_objects, that_only_a_wrong_peer_has_are_misses)
{
	struct rig *holder = start_member(.class = "cache"),
	           *reader = start_member(.class = "cache");

	share(holder, "f", 1, SIZE);
	struct impostor *impostor = replace_handler(holder, true, false);

	assert_error(rig_verify(reader, "f", 1, SIZE), ENOENT);
	wait_until(impostor->requests);
	assert_ok(verify_shared(holder, "f", 1, SIZE));
}

static bool has_duty(struct rig *rig)
{
	return rig->engine->fleet->duty != FEED_READS_ALL;
}

EngineTest(peer_objects, are_told_of_on_the_stream_while_one_member_reads_the_feed)
{
	struct test_bucket *bucket = test_bucket_create();
	struct rig *a = start_member(.bucket = bucket, .refresh = 3600 * SECOND);
	struct rig *b = start_member(.bucket = bucket, .refresh = 3600 * SECOND);
	struct rig *outsider = start_engine(.bucket = bucket, .refresh = 3600 * SECOND);

	wait_until(has_duty(a) && has_duty(b));
	assert_ok(rig_put(a, "from-a-member", 1, 1000));
	rig_sync(a);
	wait_until(rig_has(b, "from-a-member") && rig_has(outsider, "from-a-member"));
	assert_equal(proxy_count(b->proxy, "GET", KEY(FEED_PREFIX)), 0);

	assert_ok(rig_put(outsider, "from-outside", 2, 1000));
	rig_sync(outsider);
	wait_until(rig_has(a, "from-outside") && rig_has(b, "from-outside"));

	/* What a member could not put on the stream reaches the others through the bucket. */
	test_valkey_kill(the_valkey());
	assert_ok(rig_unlink(a, "from-a-member"));
	rig_sync(a);
	wait_until(!rig_has(b, "from-a-member"));
}
