/* credential_process: a command, run without a shell, that prints the keys as JSON. */
#include "backends/remote/ops.h"
#include "backends/s3/providers.h"
#include "util/text.h"

#include <ctype.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORDS_MAX 128
#define PROCESS_TIMEOUT (60 * SECOND)
#define EXIT_POLL_MS 2

/* Copies one word without its quotes. Returns what follows it, or NULL if a quote is left open. */
static const char *take_word(const char *from, char **to)
{
	char quote = '\0';

	for (; *from && (quote || !isspace((unsigned char)*from)); from++) {
		bool escapes = *from == '\\' && from[1] &&
		               (!quote || (quote == '"' && strchr("\"\\", from[1])));

		if (escapes)
			*(*to)++ = *++from;
		else if (quote && *from == quote)
			quote = '\0';
		else if (!quote && (*from == '"' || *from == '\''))
			quote = *from;
		else
			*(*to)++ = *from;
	}
	*(*to)++ = '\0';
	return quote ? NULL : from;
}

/* `storage` is as long as the command. */
static bool split_words(const char *command, char *storage, char *words[WORDS_MAX + 1])
{
	for (size_t count = 0; command && count <= WORDS_MAX; count++) {
		while (isspace((unsigned char)*command))
			command++;
		if (!*command || *command == '#' || *command == ';') {
			words[count] = NULL;
			return count > 0;
		}
		words[count] = storage;
		command = take_word(command, &storage);
	}
	return false;
}

/* Gives the child its own process group and default signals. Returns 0 or a positive errno. */
static int isolate(posix_spawnattr_t *attributes)
{
	sigset_t none, all;

	sigemptyset(&none);
	sigfillset(&all);
	int err = posix_spawnattr_setsigmask(attributes, &none);

	if (!err)
		err = posix_spawnattr_setsigdefault(attributes, &all);
	if (!err)
		err = posix_spawnattr_setflags(attributes, POSIX_SPAWN_SETSIGMASK |
		                                                   POSIX_SPAWN_SETSIGDEF |
		                                                   POSIX_SPAWN_SETPGROUP);
	return err;
}

/* The child's stderr is dropped, because it may hold secrets and would end up in the log. */
static int redirect(posix_spawn_file_actions_t *actions, int output)
{
	int err = posix_spawn_file_actions_adddup2(actions, output, STDOUT_FILENO);

	if (!err)
		err = posix_spawn_file_actions_addopen(actions, STDIN_FILENO, "/dev/null", O_RDONLY,
		                                       0);
	if (!err)
		err = posix_spawn_file_actions_addopen(actions, STDERR_FILENO, "/dev/null",
		                                       O_WRONLY, 0);
#if __GLIBC__ > 2 || __GLIBC_MINOR__ >= 34
	if (!err)
		err = posix_spawn_file_actions_addclosefrom_np(actions, STDERR_FILENO + 1);
#endif
	return err;
}

static int spawn(const char *program, char *const *words, int output, pid_t *pid)
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	int err = posix_spawn_file_actions_init(&actions);

	if (err)
		return -err;
	err = posix_spawnattr_init(&attributes);
	if (!err) {
		err = isolate(&attributes);
		if (!err)
			err = redirect(&actions, output);
		if (!err)
			err = posix_spawnp(pid, program, &actions, &attributes, words, environ);
		posix_spawnattr_destroy(&attributes);
	}
	posix_spawn_file_actions_destroy(&actions);
	return -err;
}

/* Reads what is there now. False once the pipe is closed. */
static bool drain(int fd, struct buffer *output)
{
	struct pollfd ready = {.fd = fd, .events = POLLIN};
	char piece[4096];

	while (output->length <= PROVIDER_REPLY_MAX && !output->failed && poll(&ready, 1, 0) > 0) {
		ssize_t got = read(fd, piece, sizeof(piece));

		if (got <= 0)
			return false;
		buffer_add(output, piece, (size_t)got);
	}
	return true;
}

/* Waits for the exit, not the end of the pipe, which a child of the command may keep open. */
static int collect(const struct key_search *search, pid_t pid, int fd, struct buffer *output,
                   int *status)
{
	int64_t deadline = clock_now() + PROCESS_TIMEOUT;
	int err = 0;

	while (!err) {
		bool exited = waitpid(pid, status, WNOHANG) != 0;
		bool open = drain(fd, output);

		if (exited)
			return 0;
		if (output->length > PROVIDER_REPLY_MAX || output->failed)
			err = problem_set(search->problem, -EACCES,
			                  "credential_process prints far too much; "
			                  "it must print only the JSON");
		else if (clock_now() >= deadline)
			err = problem_set(search->problem, -EAGAIN,
			                  "credential_process did not finish in %d s; "
			                  "it must not wait for input",
			                  (int)(PROCESS_TIMEOUT / SECOND));
		else
			err = remote_cancelled(search->cancel, search->problem);
		if (!err)
			poll(&(struct pollfd){.fd = open ? fd : -1, .events = POLLIN}, 1,
			     open ? (int)(CANCEL_POLL / MILLISECOND) : EXIT_POLL_MS);
	}
	kill(-pid, SIGKILL);
	while (waitpid(pid, status, 0) < 0 && errno == EINTR)
		continue;
	return err;
}

static int run(const struct key_search *search, char *const *words, struct buffer *output)
{
	char program[PATH_MAX];
	int ends[2], status = 0;
	pid_t pid = 0;

	if (!strchr(words[0], '/') ||
	    !profile_paths_resolve(&search->settings->paths, words[0], program))
		text_copy(program, sizeof(program), words[0]);
	if (pipe2(ends, O_CLOEXEC))
		return problem_set(search->problem, -EAGAIN, "cannot run credential_process: %s",
		                   strerror(errno));
	int err = spawn(program, words, ends[1], &pid);

	close(ends[1]);
	if (err)
		err = problem_set(search->problem, -EACCES,
		                  "cannot run %s: %s; check the profile's credential_process",
		                  program, strerror(-err));
	else
		err = collect(search, pid, ends[0], output, &status);
	close(ends[0]);
	if (!err && status)
		err = problem_set(search->problem, -EACCES,
		                  "the profile's credential_process, %s, failed; "
		                  "run it by hand to see why",
		                  program);
	return err;
}

int keys_from_process(const struct key_search *search, const char *command, struct keys *out)
{
	char *storage = malloc(strlen(command) + 1), *words[WORDS_MAX + 1];
	struct buffer output = {0};
	int err;

	if (!storage)
		return -ENOMEM;
	if (split_words(command, storage, words))
		err = run(search, words, &output);
	else
		err = problem_set(
		        search->problem, -EACCES,
		        "the profile's credential_process is not a command; check its quotes");
	if (!err)
		err = keys_from_json(search, "credential_process", &output, out);
	buffer_free(&output);
	free(storage);
	return err;
}
