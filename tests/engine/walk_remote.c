/* The model test's steps that involve the bucket: its faults, other tools, and the other node. */
#include "tests/engine/walk.h"

#include "util/text.h"

#define SHARED_FILES 2

void walk_heal_remote(struct walk *walk)
{
	if (!walk->rig->proxy)
		return;
	proxy_heal(walk->rig->proxy);
	/* The engine tries a failing remote again once a second. */
	if (gauge_of(walk->rig, remote_failing))
		fake_clock_advance(SECOND);
	wait_until(!gauge_of(walk->rig, remote_failing));
}

static void compare_bucket(struct walk *walk)
{
	struct test_bucket *bucket = walk->rig->bucket;
	const char *files = "";

	for (const char **key = test_bucket_list(bucket, strf("%s/", walk->keep_folder)); *key;
	     key++)
		if (!text_ends_with(*key, "/"))
			files = files[0] ? strf("%s %s", files, *key) : *key;
	assert_text(files, model_files(&walk->model, walk->keep_folder));
	for (size_t i = 0; i < MODEL_ENTRIES; i++) {
		const struct model_entry *entry = &walk->model.entries[i];

		if (entry->file && model_is_under(entry->path, walk->keep_folder))
			assert_that(test_bucket_has_bytes(bucket, entry->path, entry->file->bytes,
			                                  entry->file->size),
			            "the object %s is wrong", entry->path);
	}
}

void step_sync(struct walk *walk)
{
	trace(walk, "%s", "sync");
	walk_close_all(walk);
	rig_sync(walk->rig);
	model_all_files_made_durable(&walk->model);
	model_names_made_durable(&walk->model);
	if (walk->rig->bucket)
		compare_bucket(walk);
}

void step_remote_fault(struct walk *walk)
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
	walk->remote_faulty = true;
}

static int run_sync(struct rig *rig)
{
	return engine_sync(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &(struct report){0});
}

static void write_and_close(struct walk *walk, const char *path)
{
	struct open_file *open = walk_open(walk, path);

	walk_change(walk, open);
	walk_change(walk, open);
	walk_close(open);
}

/* The upload that ends after the change must not count as an upload of the change. */
void step_change_during_upload(struct walk *walk)
{
	struct proxy *proxy = walk->rig->proxy;
	const char *path = walk_pick_file_path(walk, walk->keep_folder);

	if (!proxy || !path)
		return;
	walk_heal_remote(walk);
	walk_close_all(walk);
	rig_sync(walk->rig);
	int hold = proxy_inject(proxy, .kind = FAULT_HOLD, .methods = "PUT",
	                        .target = strf(KEY("%s"), path));

	write_and_close(walk, path);
	struct background *sync = background_start(run_sync, walk->rig);

	wait_until(proxy_hits(proxy, hold) || background_done(sync));
	trace(walk, "the upload of %s is held", path);
	write_and_close(walk, path);
	proxy_remove(proxy, hold);
	assert_ok(background_result(sync));
	step_sync(walk);
}

void step_outside_change(struct walk *walk)
{
	const char *path = strf("%s/%c", walk->keep_folder, (char)('a' + pick(walk, 4)));
	struct model_entry *entry = model_find(&walk->model, path);

	if (!walk->rig->bucket || (entry && !entry->file))
		return;
	walk_heal_remote(walk);
	step_sync(walk);
	if (entry)
		model_remove(entry);
	trace(walk, "another tool changes %s", path);
	entry = model_add(&walk->model, path, true);
	model_resize(entry->file, walk_pick_offset(walk));
	sample_fill(random_next(&walk->random), 0, entry->file->bytes, entry->file->size);
	model_changed(entry->file);
	model_made_durable(entry, 0);
	test_bucket_put(walk->rig->bucket, path, entry->file->bytes, entry->file->size);
	rig_refresh(walk->rig);
}

const char *walk_tree_difference(struct walk *reader, struct walk *writer)
{
	struct model found = {0};
	int err = walk_read_tree(reader, writer->keep_folder, &found);
	const char *wrong = err ? strerror(-err)
	                        : model_check_equal(&writer->model, &found, writer->keep_folder);

	trace(reader, "read all of %s: %s", writer->keep_folder, wrong ? wrong : "the same");
	model_clear(&found);
	return wrong;
}

static bool shows_same_tree(struct walk *reader, struct walk *writer)
{
	rig_refresh(reader->rig);
	return !walk_tree_difference(reader, writer);
}

void step_peer_reads(struct walk *walk)
{
	if (!walk->peer)
		return;
	step_sync(walk);
	walk_heal_remote(walk->peer);
	/* A late entry of the change feed may briefly undo what a listing has shown. */
	wait_until(shows_same_tree(walk->peer, walk));
}

static bool shows_sample(struct walk *walk, const char *path, uint64_t seed, uint64_t size)
{
	rig_refresh(walk->rig);
	return rig_verify(walk->rig, path, seed, size) == 0;
}

/* Both nodes write to the files in s, in turn, and each then holds a copy that goes stale. */
void step_write_shared_file(struct walk *walk)
{
	const char *path = strf("s/%d", (int)pick(walk, SHARED_FILES));
	uint64_t seed = random_next(&walk->random), size = 1 + walk_pick_offset(walk);

	if (!walk->peer)
		return;
	trace(walk, "write the shared file %s", path);
	walk_heal_remote(walk);
	walk_heal_remote(walk->peer);
	assert_ok(rig_put(walk->rig, path, seed, size));
	step_sync(walk);
	assert_that(test_bucket_has_sample(walk->rig->bucket, path, seed, size));
	wait_until(shows_sample(walk->peer, path, seed, size));
}
