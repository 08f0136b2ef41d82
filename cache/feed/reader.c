/*
 * The feed's reader: a thread that polls for other nodes' entries, and trims old ones.
 *
 * A poll is one listing that starts a little before the newest entry seen. Now and then it covers
 * the whole feed instead, which finds entries that arrived late or were named by a wrong clock.
 * What is new is decided by comparing names with those already known, so neither the order of a
 * listing nor a remote that ignores start-after matters.
 */
#include "cache/feed/reader.h"

#include "cache/feed/entry.h"
#include "util/log.h"
#include "util/thread.h"

#include <stdlib.h>
#include <string.h>

#define FULL_LISTING_TICKS 15
/* Each gap costs a listing of the bucket, so further ones wait this long. */
#define GAP_TICKS 30
#define MAX_KNOWN (1 << 17)
#define MAX_PAGES 1024
#define PARALLEL_FETCHES 16
#define FETCH_ATTEMPTS 5

/* An entry that a listing has shown. */
struct known {
	struct feed_name name;
	int64_t mtime;         /* by the remote's clock */
	int64_t first_seen;    /* by clock_now() */
	uint32_t last_poll;    /* the latest that listed it */
	uint8_t attempts_left; /* to fetch it; 0 once it is delivered or skipped */
	bool oversized;
};

struct fetch {
	struct feed_reader *reader;
	struct known *known;
	pthread_t thread;
	bool threaded;
	struct feed_entry entry;
	int err;
};

/* All of it belongs to the reader's thread. */
struct feed_reader {
	const struct feed_config *config;
	struct stoppable thread;

	struct known *known; /* sorted by name up to `sorted`; the rest are from this poll */
	size_t count, sorted, room;

	uint32_t poll;           /* the number of the latest one */
	int64_t caught_up_at;    /* when the last good poll began, or else the reader */
	int64_t full_listing_at; /* the same for a full listing, or 0 */
	int64_t horizon;         /* the newest entry's date, by the remote's clock */
	bool failing, gap_pending;
	int64_t next_gap_at;

	enum feed_duty duty;
	uint64_t tag;    /* the relay's, or 0 */
	int64_t duty_at; /* when those two were last asked for */
};

static int64_t ticks(const struct feed_reader *reader, int64_t count)
{
	return count * reader->config->tick;
}

static int compare_names(const void *a, const void *b)
{
	const struct feed_name *left = a, *right = b;

	if (left->microseconds != right->microseconds)
		return left->microseconds < right->microseconds ? -1 : 1;
	return (left->node > right->node) - (left->node < right->node);
}

static struct known *add_known(struct feed_reader *reader)
{
	if (reader->count == reader->room) {
		size_t room = max_u64(2 * reader->room, 64);
		struct known *known =
		        room > MAX_KNOWN ? NULL : reallocarray(reader->known, room, sizeof(*known));

		if (!known)
			return NULL;
		reader->known = known;
		reader->room = room;
	}
	return &reader->known[reader->count++];
}

/* Whether the entry has anything for this node, or for those that it relays to (F6). */
static bool is_wanted(const struct feed_reader *reader, uint64_t node)
{
	uint64_t own = reader->config->node;

	if (reader->duty == FEED_RELAYS)
		return node != feed_alias(reader->tag, node);
	return node != own && node != feed_alias(reader->tag, own);
}

static int note_listed(void *context, const char *key, const struct remote_object *object)
{
	struct feed_reader *reader = context;
	struct known *known = NULL;
	struct feed_name name;

	if (!object || !feed_name_of(key, &name))
		return 0;
	if (reader->sorted)
		known = bsearch(&name, reader->known, reader->sorted, sizeof(*known),
		                compare_names);
	if (known) {
		known->last_poll = reader->poll;
		return 0;
	}
	known = add_known(reader);
	if (!known) {
		reader->gap_pending = true;
		return 0;
	}
	*known = (struct known){
	        .name = name,
	        .mtime = object->mtime > 0 ? object->mtime : 0,
	        .first_seen = clock_now(),
	        .last_poll = reader->poll,
	        .attempts_left = is_wanted(reader, name.node) ? FETCH_ATTEMPTS : 0,
	        .oversized = object->size > FEED_ENTRY_MAX,
	};
	return 0;
}

/*
 * Sorts in the entries that a listing added, without duplicates. After a full listing, it also
 * forgets the finished entries that have left the bucket.
 */
