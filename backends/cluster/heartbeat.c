/*
 * The thread that keeps a member joined. Once a second it renews its record, learns the secret, and
 * asks each shard whether it has lost its data.
 */
#include "backends/cluster/private.h"

#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>
#include <sys/random.h>

#define INTERVAL SECOND
#define RETRY_INTERVAL (200 * MILLISECOND)
#define MEMBER_LIFETIME (10 * SECOND)
#define LEAVE_TIMEOUT (200 * MILLISECOND)
/* Enough keys that one of them falls on each shard. */
#define EPOCH_KEYS 4096

/* After a flush, members offer the secret that they have, so requests in flight stay valid. */
static const char renew_member[] = "local t = redis.call('TIME') "
                                   "local now = t[1] * 1000 + math.floor(t[2] / 1000) "
                                   "redis.call('SET', KEYS[2], ARGV[3], 'PX', ARGV[4]) "
                                   "redis.call('ZADD', KEYS[3], now + ARGV[4], ARGV[2]) "
                                   "redis.call('ZREMRANGEBYSCORE', KEYS[3], 0, now) "
                                   "redis.call('PEXPIRE', KEYS[3], ARGV[4]) "
                                   "local secret = redis.call('GET', KEYS[1]) "
                                   "if not secret or #secret ~= #ARGV[1] then secret = ARGV[1] end "
                                   "redis.call('SET', KEYS[1], secret, 'PX', " DAY_MS ") "
                                   "return secret";

static const char renew_epoch[] = "local epoch = redis.call('GET', KEYS[1]) or ARGV[1] "
                                  "redis.call('SET', KEYS[1], epoch, 'PX', " DAY_MS ") "
                                  "return epoch";

struct epochs {
	uint16_t slots[EPOCH_KEYS];
	uint64_t seen[EPOCH_KEYS];
};

/* One heartbeat. The first command is the member's, and the others ask for epochs. */
struct beat {
	struct identity identity;
	struct command commands[1 + MAX_SHARDS];
	size_t epoch_keys[1 + MAX_SHARDS];
	size_t count;
	unsigned char offer[CLUSTER_SECRET_SIZE]; /* the secret, if Valkey has none */
	unsigned char epoch[MEMBER_BYTES];        /* the same for a shard's epoch */
};

static struct name name_of_epoch(size_t index)
{
	struct name name;

	text_format(name.text, sizeof(name.text), "tierfs:{%zu}:epoch", index);
	return name;
}

static char *describe_self(struct cluster *cluster)
{
	struct cluster_member self = {0};

	text_copy(self.name, sizeof(self.name), cluster->name);
	pthread_mutex_lock(&cluster->describers_lock);
	for (size_t i = 0; i < CLUSTER_PART_COUNT; i++)
		if (cluster->describers[i].describe)
			cluster->describers[i].describe(cluster->describers[i].context, &self);
	pthread_mutex_unlock(&cluster->describers_lock);
	return member_format(&self);
}

static void ask_as_member(struct beat *beat, const char *record)
{
	const struct name secret = name_in_scope(&beat->identity, "secret");
	const struct name member = name_of_member(&beat->identity, beat->identity.id);
	const struct name members = name_in_scope(&beat->identity, "members");
	const struct digits lifetime = milliseconds(MEMBER_LIFETIME);
	char id[MEMBER_BYTES];

	member_number_put(id, beat->identity.id);
	command_format(&beat->commands[beat->count++], secret.text,
	               WORD_LIST(TEXT("EVAL"), TEXT(renew_member), TEXT("3"), TEXT(secret.text),
	                         TEXT(member.text), TEXT(members.text),
	                         {beat->offer, sizeof(beat->offer)}, {id, sizeof(id)}, TEXT(record),
	                         TEXT(lifetime.text)));
}

static void ask_for_epochs(struct cluster *cluster, struct beat *beat)
{
	uint16_t shards[EPOCH_KEYS];
	bool asked[MAX_SHARDS] = {false};

	router_shards(cluster->router, cluster->epochs->slots, EPOCH_KEYS, shards);
	for (size_t i = 0; i < EPOCH_KEYS; i++) {
		if (asked[shards[i]])
			continue;

		const struct name key = name_of_epoch(i);

		asked[shards[i]] = true;
		beat->epoch_keys[beat->count] = i;
		command_format(&beat->commands[beat->count++], key.text,
		               WORD_LIST(TEXT("EVAL"), TEXT(renew_epoch), TEXT("1"), TEXT(key.text),
		                         {beat->epoch, sizeof(beat->epoch)}));
	}
}

/* Returns whether a shard has another epoch than it had. */
static bool take_epochs(struct epochs *epochs, const struct beat *beat)
{
	bool changed = false;

	for (size_t i = 1; i < beat->count; i++) {
		uint64_t epoch = member_number_parse(beat->commands[i].reply);
		uint64_t *seen = &epochs->seen[beat->epoch_keys[i]];

		if (epoch && epoch != *seen) {
			*seen = epoch;
			changed = true;
		}
	}
	return changed;
}

