/* What a tree of files should hold: the plain model that the engine is compared with. */
#pragma once

#include "util/base.h"

#define MODEL_ENTRIES 256
#define MODEL_PATH 128
#define MODEL_STATES 512

/* The bytes that a file had at some moment. */
struct model_state {
	unsigned references;
	size_t size;
	unsigned char bytes[];
};

struct model_file {
	unsigned char *bytes;
	size_t size;
	unsigned references;
	/* Every state since the file was last durable, oldest first. A power loss may leave any. */
	struct model_state *states[MODEL_STATES];
	size_t state_count;
	size_t inherited; /* the first states are those of files that this one replaced by rename */
};

struct model_entry {
	char path[MODEL_PATH];   /* empty if the entry is free */
	struct model_file *file; /* NULL for a directory */
	bool may_vanish;         /* in a power loss, because the file was never durable */
};

struct model {
	struct model_entry entries[MODEL_ENTRIES];
	/* The tree before its latest change of names, unless that change is known to be durable. */
	struct model *earlier;
};

struct model_entry *model_find(struct model *model, const char *path);
bool model_has_parent(struct model *model, const char *path);
bool model_has_children(const struct model *model, const char *path);
bool model_is_under(const char *path, const char *folder);
struct model_entry *model_add(struct model *model, const char *path, bool is_file);
void model_remove(struct model_entry *entry);
/* What rename(2) would say. The tree is changed if that is 0. */
int model_rename(struct model *model, const char *from, const char *to, bool exchange);
/* The sorted paths of the files under a folder, with a space between them. */
const char *model_files(const struct model *model, const char *folder);
/* The same for the names in it, of any type. */
const char *model_names(const struct model *model, const char *folder);

void model_release(struct model_file *file);
void model_resize(struct model_file *file, size_t size);
/* Call after each change to the bytes. */
void model_changed(struct model_file *file);
/* The state from `changes_ago` changes before the present one can no longer be lost. */
void model_made_durable(struct model_entry *entry, size_t changes_ago);
void model_all_files_made_durable(struct model *model);

/* Call before each change of names, and after whatever makes them all durable. */
void model_remember_names(struct model *model);
void model_names_made_durable(struct model *model);
/* Frees every entry, and the earlier trees. */
void model_clear(struct model *model);

/* These two return NULL if `found` is acceptable, and otherwise say what is wrong with it. */
const char *model_check_equal(struct model *model, struct model *found, const char *folder);
const char *model_check_power_loss(struct model *model, struct model *found);
