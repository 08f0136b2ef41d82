#include "cache/settings.h"

#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACE " \t\r\n"

static const struct {
	const char *name;
	const char *values[4]; /* in the order of the setting's enum; none for a number or a text */
	const char *choices;
} known[SETTING_COUNT] = {
        [SETTING_CLASS] = {"class", {"keep", "cache", "local"}, "keep, cache or local"},
        [SETTING_UPLOAD] = {"upload", {"always", "reused", "never"}, "always, reused or never"},
        [SETTING_FSYNC] = {"fsync", {"disk", "remote"}, "disk or remote"},
        [SETTING_TTL] = {"ttl", {NULL}, NULL},
        [SETTING_ORDER] = {"order", {"safe", "any"}, "safe or any"},
        [SETTING_CONSISTENCY] = {"consistency",
                                 {"eventual", "close-to-open"},
                                 "eventual or close-to-open"},
        [SETTING_REVISION] = {"revision", {NULL}, NULL},
        [SETTING_MAX_SIZE] = {"max-size", {NULL}, NULL},
        [SETTING_REMOTE_SIZE] = {"remote-size", {NULL}, NULL},
};

static bool is_size(enum setting setting)
{
	return setting == SETTING_MAX_SIZE || setting == SETTING_REMOTE_SIZE;
}

/* The revision is no number, so this gives 0 for it. */
static int64_t get(const struct settings *settings, enum setting setting)
{
	const int64_t values[SETTING_COUNT] = {settings->class,
	                                       settings->upload,
	                                       settings->fsync,
	                                       settings->ttl,
	                                       settings->order,
	                                       settings->consistency,
	                                       0,
	                                       (int64_t)settings->max_size,
	                                       (int64_t)settings->remote_size};

	return values[setting];
}

static void put(struct settings *settings, enum setting setting, int64_t value)
{
	if (setting == SETTING_CLASS)
		settings->class = (enum file_class)value;
	else if (setting == SETTING_UPLOAD)
		settings->upload = (enum upload_rule)value;
	else if (setting == SETTING_FSYNC)
		settings->fsync = (enum fsync_rule)value;
	else if (setting == SETTING_ORDER)
		settings->order = (enum order_rule)value;
	else if (setting == SETTING_CONSISTENCY)
		settings->consistency = (enum consistency_rule)value;
	else if (setting == SETTING_TTL)
		settings->ttl = value;
	else if (setting == SETTING_MAX_SIZE)
		settings->max_size = (uint64_t)value;
	else if (setting == SETTING_REMOTE_SIZE)
		settings->remote_size = (uint64_t)value;
	settings->given |= 1U << setting;
}

/* A bound is the same on every node, so it cannot be a percentage. */
static int parse_size(enum setting setting, const char *text, int64_t *value,
                      struct problem *problem)
{
	char shown[SETTINGS_TEXT_SIZE];
	uint64_t size = 0;

	if (!strcasecmp(text, "none"))
		return 0;
	if (units_parse_size(text, 0, &size, NULL) || size < SETTINGS_SIZE_MIN)
		return problem_set(
		        problem, -EINVAL,
		        "%s cannot be '%.64s'; use a size of at least %s, like 512M or 2T, "
		        "or none",
		        known[setting].name, text_escape(shown, sizeof(shown), text),
		        units_size(SETTINGS_SIZE_MIN).text);
	*value = (int64_t)size;
	return 0;
}

static int parse_value(enum setting setting, const char *text, int64_t *value,
                       struct problem *problem)
{
	if (is_size(setting))
		return parse_size(setting, text, value, problem);
	if (setting == SETTING_TTL)
		return strcasecmp(text, "none") ? units_parse_time(text, value, problem) : 0;
	for (*value = 0; known[setting].values[*value]; ++*value)
		if (!strcasecmp(text, known[setting].values[*value]))
			return 0;
	return problem_set(problem, -EINVAL, "%s cannot be '%s'; use %s", known[setting].name, text,
	                   known[setting].choices);
}

