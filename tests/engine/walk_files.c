/* The model test's ordinary steps: what programs and tierctl do to files. */
#include "tests/engine/walk.h"

/* Most offsets are small, and the others are close to the edge of a page. */
uint64_t walk_pick_offset(struct walk *walk)
{
	if (pick(walk, 3))
		return pick(walk, 20000);
	return (1 + pick(walk, 2)) * ENGINE_PAGE - 8 * KIB + pick(walk, 4) * 4 * KIB +
	       pick(walk, 2);
}

const char *walk_pick_folder(struct walk *walk)
{
	return pick(walk, 5) ? walk->keep_folder : "l";
}

static bool is_directory(struct walk *walk, const char *path)
{
	const struct model_entry *entry = model_find(&walk->model, path);

	return entry && !entry->file;
}

/* Files and directories share names, so that each often replaces the other. */
static const char *pick_path_in(struct walk *walk, const char *folder)
{
	const char *path = strf("%c/%c", folder[0], (char)('a' + pick(walk, 4)));

	while (is_directory(walk, path) && strlen(path) < 7 && pick(walk, 3))
		path = strf("%s/%c", path, (char)('a' + pick(walk, 3)));
	return path;
}

static const char *pick_path(struct walk *walk)
{
	return pick_path_in(walk, walk_pick_folder(walk));
}

const char *walk_pick_file_path(struct walk *walk, const char *folder)
{
	for (int tries = 0; tries < 8; tries++) {
		const char *path = pick_path_in(walk, folder);

		if (!is_directory(walk, path))
			return path;
	}
	return NULL;
}

static struct model_entry *pick_file(struct walk *walk)
{
	struct model_entry *entry = model_find(&walk->model, pick_path(walk));

	return entry && entry->file ? entry : NULL;
}

static size_t read_all(struct walk *walk, struct handle *handle)
{
	size_t size;

	assert_ok_once_healed(walk, rig_read(handle, 0, walk->buffer, MAX_SIZE + 1, &size));
	return size;
}

static void compare(struct walk *walk, struct handle *handle, const struct model_file *file)
{
	assert_equal(read_all(walk, handle), file->size);
	if (memcmp(walk->buffer, file->bytes, file->size) == 0)
		return;
	for (size_t i = 0;; i++)
		assert_that(walk->buffer[i] == file->bytes[i], "byte %zu of %zu is %d, not %d", i,
		            file->size, walk->buffer[i], file->bytes[i]);
}

static void compare_file(struct walk *walk, const struct model_entry *entry)
{
	struct handle *handle;

	trace(walk, "read %s", entry->path);
	assert_ok_once_healed(walk, rig_open(walk->rig, entry->path, O_RDONLY, &handle));
	compare(walk, handle, entry->file);
	engine_close(handle);
}

void walk_compare_tree(struct walk *walk, const char *folder, bool bytes)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &walk->model.entries[i];

		if (entry->path[0] != folder[0])
			continue;
		if (!entry->file)
			assert_text(strf("%s: %s", entry->path, rig_names(walk->rig, entry->path)),
			            strf("%s: %s", entry->path,
			                 model_names(&walk->model, entry->path)));
		else if (bytes)
			compare_file(walk, entry);
	}
}

static int read_file(struct walk *walk, const char *path, struct model *out)
{
	struct handle *handle;
	size_t size;
	int err = rig_open(walk->rig, path, O_RDONLY, &handle);

	if (err)
		return err;
	err = rig_read(handle, 0, walk->buffer, MAX_SIZE + 1, &size);
	engine_close(handle);
	struct model_file *file = model_add(out, path, true)->file;

	model_resize(file, size);
	memcpy(file->bytes, walk->buffer, size);
	model_changed(file);
	return err;
}

static int read_directory(struct walk *walk, const char *path, struct model *out)
{
	struct dir_entry entries[16];
	size_t count = COUNT_OF(entries);
	struct stat status;
	int err = rig_stat(walk->rig, path, &status);

	if (!err)
		err = engine_readdir(walk->rig->engine, &as_root, status.st_ino, "", entries,
		                     &count);
	for (size_t i = 0; !err && i < count; i++) {
		const char *child = strf("%s/%s", path, entries[i].name);

		if (S_ISDIR(entries[i].type))
			model_add(out, child, false);
		else
			err = read_file(walk, child, out);
	}
	return err;
}

int walk_read_tree(struct walk *walk, const char *folder, struct model *out)
{
	int err = 0;

	/* Entries are added in order, so the loop comes to each directory that it finds. */
	for (const struct model_entry *entry = model_add(out, folder, false);
	     !err && entry < out->entries + MODEL_ENTRIES && entry->path[0]; entry++)
		err = entry->file ? 0 : read_directory(walk, entry->path, out);
	return err;
}

