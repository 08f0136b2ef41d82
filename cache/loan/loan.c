/*
 * Loans of memory files, to the kernel for passthrough and to clients. Nobody tells us when the
 * last mapping goes, so a loan lingers after its handles until a lease shows that we are alone
 * again. That test, and giving the file to the kernel, cost more than the rest of an open. So a
 * loan to readers first rests untested, in case the file is opened again, unless its room is
 * wanted.
 */
#include "cache/loan/private.h"

#include "cache/node/commit.h"
#include "cache/space/space.h"

#include <fcntl.h>
#include <unistd.h>

#define REST SECOND
/* Testing them all may hold a request up. */
#define MAX_RESTING 4096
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
	const struct resident_file *resident = node->content.resident;
	uint64_t more =
	        excess(loan_charge(engine, node, bytes), resident ? resident->loan.charge : 0);

	return !more ||
	       engine->loans->lent + more <= excess(engine->memory_budget.limit,
	                                            stored_totals(engine)->memory_pinned_bytes) /
	                                             2;
}

bool loan_can_be_had(struct engine *engine, const struct node *node, uint64_t bytes)
{
	if (!memory_facts(engine->memory)->leases)
		return false;
	if (!loan_fits(engine, node, bytes) && bytes <= engine->memory_budget.limit / 2)
		loans_test_due(engine, true);
	return loan_fits(engine, node, bytes);
}

static void unlist(struct engine *engine, struct resident_file *resident)
{
	engine->loans->resting_count -= resident->loan.resting;
	resident->loan.resting = false;
	list_remove(&resident->loan.link);
}

void loan_end_rest(struct engine *engine, struct resident_file *resident)
{
	if (!resident->loan.resting)
		return;
	unlist(engine, resident);
	list_append(&engine->loans->lingering, &resident->loan.link);
}

static struct resident_file *longest_resting(const struct engine *engine)
{
	return CONTAINER_OF(engine->loans->resting.next, struct resident_file, loan.link);
}

void loan_begin(struct engine *engine, struct node *node, uint64_t bytes)
{
	struct resident_file *resident = node->content.resident;
	uint64_t charge = max_u64(resident->loan.charge, loan_charge(engine, node, bytes));

	engine->loans->lent += charge - resident->loan.charge;
	resident->loan.charge = charge;
	resident->loan.lent = max_u64(resident->loan.lent, max_u64(bytes, 1));
	resident->loan.users++;
	resident->loan.serial++;
	unlist(engine, resident);
	for (uint32_t i = 0; i < node->content.page_count; i++)
		page_set_evicting(engine, node->content.pages[i], false);
}

void loan_user_left(struct engine *engine, struct resident_file *resident)
{
	if (--resident->loan.users)
		return;
	/* What was appended meanwhile may be mapped too. */
	resident->loan.lent = max_u64(resident->loan.lent, resident->node->row.size);
	resident->loan.lingering_since = resident->loan.test_due = clock_now();
	resident->loan.resting = !resident->loan.mapped_writable && is_linked(resident->node);
	engine->loans->resting_count += resident->loan.resting;
	list_append(resident->loan.resting ? &engine->loans->resting : &engine->loans->lingering,
	            &resident->loan.link);
	if (engine->loans->resting_count > MAX_RESTING)
		loan_end_rest(engine, longest_resting(engine));
	timer_wake(engine, TIMER_RECLAIM_MEMORY,
	           list_empty(&engine->loans->lingering) ? REST : LINGER);
}

/* Nobody else held the file when its serial was this. */
static void loan_end(struct engine *engine, struct resident_file *resident, uint32_t serial)
{
	struct node *node = resident->node ? node_hold(resident->node) : NULL;
	int err = node && resident->loan.mapped_writable && (is_linked(node) || node->handles)
	                  ? content_import_writes(engine, node)
	                  : 0;

	if (err)
		log_error("cannot take in what was written to %s through a mapping: %s",
		          node_display_path(node).text, strerror(-err));
	if (node && !err && serial == resident->loan.serial && resident->loan.written_directly)
		direct_writes_take_over(engine, node);
	if (serial == resident->loan.serial) {
		unlist(engine, resident);
		engine->loans->lent -= resident->loan.charge;
		resident->loan.lent = resident->loan.charge = 0;
		if (node && resident->loan.mapped_writable) {
			resident->loan.mapped_writable = false;
			node_writer_left(engine, node);
		}
		if (node)
			node_changed(engine, node, CHANGED_USERS);
		else
			timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	}
	if (node)
		node_release(node);
}

