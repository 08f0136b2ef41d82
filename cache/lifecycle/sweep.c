/* Clearing the memory tier of the files that no node has, at a start. */
#include "cache/lifecycle/private.h"

#include "cache/node/commit.h"
#include "cache/node/walk.h"
#include "cache/space/space.h"

struct shared_file {
	struct memory_file *file;
	uint64_t bytes;
};

struct sweep {
	struct engine *engine;
	const struct memory_ids *wanted;
	struct shared_file *shared;
	size_t shared_count;
};

static int note_shared(struct sweep *sweep, struct memory_file *file)
{
	struct shared_file *shared =
	        reallocarray(sweep->shared, sweep->shared_count + 1, sizeof(*shared));

	if (!shared) {
		memory_file_free(file, false);
		return -ENOMEM;
	}
	sweep->shared = shared;
	shared[sweep->shared_count++] = (struct shared_file){file, leftover_measure(file)};
	return 1;
}

/* Returns 1 for a memory file that must stay, 0 for one that may go, or an error. Unlocked. */
static int is_needed(void *context, uint64_t id)
{
	struct sweep *sweep = context;
	const struct memory_ids *wanted = sweep->wanted;
	struct memory_file *file;

	if (id >= wanted->first_new ||
	    bsearch(&id, wanted->ids, wanted->count, sizeof(id), compare_u64))
		return 1;
	int err = memory_file_adopt(sweep->engine->memory, id, &file);

	if (err)
		return err;
	/* Removing a shared file would be safe too, but its pages would stay and go uncounted. */
	if (memory_is_shared(file))
		return note_shared(sweep, file);
	memory_file_free(file, false);
	return 0;
}

int sweep_memory_files(struct engine *engine, struct memory_ids *wanted)
{
	struct sweep sweep = {.engine = engine, .wanted = wanted};
	struct facts *facts = stored_facts(engine);

	engine_unlock(engine);
	qsort(wanted->ids, wanted->count, sizeof(*wanted->ids), compare_u64);
	int err = memory_sweep(engine->memory, is_needed, &sweep);

	engine_lock(engine);
	for (size_t i = 0; i < sweep.shared_count; i++) {
		/* A new catalog numbers its files from 1 again, and must not reuse this one's name.
		 */
		facts->next_id = max_u64(facts->next_id, memory_file_id(sweep.shared[i].file) + 1);
		int added =
		        leftovers_add_measured(engine, sweep.shared[i].file, sweep.shared[i].bytes);

		err = err ? err : added;
	}
	free(sweep.shared);
	return err;
}
