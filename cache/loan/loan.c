/*
 * Loans of memory files, to the kernel for passthrough and to clients. Nobody tells us when the
 * last mapping goes, so a loan lingers after its handles until a lease shows that we are alone
 * again. That test, and giving the file to the kernel, cost more than the rest of an open. So a
 * loan to readers first rests untested, in case the file is opened again, unless its room is
 * wanted.
 */
#include "cache/internal.h"

#include <fcntl.h>
#include <unistd.h>

#define REST SECOND
/* Testing them all may hold a request up. */
#define MOST_RESTING 4096
#define LINGER (20 * MILLISECOND)
#define TEST_BATCH 32

static uint64_t loan_charge(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	/* The floor keeps loans to half of the files that memory may hold, too. */
	uint64_t floor = engine->memory_budget.limit / engine->memory_file_limit;

	return node->row.pin == TIER_MEMORY ? 0 : max_u64(memory_footprint(engine, bytes), floor);
}

bool loan_fits(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	const struct holding *holding = node->content.holding;
	uint64_t more =
	        excess(loan_charge(engine, node, bytes), holding ? holding->lent_charge : 0);

	return !more ||
	       engine->lent + more <=
	               excess(engine->memory_budget.limit, engine->totals.memory_pinned_bytes) / 2;
}

bool loan_can_be_had(struct engine *engine, const struct node *node, uint64_t bytes)
{
	if (!memory_facts(engine->memory)->leases)
		return false;
	if (!loan_fits(engine, node, bytes) && bytes <= engine->memory_budget.limit / 2)
		loans_settle(engine, true);
	return loan_fits(engine, node, bytes);
}

static void unlist(struct engine *engine, struct holding *holding)
{
	engine->resting_count -= holding->resting;
	holding->resting = false;
	list_remove(&holding->loan_link);
}

void loan_end_rest(struct engine *engine, struct holding *holding)
{
	if (!holding->resting)
		return;
	unlist(engine, holding);
	list_append(&engine->lingering, &holding->loan_link);
}

static struct holding *longest_resting(const struct engine *engine)
{
	return CONTAINER_OF(engine->resting.next, struct holding, loan_link);
}

void loan_begin(struct engine *engine, struct node *node, uint64_t bytes)
{
	struct holding *holding = node->content.holding;
	uint64_t charge = max_u64(holding->lent_charge, loan_charge(engine, node, bytes));

	engine->lent += charge - holding->lent_charge;
	holding->lent_charge = charge;
	holding->lent = max_u64(holding->lent, max_u64(bytes, 1));
	holding->loan_users++;
	holding->loan_serial++;
	unlist(engine, holding);
	for (uint32_t i = 0; i < node->content.page_count; i++)
		page_set_leaving(engine, node->content.pages[i], false);
}

void loan_user_left(struct engine *engine, struct holding *holding)
{
	if (--holding->loan_users)
		return;
	/* What was appended meanwhile may be mapped too. */
	holding->lent = max_u64(holding->lent, holding->node->row.size);
	holding->lingering_since = holding->test_due = clock_now();
	holding->resting = !holding->shadowed && is_linked(holding->node);
	engine->resting_count += holding->resting;
	list_append(holding->resting ? &engine->resting : &engine->lingering, &holding->loan_link);
	if (engine->resting_count > MOST_RESTING)
		loan_end_rest(engine, longest_resting(engine));
	ticker_wake(&engine->reclaimer, list_empty(&engine->lingering) ? REST : LINGER);
}

/* Nobody else held the file when its serial was this. */
static void loan_end(struct engine *engine, struct holding *holding, uint32_t serial)
{
	struct node *node = holding->node ? node_hold(holding->node) : NULL;
	int err = node && holding->shadowed && (is_linked(node) || node->handles)
	                  ? content_absorb(engine, node)
	                  : 0;

	if (err)
		log_error("cannot take in what was written to %s through a mapping: %s",
		          node_shown(node).text, strerror(-err));
	if (node && !err && serial == holding->loan_serial && holding->written_directly)
		direct_writes_take_over(engine, node);
	if (serial == holding->loan_serial) {
		unlist(engine, holding);
		engine->lent -= holding->lent_charge;
		holding->lent = holding->lent_charge = 0;
		if (node && holding->shadowed) {
			holding->shadowed = false;
			node_writer_left(engine, node);
		}
		if (node)
			node_settle(engine, node);
		else
			ticker_wake(&engine->reclaimer, 0);
	}
	if (node)
		node_release(node);
}

static void test_loans(struct engine *engine, struct holding **holdings, size_t count)
{
	uint32_t serials[TEST_BATCH];
	int backing_ids[TEST_BATCH];
	bool shared[TEST_BATCH];
	struct passthrough passthrough = engine->passthrough;

	for (size_t i = 0; i < count; i++) {
		holdings[i]->testing = true;
		serials[i] = holdings[i]->loan_serial;
		backing_ids[i] = holdings[i]->backing_id;
		holdings[i]->backing_id = 0;
	}
	unlock(engine);
	for (size_t i = 0; i < count; i++) {
		if (backing_ids[i])
			passthrough.detach(passthrough.context, backing_ids[i]);
		shared[i] = memory_is_shared(holdings[i]->file);
	}
	lock(engine);
	int64_t now = clock_now();

	for (size_t i = 0; i < count; i++) {
		struct holding *holding = holdings[i];
		uint64_t age = excess((uint64_t)now, (uint64_t)holding->lingering_since);

		engine->attached -= backing_ids[i] != 0;
		/* The longer a mapping has lived, the less often it is looked at. */
		if (serials[i] == holding->loan_serial) {
			holding->test_due = now + (int64_t)min_u64(age / 4, SECOND);
			if (!shared[i])
				loan_end(engine, holding, serials[i]);
		}
		holding->testing = false;
		if (holding->node)
			node_signal(engine, holding->node);
	}
}

