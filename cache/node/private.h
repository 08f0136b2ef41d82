/* What only this module's files share. */
#pragma once

#include "cache/node/commit.h"

/* One --class or --set. */
struct override {
	char *path;
	struct settings settings;
};

/* Guarded by the engine's lock. */
struct nodes {
	struct node *root;
	struct table by_ino, by_name, by_key;
	struct node_lists lists;
	uint64_t trimmed_to, trimmed_batch; /* as of the last nodes_trim() */
	struct list changed; /* nodes whose changes are yet to be applied, each held */

	struct override *overrides;
	size_t override_count;
	bool walk_due; /* some directory may have ROW_WALK */

	struct facts facts;
	struct totals totals;
	struct commit_status commits;
	struct list dirty; /* the nodes of the open batch */
	bool syncing;
	bool recovered, memory_valid; /* recovery is over; the memory tier is marked as valid */

	struct list deferred_frees[2]; /* versions that wait for a commit, and for a sync */
	struct list with_dead_slots;
	unsigned freeing_slots; /* threads that are giving slots back */

	struct memory_usage usage;
	struct list dead; /* resident files that have lost their nodes */
};

/* node.c */

/* NULL if it would have to be read from the catalog. */
struct node *node_in_memory(struct engine *engine, uint64_t ino);

/* version.c */

bool versions_match(const struct version *a, const struct version *b);
uint64_t versions_disk_bytes(const struct node *node);
MUST_CHECK int version_encode(const struct node *node, const struct version *version,
                              struct blob *out);
MUST_CHECK int version_decode(struct node *node, struct blob blob, struct version **out);

/* settings.c */

/* Some directory has this ttl, or 0 for none. The shortest sets the pace of expiry. */
void expiry_note_ttl(struct engine *engine, int64_t ttl);

/* commit.c */

/* The node's row is to be written by the next commit. */
void node_mark_dirty(struct engine *engine, struct node *node);
/* Releases the versions that the catalog has let go of, or with `all`, every one. */
void deferred_frees_release(struct engine *engine, bool all);

/* classify.c */

/* The upload queue that the node's state calls for. */
enum queue node_queue(const struct engine *engine, const struct node *node);

/* slots.c */

/* Gives the content at least `count` slots, the new ones free. */
MUST_CHECK int slots_extend(struct content *content, uint32_t count);

/* resident.c */

/* Forgets every resident file, and leaves the memory tier as it is. */
void resident_files_free(struct engine *engine);
