/* The life of a loan, from its first user until a test ends it. loan.h has the diagram. */
#include "cache/loan/private.h"

#include "cache/node/commit.h"

/* How long a loan stays cached. */
#define CACHED_FOR SECOND
/* The most loans that stay cached. A request that needs their room may have to test them all. */
#define MAX_CACHED 4096
/* How long the timer leaves a draining loan alone, beyond its due time. */
#define TEST_DELAY (20 * MILLISECOND)
/* The most loans that are tested for one release of the lock. */
#define TEST_BATCH 32
/* The most that are looked at in one hold of it (L5). */
#define LOOK_BATCH 1024

uint64_t unpinned_memory(const struct engine *engine)
{
	return excess(engine->memory_budget.limit, stored_totals(engine)->memory_pinned_bytes);
}

uint64_t memory_share(const struct engine *engine, uint64_t bytes)
{
	return max_u64(memory_footprint(engine, bytes),
	               engine->memory_budget.limit / engine->memory_file_limit);
}

static uint64_t loan_charge(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	return node->row.pin == TIER_MEMORY ? 0 : memory_share(engine, bytes);
}

bool loan_is_allowed(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	const struct resident_file *resident = node->content.resident;
	uint64_t more =
	        excess(loan_charge(engine, node, bytes), resident ? resident->loan.charge : 0);

	return memory_facts(engine->memory)->leases &&
	       (!more || engine->loans->charged + more <= unpinned_memory(engine) / 2);
}

bool loan_make_room(struct engine *engine, const struct node *node, uint64_t bytes)
{
	if (!memory_facts(engine->memory)->leases)
		return false;
	if (!loan_is_allowed(engine, node, bytes) && bytes <= engine->memory_budget.limit / 2)
		loans_test_due(engine, true);
	return loan_is_allowed(engine, node, bytes);
}

/* Takes the loan off whichever list it is on. */
static void unlist(struct loans *loans, struct loan *loan)
{
	loans->cached_count -= loan->cached;
	loans->draining_count -= !loan->cached && list_linked(&loan->link);
	loan->cached = false;
	list_remove(&loan->link);
}

void loan_drain(struct engine *engine, struct resident_file *resident)
{
	assert_locked(engine);
	if (!resident->loan.cached)
		return;
	unlist(engine->loans, &resident->loan);
	list_append(&engine->loans->draining, &resident->loan.link);
	engine->loans->draining_count++;
}

static struct resident_file *oldest_cached(const struct loans *loans)
{
	return CONTAINER_OF(loans->cached.next, struct resident_file, loan.link);
}

/* When the oldest cached loan is to start draining, or INT64_MAX if there is none. */
static int64_t next_drain_time(const struct loans *loans)
{
	return loans->cached_count ? oldest_cached(loans)->loan.unused_since + CACHED_FOR
	                           : INT64_MAX;
}

static void extend(struct engine *engine, struct node *node, uint64_t bytes)
{
	struct loan *loan = &node->content.resident->loan;

	if (bytes <= loan->lent)
		return;
	loan->lent = bytes;
	journal_note(engine, node);
}

void loan_begin(struct engine *engine, struct node *node, uint64_t bytes)
{
	struct loan *loan = &node->content.resident->loan;
	uint64_t charge = max_u64(loan->charge, loan_charge(engine, node, bytes));

	engine->loans->charged += charge - loan->charge;
	loan->charge = charge;
	extend(engine, node, max_u64(bytes, 1));
	loan->users++;
	loan->serial++;
	unlist(engine->loans, loan);
	/* Evictions that have started are cancelled (B1). */
	for (uint32_t i = 0; i < node->content.page_count; i++)
		page_set_evicting(engine, node->content.pages[i], false);
}

void loan_user_left(struct engine *engine, struct resident_file *resident)
{
	struct loans *loans = engine->loans;
	struct loan *loan = &resident->loan;

	assert_rule(B3, loan->users && !list_linked(&loan->link));
	if (--loan->users)
		return;
	/* What was appended meanwhile may be mapped too. */
	extend(engine, resident->node, resident->node->row.size);
	loan->unused_since = loan->test_due = clock_now();
	loan->cached = !loan->mapped_writable && is_linked(resident->node);
	loans->cached_count += loan->cached;
	loans->draining_count += !loan->cached;
	list_append(loan->cached ? &loans->cached : &loans->draining, &loan->link);
	if (loans->cached_count > MAX_CACHED)
		loan_drain(engine, oldest_cached(loans));
	timer_wake(engine, TIMER_RECLAIM_MEMORY,
	           list_empty(&loans->draining) ? CACHED_FOR : TEST_DELAY);
}