static void test_loans(struct engine *engine, struct resident_file **residents, size_t count)
{
	uint32_t serials[TEST_BATCH];
	int backing_ids[TEST_BATCH];
	bool shared[TEST_BATCH];
	struct passthrough passthrough = engine->loans->passthrough;

	for (size_t i = 0; i < count; i++) {
		residents[i]->loan.testing = true;
		serials[i] = residents[i]->loan.serial;
		backing_ids[i] = residents[i]->loan.backing_id;
		residents[i]->loan.backing_id = 0;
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
		uint64_t age = excess((uint64_t)now, (uint64_t)resident->loan.lingering_since);

		engine->loans->attached -= backing_ids[i] != 0;
		/* The longer a mapping has lived, the less often it is looked at. */
		if (serials[i] == resident->loan.serial) {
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

	while ((resident = node->content.resident) && resident->loan.testing)
		node_wait(engine, node, NULL);
	if (!resident || !resident->loan.lent || resident->loan.users)
		return;
	loan_end_rest(engine, resident);
	test_loans(engine, &resident, 1);
	if (!list_empty(&engine->loans->lingering))
		timer_wake(engine, TIMER_RECLAIM_MEMORY, LINGER);
}

int loans_test_writable(struct engine *engine, const struct node *top)
{
	struct node **nodes = calloc(memory_usage(engine)->files + 1, sizeof(struct node *));
	size_t count = 0;

	if (!nodes)
		return -ENOMEM;
	list_each (link, &engine->loans->lingering) {
		const struct resident_file *resident =
		        CONTAINER_OF(link, struct resident_file, loan.link);

		if (resident->loan.mapped_writable && node_is_under(resident->node, top))
			nodes[count++] = node_hold(resident->node);
	}
	for (size_t i = 0; i < count; i++) {
		loan_test(engine, nodes[i]);
		node_release(nodes[i]);
	}
	free(nodes);
	return 0;
}

int64_t loans_test_due(struct engine *engine, bool eager)
{
	int64_t began = clock_now(), next = 0;
	size_t count;

	while (engine->loans->resting_count &&
	       (eager || longest_resting(engine)->loan.lingering_since + REST <= began))
		loan_end_rest(engine, longest_resting(engine));
	do {
		struct resident_file *due[TEST_BATCH];

		count = 0;
		next = 0;
		list_each (link, &engine->loans->lingering) {
			struct resident_file *resident =
			        CONTAINER_OF(link, struct resident_file, loan.link);
			int64_t at = resident->loan.test_due + (eager ? 0 : LINGER);

			if (at <= began && !resident->loan.testing)
				due[count++] = resident;
			next = next && next < at ? next : at;
			if (count == TEST_BATCH)
				break;
		}
		/* Those that stay go to the back, so that each round starts with new ones. */
		for (size_t i = 0; i < count; i++) {
			list_remove(&due[i]->loan.link);
			list_append(&engine->loans->lingering, &due[i]->loan.link);
		}
		if (count)
			test_loans(engine, due, count);
	} while (count == TEST_BATCH && !engine->halting);
	if (list_empty(&engine->loans->lingering) && !engine->loans->resting_count)
		return 0;
	int64_t rested = engine->loans->resting_count
	                         ? longest_resting(engine)->loan.lingering_since + REST
	                         : INT64_MAX;

	if (list_empty(&engine->loans->lingering) || rested < next)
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
	engine_unlock(engine);
	int err = memory_reopen(file, flags, fd);

	engine_lock(engine);
	return err;
}

int engine_lend(struct handle *handle, uint64_t to_read, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	engine_lock(engine);
	if (!node_is_lendable(node) || !loan_can_be_had(engine, node, node->row.size) ||
	    !node_is_lendable(node))
		return unlock_and_return(engine, -EAGAIN);
	loan_begin(engine, node, node->row.size);
	int err = reopen(engine, node->content.resident->file, O_RDONLY, fd);

	loan_user_left(engine, node->content.resident);
	engine->counters.read_bytes += err ? 0 : to_read;
	return unlock_and_return(engine, err);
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
	struct memory_file *file = node->content.resident->file;
	uint64_t size = node->row.size;
	int64_t full_since = 0;
	int err;

	do {
		engine_unlock(engine);
		err = memory_allocate(file, 0, size);
		if (!err)
			memory_cap_size(file, size);
		engine_lock(engine);
	} while (err == -ENOSPC &&
	         !(err = memory_await_eviction(engine, caller, node, size, &full_since)));
	return err;
}

int engine_lend_blank(struct handle *handle, const struct caller *caller, uint64_t size, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	engine_lock(engine);
	if (!(node->state & NODE_ANONYMOUS) || node->row.size || node->content.resident)
		return unlock_and_return(engine, -EINVAL);
	int err = !size || size > engine->memory_budget.limit
	                  ? -EAGAIN
	                  : await_blank_room(engine, caller, node, memory_footprint(engine, size));

	if (err)
		return unlock_and_return(engine, err);
	node->row.size = size;
	err = resident_file_make(engine, node);
	for (uint32_t index = 0; !err && index < pages_in(size); index++)
		err = page_adopt(engine, node, index);
	if (err)
		return unlock_and_return(engine, err);
	content_changed(engine, node);
	handle->blank = true;
	engine->counters.written_bytes += size;
	loan_begin(engine, node, size);
	err = allocate_blank(engine, caller, node);
	return unlock_and_return(
	        engine, err ? err : reopen(engine, node->content.resident->file, O_RDWR, fd));
}

int blank_take_back(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct resident_file *resident = handle->node->content.resident;

	engine_unlock(engine);
	int err = memory_remove_cap(resident->file);

	engine_lock(engine);
	if (err)
		return err;
	handle->blank = false;
	resident->loan.users--;
	loan_end(engine, resident, resident->loan.serial);
	return 0;
}

void loans_detach_all(struct engine *engine)
{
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
	list_init(&engine->loans->resting);
	list_init(&engine->loans->lingering);
	return 0;
}

void loans_destroy(struct engine *engine)
{
	free(engine->loans);
}

uint64_t loans_bytes(const struct engine *engine)
{
	return engine->loans->lent;
}
