/* Joining the cluster, reading its stream, and putting the feed's changes on it (G8). */
#include "cache/fleet/private.h"

#include "cache/feed/entry.h"
#include "cache/index/index.h"
#include "util/text.h"

#include <inttypes.h>

#define RETRY_PAUSE (100 * MILLISECOND)
/* A member goes on reading the feed for this long, for what was on its way before the stream. */
#define OVERLAP (3 * SECOND)
#define OUTAGE (2 * SECOND)
#define RELIST_DELAY (5 * SECOND)
#define MAX_NEWS_BYTES (8 * MIB)
#define PUBLISH_TIMEOUT SECOND
/* The remote's identity is read often at first, as members that start together make several. */
#define SCOPE_MIN_PAUSE (50 * MILLISECOND)
#define SCOPE_MAX_PAUSE (60 * SECOND)

/* A message with an entry of the feed. It begins with its link, by which it is freed. */
struct news {
	struct list link;
	size_t size;
	unsigned char message[];
};

/* Applying an entry may wait for the bucket, which must not hold up the notices. */
static void queue_news(struct engine *engine, const void *message, size_t size)
{
	struct fleet *fleet = engine->fleet;
	struct news *news =
	        fleet->news_bytes < MAX_NEWS_BYTES ? malloc(sizeof(*news) + size) : NULL;

	if (!news) {
		timer_wake(engine, TIMER_INDEX, RELIST_DELAY);
		return;
	}
	news->size = size;
	memcpy(news->message, message, size);
	list_append(&fleet->news, &news->link);
	fleet->news_bytes += size;
	timer_wake(engine, TIMER_NEWS, 0);
}

/* Called unlocked. */
static void take_message(void *context, uint64_t member, const void *message, size_t size)
{
	struct fleet *fleet = context;
	struct engine *engine = fleet->engine;
	const unsigned char *at = message, *end = at + size;
	int kind = size && member != fleet->self ? *at++ : 0;
	struct notice notice;

	if (kind == MESSAGE_FEED && size > FEED_MESSAGE_HEADER && engine->remote) {
		engine_lock(engine);
		queue_news(engine, message, size);
		engine_unlock(engine);
	}
	while (kind == MESSAGE_NOTICES && !engine->halting &&
	       notice_next(&at, end, timestamp_limit(), &notice)) {
		engine_lock(engine);
		notice_apply(engine, &notice);
		engine_unlock(engine);
	}
}

int64_t stream_run(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	struct cluster_reader *reader = &fleet->reader;

	reader->visit = take_message;
	reader->context = fleet;
	engine_unlock(engine);
	int err = cluster_read(fleet->cluster, reader, &engine->background.cancel);

	engine_lock(engine);
	/* The stream keeps its messages, so one read that is late loses nothing. */
	if (err && clock_now() - fleet->read_at < OUTAGE)
		return clock_now() + RETRY_PAUSE;
	fleet->read_at = err ? 0 : clock_now();
	/* Only a listing shows the objects that this member had left to the cluster to tell of. */
	if ((err || reader->missed) && fleet->steady_at && clock_now() >= fleet->steady_at)
		timer_wake(engine, TIMER_INDEX, RELIST_DELAY);
	if (reader->missed)
		sweep_soon(engine);
	if (err || reader->missed || !fleet->steady_at)
		fleet->steady_at = err ? 0 : clock_now() + OVERLAP;
	reader->missed = false;
	return clock_now() + (err ? RETRY_PAUSE : 0);
}

/* Waits. */
static void apply_news(struct engine *engine, struct news *news)
{
	struct feed_entry entry;
	uint64_t node;
	int64_t date;

	engine->fleet->news_bytes -= news->size;
	engine_unlock(engine);
	int err = feed_entry_decode((const char *)news->message + FEED_MESSAGE_HEADER,
	                            news->size - FEED_MESSAGE_HEADER, &entry);
	bool lost = err || entry.lost;

	feed_message_decode(news->message, &node, &date);
	if (!err)
		index_take_changes(engine, node, date, entry.changes, entry.count);
	feed_entry_free(&entry);
	free(news);
	engine_lock(engine);
	if (lost)
		timer_wake(engine, TIMER_INDEX, RELIST_DELAY);
}

/* Joins the members that have the same remote, once that is known. Waits. */
static void join(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	uint64_t identity = 0;
	char scope[SCOPE_SIZE];
	int err = engine->remote ? index_shared_identity(engine, &identity) : 0;
	int64_t age = clock_now() - engine->started_at;
	int64_t pause = err && !fleet->scope[0] ? clock_earlier(age, SECOND) : age;

	fleet->scope_due =
	        clock_now() + clock_earlier(clock_later(pause, SCOPE_MIN_PAUSE), SCOPE_MAX_PAUSE);
	text_format(scope, sizeof(scope), "%016" PRIx64, identity);
	/* What the catalog remembers is good enough only until the remote has answered once. */
	if ((err && (fleet->scope[0] || !identity)) || !strcmp(scope, fleet->scope))
		return;
	text_copy(fleet->scope, sizeof(fleet->scope), scope);
	engine_unlock(engine);
	cluster_join(fleet->cluster, engine->remote ? scope : "", fleet->self);
	engine_lock(engine);
	sweep_soon(engine);
}

