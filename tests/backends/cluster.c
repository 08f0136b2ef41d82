/* The cluster, against real Valkey servers. */
#include "backends/cluster/formats.h"
#include "tests/backends/fleet_rig.h"

#include <signal.h>
#include <sys/wait.h>

#define KEYS 60

static int update(struct cluster *cluster, enum cluster_verb verb, const char *key,
                  const char *record)
{
	const struct cluster_update one = {verb, key, record, strlen(record)};

	return cluster_update(cluster, &one, 1, LIFETIME, NULL);
}

/* Returns the holders like "2:b 1:a", or "error". */
static const char *holders(struct cluster *cluster, const char *key)
{
	struct cluster_lookup lookup = {.key = key};
	const char *text = "";

	if (cluster_find(cluster, &lookup, 1, NULL))
		return "error";
	for (size_t i = 0; i < lookup.count; i++)
		text = strf("%s%s%d:%.*s", text, i ? " " : "", (int)lookup.holders[i].member,
		            (int)lookup.holders[i].length, lookup.holders[i].record);
	return text;
}

static struct cluster_stats stats_of(struct cluster *cluster)
{
	struct cluster_stats stats;

	cluster_stats(cluster, &stats);
	return stats;
}

static const char *refusal(struct cluster_config config, int expected)
{
	const struct cancel cancel = {.deadline = clock_now() + WAIT_MAX};
	struct problem problem = {""};
	struct cluster *cluster = NULL;
	int err = cluster_open(&config, &cluster, &problem);

	if (!err)
		err = cluster_probe(cluster, &cancel, &problem);
	cluster_close(cluster);
	assert_that(err == -expected, "%d: %s", err, problem.text);
	assert_that(!strstr(problem.text, "hunter2"), "%s", problem.text);
	return strf("%s", problem.text);
}

#define refusal_of(expected, ...) refusal((struct cluster_config){__VA_ARGS__}, expected)

Test(cluster, keeps_a_bounded_row_of_holders_for_each_key)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct cluster *a = join(valkey, 1), *b = join(valkey, 2);
	struct cluster *stranger =
	        join_cluster((struct cluster_config){.url = valkey->url}, "other", 3);
	const char *key = "a {key}\r\nwith \xff anything";

	assert_text(holders(a, key), "");
	assert_ok(update(a, CLUSTER_ANNOUNCE, key, "old"));
	assert_ok(update(b, CLUSTER_ANNOUNCE, key, ""));
	assert_ok(update(a, CLUSTER_ANNOUNCE, key, "a"));
	assert_text(holders(b, key), "1:a 2:");
	assert_text(holders(stranger, key), "");
	assert_ok(update(a, CLUSTER_WITHDRAW, key, ""));
	assert_text(holders(a, key), "2:");
	assert_ok(update(a, CLUSTER_ANNOUNCE_ONLY, key, "new"));
	assert_text(holders(b, key), "1:new");
	for (uint64_t id = 3; id < 10; id++) {
		cluster_join(b, "scope", id);
		assert_ok(update(b, CLUSTER_ANNOUNCE, key, "x"));
	}
	assert_text(holders(a, key), "9:x 8:x 7:x 6:x 5:x 4:x");
	assert_ok(update(a, CLUSTER_WITHDRAW, key, ""));
	assert_text(holders(a, key), "9:x 8:x 7:x 6:x 5:x 4:x");
	assert_ok(update(a, CLUSTER_WITHDRAW_ALL, key, ""));
	assert_text(holders(b, key), "");
	cluster_close(a);
	cluster_close(b);
	cluster_close(stranger);
}

Test(cluster, leaves_no_key_that_does_not_expire)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct cluster *a = join(valkey, 1), *b = join(valkey, 2);
	const struct cluster_update brief = {CLUSTER_ANNOUNCE, "brief", "", 0};

	assert_ok(update(a, CLUSTER_ANNOUNCE, "private-name", "a"));
	assert_ok(update(b, CLUSTER_ANNOUNCE, "private-name", "b"));
	assert_ok(update(a, CLUSTER_WITHDRAW, "private-name", ""));
	assert_ok(update(a, CLUSTER_ANNOUNCE_ONLY, "other", "a"));
	assert_ok(cluster_claim(a, &(struct cluster_claim){"claim", 0}, 1, LIFETIME, NULL));
	assert_ok(cluster_publish(a, "change", 6, NULL));
	assert_text(test_valkey_ask(valkey,
	                            "EVAL \"for _, key in ipairs(redis.call('KEYS', '*')) do "
	                            "if redis.call('PTTL', key) == -1 then return key end end "
	                            "return 0\" 0"),
	            ":0\r\n");
	assert_that(!strstr(test_valkey_ask(valkey, "KEYS *"), "private-name"));
	assert_ok(cluster_update(a, &brief, 1, MILLISECOND, NULL));
	wait_until(!holders(a, "brief")[0]);
	cluster_close(a);
	cluster_close(b);
}

