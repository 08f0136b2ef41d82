/* Whether bytes fit the bounds above a file, waiting until they do, and refusing them. */
#include "cache/space/private.h"

#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "util/units.h"

/* How long a writer waits for files that could be evicted if they were not in use. */
#define IN_USE_TIMEOUT SECOND

static uint64_t bytes_in(const struct account *account, enum usage_kind kind)
{
	return account->total.local_bytes[kind];
}

bool bound_fits(const struct account *bound, uint64_t bytes)
{
	uint64_t after = account_local_bytes(bound) + bytes;

	return !bytes || after <= bound->max_size ||
	       (after <= bound->ceiling &&
	        after - bytes_in(bound, USAGE_DROPPABLE) <= bound->max_size);
}

struct account *bound_lacking(struct account *account, uint64_t bytes, const struct node *moved)
{
	each_bound (bound, account) {
		/* A node that moves within a bound adds nothing to it, nor to those above. */
		if (moved && bound->dir && node_is_under(moved, bound->dir))
			break;
		if (!bound_fits(bound, bytes))
			return bound;
	}
	return NULL;
}

bool quota_has_room(const struct node *node, uint64_t bytes)
{
	return !bound_lacking(node->account, bytes, NULL);
}

bool quota_allows_loan(const struct node *node, uint64_t bytes)
{
	each_bound (bound, node->account)
		if (bytes_in(bound, USAGE_OPEN) + bytes > bound->max_size / 2)
			return false;
	return true;
}

/* What no eviction and no wait will free for the file, which is in the bound or else NULL. */
static uint64_t bytes_staying(const struct account *bound, const struct node *node)
{
	bool own = node && node->live.kind != USAGE_KEPT;

	return bytes_in(bound, USAGE_KEPT) + (own ? node->live.local_bytes : 0);
}

bool quota_could_fit(const struct node *node, uint64_t bytes)
{
	each_bound (bound, node->account)
		if (bytes && bytes_staying(bound, node) + bytes > bound->max_size)
			return false;
	return true;
}

static struct display_path bound_path(const struct account *bound)
{
	return bound->dir ? node_display_path(bound->dir)
	                  : (struct display_path){"a removed directory"};
}

/* One caller's need for room. */
struct need {
	const struct caller *caller;
	struct node *node;
	struct account *account; /* which is to take the bytes */
	uint64_t bytes;
	bool moves; /* the node is yet to enter the account */
	int64_t began, progress_at;
};

static int refuse(struct engine *engine, const struct need *need, const struct account *bound)
{
	engine->counters.quota_refusals++;
	log_warn("no room for %s: %s has max-size=%s, and holds %s that cannot be evicted now; "
	         "remove or unpin files there, or raise it with `tierctl set`",
	         node_display_path(need->node).text, bound_path(bound).text,
	         units_size(bound->max_size).text, units_size(account_local_bytes(bound)).text);
	return -EDQUOT;
}

static bool uploads_are_failing(const struct account *bound)
{
	return bound->failed_at && clock_now() - bound->failed_at < UPLOAD_TIMEOUT / 2;
}

void quota_note_upload_failure(const struct node *node)
{
	if (!is_file(node) || node->live.kind != USAGE_PENDING)
		return;
	each_bound (bound, node->account) {
		if (!uploads_are_failing(bound))
			bound->failing_since = clock_now();
		bound->failed_at = clock_now();
	}
}

/* Other directories' uploads are worth waiting behind only while the bound's own do not fail. */
static int64_t progress_at(struct engine *engine, const struct account *bound)
{
	int64_t at = engine->hooks->uploads_progress_at(engine);

	return uploads_are_failing(bound) ? clock_earlier(at, bound->failing_since) : at;
}

