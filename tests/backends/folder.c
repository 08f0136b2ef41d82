/* What is particular to a folder as a remote. */
#include "backends/dir/dir.h"
#include "tests/backends/rig.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *in(const struct rig *rig, const char *name)
{
	return strf("%s/%s", rig->folder, name);
}

Test(folder, symlinks_are_never_followed)
{
	struct rig *rig = rig_on_folder();
	const char *outside = scratch_folder("outside"), *file = strf("%s/file", outside);

	write_text(file, "private");
	assert_sys(symlink(outside, in(rig, "door")));
	assert_sys(symlink(file, in(rig, "link")));
	assert_sys(mkfifo(in(rig, "fifo"), 0600));
	assert_text(list_keys(rig, (struct remote_listing){0}), "");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "door/"}), "");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "../outside/"}), "");
	assert_error(try_head(rig, "link"), ENOENT);
	assert_error(try_head(rig, "fifo"), ENOENT);
	assert_error(try_head(rig, "door/file"), ENOENT);
	assert_error(try_put_text(rig, "door/new", "x"), EINVAL);
	remove_key(rig, "door/file");
	put_text(rig, "link", "replaces the link");
	assert_text(folder_names(outside), "file");
	assert_text(read_text(file), "private");
}

Test(folder, every_version_has_its_own_etag)
{
	struct rig *rig = rig_on_folder();
	struct remote_object versions[30];

	for (size_t i = 0; i < COUNT_OF(versions); i++) {
		versions[i] = put_text(rig, "f", i % 2 ? "a" : "b");
		for (size_t earlier = 0; earlier < i; earlier++)
			assert_that(strcmp(versions[earlier].etag, versions[i].etag) != 0);
	}
}

static int rewrite_file(void *context, uint64_t offset, const void *data, size_t length)
{
	return sample_matches(1, offset, data, length) ? sample_write(context, 2, MIB + 1)
	                                               : -EILSEQ;
}

Test(folder, a_file_rewritten_in_place_is_a_new_version_without_tags)
{
	struct rig *rig = rig_on_folder();
	struct remote_object object = put_sample(rig, "f", 1, MIB);
	const struct remote_sink sink = {rewrite_file, (void *)in(rig, "f")};

	assert_error(remote_get(rig->remote, &rig->call, "f", object.etag, 0, MIB, &sink, NULL),
	             ESTALE);
	call_succeeds(rig, remote_head(rig->remote, &rig->call, "f", &object));
	assert_equal(object.tags.checksum, 0);
}

Test(folder, tmp_files_are_hidden_then_aborted_or_swept)
{
	struct rig *rig = rig_on_folder();
	const struct timespec long_ago[2] = {{1, 0}, {1, 0}};

	put_text(rig, "d/f", "x");
	write_text(in(rig, "d/" DIR_TMP_PREFIX "new"), "half");
	write_text(in(rig, "d/" DIR_TMP_PREFIX "old"), "half");
	assert_sys(utimensat(AT_FDCWD, in(rig, "d/" DIR_TMP_PREFIX "old"), long_ago, 0));
	assert_text(list_keys(rig, (struct remote_listing){0}), "d/f");
	assert_error(try_head(rig, "d/" DIR_TMP_PREFIX "new"), ENOENT);
	assert_error(try_put_text(rig, "d/" DIR_TMP_PREFIX "new", "x"), EINVAL);
	assert_text(folder_names(in(rig, "d")), DIR_TMP_PREFIX "new f");
	call_succeeds(rig, remote_abort(rig->remote, &rig->call, "d/g", "f"));
	call_succeeds(rig, remote_abort(rig->remote, &rig->call, "d/g", DIR_TMP_PREFIX "new"));
	assert_text(folder_names(in(rig, "d")), "f");
}

