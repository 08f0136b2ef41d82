/* Modes, owners and mtimes, between nodes that share a remote. */
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "tests/engine/rig.h"

#define ALL_THREE (CHANGE_MODE | CHANGE_UID | CHANGE_GID | CHANGE_MTIME)
#define LONG_AGO 1600000000

static const struct caller stranger = {.uid = 1001, .gid = 1001};

static void change(struct rig *rig, const char *path, unsigned changes, mode_t mode)
{
	const struct stat wanted = {
	        .st_mode = mode, .st_uid = 1234, .st_gid = 5678, .st_mtim = {LONG_AGO, 5}};
	struct attributes changed;

	assert_ok(engine_setattr(rig->engine, &as_root, rig_ino(rig, path), &wanted, changes,
	                         &changed));
}

/* The mode and the owner, and "old" for the mtime that change() gives. */
static const char *shown(struct rig *rig, const char *path)
{
	struct stat stat;

	assert_ok(rig_stat(rig, path, &stat));
	bool old = stat.st_mtim.tv_sec == LONG_AGO && stat.st_mtim.tv_nsec == 5;

	return strf("%o %u:%u%s", stat.st_mode & ALLPERMS, stat.st_uid, stat.st_gid,
	            old ? " old" : "");
}

static bool shows(struct rig *rig, const char *path, const char *expected)
{
	return strcmp(shown(rig, path), expected) == 0;
}

static bool stranger_reads(struct rig *rig, const char *path)
{
	struct attributes found;

	return !engine_resolve(rig->engine, &stranger, ENGINE_ROOT, path, &found) &&
	       engine_permits(&stranger, &found.stat, R_OK);
}

static struct rig *another_node(const struct rig *rig)
{
	return rig_start(rig_create(&rig->config));
}

/* Writes an object as another tool would, so that no feed tells of it. */
static void put_object(struct rig *rig, const char *key, struct remote_attributes attributes)
{
	const struct remote_tags tags = {.attributes = attributes};
	struct remote_call call = {0};

	assert_ok(remote_put_bytes(rig->remote, &call, key, key, strlen(key), &tags, NULL));
}

static struct remote_attributes mode_only(mode_t mode)
{
	return (struct remote_attributes){.given = REMOTE_MODE, .mode = mode};
}

static void travel_and_change(struct rig *a)
{
	const char *const paths[] = {"d/f", "d/link", "d/set", "d"};

	assert_ok(rig_mkdir(a, "d"));
	assert_ok(rig_mkdir(a, "d/set"));
	rig_set(a, "d/set", "fsync=remote");
	assert_ok(rig_put(a, "d/f", 1, 100));
	assert_ok(rig_symlink(a, "f", "d/link"));
	for (size_t i = 0; i < COUNT_OF(paths); i++)
		change(a, paths[i], i == 1 ? ALL_THREE & ~CHANGE_MODE : ALL_THREE, 0750);
	rig_sync(a);
	struct rig *b = another_node(a);

	for (size_t i = 0; i < COUNT_OF(paths); i++)
		assert_text(shown(b, paths[i]), i == 1 ? "777 1234:5678 old" : "750 1234:5678 old");
	assert_ok(rig_verify(b, "d/f", 1, 100));
	uint64_t ino = rig_ino(b, "d/f"), sent = counter_of(a, uploaded_bytes);

	change(a, "d/f", CHANGE_MODE, 0600);
	change(a, "d/set", CHANGE_MODE, 0700);
	change(a, "d", CHANGE_MODE, 0711);
	rig_kill(a);
	rig_sync(rig_start(a));
	assert_that(sent && !counter_of(a, uploaded_bytes));
	wait_until(shows(b, "d/f", "600 1234:5678 old") && shows(b, "d", "711 1234:5678 old") &&
	           shows(b, "d/set", "700 1234:5678 old"));
	assert_equal(rig_ino(b, "d/f"), ino);
}

EngineTest(attributes, they_travel_through_a_bucket_and_change_without_the_bytes)
{
	travel_and_change(start_engine(.bucket = test_bucket_create()));
}

EngineTest(attributes, they_travel_through_a_folder_and_change_without_the_bytes)
{
	travel_and_change(start_engine(.folder = scratch_folder("remote")));
}

EngineTest(attributes, a_node_that_never_asked_carries_them_through_a_rename_and_a_write)
{
	struct rig *a = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_mkdir(a, "top"));
	assert_ok(rig_mkdir(a, "top/d"));
	assert_ok(rig_put(a, "top/d/f", 1, 100));
	assert_ok(rig_put(a, "g", 1, 100));
	change(a, "top/d/f", ALL_THREE, 0600);
	change(a, "top/d", ALL_THREE, 0700);
	change(a, "g", ALL_THREE, 0640);
	rig_sync(a);
	struct rig *b = another_node(a);

	assert_ok(rig_rename(b, "top", "moved", 0));
	assert_ok(rig_put(b, "g", 2, 100));
	rig_sync(b);
	struct rig *c = another_node(a);

	assert_text(shown(c, "moved/d"), "700 1234:5678 old");
	assert_text(shown(c, "moved/d/f"), "600 1234:5678 old");
	assert_text(shown(c, "g"), "640 1234:5678");
}

