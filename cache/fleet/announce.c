/*
 * Keeping this member's records up to date. Announcements wait in one queue, which a timer sends in
 * batches: it checks with the cluster, updates the records, and then publishes the notices. A
 * member that misses a notice therefore finds the record when it sweeps.
 */
#include "cache/fleet/private.h"

#include "cache/node/commit.h"
#include "util/text.h"

/* The first limit leaves room for notices, which no sweep could make up for. */
#define MAX_QUEUED 16384
#define MAX_QUEUED_NOTICES 131072
/* This is enough for a temporary name to be renamed first, as a rule. */
#define ANNOUNCE_DELAY MILLISECOND
#define RETRY_PAUSE (100 * MILLISECOND)
#define MAX_DOUBLINGS 5
/* A batch is sent once its checksums have taken this many bytes. */
#define BATCH_BYTES (32 * MIB)

#define MIN_LIFETIME (3600 * SECOND)
/* Sweeps may take this long for each file, and three of them still fit in a lifetime. */
#define LIFETIME_PER_FILE (3 * MILLISECOND)
#define TREE_REMOVAL_LIFETIME (SECOND * 24 * 3600)
/* By this age, the other members' listings have shown an object to them. */
#define LISTED_AFTER (600 * SECOND)

struct announcement {
	struct job job;    /* its place in a list, or the job that hashes a large file */
	struct node *node; /* held; or NULL, and then the rest counts */
	unsigned flags;    /* enum announce_flag */
	bool in_hand;      /* it is being sent or hashed, and is on no list */
	bool again;        /* its node has changed meanwhile */
	bool retried;
	uint8_t kind, record_flags; /* of a removal's record; 0 for a withdrawal */
	int64_t timestamp;
	char path[];
};

struct updates {
	struct cluster_update *all;
	size_t count, room;
};

struct batch {
	struct announcement *taken[ANNOUNCE_BATCH];
	char *paths[ANNOUNCE_BATCH]; /* of those that are checked */
	size_t count;
	struct inquiry inquiry;
	struct updates names, trees;
	unsigned char *notices;
	size_t notices_size;
	bool failed;
};

int64_t record_lifetime(const struct engine *engine)
{
	return clock_later(MIN_LIFETIME, (int64_t)stored_totals(engine)->files * LIFETIME_PER_FILE);
}

/* Whether others may not know the object of a `cache` file yet, so that it is worth a record. */
static bool has_new_object(const struct node *node)
{
	return node->class == CLASS_CACHE && has_object(node) &&
	       clock_wall() - node_timestamp(node) < LISTED_AFTER;
}

static bool is_offered(const struct fleet *fleet, const struct node *node)
{
	return fleet->serves && is_held(node) && (node->row.size || !mirrors_origin(node));
}

static uint64_t summary_of(const struct node *node, bool offered)
{
	return (node->content.revision + (uint64_t)node_timestamp(node)) << 3 | 4 |
	       (has_object(node) ? 2 : 0) | offered;
}

bool is_announced_as_held(const struct node *node)
{
	return node->sharing.announced == summary_of(node, true);
}

uint64_t announcement_summary(const struct fleet *fleet, const struct node *node)
{
	bool offered = is_offered(fleet, node);

	return offered || has_new_object(node) ? summary_of(node, offered) : ANNOUNCED_NOTHING;
}

static void enqueue(struct engine *engine, struct announcement *announcement)
{
	announcement->in_hand = announcement->again = false;
	list_remove(&announcement->job.link);
	list_append(&engine->fleet->queue, &announcement->job.link);
	timer_wake(engine, TIMER_ANNOUNCE, ANNOUNCE_DELAY);
}

/* NULL if the announcement has to be left to a sweep, or to the expiry of records. */
static struct announcement *announcement_new(struct engine *engine, const char *path, bool notifies)
{
	struct fleet *fleet = engine->fleet;
	bool fits = notifies ? fleet->queued < MAX_QUEUED_NOTICES
	                     : fleet->queued < MAX_QUEUED && cluster_is_up(fleet->cluster);
	size_t size = strlen(path) + 1;
	struct announcement *announcement = fits ? calloc(1, sizeof(*announcement) + size) : NULL;

