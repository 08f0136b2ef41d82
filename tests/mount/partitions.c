/*
 * Members in network namespaces of their own, which go on reading each other's files while a peer
 * or Valkey is killed, frozen or cut off. The test's namespace has the bridge and Valkey.
 */
#include "tests/mount/helpers.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#define NODES 3
#define VICTIM 0
#define HUB "10.77.0.1"
#define HUB_WITH_MASK "10.77.0.1/24"
#define BLOCKS 6
#define BLOCK (256 * KIB)
#define WEIGHTS (5 * MIB)
#define LONGEST_WAIT (2 * SECOND)
/* A deadline that is too long shows each time, and a stall of a busy machine does not. */
#define ATTEMPTS 4

struct network {
	int hub, namespaces[NODES];
	struct test_valkey *valkey;
	struct test_mount *nodes[NODES];
	unsigned round;
};

/* One surviving node's client. */
struct load {
	struct network *network;
	size_t node;
	pthread_t thread;
	atomic_bool started, disturbed, done, stop;
	int64_t longest;
	int err;
};

#define ip(...) succeeds(run_program("ip", __VA_ARGS__))

static int new_namespace(void)
{
	if (unshare(CLONE_NEWNET))
		test_skip("cannot make a network namespace: %s", strerror(errno));
	ip("link", "set", "lo", "up");
	return opened("/proc/thread-self/ns/net", O_RDONLY);
}

/* This thread, and what it starts, is in that namespace from now on. */
static void enter(int namespace)
{
	assert_sys(setns(namespace, CLONE_NEWNET));
}

static void add_node(struct network *network, size_t node, const char *remote)
{
	const char *port = strf("port%zu", node), *address = strf("10.77.0.%zu", 10 + node);

	network->namespaces[node] = new_namespace();
	ip("link", "add", "name", "eth0", "type", "veth", "peer", "name", port, "netns",
	   strf("/proc/%d/fd/%d", getpid(), network->hub));
	ip("address", "add", strf("%s/24", address), "dev", "eth0");
	ip("link", "set", "eth0", "up");
	if (run_program("tc", "qdisc", "add", "dev", "eth0", "root", "netem", "delay", "1ms",
	                "loss", "0.1%")
	            .status &&
	    !node)
		cr_log_info("this kernel has no netem, so the links have no delay and no loss");
	enter(network->hub);
	ip("link", "set", port, "master", "bridge0", "up");
	enter(network->namespaces[node]);
	network->nodes[node] =
	        mount_tierfs(.options = WORDS("--remote", remote, "--set",
	                                      "kv class=cache upload=never", "--cluster",
	                                      strf("valkey://" HUB ":%d", network->valkey->port),
	                                      "--peer-listen", strf("%s:7000", address)));
	enter(network->hub);
}

static struct network *network_create(void)
{
	struct network *network = test_alloc(sizeof(*network));
	const char *remote = strf("file://%s", scratch_folder("remote"));

	require_root();
	require_fuse();
	if (!find_program("ip") || !find_program("tc"))
		test_skip("iproute2 is not installed");
	network->hub = new_namespace();
	ip("link", "add", "name", "bridge0", "address", "02:00:00:00:00:01", "type", "bridge");
	ip("address", "add", HUB_WITH_MASK, "dev", "bridge0");
	ip("link", "set", "bridge0", "up");
	network->valkey =
	        test_valkey_start(WORDS("--bind", "127.0.0.1", HUB, "--protected-mode", "no"));
	for (size_t node = 0; node < NODES; node++)
		add_node(network, node, remote);
	return network;
}

/* A block's size tells which version it is, so a reader can check whichever it gets. */
static int put_block(const struct test_mount *mount, const char *name, uint64_t version)
{
	const char *temporary = in_mount(mount, "kv/%s.%d", name, gettid());
	int err = sample_write(temporary, version, BLOCK + version);

	/* Another node may have replaced the name since the kernel looked it up. */
	return !err && rename(temporary, in_mount(mount, "kv/%s", name)) ? -errno : err;
}

static int get_block(const struct test_mount *mount, const char *name)
{
	int fd = open(in_mount(mount, "kv/%s", name), O_RDONLY | O_CLOEXEC);
	struct stat status;

	if (fd < 0)
		return -errno;
	int err = fstat(fd, &status) ? -errno
	                             : sample_verify_at(fd, (uint64_t)status.st_size - BLOCK, 0,
	                                                (uint64_t)status.st_size);

	close(fd);
	return err;
}

/* Returns once every node has read a new block of every other. */
static void await_sharing(struct network *network)
{
	const char *names[NODES];

	for (size_t node = 0; node < NODES; node++) {
		names[node] = strf("probe%u-%zu", network->round, node);
		assert_ok(put_block(network->nodes[node], names[node], 0));
	}
	for (size_t node = 0; node < NODES; node++)
		for (size_t other = 0; other < NODES; other++)
			wait_until(get_block(network->nodes[node], names[other]) == 0);
}

/* Gives the victim files that the others know of and have not read. */
static void stock_victim(struct network *network)
{
	const struct test_mount *victim = network->nodes[VICTIM];

	assert_ok(sample_write(in_mount(victim, "weights%u", network->round), 1, WEIGHTS));
	for (unsigned i = 0; i < BLOCKS; i++)
		assert_ok(put_block(victim, strf("stock%u-%u", network->round, i), i));
	enter(network->namespaces[VICTIM]);
	test_mount_sync(victim);
	enter(network->hub);
	for (size_t node = 0; node < NODES; node++)
		wait_until(
		        path_exists(in_mount(network->nodes[node], "weights%u", network->round)));
}

