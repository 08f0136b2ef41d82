/* What the files of fleet/ share. */
#pragma once

#include "backends/memory/window.h"
#include "backends/peer/peer.h"
#include "cache/fleet/fleet.h"
#include "cache/fleet/record.h"
#include "cache/node/keys.h"

/* The first letter of a key in the cluster. The path follows it. */
#define KEY_OF_NAME 'n'
#define KEY_OF_TREE 'r' /* has the records of the directory's removals */
#define CLUSTER_KEY_SIZE (KEY_SIZE + 1)

/* A file with no object is shared only up to this size, as its checksum takes a pass over it. */
#define MAX_HASHED_SIZE (64 * GIB)
/* What the cluster has said about a file is good for this long. */
#define ANSWER_LIFETIME SECOND
/*
 * An object that was known before an invalidation is older than that, unless it is dated well after
 * it: an upload takes a while. Of any other object, the date may have been rounded down.
 */
#define KNOWN_OBJECT_SLACK (-2 * SECOND)
#define NEW_OBJECT_SLACK SECOND
/* The most announcements in one round trip. */
#define ANNOUNCE_BATCH 256

#define ANNOUNCED_DIRS 4096
#define INVALIDATION_SETS 16384
#define INVALIDATION_WAYS 4
#define MEMBER_SLOTS 64
#define MAX_WALKS 64
#define SCOPE_SIZE 64

/* The timestamps up to which the versions of a path are void. */
struct invalidation {
	uint64_t hash;
	int64_t everywhere; /* because a client has removed or replaced them */
	int64_t here;       /* no earlier; here they have expired, or the bucket has moved on */
	int64_t own;        /* no later than `everywhere`; that client was this member's */
	uint64_t object;    /* a hash of the ETag that the file had here then, or 0 */
};

/* Guarded by the engine's lock, but for the first group and the feed's duty. */
struct fleet {
	struct engine *engine;
	struct cluster *cluster;
	struct peers *peers;
	struct feed_relay relay;
	uint64_t self;
	int64_t patience; /* with a peer; the unit of the other timeouts */
	bool serves;

	pthread_cond_t changed; /* a batch, a get or a reply has ended, or the engine halts */

	/* announce.c */
	struct list queue, retries;
	size_t queued; /* announcements in those lists, or being sent or hashed */
	int64_t retry_at;
	unsigned failures; /* since a retry last worked */
	struct announced_dir {
		uint64_t ino;
		int64_t at;
	} dirs[ANNOUNCED_DIRS];
	uint64_t dirs_generation; /* of the cluster, when those were announced */

	/* sweep.c */
	bool sweep_due, sweeping;
	bool rows_unchecked; /* a notice or a sweep has found the catalog offline */
	uint64_t swept_generation;
	int64_t swept_at;
	unsigned unpaused;         /* how many files it has visited since its last pause */
	uint64_t walks[MAX_WALKS]; /* directories that have been renamed */
	size_t walk_count;

	/* copies.c */
	struct list recent; /* copies that are new or lack bytes, oldest first */
	struct list kept;   /* those in memory that have been read, least recently first */
	uint64_t kept_bytes;

	uint64_t serving;                 /* bytes of the replies in hand (G7) */
	uint64_t in_flight[MEMBER_SLOTS]; /* bytes being fetched, by a hash of the member */

	/* stream.c */
	struct cluster_reader reader;
	_Atomic int64_t steady_at;   /* from when the stream stands in for the feed; 0 while down */
	int64_t read_at;             /* when the stream was last read */
	_Atomic enum feed_duty duty; /* this and the next belong to the feed's reader */
	int64_t duty_at;
	struct list news; /* entries of the feed, yet to be applied */
	size_t news_bytes;
	char scope[SCOPE_SIZE];
	int64_t scope_due;

	struct invalidation invalidations[INVALIDATION_SETS][INVALIDATION_WAYS];
};

/* versions.c: describing and comparing versions. */

