/*
 * Reads the options from all their sources. Sources are read from the strongest to the weakest,
 * because a stronger one may name the configuration file. A weaker source can set only the options
 * that are still unset.
 */
#include "fs/options/private.h"

#include "cache/engine.h"
#include "util/ini.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/nearest.h"
#include "util/text.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define NAME_SIZE 48
#define VARIABLE_PREFIX "TIERFS_"

/* Options of mount(8) that the kernel acts on. A name that ends in = takes a value. */
static const char *const kernel_flags[] = {
        "rw",       "ro",         "suid",        "nosuid",       "dev",     "nodev",
        "exec",     "noexec",     "sync",        "dirsync",      "noatime", "allow_other",
        "context=", "fscontext=", "defcontext=", "rootcontext=",
};

/*
 * Options that are ignored: they are for mount(8) or systemd, or ask for what tierfs does anyway.
 */
static const char *const ignored_flags[] = {
        "defaults",    "auto",          "noauto",   "user",       "user=",    "users",
        "nouser",      "owner",         "group",    "nofail",     "_netdev",  "comment=",
        "async",       "atime",         "diratime", "nodiratime", "relatime", "norelatime",
        "strictatime", "nostrictatime", "lazytime", "nolazytime", "nonempty", "default_permissions",
};

static int out_of_memory(struct parser *parser)
{
	return problem_set(parser->problem, -ENOMEM, "out of memory");
}

/* A name may be typed in any letter case, and with _ in place of -. */
static void normalise_name(char *name, size_t length)
{
	for (size_t i = 0; i < length; i++)
		name[i] = (char)(name[i] == '_' ? '-' : tolower((unsigned char)name[i]));
}

/* Also leaves the normalised name in `name`, for messages. */
static const struct option_spec *find_option(const char *typed, size_t length, char name[NAME_SIZE])
{
	text_format(name, NAME_SIZE, "%.*s", (int)min_u64(length, NAME_SIZE - 1), typed);
	normalise_name(name, strlen(name));
	for (size_t i = 0; i < option_count; i++)
		if (strcmp(option_table[i].name, name) == 0)
			return &option_table[i];
	return NULL;
}

static struct nearest nearest_option(const char *name)
{
	struct nearest nearest = {.typed = name};

	for (size_t i = 0; i < option_count; i++)
		nearest_offer(&nearest, option_table[i].name);
	return nearest;
}

/* The message leaves out the option's value, because it might be a secret. */
static int refuse_name(struct problem *problem, const char *where, const char *lead,
                       const char *name)
{
	const char *meant = nearest_option(name).best;

	if (strstr(name, "cluster") && strstr(name, "passw"))
		meant = "cluster-password-file";
	else if (strstr(name, "secret") || strstr(name, "access-key") || strstr(name, "passw"))
		return problem_set(problem, -EINVAL,
		                   "%s%s%s: credentials are not options; "
		                   "use AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or --profile",
		                   where, lead, name);
	if (meant)
		return problem_set(problem, -EINVAL, "%sunknown option %s%s; did you mean %s%s?",
		                   where, lead, name, lead, meant);
	return problem_set(problem, -EINVAL, "%sunknown option %s%s; see tierfs --help", where,
	                   lead, name);
}

static bool is_disk_dir(const struct option_spec *spec)
{
	return spec->offset == offsetof(struct options, disk_dir);
}

/* Stores a value unless a stronger source has set it. Within one source, the last value wins. */
static int store(struct parser *parser, enum source source, const struct option_spec *spec,
                 const char *value)
{
	enum source *set_by = &parser->set_by[spec - option_table];

	if (spec->type == OPTION_DRIVES)
		return drives_add(parser, source, spec, value);
	if (is_disk_dir(spec) && *set_by == source && source != FROM_RESTART &&
	    !text_equal(parser->typed[spec - option_table], value))
		log_warn("--disk-dir is given more than once, so %s is not used; "
		         "add a drive with --extra-disk",
		         parser->options->disk_dir);
	if (spec->type == OPTION_TEXT_LIST)
		parser->set_counts[source]++;
	else if (*set_by > source)
		return 0;
	*set_by = source;
	parser->typed[spec - option_table] =
	        options_sprintf(parser->options, "%s", value ? value : "yes");
	if (!parser->typed[spec - option_table])
		return out_of_memory(parser);
	return option_store(parser->options, spec, value, parser->folder, parser->problem);
}

