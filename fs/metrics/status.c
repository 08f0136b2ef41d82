/* The daemon's status, as JSON for tierctl and as log lines at the start. */
#include "cache/admin.h"
#include "fs/metrics/private.h"
#include "util/io.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/message.h"
#include "util/units.h"

#include <sys/resource.h>
#include <unistd.h>

#define FAST_PATHS 5

struct fast_path {
	const char *name;
	bool on;
	const char *why_not;
};

struct snapshot {
	struct engine_status engine;
	struct mount_status mount;
	struct fast_path fast_paths[FAST_PATHS];
};

static void take_snapshot(const struct metrics *metrics, struct snapshot *out)
{
	const struct engine_status *engine = &out->engine;
	const struct mount_status *mount = &out->mount;
	struct fast_path *path = out->fast_paths;

	engine_status(metrics->sources.engine, &out->engine);
	mount_status(metrics->sources.mount, &out->mount);
	path[0] = (struct fast_path){"passthrough", mount->passthrough, mount->passthrough_why};
	path[1] = (struct fast_path){"huge_pages", engine->huge_pages, engine->huge_pages_why};
	path[2] = (struct fast_path){"io_uring", engine->io_uring, engine->io_uring_why};
	path[3] = (struct fast_path){"direct_io", engine->direct_io, engine->direct_io_why};
	path[4] = (struct fast_path){"direct_writes", mount->direct_writes,
	                             "--direct-writes turns it on"};
}

/* Adds a field. Any failure gives NULL, and so does a NULL object, so a chain needs one check. */
static json_t *add_field(json_t *object, const char *name, json_t *value)
{
	if (json_object_set_new(object, name, value) == 0)
		return object;
	json_decref(object);
	return NULL;
}

static json_t *add_item(json_t *array, json_t *value)
{
	if (json_array_append_new(array, value) == 0)
		return array;
	json_decref(array);
	return NULL;
}

static json_t *text_or_null(const char *text)
{
	return text ? message_text(text) : json_null();
}

static json_t *seconds(int64_t nanoseconds)
{
	return json_real((double)nanoseconds / (double)SECOND);
}

static json_t *counters_json(const struct engine_counters *counters)
{
	json_t *object = json_object();

#define X(name, help) object = add_field(object, #name, message_count(counters->name));
	ENGINE_COUNTERS(X)
#undef X
	return object;
}

static json_t *gauges_json(const struct engine_gauges *gauges)
{
	json_t *object = json_object();

#define X(name, help) object = add_field(object, #name, message_count(gauges->name));
	ENGINE_GAUGES(X)
#undef X
	return object;
}

static json_t *disks_json(const struct engine_status *engine)
{
	json_t *array = json_array();

	for (const struct drive_status *drive = engine->drives;
	     drive < engine->drives + engine->drive_count; drive++)
		array = add_item(
		        array, json_pack("{so so so ss so so sb}", "dir", message_text(drive->dir),
		                         "limit_bytes", message_count(drive->limit), "used_bytes",
		                         message_count(drive->used), "state",
		                         drive->failure ? "failed" : "ok", "failure",
		                         text_or_null(drive->failure), "silent_seconds",
		                         seconds(drive->silent_for), "draining", drive->draining));
	return array;
}

static json_t *remote_requests_json(const struct remote_stats *stats)
{
	json_t *object = json_object();

	for (enum remote_kind i = 0; i < REMOTE_KIND_COUNT; i++)
		object = add_field(
		        object, remote_kind_name(i),
		        json_pack("{so so so so}", "count", message_count(stats->kinds[i].requests),
		                  "failures", message_count(stats->kinds[i].failures), "sent_bytes",
		                  message_count(stats->kinds[i].bytes_sent), "received_bytes",
		                  message_count(stats->kinds[i].bytes_received)));
	return object;
}

static json_t *requests_json(struct latency *latency)
{
	json_t *object = json_object();

	for (enum mount_op op = 0; op < MOUNT_OP_COUNT; op++) {
		json_t *buckets = json_array();
		struct histogram histogram;

		latency_read(latency, op, &histogram);
		for (size_t i = 0; i <= LATENCY_BOUNDS; i++)
			buckets = add_item(buckets, message_count(histogram.buckets[i]));
		object = add_field(
		        object, latency_op_name(op),
		        json_pack("{so so so so}", "count", message_count(histogram.count),
		                  "failures", message_count(histogram.failures), "seconds",
		                  seconds((int64_t)histogram.nanoseconds), "buckets", buckets));
	}
	return object;
}

static json_t *bounds_json(void)
{
	json_t *array = json_array();

	for (size_t i = 0; i < LATENCY_BOUNDS; i++)
		array = add_item(array, seconds(latency_bounds[i]));
	return array;
}

static json_t *fast_paths_json(const struct fast_path *paths)
{
	json_t *object = json_object();

	for (size_t i = 0; i < FAST_PATHS; i++)
		object = add_field(object, paths[i].name,
		                   json_pack("{sb so}", "on", paths[i].on, "why_not",
		                             text_or_null(paths[i].on ? NULL : paths[i].why_not)));
	return object;
}