Test(folder, another_tools_tree_is_a_bucket)
{
	struct rig *rig = rig_on_folder();

	scratch_folder("remote/empty");
	scratch_folder("remote/gives-way");
	write_text(strf("%s/f", scratch_folder("remote/full")), "text");
	write_text(in(rig, "latin\xe9"), "cannot be a key");
	assert_text(list_keys(rig, (struct remote_listing){0}), "empty/ full/f gives-way/");
	assert_text(get_text(rig, "full/f"), "text");
	assert_error(try_put_text(rig, "full", "x"), EINVAL);
	assert_error(try_put_text(rig, "full/f/below", "x"), EINVAL);
	put_text(rig, "gives-way", "x");
	remove_key(rig, "empty/");
	remove_key(rig, "full");
	assert_text(list_keys(rig, (struct remote_listing){0}), "full/f gives-way");
}

static _Thread_local int fsync_failure;
static _Thread_local ino_t failing_inode; /* 0: all of them */

/* Stands in for the C library's throughout this program. */
int fsync(int fd)
{
	struct stat status;

	if (!fsync_failure ||
	    (failing_inode && !fstat(fd, &status) && status.st_ino != failing_inode))
		return (int)syscall(SYS_fsync, fd);
	errno = fsync_failure;
	return -1;
}

Test(folder, no_deletion_succeeds_before_its_directory_is_synced)
{
	struct rig *rig = rig_on_folder();
	const char *const keys[] = {"d/a", "d/b", "e/a", "e/absent"};
	int results[COUNT_OF(keys)];

	for (size_t i = 0; i < 3; i++)
		put_text(rig, keys[i], "x");
	fsync_failure = EIO;
	assert_error(remote_remove(rig->remote, &rig->call, keys, COUNT_OF(keys), results), EAGAIN);
	for (size_t i = 0; i < 3; i++)
		assert_error(results[i], EAGAIN);
	fsync_failure = 0;
	call_succeeds(rig, remote_remove(rig->remote, &rig->call, keys, COUNT_OF(keys), results));
	assert_text(folder_names(rig->folder), "");
}

Test(folder, no_deletion_succeeds_before_the_removal_of_its_directories_is_synced)
{
	struct rig *rig = rig_on_folder();
	const char *key = "kept/d/e/f";
	struct stat kept;
	int result;

	put_text(rig, "kept/other", "x");
	put_text(rig, key, "x");
	assert_sys(stat(in(rig, "kept"), &kept));
	failing_inode = kept.st_ino;
	fsync_failure = EIO;
	/* The second attempt finds the directories gone. */
	for (int attempt = 0; attempt < 2; attempt++) {
		assert_error(remote_remove(rig->remote, &rig->call, &key, 1, &result), EAGAIN);
		assert_text(folder_names(in(rig, "kept")), "other");
	}
	fsync_failure = 0;
	remove_key(rig, key);
}

Test(folder, a_directory_whose_creation_was_not_synced_is_made_again)
{
	struct rig *rig = rig_on_folder();
	struct stat root;

	assert_sys(stat(rig->folder, &root));
	failing_inode = root.st_ino;
	fsync_failure = EIO;
	for (int attempt = 0; attempt < 2; attempt++)
		assert_error(try_put_text(rig, "d/f", "x"), EAGAIN);
	fsync_failure = 0;
	put_text(rig, "d/f", "x");
}

Test(folder, a_repeated_deletion_gives_its_fsync_something_to_write)
{
	struct rig *rig = rig_on_folder();
	const struct timespec long_ago[2] = {{1, 0}, {1, 0}};
	const char *key = "f";
	struct stat root;
	int result;

	put_text(rig, key, "x");
	fsync_failure = EIO;
	assert_error(remote_remove(rig->remote, &rig->call, &key, 1, &result), EAGAIN);
	fsync_failure = 0;
	assert_sys(utimensat(AT_FDCWD, rig->folder, long_ago, 0));
	remove_key(rig, key);
	assert_sys(stat(rig->folder, &root));
	assert_that(root.st_mtime > 1);
}

static _Thread_local int close_failure; /* of files that are open for writing */

/* Stands in for the C library's throughout this program. ThreadSanitizer has to see each close. */
int close(int fd)
{
	int (*real)(int) = dlsym(RTLD_NEXT, "close");
	bool fails = close_failure && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY;
	int result = real(fd);

	if (!fails)
		return result;
	errno = close_failure;
	return -1;
}

