/* The peers' server and client, with a real Valkey between them. */
#include "backends/peer/request.h"
#include "tests/backends/fleet_rig.h"
#include "util/io.h"
#include "util/text.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIZE (24 * MIB)
#define PAGE (2 * MIB)

/* A member whose every key has the same bytes, but for a few that the handler knows by name. */
struct member {
	struct cluster *cluster;
	struct peers *peers;
	struct peer_config config;
	int port, fd;
	unsigned char *bytes;
	atomic_int opened, released;
	atomic_bool stuck;
};

static int open_range(void *context, const struct peer_range *range, const struct cancel *cancel,
                      struct peer_reply *reply)
{
	struct member *member = context;

	member->opened++;
	while (member->stuck && !cancel->gone(cancel->context))
		let_pass(MILLISECOND);

	int err = text_equal(range->key, "busy")         ? -EIO
	          : !text_equal(range->version, "v/1")   ? -ESTALE
	          : range->offset + range->length > SIZE ? -ENOENT
	                                                 : 0;

	member->released += err != 0;
	*reply = (struct peer_reply){
	        .data = text_equal(range->key, "file") ? NULL
	                                               : member->bytes + range->offset % SIZE,
	        .fd = member->fd,
	        .offset = range->offset,
	        .hashes = {range->offset, strlen(range->key), UINT64_MAX},
	        .hash_count = 3,
	};
	return err;
}

static void release_range(void *context, struct peer_reply *reply)
{
	(void)reply;
	((struct member *)context)->released++;
}

static void open_peers(struct member *member)
{
	struct problem problem;
	union address bound;

	assert_that(!peer_open(&member->config, &member->peers, &problem), "%s", problem.text);
	if (!member->config.listen)
		return;
	assert_ok(address_of_socket(peer_socket(member->peers), &bound));
	member->port = address_port(&bound);
	peer_serve(member->peers, &(struct peer_handler){open_range, release_range, member});
}

static struct member *start(const struct test_valkey *valkey, uint64_t id,
                            struct peer_config config)
{
	struct member *member = test_alloc(sizeof(*member));

	member->cluster = config.cluster =
	        open_cluster((struct cluster_config){.url = valkey->url});
	config.inherited = -1;
	config.timeout = config.timeout ? config.timeout : WAIT_MAX;
	member->config = config;
	if (config.listen) {
		member->bytes = test_alloc(SIZE);
		for (size_t i = 0; i < SIZE; i += 509)
			member->bytes[i] = (unsigned char)(i / 509 % 251 + id);
		member->fd = assert_sys(memfd_create("block", MFD_CLOEXEC));
		assert_ok(io_write_at(member->fd, member->bytes, 2 * PAGE, 0));
	}
	open_peers(member);
	cluster_join(member->cluster, "scope", id);
	wait_until(cluster_is_up(member->cluster));
	return member;
}

#define start_server(valkey, id, ...) \
	start(valkey, id, (struct peer_config){.listen = "127.0.0.1:0", __VA_ARGS__})
#define start_reader(valkey, id, ...) \
	start(valkey, id, (struct peer_config){.listen = NULL, __VA_ARGS__})

static void stop(struct member *member)
{
	peer_close(member->peers);
	cluster_close(member->cluster);
	assert_equal(member->opened, member->released);
}

static int copy_to_buffer(void *buffer, uint64_t offset, const void *data, size_t length)
{
	memcpy((char *)buffer + offset, data, length);
	return 0;
}

/* The buffer stands for the whole file, up to the end of the range. */
#define into(buffer) .sink = {copy_to_buffer, buffer}

static int get_one(struct member *reader, uint64_t from, const char *key)
{
	char buffer[1000];
	struct peer_get get = {from, {key, "v/1", 0, sizeof(buffer), 0}, into(buffer)};

	return peer_get(reader->peers, &get, 1, NULL);
}

static struct peer_stats stats_of(struct member *member)
{
	struct peer_stats stats;

	peer_stats(member->peers, &stats);
	return stats;
}

static const char *why_unreachable(struct member *reader, const struct cluster_member *member)
{
	struct peer_health health;

	peer_ping(reader->peers, member, 1, NULL, &health);
	return strf("%s", health.why);
}