Test(cluster, gives_a_claim_to_the_first_who_asks)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct cluster *a = join(valkey, 1), *b = join(valkey, 2);
	struct cluster_claim first = {"x", 0}, both[] = {{"x", 0}, {"y", 0}};

	assert_ok(cluster_claim(a, &first, 1, LIFETIME, NULL));
	assert_ok(cluster_claim(b, both, 2, LIFETIME, NULL));
	assert_that(first.owner == 1 && both[0].owner == 1 && both[1].owner == 2);
	assert_ok(cluster_release(a, (struct cluster_claim[]){{"x", 1}, {"y", 1}}, 2, NULL));
	assert_ok(cluster_claim(b, both, 1, MILLISECOND, NULL));
	assert_ok(cluster_claim(a, both + 1, 1, LIFETIME, NULL));
	assert_that(both[0].owner == 2 && both[1].owner == 2);
	wait_until(!cluster_claim(a, &first, 1, LIFETIME, NULL) && first.owner == 1);
	cluster_close(a);
	cluster_close(b);
}

Test(cluster, lists_its_members_and_shares_one_secret_in_a_scope)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct cluster *a =
	        join_cluster((struct cluster_config){.url = valkey->url, .name = "caf\xe9\""},
	                     "scope", UINT64_MAX);
	struct cluster *b = join(valkey, 2);
	struct cluster *stranger =
	        join_cluster((struct cluster_config){.url = valkey->url}, "other", 3);
	unsigned char secrets[3][2][CLUSTER_SECRET_SIZE];
	struct cluster_member member, *members;
	size_t count;

	assert_that(cluster_secrets(a, secrets[0]) && cluster_secrets(b, secrets[1]) &&
	            cluster_secrets(stranger, secrets[2]));
	assert_that(memcmp(secrets[0], secrets[1], CLUSTER_SECRET_SIZE) == 0);
	assert_that(memcmp(secrets[0], secrets[2], CLUSTER_SECRET_SIZE) != 0);
	assert_ok(cluster_member(b, UINT64_MAX, NULL, &member));
	assert_text(member.name, "caf\\xe9\"");
	assert_error(cluster_member(b, 3, NULL, &member), ENOENT);
	assert_ok(cluster_members(b, NULL, &members, &count));
	assert_equal(count, 2);
	free(members);
	cluster_close(a);
	wait_until(cluster_member(b, UINT64_MAX, NULL, &member) == -ENOENT);
	cluster_close(b);
	cluster_close(stranger);
}

static void note_change(void *context, uint64_t member, const void *change, size_t length)
{
	const char **seen = context;

	*seen = strf("%s%d:%.*s ", *seen, (int)member, (int)min_u64(length, 8),
	             (const char *)change);
}

Test(cluster, streams_changes_and_says_when_some_were_missed)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct cluster *a = join(valkey, 1), *b = join(valkey, 2);
	char *large = memset(test_alloc(CLUSTER_CHANGE_MAX), 'x', CLUSTER_CHANGE_MAX);
	const char *seen = "";
	struct cluster_reader reader = {.visit = note_change, .context = &seen};

	assert_ok(cluster_publish(a, "before", 6, NULL));
	assert_ok(cluster_read(b, &reader, NULL));
	assert_that(reader.missed);
	reader.missed = false;
	assert_ok(cluster_publish(a, "one", 3, NULL));
	assert_ok(cluster_publish(b, large, CLUSTER_CHANGE_MAX, NULL));
	assert_ok(cluster_read(b, &reader, NULL));
	assert_text(seen, "1:one 2:xxxxxxxx ");
	assert_that(!reader.missed);

	assert_ok(cluster_publish(a, "lost", 4, NULL));
	assert_ok(cluster_publish(a, "kept", 4, NULL));
	test_valkey_ask(valkey,
	                "EVAL \"return redis.call('XTRIM', redis.call('KEYS', '*changes')[1], "
	                "'MAXLEN', 1)\" 0");
	assert_ok(cluster_read(b, &reader, NULL));
	assert_text(seen, "1:one 2:xxxxxxxx 1:kept ");
	assert_that(reader.missed);
	cluster_close(a);
	cluster_close(b);
}