static void merge_known(struct feed_reader *reader, bool full)
{
	size_t kept = 0;

	if (reader->count > reader->sorted)
		qsort(reader->known, reader->count, sizeof(*reader->known), compare_names);
	for (size_t i = 0; i < reader->count; i++) {
		const struct known *known = &reader->known[i];
		bool gone = full && known->last_poll != reader->poll && !known->attempts_left;

		if (!gone && (!kept || compare_names(known, &reader->known[kept - 1])))
			reader->known[kept++] = *known;
	}
	reader->count = reader->sorted = kept;
}

/*
 * The feed of another remote must not be believed (F3). An entry's name is unique to its remote, so
 * one check after a listing covers all the fetches, and a poll that finds nothing needs none.
 */
static int confirm_new_entries(struct feed_reader *reader, struct problem *problem)
{
	struct cancel cancel = stoppable_cancel(&reader->thread, FEED_REQUEST_TIMEOUT);
	struct remote_call call = {.cancel = &cancel};
	bool any = false;

	for (size_t i = reader->sorted; i < reader->count; i++)
		any |= reader->known[i].attempts_left != 0;
	int err = any ? remote_confirm(reader->config->remote, &call) : 0;

	*problem = call.problem;
	return err;
}

static int list_entries(struct feed_reader *reader, bool full, struct problem *problem)
{
	struct feed_name from = {excess(reader->horizon, FEED_LOOKBACK) / MICROSECOND, 0};
	struct feed_key from_key = feed_key_of(from);
	struct remote_listing listing = {
	        .prefix = FEED_PREFIX,
	        .start_after = full ? NULL : from_key.text,
	        .shallow = true,
	        .visit = note_listed,
	        .context = reader,
	};
	int err = 0;

	reader->poll++;
	for (unsigned page = 0; !err && (!page || listing.token); page++) {
		struct cancel cancel = stoppable_cancel(&reader->thread, FEED_REQUEST_TIMEOUT);
		struct remote_call call = {.cancel = &cancel, .check = REMOTE_CHECK_NONE};

		err = page < MAX_PAGES
		              ? remote_list(reader->config->remote, &call, &listing)
		              : problem_set(&call.problem, -EFBIG, "its listing never ends");
		*problem = call.problem;
	}
	free(listing.token);
	if (!err)
		err = confirm_new_entries(reader, problem);
	if (err)
		reader->count = reader->sorted; /* the next good poll finds them again */
	merge_known(reader, full && !err);
	return err;
}

/*
 * Takes the earlier of the newest entry's date and the remote's clock when the poll began. If one
 * of them is wrong, polls only look further back than they need to.
 */
static void advance_horizon(struct feed_reader *reader, int64_t poll_began)
{
	int64_t by_clock = remote_clock(reader->config->remote) - (clock_now() - poll_began);
	uint64_t by_entries = 0;

	for (size_t i = 0; i < reader->count; i++)
		by_entries = max_u64(by_entries, reader->known[i].mtime);
	reader->horizon = (int64_t)min_u64(by_clock, by_entries);
}

/*
 * Skips the entries from well before the start, since the first listing of the bucket covers them.
 */
static void skip_old_entries(struct feed_reader *reader)
{
	int64_t started =
	        remote_clock(reader->config->remote) - (clock_now() - reader->caught_up_at);

	for (size_t i = 0; i < reader->count; i++)
		if (reader->known[i].mtime < started - FEED_LOOKBACK)
			reader->known[i].attempts_left = 0;
}

static void *fetch_entry(void *context)
{
	struct fetch *fetch = context;
	struct feed_reader *reader = fetch->reader;
	struct cancel cancel = stoppable_cancel(&reader->thread, FEED_REQUEST_TIMEOUT);
	struct feed_key key = feed_key_of(fetch->known->name);
	struct remote_call call = {.cancel = &cancel, .check = REMOTE_CHECK_NONE};
	struct remote_object object;
	char *text = NULL;

	fetch->err = fetch->known->oversized
	                     ? -EFBIG
	                     : remote_get_bytes(reader->config->remote, &call, key.text,
	                                        FEED_ENTRY_MAX, &text, &object);
	if (!fetch->err)
		fetch->err = feed_entry_decode(text, object.size, &fetch->entry);
	free(text);
	return NULL;
}

