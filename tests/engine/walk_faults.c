/* The model test's steps that advance the clock, break the disk, or end the engine. */
#include "tests/engine/walk.h"

#include <inttypes.h>

#define FILLER "l/filler"

void step_advance_clock(struct walk *walk)
{
	int64_t duration = (int64_t)pick(walk, 2500) * MILLISECOND;

	trace(walk, "%d ms pass", (int)(duration / MILLISECOND));
	fake_clock_advance(duration);
}

void step_await_write_back(struct walk *walk)
{
	trace(walk, "%s", "5 s pass");
	fake_clock_advance(5 * SECOND);
	wait_until(!gauge_of(walk->rig, unsaved_files));
	model_all_files_made_durable(&walk->model);
}

static void flush_open_files(struct walk *walk)
{
	for (size_t i = 0; i < OPEN_FILES; i++)
		if (walk->open[i].handle)
			assert_ok(engine_flush(walk->open[i].handle, &as_root));
}

/* Checks what a power loss has left, and makes that the model. */
static void adopt_survivors(struct walk *walk)
{
	struct model found = {0};

	/* A file whose upload the catalog has lost comes back with the start's listing. */
	rig_refresh(walk->rig);
	assert_ok(walk_read_tree(walk, walk->keep_folder, &found));
	assert_ok(walk_read_tree(walk, "l", &found));
	const char *wrong = model_check_power_loss(&walk->model, &found);

	assert_that(!wrong, "%s", wrong);
	model_clear(&walk->model);
	walk->model = found;
}

static void restart(struct walk *walk, void (*end)(struct rig *rig))
{
	trace(walk, "%s", end == rig_stop ? "stop" : end == rig_kill ? "kill" : "power loss");
	for (size_t i = 0; i < OPEN_FILES; i++) {
		model_release(walk->open[i].file);
		walk->open[i] = (struct open_file){0};
	}
	walk->rig->random = random_next(&walk->random) | 1;
	end(walk->rig);
	syscall_fault_clear();
	if (walk->rig->proxy) {
		proxy_heal(walk->rig->proxy);
		wait_until(proxy_in_flight(walk->rig->proxy) == 0);
		walk->remote_faulty = false;
	}
	rig_start(walk->rig);
	if (end == rig_cut_power)
		adopt_survivors(walk);
	if (end != rig_kill)
		model_all_files_made_durable(&walk->model);
	model_names_made_durable(&walk->model);
	for (size_t i = 0; end != rig_stop && i < BLOCKS; i++)
		walk->blocks[i] = (struct block){.version = walk->blocks[i].version};
	walk_compare_tree(walk, walk->keep_folder, false);
	walk_compare_tree(walk, "l", false);
}

/*
 * If a power loss undoes a change of names that the remote has already seen, the next listing mixes
 * the two trees. The model cannot predict that, so with a remote it syncs the names beforehand.
 */
static void prepare_for_power_loss(struct walk *walk)
{
	if (walk->rig->remote)
		walk_fsync(walk, "l");
}

static void cut_power(struct walk *walk)
{
	prepare_for_power_loss(walk);
	/* These leave the names alone, and give the drive unsynced changes to lose. */
	for (uint64_t left = pick(walk, 4); left; left--) {
		step_use_open_file(walk);
		step_move_between_tiers(walk);
	}
	restart(walk, rig_cut_power);
}

void step_restart(struct walk *walk)
{
	uint64_t kind = pick(walk, 4);

	flush_open_files(walk);
	if (kind < 2)
		restart(walk, kind ? rig_kill : rig_stop);
	else
		cut_power(walk);
}

/* The engine is killed with nothing flushed, and the next must carry on as if it had not been. */
void step_resume(struct walk *walk)
{
	struct resumed_file files[OPEN_FILES];
	size_t count = 0;

	trace(walk, "%s", "kill and resume");
	walk_heal_remote(walk);
	for (size_t i = 0; i < OPEN_FILES; i++) {
		struct handle_facts facts;

		if (!walk->open[i].handle)
			continue;
		engine_handle_facts(walk->open[i].handle, &facts);
		files[count++] =
		        (struct resumed_file){.ino = facts.ino, .writable = true, .readable = true};
	}
	rig_crash_and_resume(walk->rig, (struct resumption){.files = files, .file_count = count});
	count = 0;
	for (size_t i = 0; i < OPEN_FILES; i++)
		if (walk->open[i].handle)
			assert_that(walk->open[i].handle = files[count++].handle);
	walk_compare_tree(walk, walk->keep_folder, false);
	walk_compare_tree(walk, "l", false);
}

/* A file with unsaved changes, and an fsync() of it. */
struct save {
	struct walk *walk;
	struct model_entry *entry;
	struct open_file *open;
	uint64_t ino;
};

