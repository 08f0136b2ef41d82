/* The daemon's options: one table, read from flags, -o, the environment and a file. */
#pragma once

#include "util/problem.h"

#include <stdio.h>

struct disk_bound {
	uint64_t bytes; /* 0: a percentage */
	double percent;
};

struct text_list {
	const char **items;
	size_t count;
};

/* A text that was not given is NULL. Paths are absolute. */
struct options {
	bool help, version; /* if either is set, nothing else is */
	const char *source, *mountpoint;
	struct text_list mount_flags; /* standard -o options, for the kernel */
	bool allow_other, mounted_ro;

	uint64_t memory;
	const char *memory_dir, *disk_dir;
	struct disk_bound disk_size;

	const char *remote, *endpoint, *region, *profile;
	bool anonymous, read_only;
	int64_t refresh, drain_timeout;

	const char *root_class;
	struct text_list sets;

	unsigned passthrough; /* enum passthrough_mode */
	unsigned disk_io;     /* enum disk_io */
	bool direct_writes, page_cache;
	unsigned upload_workers, download_workers;
	uint64_t part_size, multipart_threshold;

	bool foreground;
	const char *config, *socket, *metrics, *log_file, *access_log;
	unsigned log_level; /* enum log_level */

	uint64_t machine_memory; /* what a percentage of --memory is a share of */
	struct text_list owned;  /* the texts above that are not the arguments' own */
};

/* Call options_free() afterwards, also after a failure. */
MUST_CHECK int options_parse(struct options *options, char *const *arguments,
                             char *const *environment, uint64_t machine_memory,
                             struct problem *problem);
void options_free(struct options *options);
/* How many uploads and downloads may run at once. */
unsigned options_transfers(const struct options *options);
void options_print_help(FILE *out);

/* The table, in option_table.c. */

enum option_type {
	OPTION_SWITCH,
	OPTION_TEXT,
	OPTION_TEXT_LIST,
	OPTION_PATH,
	OPTION_CHOICE,      /* stores the position among the words of `argument` */
	OPTION_CHOICE_TEXT, /* stores the word */
	OPTION_COUNT,
	OPTION_SIZE,
	OPTION_MEMORY_SIZE,
	OPTION_DISK_SIZE,
	OPTION_TIME,
};

struct option_spec {
	const char *topic; /* set on the first option of each */
	const char *name, *argument;
	enum option_type type;
	size_t offset;
	const char *help;
	const char *preset;   /* optional: the default, parsed like any value */
	uint64_t least, most; /* of a number; a `most` of 0 is no limit */
};

#define OPTION_TABLE_MAX 64

extern const struct option_spec option_table[];
extern const size_t option_count;

/* Values, in option_values.c. */

/* Parses and stores a value, NULL for a bare switch. A relative path starts at `folder`. */
MUST_CHECK int option_store(struct options *options, const struct option_spec *spec,
                            const char *value, const char *folder, struct problem *problem);
/* A formatted copy that lasts until options_free(), or NULL. */
char *options_keep(struct options *options, const char *format, ...) PRINTF_LIKE(2);
/* -ENOMEM for a NULL text too. */
MUST_CHECK int text_list_add(struct text_list *list, const char *text);
