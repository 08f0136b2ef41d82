/* The commands stat and set, which show where a file is and what a directory's settings are. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#include <string.h>

#define INDENT 10
#define BAR_WIDTH 24
#define MAX_FINDINGS_SHOWN 20
#define ASSIGNMENTS_SIZE 1024

static void print_share(const json_t *placement, const char *label, const char *field)
{
	uint64_t size = message_get_count(placement, "size");
	uint64_t bytes = message_get_count(placement, field);

	screen_row(STYLE_PLAIN, label, INDENT, "%s %9s", screen_bar(bytes, size, BAR_WIDTH).text,
	           units_size(bytes).text);
}

/* An older daemon reports no use, and neither has an empty directory any. */
static void print_use(const json_t *placement)
{
	uint64_t last = message_get_count(placement, "last_use");
	int64_t ago = (int64_t)excess((uint64_t)(clock_wall() / SECOND), last);

	if (last)
		screen_row(STYLE_PLAIN, "  use", INDENT, "%s, last used %s ago",
		           screen_plural(message_get_count(placement, "hits"), "hit").text,
		           units_time(ago * SECOND).text);
}

static void print_placement(const char *path, const json_t *placement)
{
	const char *pinned_to = message_get_text(placement, "pinned_to");
	uint64_t pinned_files = message_get_count(placement, "pinned_files");
	char files[64] = "", pins[64] = "";

	if (strcmp(message_get_text(placement, "type"), "directory") == 0)
		text_format(files, sizeof(files), " in %s",
		            screen_plural(message_get_count(placement, "files"), "file").text);
	if (pinned_to[0])
		text_format(pins, sizeof(pins), ", pinned to %s", pinned_to);
	else if (pinned_files)
		text_format(pins, sizeof(pins), ", %s pinned", screen_count(pinned_files).text);
	screen_print("%s: %s%s, class %s%s", path,
	             units_size(message_get_count(placement, "size")).text, files,
	             message_get_text(placement, "class"), pins);
	print_share(placement, "  memory", "memory_bytes");
	print_share(placement, "  disk", "disk_bytes");
	print_share(placement, "  remote", "remote_bytes");
	print_use(placement);
}

static int stat_path(const struct arguments *arguments, const char *path)
{
	struct session session = {
	        .path = path, .label = "counting", .deadline = arguments->deadline};
	int err = session_run(&session, "stat", json_object());

	if (!has_flag(arguments, FLAG_JSON)) {
		session_print_findings(&session, MAX_FINDINGS_SHOWN, true);
		if (!err)
			print_placement(path, session.result);
	}

	int status = session_report(&session, arguments, err);

	session_close(&session);
	return status;
}

int command_stat(const struct arguments *arguments)
{
	return run_on_each_path(arguments, stat_path);
}

static bool is_set_here(const json_t *result, const char *name)
{
	const json_t *own = json_object_get(result, "set_here");

	for (size_t i = 0; i < json_array_size(own); i++) {
		const char *listed = json_string_value(json_array_get(own, i));

		if (listed && strcmp(listed, name) == 0)
			return true;
	}
	return false;
}

static void print_settings(const json_t *result)
{
	json_t *settings = json_object_get(result, "settings");

	for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at)) {
		const char *name = json_object_iter_key(at);
		char assignment[ASSIGNMENTS_SIZE];

		text_format(assignment, sizeof(assignment), "%s=%s", name,
		            message_get_text(settings, name));
		screen_print("%-*s %s", (int)strlen("consistency=close-to-open"), assignment,
		             is_set_here(result, name) ? "set here" : "inherited");
	}
}

int command_set(const struct arguments *arguments)
{
	struct session session = {.path = arguments->operands[0]};
	char assignments[ASSIGNMENTS_SIZE] = "";

	for (size_t i = 1; i < arguments->operand_count; i++) {
		const char *word = arguments->operands[i];
		size_t used = strlen(assignments);

		if (!strchr(word, '='))
			return screen_fail(
			        EXIT_USAGE,
			        "'%s' is not name=value; write like tierctl set DIR class=cache",
			        word);
		/* The daemon splits at white space, so the rest would become other settings. */
		if (!strncasecmp(word, "revision=", strlen("revision=")) &&
		    strpbrk(word, " \t\r\n"))
			return screen_fail(
			        EXIT_USAGE,
			        "a revision cannot hold white space; use - or _ instead");
		if (!text_format(assignments + used, sizeof(assignments) - used, "%s%s",
		                 used ? " " : "", word))
			return screen_fail(EXIT_USAGE, "the settings are over %d bytes long",
			                   ASSIGNMENTS_SIZE - 1);
	}

	int err = session_run(&session, "set",
	                      json_pack("{so}", "assignments", message_bytes(assignments)));

	if (!has_flag(arguments, FLAG_JSON)) {
		session_print_findings(&session, MAX_FINDINGS_SHOWN, true);
		if (!err)
			print_settings(session.result);
	}

	int status = session_report(&session, arguments, err);

	session_close(&session);
	return status;
}