Test(cluster, rejoins_after_a_flush_and_a_restart_with_its_secret)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct cluster *a = open_cluster((struct cluster_config){.url = valkey->url});
	unsigned char before[2][CLUSTER_SECRET_SIZE], after[2][CLUSTER_SECRET_SIZE];
	struct cluster_member self;

	test_valkey_kill(valkey);
	cluster_join(a, "scope", 1);
	assert_text(holders(a, "key"), "error");
	assert_that(!cluster_is_up(a) && !cluster_generation(a) && stats_of(a).shards_down == 1);
	test_valkey_restart(valkey);
	wait_until(cluster_generation(a) == 1);
	assert_equal(cluster_secrets(a, before), 1);

	test_valkey_ask(valkey, "FLUSHALL");
	wait_until(cluster_generation(a) == 2);
	test_valkey_kill(valkey);
	wait_until(!cluster_is_up(a));
	test_valkey_restart(valkey);
	wait_until(cluster_generation(a) == 3 && !cluster_member(a, 1, NULL, &self));
	assert_equal(cluster_secrets(a, after), 1);
	assert_that(memcmp(before, after, CLUSTER_SECRET_SIZE) == 0);
	cluster_close(a);
}

Test(cluster, that_is_frozen_costs_one_deadline_and_mixes_up_no_answers)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct cluster *a = join_cluster(
	        (struct cluster_config){.url = valkey->url, .timeout = 100 * MILLISECOND}, "scope",
	        1);

	wait_until(!update(a, CLUSTER_ANNOUNCE, "early", "e") &&
	           !update(a, CLUSTER_ANNOUNCE, "late", "l"));
	process_signal(valkey->server, SIGSTOP);
	assert_sys(waitpid(valkey->server->pid, NULL, WUNTRACED));

	uint64_t sent = stats_of(a).commands;

	for (int i = 0; i < 200; i++)
		assert_text(holders(a, "early"), "error");
	/* A lookup that is not sent waits for nothing. */
	assert_that(stats_of(a).commands - sent < 100);
	process_signal(valkey->server, SIGCONT);

	const char *answer;

	wait_until(strcmp(answer = holders(a, "late"), "error") != 0);
	assert_text(answer, "1:l");
	assert_equal(cluster_generation(a), 1);
	cluster_close(a);
}

Test(cluster, names_what_is_wrong_with_a_url_and_never_its_password)
{
	static const char *const urls[][2] = {
	        {"http://:hunter2@127.0.0.1", "starts with none of"},
	        {"redis://:hunter2@", "one host"},
	        {"redis://:hunter2@127.0.0.1,127.0.0.2", "one host"},
	        {"redis://[::1", "one host"},
	        {"redis://user:hunter2", "the port"},
	        {"redis://127.0.0.1:65536", "the port"},
	        {"redis://127.0.0.1:1/hunter2", "database"},
	        {"redis://127.0.0.1:1?password=hunter2", "goes on after"},
	        {"redis://:hunter2%00@127.0.0.1:1", "NUL"},
	};
	struct valkey_url url;

	for (size_t i = 0; i < COUNT_OF(urls); i++)
		assert_contains(refusal_of(EINVAL, .url = urls[i][0]), urls[i][1]);
	assert_ok(valkey_url_parse("REDISS://me:p@ss/%20w:rd@[::1]/3", &url, NULL));
	assert_text(strf("%s|%s|%s|%d", url.user, url.password, url.shown, url.tls),
	            "me|p@ss/ w:rd|rediss://[::1]:6379/3|1");
	assert_contains(
	        refusal_of(EAGAIN, .url = strf("redis://:hunter2@127.0.0.1:%d", refusing_port())),
	        "onnect");
}