static void take_secret(struct cluster *cluster, const char *secret)
{
	if (cluster->secret_count && memcmp(cluster->secrets[0], secret, CLUSTER_SECRET_SIZE) == 0)
		return;
	memcpy(cluster->secrets[1], cluster->secrets[0], CLUSTER_SECRET_SIZE);
	memcpy(cluster->secrets[0], secret, CLUSTER_SECRET_SIZE);
	cluster->secret_count = cluster->secret_count ? 2 : 1;
}

/* Returns whether Valkey has this member's record. The caller holds the lock. */
static bool take_replies(struct cluster *cluster, const struct beat *beat)
{
	const redisReply *secret = beat->commands[0].reply;
	bool joined = reply_is(secret, REDIS_REPLY_STRING) && secret->len == CLUSTER_SECRET_SIZE;
	bool lost = take_epochs(cluster->epochs, beat);

	if (secret && !joined) {
		bool is_news = !cluster->refusal.text[0];

		problem_from_reply(&cluster->refusal, 0, secret);
		if (is_news)
			log_warn("the cluster refuses this member: %s", cluster->refusal.text);
	}
	if (memcmp(&cluster->identity, &beat->identity, sizeof(beat->identity)) != 0)
		return false;
	if (joined) {
		cluster->refusal.text[0] = '\0';
		take_secret(cluster, secret->str);
	}
	if (joined && cluster->identity_is_new) {
		cluster->identity_is_new = false;
		cluster->generation++;
		log_info("joined the cluster at %s", cluster_url(cluster));
	} else if (lost && !cluster->identity_is_new) {
		cluster->generation++;
		log_info("the cluster has lost entries, which its members will announce again");
	}
	return joined;
}

/* Returns whether Valkey has this member's record. */
static bool send_heartbeat(struct cluster *cluster, struct beat *beat)
{
	const struct cancel cancel = stoppable_cancel(&cluster->thread, MEMBER_LIFETIME);
	const struct route route = background_route(cluster, &cancel);
	unsigned char secrets[2][CLUSTER_SECRET_SIZE];

	if (getrandom(beat->offer, sizeof(beat->offer), 0) != sizeof(beat->offer) ||
	    getrandom(beat->epoch, sizeof(beat->epoch), 0) != sizeof(beat->epoch))
		return false;
	if (cluster_secrets(cluster, secrets))
		memcpy(beat->offer, secrets[0], sizeof(beat->offer));
	router_refresh(cluster->router, &route);

	char *record = describe_self(cluster);

	if (!record)
		return false;
	ask_as_member(beat, record);
	free(record);
	ask_for_epochs(cluster, beat);
	if (router_run(cluster->router, beat->commands, beat->count, &route))
		log_debug("a heartbeat did not reach every shard");
	pthread_mutex_lock(&cluster->thread.lock);
	bool joined = take_replies(cluster, beat);

	pthread_mutex_unlock(&cluster->thread.lock);
	commands_free(beat->commands, beat->count);
	return joined;
}

static void leave(struct cluster *cluster, const struct identity *identity)
{
	const struct name member = name_of_member(identity, identity->id);
	struct command command;

	command_format(&command, member.text, WORD_LIST(TEXT("DEL"), TEXT(member.text)));
	if (router_run(cluster->router, &command, 1, &(struct route){.patience = LEAVE_TIMEOUT}))
		log_debug("cannot leave the cluster, so this member's record will expire");
	commands_free(&command, 1);
}

static void *keep_joined(void *context)
{
	struct cluster *cluster = context;
	struct stoppable *thread = &cluster->thread;
	struct identity last = {.id = 0};
	int64_t due = 0;

	pthread_mutex_lock(&thread->lock);
	while (!thread->stopping) {
		bool same = memcmp(&last, &cluster->identity, sizeof(last)) == 0;

		if (same && (!last.id || clock_now() < due)) {
			clock_cond_wait(&thread->changed, &thread->lock, due);
			continue;
		}

		struct beat beat = {.identity = cluster->identity};

		pthread_mutex_unlock(&thread->lock);
		if (!same && last.id)
			leave(cluster, &last);
		last = beat.identity;
		due = send_heartbeat(cluster, &beat) ? INTERVAL : RETRY_INTERVAL;
		due += clock_now();
		pthread_mutex_lock(&thread->lock);
	}
	pthread_mutex_unlock(&thread->lock);
	if (last.id)
		leave(cluster, &last);
	return NULL;
}

int heartbeat_start(struct cluster *cluster)
{
	cluster->epochs = calloc(1, sizeof(*cluster->epochs));
	if (!cluster->epochs)
		return -ENOMEM;
	for (size_t i = 0; i < EPOCH_KEYS; i++)
		cluster->epochs->slots[i] = (uint16_t)key_slot(name_of_epoch(i).text);

	int err = stoppable_start(&cluster->thread, "heartbeat", keep_joined, cluster);

	if (err)
		free(cluster->epochs);
	return err;
}

void heartbeat_stop(struct cluster *cluster)
{
	stoppable_stop(&cluster->thread);
	free(cluster->epochs);
}
