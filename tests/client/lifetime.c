/* Jobs, deadlines, threads, forks and restarts. */
#include "tests/client/helpers.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>

static struct tierfs_job *submit(struct tierfs *client, enum tierfs_op op,
                                 struct tierfs_item *items, size_t count)
{
	struct tierfs_job *job;

	assert_ok(tierfs_submit(client, op, items, count, TIERFS_FOREVER, &job));
	return job;
}

Test(jobs, write_in_the_order_of_submission)
{
	struct tierfs *client = connect_to(mount_tierfs()->path);
	struct tierfs_job *jobs[] = {
	        submit(client, TIERFS_PUT, sample_items("f", 4, 4 * MIB, 1), 4),
	        submit(client, TIERFS_REMOVE, blank_items("f", 4, 0), 4),
	        submit(client, TIERFS_PUT, sample_items("f", 3, 10, 7), 3),
	};

	assert_equal(tierfs_poll(jobs[2], WAIT_MAX_MS), 1);
	for (size_t i = 0; i < COUNT_OF(jobs); i++)
		assert_ok(tierfs_wait(jobs[i], 0));
	get_samples(client, "f", 3, 10, 7);
	assert_equal(run_one(client, TIERFS_EXISTS, .key = "f3"), TIERFS_MISS);
}

Test(jobs, write_while_reads_are_stuck)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);

	test_bucket_put_sample(bucket, "cold0", 1, 100);

	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy);
	struct tierfs *client = connect_to(test_mount_await_listing(mount)->path);
	int hold = proxy_inject(proxy, .kind = FAULT_HOLD, .methods = "GET", .target = "/cold0");
	struct tierfs_job *reads[6];

	for (size_t i = 0; i < COUNT_OF(reads); i++)
		reads[i] = submit(client, TIERFS_GET, blank_items("cold", 1, 100), 1);
	wait_until(proxy_hits(proxy, hold));
	assert_ok(tierfs_wait(submit(client, TIERFS_PUT, sample_items("f", 1, 9, 1), 1),
	                      WAIT_MAX_MS));
	for (size_t i = COUNT_OF(reads); i--;) {
		assert_equal(tierfs_poll(reads[i], 0), 0);
		assert_error(tierfs_wait(reads[i], 0), ETIMEDOUT);
	}
	proxy_heal(proxy);
	assert_nothing_held(mount);
}

Test(deadlines, end_all_use_of_the_buffers)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	char *trap = mmap(NULL, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct tierfs_item items[3];
	struct tierfs_job *expiring;

	put_samples(client, "f", 1, 100, 1);
	for (size_t i = 0; i < COUNT_OF(items); i++)
		items[i] = (struct tierfs_item){.key = "f0", .data = trap, .length = MIB};
	test_mount_freeze(mount);
	assert_error(tierfs_run(client, TIERFS_GET, &items[0], 1, 30), ETIMEDOUT);
	assert_contains(tierfs_error(), "in time");
	assert_error(tierfs_wait(submit(client, TIERFS_GET, &items[1], 1), 30), ETIMEDOUT);
	assert_ok(tierfs_submit(client, TIERFS_PUT, &items[2], 1, 30, &expiring));
	assert_error(tierfs_wait(expiring, TIERFS_FOREVER), ETIMEDOUT);
	test_mount_thaw(mount);

	get_samples(client, "f", 1, 100, 1);
	assert_nothing_held(mount);
	assert_statuses(items, COUNT_OF(items), -ETIMEDOUT);
	tierfs_disconnect(client);
}

Test(deadlines, keep_a_late_put_from_overtaking_a_newer_one)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);

	test_mount_freeze(mount);
	assert_error(tierfs_run(client, TIERFS_PUT, sample_items("f", 1, 9, 1), 1, 30), ETIMEDOUT);
	test_mount_thaw(mount);
	test_mount_stop(mount);
	assert_text(folder_names(test_mount_start(mount)->path), "");
}

Test(deadlines, discard_a_whole_run_of_late_puts)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);

	test_mount_freeze(mount);
	assert_error(tierfs_run(client, TIERFS_PUT, sample_items("f", 16, 64 * KIB, 1), 16, 100),
	             ETIMEDOUT);
	test_mount_thaw(mount);
	assert_nothing_held(mount);
	test_mount_stop(mount);
	assert_text(folder_names(test_mount_start(mount)->path), "");
}

#define RACE_SIZE (200 * KIB)

struct race {
	struct tierfs *client;
	atomic_uint seeds, faults;
	atomic_bool over;
};

/* Each version of the one key begins with its seed. */
static bool put_and_get(struct race *race, uint64_t *words)
{
	struct tierfs_item item = {.key = "contested", .data = words, .length = RACE_SIZE};

	words[0] = atomic_fetch_add(&race->seeds, 1);
	sample_fill(words[0], 0, words + 1, RACE_SIZE - 8);
	return run_item(race->client, TIERFS_PUT, &item) == 0 &&
	       run_item(race->client, TIERFS_GET, &item) == 0 && item.size == RACE_SIZE &&
	       sample_matches(words[0], 0, words + 1, RACE_SIZE - 8);
}

static void *compete(void *context)
{
	struct race *race = context;
	uint64_t *words = test_alloc(RACE_SIZE);

	while (!race->over)
		race->faults += !put_and_get(race, words);
	return NULL;
}

