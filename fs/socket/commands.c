#include "fs/socket/commands.h"

#include "backends/health.h"
#include "fs/socket/traffic.h"
#include "util/log.h"

#include <string.h>
#include <unistd.h>

struct job {
	const struct control_targets *targets;
	const struct request *request;
	struct caller caller;
	int socket;
	struct stat target;
	struct report report;
	json_t *result; /* if NULL, the report's tally is sent */
};

bool caller_is_privileged(const struct caller *caller)
{
	return caller->uid == 0 || caller->uid == geteuid();
}

/* A failure is only logged: if the client has gone, the caller's cancel ends the work. */
static void send_message(int socket, json_t *message)
{
	int err = message_send(socket, message);

	if (err)
		log_debug("cannot answer tierctl: %s", strerror(-err));
}

static json_t *tally_json(const struct tally *tally)
{
	return json_pack("{so so so so so}", "files", message_count(tally->files), "bytes",
	                 message_count(tally->bytes), "total_files",
	                 message_count(tally->total_files), "total_bytes",
	                 message_count(tally->total_bytes), "failures",
	                 message_count(tally->failures));
}

static void send_progress(void *context, const struct tally *tally)
{
	const struct job *job = context;

	send_message(job->socket, json_pack("{so}", "progress", tally_json(tally)));
}

static void send_finding(void *context, const char *path, const char *what)
{
	const struct job *job = context;

	send_message(job->socket, json_pack("{s{so so}}", "finding", "path", message_text(path),
	                                    "what", message_text(what)));
}

void commands_send_result(int socket, int err, const struct problem *problem, json_t *result)
{
	const char *why = problem && problem->text[0] ? problem->text : strerror(-err);

	send_message(socket, json_pack("{s{si so* so*}}", "done", "errno", -err, "error",
	                               err ? message_text(why) : NULL, "result", result));
}

static int set_result(struct job *job, json_t *result)
{
	job->result = result;
	return result ? 0 : -ENOMEM;
}

static int run_stat(struct job *job)
{
	struct placement at;
	int err = engine_locate(job->targets->engine, &job->caller, job->target.st_ino, &at,
	                        &job->report);

	if (err)
		return err;

	bool tree = S_ISDIR(job->target.st_mode);
	bool pinned = tree ? at.files && at.pinned_files == at.files : at.pinned != TIER_NONE;

	/* clang-format off */
	return set_result(job, json_pack("{ss so so so so so ss sb ss? so so so}",
	        "type", tree ? "directory" : "file",
	        "files", message_count(at.files),
	        "size", message_count(at.size),
	        "memory_bytes", message_count(at.memory_bytes),
	        "disk_bytes", message_count(at.disk_bytes),
	        "remote_bytes", message_count(at.remote_bytes),
	        "class", settings_class_name(at.class),
	        "pinned", pinned,
	        "pinned_to", tree ? NULL : request_tier_name(at.pinned),
	        "pinned_files", message_count(at.pinned_files),
	        "hits", message_count(at.hits),
	        "last_use", at.files ? json_integer(at.last_use / SECOND) : json_null()));
	/* clang-format on */
}

static void send_directory_use(void *context, const struct directory_use *use)
{
	const struct job *job = context;

	send_message(job->socket,
	             json_pack("{so}", "row", directory_use_json(use, job->request->placement)));
}

static int run_advise(struct job *job)
{
	struct engine_status status;
	struct advice advice;
	int err = engine_advise(job->targets->engine, &advice);

	if (err)
		return err;
	engine_status(job->targets->engine, &status);
	return set_result(job, advice_json(&advice, &status));
}

static json_t *settings_json(const struct settings *settings)
{
	json_t *values = json_object(), *own = json_array();
	bool ok = true;

	for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
		const char *name = settings_name(setting);
		char value[SETTINGS_TEXT_SIZE];

		settings_value(settings, setting, value, sizeof(value));
		ok &= json_object_set_new(values, name, json_string(value)) == 0;
		if (settings->given & 1U << setting)
			ok &= json_array_append_new(own, json_string(name)) == 0;
	}

	json_t *result = ok ? json_pack("{sO sO}", "settings", values, "set_here", own) : NULL;

	json_decref(values);
	json_decref(own);
	return result;
}

