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

static int sweep_memory(struct engine *engine)
{
	const struct memory_usage *usage = memory_usage(engine);
	uint64_t *ids = calloc(usage->files + 1, sizeof(*ids));
	size_t count = 0;

	if (!ids)
		return -ENOMEM;
	list_each (link, &usage->resident)
		ids[count++] = memory_file_id(CONTAINER_OF(link, struct resident_file, link)->file);
	int err = sweep_memory_files(engine, ids, count);

	free(ids);
	return err;
}

int resume_files(struct engine *engine, const struct resumption *resumption)
{
	struct replayed *all;
	size_t count;
	int err = journal_replay(engine, &all, &count);

	if (!err)
		err = sweep_memory(engine);
	for (size_t i = 0; !err && i < count; i++)
		take_hold(engine, &all[i]);
	if (!err)
		err = reopen(engine, resumption, all, count);
	for (size_t i = 0; !err && i < count; i++)
		let_go(engine, &all[i]);
	leftovers_await_commit(engine);
	free(all);
	return err;
}
