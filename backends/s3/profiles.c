#include "backends/s3/profiles.h"

#include "backends/s3/environment.h"
#include "util/ini.h"
#include "util/log.h"
#include "util/text.h"

#include <ctype.h>
#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define NAME_SIZE 128

enum section_kind { SECTION_CONFIG, SECTION_CREDENTIALS, SECTION_SERVICES, SECTION_OTHER };

struct profile_setting {
	struct profile_setting *next;
	enum section_kind kind;
	char section[NAME_SIZE], name[NAME_SIZE];
	char value[];
};

bool profile_paths_resolve(const struct profile_paths *paths, const char *path, char out[PATH_MAX])
{
	if (text_starts_with(path, "~/"))
		return text_format(out, PATH_MAX, "%s%s", paths->home, path + 1);
	if (path[0] == '/')
		return text_copy(out, PATH_MAX, path);
	return text_format(out, PATH_MAX, "%s/%s", paths->start_folder, path);
}

static void find_home(char out[PATH_MAX])
{
	const char *home = variable("HOME");
	struct passwd user, *found = NULL;
	char strings[4096];

	/* mount(8) and systemd start programs without HOME. */
	if (!home && getpwuid_r(geteuid(), &user, strings, sizeof(strings), &found) == 0 && found)
		home = user.pw_dir;
	text_copy(out, PATH_MAX, home ? home : "");
}

void profile_paths_init(struct profile_paths *paths)
{
	static const struct {
		const char *variable, *usual;
	} places[PROFILE_FILE_COUNT] = {
	        [PROFILE_CONFIG] = {"AWS_CONFIG_FILE", "~/.aws/config"},
	        [PROFILE_CREDENTIALS] = {"AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"},
	};

	find_home(paths->home);
	if (!getcwd(paths->start_folder, PATH_MAX))
		paths->start_folder[0] = '\0';
	for (size_t i = 0; i < PROFILE_FILE_COUNT; i++) {
		const char *chosen = variable(places[i].variable);

		if (!profile_paths_resolve(paths, chosen ? chosen : places[i].usual,
		                           paths->files[i]))
			paths->files[i][0] = '\0';
	}
}

struct loader {
	struct profiles *profiles;
	enum profile_file file;
	/* The open block of nested settings, if any. */
	char parent[NAME_SIZE];
	const char *parent_section;
	unsigned parent_indent;
};

/* What follows the keyword and its blanks, or NULL. */
static const char *after_keyword(const char *text, const char *keyword)
{
	size_t length = strlen(keyword);

	if (strncasecmp(text, keyword, length) != 0 || !isblank((unsigned char)text[length]))
		return NULL;
	return text + length + strspn(text + length, " \t");
}

static void name_section(struct profile_setting *setting, enum profile_file file, const char *text)
{
	const char *profile = after_keyword(text, "profile");
	const char *services = after_keyword(text, "services");
	const char *name = profile ? profile : services ? services : text;
	size_t length = strlen(name);

	if (services)
		setting->kind = SECTION_SERVICES;
	else if (after_keyword(text, "sso-session"))
		setting->kind = SECTION_OTHER;
	else
		setting->kind = file == PROFILE_CONFIG ? SECTION_CONFIG : SECTION_CREDENTIALS;
	if (length >= 2 && strchr("\"'", name[0]) && name[length - 1] == name[0]) {
		name++;
		length -= 2;
	}
	text_copy_part(setting->section, NAME_SIZE, name, length);
}

/*
 * Whether the indented lines below belong to this setting. Only an empty setting named like a
 * service, such as `s3`, opens such a block.
 */
static bool opens_block(const struct profile_setting *setting)
{
	return !setting->value[0] &&
	       (setting->kind == SECTION_SERVICES ||
	        (!strchr(setting->name, '_') && strcasecmp(setting->name, "region") != 0 &&
	         strcasecmp(setting->name, "output") != 0));
}

static void nest(struct loader *loader, struct profile_setting *setting,
                 const struct ini_entry *entry)
{
	char own[NAME_SIZE];

	if (entry->section == loader->parent_section && entry->indent > loader->parent_indent) {
		text_copy(own, sizeof(own), setting->name);
		text_format(setting->name, NAME_SIZE, "%s.%s", loader->parent, own);
		return;
	}
	loader->parent_section = opens_block(setting) ? entry->section : NULL;
	loader->parent_indent = entry->indent;
	text_copy(loader->parent, NAME_SIZE, setting->name);
}

