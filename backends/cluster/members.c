/* Reading other members' records. */
#include "backends/cluster/private.h"

#include <stdlib.h>

#define LAST_LISTED "16383"

static void ask_for_member(struct command *command, const struct identity *identity, uint64_t id)
{
	const struct name key = name_of_member(identity, id);

	command_format(command, key.text, WORD_LIST(TEXT("GET"), TEXT(key.text)));
}

static bool take_member(const redisReply *reply, uint64_t id, struct cluster_member *out)
{
	out->id = id;
	return id && reply_is(reply, REDIS_REPLY_STRING) &&
	       member_parse(reply->str, reply->len, out);
}

int cluster_member(struct cluster *cluster, uint64_t id, const struct cancel *cancel,
                   struct cluster_member *out)
{
	const struct route route = {.patience = cluster->timeout, .cancel = cancel};
	struct identity identity;
	struct command command;
	int err = cluster_identity(cluster, &identity);

	if (err)
		return err;
	ask_for_member(&command, &identity, id);
	err = router_run(cluster->router, &command, 1, &route);
	if (!err && !take_member(command.reply, id, out))
		err = -ENOENT;
	commands_free(&command, 1);
	return err;
}

static int read_records(struct cluster *cluster, const struct identity *identity,
                        const redisReply *ids, const struct route *route,
                        struct cluster_member **out, size_t *count)
{
	struct command *commands = calloc(ids->elements + 1, sizeof(*commands));
	struct cluster_member *members = calloc(ids->elements + 1, sizeof(*members));
	int err = commands && members ? 0 : -ENOMEM;

	for (size_t i = 0; !err && i < ids->elements; i++)
		ask_for_member(&commands[i], identity, member_number_parse(ids->element[i]));
	if (!err)
		err = router_run(cluster->router, commands, ids->elements, route);
	for (size_t i = 0; !err && i < ids->elements; i++)
		*count += take_member(commands[i].reply, member_number_parse(ids->element[i]),
		                      &members[*count]);
	if (commands)
		commands_free(commands, ids->elements);
	free(commands);
	if (err)
		free(members);
	else
		*out = members;
	return err;
}

int cluster_members(struct cluster *cluster, const struct cancel *cancel,
                    struct cluster_member **out, size_t *count)
{
	const struct route route = background_route(cluster, cancel);
	struct identity identity;
	struct command command;
	int err = cluster_identity(cluster, &identity);

	*out = NULL;
	*count = 0;
	if (err)
		return err;

	const struct name key = name_in_scope(&identity, "members");

	command_format(&command, key.text,
	               WORD_LIST(TEXT("ZRANGE"), TEXT(key.text), TEXT("0"), TEXT(LAST_LISTED)));
	err = router_run(cluster->router, &command, 1, &route);
	if (!err)
		err = reply_is(command.reply, REDIS_REPLY_ARRAY)
		              ? read_records(cluster, &identity, command.reply, &route, out, count)
		              : -EAGAIN;
	commands_free(&command, 1);
	return err;
}
