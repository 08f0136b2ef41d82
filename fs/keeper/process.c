#include "fs/keeper/process.h"

#include "util/io.h"
#include "util/log.h"
#include "util/text.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

/* A higher limit on descriptors would only slow down the programs that the daemon starts. */
#define MAX_DESCRIPTORS (1 << 20)

/* The pipe on which the parent waits, between process_fork() and process_detach(). */
static int parent_fd = -1;

static sigset_t awaited_signals(void)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGHUP);
	return signals;
}

/* If stdin, stdout or stderr were closed, a data file could get its number and receive the log. */
static int fill_standard_descriptors(void)
{
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
			return -errno;
	return 0;
}

/*
 * glibc gives each thread an arena of its own, and reuses freed memory only within that arena.
 * The engine's caches are filled by whichever thread is serving, so every arena would grow to
 * their full size. One arena adds little contention: the engine allocates under its own lock, and
 * small blocks come from a cache in each thread.
 */
static void tune_allocator(void)
{
#ifdef M_ARENA_MAX
	if (!mallopt(M_ARENA_MAX, 1))
		log_debug("the allocator has no limit on arenas");
#endif
#ifdef M_MXFAST
	/* Small blocks are otherwise merged all at once, by a thread that may hold the engine's
	 * lock. */
	if (!mallopt(M_MXFAST, 0))
		log_debug("the allocator keeps its fast bins");
#endif
}

int process_prepare(struct problem *problem)
{
	/* SIGIO (a broken lease) and SIGXFSZ (ulimit -f) would kill the daemon by default. */
	static const int ignored[] = {SIGPIPE, SIGIO, SIGXFSZ};
	sigset_t awaited = awaited_signals();
	struct rlimit files;
	int err = fill_standard_descriptors();

	tune_allocator();
	if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
		files.rlim_cur = max_u64(files.rlim_cur, min_u64(files.rlim_max, MAX_DESCRIPTORS));
		if (setrlimit(RLIMIT_NOFILE, &files))
			log_warn("cannot raise the limit on open files: %s", strerror(errno));
	}
	for (size_t i = 0; !err && i < COUNT_OF(ignored); i++)
		if (signal(ignored[i], SIG_IGN) == SIG_ERR)
			err = -errno;
	/* If SIGCHLD was inherited as ignored, waitpid() could not report a child's exit status. */
	if (!err && signal(SIGCHLD, SIG_DFL) == SIG_ERR)
		err = -errno;
	if (!err)
		err = -pthread_sigmask(SIG_BLOCK, &awaited, NULL);
	return err ? problem_set(problem, err, "cannot set up the process: %s", strerror(-err)) : 0;
}

static int close_inherited(void *context, int folder_fd, const char *name)
{
	int fd = (int)strtol(name, NULL, 10);

	(void)context;
	if (fd > STDERR_FILENO && fd != folder_fd)
		close(fd);
	return 0;
}

/* The parent forwards signals to this child, so that timeout(1) does not leave a mount behind. */
static pid_t child_pid;

static void forward_signal(int number)
{
	kill(child_pid, number);
}

static _Noreturn void exit_like_child(pid_t child, int ready_fd)
{
	struct sigaction forward = {.sa_handler = forward_signal, .sa_flags = SA_RESTART};
	int status = 0;
	char ready;

	child_pid = child;
	sigaction(SIGTERM, &forward, NULL);
	sigaction(SIGINT, &forward, NULL);
	if (TEMP_FAILURE_RETRY(read(ready_fd, &ready, 1)) == 1)
		_exit(EXIT_SUCCESS);
	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && WIFSIGNALED(status))
		fprintf(stderr, "tierfs: the daemon died while starting: %s\n",
		        strsignal(WTERMSIG(status)));
	_exit(EXIT_FAILURE);
}

int process_fork(struct problem *problem)
{
	int ends[2];

	/*
	 * An inherited pipe or lock that stayed open in the daemon would block the caller for ever.
	 */
	if (io_each_entry(AT_FDCWD, "/proc/self/fd", close_inherited, NULL))
		log_debug("cannot list inherited descriptors");

	int err = fill_standard_descriptors();

	if (!err && pipe2(ends, O_CLOEXEC))
		err = -errno;

	pid_t child = err ? -1 : fork();

	if (child < 0)
		return problem_set(problem, -errno, "cannot go to the background: %s; try -f",
		                   strerror(errno));
	close(ends[child ? 1 : 0]);
	if (child)
		exit_like_child(child, ends[0]);
	parent_fd = ends[1];
	return 0;
}

void process_leave_terminal(void)
{
	int null = open("/dev/null", O_RDWR | O_CLOEXEC);
	bool detached = null >= 0 && setsid() >= 0 && chdir("/") == 0;

	for (int fd = 0; null >= 0 && fd <= STDERR_FILENO; fd++)
		detached &= dup2(null, fd) == fd;
	if (!detached)
		log_warn("cannot let go of the terminal: %s", strerror(errno));
	if (null >= 0)
		close(null);
}

void process_detach(void)
{
	assert(parent_fd >= 0);
	process_leave_terminal();
	if (write(parent_fd, "", 1) != 1)
		log_debug("the parent did not wait for the mount");
	close(parent_fd);
	parent_fd = -1;
}

enum process_event process_wait(void)
{
	sigset_t awaited = awaited_signals();

	return TEMP_FAILURE_RETRY(sigwaitinfo(&awaited, NULL)) == SIGHUP ? PROCESS_REOPEN_LOGS
	                                                                 : PROCESS_STOP;
}

int process_open_signals(int *fd, struct problem *problem)
{
	sigset_t signals = awaited_signals();

	sigaddset(&signals, SIGCHLD);
	*fd = sigprocmask(SIG_BLOCK, &signals, NULL)
	              ? -1
	              : signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
	return *fd < 0 ? problem_set(problem, -errno, "cannot take signals: %s", strerror(errno))
	               : 0;
}

void process_request_stop(void)
{
	kill(getpid(), SIGTERM);
}

bool process_stop_requested(void)
{
	sigset_t pending;

	return sigpending(&pending) == 0 &&
	       (sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1);
}

void process_notify(const char *state)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	const char *name = getenv("NOTIFY_SOCKET");

	if (!name || (name[0] != '/' && name[0] != '@') ||
	    !text_copy(address.sun_path, sizeof(address.sun_path), name))
		return;
	if (name[0] == '@')
		address.sun_path[0] = '\0';

	socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(name));
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0 || sendto(fd, state, strlen(state), 0, (struct sockaddr *)&address, size) < 0)
		log_warn("cannot notify systemd at %s: %s", name, strerror(errno));
	if (fd >= 0)
		close(fd);
}

int process_open_log_file(const struct options *options, struct problem *problem)
{
	int err = options->log_file ? log_to_file(options->log_file) : 0;

	if (err)
		return problem_set(problem, err,
		                   "cannot write to %s: %s; choose another --log-file",
		                   options->log_file, strerror(-err));
	return 0;
}

void process_choose_log(const struct options *options)
{
	struct problem problem;

	if (!options->foreground && !options->log_file)
		log_to_syslog();
	else if (process_open_log_file(options, &problem))
		log_warn("%s", problem.text);
}

void process_print_failure(const struct problem *problem)
{
	char escaped[4 * sizeof(problem->text)];

	fprintf(stderr, "tierfs: %s\n", text_escape(escaped, sizeof(escaped), problem->text));
}
