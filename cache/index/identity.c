/*
 * Checking that the remote that answers is the one that the catalog describes (X5).
 *
 * Another bucket of the same name, or the bare mountpoint of a share, looks like a remote from
 * which every file has been deleted. An address cannot tell them apart, since one remote may have
 * many and one address may lead to many. So the remote itself has to show which one it is:
 *
 * 1. It has the identity object that the catalog names. That is the usual check, of one HEAD.
 * 2. Failing that, its listing is compared with the catalog. See is_same_remote().
 * 3. Failing that, it is refused until the user creates ACCEPT_FILE in the disk folder.
 *
 * The first node that writes to a remote makes an identity object, and the others adopt it. Each
 * node would use a name of its own, so nodes that start together cannot overwrite each other's.
 *
 *                recognise()                ensure_object(), or examine() finds it
 *   unchecked ---------------> recognised ----------------------------------------> identified
 *       |                       |      ^  <----------------------------------------     |
 *       |              refuse() |      |     compare(): the identity object is gone,    |
 *       |                       |      |     but step 2 or 3 passes                     |
 *       |                       |      | recognise()                                    |
 *       |     refuse()          v      |                                       refuse() |
 *       +-------------------->  refused  <----------------------------------------------+
 *
 * `confirmed_at` is set while it is recognised or identified, and `object_usable` tells those two
 * apart. A refused remote whose identity object is back is identified at once.
 */
#include "cache/index/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

#include <inttypes.h>
#include <unistd.h>

#define SETUP "setup"
#define IDENTITY_PREFIX RESERVED_NAME "/identity/"
#define ACCEPT_FILE "accept-remote"
#define URL_SIZE (PATH_MAX + 8)
/* A remote that has not shown its identity by then is checked while the mount runs. */
#define START_TIMEOUT (2 * SECOND)
/* Writes wait this long for an identity object that is being made, and then go without. */
#define OBJECT_TIMEOUT (2 * SECOND)
/* Once a comparison is this old, it is repeated before the remote is given an identity object. */
#define RECOGNITION_TTL (10 * SECOND)

struct identity_object {
	uint64_t name; /* the node that made it; 0 if there is none */
	/* A copy has the name too, but in a bucket a later date, and in a folder another ETag. */
	int64_t mtime;
	uint64_t etag_hash;
};

/* Guarded by the engine's lock. */
struct identity {
	struct engine *engine;
	char accept_path[PATH_MAX];

	/* What the catalog's notes say, or are to say once `unsaved` is cleared. */
	char url[URL_SIZE];
	char address[REMOTE_ADDRESS_SIZE]; /* at which it was last recognised; empty if never */
	struct identity_object object;
	bool unsaved;
	bool started; /* no note is written before identity_record() */

	int64_t confirmed_at;    /* when the last good check began; 0 after a refusal */
	bool object_usable;      /* false while the remote is recognised without `object` */
	bool object_job_done;    /* an identity object was found or made, or neither can be done */
	bool accepting;          /* the user has asked for any remote to be accepted */
	bool comparing;          /* some thread is comparing a listing with the catalog */
	int64_t compared_at;     /* when the last comparison that passed began */
	int64_t next_comparison; /* until then, a refusal is repeated without a listing */
	struct job job;          /* finds or makes the identity object */
	int64_t job_queued_at;   /* 0 unless it is queued or running */
};

struct identity_key {
	char text[sizeof(IDENTITY_PREFIX) + 16];
};

static struct identity_key key_named(uint64_t name)
{
	struct identity_key key;

	text_format(key.text, sizeof(key.text), IDENTITY_PREFIX "%016" PRIx64, name);
	return key;
}

static int read_note(void *context, const char *name, const char *value)
{
	struct identity *identity = context;
	char *rest;

	if (!strcmp(name, "remote")) {
		text_copy(identity->url, sizeof(identity->url), value);
	} else if (!strcmp(name, "remote-address")) {
		text_copy(identity->address, sizeof(identity->address), value);
	} else if (!strcmp(name, "remote-identity")) {
		identity->object.name = strtoull(value, &rest, 16);
		identity->object.mtime = strtoll(rest, &rest, 10);
		identity->object.etag_hash = strtoull(rest, NULL, 16);
	}
	return 0;
}

