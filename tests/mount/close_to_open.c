/* consistency=close-to-open, between mounts that hear nothing from the change feed. */
#include "tests/mount/helpers.h"

#include <signal.h>
#include <stdatomic.h>

#define SHARED WORDS("--set", "run consistency=close-to-open")
#define EMPTY_PAGE "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
#define RANKS 2

static struct test_mount *deaf_mount(struct test_bucket *bucket, const char *const *options)
{
	struct test_mount *mount = mount_bucket(.bucket = bucket, .options = options);

	proxy_inject(mount->config.proxy, .kind = FAULT_REPLY, .methods = "GET",
	             .target = "%2Ffeed", .status = 200, .body = EMPTY_PAGE);
	return mount;
}

Test(close_to_open, each_change_shows_on_another_mount_at_once)
{
	struct test_bucket *bucket = test_bucket_create();
	struct test_mount *a = deaf_mount(bucket, SHARED), *b = deaf_mount(bucket, SHARED);

	assert_that(!path_exists(in_mount(b, "run/d")));
	assert_sys(mkdir(in_mount(a, "run/d"), 0755));
	assert_text(folder_names(in_mount(b, "run/d")), "");
	for (uint64_t version = 0; version < 4; version++) {
		assert_ok(sample_write(in_mount(version % 2 ? b : a, "run/d/f"), version, version));
		assert_ok(
		        sample_verify(in_mount(version % 2 ? a : b, "run/d/f"), version, version));
	}
	assert_sys(rename(in_mount(a, "run/d/f"), in_mount(a, "run/d/g")));
	assert_text(folder_names(in_mount(b, "run/d")), "g");
	assert_sys(symlink("g", in_mount(a, "run/d/f")));
	assert_ok(sample_verify(in_mount(b, "run/d/f"), 3, 3));
	write_text(in_mount(b, "run/d/h"), "h");
	assert_sys(rename(in_mount(a, "run/d"), in_mount(a, "run/e")));
	assert_text(test_bucket_files(bucket), "run/e/f.tierfs-symlink run/e/g run/e/h");
	assert_text(folder_names(in_mount(b, "run")), "e");
	assert_that(!path_exists(in_mount(b, "run/d")));
	assert_sys(unlink(in_mount(a, "run/e/f")));
	assert_sys(unlink(in_mount(a, "run/e/g")));
	assert_that(!path_exists(in_mount(b, "run/e/g")));
	assert_errno(rmdir(in_mount(b, "run/e")), ENOTEMPTY);
	assert_sys(unlink(in_mount(a, "run/e/h")));
	assert_sys(rmdir(in_mount(b, "run/e")));
	assert_text(folder_names(in_mount(a, "run")), "");

	/* This directory is known to `b` only from its parent's listing. */
	assert_sys(mkdir(in_mount(a, "run/listed"), 0755));
	assert_text(folder_names(in_mount(b, "run")), "listed");
	assert_sys(rmdir(in_mount(a, "run/listed")));
	assert_text(folder_names(in_mount(b, "run")), "");
	test_mount_stop(a);
	test_mount_stop(b);
}

Test(close_to_open, names_that_the_kernel_cached_before_the_setting_are_asked_about)
{
	struct test_bucket *bucket = test_bucket_create();

	test_bucket_put_text(bucket, "run/d/opened", "old");
	test_bucket_put_text(bucket, "run/d/statted", "old");
	test_bucket_put_text(bucket, "run/gone/f", "old");
	struct test_mount *mount = deaf_mount(bucket, NULL);

	assert_text(read_text(in_mount(mount, "run/d/opened")), "old");
	assert_equal(stat_of(in_mount(mount, "run/d/statted")).st_size, 3);
	assert_that(path_exists(in_mount(mount, "run/gone/f")));
	tierctl("set", in_mount(mount, "run"), "consistency=close-to-open");
	test_bucket_put_text(bucket, "run/d/opened", "new");
	test_bucket_put_text(bucket, "run/d/statted", "longer");
	test_bucket_delete(bucket, "run/gone/f");
	assert_text(read_text(in_mount(mount, "run/d/opened")), "new");
	assert_equal(stat_of(in_mount(mount, "run/d/statted")).st_size, 6);
	assert_errno(access(in_mount(mount, "run/gone"), R_OK), ENOENT);
	test_mount_stop(mount);
}

Test(close_to_open, a_duplicates_close_sends_the_file_but_a_childs_does_not)
{
	struct test_mount *mount = mount_bucket(.options = SHARED);
	struct test_bucket *bucket = mount->config.bucket;
	int fd = open(in_mount(mount, "run/f"), O_CREAT | O_WRONLY | O_CLOEXEC, 0644);

	assert_equal(write(fd, "a", 1), 1);
	tierctl("status", mount->path);
	assert_that(!test_bucket_has(bucket, "run/f"));
	assert_sys(close(dup(fd)));
	assert_text(test_bucket_get(bucket, "run/f", NULL), "a");
	assert_equal(write(fd, "b", 1), 1);
	assert_sys(fsync(fd));
	assert_text(test_bucket_get(bucket, "run/f", NULL), "ab");
	assert_equal(write(fd, "c", 1), 1);
	assert_sys(close(dup(fd)));
	assert_sys(close(fd));
	assert_text(test_bucket_get(bucket, "run/f", NULL), "abc");
	test_mount_sync(mount);
	assert_equal(proxy_count(mount->config.proxy, "PUT", KEY("run/f")), 3);
	test_mount_stop(mount);
}

