/* What remote.h promises, checked on every kind of remote. */
#include "tests/backends/rig.h"

#include <stdlib.h>

static bool is_seaweedfs(const struct rig *rig)
{
	return rig->bucket && strcmp(rig->bucket->server, "weed") == 0;
}

static void assert_same_version(const struct remote_object *a, const struct remote_object *b)
{
	assert_text(a->etag, b->etag);
	assert_equal(a->size, b->size);
	assert_that(llabs(a->mtime - b->mtime) < WAIT_MAX);
}

static int keep_object(void *context, const char *key, const struct remote_object *object)
{
	(void)key;
	*(struct remote_object *)context = *object;
	return 0;
}

static void assert_described_alike(struct rig *rig, const char *key,
                                   const struct remote_object *stored)
{
	struct remote_object headed, listed = {0};
	struct remote_listing listing = {.prefix = key, .visit = keep_object, .context = &listed};

	call_succeeds(rig, remote_head(rig->remote, &rig->call, key, &headed));
	call_succeeds(rig, remote_list(rig->remote, &rig->call, &listing));
	assert_same_version(stored, &headed);
	assert_same_version(stored, &listed);
	assert_equal(headed.tags.checksum, stored->tags.checksum);
	assert_equal(headed.tags.writer, stored->tags.writer);
	assert_that(llabs(stored->mtime - remote_clock(rig->remote)) < WAIT_MAX);
}

TEST_EVERY_REMOTE(objects_come_back_as_they_were_stored)
{
	const uint64_t sizes[] = {0, 1, 4097, REMOTE_CHUNK, REMOTE_CHUNK + 1, PUTS_IN_PARTS};

	call_succeeds(rig, remote_probe(rig->remote, &rig->call));
	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		const char *key = strf("sizes/%zu", i);
		struct remote_object stored = put_sample(rig, key, i, sizes[i]);

		assert_that(!rig->call.in_doubt);
		assert_equal(stored.size, sizes[i]);
		assert_equal(stored.tags.checksum, ~(uint64_t)i);
		assert_described_alike(rig, key, &stored);
		assert_ok(get_sample(rig->remote, &rig->call, key, NULL, i, 0, sizes[i]));
		assert_ok(get_sample(rig->remote, &rig->call, key, stored.etag, i, 0, sizes[i]));
		if (rig->bucket)
			assert_that(test_bucket_has_sample(rig->bucket, key, i, sizes[i]));
		else
			assert_ok(sample_verify(strf("%s/%s", rig->folder, key), i, sizes[i]));
	}
}

TEST_EVERY_REMOTE(a_range_is_exact_and_of_one_version)
{
	struct remote *remote = rig->remote;
	struct remote_object first = put_sample(rig, "f", 1, MIB);

	assert_ok(get_sample(remote, &rig->call, "f", first.etag, 1, 12345, 500000));
	assert_ok(get_sample(remote, &rig->call, "f", first.etag, 1, MIB - 1, 1));
	assert_error(get_sample(remote, &rig->call, "f", first.etag, 1, MIB - 1, 2), ESTALE);
	assert_error(get_sample(remote, &rig->call, "f", first.etag, 1, MIB, 1), ESTALE);
	assert_error(get_sample(remote, &rig->call, "f", NULL, 1, 0, MIB - 1), EFBIG);
	put_sample(rig, "f", 2, MIB);
	assert_error(get_sample(remote, &rig->call, "f", first.etag, 1, 0, 10), ESTALE);
	assert_error(get_sample(remote, &rig->call, "f", first.etag, 1, 0, 0), ESTALE);
	assert_error(get_sample(remote, &rig->call, "f", "a\r\nb: c", 1, 0, 10), ESTALE);
	remove_key(rig, "f");
	/* SeaweedFS looks at If-Match first. */
	assert_error(get_sample(remote, &rig->call, "f", first.etag, 1, 0, 10),
	             is_seaweedfs(rig) ? ESTALE : ENOENT);
	assert_error(get_sample(remote, &rig->call, "f", NULL, 1, 0, 10), ENOENT);
	assert_error(try_head(rig, "f"), ENOENT);
	assert_that(!remote_failing(remote));
}

TEST_EVERY_REMOTE(names_stay_text)
{
	const char *keys[] = {" lead",     "100%",  "%41",      "<t>&amp;\"'",
	                      "a b",       "a+b",   "ctl\x01x", "model@0",
	                      "new\nline", "q?#",   "tail ",    "x&y=z",
	                      "~*()!",     "é中文", "...",      strf("%0250d", 7)};
	int results[COUNT_OF(keys)];

	if (rig->bucket && strcmp(rig->bucket->server, "moto") == 0)
		test_skip("moto refuses a key with a newline");
	for (size_t i = 0; i < COUNT_OF(keys); i++) {
		const char *key = keys[i], *copy = strf("copy/%s", key);
		struct remote_object stored = put_text(rig, key, key);

		assert_text(list_keys(rig, (struct remote_listing){.prefix = key}), key);
		call_succeeds(rig, remote_copy(rig->remote, &rig->call, key, stored.etag,
		                               stored.size, copy, NULL, NULL));
		assert_text(get_text(rig, copy), key);
		remove_key(rig, copy);
	}
	put_text(rig, "tail", "stays");
	call_succeeds(rig, remote_remove(rig->remote, &rig->call, keys, COUNT_OF(keys), results));
	assert_text(list_keys(rig, (struct remote_listing){0}), "tail");
}

