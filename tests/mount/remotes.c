/* A remote that is down, slow or lying. */
#include "tests/mount/helpers.h"

#include <signal.h>

static size_t line_count(const char *text)
{
	size_t count = 0;

	for (; *text; text++)
		count += *text == '\n';
	return count;
}

static void outlast(const struct fault *fault)
{
	struct test_mount *mount = mount_bucket(0);

	write_many(mount, "before", 3, MIB);
	test_mount_sync(mount);
	int injected = proxy_add(mount->config.proxy, fault);

	write_many(mount, "during", 100, 10 * KIB);
	assert_sys(rename(in_mount(mount, "before2"), in_mount(mount, "moved")));
	assert_sys(unlink(in_mount(mount, "before1")));
	verify_many(mount, "before", 1, MIB);
	fails(run_tierctl("sync", "--timeout", "1", mount->path));
	wait_until(proxy_hits(mount->config.proxy, injected));
	assert_that(test_mount_counter(mount, "backlog_files") >= 100);
	proxy_heal(mount->config.proxy);
	/* How fast the backlog drains is up to the server, but it must keep draining. */
	for (uint64_t left; (left = test_mount_counter(mount, "backlog_files"));)
		wait_until(test_mount_counter(mount, "backlog_files") < left);
	assert_that(test_bucket_has_sample(mount->config.bucket, "during99", 99, 10 * KIB));
	assert_that(test_bucket_has_sample(mount->config.bucket, "moved", 2, MIB));
	assert_that(!test_bucket_has(mount->config.bucket, "before1"));
	assert_that(line_count(test_mount_log(mount)) < 50);
	test_mount_stop(mount);
}

Test(outage, of_the_network)
{
	outlast(&(struct fault){.kind = FAULT_DROP});
}

Test(outage, by_throttling)
{
	outlast(&(struct fault){.kind = FAULT_REPLY, .status = 503, .body = S3_ERROR("SlowDown")});
}

Test(outage, by_expired_credentials)
{
	outlast(&(struct fault){
	        .kind = FAULT_REPLY, .status = 400, .body = S3_ERROR("ExpiredToken")});
}

Test(outage, behind_a_portal_that_says_200_to_everything)
{
	outlast(&(struct fault){.kind = FAULT_REPLY, .status = 200, .body = "<html>Log in</html>"});
}

Test(outage, does_not_hold_up_a_stop_and_the_next_start_catches_up)
{
	struct test_mount *mount = mount_bucket(.options = WORDS("--drain-timeout", "500ms"));

	proxy_inject(mount->config.proxy, .kind = FAULT_HOLD);
	proxy_inject(mount->config.proxy, .kind = FAULT_DROP);
	write_many(mount, "f", 3, MIB);
	test_mount_stop(mount);
	mount->config.proxy = NULL;
	test_mount_start(mount);
	wait_until(strcmp(test_bucket_files(mount->config.bucket), "f0 f1 f2") == 0);
	test_mount_stop(mount);
}

static struct test_mount *with_multipart_uploads(void)
{
	return mount_bucket(.options = WORDS("--multipart-threshold", "8M", "--part-size", "6M"));
}

Test(lies, an_error_inside_a_200_and_a_damaged_part)
{
	struct test_mount *mount = with_multipart_uploads();
	struct proxy *proxy = mount->config.proxy;
	int lie = proxy_inject(proxy, .kind = FAULT_REPLY, .methods = "POST",
	                       .target = "uploadId=", .times = 2, .status = 200,
	                       .body = S3_ERROR("InternalError"));
	int flip = proxy_inject(proxy, .kind = FAULT_FLIP_REQUEST, .target = "partNumber=2",
	                        .times = 1);

	if (strcmp(mount->config.bucket->server, "moto") == 0)
		test_skip("moto does not check Content-MD5");
	write_many(mount, "f", 1, 13 * MIB);
	test_mount_sync(mount);
	assert_that(proxy_hits(proxy, lie) == 2 && proxy_hits(proxy, flip) == 1);
	assert_that(test_bucket_has_sample(mount->config.bucket, "f0", 0, 13 * MIB));
	test_mount_stop(mount);
}

Test(uploads, that_a_crash_orphaned_are_aborted)
{
	struct test_mount *mount = with_multipart_uploads();
	int hold = proxy_inject(mount->config.proxy, .kind = FAULT_HOLD, .target = "partNumber=2");

	write_many(mount, "f", 1, 13 * MIB);
	wait_until(proxy_hits(mount->config.proxy, hold));
	test_mount_kill(mount);
	assert_equal(test_bucket_unfinished_uploads(mount->config.bucket), 1);
	mount->config.proxy = NULL;
	test_mount_sync(test_mount_start(mount));
	assert_that(test_bucket_has_sample(mount->config.bucket, "f0", 0, 13 * MIB));
	wait_until(test_bucket_unfinished_uploads(mount->config.bucket) == 0);
	test_mount_stop(mount);
}

Test(readers, that_wait_for_the_remote_block_nobody_and_can_be_interrupted)
{
	struct test_mount *mount = mount_bucket(0);
	struct process *readers[24];

	write_many(mount, "cold", COUNT_OF(readers), 10 * KIB);
	test_mount_sync(mount);
	tierctl("evict", "--to", "remote", mount->path);
	int hold = proxy_inject(mount->config.proxy, .kind = FAULT_HOLD, .target = KEY("cold"));

	for (size_t i = 0; i < COUNT_OF(readers); i++)
		readers[i] = process_start(
		        &(struct command){.words = WORDS("cat", in_mount(mount, "cold%zu", i))});
	wait_until(proxy_hits(mount->config.proxy, hold) >= COUNT_OF(readers));
	write_many(mount, "local", 3, MIB);
	verify_many(mount, "local", 3, MIB);
	assert_contains(folder_names(mount->path), "local2");
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		process_signal(readers[i], i % 2 ? SIGINT : SIGKILL);
	for (size_t i = 0; i < COUNT_OF(readers); i++)
		wait_within(5 * SECOND, !process_running(readers[i]));
	proxy_heal(mount->config.proxy);
	verify_many(mount, "cold", COUNT_OF(readers), 10 * KIB);
	test_mount_stop(mount);
}

Test(readers, of_a_block_that_cannot_be_had_get_a_miss_and_can_write_it_again)
{
	static const enum fault_kind kinds[] = {FAULT_FLIP, FAULT_REPLY, FAULT_CUT, FAULT_HOLD};
	struct test_mount *mount = mount_bucket(.options = WORDS("--class", "cache"));
	struct proxy *proxy = mount->config.proxy;

	write_many(mount, "f", COUNT_OF(kinds), 100 * KIB);
	test_mount_sync(mount);
	tierctl("evict", "--to", "remote", mount->path);
	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		proxy_inject(proxy, .kind = kinds[i], .methods = "GET",
		             .target = strf(KEY("f%zu"), i), .status = 404,
		             .body = S3_ERROR("NoSuchKey"));
	for (size_t i = 0; i < COUNT_OF(kinds); i++) {
		assert_errno(open(in_mount(mount, "f%zu", i), O_RDONLY), ENOENT);
		assert_ok(sample_write(in_mount(mount, "f%zu", i), 9, 100));
		assert_ok(sample_verify(in_mount(mount, "f%zu", i), 9, 100));
	}
	proxy_heal(proxy);
	test_mount_stop(mount);
}
