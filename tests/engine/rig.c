#include "tests/engine/rig.h"

#include "backends/open.h"
#include "tests/support/janitor.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>
#include <sys/resource.h>

#define CHUNK MIB

const struct caller as_root = {.thread = 1};

static struct rig *rigs;

__attribute__((constructor)) static void configure(void)
{
	tests_mostly_wait();
}

const struct caller *within(int64_t limit)
{
	struct caller *caller = test_alloc(sizeof(*caller));

	caller->cancel.deadline = clock_now() + limit;
	return caller;
}

void limit_descriptors(void)
{
	struct rlimit descriptors;

	assert_sys(getrlimit(RLIMIT_NOFILE, &descriptors));
	descriptors.rlim_cur = 128;
	assert_sys(setrlimit(RLIMIT_NOFILE, &descriptors));
}

struct rig *rig_create(const struct rig_config *config)
{
	static unsigned count;
	struct rig *rig = test_alloc(sizeof(*rig));

	if (count == 0) {
		assert_ok(log_to_file(scratch_path("engine.log")));
		show_on_failure(scratch_path("engine.log"));
	}
	rig->config = *config;
	rig->config.sets = words_kept(config->sets);
	rig->disk_dir = scratch_path(strf("disk%u", count++));
	rig->drive = drive_create(rig->disk_dir);
	for (size_t i = 0; i < MAX_EXTRA_DISKS; i++) {
		rig->extra_dirs[i] = strf("%s%c", rig->disk_dir, (int)('a' + i));
		rig->extra_drives[i] = drive_create(rig->extra_dirs[i]);
	}
	rig->bucket = config->bucket;
	if (rig->bucket)
		rig->proxy = proxy_start(rig->bucket->port);
	rig->next = rigs;
	rigs = rig;
	return rig;
}

static void open_remote(struct rig *rig)
{
	const struct rig_config *config = &rig->config;
	struct remote_config remote = {
	        .url = rig->bucket ? rig->bucket->url : strf("file://%s", config->folder),
	        .endpoint = rig->bucket ? proxy_endpoint(rig->proxy) : NULL,
	        .read_only = config->read_only,
	        .upload_workers = 8,
	        .part_size = 6 * MIB,
	        .multipart_threshold = MULTIPART_THRESHOLD,
	};

	assert_that(remote_open(&remote, &rig->remote, &rig->problem) == 0, "%s",
	            rig->problem.text);
}

static int64_t peer_timeout(const struct rig *rig)
{
	return rig->config.peer_timeout ? rig->config.peer_timeout : WAIT_MAX;
}

static void open_cluster(struct rig *rig)
{
	const struct cluster_config cluster = {
	        .url = rig->config.cluster, .name = rig->disk_dir, .timeout = WAIT_MAX};
	int err = -EADDRINUSE;

	assert_that(!cluster_open(&cluster, &rig->cluster, &rig->problem), "%s", rig->problem.text);
	/* Another test may take a free port first. */
	for (int tries = 0; err == -EADDRINUSE && tries < 8; tries++) {
		rig->peer_port = free_port();
		const struct peer_config peers = {
		        .cluster = rig->cluster,
		        .listen = rig->config.serves_nobody ? NULL
		                                            : strf("127.0.0.1:%d", rig->peer_port),
		        .inherited = -1,
		        .timeout = peer_timeout(rig)};

		err = peer_open(&peers, &rig->peers, &rig->problem);
	}
	assert_that(!err, "%s", rig->problem.text);
}

static void forget_engine(struct rig *rig)
{
	peer_close(rig->peers);
	cluster_close(rig->cluster);
	rig->peers = NULL;
	rig->cluster = NULL;
	if (rig->remote)
		remote_close(rig->remote);
	shared_log_close(rig->journal);
	rig->journal = NULL;
	rig->remote = NULL;
	rig->engine = NULL;
}