/* Like store(), but an error starts with `origin`, which says where the user wrote the value. */
static int take(struct parser *parser, enum source source, const struct option_spec *spec,
                const char *value, const char *origin)
{
	int err = store(parser, source, spec, value);

	return err ? problem_set(parser->problem, err, "%s: %s", origin, parser->problem->text) : 0;
}

/* The flags have the indexes of option_table, and -o comes after them. */
static int take_flag(void *context, size_t index, const char *value, struct problem *problem)
{
	struct parser *parser = context;

	if (index < option_count)
		return store(parser, parser->flags_from, &option_table[index], value);
	if (parser->flags_from == FROM_RESTART)
		return problem_set(
		        problem, -EINVAL,
		        "a restart takes only options like --name VALUE, and not '%.100s'", value);
	if (text_list_add(index == CMDLINE_OPERAND ? &parser->operands : &parser->mount_options,
	                  value))
		return out_of_memory(parser);
	return 0;
}

static int refuse_flag(const char *name, struct problem *problem)
{
	return refuse_name(problem, "", "--", name);
}

/* Copies the arguments behind a program name, with each long option's name in its usual form. */
static int normalise_flags(struct parser *parser, char *const *arguments, struct text_list *out)
{
	bool only_operands = false;
	int err = text_list_add(out, "tierfs");

	for (; !err && *arguments; arguments++) {
		char *word = options_sprintf(parser->options, "%s", *arguments);

		only_operands |= strcmp(*arguments, "--") == 0;
		if (word && !only_operands && text_starts_with(word, "--"))
			normalise_name(word, strcspn(word, "="));
		err = text_list_add(out, word);
	}
	return err ? out_of_memory(parser) : 0;
}

static int read_flags(struct parser *parser, enum source source, char *const *arguments)
{
	struct cmdline_option flags[CMDLINE_MAX_OPTIONS];
	const struct cmdline cmdline = {
	        .command = "tierfs",
	        .options = flags,
	        .count = option_count + 1,
	        .switch_values = true,
	        .take = take_flag,
	        .refuse = refuse_flag,
	        .context = parser,
	};
	struct text_list words = {0};
	int err = normalise_flags(parser, arguments, &words);

	parser->flags_from = source;
	for (size_t i = 0; i < option_count; i++)
		flags[i] = option_as_flag(&option_table[i]);
	flags[option_count] = (struct cmdline_option){.letter = 'o', .argument = "name=value,..."};
	if (!err)
		err = cmdline_parse(&cmdline, (char *const *)words.items, parser->problem);
	free(words.items);
	return err;
}

static bool is_listed(const char *item, const char *const *names, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (text_ends_with(names[i], "=") ? text_starts_with(item, names[i])
		                                  : strcmp(item, names[i]) == 0)
			return true;
	return false;
}

static int take_kernel_flag(struct parser *parser, const char *item)
{
	struct options *options = parser->options;
	const char *value = strchr(item, '=');

	if (strcmp(item, "allow_other") == 0)
		options->allow_other = true;
	if (strcmp(item, "ro") == 0 || strcmp(item, "rw") == 0)
		options->mounted_ro = item[1] == 'o';
	if (value && strchr(value, ','))
		return problem_set(parser->problem, -EINVAL,
		                   "-o %.*s: a comma in its value cannot be passed to FUSE",
		                   (int)(value - item), item);
	return text_list_add(&options->mount_flags, item) ? out_of_memory(parser) : 0;
}

