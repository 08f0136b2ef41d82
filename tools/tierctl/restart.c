/* The restart command. The daemon parses the options, so that they are declared only there. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/cmdline.h"
#include "util/units.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define USAGE "tierctl restart PATH [--name VALUE]..."

static int print_help(void)
{
	puts("Usage: " USAGE "\n"
	     "\n"
	     "  replace the server with the installed tierfs, without unmounting\n"
	     "\n"
	     "Any option of tierfs may follow PATH, and stays in force over later restarts,\n"
	     "except --disk-dir, --memory-dir, --socket, --passthrough, --page-cache and\n"
	     "mount's own flags. The --config file is read again. If the new server cannot\n"
	     "start, the old settings go on serving.\n"
	     "\n"
	     "Options:");
	arguments_print_help(FLAG_BIT(JSON));
	return EXIT_SUCCESS;
}

/* Sorts the words into tierctl's own flags, the path, and the daemon's `options`. */
static int parse(char **words, struct arguments *out, json_t *options)
{
	for (char **word = words + 1; *word; word++) {
		if (strcmp(*word, "--help") == 0 || strcmp(*word, "-h") == 0)
			out->help = true;
		else if (strcmp(*word, "--json") == 0)
			out->flags[FLAG_JSON].text = "";
		else if (!out->operands)
			out->operands = word;
		else if (json_array_append_new(options, message_bytes(*word)))
			return -ENOMEM;
	}
	cmdline_hide_passwords(words);
	return 0;
}

static int restart(const struct arguments *arguments, json_t *options, const char *folder)
{
	struct session session = {.path = arguments->operands[0], .once = true};
	int err = session_run(
	        &session, "restart",
	        json_pack("{sO so}", "arguments", options, "folder", message_bytes(folder)));

	/* A keeper names its server in every answer, and has reasons of its own for EPROTO. */
	if (err == -EPROTO && session.answered && !json_object_get(session.result, "server_pid"))
		problem_set(&session.problem, err,
		            "this daemon is too old to restart in place; it goes on serving, "
		            "so unmount it and mount again when that suits");
	if (!err && !has_flag(arguments, FLAG_JSON))
		screen_print("%s: restarted in %s; the server is now pid %lld", session.path,
		             units_time(session.elapsed).text,
		             (long long)message_get_count(session.result, "server_pid"));

	int status = session_report(&session, arguments, err);

	session_close(&session);
	if (err == -EINVAL && session.answered)
		return EXIT_USAGE;
	return status == EXIT_SUCCESS ? EXIT_SUCCESS : EXIT_FAILURE;
}

int command_restart(char **words)
{
	struct arguments arguments = {.command = words[0]};
	json_t *options = json_array();
	char folder[PATH_MAX] = "/";
	int status;

	if (parse(words, &arguments, options))
		status = screen_fail(EXIT_FAILURE, "out of memory");
	else if (arguments.help)
		status = print_help();
	else if (!arguments.operands)
		status = screen_fail(EXIT_USAGE, "no path; write " USAGE);
	else if (arguments.operands[0][0] == '-')
		status = screen_fail(EXIT_USAGE, "the path comes before the options; write " USAGE);
	else if (json_array_size(options) && !getcwd(folder, sizeof(folder)))
		status = screen_fail(EXIT_FAILURE,
		                     "cannot name the working directory: %s; run this from another",
		                     strerror(errno));
	else
		status = restart(&arguments, options, folder);
	json_decref(options);
	return status;
}
