#include "fs/keeper/child.h"

#include "fs/keeper/channel.h"
#include "fs/keeper/keeper.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

void child_installed_path(const char *folder, char out[PATH_MAX])
{
	const char *path = (const char *)getauxval(AT_EXECFN);
	bool relative = path[0] != '/';

	text_format(out, PATH_MAX, "%s%s%s", relative ? folder : "", relative ? "/" : "", path);
}

int child_open_program(const char *path, int *out, struct problem *problem)
{
	*out = open(path, O_PATH | O_CLOEXEC);
	return *out >= 0 ? 0
	                 : problem_set(problem, -errno, "cannot open %s: %s; install tierfs there",
	                               path, strerror(errno));
}

static _Noreturn void become_server(int program, int channel, pid_t keeper)
{
	char flag[64], name[] = "tierfs-server";
	struct problem problem;
	sigset_t child_ended;

	text_format(flag, sizeof(flag), SERVER_FLAG "%d", channel);
	sigemptyset(&child_ended);
	sigaddset(&child_ended, SIGCHLD);
	if (!prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == keeper &&
	    !sigprocmask(SIG_UNBLOCK, &child_ended, NULL) && !fcntl(channel, F_SETFD, 0))
		fexecve(program, (char *[]){name, flag, NULL}, environ);
	int err = problem_set(&problem, errno, "cannot run tierfs: %s; install it again",
	                      strerror(errno));

	if (channel_send(channel, "failed",
	                 json_pack("{si ss}", "errno", err, "error", problem.text), NULL))
		abort();
	_exit(EXIT_FAILURE);
}

int child_spawn(int program, pid_t *pid, int *channel, struct problem *problem)
{
	pid_t keeper = getpid();
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return problem_set(problem, -errno, "cannot make a socket: %s", strerror(errno));
	pid_t child = fork();
	int err = child < 0 ? -errno : 0;

	if (!child)
		become_server(program, ends[1], keeper);
	close(ends[1]);
	if (err) {
		close(ends[0]);
		return problem_set(problem, err,
		                   "cannot start a process: %s; raise the limit on processes",
		                   strerror(-err));
	}
	*pid = child;
	*channel = ends[0];
	return 0;
}

void child_describe_end(int status, char *out, size_t size)
{
	if (WIFSIGNALED(status))
		text_format(out, size, "was killed by signal %d (%s)", WTERMSIG(status),
		            strsignal(WTERMSIG(status)));
	else
		text_format(out, size, "exited with status %d", WEXITSTATUS(status));
}
