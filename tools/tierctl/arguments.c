#include "tools/tierctl/tierctl.h"
#include "util/clock.h"
#include "util/nearest.h"
#include "util/text.h"
#include "util/units.h"

#include <errno.h>
#include <string.h>

static const struct flag_spec {
	const char *name, *argument, *help; /* TIME and SIZE arguments are parsed */
} flag_table[FLAG_COUNT] = {
        [FLAG_JSON] = {"json", NULL, "print a line of JSON for each path"},
        [FLAG_TIMEOUT] = {"timeout", "TIME", "stop waiting after this long"},
        [FLAG_WATCH] = {"watch", NULL, "keep showing it, with rates and latency"},
        [FLAG_INTERVAL] = {"interval", "TIME", "between two screens of --watch (default: 1s)"},
        [FLAG_TO] = {"to", "TIER", "the tier where the files are to be"},
        [FLAG_PIN] = {"pin", NULL, "keep them there until unpinned, also after a restart"},
        [FLAG_NO_WAIT] = {"no-wait", NULL, "return at once; a later warm joins the work"},
        [FLAG_OLDER_THAN] = {"older-than", "TIME", "delete objects older than this"},
        [FLAG_MAX_SIZE] = {"max-size", "SIZE", "delete the oldest until the rest fit in this"},
        [FLAG_DRY_RUN] = {"dry-run", NULL, "only say what would go"},
        [FLAG_REPAIR] = {"repair", NULL, "replace bad copies from another tier"},
        [FLAG_LAZY] = {"lazy", NULL, "detach it even if it is in use"},
        [FLAG_DISK_DIR] = {"disk-dir", "DIR", "the folder to test for the disk tier"},
        [FLAG_REMOTE] = {"remote", "URL", "the bucket to test, without a mount"},
        [FLAG_ENDPOINT] = {"endpoint", "URL", "as for tierfs"},
        [FLAG_REGION] = {"region", "NAME", "as for tierfs"},
        [FLAG_PROFILE] = {"profile", "NAME", "as for tierfs"},
        [FLAG_ANONYMOUS] = {"anonymous", NULL, "as for tierfs"},
        [FLAG_READ_ONLY] = {"read-only", NULL, "write no test object to the bucket"},
};

static int find_flag(const char *word, unsigned allowed, const char *command, enum flag *out,
                     struct problem *problem)
{
	const char *typed = word + strspn(word, "-");
	char name[48];
	struct nearest nearest = {.typed = name};

	text_format(name, sizeof(name), "%.*s", (int)strcspn(typed, "="), typed);
	for (enum flag flag = 0; flag < FLAG_COUNT; flag++) {
		if (!(allowed & 1U << flag))
			continue;
		*out = flag;
		if (typed == word + 2 && strcmp(name, flag_table[flag].name) == 0)
			return 0;
		nearest_offer(&nearest, flag_table[flag].name);
	}
	if (nearest.best)
		return problem_set(problem, -EINVAL, "%s has no option %.*s; did you mean --%s?",
		                   command, (int)strcspn(word, "="), word, nearest.best);
	return problem_set(problem, -EINVAL, "%s has no option %.*s; see tierctl %s --help",
	                   command, (int)strcspn(word, "="), word, command);
}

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

/* Advances *words past a value that stands apart. */
static int take_flag(char ***words, unsigned allowed, struct arguments *out,
                     struct problem *problem)
{
	const char *value = strchr(**words, '='), *next = (*words)[1];
	enum flag flag = 0;
	int err = find_flag(**words, allowed, out->command, &flag, problem);
	const struct flag_spec *spec = &flag_table[flag];

	if (err)
		return err;
	out->flags[flag].text = "";
	if (!spec->argument)
		return value ? problem_set(problem, -EINVAL, "--%s takes no value", spec->name) : 0;
	if (value)
		value++;
	else if (next && !text_starts_with(next, "--"))
		value = *++*words;
	if (!value || !value[0])
		return problem_set(problem, -EINVAL, "--%s needs a value: %s", spec->name,
		                   spec->argument);
	out->flags[flag].text = value;
	err = parse_number(spec->argument, value, &out->flags[flag].number, problem);
	return err ? problem_set(problem, err, "--%s: %s", spec->name, problem->text) : 0;
}

int arguments_parse(char **words, unsigned allowed, struct arguments *out, struct problem *problem)
{
	bool only_operands = false;
	int err = 0;

	*out = (struct arguments){.command = words[0], .operands = words + 1};
	for (enum flag flag = 0; flag < FLAG_COUNT; flag++)
		out->flags[flag].number = -1;
	for (words++; !err && *words; words++) {
		if (only_operands || (*words)[0] != '-' || !(*words)[1])
			out->operands[out->operand_count++] = *words;
		else if (strcmp(*words, "--") == 0)
			only_operands = true;
		else if (strcmp(*words, "--help") == 0 || strcmp(*words, "-h") == 0)
			out->help = true;
		else
			err = take_flag(&words, allowed, out, problem);
	}
	if (has_flag(out, FLAG_TIMEOUT))
		out->deadline = clock_now() + out->flags[FLAG_TIMEOUT].number;
	return err;
}

void arguments_print_help(unsigned allowed)
{
	for (enum flag flag = 0; flag < FLAG_COUNT; flag++) {
		const struct flag_spec *spec = &flag_table[flag];
		char usage[32];

		text_format(usage, sizeof(usage), "--%s %s", spec->name,
		            spec->argument ? spec->argument : "");
		if (allowed & 1U << flag)
			printf("  %-19s%s\n", usage, spec->help);
	}
}