static int compete_once(void *context)
{
	static uint64_t words[RACE_SIZE / 8];

	return put_and_get(context, words) ? 0 : 1;
}

Test(sharing, threads_and_children_only_ever_see_whole_puts)
{
	struct test_mount *mount = mount_tierfs();
	struct race race = {.client = connect_to(mount->path)};
	pthread_t threads[4];

	for (size_t i = 0; i < COUNT_OF(threads); i++)
		assert_ok(pthread_create(&threads[i], NULL, compete, &race));
	for (int i = 0; i < 8; i++)
		succeeds(process_wait(process_fork(compete_once, &race, 0)));
	wait_until(race.seeds >= 200);
	race.over = true;
	for (size_t i = 0; i < COUNT_OF(threads); i++)
		pthread_join(threads[i], NULL);
	assert_equal(race.faults, 0);
	assert_nothing_held(mount);
}

static int wait_for_inherited(void *job)
{
	return tierfs_wait(job, TIERFS_FOREVER) == -ECANCELED ? 0 : 1;
}

Test(sharing, a_job_stays_with_the_parent)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);

	test_mount_freeze(mount);

	struct tierfs_job *job = submit(client, TIERFS_PUT, sample_items("f", 1, MIB, 1), 1);

	succeeds(process_wait(process_fork(wait_for_inherited, job, 0)));
	test_mount_thaw(mount);
	assert_ok(tierfs_wait(job, WAIT_MAX_MS));
	get_samples(client, "f", 1, MIB, 1);
}

static int hold_and_die(void *client)
{
	struct tierfs_item view = {.key = "f0"}, reservation = {.key = "r", .length = 4 * MIB};

	if (tierfs_view(client, &view, 1) || tierfs_reserve(client, &reservation, 1) ||
	    view.status || reservation.status)
		return 1;
	memset(reservation.data, 1, reservation.length);
	return raise(SIGKILL);
}

Test(sharing, a_killed_client_leaves_nothing)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);

	put_samples(client, "f", 1, MIB, 1);
	assert_equal(process_wait(process_fork(hold_and_die, client, 0)).status, 128 + SIGKILL);
	assert_nothing_held(mount);
	wait_until(test_mount_counter(mount, "memory_used_bytes") == MIB);
	assert_text(folder_names(mount->path), "f0");
}

Test(sharing, a_client_out_of_descriptors_is_told_so)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *gets = blank_items("f", 3, MIB), *puts = sample_items("f", 3, MIB, 9);
	struct rlimit before;

	put_samples(client, "f", 3, MIB, 1);
	assert_sys(getrlimit(RLIMIT_NOFILE, &before));
	assert_sys(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1, before.rlim_max}));

	int got = tierfs_get(client, gets, 3), put = tierfs_put(client, puts, 3);

	assert_sys(setrlimit(RLIMIT_NOFILE, &before));
	assert_that(got == 0 && put == 0);
	assert_statuses(gets, 3, -EMFILE);
	assert_statuses(puts, 3, -EMFILE);
	get_samples(client, "f", 3, MIB, 1);
	assert_nothing_held(mount);
}

Test(restarts, are_noticed_only_while_the_daemon_is_away)
{
	struct test_mount *mount = mount_tierfs();

	put_samples(connect_to(mount->path), "d/anchor", 1, 1, 1);

	struct tierfs *client = connect_to(in_mount(mount, "d/anchor0"));

	assert_ok(run_one(client, TIERFS_REMOVE, .key = "anchor0"));
	put_samples(client, "f", 2, 3 * MIB, 1);
	test_mount_kill(mount);
	assert_error(run_one(client, TIERFS_EXISTS, .key = "f0"), ENOTCONN);
	assert_contains(tierfs_error(), "run tierfs on it again");
	test_mount_start(mount);
	get_samples(client, "f", 2, 3 * MIB, 1);

	test_mount_stop(mount);
	test_mount_start(mount);
	get_samples(client, "f", 2, 3 * MIB, 1);
}

Test(restarts, are_noticed_by_a_call_beside_one_that_waits_for_ever)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs_options options = {.size = sizeof(options), .reconnect_ms = TIERFS_FOREVER};
	struct tierfs_item item = {.key = "f0"};
	struct tierfs *client;

	assert_ok(tierfs_connect(mount->path, &options, &client));
	test_mount_kill(mount);
	struct tierfs_job *job = submit(client, TIERFS_PUT, sample_items("f", 1, 100, 1), 1);

	assert_equal(tierfs_poll(job, 100), 0);
	wait_until(tierfs_run(client, TIERFS_EXISTS, &item, 1, 100) == -ENOTCONN);
	test_mount_start(mount);
	assert_ok(tierfs_wait(job, WAIT_MAX_MS));
}

Test(restarts, are_waited_out_by_a_client_that_reconnects)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs_options options = {.size = sizeof(options), .reconnect_ms = WAIT_MAX_MS};
	struct tierfs *client;

	assert_ok(tierfs_connect(mount->path, &options, &client));
	test_mount_freeze(mount);

	struct tierfs_job *job = submit(client, TIERFS_PUT, sample_items("f", 9, MIB, 1), 9);

	test_mount_kill(mount);
	test_mount_start(mount);
	assert_ok(tierfs_wait(job, WAIT_MAX_MS));
	get_samples(client, "f", 9, MIB, 1);
}
