/*
 * Counting what lies under each directory that has settings, for max-size and remote-size. This
 * module only counts. cache/space/quotas.h and cache/admin/remote_size.c enforce the bounds.
 *
 *   account   the sums of one such directory. Accounts nest as their directories do.
 *   usage     what one file counts, in the account of the nearest such directory above it
 *   bound     an account that has a max-size
 *   local     said of bytes in memory or on disk. A page that is in both counts once.
 *   kind      of usage: whether, and when, a file's local bytes can be given up
 *
 * The catalog stores each file's usage with its row, and the sums with the summary. So a start
 * reads the sums, and a crash leaves them matching the rows.
 *
 * M1  An account's total is the live usage of its files in memory, the stored usage of its
 *     other files, and the totals of the accounts nested in it.
 * M2  The stored usage counts the committed version, which is what loading the node gives. A node
 *     whose stored usage is out of date in any other way is dirty.
 * M3  A file or an account moves to another account when it is next looked at. After a change to a
 *     directory above it, that is at the latest in the walk that settings.h describes.
 * M4  An account whose total is not zero is in memory, and holds its directory if that exists.
 * M5  A removed file counts for as long as a client has it open.
 */
#pragma once

#include "cache/catalog/usage.h"
#include "cache/node/node.h"

/* How far the search for the files that no policy knows has got in one account. */
struct account_scan {
	struct position cursor;
	int64_t end; /* it stops at files used after this; 0 while there is no scan */
	bool peeked; /* the file at the cursor is yet to be looked at */
	bool below;  /* this account or a nested one may have a scan */
};

struct account {
	uint64_t ino;                   /* of its directory */
	struct node *dir;               /* NULL once that is gone, or while it is not in memory */
	struct account *parent;         /* the one that it is nested in, or NULL */
	uint64_t max_size, remote_size; /* 0 for none */
	struct usage total;

	struct table_link by_ino;
	struct list link, sibling_link, children;
	struct list local_link, remote_link; /* in accounts.local_due and accounts.remote_due */
	uint32_t references;
	bool active; /* its directory has settings, so files join it */
	bool holds_dir;
	uint64_t turnover; /* remote bytes that have been added since it last set `turned_over` */

	/* For cache/space/quotas.c. */
	struct account_scan scan;
	struct policy *policy; /* of a bound that has been used in this run; may be NULL */
	uint32_t policy_entries;
	uint64_t wanted;  /* the room that reading ahead has lacked */
	uint64_t ceiling; /* while it is being brought down to max_size, what writers may fill */
	uint64_t planned, plan; /* the bytes that the request `plan` is about to pin */
	bool insisting;         /* a scan for every file that can go has had to stop halfway */
	bool warned;            /* that what cannot be evicted exceeds max_size */
	int64_t failed_at;      /* when the upload of a `keep` file under it last failed, or 0 */
	int64_t failing_since;  /* when that run of failures began, or a writer last made room */

	/* For cache/admin/remote_size.c. */
	int64_t collect_at; /* 0 while it is within remote_size */
	/* After a round that could not get within it, the next waits for this time or this size. */
	int64_t stuck_until;
	uint64_t stuck_bytes;
	struct lease *lease; /* on the heap; NULL until it is first asked for */
};

/* Guarded by the engine's lock. */
struct accounts {
	struct table by_ino;
	struct list all;
	/* Those that may be over their max_size or remote_size. Each list has a reference. */
	struct list local_due, remote_due;
	size_t bounds;
	uint64_t policy_entries; /* of all their policies */
	bool stored;             /* usage is stored, which it is not in a catalog of format 1 */
	bool turned_over;        /* some account has taken in an eighth of its remote_size */
};

struct accounts *accounts_of(const struct engine *engine);

#define each_account(at, engine)                                      \
	for (struct account * (at) = account_after(engine, NULL); at; \
	     (at) = account_after(engine, at))
/* The next in accounts.all, or with NULL the first. NULL at the end. */
struct account *account_after(const struct engine *engine, const struct account *account);

/* A directory's own account or the nearest above it, or the one that a file is in. May be NULL. */
struct account *account_of(const struct node *node);
/* The nearest bound, from this account up. Both may be NULL. */
struct account *bound_of(struct account *account);
#define each_bound(bound, from) \
	for (struct account * (bound) = bound_of(from); bound; (bound) = bound_of((bound)->parent))
uint64_t account_local_bytes(const struct account *account);
/* A pointer to an account is good across a wait only between these two. */
struct account *account_hold(struct account *account);
void account_release(struct engine *engine, struct account *account);
/* Puts the bound on accounts.local_due, and wakes the timer that looks at that. */
void account_needs_room(struct engine *engine, struct account *bound);
/* Steps through `top` and the accounts nested in it, or without `descend`, past those in this. */
struct account *account_next_within(const struct account *top, struct account *account,
                                    bool descend);
/* Starts the scan of this account, and of those nested in it, from the beginning. */
void account_rescan(struct account *account, int64_t end);

/* Brings a file's usage up to date. changes.c and the functions of pages.c do that. */
void node_recount(struct engine *engine, struct node *node);
/* Puts a new file that has no name in the account of the directory that it is meant for. */
void node_join_account(struct engine *engine, struct node *node, const struct node *dir);
/* Call after changing a page's charge, slot or `saved`. */
void page_recount(struct engine *engine, struct page *page);

/* For the rest of this module. */

MUST_CHECK int accounts_create(struct engine *engine);
void accounts_destroy(struct engine *engine);
/* Reads the sums, before any node is loaded. */
MUST_CHECK int accounts_read(struct engine *engine);
/* Loads their directories (M4), once the start has restored the nodes. */
MUST_CHECK int accounts_load_dirs(struct engine *engine);
/* NULL if it is not in memory. */
struct account *account_find(const struct engine *engine, uint64_t ino);
/* usage_add() to the account, which may be NULL, and to those that it is nested in. */
void account_add(struct engine *engine, struct account *account, const struct usage *usage,
                 uint64_t sign);
/* account_rescan() without the nested ones. */
void account_restart_scan(struct account *account, int64_t end);
/* Call when the directory has new settings or a new place, or has been loaded. */
MUST_CHECK int dir_update_account(struct engine *engine, struct node *dir);
/* Call when a walk has brought all that is under the directory up to date. */
void accounts_note_walk(struct engine *engine, const struct node *dir);
/* Call once a node has been loaded, and before it is freed. */
void node_enter_account(struct engine *engine, struct node *node);
void node_leave_account(struct engine *engine, struct node *node);
/* Works out the usage to commit, once the committed version is settled, and notes it. */
struct file_usage node_store_usage(struct engine *engine, struct node *node);
/* What a page counts. */
uint32_t page_local_bytes(const struct page *page);
/* Works every total out again, from the nodes and the rows. It is for the tests. */
MUST_CHECK int accounts_check(struct engine *engine, struct problem *problem);
