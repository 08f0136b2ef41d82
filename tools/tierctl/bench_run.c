#include "tools/tierctl/bench_run.h"

#include "util/clock.h"
#include "util/thread.h"

#include <jansson.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct measurement {
	const struct bench_case *work;
	enum bench_step step;
	uint64_t first;
	int64_t deadline; /* the pass over the files repeats until this time */
	_Atomic uint64_t next;
	atomic_bool failed;
};

struct runner {
	struct measurement *measurement;
	struct bench_worker worker;
	pthread_t thread;
	int err;
};

/* Fills in the worker's next batch, and returns its length. */
static size_t take_batch(struct measurement *measurement, struct bench_worker *worker)
{
	uint64_t total = measurement->work->count,
	         at = atomic_fetch_add(&measurement->next, worker->batch);
	size_t count = worker->batch;

	if (!measurement->deadline || clock_now() >= measurement->deadline)
		count = min_u64(count, excess(total, at));
	/* Each miss uses a new name, or the kernel would answer from its own cache. */
	for (size_t i = 0; i < count; i++)
		worker->numbers[i] = measurement->first +
		                     (measurement->step == STEP_MISS ? at + i : (at + i) % total);
	return count;
}

static void *run_batches(void *context)
{
	struct runner *runner = context;
	struct measurement *measurement = runner->measurement;

	for (size_t count;
	     !measurement->failed && (count = take_batch(measurement, &runner->worker));) {
		runner->err = bench_worker_run(&runner->worker, measurement->step, count);
		if (runner->err)
			measurement->failed = true;
	}
	return NULL;
}

static bool can_repeat(enum bench_step step)
{
	return step == STEP_GET || step == STEP_VIEW || step == STEP_STAT || step == STEP_MISS;
}

/* Returns the elapsed time. The calling thread acts as the first runner. */
static int64_t run_threads(struct measurement *measurement, struct runner *runners)
{
	int64_t began = clock_now();
	size_t started = 1;

	if (measurement->work->time && can_repeat(measurement->step))
		measurement->deadline = began + measurement->work->time;
	for (; started < measurement->work->threads; started++) {
		struct runner *runner = &runners[started];

		runner->measurement = measurement;
		int err = thread_start(&runner->thread, "bench", run_batches, runner);

		if (err) {
			runner->err = problem_set(&runner->worker.problem, err,
			                          "cannot start so many threads; lower --threads");
			measurement->failed = true;
			break;
		}
	}
	runners->measurement = measurement;
	run_batches(runners);
	while (--started)
		pthread_join(runners[started].thread, NULL);
	return clock_now() - began;
}

static void add_stats(struct bench_stats *sum, const struct bench_stats *part)
{
	sum->done += part->done;
	sum->missed += part->missed;
	sum->bytes += part->bytes;
	sum->batch = max_u64(sum->batch, part->batch);
	durations_merge(&sum->latency, &part->latency);
}

int bench_measure(const struct bench_case *work, enum bench_step step, struct bench_stats *out,
                  struct problem *problem)
{
	struct measurement measurement = {.work = work, .step = step, .first = work->first};
	int err = 0;

	*out = (struct bench_stats){0};
	if (step == STEP_MISS)
		measurement.first = clock_wall(); /* above all real numbers and earlier misses */
	if (step == STEP_GET_DISK || step == STEP_GET_REMOTE)
		err = bench_evict(work,
		                  step == STEP_GET_DISK ? TIERFS_TIER_DISK : TIERFS_TIER_REMOTE,
		                  problem);
	if (err)
		return err;
	struct runner *runners = calloc(work->threads, sizeof *runners);

	if (!runners)
		return problem_set(problem, -ENOMEM, "out of memory");
	for (size_t i = 0; i < work->threads && !measurement.failed; i++) {
		runners[i].err = bench_worker_init(&runners[i].worker, work, step);
		measurement.failed = runners[i].err != 0;
	}
	if (!measurement.failed)
		out->elapsed = run_threads(&measurement, runners);
	for (size_t i = 0; i < work->threads; i++) {
		if (runners[i].err && !err)
			err = problem_set(problem, runners[i].err, "%s",
			                  runners[i].worker.problem.text);
		add_stats(out, &runners[i].worker.stats);
		bench_worker_destroy(&runners[i].worker);
	}
	free(runners);
	return err;
}

