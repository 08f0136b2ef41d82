/*
 * Whose cgroup pays for the memory tier. These tests make cgroups, so they run only where
 * TIERFS_TEST_OWN_CGROUPS says that the machine is theirs, as in the matrix's guest.
 */
#include "client/tierfs.h"
#include "tests/support/support.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define CGROUP_ROOT "/sys/fs/cgroup"

#define CLIENT_LIMIT (16 * MIB)
#define CLIENT_TOTAL (3 * CLIENT_LIMIT)
/* A client's connection has a buffer in shared memory, which is its own to pay for. */
#define CLIENT_SHMEM (4 * MIB)
/* A quarter of this, the usual share, would not leave the daemon its margin. */
#define DAEMON_LIMIT (320 * MIB)
/* As many connections as that margin allows for. */
#define CLIENTS 8

#define SMALL (16 * KIB) /* the most that travels in the connection's buffer */
#define LARGE (2 * MIB)
#define BATCH_BYTES (2 * MIB)

struct workload {
	const char *mount, *cgroup;
	size_t file_size;
	uint64_t total;
	size_t first_key;
	/* Stores a batch of items, which have their keys, lengths and bytes. 0 or -errno. */
	int (*store)(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
	             size_t count);
	/* Reads them back, and checks their bytes. */
	int (*load)(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
	            size_t count);
};

static const char *cgroup_create(const char *role, uint64_t limit)
{
	const char *path = strf(CGROUP_ROOT "/tierfs-%s-%d", role, getpid());

	require_root();
	if (!getenv("TIERFS_TEST_OWN_CGROUPS"))
		test_skip("it makes cgroups, so only `make check-matrix` runs it");
	watchdog_set(300 * SECOND);
	write_text(CGROUP_ROOT "/cgroup.subtree_control", "+memory");
	assert_sys(mkdir(path, 0755));
	if (limit)
		write_text(strf("%s/memory.max", path), strf("%llu", (unsigned long long)limit));
	return path;
}

/* Safe in a forked child. */
static int cgroup_enter(const char *cgroup)
{
	int fd = open(strf("%s/cgroup.procs", cgroup), O_WRONLY | O_CLOEXEC);
	int err = fd < 0 || write(fd, "0", 1) != 1 ? -errno : 0;

	if (fd >= 0)
		close(fd);
	return err;
}

static uint64_t cgroup_number(const char *cgroup, const char *file, const char *name)
{
	const char *text = read_text(strf("%s/%s", cgroup, file));

	assert_that(text, "%s: %s", file, strerror(errno));
	const char *line = strstr(strf("\n%s", text), strf("\n%s ", name));

	assert_that(line, "%s has no %s", file, name);
	return strtoull(line + strlen(name) + 2, NULL, 10);
}

static void assert_nothing_killed(const char *cgroup)
{
	assert_that(cgroup_number(cgroup, "memory.events", "oom_kill") == 0,
	            "the kernel killed a process of %s for want of memory", cgroup);
}

/* A daemon reads its cgroup's limit as it starts, so it has to be born there. */
static struct test_mount *mount_in(const char *cgroup, const char *memory, const char *class)
{
	assert_ok(cgroup_enter(cgroup));
	struct test_mount *mount = mount_tierfs(.memory = memory, .disk_size = "1G",
	                                        .options = WORDS("--class", class));

	assert_ok(cgroup_enter(CGROUP_ROOT));
	return mount;
}

static int first_error(int err, const struct tierfs_item *items, size_t count)
{
	for (size_t i = 0; !err && i < count; i++)
		err = items[i].status;
	return err;
}

static int by_put(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
                  size_t count)
{
	(void)work;
	return first_error(tierfs_put(client, items, count), items, count);
}

static int by_reservation(const struct workload *work, struct tierfs *client,
                          struct tierfs_item *items, size_t count)
{
	int err = 0;

	(void)work;
	for (size_t i = 0; !err && i < count; i++) {
		struct tierfs_item mapped = {.key = items[i].key, .length = items[i].length};

		err = first_error(tierfs_reserve(client, &mapped, 1), &mapped, 1);
		if (!err) {
			memcpy(mapped.data, items[i].data, mapped.length);
			err = first_error(tierfs_commit(client, &mapped, 1), &mapped, 1);
		}
		tierfs_release(client, &mapped, 1);
	}
	return err;
}

static int in_place(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
                    size_t count)
{
	int err = tierfs_run(client, TIERFS_ALLOCATE, items, count, TIERFS_FOREVER);

	(void)work;
	if (!first_error(err, items, count))
		err = tierfs_run(client, TIERFS_WRITE, items, count, TIERFS_FOREVER);
	return first_error(err, items, count);
}

static uint64_t seed_of(const struct tierfs_item *item)
{
	return strtoull(item->key, NULL, 10);
}

static int by_write(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
                    size_t count)
{
	int err = 0;

	(void)client;
	for (struct tierfs_item *item = items; !err && item < items + count; item++) {
		int fd = open(strf("%s/%s", work->mount, item->key), O_WRONLY | O_CREAT, 0644);

		if (fd < 0)
			return -errno;
		err = io_write_at(fd, item->data, item->length, 0);
		if (close(fd) && !err)
			err = -errno;
	}
	return err;
}

static int by_read(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
                   size_t count)
{
	int err = 0;

	(void)client;
	for (struct tierfs_item *item = items; !err && item < items + count; item++)
		err = sample_verify(strf("%s/%s", work->mount, item->key), seed_of(item),
		                    item->length);
	return err;
}

