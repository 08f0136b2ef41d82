/* What an operator sees of a fleet: its options, tierctl peers, status and doctor. */
#include "tests/cli/helpers.h"

#include <signal.h>

#define PASSWORD "hunter2"
#define PATIENT "--cluster-timeout", "30s", "--peer-timeout", "30s"

static bool has_joined(const struct test_mount *mount)
{
	return test_mount_counter(mount, "cluster.joined");
}

static struct test_mount *joined(struct test_mount *mount)
{
	wait_until(has_joined(mount));
	return mount;
}

static const char *in_status(const struct test_mount *mount, const char *name)
{
	return json_text_at(tierctl_json("status", mount->path), name);
}

/* One member as `mount` lists it, or NULL. */
static json_t *listed(const struct test_mount *mount, const char *id)
{
	json_t *members = json_find(tierctl_json("peers", mount->path), "members");

	for (size_t i = 0; i < json_array_size(members); i++)
		if (strcmp(json_text_at(json_array_get(members, i), "id"), id) == 0)
			return json_array_get(members, i);
	return NULL;
}

static bool is_listed_as(const struct test_mount *mount, const char *id, const char *health)
{
	json_t *member = listed(mount, id);

	return member && strcmp(json_text_at(member, "health"), health) == 0;
}

Test(cluster, members_are_listed_with_their_use_and_health)
{
	const char *url = test_valkey_start(NULL)->url;
	const char *nowhere = strf("127.0.0.1:%d", refusing_port());
	struct test_mount *a = joined(
	        mount_tierfs(.options = WORDS("--cluster", url, "--peer-listen", "0", PATIENT)));
	struct test_mount *reader =
	        joined(mount_tierfs(.options = WORDS("--cluster", url, "--metrics", "0", PATIENT)));
	struct test_mount *hidden =
	        joined(mount_tierfs(.options = WORDS("--cluster", url, "--peer-listen", "0",
	                                             "--peer-advertise", nowhere)));
	const char *id = in_status(a, "cluster.member"),
	           *hidden_id = in_status(hidden, "cluster.member");

	write_text(in_mount(a, "file"), "some bytes");
	wait_until(is_listed_as(reader, id, "ok") &&
	           json_number_at(listed(reader, id), "memory_used_bytes"));
	assert_equal(json_number_at(listed(reader, id), "memory_limit_bytes"), 64 * MIB);
	assert_contains(json_text_at(listed(reader, id), "name"), a->path);
	wait_until(is_listed_as(a, in_status(reader, "cluster.member"), "reader"));
	wait_until(is_listed_as(a, hidden_id, "unreachable"));

	const char *table = succeeds(run_tierctl("peers", a->path));

	assert_that(widest_line(table) < 80, "%s", table);
	assert_contains(table, "--peer-advertise");
	assert_contains(succeeds(run_tierctl("status", a->path)),
	                strf("%s, serving at 127.0.0.1:", url));
	assert_contains(
	        succeeds(run_program("curl", "-sSf",
	                             strf("http://%s/metrics", in_status(reader, "metrics")))),
	        "\ntierfs_cluster_joined 1\n");

	json_t *report = json_parsed(run_tierctl("doctor", "--json", reader->path).out);

	assert_contains(verdict_on(report, "cluster"), "ok: ");
	assert_contains(verdict_on(report, "peers"), "warning: 1 of 2 cannot be read from");
	report = json_parsed(run_tierctl("doctor", "--json", hidden->path).out);
	assert_contains(verdict_on(report, "peer_address"),
	                strf("failed: %s: no connection", nowhere));
	test_mount_stop(hidden);
	wait_until(!listed(a, hidden_id));
}

Test(cluster, hits_show_in_the_status_and_the_access_log)
{
	const char *url = test_valkey_start(NULL)->url, *log = scratch_path("access.log");
	struct test_mount *a =
	        joined(mount_tierfs(.options = WORDS("--cluster", url, "--peer-listen", "0",
	                                             "--class", "cache", PATIENT)));
	struct test_mount *b =
	        joined(mount_tierfs(.options = WORDS("--cluster", url, "--access-log", log,
	                                             "--class", "cache", PATIENT)));

	write_text(in_mount(a, "block"), "shared");
	wait_until(path_exists(in_mount(b, "block")));
	assert_text(read_text(in_mount(b, "block")), "shared");
	wait_until(strstr(read_text(log), "\"tier\":\"peer\""));
	assert_contains(succeeds(run_tierctl("status", b->path)),
	                "peers     6 B received, 0 B sent");
	assert_text(read_text(in_mount(b, "block")), "shared");
	wait_until(strstr(read_text(log), "\"tier\":\"memory\""));
}