/* Waits. */
static int write_notes(struct identity *identity)
{
	struct engine *engine = identity->engine;
	char object[64], address[REMOTE_ADDRESS_SIZE];

	text_format(object, sizeof(object), "%016" PRIx64 " %" PRId64 " %016" PRIx64,
	            identity->object.name, identity->object.mtime, identity->object.etag_hash);
	text_copy(address, sizeof(address), identity->address);
	identity->unsaved = false;
	int err = commit_note(engine, SETUP, "remote-identity", object);

	if (!err)
		err = commit_note(engine, SETUP, "remote-address", address);
	if (!err)
		err = commit_note(engine, SETUP, "remote", identity->url);
	identity->unsaved |= err != 0;
	return err;
}

/*
 * Only warns on failure, because uploads must go on to free a full disk. The next check tries
 * again. Waits.
 */
static void save_notes(struct identity *identity)
{
	int err = identity->unsaved && identity->started ? write_notes(identity) : 0;

	if (err && !identity->engine->halting)
		log_warn("cannot note the remote's identity in the catalog yet: %s",
		         strerror(-err));
}

/* Waits. */
static int head_object(struct engine *engine, struct remote_call *call, uint64_t name,
                       struct identity_object *out)
{
	struct remote_object object;

	engine_unlock(engine);
	int err = remote_head(engine->remote, call, key_named(name).text, &object);

	engine_lock(engine);
	if (!err)
		*out = (struct identity_object){name, object.mtime, key_hash(object.etag)};
	return err;
}

/* What one check has learned without a listing. */
struct probe {
	int64_t began;
	char address[REMOTE_ADDRESS_SIZE];
	/*
	 * Whether the remote has an object with the name of our identity object, whatever its date.
	 * If the catalog names none, that is the one that an earlier run may have made without
	 * hearing the answer.
	 */
	bool has_name;
};

/* Step 2: decides from a listing whether a remote that failed step 1 is ours. */
static bool is_same_remote(const struct identity *identity, const struct probe *probe,
                           const struct evidence *evidence)
{
	bool same_address = !strcmp(identity->address, probe->address);

	/* One original proves it. So does a complete copy that includes the identity object. */
	if (evidence->has_original || (evidence->has_all && probe->has_name))
		return true;
	/* With nothing to lose any bucket will do, but a folder may be a bare mountpoint. */
	if (!evidence->any_known && !stored_totals(identity->engine)->backlog_files)
		return same_address || !identity->address[0] || !remote_folder(identity->url);
	/* The objects of a cache expire, and so may the identity object. */
	if (!evidence->keep_at_stake &&
	    (same_address || (!identity->address[0] && !remote_folder(identity->url))))
		return true;
	/* Our remote has an identity object, so nothing weaker counts. */
	if (identity->object.name)
		return false;
	/* Read-only mounts and earlier releases have no identity object to ask for. */
	if (same_address)
		return evidence->has_all || evidence->has_objects;
	return evidence->has_all && (evidence->any_known || !identity->address[0]);
}

static int refuse(struct identity *identity, struct remote_call *call)
{
	const char *url = identity->url;

	/* index_run() then retries every few seconds, and so notices when the remote is back. */
	if (identity->confirmed_at)
		timer_wake(identity->engine, TIMER_INDEX, 0);
	identity->confirmed_at = 0;
	remote_set_wrong(identity->engine->remote, true);
	return problem_set(&call->problem, -ENXIO,
	                   "%s is not the remote that this disk folder was used with; %s, or if it "
	                   "was emptied or replaced on purpose, run: touch %s",
	                   url, remote_folder(url) ? "mount its share" : "check --endpoint",
	                   identity->accept_path);
}

static void queue_object_job(struct identity *identity)
{
	struct engine *engine = identity->engine;

	if (identity->object_job_done || identity->job_queued_at ||
	    !pool_is_started(engine, POOL_UPLOAD) || engine->halting)
		return;
	identity->job_queued_at = clock_now();
	pool_add(engine, POOL_UPLOAD, &identity->job, true);
}

/* Records that the right remote has answered. Waits. */
static void recognise(struct identity *identity, const struct probe *probe)
{
	if (probe->began > identity->confirmed_at)
		identity->confirmed_at = probe->began;
	remote_set_wrong(identity->engine->remote, false);
	if (strcmp(identity->address, probe->address) != 0) {
		text_copy(identity->address, sizeof(identity->address), probe->address);
		identity->unsaved = true;
	}
	queue_object_job(identity);
	save_notes(identity);
}

