/* The flags that tierctl's commands share. Each command accepts a subset of them. */
#include "tools/tierctl/tierctl.h"
#include "util/clock.h"
#include "util/cmdline.h"
#include "util/text.h"
#include "util/units.h"

#include <string.h>

#define HELP_COLUMN 21

/* A value that is called TIME or SIZE here is also parsed into a number. */
static const struct cmdline_option flag_table[FLAG_COUNT] = {
        [FLAG_JSON] = {"json", NULL, .help = "print a line of JSON for each path"},
        [FLAG_TIMEOUT] = {"timeout", "TIME", .help = "stop waiting after this long"},
        [FLAG_WATCH] = {"watch", NULL, .help = "keep showing it, with rates in place of totals"},
        [FLAG_INTERVAL] = {"interval", "TIME",
                           .help = "between two screens of --watch (default: 1s)"},
        [FLAG_SORT] = {"sort", "KEY", .help = "bytes, hits or traffic (default: bytes)"},
        [FLAG_ENDURANCE] = {"endurance", "SIZE", .help = "the rated writes (TBW) of each drive"},
        [FLAG_TO] = {"to", "TIER", .help = "the tier where the files are to be"},
        [FLAG_PIN] = {"pin", NULL, .help = "keep them there until unpinned, also after a restart"},
        [FLAG_NO_WAIT] = {"no-wait", NULL, .help = "return at once; a later warm joins the work"},
        [FLAG_OLDER_THAN] = {"older-than", "TIME", .help = "delete objects older than this"},
        [FLAG_MAX_SIZE] = {"max-size", "SIZE",
                           .help = "delete the oldest until the rest fit in this"},
        [FLAG_BY_USE] = {"by-use", NULL, .help = "go by the last use on any node, not the upload"},
        [FLAG_DRY_RUN] = {"dry-run", NULL, .help = "only say what would go"},
        [FLAG_REPAIR] = {"repair", NULL, .help = "replace bad copies from another tier"},
        [FLAG_LAZY] = {"lazy", NULL, .help = "detach it even if it is in use"},
        [FLAG_REMOVE] = {"remove", NULL, .help = "take the guard off again"},
        [FLAG_DISK_DIR] = {"disk-dir", "DIR", .help = "the folder to test for the disk tier"},
        [FLAG_REMOTE] = {"remote", "URL", .help = "the bucket to test, without a mount"},
        [FLAG_ENDPOINT] = {"endpoint", "URL", .help = "as for tierfs"},
        [FLAG_REGION] = {"region", "NAME", .help = "as for tierfs"},
        [FLAG_PROFILE] = {"profile", "NAME", .help = "as for tierfs"},
        [FLAG_ANONYMOUS] = {"anonymous", NULL, .help = "as for tierfs"},
        [FLAG_SSE] = {"sse", "KIND", .help = "as for tierfs"},
        [FLAG_SSE_KMS_KEY] = {"sse-kms-key", "KEY", .help = "as for tierfs"},
        [FLAG_READ_ONLY] = {"read-only", NULL, .help = "write no test object to the bucket"},
};

static int parse_number(const char *kind, const char *value, int64_t *out, struct problem *problem)
{
	uint64_t size = 0;

	if (strcmp(kind, "TIME") == 0)
		return units_parse_time(value, out, problem);
	if (strcmp(kind, "SIZE") != 0)
		return 0;

	int err = units_parse_size(value, 0, &size, problem);

	*out = (int64_t)size;
	return err;
}

/* The flags have the indexes of flag_table, and --help comes after them. */
static int take(void *context, size_t index, const char *value, struct problem *problem)
{
	struct arguments *out = context;

	if (index == CMDLINE_OPERAND) {
		out->operands[out->operand_count++] = (char *)value;
		return 0;
	}
	if (index == FLAG_COUNT) {
		out->help = true;
		return 0;
	}
	out->flags[index].text = value ? value : "";
	if (!value)
		return 0;
	return parse_number(flag_table[index].argument, value, &out->flags[index].number, problem);
}

int arguments_parse(char **words, unsigned allowed, struct arguments *out, struct problem *problem)
{
	struct cmdline_option flags[FLAG_COUNT + 1] = {[FLAG_COUNT] = {"help", .letter = 'h'}};
	char command[32];
	const struct cmdline cmdline = {command, flags, COUNT_OF(flags), .take = take,
	                                .context = out};

	text_format(command, sizeof(command), "tierctl %s", words[0]);
	*out = (struct arguments){.command = words[0], .operands = words + 1};
	for (enum flag flag = 0; flag < FLAG_COUNT; flag++) {
		out->flags[flag].number = -1;
		if (allowed & 1U << flag)
			flags[flag] = flag_table[flag];
	}

	int err = cmdline_parse(&cmdline, words, problem);

	if (has_flag(out, FLAG_TIMEOUT))
		out->deadline = clock_now() + out->flags[FLAG_TIMEOUT].number;
	return err;
}

void arguments_print_help(unsigned allowed)
{
	for (enum flag flag = 0; flag < FLAG_COUNT; flag++)
		if (allowed & 1U << flag)
			cmdline_print_option(stdout, &flag_table[flag], HELP_COLUMN);
}