/* A revision is printed as it is, and stored among words that white space separates. */
static int parse_revision(const char *text, char *revision, struct problem *problem)
{
	char shown[SETTINGS_TEXT_SIZE];

	if (!text[0])
		return problem_set(problem, -EINVAL,
		                   "revision cannot be empty; give a name, none or inherit");
	if (strlen(text) > SETTINGS_REVISION_MAX)
		return problem_set(problem, -EINVAL,
		                   "revision is too long; use at most %d bytes, such as a hash",
		                   SETTINGS_REVISION_MAX);
	if (strcmp(text_escape(shown, sizeof(shown), text), text) != 0)
		return problem_set(problem, -EINVAL,
		                   "revision cannot be '%s'; use UTF-8 without control characters",
		                   shown);
	text_copy(revision, SETTINGS_REVISION_MAX + 1, strcasecmp(text, "none") ? text : "");
	return 0;
}

/* SETTING_COUNT if there is none. */
static enum setting setting_named(const char *name, size_t length)
{
	enum setting setting = 0;

	while (setting < SETTING_COUNT && (strlen(known[setting].name) != length ||
	                                   strncasecmp(name, known[setting].name, length) != 0))
		setting++;
	return setting;
}

static int parse_one(struct settings *settings, char *word, struct problem *problem)
{
	char *text = strchr(word, '=');
	enum setting setting = setting_named(word, strcspn(word, "="));
	int64_t value = 0;

	if (!text)
		return problem_set(problem, -EINVAL,
		                   "'%s' is not a setting; write name=value, as in "
		                   "class=cache",
		                   word);
	*text++ = '\0';
	if (setting == SETTING_COUNT)
		return problem_set(
		        problem, -EINVAL,
		        "there is no setting '%s'; use class, ttl, "
		        "upload, fsync, order, consistency, revision, max-size or remote-size",
		        word);
	bool inherit = !strcasecmp(text, "inherit");
	int err = 0;

	if (setting == SETTING_REVISION)
		err = parse_revision(inherit ? "none" : text, settings->revision, problem);
	else if (!inherit)
		err = parse_value(setting, text, &value, problem);
	put(settings, setting, err ? 0 : value);
	if (inherit)
		settings->given &= ~(1U << setting);
	return err;
}

int settings_parse(struct settings *settings, const char *text, struct problem *problem)
{
	struct settings parsed = *settings;

	for (text += strspn(text, SPACE); *text; text += strspn(text, SPACE)) {
		size_t length = strcspn(text, SPACE);
		char word[SETTINGS_TEXT_SIZE];

		text_copy(word, min_u64(length + 1, sizeof(word)), text);
		int err = length < sizeof(word) ? parse_one(&parsed, word, problem)
		                                : problem_set(problem, -EINVAL,
		                                              "the setting '%.40s...' is too long; "
		                                              "a value has at most %d bytes",
		                                              word, SETTINGS_REVISION_MAX);

		if (err)
			return err;
		text += length;
	}
	*settings = parsed;
	return 0;
}

int settings_check_class(uint64_t remote_size, enum file_class class, struct problem *problem)
{
	if (!remote_size || class == CLASS_CACHE)
		return 0;
	return problem_set(
	        problem, -EINVAL,
	        "remote-size deletes objects, so it is only for class cache, and this is "
	        "%s; add class=cache, or use max-size",
	        settings_class_name(class));
}

bool settings_assigns(const char *text, enum setting setting)
{
	for (; *(text += strspn(text, SPACE)); text += strcspn(text, SPACE))
		if (setting_named(text, strcspn(text, "=")) == setting)
			return true;
	return false;
}

