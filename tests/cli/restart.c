/* tierctl restart, and what the other commands do when a server is replaced under them. */
#include "tests/cli/helpers.h"

#include <signal.h>

static pid_t server_of(const struct test_mount *mount)
{
	return (pid_t)test_mount_counter(mount, "server_pid");
}

Test(restart, passes_options_on_and_reports_the_new_server)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	const char *folder = scratch_folder(ODD_NAME);
	pid_t first = server_of(mount);
	json_t *answer = json_parsed(succeeds(run_command(&(struct command){
	        .words = WORDS(built_program("tierctl"), "restart", mount->path, "--memory", "32M",
	                       "--json", "--access-log=caf\xe9"),
	        .folder = folder,
	})));

	assert_that(server_of(mount) != first);
	assert_equal(json_number_at(answer, "server_pid"), server_of(mount));
	assert_that(path_exists(strf("%s/caf\xe9", folder)));
	assert_contains(succeeds(run_tierctl("restart", mount->path)), "the server is now pid");
	assert_equal(test_mount_counter(mount, "memory_limit_bytes"), 32 * MIB);
	assert_contains(succeeds(run_tierctl("status", mount->path)),
	                strf("server    pid %d, 2 restarts", server_of(mount)));
}

Test(restart, tells_bad_usage_from_a_failure)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");

	assert_contains(one_complaint(run_tierctl("restart", mount->path, "--memroy=1G"), 2),
	                "did you mean --memory?");
	assert_contains(one_complaint(run_tierctl("restart", mount->path, "--disk-dir",
	                                          scratch_path("other")),
	                              2),
	                "--disk-dir");
	assert_contains(one_complaint(run_tierctl("restart", mount->path, "--access-log",
	                                          scratch_path("missing/log")),
	                              1),
	                "missing/log");
	assert_contains(one_complaint(run_tierctl("restart", scratch_root()), 1),
	                "is not in a tierfs mount");
	write_text(in_mount(mount, "file"), "still served");
}

Test(restart, doctor_and_unmount_outwait_a_hung_server)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct test_mount *other = mount_tierfs(.memory = "16M");

	assert_sys(kill(server_of(mount), SIGSTOP));
	assert_sys(kill(server_of(other), SIGSTOP));

	struct process *doctor = process_start(
	        &(struct command){.words = WORDS(built_program("tierctl"), "doctor", other->path)});

	succeeds(run_tierctl("unmount", mount->path));
	assert_equal(process_wait(mount->daemon).status, 0);
	succeeds(process_wait(doctor));
}

/* Starts a command that waits for an upload, and replaces the server under it in both ways. */
static struct test_mount *check_outlasts_two_servers(const char *command)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);
	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy);

	proxy_inject(proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
	write_text(in_mount(mount, "file"), "text");

	struct process *waiting = process_start(
	        &(struct command){.words = WORDS(built_program("tierctl"), command, "--json",
	                                         "--timeout=60", mount->path)});

	wait_until(test_mount_counter(mount, "upload_failures"));
	assert_sys(kill(server_of(mount), SIGKILL));
	wait_until(test_mount_counter(mount, "server_restarts") &&
	           test_mount_counter(mount, "upload_failures"));
	succeeds(run_tierctl("restart", mount->path));
	proxy_heal(proxy);
	succeeds(process_wait(waiting));
	assert_text(test_bucket_files(bucket), "file");
	return mount;
}

Test(restart, sync_goes_on_with_the_next_server)
{
	check_outlasts_two_servers("sync");
}

Test(restart, unmount_goes_on_with_the_next_server)
{
	assert_equal(process_wait(check_outlasts_two_servers("unmount")->daemon).status, 0);
}