void loan_test(struct engine *engine, struct node *node)
{
	struct holding *holding;

	while ((holding = node->content.holding) && holding->testing)
		node_wait(engine, node, NULL);
	if (!holding || !holding->lent || holding->loan_users)
		return;
	loan_end_rest(engine, holding);
	test_loans(engine, &holding, 1);
	if (!list_empty(&engine->lingering))
		ticker_wake(&engine->reclaimer, LINGER);
}

int loans_test_shadows(struct engine *engine, const struct node *top)
{
	struct node **nodes = calloc(engine->memory_files + 1, sizeof(struct node *));
	size_t count = 0;

	if (!nodes)
		return -ENOMEM;
	list_each (link, &engine->lingering) {
		const struct holding *holding = CONTAINER_OF(link, struct holding, loan_link);

		if (holding->shadowed && node_is_under(holding->node, top))
			nodes[count++] = node_hold(holding->node);
	}
	for (size_t i = 0; i < count; i++) {
		loan_test(engine, nodes[i]);
		node_release(nodes[i]);
	}
	free(nodes);
	return 0;
}

int64_t loans_settle(struct engine *engine, bool eager)
{
	int64_t began = clock_now(), next = 0;
	size_t count;

	while (engine->resting_count &&
	       (eager || longest_resting(engine)->lingering_since + REST <= began))
		loan_end_rest(engine, longest_resting(engine));
	do {
		struct holding *due[TEST_BATCH];

		count = 0;
		next = 0;
		list_each (link, &engine->lingering) {
			struct holding *holding = CONTAINER_OF(link, struct holding, loan_link);
			int64_t at = holding->test_due + (eager ? 0 : LINGER);

			if (at <= began && !holding->testing)
				due[count++] = holding;
			next = next && next < at ? next : at;
			if (count == TEST_BATCH)
				break;
		}
		/* Those that stay go to the back, so that each round starts with new ones. */
		for (size_t i = 0; i < count; i++) {
			list_remove(&due[i]->loan_link);
			list_append(&engine->lingering, &due[i]->loan_link);
		}
		if (count)
			test_loans(engine, due, count);
	} while (count == TEST_BATCH && !engine->halting);
	if (list_empty(&engine->lingering) && !engine->resting_count)
		return 0;
	int64_t rested =
	        engine->resting_count ? longest_resting(engine)->lingering_since + REST : INT64_MAX;

	if (list_empty(&engine->lingering) || rested < next)
		next = rested;
	return (int64_t)max_u64((uint64_t)next, (uint64_t)(clock_now() + LINGER));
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

static int reopen(struct engine *engine, struct memory_file *file, int flags, int *fd)
{
	unlock(engine);
	int err = memory_reopen(file, flags, fd);

	lock(engine);
	return err;
}

int engine_lend(struct handle *handle, uint64_t to_read, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	lock(engine);
	if (!node_is_lendable(node) || !loan_can_be_had(engine, node, node->row.size) ||
	    !node_is_lendable(node))
		return leave(engine, -EAGAIN);
	loan_begin(engine, node, node->row.size);
	int err = reopen(engine, node->content.holding->file, O_RDONLY, fd);

	loan_user_left(engine, node->content.holding);
	engine->counters.read_bytes += err ? 0 : to_read;
	return leave(engine, err);
}

static int await_blank_room(struct engine *engine, const struct caller *caller, struct node *node,
                            uint64_t bytes)
{
	for (int err = 0; !err;) {
		memory_measure(engine);
		if (!loan_can_be_had(engine, node, bytes))
			return -EAGAIN;
		if (node->class != CLASS_CACHE && !disk_has_room(engine, bytes))
			err = disk_await_room(engine, caller, node, bytes);
		else if (!memory_has_room(engine, node, bytes))
			err = memory_await_room(engine, caller, node, bytes);
		else
			break;
		if (err)
			return err;
	}
	return 0;
}

/* The daemon allocates the pages, as each stays charged to the cgroup of whoever did. Waits. */
static int allocate_blank(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct memory_file *file = node->content.holding->file;
	uint64_t size = node->row.size;
	int64_t full_since = 0;
	int err;

	do {
		unlock(engine);
		err = memory_allocate(file, 0, size);
		if (!err)
			memory_fence(file, size);
		lock(engine);
	} while (err == -ENOSPC &&
	         !(err = memory_await_eviction(engine, caller, node, size, &full_since)));
	return err;
}

int engine_lend_blank(struct handle *handle, const struct caller *caller, uint64_t size, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	lock(engine);
	if (!(node->state & NODE_UNBORN) || node->row.size || node->content.holding)
		return leave(engine, -EINVAL);
	int err = !size || size > engine->memory_budget.limit
	                  ? -EAGAIN
	                  : await_blank_room(engine, caller, node, memory_footprint(engine, size));

	if (err)
		return leave(engine, err);
	node->row.size = size;
	err = holding_make(engine, node);
	for (uint32_t index = 0; !err && index < pages_in(size); index++)
		err = page_adopt(engine, node, index);
	if (err)
		return leave(engine, err);
	content_changed(engine, node);
	handle->blank = true;
	engine->counters.written_bytes += size;
	loan_begin(engine, node, size);
	err = allocate_blank(engine, caller, node);
	return leave(engine, err ? err : reopen(engine, node->content.holding->file, O_RDWR, fd));
}

int blank_take_back(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct holding *holding = handle->node->content.holding;

	unlock(engine);
	int err = memory_take_back(holding->file);

	lock(engine);
	if (err)
		return err;
	handle->blank = false;
	holding->loan_users--;
	loan_end(engine, holding, holding->loan_serial);
	return 0;
}
