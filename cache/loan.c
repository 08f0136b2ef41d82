/*
 * Loans of memory files, to the kernel for passthrough and to clients. Nobody tells us when the
 * last mapping goes, so a loan lingers after its handles until a lease shows that we are alone
 * again.
 */
#include "cache/internal.h"

#include <fcntl.h>
#include <unistd.h>

/* A smaller file gains little, and is the kind that is held open while it grows, such as a log. */
#define PASSTHROUGH_FROM (32 * KIB)
#define LINGER (20 * MILLISECOND)
#define TEST_BATCH 32

static uint64_t loan_charge(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	/* The floor keeps loans to half of the files that memory may hold, too. */
	uint64_t floor = engine->memory_budget.limit / engine->memory_file_limit;

	return node->row.pin == TIER_MEMORY ? 0 : max_u64(round_up(bytes, DISK_BLOCK), floor);
}

static bool loan_fits(const struct engine *engine, const struct node *node, uint64_t bytes)
{
	const struct holding *holding = node->content.holding;
	uint64_t more =
	        excess(loan_charge(engine, node, bytes), holding ? holding->lent_charge : 0);

	return !more ||
	       engine->lent + more <=
	               excess(engine->memory_budget.limit, engine->totals.memory_pinned_bytes) / 2;
}

/* Waits, if loans that have ended are in the way. */
static bool loan_can_be_had(struct engine *engine, const struct node *node, uint64_t bytes)
{
	if (!memory_facts(engine->memory)->leases)
		return false;
	if (!loan_fits(engine, node, bytes) && bytes <= engine->memory_budget.limit / 2)
		loans_settle(engine, true);
	return loan_fits(engine, node, bytes);
}

static void loan_begin(struct engine *engine, struct node *node, uint64_t bytes)
{
	struct holding *holding = node->content.holding;
	uint64_t charge = max_u64(holding->lent_charge, loan_charge(engine, node, bytes));

	engine->lent += charge - holding->lent_charge;
	holding->lent_charge = charge;
	holding->lent = max_u64(holding->lent, max_u64(bytes, 1));
	holding->loan_users++;
	holding->loan_serial++;
	list_remove(&holding->loan_link);
	for (uint32_t i = 0; i < node->content.page_count; i++)
		page_set_leaving(engine, node->content.pages[i], false);
}

