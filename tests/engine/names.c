/* The tree of names, and attributes. */
#include "tests/engine/rig.h"

#include <stdio.h>
#include <sys/xattr.h>

EngineTest(names, mistakes_get_their_own_errors)
{
	struct rig *rig = start_engine(0);
	char long_name[NAME_MAX + 2] = "";

	assert_ok(rig_mkdir(rig, "d"));
	assert_ok(rig_mkdir(rig, "d/e"));
	assert_ok(rig_mkdir(rig, "empty"));
	assert_ok(rig_put(rig, "f", 1, 10));
	assert_error(rig_mkdir(rig, "f"), EEXIST);
	assert_error(rig_mkdir(rig, "f/x"), ENOTDIR);
	assert_error(rig_rmdir(rig, "d"), ENOTEMPTY);
	assert_error(rig_rmdir(rig, "f"), ENOTDIR);
	assert_error(rig_unlink(rig, "d"), EISDIR);
	assert_error(rig_unlink(rig, "absent"), ENOENT);
	assert_error(rig_rename(rig, "d", "d/e/inside", 0), EINVAL);
	assert_error(rig_rename(rig, "empty", "d", 0), ENOTEMPTY);
	assert_error(rig_rename(rig, "f", "empty", 0), EISDIR);
	assert_error(rig_rename(rig, "empty", "f", 0), ENOTDIR);
	assert_error(rig_rename(rig, "d", "empty", RENAME_NOREPLACE), EEXIST);
	assert_error(rig_rename(rig, "f", "absent", RENAME_EXCHANGE), ENOENT);
	assert_error(rig_mkdir(rig, memset(long_name, 'n', NAME_MAX + 1)), ENAMETOOLONG);
	assert_text(rig_names(rig, ""), "d empty f");
}

EngineTest(names, inode_numbers_are_stable_and_never_reused)
{
	struct rig *rig = start_engine(0);
	struct attributes attributes;

	assert_ok(rig_put(rig, "kept", 1, 10));
	assert_ok(rig_put(rig, "gone", 2, 10));
	uint64_t kept = rig_ino(rig, "kept"), gone = rig_ino(rig, "gone");

	assert_ok(rig_unlink(rig, "gone"));
	assert_ok(rig_rename(rig, "kept", "moved", 0));
	rig_kill(rig);
	rig_start(rig);
	assert_ok(rig_put(rig, "new", 3, 10));
	assert_equal(rig_ino(rig, "moved"), kept);
	assert_that(rig_ino(rig, "new") > gone);
	assert_error(engine_getattr(rig->engine, &as_root, gone, &attributes), ESTALE);
}

EngineTest(names, a_renamed_directory_takes_its_open_files_along)
{
	struct rig *rig = start_engine(0);
	char path[PATH_MAX];

	assert_ok(rig_mkdir(rig, "a"));
	assert_ok(rig_mkdir(rig, "a/b"));
	struct handle *writer = rig_opened(rig, "a/b/f", O_RDWR | O_CREAT);

	assert_ok(rig_write_at(writer, 1, 0, 100));
	assert_ok(rig_rename(rig, "a", "z", 0));
	assert_ok(rig_write_at(writer, 1, 100, 100));
	assert_ok(rig_close(writer));
	assert_ok(rig_verify(rig, "z/b/f", 1, 200));
	assert_ok(engine_path(rig->engine, rig_ino(rig, "z/b/f"), path, sizeof(path)));
	assert_text(path, "z/b/f");
	assert_text(rig_names(rig, ""), "z");
}

EngineTest(names, exchange_swaps_a_file_and_a_directory)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "a", 1, 100));
	assert_ok(rig_mkdir(rig, "b"));
	assert_ok(rig_put(rig, "b/f", 2, 200));
	rig_sync(rig);
	rig_evict(rig, "", TIER_REMOTE);
	assert_ok(rig_rename(rig, "a", "b", RENAME_EXCHANGE));
	rig_sync(rig);
	assert_text(test_bucket_files(rig->bucket), "a/f b");
	assert_that(test_bucket_has_sample(rig->bucket, "b", 1, 100));
	assert_ok(rig_verify(rig, "a/f", 2, 200));
}

