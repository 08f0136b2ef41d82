/* A server that dies at any point of a batch, played by a relay that hangs up; and a frozen one. */
#include "tests/client/helpers.h"

#include "client/client.h"
#include "util/text.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/un.h>

/* Stands between one client and the daemon, and serves one connection at a time. */
struct relay {
	struct tierfs *client;
	struct location daemon;
	int listener;
	/* So many more connections break, each after passing on so many replies. A hello is one. */
	atomic_uint breaks, replies;
};

static bool pass_on(int from, int to, bool deliver)
{
	static char bytes[64 * KIB];
	struct wire_fds fds = {.count = 0};
	ssize_t got = wire_receive(from, bytes, sizeof(bytes), &fds, 0);
	bool passed = got > 0 && deliver && wire_send(to, bytes, (size_t)got, &fds, 0) == got;

	wire_close_fds(&fds);
	return passed;
}

static void relay_connection(struct relay *relay, int client)
{
	struct pollfd ends[] = {{.fd = client, .events = POLLIN}, {.events = POLLIN}};
	char greeting[1 + LOCATE_TICKET_LENGTH];
	unsigned replies = 0;

	if (recv(client, greeting, sizeof(greeting), MSG_WAITALL) < 0 ||
	    locate_connect(&relay->daemon, PROTOCOL_DATA, &ends[1].fd, NULL))
		return;
	for (bool open = true; open && poll(ends, 2, -1) > 0;) {
		bool breaks = !ends[0].revents && relay->breaks && replies++ >= relay->replies;

		relay->breaks -= breaks;
		open = ends[0].revents ? pass_on(client, ends[1].fd, true)
		                       : pass_on(ends[1].fd, client, !breaks);
	}
	close(ends[1].fd);
}

static void *run_relay(void *context)
{
	struct relay *relay = context;

	for (int client; (client = accept4(relay->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;
	     close(client))
		relay_connection(relay, client);
	return NULL;
}

/* Makes the client's next connections go through the relay, and the first `breaks` of them break.
 */
static void break_next(struct relay *relay, unsigned breaks, unsigned replies)
{
	struct tierfs *client = relay->client;

	relay->breaks = breaks;
	relay->replies = replies;
	pthread_mutex_lock(&client->lock);
	pool_close_all(client);
	client->location.abstract_name[0] = '\0';
	text_copy(client->location.socket_path, sizeof(client->location.socket_path),
	          scratch_path("relay"));
	pthread_mutex_unlock(&client->lock);
}

static struct relay *start_relay(const struct test_mount *mount)
{
	struct relay *relay = test_alloc(sizeof(*relay));
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	pthread_t thread;

	relay->client = connect_to(mount->path);
	relay->daemon = relay->client->location;
	assert_that(text_copy(address.sun_path, sizeof(address.sun_path), scratch_path("relay")));
	assert_sys(relay->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
	assert_sys(bind(relay->listener, (struct sockaddr *)&address, sizeof(address)));
	assert_sys(listen(relay->listener, 8));
	assert_ok(pthread_create(&thread, NULL, run_relay, relay));
	pthread_detach(thread);
	return relay;
}

Test(breaks, go_unnoticed_by_puts_and_gets_of_every_size)
{
	/* With this memory, the last size is too large to be lent, and is streamed. */
	const size_t sizes[] = {100, MIB, 9 * MIB};
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct relay *relay = start_relay(mount);

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		for (unsigned replies = 0; replies < 4; replies++) {
			break_next(relay, 5, replies);
			put_samples(relay->client, "f", 2, sizes[i], replies);
			break_next(relay, 5, replies);
			get_samples(relay->client, "f", 2, sizes[i], replies);
		}
	}
	assert_nothing_held(mount);
}

Test(breaks, do_not_turn_a_removal_into_a_miss)
{
	struct relay *relay = start_relay(mount_tierfs());
	struct tierfs_item *items = blank_items("f", 3, 0);

	put_samples(relay->client, "f", 3, 10, 1);
	break_next(relay, 1, 1);
	assert_ok(tierfs_remove(relay->client, items, 3));
	assert_statuses(items, 3, 0);
	assert_ok(tierfs_remove(relay->client, items, 3));
	assert_statuses(items, 3, TIERFS_MISS);
}

Test(breaks, end_a_call_that_never_gets_an_answer)
{
	struct relay *relay = start_relay(mount_tierfs());

	break_next(relay, 100, 1);
	assert_error(run_one(relay->client, TIERFS_EXISTS, .key = "f"), ENOTCONN);
	assert_equal(relay->breaks, 100 - MAX_BREAKS);
}

Test(breaks, fail_a_commit_clearly_and_leave_no_part_of_its_file)
{
	struct relay *relay = start_relay(mount_tierfs());
	struct tierfs_item item = {.key = "f0", .length = MIB};

	break_next(relay, 1, 2);
	assert_ok(tierfs_reserve(relay->client, &item, 1));
	sample_fill(1, 0, item.data, MIB);
	assert_ok(tierfs_commit(relay->client, &item, 1));
	assert_error(item.status, ENOTCONN);
	assert_contains(tierfs_error(), "fill it again");
	tierfs_release(relay->client, &item, 1);
	break_next(relay, 0, 0);
	get_samples(relay->client, "f", 1, MIB, 1);
}

Test(frozen, a_daemon_costs_a_client_one_timeout)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item item = {.key = "f0"};

	put_samples(client, "f", 1, 10, 1);
	test_mount_freeze(mount);
	/* If each call took its whole timeout, these would outlast the test. */
	for (int i = 0; i < 10000; i++)
		assert_error(tierfs_run(client, TIERFS_EXISTS, &item, 1, 300), ETIMEDOUT);
	test_mount_thaw(mount);
	wait_until(tierfs_run(client, TIERFS_EXISTS, &item, 1, 300) == 0);
	assert_ok(item.status);
}

Test(frozen, a_slow_request_does_not_make_the_daemon_count_as_one)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);

	test_bucket_put_sample(bucket, "cold0", 1, 100);
	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy);
	struct tierfs *client = connect_to(test_mount_await_listing(mount)->path);

	proxy_inject(proxy, .kind = FAULT_HOLD, .methods = "GET", .target = "/cold0");
	assert_error(tierfs_run(client, TIERFS_GET, blank_items("cold", 1, 100), 1, 1000),
	             ETIMEDOUT);
	assert_ok(tierfs_run(client, TIERFS_EXISTS, blank_items("cold", 1, 0), 1, 1000));
	proxy_heal(proxy);
}

