/*
 * The tierfs program. It is the keeper when a user starts it, and a server when the keeper does.
 * Each folder under fs/ includes only the ones before it here:
 *
 *    options/  reads flags, -o, the environment and the configuration file
 *    keeper/   keeps the mount alive from one server to the next
 *    fleet/    opens the cluster and the peers, and reports on them
 *    fuse/     serves the kernel
 *    metrics/  reports on the running server
 *    service/  serves libtierfs
 *    socket/   accepts connections, and serves tierctl
 */
#include "fs/keeper/keeper.h"
#include "fs/keeper/process.h"
#include "fs/paths.h"
#include "fs/server.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXIT_USAGE 2

static int fail(int status, const struct problem *problem)
{
	process_print_failure(problem);
	return status;
}

static int print_information(const struct options *options)
{
	if (options->help)
		options_print_help(stdout);
	else
		puts("tierfs " TIERFS_VERSION);
	return fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int keep(const struct options *options, char *const *arguments)
{
	struct problem problem;
	struct paths paths;

	log_set_level((enum log_level)options->log_level);
	if (options->take_over && paths_resolve(options, &paths, &problem))
		return fail(EXIT_FAILURE, &problem);
	return keeper_run(options, (const char *const *)arguments,
	                  options->take_over ? paths.disk_dir : NULL);
}

int main(int argc, char **argv)
{
	char *const *arguments = argv + (argc ? 1 : 0);
	struct options options;
	struct problem problem;
	int status;

	if (argc == 2 && text_starts_with(argv[1], SERVER_FLAG))
		return server_run((int)strtol(argv[1] + strlen(SERVER_FLAG), NULL, 10));
	if (options_parse(&options, arguments, environ, memory_limit(), &problem))
		status = fail(EXIT_USAGE, &problem);
	else if (options.help || options.version)
		status = print_information(&options);
	else
		status = keep(&options, arguments);
	options_free(&options);
	return status;
}