Test(folder, a_version_whose_close_failed_is_not_published)
{
	struct rig *rig = rig_on_folder();

	put_text(rig, "f", "old");
	close_failure = EIO;
	assert_error(try_put_text(rig, "f", "new"), EAGAIN);
	close_failure = 0;
	assert_text(get_text(rig, "f"), "old");
	assert_text(folder_names(rig->folder), "f");
}

struct sweep {
	struct rig *rig;
	unsigned seen;
	int err;
};

static int delete_as_listed(void *context, const char *key, const struct remote_object *object)
{
	struct sweep *sweep = context;

	(void)object;
	if (sweep->err)
		return sweep->err;
	sweep->seen++;
	return unlink(in(sweep->rig, key)) ? -errno : 0;
}

static int ignore(void *context, const char *key, const struct remote_object *object)
{
	(void)context;
	(void)key;
	(void)object;
	return 0;
}

Test(folder, a_long_listing_survives_deletions_failures_and_other_listings)
{
	struct sweep sweep = {.rig = rig_on_folder()};
	struct remote_listing listing = {
	        .prefix = "d/", .max_keys = 100, .visit = delete_as_listed, .context = &sweep};
	struct remote *remote = sweep.rig->remote;
	struct remote_call *call = &sweep.rig->call;

	scratch_folder("remote/d");
	for (int i = 0; i < 1050; i++)
		write_text(in(sweep.rig, strf("%s%d", i < 1000 ? "d/" : "", i)), "");
	do {
		for (int i = 0; i < 2 * DIR_CURSORS_MAX; i++) {
			struct remote_listing glance = {.max_keys = 1, .visit = ignore};

			assert_ok(remote_list(remote, call, &glance));
			free(glance.token);
		}
		sweep.err = sweep.seen < 1000 ? -EBUSY : 0;
		if (sweep.err)
			assert_error(remote_list(remote, call, &listing), EBUSY);
		sweep.err = 0;
		assert_ok(remote_list(remote, call, &listing));
	} while (listing.token);
	assert_equal(sweep.seen, 1000);
	remote_close(remote);
}

Test(folder, a_token_that_has_lapsed_starts_again)
{
	struct rig *rig = rig_on_folder();

	put_text(rig, "a", "");
	assert_text(list_keys(rig, (struct remote_listing){.token = strdup("1.1")}), "a");
}

Test(folder, a_share_that_is_full_or_unmounted_is_an_outage)
{
	require_root();
	struct rig *rig = rig_on_folder();

	assert_sys(mount("share", rig->folder, "tmpfs", 0, "size=1m"));
	put_text(rig, "f", "x");
	assert_error(await_put(put_in_background(rig, "f", 2 * MIB)), EAGAIN);
	assert_text(folder_names(rig->folder), "f");
	assert_sys(umount(rig->folder));
	assert_error(try_list(rig), ENXIO);
	assert_error(try_put_text(rig, "f", "x"), ENXIO);
}

Test(folder, a_mountpoint_in_fstab_has_to_be_mounted)
{
	require_root();
	const char *share = scratch_folder("a share"), *fstab = scratch_path("fstab");
	struct rig *rig = rig_open(
	        (struct remote_config){.url = strf("file://%s", scratch_folder("a share/kv"))});

	write_text(fstab, strf("server:/ %s/a\\040sh nfs defaults\n", scratch_root()));
	assert_sys(unshare(CLONE_NEWNS));
	assert_sys(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	assert_sys(mount("etc", "/etc", "tmpfs", 0, NULL));
	assert_sys(symlink(fstab, "/etc/fstab"));
	call_succeeds(rig, remote_probe(rig->remote, &rig->call));

	write_text(fstab, strf("server:/ %s/a\\040share/ nfs defaults\n", scratch_root()));
	assert_error(remote_probe(rig->remote, &rig->call), ENXIO);
	assert_contains(rig->call.problem.text, strf("mount %s", share));
	assert_sys(mount(share, share, NULL, MS_BIND, NULL));
	call_succeeds(rig, remote_probe(rig->remote, &rig->call));
	assert_sys(umount(share));
	scratch_folder("a share/kv/.tierfs");
	call_succeeds(rig, remote_probe(rig->remote, &rig->call));
	assert_sys(umount("/etc"));
}