/* Waits a moment for an upload or another user, or refuses if nothing will help. Waits. */
static int await_others(struct engine *engine, struct need *need, const struct account *bound)
{
	const struct node *own = need->moves ? NULL : need->node;
	uint64_t own_pending = own && own->live.kind == USAGE_PENDING ? own->live.local_bytes : 0;
	/* A `cache` file never waits for the remote. */
	bool uploading = bytes_in(bound, USAGE_PENDING) > own_pending &&
	                 need->node->class != CLASS_CACHE && !engine->read_only;

	if (uploading) {
		need->progress_at = clock_later(need->progress_at, progress_at(engine, bound));
		/* A file that has just been uploaded is in use for a moment longer. */
		need->began = clock_now();
	}
	if (uploading ? clock_now() - need->progress_at > UPLOAD_TIMEOUT
	              : clock_now() - need->began >= IN_USE_TIMEOUT)
		return refuse(engine, need, bound);
	if (uploading) {
		engine->hooks->uploads_expedite(engine, clock_now() - 100 * MILLISECOND);
		if (need->caller->no_remote_wait)
			return caller_postpone(need->caller);
	}
	return engine_wait(engine, &engine->space_changed, need->caller);
}

/* Waits. */
static int await_room(struct engine *engine, struct need need)
{
	const struct node *moved = need.moves ? need.node : NULL;
	struct account *bound;
	bool waited = false;
	int err = 0;

	if (!need.account)
		return 0;
	need.began = clock_now();
	need.progress_at = caller_waiting_since(need.caller, 0);
	account_hold(need.account);
	while (!err && (bound = bound_lacking(need.account, need.bytes, moved))) {
		/* Nothing is evicted for bytes that would not fit anyway. */
		if (bytes_staying(bound, moved ? NULL : need.node) + need.bytes > bound->max_size) {
			err = refuse(engine, &need, bound);
			break;
		}
		uint64_t before = account_local_bytes(account_hold(bound));

		if (bound_evict(engine, bound, need.bytes, need.node, true)) {
			if (account_local_bytes(bound) < before)
				need.began = bound->failing_since = clock_now();
			err = cancel_check(&need.caller->cancel);
		} else if (bound->max_size && !bound_fits(bound, need.bytes)) {
			engine->counters.space_waits += !waited;
			waited = true;
			err = await_others(engine, &need, bound);
		}
		account_release(engine, bound);
	}
	account_release(engine, need.account);
	return err;
}

int quota_await_room(struct engine *engine, const struct caller *caller, struct node *node,
                     uint64_t bytes)
{
	assert_locked(engine);
	if (quota_has_room(node, bytes))
		return 0;
	node_recount(engine, node);
	return await_room(engine, (struct need){.caller = caller,
	                                        .node = node,
	                                        .account = node->account,
	                                        .bytes = bytes});
}

/* Whether a file that is being read may give up the part that has been read, and has that much. */
static bool may_give_way(const struct node *node, uint64_t bytes)
{
	return node->row.size > ENGINE_WHOLE_FILE && node->content.local_bytes > bytes &&
	       is_synced(node) && node_may_drop(node);
}

void quota_make_room_to_load(struct engine *engine, struct node *node, uint64_t bytes)
{
	struct account *bound = bound_lacking(node->account, bytes, NULL);

	/* One pass over a file that the bound cannot hold must not push everything else out. */
	if (bound && node->row.size > bound->max_size / 2 &&
	    may_give_way(node, bound->max_size / 4))
		node_give_up_copies(engine, node);
	for (bool more = true; more && (bound = bound_lacking(node->account, bytes, NULL));) {
		more = bound_evict(engine, account_hold(bound), bytes, node, false);
		account_release(engine, bound);
	}
	if (!quota_has_room(node, bytes) && may_give_way(node, 8 * ENGINE_PAGE))
		node_give_up_copies(engine, node);
}

bool quota_admit_load(struct engine *engine, struct node *node, uint64_t bytes, bool needed)
{
	struct account *bound = needed ? NULL : bound_lacking(node->account, bytes, NULL);

	if (bound) {
		bound->wanted = max_u64(bytes, min_u64(bound->max_size / 32, 256 * MIB));
		account_needs_room(engine, bound);
		return false;
	}
	quota_admit(engine, node);
	return true;
}

bool quota_is_entered(const struct node *node, const struct node *dir)
{
	const struct account *bound = bound_of(account_of(dir));

	return bound && bound->dir && !node_is_under(node, bound->dir);
}

