#include "cache/upload/order.h"

#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "cache/upload/survey.h"
#include "util/text.h"

#define MAX_SPANS 32
/* A node that has waited this long cuts short the delays of those that it waits for. */
#define HURRY_AFTER (60 * SECOND)

/* A time for which abandoned files were pending. A deletion's turn within it moves to its end. */
struct span {
	int64_t from, to;
};

struct order {
	int64_t started;              /* 0 until order_start() has succeeded */
	struct span spans[MAX_SPANS]; /* in order, and apart */
	size_t span_count;
	uint64_t refused; /* the latest pending file that the remote had no room for */
	bool holding;
};

int order_create(struct engine *engine)
{
	engine->uploads->order = calloc(1, sizeof(struct order));
	return engine->uploads->order ? survey_create(engine) : -ENOMEM;
}

void order_destroy(struct engine *engine)
{
	survey_destroy(engine);
	free(engine->uploads->order);
}

void order_forget(struct engine *engine)
{
	survey_forget(engine);
	engine->uploads->order->holding = false;
}

/* Joins the two neighbours that make the shortest span, which lengthens waits the least. */
static void join_closest_spans(struct order *order)
{
	struct span *spans = order->spans;
	size_t best = 0;

	for (size_t i = 1; i + 1 < order->span_count; i++)
		if (spans[i + 1].to - spans[i].from < spans[best + 1].to - spans[best].from)
			best = i;
	spans[best + 1].from = spans[best].from;
	memmove(&spans[best], &spans[best + 1], (--order->span_count - best) * sizeof(*spans));
}

static void add_span(struct order *order, struct span span)
{
	while (order->span_count && order->spans[order->span_count - 1].to >= span.from)
		span.from = clock_earlier(span.from, order->spans[--order->span_count].from);
	if (order->span_count == MAX_SPANS)
		join_closest_spans(order);
	order->spans[order->span_count++] = span;
}

/* Forgets the spans that end before any pending file begins. */
static void drop_spans(struct order *order, int64_t before)
{
	size_t dropped = 0;

	while (dropped < order->span_count && order->spans[dropped].to < before)
		dropped++;
	order->span_count -= dropped;
	memmove(order->spans, order->spans + dropped, order->span_count * sizeof(struct span));
}

static int redate(void *context, struct node *node)
{
	struct engine *engine = context;

	node->row.since = clock_earlier(node->row.since, engine_time(engine));
	node_changed(engine, node, CHANGED_ROW);
	return 0;
}

int order_start(struct engine *engine)
{
	struct order *order = engine->uploads->order;

	if (order->started)
		return 0;
	/* An earlier run whose clock was ahead has left dates that would come after every turn. */
	int err = scan_walk(engine, &engine->background, SCAN_QUEUE, QUEUE_KEEP,
	                    &(struct position){engine_time(engine) + 1, 0}, redate, engine);

	if (!err) {
		order->started = engine_time(engine);
		add_span(order, (struct span){0, order->started});
	}
	return err;
}

/* A date in the future comes from an earlier run, and so counts as the start (O4). */
static int64_t later_turn(const struct engine *engine, int64_t turn, int64_t time)
{
	return time > turn && time <= engine_time(engine) ? time : turn;
}

int64_t order_turn(const struct engine *engine, const struct node *node, int64_t closed_at)
{
	int64_t turn = later_turn(engine, engine->uploads->order->started, closed_at);

	turn = later_turn(engine, turn, node->turn.renamed);
	for (const struct node *dir = node->parent; dir; dir = dir->parent) {
		turn = later_turn(engine, turn, dir->row.used);
		turn = later_turn(engine, turn, dir->row.flags & ROW_WALK ? dir->row.since : 0);
	}
	return turn;
}

int64_t order_closed_at(const struct engine *engine, const struct node *node)
{
	return later_turn(engine, node->row.since, node->row.used);
}