void loan_end(struct engine *engine, struct resident_file *resident, uint32_t serial)
{
	struct loan *loan = &resident->loan;
	struct node *node = resident->node ? node_hold(resident->node) : NULL;
	bool may_be_read = node && (is_linked(node) || node->handles);
	int err = may_be_read && loan->mapped_writable ? content_import_writes(engine, node) : 0;

	if (err)
		log_error("cannot take in what was written to %s through a mapping: %s",
		          node_display_path(node).text, strerror(-err));
	if (node && !err && serial == loan->serial && loan->written_directly && !node->content.busy)
		direct_writes_reallocate(engine, node);
	/*
	 * Both of those calls wait, so the loan may have had a new user by now. One whose file was
	 * too busy to be reallocated goes on draining, and is tested again.
	 */
	if (serial == loan->serial && !(node && !err && loan->written_directly)) {
		assert_rule(B2, !loan->users);
		unlist(engine->loans, loan);
		engine->loans->charged -= loan->charge;
		loan->lent = loan->charge = 0;
		if (node && loan->mapped_writable) {
			loan->mapped_writable = false;
			node_writer_left(engine, node);
		}
		if (node) {
			journal_note(engine, node);
			node_changed(engine, node, CHANGED_USERS);
		} else {
			timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
		}
	}
	if (node)
		node_release(node);
}

/*
 * Tests draining loans, and ends those that nobody holds. A backing id keeps the file open in the
 * kernel, so it is detached first. `testing` keeps each resident file from being freed. Waits.
 */
static void test_loans(struct engine *engine, struct resident_file **residents, size_t count)
{
	uint32_t serials[TEST_BATCH];
	int backing_ids[TEST_BATCH];
	bool shared[TEST_BATCH];
	struct passthrough passthrough = engine->loans->passthrough;

	for (size_t i = 0; i < count; i++) {
		struct loan *loan = &residents[i]->loan;

		assert_rule(B2, !loan->users && !loan->testing);
		loan->testing = true;
		serials[i] = loan->serial;
		backing_ids[i] = loan->backing_id;
		loan->backing_id = 0;
	}
	engine_unlock(engine);
	for (size_t i = 0; i < count; i++) {
		if (backing_ids[i])
			passthrough.detach(passthrough.context, backing_ids[i]);
		shared[i] = memory_is_shared(residents[i]->file);
	}
	engine_lock(engine);
	int64_t now = clock_now();

	for (size_t i = 0; i < count; i++) {
		struct resident_file *resident = residents[i];
		uint64_t age = excess((uint64_t)now, (uint64_t)resident->loan.unused_since);

		engine->loans->attached -= backing_ids[i] != 0;
		if (serials[i] == resident->loan.serial) {
			/* The longer a mapping has lived, the less often it is tested. */
			resident->loan.test_due = now + (int64_t)min_u64(age / 4, SECOND);
			if (!shared[i])
				loan_end(engine, resident, serials[i]);
		}
		resident->loan.testing = false;
		if (resident->node)
			node_signal(engine, resident->node);
	}
}

void loan_test(struct engine *engine, struct node *node)
{
	struct resident_file *resident;

	assert_locked(engine);
	while ((resident = node->content.resident) && resident->loan.testing)
		node_wait(engine, node, NULL);
	if (!resident || !resident->loan.lent || resident->loan.users)
		return;
	loan_drain(engine, resident);
	test_loans(engine, &resident, 1);
	if (!list_empty(&engine->loans->draining))
		timer_wake(engine, TIMER_RECLAIM_MEMORY, TEST_DELAY);
}

