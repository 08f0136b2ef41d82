/* An engine with no mount, driven by paths. Calls that return an error are safe on any thread. */
#pragma once

#include "backends/peer/peer.h"
#include "cache/admin.h"
#include "cache/resume.h"
#include "tests/engine/drive.h"
#include "tests/engine/syscalls.h"
#include "tests/support/clock/fake_clock.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <unistd.h>

/* A test that ends by checking the invariants of every engine it left running, and stopping it. */
#define EngineTest(suite, name)                  \
	static void suite##_##name##_body(void); \
	Test(suite, name)                        \
	{                                        \
		suite##_##name##_body();         \
		rig_finish_all();                \
	}                                        \
	static void suite##_##name##_body(void)

#define MAX_EXTRA_DISKS 3

struct rig_config {
	uint64_t memory, disk; /* default 32 and 128 MiB */
	unsigned extra_disks;  /* how many of rig.extra_dirs are given, each as large as `disk` */
	unsigned drained;      /* a bit for each of those that has a size of 0 instead */
	bool drives_time_out;  /* otherwise no jump of the clock makes one count as frozen */
	uint64_t disk_writes;  /* optional */
	struct test_bucket *bucket; /* reached through a proxy of the rig's own */
	const char *folder;         /* or else a file:// remote */
	const char *memory_parent;  /* optional: --memory-dir */
	const char *class;
	const char *const *sets;
	bool read_only;
	enum disk_io disk_io;
	int64_t refresh;
	unsigned download_workers;
	struct default_attributes defaults;
	const char *cluster;  /* optional: its URL */
	bool serves_nobody;   /* as without --peer-listen */
	int64_t peer_timeout; /* default WAIT_MAX, which no loaded machine runs into */
};

struct rig {
	struct rig_config config; /* may be changed between starts */
	struct engine *engine;    /* NULL while stopped */
	struct shared_log *journal;
	struct remote *remote;
	struct cluster *cluster;
	struct peers *peers;
	int peer_port;
	struct test_bucket *bucket;
	struct proxy *proxy;
	struct drive *drive, *extra_drives[MAX_EXTRA_DISKS];
	const char *extra_dirs[MAX_EXTRA_DISKS];
	uint64_t random; /* decides what a power loss keeps; from test_seed() unless it is set */
	const char *disk_dir, *memory_dir;
	struct problem problem; /* of the latest start */
	struct rig *next;
};

#define MULTIPART_THRESHOLD (10 * MIB)
/* By this long after a close, the upload has begun by itself. */
#define UPLOAD_DELAY_PASSED (1500 * MILLISECOND)

extern const struct caller as_root;
/* A caller who is root, and gives up once `limit` has passed. */
const struct caller *within(int64_t limit);

/* Leaves the process so few descriptors that a later engine holds few of its memory files open. */
void limit_descriptors(void);

/* Returns once the engine has listed its remote. */
#define start_engine(...) rig_start(rig_create(&(struct rig_config){__VA_ARGS__}))
struct rig *rig_create(const struct rig_config *config);
struct rig *rig_start(struct rig *rig);
/* Does not wait for the listing. */
MUST_CHECK int rig_try_start(struct rig *rig);
/* Each of these checks the invariants first. */
void rig_stop(struct rig *rig);
/* The engine writes nothing more to its disk folder, as after kill -9. */
void rig_kill(struct rig *rig);
/* Kills the engine, and starts another from its journal, with these files open again. */
void rig_crash_and_resume(struct rig *rig, struct resumption resumption);
/* Its second half. It closes the journal and the disk folder's lock, which are copies. */
void rig_resume(struct rig *rig, int journal, struct resumption resumption);
/* Like rig_kill(), but also empties the memory tier, and keeps, loses or tears each unsynced change
 * to the disk. */
void rig_cut_power(struct rig *rig);
void rig_check(struct rig *rig);
void rig_finish_all(void);

MUST_CHECK int rig_stat(struct rig *rig, const char *path, struct stat *out);
bool rig_has(struct rig *rig, const char *path);
uint64_t rig_ino(struct rig *rig, const char *path);
/* The names in a directory, with a space between them. */
const char *rig_names(struct rig *rig, const char *path);
MUST_CHECK int rig_mkdir(struct rig *rig, const char *path);
MUST_CHECK int rig_symlink(struct rig *rig, const char *target, const char *path);
MUST_CHECK int rig_unlink(struct rig *rig, const char *path);
MUST_CHECK int rig_rmdir(struct rig *rig, const char *path);
MUST_CHECK int rig_rename(struct rig *rig, const char *from, const char *to, unsigned flags);
MUST_CHECK int rig_truncate(struct rig *rig, const char *path, uint64_t size);

/* flags: an access mode, O_CREAT and O_TRUNC. */
MUST_CHECK int rig_open(struct rig *rig, const char *path, int flags, struct handle **out);
struct handle *rig_opened(struct rig *rig, const char *path, int flags);
/* Flushes and closes, as close() does. */
MUST_CHECK int rig_close(struct handle *handle);
MUST_CHECK int rig_read(struct handle *handle, uint64_t offset, void *out, size_t length,
                        size_t *got);
/* These write and verify seeded data, like the functions of sample.h. */
MUST_CHECK int rig_write_at(struct handle *handle, uint64_t seed, uint64_t offset, uint64_t length);
MUST_CHECK int rig_verify_at(struct handle *handle, uint64_t seed, uint64_t offset,
                             uint64_t length);
MUST_CHECK int rig_put(struct rig *rig, const char *path, uint64_t seed, uint64_t size);
MUST_CHECK int rig_verify(struct rig *rig, const char *path, uint64_t seed, uint64_t size);
/* The files PREFIX0, PREFIX1 and so on, each with its number as its seed. */
void rig_put_many(struct rig *rig, const char *prefix, unsigned count, uint64_t size);
void rig_verify_many(struct rig *rig, const char *prefix, unsigned count, uint64_t size);
/* The same with the clock stopped, so that no slow download makes a `cache` file a miss. */
void rig_download_many(struct rig *rig, const char *prefix, unsigned count, uint64_t size);
bool reads_as_zeros(struct handle *handle, uint64_t offset, size_t length);

void rig_fsync(struct rig *rig, const char *path);
void rig_sync(struct rig *rig);
void rig_refresh(struct rig *rig);
void rig_evict(struct rig *rig, const char *path, enum tier to);
void rig_set(struct rig *rig, const char *path, const char *assignments);
struct placement rig_locate(struct rig *rig, const char *path);
struct engine_status rig_status(struct rig *rig);
#define counter_of(rig, name) (rig_status(rig).counters.name)
#define gauge_of(rig, name) (rig_status(rig).gauges.name)
/* The disk files and slabs of --disk-dir, as a NULL-ended array. */
const char **rig_disk_copies(struct rig *rig);

/* A report that gathers its findings as lines of "path: what". */
struct findings {
	struct report report;
	const char *text;
};

struct findings *findings_create(void);

/* The part of a request's target that names this key. */
#define KEY(name) "/" TEST_PREFIX "/" name
/* Requests with one of these methods, other than for the feed and the settings. */
size_t rig_requests(struct rig *rig, const char *methods);

/* A call that runs on a thread of its own while the test goes on. */
struct background;
struct background *background_start(int (*call)(struct rig *rig), struct rig *rig);
struct background *background_start_with(int (*call)(void *context), void *context);
bool background_done(struct background *background);
int background_result(struct background *background);