/* Exactly, in the largest unit that allows that. */
static void format_size(uint64_t bytes, char *out, size_t size)
{
	static const char *const suffixes[] = {"", "K", "M", "G", "T"};
	size_t unit = 0;

	for (; unit + 1 < COUNT_OF(suffixes) && bytes % KIB == 0; unit++)
		bytes /= KIB;
	text_format(out, size, "%" PRIu64 "%s", bytes, suffixes[unit]);
}

void settings_value(const struct settings *settings, enum setting setting, char *out, size_t size)
{
	static const struct {
		int64_t length;
		const char *suffix;
	} units[] = {{86400 * SECOND, "d"},
	             {3600 * SECOND, "h"},
	             {60 * SECOND, "m"},
	             {SECOND, "s"},
	             {MILLISECOND, "ms"}};
	int64_t value = get(settings, setting);
	size_t unit = 0;

	if (setting == SETTING_REVISION) {
		text_copy(out, size, settings->revision[0] ? settings->revision : "none");
		return;
	}
	if (known[setting].choices || !value) {
		text_copy(out, size,
		          known[setting].choices ? known[setting].values[value] : "none");
		return;
	}
	if (is_size(setting)) {
		format_size((uint64_t)value, out, size);
		return;
	}
	while (unit + 1 < COUNT_OF(units) && value % units[unit].length)
		unit++;
	text_format(out, size, "%" PRIu64 "%s", max_u64(value / units[unit].length, 1),
	            units[unit].suffix);
}

void settings_format(const struct settings *settings, char text[SETTINGS_TEXT_SIZE])
{
	text[0] = '\0';
	for (enum setting setting = 0; setting < SETTING_COUNT; setting++) {
		size_t used = strlen(text);
		char value[SETTINGS_REVISION_MAX + 1];

		if (!(settings->given & 1U << setting))
			continue;
		settings_value(settings, setting, value, sizeof(value));
		text_format(text + used, SETTINGS_TEXT_SIZE - used, "%s%s=%s", used ? " " : "",
		            known[setting].name, value);
	}
}

/* Applies one word of an extension. False if this version does not understand it. */
static bool parse_extension_word(struct settings *settings, const char *text, size_t length)
{
	char word[SETTINGS_TEXT_SIZE];

	text_copy(word, min_u64(length + 1, sizeof(word)), text);
	return length < sizeof(word) &&
	       !(SETTINGS_BASIC & 1U << setting_named(word, strcspn(word, "="))) &&
	       !settings_parse(settings, word, NULL);
}

void settings_parse_extension(struct settings *settings, const char *text)
{
	for (size_t length; *(text += strspn(text, SPACE)); text += length) {
		length = strcspn(text, SPACE);
		parse_extension_word(settings, text, length);
	}
}

char *settings_format_extension(const struct settings *settings, const char *old)
{
	struct settings own = *settings, ignored = {0};
	char *text = malloc(SETTINGS_TEXT_SIZE + 1 + strlen(old));

	if (!text)
		return NULL;
	own.given &= ~SETTINGS_BASIC;
	settings_format(&own, text);
	char *end = text + strlen(text);

	for (size_t length; *(old += strspn(old, SPACE)); old += length) {
		length = strcspn(old, SPACE);
		if (own.given & 1U << setting_named(old, strcspn(old, "=" SPACE)) ||
		    parse_extension_word(&ignored, old, length))
			continue;
		if (end != text)
			*end++ = ' ';
		end = mempcpy(end, old, length);
	}
	*end = '\0';
	return text;
}

void settings_inherit(struct settings *settings, const struct settings *outer)
{
	if (outer->given & ~settings->given & 1U << SETTING_REVISION)
		memcpy(settings->revision, outer->revision, sizeof(settings->revision));
	for (enum setting setting = 0; setting < SETTING_COUNT; setting++)
		if (outer->given & ~settings->given & 1U << setting)
			put(settings, setting, get(outer, setting));
}

const char *settings_name(enum setting setting)
{
	return known[setting].name;
}

const char *settings_class_name(enum file_class class)
{
	return known[SETTING_CLASS].values[class];
}
