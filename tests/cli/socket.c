/* The control socket: who may do what, and what a broken client can cost. */
#include "fs/socket/control.h"
#include "tests/cli/helpers.h"
#include "util/message.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define OTHER_USER 12345
#define OTHER_GROUP 23456

static struct location *location_of(const char *path)
{
	struct location *location = test_alloc(sizeof(*location));

	assert_ok(locate_path(path, location, NULL));
	return location;
}

/* Sends a hand-written request. Returns the daemon's final answer, or "hung up". */
static const char *answer_to(const struct location *location, const char *line)
{
	struct message_reader *reader = test_alloc(sizeof(*reader));
	json_t *message = NULL;

	assert_ok(locate_connect(location, PROTOCOL_CONTROL, &reader->fd, NULL));

	bool answered = send(reader->fd, line, strlen(line), MSG_NOSIGNAL) > 0 &&
	                message_receive(reader, clock_now() + WAIT_MAX, &message) == 0;
	const char *error = strf("%s", message_get_text(json_object_get(message, "done"), "error"));

	json_decref(message);
	close(reader->fd);
	return answered ? error : "hung up";
}

/* The kernel lists the listening socket and each accepted one under its name. */
static size_t sockets_of(const struct test_mount *mount)
{
	return count_lines(succeeds(run_program(
	        "grep", "-aF", location_of(mount->path)->abstract_name, "/proc/net/unix")));
}

Test(socket, malformed_requests_are_refused_and_harm_nothing)
{
	static const char *const cases[][2] = {
	        {"not json\n", "cannot read the request"},
	        {"[1]\n", "cannot read the request"},
	        {"{\"version\":2,\"command\":\"status\"}\n", "use the tierctl of"},
	        {"{\"version\":1,\"command\":\"format\"}\n", "use the tierctl of"},
	        {"{\"version\":1,\"command\":\"gc\"}\n", "missing"},
	        {"{\"version\":1,\"command\":\"gc\",\"max_size\":0,\"dry_run\":1}\n", "malformed"},
	        {"{\"version\":1,\"command\":\"stat\",\"path\":\"a%00b\"}\n", "malformed"},
	        {"{\"version\":1,\"command\":\"stat\",\"path\":\"../etc\"}\n", "Invalid argument"},
	};
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	const struct location *location = location_of(mount->path);

	for (size_t i = 0; i < COUNT_OF(cases); i++)
		assert_contains(answer_to(location, cases[i][0]), cases[i][1]);
	assert_contains(answer_to(location, strf("%*s", (int)MESSAGE_MAX, "")), "too long");
	assert_text(answer_to(location, "{\"version\":1,\"command\":\"status\",\"new\":1}\n"), "");
	test_mount_stop(mount);
}

Test(socket, its_public_name_is_not_enough_without_the_mount)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct location *location = location_of(mount->path);

	location->ticket[0] ^= 1;
	assert_text(answer_to(location, "{\"version\":1,\"command\":\"status\"}\n"), "hung up");
}

Test(socket, a_client_checks_who_answers)
{
	struct location *location = location_of(mount_tierfs(.memory = "16M")->path);
	int fd;

	location->daemon_uid = OTHER_USER;
	assert_error(locate_connect(location, PROTOCOL_CONTROL, &fd, NULL), EPERM);
}

Test(socket, another_user_is_refused_what_the_modes_refuse)
{
	require_root();

	struct test_mount *mount = mount_tierfs(.bucket = test_bucket_create());
	const char *hidden = in_mount(mount, "hidden"), *shown = in_mount(mount, "shown");

	assert_sys(mkdir(hidden, 0700));
	write_text(in_mount(mount, "hidden/plans"), "secret");
	write_text(shown, "public");
	assert_sys(chmod(shown, 0644));
	succeeds(run_tierctl("warm", "--pin", shown));
	succeeds(tierctl_as(NOBODY, "stat", shown));

	const char *const cases[][3] = {
	        {"stat", hidden},
	        {"warm", hidden},
	        {"check", hidden},
	        {"set", hidden},
	        {"set", mount->path, "class=cache"},
	        {"unpin", shown},
	        {"evict", mount->path, "--to=remote"},
	        {"gc", mount->path, "--max-size=0"},
	        {"unmount", mount->path},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		struct outcome outcome = tierctl_as(NOBODY, cases[i][0], cases[i][1], cases[i][2]);

		assert_that(outcome.status == 1, "%s %s: %d", cases[i][0], cases[i][1],
		            outcome.status);
		assert_that(!strstr(outcome.out, "plans") && !strstr(outcome.err, "plans"));
	}
	assert_equal(test_mount_stat(mount, shown, "pinned"), true);
	assert_that(test_mount_stat(mount, hidden, "memory_bytes"));
	assert_text(json_text_at(tierctl_json("set", mount->path), "class"), "keep");
	assert_contains(succeeds(tierctl_as(NOBODY, "doctor", mount->path)), "skipped  bucket");
}

