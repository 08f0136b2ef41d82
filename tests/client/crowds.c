/* More calls at once than the daemon has connections for. */
#include "fs/socket/control.h"
#include "tests/client/helpers.h"
#include "util/thread.h"

#include <sys/prctl.h>
#include <sys/stat.h>

#define RANKS 8
#define THREADS_PER_RANK 16
#define CALLS 20
/* So many of the user's connections are left for the ranks. */
#define ROOM 48

struct crowd {
	struct tierfs *ranks[RANKS];
	pthread_barrier_t start;
	atomic_uint threads, hits;
};

static void *make_calls(void *context)
{
	struct crowd *crowd = context;
	struct tierfs *client = crowd->ranks[crowd->threads++ % RANKS];

	pthread_barrier_wait(&crowd->start);
	for (int call = 0; call < CALLS; call++)
		crowd->hits += !run_one(client, TIERFS_EXISTS, .key = "block");
	return NULL;
}

Test(crowds, calls_take_turns_when_their_user_has_few_connections_left)
{
	require_root();

	struct test_mount *mount = mount_tierfs();
	struct crowd *crowd = test_alloc(sizeof(*crowd));
	pthread_t threads[RANKS * THREADS_PER_RANK];
	struct tierfs *idle;
	int err = 0;

	write_text(in_mount(mount, "block"), "text");
	assert_sys(seteuid(NOBODY));
	for (int i = 0; !err && i < CONTROL_MAX_PER_USER - ROOM; i++)
		err = tierfs_connect(mount->path, NULL, &idle);
	for (int i = 0; !err && i < RANKS; i++)
		err = tierfs_connect(mount->path, NULL, &crowd->ranks[i]);
	pthread_barrier_init(&crowd->start, NULL, COUNT_OF(threads));
	for (size_t i = 0; !err && i < COUNT_OF(threads); i++)
		assert_ok(thread_start(&threads[i], "rank", make_calls, crowd));
	for (size_t i = 0; !err && i < COUNT_OF(threads); i++)
		pthread_join(threads[i], NULL);
	assert_sys(seteuid(0));
	/* Changing the user has cleared this, and the leak checker needs it. */
	assert_sys(prctl(PR_SET_DUMPABLE, 1));
	assert_ok(err);
	assert_equal(crowd->hits, COUNT_OF(threads) * CALLS);
}
