#include "tests/support/process.h"

#include "tests/support/check.h"
#include "tests/support/janitor.h"
#include "tests/support/scratch.h"
#include "util/text.h"

#include <fcntl.h>
#include <grp.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define CANNOT_RUN 127

struct child {
	struct process process;
	struct child *next;
	bool examined;
};

static struct child *_Atomic children;
static _Atomic unsigned child_count;

static char first_folder[PATH_MAX];

/* Tests may change directory. */
__attribute__((constructor)) static void note_first_folder(void)
{
	if (!getcwd(first_folder, sizeof(first_folder)))
		abort();
}

const char *built_program(const char *name)
{
	const char *folder = getenv("TIERFS_BUILD");
	const char *path = strf("%s/%s", folder ? folder : "build", name);

	if (path[0] != '/')
		path = strf("%s/%s", first_folder, path);
	char *absolute = test_alloc(PATH_MAX);

	assert_that(realpath(path, absolute), "%s is not built, or TIERFS_BUILD is wrong", path);
	return absolute;
}

const char *find_program(const char *name)
{
	if (strchr(name, '/'))
		return access(name, X_OK) == 0 ? name : NULL;
	/* An ordinary user's PATH may lack the folders of mkfs and the like. */
	const char *search = getenv("PATH");

	for (const char *at = strf("%s:/usr/sbin:/sbin:", search ? search : "/usr/bin:/bin");
	     *at;) {
		size_t length = strcspn(at, ":");
		const char *path = strf("%.*s/%s", (int)length, at, name);

		if (length && access(path, X_OK) == 0)
			return path;
		at += length + 1;
	}
	return NULL;
}

static const char *sanitizer_report(const char *text)
{
	static const char *const marks[] = {"ERROR: AddressSanitizer", "ERROR: LeakSanitizer",
	                                    "WARNING: ThreadSanitizer", "ERROR: ThreadSanitizer",
	                                    ": runtime error: "};

	for (size_t i = 0; text && i < COUNT_OF(marks); i++) {
		const char *mark = strstr(text, marks[i]);

		if (!mark)
			continue;
		while (mark > text && mark[-1] != '\n')
			mark--;
		return mark;
	}
	return NULL;
}

/* Criterion has its verdict by now, but a test that dies on its way out still fails the run. */
static void examine_leftovers(void)
{
	if (getpid() != test_janitor()->owner)
		return;
	for (const struct child *child = children; child; child = child->next) {
		const char *report = child->examined
		                             ? NULL
		                             : sanitizer_report(read_text(child->process.err_path));

		if (report) {
			(void)fprintf(stderr, "%.8000s\n", report);
			abort();
		}
	}
}

static struct process *child_create(void)
{
	struct child *child = test_alloc(sizeof(*child));
	const char *folder = scratch_folder(".output");
	unsigned number = child_count++;

	if (number == 0)
		assert_ok(atexit(examine_leftovers));
	child->process.out_path = strf("%s/%u.out", folder, number);
	child->process.err_path = strf("%s/%u.err", folder, number);
	write_text(child->process.out_path, "");
	write_text(child->process.err_path, "");
	child->next = atomic_exchange(&children, child);
	return &child->process;
}

static bool redirect(int target, const char *path, int flags)
{
	int fd = open(path, flags);

	return fd == target || (fd >= 0 && dup2(fd, target) == target && close(fd) == 0);
}

/* Returns in both processes; in the child with a pid of 0. */
static void child_fork(struct process *process, const char *input_path, uid_t user)
{
	sigset_t none;

	process->pid = assert_sys(fork());
	if (process->pid) {
		janitor_add_process(test_janitor(), process->pid);
		return;
	}
	sigemptyset(&none);
	if (setsid() < 0 || sigprocmask(SIG_SETMASK, &none, NULL) ||
	    signal(SIGPIPE, SIG_DFL) == SIG_ERR || signal(SIGINT, SIG_DFL) == SIG_ERR ||
	    !redirect(STDIN_FILENO, input_path, O_RDONLY) ||
	    !redirect(STDOUT_FILENO, process->out_path, O_WRONLY | O_APPEND) ||
	    !redirect(STDERR_FILENO, process->err_path, O_WRONLY | O_APPEND) ||
	    (user && (setgroups(0, NULL) || setgid(user) || setuid(user))))
		_exit(CANNOT_RUN);
}

static size_t word_count(const char *const *words)
{
	size_t count = 0;

	while (words && words[count])
		count++;
	return count;
}

const char *const *words_kept(const char *const *words)
{
	size_t size = word_count(words) * sizeof(*words);

	return words ? memcpy(test_alloc(size + sizeof(*words)), words, size) : NULL;
}

