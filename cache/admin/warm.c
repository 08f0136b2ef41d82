/* Loading files into a tier ahead of their use, and pinning them there. */
#include "cache/admin/private.h"

#include "cache/data/data.h"
#include "cache/node/commit.h"
#include "cache/node/walk.h"
#include "cache/space/quotas.h"
#include "util/units.h"

#define WINDOW 64
#define MAX_REQUESTS 64

struct warming {
	struct admin_walk walk;
	struct warm_request request;
	uint64_t new_pins; /* the bytes that pinning these files would add */
	/* Files whose loads have been started, oldest first. */
	struct node *window[WINDOW];
	size_t first, count;
	uint64_t window_bytes;
};

/* A warm that nobody waits for. */
struct background_warm {
	struct list link;
	uint64_t ino;
	enum tier to;
	struct caller caller;
	gid_t groups[];
};

static struct warming *warming_of(struct admin_walk *walk)
{
	return CONTAINER_OF(walk, struct warming, walk);
}

static int warm_file(struct engine *engine, const struct caller *caller, struct node *node,
                     enum tier to)
{
	int err = 0;

	node->state |= NODE_WARMING;
	if (to == TIER_DISK)
		err = content_copy_to_disk(engine, caller, node);
	else if (content_source(node) > TIER_MEMORY || node->row.flags & ROW_UNVERIFIED)
		err = content_fetch(engine, caller, node);
	node->state &= ~NODE_WARMING;
	/* Warming counts as a use, or a ttl would undo it at once. */
	if (!err && is_linked(node) && stored_facts(engine)->shortest_ttl) {
		node->row.used = engine_time(engine);
		node_changed(engine, node, CHANGED_ROW);
	}
	node_changed(engine, node, CHANGED_USERS);
	return is_linked(node) ? err : 0;
}

/* Finishes the oldest file of the window, or after an error, only lets go of it. */
static int finish_oldest(struct warming *warming, int err)
{
	struct admin_walk *walk = &warming->walk;
	struct node *node = warming->window[warming->first];

	warming->first = (warming->first + 1) % WINDOW;
	warming->window_bytes =
	        --warming->count ? excess(warming->window_bytes, node->row.size) : 0;
	if (!err && (err = warm_file(walk->engine, walk->caller, node, warming->request.to)))
		err = admin_walk_fail(walk, node, err, NULL);
	else if (!err)
		admin_walk_advance(walk, node->row.size);
	node_release(node);
	return err;
}

static int start_file(struct admin_walk *walk, struct node *node)
{
	struct warming *warming = warming_of(walk);
	struct engine *engine = walk->engine;
	uint64_t room = engine->memory_budget.limit / 4;
	int err = 0;

	while (!err && warming->count &&
	       (warming->count == WINDOW || warming->window_bytes + node->row.size > room))
		err = finish_oldest(warming, 0);
	if (err)
		return err;
	warming->window[(warming->first + warming->count++) % WINDOW] = node_hold(node);
	warming->window_bytes += node->row.size;
	if (content_source(node) > warming->request.to)
		pages_start_loads(engine, node, 0, read_ahead_limit(engine, TIER_REMOTE), false);
	return 0;
}

static int load_files(struct warming *warming)
{
	int err = admin_walk_files(&warming->walk, start_file);

	while (warming->count)
		err = finish_oldest(warming, err);
	return err;
}

static int measure_file(struct admin_walk *walk, struct node *node)
{
	struct warming *warming = warming_of(walk);
	bool already_counted = !node_is_droppable(node) && content_source(node) <= TIER_DISK &&
	                       node->row.pin != TIER_MEMORY;

	if (node->row.pin != warming->request.to &&
	    !(warming->request.to == TIER_DISK && already_counted))
		warming->new_pins += node->row.size;
	int err = warming->request.pin
	                  ? quota_plan_pin(node, walk->engine->maintenance->pin_requests,
	                                   &walk->report->problem)
	                  : 0;

	return err ? err : admin_walk_count(walk, node);
}

static void set_pin(struct engine *engine, struct node *node, enum tier pin)
{
	if (node->row.pin == pin || !is_linked(node))
		return;
	node->row.pin = (uint8_t)pin;
	node_changed(engine, node, CHANGED_ROW | CHANGED_USERS);
}

static int pin_file(struct admin_walk *walk, struct node *node)
{
	set_pin(walk->engine, node, warming_of(walk)->request.to);
	return 0;
}

/* Refuses pins that would not leave the tier room to work in. */
static int check_fit(const struct warming *warming)
{
	const struct engine *engine = warming->walk.engine;
	const struct totals *totals = stored_totals(engine);
	bool memory = warming->request.to == TIER_MEMORY;
	uint64_t limit = memory ? engine->memory_budget.limit : engine->disk_budget.limit;
	uint64_t taken =
	        memory ? totals->memory_pinned_bytes
	               : max_u64(totals->disk_pinned_bytes,
	                         excess(engine->disk_budget.used, totals->droppable_bytes));
	uint64_t room = excess(limit, taken + (memory ? 2 * memory_headroom(engine) : limit / 16));

	if (memory && warming->walk.report->tally.total_files > engine->memory_file_limit / 2)
		return problem_set(&warming->walk.report->problem, -ENOSPC,
		                   "too many files to pin in memory; raise --memory, or pin fewer");
	if (warming->new_pins <= room)
		return 0;
	return problem_set(
	        &warming->walk.report->problem, -ENOSPC,
	        "%s cannot be pinned %s, which has room for %s; raise %s, or unpin something",
	        units_size(warming->new_pins).text, memory ? "in memory" : "on disk",
	        units_size(room).text, memory ? "--memory" : "--disk-size");
}