static void read_from_both(const char *tls_file)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *servers[] = {start_server(valkey, 1, .tls_file = tls_file),
	                            start_server(valkey, 2, .tls_file = tls_file)};
	struct member *reader = start_reader(valkey, 3, .tls_file = NULL);
	const char *keys[] = {"file", "a/../%2f \xff\r\n?#",
	                      memset(test_alloc(PEER_KEY_MAX + 1), 'k', PEER_KEY_MAX)};
	struct peer_get gets[40];

	for (size_t i = 0; i < COUNT_OF(gets); i++) {
		const struct peer_range range = {keys[i % 3], "v/1", i * 1000,
		                                 i < 3 ? PAGE : (i - 3) * 999, 0};

		gets[i] = (struct peer_get){1 + i % 2, range,
		                            into(test_alloc(range.offset + range.length + 1))};
	}
	assert_ok(peer_get(reader->peers, gets, COUNT_OF(gets), NULL));
	for (size_t i = 0; i < COUNT_OF(gets); i++) {
		assert_that(!memcmp((char *)gets[i].sink.context + i * 1000,
		                    servers[i % 2]->bytes + i * 1000, gets[i].range.length));
		assert_that(gets[i].hash_count == 3 && gets[i].hashes[0] == i * 1000 &&
		            gets[i].hashes[1] == strlen(keys[i % 3]) &&
		            gets[i].hashes[2] == UINT64_MAX);
	}
	wait_until(stats_of(servers[0]).sent_bytes + stats_of(servers[1]).sent_bytes ==
	           stats_of(reader).received_bytes);

	gets[1].range.version = "v/2";
	gets[2].range.key = "busy";
	gets[3].member = 99;
	assert_error(peer_get(reader->peers, gets, 5, NULL), ENOENT);
	assert_that(!gets[0].err && gets[1].err == -ENOENT && gets[2].err == -EBUSY &&
	            gets[3].err == -EAGAIN && !gets[4].err);
	assert_that(!peer_is_failing(reader->peers, 1) && !peer_is_failing(reader->peers, 2));

	test_valkey_kill(valkey);
	assert_ok(get_one(reader, 1, "peers that know each other need no cluster"));
	stop(reader);
	stop(servers[0]);
	stop(servers[1]);
}

Test(peers, send_ranges_with_their_hashes_and_use_no_proxy)
{
	assert_sys(setenv("all_proxy", strf("http://127.0.0.1:%d", refusing_port()), 1));
	read_from_both(NULL);
}

Test(peers, send_them_over_tls_too)
{
	read_from_both(strf("%s.pem", make_certificate("peer")));
}

static int refuse_bytes(void *context, uint64_t offset, const void *data, size_t length)
{
	(void)context, (void)offset, (void)data, (void)length;
	return -ENOSPC;
}

Test(peers, are_not_to_blame_if_the_reader_has_no_room)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *a = start_server(valkey, 1, .tls_file = NULL);
	struct member *reader = start_reader(valkey, 2, .tls_file = NULL);
	struct peer_get get = {1, {"file", "v/1", 0, 2 * PAGE, 0}, .sink = {refuse_bytes, NULL}};

	assert_error(peer_get(reader->peers, &get, 1, NULL), ENOSPC);
	assert_ok(get_one(reader, 1, "file"));
	stop(reader);
	stop(a);
}

Test(peers, with_tls_accept_only_the_key_that_the_cluster_names)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	const char *name = make_certificate("a");
	struct member *a = start_server(valkey, 1, .tls_file = strf("%s.pem", name));
	struct member *b =
	        start_server(valkey, 2, .tls_file = strf("%s.pem", make_certificate("b")));
	struct member *plain = start_server(valkey, 3, .tls_file = NULL);
	struct cluster_member records[3];
	struct problem problem;
	struct peers *none;

	for (uint64_t id = 1; id <= 3; id++)
		assert_ok(cluster_member(a->cluster, id, NULL, &records[id - 1]));
	assert_text(why_unreachable(a, &records[1]), "");
	assert_contains(why_unreachable(a, &records[2]), "--peer-tls");
	text_copy(records[1].pin, sizeof(records[1].pin), records[0].pin);
	assert_contains(why_unreachable(a, &records[1]), "another server");
	assert_error(peer_open(&(struct peer_config){.cluster = a->cluster,
	                                             .tls_file = strf("%s.crt", name)},
	                       &none, &problem),
	             EINVAL);
	assert_contains(problem.text, "no private key");
	stop(a);
	stop(b);
	stop(plain);
}