Test(cluster, takes_a_password_from_the_url_or_a_file)
{
	struct test_valkey *valkey = test_valkey_start(WORDS("--requirepass", "hunter2 x"));
	const char *host = strf("127.0.0.1:%d", valkey->port), *file = scratch_path("password");

	assert_contains(refusal_of(EACCES, .url = valkey->url), "needs a password");
	assert_contains(refusal_of(EACCES, .url = strf("redis://:hunter2@%s", host)),
	                "refuses the user or the password");
	assert_contains(refusal_of(EACCES, .url = valkey->url, .password_file = file), file);
	assert_contains(refusal_of(EACCES, .url = strf("redis://:hunter2%%20x@%s/99", host)),
	                "database");
	test_valkey_ask(valkey, "AUTH \"hunter2 x\"\r\nACL SETUSER plain on >hunter2 ~* +@read\r\n"
	                        "ACL SETUSER kv on >hunter2 ~tierfs:* +@all -@dangerous");
	assert_contains(refusal_of(EACCES, .url = strf("redis://plain:hunter2@%s", host)), "EVAL");
	write_text(file, "hunter2\n");

	struct cluster *a = join_cluster(
	        (struct cluster_config){.url = strf("redis://:hunter2%%20x@%s/2", host)}, "", 1);
	struct cluster *b =
	        join_cluster((struct cluster_config){.url = strf("redis://kv:@%s/2", host),
	                                             .password_file = file},
	                     "", 2);

	assert_ok(update(a, CLUSTER_ANNOUNCE, "key", "a"));
	assert_text(holders(b, "key"), "1:a");
	assert_text(cluster_url(a), strf("redis://%s/2", host));
	cluster_close(a);
	cluster_close(b);
}

Test(cluster, speaks_tls_and_checks_the_certificate)
{
	const char *name = make_certificate("valkey"), *authority = strf("%s.crt", name);
	int port = free_port();
	const char *url = strf("rediss://127.0.0.1:%d", port);
	struct cluster_update *updates = test_alloc(5000 * sizeof(*updates));

	test_valkey_start(WORDS("--tls-port", strf("%d", port), "--tls-cert-file", authority,
	                        "--tls-key-file", strf("%s.key", name), "--tls-auth-clients",
	                        "no"));
	assert_contains(refusal_of(EACCES, .url = url,
	                           .ca_file = strf("%s.crt", make_certificate("other"))),
	                "--cluster-ca");
	assert_contains(refusal_of(EAGAIN, .url = strf("redis://127.0.0.1:%d", port)), "rediss://");

	struct cluster *a =
	        join_cluster((struct cluster_config){.url = url, .ca_file = authority}, "", 1);

	/* This is more than a socket holds. */
	for (int i = 0; i < 5000; i++)
		updates[i] = (struct cluster_update){CLUSTER_ANNOUNCE, strf("%d", i), "a", 1};
	wait_until(!cluster_update(a, updates, 5000, LIFETIME, NULL));
	assert_text(holders(a, "4999"), "1:a");
	cluster_close(a);
}

Test(cluster, refuses_a_server_that_is_not_valkey)
{
	static const char *const answers[] = {"HTTP/1.1 400 Bad Request\r\n\r\n", "*2147483647\r\n",
	                                      "*1\r\n*1\r\n*1\r\n*1\r\n*1\r\n*1\r\n*1\r\n:1\r\n"};

	for (size_t i = 0; i < COUNT_OF(answers); i++) {
		struct impostor *impostor = impostor_start(answers[i]);

		assert_contains(refusal_of(EPROTO, .url = strf("redis://%s", impostor->address)),
		                "not Valkey or Redis");
		impostor_finish(impostor);
	}
}

/* Three shards, and a replica of the last. */

struct sharded {
	struct test_valkey *servers[4];
	const char *ids[4];
};

static bool says(const struct test_valkey *server, const char *command, const char *part)
{
	return strstr(test_valkey_ask(server, command), part);
}

static struct sharded start_shards(void)
{
	struct sharded out;
	int buses[4];

	for (int i = 0; i < 4; i++) {
		buses[i] = free_port();
		out.servers[i] = test_valkey_start(WORDS("--cluster-enabled", "yes",
		                                         "--cluster-port", strf("%d", buses[i]),
		                                         "--cluster-require-full-coverage", "no",
		                                         "--repl-diskless-sync-delay", "0"));
		out.ids[i] = strf(
		        "%.40s", strchr(test_valkey_ask(out.servers[i], "CLUSTER MYID"), '\n') + 1);
		if (i < 3)
			test_valkey_ask(
			        out.servers[i],
			        strf("CLUSTER SET-CONFIG-EPOCH %d\r\nCLUSTER ADDSLOTSRANGE %d %d",
			             i + 1, i * SLOT_COUNT / 3, (i + 1) * SLOT_COUNT / 3 - 1));
		for (int j = 0; j < i; j++)
			test_valkey_ask(out.servers[i], strf("CLUSTER MEET 127.0.0.1 %d %d",
			                                     out.servers[j]->port, buses[j]));
	}
	wait_until(says(out.servers[3], strf("CLUSTER REPLICATE %s", out.ids[2]), "+OK"));
	for (int i = 0; i < 4; i++)
		wait_until(says(out.servers[i], "CLUSTER INFO",
		                "state:ok\r\ncluster_slots_assigned:16384"));
	wait_until(says(out.servers[3], "INFO replication", "master_link_status:up"));
	return out;
}