static int start(struct rig *rig, int journal, const struct resumption *resumption)
{
	const struct rig_config *given = &rig->config;
	struct extra_disk extra_disks[MAX_EXTRA_DISKS];

	assert_ok(shared_log_open("journal", journal, &rig->journal));
	if (rig->bucket || given->folder)
		open_remote(rig);
	if (given->cluster)
		open_cluster(rig);
	struct engine_config config = {
	        .disk_dir = rig->disk_dir,
	        .memory_dir = given->memory_parent,
	        .memory = given->memory ? given->memory : 32 * MIB,
	        .disk_size = given->disk ? given->disk : 128 * MIB,
	        .extra_disks = extra_disks,
	        .extra_disk_count = given->extra_disks,
	        .bounds_disk_writes = given->disk_writes,
	        .disk_writes = given->disk_writes,
	        .drive_timeout = given->drives_time_out ? 0 : INT64_MAX / 64,
	        .disk_io = given->disk_io,
	        .remote = rig->remote,
	        .read_only = given->read_only,
	        .download_workers = rig->config.download_workers,
	        .refresh = given->refresh,
	        .root_class = given->class,
	        .sets = given->sets,
	        .root_mode = 0755,
	        .defaults = given->defaults,
	        .cluster = rig->cluster,
	        .peers = rig->peers,
	        .peer_timeout = peer_timeout(rig),
	        .journal = rig->journal,
	        .resumption = resumption,
	};

	for (size_t i = 0; i < given->extra_disks; i++)
		extra_disks[i] = (struct extra_disk){.dir = rig->extra_dirs[i],
		                                     .size = config.disk_size,
		                                     .drain = given->drained >> i & 1};
	while (given->sets && given->sets[config.set_count])
		config.set_count++;
	int err = engine_start(&config, &rig->engine, &rig->problem);

	if (err) {
		forget_engine(rig);
		return err;
	}
	rig->memory_dir = strf("%s", rig_status(rig).memory_dir);
	assert_contains(rig->memory_dir, "tierfs");
	if (!text_starts_with(rig->memory_dir, scratch_root()))
		janitor_add_folder(test_janitor(), rig->memory_dir);
	rig_check(rig);
	return 0;
}

int rig_try_start(struct rig *rig)
{
	return start(rig, -1, NULL);
}

struct rig *rig_start(struct rig *rig)
{
	assert_that(rig_try_start(rig) == 0, "%s", rig->problem.text);
	if (rig->remote)
		wait_until(gauge_of(rig, indexed));
	return rig;
}

void rig_check(struct rig *rig)
{
	struct problem problem;

	assert_that(engine_check_invariants(rig->engine, &problem) == 0, "%s", problem.text);
}

void rig_stop(struct rig *rig)
{
	rig_check(rig);
	assert_ok(engine_stop(rig->engine, 0));
	forget_engine(rig);
}

static void set_offline(struct rig *rig, bool offline)
{
	drive_set_offline(rig->drive, offline);
	for (size_t i = 0; i < MAX_EXTRA_DISKS; i++)
		drive_set_offline(rig->extra_drives[i], offline);
}

void rig_kill(struct rig *rig)
{
	rig_check(rig);
	/* Otherwise closing the catalog would checkpoint and sync it. */
	set_offline(rig, true);
	engine_abandon(rig->engine);
	set_offline(rig, false);
	forget_engine(rig);
}

void rig_resume(struct rig *rig, int journal, struct resumption resumption)
{
	assert_that(journal >= 0 && resumption.disk_lock >= 0);
	assert_that(start(rig, journal, &resumption) == 0, "%s", rig->problem.text);
	assert_sys(close(journal));
	assert_sys(close(resumption.disk_lock));
}

void rig_crash_and_resume(struct rig *rig, struct resumption resumption)
{
	int journal = dup(shared_log_fd(rig->journal));

	resumption.disk_lock = dup(engine_disk_lock(rig->engine));
	rig_kill(rig);
	rig_resume(rig, journal, resumption);
}

void rig_cut_power(struct rig *rig)
{
	rig_kill(rig);
	remove_tree(rig->memory_dir);
	if (!rig->random)
		rig->random = test_seed();
	drive_lose_power(rig->drive, random_next(&rig->random));
	for (size_t i = 0; i < rig->config.extra_disks; i++)
		drive_lose_power(rig->extra_drives[i], random_next(&rig->random));
}

void rig_finish_all(void)
{
	fake_clock_resume();
	for (struct rig *rig = rigs; rig; rig = rig->next) {
		if (rig->proxy)
			proxy_heal(rig->proxy);
		if (rig->engine)
			rig_stop(rig);
	}
}

