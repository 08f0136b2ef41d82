/* The doctor command. It tests a machine and a bucket, before a mount or for a running one. */
#include "backends/health.h"
#include "backends/open.h"
#include "tools/tierctl/hazards.h"
#include "tools/tierctl/machine.h"
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/memory_limit.h"
#include "util/mounts.h"
#include "util/state.h"
#include "util/text.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define INDENT 22
/* The daemon's default --upload-workers and --download-workers, together. */
#define DEFAULT_TRANSFERS 40

static void examine_remote(json_t *checks, const struct arguments *arguments)
{
	const struct remote_config config = {
	        .url = arguments->flags[FLAG_REMOTE].text,
	        .endpoint = arguments->flags[FLAG_ENDPOINT].text,
	        .region = arguments->flags[FLAG_REGION].text,
	        .profile = arguments->flags[FLAG_PROFILE].text,
	        .sse = arguments->flags[FLAG_SSE].text,
	        .sse_kms_key = arguments->flags[FLAG_SSE_KMS_KEY].text,
	        .anonymous = has_flag(arguments, FLAG_ANONYMOUS),
	        .read_only = has_flag(arguments, FLAG_READ_ONLY),
	        .upload_workers = 1,
	};
	struct problem problem;
	struct remote *remote;

	if (!config.url) {
		health_add(checks, "bucket", VERDICT_SKIPPED,
		           "give --remote URL, or a mount's path");
	} else if (remote_open(&config, &remote, &problem)) {
		health_add(checks, "bucket", VERDICT_FAILED, "%s", problem.text);
	} else {
		health_check_remote(checks, remote, config.read_only, NULL);
		remote_close(remote);
	}
}

static void examine_machine(json_t *checks, const struct arguments *arguments)
{
	char usual[PATH_MAX];

	machine_check_fuse(checks);
	machine_check_fast_paths(checks);
	hazards_check_mappings(checks, machine_kernel().release);
	hazards_check_room(checks, memory_limit(),
	                   has_flag(arguments, FLAG_REMOTE) ? DEFAULT_TRANSFERS : 0);
	hazards_check_logout(checks, "/", geteuid(), "/dev/shm");
	if (has_flag(arguments, FLAG_DISK_DIR))
		machine_check_folder(checks, &as_disk_dir, arguments->flags[FLAG_DISK_DIR].text);
	else if (state_folder(usual))
		machine_check_folder(checks, &as_disk_dir, usual);
	else
		health_add(checks, "disk_dir", VERDICT_FAILED,
		           "this user has no home; give --disk-dir");
	examine_remote(checks, arguments);
}

/* A running daemon has tried each fast path, so its status is more reliable than a probe. */
static void examine_fast_paths(json_t *checks, const json_t *status)
{
	static const char *const names[] = {"passthrough", "huge_pages", "io_uring", "direct_io"};

	for (size_t i = 0; i < COUNT_OF(names); i++) {
		const json_t *path =
		        json_object_get(json_object_get(status, "fast_paths"), names[i]);

		if (json_is_true(json_object_get(path, "on")))
			health_add(checks, names[i], VERDICT_OK, "on");
		else
			health_add(checks, names[i], VERDICT_WARNING, "off: %s",
			           message_get_text(path, "why_not"));
	}
}

static void examine_hazards(json_t *checks, const json_t *status)
{
	const json_t *limits = json_object_get(status, "limits");

	if (json_is_true(json_object_get(status, "page_cache")))
		health_add(checks, "page_cache", VERDICT_WARNING,
		           "reads keep a second copy in it, which each open drops; "
		           "use Linux 6.6 or later, without --page-cache");
	else
		hazards_check_mappings(checks, machine_kernel().release);
	/* An older daemon reports neither its limit nor its user. */
	if (json_object_get(limits, "machine_memory_bytes"))
		hazards_check_margin(checks, message_get_count(limits, "machine_memory_bytes"),
		                     message_get_count(limits, "memory_needed_bytes"));
	hazards_check_logout(checks, "/", (uid_t)message_get_count(status, "uid"),
	                     message_get_text(status, "memory_dir"));
	hazards_check_guard(checks, status);
	if (json_is_true(json_object_get(status, "foreign_callers")))
		health_add(checks, "callers", VERDICT_WARNING,
		           "some are outside the daemon's PID namespace, so it cannot tell them "
		           "apart or see them killed; run it with hostPID: true or --pid=host");
}