/* Reads and writes have a worker each, since a read overwrites the pattern in its buffers. */
struct replay {
	struct bench_worker reader, writer;
	struct bench_stats *stats;
	struct problem *problem;
};

static int replay_step(struct replay *replay, enum bench_step step, size_t count)
{
	struct bench_worker *worker = step == STEP_PUT ? &replay->writer : &replay->reader;
	int err = count ? bench_worker_run(worker, step, count) : 0;

	return err ? problem_set(replay->problem, err, "%s", worker->problem.text) : 0;
}

static size_t leading_hits(const struct bench_worker *worker, size_t count)
{
	size_t hits = 0;

	while (hits < count && !worker->items[hits].status)
		hits++;
	return hits;
}

/* Replays the next `count` blocks of a chain, whose numbers are in the reader's `numbers`. */
static int replay_batch(struct replay *replay, size_t count, bool *in_prefix)
{
	struct bench_worker *reader = &replay->reader;
	size_t hits = 0, absent = 0;
	int err = replay_step(replay, STEP_STAT, count);

	if (!err && *in_prefix) {
		hits = leading_hits(reader, count);
		err = replay_step(replay, STEP_CHECK, hits);
		hits = leading_hits(reader, hits);
	}
	if (err)
		return err;
	*in_prefix = hits == count;
	replay->stats->done += hits;
	replay->stats->missed += count - hits;
	for (size_t i = hits; i < count; i++)
		if (reader->items[i].status)
			replay->writer.numbers[absent++] = reader->numbers[i];
	return replay_step(replay, STEP_PUT, absent);
}

static int replay_request(struct replay *replay, const json_t *chain)
{
	int64_t began = clock_now();
	bool in_prefix = true;
	int err = 0;

	for (size_t at = 0, count; at < json_array_size(chain) && !err; at += count) {
		count = min_u64(replay->reader.batch, json_array_size(chain) - at);
		for (size_t i = 0; i < count; i++)
			replay->reader.numbers[i] =
			        json_integer_value(json_array_get(chain, at + i));
		err = replay_batch(replay, count, &in_prefix);
	}
	durations_add(&replay->stats->latency, clock_now() - began);
	replay->stats->elapsed += clock_now() - began;
	return err;
}

static bool is_chain(const json_t *chain)
{
	for (size_t i = 0; i < json_array_size(chain); i++)
		if (!json_is_integer(json_array_get(chain, i)))
			return false;
	return json_is_array(chain);
}

static int replay_lines(struct replay *replay, FILE *file, const char *trace)
{
	char *line = NULL;
	size_t capacity = 0;
	int err = 0;

	for (size_t number = 1; !err && getline(&line, &capacity, file) >= 0; number++) {
		json_t *request = json_loads(line, 0, NULL);
		const json_t *chain = json_object_get(request, "hash_ids");

		if (is_chain(chain))
			err = replay_request(replay, chain);
		else if (line[strspn(line, " \t\r\n")])
			err = problem_set(
			        replay->problem, -EINVAL,
			        "%s:%zu: expected a request like {\"hash_ids\": [1, 2, 3]}", trace,
			        number);
		json_decref(request);
	}
	if (!err && ferror(file))
		err = problem_set(replay->problem, -EIO, "%s: %s", trace, strerror(errno));
	free(line);
	return err;
}

int bench_replay(const struct bench_case *work, const char *trace, struct bench_stats *out,
                 struct problem *problem)
{
	struct replay replay = {.stats = out, .problem = problem};
	FILE *file = fopen(trace, "re");
	int err;

	if (!file)
		return problem_set(problem, -errno, "%s: %s", trace, strerror(errno));
	*out = (struct bench_stats){0};
	if (bench_worker_init(&replay.reader, work, STEP_CHECK) ||
	    bench_worker_init(&replay.writer, work, STEP_PUT))
		err = problem_set(problem, -ENOMEM, "out of memory; lower --batch or --size");
	else
		err = replay_lines(&replay, file, trace);
	out->bytes = replay.reader.stats.bytes + replay.writer.stats.bytes;
	out->batch = replay.reader.stats.batch;
	bench_worker_destroy(&replay.reader);
	bench_worker_destroy(&replay.writer);
	fclose(file);
	return err;
}