Test(cluster, of_a_thousand_members_is_listed_whole_and_as_text)
{
	struct test_valkey *valkey = test_valkey_start(NULL);
	struct test_mount *mount =
	        joined(mount_tierfs(.options = WORDS("--cluster", valkey->url, PATIENT)));

	assert_text(
	        test_valkey_ask(
	                valkey,
	                "EVAL \"local set = redis.call('KEYS', '*members')[1] for id = 1, 1000 do "
	                "redis.call('ZADD', set, 'inf', struct.pack('<I8', id)) "
	                "redis.call('SET', set:sub(1, -8) .. string.format('m:%016x', id), "
	                "cjson.encode({name = string.rep(string.char(27), 300)})) end return 1\" "
	                "0"),
	        ":1\r\n");
	assert_equal(json_array_size(json_find(tierctl_json("peers", mount->path), "members")),
	             1001);
	assert_that(!strchr(succeeds(run_tierctl("peers", mount->path)), '\033'));
}

Test(cluster, that_is_down_stops_no_start_but_a_wrong_setting_does)
{
	struct test_valkey *valkey = test_valkey_start(WORDS("--requirepass", "right"));
	const char *host = strf("127.0.0.1:%d", valkey->port),
	           *url = strf("redis://:right@%s", host);
	struct test_mount *mount = test_mount_create(&(struct test_mount_config){0});
	const struct {
		const char *const *options, *says;
	} cases[] = {
	        {WORDS("--cluster", host), "redis://"},
	        {WORDS("--cluster", strf("redis://:" PASSWORD "@%s", host)),
	         "refuses the user or the password"},
	        {WORDS("--cluster-password", PASSWORD), "--cluster-password-file"},
	        {WORDS("--cluster", url, "--peer-listen", host), "already in use"},
	        {WORDS("--cluster", url, "--peer-tls", scratch_path("missing")), "--peer-tls"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		mount->config.options = cases[i].options;

		const char *said = test_mount_refused(mount);

		assert_contains(said, cases[i].says);
		assert_that(!strstr(said, PASSWORD), "%s", said);
	}
	test_valkey_kill(valkey);
	mount->config.options = WORDS("--cluster", url);
	test_mount_start(mount);
	write_text(in_mount(mount, "file"), "served");
	assert_that(!has_joined(mount));
	wait_until(strstr(succeeds(run_tierctl("status", mount->path)), "FAILING"));
	assert_contains(one_complaint(run_tierctl("peers", mount->path), 1), host);
	test_valkey_restart(valkey);
	joined(mount);
}

static const char *command_line(pid_t pid)
{
	return succeeds(run_program("sed", "s/\\x0/ /g", strf("/proc/%d/cmdline", pid)));
}

Test(cluster, keeps_its_password_hidden_and_its_port_across_servers)
{
	struct test_valkey *valkey = test_valkey_start(WORDS("--requirepass", PASSWORD));
	const char *url = strf("valkey://:" PASSWORD "@127.0.0.1:%d", valkey->port);
	struct test_mount *a =
	        joined(mount_tierfs(.options = WORDS("--cluster", url, "--peer-listen",
	                                             "127.0.0.1:0", "--log-level", "debug")));
	struct test_mount *b = mount_tierfs(.memory = "16M");
	const char *id = in_status(a, "cluster.member"), *address = in_status(a, "cluster.address");

	assert_contains(one_complaint(run_tierctl("peers", b->path), 1), "is in no cluster");
	succeeds(run_tierctl("restart", b->path, "--cluster", url, PATIENT));
	joined(b);
	test_mount_crash_server(a, SIGKILL);
	assert_text(in_status(joined(a), "cluster.address"), address);
	succeeds(run_tierctl("restart", a->path, "--memory", "32M"));
	assert_text(in_status(joined(a), "cluster.address"), address);
	assert_contains(one_complaint(run_tierctl("restart", a->path, "--cluster", valkey->url), 1),
	                "needs a password");

	const char *shown =
	        strf("%s%s%s%s%s%s", command_line(a->daemon->pid),
	             command_line(test_mount_server(a)), test_mount_log(a), test_mount_log(b),
	             succeeds(run_tierctl("status", "--json", a->path)),
	             run_tierctl("doctor", a->path).out);

	assert_contains(shown, "--cluster valkey://*");
	assert_that(!strstr(shown, PASSWORD), "%s", shown);

	struct process *successor = process_start(&(struct command){
	        .words = WORDS(built_program("tierfs"), "-f", "--take-over", "--disk-dir",
	                       a->disk_dir, "--memory", "32M", "--disk-size", "256M", "--cluster",
	                       url, "--peer-listen", address, a->path)});

	succeeds(process_wait(a->daemon));
	a->daemon = successor;
	assert_text(in_status(joined(a), "cluster.address"), address);
	wait_until(is_listed_as(b, id, "ok"));
	succeeds(run_tierctl("restart", a->path, "--cluster", "none"));
	assert_that(json_is_null(json_object_get(tierctl_json("status", a->path), "cluster")));
	test_mount_stop(a);
}
