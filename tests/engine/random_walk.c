/*
 * Random sequences of operations, faults and restarts, applied to an engine with tiny tiers and to
 * the model, which must agree. TIERFS_SEED repeats a sequence, though not the threads' timing.
 *
 * The tree has three parts: k is of class keep, l of class local and c of class cache.
 */
#include "tests/engine/model.h"
#include "tests/engine/rig.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_SIZE (2 * ENGINE_PAGE + 64 * KIB)
#define OPEN_FILES 3
#define BLOCKS 16

struct open_file {
	struct handle *handle;
	struct model_file *file;
};

/* A cache file may be missing at any time, but only a crash may set it back. */
struct block {
	uint64_t version, oldest;
	bool deleted;
};

struct walk {
	struct rig *rig;
	struct model model;
	struct open_file open[OPEN_FILES];
	struct block blocks[BLOCKS];
	uint64_t random;
	bool faulty; /* the remote may fail a call, until the walk has seen it work again */
	unsigned char *buffer;
	FILE *trace;
};

#define trace(walk, format, ...) (void)fprintf((walk)->trace, format "\n", __VA_ARGS__)

/* With faults about, a call may fail cleanly, and must then work once they are gone. */
#define persist(walk, call)                                          \
	do {                                                         \
		int result_ = (call);                                \
                                                                     \
		if ((walk)->faulty && result_ == -EIO) {             \
			heal(walk);                                  \
			result_ = (call);                            \
		}                                                    \
		check_result(result_, 0, #call, __FILE__, __LINE__); \
	} while (0)

static uint64_t pick(struct walk *walk, uint64_t bound)
{
	return random_below(&walk->random, bound);
}

static void heal(struct walk *walk)
{
	if (!walk->faulty)
		return;
	proxy_heal(walk->rig->proxy);
	wait_until(!gauge_of(walk->rig, remote_failing));
}

/* Mostly small, and otherwise close to the edge of a page. */
static uint64_t pick_offset(struct walk *walk)
{
	if (pick(walk, 3))
		return pick(walk, 20000);
	return (1 + pick(walk, 2)) * ENGINE_PAGE - 8 * KIB + pick(walk, 4) * 4 * KIB +
	       pick(walk, 2);
}

/* Files and directories share names, so that each often replaces the other. */
static const char *pick_path_in(struct walk *walk, char part)
{
	const char *path = strf("%c/%c", part, (char)('a' + pick(walk, 4)));

	while (part == 'k' && model_find(&walk->model, path) &&
	       !model_find(&walk->model, path)->file && strlen(path) < 7 && pick(walk, 3))
		path = strf("%s/%c", path, (char)('a' + pick(walk, 3)));
	return path;
}

static const char *pick_path(struct walk *walk)
{
	return pick_path_in(walk, pick(walk, 5) ? 'k' : 'l');
}

static struct model_entry *pick_file(struct walk *walk)
{
	struct model_entry *entry = model_find(&walk->model, pick_path(walk));

	return entry && entry->file ? entry : NULL;
}

static size_t read_all(struct walk *walk, struct handle *handle)
{
	size_t size;

	persist(walk, rig_read(handle, 0, walk->buffer, MAX_SIZE + 1, &size));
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
	persist(walk, rig_open(walk->rig, entry->path, O_RDONLY, &handle));
	compare(walk, handle, entry->file);
	engine_close(handle);
}

static void compare_tree(struct walk *walk, const char *part, bool bytes)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &walk->model.entries[i];

		if (!entry->path[0] || !strchr(part, entry->path[0]))
			continue;
		if (!entry->file)
			assert_text(strf("%s: %s", entry->path, rig_names(walk->rig, entry->path)),
			            strf("%s: %s", entry->path,
			                 model_names(&walk->model, entry->path)));
		else if (bytes)
			compare_file(walk, entry);
	}
}

static void close_file(struct open_file *open)
{
	if (!open->handle)
		return;
	assert_ok(rig_close(open->handle));
	model_release(open->file);
	*open = (struct open_file){0};
}

static void close_all(struct walk *walk)
{
	for (size_t i = 0; i < OPEN_FILES; i++)
		close_file(&walk->open[i]);
}

