#include "tests/engine/model.h"

#include "tests/support/check.h"
#include "util/text.h"

#include <stdlib.h>
#include <xxhash.h>

struct model_entry *model_find(struct model *model, const char *path)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (strcmp(model->entries[i].path, path) == 0)
			return &model->entries[i];
	return NULL;
}

bool model_has_parent(struct model *model, const char *path)
{
	const struct model_entry *parent =
	        model_find(model, strf("%.*s", (int)(strrchr(path, '/') - path), path));

	return parent && !parent->file;
}

bool model_is_under(const char *path, const char *folder)
{
	return text_starts_with(path, folder) && path[strlen(folder)] == '/';
}

bool model_has_children(const struct model *model, const char *path)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (model_is_under(model->entries[i].path, path))
			return true;
	return false;
}

struct model_entry *model_add(struct model *model, const char *path, bool is_file)
{
	struct model_entry *entry = model_find(model, "");

	assert_that(entry && text_copy(entry->path, MODEL_PATH, path));
	if (is_file) {
		entry->file = calloc(1, sizeof(*entry->file));
		assert_that(entry->file);
		entry->file->references = 1;
		entry->file->may_vanish = true;
		model_resize(entry->file, 0);
		model_changed(entry->file);
	}
	return entry;
}

void model_release(struct model_file *file)
{
	if (!file || --file->references)
		return;
	free(file->bytes);
	free(file);
}

void model_remove(struct model_entry *entry)
{
	model_release(entry->file);
	*entry = (struct model_entry){0};
}

static void move_tree(struct model *model, const char *from, const char *to)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		char *path = model->entries[i].path;

		if (strcmp(path, from) == 0 || model_is_under(path, from))
			assert_that(
			        text_copy(path, MODEL_PATH, strf("%s%s", to, path + strlen(from))));
	}
}

static void add_state(struct model_file *file, uint64_t hash)
{
	assert_that(file->state_count < MODEL_STATES);
	file->states[file->state_count++] = hash;
}

/* After a power loss the name may still have the file that was replaced, but not neither. */
static void inherit_states(struct model_file *file, const struct model_file *replaced)
{
	for (size_t i = 0; i < replaced->state_count; i++)
		add_state(file, replaced->states[i]);
	file->may_vanish &= replaced->may_vanish;
}

int model_rename(struct model *model, const char *from, const char *to, bool exchange)
{
	struct model_entry *source = model_find(model, from), *target = model_find(model, to);

	if (!source || !model_has_parent(model, to) || (exchange && !target))
		return -ENOENT;
	if (source == target || model_is_under(to, from) || model_is_under(from, to))
		return -EINVAL;
	if (target && exchange) {
		move_tree(model, to, "swap");
	} else if (target) {
		if (!source->file != !target->file)
			return source->file ? -EISDIR : -ENOTDIR;
		if (model_has_children(model, to))
			return -ENOTEMPTY;
		if (source->file)
			inherit_states(source->file, target->file);
		model_remove(target);
	}
	move_tree(model, from, to);
	move_tree(model, "swap", from);
	return 0;
}

static int compare_text(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static const char *join_sorted(const char **words, size_t count)
{
	char *text = test_alloc(count * MODEL_PATH + 1), *end = text;

	qsort(words, count, sizeof(*words), compare_text);
	for (size_t i = 0; i < count; i++)
		end = stpcpy(stpcpy(end, i ? " " : ""), words[i]);
	return text;
}

const char *model_files(const struct model *model, const char *folder)
{
	const char *paths[MODEL_ENTRIES];
	size_t count = 0;

	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (model->entries[i].file && model_is_under(model->entries[i].path, folder))
			paths[count++] = model->entries[i].path;
	return join_sorted(paths, count);
}

const char *model_names(const struct model *model, const char *folder)
{
	const char *names[MODEL_ENTRIES];
	size_t count = 0, start = strlen(folder) + 1;

	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const char *path = model->entries[i].path;

		if (model_is_under(path, folder) && !strchr(path + start, '/'))
			names[count++] = path + start;
	}
	return join_sorted(names, count);
}

void model_resize(struct model_file *file, size_t size)
{
	unsigned char *bytes = realloc(file->bytes, size + 1);

	assert_that(bytes);
	if (size > file->size)
		memset(bytes + file->size, 0, size - file->size);
	file->bytes = bytes;
	file->size = size;
}

void model_changed(struct model_file *file)
{
	add_state(file, XXH3_64bits(file->bytes, file->size));
}

void model_made_durable(struct model_file *file)
{
	file->state_count = 0;
	file->may_vanish = false;
	model_changed(file);
}

bool model_once_held(const struct model_file *file, const void *bytes, size_t size)
{
	uint64_t hash = XXH3_64bits(bytes, size);

	for (size_t i = 0; i < file->state_count; i++)
		if (file->states[i] == hash)
			return true;
	return false;
}
