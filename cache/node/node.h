/* The tree of nodes in memory. */
#pragma once

#include "cache/node/content.h"
#include "util/table.h"

/* How long a removed file stays readable, unless the kernel forgets it first. */
#define GRACE_PERIOD SECOND
/* An upload waits this long after a change, which is enough for a temporary name to be renamed. */
#define UPLOAD_DELAY SECOND

enum node_state {
	NODE_UNLINKED = 1 << 0,
	NODE_VANISHED = 1 << 1, /* unlinked, and not by the kernel */
	NODE_IN_CATALOG = 1 << 2,
	NODE_PAGES_CHANGED = 1 << 3, /* its pages are not as recorded */
	NODE_FROZEN = 1 << 4,        /* a truncation has it to itself */
	NODE_WRITING_BACK = 1 << 5,
	NODE_FREEING_SLOTS = 1 << 6,
	NODE_DISPATCHED = 1 << 7,
	NODE_SENDING = 1 << 8,        /* a write to its key is being prepared or is in flight */
	NODE_UPLOAD_BLOCKED = 1 << 9, /* trying that write again will not help */
	NODE_LISTED = 1 << 10,        /* a directory whose names are all known */
	NODE_PREFETCHED = 1 << 11,
	NODE_WRITTEN = 1 << 12, /* changed by writers that are still there */
	NODE_WARMING = 1 << 13,
	NODE_ANONYMOUS = 1 << 14,    /* unlinked because it has yet to get its name */
	NODE_HEAL_COUNTED = 1 << 15, /* counted as such, however many of its pages were bad */
};

/* What has happened to a node. Every change has its class and its upload queue brought up to date.
 */
enum change {
	CHANGED_STATE = 1 << 0, /* something that is not stored, or that need not be at once */
	CHANGED_ROW = 1 << 1,   /* a field of its row, which is to be committed */
	CHANGED_PAGES = 1 << 2, /* its pages, which are to become its committed version */
	CHANGED_USERS =
	        1 << 3, /* a handle, a loan or a job has let go, or its name or pin is new */
	CHANGED_WRITERS = 1 << 4,     /* its last writer has left */
	CHANGED_REMOVED = 1 << 5,     /* it has lost its name for good */
	CHANGED_LEFT_MEMORY = 1 << 6, /* its resident file has been detached */
	CHANGED_OBJECT_SEEN = 1 << 7, /* the bucket shows something unexpected at a key in doubt */
	CHANGED_QUEUE = 1 << 8, /* it has moved to another upload queue; only node/ sets this */
};

/* Why a node's upload is not done. Most nodes never need one. */
struct retry_state {
	unsigned failures;
	int64_t blocked_since; /* by another node's key */
	char why[200];
};

struct node {
	struct row row;
	struct node *parent;
	struct table_link by_ino, by_name, by_key;
	struct list link; /* in engine->nodes */
	struct list changed_link, dirty_link, unsaved_link, dead_slots_link, grace_link;
	struct settings *settings; /* of a directory that has any, options included */
	struct retry_state *retry;
	struct content content; /* of a regular file */

	uint64_t batch; /* the commit that has its latest change */
	int64_t unsaved_since;
	int64_t delayed_at, upload_due;
	int64_t miss_until;
	int64_t uncached_until; /* the kernel may not cache its name before this */
	int64_t grace_until;    /* until then, the kernel may open it by a name that it has lost */
	uint64_t uploaded_revision;
	uint32_t holds; /* children, handles, jobs and callers */
	uint32_t handles, writers, daemon_routes, remote_fsyncs;
	uint16_t state;
	uint16_t changes; /* enum change: those whose consequences are yet to be applied */
	uint8_t class;
};

/* Lists of nodes. Other modules only read them. */
struct node_lists {
	struct list all;      /* every node in memory, least recently used first */
	struct list unsaved;  /* files that need a write-back, oldest first */
	struct list in_grace; /* removed files, oldest first; each counts as having a handle */
	uint64_t unsaved_count;
};

/* A node's path, for a message. */
struct display_path {
	char text[512];
};

static inline bool is_file(const struct node *node)
{
	return S_ISREG(node->row.mode);
}

static inline bool is_dir(const struct node *node)
{
	return S_ISDIR(node->row.mode);
}

static inline bool is_linked(const struct node *node)
{
	return !(node->state & NODE_UNLINKED);
}

static inline bool is_synced(const struct node *node)
{
	return node->row.flags & ROW_SYNCED;
}

static inline struct disk_name disk_name_of(const struct node *node)
{
	return (struct disk_name){node->row.ino, node->row.store};
}

/* Whether the kernel or a client may be changing the memory file. */
static inline bool is_mapped_writable(const struct node *node)
{
	return node->content.resident && node->content.resident->loan.mapped_writable;
}

/* Whether its bytes may be in a state that nobody has closed, or asked to have sent. */
static inline bool is_half_written(const struct node *node)
{
	return node->writers && !node->remote_fsyncs &&
	       (node->state & NODE_WRITTEN || is_mapped_writable(node));
}

