/*
 * The stream of changes. Valkey gives the entries ids that grow with its clock, so a reader's place
 * stays good across a flush or a failover. Each entry also has a count, by which a gap shows.
 */
#include "backends/cluster/private.h"

#include "util/text.h"

#include <assert.h>

#define KEPT_ENTRIES "4096"
#define ENTRIES_A_READ "64"
#define BLOCK_TIME SECOND

static const char append[] = "local count = redis.call('INCR', KEYS[2]) "
                             "redis.call('XADD', KEYS[1], 'MAXLEN', '~', " KEPT_ENTRIES ", '*', "
                             "'count', count, 'member', ARGV[1], 'change', ARGV[2]) "
                             "redis.call('PEXPIRE', KEYS[1], " DAY_MS ") "
                             "return redis.call('PEXPIRE', KEYS[2], " DAY_MS ")";

int cluster_publish(struct cluster *cluster, const void *change, size_t length,
                    const struct cancel *cancel)
{
	const struct route route = background_route(cluster, cancel);
	struct identity identity;
	struct command command;
	char self[MEMBER_BYTES];
	int err = cluster_identity(cluster, &identity);

	assert(length <= CLUSTER_CHANGE_MAX);
	if (err)
		return err;

	const struct name stream = name_in_scope(&identity, "changes");
	const struct name count = name_in_scope(&identity, "count");

	member_number_put(self, identity.id);
	command_format(&command, stream.text,
	               WORD_LIST(TEXT("EVAL"), TEXT(append), TEXT("2"), TEXT(stream.text),
	                         TEXT(count.text), {self, sizeof(self)}, {change, length}));
	err = router_run(cluster->router, &command, 1, &route);
	commands_free(&command, 1);
	return err;
}

static int find_end(struct cluster *cluster, const char *stream, struct cluster_reader *reader,
                    const struct cancel *cancel)
{
	const struct route route = background_route(cluster, cancel);
	struct command command;
	struct change last;

	command_format(&command, stream,
	               WORD_LIST(TEXT("XREVRANGE"), TEXT(stream), TEXT("+"), TEXT("-"),
	                         TEXT("COUNT"), TEXT("1")));

	int err = router_run(cluster->router, &command, 1, &route);

	if (!change_parse(reply_element(command.reply, 0, REDIS_REPLY_ARRAY), &last))
		last = (struct change){.id = "0-0"};
	if (!err) {
		text_copy(reader->last_id, sizeof(reader->last_id), last.id);
		reader->position = last.position;
	}
	commands_free(&command, 1);
	return err;
}

static int visit_entries(struct cluster_reader *reader, const redisReply *reply)
{
	const redisReply *entries =
	        reply_element(reply_element(reply, 0, REDIS_REPLY_ARRAY), 1, REDIS_REPLY_ARRAY);

	if (!entries)
		return reply_is(reply, REDIS_REPLY_NIL) ? 0 : -EAGAIN;
	for (size_t i = 0; i < entries->elements; i++) {
		struct change change;

		if (!change_parse(entries->element[i], &change))
			return -EAGAIN;
		reader->missed |= change.position != reader->position + 1;
		reader->position = change.position;
		text_copy(reader->last_id, sizeof(reader->last_id), change.id);
		if (change.member)
			reader->visit(reader->context, change.member, change.data, change.length);
	}
	return 0;
}

int cluster_read(struct cluster *cluster, struct cluster_reader *reader,
                 const struct cancel *cancel)
{
	const struct digits block = milliseconds(BLOCK_TIME);
	struct route route = background_route(cluster, cancel);
	uint64_t generation = cluster_generation(cluster);
	struct identity identity;
	struct command command;

	if (!generation || cluster_identity(cluster, &identity))
		return -EAGAIN;

	const struct name stream = name_in_scope(&identity, "changes");
	int err = reader->last_id[0] ? 0 : find_end(cluster, stream.text, reader, cancel);

	if (err)
		return err;
	if (reader->generation != generation) {
		reader->generation = generation;
		reader->missed = true;
		return 0;
	}
	route.patience += BLOCK_TIME;
	route.blocking = true;
	command_format(&command, stream.text,
	               WORD_LIST(TEXT("XREAD"), TEXT("COUNT"), TEXT(ENTRIES_A_READ), TEXT("BLOCK"),
	                         TEXT(block.text), TEXT("STREAMS"), TEXT(stream.text),
	                         TEXT(reader->last_id)));
	err = router_run(cluster->router, &command, 1, &route);
	if (!err)
		err = visit_entries(reader, command.reply);
	commands_free(&command, 1);
	return err;
}
