/* --class and --set: directory settings that hold for one run. */
#include "cache/node/private.h"

#include "util/text.h"

#define SPACE " \t"
/* This tells the facts of a catalog whose rows have usage from those of format 1. */
#define RULES_USAGE 1

static bool is_assignment(const char *word)
{
	for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
		size_t length = strlen(settings_name(setting));

		if (!strncasecmp(word, settings_name(setting), length) && word[length] == '=')
			return true;
	}
	return false;
}

/* A directory's name may hold spaces and `=`, so it ends where the first known setting begins. */
static size_t directory_length(const char *text)
{
	size_t first = strcspn(text, SPACE);

	for (size_t end = first; text[end];) {
		size_t word = end + strspn(text + end, SPACE), length = strcspn(text + word, SPACE);

		if (is_assignment(text + word) ||
		    (memchr(text + word, '=', length) && !memchr(text + word, '/', length)))
			return end;
		end = word + length;
	}
	return first;
}

/* Drops empty and `.` components in place. */
static int normalize_path(char *path)
{
	char *out = path, *rest = path;

	for (const char *name; (name = strsep(&rest, "/"));) {
		size_t length = strlen(name);

		if (!strcmp(name, ".."))
			return -EINVAL;
		if (!length || !strcmp(name, "."))
			continue;
		if (out != path)
			*out++ = '/';
		memmove(out, name, length);
		out += length;
	}
	*out = '\0';
	return 0;
}

static struct override *find_override(const struct engine *engine, const char *path)
{
	uint64_t hash = key_hash(path);

	for (struct table_link *link = NULL;
	     (link = table_find(&engine->nodes->overrides_by_path, hash, link));)
		if (!strcmp(CONTAINER_OF(link, struct override, by_path)->path, path))
			return CONTAINER_OF(link, struct override, by_path);
	return NULL;
}

const struct settings *override_for(const struct engine *engine, const char *path)
{
	const struct override *override = find_override(engine, path);

	return override ? &override->settings : NULL;
}

static int parse_override(char *path, const char *assignments, struct settings *out,
                          struct problem *problem)
{
	if (!path)
		return problem_set(problem, -ENOMEM, "out of memory");
	if (normalize_path(path))
		return problem_set(problem, -EINVAL,
		                   "the directory must lie inside the mount, with no '..'");
	int err = settings_parse(out, assignments, problem);

	return err || !(out->given & 1U << SETTING_CLASS)
	               ? err
	               : settings_check_class(out->remote_size, out->class, problem);
}

/* Where two options give a directory the same setting, the later wins. */
static int add_override(struct engine *engine, const char *dir, size_t length,
                        const char *assignments, struct problem *problem)
{
	struct nodes *nodes = engine->nodes;
	struct settings settings = {0};
	char *path = strndup(dir, length);
	int err = parse_override(path, assignments, &settings, problem);
	struct override *override = err ? NULL : find_override(engine, path);

	if (err || override)
		free(path);
	if (err)
		return err;
	if (!override) {
		override = &nodes->overrides[nodes->override_count++];
		override->path = path;
		table_add(&nodes->overrides_by_path, &override->by_path, key_hash(path));
	}
	settings_inherit(&settings, &override->settings);
	override->settings = settings;
	expiry_note_ttl(engine, settings.ttl);
	return 0;
}

int overrides_parse(struct engine *engine, const struct engine_config *config,
                    struct problem *problem)
{
	char assignment[SETTINGS_TEXT_SIZE];
	int err = 0;

	engine->nodes->overrides = calloc(config->set_count + 1, sizeof(*engine->nodes->overrides));
	if (!engine->nodes->overrides)
		return problem_set(problem, -ENOMEM, "out of memory");
	if (config->root_class) {
		text_format(assignment, sizeof(assignment), "class=%s", config->root_class);
		err = add_override(engine, "", 0, assignment, problem);
	}
	for (size_t i = 0; !err && i < config->set_count; i++) {
		const char *text = config->sets[i] + strspn(config->sets[i], SPACE);
		size_t length = directory_length(text);

		err = is_assignment(text) && !text[length]
		              ? problem_set(problem, -EINVAL,
		                            "name the directory first, as in 'kv class=cache'")
		              : add_override(engine, text, length, text + length, problem);
		if (err && problem)
			problem_set(problem, err, "--set '%s': %s", text, problem->text);
	}
	return err;
}

/* Makes the directories along a path, as mkdir -p does. */
static int make_path(struct engine *engine, const char *path)
{
	char copy[PATH_MAX], *rest = copy;
	struct node *dir = engine->nodes->root, *child;

	if (!text_copy(copy, sizeof(copy), path))
		return -ENAMETOOLONG;
	for (const char *name; (name = strsep(&rest, "/")) && name[0]; dir = child) {
		int err = key_check_name(engine, dir, name, S_IFDIR, 0);

		if (!err)
			err = node_child_if_any(engine, dir, name, &child);
		if (!err && !child &&
		    !(err = node_make_default(engine, dir, name, S_IFDIR, &child)))
			child->row.flags |= engine->read_only ? ROW_IMPLIED : 0;
		if (err || !is_dir(child))
			return err ? err : -ENOTDIR;
		node_refresh(engine, child);
	}
	return 0;
}

int overrides_apply(struct engine *engine, bool make_dirs, struct problem *problem)
{
	uint64_t rules = engine->remote != NULL;

	for (size_t i = 0; i < engine->nodes->override_count; i++) {
		const struct override *override = &engine->nodes->overrides[i];
		char text[SETTINGS_TEXT_SIZE];
		int err = make_dirs ? make_path(engine, override->path) : 0;

		if (err)
			return problem_set(problem, err,
			                   "--set cannot make the directory %s: %s; choose "
			                   "another name",
			                   override->path, strerror(-err));
		settings_format(&override->settings, text);
		rules = name_hash(name_hash(rules, override->path), text);
	}
	rules ^= engine->nodes->accounts.stored ? RULES_USAGE : 0;
	/* Under other options, any node may have another class or belong in another queue. */
	if (rules != engine->nodes->facts.rules)
		dir_needs_walk(engine, engine->nodes->root);
	engine->nodes->facts.rules = rules;
	return 0;
}

void rules_note_upgrade(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;

	if (nodes->accounts.stored || !catalog_has_usage(engine->catalog))
		return;
	nodes->accounts.stored = true;
	nodes->facts.rules ^= RULES_USAGE;
	dir_needs_walk(engine, nodes->root);
}

bool overrides_exist(const struct engine *engine)
{
	return engine->nodes->override_count > 0;
}