/* Then only content_import_writes() knows the file's size. */
static inline bool has_direct_writer(const struct node *node)
{
	return is_mapped_writable(node) && node->content.resident->loan.direct;
}

/* node.c */

int node_wait(struct engine *engine, const struct node *node, const struct caller *caller);
void node_signal(struct engine *engine, const struct node *node);
/* Lets others in, in the middle of a long job. */
void engine_yield(struct engine *engine);
/* Any node, unlinked or not. -ESTALE if there is none, and -EUCLEAN if its row is damaged. */
MUST_CHECK int node_get(struct engine *engine, uint64_t ino, struct node **out);
/* One that a client may still use. */
MUST_CHECK int node_get_live(struct engine *engine, uint64_t ino, struct node **out);
MUST_CHECK int node_child(struct engine *engine, struct node *dir, const char *name,
                          struct node **out);
MUST_CHECK int node_with_key(struct engine *engine, const char *key, struct node **out);
/* It has no name yet. */
MUST_CHECK int node_new(struct engine *engine, mode_t mode, struct node **out);
struct node *node_hold(struct node *node);
void node_release(struct node *node);
/* Takes over `name`, which is on the heap. */
void node_link(struct engine *engine, struct node *node, struct node *dir, char *name);
void node_unlink(struct engine *engine, struct node *node);
/* Takes over `key` and `etag`, which may be NULL, and forgets the rest about the old object. */
void node_set_key(struct engine *engine, struct node *node, char *key, char *etag);
void node_swap_keys(struct engine *engine, struct node *a, struct node *b);
uint64_t name_hash(uint64_t parent, const char *name);
uint64_t key_hash(const char *key);
/* Notes what the node's key now holds. */
MUST_CHECK int node_set_object(struct engine *engine, struct node *node,
                               const struct remote_object *object);
MUST_CHECK int node_path(const struct node *node, char *out, size_t size);
size_t node_path_length(const struct node *node);
bool node_is_under(const struct node *node, const struct node *top);
struct display_path node_display_path(const struct node *node);
/* Frees idle nodes while there are too many. */
void nodes_trim(struct engine *engine);
MUST_CHECK int nodes_create(struct engine *engine);
/* Frees every node, and leaves the files and the catalog as they are. */
void nodes_destroy(struct engine *engine);
const struct node_lists *node_lists(const struct engine *engine);
size_t nodes_in_memory(const struct engine *engine);

/* classify.c */

/* Its object is not what it should be, and it has no need of it. */
void node_upload_again(struct engine *engine, struct node *node);
/* Whether the node belongs in the bucket; and whether, beyond that, it has yet to be sent. */
bool node_is_uploaded(const struct engine *engine, const struct node *node);
bool node_is_unsent(const struct engine *engine, const struct node *node);
bool node_is_droppable(const struct node *node);
/* Unlinks it for good. `unseen`: the kernel did not ask for that, and must be told. */
void node_remove(struct engine *engine, struct node *node, bool unseen);
void node_invalidate(struct engine *engine, const struct node *node);
/* Tells the watcher that the name no longer leads where it did. */
void name_invalidate(struct engine *engine, uint64_t parent, const char *name);
/* Puts its upload off. */
void node_delay_upload(struct node *node, int64_t delay);

/* directory.c */

/* An entry was added or removed by a client. */
void dir_changed(struct engine *engine, struct node *dir);
/* Makes a node under a name that is free, with the directory's owner and modes. */
MUST_CHECK int node_make_default(struct engine *engine, struct node *dir, const char *name,
                                 mode_t type, struct node **out);
/* What a new name would replace, or NULL. */
MUST_CHECK int node_child_if_any(struct engine *engine, struct node *dir, const char *name,
                                 struct node **out);

/* grace.c */

/* The library has given the file its name, and may have replaced another. */
void grace_note_put(struct node *node, bool replaces);
/* The kernel has looked the file up. Returns whether it must not cache the name. */
bool grace_note_lookup(struct node *node);
/* Before a client removes the node. */
void grace_begin(struct engine *engine, struct node *node, const struct caller *remover);
/* Ends the periods that are over by `now`. Returns when the next one is, or 0. */
int64_t grace_expire(struct engine *engine, int64_t now);

/* changes.c */

/* Says what has happened to the node, as a mask of enum change. */
void node_changed(struct engine *engine, struct node *node, unsigned changes);
/*
 * Applies the node's changes now, for a caller that is about to read its class or its queue. It
 * also catches up with settings that have changed in a directory above.
 */
void node_refresh(struct engine *engine, struct node *node);
/* Applies every pending change. */
void nodes_apply_changes(struct engine *engine);

/* invariants.c */

/* Checks the bookkeeping, given how many handles are open and how many pages are being saved. */
MUST_CHECK int nodes_check(const struct engine *engine, uint64_t handles, unsigned saves,
                           struct problem *problem);

/* root.c */

/* Loads the root, or makes it if the catalog is new. */
MUST_CHECK int root_load(struct engine *engine, const struct engine_config *config);
struct node *root_node(const struct engine *engine);