EngineTest(names, readdir_is_stable_while_the_directory_changes)
{
	struct rig *rig = start_engine(.class = "cache");
	struct dir_entry entries[7];
	const char *after = "";
	unsigned seen = 0;

	for (unsigned i = 0; i < 100; i++)
		assert_ok(rig_put(rig, strf("old%03u", i), i, 1));
	for (size_t count = COUNT_OF(entries); count == COUNT_OF(entries);) {
		assert_ok(
		        engine_readdir(rig->engine, &as_root, ENGINE_ROOT, after, entries, &count));
		for (size_t i = 0; i < count; i++) {
			after = strf("%s", entries[i].name);
			assert_text(after, strf("old%03u", seen++));
			assert_equal(entries[i].type, S_IFREG);
			assert_ok(rig_rename(rig, after, strf("new%u", seen), 0));
		}
	}
	assert_equal(seen, 100);
}

EngineTest(names, attributes_outlast_a_restart)
{
	struct rig *rig = start_engine(0);
	struct stat wanted = {.st_mode = 04711,
	                      .st_uid = 12,
	                      .st_gid = 34,
	                      .st_atim = {-5, 1},
	                      .st_mtim = {1700000000, 123456789}};
	struct attributes changed;
	struct stat status;
	char value[PATH_MAX];
	size_t size = sizeof(value);

	assert_ok(rig_put(rig, "f", 1, 10));
	assert_ok(rig_symlink(rig, "../any where", "link"));
	uint64_t ino = rig_ino(rig, "f");

	assert_ok(engine_setattr(rig->engine, &as_root, ino, &wanted, ~(unsigned)CHANGE_SIZE & 63,
	                         &changed));
	assert_ok(engine_setxattr(rig->engine, &as_root, ino, "user.a", "x\0y", 3, XATTR_CREATE));
	rig_stop(rig);
	assert_ok(rig_stat(rig_start(rig), "f", &status));
	assert_equal(status.st_mode, S_IFREG | 04711);
	assert_that(status.st_uid == 12 && status.st_gid == 34);
	assert_that(status.st_mtim.tv_sec == 1700000000 && status.st_mtim.tv_nsec == 123456789);
	assert_that(status.st_atim.tv_sec == -5 && status.st_atim.tv_nsec == 1);
	assert_ok(engine_getxattr(rig->engine, ino, "user.a", value, &size));
	assert_that(size == 3 && memcmp(value, "x\0y", 3) == 0);
	assert_ok(engine_readlink(rig->engine, &as_root, rig_ino(rig, "link"), value));
	assert_text(value, "../any where");
}

EngineTest(names, one_that_cannot_be_a_key_is_refused)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS("scratch class=local"));
	const char *deep = strf("%0240d", 0);

	assert_error(rig_put(rig, "bad\xff", 1, 1), EILSEQ);
	assert_ok(rig_put(rig, "scratch/bad\xff", 1, 1));
	assert_ok(rig_put(rig, "f", 1, 1));
	assert_error(rig_rename(rig, "f", "bad\xff", 0), EILSEQ);
	assert_that(rig_mkdir(rig, ".tierfs") != 0);
	assert_that(rig_put(rig, "x.tierfs-symlink", 1, 1) != 0);
	for (int depth = 0; depth < 3; depth++) {
		assert_ok(rig_mkdir(rig, deep));
		deep = strf("%s/%0240d", deep, 0);
	}
	assert_ok(rig_mkdir(rig, deep));
	assert_error(rig_put(rig, strf("%s/%0100d", deep, 0), 1, 1), ENAMETOOLONG);

	/* Moving a directory lengthens the keys of all that is in it. */
	assert_ok(rig_mkdir(rig, "short"));
	assert_ok(rig_put(rig, strf("short/%0100d", 0), 1, 1));
	assert_error(rig_rename(rig, "short", strf("%s/short", deep), 0), ENAMETOOLONG);
	rig_sync(rig);
}

EngineTest(names, resolving_needs_search_permission)
{
	struct rig *rig = start_engine(0);
	const struct caller stranger = {.uid = 1000, .gid = 1000};
	const struct caller member = {.uid = 1000, .groups = (gid_t[]){7}, .group_count = 1};
	struct attributes found;

	assert_ok(rig_mkdir(rig, "private"));
	assert_ok(rig_put(rig, "private/f", 1, 1));
	assert_ok(engine_setattr(rig->engine, &as_root, rig_ino(rig, "private"),
	                         &(struct stat){.st_mode = 0710, .st_gid = 7},
	                         CHANGE_MODE | CHANGE_GID, &found));
	assert_error(engine_resolve(rig->engine, &stranger, ENGINE_ROOT, "private/f", &found),
	             EACCES);
	assert_ok(engine_resolve(rig->engine, &member, ENGINE_ROOT, "private/f", &found));
	assert_error(engine_resolve(rig->engine, &as_root, ENGINE_ROOT, "private/..", &found),
	             EINVAL);
}
