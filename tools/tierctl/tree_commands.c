/* The commands that work through a file or a tree, and end with a tally. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/text.h"
#include "util/units.h"

#include <string.h>

#define MAX_FINDINGS_SHOWN 20

struct work {
	const char *label;   /* beside the progress bar */
	const char *outcome; /* printed after "3 files (1 GiB)"; NULL prints nothing */
	bool of_total;       /* print the amount to do, and not the amount done */
	bool lists;          /* the findings are the command's output, so print them all */
	json_t *fields;
};

static void print_outcome(const struct session *session, const struct work *work)
{
	const json_t *tally = session->result;
	uint64_t files = message_get_count(tally, work->of_total ? "total_files" : "files");
	uint64_t bytes = message_get_count(tally, work->of_total ? "total_bytes" : "bytes");

	screen_print("%s: %s (%s) %s", session->path, screen_plural(files, "file").text,
	             units_size(bytes).text, work->outcome);
}

static int run_work(const struct arguments *arguments, const char *path, const struct work *work)
{
	struct session session = {
	        .path = path, .label = work->label, .deadline = arguments->deadline};
	int err = session_run(&session, arguments->command, work->fields);

	if (!has_flag(arguments, FLAG_JSON)) {
		session_print_findings(&session, work->lists ? SIZE_MAX : MAX_FINDINGS_SHOWN,
		                       !work->lists);
		if (!err && work->outcome)
			print_outcome(&session, work);
	}

	int status = session_report(&session, arguments, err);

	session_close(&session);
	return status;
}

static int sync_path(const struct arguments *arguments, const char *path)
{
	return run_work(arguments, path,
	                &(struct work){.label = "syncing", .fields = json_object()});
}

int command_sync(const struct arguments *arguments)
{
	return run_on_each_path(arguments, sync_path);
}

static bool goes_to(const struct arguments *arguments, const char *tier)
{
	return has_flag(arguments, FLAG_TO) && strcmp(arguments->flags[FLAG_TO].text, tier) == 0;
}

static int warm_path(const struct arguments *arguments, const char *path)
{
	bool pin = has_flag(arguments, FLAG_PIN), no_wait = has_flag(arguments, FLAG_NO_WAIT);
	bool disk = goes_to(arguments, "disk");
	char outcome[64];

	text_format(outcome, sizeof(outcome), "%s%s%s", no_wait ? "will be " : "",
	            disk ? "on disk" : "in memory", pin ? ", pinned" : "");
	return run_work(arguments, path,
	                &(struct work){
	                        .label = "warming",
	                        .outcome = outcome,
	                        .of_total = no_wait,
	                        .fields = json_pack("{ss sb sb}", "to", disk ? "disk" : "memory",
	                                            "pin", pin, "no_wait", no_wait),
	                });
}

int command_warm(const struct arguments *arguments)
{
	if (has_flag(arguments, FLAG_TO) && !goes_to(arguments, "memory") &&
	    !goes_to(arguments, "disk"))
		return screen_fail(EXIT_USAGE, "warm takes --to memory or --to disk");
	return run_on_each_path(arguments, warm_path);
}

static int unpin_path(const struct arguments *arguments, const char *path)
{
	return run_work(arguments, path,
	                &(struct work){.label = "unpinning",
	                               .outcome = "unpinned",
	                               .fields = json_object()});
}

int command_unpin(const struct arguments *arguments)
{
	return run_on_each_path(arguments, unpin_path);
}

static int evict_path(const struct arguments *arguments, const char *path)
{
	return run_work(arguments, path,
	                &(struct work){
	                        .label = "evicting",
	                        .outcome = goes_to(arguments, "disk") ? "evicted to disk"
	                                                              : "evicted to the remote",
	                        .fields = json_pack("{ss}", "to", arguments->flags[FLAG_TO].text),
	                });
}

int command_evict(const struct arguments *arguments)
{
	if (!goes_to(arguments, "disk") && !goes_to(arguments, "remote"))
		return screen_fail(EXIT_USAGE, "evict needs --to disk or --to remote");
	return run_on_each_path(arguments, evict_path);
}

static int gc_path(const struct arguments *arguments, const char *path)
{
	int64_t age = arguments->flags[FLAG_OLDER_THAN].number;
	int64_t size = arguments->flags[FLAG_MAX_SIZE].number;
	bool dry_run = has_flag(arguments, FLAG_DRY_RUN);

	return run_work(arguments, path,
	                &(struct work){
	                        .label = "collecting",
	                        .outcome = dry_run ? "would be deleted" : "deleted",
	                        .lists = dry_run,
	                        .fields = json_pack("{sb so* so* sb}", "by_use",
	                                            has_flag(arguments, FLAG_BY_USE), "older_than",
	                                            age < 0 ? NULL : json_integer(age), "max_size",
	                                            size < 0 ? NULL : json_integer(size), "dry_run",
	                                            dry_run),
	                });
}

int command_gc(const struct arguments *arguments)
{
	if (!has_flag(arguments, FLAG_OLDER_THAN) && !has_flag(arguments, FLAG_MAX_SIZE))
		return screen_fail(EXIT_USAGE, "gc needs --older-than TIME or --max-size SIZE");
	return run_on_each_path(arguments, gc_path);
}

static int refresh_path(const struct arguments *arguments, const char *path)
{
	return run_work(arguments, path,
	                &(struct work){.label = "listing", .fields = json_object()});
}

int command_refresh(const struct arguments *arguments)
{
	return run_on_each_path(arguments, refresh_path);
}

static int check_path(const struct arguments *arguments, const char *path)
{
	return run_work(
	        arguments, path,
	        &(struct work){
	                .label = "checking",
	                .outcome = "checked, and sound",
	                .lists = true,
	                .fields = json_pack("{sb}", "repair", has_flag(arguments, FLAG_REPAIR)),
	        });
}

int command_check(const struct arguments *arguments)
{
	return run_on_each_path(arguments, check_path);
}
