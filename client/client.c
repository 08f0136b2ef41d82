/* Connecting, and the calls that run on the caller's thread. */
#include "client/client.h"

#include "client/call.h"
#include "client/ticket.h"
#include "util/text.h"
#include "util/thread.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_COPY_THREADS 4

const char *tierfs_version(void)
{
	return TIERFS_VERSION;
}

/* umask(2) can read the mask only by changing it, which would affect other threads. */
static mode_t read_umask(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	mode_t mask = 022;
	char line[128];

	if (!status)
		return mask;
	while (fgets(line, sizeof(line), status))
		if (text_starts_with(line, "Umask:"))
			mask = (mode_t)strtoul(line + strlen("Umask:"), NULL, 8);
	(void)fclose(status);
	return mask;
}

static int64_t default_timeout(const struct tierfs *client)
{
	return client && client->options.timeout_ms ? client->options.timeout_ms : TIERFS_FOREVER;
}

static int find_daemon(struct tierfs *client, const char *path, struct problem *problem)
{
	struct cancel cancel = {.deadline = call_deadline(default_timeout(client))};
	struct connection *connection;
	int64_t began = clock_now();
	bool away;
	int err;

	do
		err = discover(client, path, &cancel, &away, problem);
	while (away && pool_wait_to_retry(client, began, &cancel));
	if (err)
		return err;
	problem->text[0] = '\0';
	err = pool_get(client, false, &cancel, &connection, problem);
	if (err)
		return problem->text[0] ? err
		                        : problem_set(problem, err, "%s: %s", path, strerror(-err));
	pool_put(client, connection, true);
	return 0;
}

int tierfs_connect(const char *path, const struct tierfs_options *options, struct tierfs **out)
{
	if (!path || !out)
		return call_report(-EINVAL,
		                   "tierfs_connect() needs a path and a place for the client");
	*out = NULL;
	if (options && options->size < sizeof(*options))
		return call_report(-EINVAL,
		                   "set the options' size to sizeof(struct tierfs_options)");

	struct tierfs *client = calloc(1, sizeof(*client));
	struct problem problem = {.text = ""};

	if (!client)
		return call_report(-ENOMEM, "out of memory");
	if (options)
		client->options = *options;
	if (!client->options.copy_threads)
		client->options.copy_threads =
		        (unsigned)min_u64(thread_processors(), DEFAULT_COPY_THREADS);
	client->umask = read_umask();
	pthread_mutex_init(&client->lock, NULL);
	thread_cond_init(&client->changed);
	list_init(&client->connections);
	list_init(&client->line);
	jobs_init(client);

	int err = fork_register(client);

	if (!err)
		err = find_daemon(client, path, &problem);
	if (err) {
		tierfs_disconnect(client);
		return call_report(err, problem.text);
	}
	*out = client;
	return call_report(0, "");
}

void tierfs_disconnect(struct tierfs *client)
{
	if (!client)
		return;
	jobs_await_workers(client);
	pthread_mutex_lock(&client->lock);
	pool_close_all(client);
	pthread_mutex_unlock(&client->lock);
	fork_unregister(client);
	pthread_cond_destroy(&client->changed);
	pthread_mutex_destroy(&client->lock);
	free(client);
}

const char *tierfs_path(const struct tierfs *client)
{
	return client ? client->path : "";
}

static int check_arguments(const struct tierfs *client, const struct tierfs_item *items,
                           size_t count)
{
	return client && (items || !count)
	               ? 0
	               : call_report(-EINVAL, "the client or the items are NULL");
}

static int run(struct call *call)
{
	call_validate(call);
	return call_finish(call, call_run(call));
}

int tierfs_run(struct tierfs *client, enum tierfs_op op, struct tierfs_item *items, size_t count,
               int64_t timeout_ms)
{
	const struct plan *plan = plan_for(op);
	struct call call;

	if (check_arguments(client, items, count))
		return -EINVAL;
	if (!plan)
		return call_report(-EINVAL, "no such operation in this version of the library");
	call_init(&call, client, plan, items, count, timeout_ms);
	return run(&call);
}

int tierfs_exists(struct tierfs *client, struct tierfs_item *items, size_t count, size_t *leading)
{
	int err = tierfs_run(client, TIERFS_EXISTS, items, count, default_timeout(client));
	size_t hits = 0;

	while (err != -EINVAL && hits < count && items[hits].status == 0)
		hits++;
	if (leading)
		*leading = hits;
	return err;
}

int tierfs_get(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	return tierfs_run(client, TIERFS_GET, items, count, default_timeout(client));
}

int tierfs_put(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	return tierfs_run(client, TIERFS_PUT, items, count, default_timeout(client));
}

