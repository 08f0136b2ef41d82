/* The daemon from its start to its end, and every way of failing to start. */
#include "tests/cli/helpers.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define SMALL "--memory=16M", "--disk-size=64M"

/* Starts the daemon in the background, as users do. */
#define start_at(point, ...) \
	run_tierfs(point, SMALL, strf("-odisk-dir=%s", scratch_path("disk")), __VA_ARGS__)

static pid_t adopt_daemon(const char *point)
{
	pid_t pid = (pid_t)json_number_at(tierctl_json("status", point), "pid");

	process_adopt(pid);
	return pid;
}

static const char *refusal(const char *point, struct outcome outcome)
{
	assert_that(!is_mounted(point) && !is_mounted(scratch_path("disk/memory")));
	return one_complaint(outcome, 1);
}

Test(startup, bad_usage_is_one_line_and_status_2)
{
	assert_contains(one_complaint(run_program(built_program("tierfs")), 2), "no mountpoint");
	assert_contains(one_complaint(run_tierfs("/mnt", "--memroy=1G"), 2), "--memory?");
	assert_contains(one_complaint(run_tierfs("/mnt", "--memory", ODD_NAME), 2),
	                ODD_NAME_ESCAPED);
	assert_contains(one_complaint(run_tierfs("/mnt", "--config", scratch_path("none")), 2),
	                scratch_path("none"));
}

Test(startup, a_bad_path_is_one_line_with_the_fix)
{
	const char *point = scratch_folder("mnt"), *file = scratch_path("file");
	const char *const cases[][3] = {
	        {"--disk-dir", file, "--disk-dir"},
	        {"--disk-dir", strf("%s/state", point), "outside"},
	        {"--extra-disk", file, "--extra-disk"},
	        {"--extra-disk", strf("%s/drive", point), "outside"},
	        {"--extra-disk", scratch_path("link"), "the same folder"},
	        {"--extra-disk", scratch_path("disk/drive"), "inside the other"},
	        {"--remote", strf("file://%s", scratch_root()), "a folder of its own"},
	        {"--remote", strf("file://localhost%s", scratch_root()), "a folder of its own"},
	        {"--remote", strf("FILE://%s", point), "outside"},
	        {"--remote", "ftp://host", "s3://bucket/prefix"},
	        {"--memory-dir", scratch_root(), "tmpfs"},
	        {"--log-file", scratch_path("no/log"), "another --log-file"},
	        {"--access-log", scratch_path("no/log"), "another --access-log"},
	        {"--socket", file, "another --socket"},
	        {"--metrics", "host:port", "write it like"},
	        {"--set", "dir class=kv", "keep, cache or local"},
	};

	require_fuse();
	write_text(file, "precious");
	assert_sys(symlink(scratch_folder("disk"), scratch_path("link")));
	assert_contains(refusal(point, start_at(scratch_path("absent"), "-f")), "mkdir");
	assert_contains(refusal(point, start_at(file, "-f")), "choose a folder");
	for (size_t i = 0; i < COUNT_OF(cases); i++)
		assert_contains(refusal(point, start_at(point, cases[i][0], cases[i][1])),
		                cases[i][2]);
	assert_text(read_text(file), "precious");
}

Test(startup, a_repeated_disk_dir_is_told_of_extra_disk)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--disk-dir", scratch_path("last")));

	assert_contains(test_mount_log(mount), "--extra-disk");
	assert_that(path_exists(scratch_path("last/catalog.db")));
}

Test(startup, a_machine_without_fuse_is_told_how_to_get_it)
{
	const char *point = scratch_folder("mnt");

	require_root();
	require_fuse();

	struct outcome outcome = run_program(
	        "unshare", "--mount", "sh", "-c", "mount -t tmpfs none /dev && exec \"$@\"", "sh",
	        built_program("tierfs"), point, SMALL, "--disk-dir", scratch_path("disk"));

	assert_contains(refusal(point, outcome), "--device /dev/fuse");
}