static void change(struct walk *walk, struct open_file *open)
{
	struct model_file *file = open->file;
	uint64_t at = pick_offset(walk), kind = pick(walk, 8);
	uint64_t length =
	        min_u64(1 + pick(walk, pick(walk, 4) ? 30000 : ENGINE_PAGE), MAX_SIZE - at);
	struct attributes changed;
	struct handle_facts facts;

	engine_handle_facts(open->handle, &facts);
	trace(walk, "  inode %zu: %s %zu+%zu", (size_t)facts.ino,
	      kind == 0   ? "truncate"
	      : kind == 1 ? "punch"
	                  : "write",
	      (size_t)at, (size_t)length);
	if (kind == 0) {
		persist(walk, engine_setattr(walk->rig->engine, &as_root, facts.ino,
		                             &(struct stat){.st_size = (off_t)at}, CHANGE_SIZE,
		                             &changed));
		model_resize(file, at);
	} else if (kind == 1) {
		persist(walk,
		        engine_fallocate(open->handle, &as_root,
		                         FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, length));
		if (at < file->size)
			memset(file->bytes + at, 0, min_u64(length, file->size - at));
	} else {
		model_resize(file, max_u64(file->size, at + length));
		sample_fill(random_next(&walk->random), at, file->bytes + at, length);
		persist(walk, engine_write(open->handle, &as_root, at, file->bytes + at, length));
	}
	model_changed(file);
}

static void step_write(struct walk *walk)
{
	const char *path = pick_path(walk);
	struct model_entry *entry = model_find(&walk->model, path);
	struct open_file *open = &walk->open[pick(walk, OPEN_FILES)];
	int flags = O_RDWR | O_CREAT | (pick(walk, 6) ? 0 : O_TRUNC);

	if (entry && !entry->file)
		return;
	close_file(open);
	trace(walk, "open %s%s", path, flags & O_TRUNC ? " truncating" : "");
	persist(walk, rig_open(walk->rig, path, flags, &open->handle));
	open->file = (entry ? entry : model_add(&walk->model, path, true))->file;
	open->file->references++;
	if (flags & O_TRUNC) {
		model_resize(open->file, 0);
		model_changed(open->file);
	}
	for (uint64_t changes = 1 + pick(walk, 3); changes; changes--)
		change(walk, open);
	if (pick(walk, 4))
		close_file(open);
	else
		trace(walk, "  %s", "left open");
}

static void step_use_open_file(struct walk *walk)
{
	struct open_file *open = &walk->open[pick(walk, OPEN_FILES)];

	if (!open->handle)
		return;
	change(walk, open);
	compare(walk, open->handle, open->file);
}

static void step_read(struct walk *walk)
{
	const struct model_entry *entry = pick_file(walk);

	if (entry)
		compare_file(walk, entry);
}

static void step_mkdir(struct walk *walk)
{
	const char *path = pick_path_in(walk, 'k');

	if (model_find(&walk->model, path))
		return;
	trace(walk, "mkdir %s", path);
	assert_ok(rig_mkdir(walk->rig, path));
	model_add(&walk->model, path, false);
}

static void remove_path(struct walk *walk, const char *path)
{
	struct model_entry *entry = model_find(&walk->model, path);

	trace(walk, "remove %s", path);
	if (!entry) {
		assert_error(rig_unlink(walk->rig, path), ENOENT);
	} else if (model_has_children(&walk->model, path)) {
		assert_error(rig_rmdir(walk->rig, path), ENOTEMPTY);
	} else {
		assert_ok(entry->file ? rig_unlink(walk->rig, path) : rig_rmdir(walk->rig, path));
		model_remove(entry);
	}
}

static void step_remove(struct walk *walk)
{
	remove_path(walk, pick_path(walk));
}

/* Renames bury entries where no step picks them, so a long walk would outgrow the model. */
static void prune(struct walk *walk)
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
		remove_path(walk, strf("%s", deepest));
	}
}

static void step_rename(struct walk *walk)
{
	const char *from = pick_path(walk), *to = pick_path_in(walk, from[0]);
	bool exchange = !pick(walk, 5);
	int expected = model_rename(&walk->model, from, to, exchange);

	if (expected == -EINVAL)
		return;
	trace(walk, "%s %s %s: %d", exchange ? "exchange" : "rename", from, to, expected);
	assert_error(rig_rename(walk->rig, from, to, exchange ? RENAME_EXCHANGE : 0), -expected);
}