static int take_mount_option(struct parser *parser, const char *item)
{
	const char *value = strchr(item, '=');
	char name[NAME_SIZE], origin[NAME_SIZE + 3];

	if (!item[0] || strncasecmp(item, "x-", 2) == 0 ||
	    is_listed(item, ignored_flags, COUNT_OF(ignored_flags)))
		return 0;
	if (is_listed(item, kernel_flags, COUNT_OF(kernel_flags)))
		return take_kernel_flag(parser, item);
	if (strcmp(item, "remount") == 0)
		return problem_set(parser->problem, -EINVAL,
		                   "-o remount is not possible; unmount, and mount again");

	const struct option_spec *spec = find_option(item, strcspn(item, "="), name);

	if (!spec && strcmp(name, "allow-other") == 0)
		return take_kernel_flag(parser, "allow_other");
	if (!spec)
		return refuse_name(parser->problem, "", "-o ", name);
	text_format(origin, sizeof(origin), "-o %s", name);
	return take(parser, FROM_MOUNT_OPTION, spec, value ? value + 1 : NULL, origin);
}

/* Splits off the first item of a list, in place. Quotes or a backslash protect a comma. */
static char *split_item(char **rest)
{
	char *item = *rest, *in = item, *out = item;
	bool quoted = false;

	for (; *in && (quoted || *in != ','); in++) {
		if (*in == '"') {
			quoted = !quoted;
			continue;
		}
		if (*in == '\\' && in[1] && strchr(",\"\\", in[1]))
			in++;
		*out++ = *in;
	}
	*rest = *in ? in + 1 : NULL;
	*out = '\0';
	return item + strspn(item, " ");
}

static int read_mount_options(struct parser *parser)
{
	int err = 0;

	for (size_t i = 0; !err && i < parser->mount_options.count; i++) {
		char *rest = options_sprintf(parser->options, "%s", parser->mount_options.items[i]);

		if (!rest)
			return out_of_memory(parser);
		while (!err && rest)
			err = take_mount_option(parser, split_item(&rest));
	}
	return err;
}

/* A variable cannot be repeated, so it lists the drives as -o lists options. */
static int take_drives(struct parser *parser, const struct option_spec *spec, const char *list,
                       const char *origin)
{
	char *rest = options_sprintf(parser->options, "%s", list);
	int err = rest ? 0 : out_of_memory(parser);

	while (!err && rest)
		err = take(parser, FROM_VARIABLE, spec, split_item(&rest), origin);
	return err;
}

/*
 * An unknown variable is not an error: Kubernetes sets TIERFS_PORT and others from service names.
 */
static int take_variable(struct parser *parser, const char *variable)
{
	const char *typed = variable + strlen(VARIABLE_PREFIX), *value = strchr(typed, '=');
	char name[NAME_SIZE], origin[2 * NAME_SIZE];

	if (!value || !value[1])
		return 0;

	const struct option_spec *spec = find_option(typed, (size_t)(value - typed), name);
	struct nearest nearest = nearest_option(name);

	text_format(origin, sizeof(origin), "%.*s", (int)(value - variable), variable);
	if (spec && spec->type == OPTION_DRIVES)
		return take_drives(parser, spec, value + 1, origin);
	if (spec)
		return take(parser, FROM_VARIABLE, spec, value + 1, origin);
	if (nearest.best && nearest.distance <= 2)
		log_warn("%s is ignored; was it meant to set --%s?", origin, nearest.best);
	return 0;
}

static int read_variables(struct parser *parser, char *const *environment)
{
	int err = 0;

	for (; !err && *environment; environment++)
		if (text_starts_with(*environment, VARIABLE_PREFIX))
			err = take_variable(parser, *environment);
	return err;
}