Test(startup, a_wrong_bucket_or_wrong_keys_stop_it)
{
	struct test_bucket *bucket = test_bucket_create();
	const char *point = scratch_folder("mnt");

	require_fuse();
	assert_contains(refusal(point, start_at(point, "--remote=s3://no-such-bucket", "--endpoint",
	                                        bucket->endpoint)),
	                "no-such-bucket");
	if (strcmp(bucket->server, "moto") == 0) /* it checks no signature */
		return;

	const char *said = test_mount_refused(test_mount_create(&(struct test_mount_config){
	        .bucket = bucket, .environment = WORDS("AWS_SECRET_ACCESS_KEY=hunter2")}));

	assert_equal(count_lines(said), 1);
	assert_that(strstr(said, "AWS_SECRET_ACCESS_KEY") && !strstr(said, "hunter2"), "%s", said);
}

Test(startup, a_remote_that_is_down_only_warns)
{
	struct test_bucket nowhere = {.url = "s3://bucket/kv"};
	struct test_mount *mount = mount_tierfs(.bucket = &nowhere, .proxy = proxy_start(0));

	assert_contains(test_mount_log(mount), "the remote does not answer");
}

Test(startup, in_the_background_it_returns_once_the_mount_answers)
{
	const char *point = scratch_folder("a mount,point"), *log = scratch_path("log");

	require_fuse();
	succeeds(start_at(point, "--log-file", log));
	assert_that(is_mounted(point));

	pid_t first = adopt_daemon(point);

	write_text(strf("%s/file", point), "kept");
	assert_contains(read_text(log), "passthrough: o");
	assert_contains(read_text(log), "io_uring: o");
	assert_equal(getsid(first), first);
	assert_contains(one_complaint(start_at(point, "--log-file", log), 1),
	                "already a tierfs mount");

	assert_sys(kill(first, SIGKILL));
	wait_until(strstr(run_tierctl("status", point).err, "run tierfs on it again"));
	succeeds(start_at(strf("%s/", point), "--log-file", log));
	assert_that(adopt_daemon(point) != first);
	assert_text(read_text(strf("%s/file", point)), "kept");
	succeeds(run_tierctl("unmount", point));
	assert_that(!is_mounted(point) && !is_mounted(scratch_path("disk/memory")));
}

/* Some supervisors ignore SIGCHLD, and their children inherit that. */
#define run_ignoring_sigchld(program, ...) \
	run_program("env", "--ignore-signal=CHLD", built_program(program), __VA_ARGS__)

Test(startup, a_dead_mount_is_cleared_though_sigchld_is_ignored)
{
	require_root();

	struct test_mount *mount = mount_tierfs(.memory = "16M");

	test_mount_kill(mount);
	succeeds(run_ignoring_sigchld("tierfs", mount->path, SMALL, "--disk-dir", mount->disk_dir,
	                              "--log-file", scratch_path("log")));
	assert_sys(kill(adopt_daemon(mount->path), SIGKILL));
	wait_until(strstr(run_tierctl("status", mount->path).err, "run tierfs on it again"));
	succeeds(run_ignoring_sigchld("tierctl", "unmount", mount->path));
	assert_that(!is_mounted(mount->path));
}

Test(startup, a_user_needs_no_option_but_the_mountpoint)
{
	allow_user_mounts();

	const char *home = scratch_folder("home"), *point = scratch_folder("home/kv");

	assert_sys(chown(home, NOBODY, NOBODY));
	assert_sys(chown(point, NOBODY, NOBODY));
	succeeds(run_command(&(struct command){
	        .words = WORDS(built_program("tierfs"), "kv"),
	        .environment = WORDS(strf("HOME=%s", home), "XDG_STATE_HOME", "TIERFS_MEMORY=16M"),
	        .folder = home,
	        .user = NOBODY,
	}));

	json_t *status = json_parsed(succeeds(tierctl_as(NOBODY, "status", "--json", point)));

	process_adopt((pid_t)json_number_at(status, "pid"));
	assert_contains(json_text_at(status, "disk_dir"),
	                strf("%s/.local/state/tierfs/var-tmp-", home));
	succeeds(tierctl_as(NOBODY, "unmount", point));
	assert_that(!is_mounted(point) && !path_exists(json_text_at(status, "memory_dir")));
}