static const char *why_unreadable(int err)
{
	switch (err) {
	case -ENOENT:
		return "it was removed";
	case -EFBIG:
	case -EBADMSG:
		return "it is damaged";
	case -EPROTONOSUPPORT:
		return "a newer tierfs wrote it; upgrade this node";
	default:
		return "the remote does not deliver it";
	}
}

static void deliver_fetched(struct feed_reader *reader, struct fetch *fetch)
{
	const struct feed_config *config = reader->config;
	struct known *known = fetch->known;
	int err = fetch->err;

	if (!err && reader->duty == FEED_RELAYS && known->attempts_left > 1 &&
	    config->relay->forward(config->relay->context, known->name.node, known->mtime,
	                           &fetch->entry, false))
		err = -EAGAIN;
	/* Damage may have happened on the way, so that is worth another attempt too. */
	if (!err || err == -ENOENT || err == -EFBIG || err == -EPROTONOSUPPORT)
		known->attempts_left = 0;
	else
		known->attempts_left--;
	if (err && !known->attempts_left)
		log_warn("skipped %s: %s", feed_key_of(known->name).text, why_unreadable(err));
	reader->gap_pending |= fetch->entry.lost || (err && !known->attempts_left);
	if (err || known->name.node == config->node)
		return;
	if (fetch->entry.count && config->heard)
		config->heard(config->context, known->name.node, known->mtime);
	if (fetch->entry.count)
		config->deliver(config->context, fetch->entry.changes, fetch->entry.count);
}

/* Fetches the entries in parallel, and delivers them in the order of their names. */
static void fetch_together(struct feed_reader *reader, struct fetch *fetches, size_t count)
{
	for (size_t i = 1; i < count; i++)
		fetches[i].threaded =
		        !thread_start(&fetches[i].thread, "feed-fetch", fetch_entry, &fetches[i]);
	for (size_t i = 0; i < count; i++) {
		if (fetches[i].threaded)
			pthread_join(fetches[i].thread, NULL);
		else
			fetch_entry(&fetches[i]);
		if (!reader->thread.stopping)
			deliver_fetched(reader, &fetches[i]);
		feed_entry_free(&fetches[i].entry);
	}
}

static void fetch_new_entries(struct feed_reader *reader)
{
	for (size_t next = 0; next < reader->count && !reader->thread.stopping;) {
		struct fetch fetches[PARALLEL_FETCHES];
		size_t count = 0;

		for (; next < reader->count && count < PARALLEL_FETCHES; next++)
			if (reader->known[next].attempts_left)
				fetches[count++] = (struct fetch){.reader = reader,
				                                  .known = &reader->known[next]};
		fetch_together(reader, fetches, count);
	}
}

/* A lower bound on the entry's age, which holds even if this node's date is wrong (F5). */
static int64_t age_of(const struct feed_reader *reader, const struct known *known)
{
	return (int64_t)max_u64(clock_now() - known->first_seen,
	                        excess(reader->horizon, known->mtime));
}

/*
 * Each node waits a different time beyond the retention, so that usually one node deletes the
 * expired entries of all, including those of nodes that are gone.
 */
static bool trim_is_due(const struct feed_reader *reader)
{
	uint64_t node_hash = (reader->config->node * 0x9e3779b97f4a7c15) >> 32;
	int64_t extra_ticks =
	        FULL_LISTING_TICKS + (int64_t)(node_hash % (FEED_RETENTION_TICKS / 2));

	for (size_t i = 0; i < reader->count; i++)
		if (age_of(reader, &reader->known[i]) >
		    ticks(reader, FEED_RETENTION_TICKS + extra_ticks))
			return true;
	return false;
}

/* Removes one request's worth of the expired entries from `*next` on. */
static int trim_some(struct feed_reader *reader, size_t *next)
{
	struct feed_key names[REMOTE_REMOVE_MAX];
	const char *keys[REMOTE_REMOVE_MAX];
	int results[REMOTE_REMOVE_MAX];
	size_t count = 0;

	for (; *next < reader->count && count < REMOTE_REMOVE_MAX; ++*next) {
		const struct known *known = &reader->known[*next];

		if (age_of(reader, known) <= ticks(reader, FEED_RETENTION_TICKS))
			continue;
		names[count] = feed_key_of(known->name);
		keys[count] = names[count].text;
		count++;
	}

	struct cancel cancel = stoppable_cancel(&reader->thread, FEED_REQUEST_TIMEOUT);
	struct remote_call call = {.cancel = &cancel};
	int err = count ? remote_remove(reader->config->remote, &call, keys, count, results) : 0;

	if (err && !reader->thread.stopping)
		log_warn("cannot remove old entries of the change feed: %s", call.problem.text);
	return err;
}