static int take_line(void *context, const struct ini_entry *entry)
{
	struct parser *parser = context;
	const char *typed = entry->name + (text_starts_with(entry->name, "--") ? 2 : 0);
	char name[NAME_SIZE], where[512], origin[sizeof(where) + NAME_SIZE];
	const struct option_spec *spec = find_option(typed, strlen(typed), name);

	text_format(where, sizeof(where), "%.480s:%u: ", parser->options->config, entry->line);
	if (entry->section[0] && strcasecmp(entry->section, "tierfs") != 0)
		return problem_set(
		        parser->problem, -EINVAL,
		        "%sunder [%.64s], but this file has no sections; remove that line", where,
		        entry->section);
	if (!spec && (!entry->value || strpbrk(name, " \t:")))
		return problem_set(parser->problem, -EINVAL, "%swrite the line as name = value",
		                   where);
	if (!spec)
		return refuse_name(parser->problem, where, "", name);
	if (spec->offset == offsetof(struct options, config))
		return problem_set(parser->problem, -EINVAL, "%sone file cannot name another",
		                   where);

	unsigned *first = &parser->file_lines[spec - option_table];

	if (*first && spec->type != OPTION_TEXT_LIST && spec->type != OPTION_DRIVES)
		return problem_set(parser->problem, -EINVAL,
		                   "%s%s is already set on line %u; remove one%s", where, name,
		                   *first, is_disk_dir(spec) ? ", or make it an extra-disk" : "");
	*first = entry->line;
	text_format(origin, sizeof(origin), "%s%s", where, name);
	return take(parser, FROM_FILE, spec, entry->value, origin);
}

static int read_file(struct parser *parser)
{
	const char *path = parser->options->config;

	if (!path)
		return 0;
	parser->folder =
	        options_sprintf(parser->options, "%.*s",
	                        (int)max_u64(1, (uint64_t)(strrchr(path, '/') - path)), path);
	if (!parser->folder)
		return out_of_memory(parser);
	return ini_read(path, take_line, parser, parser->problem);
}

static int read_presets(struct parser *parser)
{
	int err = 0;

	for (size_t i = 0; !err && i < option_count; i++) {
		const struct option_spec *spec = &option_table[i];
		char origin[2 * NAME_SIZE];

		text_format(origin, sizeof(origin), "the default of --%s", spec->name);
		if (spec->preset)
			err = take(parser, FROM_PRESET, spec, spec->preset, origin);
	}
	return err;
}

/* SOURCE counts as a --remote flag, but `none` only fills fstab's first column. */
static int take_source(struct parser *parser, const char *source)
{
	struct options *options = parser->options;
	char name[NAME_SIZE];

	options->source = source;
	if (strcmp(source, "none") == 0 || strcmp(source, "tierfs") == 0)
		return 0;
	if (!strstr(source, "://"))
		return problem_set(parser->problem, -EINVAL,
		                   "'%.200s' is not a SOURCE; write s3://bucket/prefix, "
		                   "file:///dir or none before the mountpoint",
		                   source);
	const struct option_spec *spec = find_option("remote", strlen("remote"), name);

	if (parser->set_by[spec - option_table] == FROM_RESTART)
		return 0;
	if (options->remote && strcmp(options->remote, source) != 0)
		return problem_set(parser->problem, -EINVAL,
		                   "SOURCE and --remote name different remotes; give one of them");
	return take(parser, FROM_FLAG, spec, source, "SOURCE");
}

static int read_operands(struct parser *parser)
{
	const struct text_list *operands = &parser->operands;

	if (operands->count > 2)
		return problem_set(parser->problem, -EINVAL,
		                   "too many arguments; write tierfs [SOURCE] MOUNTPOINT, "
		                   "and quote a value with spaces, as in --set 'DIR name=value'");
	if (!operands->count || !operands->items[operands->count - 1][0] ||
	    strstr(operands->items[operands->count - 1], "://"))
		return problem_set(
		        parser->problem, -EINVAL,
		        "no mountpoint; write tierfs [SOURCE] MOUNTPOINT, or see --help");
	parser->options->mountpoint = operands->items[operands->count - 1];
	return operands->count == 2 ? take_source(parser, operands->items[0]) : 0;
}

