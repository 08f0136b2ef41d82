/* The daemon's metrics in Prometheus's text format. Anyone may read them, so they name no file. */
#include "cache/traffic.h"
#include "fs/metrics/private.h"
#include "util/log.h"
#include "util/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void declare(FILE *out, const char *name, const char *type, const char *help)
{
	fprintf(out, "# HELP tierfs_%s %s.\n# TYPE tierfs_%s %s\n", name, help, name, type);
}

static void print_single(FILE *out, const char *name, const char *type, const char *help,
                         uint64_t value)
{
	declare(out, name, type, help);
	fprintf(out, "tierfs_%s %" PRIu64 "\n", name, value);
}

static void print_labelled(FILE *out, const char *name, const char *label, const char *which,
                           uint64_t value)
{
	fprintf(out, "tierfs_%s{%s=\"%s\"} %" PRIu64 "\n", name, label, which, value);
}

static void print_label_text(FILE *out, const char *text)
{
	char escaped[4 * PATH_MAX];

	for (const char *at = text_escape(escaped, sizeof(escaped), text); *at; at++)
		fprintf(out, "%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
}

static void print_identity(FILE *out, const struct metrics *metrics,
                           const struct engine_status *engine)
{
	struct mount_status mount;

	declare(out, "info", "gauge", "Always 1; the labels say which daemon this is");
	fputs("tierfs_info{version=\"" TIERFS_VERSION "\",mountpoint=\"", out);
	print_label_text(out, metrics->sources.mountpoint);
	fputs("\"} 1\n", out);
	print_single(out, "uptime_seconds", "gauge", "Time since the daemon started",
	             (uint64_t)((clock_now() - metrics->sources.started) / SECOND));

	mount_status(metrics->sources.mount, &mount);
	declare(out, "fast_path", "gauge", "1 for each fast path that is on");
	print_labelled(out, "fast_path", "name", "passthrough", mount.passthrough);
	print_labelled(out, "fast_path", "name", "direct_writes", mount.direct_writes);
	print_labelled(out, "fast_path", "name", "huge_pages", engine->huge_pages);
	print_labelled(out, "fast_path", "name", "io_uring", engine->io_uring);
	print_labelled(out, "fast_path", "name", "direct_io", engine->direct_io);
}

static void print_engine(FILE *out, const struct engine_status *engine)
{
#define X(name, help) print_single(out, #name "_total", "counter", help, engine->counters.name);
	ENGINE_COUNTERS(X)
#undef X
#define X(name, help) print_single(out, #name, "gauge", help, engine->gauges.name);
	ENGINE_GAUGES(X)
#undef X
}

static void print_drives(FILE *out, const struct engine_status *engine)
{
	static const struct {
		const char *name, *help;
	} families[] = {
	        {"drive_limit_bytes", "Bound of each drive of the disk tier"},
	        {"drive_used_bytes", "Bytes on each drive"},
	        {"drive_failed", "1 while the drive is missing, gives errors or is frozen"},
	        {"drive_silent_seconds", "How long the drive has held a request, if over a second"},
	};

	for (size_t family = 0; family < COUNT_OF(families); family++) {
		declare(out, families[family].name, "gauge", families[family].help);
		for (size_t i = 0; i < engine->drive_count; i++) {
			const struct drive_status *drive = &engine->drives[i];
			const uint64_t values[] = {drive->limit, drive->used,
			                           drive->failure != NULL,
			                           (uint64_t)(drive->silent_for / SECOND)};

			fprintf(out, "tierfs_%s{dir=\"", families[family].name);
			print_label_text(out, drive->dir);
			fprintf(out, "\"} %" PRIu64 "\n", values[family]);
		}
	}
}

/* Two paths could look alike once escaped, and Prometheus refuses a series that comes twice. */
static void print_directory(FILE *out, const char *name, const struct metered_directory *dir,
                            uint64_t value)
{
	char escaped[4 * sizeof(dir->path)];

	fprintf(out, "tierfs_%s{dir=\"", name);
	if (dir->has_path && !strcmp(text_escape(escaped, sizeof(escaped), dir->path), dir->path)) {
		fputc('/', out);
		print_label_text(out, dir->path);
	} else {
		fprintf(out, "%" PRIu64, dir->ino);
	}
	fprintf(out, "\"} %" PRIu64 "\n", value);
}

/* Without memory, this scrape goes without them. */
static void print_directories(FILE *out, struct engine *engine)
{
	struct metered_directory *dirs = calloc(MAX_METERED_DIRECTORIES, sizeof(*dirs));
	size_t count = dirs ? engine_metered_directories(engine, dirs) : 0;

#define FAMILY(name, type, help, field)    \
	declare(out, name, type, help);    \
	for (size_t i = 0; i < count; i++) \
		print_directory(out, name, &dirs[i], dirs[i].field);
#define X(name, help) FAMILY("directory_" #name, "gauge", help, name)
	DIRECTORY_GAUGES(X)
#undef X
#define X(name, help) FAMILY("directory_" #name "_total", "counter", help, traffic.name)
	TRAFFIC_COUNTERS(X)
#undef X
#undef FAMILY
	free(dirs);
}

static void print_remote(FILE *out, const struct remote_stats *remote)
{
	static const struct {
		const char *name, *help;
	} families[] = {
	        {"remote_requests_total", "Requests to the remote, every attempt counted"},
	        {"remote_failures_total", "Requests to the remote that failed"},
	        {"remote_sent_bytes_total", "Bytes sent to the remote"},
	        {"remote_received_bytes_total", "Bytes received from the remote"},
	};

	for (size_t family = 0; family < COUNT_OF(families); family++) {
		declare(out, families[family].name, "counter", families[family].help);
		for (enum remote_kind i = 0; i < REMOTE_KIND_COUNT; i++) {
			const uint64_t values[] = {
			        remote->kinds[i].requests, remote->kinds[i].failures,
			        remote->kinds[i].bytes_sent, remote->kinds[i].bytes_received};

			print_labelled(out, families[family].name, "kind", remote_kind_name(i),
			               values[family]);
		}
	}
	print_single(out, "remote_retries_total", "counter", "Requests that were sent again",
	             remote->retries);
	print_single(out, "remote_hedges_total", "counter",
	             "Second requests sent because the first was slow", remote->hedges);
}

static void print_fleet(FILE *out, const struct fleet *fleet)
{
	struct fleet_figures now;

	fleet_measure(fleet, &now);
#define X(name, help) print_single(out, #name, "gauge", help, now.name);
	FLEET_GAUGES(X)
#undef X
#define X(name, help) print_single(out, #name "_total", "counter", help, now.name);
	FLEET_COUNTERS(X)
#undef X
#define X(name, help) print_single(out, "peer_" #name "_total", "counter", help, now.peers.name);
	PEER_STATS(X)
#undef X
}

static void print_histogram(FILE *out, const char *op, const struct histogram *histogram)
{
	const char *name = "tierfs_request_duration_seconds";
	uint64_t so_far = 0;

	for (size_t i = 0; i < LATENCY_BOUNDS; i++) {
		so_far += histogram->buckets[i];
		fprintf(out, "%s_bucket{op=\"%s\",le=\"%g\"} %" PRIu64 "\n", name, op,
		        (double)latency_bounds[i] / (double)SECOND, so_far);
	}
	fprintf(out, "%s_bucket{op=\"%s\",le=\"+Inf\"} %" PRIu64 "\n", name, op, histogram->count);
	fprintf(out, "%s_sum{op=\"%s\"} %.9f\n", name, op,
	        (double)histogram->nanoseconds / (double)SECOND);
	fprintf(out, "%s_count{op=\"%s\"} %" PRIu64 "\n", name, op, histogram->count);
}

static void print_requests(FILE *out, struct latency *latency)
{
	struct histogram histograms[MOUNT_OP_COUNT];

	declare(out, "request_duration_seconds", "histogram",
	        "Time that the daemon took to answer the kernel, or a step of a library call");
	for (enum mount_op op = 0; op < MOUNT_OP_COUNT; op++) {
		latency_read(latency, op, &histograms[op]);
		print_histogram(out, latency_op_name(op), &histograms[op]);
	}
	declare(out, "request_failures_total", "counter",
	        "Requests answered with EIO, ENOSPC or ENOMEM");
	for (enum mount_op op = 0; op < MOUNT_OP_COUNT; op++)
		print_labelled(out, "request_failures_total", "op", latency_op_name(op),
		               histograms[op].failures);
}

void prometheus_print(void *context, FILE *out)
{
	const struct metrics *metrics = context;
	struct engine_status engine;

	engine_status(metrics->sources.engine, &engine);
	print_identity(out, metrics, &engine);
	print_engine(out, &engine);
	print_drives(out, &engine);
	print_remote(out, &engine.remote);
	print_fleet(out, metrics->sources.fleet);
	print_directories(out, metrics->sources.engine);
	print_requests(out, metrics->latency);
	print_single(out, "server_restarts_total", "counter",
	             "Times that the server was replaced under the mount",
	             metrics->sources.restarts);
	print_single(out, "log_dropped_total", "counter", "Lines that the log could not take",
	             log_dropped());
	print_single(out, "access_log_dropped_total", "counter",
	             "Lines that the access log could not take", metrics_dropped_lines(metrics));
}