static json_t *limits_json(const struct metrics *metrics, const struct engine_status *engine)
{
	const struct options *options = metrics->options;
	json_t *object = json_object();
	uint64_t margin = memory_margin(options->memory, options_transfers(options));
	struct rlimit files;

	object = add_field(object, "upload_workers", message_count(engine->upload_workers));
	object = add_field(object, "download_workers", message_count(engine->download_workers));
	object = add_field(object, "part_size", message_count(options->part_size));
	object = add_field(object, "multipart_threshold",
	                   message_count(options->multipart_threshold));
	object = add_field(object, "refresh_seconds", seconds(engine->refresh));
	object = add_field(object, "drain_timeout_seconds", seconds(options->drain_timeout));
	object = add_field(object, "memory_files", message_count(engine->memory_file_limit));
	object = add_field(object, "machine_memory_bytes", message_count(options->machine_memory));
	object = add_field(object, "memory_needed_bytes", message_count(options->memory + margin));
	return add_field(object, "descriptors",
	                 getrlimit(RLIMIT_NOFILE, &files) ? json_null()
	                                                  : message_count(files.rlim_cur));
}

static json_t *last_error_json(bool privileged)
{
	struct problem problem;
	int64_t when = log_last_problem(&problem);

	if (!when)
		return json_null();
	return json_pack("{so so}", "age_seconds", seconds(clock_wall() - when), "message",
	                 text_or_null(privileged ? problem.text : NULL));
}

static json_t *identity_json(const struct metrics *metrics, const struct engine_status *engine)
{
	json_t *object = json_object();
	bool guarded = io_folder_is_read_only(metrics->sources.covered);

	object = add_field(object, "version", json_string(TIERFS_VERSION));
	object = add_field(object, "pid", json_integer(getppid()));
	object = add_field(object, "server_pid", json_integer(getpid()));
	object = add_field(object, "server_restarts", message_count(metrics->sources.restarts));
	object = add_field(object, "uid", message_count(geteuid()));
	object = add_field(object, "uptime_seconds",
	                   seconds(clock_now() - metrics->sources.started));
	object = add_field(object, "mountpoint", message_text(metrics->sources.mountpoint));
	/* An ordinary user must be able to write there to mount, so guards it between mounts. */
	if (guarded || (!geteuid() && metrics->sources.covered >= 0))
		object = add_field(object, "mountpoint_guarded", json_boolean(guarded));
	object = add_field(object, "memory_dir", message_text(engine->memory_dir));
	object = add_field(object, "disk_dir", message_text(metrics->sources.disk_dir));
	object = add_field(
	        object, "remote",
	        text_or_null(metrics->sources.remote ? remote_url(metrics->sources.remote) : NULL));
	object = add_field(object, "read_only", json_boolean(metrics->options->read_only));
	return add_field(object, "metrics",
	                 text_or_null(metrics->http ? http_address(metrics->http) : NULL));
}

json_t *metrics_status_json(const struct metrics *metrics, bool privileged)
{
	struct snapshot now;

	take_snapshot(metrics, &now);

	json_t *object = identity_json(metrics, &now.engine);

	object = add_field(object, "disks", disks_json(&now.engine));
	object = add_field(object, "fast_paths", fast_paths_json(now.fast_paths));
	object = add_field(object, "page_cache", json_boolean(now.mount.page_cache));
	object = add_field(object, "max_request_bytes", message_count(now.mount.max_io));
	object = add_field(object, "foreign_callers", json_boolean(now.mount.foreign_callers));
	object = add_field(object, "limits", limits_json(metrics, &now.engine));
	object = add_field(object, "counters", counters_json(&now.engine.counters));
	object = add_field(object, "gauges", gauges_json(&now.engine.gauges));
	object = add_field(object, "remote_requests", remote_requests_json(&now.engine.remote));
	object = add_field(object, "remote_retries", message_count(now.engine.remote.retries));
	object = add_field(object, "remote_hedges", message_count(now.engine.remote.hedges));
	object = add_field(object, "cluster", fleet_status_json(metrics->sources.fleet));
	object = add_field(object, "requests", requests_json(metrics->latency));
	object = add_field(object, "bucket_bounds_seconds", bounds_json());
	object = add_field(object, "lock_profile", lock_profile_json(metrics->sources.engine));
	object = add_field(object, "log_dropped", message_count(log_dropped()));
	object = add_field(object, "access_log_dropped",
	                   message_count(metrics_dropped_lines(metrics)));
	return add_field(object, "last_error", last_error_json(privileged));
}

void metrics_log_status(const struct metrics *metrics)
{
	struct snapshot now;

	take_snapshot(metrics, &now);
	log_info("tierfs %s mounted on %s, pid %d, server pid %d", TIERFS_VERSION,
	         metrics->sources.mountpoint, getppid(), getpid());
	log_info("memory: %s in %s", units_size(now.engine.gauges.memory_limit_bytes).text,
	         now.engine.memory_dir);
	for (size_t i = 0; i < now.engine.drive_count; i++)
		log_info("disk: %s in %s", units_size(now.engine.drives[i].limit).text,
		         now.engine.drives[i].dir);
	log_info("remote: %s%s",
	         metrics->sources.remote ? remote_url(metrics->sources.remote) : "none",
	         metrics->options->read_only ? ", read-only" : "");
	for (const struct fast_path *path = now.fast_paths; path < now.fast_paths + FAST_PATHS;
	     path++)
		log_info("%s: %s%s", path->name,
		         path->on ? "on" : "off: ", path->on ? "" : path->why_not);
	if (metrics->http)
		log_info("metrics: http://%s/metrics", http_address(metrics->http));
}