static int add_setting(void *context, const struct ini_entry *entry)
{
	struct loader *loader = context;
	const char *raw = entry->raw ? entry->raw : "";
	size_t room = strlen(entry->name) + strlen(raw) + 2;
	size_t name_length = strcspn(entry->name, ": \t");
	const char *colon = strchr(entry->name, ':');
	struct profile_setting *setting = calloc(1, sizeof(*setting) + room);

	if (!setting)
		return -ENOMEM;
	name_section(setting, loader->file, entry->section);
	text_copy_part(setting->name, NAME_SIZE, entry->name, name_length);
	if (colon) /* the AWS CLI takes `name: value` too */
		text_format(setting->value, room, "%s%s%s", colon + 1 + strspn(colon + 1, " \t"),
		            entry->raw ? "=" : "", raw);
	else if (strcasecmp(setting->name, "credential_process") == 0)
		text_copy(setting->value, room, raw);
	else if (entry->value)
		text_copy(setting->value, room, entry->value);
	nest(loader, setting, entry);
	setting->next = loader->profiles->settings;
	loader->profiles->settings = setting;
	return 0;
}

int profiles_load(const struct profile_paths *paths, struct profiles *out, struct problem *problem)
{
	*out = (struct profiles){0};
	for (enum profile_file file = 0; file < PROFILE_FILE_COUNT; file++) {
		struct loader loader = {.profiles = out, .file = file};
		struct problem why = {"out of memory"};
		int err = ini_read(paths->files[file], add_setting, &loader, &why);

		if (err == -EACCES)
			log_warn("%s; going on without it", why.text);
		else if (err && err != -ENOENT && err != -ENOTDIR)
			return problem_set(problem, err == -ENOMEM ? err : -EINVAL, "%s", why.text);
	}
	return 0;
}

void profiles_free(struct profiles *profiles)
{
	while (profiles->settings) {
		struct profile_setting *setting = profiles->settings;

		profiles->settings = setting->next;
		explicit_bzero(setting->value, strlen(setting->value));
		free(setting);
	}
}

/*
 * Returns the section's name as the files spell it. Case is ignored unless two sections differ only
 * in case.
 */
static const char *find_section(const struct profiles *profiles, bool services, const char *name)
{
	const char *alike = NULL;

	for (const struct profile_setting *at = profiles->settings; at; at = at->next) {
		if (at->kind == SECTION_OTHER || (at->kind == SECTION_SERVICES) != services)
			continue;
		if (strcmp(at->section, name) == 0)
			return at->section;
		if (strcasecmp(at->section, name) == 0)
			alike = at->section;
	}
	return alike;
}

static const char *find_value(const struct profiles *profiles, enum section_kind kind,
                              const char *section, const char *name)
{
	section = find_section(profiles, kind == SECTION_SERVICES, section);
	for (const struct profile_setting *at = profiles->settings; section && at; at = at->next)
		if (at->kind == kind && strcmp(at->section, section) == 0 &&
		    strcasecmp(at->name, name) == 0)
			return at->value[0] ? at->value : NULL;
	return NULL;
}

bool profiles_have(const struct profiles *profiles, const char *profile)
{
	return find_section(profiles, false, profile) != NULL;
}

const char *profiles_get_from(const struct profiles *profiles, enum profile_file file,
                              const char *profile, const char *name)
{
	return find_value(profiles, file == PROFILE_CONFIG ? SECTION_CONFIG : SECTION_CREDENTIALS,
	                  profile, name);
}

const char *profiles_get(const struct profiles *profiles, const char *profile, const char *name)
{
	const char *value = profiles_get_from(profiles, PROFILE_CREDENTIALS, profile, name);

	return value ? value : profiles_get_from(profiles, PROFILE_CONFIG, profile, name);
}

const char *profiles_get_service(const struct profiles *profiles, const char *profile,
                                 const char *name)
{
	const char *section = profiles_get(profiles, profile, "services");

	return section ? find_value(profiles, SECTION_SERVICES, section, name) : NULL;
}