	if (!announcement) {
		if (notifies)
			log_warn("the cluster is not told of a changed `cache` file, so other "
			         "members may go on reading its old version; check Valkey");
		return NULL;
	}
	memcpy(announcement->path, path, size);
	fleet->queued++;
	return announcement;
}

static void announcement_free(struct fleet *fleet, struct announcement *announcement)
{
	if (announcement->node) {
		announcement->node->sharing.queued = NULL;
		node_release(announcement->node);
	}
	fleet->queued--;
	free(announcement);
}

void announce_node(struct engine *engine, struct node *node, unsigned flags)
{
	struct announcement *announcement = node->sharing.queued;

	if (!announcement &&
	    !(announcement = announcement_new(engine, "", flags & ANNOUNCE_NOTIFY))) {
		sweep_soon(engine);
		return;
	}
	if (!announcement->node)
		announcement->node = node_hold(node);
	node->sharing.queued = announcement;
	announcement->flags |= flags;
	announcement->again = true;
	if (!announcement->in_hand)
		enqueue(engine, announcement);
}

bool announcement_notifies(const struct node *node)
{
	return node->sharing.queued && node->sharing.queued->flags & ANNOUNCE_NOTIFY;
}

void announce_path(struct engine *engine, const char *path, const struct fleet_record *removal)
{
	struct announcement *announcement = announcement_new(engine, path, removal);

	if (!announcement)
		return;
	if (removal) {
		announcement->kind = removal->kind;
		announcement->record_flags = removal->flags;
		announcement->timestamp = removal->timestamp;
	}
	enqueue(engine, announcement);
}

void announcements_free(struct fleet *fleet)
{
	for (struct list *link;
	     (link = list_shift(&fleet->queue)) || (link = list_shift(&fleet->retries));)
		announcement_free(fleet, CONTAINER_OF(link, struct announcement, job.link));
}

/* Taking a batch. */

/* Returns whether the file has a checksum now, or has changed. Waits. */
static bool hash(struct engine *engine, struct announcement *announcement)
{
	return !checksum_compute(engine, announcement->node) || announcement->again;
}

/* Waits. */
static void run_hashing(struct worker *worker, struct job *job)
{
	struct announcement *announcement = CONTAINER_OF(job, struct announcement, job);

	if (hash(worker->engine, announcement))
		enqueue(worker->engine, announcement);
	else
		announcement_free(worker->engine->fleet, announcement);
}

/* Waits. */
static void take_batch(struct engine *engine, struct batch *batch)
{
	uint64_t hashed = 0;

	for (struct list *link; batch->count < ANNOUNCE_BATCH && hashed < BATCH_BYTES &&
	                        (link = list_shift(&engine->fleet->queue));) {
		struct announcement *announcement =
		        CONTAINER_OF(link, struct announcement, job.link);
		struct node *node = announcement->node;
		char path[KEY_SIZE];

		announcement->in_hand = true;
		if (node && needs_checksum(node) && node->row.size > ENGINE_WHOLE_FILE) {
			announcement->job.run = run_hashing;
			pool_add(engine, POOL_PEER, &announcement->job, false);
			continue;
		}
		if (node && needs_checksum(node)) {
			hashed += node->content.resident ? node->row.size : 0;
			if (!hash(engine, announcement))
				log_debug("cannot work out the checksum of %s",
				          node_display_path(node).text);
		}
		if (node && announcement->flags & ANNOUNCE_CHECK && node->class == CLASS_CACHE &&
		    shared_path(engine, node, path))
			batch->paths[batch->count] = strdup(path);
		batch->taken[batch->count++] = announcement;
	}
}

/* Building its updates and notices. */

