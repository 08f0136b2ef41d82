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

Test(format_1, disk_folder)
{
	struct test_mount *mount = mount_tierfs(.disk_dir = unpack("format-1", "disk"));
	char note[8] = "";

	wait_until(test_mount_counter(mount, "memory_used_bytes") >= 2 * MIB); /* the pin */
	compare(mount, " %m %i %T@", GOLDEN "format-1/disk.txt");
	assert_sys(getxattr(in_mount(mount, "nothing"), "user.note", note, sizeof(note) - 1));
	assert_text(note, "kept");
	test_mount_stop(mount);
}

Test(format_1, bucket_in_a_folder)
{
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--remote",
	                                      strf("file://%s", unpack("format-1", "bucket"))));

	compare(test_mount_await_listing(mount), "", GOLDEN "format-1/bucket.txt");
	test_mount_stop(mount);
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
