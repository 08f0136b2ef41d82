/*
 * The daemon's options. Each is declared once, in table.c, and can come from a flag, -o, the
 * environment or the configuration file, in that order of precedence.
 */
#pragma once

#include "cache/engine.h"
#include "util/problem.h"

#include <stdio.h>

struct disk_limit {
	uint64_t bytes; /* 0 if the bound is the percentage below */
	double percent;
};

struct optional_number {
	bool given;
	unsigned value;
};

struct optional_size {
	bool given;
	uint64_t bytes;
};

struct text_list {
	const char **items; /* ends with NULL, or is NULL while the list is empty */
	size_t count;
};

/* A string option that was not given is NULL. Paths are absolute. */
struct options {
	bool help, version; /* if either is set, nothing else is */
	const char *source, *mountpoint;
	struct text_list mount_flags; /* standard -o options, for the kernel */
	bool allow_other, mounted_ro;

	uint64_t memory;
	const char *memory_dir, *disk_dir;
	struct disk_limit disk_size;
	struct extra_disk extra_disks[ENGINE_MAX_EXTRA_DISKS];
	size_t extra_disk_count;
	struct optional_size disk_writes;

	const char *remote, *endpoint, *region, *profile;
	const char *sse, *sse_kms_key, *storage_class;
	bool anonymous, read_only;
	int64_t refresh, drain_timeout;
	struct optional_number uid, gid, umask;

	const char *cluster, *cluster_password_file, *cluster_ca;
	const char *peer_listen, *peer_advertise, *peer_tls;
	int64_t cluster_timeout, peer_timeout;

	const char *root_class;
	struct text_list sets;

	unsigned passthrough; /* enum passthrough_mode */
	unsigned disk_io;     /* enum disk_io */
	bool direct_writes, page_cache;
	unsigned upload_workers, download_workers;
	uint64_t part_size, multipart_threshold;

	bool foreground, take_over, linger, profile_lock;
	const char *config, *socket, *metrics, *log_file, *access_log;
	unsigned log_level; /* enum log_level */

	/* Arguments that give these very options, with no environment and no configuration file. */
	struct text_list words;
	struct text_list changes; /* those of them that `tierctl restart` has given */

	uint64_t machine_memory; /* what a percentage of --memory is a share of */
	struct text_list owned;  /* the strings that options_free() frees */
};

/* Call options_free() afterwards, also after a failure. */
MUST_CHECK int options_parse(struct options *options, char *const *arguments,
                             char *const *environment, uint64_t machine_memory,
                             struct problem *problem);
/* The flags of `tierctl restart`, which come before every other source. */
struct option_changes {
	char *const *flags;
	const char *folder; /* where their relative paths start */
};

/* The same, with `changes` unless that is NULL. */
MUST_CHECK int options_parse_changed(struct options *options, char *const *arguments,
                                     const struct option_changes *changes, char *const *environment,
                                     uint64_t machine_memory, struct problem *problem);
void options_free(struct options *options);
/* Returns how many uploads and downloads may run at once. */
unsigned options_transfers(const struct options *options);
/* Returns the name of an option that differs and cannot change under a live mount, or NULL. */
const char *options_find_fixed_change(const struct options *a, const struct options *b);
/* Whether both are sure to reach the same remote, as the same user. */
bool options_share_remote(const struct options *a, const struct options *b);
void options_print_help(FILE *out);
