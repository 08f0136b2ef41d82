/* The entries that are spread over the shards by key: holders and claims. */
#include "backends/cluster/private.h"

#include <stdlib.h>

/*
 * Takes the member ARGV[1] out of a row of holders, and puts its new entry ARGV[2] in front unless
 * that is empty. A withdrawal does not lengthen the key's life.
 */
static const char edit_holders[] = "local old, at = redis.call('GET', KEYS[1]) or '', 1 "
                                   "local row = ARGV[2] == '' and {} or {ARGV[2]} "
                                   "while at + 8 <= #old and #row < 6 do "
                                   "local last = at + 8 + old:byte(at + 8) "
                                   "if last <= #old and old:sub(at, at + 7) ~= ARGV[1] then "
                                   "row[#row + 1] = old:sub(at, last) end "
                                   "at = last + 1 end "
                                   "local new = table.concat(row) "
                                   "if new == '' then return redis.call('DEL', KEYS[1]) end "
                                   "if ARGV[2] == '' then return redis.call('SET', KEYS[1], new, "
                                   "'KEEPTTL') end "
                                   "return redis.call('SET', KEYS[1], new, 'PX', ARGV[3])";

_Static_assert(CLUSTER_HOLDERS == 6, "the script has this number too");

static const char take_claim[] =
        "local owner = redis.call('GET', KEYS[1]) or ARGV[1] "
        "if owner == ARGV[1] then redis.call('SET', KEYS[1], owner, 'PX', ARGV[2]) end "
        "return owner";

static const char release_claim[] =
        "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0";

/* The commands of one call, one for each of its items. */
struct call {
	struct identity identity;
	char self[MEMBER_BYTES];
	struct command *commands;
	size_t count;
};

static int begin(struct cluster *cluster, size_t count, struct call *call)
{
	*call = (struct call){.count = 0};

	int err = cluster_identity(cluster, &call->identity);

	if (err)
		return err;
	member_number_put(call->self, call->identity.id);
	call->commands = calloc(count + 1, sizeof(*call->commands));
	call->count = call->commands ? count : 0;
	return call->commands ? 0 : -ENOMEM;
}

static int end(struct call *call, int err)
{
	commands_free(call->commands, call->count);
	free(call->commands);
	return err;
}

static int run_patiently(struct cluster *cluster, struct call *call, const struct cancel *cancel)
{
	const struct route route = background_route(cluster, cancel);

	return router_run(cluster->router, call->commands, call->count, &route);
}

static void format_update(struct command *command, const struct call *call,
                          const struct cluster_update *update, const char *lifetime)
{
	const struct name key = name_of_key(&call->identity, 'k', update->key);
	char bytes[HOLDER_MAX];
	struct word holder = {bytes, 0};

	if (update->verb == CLUSTER_ANNOUNCE || update->verb == CLUSTER_ANNOUNCE_ONLY)
		holder.length =
		        holder_format(bytes, call->identity.id, update->record, update->length);
	if (update->verb == CLUSTER_WITHDRAW_ALL)
		command_format(command, key.text, WORD_LIST(TEXT("DEL"), TEXT(key.text)));
	else if (update->verb == CLUSTER_ANNOUNCE_ONLY)
		command_format(
		        command, key.text,
		        WORD_LIST(TEXT("SET"), TEXT(key.text), holder, TEXT("PX"), TEXT(lifetime)));
	else
		command_format(command, key.text,
		               WORD_LIST(TEXT("EVAL"), TEXT(edit_holders), TEXT("1"),
		                         TEXT(key.text), {call->self, MEMBER_BYTES}, holder,
		                         TEXT(lifetime)));
}

int cluster_update(struct cluster *cluster, const struct cluster_update *updates, size_t count,
                   int64_t lifetime, const struct cancel *cancel)
{
	const struct digits life = milliseconds(lifetime);
	struct call call;
	int err = begin(cluster, count, &call);

	for (size_t i = 0; i < call.count; i++)
		format_update(&call.commands[i], &call, &updates[i], life.text);
	return end(&call, err ? err : run_patiently(cluster, &call, cancel));
}

int cluster_find(struct cluster *cluster, struct cluster_lookup *lookups, size_t count,
                 const struct cancel *cancel)
{
	const struct route route = {.patience = cluster->timeout, .cancel = cancel};
	struct call call;
	int err = begin(cluster, count, &call);

	for (size_t i = 0; i < call.count; i++) {
		const struct name key = name_of_key(&call.identity, 'k', lookups[i].key);

		command_format(&call.commands[i], key.text, WORD_LIST(TEXT("GET"), TEXT(key.text)));
	}
	if (!err)
		err = router_run(cluster->router, call.commands, count, &route);
	for (size_t i = 0; i < count; i++) {
		const redisReply *reply = call.count ? call.commands[i].reply : NULL;
		bool found = reply && reply_is(reply, REDIS_REPLY_STRING);

		lookups[i].count =
		        found ? holders_parse(reply->str, reply->len, lookups[i].holders) : 0;
		lookups[i].err = found || reply_is(reply, REDIS_REPLY_NIL) ? 0 : -EAGAIN;
	}
	return end(&call, err);
}

int cluster_claim(struct cluster *cluster, struct cluster_claim *claims, size_t count,
                  int64_t lifetime, const struct cancel *cancel)
{
	const struct route route = {.patience = cluster->timeout, .cancel = cancel};
	const struct digits life = milliseconds(lifetime);
	struct call call;
	int err = begin(cluster, count, &call);

	for (size_t i = 0; i < call.count; i++) {
		const struct name key = name_of_key(&call.identity, 'c', claims[i].name);

		command_format(&call.commands[i], key.text,
		               WORD_LIST(TEXT("EVAL"), TEXT(take_claim), TEXT("1"), TEXT(key.text),
		                         {call.self, MEMBER_BYTES}, TEXT(life.text)));
	}
	if (!err)
		err = router_run(cluster->router, call.commands, count, &route);
	for (size_t i = 0; i < count; i++) {
		claims[i].owner = call.count ? member_number_parse(call.commands[i].reply) : 0;
		if (!err && !claims[i].owner)
			err = -EAGAIN;
	}
	return end(&call, err);
}

int cluster_release(struct cluster *cluster, const struct cluster_claim *claims, size_t count,
                    const struct cancel *cancel)
{
	const struct route route = {.patience = cluster->timeout, .cancel = cancel};
	struct call call;
	int err = begin(cluster, count, &call);

	for (size_t i = 0; i < call.count; i++) {
		const struct name key = name_of_key(&call.identity, 'c', claims[i].name);
		char owner[MEMBER_BYTES];

		member_number_put(owner, claims[i].owner);
		command_format(&call.commands[i], key.text,
		               WORD_LIST(TEXT("EVAL"), TEXT(release_claim), TEXT("1"),
		                         TEXT(key.text), {owner, MEMBER_BYTES}));
	}
	return end(&call, err ? err : router_run(cluster->router, call.commands, count, &route));
}