static bool names_variable(const char *const *changes, const char *variable)
{
	size_t length = strcspn(variable, "=");

	for (; changes && *changes; changes++)
		if (strcspn(*changes, "=") == length && strncmp(*changes, variable, length) == 0)
			return true;
	return false;
}

static const char **changed_environment(const char *const *changes)
{
	const char *const *present = (const char *const *)environ;
	const char **all =
	        test_alloc((word_count(present) + word_count(changes) + 1) * sizeof(*all));
	size_t count = 0;

	/* BXFI_ variables would make a child that uses Criterion take itself for a test. */
	for (; *present; present++)
		if (!names_variable(changes, *present) && !text_starts_with(*present, "BXFI_"))
			all[count++] = *present;
	for (; changes && *changes; changes++)
		if (strchr(*changes, '='))
			all[count++] = *changes;
	return all;
}

struct process *process_start(const struct command *command)
{
	const char *program = find_program(command->words[0]), *input_path = "/dev/null";
	char *const *environment = (char *const *)changed_environment(command->environment);
	char *const *words = (char *const *)command->words;

	assert_that(program, "%s is not installed", command->words[0]);
	if (command->user)
		require_root();
	struct process *process = child_create();

	if (command->input) {
		input_path = strf("%s.in", process->out_path);
		write_text(input_path, command->input);
	}
	/* Another user may have no way into the folder that the program was built in. */
	int binary = assert_sys(open(program, O_PATH | O_CLOEXEC));

	child_fork(process, input_path, command->user);
	if (process->pid) {
		close(binary);
		return process;
	}
	if (!command->folder || chdir(command->folder) == 0) {
		execve(program, words, environment);
		fexecve(binary, words, environment);
	}
	_exit(CANNOT_RUN);
}

struct process *process_fork(int (*work)(void *context), void *context, uid_t user)
{
	if (user)
		require_root();
	struct process *process = child_create();

	child_fork(process, "/dev/null", user);
	if (!process->pid)
		_exit(work(context));
	return process;
}

static void reap(struct process *process, int flags)
{
	siginfo_t ended = {0};

	if (!process->pid)
		return;
	while (waitid(P_PID, (id_t)process->pid, &ended, WEXITED | WNOWAIT | flags))
		assert_that(errno == EINTR, "%s", strerror(errno));
	if (!ended.si_pid)
		return;
	janitor_drop_process(test_janitor(), process->pid);
	assert_sys(waitpid(process->pid, NULL, 0));
	process->pid = 0;
	process->status = ended.si_status + (ended.si_code == CLD_EXITED ? 0 : 128);
}

bool process_running(struct process *process)
{
	reap(process, WNOHANG);
	return process->pid != 0;
}

void process_signal(struct process *process, int signal)
{
	if (process->pid)
		assert_sys(kill(process->pid, signal));
}

struct outcome process_wait(struct process *process)
{
	reap(process, 0);
	struct outcome outcome = {process->status, read_text(process->out_path),
	                          read_text(process->err_path)};
	const char *report = sanitizer_report(outcome.err);

	CONTAINER_OF(process, struct child, process)->examined = true;
	if (report)
		test_fail("%.8000s", report);
	assert_that(outcome.out && outcome.err);
	return outcome;
}

void process_adopt(pid_t pid)
{
	janitor_add_process(test_janitor(), pid);
}

struct outcome run_command(const struct command *command)
{
	return process_wait(process_start(command));
}

const char *succeeds(struct outcome outcome)
{
	if (outcome.status != 0)
		test_fail("exit status %d: %.2000s%.2000s", outcome.status, outcome.err,
		          outcome.out);
	return outcome.out;
}

const char *fails(struct outcome outcome)
{
	if (outcome.status == 0 || outcome.status >= CANNOT_RUN)
		test_fail("exit status %d, where an error was due: %.2000s%.2000s", outcome.status,
		          outcome.err, outcome.out);
	return outcome.err;
}

static int bind_any_port(int *fd)
{
	struct sockaddr_in address = {.sin_family = AF_INET,
	                              .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	socklen_t size = sizeof(address);

	*fd = assert_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
	assert_sys(bind(*fd, (struct sockaddr *)&address, size));
	assert_sys(getsockname(*fd, (struct sockaddr *)&address, &size));
	return ntohs(address.sin_port);
}

int free_port(void)
{
	int fd, port = bind_any_port(&fd);

	close(fd);
	return port;
}

int refusing_port(void)
{
	int fd;

	return bind_any_port(&fd);
}
