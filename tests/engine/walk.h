/* What the steps of the model test share. random_walk.c describes the test. */
#pragma once

#include "tests/engine/model.h"
#include "tests/engine/rig.h"

#include <stdio.h>

#define MAX_SIZE (2 * ENGINE_PAGE + 64 * KIB)
#define OPEN_FILES 3
#define BLOCKS 16

struct open_file {
	struct handle *handle;
	struct model_file *file;
};

/* A `cache` file may be missing at any time, but only a crash may bring an older version back. */
struct block {
	uint64_t version, oldest;
	bool deleted;
};

/* One node, and what it should hold. */
struct walk {
	struct rig *rig;
	struct walk *peer; /* the other node on the same bucket, if there is one */
	const char *name;
	/* Only this node writes to these two folders. Its `local` files are in l. */
	const char *keep_folder, *cache_folder;
	struct model model;
	struct open_file open[OPEN_FILES];
	struct block blocks[BLOCKS];
	uint64_t random;
	bool remote_faulty; /* the remote may fail a call, until walk_heal_remote() */
	unsigned char *buffer;
	FILE *trace;
};

#define trace(walk, format, ...) \
	(void)fprintf((walk)->trace, "%s: " format "\n", (walk)->name, __VA_ARGS__)

/* While the remote is faulty, a call may give EIO. It must then work once the faults are gone. */
#define assert_ok_once_healed(walk, call)                            \
	do {                                                         \
		int result_ = (call);                                \
                                                                     \
		if ((walk)->remote_faulty && result_ == -EIO) {      \
			walk_heal_remote(walk);                      \
			result_ = (call);                            \
		}                                                    \
		check_result(result_, 0, #call, __FILE__, __LINE__); \
	} while (0)

static inline uint64_t pick(struct walk *walk, uint64_t bound)
{
	return random_below(&walk->random, bound);
}

/* walk_files.c: the calls of an ordinary program. */

uint64_t walk_pick_offset(struct walk *walk);
/* The path of a file in `folder`, or of none yet. NULL if directories have all the names tried. */
const char *walk_pick_file_path(struct walk *walk, const char *folder);
const char *walk_pick_folder(struct walk *walk);
/* Opens the file in one of the walk's slots, creating it if need be. */
struct open_file *walk_open(struct walk *walk, const char *path);
void walk_write(struct walk *walk, struct open_file *open, size_t at, size_t length);
void walk_truncate(struct walk *walk, struct open_file *open, size_t size);
/* Makes one write, truncation or hole punch. */
void walk_change(struct walk *walk, struct open_file *open);
void walk_close(struct open_file *open);
void walk_close_all(struct walk *walk);
void walk_remove(struct walk *walk, const char *path);
void walk_fsync(struct walk *walk, const char *path);
/* Compares the names under the folder, and optionally the bytes, with the model's. */
void walk_compare_tree(struct walk *walk, const char *folder, bool bytes);
/* Adds the folder and all that the node shows under it to `out`. */
MUST_CHECK int walk_read_tree(struct walk *walk, const char *folder, struct model *out);
/* Removes the deepest entries while the tree is close to outgrowing the model. */
void walk_prune(struct walk *walk);

void step_write(struct walk *walk);
void step_use_open_file(struct walk *walk);
void step_read(struct walk *walk);
void step_mkdir(struct walk *walk);
void step_remove(struct walk *walk);
void step_rename(struct walk *walk);
void step_fsync(struct walk *walk);
void step_move_between_tiers(struct walk *walk);
void step_block(struct walk *walk);

/* walk_faults.c: time, disk faults and restarts. */

void step_advance_clock(struct walk *walk);
void step_await_write_back(struct walk *walk);
void step_restart(struct walk *walk);
void step_resume(struct walk *walk);
void step_disk_error(struct walk *walk);
void step_frozen_drive(struct walk *walk);
void step_failed_drive(struct walk *walk);
void step_change_during_write_back(struct walk *walk);
void step_tempt_to_reuse_a_cell(struct walk *walk);
void step_fill_disk(struct walk *walk);

/* walk_remote.c: the bucket, its faults, and the others who use it. */

void walk_heal_remote(struct walk *walk);
/* Returns NULL if the reader shows exactly what the writer's `keep` folder should hold. */
const char *walk_tree_difference(struct walk *reader, struct walk *writer);

void step_sync(struct walk *walk);
void step_remote_fault(struct walk *walk);
void step_change_during_upload(struct walk *walk);
void step_outside_change(struct walk *walk);
void step_peer_reads(struct walk *walk);
void step_write_shared_file(struct walk *walk);
