/* The AWS config and credentials files. */
#pragma once

#include "util/problem.h"

#include <limits.h>

enum profile_file { PROFILE_CONFIG, PROFILE_CREDENTIALS, PROFILE_FILE_COUNT };

/* The paths are absolute, because the daemon changes directory. One that is unknown is empty. */
struct profile_paths {
	char files[PROFILE_FILE_COUNT][PATH_MAX];
	char home[PATH_MAX], start_folder[PATH_MAX];
};

struct profiles {
	struct profile_setting *settings; /* the last line read comes first */
};

void profile_paths_init(struct profile_paths *paths);
/* Resolves ~ and relative paths. False if the result is too long. */
bool profile_paths_resolve(const struct profile_paths *paths, const char *path, char out[PATH_MAX]);

/* A file that is absent counts as empty. Free the profiles whatever the result. */
MUST_CHECK int profiles_load(const struct profile_paths *paths, struct profiles *out,
                             struct problem *problem);
void profiles_free(struct profiles *profiles);

bool profiles_have(const struct profiles *profiles, const char *profile);
/*
 * These return NULL for a setting that is absent or empty. One that is nested under another has a
 * name such as "s3.addressing_style". The credentials file beats the config file.
 */
const char *profiles_get(const struct profiles *profiles, const char *profile, const char *name);
const char *profiles_get_from(const struct profiles *profiles, enum profile_file file,
                              const char *profile, const char *name);
/* Gets a setting from the [services] section that the profile names. */
const char *profiles_get_service(const struct profiles *profiles, const char *profile,
                                 const char *name);