/* Whether the bucket has the node's content, at its path. */
bool has_object(const struct node *node);
/* Whether G1 lets peers read the file. */
bool is_shareable(const struct node *node);
/* Whether it is shareable, and all in memory or on disk. */
bool is_held(const struct node *node);
/* The checksum of the file's content, or 0 if it is not known. */
uint64_t version_checksum(const struct node *node);
/* Whether it is held, and its version has no name until checksum_compute() gives it one. */
bool needs_checksum(const struct node *node);
bool is_same_version(const struct node *node, const struct fleet_record *record);
/* The path under which the node is shared. False if it has none that can be a key. */
bool shared_path(const struct engine *engine, const struct node *node, char path[KEY_SIZE]);
/* The node at exactly that path, or NULL. Waits. */
struct node *node_at(struct engine *engine, const char *path);
/* Describes a linked file or directory. */
void record_describe(const struct node *node, struct fleet_record *out);
/* Gives the node the record's mode and owner, and a file its timestamp too. */
void record_adopt(struct engine *engine, struct node *node, const struct fleet_record *record);
/* Gives the file a timestamp for a change that is made now (G4). The caller reports the row. */
void timestamp_renew(struct engine *engine, struct node *node);
/* The latest timestamp that another member is believed to have made. */
int64_t timestamp_limit(void);
/*
 * Removes the file if it is from no later than `timestamp` and G9 allows it, and returns whether it
 * did. If only its object tells its age, that is taken to be `slack` later. With `orphaned`, an
 * object that this member had a part in is deleted too.
 */
bool invalidate_file(struct engine *engine, struct node *node, int64_t timestamp, int64_t slack,
                     bool orphaned);

/* invalidations.c: what this member has heard lately. It forgets the oldest. */

/* `kind` is KEY_OF_NAME or KEY_OF_TREE. */
void invalidation_note(struct fleet *fleet, char kind, const char *path, size_t length,
                       int64_t timestamp, bool everywhere);
/* Notes that this member is telling the others of an invalidation of the path itself. */
void invalidation_note_own(struct fleet *fleet, const char *path, int64_t timestamp);
/* Notes that the file's object is among the versions that are void. */
void invalidation_note_object(struct fleet *fleet, const struct node *node, int64_t timestamp);
/* What is known of the path itself. */
struct invalidation invalidation_of_name(struct fleet *fleet, const char *path);
/* Sums up what is known of the path and of the directories above it. */
struct invalidation invalidation_of(struct fleet *fleet, const char *path);

/* inquiry.c: one round trip to the cluster. */

/* It starts zeroed. */
struct inquiry {
	struct cluster_lookup *lookups;
	uint64_t *hashes;
	size_t count, room;
};

/* What the records of a path add up to. */
struct verdict {
	struct invalidation invalid;
	struct fleet_record latest; /* that other members have and G4 allows; of kind 0 if none */
	bool contested;             /* the records of other members name more than one version */
};

/* inquiry_send() is called unlocked, and the first two may be. What does not fit is left
 * unanswered. */

/* Asks for the records of the first `length` bytes of the path. */
void inquiry_add(struct inquiry *inquiry, char kind, const char *path, size_t length);
/* Asks for all that a verdict on the path needs, and on its directories beyond `known` bytes. */
void inquiry_add_path(struct inquiry *inquiry, const char *path, size_t known);
void inquiry_send(struct fleet *fleet, struct inquiry *inquiry, const struct cancel *cancel);
void inquiry_free(struct inquiry *inquiry);
/* False if a part of the answer is missing. */
bool inquiry_judge(struct fleet *fleet, const struct inquiry *inquiry, const char *path,
                   struct verdict *out);
/* Notes in the node who holds its version. */
void inquiry_take_holders(struct fleet *fleet, const struct inquiry *inquiry, const char *path,
                          struct node *node);
/* Brings a `cache` file in line with the verdict on its path. False if it is gone now. Waits. */
bool verdict_apply(struct engine *engine, struct node *node, const struct verdict *verdict);

