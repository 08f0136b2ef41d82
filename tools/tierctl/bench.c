#include "tools/tierctl/bench.h"

#include "tools/tierctl/bench_run.h"
#include "tools/tierctl/screen.h"
#include "util/clock.h"
#include "util/io.h"
#include "util/text.h"
#include "util/units.h"

#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct bench {
	struct bench_plan plan;
	char path[PATH_MAX]; /* of the folder that holds the files */
	struct bench_target target;
	json_t *results;
	struct problem problem;
};

static int report(struct bench *bench, const struct bench_case *work, const char *step,
                  const struct bench_stats *stats)
{
	double seconds = (double)max_u64(stats->elapsed, 1) / SECOND;
	double rate = (double)stats->done / seconds, throughput = (double)stats->bytes / seconds;
	double p50 = durations_percentile(&stats->latency, 50) / MICROSECOND;
	double p99 = durations_percentile(&stats->latency, 99) / MICROSECOND;
	const char *api = bench_api_names[work->api];

	if (!bench->plan.json) {
		if (!json_array_size(bench->results))
			printf("%-7s %-10s %8s %7s %5s %8s %5s %7s %7s %6s\n", "API", "STEP",
			       "SIZE", "THREADS", "BATCH", "FILES/S", "GB/S", "P50 US", "P99 US",
			       "MISSED");
		printf("%-7s %-10s %8s %7" PRIu64 " %5" PRIu64 " %8.0f %5.2f %7.1f %7.1f %6" PRIu64
		       "\n",
		       api, step, units_size(work->size).text, work->threads, stats->batch, rate,
		       throughput / 1e9, p50, p99, stats->missed);
		fflush(stdout);
	}
	json_t *row =
	        json_pack("{ss ss sI sI sI sI sI sf sf sf sf sf}", "api", api, "step", step, "size",
	                  (json_int_t)work->size, "threads", (json_int_t)work->threads, "batch",
	                  (json_int_t)stats->batch, "files", (json_int_t)stats->done, "missed",
	                  (json_int_t)stats->missed, "seconds", seconds, "files_per_second", rate,
	                  "bytes_per_second", throughput, "p50_us", p50, "p99_us", p99);

	if (json_array_append_new(bench->results, row))
		return problem_set(&bench->problem, -ENOMEM, "out of memory");
	return 0;
}

static int run_steps(struct bench *bench, const struct bench_case *work)
{
	struct bench_stats stats;
	int err = 0;

	for (size_t i = 0; i < bench->plan.steps.count && !err; i++) {
		enum bench_step step = bench->plan.steps.values[i];

		if (step == STEP_VIEW && work->api != API_LIBRARY)
			continue;
		err = bench_measure(work, step, &stats, &bench->problem);
		if (!err && step != STEP_CHECK)
			err = report(bench, work, bench_step_names[step], &stats);
	}
	return err;
}

static int run_trace(struct bench *bench, const struct bench_case *work)
{
	struct bench_stats stats;
	int err = bench_replay(work, bench->plan.trace, &stats, &bench->problem);

	if (!err)
		err = report(bench, work, "replay", &stats);
	if (!err && !bench->plan.json)
		printf("%" PRIu64
		       " requests; %.1f %% of their blocks were read as a cached prefix\n",
		       stats.latency.total,
		       100.0 * (double)stats.done / (double)max_u64(stats.done + stats.missed, 1));
	return err;
}

static int remove_entry(void *context, int folder, const char *name)
{
	if (!unlinkat(folder, name, 0) || errno == ENOENT)
		return 0;
	int err = errno == EISDIR ? io_each_entry(folder, name, remove_entry, context) : -errno;

	if (!err && unlinkat(folder, name, AT_REMOVEDIR))
		err = -errno;
	return err;
}