int tierfs_remove(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	return tierfs_run(client, TIERFS_REMOVE, items, count, default_timeout(client));
}

/* Runs one item, and returns its status. */
static int ask(struct tierfs *client, const struct plan *plan, struct tierfs_item *item)
{
	struct call call;

	call_init(&call, client, plan, item, 1, default_timeout(client));
	run(&call);
	return item->status;
}

int tierfs_get_limits(struct tierfs *client, struct tierfs_limits *out, size_t size)
{
	struct wire_limits wire;
	struct tierfs_item item = {.key = "", .data = &wire, .length = sizeof(wire)};

	if (!client || !out)
		return call_report(-EINVAL, "the client or the limits are NULL");
	if (ask(client, &plan_limits, &item))
		return item.status;
	if (item.size != sizeof(wire))
		return call_report(-EPROTO, strerror(EPROTO));

	struct tierfs_limits limits = {
	        .max_key_length = WIRE_MAX_KEY,
	        .max_name_length = NAME_MAX,
	        .max_value_size = wire.max_value_size,
	        .max_file_size = wire.max_file_size,
	        .page_size = wire.page_size,
	        .memory_size = wire.memory_size,
	        .memory_used = wire.memory_used,
	        .memory_lent = wire.memory_lent,
	        .disk_size = wire.disk_size,
	        .disk_used = wire.disk_used,
	};

	memset(out, 0, size);
	memcpy(out, &limits, min_u64(size, sizeof(limits)));
	return 0;
}

int tierfs_get_revision(struct tierfs *client, const char *key, char *out, size_t size)
{
	struct tierfs_item item = {.key = key, .data = out, .length = size};

	if (!client || !out)
		return call_report(-EINVAL, "the client or the buffer is NULL");
	if (ask(client, &plan_revision, &item) == -EAGAIN)
		return call_report(-EAGAIN,
		                   "the mount has yet to read its bucket; try again later");
	if (!item.status && (!item.size || out[item.size - 1]))
		return call_report(-EPROTO, strerror(EPROTO));
	return item.status;
}

static int map_items(struct tierfs *client, const struct plan *plan, struct tierfs_item *items,
                     size_t count)
{
	struct call call;

	if (check_arguments(client, items, count))
		return -EINVAL;
	for (size_t i = 0; i < count; i++) {
		items[i].data = NULL;
		items[i].segment_count = 0;
		items[i].ticket = TICKET_NONE;
	}
	call_init(&call, client, plan, items, count, default_timeout(client));

	int err = run(&call);

	for (size_t i = 0; i < count; i++)
		if (items[i].status)
			buffers_unmap(&items[i]);
	return err;
}

int tierfs_view(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	return map_items(client, &plan_view, items, count);
}

int tierfs_reserve(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	return map_items(client, &plan_reserve, items, count);
}

int tierfs_commit(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	struct call call;

	if (check_arguments(client, items, count))
		return -EINVAL;
	call_init(&call, client, &plan_commit, items, count, default_timeout(client));
	for (size_t i = 0; i < count; i++) {
		if (items[i].status && !items[i].data)
			continue;
		items[i].status = ITEM_PENDING;
		if (items[i].ticket == TICKET_NONE || items[i].ticket == TICKET_SPENT)
			call_complete_item(&call, i, -EINVAL,
			                   "it is not reserved, or was committed before");
	}

	int err = call_finish(&call, call_run(&call));

	/*
	 * Detach the items that were committed by copying too, so that all end in the same state.
	 */
	for (size_t i = 0; i < count; i++)
		if (items[i].status == 0 && items[i].ticket != TICKET_SPENT &&
		    buffers_detach(&items[i]) == 0)
			items[i].ticket = TICKET_SPENT;
	return err;
}

/* Frees a reservation's slot. A failure closes the connection, which frees the slot as well. */
static void discard(struct tierfs *client, uint64_t ticket)
{
	struct tierfs_item item = {.key = "", .ticket = ticket, .status = ITEM_PENDING};
	struct call call;

	pthread_mutex_lock(&client->lock);
	bool held = client->reserver && client->reserver->generation == ticket_generation(ticket);
	pthread_mutex_unlock(&client->lock);

	call_init(&call, client, &plan_discard, &item, 1, default_timeout(client));
	if (held)
		item.status = call_run(&call);
}

void tierfs_release(struct tierfs *client, struct tierfs_item *items, size_t count)
{
	for (size_t i = 0; items && i < count; i++) {
		buffers_unmap(&items[i]);
		if (client && ticket_generation(items[i].ticket))
			discard(client, items[i].ticket);
		items[i].ticket = TICKET_NONE;
	}
}