/* `record` is NULL for a withdrawal. */
static void add_update(struct batch *batch, char kind, const char *path, enum cluster_verb verb,
                       const struct fleet_record *record)
{
	struct updates *updates = kind == KEY_OF_TREE ? &batch->trees : &batch->names;
	size_t room = updates->count < updates->room ? updates->room : 2 * updates->room + 16;
	struct cluster_update *all = reallocarray(updates->all, room, sizeof(*all));
	size_t key_size = strlen(path) + 2;
	char *key = all ? malloc(key_size + CLUSTER_RECORD_MAX) : NULL;

	updates->all = all ? all : updates->all;
	updates->room = all ? room : updates->room;
	batch->failed |= !key;
	if (!key)
		return;
	unsigned char *encoded = (unsigned char *)key + key_size;

	text_format(key, key_size, "%c%s", kind, path);
	all[updates->count++] = (struct cluster_update){
	        verb, key, record ? encoded : NULL, record ? record_encode(record, encoded) : 0};
}

static void add_notice(struct batch *batch, const char *path, const struct fleet_record *record)
{
	unsigned char *notices = realloc(batch->notices, batch->notices_size + 1 + NOTICE_MAX);

	batch->failed |= !notices;
	if (!notices)
		return;
	batch->notices = notices;
	if (!batch->notices_size)
		notices[batch->notices_size++] = MESSAGE_NOTICES;
	batch->notices_size += notice_encode(record, path, notices + batch->notices_size);
}

/* Whether one more notice is sure to fit in the batch's message. */
static bool has_room_for_notice(const struct batch *batch)
{
	return batch->notices_size + 1 + NOTICE_MAX <= CLUSTER_CHANGE_MAX;
}

/* A reader finds a file only through its directories, whose records must outlast the file's. */
static void add_ancestors(struct engine *engine, struct batch *batch, const struct node *node)
{
	struct fleet_record record;
	char path[KEY_SIZE];

	for (const struct node *dir = node->parent; dir->parent; dir = dir->parent) {
		struct announced_dir *known = &engine->fleet->dirs[dir->row.ino % ANNOUNCED_DIRS];

		if (dir->parent->class != CLASS_CACHE || dir->class == CLASS_LOCAL ||
		    (known->ino == dir->row.ino && clock_now() - known->at < MIN_LIFETIME / 3) ||
		    !shared_path(engine, dir, path))
			continue;
		*known = (struct announced_dir){dir->row.ino, clock_now()};
		record_describe(dir, &record);
		/* The file has outlasted the removals that are known, and so has its directory. */
		record.timestamp = clock_later(node_timestamp(node),
		                               invalidation_of(engine->fleet, path).here + 1);
		add_update(batch, KEY_OF_NAME, path, CLUSTER_ANNOUNCE, &record);
	}
}

static void add_dir(struct batch *batch, const struct node *dir, const char *path)
{
	struct fleet_record record;

	record_describe(dir, &record);
	record.timestamp = clock_wall();
	add_update(batch, KEY_OF_NAME, path, CLUSTER_ANNOUNCE_ONLY, &record);
	add_notice(batch, path, &record);
}

/*
 * Takes back this member's record. If that has outdated earlier versions, one of a removal takes
 * its place, for the sake of members that are away.
 */
static void add_withdrawal(struct fleet *fleet, struct batch *batch, const char *path)
{
	const struct fleet_record removal = {.kind = RECORD_REMOVAL,
	                                     .timestamp = invalidation_of_name(fleet, path).own};

	if (removal.timestamp)
		add_update(batch, KEY_OF_NAME, path, CLUSTER_ANNOUNCE, &removal);
	else
		add_update(batch, KEY_OF_NAME, path, CLUSTER_WITHDRAW, NULL);
}

/* Tells all members to drop the file's earlier versions, and to take its mode and owner. */
static void add_file_notice(struct fleet *fleet, struct batch *batch, const struct node *node,
                            const char *path)
{
	struct fleet_record record;

	record_describe(node, &record);
	if (!record.timestamp)
		return;
	invalidation_note_own(fleet, path, record.timestamp - 1);
	add_notice(batch, path, &record);
}

