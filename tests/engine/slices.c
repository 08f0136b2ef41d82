/* Work that is too long for one hold of the lock, and is done in slices while things change. */
#include "cache/core/health.h"
#include "cache/node/commit.h"
#include "cache/node/tree.h"
#include "cache/node/walk.h"
#include "tests/engine/rig.h"
#include "util/table.h"
#include "util/text.h"

#include <stdatomic.h>

/* Several slices of a commit, and several batches of evicted pages. */
#define FILES 900

static atomic_bool enough;
static atomic_uint moves;

static int move_back_and_forth(struct rig *rig)
{
	int err = 0;

	for (; !err && !enough; moves++) {
		char from[32], to[32];
		bool back = moves / FILES % 2;

		text_format(from, sizeof(from), "%c/%u", back ? 'b' : 'a', moves % FILES);
		text_format(to, sizeof(to), "%c/%u", back ? 'a' : 'b', moves % FILES);
		err = rig_rename(rig, from, to, 0);
	}
	return err;
}

/* A directory's count of children is in its own row, so a commit that is torn gets it wrong. */
EngineTest(slices, a_commit_beside_renames_stores_a_tree_that_existed)
{
	struct rig *rig = start_engine(.class = "cache");

	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_mkdir(rig, "b"));
	rig_put_many(rig, "a/", FILES, 100);
	rig_sync(rig);
	fake_clock_stop();
	struct background *mover = background_start(move_back_and_forth, rig);

	wait_until(moves > FILES);
	/* The status commits. */
	assert_equal(gauge_of(rig, files), FILES + 2);
	enough = true;
	assert_ok(background_result(mover));
	rig_kill(rig);
	fake_clock_resume();
	rig_start(rig);
	for (unsigned i = 0; i < FILES; i++) {
		const char *path = strf("%c/%u", rig_has(rig, strf("a/%u", i)) ? 'a' : 'b', i);

		assert_ok(rig_verify(rig, path, i, 100));
		assert_ok(rig_unlink(rig, path));
	}
	assert_ok(rig_rmdir(rig, "a"));
	assert_ok(rig_rmdir(rig, "b"));
}

static void touch(void *engine, struct node *node)
{
	node_changed(engine, node, CHANGED_ROW);
}

static int commit_all_again_and_again(struct rig *rig)
{
	int err = 0;

	while (!err && !enough) {
		engine_lock(rig->engine);
		nodes_each(rig->engine, touch, rig->engine);
		err = unlock_and_return(rig->engine, commit(rig->engine));
	}
	return err;
}

static bool only_catalog_has_f(struct engine *engine)
{
	engine_lock(engine);
	lookup_seam.cold = true;
	nodes_trim(engine);
	lookup_seam.cold = false;
	return unlock_and_return(engine, !node_child_in_memory(engine, root_node(engine), "f"));
}

/* If a commit is between two slices, makes `f` during a brief failure of the catalog's drive. */
static bool guess_between_slices(struct engine *engine)
{
	struct disk_drive *drive = &engine->drives[CATALOG_DRIVE];
	struct node *node;

	engine_lock(engine);
	bool taking = commit_status(engine)->taking;

	if (taking) {
		drive_set_failed(engine, drive, true);
		assert_ok(node_make_default(engine, root_node(engine), "f", S_IFREG, &node));
		drive_set_failed(engine, drive, false);
	}
	return unlock_and_return(engine, taking);
}

EngineTest(slices, a_name_that_is_guessed_during_a_commit_gets_no_second_row)
{
	lookup_seam = (struct lookup_seam){0};
	struct rig *rig = start_engine(.class = "cache");

	/* Of two rows with one name, a lookup would find the file's, and never this one. */
	assert_ok(rig_symlink(rig, "target", "f"));
	assert_ok(rig_mkdir(rig, "d"));
	rig_stop(rig);
	rig_sync(rig_start(rig));
	wait_until(only_catalog_has_f(rig->engine));
	for (unsigned i = 0; i < FILES; i++)
		assert_ok(rig_mkdir(rig, strf("d/%u", i)));
	struct background *committer = background_start(commit_all_again_and_again, rig);

	wait_until(guess_between_slices(rig->engine));
	enough = true;
	int err = background_result(committer);

	assert_that(!err || err == -EIO, "%s", strerror(-err));
	rig_sync(rig);
	assert_text(rig_names(rig, ""), "d f");
}

EngineTest(slices, many_files_leave_memory_at_once)
{
	struct rig *rig = start_engine(.class = "cache");

	rig_put_many(rig, "f", FILES, 100);
	rig_sync(rig);
	rig_evict(rig, "", TIER_DISK);
	wait_until(gauge_of(rig, memory_used_bytes) == 0);
	rig_verify_many(rig, "f", FILES, 100);
}

Test(slices, a_walk_of_a_table_misses_nothing_while_that_grows)
{
	enum { OLD = 3000, ALL = 9000 };
	struct table_link *links = test_alloc(ALL * sizeof(*links));
	bool *seen = test_alloc(ALL);
	struct table table;
	size_t count = 0;

	assert_ok(table_init(&table));
	for (; count < OLD; count++)
		table_add(&table, &links[count], table_hash_number(count));
	for (size_t index = 0; index < table.buckets; index++) {
		for (struct table_link *link = table_bucket(&table, index); link; link = link->next)
			seen[link - links] = true;
		for (int added = 0; added < 2 && count < ALL; added++, count++)
			table_add(&table, &links[count], table_hash_number(count));
	}
	assert_equal(table.buckets, ALL);
	for (size_t i = 0; i < ALL; i++) {
		assert_that(seen[i] || i >= OLD, "entry %zu was missed", i);
		assert_that(table_find(&table, table_hash_number(i), NULL) == &links[i]);
		table_remove(&table, &links[i]);
		assert_that(!table_find(&table, table_hash_number(i), NULL));
	}
	table_free(&table);
}