static const char *path_for(uint64_t member, uint64_t length, int64_t expires)
{
	char path[REQUEST_PATH_SIZE];

	assert_that(peer_request_format(member, &(struct peer_range){"key", "v/1", 0, length, 0},
	                                expires, path));
	return strf("%s", path);
}

static const char *signature(struct member *member, const char *path)
{
	unsigned char secrets[2][CLUSTER_SECRET_SIZE];
	char text[AUTHORIZATION_SIZE];

	assert_that(cluster_secrets(member->cluster, secrets) &&
	            peer_request_sign(path, secrets[0], text));
	return strf("Authorization: %s\r\n", text);
}

static int send_request(struct member *member, const char *method, const char *path,
                        const char *headers)
{
	const char *text = strf("%s %s HTTP/1.1\r\nHost: peer\r\n%s\r\n", method, path, headers);
	int fd = connect_to(member->port);

	assert_that(send(fd, text, strlen(text), MSG_NOSIGNAL) > 0);
	return fd;
}

/* Returns 0 if the server has only closed the connection. */
static long status_of(struct member *member, const char *method, const char *path,
                      const char *headers)
{
	int fd = send_request(member, method, path, headers);
	char head[16] = "";

	assert_that(recv(fd, head, sizeof(head) - 1, MSG_WAITALL) >= 0 || errno == ECONNRESET);
	close(fd);
	return strtol(head + strlen("HTTP/1.1 "), NULL, 10);
}

static long status_of_signed(struct member *member, const char *path)
{
	return status_of(member, "GET", path, signature(member, path));
}

Test(peers, serve_only_requests_that_are_signed_current_and_well_formed)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *a = start_server(valkey, 1, .tls_file = NULL);
	int64_t soon = clock_wall() + REQUEST_LIFETIME;
	const char *good = path_for(1, 10, soon), *padding = memset(test_alloc(50001), 'a', 50000);

	assert_equal(status_of(a, "GET", good, ""), 401);
	assert_equal(status_of(a, "GET", "/", ""), 401);
	assert_equal(status_of(a, "GET", good, "Authorization: Tierfs \r\n"), 401);
	assert_equal(status_of(a, "GET", path_for(1, 11, soon), signature(a, good)), 401);
	assert_equal(status_of_signed(a, path_for(1, 10, clock_wall() - 2 * SECOND)), 403);
	assert_equal(status_of_signed(a, path_for(1, 10, soon + 3600 * SECOND)), 403);
	assert_equal(status_of_signed(a, path_for(2, 10, soon)), 421);
	assert_equal(status_of_signed(a, strf("%s00", good)), 400);
	assert_equal(status_of_signed(a, strf("%s%.4000s", good, padding)), 400);
	assert_equal(status_of_signed(
	                     a, strf("/1/1/%lld/0/99999999999/0//6b", (long long)(soon / SECOND))),
	             400);
	assert_equal(status_of(a, "DELETE", good, signature(a, good)), 405);
	assert_equal(status_of(a, "GET", good,
	                       strf("%sContent-Length: 99999999\r\n", signature(a, good))),
	             400);
	assert_equal(stats_of(a).refused, 12);

	long oversized =
	        status_of(a, "GET", good, strf("%sPadding: %s\r\n", signature(a, good), padding));

	assert_that(!oversized || oversized / 100 == 4, "%ld", oversized);
	assert_equal(a->opened, 0);
	assert_equal(status_of_signed(a, good), 200);
	stop(a);
}

Test(peers, cut_off_those_that_say_nothing_or_stop_reading)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *a = start_server(valkey, 1, .timeout = PEER_PATIENCE);
	const char *path = path_for(1, SIZE, clock_wall() + REQUEST_LIFETIME);
	int silent = connect_to(a->port), slow = send_request(a, "GET", path, signature(a, path));
	char byte;

	wait_until(a->released == 1);
	assert_equal(stats_of(a).sent_bytes, 0);
	assert_equal(recv(silent, &byte, 1, 0), 0);
	close(silent);
	close(slow);
	stop(a);
}

