/*
 * Sparing the `cache` files that have just been written (S8). The policies may rank such a file
 * lowest, as the tail of a chain. It is then passed over, and is the next victim once it has left
 * this list.
 */
#include "cache/space/private.h"

#include "cache/policy/policy.h"

/* The longest that a file is fresh. */
#define FRESH_PERIOD (2 * SECOND)
/* Where clients rename their files, a writer who needs a file's room waits this long for that. */
#define RENAME_TIMEOUT (500 * MILLISECOND)
/* Clients are taken to rename their files for this long after one has. */
#define RENAME_HABIT (600 * SECOND)
/* Each spared file takes the place of a better one, so more stay only to wait for their renames. */
#define USUAL_COUNT 32

/* The newest is the likeliest, so the search starts there. NULL if the file is not listed. */
static struct fresh_file *find(struct fresh *fresh, uint64_t ino)
{
	for (size_t i = fresh->count; i--;)
		if (fresh->files[i].ino == ino)
			return &fresh->files[i];
	return NULL;
}

static void take_out(struct fresh *fresh, struct fresh_file *file)
{
	fresh->bytes -= file->size;
	fresh->count--;
	fresh->any_spared &= fresh->count > 0;
	memmove(file, file + 1, (size_t)(fresh->files + fresh->count - file) * sizeof(*file));
}

/* The file may have been admitted again meanwhile, and would then keep its place. */
static void make_next_victim(struct policy *policy, const struct fresh_file *file)
{
	policy_remove(policy, file->name_hash, file->ino);
	policy_admit(policy, file->name_hash, file->ino, file->size, true);
}

/* Takes the file off the list, and gives it back to each policy that had chosen it. */
static void release(struct engine *engine, struct fresh_file *file)
{
	struct space *space = engine->space;
	const struct node *node = file->spared_in_memory ? node_in_memory(engine, file->ino) : NULL;

	if (node && node->content.resident)
		make_next_victim(space->memory_policy, file);
	if (file->spared_on_disk)
		make_next_victim(space->disk_policy, file);
	take_out(&space->fresh, file);
}

/*
 * Among the files that the tier has spared, or all for TIER_NONE, the oldest that has been renamed,
 * or else the oldest. NULL if there is none.
 */
static struct fresh_file *next_to_leave(struct fresh *fresh, enum tier tier)
{
	struct fresh_file *oldest = NULL;

	for (struct fresh_file *file = fresh->files; file < fresh->files + fresh->count; file++) {
		if ((tier == TIER_MEMORY && !file->spared_in_memory) ||
		    (tier == TIER_DISK && !file->spared_on_disk))
			continue;
		if (file->renamed)
			return file;
		oldest = oldest ? oldest : file;
	}
	return oldest;
}

static bool awaits_rename(const struct fresh *fresh, const struct fresh_file *file)
{
	int64_t now = clock_now();

	return !file->renamed && now < fresh->renames_until &&
	       now - file->written_at < RENAME_TIMEOUT;
}

enum freshness fresh_state(struct engine *engine, const struct node *node)
{
	struct fresh *fresh = &engine->space->fresh;
	const struct fresh_file *file = is_synced(node) ? NULL : find(fresh, node->row.ino);

	if (!file || clock_now() - file->written_at > FRESH_PERIOD)
		return NOT_FRESH;
	return awaits_rename(fresh, file) ? FRESH_UNTIL_RENAMED : FRESH;
}

bool fresh_release_for(struct engine *engine, enum tier tier)
{
	struct fresh *fresh = &engine->space->fresh;
	struct fresh_file *file = next_to_leave(fresh, tier);

	if (!file || awaits_rename(fresh, file))
		return false;
	release(engine, file);
	return true;
}

void fresh_expire(struct engine *engine)
{
	struct fresh *fresh = &engine->space->fresh;

	while (fresh->count && clock_now() - fresh->files[0].written_at > FRESH_PERIOD)
		release(engine, &fresh->files[0]);
}

void fresh_add(struct engine *engine, const struct node *node)
{
	struct fresh *fresh = &engine->space->fresh;
	const struct fresh_file *earlier = find(fresh, node->row.ino);
	bool renamed = earlier && earlier->renamed;

	fresh_remove(engine, node);
	if (fresh->count == COUNT_OF(fresh->files))
		release(engine, next_to_leave(fresh, TIER_NONE));
	/* A stream of new files must not push out all those that are read again and again. */
	while ((fresh->count >= USUAL_COUNT || fresh->bytes > engine->memory_budget.limit / 2) &&
	       fresh_release_for(engine, TIER_NONE))
		;
	fresh->files[fresh->count++] = (struct fresh_file){.ino = node->row.ino,
	                                                   .name_hash = node->by_name.hash,
	                                                   .size = node->row.size,
	                                                   .written_at = clock_now(),
	                                                   .renamed = renamed};
	fresh->bytes += node->row.size;
}

void fresh_note_read(struct engine *engine, const struct node *node)
{
	struct fresh *fresh = &engine->space->fresh;
	struct fresh_file *file = fresh->any_spared ? find(fresh, node->row.ino) : NULL;

	if (file)
		file->spared_in_memory = file->spared_on_disk = false;
}

void fresh_remove(struct engine *engine, const struct node *node)
{
	struct fresh_file *file = find(&engine->space->fresh, node->row.ino);

	if (file)
		take_out(&engine->space->fresh, file);
}

void fresh_note_rename(struct engine *engine, const struct node *node)
{
	struct fresh *fresh = &engine->space->fresh;

	if (node->class != CLASS_CACHE || !is_file(node))
		return;
	/* The kernel reports a close in the background, so the rename may overtake it. */
	if (node->writers)
		fresh_add(engine, node);
	struct fresh_file *file = find(fresh, node->row.ino);

	if (file) {
		file->renamed = true;
		file->name_hash = node->by_name.hash;
	}
	fresh->renames_until = clock_now() + RENAME_HABIT;
}

bool fresh_spare(struct engine *engine, const struct node *node, enum tier tier)
{
	struct fresh_file *file =
	        is_synced(node) ? NULL : find(&engine->space->fresh, node->row.ino);

	if (file) {
		engine->space->fresh.any_spared = true;
		file->spared_in_memory |= tier == TIER_MEMORY;
		file->spared_on_disk |= tier == TIER_DISK;
	}
	return file != NULL;
}