static int run_set(struct job *job)
{
	struct engine *engine = job->targets->engine;
	const char *assignments = job->request->assignments;
	struct settings settings;
	int err = 0;

	if (!S_ISDIR(job->target.st_mode))
		return problem_set(
		        &job->report.problem, -ENOTDIR,
		        "settings belong to directories; name the one that holds this file");
	if (assignments[0])
		err = engine_set(engine, &job->caller, job->target.st_ino, assignments,
		                 &job->report);
	else if (!engine_permits(&job->caller, &job->target, R_OK))
		err = -EACCES;
	if (!err)
		err = engine_settings(engine, job->target.st_ino, &settings);
	return err ? err : set_result(job, settings_json(&settings));
}

/* The daemon tests the bucket itself, as tierctl may have other credentials, proxies or routes. */
static int run_doctor(struct job *job)
{
	const struct control_targets *targets = job->targets;

	if (!caller_is_privileged(&job->caller))
		return problem_set(&job->report.problem, -EPERM,
		                   "only root or the user who mounted it may test its bucket");

	json_t *checks = json_array();

	if (targets->remote)
		health_check_remote(checks, targets->remote, targets->options->read_only,
		                    &job->caller.cancel);
	fleet_examine(targets->fleet, checks, &job->caller.cancel);
	return set_result(job, json_pack("{so}", "checks", checks));
}

static int run_peers(struct job *job)
{
	if (!caller_is_privileged(&job->caller))
		return problem_set(&job->report.problem, -EPERM,
		                   "only root or the user who mounted it may list its peers");
	return fleet_list(job->targets->fleet, job->request->after, &job->caller.cancel,
	                  &job->result, &job->report.problem);
}

static int run_on_target(struct job *job)
{
	const struct request *request = job->request;
	const struct warm_request warm = {request->to, request->pin, request->no_wait};
	const struct caller *caller = &job->caller;
	struct engine *engine = job->targets->engine;
	struct report *report = &job->report;
	uint64_t ino = job->target.st_ino;

	switch (request->command) {
	case COMMAND_sync:
		return engine_sync(engine, caller, ino, report);
	case COMMAND_stat:
		return run_stat(job);
	case COMMAND_top:
		return engine_top(engine, caller, ino, request->placement, send_directory_use,
		                  report);
	case COMMAND_warm:
		return engine_warm(engine, caller, ino, &warm, report);
	case COMMAND_unpin:
		return engine_unpin(engine, caller, ino, report);
	case COMMAND_evict:
		return engine_evict(engine, caller, ino, request->to, report);
	case COMMAND_set:
		return run_set(job);
	case COMMAND_gc:
		return engine_gc(engine, caller, ino, &request->gc, report);
	case COMMAND_refresh:
		return engine_refresh(engine, caller, ino, report);
	case COMMAND_check:
		return engine_check(engine, caller, ino, request->repair, report);
	default:
		return -EINVAL;
	}
}

/* Returns true if the request changes settings or deletes files, as opposed to moving data. */
static bool alters_files(const struct request *request)
{
	return (request->command == COMMAND_set && request->assignments[0]) ||
	       (request->command == COMMAND_gc && !request->gc.dry_run);
}

static int run_job(struct job *job)
{
	const struct control_targets *targets = job->targets;
	const struct request *request = job->request;
	struct attributes found;

	if (request->command == COMMAND_status)
		return set_result(job, metrics_status_json(targets->metrics,
		                                           caller_is_privileged(&job->caller)));
	if (request->command == COMMAND_advise)
		return run_advise(job);
	if (request->command == COMMAND_doctor)
		return run_doctor(job);
	if (request->command == COMMAND_peers)
		return run_peers(job);
	if (targets->options->mounted_ro && alters_files(request))
		return problem_set(&job->report.problem, -EROFS, "it was mounted with -o ro");

	int err = engine_resolve(targets->engine, &job->caller, ENGINE_ROOT, request->path, &found);

	if (err)
		return err;
	job->target = found.stat;
	err = run_on_target(job);
	if (request->command != COMMAND_stat && request->command != COMMAND_top)
		mount_flush_invalidations(targets->mount);
	return err;
}

void commands_run(const struct control_targets *targets, const struct request *request,
                  const struct caller *peer, int socket)
{
	struct job job = {
	        .targets = targets,
	        .request = request,
	        .caller = *peer,
	        .socket = socket,
	        .report = {.progress = send_progress, .finding = send_finding, .context = &job},
	};

	if (request->timeout >= 0)
		job.caller.cancel.deadline = clock_now() + request->timeout;

	int err = run_job(&job);

	commands_send_result(socket, err, &job.report.problem,
	                     job.result ? job.result : tally_json(&job.report.tally));
}
