/* Real mounts of the built daemon. */
#pragma once

#include "tests/support/bucket.h"
#include "tests/support/process.h"
#include "tests/support/proxy.h"

#include <jansson.h>

/* As a test_mount_config's memory, it leaves the choice to the daemon. */
#define DAEMONS_DEFAULT ""

struct test_mount_config {
	const char *memory, *disk_size; /* default 64M and 256M */
	struct test_bucket *bucket;     /* optional */
	struct proxy *proxy;            /* optional: the way to that bucket */
	const char *program;            /* default: the built tierfs */
	const char *disk_dir;           /* default: a new folder */
	const char *const *options;     /* optional: WORDS("--class", "cache") */
	const char *const *environment; /* optional, as in a command */
	uid_t user;                     /* optional: see allow_user_mounts() */
};

struct test_mount {
	struct test_mount_config config; /* may be changed between starts */
	const char *path, *disk_dir;
	struct process *daemon; /* the keeper of the latest start */
	const char *memory_dir;
};

/* Skips the test unless FUSE can be mounted. Starting a mount does this too. */
void require_fuse(void);
/*
 * Lets any user mount, by moving the calling thread to a mount namespace that has a /dev/fuse of
 * its own. Call it first of all. Needs root.
 */
void allow_user_mounts(void);

/* The rest of the test runs without root, and can still mount. Call it first of all. */
void become_ordinary_user(void);

/* mount_tierfs(.memory = "16M", .bucket = bucket) makes a mount and starts it. */
#define mount_tierfs(...) \
	test_mount_start(test_mount_create(&(struct test_mount_config){__VA_ARGS__}))
/* Makes its folders and starts nothing. */
struct test_mount *test_mount_create(const struct test_mount_config *config);
/* Returns its argument once the mount answers. Also starts it again after a stop or a kill. */
struct test_mount *test_mount_start(struct test_mount *mount);
/* Until its first listing ends, a mount may lack the bucket's settings. Returns its argument. */
struct test_mount *test_mount_await_listing(struct test_mount *mount);
/* For a start that must fail and leave nothing mounted. Returns what the daemon said. */
const char *test_mount_refused(struct test_mount *mount);
/* SIGTERM. The daemon must exit with 0 and leave nothing mounted. */
void test_mount_stop(struct test_mount *mount);
/* The keeper's child, or 0 if it has none at this moment. Any thread. */
pid_t test_mount_server(const struct test_mount *mount);
/* SIGSTOP, which has taken effect on return, and SIGCONT. The keeper is stopped too. */
void test_mount_freeze(const struct test_mount *mount);
void test_mount_thaw(const struct test_mount *mount);
/* Sends the server a signal that ends it, and returns once it is dead. */
void test_mount_crash_server(const struct test_mount *mount, int signal);
/* kill -9 of the keeper. The dead mount is left for the next start to clear. */
void test_mount_kill(struct test_mount *mount);
/* kill -9, and the memory tier is lost as well. */
void test_mount_lose_memory(struct test_mount *mount);

/* A path in the mount: in_mount(mount, "dir/f%d", i). Any thread. */
const char *in_mount(const struct test_mount *mount, const char *format, ...) PRINTF_LIKE(2);
/* What the latest daemon has logged so far. */
const char *test_mount_log(const struct test_mount *mount);
/* tierctl sync, which must succeed. */
void test_mount_sync(const struct test_mount *mount);
/* A number or a truth value from tierctl status --json, found as by json_number_at(). */
uint64_t test_mount_counter(const struct test_mount *mount, const char *name);
/* The same from tierctl stat --json, for a path in the mount. */
uint64_t test_mount_stat(const struct test_mount *mount, const char *path, const char *name);

/* Parses JSON into a value that lasts as long as the test. */
json_t *json_parsed(const char *text);
/* The shallowest member of that name, or NULL. Dots go down: "requests.get". */
json_t *json_find(json_t *root, const char *name);
uint64_t json_number_at(json_t *root, const char *name);