/* Steps 2 and 3, for a remote that lacks the identity object. Waits. */
static int compare(struct identity *identity, struct remote_call *call, struct probe *probe)
{
	struct engine *engine = identity->engine;
	int64_t began = clock_now();
	struct identity_object own;
	struct evidence evidence;

	if (identity_look_for_acceptance(engine)) {
		identity->object = (struct identity_object){0};
		identity->unsaved = true;
		timer_wake(engine, TIMER_INDEX, 0);
	} else {
		/* Listing a wrong remote again and again may take about a tenth of the time. */
		if (began < identity->next_comparison)
			return refuse(identity, call);
		int err = evidence_gather(engine, call, identity->object.name != 0, &evidence);

		if (err)
			return err;
		if (!is_same_remote(identity, probe, &evidence) && !identity->object.name)
			probe->has_name =
			        !head_object(engine, call, stored_facts(engine)->node_id, &own) ||
			        (engine->former_node_id &&
			         !head_object(engine, call, engine->former_node_id, &own));
		if (!is_same_remote(identity, probe, &evidence)) {
			identity->next_comparison = clock_now() + 10 * (clock_now() - began);
			return refuse(identity, call);
		}
	}
	identity->compared_at = began;
	identity->object_usable = identity->object_job_done = false;
	recognise(identity, probe);
	return 0;
}

static struct caller caller_of(const struct remote_call *call)
{
	return (struct caller){.cancel = call->cancel ? *call->cancel : (struct cancel){0}};
}

/* A comparison may list a whole bucket, so one serves all the threads that wait for it. Waits. */
static int compare_shared(struct identity *identity, struct remote_call *call, struct probe *probe)
{
	struct engine *engine = identity->engine;
	const struct caller caller = caller_of(call);
	int err = 0;

	while (!err && identity->comparing)
		err = engine_wait(engine, &engine->remote_changed, &caller);
	if (err || (identity->compared_at >= probe->began && identity->confirmed_at))
		return err;
	identity->comparing = true;
	err = compare(identity, call, probe);
	identity->comparing = false;
	pthread_cond_broadcast(&engine->remote_changed);
	return err;
}

/* Whether the remote was recognised at this address in this run, and has no identity object. */
static bool address_suffices(const struct identity *identity, const struct probe *probe)
{
	/* While an identity object is yet to be made, a comparison holds only for a short time. */
	bool holds =
	        identity->object_job_done || clock_now() - identity->compared_at < RECOGNITION_TTL;

	return holds && !identity->object_usable && identity->confirmed_at &&
	       !strcmp(identity->address, probe->address);
}

/* Finds out which remote answers now. With `thorough`, its address is not enough. Waits. */
static int examine(struct identity *identity, struct remote_call *call, bool thorough)
{
	struct engine *engine = identity->engine;
	struct probe probe = {.began = clock_now()};

	engine_unlock(engine);
	int err = remote_address(engine->remote, call, probe.address);

	engine_lock(engine);
	if (err)
		return err;
	if (!thorough && address_suffices(identity, &probe)) {
		recognise(identity, &probe);
		return 0;
	}
	struct identity_object expected = identity->object, found = {0};
	int missing = expected.name ? head_object(engine, call, expected.name, &found) : -ENOENT;

	if (!missing && found.mtime == expected.mtime && found.etag_hash == expected.etag_hash) {
		identity->object_usable = identity->object_job_done = true;
		recognise(identity, &probe);
		return 0;
	}
	/* Credentials that may read only some of the keys can still list them. */
	if (missing && missing != -ENOENT && missing != -EACCES)
		return missing;
	struct problem denial = call->problem;

	probe.has_name = !missing;
	err = compare_shared(identity, call, &probe);
	/* The identity object may be there but unreadable, so report that, not a wrong remote. */
	if (err == -ENXIO && missing == -EACCES) {
		call->problem = denial;
		return missing;
	}
	return err;
}

static int note_lowest_name(void *context, const char *key, const struct remote_object *object)
{
	uint64_t *lowest = context, name = strtoull(key + strlen(IDENTITY_PREFIX), NULL, 16);

	if (object && name && !strcmp(key, key_named(name).text) && (!*lowest || name < *lowest))
		*lowest = name;
	return 0;
}

