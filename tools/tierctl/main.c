/* tierctl inspects and controls a tierfs mount. This file lists its commands and picks one. */
#include "tools/tierctl/bench.h"
#include "tools/tierctl/screen.h"
#include "tools/tierctl/tierctl.h"
#include "util/nearest.h"

#include <signal.h>
#include <string.h>

#define UNLIMITED SIZE_MAX
#define TREE_FLAGS (FLAG_BIT(JSON) | FLAG_BIT(TIMEOUT))
#define REMOTE_FLAGS                                                                    \
	(FLAG_BIT(REMOTE) | FLAG_BIT(ENDPOINT) | FLAG_BIT(REGION) | FLAG_BIT(PROFILE) | \
	 FLAG_BIT(ANONYMOUS) | FLAG_BIT(SSE) | FLAG_BIT(SSE_KMS_KEY) | FLAG_BIT(READ_ONLY))

static const struct command {
	const char *topic; /* a heading in --help, set on the first command under it */
	const char *name, *usage, *summary;
	int (*run)(const struct arguments *arguments);
	unsigned flags;
	size_t min_operands, max_operands;
	int (*run_raw)(char **words); /* replaces `run`, and parses its own arguments */
} commands[] = {
        {"Looking", "status", "[--watch] [PATH]",
         "show each tier, the upload backlog and the fast paths", command_status,
         FLAG_BIT(JSON) | FLAG_BIT(WATCH) | FLAG_BIT(INTERVAL), 0, 1, NULL},
        {NULL, "stat", "PATH...", "show where a file or a tree is, its hits and its last use",
         command_stat, TREE_FLAGS, 1, UNLIMITED, NULL},
        {NULL, "top", "[--sort bytes|hits|traffic] [--watch] [DIR]",
         "rank subdirectories by bytes, hits or traffic, live", command_top,
         FLAG_BIT(JSON) | FLAG_BIT(SORT) | FLAG_BIT(WATCH) | FLAG_BIT(INTERVAL), 0, 1, NULL},
        {NULL, "advise", "[--endurance SIZE] [PATH]",
         "chart the hit ratio against cache size, and advise on sizing", command_advise,
         FLAG_BIT(JSON) | FLAG_BIT(ENDURANCE), 0, 1, NULL},
        {NULL, "peers", "[PATH]", "list the cluster's members, with their use and health",
         command_peers, FLAG_BIT(JSON), 0, 1, NULL},

        {"Moving files between tiers", "sync", "[--timeout TIME] [PATH...]",
         "wait until closed files are in the lowest tier of their class", command_sync, TREE_FLAGS,
         0, UNLIMITED, NULL},
        {NULL, "warm", "[--to memory|disk] [--pin] [--no-wait] PATH...",
         "load files or trees into memory, or onto the disk", command_warm,
         TREE_FLAGS | FLAG_BIT(TO) | FLAG_BIT(PIN) | FLAG_BIT(NO_WAIT), 1, UNLIMITED, NULL},
        {NULL, "unpin", "PATH...", "let pinned files be evicted again", command_unpin, TREE_FLAGS,
         1, UNLIMITED, NULL},
        {NULL, "evict", "--to disk|remote PATH...",
         "write files down to a tier, and drop the copies above it", command_evict,
         TREE_FLAGS | FLAG_BIT(TO), 1, UNLIMITED, NULL},

        {"Directories and the bucket", "set", "DIR [name=value]...",
         "change or print a directory's settings, such as its class", command_set, FLAG_BIT(JSON),
         1, UNLIMITED, NULL},
        {NULL, "gc", "DIR... --older-than TIME | --max-size SIZE [OPTION]...",
         "delete the oldest objects of a cache directory from the bucket", command_gc,
         TREE_FLAGS | FLAG_BIT(OLDER_THAN) | FLAG_BIT(MAX_SIZE) | FLAG_BIT(BY_USE) |
                 FLAG_BIT(DRY_RUN),
         1, UNLIMITED, NULL},
        {NULL, "refresh", "PATH...", "list the bucket now, for what other tools changed",
         command_refresh, TREE_FLAGS, 1, UNLIMITED, NULL},

        {"Upkeep", "check", "[--repair] PATH...", "verify every stored copy", command_check,
         TREE_FLAGS | FLAG_BIT(REPAIR), 1, UNLIMITED, NULL},
        {NULL, "doctor", "[PATH | --remote URL]",
         "test this machine and the bucket, and say how to mend them", command_doctor,
         FLAG_BIT(JSON) | FLAG_BIT(DISK_DIR) | REMOTE_FLAGS, 0, 1, NULL},
        {.name = "bench",
         .summary = "time the work of a KV cache in any directory",
         .run_raw = bench_main},
        {.name = "restart",
         .summary = "upgrade the server or change its options, without unmounting",
         .run_raw = command_restart},
        {NULL, "guard", "[--remove] MOUNTPOINT",
         "make writes to a mountpoint fail while no tierfs is mounted", command_guard,
         FLAG_BIT(JSON) | FLAG_BIT(REMOVE), 1, 1, NULL},
        {NULL, "unmount", "[--timeout TIME] [--lazy] MOUNTPOINT...",
         "finish the uploads, unmount, and wait for the daemon to end", command_unmount,
         TREE_FLAGS | FLAG_BIT(LAZY), 1, UNLIMITED, NULL},
};

