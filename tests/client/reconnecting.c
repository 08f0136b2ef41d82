/* Finding a daemon that has --socket: after a restart, from a container, and before it is up. */
#include "tests/client/helpers.h"
#include "tests/support/janitor.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/time.h>

#define SOCKET scratch_path("kv.sock")

static struct test_mount *mount_with_socket(void)
{
	return mount_tierfs(.options = WORDS("--socket", SOCKET));
}

static void outlast_restarts(struct test_mount *mount, struct tierfs *client)
{
	put_samples(client, "f", 2, MIB, 1);
	test_mount_stop(mount);
	assert_error(run_one(client, TIERFS_EXISTS, .key = "f0"), ENOTCONN);
	test_mount_start(mount);
	get_samples(client, "f", 2, MIB, 1);

	test_mount_kill(mount);
	assert_error(run_one(client, TIERFS_EXISTS, .key = "f0"), ENOTCONN);
	test_mount_start(mount);
	get_samples(client, "f", 2, MIB, 1);
}

Test(reconnecting, by_the_mountpoint)
{
	struct test_mount *mount = mount_with_socket();

	outlast_restarts(mount, connect_to(mount->path));
}

Test(reconnecting, by_a_directory)
{
	struct test_mount *mount = mount_with_socket();

	assert_sys(mkdir(in_mount(mount, "d"), 0755));
	outlast_restarts(mount, connect_to(in_mount(mount, "d")));
	assert_text(folder_names(in_mount(mount, "d")), "f0 f1");
}

Test(reconnecting, by_the_socket)
{
	struct test_mount *mount = mount_with_socket();
	struct tierfs *client = connect_to(SOCKET);

	assert_text(tierfs_path(client), mount->path);
	outlast_restarts(mount, client);
	assert_text(folder_names(mount->path), "f0 f1");
}

Test(reconnecting, to_a_daemon_with_another_ticket)
{
	struct test_mount *mount = mount_with_socket();
	struct tierfs *client = connect_to(mount->path);

	test_mount_stop(mount);
	mount->disk_dir = scratch_path("new-disk");
	test_mount_start(mount);
	put_samples(client, "f", 1, MIB, 1);
}

Test(reconnecting, never_leads_to_another_mount_that_took_the_socket)
{
	struct test_mount *mount = mount_with_socket();
	struct tierfs *client = connect_to(mount->path);

	test_mount_stop(mount);
	mount_tierfs(.disk_dir = mount->disk_dir, .options = WORDS("--socket", SOCKET));
	assert_error(run_one(client, TIERFS_EXISTS, .key = "f0"), ENOTCONN);
}

struct container {
	const char *mountpoint;
	int orders[2], answers[2];
};

/* Puts a file for each byte that it is sent. It never sees a mount that is made after its start. */
static int run_container(void *context)
{
	const struct container *container = context;
	struct tierfs *client;
	char key[2] = "";

	close(container->orders[1]);
	if (unshare(CLONE_NEWNS | CLONE_NEWNET) ||
	    mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	    tierfs_connect(container->mountpoint, NULL, &client))
		return 1;
	/*
	 * This process's copies of other tests' mounts would keep those alive after their unmount.
	 */
	unmount_all("/var/tmp/");
	while (read(container->orders[0], key, 1) == 1)
		if (run_one(client, TIERFS_PUT, .key = key, .data = key, .length = 1) ||
		    write(container->answers[1], key, 1) != 1)
			return 2;
	return 0;
}

static void have_put(const struct container *container, char key)
{
	assert_equal(write(container->orders[1], &key, 1), 1);
	assert_that(read(container->answers[0], &key, 1) == 1, "the container could not put %c",
	            key);
}

Test(reconnecting, from_a_container_without_mount_propagation)
{
	require_root();

	struct test_mount *mount = mount_with_socket();
	struct container container = {.mountpoint = mount->path};

	assert_sys(pipe2(container.orders, O_CLOEXEC));
	assert_sys(pipe2(container.answers, O_CLOEXEC));

	struct process *process = process_fork(run_container, &container, 0);

	close(container.answers[1]);
	have_put(&container, 'a');
	test_mount_stop(mount);
	test_mount_start(mount);
	have_put(&container, 'b');
	test_mount_kill(mount);
	test_mount_start(mount);
	have_put(&container, 'c');
	close(container.orders[1]);
	succeeds(process_wait(process));
	assert_text(folder_names(mount->path), "a b c");
}

static void do_nothing(int number)
{
	(void)number;
}

/* A handler without SA_RESTART runs every millisecond meanwhile, and must not fail any call. */
static int connect_and_use(void *path)
{
	static char bytes[4 * MIB];
	const struct tierfs_options options = {
	        .size = sizeof(options), .copy_threads = 1, .reconnect_ms = WAIT_MAX_MS};
	const struct itimerval often = {{.tv_usec = 1000}, {.tv_usec = 1000}};
	struct tierfs_item item = {.key = "f", .data = bytes, .length = sizeof(bytes)};
	struct tierfs *client;

	if (sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL) ||
	    setitimer(ITIMER_REAL, &often, NULL) || tierfs_connect(path, &options, &client))
		return 1;
	for (int round = 0; round < 10; round++)
		if (run_item(client, TIERFS_PUT, &item) || run_item(client, TIERFS_FLUSH, &item) ||
		    run_item(client, TIERFS_GET, &item))
			return 2;
	tierfs_disconnect(client);
	return 0;
}

static void connect_before_the_start(struct test_mount *mount)
{
	const char *paths[] = {mount->path, in_mount(mount, "d"), SOCKET};
	struct process *programs[COUNT_OF(paths)];
	struct tierfs *impatient;

	for (size_t i = 0; i < COUNT_OF(paths); i++) {
		assert_that(tierfs_connect(paths[i], NULL, &impatient) < 0);
		programs[i] = process_fork(connect_and_use, (void *)paths[i], 0);
	}
	let_pass(200 * MILLISECOND);
	test_mount_start(mount);
	for (size_t i = 0; i < COUNT_OF(paths); i++)
		succeeds(process_wait(programs[i]));
}

Test(connecting, waits_for_a_daemon_that_is_down)
{
	struct test_mount *mount = mount_with_socket();

	assert_sys(mkdir(in_mount(mount, "d"), 0755));
	test_mount_stop(mount);
	connect_before_the_start(mount);
	test_mount_kill(mount);
	connect_before_the_start(mount);
}

Test(connecting, does_not_wait_for_a_directory_that_a_live_mount_lacks)
{
	const struct tierfs_options options = {.size = sizeof(options),
	                                       .reconnect_ms = TIERFS_FOREVER};
	struct tierfs *client;

	assert_error(tierfs_connect(in_mount(mount_tierfs(), "no/such"), &options, &client),
	             ENOENT);
}
