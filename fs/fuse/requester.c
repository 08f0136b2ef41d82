#include "fs/fuse/requester.h"

#include "util/text.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIGNAL_BIT(number) ((uint64_t)1 << ((number)-1))
/* The default action of these signals is to stop the process, or to do nothing. */
#define NOT_FATAL                                                                                \
	(SIGNAL_BIT(SIGCHLD) | SIGNAL_BIT(SIGCONT) | SIGNAL_BIT(SIGURG) | SIGNAL_BIT(SIGWINCH) | \
	 SIGNAL_BIT(SIGSTOP) | SIGNAL_BIT(SIGTSTP) | SIGNAL_BIT(SIGTTIN) | SIGNAL_BIT(SIGTTOU))

struct thread_status {
	uint64_t pending;  /* signals sent to the thread or to its process */
	uint64_t harmless; /* signals that it blocks, ignores or handles */
	uint64_t process;
	bool nested; /* its PID namespace lies inside the one that /proc shows */
};

static pthread_once_t proc_checked = PTHREAD_ONCE_INIT;
static bool proc_is_ours;

static void read_line(const char *line, struct thread_status *status)
{
	const char *value = line + strcspn(line, "\t");

	if (text_starts_with(line, "SigPnd:") || text_starts_with(line, "ShdPnd:"))
		status->pending |= strtoull(value, NULL, 16);
	else if (text_starts_with(line, "SigBlk:") || text_starts_with(line, "SigIgn:") ||
	         text_starts_with(line, "SigCgt:"))
		status->harmless |= strtoull(value, NULL, 16);
	else if (text_starts_with(line, "Tgid:"))
		status->process = strtoull(value, NULL, 10);
	else if (text_starts_with(line, "NSpid:"))
		status->nested = strrchr(line, '\t') != value;
}

/* Unlike /proc/PID/stat, this file takes no lock that a thread waiting in execve() holds. */
static bool read_status(const char *path, struct thread_status *out)
{
	FILE *file = fopen(path, "re");
	char line[256];

	*out = (struct thread_status){0};
	if (!file)
		return false;
	while (fgets(line, sizeof(line), file))
		read_line(line, out);

	bool whole = !ferror(file);

	return fclose(file) == 0 && whole;
}

/* If /proc belongs to an outer PID namespace, a request's pid would name another thread there. */
static void check_proc(void)
{
	struct thread_status own;

	proc_is_ours = read_status("/proc/self/status", &own) && !own.nested;
}

static bool read_thread(uint32_t thread, struct thread_status *out)
{
	char path[32];

	pthread_once(&proc_checked, check_proc);
	text_format(path, sizeof(path), "/proc/%u/status", thread);
	return thread && proc_is_ours && read_status(path, out);
}

bool requesters_differ(uint32_t thread, uint32_t other)
{
	struct thread_status first, second;

	return read_thread(thread, &first) && read_thread(other, &second) &&
	       first.process != second.process;
}

/*
 * It is not enough to look for SIGKILL. The kernel turns a fatal signal into a SIGKILL for every
 * thread, but not one that dumps core, and not while a handled signal is waiting to be delivered.
 */
enum requester_state requester_state(uint32_t thread)
{
	struct thread_status status;

	if (!read_thread(thread, &status))
		return REQUESTER_HIDDEN;
	return status.pending & ~status.harmless & ~NOT_FATAL ? REQUESTER_KILLED : REQUESTER_LIVE;
}