static int print_help(void)
{
	puts("Usage: tierctl COMMAND [OPTION]... PATH...\n"
	     "\n"
	     "Looks into a tierfs mount and steers it. Any path in it finds the daemon.");
	for (const struct command *at = commands; at < commands + COUNT_OF(commands); at++) {
		if (at->topic)
			printf("\n%s:\n", at->topic);
		printf("  %-10s%s\n", at->name, at->summary);
	}
	puts("\n"
	     "tierctl COMMAND --help lists its options; tierctl --version prints the version.\n"
	     "Exit status: 0 success, 1 failure, 2 bad usage, 3 timed out. See tierctl(1).");
	return EXIT_SUCCESS;
}

static int print_command_help(const struct command *command)
{
	printf("Usage: tierctl %s %s\n\n  %s\n\nOptions:\n", command->name, command->usage,
	       command->summary);
	arguments_print_help(command->flags);
	return EXIT_SUCCESS;
}

static int run_command(const struct command *command, char **words)
{
	struct arguments arguments;
	struct problem problem;

	if (command->run_raw)
		return command->run_raw(words);
	if (arguments_parse(words, command->flags, &arguments, &problem))
		return screen_fail(EXIT_USAGE, "%s", problem.text);
	if (arguments.help)
		return print_command_help(command);
	if (arguments.operand_count < command->min_operands ||
	    arguments.operand_count > command->max_operands)
		return screen_fail(EXIT_USAGE, "%s; write tierctl %s %s",
		                   arguments.operand_count ? "too many paths" : "no path",
		                   command->name, command->usage);
	return command->run(&arguments);
}

static int dispatch(char **words)
{
	struct nearest nearest = {.typed = words[0]};

	for (const struct command *at = commands; at < commands + COUNT_OF(commands); at++) {
		if (strcmp(at->name, words[0]) == 0)
			return run_command(at, words);
		nearest_offer(&nearest, at->name);
	}
	if (words[0][0] == '-')
		return screen_fail(EXIT_USAGE, "the command comes first; see tierctl --help");
	if (nearest.best)
		return screen_fail(EXIT_USAGE, "unknown command '%s'; did you mean %s?", words[0],
		                   nearest.best);
	return screen_fail(EXIT_USAGE, "unknown command '%s'; see tierctl --help", words[0]);
}

static int run(int argc, char **argv)
{
	if (argc < 2)
		return screen_fail(EXIT_USAGE, "no command; see tierctl --help");
	if (strcmp(argv[1], "help") == 0 && argc > 2)
		return dispatch((char *[]){argv[2], (char[]){"--help"}, NULL});
	if (strcmp(argv[1], "help") == 0 || strcmp(argv[1], "--help") == 0 ||
	    strcmp(argv[1], "-h") == 0)
		return print_help();
	if (strcmp(argv[1], "--version") == 0 || strcmp(argv[1], "-V") == 0)
		return puts("tierctl " TIERFS_VERSION) < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
	return dispatch(argv + 1);
}

int main(int argc, char **argv)
{
	/* If SIGCHLD was inherited as ignored, waitpid() could not report a child's exit status. */
	if (signal(SIGCHLD, SIG_DFL) == SIG_ERR)
		return screen_fail(EXIT_FAILURE, "cannot set up the process");

	int status = run(argc, argv);

	if (fflush(stdout) || ferror(stdout))
		return screen_fail(EXIT_FAILURE, "cannot write the output");
	return status;
}
