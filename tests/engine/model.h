/* What a tree of files should hold: the plain model that the engine is compared with. */
#pragma once

#include "util/base.h"

#define MODEL_ENTRIES 256
#define MODEL_PATH 128
#define MODEL_STATES 512

struct model_file {
	unsigned char *bytes;
	size_t size;
	unsigned references;
	/* What a power loss may leave: the hash of any state since it was last durable, or none. */
	uint64_t states[MODEL_STATES];
	size_t state_count;
	bool may_vanish;
};

struct model_entry {
	char path[MODEL_PATH];   /* empty if the entry is free */
	struct model_file *file; /* NULL for a directory */
};

struct model {
	struct model_entry entries[MODEL_ENTRIES];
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
void model_made_durable(struct model_file *file);
bool model_once_held(const struct model_file *file, const void *bytes, size_t size);