/* With `outdates`, other members have records of earlier versions. All of theirs are dropped. */
static void add_file(struct engine *engine, struct batch *batch, struct announcement *announcement,
                     const char *path, bool outdates)
{
	struct node *node = announcement->node;
	uint64_t summary = announcement_summary(engine->fleet, node);
	bool changed = summary != node->sharing.announced || announcement->flags & ANNOUNCE_RENEW;
	bool notifies = announcement->flags & ANNOUNCE_NOTIFY;
	struct fleet_record record;

	if (notifies)
		add_file_notice(engine->fleet, batch, node, path);
	record_describe(node, &record);
	record.flags |= is_offered(engine->fleet, node) ? RECORD_HELD : 0;
	if (!record.checksum && !record.etag[0])
		summary = ANNOUNCED_NOTHING;
	if (summary != ANNOUNCED_NOTHING && (changed || outdates)) {
		if (node->class == CLASS_CACHE)
			add_ancestors(engine, batch, node);
		add_update(batch, KEY_OF_NAME, path,
		           outdates ? CLUSTER_ANNOUNCE_ONLY : CLUSTER_ANNOUNCE, &record);
	} else if (summary == ANNOUNCED_NOTHING &&
	           (notifies || node->sharing.announced != summary)) {
		add_withdrawal(engine->fleet, batch, path);
	}
	node->sharing.announced = summary;
}

/* `checked` is the path that the batch has asked about, or NULL. Waits. */
static void add_node(struct engine *engine, struct batch *batch, struct announcement *announcement,
                     const char *checked)
{
	struct node *node = announcement->node;
	struct verdict verdict;
	char path[KEY_SIZE];
	bool outdates = false;

	/* Its record waits for its writers to leave, but a notice of an earlier change does not. */
	if (node->writers) {
		if (announcement->flags & ANNOUNCE_NOTIFY && shared_path(engine, node, path))
			add_file_notice(engine->fleet, batch, node, path);
		node->sharing.announced = 0;
		return;
	}
	/* A name that cannot be a key is not shared, and there is no use in trying again. */
	if (!shared_path(engine, node, path)) {
		node->sharing.announced = announcement_summary(engine->fleet, node);
		return;
	}
	if (is_dir(node)) {
		add_dir(batch, node, path);
		return;
	}
	if (text_equal(checked, path) && node->class == CLASS_CACHE) {
		if (!inquiry_judge(engine->fleet, &batch->inquiry, path, &verdict)) {
			batch->failed = true;
		} else if (!verdict_apply(engine, node, &verdict) || announcement->again) {
			return;
		} else if (node_timestamp(node) &&
		           verdict.latest.timestamp <= node_timestamp(node)) {
			outdates = verdict.contested ||
			           (verdict.latest.kind && !is_same_version(node, &verdict.latest));
			announcement->flags |= outdates ? ANNOUNCE_NOTIFY : 0;
		}
	}
	add_file(engine, batch, announcement, path, outdates);
}

/* Waits. */
static void add_path(struct engine *engine, struct batch *batch,
                     const struct announcement *announcement)
{
	struct fleet_record record = {.kind = announcement->kind,
	                              .flags = announcement->record_flags,
	                              .timestamp = announcement->timestamp};
	const char *path = announcement->path;

	if (!record.kind) {
		add_withdrawal(engine->fleet, batch, path);
		return;
	}
	add_update(batch, KEY_OF_NAME, path, CLUSTER_ANNOUNCE, &record);
	add_notice(batch, path, &record);
	if (record.kind == RECORD_TREE_REMOVAL) {
		add_update(batch, KEY_OF_TREE, path, CLUSTER_ANNOUNCE, &record);
		memset(engine->fleet->dirs, 0, sizeof(engine->fleet->dirs));
	}
	/* A retry comes out of turn, and so may replace the record of the path's next file. */
	struct node *node = announcement->retried ? node_at(engine, path) : NULL;

	if (node && is_file(node))
		announce_node(engine, node, ANNOUNCE_RENEW);
	else if (node)
		sweep_renamed(engine, node);
}

/* Sending it. */

/* Called unlocked. */
static int send_updates(struct fleet *fleet, struct updates *updates, int64_t lifetime)
{
	int err = updates->count ? cluster_update(fleet->cluster, updates->all, updates->count,
	                                          lifetime, &fleet->engine->background.cancel)
	                         : 0;

	for (size_t i = 0; i < updates->count; i++)
		free((char *)updates->all[i].key);
	free(updates->all);
	*updates = (struct updates){0};
	return err;
}