static void step_fsync(struct walk *walk)
{
	const struct model_entry *entry = pick_file(walk);

	if (!entry)
		return;
	trace(walk, "fsync %s", entry->path);
	rig_fsync(walk->rig, entry->path);
	model_made_durable(entry->file);
}

/* These may be refused, as for an open file. They must only never change what is read. */
static void step_move_between_tiers(struct walk *walk)
{
	const char *path = pick(walk, 2) ? pick_path(walk) : "k";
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

static void compare_bucket(struct walk *walk)
{
	struct test_bucket *bucket = walk->rig->bucket;
	const char *files = test_bucket_files(bucket), *kept = strstr(files, "k/");

	assert_text(kept ? kept : "", model_files(&walk->model, "k"));
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &walk->model.entries[i];

		if (entry->file && entry->path[0] == 'k')
			assert_that(test_bucket_has_bytes(bucket, entry->path, entry->file->bytes,
			                                  entry->file->size),
			            "the object %s is wrong", entry->path);
	}
}

static void all_durable(struct walk *walk)
{
	for (size_t i = 0; i < MODEL_ENTRIES; i++)
		if (walk->model.entries[i].file)
			model_made_durable(walk->model.entries[i].file);
}

static void step_sync(struct walk *walk)
{
	trace(walk, "%s", "sync");
	close_all(walk);
	rig_sync(walk->rig);
	all_durable(walk);
	if (walk->rig->bucket)
		compare_bucket(walk);
}

static void step_outside_change(struct walk *walk)
{
	const char *path = strf("k/%c", (char)('a' + pick(walk, 4)));
	struct model_entry *entry = model_find(&walk->model, path);

	if (!walk->rig->bucket || (entry && !entry->file))
		return;
	heal(walk);
	step_sync(walk);
	if (entry)
		model_remove(entry);
	trace(walk, "another tool changes %s", path);
	struct model_file *file = model_add(&walk->model, path, true)->file;

	model_resize(file, pick_offset(walk));
	sample_fill(random_next(&walk->random), 0, file->bytes, file->size);
	model_made_durable(file);
	test_bucket_put(walk->rig->bucket, path, file->bytes, file->size);
	rig_refresh(walk->rig);
}

static void step_fault(struct walk *walk)
{
	static const enum fault_kind kinds[] = {FAULT_DROP, FAULT_DROP_REPLY, FAULT_REPLY,
	                                        FAULT_CUT, FAULT_DELAY};
	struct fault fault = {.except = ".tierfs", .delay = 50 * MILLISECOND, .status = 500};

	if (!walk->rig->proxy)
		return;
	fault.kind = kinds[pick(walk, COUNT_OF(kinds))];
	fault.methods = pick(walk, 3) ? WRITE_METHODS : "GET";
	fault.skip = pick(walk, 3);
	fault.times = 1 + pick(walk, 4);
	trace(walk, "fault %d on %s, %u times", fault.kind, fault.methods, fault.times);
	proxy_add(walk->rig->proxy, &fault);
	walk->faulty = true;
}

static uint64_t block_size(size_t index)
{
	return (index % 4 + 1) * 700 * KIB;
}