Test(peers, that_are_stuck_cost_one_deadline_and_delay_no_stop)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *a = start_server(valkey, 1, .tls_file = NULL);
	struct member *reader = start_reader(valkey, 2, .timeout = 200 * MILLISECOND);
	struct peer_get gets[100];

	for (size_t i = 0; i < COUNT_OF(gets); i++)
		gets[i] = (struct peer_get){1, {"key", "v/1", 0, 1, 0}, into(test_alloc(1))};
	a->stuck = true;
	assert_error(peer_get(reader->peers, gets, COUNT_OF(gets), NULL), EAGAIN);
	for (size_t i = 0; i < COUNT_OF(gets); i++)
		assert_error(gets[i].err, EAGAIN);
	assert_that(stats_of(reader).failures < 50 && a->opened < 50);
	stop(a);
	stop(reader);
}

Test(peers, that_have_failed_are_left_out_until_they_answer_wherever_that_is)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *a = start_server(valkey, 1, .tls_file = NULL),
	              *reader = start_reader(valkey, 2, .tls_file = NULL);

	assert_ok(get_one(reader, 1, "key"));
	peer_close(a->peers);
	for (int i = 0; i < 10; i++)
		assert_error(get_one(reader, 1, "key"), EAGAIN);
	assert_that(peer_is_failing(reader->peers, 1));
	assert_equal(stats_of(reader).failures, 1);
	/* Once its record has no address, it counts as one that has left. */
	wait_until(!stats_of(reader).failing);
	open_peers(a);
	wait_until(!peer_is_failing(reader->peers, 1));
	assert_ok(get_one(reader, 1, "key"));

	int64_t blamed_at = clock_now();

	peer_blame(reader->peers, 1);
	wait_until(!get_one(reader, 1, "key"));
	assert_that(clock_now() - blamed_at >= SECOND);
	stop(a);
	stop(reader);
}

Test(peers, refuse_an_address_that_nobody_could_reach)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *a = start_server(valkey, 1, .tls_file = NULL);
	const char *const cases[][3] = {
	        {"127.0.0.1:port", NULL, "is not an address"},
	        {strf("127.0.0.1:%d", a->port), NULL, "already in use"},
	        {"127.0.0.1:0", "0.0.0.0:7000", "cannot connect to that"},
	        {"127.0.0.1:0", "127.0.0.1:0", "cannot connect to that"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		const struct peer_config config = {.cluster = a->cluster,
		                                   .listen = cases[i][0],
		                                   .advertise = cases[i][1],
		                                   .inherited = -1};
		struct problem problem;
		struct peers *none;

		assert_that(peer_open(&config, &none, &problem) < 0);
		assert_contains(problem.text, cases[i][2]);
	}
	stop(a);
}

Test(peers, whose_answers_are_malformed_are_failing_and_overrun_nothing)
{
	static const char *const answers[] = {
	        "HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n12345678",
	        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n12",
	        "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n12",
	        "HTTP/1.1 200 OK\r\nTierfs-Hashes: 123\r\nContent-Length: 4\r\n\r\n1234",
	        "HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\nContent-Length: 4\r\n\r\n1234",
	};
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct member *reader = start_reader(valkey, 100, .tls_file = NULL);

	for (size_t i = 0; i < COUNT_OF(answers); i++) {
		struct impostor *impostor = impostor_start(answers[i]);
		struct member *a = start_server(valkey, i + 1, .advertise = impostor->address);
		char buffer[] = "....kept";
		struct peer_get get = {i + 1, {"key", "v/1", 0, 4, 0}, into(buffer)};

		assert_error(peer_get(reader->peers, &get, 1, NULL), EAGAIN);
		assert_that(peer_is_failing(reader->peers, i + 1));
		assert_that(stats_of(reader).failing > 0);
		assert_text(buffer + 4, "kept");
		impostor_finish(impostor);
		stop(a);
	}
	stop(reader);
}