static bool begin_save(struct walk *walk, struct save *save)
{
	const char *path = walk_pick_file_path(walk, walk_pick_folder(walk));

	if (!path)
		return false;
	*save = (struct save){.walk = walk, .open = walk_open(walk, path)};
	save->entry = model_find(&walk->model, path);
	save->ino = rig_ino(walk->rig, path);
	prepare_for_power_loss(walk);
	for (uint64_t changes = 1 + pick(walk, 3); changes; changes--)
		walk_change(walk, save->open);
	flush_open_files(walk);
	return true;
}

static int run_fsync(void *context)
{
	const struct save *save = context;

	return engine_fsync(save->walk->rig->engine, &as_root, save->ino);
}

static void note_saved(struct save *save, size_t changes_ago)
{
	model_names_made_durable(&save->walk->model);
	model_made_durable(save->entry, changes_ago);
}

/* Matches on each of the node's drives, whose names begin alike. */
static const char *in_disk_folder(const struct walk *walk, const char *pattern)
{
	return strf("*%s*/%s", strrchr(walk->rig->disk_dir, '/'), pattern);
}

/* A fault on the writes or the syncs of the node's data files or catalog log. */
static struct syscall_fault pick_disk_fault(struct walk *walk, bool in_catalog)
{
	struct syscall_fault fault = {.kind = pick(walk, 2) ? SYSCALL_WRITE : SYSCALL_SYNC};

	fault.path = in_disk_folder(walk, in_catalog ? "catalog.db-wal" : "data/*/*");
	fault.skip = fault.kind == SYSCALL_WRITE ? pick(walk, in_catalog ? 6 : 2) : 0;
	return fault;
}

void step_disk_error(struct walk *walk)
{
	bool in_catalog = !pick(walk, 3);
	struct syscall_fault fault = pick_disk_fault(walk, in_catalog);
	struct save save;

	if (!begin_save(walk, &save))
		return;
	fault.times = 1 + pick(walk, 2);
	fault.partial = fault.kind == SYSCALL_WRITE && pick(walk, 3) ? 4 * KIB : 0;
	fault.error = fault.partial && pick(walk, 2) ? 0 : EIO;
	trace(walk, "fsync with fault %u on %s: error %d after %zu bytes", fault.kind, fault.path,
	      fault.error, fault.partial);
	syscall_fault_set(&fault);
	int err = run_fsync(&save);

	syscall_fault_clear();
	assert_that(!err || (err == -EIO && fault.error), "%s", strerror(-err));
	if (!err)
		note_saved(&save, 0);
	/* After a failed sync, the catalog takes no changes until the next start. */
	if (in_catalog && fault.kind == SYSCALL_SYNC) {
		restart(walk, pick(walk, 2) ? rig_kill : rig_cut_power);
		return;
	}
	/* The engine pauses its evictions and commits for a second after an error. */
	fake_clock_advance(SECOND);
	wait_until(run_fsync(&save) == 0);
	note_saved(&save, 0);
	restart(walk, rig_cut_power);
}

static int run_change(void *context)
{
	const struct save *save = context;

	walk_change(save->walk, save->open);
	return 0;
}

/* The change has a thread of its own, because it may have to wait for the frozen drive. */
static void change_and_thaw(struct save *save, int (*change)(void *context))
{
	struct background *changing = background_start_with(change, save);

	wait_for_idle_threads();
	syscall_fault_clear();
	assert_ok(background_result(changing));
}

/* The drive stops in the middle of an fsync(). The power then fails, or the file is changed. */
void step_frozen_drive(struct walk *walk)
{
	struct syscall_fault fault = pick_disk_fault(walk, !pick(walk, 3));
	struct save save;

	if (!begin_save(walk, &save))
		return;
	fault.freeze = true;
	trace(walk, "fsync with call %u frozen on %s", fault.kind, fault.path);
	syscall_fault_set(&fault);
	struct background *fsync = background_start_with(run_fsync, &save);

	wait_until(syscall_fault_hits() || background_done(fsync));
	if (!pick(walk, 3)) {
		drive_set_offline(walk->rig->drive, true);
		for (size_t i = 0; i < walk->rig->config.extra_disks; i++)
			drive_set_offline(walk->rig->extra_drives[i], true);
		syscall_fault_clear();
		if (!background_result(fsync))
			note_saved(&save, 0);
		restart(walk, rig_cut_power);
		return;
	}
	change_and_thaw(&save, run_change);
	assert_ok(background_result(fsync));
	note_saved(&save, 1);
	if (pick(walk, 2))
		walk_fsync(walk, save.entry->path);
	if (pick(walk, 2))
		restart(walk, rig_cut_power);
}

