#include "tools/tierctl/bench_plan.h"

#include "util/text.h"
#include "util/units.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STEP_NAME(constant, name, help) name,
const char *const bench_step_names[] = {BENCH_STEPS(STEP_NAME) NULL};
const char *const bench_api_names[] = {"file", "library", NULL};

/* `argument` is NULL for a switch. */
static const struct flag {
	int code;
	const char *name, *argument, *initial, *help;
} flags[] = {
        {'s', "size", "LIST", "64K,1M,8M", "sizes of the files"},
        {'t', "threads", "LIST", "1,4", "numbers of threads"},
        {'o', "steps", "LIST", "put,check,get,view,stat,miss,get-disk,check", "in order"},
        {'a', "api", "LIST", NULL, "file, library or both (both in a mount)"},
        {'T', "total", "SIZE", "128M", "bytes to write at each size"},
        {'n', "count", "N", NULL, "files to write at each size, in place of --total"},
        {'b', "batch", "N", NULL, "buffers a thread, and items a library call (32M of them)"},
        {'d', "time", "TIME", NULL, "repeats get, view, stat and miss for this long"},
        {'k', "keep", NULL, NULL, "leaves the files in DIR/tierctl-bench for a later run"},
        {'f', "first", "N", "0", "the number of the first file, to add to those kept"},
        {'N', "nested", NULL, NULL, "gives each file a directory of its own"},
        {'r', "trace", "FILE", NULL,
         "replays requests at the first size: {\"hash_ids\": [...]} lines"},
        {'j', "json", NULL, NULL, "prints JSON"},
        {'h', "help", NULL, NULL, "prints this"},
};

void bench_plan_print_help(void)
{
	puts("Usage: tierctl bench [OPTIONS] DIR\n"
	     "Times the work of a KV cache in a new subdirectory of any directory.\n");
	for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
		char usage[32];

		text_format(usage, sizeof usage, "--%s %s", flag->name,
		            flag->argument ? flag->argument : "");
		printf("  %-16s%s", usage, flag->help);
		if (flag->initial)
			printf(" (%s)", flag->initial);
		putchar('\n');
	}
	puts("\nSteps:");
#define STEP_HELP(constant, name, help) printf("  %-16s%s\n", name, help);
	BENCH_STEPS(STEP_HELP)
}

static int parse_number(const char *text, uint64_t least, uint64_t most, uint64_t *out,
                        struct problem *problem)
{
	char *end;

	*out = strtoull(text, &end, 10);
	if (!isdigit((unsigned char)*text) || *end || *out < least || *out > most)
		return problem_set(problem, -EINVAL,
		                   "'%s' is not a number from %" PRIu64 " to %" PRIu64, text, least,
		                   most);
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
	return parse_number(text, 1, BENCH_THREAD_LIMIT, out, problem);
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
		if (list->count == BENCH_LIST_LIMIT)
			return problem_set(problem, -EINVAL, "give at most %d values",
			                   BENCH_LIST_LIMIT);
		err = parse(strsep(&rest, ","), &list->values[list->count++], problem);
	}
	return err;
}

static int set_value(struct bench_plan *plan, int code, const char *text, struct problem *problem)
{
	switch (code) {
	case 's':
		return parse_list(text, parse_size, &plan->sizes, problem);
	case 't':
		return parse_list(text, parse_threads, &plan->threads, problem);
	case 'o':
		return parse_list(text, parse_step, &plan->steps, problem);
	case 'a':
		return parse_list(text, parse_api, &plan->apis, problem);
	case 'T':
		return units_parse_size(text, 0, &plan->total, problem);
	case 'n':
		return parse_number(text, 1, UINT32_MAX, &plan->count, problem);
	case 'b':
		return parse_number(text, 1, 100000, &plan->batch, problem);
	case 'd':
		return units_parse_time(text, &plan->time, problem);
	case 'f':
		return parse_number(text, 0, UINT32_MAX, &plan->first, problem);
	case 'r':
		plan->trace = text;
		return 0;
	default:
		plan->keep |= code == 'k';
		plan->nested |= code == 'N';
		plan->json |= code == 'j';
		plan->help |= code == 'h';
		return 0;
	}
}

static int apply(struct bench_plan *plan, const struct flag *flag, const char *text,
                 struct problem *problem)
{
	struct problem cause;
	int err = set_value(plan, flag->code, text, &cause);

	return err ? problem_set(problem, err, "--%s: %s", flag->name, cause.text) : 0;
}

static const struct flag *find_flag(int code)
{
	for (size_t i = 0; i < COUNT_OF(flags); i++)
		if (flags[i].code == code)
			return &flags[i];
	return NULL;
}

int bench_plan_parse(struct bench_plan *plan, int argc, char **argv, struct problem *problem)
{
	struct option options[COUNT_OF(flags) + 1] = {0};
	int err = 0;

	*plan = (struct bench_plan){0};
	for (size_t i = 0; i < COUNT_OF(flags) && !err; i++) {
		options[i] = (struct option){flags[i].name, flags[i].argument != NULL, NULL,
		                             flags[i].code};
		if (flags[i].initial)
			err = apply(plan, &flags[i], flags[i].initial, problem);
	}
	optind = 0;
	for (int code; !err && (code = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
		const struct flag *flag = find_flag(code);

		if (!flag)
			return problem_set(problem, -EINVAL, "%s %s; see tierctl bench --help",
			                   argv[optind - 1],
			                   code == ':' ? "needs a value" : "is not an option");
		err = apply(plan, flag, optarg, problem);
	}
	if (err || plan->help)
		return err;
	if (argc - optind != 1)
		return problem_set(problem, -EINVAL, "give one directory: tierctl bench DIR");
	plan->folder = argv[optind];
	return 0;
}