int64_t news_run(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;

	if (clock_now() >= fleet->scope_due)
		join(engine);
	if (list_empty(&fleet->news))
		return fleet->scope_due;
	apply_news(engine, CONTAINER_OF(list_shift(&fleet->news), struct news, link));
	return clock_now();
}

/* The rest is struct feed_relay, whose functions are called unlocked. */

static enum feed_duty duty(void *context)
{
	struct fleet *fleet = context;
	int64_t steady_at = fleet->steady_at;
	/* A read-only mount cannot trim the feed, so it must not keep the others from it. */
	struct cluster_claim claim = {fleet->engine->read_only ? "feed-read-only" : "feed", 0};

	if (!steady_at || clock_now() < steady_at)
		return FEED_READS_ALL;
	if (!cluster_claim(fleet->cluster, &claim, 1, FEED_RELAY_TERM,
	                   &fleet->engine->background.cancel)) {
		fleet->duty = claim.owner == fleet->self ? FEED_RELAYS : FEED_RESTS;
		fleet->duty_at = clock_now();
	}
	return clock_now() - fleet->duty_at < FEED_RELAY_TERM ? fleet->duty : FEED_READS_ALL;
}

/* Members of another cluster, and of this one before Valkey lost its secret, have other tags. */
static uint64_t tag(void *context)
{
	unsigned char secrets[2][CLUSTER_SECRET_SIZE];
	size_t count = cluster_secrets(((struct fleet *)context)->cluster, secrets);

	/* Half of the secret stays out of it, as the hash is not a cryptographic one. */
	return count ? page_hash(secrets[0], CLUSTER_SECRET_SIZE / 2) : 0;
}

/*
 * Whether it is the upload of a new `cache` file, or the deletion of one that has expired or been
 * collected here. Other members learn of those only if they ask (G8).
 */
static bool is_left_to_lookups(struct fleet *fleet, const struct feed_change *change)
{
	struct engine *engine = fleet->engine;
	char path[KEY_SIZE];
	enum key_kind kind;

	if ((change->object && change->object->tags.keep) || key_parse(change->key, path, &kind) ||
	    kind != KEY_FILE)
		return false;
	engine_lock(engine);
	const struct node *node = key_nearest_node(engine, change->key);
	const struct invalidation known = invalidation_of(fleet, change->key);
	/* A deletion shows no class, and the directory that it was in may have gone. */
	bool routine = change->object ? !invalidation_of_name(fleet, change->key).everywhere
	                              : known.here > known.everywhere;

	return unlock_and_return(engine, routine && node && node->class == CLASS_CACHE);
}

static int publish(struct fleet *fleet, unsigned char *message, size_t size)
{
	struct caller bounded =
	        caller_until(&fleet->engine->background, clock_now() + PUBLISH_TIMEOUT);

	feed_entry_seal((char *)message + FEED_MESSAGE_HEADER, size - FEED_MESSAGE_HEADER);
	return cluster_publish(fleet->cluster, message, size, &bounded.cancel);
}

static int forward(void *context, uint64_t node, int64_t date, const struct feed_entry *entry,
                   bool own)
{
	const size_t empty = FEED_MESSAGE_HEADER + FEED_HEADER_SIZE;
	struct fleet *fleet = context;
	unsigned char *message = fleet->steady_at ? malloc(CLUSTER_CHANGE_MAX) : NULL;
	size_t size = empty;
	int err = 0;

	if (!message)
		return -EAGAIN;
	feed_message_encode(node, date, message);
	if (entry->lost) {
		memcpy(message + size, FEED_LOST_LINE, sizeof(FEED_LOST_LINE));
		size += strlen(FEED_LOST_LINE);
	}
	for (size_t i = 0; !err && i < entry->count; i++) {
		size_t length = 0;

		if (own && is_left_to_lookups(fleet, &entry->changes[i]))
			continue;
		err = feed_line_encode(&entry->changes[i], (char *)message + size, &length);
		size += length;
		if (!err && size + FEED_LINE_MAX > CLUSTER_CHANGE_MAX) {
			err = publish(fleet, message, size);
			size = empty;
		}
	}
	if (!err && size > empty)
		err = publish(fleet, message, size);
	free(message);
	return err;
}

struct feed_relay stream_relay(struct fleet *fleet)
{
	return (struct feed_relay){duty, tag, forward, fleet};
}
