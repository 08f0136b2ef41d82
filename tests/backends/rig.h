/* A remote under test, and short ways to use it. All of it is cleaned up when the test ends. */
#pragma once

#include "backends/remote/remote.h"
#include "tests/support/support.h"

#define PART (6 * MIB)
#define PUTS_IN_PARTS (2 * PART + 12345)

struct rig {
	struct remote *remote;
	struct remote_call call;
	struct remote_config config;
	struct test_bucket *bucket; /* for S3 */
	struct proxy *proxy;        /* if it is behind one */
	const char *folder;         /* for file:// */
};

/* Sends the log to a file that is shown if the test fails. Opening a rig does this too. */
void keep_log_aside(void);

struct rig *rig_open(struct remote_config config);
struct rig *rig_on_bucket(struct test_bucket *bucket);
struct rig *rig_behind_proxy(struct test_bucket *bucket);
/* With no server: only what is injected gets an answer. */
struct rig *rig_on_mock(void);
struct rig *rig_on_folder(void);

/* One body, run on the usual server (see test_bucket_create()), on Garage and on a folder. */
#define TEST_EVERY_REMOTE(name)                                       \
	static void name(struct rig *rig);                            \
	Test(s3, name)                                                \
	{                                                             \
		name(rig_on_bucket(test_bucket_create()));            \
	}                                                             \
	Test(garage, name)                                            \
	{                                                             \
		name(rig_on_bucket(test_bucket_create_on("garage"))); \
	}                                                             \
	Test(folder, name)                                            \
	{                                                             \
		name(rig_on_folder());                                \
	}                                                             \
	static void name(struct rig *rig)

/* These fail the test, with the call's problem, unless the call succeeds. */
void call_succeeds(const struct rig *rig, int err);
struct remote_object put_text(struct rig *rig, const char *key, const char *text);
struct remote_object put_sample(struct rig *rig, const char *key, uint64_t seed, uint64_t size);
const char *get_text(struct rig *rig, const char *key);
void remove_key(struct rig *rig, const char *key);
/* All pages, sorted, with a space between the keys and a * after each common prefix. */
const char *list_keys(struct rig *rig, struct remote_listing listing);

/* A sample, that checks how it is read. `seed` has to outlive it. */
struct remote_source sample_source(const uint64_t *seed, uint64_t size);
int try_put_text(struct rig *rig, const char *key, const char *text);
/* As remote_get(), but -EILSEQ unless exactly those bytes of the sample arrive. */
int get_sample(struct remote *remote, struct remote_call *call, const char *key, const char *etag,
               uint64_t seed, uint64_t offset, uint64_t length);
int try_head(struct rig *rig, const char *key);
int try_list(struct rig *rig);

/* NULL unsets it. */
void set_variable(const char *name, const char *value);
struct remote_stats stats_of(struct rig *rig);
/* Gives the rig's calls this long from now, or for ever if 0. */
void limit_calls(struct rig *rig, int64_t time);

struct journal {
	struct remote_journal hooks;
	unsigned began, ended;
	const char *key, *id;
};

struct journal *journal_new(void);

/* An upload of a sample on a thread of its own. */
struct background_put {
	struct remote *remote;
	const char *key;
	uint64_t seed, size;
	struct journal *journal;
	_Atomic bool cancelled, done;
	struct remote_call call;
	int err;
	pthread_t thread;
};

struct background_put *put_in_background(struct rig *rig, const char *key, uint64_t size);
int await_put(struct background_put *put);