EngineTest(attributes, a_change_replaces_only_its_own_field)
{
	struct rig *a = start_engine(.folder = scratch_folder("remote"));

	assert_ok(rig_mkdir(a, "d"));
	rig_sync(a);
	struct rig *b = another_node(a);

	assert_ok(rig_put(b, "d/f", 1, 100));
	change(a, "d", CHANGE_MODE, 0700);
	rig_sync(a);
	rig_sync(b);
	assert_text(shown(another_node(a), "d"), "700 0:0");
}

EngineTest(attributes, an_unsent_mode_passes_to_a_version_that_replaced_the_object)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	test_bucket_put_sample(rig->bucket, "f", 2, 100);
	change(rig, "f", CHANGE_MODE, 0600);
	rig_sync(rig);
	assert_ok(rig_verify(rig, "f", 2, 100));
	assert_text(shown(another_node(rig), "f"), "600 0:0");
}

EngineTest(attributes, fsync_remote_waits_for_them)
{
	struct rig *rig =
	        start_engine(.bucket = test_bucket_create(), .sets = WORDS(". fsync=remote"));
	struct remote_call call = {0};
	struct remote_object object;

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	struct handle *writer = rig_opened(rig, "f", O_WRONLY);

	change(rig, "f", CHANGE_MODE, 0600);
	rig_fsync(rig, "f");
	assert_ok(remote_head(rig->remote, &call, "f", &object));
	assert_equal(object.tags.attributes.mode, S_IFREG | 0600);
	assert_ok(rig_close(writer));
}

EngineTest(attributes, a_remote_that_cannot_copy_gets_the_bytes_again)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(rig, "f", 1, 100));
	rig_sync(rig);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .header = "x-amz-copy-source", .status = 501,
	             .body = S3_ERROR("NotImplemented"));
	change(rig, "f", CHANGE_MODE, 0600);
	rig_sync(rig);
	assert_text(shown(another_node(rig), "f"), "600 0:0");
}

EngineTest(attributes, a_file_is_private_while_the_remote_does_not_say)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	put_object(rig, "refused", mode_only(S_IFREG | 0644));
	put_object(rig, "silent", mode_only(S_IFREG | 0644));
	rig_refresh(rig);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = KEY("refused"), .status = 403);
	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .target = KEY("silent"));
	assert_that(!stranger_reads(rig, "refused"));
	struct caller caller = {.uid = stranger.uid, .no_remote_wait = true, .began = clock_now()};
	struct attributes found;

	assert_error(engine_lookup(rig->engine, &caller, ENGINE_ROOT, "silent", &found),
	             EINPROGRESS);
	caller.began -= 5 * SECOND;
	assert_ok(engine_lookup(rig->engine, &caller, ENGINE_ROOT, "silent", &found));
	assert_that(found.provisional && !engine_permits(&caller, &found.stat, R_OK));
	proxy_heal(rig->proxy);
	wait_until(stranger_reads(rig, "refused") && stranger_reads(rig, "silent"));
}

EngineTest(attributes, the_bucket_makes_no_file_setuid_and_no_device)
{
	struct rig *a = start_engine(.bucket = test_bucket_create());
	struct stat stat;

	assert_ok(rig_put(a, "own", 1, 100));
	change(a, "own", CHANGE_MODE, 06755);
	put_object(a, "device", mode_only(S_IFBLK | 0666));
	rig_sync(a);
	struct rig *b = another_node(a);

	assert_text(shown(a, "own"), "6755 0:0");
	assert_text(shown(b, "own"), "755 0:0");
	assert_ok(rig_stat(b, "device", &stat));
	assert_equal(stat.st_mode, S_IFREG | 0644);
	put_object(a, "own", mode_only(S_IFREG | 06755));
	rig_refresh(a);
	assert_text(shown(a, "own"), "755 0:0");
}

EngineTest(attributes, a_new_owner_from_the_bucket_ends_setuid)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	const struct remote_tags root_owns = {.attributes.given = REMOTE_OWNER};
	struct remote_call call = {0};
	struct findings *findings = findings_create();

	assert_ok(rig_put(rig, "f", 1, 100));
	change(rig, "f", ALL_THREE, 06755);
	rig_sync(rig);
	assert_ok(remote_put_bytes(rig->remote, &call, "f", sample_bytes(1, 100), 100, &root_owns,
	                           NULL));
	assert_ok(engine_refresh(rig->engine, &as_root, rig_ino(rig, "f"), &findings->report));
	assert_text(shown(rig, "f"), "755 0:0 old");
}