int rig_stat(struct rig *rig, const char *path, struct stat *out)
{
	struct attributes found = {0};
	int err = engine_resolve(rig->engine, &as_root, ENGINE_ROOT, path, &found);

	*out = found.stat;
	return err;
}

bool rig_has(struct rig *rig, const char *path)
{
	struct stat status;
	int err = rig_stat(rig, path, &status);

	assert_that(!err || err == -ENOENT || err == -ENOTDIR, "%s: %s", path, strerror(-err));
	return !err;
}

uint64_t rig_ino(struct rig *rig, const char *path)
{
	struct stat status;
	int err = rig_stat(rig, path, &status);

	assert_that(!err, "%s: %s", path, strerror(-err));
	return status.st_ino;
}

const char *rig_names(struct rig *rig, const char *path)
{
	struct dir_entry entries[16];
	const char *names = "", *after = "";
	uint64_t dir = rig_ino(rig, path);

	for (size_t count = COUNT_OF(entries); count == COUNT_OF(entries);) {
		assert_ok(engine_readdir(rig->engine, &as_root, dir, after, entries, &count));
		for (size_t i = 0; i < count; i++) {
			after = strf("%s", entries[i].name);
			names = names[0] ? strf("%s %s", names, after) : after;
		}
	}
	return names;
}

struct place {
	uint64_t parent;
	const char *name;
};

static int find_place(struct rig *rig, const char *path, struct place *out)
{
	const char *slash = strrchr(path, '/');
	char folder[PATH_MAX];
	struct stat status;

	text_format(folder, sizeof(folder), "%.*s", slash ? (int)(slash - path) : 0, path);
	int err = rig_stat(rig, folder, &status);

	*out = (struct place){status.st_ino, slash ? slash + 1 : path};
	return err;
}

static int make(struct rig *rig, const char *path, const struct new_node *what)
{
	struct attributes made;
	struct place at;
	int err = find_place(rig, path, &at);

	return err ? err : engine_make(rig->engine, &as_root, at.parent, at.name, what, &made);
}

int rig_mkdir(struct rig *rig, const char *path)
{
	return make(rig, path, &(struct new_node){.mode = S_IFDIR | 0755});
}

int rig_symlink(struct rig *rig, const char *target, const char *path)
{
	return make(rig, path, &(struct new_node){.mode = S_IFLNK | 0777, .target = target});
}

int rig_unlink(struct rig *rig, const char *path)
{
	struct place at;
	int err = find_place(rig, path, &at);

	return err ? err : engine_unlink(rig->engine, &as_root, at.parent, at.name);
}

int rig_rmdir(struct rig *rig, const char *path)
{
	struct place at;
	int err = find_place(rig, path, &at);

	return err ? err : engine_rmdir(rig->engine, &as_root, at.parent, at.name);
}

int rig_rename(struct rig *rig, const char *from, const char *to, unsigned flags)
{
	struct place old, new;
	int err = find_place(rig, from, &old);

	if (!err)
		err = find_place(rig, to, &new);
	return err ? err
	           : engine_rename(rig->engine, &as_root, old.parent, old.name, new.parent,
	                           new.name, flags);
}

int rig_truncate(struct rig *rig, const char *path, uint64_t size)
{
	struct attributes changed;
	struct stat status;
	int err = rig_stat(rig, path, &status);

	status.st_size = (off_t)size;
	return err ? err
	           : engine_setattr(rig->engine, &as_root, status.st_ino, &status, CHANGE_SIZE,
	                            &changed);
}

static int open_once(struct rig *rig, const struct place *at, int flags, struct handle **out)
{
	struct attributes found;
	int err = engine_lookup(rig->engine, &as_root, at->parent, at->name, &found);

	if (!err)
		return engine_open(rig->engine, &as_root, found.stat.st_ino, flags & ~O_CREAT, out);
	if (err != -ENOENT || !(flags & O_CREAT))
		return err;
	return engine_create(rig->engine, &as_root, at->parent, at->name, S_IFREG | 0644, &found,
	                     out);
}

