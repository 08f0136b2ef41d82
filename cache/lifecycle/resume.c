/*
 * Carrying on from the journal of a process that was killed under a live mount. Unlike recover.c,
 * this loses nothing and leaves every memory file where it is, as the kernel is still using them.
 *
 * Each restored file counts as open for writing until the handles that remain have been opened
 * again. Letting go of it then does whatever the close of any other handle would have done.
 */
#include "cache/lifecycle/private.h"

#include "cache/loan/loan.h"
#include "cache/namespace/namespace.h"
#include "cache/node/commit.h"
#include "cache/node/journal.h"
#include "cache/node/offline.h"
#include "cache/space/space.h"

static void take_hold(struct engine *engine, const struct replayed *replayed)
{
	struct node *node = replayed->node;

	if (!is_file(node))
		return;
	node->handles++;
	node->writers++;
	/* The journal does not say where the complete version ended, so it takes in the appends. */
	if (!(node->row.flags & ROW_REWRITTEN))
		content_note_complete(engine, node);
	if (replayed->loan.lent)
		loan_resume(engine, node, &replayed->loan);
	if (replayed->lost)
		content_fail_writers(engine, node, -EIO);
}

/* Waits. */
static void let_go(struct engine *engine, const struct replayed *replayed)
{
	struct node *node = replayed->node;

	if (is_file(node)) {
		if (replayed->loan.lent)
			loan_resume_end(engine, node, &replayed->loan);
		node_writer_left(engine, node);
		node->handles--;
	}
	node_changed(engine, node, CHANGED_USERS);
	node_release(node);
}

static bool is_lost(const struct replayed *all, size_t count, const struct node *node)
{
	for (size_t i = 0; node->content.write_error && i < count; i++)
		if (all[i].node == node)
			return all[i].lost;
	return false;
}

/* A file that cannot be found again costs only its own handles. */
static int reopen(struct engine *engine, const struct resumption *resumption,
                  const struct replayed *all, size_t count)
{
	int err = 0;

	for (size_t i = 0; err != -ENOMEM && i < resumption->file_count; i++) {
		struct resumed_file *file = &resumption->files[i];
		struct node *node;

		file->handle = NULL;
		err = node_get(engine, file->ino, &node);
		if (!err)
			err = is_lost(all, count, node)
			              ? -EIO
			              : handle_resume(engine, node, file, resumption->passthrough);
		if (err)
			log_error("cannot open a file again for its program: %s", strerror(-err));
	}
	return err == -ENOMEM ? err : 0;
}

static int stop_at_first(void *context, uint64_t ino)
{
	(void)context, (void)ino;
	return 1;
}

/* If the last process ended with its catalog offline, any new name may have been a guess (C8). */
static void resume_guesses(struct engine *engine, const struct replayed *all, size_t count)
{
	if (!memory_each_withdrawn(engine->memory, stop_at_first, NULL))
		return;
	for (size_t i = 0; i < count; i++)
		if (all[i].node->parent)
			guess_add(engine, all[i].node);
}

int resume_files(struct engine *engine, const struct resumption *resumption)
{
	struct replayed *all;
	size_t count;
	int err = journal_replay(engine, &all, &count);

	for (size_t i = 0; !err && i < count; i++)
		take_hold(engine, &all[i]);
	if (!err)
		resume_guesses(engine, all, count);
	if (!err)
		err = reopen(engine, resumption, all, count);
	for (size_t i = 0; !err && i < count; i++)
		let_go(engine, &all[i]);
	free(all);
	return err;
}

int64_t resume_in_background(struct engine *engine)
{
	struct memory_ids wanted = {0};
	int err = journal_replay_rest(engine);

	/* The catalog may still point to a memory file that the last process had given up (V2). */
	if (!err)
		err = commit(engine);
	if (!err)
		err = journal_memory_ids(engine, &wanted);
	if (err)
		return clock_now() + SECOND;
	journal_end_replay(engine);
	err = sweep_memory_files(engine, &wanted);
	free(wanted.ids);
	if (err)
		log_warn("cannot clear the memory tier of stray files: %s", strerror(-err));
	engine->memory_budget.measured_at = 0;
	timer_wake(engine, TIMER_RECLAIM_MEMORY, 0);
	return 0;
}
