/*
 * Counting the memory files of the last run that other processes still hold or map.
 *
 * Their pages cannot be freed, so they lower the memory budget. They keep their names until a lease
 * shows that nobody holds them, so that the start after another crash finds them too.
 */
#include "cache/space/private.h"

#include "cache/node/commit.h"

#define CHECK_EVERY (500 * MILLISECOND)

struct leftover {
	struct list link;
	struct memory_file *file;
};

static void leftover_free(struct leftover *leftover, bool remove)
{
	list_remove(&leftover->link);
	memory_file_free(leftover->file, remove);
	free(leftover);
}

void leftovers_free(struct engine *engine)
{
	list_each (link, &engine->space->leftovers.files)
		leftover_free(CONTAINER_OF(link, struct leftover, link), false);
}

/* Returns at least 1, so that leftovers_bytes() also says whether there is any leftover. */
uint64_t leftover_measure(struct memory_file *file)
{
	uint64_t bytes = 0;

	return memory_allocated(file, &bytes) || !bytes ? 1 : bytes;
}

int leftovers_add(struct engine *engine, struct memory_file *file)
{
	return leftovers_add_measured(engine, file, leftover_measure(file));
}

int leftovers_add_measured(struct engine *engine, struct memory_file *file, uint64_t bytes)
{
	struct leftover *leftover = calloc(1, sizeof(*leftover));

	if (!leftover) {
		memory_file_free(file, false);
		return -ENOMEM;
	}
	leftover->file = file;
	list_append(&engine->space->leftovers.files, &leftover->link);
	engine->space->leftovers.bytes += bytes;
	return 0;
}

void leftovers_await_commit(struct engine *engine)
{
	engine->space->leftovers.batch = commit_status(engine)->open_batch;
}

uint64_t leftovers_bytes(const struct engine *engine)
{
	return engine->space->leftovers.bytes;
}

void leftovers_collect(struct engine *engine)
{
	struct leftovers *leftovers = &engine->space->leftovers;
	/* Without leases nothing shows when a file is released, and removing it is always safe. */
	bool can_tell = memory_facts(engine->memory)->leases;
	uint64_t bytes = 0;

	if (!leftovers->bytes || commit_status(engine)->committed_batch < leftovers->batch ||
	    clock_now() - leftovers->checked_at < CHECK_EVERY)
		return;
	engine_unlock(engine);
	list_each (link, &leftovers->files) {
		struct leftover *leftover = CONTAINER_OF(link, struct leftover, link);

		if (can_tell && memory_is_shared(leftover->file))
			bytes += leftover_measure(leftover->file);
		else
			leftover_free(leftover, true);
	}
	engine_lock(engine);
	leftovers->checked_at = clock_now();
	if (bytes < leftovers->bytes) {
		/* Pinned files may have found no room so far. */
		engine->hooks->load_pinned(engine, 0);
		engine->memory_budget.measured_at = 0;
	}
	leftovers->bytes = bytes;
}