static void loan_user_left(struct engine *engine, struct holding *holding)
{
	if (--holding->loan_users)
		return;
	/* What was appended meanwhile may be mapped too. */
	holding->lent = max_u64(holding->lent, holding->node->row.size);
	holding->lingering_since = holding->test_due = clock_now();
	list_append(&engine->lingering, &holding->loan_link);
	ticker_wake(&engine->reclaimer, LINGER);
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
	if (serial == holding->loan_serial) {
		list_remove(&holding->loan_link);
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
	bool shared[TEST_BATCH];

	for (size_t i = 0; i < count; i++) {
		holdings[i]->testing = true;
		serials[i] = holdings[i]->loan_serial;
	}
	unlock(engine);
	for (size_t i = 0; i < count; i++)
		shared[i] = memory_is_shared(holdings[i]->file);
	lock(engine);
	int64_t now = clock_now();

	for (size_t i = 0; i < count; i++) {
		/* The longer a mapping has lived, the less often it is looked at. */
		holdings[i]->test_due =
		        now + (int64_t)min_u64((uint64_t)(now - holdings[i]->lingering_since) / 4,
		                               SECOND);
		if (!shared[i] && serials[i] == holdings[i]->loan_serial)
			loan_end(engine, holdings[i], serials[i]);
		holdings[i]->testing = false;
	}
}

int64_t loans_settle(struct engine *engine, bool eager)
{
	int64_t began = clock_now(), next = 0;
	size_t count;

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
	return list_empty(&engine->lingering)
	               ? 0
	               : (int64_t)max_u64((uint64_t)next, (uint64_t)(clock_now() + LINGER));
}

static bool is_lendable(const struct node *node)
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

static int hand_out(struct engine *engine, struct node *node, int flags, int *fd)
{
	struct holding *holding = node->content.holding;
	uint64_t size = node->row.size;

	loan_begin(engine, node, size);
	unlock(engine);
	int err = flags == O_RDWR ? memory_fence(holding->file, size) : 0;

	if (!err)
		err = memory_reopen(holding->file, flags, fd);
	lock(engine);
	return err;
}

int engine_lend(struct handle *handle, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	lock(engine);
	if (!is_lendable(node) || !loan_can_be_had(engine, node, node->row.size) ||
	    !is_lendable(node))
		return leave(engine, -EAGAIN);
	int err = hand_out(engine, node, O_RDONLY, fd);

	loan_user_left(engine, node->content.holding);
	engine->counters.read_bytes += err ? 0 : node->row.size;
	return leave(engine, err);
}

/* The page's bytes are in the memory file already, or will be put there unseen. */
static int adopt_page(struct engine *engine, struct node *node, uint32_t index)
{
	uint32_t span = page_span(index, node->row.size);
	struct page *page;
	int err = page_make(node, index, &page);

	if (err)
		return err;
	page->length = span;
	page_set_charge(engine, page, (uint32_t)max_u64(page->charge, footprint(span)));
	if (node->class != CLASS_CACHE || page->reserved)
		page_set_reserved(engine, page, (uint32_t)max_u64(page->reserved, footprint(span)));
	page_make_dirty(engine, page);
	return 0;
}

/* 1 if the page is no longer what the engine knows, and 0 if it is. Waits. */
static int page_has_changed(struct engine *engine, struct node *node, uint32_t index, void *buffer)
{
	const struct page *page = page_find(node, index);
	struct memory_file *file = node->content.holding->file;
	uint32_t span = page_span(index, node->row.size);

	if (!page || page->flags & PAGE_DIRTY || page->length != span)
		return 1;
	const struct slot *slot = page->slot ? &node->content.slots[page->slot - 1] : NULL;
	bool by_slot = slot && slot->length == span && page->saved == span;
	uint64_t known = by_slot ? slot->hash : page->hash;

	if (!by_slot && !(page->flags & PAGE_HASHED))
		return 1;
	unlock(engine);
	int err = memory_read(file, buffer, span, page_offset(index));
	bool changed = !err && page_hash(buffer, span) != known;

	lock(engine);
	return err ? err : changed;
}

static int absorb_pages(struct engine *engine, struct node *node, bool *changed)
{
	struct memory_file *file = node->content.holding->file;
	void *buffer = NULL;
	int err = 0;

	for (uint32_t index = 0; !err && index < pages_in(node->row.size); index++) {
		const struct page *page = page_find(node, index);
		uint64_t data = page_offset(index);

		if (!page || !(page->flags & PAGE_RESIDENT))
			err = memory_next_data(file, data, &data);
		if (err || data >= node->row.size)
			break;
		index = (uint32_t)(data / ENGINE_PAGE);
		if (!buffer && page && !(page->flags & PAGE_DIRTY) &&
		    !(buffer = malloc(ENGINE_PAGE)))
			return -ENOMEM;
		err = page_has_changed(engine, node, index, buffer);
		if (err > 0) {
			*changed = true;
			err = adopt_page(engine, node, index);
		}
	}
	free(buffer);
	return err;
}

int content_absorb(struct engine *engine, struct node *node)
{
	uint64_t size = 0;
	bool changed = false;

	while (node->state & NODE_FROZEN)
		node_wait(engine, node, NULL);
	if (!is_shadowed(node))
		return 0;
	node->content.busy++;
	int err = memory_size(node->content.holding->file, &size);
	bool grew = !err && node->content.holding->direct && size > node->row.size;

	if (grew)
		node->row.size = min_u64(size, ENGINE_MAX_FILE_SIZE);
	if (!err)
		err = absorb_pages(engine, node, &changed);
	if (changed) {
		int64_t mtime = node->row.mtime;
		bool known_change = node->state & NODE_WRITTEN && !grew;

		node->state |= NODE_WRITTEN;
		content_changed(engine, node);
		/* A dirty page only may have changed, and must not undo a utimes(). */
		if (known_change)
			node->row.mtime = mtime;
	}
	content_done(engine, node);
	return err;
}

static void shadow(struct node *node)
{
	node->writers += !node->content.holding->shadowed;
	node->content.holding->shadowed = true;
}

static int attach(struct handle *handle, uint64_t bytes)
{
	struct engine *engine = handle->engine;
	struct holding *holding = handle->node->content.holding;
	const struct passthrough *passthrough = handle->passthrough;
	int fd, id = 0, err = 0;

	loan_begin(engine, handle->node, bytes);
	if (!holding->routed++) {
		unlock(engine);
		err = memory_acquire(holding->file, &fd);
		if (!err) {
			err = passthrough->attach(passthrough->context, fd, &id);
			memory_release(holding->file);
		}
		lock(engine);
		holding->backing_id = id;
		node_signal(engine, handle->node);
	}
	if (err) {
		holding->routed--;
		loan_user_left(engine, holding);
	}
	return err;
}

static bool is_fresh_cache_file(const struct handle *handle)
{
	const struct node *node = handle->node;

	return handle->writable && node->class == CLASS_CACHE && !node->row.size &&
	       node->handles == 1 && !node->content.holding && !(node->state & NODE_FROZEN);
}

/* Sets memory aside for a file like the last one, which is all that paces direct writers. */
static bool prepare_direct_writes(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	uint64_t bytes = min_u64(max_u64(engine->direct_estimate, ENGINE_PAGE),
	                         engine->memory_budget.limit / 4);

	if (!handle->passthrough->direct_writes || !memory_facts(engine->memory)->bounded ||
	    !is_fresh_cache_file(handle) || content_prepare_change(engine, node) ||
	    !loan_can_be_had(engine, node, bytes))
		return false;
	if (!memory_has_room(engine, node, bytes) &&
	    memory_await_room(engine, &engine->background, node, bytes))
		return false;
	if (!is_fresh_cache_file(handle) || node->daemon_routes || holding_make(engine, node))
		return false;
	handle->allowance = bytes;
	memory_expect(engine->memory, bytes);
	engine->memory_budget.used += bytes;
	return true;
}

static void return_allowance(struct handle *handle)
{
	handle->engine->memory_budget.used -= handle->allowance;
	handle->allowance = 0;
	pthread_cond_broadcast(&handle->engine->space_changed);
}

static bool is_routed(const struct node *node)
{
	return node->content.holding && node->content.holding->routed;
}

static enum route choose_route(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	bool reader = !handle->writable && node->row.size >= PASSTHROUGH_FROM;

	if (!is_routed(node) && prepare_direct_writes(handle))
		return ROUTE_DIRECT;
	if (reader && !is_routed(node) && !node->daemon_routes && is_lendable(node))
		reader = loan_can_be_had(engine, node, node->row.size);
	while (is_routed(node) && !node->content.holding->backing_id)
		node_wait(engine, node, NULL);
	if (is_routed(node))
		return handle->writable && !node->content.holding->direct ? ROUTE_MIXED
		                                                          : ROUTE_DIRECT;
	return reader && !node->daemon_routes && is_lendable(node) &&
	                       loan_fits(engine, node, node->row.size) &&
	                       memory_facts(engine->memory)->leases
	               ? ROUTE_DIRECT
	               : ROUTE_DAEMON;
}

int engine_route(struct handle *handle, const struct passthrough *passthrough, enum route *route,
                 int *id)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	lock(engine);
	handle->passthrough = passthrough;
	handle->route = passthrough ? choose_route(handle) : ROUTE_DAEMON;
	if (handle->route != ROUTE_DAEMON &&
	    attach(handle, max_u64(node->row.size, handle->allowance))) {
		return_allowance(handle);
		handle->route = ROUTE_DAEMON;
	}
	handle->routed = true;
	*route = handle->route;
	if (handle->route == ROUTE_DAEMON) {
		node->daemon_routes++;
		return leave(engine, 0);
	}
	*id = node->content.holding->backing_id;
	if (handle->writable && (handle->readable || handle->route == ROUTE_DIRECT))
		shadow(node);
	node->content.holding->direct += handle->writable && handle->route == ROUTE_DIRECT;
	engine->counters.passthrough_opens += !handle->writable;
	engine->counters.read_bytes += handle->writable ? 0 : node->row.size;
	return leave(engine, 0);
}

