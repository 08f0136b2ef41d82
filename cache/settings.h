/* A directory's settings, which hold under it until a directory below sets others. */
#pragma once

#include "util/problem.h"

enum file_class { CLASS_KEEP, CLASS_CACHE, CLASS_LOCAL };
enum upload_rule { UPLOAD_ALWAYS, UPLOAD_REUSED, UPLOAD_NEVER };
enum fsync_rule { FSYNC_DISK, FSYNC_REMOTE };
enum order_rule { ORDER_SAFE, ORDER_ANY };
enum consistency_rule { CONSISTENCY_EVENTUAL, CONSISTENCY_CLOSE_TO_OPEN };

enum setting {
	SETTING_CLASS,
	SETTING_UPLOAD,
	SETTING_FSYNC,
	SETTING_TTL,
	SETTING_ORDER,
	SETTING_CONSISTENCY,
	SETTING_REVISION,
	SETTING_MAX_SIZE,
	SETTING_REMOTE_SIZE,
	SETTING_COUNT
};

/*
 * Older releases ignore a stored text that has any name but these, so the set is closed. Every
 * other setting is stored apart, in the extension, whose readers skip what they do not know.
 */
#define SETTINGS_BASIC ((1U << SETTING_ORDER) - 1)

#define SETTINGS_REVISION_MAX 128
/* Files count in whole blocks, and a smaller size is likely to have lost its unit. */
#define SETTINGS_SIZE_MIN (4 * KIB)

/* Zeroed, it has the defaults and sets nothing. */
struct settings {
	unsigned given; /* a bit for each enum setting that is set, not inherited */
	enum file_class class;
	enum upload_rule upload;
	enum fsync_rule fsync;
	int64_t ttl;           /* 0: none */
	enum order_rule order; /* counts only for `keep` */
	enum consistency_rule consistency;
	/* Each bounds the directory that gives it, with all that is under it. 0: none. */
	uint64_t max_size, remote_size;
	/* Names the weights whose KV cache is kept here. Only clients act on it. "": none. */
	char revision[SETTINGS_REVISION_MAX + 1];
};

#define SETTINGS_TEXT_SIZE 320
/* The largest object of settings that is read. */
#define SETTINGS_OBJECT_MAX (4 * KIB)

/*
 * Applies "name=value ...", separated by white space. The value `inherit` takes a setting out.
 * After an error the settings are as they were.
 */
MUST_CHECK int settings_parse(struct settings *settings, const char *text, struct problem *problem);
/* Whether a text that settings_parse() accepts assigns to the setting, if only `inherit`. */
bool settings_assigns(const char *text, enum setting setting);
/* Refuses a remote-size, unless it is 0, for a directory of any class but `cache`. */
MUST_CHECK int settings_check_class(uint64_t remote_size, enum file_class class,
                                    struct problem *problem);
/* The given settings, as settings_parse() reads them. */
void settings_format(const struct settings *settings, char text[SETTINGS_TEXT_SIZE]);
/* Applies the words of an extension that this version understands. */
void settings_parse_extension(struct settings *settings, const char *text);
/*
 * The extension for the given settings, with the words of `old` that this version does not
 * understand. The caller frees it. NULL without memory.
 */
char *settings_format_extension(const struct settings *settings, const char *old);
/* Takes from `outer` what it gives and `settings` does not. */
void settings_inherit(struct settings *settings, const struct settings *outer);

const char *settings_name(enum setting setting);
const char *settings_class_name(enum file_class class);
/* One setting's value, given or not. */
void settings_value(const struct settings *settings, enum setting setting, char *out, size_t size);
