/* Clearing the memory tier of the files that no node has, at a start. */
#include "cache/lifecycle/private.h"

#include "cache/node/commit.h"
#include "cache/space/space.h"

struct sweep {
	struct engine *engine;
	const uint64_t *ids; /* sorted */
	size_t count;
};

static int compare_ids(const void *a, const void *b)
{
	uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

	return (first > second) - (first < second);
}

/* Returns 1 for a memory file that must stay, 0 for one that may go, or an error. */
static int is_needed(void *context, uint64_t id)
{
	const struct sweep *sweep = context;
	struct engine *engine = sweep->engine;
	struct memory_file *file;

	if (bsearch(&id, sweep->ids, sweep->count, sizeof(id), compare_ids))
		return 1;
	int err = memory_file_adopt(engine->memory, id, &file);

	if (err)
		return err;
	/* Removing a shared file would be safe too, but its pages would stay and go uncounted. */
	if (!memory_is_shared(file)) {
		memory_file_free(file, false);
		return 0;
	}
	/* A new catalog numbers its files from 1 again, and must not reuse this one's name. */
	stored_facts(engine)->next_id = max_u64(stored_facts(engine)->next_id, id + 1);
	err = leftovers_add(engine, file);
	return err ? err : 1;
}

int sweep_memory_files(struct engine *engine, uint64_t *ids, size_t count)
{
	struct sweep sweep = {engine, ids, count};

	qsort(ids, count, sizeof(*ids), compare_ids);
	return memory_sweep(engine->memory, is_needed, &sweep);
}