static int run_shrink(void *context)
{
	const struct save *save = context;

	walk_truncate(save->walk, save->open, save->open->file->size / 2);
	return 0;
}

/* Write-back saves several files together. The drive holds one up while another is changed. */
void step_change_during_write_back(struct walk *walk)
{
	const char *held = walk_pick_file_path(walk, "l");
	const char *changed = walk_pick_file_path(walk, walk->keep_folder);

	if (!held || !changed)
		return;
	struct open_file *open = walk_open(walk, held);

	/* The file is to be too large for a slab, so that the fault can name it. */
	walk_write(walk, open, MIB, 100);
	walk_close(open);
	struct save save = {.walk = walk, .open = walk_open(walk, changed)};

	walk_write(walk, save.open, walk_pick_offset(walk), 100);
	trace(walk, "write-back with the drive frozen on %s", held);
	fail_syscall(SYSCALL_WRITE, .freeze = true,
	             .path = in_disk_folder(
	                     walk, strf("data/*/%" PRIx64 "-*", rig_ino(walk->rig, held))));
	fake_clock_advance(3 * SECOND);
	wait_until(syscall_fault_hits() || !gauge_of(walk->rig, unsaved_files));
	wait_for_idle_threads();
	change_and_thaw(&save, pick(walk, 4) ? run_shrink : run_change);
	wait_for_idle_threads();
	prepare_for_power_loss(walk);
	restart(walk, rig_cut_power);
}

/* A small file is fsynced and removed, and others of its size are saved before the power fails. */
void step_tempt_to_reuse_a_cell(struct walk *walk)
{
	const char *path = walk_pick_file_path(walk, "l");
	const struct warm_request to_disk = {.to = TIER_DISK};

	/* With a remote, the names would have to be synced before the power loss. */
	if (!path || walk->rig->remote)
		return;
	struct open_file *open = walk_open(walk, path);

	walk_truncate(walk, open, 0);
	walk_write(walk, open, 0, 100);
	walk_close(open);
	flush_open_files(walk);
	walk_fsync(walk, path);
	walk_remove(walk, path);
	/* Each drive gets its turn. */
	for (unsigned i = 0; i < 3 * (1 + walk->rig->config.extra_disks); i++) {
		const char *block = strf("%s/other%u", walk->cache_folder, i);

		assert_ok(rig_put(walk->rig, block, random_next(&walk->random), 100));
		assert_ok(engine_warm(walk->rig->engine, &as_root, rig_ino(walk->rig, block),
		                      &to_disk, &(struct report){0}));
	}
	restart(walk, rig_cut_power);
}

/* Every write that was accepted before the disk refused one must have room to be saved. */
void step_fill_disk(struct walk *walk)
{
	struct rig *rig = walk->rig;
	uint64_t size = 0, seed = random_next(&walk->random);
	uint64_t room = rig->config.disk * (1 + rig->config.extra_disks);
	int err;

	walk_heal_remote(walk);
	step_sync(walk);
	trace(walk, "%s", "fill the disk");
	struct handle *filler = rig_opened(rig, FILLER, O_RDWR | O_CREAT);

	while (!(err = rig_write_at(filler, seed, size, MIB)))
		assert_that((size += MIB) <= room, "more was accepted than fits");
	assert_error(err, ENOSPC);
	rig_fsync(rig, FILLER);
	assert_that(gauge_of(rig, disk_used_bytes) <= room);
	assert_ok(rig_verify_at(filler, seed, 0, size));
	assert_ok(rig_close(filler));
	assert_ok(rig_unlink(rig, FILLER));
	walk_fsync(walk, "l");
}

/* A drive fails for a while. The cache goes on, and the other files are whole afterwards. */
void step_failed_drive(struct walk *walk)
{
	struct rig *rig = walk->rig;
	size_t drive = pick(walk, 1 + rig->config.extra_disks);
	/* A catalog that cannot be read may not know even the `cache` folder. */
	bool readable = !drive || pick(walk, 2);

	step_await_write_back(walk);
	trace(walk, "drive %zu %s", drive, readable ? "turns read-only" : "dies");
	fail_syscall(SYSCALL_WRITE | (readable ? 0 : SYSCALL_READ), .error = readable ? EROFS : EIO,
	             .path = drive ? strf("%s/*", rig->extra_dirs[drive - 1])
	                           : strf("%s/[!m]*", rig->disk_dir));
	for (uint64_t left = 1 + pick(walk, 8); left; left--)
		step_block(walk);
	syscall_fault_clear();
	advance_until(250 * MILLISECOND, !rig_status(rig).drives[drive].failure);
	walk_compare_tree(walk, "l", true);
}