/* One request pins at a time, so that two are not both promised the same room. Waits. */
static int pin_files(struct warming *warming)
{
	struct admin_walk *walk = &warming->walk;
	struct engine *engine = walk->engine;
	int err = 0;

	while (!err && engine->maintenance->pinning)
		err = engine_wait(engine, &engine->catalog_changed, walk->caller);
	if (err)
		return err;
	engine->maintenance->pinning = true;
	engine->maintenance->pin_requests++;
	err = commit(engine);
	if (!err)
		err = admin_walk_files(walk, measure_file);
	if (!err)
		err = check_fit(warming);
	if (!err)
		err = admin_walk_files(walk, pin_file);
	if (!err)
		err = commit_durably(engine);
	engine->maintenance->pinning = false;
	return err;
}

static int leave_to_background(const struct warming *warming)
{
	const struct admin_walk *walk = &warming->walk;
	const struct caller *caller = walk->caller;
	struct engine *engine = walk->engine;
	size_t count = 0;

	list_each (link, &engine->maintenance->warm_requests)
		count++;
	if (count >= MAX_REQUESTS)
		return problem_set(
		        &walk->report->problem, -EBUSY,
		        "%zu warms are waiting already; name a directory, or leave out --no-wait",
		        count);
	struct background_warm *request =
	        calloc(1, sizeof(*request) + caller->group_count * sizeof(gid_t));

	if (!request)
		return -ENOMEM;
	request->ino = walk->top->row.ino;
	request->to = warming->request.to;
	request->caller = (struct caller){.uid = caller->uid,
	                                  .gid = caller->gid,
	                                  .groups = request->groups,
	                                  .group_count = caller->group_count,
	                                  .cancel = engine->background.cancel};
	for (size_t i = 0; i < caller->group_count; i++)
		request->groups[i] = caller->groups[i];
	list_append(&engine->maintenance->warm_requests, &request->link);
	timer_wake(engine, TIMER_MAINTENANCE, 0);
	return 0;
}

void warm_pinned_soon(struct engine *engine, int64_t delay)
{
	engine->maintenance->warm_due = true;
	timer_wake(engine, TIMER_MAINTENANCE, delay);
}

int engine_warm(struct engine *engine, const struct caller *caller, uint64_t ino,
                const struct warm_request *request, struct report *report)
{
	struct warming warming = {.request = *request};
	int err = admin_walk_begin(&warming.walk, engine, caller, ino,
	                           request->pin ? ACCESS_CHANGE : ACCESS_READ, report);

	if (!err && request->to != TIER_MEMORY && request->to != TIER_DISK)
		err = -EINVAL;
	if (!err)
		err = request->pin ? pin_files(&warming)
		                   : admin_walk_files(&warming.walk, measure_file);
	if (!err)
		err = request->no_wait ? leave_to_background(&warming) : load_files(&warming);
	/* Pinned files that this call did not load are left to the maintenance timer. */
	if (request->pin && (err || report->tally.failures))
		warm_pinned_soon(engine, 0);
	return admin_walk_end(&warming.walk, err);
}

static int unpin_file(struct admin_walk *walk, struct node *node)
{
	if (node->row.pin) {
		set_pin(walk->engine, node, TIER_NONE);
		admin_walk_advance(walk, node->row.size);
	}
	return 0;
}

int engine_unpin(struct engine *engine, const struct caller *caller, uint64_t ino,
                 struct report *report)
{
	struct admin_walk walk;
	int err = admin_walk_begin(&walk, engine, caller, ino, ACCESS_CHANGE, report);

	if (!err)
		err = admin_walk_files(&walk, unpin_file);
	timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	return admin_walk_end(&walk, err ? err : commit_durably(engine));
}

static int load_pinned(void *context, struct node *node)
{
	struct engine *engine = context;
	int err = node->row.pin ? warm_file(engine, &engine->background, node, node->row.pin) : 0;

	if (err && !engine->halting) {
		log_warn("cannot load %s, which is pinned: %s", node_display_path(node).text,
		         strerror(-err));
		engine->maintenance->warm_due |= engine->remote && remote_failing(engine->remote);
	}
	return engine->maintenance->warm_due ? -EAGAIN : 0;
}

void warm_in_background(struct engine *engine)
{
	struct position position = {0};

	for (struct list *link;
	     !engine->halting && (link = list_shift(&engine->maintenance->warm_requests));) {
		struct background_warm *request = CONTAINER_OF(link, struct background_warm, link);
		struct report report = {0};

		engine_unlock(engine);
		if (engine_warm(engine, &request->caller, request->ino,
		                &(struct warm_request){.to = request->to}, &report))
			log_warn("a warm in the background failed: %s", report.problem.text);
		free(request);
		engine_lock(engine);
	}
	if (!engine->maintenance->warm_due)
		return;
	engine->maintenance->warm_due = false;
	if (commit(engine) || scan_walk(engine, &engine->background, SCAN_PINNED, QUEUE_NONE,
	                                &position, load_pinned, engine))
		engine->maintenance->warm_due = true;
}

void warm_requests_free(struct engine *engine)
{
	for (struct list *link; (link = list_shift(&engine->maintenance->warm_requests));)
		free(CONTAINER_OF(link, struct background_warm, link));
}