int rig_open(struct rig *rig, const char *path, int flags, struct handle **out)
{
	struct place at;
	int err = find_place(rig, path, &at);

	if (err)
		return err;
	/* As the kernel does, look the name up again if the file went in between. */
	for (int attempt = 0; attempt < 8; attempt++) {
		err = open_once(rig, &at, flags, out);
		if (err != -ESTALE && err != -EEXIST)
			break;
	}
	return err;
}

struct handle *rig_opened(struct rig *rig, const char *path, int flags)
{
	struct handle *handle = NULL;
	int err = rig_open(rig, path, flags, &handle);

	assert_that(!err, "%s: %s", path, strerror(-err));
	return handle;
}

int rig_close(struct handle *handle)
{
	int err = engine_flush(handle, &as_root);

	engine_close(handle);
	return err;
}

struct delivery {
	char *out;
	size_t length;
};

static void deliver(void *context, const void *data, size_t length)
{
	struct delivery *delivery = context;

	if (length)
		memcpy(delivery->out, data, length);
	delivery->length = length;
}

int rig_read(struct handle *handle, uint64_t offset, void *out, size_t length, size_t *got)
{
	for (*got = 0; *got < length;) {
		struct delivery delivery = {.out = (char *)out + *got};
		size_t part = min_u64(length - *got, CHUNK);
		int err = engine_read(handle, &as_root, offset + *got, part, deliver, &delivery);

		*got += delivery.length;
		if (err || delivery.length < part)
			return err;
	}
	return 0;
}

int rig_write_at(struct handle *handle, uint64_t seed, uint64_t offset, uint64_t length)
{
	char *buffer = malloc(min_u64(length, CHUNK) + 1);
	int err = buffer ? 0 : -ENOMEM;

	for (uint64_t done = 0; !err && done < length; done += CHUNK) {
		size_t part = min_u64(length - done, CHUNK);

		sample_fill(seed, offset + done, buffer, part);
		err = engine_write(handle, &as_root, offset + done, buffer, part);
	}
	free(buffer);
	return err;
}

int rig_verify_at(struct handle *handle, uint64_t seed, uint64_t offset, uint64_t length)
{
	char *buffer = malloc(min_u64(length, CHUNK) + 1);
	int err = buffer ? 0 : -ENOMEM;

	for (uint64_t at = offset, end = offset + length; !err && at < end; at += CHUNK) {
		size_t part = min_u64(end - at, CHUNK), got;

		err = rig_read(handle, at, buffer, part, &got);
		if (!err && (got != part || !sample_matches(seed, at, buffer, part)))
			err = -EILSEQ;
	}
	free(buffer);
	return err;
}

int rig_put(struct rig *rig, const char *path, uint64_t seed, uint64_t size)
{
	struct handle *handle;
	int err = rig_open(rig, path, O_WRONLY | O_CREAT | O_TRUNC, &handle);

	if (err)
		return err;
	err = rig_write_at(handle, seed, 0, size);
	int closed = rig_close(handle);

	return err ? err : closed;
}

int rig_verify(struct rig *rig, const char *path, uint64_t seed, uint64_t size)
{
	struct handle *handle;
	size_t beyond = 0;
	char byte;
	int err = rig_open(rig, path, O_RDONLY, &handle);

	if (err)
		return err;
	err = rig_verify_at(handle, seed, 0, size);
	if (!err)
		err = rig_read(handle, size, &byte, 1, &beyond);
	engine_close(handle);
	return beyond ? -EILSEQ : err;
}

void rig_put_many(struct rig *rig, const char *prefix, unsigned count, uint64_t size)
{
	for (unsigned i = 0; i < count; i++) {
		int err = rig_put(rig, strf("%s%u", prefix, i), i, size);

		assert_that(!err, "%s%u: %s", prefix, i, strerror(-err));
	}
}

void rig_verify_many(struct rig *rig, const char *prefix, unsigned count, uint64_t size)
{
	for (unsigned i = 0; i < count; i++) {
		int err = rig_verify(rig, strf("%s%u", prefix, i), i, size);

		assert_that(!err, "%s%u: %s", prefix, i, strerror(-err));
	}
}

void rig_download_many(struct rig *rig, const char *prefix, unsigned count, uint64_t size)
{
	fake_clock_stop();
	rig_verify_many(rig, prefix, count, size);
	fake_clock_resume();
}

