/* The daemon's options: one table, read from flags, -o, the environment and a file. */
#pragma once

#include "util/problem.h"

#include <stdio.h>

struct disk_bound {
	uint64_t bytes; /* 0: a percentage */
	double percent;
};

struct text_list {
	const char **items; /* ends with NULL, or is NULL while the list is empty */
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
