/* What earlier versions stored, which this one must still open. See `generate`. */
#include "tests/support/support.h"

#include <sys/xattr.h>

#define GOLDEN "tests/golden/"

static const char *unpack(const char *format, const char *name)
{
	succeeds(run_program("tar", "--xattrs", "--no-same-owner", "-xzf",
	                     strf(GOLDEN "%s/%s.tar.gz", format, name), "-C", scratch_root()));
	return scratch_path(name);
}

static void compare(struct test_mount *mount, const char *attributes, const char *expected_path)
{
	const char *expected = read_text(expected_path);

	assert_that(expected, "%s: run the tests from the project's root", expected_path);
	assert_text(succeeds(run_program(GOLDEN "describe", mount->path, attributes)), expected);
	assert_contains(succeeds(run_tierctl("set", in_mount(mount, "kv"))), "cache");
	succeeds(run_tierctl("check", mount->path));
	assert_equal(test_mount_counter(mount, "checksum_failures"), 0);
}

static void check_disk_folder(struct test_mount *mount, const char *format)
{
	char note[8] = "";

	wait_until(test_mount_counter(mount, "memory_used_bytes") >= 2 * MIB); /* the pin */
	compare(mount, " %m %i %T@", strf(GOLDEN "%s/disk.txt", format));
	assert_sys(getxattr(in_mount(mount, "nothing"), "user.note", note, sizeof(note) - 1));
	assert_text(note, "kept");
	test_mount_stop(mount);
}

static void check_bucket_in_a_folder(const char *format)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--remote",
	                                      strf("file://%s", unpack(format, "bucket"))));

	compare(test_mount_await_listing(mount), "", strf(GOLDEN "%s/bucket.txt", format));
	test_mount_stop(mount);
}

Test(format_1, disk_folder)
{
	const char *folder = unpack("format-1", "disk");

	check_disk_folder(mount_tierfs(.disk_dir = folder), "format-1");
	/* The mount has upgraded it, as the last byte of the catalog's user_version shows. */
	assert_contains(succeeds(run_program("od", "-An", "-tu1", "-j63", "-N1",
	                                     strf("%s/catalog.db", folder))),
	                "2");
	check_disk_folder(mount_tierfs(.disk_dir = folder), "format-1");
}

Test(format_1, bucket_in_a_folder)
{
	check_bucket_in_a_folder("format-1");
}

Test(format_2, disk_folder_with_slabs_on_two_drives)
{
	const char *extra = strf("%s:64M", unpack("format-2", "extra"));
	struct test_mount *mount = mount_tierfs(.disk_dir = unpack("format-2", "disk"),
	                                        .options = WORDS("--extra-disk", extra));

	check_disk_folder(mount, "format-2");
	/* New files fill the free cells, and must leave the others alone. */
	test_mount_start(mount);
	for (unsigned i = 0; i < 12; i++) {
		assert_ok(sample_write(in_mount(mount, "new%u", i), i, i % 2 ? 1000 : 10000));
		test_mount_sync(mount);
	}
	succeeds(run_tierctl("check", mount->path));
	test_mount_stop(mount);
}

Test(format_2, bucket_in_a_folder)
{
	check_bucket_in_a_folder("format-2");
}

/* The golden disk folder, once it is given a bucket, has to write the same keys and checksums. */
Test(format_1, bucket_in_s3)
{
	struct test_bucket *bucket = test_bucket_create();
	struct test_mount *writer =
	        mount_tierfs(.disk_dir = unpack("format-1", "disk"), .bucket = bucket,
	                     .proxy = proxy_start(bucket->port));
	const char *keys = "", *headers = "";
	struct proxy_request request;

	test_mount_sync(writer);
	for (const char **key = test_bucket_list(bucket, ""); *key; key++)
		if (!strstr(*key, ".tierfs/feed/") && !strstr(*key, ".tierfs/identity/"))
			keys = strf("%s%s\n", keys, *key);
	assert_text(keys, ".tierfs/settings/kv/.settings\n.tierfs/settings/scratch/.settings\n"
	                  "a name with é and %\nempty/\nkv/block\nlink.tierfs-symlink\n"
	                  "model/cut\nmodel/shards/pages\nnothing\n");
	assert_text(test_bucket_get(bucket, "link.tierfs-symlink", NULL), "model/shards");
	for (size_t i = 0; proxy_logged(writer->config.proxy, i, &request); i++)
		if (strcmp(request.method, "PUT") == 0 && strstr(request.target, "shards/pages"))
			headers = request.headers;
	assert_contains(headers, "x-amz-meta-tierfs-xxh3: cca4f8b2654280a3");
	test_mount_stop(writer);
}