static void trim(struct feed_reader *reader)
{
	if (reader->config->read_only || !trim_is_due(reader))
		return;
	for (size_t next = 0; next < reader->count;)
		if (trim_some(reader, &next))
			break;
}

static void report_gap(struct feed_reader *reader)
{
	if (!reader->gap_pending || reader->thread.stopping || clock_now() < reader->next_gap_at)
		return;
	reader->gap_pending = false;
	reader->next_gap_at = clock_now() + ticks(reader, GAP_TICKS);
	reader->config->gap(reader->config->context);
}

static void poll_once(struct feed_reader *reader, int64_t began)
{
	bool first = !reader->full_listing_at;
	bool full = first || began - reader->full_listing_at >= ticks(reader, FULL_LISTING_TICKS);
	struct problem problem;
	int err = list_entries(reader, full, &problem);

	if (err && !reader->failing && !reader->thread.stopping)
		log_warn("other nodes' changes will appear late: %s", problem.text);
	reader->failing = err != 0;
	if (err)
		return;
	if (first)
		skip_old_entries(reader);
	/* Entries may have been published and trimmed since the last good poll (F5). */
	if (clock_now() - reader->caught_up_at > ticks(reader, FEED_RETENTION_TICKS))
		reader->gap_pending = true;
	reader->caught_up_at = began;
	advance_horizon(reader, began);
	fetch_new_entries(reader);
	report_gap(reader);
	if (full) {
		reader->full_listing_at = began;
		trim(reader);
	}
}

static int ignore_listed(void *context, const char *key, const struct remote_object *object)
{
	(void)context, (void)key, (void)object;
	return 0;
}

/* The cheapest request that shows whether the feed can be read. */
static int probe(struct feed_reader *reader)
{
	struct cancel cancel = stoppable_cancel(&reader->thread, FEED_REQUEST_TIMEOUT);
	struct remote_call call = {.cancel = &cancel, .check = REMOTE_CHECK_NONE};
	struct remote_listing listing = {
	        .prefix = FEED_PREFIX, .max_keys = 1, .visit = ignore_listed};
	int err = remote_list(reader->config->remote, &call, &listing);

	free(listing.token);
	return err;
}

/* Returns whether the reader has to poll in this tick (F6). */
static bool take_duty(struct feed_reader *reader, int64_t now)
{
	const struct feed_relay *relay = reader->config->relay;
	enum feed_duty before = reader->duty;

	/* It leaves the relaying to others then. Nothing else would notice that the remote is back.
	 */
	if (before != FEED_READS_ALL &&
	    (reader->failing || remote_failing(reader->config->remote)) &&
	    (reader->failing = probe(reader) != 0)) {
		reader->duty = FEED_RESTS;
		return false;
	}
	reader->duty = reader->failing ? FEED_READS_ALL : relay->duty(relay->context);
	reader->tag = relay->tag(relay->context);
	/* It starts afresh, from before the moment at which the last relay may have stopped. */
	if (reader->duty != before && reader->duty != FEED_RESTS && reader->duty_at) {
		reader->count = reader->sorted = 0;
		reader->full_listing_at = 0;
		reader->caught_up_at = reader->duty_at - 2 * FEED_RELAY_TERM;
	}
	reader->duty_at = now;
	return reader->duty != FEED_RESTS;
}

static void *reader_main(void *context)
{
	struct feed_reader *reader = context;
	int64_t began;

	do {
		began = clock_now();
		if (!reader->config->relay || take_duty(reader, began))
			poll_once(reader, began);
	} while (stoppable_sleep_until(&reader->thread,
	                               (reader->failing ? clock_now() : began) + ticks(reader, 1)));
	return NULL;
}

int feed_reader_start(const struct feed_config *config, struct feed_reader **out)
{
	struct feed_reader *reader = calloc(1, sizeof(*reader));

	if (!reader)
		return -ENOMEM;
	reader->config = config;
	reader->caught_up_at = clock_now();

	int err = stoppable_start(&reader->thread, "feed-reader", reader_main, reader);

	if (err)
		free(reader);
	else
		*out = reader;
	return err;
}

void feed_reader_stop(struct feed_reader *reader)
{
	stoppable_stop(&reader->thread);
	free(reader->known);
	free(reader);
}
