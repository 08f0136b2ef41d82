/*
 * The peers that this member has used: their addresses, and which of them are failing. A thread
 * pings those, so no reader pays to learn that one is still down (PE3). An entry that nobody uses
 * is forgotten, so the work is in proportion to this member's traffic and not to the fleet.
 */
#include "backends/peer/private.h"

#include "util/log.h"
#include "util/text.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_ENTRIES 4096
#define FORGET_AFTER (600 * SECOND)
#define FIRST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE (5 * SECOND)
#define FIRST_BAN SECOND
#define LONGEST_BAN (300 * SECOND)
#define PINGS_AT_ONCE 16
#define TICK (500 * MILLISECOND)

struct entry {
	struct table_link by_id;
	struct list by_use;
	struct cluster_member member;
	int64_t used_at;
	bool failing;
	int64_t ping_at, pause; /* while it is failing */
	int64_t ban;            /* how long its last wrong bytes kept it out */
};

static struct entry *find(struct peers *peers, uint64_t id)
{
	struct table_link *link = table_find(&peers->roster, table_hash_number(id), NULL);

	return link ? CONTAINER_OF(link, struct entry, by_id) : NULL;
}

static struct entry *least_used(struct peers *peers)
{
	return list_empty(&peers->by_use) ? NULL
	                                  : CONTAINER_OF(peers->by_use.next, struct entry, by_use);
}

static void forget(struct peers *peers, struct entry *entry)
{
	table_remove(&peers->roster, &entry->by_id);
	list_remove(&entry->by_use);
	free(entry);
}

/* Finds an entry, and records that it is in use. */
static struct entry *use(struct peers *peers, uint64_t id)
{
	struct entry *entry = find(peers, id);

	if (entry) {
		entry->used_at = clock_now();
		list_remove(&entry->by_use);
		list_append(&peers->by_use, &entry->by_use);
	}
	return entry;
}

static struct entry *add(struct peers *peers, const struct cluster_member *member)
{
	struct entry *entry = calloc(1, sizeof(*entry));

	if (!entry)
		return NULL;
	if (peers->roster.count == MAX_ENTRIES)
		forget(peers, least_used(peers));
	entry->member = *member;
	table_add(&peers->roster, &entry->by_id, table_hash_number(member->id));
	return use(peers, member->id);
}

static void set_failing(struct peers *peers, struct entry *entry, int64_t pause)
{
	int64_t ping_at = clock_now() + pause;

	entry->ping_at = entry->failing ? clock_later(entry->ping_at, ping_at) : ping_at;
	entry->pause = FIRST_PAUSE;
	entry->failing = true;
	pthread_cond_broadcast(&peers->thread.changed);
}

int roster_locate(struct peers *peers, struct transfer *transfer, const struct cancel *cancel)
{
	uint64_t id = transfer->get->member;
	struct cluster_member member;
	int err = 0;

	pthread_mutex_lock(&peers->thread.lock);
	struct entry *entry = use(peers, id);

	if (!entry) {
		pthread_mutex_unlock(&peers->thread.lock);
		err = cluster_member(peers->cluster, id, cancel, &member);
		if (err && err != -ENOENT)
			return err;
		if (err)
			member = (struct cluster_member){.id = id};
		pthread_mutex_lock(&peers->thread.lock);
		entry = use(peers, id);
	}
	if (!entry && (entry = add(peers, &member)) && !member.address[0])
		set_failing(peers, entry, FIRST_PAUSE);
	err = !entry ? -ENOMEM : entry->failing ? -EAGAIN : 0;
	if (!err) {
		text_copy(transfer->address, sizeof(transfer->address), entry->member.address);
		text_copy(transfer->pin, sizeof(transfer->pin), entry->member.pin);
	}
	pthread_mutex_unlock(&peers->thread.lock);
	return err;
}

void roster_note_failure(struct peers *peers, uint64_t member, const char *why)
{
	pthread_mutex_lock(&peers->thread.lock);
	struct entry *entry = use(peers, member);
	bool is_news = entry && !entry->failing;
	struct cluster_member known;

	if (is_news) {
		known = entry->member;
		set_failing(peers, entry, FIRST_PAUSE);
	}
	pthread_mutex_unlock(&peers->thread.lock);
	if (is_news)
		log_warn("the peer %s at %s is failing: %s", known.name, known.address, why);
}