Test(frozen, the_timeout_covers_finding_the_daemon)
{
	const struct tierfs_options options = {.size = sizeof(options), .timeout_ms = 100};
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client;

	test_mount_freeze(mount);
	assert_error(tierfs_connect(mount->path, &options, &client), ETIMEDOUT);
	assert_contains(tierfs_error(), "did not answer in time");
	test_mount_thaw(mount);
}

#define KILLS 12

struct load {
	struct tierfs *client;
	size_t size;
	struct tierfs_item *puts, *gets, *removals;
	atomic_bool *over;
	atomic_uint rounds;
	struct problem fault;
	pthread_t thread;
};

#define LOAD_ITEMS 4

static bool all_succeed(struct load *load, enum tierfs_op op, struct tierfs_item *items)
{
	int err = tierfs_run(load->client, op, items, LOAD_ITEMS, WAIT_MAX_MS);

	for (size_t i = 0; !err && i < LOAD_ITEMS; i++)
		err = items[i].status;
	return !err ||
	       !problem_set(&load->fault, err, "op %d gave %d: %s", op, err, tierfs_error());
}

static void *put_get_and_remove(void *context)
{
	struct load *load = context;

	for (; !*load->over && !load->fault.text[0]; load->rounds++) {
		for (size_t i = 0; i < LOAD_ITEMS; i++)
			sample_fill(load->rounds + i, 0, load->puts[i].data, load->size);
		if (!all_succeed(load, TIERFS_PUT, load->puts) ||
		    !all_succeed(load, TIERFS_GET, load->gets) ||
		    (load->rounds % 2 && !all_succeed(load, TIERFS_REMOVE, load->removals)))
			break;
		for (size_t i = 0; i < LOAD_ITEMS; i++)
			if (!sample_matches(load->rounds + i, 0, load->gets[i].data, load->size))
				problem_set(&load->fault, 0, "a wrong byte in %s",
				            load->gets[i].key);
	}
	*load->over = true;
	return NULL;
}

static void carry_on_through_kills(const char *class)
{
	struct test_mount *mount =
	        mount_tierfs(.memory = "32M", .options = WORDS("--class", class));
	struct tierfs *client = connect_to(mount->path);
	struct load loads[] = {
	        {.size = 100}, {.size = 300 * KIB}, {.size = 5 * MIB}, {.size = 64 * KIB}};
	struct tierfs_item view = {.key = "viewed0"},
	                   reservation = {.key = "reserved0", .length = MIB};
	atomic_bool over = false;

	put_samples(client, "viewed", 1, MIB, 1);
	assert_ok(tierfs_view(client, &view, 1));
	assert_ok(tierfs_reserve(client, &reservation, 1));
	sample_fill(2, 0, reservation.data, MIB);
	for (struct load *load = loads; load < loads + COUNT_OF(loads); load++) {
		const char *prefix = strf("of%zu/f", load->size);

		load->client = client;
		load->over = &over;
		load->puts = blank_items(prefix, LOAD_ITEMS, load->size);
		load->gets = blank_items(prefix, LOAD_ITEMS, load->size);
		load->removals = blank_items(prefix, LOAD_ITEMS, 0);
		assert_ok(pthread_create(&load->thread, NULL, put_get_and_remove, load));
	}
	for (unsigned kills = 0; kills < KILLS && !over; kills++) {
		unsigned rounds = loads[2].rounds;

		/* Two kills out of three follow the last one at once. */
		wait_until(kills % 3 || loads[2].rounds > rounds || over);
		assert_sys(kill((pid_t)test_mount_counter(mount, "server_pid"), SIGKILL));
		wait_until(test_mount_counter(mount, "server_restarts") > kills);
	}
	over = true;
	for (size_t i = 0; i < COUNT_OF(loads); i++)
		pthread_join(loads[i].thread, NULL);
	for (size_t i = 0; i < COUNT_OF(loads); i++)
		assert_text(loads[i].fault.text, "");
	assert_that(sample_matches(1, 0, view.data, MIB));
	assert_ok(tierfs_commit(client, &reservation, 1));
	get_samples(client, "reserved", 1, MIB, 2);
	tierfs_release(client, &view, 1);
	tierfs_release(client, &reservation, 1);
}

Test(breaks, go_unnoticed_when_the_server_is_killed_under_load)
{
	carry_on_through_kills("local");
}

Test(breaks, go_unnoticed_in_a_cache_too)
{
	carry_on_through_kills("cache");
}