/* Sends what has been built so far. Waits. */
static void send_built(struct engine *engine, struct batch *batch)
{
	struct fleet *fleet = engine->fleet;
	int64_t lifetime = record_lifetime(engine);

	engine_unlock(engine);
	batch->failed |= send_updates(fleet, &batch->trees,
	                              clock_later(lifetime, TREE_REMOVAL_LIFETIME)) != 0;
	batch->failed |= send_updates(fleet, &batch->names, lifetime) != 0;
	if (batch->notices_size && cluster_publish(fleet->cluster, batch->notices,
	                                           batch->notices_size, &engine->background.cancel))
		batch->failed = true;
	batch->notices_size = 0;
	engine_lock(engine);
}

static void finish(struct engine *engine, struct announcement *announcement, bool failed)
{
	struct fleet *fleet = engine->fleet;
	struct node *node = announcement->node;
	bool live = node && is_linked(node);

	if (live && failed)
		announcement->flags |= ANNOUNCE_RENEW;
	if (live && announcement->again) {
		enqueue(engine, announcement);
	} else if (failed && (live || announcement->kind)) {
		announcement->in_hand = false;
		announcement->retried = true;
		list_append(&fleet->retries, &announcement->job.link);
	} else {
		announcement_free(fleet, announcement);
		/* The hook leaves a node that is queued alone, unless it has a new timestamp. */
		if (live && is_file(node) && !node->writers && node->sharing.announced &&
		    !needs_checksum(node) && is_shareable(node) &&
		    announcement_summary(fleet, node) != node->sharing.announced)
			announce_node(engine, node, 0);
	}
}

/* Waits. */
static void send_batch(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	struct batch batch = {0};

	take_batch(engine, &batch);
	engine_unlock(engine);
	for (size_t i = 0; i < batch.count; i++)
		if (batch.paths[i])
			inquiry_add_path(&batch.inquiry, batch.paths[i], SIZE_MAX);
	inquiry_send(fleet, &batch.inquiry, &engine->background.cancel);
	engine_lock(engine);
	for (size_t i = 0; i < batch.count; i++) {
		struct announcement *announcement = batch.taken[i];

		if (!has_room_for_notice(&batch))
			send_built(engine, &batch);
		/* A node that has changed meanwhile goes after what has been queued since. */
		if (!announcement->node)
			add_path(engine, &batch, announcement);
		else if (!announcement->again)
			add_node(engine, &batch, announcement, batch.paths[i]);
		free(batch.paths[i]);
	}
	inquiry_free(&batch.inquiry);
	send_built(engine, &batch);
	free(batch.notices);
	if (batch.failed) {
		memset(fleet->dirs, 0, sizeof(fleet->dirs));
		if (fleet->retry_at <= clock_now())
			fleet->retry_at = clock_now() + (RETRY_PAUSE << min_u64(fleet->failures++,
			                                                        MAX_DOUBLINGS));
	} else if (batch.count && batch.taken[batch.count - 1]->retried) {
		fleet->failures = 0;
	}
	for (size_t i = 0; i < batch.count; i++)
		finish(engine, batch.taken[i], batch.failed);
	pthread_cond_broadcast(&fleet->changed);
}

int64_t announce_run(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	uint64_t generation = cluster_generation(fleet->cluster);

	if (!cluster_is_up(fleet->cluster))
		return fleet->queued ? clock_now() + RETRY_PAUSE : 0;
	if (fleet->dirs_generation != generation)
		memset(fleet->dirs, 0, sizeof(fleet->dirs));
	fleet->dirs_generation = generation;
	/* One batch of retries at a time, so that a shard that is down holds nothing else up. */
	for (size_t i = 0;
	     i < ANNOUNCE_BATCH && !list_empty(&fleet->retries) && clock_now() >= fleet->retry_at;
	     i++)
		list_append(&fleet->queue, list_shift(&fleet->retries));
	if (!list_empty(&fleet->queue))
		send_batch(engine);
	if (!list_empty(&fleet->queue))
		return clock_now();
	return list_empty(&fleet->retries) ? 0 : fleet->retry_at;
}