void walk_close(struct open_file *open)
{
	if (!open->handle)
		return;
	assert_ok(rig_close(open->handle));
	model_release(open->file);
	*open = (struct open_file){0};
}

void walk_close_all(struct walk *walk)
{
	for (size_t i = 0; i < OPEN_FILES; i++)
		walk_close(&walk->open[i]);
}

static size_t ino_of(const struct open_file *open)
{
	struct handle_facts facts;

	engine_handle_facts(open->handle, &facts);
	return facts.ino;
}

void walk_truncate(struct walk *walk, struct open_file *open, size_t size)
{
	struct stat wanted = {.st_size = (off_t)size};
	struct attributes changed;

	trace(walk, "  inode %zu: truncate to %zu", ino_of(open), size);
	assert_ok_once_healed(walk, engine_setattr(walk->rig->engine, &as_root, ino_of(open),
	                                           &wanted, CHANGE_SIZE, &changed));
	model_resize(open->file, size);
	model_changed(open->file);
}

static void punch(struct walk *walk, struct open_file *open, size_t at, size_t length)
{
	const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
	struct model_file *file = open->file;

	trace(walk, "  inode %zu: punch %zu+%zu", ino_of(open), at, length);
	assert_ok_once_healed(walk, engine_fallocate(open->handle, &as_root, mode, at, length));
	if (at < file->size)
		memset(file->bytes + at, 0, min_u64(length, file->size - at));
	model_changed(file);
}

void walk_write(struct walk *walk, struct open_file *open, size_t at, size_t length)
{
	struct model_file *file = open->file;

	trace(walk, "  inode %zu: write %zu+%zu", ino_of(open), at, length);
	model_resize(file, max_u64(file->size, at + length));
	sample_fill(random_next(&walk->random), at, file->bytes + at, length);
	assert_ok_once_healed(walk,
	                      engine_write(open->handle, &as_root, at, file->bytes + at, length));
	model_changed(file);
}

void walk_change(struct walk *walk, struct open_file *open)
{
	uint64_t at = walk_pick_offset(walk), kind = pick(walk, 8);
	uint64_t length =
	        min_u64(1 + pick(walk, pick(walk, 4) ? 30000 : ENGINE_PAGE), MAX_SIZE - at);

	if (kind == 0)
		walk_truncate(walk, open, at);
	else if (kind == 1)
		punch(walk, open, at, length);
	else
		walk_write(walk, open, at, length);
}

struct open_file *walk_open(struct walk *walk, const char *path)
{
	struct model_entry *entry = model_find(&walk->model, path);
	struct open_file *open = &walk->open[pick(walk, OPEN_FILES)];
	int flags = O_RDWR | O_CREAT | (pick(walk, 6) ? 0 : O_TRUNC);

	walk_close(open);
	trace(walk, "open %s%s", path, flags & O_TRUNC ? " truncating" : "");
	assert_ok_once_healed(walk, rig_open(walk->rig, path, flags, &open->handle));
	if (!entry) {
		model_remember_names(&walk->model);
		entry = model_add(&walk->model, path, true);
	}
	open->file = entry->file;
	open->file->references++;
	if (flags & O_TRUNC) {
		model_resize(open->file, 0);
		model_changed(open->file);
	}
	return open;
}

void step_write(struct walk *walk)
{
	const char *path = walk_pick_file_path(walk, walk_pick_folder(walk));

	if (!path)
		return;
	struct open_file *open = walk_open(walk, path);

	for (uint64_t changes = 1 + pick(walk, 3); changes; changes--)
		walk_change(walk, open);
	if (pick(walk, 4))
		walk_close(open);
	else
		trace(walk, "  %s", "left open");
}

void step_use_open_file(struct walk *walk)
{
	struct open_file *open = &walk->open[pick(walk, OPEN_FILES)];

	if (!open->handle)
		return;
	walk_change(walk, open);
	compare(walk, open->handle, open->file);
}

void step_read(struct walk *walk)
{
	const struct model_entry *entry = pick_file(walk);

	if (entry)
		compare_file(walk, entry);
}

void step_mkdir(struct walk *walk)
{
	const char *path = pick_path_in(walk, walk->keep_folder);

	if (model_find(&walk->model, path))
		return;
	trace(walk, "mkdir %s", path);
	assert_ok(rig_mkdir(walk->rig, path));
	model_remember_names(&walk->model);
	model_add(&walk->model, path, false);
}

