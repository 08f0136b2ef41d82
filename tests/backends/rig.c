#include "tests/backends/rig.h"

#include "backends/open.h"
#include "util/log.h"

#include <stdlib.h>

#define LISTED_MAX 8192

__attribute__((constructor)) static void configure(void)
{
	tests_mostly_wait();
}

void keep_log_aside(void)
{
	const char *path = scratch_path("log");

	if (path_exists(path))
		return;
	assert_ok(log_to_file(path));
	show_on_failure(path);
}

struct rig *rig_open(struct remote_config config)
{
	struct rig *rig = test_alloc(sizeof(*rig));

	keep_log_aside();
	config.part_size = config.part_size ? config.part_size : PART;
	config.multipart_threshold = config.multipart_threshold ? config.multipart_threshold : PART;
	rig->config = config;
	call_succeeds(rig, remote_open(&config, &rig->remote, &rig->call.problem));
	return rig;
}

struct rig *rig_on_bucket(struct test_bucket *bucket)
{
	struct rig *rig =
	        rig_open((struct remote_config){.url = bucket->url, .endpoint = bucket->endpoint});

	rig->bucket = bucket;
	return rig;
}

struct rig *rig_behind_proxy(struct test_bucket *bucket)
{
	struct proxy *proxy = proxy_start(bucket ? bucket->port : 0);
	struct rig *rig = rig_open((struct remote_config){
	        .url = bucket ? bucket->url : "s3://bucket/kv", .endpoint = proxy_endpoint(proxy)});

	rig->bucket = bucket;
	rig->proxy = proxy;
	return rig;
}

struct rig *rig_on_mock(void)
{
	return rig_behind_proxy(NULL);
}

struct rig *rig_on_folder(void)
{
	const char *folder = scratch_folder("remote");
	struct rig *rig = rig_open((struct remote_config){.url = strf("file://%s", folder)});

	rig->folder = folder;
	return rig;
}

void call_succeeds(const struct rig *rig, int err)
{
	assert_that(err == 0, "%s: %s", strerror(-err), rig->call.problem.text);
}

int try_put_text(struct rig *rig, const char *key, const char *text)
{
	return remote_put_bytes(rig->remote, &rig->call, key, text, strlen(text), NULL, NULL);
}

struct remote_object put_text(struct rig *rig, const char *key, const char *text)
{
	struct remote_object object;

	call_succeeds(rig, remote_put_bytes(rig->remote, &rig->call, key, text, strlen(text), NULL,
	                                    &object));
	return object;
}

static int read_sample(void *context, uint64_t offset, void *buffer, size_t length)
{
	if (offset % REMOTE_CHUNK || length > REMOTE_CHUNK || (uintptr_t)buffer % 4096)
		return -EFAULT;
	memset((char *)buffer + length, 0, round_up(length, 4096) - length);
	sample_fill(*(const uint64_t *)context, offset, buffer, length);
	return 0;
}

struct remote_source sample_source(const uint64_t *seed, uint64_t size)
{
	return (struct remote_source){.size = size,
	                              .tags = {.checksum = ~*seed, .writer = 0x77},
	                              .read = read_sample,
	                              .context = (void *)seed};
}

struct remote_object put_sample(struct rig *rig, const char *key, uint64_t seed, uint64_t size)
{
	struct remote_source source = sample_source(&seed, size);
	struct remote_object object;

	call_succeeds(rig, remote_put(rig->remote, &rig->call, key, &source, NULL, &object));
	return object;
}

const char *get_text(struct rig *rig, const char *key)
{
	char *data;

	call_succeeds(rig, remote_get_bytes(rig->remote, &rig->call, key, MIB, &data, NULL));
	const char *text = strf("%s", data);

	free(data);
	return text;
}

struct expectation {
	uint64_t seed, next;
};

static int check_sample(void *context, uint64_t offset, const void *data, size_t length)
{
	struct expectation *expected = context;

	if (offset != expected->next || !sample_matches(expected->seed, offset, data, length))
		return -EILSEQ;
	expected->next += length;
	return 0;
}

