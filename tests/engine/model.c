#include "tests/engine/model.h"

#include "cache/engine.h"
#include "tests/support/check.h"
#include "util/text.h"

#include <stdlib.h>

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
		entry->may_vanish = true;
		model_resize(entry->file, 0);
		model_changed(entry->file);
	}
	return entry;
}

static void keep_last_states(struct model_file *file, size_t count)
{
	size_t dropped = file->state_count - count;

	for (size_t i = 0; i < dropped; i++)
		if (!--file->states[i]->references)
			free(file->states[i]);
	memmove(file->states, file->states + dropped, count * sizeof(struct model_state *));
	file->state_count = count;
	file->inherited = 0;
}

void model_release(struct model_file *file)
{
	if (!file || --file->references)
		return;
	keep_last_states(file, 0);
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

/* After a power loss the name may still have the file that was replaced, but not neither. */
static void inherit_states(struct model_entry *entry, const struct model_entry *replaced)
{
	struct model_file *file = entry->file;
	size_t count = replaced->file->state_count;

	assert_that(file->state_count + count <= MODEL_STATES);
	memmove(file->states + count, file->states,
	        file->state_count * sizeof(struct model_state *));
	for (size_t i = 0; i < count; i++)
		(file->states[i] = replaced->file->states[i])->references++;
	file->state_count += count;
	file->inherited += count;
	entry->may_vanish &= replaced->may_vanish;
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
			inherit_states(source, target);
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
	struct model_state *state = malloc(sizeof(*state) + file->size);

	assert_that(state && file->state_count < MODEL_STATES);
	state->references = 1;
	state->size = file->size;
	memcpy(state->bytes, file->bytes, file->size);
	file->states[file->state_count++] = state;
}

void model_made_durable(struct model_entry *entry, size_t changes_ago)
{
	keep_last_states(entry->file, changes_ago + 1);
	entry->may_vanish = false;
}

void model_all_files_made_durable(struct model *model)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (model->entries[i].file)
			model_made_durable(&model->entries[i], 0);
}

void model_remember_names(struct model *model)
{
	struct model *copy = malloc(sizeof(*copy));

	assert_that(copy);
	*copy = *model;
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (copy->entries[i].file)
			copy->entries[i].file->references++;
	model->earlier = copy;
}

static void remove_entries(struct model *model)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		model_remove(&model->entries[i]);
}

void model_names_made_durable(struct model *model)
{
	for (struct model *earlier; (earlier = model->earlier);) {
		model->earlier = earlier->earlier;
		remove_entries(earlier);
		free(earlier);
	}
}

void model_clear(struct model *model)
{
	model_names_made_durable(model);
	remove_entries(model);
}

static const char *check_for_extras(struct model *model, const struct model *found)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &found->entries[i];
		const struct model_entry *own =
		        entry->path[0] ? model_find(model, entry->path) : entry;

		if (!own || !own->file != !entry->file)
			return strf("the %s %s should not exist",
			            entry->file ? "file" : "directory", entry->path);
	}
	return NULL;
}

const char *model_check_equal(struct model *model, struct model *found, const char *folder)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &model->entries[i];

		if (!model_is_under(entry->path, folder))
			continue;
		const struct model_entry *other = model_find(found, entry->path);

		if (!other)
			return strf("%s is missing", entry->path);
		if (entry->file && other->file &&
		    (entry->file->size != other->file->size ||
		     memcmp(entry->file->bytes, other->file->bytes, entry->file->size) != 0))
			return strf("%s has the wrong bytes", entry->path);
	}
	return check_for_extras(model, found);
}

/*
 * A save that began in state `first` has that state's size. A page that was overwritten during the
 * save may be from a later state, but not from after a truncation, which starts the save again.
 */
static bool save_could_hold_page(const struct model_file *file, size_t first,
                                 const struct model_file *found, size_t offset)
{
	size_t length = min_u64(found->size - offset, ENGINE_PAGE);
	size_t end = first < file->inherited ? file->inherited : file->state_count;

	for (size_t i = first; i < end; i++) {
		if (i > first && file->states[i]->size < file->states[i - 1]->size)
			return false;
		if (memcmp(file->states[i]->bytes + offset, found->bytes + offset, length) == 0)
			return true;
	}
	return false;
}

static bool could_be_saved(const struct model_file *file, const struct model_file *found)
{
	for (size_t first = 0; first < file->state_count; first++) {
		bool matches = file->states[first]->size == found->size;

		for (size_t offset = 0; matches && offset < found->size; offset += ENGINE_PAGE)
			matches = save_could_hold_page(file, first, found, offset);
		if (matches)
			return true;
	}
	return false;
}

static const char *check_survivors(struct model *model, struct model *found)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &model->entries[i];
		const struct model_entry *other =
		        entry->path[0] ? model_find(found, entry->path) : NULL;

		if (entry->path[0] && !other && !entry->may_vanish)
			return strf("%s was durable, and is gone", entry->path);
		if (other && other->file && entry->file &&
		    !could_be_saved(entry->file, other->file))
			return strf("%s has not held these %zu bytes since it was last durable",
			            entry->path, other->file->size);
	}
	return check_for_extras(model, found);
}

/* The names must match one of the trees. If none does, the reason is given for the latest. */
const char *model_check_power_loss(struct model *model, struct model *found)
{
	for (struct model *tree = model->earlier; tree; tree = tree->earlier)
		if (!check_survivors(tree, found))
			return NULL;
	return check_survivors(model, found);
}