TEST_EVERY_REMOTE(what_cannot_be_a_key_is_refused_without_a_request)
{
	const char *too_long = strf("%0*d", (int)remote_key_room(rig->remote) + 1, 0);
	const char *keys[] = {"", "/a", "a//b", "../a", "a/../../b", "a/.", "\xff", too_long};

	for (size_t i = 0; i < COUNT_OF(keys); i++) {
		int result;

		assert_error(try_put_text(rig, keys[i], "x"), EINVAL);
		assert_error(try_head(rig, keys[i]), EINVAL);
		assert_error(remote_remove(rig->remote, &rig->call, &keys[i], 1, &result), EINVAL);
		assert_error(result, EINVAL);
	}
	assert_error(try_put_text(rig, "marker/", "x"), EINVAL);
	for (size_t kind = 0; kind < REMOTE_KIND_COUNT; kind++)
		assert_equal(stats_of(rig).kinds[kind].requests, 0);
}

TEST_EVERY_REMOTE(listings_by_prefix_depth_and_page)
{
	const char *keys[] = {"a-b", "a/1", "a/2", "a/deep/er/3", "ab", "b", "empty/"};
	const char *all = "a-b a/1 a/2 a/deep/er/3 ab b empty/";

	assert_text(list_keys(rig, (struct remote_listing){0}), "");
	for (size_t i = 0; i < COUNT_OF(keys); i++)
		put_text(rig, keys[i], "");
	assert_text(list_keys(rig, (struct remote_listing){0}), all);
	assert_text(list_keys(rig, (struct remote_listing){.max_keys = 2}), all);
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "a/"}), "a/1 a/2 a/deep/er/3");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "a/de"}), "a/deep/er/3");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "none/"}), "");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "b/"}), "");
	assert_text(list_keys(rig, (struct remote_listing){.shallow = true, .max_keys = 2}),
	            "a-b a/* ab b empty/*");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "a/", .shallow = true}),
	            "a/1 a/2 a/deep/*");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "empty/", .shallow = true}),
	            "empty/");
	assert_text(list_keys(rig, (struct remote_listing){.prefix = "a/", .start_after = "a/1"}),
	            "a/2 a/deep/er/3");
	assert_error(try_list(rig), ENOTEMPTY);
}

TEST_EVERY_REMOTE(only_a_marker_keeps_an_empty_directory)
{
	struct remote_object marker = put_text(rig, "kept/", ""), headed;

	put_text(rig, "kept/file", "x");
	put_text(rig, "implied/deep/file", "x");
	remove_key(rig, "kept/file");
	remove_key(rig, "implied/deep/file");
	assert_text(list_keys(rig, (struct remote_listing){0}), "kept/");
	call_succeeds(rig, remote_head(rig->remote, &rig->call, "kept/", &headed));
	assert_same_version(&marker, &headed);
	assert_text(get_text(rig, "kept/"), "");
	put_text(rig, "kept/file", "x");
	remove_key(rig, "kept/");
	assert_text(list_keys(rig, (struct remote_listing){0}), "kept/file");
}

TEST_EVERY_REMOTE(a_copy_is_of_one_version_and_keeps_its_tags)
{
	const uint64_t sizes[] = {0, 1000, PUTS_IN_PARTS};
	struct journal *journal = journal_new();
	struct remote_object original, copy;

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		original = put_sample(rig, "from", i, sizes[i]);
		call_succeeds(rig, remote_copy(rig->remote, &rig->call, "from", original.etag,
		                               sizes[i], "d/to", &journal->hooks, &copy));
		assert_equal(copy.tags.checksum, original.tags.checksum);
		assert_described_alike(rig, "d/to", &copy);
		assert_ok(get_sample(rig->remote, &rig->call, "d/to", copy.etag, i, 0, sizes[i]));
	}
	assert_that(journal->began && journal->ended == journal->began);
	put_text(rig, "from", "newer");
	assert_error(
	        remote_copy(rig->remote, &rig->call, "from", original.etag, 5, "x", NULL, NULL),
	        ESTALE);
	assert_error(remote_copy(rig->remote, &rig->call, "no", original.etag, 5, "x", NULL, NULL),
	             ENOENT);
	assert_error(try_head(rig, "x"), ENOENT);
}