Test(socket, supplementary_groups_count)
{
	require_root();

	struct test_mount *mount = mount_tierfs(.memory = "16M");
	const char *team = in_mount(mount, "team"), *program = scratch_path("tierctl");

	assert_sys(mkdir(team, 0));
	assert_sys(chown(team, 0, OTHER_GROUP));
	assert_sys(chmod(team, 0770));
	succeeds(run_program("install", built_program("tierctl"), program));
	fails(tierctl_as(OTHER_USER, "set", team, "class=local"));
	succeeds(run_program("setpriv", strf("--reuid=%d", OTHER_USER),
	                     strf("--regid=%d", OTHER_USER), strf("--groups=1,%d", OTHER_GROUP),
	                     program, "set", team, "class=local"));
}

Test(socket, secrets_and_other_users_names_are_shown_nowhere)
{
	struct test_bucket nowhere = {.url = "s3://bucket/kv"};
	const char *access_log = scratch_path("access");

	require_root();

	struct test_mount *mount =
	        mount_tierfs(.bucket = &nowhere, .proxy = proxy_start(0),
	                     .environment = WORDS("AWS_SESSION_TOKEN=" TEST_SECRET_KEY),
	                     .options = WORDS("--log-level=debug", "--access-log", access_log));
	const char *const outputs[] = {
	        succeeds(run_tierctl("status", "--json", mount->path)),
	        run_tierctl("doctor", mount->path).out,
	        succeeds(run_program("sed", "s/\\x0/ /g",
	                             strf("/proc/%d/cmdline", mount->daemon->pid))),
	        test_mount_log(mount),
	};
	json_t *theirs = json_parsed(succeeds(tierctl_as(NOBODY, "status", "--json", mount->path)));
	struct stat log;

	for (size_t i = 0; i < COUNT_OF(outputs); i++)
		assert_that(outputs[i][0] && !strstr(outputs[i], TEST_SECRET_KEY), "%s",
		            outputs[i]);
	assert_that(json_is_string(json_find(json_parsed(outputs[0]), "last_error.message")));
	assert_that(json_is_null(json_find(theirs, "last_error.message")));
	assert_sys(stat(access_log, &log));
	assert_equal(log.st_mode & 077, 0);
}

/* Opens one connection more than a user may have, and keeps those that it gets. */
static int crowd(void *context)
{
	struct pollfd sockets[CONTROL_MAX_PER_USER + 1] = {0};
	int closed = 0;

	for (size_t i = 0; i < COUNT_OF(sockets); i++) {
		sockets[i].fd = -1;
		closed += locate_connect(context, PROTOCOL_CONTROL, &sockets[i].fd, NULL) ? 1 : 0;
	}
	if (closed + poll(sockets, COUNT_OF(sockets), closed ? 0 : -1) != 1)
		return 1;
	return pause();
}

Test(socket, one_user_cannot_crowd_out_the_others)
{
	require_root();

	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct process *greedy = process_fork(crowd, location_of(mount->path), NOBODY);

	wait_until(strstr(test_mount_log(mount), "too many are open"));
	succeeds(tierctl_as(OTHER_USER, "status", mount->path));
	assert_that(process_running(greedy));
	test_mount_stop(mount);
}

Test(socket, a_hang_up_or_a_stop_ends_the_command)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);
	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy,
	                                        .options = WORDS("--drain-timeout=0"));
	struct message_reader *readers = test_alloc(2 * sizeof(*readers));
	json_t *message;

	proxy_inject(proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
	write_text(in_mount(mount, "file"), "text");
	for (size_t i = 0; i < 2; i++) {
		assert_ok(locate_connect(location_of(mount->path), PROTOCOL_CONTROL, &readers[i].fd,
		                         NULL));
		assert_ok(message_send(readers[i].fd,
		                       json_pack("{si ss}", "version", 1, "command", "sync")));
		assert_ok(message_receive(&readers[i], clock_now() + WAIT_MAX, &message));
		assert_that(json_object_get(message, "progress"));
		json_decref(message);
	}
	close(readers[0].fd);
	wait_until(sockets_of(mount) == 2);
	test_mount_stop(mount);
}

Test(socket, a_path_reaches_it_from_another_network_namespace)
{
	const char *path = scratch_path("control");

	require_root();

	struct test_mount *mount = mount_tierfs(.memory = "16M");
	const struct command from_afar = {
	        .words =
	                WORDS("unshare", "--net", built_program("tierctl"), "status", mount->path)};

	assert_contains(fails(run_command(&from_afar)), "--socket");
	test_mount_stop(mount);
	mount->config.options = WORDS("--socket", path);
	test_mount_kill(test_mount_start(mount));
	test_mount_start(mount);
	succeeds(run_command(&from_afar));
	test_mount_stop(mount);
	assert_that(!path_exists(path));
}