/* Finds the identity object with the lowest name, so that all nodes agree, or makes one. Waits. */
static int find_or_make_object(struct engine *engine, struct remote_call *call, uint64_t *name)
{
	static const char body[] =
	        "tierfs recognises this remote by this object. Do not delete it.\n";
	struct remote_listing listing = {
	        .prefix = IDENTITY_PREFIX, .visit = note_lowest_name, .context = name};
	uint64_t own_name = stored_facts(engine)->node_id;

	*name = 0;
	engine_unlock(engine);
	int err = remote_list(engine->remote, call, &listing);

	free(listing.token);
	if (!err && !*name) {
		*name = own_name;
		err = remote_put_bytes(engine->remote, call, key_named(own_name).text, body,
		                       strlen(body), NULL, NULL);
	}
	engine_lock(engine);
	return err;
}

static int note_lowest_object(void *context, const char *key, const struct remote_object *object)
{
	struct identity_object *lowest = context;
	uint64_t before = lowest->name;

	note_lowest_name(&lowest->name, key, object);
	if (lowest->name != before)
		*lowest = (struct identity_object){lowest->name, object->mtime,
		                                   key_hash(object->etag)};
	return 0;
}

int index_shared_identity(struct engine *engine, uint64_t *out)
{
	const struct identity *identity = engine->index->identity;
	struct caller bounded = caller_until(&engine->background, clock_now() + START_TIMEOUT);
	struct remote_call call = {.cancel = &bounded.cancel, .check = REMOTE_CHECK_RECENT};
	struct identity_object object = {0};
	struct remote_listing listing = {
	        .prefix = IDENTITY_PREFIX, .visit = note_lowest_object, .context = &object};

	identity_await_object(engine, &bounded);
	engine_unlock(engine);
	int err = remote_list(engine->remote, &call, &listing);

	free(listing.token);
	engine_lock(engine);
	object = err ? identity->object : object;
	/* A listing may date an object more finely than a HEAD does. */
	const uint64_t words[] = {object.name, (uint64_t)(object.mtime / SECOND), object.etag_hash};

	/* A first mount is about to make the object, and would have to join anew. */
	bool expected = !engine->read_only && !identity->object_job_done &&
	                clock_now() - engine->started_at < 2 * OBJECT_TIMEOUT;

	/* Mounts that may not write have no identity object, and go by the remote's address. */
	if (object.name)
		*out = page_hash(words, sizeof(words));
	else
		*out = identity->address[0] && !expected
		               ? name_hash(key_hash(identity->url), identity->address)
		               : 0;
	return err || *out ? err : -EAGAIN;
}

/* Finds or makes the remote's identity object, unless this mount is not allowed to. Waits. */
static int ensure_object(struct identity *identity, struct remote_call *call)
{
	struct engine *engine = identity->engine;
	bool recent = clock_now() - identity->compared_at < RECOGNITION_TTL;
	uint64_t name;
	struct identity_object object;
	int err = examine(identity, call, !recent);

	if (err || identity->object_job_done)
		return err;
	err = find_or_make_object(engine, call, &name);
	if (!err)
		err = head_object(engine, call, name, &object);
	if (err == -EROFS || err == -EACCES || err == -EINVAL) {
		if (err != -EROFS)
			log_warn("the remote has no identity object, so another one at its address "
			         "may pass for it: %s",
			         call->problem.text);
		identity->object_job_done = true;
		return 0;
	}
	if (err)
		return err == -ENOENT ? -EAGAIN : err;
	identity->object = object;
	identity->object_usable = identity->object_job_done = identity->unsaved = true;
	save_notes(identity);
	return 0;
}

/* Waits. */
static void run_object_job(struct worker *worker, struct job *job)
{
	struct identity *identity = CONTAINER_OF(job, struct identity, job);
	struct remote_call call = {.cancel = &worker->engine->background.cancel,
	                           .check = REMOTE_CHECK_NONE};

	if (!worker->engine->halting && ensure_object(identity, &call))
		log_debug("the next check will look for an identity object: %s", call.problem.text);
	identity->job_queued_at = 0;
	pthread_cond_broadcast(&worker->engine->remote_changed);
}

void identity_await_object(struct engine *engine, const struct caller *caller)
{
	const struct identity *identity = engine->index->identity;

	while (identity->job_queued_at && clock_now() < identity->job_queued_at + OBJECT_TIMEOUT)
		if (engine_wait(engine, &engine->remote_changed, caller))
			break;
}