static void end_direct_writes(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	int err = content_absorb(engine, node);

	if (err) {
		log_error("cannot take in %s, which is dropped: %s", node_shown(node).text,
		          strerror(-err));
		if (is_linked(node))
			node_remove(engine, node, true);
	}
	node->content.holding->direct--;
	engine->direct_estimate = node->row.size;
	engine->counters.written_bytes += node->row.size;
	return_allowance(handle);
}

void handle_unroute(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	struct holding *holding = node->content.holding;

	if (handle->blank)
		loan_user_left(engine, holding);
	if (!handle->routed)
		return;
	if (handle->route == ROUTE_DAEMON) {
		node->daemon_routes--;
		return;
	}
	if (handle->writable && handle->route == ROUTE_DIRECT)
		end_direct_writes(handle);
	int id = --holding->routed ? 0 : holding->backing_id;

	if (id) {
		holding->backing_id = 0;
		unlock(engine);
		handle->passthrough->detach(handle->passthrough->context, id);
		lock(engine);
	}
	loan_user_left(engine, holding);
	/* A shadow counts as a writer, so it should not outlast its handle for nothing. */
	if (holding->shadowed && !holding->loan_users && !holding->testing)
		test_loans(engine, &holding, 1);
}

static int await_blank_room(struct engine *engine, const struct caller *caller, struct node *node,
                            uint64_t bytes)
{
	for (int err = 0; !err;) {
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

int engine_lend_blank(struct handle *handle, const struct caller *caller, uint64_t size, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	lock(engine);
	if (!(node->state & NODE_UNBORN) || node->row.size || node->content.holding)
		return leave(engine, -EINVAL);
	int err = !size || size > engine->memory_budget.limit
	                  ? -EAGAIN
	                  : await_blank_room(engine, caller, node, round_up(size, DISK_BLOCK));

	if (err)
		return leave(engine, err);
	node->row.size = size;
	err = holding_make(engine, node);
	for (uint32_t index = 0; !err && index < pages_in(size); index++)
		err = adopt_page(engine, node, index);
	if (err)
		return leave(engine, err);
	content_changed(engine, node);
	handle->blank = true;
	engine->counters.written_bytes += size;
	return leave(engine, hand_out(engine, node, O_RDWR, fd));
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