EngineTest(attributes, word_of_a_chmod_does_not_make_a_file_follow_its_directory)
{
	struct rig *a = start_engine(.bucket = test_bucket_create());

	assert_ok(rig_put(a, "f", 1, 100));
	change(a, "f", CHANGE_MODE, 0644);
	rig_sync(a);
	struct rig *b = another_node(a);

	assert_ok(rig_verify(b, "f", 1, 100));
	proxy_inject(b->proxy, .kind = FAULT_REPLY, .target = KEY("f"), .status = 403);
	change(a, "f", CHANGE_MODE, 0600);
	rig_sync(a);
	wait_until(!stranger_reads(b, "f"));
	test_bucket_put_sample(a->bucket, "f", 2, 100);
	proxy_heal(b->proxy);
	rig_refresh(b);
	assert_ok(rig_verify(b, "f", 2, 100));
	assert_text(shown(b, "f"), "600 0:0");
}

EngineTest(attributes, objects_that_state_none_follow_the_options)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	test_bucket_put_text(rig->bucket, "d/bare", "x");
	put_object(rig, "d/stated", mode_only(S_IFREG | 0604));
	rig_refresh(rig);
	assert_text(shown(rig, "d/bare"), "644 0:0");
	rig_stop(rig);
	rig->config.defaults = (struct default_attributes){true, true, true, 7, 8, 027};
	rig_start(rig);
	assert_text(shown(rig, "d"), "750 7:8");
	assert_text(shown(rig, "d/bare"), "640 7:8");
	assert_text(shown(rig, "d/stated"), "604 7:8");
}

EngineTest(attributes, a_cache_file_is_as_private_as_its_directory_and_costs_no_request)
{
	struct rig *a = start_engine(.bucket = test_bucket_create(), .class = "cache");
	int marker = proxy_inject(a->proxy, .kind = FAULT_HOLD, .methods = "PUT",
	                          .header = "x-amz-meta-mode");

	assert_ok(rig_mkdir(a, "open"));
	assert_ok(rig_mkdir(a, "mine"));
	change(a, "mine", ALL_THREE, 0700);
	assert_ok(rig_put(a, "mine/f", 1, 100));
	assert_ok(rig_put(a, "open/f", 1, 100));
	wait_until(proxy_hits(a->proxy, marker) && test_bucket_has(a->bucket, "open/f"));
	assert_that(!test_bucket_has(a->bucket, "mine/f"));
	proxy_heal(a->proxy);
	rig_sync(a);
	assert_that(!test_bucket_has(a->bucket, "open/"));
	struct rig *b = another_node(a);

	wait_until(shows(b, "mine", "700 1234:5678"));
	assert_text(shown(b, "mine/f"), "600 1234:5678");
	assert_that(!stranger_reads(b, "mine/f") && stranger_reads(b, "open/f"));
	test_bucket_put_text(b->bucket, "listed/f", "x");
	rig_refresh(b);
	assert_that(stranger_reads(b, "listed/f"));
	assert_equal(proxy_count(b->proxy, "HEAD", KEY("listed")), 0);
}

EngineTest(attributes, going_through_a_directory_asks_ahead)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());

	for (unsigned i = 10; i < 30; i++)
		test_bucket_put_text(rig->bucket, strf("f%u", i), "x");
	rig_refresh(rig);
	assert_contains(rig_names(rig, ""), "f29");
	proxy_clear_log(rig->proxy);
	assert_that(rig_has(rig, "f29") && rig_has(rig, "f10"));
	assert_equal(rig_requests(rig, "HEAD"), 2);
	assert_that(rig_has(rig, "f11"));
	wait_until(proxy_count(rig->proxy, "HEAD", KEY("f19")));
	for (unsigned i = 10; i < 30; i++)
		assert_that(rig_has(rig, strf("f%u", i)));
	assert_equal(rig_requests(rig, "HEAD"), 20);
}

/* Gives the file a row such as a release that knew nothing of this would have left. */
static void make_old(struct rig *rig, const char *path, mode_t mode)
{
	uint64_t ino = rig_ino(rig, path);
	struct node *node;

	engine_lock(rig->engine);
	assert_ok(node_get(rig->engine, ino, &node));
	node->row.flags &= ~(ROW_ATTRIBUTES_CHECKED | ROW_ATTRIBUTES_ASSUMED);
	node->row.mode = S_IFREG | mode;
	node_changed(rig->engine, node, CHANGED_ROW);
	engine_unlock(rig->engine);
}

EngineTest(attributes, files_of_an_earlier_release_catch_up_and_outlast_an_outage)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	struct remote_call call = {0};

	engine_lock(rig->engine);
	const struct remote_tags tags = {.writer = stored_facts(rig->engine)->node_id};

	engine_unlock(rig->engine);
	assert_ok(remote_put_bytes(rig->remote, &call, "uploaded", "x", 1, &tags, NULL));
	put_object(rig, "indexed", mode_only(S_IFREG | 0600));
	assert_ok(rig_put(rig, "local", 1, 100));
	rig_sync(rig);
	rig_refresh(rig);
	make_old(rig, "uploaded", 0600);
	make_old(rig, "indexed", 0644);
	make_old(rig, "local", 0644);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .target = KEY("local"), .status = 403);
	assert_text(shown(rig, "indexed"), "600 0:0");
	assert_text(shown(rig, "uploaded"), "600 0:0");
	assert_that(stranger_reads(rig, "local"));
	rig_sync(rig);
	assert_text(shown(another_node(rig), "uploaded"), "600 0:0");
}