static int check_bytes(int err, const struct tierfs_item *items, size_t count)
{
	err = first_error(err, items, count);
	for (const struct tierfs_item *item = items; !err && item < items + count; item++)
		if (item->size != item->length ||
		    !sample_matches(seed_of(item), 0, item->data, item->length))
			err = -EILSEQ;
	return err;
}

static int by_get(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
                  size_t count)
{
	(void)work;
	return check_bytes(tierfs_get(client, items, count), items, count);
}

static int by_view(const struct workload *work, struct tierfs *client, struct tierfs_item *items,
                   size_t count)
{
	int err = check_bytes(tierfs_view(client, items, count), items, count);

	(void)work;
	tierfs_release(client, items, count);
	return err;
}

/* Stores every file, or loads every file, through one small buffer. A file's name is its seed. */
static int each_batch(const struct workload *work, struct tierfs *client, bool storing)
{
	static char bytes[BATCH_BYTES], keys[BATCH_BYTES / SMALL][24];
	static struct tierfs_item items[BATCH_BYTES / SMALL];
	size_t count = BATCH_BYTES / work->file_size, next = work->first_key;
	int err = 0;

	for (uint64_t done = 0; !err && done < work->total; done += BATCH_BYTES) {
		memset(bytes, 0, sizeof(bytes));
		for (size_t i = 0; i < count; i++, next++) {
			text_format(keys[i], sizeof(keys[i]), "%zu", next);
			items[i] = (struct tierfs_item){.key = keys[i],
			                                .data = bytes + i * work->file_size,
			                                .length = work->file_size};
			if (storing)
				sample_fill(next, 0, items[i].data, work->file_size);
		}
		err = (storing ? work->store : work->load)(work, client, items, count);
	}
	return err;
}

static int run_client(void *context)
{
	const struct workload *work = context;
	struct tierfs *client = NULL;
	int err = cgroup_enter(work->cgroup);

	if (!err)
		err = tierfs_connect(work->mount, NULL, &client);
	if (!err)
		err = each_batch(work, client, true);
	if (!err)
		err = each_batch(work, client, false);
	if (err)
		(void)fprintf(stderr, "%s; %s\n", strerror(-err), tierfs_error());
	return err != 0;
}

/* The tier holds all that the client stores, so nothing is given back before it is counted. */
static void assert_daemon_pays(struct workload work)
{
	const char *daemons = cgroup_create("daemon", 0);
	struct test_mount *mount = mount_in(daemons, "128M", "cache");

	work.mount = mount->path;
	work.cgroup = cgroup_create("client", CLIENT_LIMIT);
	work.total = CLIENT_TOTAL;
	struct outcome outcome = process_wait(process_fork(run_client, &work, 0));

	assert_nothing_killed(work.cgroup);
	succeeds(outcome);
	assert_that(test_mount_counter(mount, "memory_used_bytes") >= CLIENT_TOTAL);
	/* The kernel adds up a cgroup's statistics lazily. */
	wait_until(cgroup_number(daemons, "memory.stat", "shmem") >= CLIENT_TOTAL);
	wait_until(cgroup_number(work.cgroup, "memory.stat", "shmem") <= CLIENT_SHMEM);
	test_mount_stop(mount);
}

Test(charging, small_puts_cost_the_client_nothing)
{
	assert_daemon_pays((struct workload){.file_size = SMALL, .store = by_put, .load = by_get});
}

Test(charging, large_puts_cost_the_client_nothing)
{
	assert_daemon_pays((struct workload){.file_size = LARGE, .store = by_put, .load = by_get});
}

Test(charging, reservations_and_views_cost_the_client_nothing)
{
	assert_daemon_pays(
	        (struct workload){.file_size = LARGE, .store = by_reservation, .load = by_view});
}

Test(charging, writes_in_place_cost_the_client_nothing)
{
	assert_daemon_pays(
	        (struct workload){.file_size = LARGE, .store = in_place, .load = by_get});
}

Test(charging, files_in_the_mount_cost_the_client_nothing)
{
	assert_daemon_pays(
	        (struct workload){.file_size = LARGE, .store = by_write, .load = by_read});
}

Test(limit, the_default_memory_leaves_the_daemon_room_when_its_tier_fills)
{
	const char *daemons = cgroup_create("daemon", DAEMON_LIMIT);
	struct test_mount *mount = mount_in(daemons, DAEMONS_DEFAULT, "keep");
	struct workload work = {.mount = mount->path,
	                        .cgroup = cgroup_create("client", 0),
	                        .file_size = LARGE,
	                        .total = DAEMON_LIMIT / CLIENTS,
	                        .store = by_put,
	                        .load = by_get};
	struct process *clients[CLIENTS];
	struct outcome outcomes[CLIENTS];

	for (size_t i = 0; i < CLIENTS; i++) {
		work.first_key = i * (work.total / LARGE);
		clients[i] = process_fork(run_client, &work, 0);
	}
	for (size_t i = 0; i < CLIENTS; i++)
		outcomes[i] = process_wait(clients[i]);
	assert_nothing_killed(daemons);
	for (size_t i = 0; i < CLIENTS; i++)
		succeeds(outcomes[i]);
	assert_that(test_mount_counter(mount, "memory_evicted_bytes") >= DAEMON_LIMIT / 2);
	assert_that(test_mount_counter(mount, "memory_needed_bytes") <= DAEMON_LIMIT);
	test_mount_stop(mount);
}