/* announce.c */

enum announce_flag {
	ANNOUNCE_CHECK = 1 << 0,  /* the cluster may know a later version, or an earlier one */
	ANNOUNCE_NOTIFY = 1 << 1, /* others may have an earlier version */
	ANNOUNCE_RENEW = 1 << 2,  /* its record is sent even if it has not changed */
};

/* The value of sharing.announced while the cluster has no record of this member's for the file. */
#define ANNOUNCED_NOTHING 1

/* What sharing.announced is to become. */
uint64_t announcement_summary(const struct fleet *fleet, const struct node *node);
/* Whether the cluster has a record of the present version, which says that it is held. */
bool is_announced_as_held(const struct node *node);
/* Has the node's record brought up to date, after all that is queued. */
void announce_node(struct engine *engine, struct node *node, unsigned flags);
/* Whether a notice about the node is queued. */
bool announcement_notifies(const struct node *node);
/* Queues a record of a removal, with its notice, or with NULL withdraws the path's record. */
void announce_path(struct engine *engine, const char *path, const struct fleet_record *removal);
/* How long a record lasts. */
int64_t record_lifetime(const struct engine *engine);
/* The body of TIMER_ANNOUNCE. Waits. */
int64_t announce_run(struct engine *engine);
void announcements_free(struct fleet *fleet);

/* sweep.c */

/* Has everything checked and announced again, as some announcements or notices are lost. */
void sweep_soon(struct engine *engine);
/* Has the files under a directory announced under its new name. */
void sweep_renamed(struct engine *engine, const struct node *dir);
/* The body of TIMER_SWEEP. Waits. */
int64_t sweep_run(struct engine *engine);

/* copies.c */

/* Makes a file or a directory from a record, under a name that is free. */
MUST_CHECK int copy_make(struct engine *engine, struct node *dir, const char *name,
                         const struct fleet_record *record, struct node **out);
/* Makes a copy a synced file, if the record names an object with its version. Waits. */
void copy_settle_by_record(struct engine *engine, struct node *node,
                           const struct fleet_record *record);
void copies_node_changed(struct engine *engine, struct node *node, unsigned changes);
/* The body of TIMER_COPIES. Waits. */
int64_t copies_run(struct engine *engine);

/* range.c: a run of a file's pages, pinned in memory. */

#define RANGE_PAGES 16

struct range {
	struct node *node; /* held by the caller */
	uint32_t first, count;
	const void *data; /* or NULL, and then the bytes are at their own offset in `fd` */
	int fd;
	uint64_t hashes[RANGE_PAGES];

	/* The rest is range.c's own. */
	struct page *pages[RANGE_PAGES]; /* NULL for a hole */
	struct memory_file *acquired;    /* for `fd` */
	struct memory_window window;
	bool mapped;
	void *copy;
};

/*
 * Fills in the rest of a zeroed range whose first three fields are set. It never downloads: -ENOENT
 * if a page is not local, or the file is being changed. Whatever it returns, range_close() must
 * follow. Waits.
 */
MUST_CHECK int range_open(struct engine *engine, const struct caller *caller, struct range *range);
/* Waits. */
void range_close(struct engine *engine, struct range *range);
/* Works out sharing.checksum for a held node. Waits. */
MUST_CHECK int checksum_compute(struct engine *engine, struct node *node);

/* serve.c */

struct peer_handler serve_handler(struct fleet *fleet);
/* How a request names the node's version. */
void version_format(const struct node *node, char out[PEER_VERSION_MAX]);

/* stream.c */

struct feed_relay stream_relay(struct fleet *fleet);
/* The body of TIMER_STREAM. Waits. */
int64_t stream_run(struct engine *engine);
/* The body of TIMER_NEWS: joins the cluster, and applies the feed's entries. Waits. */
int64_t news_run(struct engine *engine);

/* notices.c */

/* Waits. */
void notice_apply(struct engine *engine, const struct notice *notice);
