/* Hit ratios on seeded synthetic traffic, against an LRU cache of the same size. */
#include "cache/policy/policy.h"

#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#define ACCESSES 60000
#define LANES 4
#define NAMES (1 << 17)
/* The percentage points that the policy may lose to LRU on traffic where only recency matters. */
#define NOISE 0.5

/* A request reads the longest cached prefix of its chain, and writes the missing blocks. */
static struct access {
	uint32_t name;
	bool begins_request;
	uint8_t lane; /* a lane runs one request at a time */
} trace[ACCESSES];
static bool lanes_share_a_thread;
static size_t trace_length;
static unsigned short seed[3] = {4, 5, 6};

static uint32_t below(uint32_t limit)
{
	return nrand48(seed) % limit;
}

static bool add(uint32_t name, bool begins_request)
{
	if (trace_length == ACCESSES)
		return false;
	trace[trace_length++] = (struct access){name % NAMES, begins_request, 0};
	return true;
}

/* Has the lanes take the requests in turn, and advance a block at a time in a random order. */
static void interleave(void)
{
	static struct access serial[ACCESSES];
	size_t next[LANES] = {0}, end[LANES] = {0}, taken = 0;

	memcpy(serial, trace, sizeof(serial));
	for (size_t done = 0; done < ACCESSES;) {
		uint32_t lane = below(LANES);

		if (next[lane] == end[lane] && taken < ACCESSES) {
			next[lane] = taken++;
			while (taken < ACCESSES && !serial[taken].begins_request)
				taken++;
			end[lane] = taken;
		}
		if (next[lane] < end[lane]) {
			trace[done] = serial[next[lane]++];
			trace[done++].lane = lane;
		}
	}
}

static size_t lru_hits(size_t capacity)
{
	size_t *last_use = calloc(NAMES, sizeof(*last_use)); /* its position + 1; 0 if not held */
	size_t hits = 0, held = 0, oldest = 0;
	bool unbroken[LANES] = {0};

	cr_assert_not_null(last_use);
	for (size_t i = 0; i < trace_length; i++) {
		size_t *last = &last_use[trace[i].name];
		bool *hit = &unbroken[trace[i].lane];

		*hit = (*hit || trace[i].begins_request) && *last;
		hits += *hit;
		held += !*last;
		*last = i + 1;
		for (; held > capacity; oldest++) {
			if (last_use[trace[oldest].name] == oldest + 1) {
				last_use[trace[oldest].name] = 0;
				held--;
			}
		}
	}
	free(last_use);
	return hits;
}

static size_t policy_hits(size_t capacity)
{
	struct policy *policy;
	size_t hits = 0, held = 0;
	bool unbroken[LANES] = {0};

	cr_assert_eq(policy_create(NAMES, &policy), 0);
	for (size_t i = 0; i < trace_length; i++) {
		uint64_t name = trace[i].name;
		uint32_t thread = lanes_share_a_thread ? 1 : 1 + trace[i].lane;
		bool *hit = &unbroken[trace[i].lane], present = policy_holds(policy, name);
		bool reading = *hit || trace[i].begins_request;

		*hit = reading && present;
		hits += *hit;
		if (reading && !present)
			policy_miss(policy, thread);
		if (!present)
			policy_miss(policy, thread);
		if (*hit || !present)
			policy_use(policy,
			           &(struct policy_use){name, name + 1, MIB, thread, !present});
		for (held += !present; held > capacity; held--)
			policy_evict(policy);
	}
	policy_destroy(policy);
	return hits;
}

static void expect_lead(size_t capacity, double points)
{
	double ours = 100.0 * policy_hits(capacity) / ACCESSES;
	double lru = 100.0 * lru_hits(capacity) / ACCESSES;

	cr_expect_geq(ours, lru + points, "holding %zu%s: %.1f %%, LRU %.1f %%", capacity,
	              lanes_share_a_thread ? " on a shared thread" : "", ours, lru);
}

static void expect_no_worse(void)
{
	for (size_t capacity = 200; capacity <= 5000; capacity *= 5)
		expect_lead(capacity, -NOISE);
}

/* Interleaves the requests, with a thread for each lane and then with one for all. */
static void expect_no_worse_when_interleaved(void)
{
	interleave();
	for (int shared = 0; shared < 2; shared++) {
		lanes_share_a_thread = shared;
		expect_lead(300, -NOISE);
		expect_lead(700, -NOISE);
	}
}

/* Zipf's law with an exponent of 1. */
static uint32_t popular(uint32_t names)
{
	return (uint32_t)pow(names, erand48(seed));
}

Test(traffic, popular_files)
{
	while (add(popular(20000), true))
		;
	expect_lead(500, 5);
	expect_no_worse();
}

Test(traffic, scans_between_popular_files)
{
	for (uint32_t i = 0; add(i % 5000 < 1500 ? 3000 + i : popular(3000), true); i++)
		;
	expect_lead(500, 3);
	expect_no_worse();
}

/* LRU has no hit in a loop that does not fit. Keeping two thirds of it would hit in 66 %. */
Test(traffic, a_loop)
{
	for (uint32_t i = 0; add(i % 1500, true); i++)
		;
	expect_lead(1000, 40);
	expect_no_worse();
}

