#include "tests/support/janitor.h"

#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "util/text.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROUND (100 * MILLISECOND)
#define GRACE (5 * SECOND)

/* A zombie counts as gone: it holds no files, and its parent may never reap it. */
static bool alive(pid_t pid)
{
	char text[512] = "";

	text_format(text, sizeof(text), "/proc/%d/stat", pid);
	int fd = open(text, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return false;
	ssize_t length = read(fd, text, sizeof(text) - 1);

	close(fd);
	text[length > 0 ? length : 0] = '\0';
	const char *name_end = strrchr(text, ')');

	return name_end && name_end[2] != 'Z';
}

static void kill_processes(struct janitor *janitor)
{
	int64_t deadline = clock_now() + GRACE;

	for (size_t i = 0; i < JANITOR_PROCESSES; i++) {
		pid_t pid = janitor->processes[i];

		if (pid)
			kill(pid, SIGKILL);
	}
	for (size_t i = 0; i < JANITOR_PROCESSES; i++) {
		pid_t pid = atomic_exchange(&janitor->processes[i], 0);

		while (pid && alive(pid) && clock_now() < deadline)
			let_pass(2 * MILLISECOND);
	}
}

static void clean(struct janitor *janitor)
{
	kill_processes(janitor);
	for (unsigned i = janitor->folder_count; i-- > 0;)
		remove_tree(janitor->folders[i]);
}

static void watch(struct janitor *janitor)
{
	bool warned = false;

	while (alive(janitor->owner)) {
		int64_t deadline = janitor->deadline;

		if (deadline && clock_now() > deadline + GRACE) {
			kill(janitor->owner, SIGKILL);
		} else if (deadline && clock_now() > deadline && !warned) {
			(void)fprintf(stderr, "watchdog: %s::%s hangs; killing its processes\n",
			              criterion_current_test->category,
			              criterion_current_test->name);
			kill_processes(janitor);
			warned = true;
		}
		let_pass(ROUND);
	}
}

struct janitor *janitor_start(pid_t owner, const char *folder)
{
	struct janitor *janitor = mmap(NULL, sizeof(*janitor), PROT_READ | PROT_WRITE,
	                               MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	bool watches_parent = owner == getpid();

	assert_that(janitor != MAP_FAILED);
	janitor->owner = owner;
	janitor_add_folder(janitor, folder);
	pid_t pid = assert_sys(fork());

	if (pid) {
		janitor->pid = pid;
		return janitor;
	}
	/* Out of reach of Ctrl-C, and holding nobody's pipes, locks or mounts. */
	setsid();
	for (int fd = 0; fd < 1024; fd++)
		if (fd != STDERR_FILENO || !watches_parent)
			close(fd);
	watch(janitor);
	clean(janitor);
	_exit(0);
}

void janitor_add_folder(struct janitor *janitor, const char *folder)
{
	unsigned count = janitor->folder_count;

	for (unsigned i = 0; i < count; i++)
		if (strcmp(janitor->folders[i], folder) == 0)
			return;
	assert_that(count < JANITOR_FOLDERS &&
	            text_copy(janitor->folders[count], PATH_MAX, folder));
	janitor->folder_count = count + 1;
}

static bool replace_process(struct janitor *janitor, pid_t from, pid_t to)
{
	for (size_t i = 0; i < JANITOR_PROCESSES; i++) {
		pid_t expected = from;

		if (atomic_compare_exchange_strong(&janitor->processes[i], &expected, to))
			return true;
	}
	return false;
}

void janitor_add_process(struct janitor *janitor, pid_t pid)
{
	assert_that(pid > 1);
	if (replace_process(janitor, 0, pid))
		return;
	kill(pid, SIGKILL);
	test_fail("more than %d processes at once", JANITOR_PROCESSES);
}

void janitor_drop_process(struct janitor *janitor, pid_t pid)
{
	replace_process(janitor, pid, 0);
}

void janitor_finish(struct janitor *janitor)
{
	/* An owner that has given up root leaves the work to the janitor, who has not. */
	if (kill(janitor->pid, 0))
		return;
	clean(janitor);
	kill(janitor->pid, SIGKILL);
	waitpid(janitor->pid, NULL, 0);
}