/* The callback of struct remote_guard. It is called without the lock. */
static int confirm(void *context, struct remote_call *guarded, int64_t since, bool before_write)
{
	struct identity *identity = context;
	struct remote_call call = {.cancel = guarded->cancel, .check = REMOTE_CHECK_NONE};
	const struct caller caller = caller_of(guarded);

	engine_lock(identity->engine);
	int err = identity->confirmed_at > since ? 0 : examine(identity, &call, false);

	if (!err && before_write)
		identity_await_object(identity->engine, &caller);
	engine_unlock(identity->engine);
	return err ? problem_set(&guarded->problem, err, "%s",
	                         call.problem.text[0] ? call.problem.text : strerror(-err))
	           : 0;
}

/* A disk folder that knows no objects may be given another URL, and starts afresh with it. */
static int check_url(struct identity *identity, const char *dir, struct problem *problem)
{
	struct engine *engine = identity->engine;
	const char *url = engine->remote ? remote_url(engine->remote) : "";

	if (!strcmp(identity->url, url))
		return 0;
	if (stored_totals(engine)->objects)
		return problem_set(problem, -EINVAL,
		                   "the disk folder %s belongs to the remote %s; give that as "
		                   "--remote, or choose another --disk-dir",
		                   dir, identity->url);
	stored_facts(engine)->indexed = false;
	text_copy(identity->url, sizeof(identity->url), url);
	identity->address[0] = '\0';
	identity->object = (struct identity_object){0};
	return 0;
}

/* A remote that does not answer is no reason to refuse the start. Waits. */
static int examine_at_start(struct identity *identity, struct problem *problem)
{
	struct engine *engine = identity->engine;
	const struct cancel timeout = {.deadline = clock_now() + START_TIMEOUT};
	struct remote_call call = {.cancel = &timeout, .check = REMOTE_CHECK_NONE};
	bool was_used = identity->address[0] || stored_totals(engine)->objects;

	if (!was_used || remote_failing(engine->remote) || examine(identity, &call, true) != -ENXIO)
		return 0;
	return problem_set(problem, -ENXIO, "%s", call.problem.text);
}

int identity_check(struct engine *engine, const char *dir, bool ask_now, struct problem *problem)
{
	struct identity *identity = calloc(1, sizeof(*identity));

	assert_locked(engine);
	if (!identity)
		return problem_set(problem, -ENOMEM, "out of memory");
	engine->index->identity = identity;
	identity->engine = engine;
	identity->job.run = run_object_job;
	text_format(identity->accept_path, sizeof(identity->accept_path), "%s/" ACCEPT_FILE, dir);
	int err = catalog_each_note(engine->catalog, SETUP, read_note, identity);

	if (err)
		return problem_set(
		        problem, err,
		        "cannot read the catalog in %s: %s; start again to have it checked", dir,
		        strerror(-err));
	err = check_url(identity, dir, problem);
	if (err || !engine->remote)
		return err;
	remote_set_guard(engine->remote, (struct remote_guard){confirm, identity});
	return ask_now ? examine_at_start(identity, problem) : 0;
}

int identity_record(struct engine *engine)
{
	assert_locked(engine);
	engine->index->identity->started = true;
	return write_notes(engine->index->identity);
}

void identity_free(struct engine *engine)
{
	if (engine->remote)
		remote_set_guard(engine->remote, (struct remote_guard){0});
	free(engine->index->identity);
}

bool identity_look_for_acceptance(struct engine *engine)
{
	struct identity *identity = engine->index->identity;

	engine_unlock(engine);
	bool asked = access(identity->accept_path, F_OK) == 0;

	engine_lock(engine);
	identity->accepting = asked;
	return asked;
}

bool identity_is_accepting(const struct engine *engine)
{
	return engine->index->identity->accepting;
}

void identity_end_accepting(struct engine *engine)
{
	struct identity *identity = engine->index->identity;
	/* Keep the request until the files that must be sent again are durably queued. */
	int err = commit_durably(engine);

	engine_unlock(engine);
	if (!err && unlink(identity->accept_path) && errno != ENOENT)
		err = -errno;
	engine_lock(engine);
	if (err) {
		log_warn("cannot remove %s yet: %s", identity->accept_path, strerror(-err));
		return;
	}
	identity->accepting = false;
	log_info("%s is accepted as this disk folder's remote", identity->url);
}