static int64_t deletion_turn(const struct engine *engine, const struct node *tombstone)
{
	const struct order *order = engine->uploads->order;
	int64_t turn = later_turn(engine, order->started, tombstone->row.used);

	for (size_t i = 0; i < order->span_count; i++)
		if (order->spans[i].from <= turn && turn <= order->spans[i].to)
			return order->spans[i].to;
	return turn;
}

int64_t order_present_turn(const struct engine *engine, const struct node *node)
{
	return is_linked(node) ? order_turn(engine, node, order_closed_at(engine, node))
	                       : deletion_turn(engine, node);
}

void order_node_changed(struct engine *engine, struct node *node)
{
	struct order *order = engine->uploads->order;

	if (node->turn.abandoned) {
		int64_t now = engine_time(engine);

		if (!node->turn.has_heir)
			add_span(order,
			         (struct span){clock_earlier(node->turn.abandoned, now), now});
		logs_note_abandoned(engine, node->turn.abandoned, node->row.size);
		node->turn.abandoned = 0;
	}
	survey_note_change(engine, node);
}

void order_note_failure(struct engine *engine, const struct node *node)
{
	if (node_is_pending(node) && keeps_failing_with(node, -EDQUOT))
		engine->uploads->order->refused = node->row.ino;
}

static bool remote_is_full(struct engine *engine)
{
	uint64_t refused = engine->uploads->order->refused;
	struct node *node;

	if (refused && !node_get(engine, refused, &node) && node_is_pending(node) &&
	    keeps_failing_with(node, -EDQUOT))
		return true;
	if (!section_will_repeat(engine))
		engine->uploads->order->refused = 0;
	return renames_lack_room(engine);
}

bool order_binds_deletion(struct engine *engine, const struct node *tombstone)
{
	const char *key = tombstone->row.key;
	struct settings settings;

	/* Only deletions can make room in a remote that is full. */
	if (!(tombstone->row.flags & ROW_ORDERED) || !key || renames_hide_key(engine, key) ||
	    text_starts_with(key, REMOVALS_PREFIX) || remote_is_full(engine))
		return false;
	/* The directory may have been given order=any since the removal. */
	node_settings(key_nearest_node(engine, key), &settings);
	return settings.order != ORDER_ANY;
}

/* Waits. */
static bool admits_deletion(struct engine *engine, struct node *tombstone, int64_t turn)
{
	if (!survey_allows(engine, tombstone, turn)) {
		bool bound;

		atomically (engine)
			bound = order_binds_deletion(engine, tombstone);
		return !bound;
	}
	/* A file may have been abandoned while the survey was being read. */
	if (deletion_turn(engine, tombstone) != turn)
		return false;
	drop_spans(engine->uploads->order, turn);
	return true;
}

/* Whether a file that the node would have had to follow has only just been removed (O1). */
static bool follows_removed_file(const struct engine *engine, const struct node *node, int64_t turn)
{
	const struct turn *dir = node->parent ? &node->parent->turn : NULL;

	return dir && engine_time(engine) - dir->removed.at < UPLOAD_DELAY &&
	       dir->removed.since <= turn && dir->removed.size > 2 * closed_size(engine, node);
}

/* Waits. */
static bool admits_upload(struct engine *engine, struct node *node, int64_t turn)
{
	if (!survey_allows(engine, node, turn)) {
		const struct frozen *spare = log_spare(node);

		if (!spare)
			return false;
		turn = order_turn(engine, node, spare->closed_at);
		if (!survey_allows(engine, node, turn))
			return false;
	}
	if (follows_removed_file(engine, node, turn))
		return false;
	node->turn.admitted = turn;
	return true;
}

/* Whether the node cuts short the delays of those that it waits for. */
static bool is_urgent(const struct engine *engine, const struct node *node, int64_t turn)
{
	if (node->turn.urgent || fsync_awaits_upload(node))
		return true;
	if (is_linked(node))
		return engine_time(engine) - turn > HURRY_AFTER;
	/* A deletion's turn may keep moving, so its wait counts from the removal. */
	return upload_is_expedited(engine, node) ||
	       engine_time(engine) - node->row.used > HURRY_AFTER;
}

