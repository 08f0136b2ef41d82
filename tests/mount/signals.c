/* Signals to a program that waits in the mount: only one that kills it may end the wait. */
#include "tests/mount/helpers.h"

#include <signal.h>
#include <stdalign.h>
#include <sys/resource.h>

#define SMALL_SIZE (64 * KIB)
/* A file of this size opens at once, and each read fetches its own part. */
#define LARGE_SIZE (65 * MIB)
/* How long a test gives the daemon to end a wait by mistake. */
#define TIME_TO_ERR (2 * SECOND)

/* A child process that makes one call on a file that the bucket does not deliver. */
struct program {
	int (*call)(const char *path); /* returns 0 or an errno */
	const char *path;
	int handler_flags;
};

static int open_and_verify(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	return fd < 0 ? errno : -sample_verify_at(fd, 1, 0, SMALL_SIZE);
}

static int read_with(const char *path, int flags)
{
	static alignas(SMALL_SIZE) char bytes[SMALL_SIZE];
	int fd = open(path, O_RDONLY | O_CLOEXEC | flags);

	if (fd < 0 || pread(fd, bytes, sizeof(bytes), 32 * MIB) < 0)
		return errno;
	return sample_matches(1, 32 * MIB, bytes, sizeof(bytes)) ? 0 : EILSEQ;
}

static int read_buffered(const char *path)
{
	return read_with(path, 0);
}

static int read_direct(const char *path)
{
	return read_with(path, O_DIRECT);
}

/* Another program does this, because ThreadSanitizer forbids new threads in a forked child. */
static int open_in_a_second_thread(const char *path)
{
	execlp("python3", "python3", "-c",
	       "import signal, sys, threading\n"
	       "signal.signal(signal.SIGUSR1, lambda *_: None)\n"
	       "signal.signal(signal.SIGINT, signal.SIG_DFL)\n"
	       "threading.Thread(target=open, args=sys.argv[1:]).start()\n",
	       path, NULL);
	return errno;
}

static int overwrite(const char *path)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);

	return fd < 0 || pwrite(fd, "x", 1, 1) != 1 || fsync(fd) || close(fd) ? errno : 0;
}

static int create_and_fsync(const char *path)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);

	return fd < 0 || write(fd, "x", 1) != 1 || fsync(fd) || close(fd) ? errno : 0;
}

static void do_nothing(int number)
{
	(void)number;
}

/* The program handles SIGUSR1, ignores SIGUSR2, blocks SIGHUP, and dumps no core. */
static int run_program_body(void *context)
{
	const struct program *program = context;
	struct sigaction handler = {.sa_handler = do_nothing, .sa_flags = program->handler_flags};
	sigset_t blocked;

	sigemptyset(&blocked);
	sigaddset(&blocked, SIGHUP);
	if (sigaction(SIGUSR1, &handler, NULL) || signal(SIGUSR2, SIG_IGN) == SIG_ERR ||
	    signal(SIGINT, SIG_DFL) == SIG_ERR || signal(SIGQUIT, SIG_DFL) == SIG_ERR ||
	    signal(SIGTERM, SIG_DFL) == SIG_ERR || sigprocmask(SIG_SETMASK, &blocked, NULL) ||
	    setrlimit(RLIMIT_CORE, &(struct rlimit){0}))
		return EINVAL;
	return program->call(program->path);
}

/* Returns once the program waits for the bucket, which it does until proxy_heal(). */
#define start_waiting(mount, name, ...) \
	start_on(mount, name, &(struct program){.call = __VA_ARGS__})

static struct process *start_on(struct test_mount *mount, const char *name, struct program *program)
{
	int hold = proxy_inject(mount->config.proxy, .kind = FAULT_HOLD, .methods = "GET PUT",
	                        .target = strf(KEY("%s"), name));

	program->path = in_mount(mount, "%s", name);

	struct process *process = process_fork(run_program_body, program, 0);

	wait_until(proxy_hits(mount->config.proxy, hold));
	return process;
}

/* The bucket has "large", and the small files "a" to "h". */
static struct test_mount *mount_cold_files(const char *const *options)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_sample(bucket, "large", 1, LARGE_SIZE);
	for (int name = 'a'; name <= 'h'; name++)
		test_bucket_put_sample(bucket, strf("%c", name), 1, SMALL_SIZE);
	return mount_bucket(.bucket = bucket, .options = options);
}

static void send_harmless_signals(struct process *process)
{
	static const int numbers[] = {SIGUSR1, SIGUSR2, SIGHUP, SIGWINCH, SIGSTOP, SIGCONT};

	for (size_t i = 0; i < COUNT_OF(numbers); i++)
		process_signal(process, numbers[i]);
}

