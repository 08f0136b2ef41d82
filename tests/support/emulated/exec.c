/*
 * Criterion runs each test by executing its own program again, and so does the keeper its server.
 * The kernel cannot do that for another architecture. These functions hand such a program to
 * $TIERFS_TEST_EMULATOR, so that no binfmt_misc rule has to be added to the machine.
 */
#include "util/text.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_WORDS 64

int execve(const char *path, char *const argv[], char *const envp[])
{
	const char *emulator = getenv("TIERFS_TEST_EMULATOR");
	const char *words[MAX_WORDS] = {"env", emulator, "-0", argv[0], path};
	size_t count = 5;

	if (syscall(SYS_execve, path, argv, envp) && (errno != ENOEXEC || !emulator))
		return -1;
	for (char *const *word = argv + 1; *word; word++) {
		if (count == MAX_WORDS - 1) {
			errno = E2BIG;
			return -1;
		}
		words[count++] = *word;
	}
	return (int)syscall(SYS_execve, "/usr/bin/env", words, envp);
}

/* The emulator opens the program by name, so it gets a descriptor that outlasts the exec. */
int fexecve(int fd, char *const argv[], char *const envp[])
{
	char path[32];
	int inherited = dup(fd);

	if (inherited < 0)
		return -1;
	text_format(path, sizeof(path), "/proc/self/fd/%d", inherited);
	return execve(path, argv, envp);
}