static size_t count_found(struct cluster *cluster)
{
	struct cluster_lookup *lookups = test_alloc(KEYS * sizeof(*lookups));
	size_t found = 0;

	for (int i = 0; i < KEYS; i++)
		lookups[i].key = strf("key%d", i);

	int err = cluster_find(cluster, lookups, KEYS, NULL);

	for (int i = 0; i < KEYS; i++) {
		assert_that(err || !lookups[i].err);
		found += lookups[i].count;
	}
	return found;
}

static bool finds_all_in_three_round_trips(struct cluster *cluster)
{
	uint64_t before = stats_of(cluster).round_trips;

	return count_found(cluster) == KEYS && stats_of(cluster).round_trips - before == 3;
}

/* Starts to move a key's slot from the first shard to the second, and moves the key. */
static unsigned migrate_a_key(const struct sharded *shards)
{
	const char *all = test_valkey_ask(shards->servers[0], "KEYS tierfs:k:*"), *key = "~";

	/* The least is the same in every run, and has its slot to itself. */
	for (const char *at = all; (at = strstr(at + 1, "tierfs"));)
		if (strcmp(at, key) < 0)
			key = strf("%.*s", (int)strcspn(at, "\r"), at);

	unsigned slot = key_slot(key);

	assert_text(test_valkey_ask(shards->servers[0], strf("CLUSTER KEYSLOT %s", key)),
	            strf(":%u\r\n", slot));
	assert_that(says(shards->servers[1],
	                 strf("CLUSTER SETSLOT %u IMPORTING %s", slot, shards->ids[0]), "+OK"));
	assert_that(says(shards->servers[0],
	                 strf("CLUSTER SETSLOT %u MIGRATING %s", slot, shards->ids[1]), "+OK"));
	assert_that(says(shards->servers[0],
	                 strf("MIGRATE 127.0.0.1 %d %s 0 30000", shards->servers[1]->port, key),
	                 "+OK"));
	return slot;
}

Test(cluster, of_three_shards_follows_a_migration_and_a_failover)
{
	const struct sharded shards = start_shards();
	struct cluster *a = join(shards.servers[2], 1), *b = join(shards.servers[0], 2);

	for (int i = 0; i < KEYS; i++)
		assert_ok(update(a, CLUSTER_ANNOUNCE, strf("key%d", i), "a"));
	wait_until(finds_all_in_three_round_trips(b));
	assert_equal(stats_of(b).shards, 3);

	unsigned slot = migrate_a_key(&shards);

	assert_equal(count_found(b), KEYS);
	for (int i = 1; i >= 0; i--)
		assert_that(says(shards.servers[i],
		                 strf("CLUSTER SETSLOT %u NODE %s", slot, shards.ids[1]), "+OK"));
	assert_equal(count_found(b), KEYS);
	wait_until(finds_all_in_three_round_trips(b));

	/* The server that dies is the one in a's URL. */
	wait_until(says(shards.servers[3], "DBSIZE", test_valkey_ask(shards.servers[2], "DBSIZE")));
	test_valkey_kill(shards.servers[2]);

	size_t left = count_found(a);

	assert_that(left > 0 && left < KEYS, "%zu", left);
	assert_that(cluster_is_up(a) && stats_of(a).shards_down == 1);
	assert_that(says(shards.servers[3], "CLUSTER FAILOVER TAKEOVER", "+OK"));
	wait_until(count_found(a) == KEYS && count_found(b) == KEYS && !stats_of(a).shards_down);

	uint64_t generation = cluster_generation(a);

	test_valkey_ask(shards.servers[1], "FLUSHALL");
	wait_until(cluster_generation(a) > generation);
	cluster_close(a);
	cluster_close(b);
}
