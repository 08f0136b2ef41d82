/* Opens and closes the parts of this folder, and passes each finished request on to them. */
#include "fs/metrics/private.h"

#include "util/log.h"

#include <assert.h>
#include <stdlib.h>

static int check(int err, bool strict, const struct problem *problem)
{
	if (err && !strict)
		log_warn("%s", problem->text);
	return strict ? err : 0;
}

int metrics_open(const struct options *options, const struct descriptors *inherited, bool strict,
                 struct metrics **out, struct problem *problem)
{
	struct metrics *metrics = calloc(1, sizeof(*metrics));
	int err = 0;

	if (!metrics || latency_create(&metrics->latency)) {
		free(metrics);
		return problem_set(problem, -ENOMEM, "out of memory");
	}
	metrics->options = options;
	if (options->metrics)
		err = http_open(options->metrics, descriptors_find(inherited, "metrics"),
		                prometheus_print, metrics, &metrics->http, problem);
	err = check(err, strict, problem);
	if (!err && options->access_log)
		err = access_log_open(options->access_log, ACCESS_LOG_ROTATE_AT,
		                      &metrics->access_log, problem);
	err = check(err, strict, problem);
	if (err) {
		metrics_stop(metrics);
		metrics_close(metrics);
		return err;
	}
	*out = metrics;
	return 0;
}

void metrics_keep(const struct metrics *metrics, struct descriptors *kept)
{
	if (metrics->http)
		descriptors_add(kept, "metrics", http_socket(metrics->http));
}

void metrics_start(struct metrics *metrics, const struct metrics_sources *sources)
{
	assert(!metrics->sources.mount && sources->mount && sources->engine);
	metrics->sources = *sources;
	if (metrics->http)
		http_set_ready(metrics->http);
}

void metrics_stop(struct metrics *metrics)
{
	if (metrics->http)
		http_close(metrics->http);
	metrics->http = NULL;
}

void metrics_close(struct metrics *metrics)
{
	assert(!metrics->http);
	if (metrics->access_log)
		access_log_close(metrics->access_log);
	free(metrics->latency);
	free(metrics);
}

bool metrics_want_paths(const struct metrics *metrics)
{
	return metrics->access_log != NULL;
}

void metrics_record(const struct metrics *metrics, struct engine *engine,
                    const struct mount_event *event)
{
	latency_record(metrics->latency, event);
	if (metrics->access_log) {
		char path[PATH_MAX];
		int err = engine_path(engine, event->ino, path, sizeof(path));

		access_log_add(metrics->access_log, event, err ? NULL : path);
	}
}

void metrics_reopen_log(struct metrics *metrics)
{
	if (metrics->access_log)
		access_log_reopen(metrics->access_log);
}

uint64_t metrics_dropped_lines(const struct metrics *metrics)
{
	return metrics->access_log ? access_log_dropped(metrics->access_log) : 0;
}