Test(startup, mount_passes_its_standard_options)
{
	const char *point = scratch_folder("mnt");
	const char *options =
	        strf("ro,nosuid,noatime,_netdev,nofail,x-systemd.automount,memory=16M,"
	             "disk_size=64M,disk_dir=%s",
	             scratch_path("disk"));

	require_root();
	require_fuse();
	/* mount.fuse3 runs the program that the source names, as it would `tierfs` from PATH. */
	succeeds(run_program("mount", "-t", "fuse", strf("%s#none", built_program("tierfs")), point,
	                     "-o", options));
	adopt_daemon(point);
	assert_text(succeeds(run_program("findmnt", "-no", "FSTYPE", point)), "fuse.tierfs\n");
	assert_contains(succeeds(run_program("findmnt", "-no", "OPTIONS", point)),
	                "ro,nosuid,noatime");
	assert_contains(fails(run_tierctl("set", point, "class=cache")), "-o ro");
	succeeds(run_tierctl("unmount", point));
}

Test(startup, it_can_follow_a_daemon_that_is_still_draining)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);

	require_root();

	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy,
	                                        .options = WORDS("--drain-timeout=1"));
	struct process *first = mount->daemon;

	proxy_inject(proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
	write_text(in_mount(mount, "file"), "waiting");
	wait_until(umount(mount->path) == 0);
	test_mount_start(mount);
	assert_equal(process_wait(first).status, 0);
	assert_text(read_text(in_mount(mount, "file")), "waiting");
}

static const char *next_notice(int fd)
{
	char *notice = test_alloc(128);

	wait_until(recv(fd, notice, 127, MSG_DONTWAIT) > 0);
	return notice;
}

Test(startup, systemd_is_notified_of_the_start_and_the_stop)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int fd = assert_sys(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", scratch_path("notify"));
	assert_sys(bind(fd, (struct sockaddr *)&address, sizeof(address)));

	struct test_mount *mount =
	        mount_tierfs(.environment = WORDS(strf("NOTIFY_SOCKET=%s", address.sun_path)));

	assert_text(next_notice(fd), strf("READY=1\nMAINPID=%d", mount->daemon->pid));
	process_signal(mount->daemon, SIGIO);
	process_signal(mount->daemon, SIGPIPE);
	process_signal(mount->daemon, SIGINT);
	assert_text(next_notice(fd), "STOPPING=1");
	assert_equal(process_wait(mount->daemon).status, 0);
	assert_that(!is_mounted(mount->path));
}

/* A daemon killed while it waits for its own reply can neither exit nor release /dev/fuse. */
Test(startup, the_daemon_never_calls_its_own_mount)
{
	const char *log = scratch_path("access");
	struct test_mount *mount = mount_tierfs(.options = WORDS("--access-log", log));
	const char *itself = strf("\"thread\":%d}", test_mount_server(mount));

	test_mount_sync(mount);
	test_mount_stop(mount);
	assert_contains(read_text(log), "\"thread\":");
	assert_that(!strstr(read_text(log), itself), "%s", read_text(log));
}

Test(startup, waits_for_the_socket_and_the_port_of_a_daemon_that_was_just_unmounted)
{
	require_root();

	const char *metrics = strf("--metrics=%d", free_port());
	struct test_mount *old =
	        mount_tierfs(.options = WORDS("--socket", scratch_path("kv.sock"), metrics));

	test_mount_freeze(old);
	assert_sys(umount2(old->path, MNT_DETACH));

	struct process *next = process_start(&(struct command){
	        .words = WORDS(built_program("tierfs"), "-f", old->path, SMALL, "--disk-dir",
	                       old->disk_dir, "--socket", scratch_path("kv.sock"), metrics)});

	wait_until(!process_running(next) || strstr(read_text(next->err_path), "waiting for"));
	test_mount_thaw(old);
	assert_that(process_running(next), "%s", read_text(next->err_path));
	succeeds(process_wait(old->daemon));
	wait_until(is_mounted(old->path));
	succeeds(run_tierctl("unmount", old->path));
	succeeds(process_wait(next));
}