Test(traffic, a_working_set_that_jumps)
{
	for (uint32_t i = 0; add(i / 8000 * 800 + below(800), true); i++)
		;
	expect_no_worse();
}

Test(traffic, a_working_set_that_slides)
{
	for (uint32_t i = 0; add(i / 5 + below(800), true); i++)
		;
	expect_no_worse();
}

Test(traffic, files_that_are_read_once_after_a_delay)
{
	for (uint32_t i = 0; add(i + 400, true) && add(i, true); i++)
		;
	expect_lead(500, 30);
	/* Not all fit until they are read, so those that have waited longest have to stay. */
	expect_lead(300, 15);
	expect_no_worse();
	interleave();
	expect_lead(1000, -NOISE);
}

/* Conversations that grow a turn at a time, and this share of requests that never come back. */
static void add_conversations(double one_off_share)
{
	enum { OPEN = 60, LONGEST = 200 };
	uint32_t first[OPEN] = {0}, length[OPEN] = {0}, unused = 0;

	while (trace_length < ACCESSES) {
		uint32_t turn = 1 + below(10), which = below(OPEN);

		if (erand48(seed) < one_off_share) {
			for (uint32_t i = 0; i < 3 * turn; i++)
				add(unused++, i == 0);
			continue;
		}
		if (!length[which] || length[which] + turn > LONGEST || below(8) == 0) {
			first[which] = unused;
			length[which] = 0;
			unused += LONGEST;
		}
		length[which] += turn;
		for (uint32_t i = 0; i < length[which]; i++)
			add(first[which] + i, i == 0);
	}
}

Test(traffic, conversations)
{
	add_conversations(0);
	expect_no_worse();
}

Test(traffic, conversations_among_one_off_requests)
{
	add_conversations(0.7);
	expect_lead(2000, 5);
	expect_no_worse();
}

Test(traffic, interleaved_conversations)
{
	add_conversations(0);
	expect_no_worse_when_interleaved();
}

static void add_document(uint32_t number, uint32_t blocks)
{
	for (uint32_t i = 0; i < blocks; i++)
		add(number * 64 + i, i == 0);
}

Test(traffic, interleaved_documents_from_a_set_that_slides)
{
	for (uint32_t i = 0; trace_length < ACCESSES; i++) {
		uint32_t number = i / 5 + below(60);

		add_document(number, 1 + number * 7 % 30);
	}
	expect_no_worse_when_interleaved();
}

/* What is learnt in the first half, that a file is dead once it is read, is wrong in the second. */
Test(traffic, falls_back_when_what_it_has_learnt_stops_being_true)
{
	for (uint32_t i = 0; trace_length < ACCESSES / 2; i++) {
		add(i + 100, true);
		add(i, true);
	}
	for (uint32_t i = 0; add(ACCESSES + i / 5 + below(400), true); i++)
		;
	expect_lead(500, -NOISE);
}

/* Only the length of a first request tells whether it will come back. */
Test(traffic, short_requests_that_come_back_among_longer_ones_that_do_not)
{
	for (uint32_t i = 0; trace_length < ACCESSES; i++) {
		for (uint32_t block = 0; block < 5; block++)
			add(8 * (i + 100) + block, block == 0);
		for (uint32_t block = 0; block < 20; block++)
			add(30000 + 20 * i + block, block == 0);
		for (uint32_t block = 0; block < 7; block++)
			add(8 * i + block, block == 0);
	}
	expect_lead(1000, 8);
}

/* Hot ends go in such a loop. A request's first blocks are that old while it reads the others. */
Test(traffic, hot_ends_spare_what_a_long_request_has_yet_to_read)
{
	enum { DOCUMENTS = 20, BLOCKS = 200, CAPACITY = 3000 };
	uint64_t unused = (uint64_t)DOCUMENTS * BLOCKS;
	size_t held = 0, hits = 0, lost = 0;
	struct policy *policy;

	cr_assert_eq(policy_create(NAMES, &policy), 0);
	for (uint64_t request = 0; request < ACCESSES / BLOCKS; request++) {
		uint64_t first = request % DOCUMENTS * BLOCKS, cached = 0;

		while (cached < BLOCKS && policy_holds(policy, first + cached))
			cached++;
		policy_miss(policy, 1);
		for (uint64_t name = first; name < first + BLOCKS; name++) {
			bool present = policy_holds(policy, name);

			hits += present;
			lost += !present && name < first + cached;
			policy_use(policy, &(struct policy_use){name, name + 1, MIB, 1, !present});
			held += !present;
			/* Another client's writes call for room meanwhile. */
			if (name % 8 == 0) {
				unused++;
				policy_use(policy,
				           &(struct policy_use){unused, unused + 1, MIB, 2, true});
				held++;
			}
			for (; held > CAPACITY; held--)
				policy_evict(policy);
		}
	}
	policy_destroy(policy);
	cr_expect_gt(hits, ACCESSES / 3);
	/* A cold end can still come due just before it is read, which costs one hit in a hundred.
	 */
	cr_expect_lt(lost, hits / 64, "%zu lost, %zu hits", lost, hits);
}
