#include "backends/cluster/router.h"

#include "util/blocking.h"
#include "util/log.h"
#include "util/text.h"
#include "util/thread.h"

#include <stdlib.h>
#include <string.h>

#define MAX_WORDS 16
#define MAX_REDIRECTS 3
#define SILENCE_BEYOND_TIMEOUT (3 * SECOND)
/* A server that keeps answering gets this much longer, so one that drips cannot hold a call. */
#define EXTRA_TIME SECOND
#define EXTRA_TIME_EACH (100 * MICROSECOND)

/* Its links are opened when first needed. A place that is free has no port. */
struct shard {
	struct endpoint endpoint;
	struct link *link, *blocking_link;
};

struct router {
	struct link_shared shared;       /* its lock guards the rest */
	struct shard shards[MAX_SHARDS]; /* the first is the URL's, and stays */
	size_t shard_limit;              /* the places from here on are free */
	uint16_t owners[SLOT_COUNT];
	bool map_is_good;
	size_t next_to_ask;
	uint64_t failures;
};

void command_format(struct command *command, const char *key, const struct word *words,
                    size_t count)
{
	const char *data[MAX_WORDS];
	size_t lengths[MAX_WORDS];

	assert(count <= MAX_WORDS);
	for (size_t i = 0; i < count; i++) {
		data[i] = words[i].length ? words[i].data : "";
		lengths[i] = words[i].length;
	}
	*command = (struct command){.slot = key_slot(key)};

	long long length = redisFormatCommandArgv(&command->text, (int)count, data, lengths);

	command->length = length < 0 ? 0 : (size_t)length;
}

void commands_free(struct command *commands, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		redisFreeCommand(commands[i].text);
		freeReplyObject(commands[i].reply);
	}
}

static bool copy_path(char **out, const char *path)
{
	return !path || (*out = strdup(path));
}

int router_open(const struct cluster_config *config, struct router **out, struct problem *problem)
{
	struct router *router = calloc(1, sizeof(*router));

	if (!router)
		return problem_set(problem, -ENOMEM, "out of memory");

	struct login *login = &router->shared.login;
	int err = valkey_url_parse(config->url, &login->url, problem);

	pthread_mutex_init(&router->shared.lock, NULL);
	if (!err && config->password_file && login->url.password[0])
		err = problem_set(
		        problem, -EINVAL,
		        "--cluster has a password and so has --cluster-password-file; give "
		        "one, and write a user alone like redis://user:@host");
	if (!err && config->ca_file && !login->url.tls)
		err = problem_set(
		        problem, -EINVAL,
		        "--cluster-ca is for TLS; write --cluster as rediss://, or leave it out");
	if (!err && !(copy_path(&login->password_file, config->password_file) &&
	              copy_path(&login->ca_file, config->ca_file)))
		err = problem_set(problem, -ENOMEM, "out of memory");
	if (err) {
		router_close(router);
		return err;
	}
	router->shards[0].endpoint = login->url.endpoint;
	router->shard_limit = 1;
	router->shared.max_silence = config->timeout + SILENCE_BEYOND_TIMEOUT;
	*out = router;
	return 0;
}

static void close_links(struct shard *shard)
{
	if (shard->link)
		valkey_link_close(shard->link);
	if (shard->blocking_link)
		valkey_link_close(shard->blocking_link);
}

void router_close(struct router *router)
{
	for (size_t i = 0; i < router->shard_limit; i++)
		close_links(&router->shards[i]);
	pthread_mutex_destroy(&router->shared.lock);
	free(router->shared.login.password_file);
	free(router->shared.login.ca_file);
	free(router);
}

const struct login *router_login(const struct router *router)
{
	return &router->shared.login;
}

/* Finds or adds the shard that `source` has named. Returns its place, or -1 if there is none. */
static int find_shard(struct router *router, const struct endpoint *named, size_t source)
{
	struct endpoint endpoint = *named;
	size_t place = router->shard_limit;

	if (!endpoint.host[0])
		text_copy(endpoint.host, sizeof(endpoint.host),
		          router->shards[source].endpoint.host);
	for (size_t i = 0; i < router->shard_limit; i++) {
		const struct endpoint *known = &router->shards[i].endpoint;

		if (known->port == endpoint.port && strcmp(known->host, endpoint.host) == 0)
			return (int)i;
		if (!known->port)
			place = i;
	}
	if (place == MAX_SHARDS || !endpoint.host[0])
		return -1;
	router->shard_limit = max_u64(router->shard_limit, place + 1);
	router->shards[place].endpoint = endpoint;
	return (int)place;
}