bool reads_as_zeros(struct handle *handle, uint64_t offset, size_t length)
{
	char *data = memset(test_alloc(length), 1, length);
	size_t got;

	assert_ok(rig_read(handle, offset, data, length, &got));
	return memcmp(data, test_alloc(length), length) == 0;
}

static void add_finding(void *context, const char *path, const char *what)
{
	struct findings *findings = context;

	findings->text = strf("%s%s: %s\n", findings->text, path, what);
}

struct findings *findings_create(void)
{
	struct findings *findings = test_alloc(sizeof(*findings));

	findings->report = (struct report){.finding = add_finding, .context = findings};
	findings->text = "";
	return findings;
}

static void expect_done(int err, const char *what, const struct findings *findings)
{
	assert_that(!err, "%s: %s: %s\n%s", what, strerror(-err), findings->report.problem.text,
	            findings->text);
}

void rig_fsync(struct rig *rig, const char *path)
{
	assert_ok(engine_fsync(rig->engine, within(WAIT_MAX), rig_ino(rig, path)));
}

void rig_sync(struct rig *rig)
{
	struct findings *found = findings_create();

	expect_done(engine_sync(rig->engine, within(2 * WAIT_MAX), ENGINE_ROOT, &found->report),
	            "sync", found);
}

void rig_refresh(struct rig *rig)
{
	struct findings *found = findings_create();

	expect_done(engine_refresh(rig->engine, within(WAIT_MAX), ENGINE_ROOT, &found->report),
	            "refresh", found);
}

void rig_evict(struct rig *rig, const char *path, enum tier to)
{
	struct findings *found = findings_create();

	expect_done(
	        engine_evict(rig->engine, within(WAIT_MAX), rig_ino(rig, path), to, &found->report),
	        "evict", found);
}

void rig_set(struct rig *rig, const char *path, const char *assignments)
{
	struct findings *found = findings_create();

	expect_done(engine_set(rig->engine, within(WAIT_MAX), rig_ino(rig, path), assignments,
	                       &found->report),
	            "set", found);
}

struct placement rig_locate(struct rig *rig, const char *path)
{
	struct findings *found = findings_create();
	/* A stat may start a prefetch, which would change the answer. */
	const struct caller observer = {.no_prefetch = true};
	struct placement placement;
	struct attributes file;

	assert_ok(engine_resolve(rig->engine, &observer, ENGINE_ROOT, path, &file));
	expect_done(
	        engine_locate(rig->engine, &as_root, file.stat.st_ino, &placement, &found->report),
	        "locate", found);
	return placement;
}

struct engine_status rig_status(struct rig *rig)
{
	struct engine_status status;

	engine_status(rig->engine, &status);
	return status;
}

const char **rig_disk_copies(struct rig *rig)
{
	return folder_files(strf("%s/data", rig->disk_dir));
}

size_t rig_requests(struct rig *rig, const char *methods)
{
	struct proxy_request request;
	size_t count = 0;

	for (size_t i = 0; proxy_logged(rig->proxy, i, &request); i++)
		count += strstr(methods, request.method) && !strstr(request.target, ".tierfs");
	return count;
}

struct background {
	int (*call)(void *context);
	void *context;
	pthread_t thread;
	int result;
	atomic_bool done;
};

static void *run_in_background(void *context)
{
	struct background *background = context;

	background->result = background->call(background->context);
	background->done = true;
	return NULL;
}

struct background *background_start_with(int (*call)(void *context), void *context)
{
	struct background *background = test_alloc(sizeof(*background));

	background->call = call;
	background->context = context;
	assert_ok(-pthread_create(&background->thread, NULL, run_in_background, background));
	return background;
}

struct rig_call {
	int (*call)(struct rig *rig);
	struct rig *rig;
};

static int call_with_rig(void *context)
{
	const struct rig_call *call = context;

	return call->call(call->rig);
}

struct background *background_start(int (*call)(struct rig *rig), struct rig *rig)
{
	struct rig_call *context = test_alloc(sizeof(*context));

	*context = (struct rig_call){call, rig};
	return background_start_with(call_with_rig, context);
}

bool background_done(struct background *background)
{
	return background->done;
}

int background_result(struct background *background)
{
	wait_until(background->done);
	assert_ok(-pthread_join(background->thread, NULL));
	return background->result;
}