/* Each case starts from an empty folder, so that a put never replaces a file. */
static int run_case(struct bench *bench, enum bench_api api, uint64_t size, uint64_t threads)
{
	const struct bench_plan *plan = &bench->plan;
	struct bench_case work = {
	        .target = &bench->target,
	        .api = api,
	        .size = size,
	        .threads = threads,
	        .first = plan->first,
	        .count = plan->count ? plan->count
	                             : max_u64(plan->total / round_up(size, 4 * KIB), 1),
	        .batch = plan->batch,
	        .time = plan->time,
	};
	int err = plan->trace ? run_trace(bench, &work) : run_steps(bench, &work);
	int left = plan->keep ? 0 : io_each_entry(bench->target.folder, ".", remove_entry, NULL);

	if (left && !err)
		err = problem_set(&bench->problem, left, "emptying %s: %s", bench->path,
		                  strerror(-left));
	return err;
}

static int run_cases(struct bench *bench)
{
	struct bench_plan *plan = &bench->plan;
	int err = 0;

	if (plan->trace) {
		plan->sizes.count = 1;
		plan->threads = (struct bench_list){{1}, 1};
	}
	for (size_t size = 0; size < plan->sizes.count; size++)
		for (size_t threads = 0; threads < plan->threads.count; threads++)
			for (size_t api = 0; api < plan->apis.count && !err; api++)
				err = run_case(bench, plan->apis.values[api],
				               plan->sizes.values[size],
				               plan->threads.values[threads]);
	return err;
}

static int choose_apis(struct bench *bench)
{
	struct bench_list *apis = &bench->plan.apis;

	if (!tierfs_connect(bench->path, NULL, &bench->target.client)) {
		if (!apis->count)
			*apis = (struct bench_list){{API_FILE, API_LIBRARY}, 2};
		return 0;
	}
	bench->target.client = NULL;
	for (size_t i = 0; i < apis->count; i++)
		if (apis->values[i] == API_LIBRARY)
			return problem_set(&bench->problem, -EINVAL, "--api library: %s",
			                   tierfs_error());
	*apis = (struct bench_list){{API_FILE}, 1};
	return 0;
}

static int open_folder(struct bench *bench)
{
	const struct bench_plan *plan = &bench->plan;
	char *path = bench->path;
	int err = 0;

	if (!*plan->folder)
		err = -ENOENT;
	else if (!text_format(path, sizeof bench->path, "%s/tierctl-bench%s", plan->folder,
	                      plan->keep ? "" : "-XXXXXX"))
		err = -ENAMETOOLONG;
	else if (plan->keep ? mkdir(path, 0755) && errno != EEXIST : !mkdtemp(path))
		err = -errno;
	if (!err) {
		bench->target.folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
		err = bench->target.folder < 0 ? -errno : 0;
	}
	if (err)
		return problem_set(&bench->problem, err, "cannot work in '%s': %s", plan->folder,
		                   strerror(-err));
	return 0;
}

static void on_signal(int number)
{
	(void)number;
	bench_interrupt();
}

static int run(struct bench *bench)
{
	/* The first signal ends the run and cleans up. A second one kills the process. */
	struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART};
	int err = open_folder(bench);

	if (err)
		return err;
	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	sigaction(SIGPIPE, &action, NULL);
	bench->target.nested = bench->plan.nested;
	err = choose_apis(bench);
	if (!err)
		err = run_cases(bench);
	if (bench->target.client)
		tierfs_disconnect(bench->target.client);
	close(bench->target.folder);
	if (!bench->plan.keep && rmdir(bench->path) && !err)
		err = problem_set(&bench->problem, -errno, "removing %s: %s", bench->path,
		                  strerror(errno));
	return err;
}

int bench_main(char **words)
{
	struct bench bench = {0};
	int status = 0;

	if (bench_plan_parse(&bench.plan, words, &bench.problem))
		return screen_fail(2, "%s", bench.problem.text);
	if (bench.plan.help) {
		bench_plan_print_help();
		return 0;
	}
	bench.results = json_array();
	if (run(&bench))
		status = screen_fail(1, "%s", bench.problem.text);
	else if (bench.plan.json && !screen_json(json_pack("{sO}", "results", bench.results)))
		status = 1;
	json_decref(bench.results);
	return status;
}
