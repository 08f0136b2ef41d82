/* What the files of this folder share: the parser's state, and the storing of values. */
#pragma once

#include "fs/options/options.h"
#include "fs/options/table.h"
#include "util/cmdline.h"

#define DEFAULT_DISK_SIZE "80%"

enum source {
	FROM_PRESET,
	FROM_FILE,
	FROM_VARIABLE,
	FROM_MOUNT_OPTION,
	FROM_FLAG,
	FROM_RESTART,
	SOURCE_COUNT
};

struct parser {
	struct options *options;
	struct problem *problem;
	char *cwd;          /* the working directory, if there is one */
	const char *folder; /* where the relative paths of the current source start */
	struct text_list mount_options, operands;
	enum source flags_from;                 /* the source whose flags are being read */
	const char *typed[CMDLINE_MAX_OPTIONS]; /* each value that is in force, as it was given */
	size_t set_counts[SOURCE_COUNT];
	enum source set_by[CMDLINE_MAX_OPTIONS];
	unsigned file_lines[CMDLINE_MAX_OPTIONS];
	struct {
		enum source source;
		const char *typed; /* with the whole path, and a size */
	} drives[ENGINE_MAX_EXTRA_DISKS];
};

struct cmdline_option option_as_flag(const struct option_spec *spec);

/* Parses and stores a value, which is NULL for a bare switch. Relative paths start at `folder`. */
MUST_CHECK int option_store(struct options *options, const struct option_spec *spec,
                            const char *value, const char *folder, struct problem *problem);
MUST_CHECK int option_parse_path(struct options *options, const char **field, const char *value,
                                 const char *folder, struct problem *problem);
MUST_CHECK int option_parse_disk_size(const struct option_spec *spec, struct disk_limit *field,
                                      const char *value, struct problem *problem);
/* Takes the place of option_store() for one --extra-disk. */
MUST_CHECK int drives_add(struct parser *parser, enum source source, const struct option_spec *spec,
                          const char *value);
/* Returns a formatted string that lasts until options_free(), or NULL if memory runs out. */
char *options_sprintf(struct options *options, const char *format, ...) PRINTF_LIKE(2);
/* A NULL `text` gives -ENOMEM, so the result of an allocation can be passed in unchecked. */
MUST_CHECK int text_list_add(struct text_list *list, const char *text);

/* Fills in the options' `words` and `changes`, once every source has been read. */
MUST_CHECK int options_list_words(struct parser *parser);