Test(close_to_open, a_close_covers_a_mode_that_was_set_after_the_last_upload)
{
	struct test_bucket *bucket = test_bucket_create();
	struct test_mount *a = deaf_mount(bucket, SHARED), *b = deaf_mount(bucket, SHARED);
	int fd = open(in_mount(a, "run/f"), O_CREAT | O_WRONLY | O_CLOEXEC, 0600);

	assert_equal(write(fd, "a", 1), 1);
	assert_sys(fsync(fd));
	assert_equal(stat_of(in_mount(b, "run/f")).st_mode, S_IFREG | 0600);
	proxy_inject(a->config.proxy, .kind = FAULT_DELAY, .methods = "PUT",
	             .delay = 100 * MILLISECOND);
	assert_sys(fchmod(fd, 0755));
	assert_sys(close(fd));
	assert_equal(stat_of(in_mount(b, "run/f")).st_mode, S_IFREG | 0755);
	test_mount_stop(a);
	test_mount_stop(b);
}

static void *rename_and_look(void *context)
{
	struct test_mount *mount = context;

	if (rename(in_mount(mount, "run/f"), in_mount(mount, "run/g")))
		return NULL;
	return (void *)test_bucket_files(mount->config.bucket);
}

Test(close_to_open, a_change_still_waits_after_the_server_has_crashed)
{
	struct test_mount *mount = mount_bucket(.options = SHARED);
	struct proxy *proxy = mount->config.proxy;
	pthread_t thread;
	void *files;

	write_text(in_mount(mount, "run/f"), "x");
	int fault =
	        proxy_inject(proxy, .kind = FAULT_DROP, .methods = "PUT", .target = KEY("run/g"));

	assert_ok(-pthread_create(&thread, NULL, rename_and_look, mount));
	wait_until(proxy_hits(proxy, fault));
	test_mount_crash_server(mount, SIGKILL);
	wait_until(test_mount_server(mount));
	unsigned hits = proxy_hits(proxy, fault);

	wait_until(proxy_hits(proxy, fault) > hits + 1);
	proxy_remove(proxy, fault);
	assert_ok(-pthread_join(thread, &files));
	assert_text(files ? files : "the rename failed", "run/g");
	test_mount_stop(mount);
}

/* A job that saves as the Hugging Face Trainer does, until its mounts are killed. */
struct job {
	pthread_barrier_t barrier;
	atomic_bool failed;
	atomic_uint committed; /* the last step whose rename has returned */
	unsigned first;
};

struct rank {
	struct job *job;
	struct test_mount *mount;
	unsigned number;
	pthread_t thread;
};

static uint64_t seed_of(unsigned step, unsigned rank)
{
	return step * RANKS + rank;
}

/* Whether every rank has succeeded so far. */
static bool barrier(struct job *job, bool succeeded)
{
	if (!succeeded)
		job->failed = true;
	pthread_barrier_wait(&job->barrier);
	bool failed = job->failed;

	pthread_barrier_wait(&job->barrier);
	return !failed;
}

static int verify_step(const struct test_mount *mount, unsigned step)
{
	int err = 0;

	for (unsigned rank = 0; !err && rank < RANKS; rank++)
		err = sample_verify(in_mount(mount, "run/step%u/shard%u", step, rank),
		                    seed_of(step, rank), 100 * KIB);
	return err;
}

static void *train(void *context)
{
	const struct rank *rank = context;
	const struct test_mount *mount = rank->mount;
	struct job *job = rank->job;

	for (unsigned step = job->first;; step++) {
		const char *temporary = in_mount(mount, "run/tmp%u", step);
		bool ok = (!mkdir(temporary, 0755) || errno == EEXIST) &&
		          !sample_write(strf("%s/shard%u", temporary, rank->number),
		                        seed_of(step, rank->number), 100 * KIB);

		if (!barrier(job, ok) ||
		    !barrier(job, rank->number ||
		                          !rename(temporary, in_mount(mount, "run/step%u", step))))
			return NULL;
		job->committed = step;
		if (!barrier(job, !verify_step(mount, step)))
			return NULL;
	}
}

static size_t requests_of(const struct rank *ranks)
{
	return proxy_count(ranks[0].mount->config.proxy, WRITE_METHODS, NULL);
}

Test(close_to_open, a_job_that_is_killed_at_any_moment_restarts_on_cold_mounts)
{
	struct test_bucket *bucket = test_bucket_create();
	uint64_t random = test_seed();
	unsigned last = 0;

	for (unsigned round = 0; round < 2; round++) {
		struct job job = {.first = last + 1};
		struct rank ranks[RANKS];

		pthread_barrier_init(&job.barrier, NULL, RANKS);
		for (unsigned i = 0; i < RANKS; i++)
			ranks[i] = (struct rank){&job, deaf_mount(bucket, SHARED), .number = i};
		for (unsigned i = 0; i < RANKS; i++)
			assert_ok(-pthread_create(&ranks[i].thread, NULL, train, &ranks[i]));
		for (unsigned step = job.first; step < job.first + 2; step++)
			wait_until(job.failed || job.committed >= step);
		size_t moment = requests_of(ranks) + random_below(&random, 12);

		wait_until(job.failed || requests_of(ranks) >= moment);
		assert_that(!job.failed);
		for (unsigned i = 0; i < RANKS; i++)
			test_mount_kill(ranks[i].mount);
		for (unsigned i = 0; i < RANKS; i++)
			assert_ok(-pthread_join(ranks[i].thread, NULL));
		pthread_barrier_destroy(&job.barrier);

		struct test_mount *cold = mount_tierfs(.bucket = bucket, .options = SHARED);

		for (last = 0; path_exists(in_mount(cold, "run/step%u", last + 1)); last++)
			assert_ok(verify_step(cold, last + 1));
		assert_that(last >= job.committed);
		test_mount_stop(cold);
	}
}