/* --set accumulates from all sources. The engine lets later ones win, so the strongest go last. */
static int order_sets(struct parser *parser)
{
	struct text_list *sets = &parser->options->sets, ordered = {0};
	size_t end = sets->count;

	for (enum source source = FROM_PRESET; source < SOURCE_COUNT; source++) {
		end -= parser->set_counts[source];
		for (size_t i = 0; i < parser->set_counts[source]; i++) {
			if (text_list_add(&ordered, sets->items[end + i])) {
				free(ordered.items);
				return out_of_memory(parser);
			}
		}
	}
	free(sets->items);
	*sets = ordered;
	return 0;
}

static void apply_special_values(struct options *options)
{
	if (options->remote && strcasecmp(options->remote, "none") == 0)
		options->remote = NULL;
	if (options->metrics && strcasecmp(options->metrics, "off") == 0)
		options->metrics = NULL;
	if (options->cluster && strcasecmp(options->cluster, "none") == 0)
		options->cluster = NULL;
	if (options->peer_listen && strcasecmp(options->peer_listen, "off") == 0)
		options->peer_listen = NULL;
	options->read_only |= options->mounted_ro;
}

unsigned options_transfers(const struct options *options)
{
	return options->remote ? options->upload_workers + options->download_workers : 0;
}

/* Lowers the default --memory if it would leave the daemon too little memory for itself. */
static void fit_default_memory(const struct parser *parser)
{
	struct options *options = parser->options;
	char name[NAME_SIZE];
	const struct option_spec *spec = find_option("memory", strlen("memory"), name);
	uint64_t max = memory_largest_tier(options->machine_memory, options_transfers(options));

	if (parser->set_by[spec - option_table] == FROM_PRESET)
		options->memory = max_u64(min_u64(options->memory, max), ENGINE_MIN_MEMORY);
}

static bool has_argument(char *const *words, const char *brief, const char *full)
{
	for (; *words && strcmp(*words, "--") != 0; words++)
		if (strcmp(*words, brief) == 0 || strcmp(*words, full) == 0)
			return true;
	return false;
}

static int read_sources(struct parser *parser, char *const *arguments,
                        const struct option_changes *changes, char *const *environment)
{
	parser->folder = changes ? changes->folder : NULL;
	int err = changes ? read_flags(parser, FROM_RESTART, changes->flags) : 0;

	parser->folder = parser->cwd;
	if (!err)
		err = read_flags(parser, FROM_FLAG, arguments);
	if (!err)
		err = read_mount_options(parser);
	if (!err)
		err = read_operands(parser);
	if (!err)
		err = read_variables(parser, environment);
	if (!err)
		err = read_file(parser);
	if (!err)
		err = read_presets(parser);
	if (!err)
		err = order_sets(parser);
	if (!err && options_list_words(parser))
		err = out_of_memory(parser);
	return err;
}

int options_parse(struct options *options, char *const *arguments, char *const *environment,
                  uint64_t machine_memory, struct problem *problem)
{
	return options_parse_changed(options, arguments, NULL, environment, machine_memory,
	                             problem);
}

int options_parse_changed(struct options *options, char *const *arguments,
                          const struct option_changes *changes, char *const *environment,
                          uint64_t machine_memory, struct problem *problem)
{
	struct parser parser = {.options = options, .problem = problem};

	*options = (struct options){
	        .help = has_argument(arguments, "-h", "--help"),
	        .version = has_argument(arguments, "-V", "--version"),
	        .machine_memory = machine_memory,
	};
	if (options->help || options->version)
		return 0;
	parser.cwd = getcwd(NULL, 0);

	int err = read_sources(&parser, arguments, changes, environment);

	apply_special_values(options);
	fit_default_memory(&parser);
	free(parser.cwd);
	free(parser.mount_options.items);
	free(parser.operands.items);
	return err;
}