/* A drive that does not answer the daemon is not touched, since it would hold this process too. */
static void examine_drives(json_t *checks, const json_t *status)
{
	const json_t *drives = json_object_get(status, "disks");

	/* An older daemon has one drive, and lists none. */
	if (!drives)
		machine_check_folder(checks, &as_disk_dir, message_get_text(status, "disk_dir"));
	for (size_t i = 0; i < json_array_size(drives); i++) {
		const json_t *drive = json_array_get(drives, i);
		const struct folder_role *role = i ? &as_extra_disk : &as_disk_dir;
		const char *dir = message_get_text(drive, "dir");
		const char *failure = message_get_text(drive, "failure");

		if (failure[0])
			health_add(checks, role->check, VERDICT_FAILED, "%s: %s", dir, failure);
		else if (json_number_value(json_object_get(drive, "silent_seconds")) > 0)
			health_add(checks, role->check, VERDICT_WARNING,
			           "%s is slow to answer; look at the kernel's log", dir);
		else
			machine_check_folder(checks, role, dir);
	}
	if (message_get_count(json_object_get(status, "gauges"), "catalog_offline"))
		health_add(checks, "catalog", VERDICT_FAILED,
		           "it takes no changes, so only `cache` directories can be changed; "
		           "the daemon's log says what to do");
}

static void examine_as_owner(json_t *checks, const char *path, const json_t *status)
{
	struct session session = {.path = path};
	int err = session_run(&session, "doctor", json_object());

	if (!err)
		examine_drives(checks, status);
	if (err)
		health_add(checks, "bucket", err == -EPERM ? VERDICT_SKIPPED : VERDICT_FAILED, "%s",
		           session.problem.text);
	else if (!message_get_text(status, "remote")[0])
		health_add(checks, "bucket", VERDICT_SKIPPED, "this mount has no remote");
	if (!err && json_array_extend(checks, json_object_get(session.result, "checks")))
		health_add(checks, "bucket", VERDICT_FAILED, "the daemon's answer makes no sense");
	session_close(&session);
}

static void examine_mount(json_t *checks, const char *path)
{
	struct session session = {.path = path};

	if (mounts_ping(path) == -ETIMEDOUT) {
		health_add(checks, "fuse", VERDICT_FAILED,
		           "%s does not answer, and no keeper has replaced its server; "
		           "kill -9 its tierfs processes, and mount again",
		           path);
		return;
	}

	int err = session_run(&session, "status", json_object());

	if (err) {
		health_add(checks, "fuse", VERDICT_FAILED, "%s", session.problem.text);
		if (err == -EOPNOTSUPP)
			hazards_check_bare_folder(checks, path);
	} else {
		health_add(checks, "fuse", VERDICT_OK, "%s answers",
		           message_get_text(session.result, "mountpoint"));
		examine_fast_paths(checks, session.result);
		examine_hazards(checks, session.result);
		examine_as_owner(checks, path, session.result);
	}
	session_close(&session);
}

static bool has_verdict(const json_t *check, const char *verdict)
{
	return strcmp(message_get_text(check, "verdict"), verdict) == 0;
}

static void print_check(const json_t *check)
{
	enum style style = has_verdict(check, "ok")        ? STYLE_GOOD
	                   : has_verdict(check, "warning") ? STYLE_WARNING
	                   : has_verdict(check, "failed")  ? STYLE_BAD
	                                                   : STYLE_PLAIN;
	char label[INDENT], escaped[INDENT];

	text_format(label, sizeof(label), "%-9s%s", message_get_text(check, "verdict"),
	            message_get_text(check, "name"));
	screen_row(style, text_escape(escaped, sizeof(escaped), label), INDENT, "%s",
	           message_get_text(check, "detail"));
}

static bool describes_a_setup(const struct arguments *arguments)
{
	for (enum flag flag = FLAG_DISK_DIR; flag <= FLAG_READ_ONLY; flag++)
		if (has_flag(arguments, flag))
			return true;
	return false;
}

int command_doctor(const struct arguments *arguments)
{
	if (arguments->operand_count && describes_a_setup(arguments))
		return screen_fail(EXIT_USAGE, "a mount has its own folder and bucket; "
		                               "give its path or options, not both");

	json_t *checks = json_array();
	bool well = true;

	if (arguments->operand_count)
		examine_mount(checks, arguments->operands[0]);
	else
		examine_machine(checks, arguments);
	for (size_t i = 0; i < json_array_size(checks); i++) {
		well &= !has_verdict(json_array_get(checks, i), "failed");
		if (!has_flag(arguments, FLAG_JSON))
			print_check(json_array_get(checks, i));
	}
	if (has_flag(arguments, FLAG_JSON))
		well &= screen_json(json_pack("{sb sO}", "ok", well, "checks", checks));
	json_decref(checks);
	return well ? EXIT_SUCCESS : EXIT_FAILURE;
}