static void step_block(struct walk *walk)
{
	size_t index = pick(walk, BLOCKS);
	struct block *block = &walk->blocks[index];
	const char *path = strf("c/%zu", index);
	uint64_t kind = pick(walk, 8), size = block_size(index);
	int err = -EILSEQ;

	trace(walk, "block %s, %s", path, kind < 4 ? "put" : kind < 7 ? "get" : "delete");
	if (kind < 4) {
		block->oldest = ++block->version;
		block->deleted = false;
		assert_ok(rig_put(walk->rig, "c/new", block->version * BLOCKS + index, size));
		assert_ok(rig_rename(walk->rig, "c/new", path, 0));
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

/* Takes over whichever of its permitted states a power loss has left the file in. */
static void adopt(struct walk *walk, struct model_entry *entry)
{
	if (!rig_has(walk->rig, entry->path)) {
		assert_that(entry->file->may_vanish, "%s was durable", entry->path);
		trace(walk, "  %s vanished", entry->path);
		model_remove(entry);
		return;
	}
	trace(walk, "  look at %s", entry->path);
	struct handle *handle = rig_opened(walk->rig, entry->path, O_RDONLY);
	size_t size = read_all(walk, handle);

	engine_close(handle);
	assert_that(model_once_held(entry->file, walk->buffer, size),
	            "%s never held these %zu bytes", entry->path, size);
	model_resize(entry->file, size);
	memcpy(entry->file->bytes, walk->buffer, size);
	model_made_durable(entry->file);
}

static void step_restart(struct walk *walk)
{
	static const char *const names[] = {"stop", "kill", "power loss"};
	static void (*const ends[])(struct rig *) = {rig_stop, rig_kill, rig_cut_power};
	size_t kind = pick(walk, COUNT_OF(ends));

	trace(walk, "%s", names[kind]);
	for (size_t i = 0; i < OPEN_FILES; i++) {
		if (walk->open[i].handle)
			assert_ok(engine_flush(walk->open[i].handle, &as_root));
		model_release(walk->open[i].file);
		walk->open[i] = (struct open_file){0};
	}
	ends[kind](walk->rig);
	if (walk->rig->proxy) {
		proxy_heal(walk->rig->proxy);
		wait_until(proxy_in_flight(walk->rig->proxy) == 0);
		walk->faulty = false;
	}
	rig_start(walk->rig);
	if (ends[kind] == rig_stop)
		all_durable(walk);
	for (size_t i = 0; ends[kind] != rig_stop && i < BLOCKS; i++)
		walk->blocks[i] = (struct block){.version = walk->blocks[i].version};
	for (size_t i = 0; ends[kind] == rig_cut_power && i < MODEL_ENTRIES; i++)
		if (walk->model.entries[i].file)
			adopt(walk, &walk->model.entries[i]);
	compare_tree(walk, "kl", false);
}

static void step(struct walk *walk)
{
	static const struct {
		void (*take)(struct walk *walk);
		unsigned weight;
	} steps[] = {
	        {step_write, 22},         {step_use_open_file, 6},
	        {step_read, 12},          {step_mkdir, 5},
	        {step_remove, 7},         {step_rename, 15},
	        {step_fsync, 4},          {step_move_between_tiers, 8},
	        {step_sync, 2},           {step_fault, 2},
	        {step_outside_change, 1}, {step_block, 12},
	        {step_restart, 4},
	};
	uint64_t roll = pick(walk, 100);
	size_t i = 0;

	while (roll >= steps[i].weight)
		roll -= steps[i++].weight;
	steps[i].take(walk);
	prune(walk);
	rig_check(walk->rig);
}

static void take_a_walk(struct rig_config config)
{
	struct walk *walk = test_alloc(sizeof(*walk));

	config.memory = ENGINE_MIN_MEMORY;
	config.disk = (config.bucket || config.folder ? 48 : 160) * MIB;
	config.sets = WORDS("k class=keep", "l class=local", "c class=cache");
	walk->random = test_seed();
	walk->rig = rig_start(rig_create(&config));
	walk->buffer = test_alloc(MAX_SIZE + 1);
	walk->trace = fopen(scratch_path("steps"), "we");
	assert_that(walk->trace && setvbuf(walk->trace, NULL, _IOLBF, 0) == 0);
	show_on_failure(scratch_path("steps"));
	model_add(&walk->model, "k", false);
	model_add(&walk->model, "l", false);
	for (unsigned left = soaking() ? 20000 : 400; left; left--) {
		watchdog_set(4 * PATIENCE);
		step(walk);
	}
	compare_tree(walk, "kl", true);
	step_sync(walk);
	if (walk->rig->remote) {
		trace(walk, "%s", "a new node looks");
		walk->rig = rig_start(rig_create(&config));
		compare_tree(walk, "k", true);
	}
	assert_sys(fclose(walk->trace));
}

EngineTest(model, without_a_remote)
{
	take_a_walk((struct rig_config){0});
}

EngineTest(model, with_a_folder)
{
	take_a_walk((struct rig_config){.folder = scratch_folder("remote"),
	                                .disk_io = DISK_IO_THREADS});
}

EngineTest(model, with_a_failing_bucket)
{
	take_a_walk((struct rig_config){.bucket = test_bucket_create()});
}