static bool has_been_silent(const struct link *link, int64_t duration, int64_t now)
{
	return valkey_link_silent_since(link) && now - valkey_link_silent_since(link) >= duration;
}

static void queue(struct router *router, size_t place, struct batch *batch, struct command *command,
                  bool asking, const struct route *route)
{
	struct shard *shard = &router->shards[place];
	struct link **link = route->blocking ? &shard->blocking_link : &shard->link;

	if ((*link || !valkey_link_open(&router->shared, &shard->endpoint, link)) &&
	    !has_been_silent(*link, route->patience, clock_now()))
		valkey_link_queue(*link, batch, command, asking);
}

/* Sends what is queued, and waits until every command has ended or been given up. */
static int complete(struct router *router, struct batch *batch, struct command *commands,
                    size_t count, const struct route *route, int64_t limit)
{
	for (size_t i = 0; i < count; i++)
		if (commands[i].link)
			valkey_link_flush(commands[i].link);
	while (batch->outstanding) {
		/* The caller's callback may take locks of its own. */
		pthread_mutex_unlock(&router->shared.lock);
		int err = cancel_check(route->cancel);

		pthread_mutex_lock(&router->shared.lock);
		int64_t now = clock_now(), next = now + CANCEL_POLL;

		for (size_t i = 0; i < count; i++) {
			const struct link *link = commands[i].link;

			if (link &&
			    (err || now >= limit || has_been_silent(link, route->patience, now)))
				valkey_link_abandon(&commands[i]);
			else if (link)
				next = clock_earlier(next, valkey_link_silent_since(link) +
				                                   route->patience);
		}
		if (err)
			return err;
		if (route->cancel && route->cancel->deadline)
			next = clock_earlier(next, route->cancel->deadline);
		if (batch->outstanding)
			clock_cond_wait(&batch->ended, &router->shared.lock, next);
	}
	return 0;
}

static void follow_redirect(struct router *router, struct batch *batch, struct command *command,
                            const struct route *route)
{
	struct slot_range target;

	if (!redirect_parse(command->reply, &target))
		return;

	bool asking = reply_is_error(command->reply, "ASK");
	int place = find_shard(router, &target.endpoint, router->owners[command->slot]);

	freeReplyObject(command->reply);
	command->reply = NULL;
	if (place < 0)
		return;
	if (!asking) {
		router->owners[command->slot] = (uint16_t)place;
		router->map_is_good = false;
	}
	queue(router, (size_t)place, batch, command, asking, route);
}

static int64_t time_limit(const struct route *route, size_t count)
{
	return clock_now() + route->patience + EXTRA_TIME + (int64_t)count * EXTRA_TIME_EACH;
}

int router_run(struct router *router, struct command *commands, size_t count,
               const struct route *route)
{
	const int64_t limit = time_limit(route, count);
	struct batch batch = {.outstanding = 0};
	int err = 0;

	assert_may_block();
	for (size_t i = 0; i < count; i++)
		if (!commands[i].length)
			return -ENOMEM;
	thread_cond_init(&batch.ended);
	pthread_mutex_lock(&router->shared.lock);
	for (size_t i = 0; i < count; i++)
		queue(router, router->owners[commands[i].slot], &batch, &commands[i], false, route);
	for (int round = 0; batch.outstanding; round++) {
		err = complete(router, &batch, commands, count, route, limit);
		for (size_t i = 0; !err && round < MAX_REDIRECTS && i < count; i++)
			follow_redirect(router, &batch, &commands[i], route);
	}
	for (size_t i = 0; !err && i < count; i++)
		if (!commands[i].reply || reply_is(commands[i].reply, REDIS_REPLY_ERROR))
			err = -EAGAIN;
	if (err == -EAGAIN) {
		router->failures++;
		router->map_is_good = false;
	}
	pthread_mutex_unlock(&router->shared.lock);
	pthread_cond_destroy(&batch.ended);
	return err;
}

static bool is_down(const struct shard *shard)
{
	return shard->link && valkey_link_trouble(shard->link);
}

/* The shards take turns, since one that is cut off from the rest keeps its old map. */
static size_t shard_to_ask(struct router *router)
{
	for (size_t tried = 0; tried < router->shard_limit; tried++) {
		size_t place = router->next_to_ask++ % router->shard_limit;

		if (router->shards[place].endpoint.port && !is_down(&router->shards[place]))
			return place;
	}
	return 0;
}