static int add_undroppable(void *sum, struct node *node)
{
	if (is_file(node) && !node_is_droppable(node))
		*(uint64_t *)sum += node->content.local_bytes;
	return 0;
}

int quota_await_move(struct engine *engine, const struct caller *caller, struct node *node,
                     struct node *dir, const struct node *replaced)
{
	uint64_t bytes = 0, freed = replaced ? replaced->content.local_bytes : 0;
	int err = 0;

	/* What can be dropped needs no room (Q4), but a file is not moved only to lose it. */
	if (is_dir(node))
		err = tree_walk(engine, caller, node, add_undroppable, &bytes);
	else if (!is_synced(node) || node->row.pin)
		bytes = node->content.local_bytes;
	return err ? err
	           : await_room(engine, (struct need){.caller = caller,
	                                              .node = node,
	                                              .account = account_of(dir),
	                                              .bytes = excess(bytes, freed),
	                                              .moves = true});
}

int quota_plan_pin(const struct node *node, uint64_t plan, struct problem *problem)
{
	uint64_t counted = node->live.kind == USAGE_KEPT ? node->live.local_bytes : 0;
	uint64_t added = node->row.pin ? 0 : excess(round_up(node->row.size, DISK_BLOCK), counted);

	each_bound (bound, node->account) {
		uint64_t room = excess(bound->max_size, bytes_in(bound, USAGE_KEPT));

		bound->planned = (bound->plan == plan ? bound->planned : 0) + added;
		bound->plan = plan;
		if (bound->planned > room)
			return problem_set(problem, -EDQUOT,
			                   "%s has max-size=%s, which leaves room to pin %s; "
			                   "raise it with `tierctl set`, or pin less",
			                   bound_path(bound).text, units_size(bound->max_size).text,
			                   units_size(room).text);
	}
	return 0;
}

bool quota_is_overdrawn(const struct account *bound, struct problem *out)
{
	return bound->max_size && bytes_in(bound, USAGE_KEPT) > bound->max_size &&
	       problem_set(out, -EDQUOT,
	                   "max-size=%s is below the %s that are pinned or have no other copy; "
	                   "they stay, and writes fail until there is room",
	                   units_size(bound->max_size).text,
	                   units_size(bytes_in(bound, USAGE_KEPT)).text);
}

/* Evicts one batch. Returns when to look at the bound again, or 0. Waits. */
static int64_t trim(struct engine *engine, struct account *bound)
{
	uint64_t wanted = bound->wanted < bound->max_size / 2 ? bound->wanted : 0;
	struct problem problem;

	/* Until its files have all been counted, the least recently used are not known. */
	if (walk_is_due_at(bound->dir))
		return clock_now() + IN_USE_TIMEOUT;
	bound->wanted = 0;
	if (!bound->warned && quota_is_overdrawn(bound, &problem))
		log_warn("%s: %s", bound_path(bound).text, problem.text);
	bound->warned |= quota_is_overdrawn(bound, &problem);
	bool over = account_local_bytes(bound) > bound->max_size;
	bool more = bound_evict(engine, bound, wanted, NULL, over);

	if (!bound->max_size || account_local_bytes(bound) <= bound->max_size)
		return bound->wanted ? clock_now() : 0;
	if (more)
		return clock_now();
	return bytes_in(bound, USAGE_DROPPABLE) ? clock_now() + IN_USE_TIMEOUT : 0;
}

int64_t quotas_run(struct engine *engine)
{
	struct list *due = &accounts_of(engine)->local_due, again;
	int64_t next = 0;

	list_init(&again);
	while (!list_empty(due) && !engine->halting) {
		/* It stays on the list meanwhile, so that its own evictions do not add it again. */
		struct account *bound = CONTAINER_OF(due->next, struct account, local_link);
		int64_t at = trim(engine, bound);

		list_remove(&bound->local_link);
		if (at) {
			list_append(&again, &bound->local_link);
			next = next ? clock_earlier(next, at) : at;
		} else {
			account_release(engine, bound);
		}
		engine_yield(engine);
	}
	for (struct list *link; (link = list_shift(&again));)
		list_append(due, link);
	return next;
}
