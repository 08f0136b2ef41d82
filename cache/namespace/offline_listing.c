/* Listing a directory while the catalog is offline: its rows, overridden by the nodes in memory. */
#include "cache/namespace/private.h"

#include "cache/core/health.h"
#include "cache/node/offline.h"
#include "cache/node/walk.h"
#include "util/text.h"

#define ROWS_AT_ONCE 64

/* The first `room` entries after a name, in order. */
struct merge {
	const struct node *dir;
	const char *after;
	struct dir_entry *entries;
	size_t count, room;
};

static void insert(struct merge *merge, uint64_t ino, uint32_t mode, const char *name)
{
	struct dir_entry *entries = merge->entries;
	size_t at = merge->count;

	while (at && strcmp(entries[at - 1].name, name) > 0)
		at--;
	if (at == merge->room || (at && !strcmp(entries[at - 1].name, name)))
		return;
	merge->count += merge->count < merge->room;
	memmove(&entries[at + 1], &entries[at], (merge->count - 1 - at) * sizeof(*entries));
	entries[at] = (struct dir_entry){.ino = ino, .type = mode & S_IFMT};
	text_copy(entries[at].name, sizeof(entries[at].name), name);
}

static int insert_row(void *context, uint64_t ino, uint32_t mode, const char *name)
{
	insert(context, ino, mode, name);
	return 0;
}

static void insert_child(void *context, struct node *node)
{
	struct merge *merge = context;

	if (node->parent == merge->dir && strcmp(node->row.name, merge->after) > 0)
		insert(merge, node->row.ino, node->row.mode, node->row.name);
}

/* A node that is in memory now may have left it by the time that the nodes are visited. */
static bool is_current(struct engine *engine, uint64_t dir, const struct dir_entry *row)
{
	const struct node *node = node_in_memory(engine, row->ino);

	return node ? node->row.parent == dir && !strcmp(node->row.name, row->name)
	            : !name_was_guessed(engine, dir, row->name);
}

/* Waits. */
static int merge_rows(struct engine *engine, struct merge *merge)
{
	struct dir_entry entries[ROWS_AT_ONCE];
	char after[NAME_MAX + 1];
	uint64_t dir = merge->dir->row.ino;
	int err = 0;

	text_copy(after, sizeof(after), merge->after);
	for (bool more = true; !err && more && merge->count < merge->room;) {
		struct merge rows = {.entries = entries, .room = ROWS_AT_ONCE};

		err = rows_each_after(engine, dir, after, rows.room, insert_row, &rows);
		for (const struct dir_entry *row = entries; row < entries + rows.count; row++) {
			if (is_current(engine, dir, row))
				insert(merge, row->ino, row->type, row->name);
			text_copy(after, sizeof(after), row->name);
		}
		more = rows.count == rows.room;
	}
	return err;
}

int dir_list_offline(struct engine *engine, const struct node *dir, const char *after,
                     struct dir_entry *entries, size_t *count)
{
	struct merge merge = {.dir = dir, .after = after, .entries = entries, .room = *count};
	bool cache = dir->class == CLASS_CACHE;
	bool waits = !cache && drive_is_frozen(engine, &engine->drives[CATALOG_DRIVE]);
	int err = waits ? drive_await_return(engine, NULL, CATALOG_DRIVE) : 0;

	if (!err && !(cache && names_are_guessed(engine)))
		err = merge_rows(engine, &merge);
	nodes_each(engine, insert_child, &merge);
	*count = merge.count;
	return cache ? 0 : err;
}
