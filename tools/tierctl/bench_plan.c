#include "tools/tierctl/bench_plan.h"

#include "util/cmdline.h"
#include "util/text.h"
#include "util/units.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STEP_NAME(constant, name, help) name,
const char *const bench_step_names[] = {BENCH_STEPS(STEP_NAME) NULL};
const char *const bench_api_names[] = {"file", "library", NULL};

#define HELP_COLUMN 18

enum {
	OPT_SIZE,
	OPT_THREADS,
	OPT_STEPS,
	OPT_API,
	OPT_TOTAL,
	OPT_COUNT,
	OPT_BATCH,
	OPT_TIME,
	OPT_KEEP,
	OPT_FIRST,
	OPT_NESTED,
	OPT_TRACE,
	OPT_JSON,
	OPT_HELP
};

static const struct cmdline_option flags[] = {
        [OPT_SIZE] = {"size", "LIST", "sizes of the files", .preset = "64K,1M,8M"},
        [OPT_THREADS] = {"threads", "LIST", "numbers of threads", .preset = "1,4"},
        [OPT_STEPS] = {"steps", "LIST", "in order",
                       .preset = "put,check,get,view,stat,miss,get-disk,check"},
        [OPT_API] = {"api", "LIST", .help = "file, library or both (both in a mount)"},
        [OPT_TOTAL] = {"total", "SIZE", "bytes to write at each size", .preset = "128M"},
        [OPT_COUNT] = {"count", "N", .help = "files to write at each size, in place of --total"},
        [OPT_BATCH] = {"batch", "N",
                       .help = "buffers a thread, and items a library call (32M of them)"},
        [OPT_TIME] = {"time", "TIME", .help = "repeats get, view, stat and miss for this long"},
        [OPT_KEEP] = {"keep", .help = "leaves the files in DIR/tierctl-bench for a later run"},
        [OPT_FIRST] = {"first", "N", "number of the first file, to add to those kept",
                       .preset = "0"},
        [OPT_NESTED] = {"nested", .help = "gives each file a directory of its own"},
        [OPT_TRACE] = {"trace", "FILE",
                       .help = "replays requests at the first size: {\"hash_ids\": [...]} lines"},
        [OPT_JSON] = {"json", .help = "prints JSON"},
        [OPT_HELP] = {"help", .help = "prints this", .letter = 'h'},
};

void bench_plan_print_help(void)
{
	puts("Usage: tierctl bench [OPTIONS] DIR\n"
	     "Times the work of a KV cache in a new subdirectory of any directory.\n");
	for (size_t i = 0; i < COUNT_OF(flags); i++)
		cmdline_print_option(stdout, &flags[i], HELP_COLUMN);
	puts("\nSteps:");
#define STEP_HELP(constant, name, help) printf("  %-16s%s\n", name, help);
	BENCH_STEPS(STEP_HELP)
}

static int parse_number(const char *text, uint64_t min, uint64_t max, uint64_t *out,
                        struct problem *problem)
{
	char *end;

	*out = strtoull(text, &end, 10);
	if (!isdigit((unsigned char)*text) || *end || *out < min || *out > max)
		return problem_set(problem, -EINVAL,
		                   "'%s' is not a number from %" PRIu64 " to %" PRIu64, text, min,
		                   max);
	return 0;
}

static int parse_name(const char *text, const char *const *names, uint64_t *out,
                      struct problem *problem)
{
	for (*out = 0; names[*out]; ++*out)
		if (!strcmp(text, names[*out]))
			return 0;
	return problem_set(problem, -EINVAL, "'%s' is unknown; see tierctl bench --help", text);
}

static int parse_size(const char *text, uint64_t *out, struct problem *problem)
{
	int err = units_parse_size(text, 0, out, problem);

	if (!err && (*out < sizeof(uint64_t) || *out > GIB))
		return problem_set(problem, -EINVAL, "'%s' is not between 8 bytes and 1G", text);
	return err;
}

static int parse_threads(const char *text, uint64_t *out, struct problem *problem)
{
	return parse_number(text, 1, BENCH_MAX_THREADS, out, problem);
}

static int parse_step(const char *text, uint64_t *out, struct problem *problem)
{
	return parse_name(text, bench_step_names, out, problem);
}

static int parse_api(const char *text, uint64_t *out, struct problem *problem)
{
	return parse_name(text, bench_api_names, out, problem);
}

static int parse_list(const char *text, int (*parse)(const char *, uint64_t *, struct problem *),
                      struct bench_list *list, struct problem *problem)
{
	char copy[512];
	int err = 0;

	if (!text_copy(copy, sizeof copy, text))
		return problem_set(problem, -EINVAL, "the list is too long");
	list->count = 0;
	for (char *rest = copy; rest && !err;) {
		if (list->count == BENCH_MAX_LIST)
			return problem_set(problem, -EINVAL, "give at most %d values",
			                   BENCH_MAX_LIST);
		err = parse(strsep(&rest, ","), &list->values[list->count++], problem);
	}
	return err;
}

static int take(void *context, size_t flag, const char *text, struct problem *problem)
{
	struct bench_plan *plan = context;

	switch (flag) {
	case CMDLINE_OPERAND:
		plan->folder = text;
		plan->operand_count++;
		return 0;
	case OPT_SIZE:
		return parse_list(text, parse_size, &plan->sizes, problem);
	case OPT_THREADS:
		return parse_list(text, parse_threads, &plan->threads, problem);
	case OPT_STEPS:
		return parse_list(text, parse_step, &plan->steps, problem);
	case OPT_API:
		return parse_list(text, parse_api, &plan->apis, problem);
	case OPT_TOTAL:
		return units_parse_size(text, 0, &plan->total, problem);
	case OPT_COUNT:
		return parse_number(text, 1, UINT32_MAX, &plan->count, problem);
	case OPT_BATCH:
		return parse_number(text, 1, 100000, &plan->batch, problem);
	case OPT_TIME:
		return units_parse_time(text, &plan->time, problem);
	case OPT_FIRST:
		return parse_number(text, 0, UINT32_MAX, &plan->first, problem);
	case OPT_TRACE:
		plan->trace = text;
		return 0;
	default:
		plan->keep |= flag == OPT_KEEP;
		plan->nested |= flag == OPT_NESTED;
		plan->json |= flag == OPT_JSON;
		plan->help |= flag == OPT_HELP;
		return 0;
	}
}

int bench_plan_parse(struct bench_plan *plan, char *const *words, struct problem *problem)
{
	/* Released versions accept abbreviations, so a new flag must not make one ambiguous. */
	const struct cmdline cmdline = {"tierctl bench", flags,        COUNT_OF(flags),
	                                .lenient = true, .take = take, .context = plan};
	int err = 0;

	*plan = (struct bench_plan){0};
	for (size_t i = 0; i < COUNT_OF(flags) && !err; i++)
		if (flags[i].preset)
			err = take(plan, i, flags[i].preset, problem);
	if (!err)
		err = cmdline_parse(&cmdline, words, problem);
	if (!err && !plan->help && plan->operand_count != 1)
		return problem_set(problem, -EINVAL, "give one directory: tierctl bench DIR");
	return err;
}