static void note_result(struct load *load, int64_t began, int err, bool may_miss)
{
	load->longest = clock_later(load->longest, clock_now() - began);
	if (err && !load->err && !(may_miss && err == -ENOENT))
		load->err = err;
}

/* Writes and reads a name that both survivors write, and a block of the other's. */
static void do_usual_work(struct load *load, uint64_t turn)
{
	const struct test_mount *mount = load->network->nodes[load->node];
	int64_t began = clock_now();

	note_result(load, began, put_block(mount, strf("own%zu", load->node), turn), false);
	began = clock_now();
	note_result(load, began, put_block(mount, "contested", 2 * turn + load->node), true);
	for (const char *const *name = WORDS("own1", "own2", "contested"); *name; name++) {
		began = clock_now();
		note_result(load, began, get_block(mount, *name), true);
	}
}

static void *run_load(void *context)
{
	struct load *load = context;
	const struct test_mount *mount = load->network->nodes[load->node];
	unsigned round = load->network->round;

	for (uint64_t turn = 0, read = 0; !load->stop; turn++) {
		do_usual_work(load, turn % 1000);
		load->started = true;
		int64_t began = clock_now();

		if (!load->disturbed || load->done)
			let_pass(5 * MILLISECOND);
		else if (read == load->node - 1)
			note_result(load, began,
			            sample_verify(in_mount(mount, "weights%u", round), 1, WEIGHTS),
			            false);
		else
			note_result(load, began,
			            get_block(mount, strf("stock%u-%u", round, (unsigned)read)),
			            true);
		read += load->disturbed;
		load->done = read >= BLOCKS;
	}
	return NULL;
}

/* Starts the fault, or with `on` false, ends it. */
typedef void fault_fn(struct network *network, bool on);

/* Returns the longest that a call has taken. */
static int64_t run_round(struct network *network, fault_fn *fault)
{
	struct load *loads = test_alloc(NODES * sizeof(*loads));
	int64_t longest = 0;

	stock_victim(network);
	for (size_t node = VICTIM + 1; node < NODES; node++) {
		loads[node].network = network;
		loads[node].node = node;
		assert_ok(pthread_create(&loads[node].thread, NULL, run_load, &loads[node]));
		wait_until(loads[node].started);
	}
	fault(network, true);
	for (size_t node = VICTIM + 1; node < NODES; node++)
		loads[node].disturbed = true;
	for (size_t node = VICTIM + 1; node < NODES; node++)
		wait_until(loads[node].done);
	fault(network, false);
	network->round++;
	await_sharing(network);
	for (size_t node = VICTIM + 1; node < NODES; node++) {
		loads[node].stop = true;
		assert_ok(pthread_join(loads[node].thread, NULL));
		assert_ok(loads[node].err);
		longest = clock_later(longest, loads[node].longest);
	}
	return longest;
}

static void survive(fault_fn *const *faults)
{
	struct network *network = network_create();

	watchdog_set(300 * SECOND);
	await_sharing(network);
	for (size_t i = 0; faults[i]; i++) {
		int64_t longest = INT64_MAX;

		for (int attempt = 0; attempt < ATTEMPTS && longest > LONGEST_WAIT; attempt++)
			longest = run_round(network, faults[i]);
		assert_that(longest <= LONGEST_WAIT, "with fault %zu, a call took %.1f s", i,
		            (double)longest / SECOND);
	}
	for (size_t node = 0; node < NODES; node++) {
		enter(network->namespaces[node]);
		assert_equal(test_mount_counter(network->nodes[node], "remote_failing"), 0);
		test_mount_stop(network->nodes[node]);
	}
}

static void crash_peer(struct network *network, bool on)
{
	if (on)
		test_mount_crash_server(network->nodes[VICTIM], SIGKILL);
}

static void kill_peer(struct network *network, bool on)
{
	enter(network->namespaces[VICTIM]);
	if (on)
		test_mount_kill(network->nodes[VICTIM]);
	else
		test_mount_start(network->nodes[VICTIM]);
	enter(network->hub);
}

static void freeze_peer(struct network *network, bool on)
{
	(on ? test_mount_freeze : test_mount_thaw)(network->nodes[VICTIM]);
}

/* The link stays up, so packets are lost and nobody is told. */
static void cut_off_peer(struct network *network, bool on)
{
	(void)network;
	if (on)
		ip("link", "set", "port0", "nomaster");
	else
		ip("link", "set", "port0", "master", "bridge0");
}

static void kill_valkey(struct network *network, bool on)
{
	(on ? test_valkey_kill : test_valkey_restart)(network->valkey);
}

static void freeze_valkey(struct network *network, bool on)
{
	process_signal(network->valkey->server, on ? SIGSTOP : SIGCONT);
}

static void cut_off_valkey(struct network *network, bool on)
{
	(void)network;
	ip("address", on ? "delete" : "add", HUB_WITH_MASK, "dev", "bridge0");
}

static void flush_valkey(struct network *network, bool on)
{
	if (on)
		assert_contains(test_valkey_ask(network->valkey, "FLUSHALL"), "OK");
}

Test(partitions, and_deaths_of_a_peer_cost_no_wrong_byte_and_no_long_wait)
{
	survive((fault_fn *[]){crash_peer, kill_peer, freeze_peer, cut_off_peer, NULL});
}

Test(partitions, and_deaths_of_valkey_cost_no_wrong_byte_and_no_long_wait)
{
	survive((fault_fn *[]){kill_valkey, freeze_valkey, cut_off_valkey, flush_valkey, NULL});
}