TEST_EVERY_REMOTE(a_full_batch_of_deletions_counts_absent_keys_as_done)
{
	const char **keys = test_alloc(REMOTE_REMOVE_MAX * sizeof(*keys));
	int results[REMOTE_REMOVE_MAX];

	for (size_t i = 0; i < REMOTE_REMOVE_MAX; i++) {
		keys[i] = strf("d/%zu", i);
		if (i % 200 == 199)
			put_text(rig, keys[i], "x");
	}
	call_succeeds(rig,
	              remote_remove(rig->remote, &rig->call, keys, REMOTE_REMOVE_MAX, results));
	for (size_t i = 0; i < REMOTE_REMOVE_MAX; i++)
		assert_ok(results[i]);
	assert_equal(stats_of(rig).kinds[REMOTE_KIND_delete].requests, 1);
	assert_text(list_keys(rig, (struct remote_listing){0}), "");
}

static int fail_in_second_part(void *context, uint64_t offset, void *buffer, size_t length)
{
	(void)context;
	memset(buffer, 0, length);
	return offset > PART ? -EAGAIN : 0;
}

TEST_EVERY_REMOTE(a_source_that_fails_leaves_the_old_version_and_no_litter)
{
	struct remote_source source = {.size = PUTS_IN_PARTS, .read = fail_in_second_part};
	struct journal *journal = journal_new();

	put_text(rig, "f", "old");
	for (int i = 0; i < 3; i++)
		assert_error(
		        remote_put(rig->remote, &rig->call, "f", &source, &journal->hooks, NULL),
		        EAGAIN);
	assert_that(!remote_failing(rig->remote), "the fault was not the remote's");
	assert_that(!rig->call.in_doubt);
	assert_equal(journal->ended, 3);
	assert_text(journal->key, "f");
	call_succeeds(rig, remote_abort(rig->remote, &rig->call, "f", journal->id));
	call_succeeds(rig, remote_abort(rig->remote, &rig->call, "f", ""));
	assert_text(get_text(rig, "f"), "old");
	if (rig->bucket)
		assert_equal(test_bucket_unfinished_uploads(rig->bucket), 0);
	else
		assert_text(folder_names(rig->folder), "f");
}

TEST_EVERY_REMOTE(read_only_changes_nothing)
{
	struct remote_object stored = put_text(rig, "f", "text");
	const char *key = "f";
	int result;

	rig->config.read_only = true;
	rig = rig_open(rig->config);
	assert_error(try_put_text(rig, "f", "other"), EROFS);
	assert_error(remote_remove(rig->remote, &rig->call, &key, 1, &result), EROFS);
	assert_error(result, EROFS);
	assert_error(remote_copy(rig->remote, &rig->call, "f", stored.etag, 4, "g", NULL, NULL),
	             EROFS);
	assert_error(remote_abort(rig->remote, &rig->call, "f", "id"), EROFS);
	assert_text(get_text(rig, "f"), "text");
}

TEST_EVERY_REMOTE(requests_and_bytes_are_counted_by_kind)
{
	put_text(rig, "f", "12345");
	get_text(rig, "f");
	assert_error(try_head(rig, "absent"), ENOENT);
	struct remote_stats stats = stats_of(rig);

	assert_equal(stats.kinds[REMOTE_KIND_put].requests, 1);
	assert_equal(stats.kinds[REMOTE_KIND_put].bytes_sent, 5);
	assert_equal(stats.kinds[REMOTE_KIND_get].bytes_received, 5);
	assert_equal(stats.kinds[REMOTE_KIND_head].requests, 1);
	assert_equal(stats.kinds[REMOTE_KIND_head].failures, 0);
	assert_equal(stats.kinds[REMOTE_KIND_list].requests, 0);
}

TEST_EVERY_REMOTE(a_missing_bucket_is_not_a_missing_key)
{
	bool writes_create_it = is_seaweedfs(rig);

	rig->config.url =
	        rig->bucket ? "s3://no-such-bucket/kv" : strf("file://%s/no", rig->folder);
	rig = rig_open(rig->config);
	assert_error(try_head(rig, "f"), ENXIO);
	assert_error(get_sample(rig->remote, &rig->call, "f", NULL, 0, 0, 1), ENXIO);
	if (!writes_create_it)
		assert_error(try_put_text(rig, "f", "x"), ENXIO);
	assert_error(try_list(rig), ENXIO);
	assert_error(remote_probe(rig->remote, &rig->call), ENXIO);
	assert_contains(rig->call.problem.text, "there is no ");
	assert_contains(rig->call.problem.text, "--remote");
	assert_that(remote_failing(rig->remote));
}

TEST_EVERY_REMOTE(many_threads_share_one_remote)
{
	struct background_put *puts[12];

	for (size_t i = 0; i < COUNT_OF(puts); i++)
		puts[i] = put_in_background(rig, strf("d/e/%zu", i), 300 * KIB);
	for (size_t i = 0; i < COUNT_OF(puts); i++) {
		assert_ok(await_put(puts[i]));
		assert_ok(get_sample(rig->remote, &rig->call, puts[i]->key, NULL, 1, 0, 300 * KIB));
	}
	remote_close(rig->remote);
}