void peer_blame(struct peers *peers, uint64_t member)
{
	pthread_mutex_lock(&peers->thread.lock);
	struct entry *entry = use(peers, member);

	if (entry) {
		/* The other pages of one bad answer do not lengthen the ban. */
		if (!entry->failing || !entry->ban)
			entry->ban =
			        clock_earlier(clock_later(2 * entry->ban, FIRST_BAN), LONGEST_BAN);
		set_failing(peers, entry, entry->ban);
	}
	pthread_mutex_unlock(&peers->thread.lock);
	peers->failures++;
	log_warn("the peer %016" PRIx64
	         " has sent wrong bytes, or too slowly, and is left out for a while",
	         member);
}

bool peer_is_failing(struct peers *peers, uint64_t member)
{
	pthread_mutex_lock(&peers->thread.lock);
	const struct entry *entry = use(peers, member);
	bool failing = entry && entry->failing;

	pthread_mutex_unlock(&peers->thread.lock);
	return failing;
}

/* A member that has left the cluster is nobody's fault, though keys may name it for a while. */
unsigned roster_count_failing(struct peers *peers)
{
	unsigned count = 0;

	pthread_mutex_lock(&peers->thread.lock);
	list_each (at, &peers->by_use) {
		const struct entry *entry = CONTAINER_OF(at, struct entry, by_use);

		count += entry->failing && entry->member.address[0];
	}
	pthread_mutex_unlock(&peers->thread.lock);
	return count;
}

/* Copies the members whose ping is due. Returns how many, and lowers *next to the next one's time.
 */
static size_t take_due(struct peers *peers, struct cluster_member *out, int64_t *next)
{
	int64_t now = clock_now();
	size_t count = 0;

	for (struct list *at = peers->by_use.next; at != &peers->by_use; at = at->next) {
		struct entry *entry = CONTAINER_OF(at, struct entry, by_use);

		if (entry->failing && entry->ping_at <= now && count < PINGS_AT_ONCE)
			out[count++] = entry->member;
		else if (entry->failing)
			*next = clock_earlier(*next, entry->ping_at);
	}
	return count;
}

static void take_answer(struct peers *peers, const struct cluster_member *member, int err)
{
	struct entry *entry = find(peers, member->id);

	/* It may have been blamed meanwhile. */
	if (!entry || !entry->failing || entry->ping_at > clock_now())
		return;
	entry->member = *member;
	if (err) {
		entry->pause = clock_earlier(2 * entry->pause, LONGEST_PAUSE);
		entry->ping_at = clock_now() + entry->pause;
	} else {
		entry->failing = false;
	}
}

/* It releases the lock. A peer may have moved, and while Valkey is down its old address serves. */
static void ping(struct peers *peers, struct cluster_member *members, size_t count)
{
	const struct cancel cancel = stoppable_cancel(&peers->thread, 2 * peers->timeout + SECOND);
	struct peer_health health[PINGS_AT_ONCE];

	pthread_mutex_unlock(&peers->thread.lock);
	for (size_t i = 0; i < count; i++) {
		struct cluster_member fresh;
		int err = cluster_member(peers->cluster, members[i].id, &cancel, &fresh);

		if (!err)
			members[i] = fresh;
		else if (err == -ENOENT)
			members[i].address[0] = '\0';
	}
	peer_ping(peers, members, count, &cancel, health);
	for (size_t i = 0; i < count; i++)
		if (!health[i].err)
			log_info("the peer %s at %s answers", members[i].name, members[i].address);
	pthread_mutex_lock(&peers->thread.lock);
	for (size_t i = 0; i < count; i++)
		take_answer(peers, &members[i], health[i].err);
}

static void *watch(void *context)
{
	struct peers *peers = context;

	pthread_mutex_lock(&peers->thread.lock);
	while (!peers->thread.stopping) {
		struct cluster_member due[PINGS_AT_ONCE];
		int64_t next = clock_now() + TICK;

		if (peers->server)
			peer_server_drop_slow_readers(peers->server);
		for (struct entry *entry;
		     (entry = least_used(peers)) && entry->used_at < clock_now() - FORGET_AFTER;)
			forget(peers, entry);

		size_t count = take_due(peers, due, &next);

		if (count)
			ping(peers, due, count);
		else
			clock_cond_wait(&peers->thread.changed, &peers->thread.lock, next);
	}
	pthread_mutex_unlock(&peers->thread.lock);
	return NULL;
}

int roster_start(struct peers *peers)
{
	int err = table_init(&peers->roster);

	list_init(&peers->by_use);
	if (!err && (err = stoppable_start(&peers->thread, "peer-health", watch, peers)))
		table_free(&peers->roster);
	return err;
}

void roster_stop(struct peers *peers)
{
	stoppable_stop(&peers->thread);
	list_each (at, &peers->by_use)
		forget(peers, CONTAINER_OF(at, struct entry, by_use));
	table_free(&peers->roster);
}