bool order_admits(struct engine *engine, struct node *node)
{
	struct uploads *uploads = engine->uploads;
	bool linked = is_linked(node);

	node->turn.held_by = 0;
	if (node->row.queue != QUEUE_KEEP ||
	    (linked ? is_dir(node) || !node_is_ordered(node) : !(node->row.flags & ROW_ORDERED)))
		return true;
	int64_t turn = order_present_turn(engine, node);
	bool admitted =
	        linked ? admits_upload(engine, node, turn) : admits_deletion(engine, node, turn);

	if (admitted && linked == is_linked(node)) {
		node->turn.held_by = 0;
		return true;
	}
	uploads->order->holding = true;
	if (is_urgent(engine, node, turn) && turn - engine->wall_offset > uploads->expedited_before)
		uploads_expedite(engine, turn - engine->wall_offset);
	return false;
}

bool order_holds_any(const struct engine *engine)
{
	return engine->uploads->order->holding;
}

void order_pass_to_tombstone(struct engine *engine, const struct node *node, struct node *tombstone)
{
	bool linked = is_linked(node);

	tombstone->row.flags &= ~ROW_ORDERED;
	if (!tombstone->row.key ||
	    !(linked ? node_is_ordered(node) : node->row.flags & ROW_ORDERED))
		return;
	tombstone->row.flags |= ROW_ORDERED;
	tombstone->turn.urgent = node->turn.urgent;
	tombstone->row.used = linked ? order_present_turn(engine, node) : node->row.used;
	node_changed(engine, tombstone, CHANGED_ROW);
}

void upload_note_flush(struct engine *engine, struct node *node)
{
	if (node->class != CLASS_KEEP || !(node->state & NODE_WRITTEN) || node->flushed_at)
		return;
	node->row.used = node->flushed_at = engine_time(engine);
	node_changed(engine, node, CHANGED_ROW | CHANGED_USERS);
}

void upload_note_rename(struct engine *engine, struct node *node, struct node *replaced)
{
	if (node->class != CLASS_KEEP)
		return;
	node->row.used = node->turn.renamed = engine_time(engine);
	/* A name that is given to one new file after another must not be put off for ever. */
	if (!replaced || !node_is_pending(replaced))
		return;
	int64_t since = pending_since(engine, node), earlier = replaced->turn.unsent_since;

	node->turn.unsent_since = earlier ? clock_earlier(since, earlier) : since;
	node->turn.inherited = clock_earlier(since, replaced->row.since);
	if (node_is_pending(node))
		node->row.since = node->turn.inherited;
	replaced->turn.has_heir = !is_half_written(node) || node_is_closing(engine, node) ||
	                          node->state & NODE_ANONYMOUS;
}

void order_note_sent(struct engine *engine, const struct frozen *sent, const char *key)
{
	struct node *heir = is_linked(sent->node) ? NULL : key_nearest_in_memory(engine, key);

	if (!heir || !heir->turn.unsent_since)
		return;
	/* The file was replaced on its way, but it has landed, so nobody need wait for it now. */
	heir->turn.inherited = clock_earlier(heir->turn.unsent_since, sent->taken_at);
	if (node_is_pending(heir)) {
		heir->row.since = heir->turn.inherited;
		node_changed(engine, heir, CHANGED_ROW);
		restart_scan_by(engine->uploads, clock_now());
	}
}

void upload_note_removal(struct engine *engine, const struct node *node)
{
	if (!node_is_pending(node) || node->turn.has_heir)
		return;
	int64_t now = engine_time(engine);

	for (struct node *dir = node->parent; dir; dir = dir->parent) {
		if (now - dir->turn.removed.at < UPLOAD_DELAY &&
		    node->row.size < dir->turn.removed.size)
			continue;
		dir->turn.removed.at = now;
		dir->turn.removed.since = node->row.since;
		dir->turn.removed.size = node->row.size;
	}
}