void walk_remove(struct walk *walk, const char *path)
{
	struct model_entry *entry = model_find(&walk->model, path);

	trace(walk, "remove %s", path);
	if (!entry) {
		assert_error(rig_unlink(walk->rig, path), ENOENT);
	} else if (model_has_children(&walk->model, path)) {
		assert_error(rig_rmdir(walk->rig, path), ENOTEMPTY);
	} else {
		assert_ok(entry->file ? rig_unlink(walk->rig, path) : rig_rmdir(walk->rig, path));
		model_remember_names(&walk->model);
		model_remove(entry);
	}
}

void step_remove(struct walk *walk)
{
	walk_remove(walk, pick_path(walk));
}

/* Renames move entries deeper than any step picks, so a long walk would pile them up. */
void walk_prune(struct walk *walk)
{
	for (;;) {
		const char *deepest = "";
		size_t count = 0;

		for (size_t i = 0; i < MODEL_ENTRIES; i++) {
			const char *path = walk->model.entries[i].path;

			count += path[0] != '\0';
			deepest = strlen(path) > strlen(deepest) ? path : deepest;
		}
		if (count < MODEL_ENTRIES / 2 && strlen(deepest) < MODEL_PATH / 2)
			return;
		walk_remove(walk, strf("%s", deepest));
	}
}

void step_rename(struct walk *walk)
{
	const char *from = pick_path(walk), *to = pick_path_in(walk, from);
	bool exchange = !pick(walk, 5);

	model_remember_names(&walk->model);
	int expected = model_rename(&walk->model, from, to, exchange);

	if (expected == -EINVAL)
		return;
	trace(walk, "%s %s %s: %d", exchange ? "exchange" : "rename", from, to, expected);
	assert_error(rig_rename(walk->rig, from, to, exchange ? RENAME_EXCHANGE : 0), -expected);
}

/* A file's fsync() syncs the catalog, which holds every name. */
void walk_fsync(struct walk *walk, const char *path)
{
	struct model_entry *entry = model_find(&walk->model, path);

	trace(walk, "fsync %s", path);
	rig_fsync(walk->rig, path);
	model_names_made_durable(&walk->model);
	if (entry->file)
		model_made_durable(entry, 0);
}

void step_fsync(struct walk *walk)
{
	const struct model_entry *entry = pick_file(walk);

	if (entry)
		walk_fsync(walk, entry->path);
}

/* These calls may be refused, as for an open file, but must never change what is read. */
void step_move_between_tiers(struct walk *walk)
{
	const char *path = pick(walk, 2) ? pick_path(walk) : walk->keep_folder;
	uint64_t kind = pick(walk, 4);
	struct report report = {0};
	int err;

	if (!model_find(&walk->model, path))
		return;
	uint64_t ino = rig_ino(walk->rig, path);

	if (kind == 0)
		err = engine_warm(walk->rig->engine, within(SECOND), ino,
		                  &(struct warm_request){.to = TIER_MEMORY + pick(walk, 2)},
		                  &report);
	else
		err = engine_evict(walk->rig->engine, within(SECOND), ino,
		                   kind == 1 ? TIER_DISK : TIER_REMOTE, &report);
	trace(walk, "%s %s: %d",
	      kind == 0   ? "warm"
	      : kind == 1 ? "to disk"
	                  : "to remote",
	      path, err);
}

/* Half of the blocks go into slabs, which they share with the other small files. */
static uint64_t block_size(size_t index)
{
	return (index / 2 % 4 + 1) * (index % 2 ? 8 * KIB : 700 * KIB);
}

void step_block(struct walk *walk)
{
	size_t index = pick(walk, BLOCKS);
	struct block *block = &walk->blocks[index];
	const char *path = strf("%s/%zu", walk->cache_folder, index);
	const char *temporary = strf("%s/new", walk->cache_folder);
	uint64_t kind = pick(walk, 8), size = block_size(index);
	int err = -EILSEQ;

	trace(walk, "block %s, %s", path, kind < 4 ? "put" : kind < 7 ? "get" : "delete");
	if (kind < 4) {
		err = rig_put(walk->rig, temporary, (block->version + 1) * BLOCKS + index, size);
		/* Without the catalog, a bound cannot evict the files that only that knows. */
		if (err == -EDQUOT && gauge_of(walk->rig, catalog_offline))
			return;
		assert_ok(err);
		block->oldest = ++block->version;
		block->deleted = false;
		assert_ok(rig_rename(walk->rig, temporary, path, 0));
	} else if (kind < 7) {
		for (uint64_t v = block->oldest; err == -EILSEQ && v <= block->version; v++)
			err = rig_verify(walk->rig, path, v * BLOCKS + index, size);
		assert_that(err == -ENOENT || (!err && !block->deleted), "%s", strerror(-err));
	} else {
		err = rig_unlink(walk->rig, path);
		assert_that(!err || err == -ENOENT, "%s", strerror(-err));
		block->deleted |= !err;
	}
}