int get_sample(struct remote *remote, struct remote_call *call, const char *key, const char *etag,
               uint64_t seed, uint64_t offset, uint64_t length)
{
	struct expectation expected = {seed, offset};
	struct remote_sink sink = {check_sample, &expected};
	int err = remote_get(remote, call, key, etag, offset, length, &sink, NULL);

	return !err && expected.next != offset + length ? -EILSEQ : err;
}

void remove_key(struct rig *rig, const char *key)
{
	int result;

	call_succeeds(rig, remote_remove(rig->remote, &rig->call, &key, 1, &result));
}

int try_head(struct rig *rig, const char *key)
{
	return remote_head(rig->remote, &rig->call, key, NULL);
}

struct names {
	const char *all[LISTED_MAX];
	size_t count, bytes;
};

static int collect(void *context, const char *key, const struct remote_object *object)
{
	struct names *names = context;

	if (names->count == LISTED_MAX)
		return -E2BIG;
	names->all[names->count++] = strf("%s%s", key, object ? "" : "*");
	names->bytes += strlen(key) + 2;
	return 0;
}

static int by_text(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

const char *list_keys(struct rig *rig, struct remote_listing listing)
{
	struct names *names = test_alloc(sizeof(*names));

	listing.visit = collect;
	listing.context = names;
	do {
		size_t before = names->count;

		call_succeeds(rig, remote_list(rig->remote, &rig->call, &listing));
		assert_that(!listing.max_keys || names->count - before <= listing.max_keys);
	} while (listing.token);
	qsort(names->all, names->count, sizeof(names->all[0]), by_text);
	char *text = test_alloc(names->bytes + 1), *end = text;

	for (size_t i = 0; i < names->count; i++)
		end = stpcpy(stpcpy(end, i ? " " : ""), names->all[i]);
	return text;
}

static int refuse_key(void *context, const char *key, const struct remote_object *object)
{
	(void)context;
	(void)key;
	(void)object;
	return -ENOTEMPTY;
}

int try_list(struct rig *rig)
{
	struct remote_listing listing = {.prefix = "", .visit = refuse_key};
	int err = remote_list(rig->remote, &rig->call, &listing);

	free(listing.token);
	return err;
}

void set_variable(const char *name, const char *value)
{
	assert_sys(value ? setenv(name, value, 1) : unsetenv(name));
}

struct remote_stats stats_of(struct rig *rig)
{
	struct remote_stats stats;

	remote_stats(rig->remote, &stats);
	return stats;
}

void limit_calls(struct rig *rig, int64_t time)
{
	struct cancel *cancel = test_alloc(sizeof(*cancel));

	cancel->deadline = time ? clock_now() + time : 0;
	rig->call.cancel = cancel;
}

static int note_began(void *context, const char *key, const char *upload_id)
{
	struct journal *journal = context;

	journal->began++;
	journal->key = strf("%s", key);
	journal->id = strf("%s", upload_id);
	return 0;
}

static void note_ended(void *context, const char *upload_id)
{
	struct journal *journal = context;

	journal->ended += strcmp(upload_id, journal->id) == 0;
}

struct journal *journal_new(void)
{
	struct journal *journal = test_alloc(sizeof(*journal));

	journal->hooks = (struct remote_journal){
	        .began = note_began, .ended = note_ended, .context = journal};
	return journal;
}

static bool is_cancelled(void *context)
{
	return ((struct background_put *)context)->cancelled;
}

static void *run_put(void *context)
{
	struct background_put *put = context;
	struct remote_source source = sample_source(&put->seed, put->size);
	const struct cancel cancel = {.gone = is_cancelled, .context = put};

	put->call.cancel = &cancel;
	put->err =
	        remote_put(put->remote, &put->call, put->key, &source, &put->journal->hooks, NULL);
	put->call.cancel = NULL;
	put->done = true;
	return NULL;
}

struct background_put *put_in_background(struct rig *rig, const char *key, uint64_t size)
{
	struct background_put *put = test_alloc(sizeof(*put));

	*put = (struct background_put){.remote = rig->remote,
	                               .key = key,
	                               .seed = 1,
	                               .size = size,
	                               .journal = journal_new()};
	assert_equal(pthread_create(&put->thread, NULL, run_put, put), 0);
	return put;
}

int await_put(struct background_put *put)
{
	assert_equal(pthread_join(put->thread, NULL), 0);
	return put->err;
}