int loans_test_writable(struct engine *engine, const struct node *top)
{
	struct node **nodes = calloc(engine->loans->draining_count + 1, sizeof(struct node *));
	size_t count = 0;

	if (!nodes)
		return -ENOMEM;
	forbid_waits(engine);
	list_each (link, &engine->loans->draining) {
		const struct resident_file *resident =
		        CONTAINER_OF(link, struct resident_file, loan.link);

		if (resident->loan.mapped_writable && node_is_under(resident->node, top))
			nodes[count++] = node_hold(resident->node);
	}
	allow_waits(engine);
	for (size_t i = 0; i < count; i++) {
		loan_test(engine, nodes[i]);
		node_release(nodes[i]);
	}
	free(nodes);
	return 0;
}

/* One round of the draining loans. */
struct round {
	int64_t due_by;    /* the tests that were due by then are made */
	int64_t next_test; /* the earliest due time among the loans that it has looked at */
	uint64_t left;     /* how many it has yet to look at */
};

/* Picks a batch of loans to test. Those that it looks at go to the back of the list. */
static size_t pick_due(struct loans *loans, struct round *round, struct resident_file **due)
{
	size_t count = 0;

	for (uint64_t looks = min_u64(loans->draining_count, LOOK_BATCH);
	     looks && count < TEST_BATCH; looks--) {
		struct resident_file *resident =
		        CONTAINER_OF(list_shift(&loans->draining), struct resident_file, loan.link);
		struct loan *loan = &resident->loan;

		list_append(&loans->draining, &loan->link);
		if (loan->test_due <= round->due_by && !loan->testing)
			due[count++] = resident;
		round->next_test = clock_earlier(round->next_test, loan->test_due);
		round->left = excess(round->left, 1);
	}
	round->left = min_u64(round->left, loans->draining_count);
	return count;
}

int64_t loans_test_due(struct engine *engine, bool eager)
{
	struct loans *loans = engine->loans;
	int64_t began = clock_now(), delay = eager ? 0 : TEST_DELAY;
	size_t count;

	assert_locked(engine);
	while (loans->cached_count && (eager || next_drain_time(loans) <= began))
		loan_drain(engine, oldest_cached(loans));
	/* No loan's test is due later than in a second. */
	struct round round = {began - delay, began + SECOND, loans->draining_count};

	do {
		struct resident_file *due[TEST_BATCH];

		count = pick_due(loans, &round, due);
		if (count)
			test_loans(engine, due, count);
		else if (round.left)
			engine_pause(engine);
	} while ((count == TEST_BATCH || round.left) && !engine->halting);
	int64_t next = next_drain_time(loans);

	if (!list_empty(&loans->draining) && round.next_test < next - delay)
		next = round.next_test + delay;
	if (next == INT64_MAX)
		return 0;
	return (int64_t)max_u64((uint64_t)next, (uint64_t)(clock_now() + TEST_DELAY));
}

bool node_is_lendable(const struct node *node)
{
	const struct content *content = &node->content;

	if (node->writers || !node->row.size || content->page_count != pages_in(node->row.size) ||
	    node->state & NODE_FROZEN)
		return false;
	for (uint32_t i = 0; i < content->page_count; i++)
		if (page_source(node, content->pages[i], i) != TIER_MEMORY)
			return false;
	return true;
}

void loan_resume(struct engine *engine, struct node *node, const struct loan *saved)
{
	struct loan *loan = &node->content.resident->loan;

	loan_begin(engine, node, saved->lent);
	node->writers += loan->mapped_writable = saved->mapped_writable;
	loan->direct = saved->direct;
	loan->written_directly = saved->written_directly;
	loan->preallocated = saved->preallocated;
	if (saved->direct)
		loan->times_full = memory_times_full(engine->memory);
}

void loan_resume_end(struct engine *engine, struct node *node, const struct loan *saved)
{
	if (saved->direct)
		direct_writes_import(engine, node);
	loan_user_left(engine, node->content.resident);
}

void loans_detach_all(struct engine *engine)
{
	assert_locked(engine);
	while (engine->loans->attached) {
		loans_test_due(engine, true);
		engine_yield(engine);
	}
}

int loans_create(struct engine *engine)
{
	engine->loans = calloc(1, sizeof(*engine->loans));
	if (!engine->loans)
		return -ENOMEM;
	list_init(&engine->loans->cached);
	list_init(&engine->loans->draining);
	list_init(&engine->loans->copies);
	return 0;
}

void loans_destroy(struct engine *engine)
{
	free(engine->loans);
}

uint64_t loans_bytes(const struct engine *engine)
{
	return engine->loans->charged;
}