static void take_map(struct router *router, const redisReply *map, size_t source)
{
	for (size_t i = 0; i < map->elements; i++) {
		struct slot_range range;
		int place = slot_range_parse(map->element[i], &range)
		                    ? find_shard(router, &range.endpoint, source)
		                    : -1;

		for (unsigned slot = range.first; place >= 0 && slot <= range.last; slot++)
			router->owners[slot] = (uint16_t)place;
	}
}

static void find_owners(const struct router *router, bool owns[MAX_SHARDS])
{
	memset(owns, 0, MAX_SHARDS * sizeof(*owns));
	for (size_t slot = 0; slot < SLOT_COUNT; slot++)
		owns[router->owners[slot]] = true;
}

/* Forgets the servers that have no slots. It releases the lock to close their links. */
static void retire_shards(struct router *router)
{
	bool owns[MAX_SHARDS];

	find_owners(router, owns);
	for (size_t i = 1; i < router->shard_limit; i++) {
		struct shard retired = router->shards[i];

		if (owns[i] || !retired.endpoint.port)
			continue;
		router->shards[i] = (struct shard){0};
		pthread_mutex_unlock(&router->shared.lock);
		close_links(&retired);
		pthread_mutex_lock(&router->shared.lock);
		find_owners(router, owns);
	}
}

static void ask_for_map(struct router *router, struct batch *batch, const struct route *route)
{
	size_t source = shard_to_ask(router);
	struct command command;

	command_format(&command, "", WORD_LIST(TEXT("CLUSTER"), TEXT("SLOTS")));
	if (command.length)
		queue(router, source, batch, &command, false, route);
	if (!complete(router, batch, &command, 1, route, time_limit(route, 1)) && command.reply) {
		/* A single server answers with an error, and keeps the slots that it has. */
		router->map_is_good = true;
		if (reply_is(command.reply, REDIS_REPLY_ARRAY)) {
			take_map(router, command.reply, source);
			retire_shards(router);
		}
	}
	commands_free(&command, 1);
}

void router_refresh(struct router *router, const struct route *route)
{
	struct batch batch = {.outstanding = 0};

	thread_cond_init(&batch.ended);
	pthread_mutex_lock(&router->shared.lock);
	if (!router->map_is_good)
		ask_for_map(router, &batch, route);
	pthread_mutex_unlock(&router->shared.lock);
	pthread_cond_destroy(&batch.ended);
}

void router_shards(struct router *router, const uint16_t *slots, size_t count, uint16_t *out)
{
	pthread_mutex_lock(&router->shared.lock);
	for (size_t i = 0; i < count; i++)
		out[i] = router->owners[slots[i]];
	pthread_mutex_unlock(&router->shared.lock);
}

bool router_is_up(struct router *router)
{
	bool up = false;

	pthread_mutex_lock(&router->shared.lock);
	for (size_t i = 0; !up && i < router->shard_limit; i++)
		up = router->shards[i].link && !is_down(&router->shards[i]);
	pthread_mutex_unlock(&router->shared.lock);
	return up;
}

void router_note_connection(struct router *router, const struct connection *connection)
{
	pthread_mutex_lock(&router->shared.lock);
	router->shared.local = *valkey_local_address(connection);
	pthread_mutex_unlock(&router->shared.lock);
}

bool router_local_address(struct router *router, union address *out)
{
	pthread_mutex_lock(&router->shared.lock);
	*out = router->shared.local;
	pthread_mutex_unlock(&router->shared.lock);
	return out->any.sa_family != AF_UNSPEC;
}

void router_stats(struct router *router, struct cluster_stats *out)
{
	bool owns[MAX_SHARDS];

	pthread_mutex_lock(&router->shared.lock);
	*out = (struct cluster_stats){.round_trips = router->shared.round_trips,
	                              .commands = router->shared.commands,
	                              .failures = router->failures};
	find_owners(router, owns);
	for (size_t i = 0; i < router->shard_limit; i++) {
		out->shards += owns[i];
		if (owns[i] && is_down(&router->shards[i])) {
			out->shards_down++;
			out->problem = *valkey_link_trouble(router->shards[i].link);
		}
	}
	pthread_mutex_unlock(&router->shared.lock);
}