static void assert_killed_by(struct process *process, int number)
{
	process_signal(process, number);
	wait_within(8 * SECOND, !process_running(process));
	assert_equal(process_wait(process).status, 128 + number);
}

static void outlast_harmless_signals(struct test_mount *mount)
{
	assert_sys(mkdir(in_mount(mount, "synced"), 0755));
	tierctl("set", in_mount(mount, "synced"), "fsync=remote");

	struct process *programs[] = {
	        start_waiting(mount, "a", open_and_verify),
	        start_waiting(mount, "b", open_and_verify, .handler_flags = SA_RESTART),
	        start_waiting(mount, "c", overwrite),
	        start_waiting(mount, "large", read_buffered),
	        start_waiting(mount, "synced/new", create_and_fsync),
	};

	for (size_t i = 0; i < COUNT_OF(programs); i++)
		send_harmless_signals(programs[i]);
	let_pass(TIME_TO_ERR);
	proxy_heal(mount->config.proxy);
	for (size_t i = 0; i < COUNT_OF(programs); i++) {
		int err = process_wait(programs[i]).status;

		assert_that(!err, "program %zu: %s", i, strerror(err));
	}
	test_mount_stop(mount);
}

Test(signals, that_do_not_kill_fail_no_call)
{
	outlast_harmless_signals(mount_cold_files(NULL));
}

Test(signals, that_do_not_kill_fail_no_call_through_the_page_cache)
{
	outlast_harmless_signals(mount_cold_files(WORDS("--page-cache")));
}

Test(signals, that_kill_end_the_wait_even_after_a_handled_one)
{
	static const int numbers[] = {SIGKILL, SIGTERM, SIGINT, SIGQUIT};
	struct test_mount *mount = mount_cold_files(NULL);
	struct process *programs[2 * COUNT_OF(numbers)];

	for (size_t i = 0; i < COUNT_OF(programs); i++) {
		programs[i] = start_waiting(mount, strf("%c", 'a' + (int)i),
		                            i % 2 ? open_in_a_second_thread : open_and_verify);
		process_signal(programs[i], SIGUSR1);
	}
	let_pass(TIME_TO_ERR);
	for (size_t i = 0; i < COUNT_OF(programs); i++)
		assert_killed_by(programs[i], numbers[i / 2]);
	proxy_heal(mount->config.proxy);
	test_mount_stop(mount);
}

/* The kernel sends such a read in the background, and never interrupts it. */
Test(signals, that_kill_end_a_direct_read_beside_the_page_cache)
{
	struct test_mount *mount = mount_cold_files(WORDS("--page-cache"));

	assert_killed_by(start_waiting(mount, "large", read_direct), SIGKILL);
	proxy_heal(mount->config.proxy);
	assert_equal(read_buffered(in_mount(mount, "large")), 0);
	test_mount_stop(mount);
}

/* Starts the daemon again in a PID namespace of its own, where this test's programs are hidden. */
static void restart_in_pid_namespace(struct test_mount *mount)
{
	test_mount_stop(mount);
	mount->daemon = process_start(&(struct command){
	        .words = WORDS("unshare", "--pid", "--kill-child", built_program("tierfs"), "-f",
	                       mount->config.bucket->url, mount->path, "--endpoint",
	                       proxy_endpoint(mount->config.proxy), "--disk-dir", mount->disk_dir,
	                       "--memory", "64M", "--disk-size", "256M"),
	        /* The leak checker needs a /proc of the daemon's own namespace. */
	        .environment = WORDS("LSAN_OPTIONS=detect_leaks=0")});
	wait_until(is_mounted(mount->path));
	test_mount_await_listing(mount);
}

Test(signals, to_a_hidden_caller_end_only_a_long_wait)
{
	require_root();

	struct test_mount *mount = mount_cold_files(NULL);

	restart_in_pid_namespace(mount);

	struct process *handling = start_waiting(mount, "a", open_and_verify);

	process_signal(handling, SIGUSR1);
	let_pass(TIME_TO_ERR);
	proxy_heal(mount->config.proxy);
	assert_equal(process_wait(handling).status, 0);

	struct process *killed = start_waiting(mount, "b", open_and_verify);

	process_signal(killed, SIGKILL);
	wait_until(!process_running(killed));
	proxy_heal(mount->config.proxy);
	assert_contains(test_mount_log(mount), "hostPID: true");
	assert_contains(tierctl("doctor", mount->path), "hostPID");
	tierctl("unmount", mount->path);
	succeeds(process_wait(mount->daemon));
}
