/*
 * Names that were given out in `cache` directories while the catalog could not say whether it had
 * them (C8). A row that turns out to have such a name is an older version, and is removed.
 */
#include "cache/node/private.h"

#include "cache/core/health.h"
#include "cache/node/filter.h"
#include "util/text.h"

/* Beyond one for each file that memory may hold, so many dirty nodes are too many (C7). */
#define SPARE_DIRTY_NODES 32768

struct guess {
	struct list link;
	struct table_link by_name;
	uint64_t parent;
	char name[];
};

bool catalog_is_unreadable(const struct engine *engine)
{
	const struct disk_drive *drive = &engine->drives[CATALOG_DRIVE];

	/* A reader writes to the mapping of the WAL's index, which a frozen filesystem blocks. */
	return drive->failed && (!drive->readable || engine->nodes->offline.read_failed ||
	                         drive_is_frozen(engine, drive));
}

bool offline_backlog_is_full(const struct engine *engine)
{
	return engine->nodes->commits.dirty_count > engine->memory_file_limit + SPARE_DIRTY_NODES &&
	       catalog_is_offline(engine);
}

bool names_are_guessed(const struct engine *engine)
{
	const struct nodes *nodes = engine->nodes;

	return catalog_is_unreadable(engine) || !list_empty(&nodes->offline.guesses) ||
	       nodes->offline.closed || offline_backlog_is_full(engine);
}

static struct guess *find_guess(const struct engine *engine, uint64_t parent, const char *name)
{
	const struct offline *offline = &engine->nodes->offline;
	uint64_t hash = name_hash(parent, name);

	for (struct table_link *link = NULL; (link = table_find(&offline->by_name, hash, link));) {
		struct guess *guess = CONTAINER_OF(link, struct guess, by_name);

		if (guess->parent == parent && !strcmp(guess->name, name))
			return guess;
	}
	return NULL;
}

bool name_was_guessed(const struct engine *engine, uint64_t parent, const char *name)
{
	return !list_empty(&engine->nodes->offline.guesses) && find_guess(engine, parent, name);
}

static void close_catalog(struct engine *engine, const char *why)
{
	if (!engine->nodes->offline.closed)
		log_error("the catalog stays offline, since %s while it could not be read; "
		          "once its drive is back, unmount and mount again",
		          why);
	engine->nodes->offline.closed = true;
	pthread_cond_broadcast(&engine->catalog_changed);
}

void guess_add(struct engine *engine, const struct node *node)
{
	struct offline *offline = &engine->nodes->offline;
	const struct row *row = &node->row;

	if (offline->closed || node->parent->class != CLASS_CACHE ||
	    !(node->parent->state & NODE_IN_CATALOG) || filter_denies(engine, node->by_name.hash) ||
	    name_was_guessed(engine, row->parent, row->name))
		return;
	size_t size = strlen(row->name) + 1;
	/* An entry in the list of withdrawn files tells the next server to look for guesses. */
	bool noted = offline->withdrawn_until || !memory_withdraw(engine->memory, 0);
	struct guess *guess = noted && offline->by_name.count < engine->memory_file_limit
	                              ? calloc(1, sizeof(*guess) + size)
	                              : NULL;

	if (!guess) {
		close_catalog(engine, "too many files were written");
		return;
	}
	offline->withdrawn_until = engine->nodes->commits.open_batch;
	guess->parent = row->parent;
	memcpy(guess->name, row->name, size);
	list_append(&offline->guesses, &guess->link);
	table_add(&offline->by_name, &guess->by_name, node->by_name.hash);
}

int guess_check_row(struct engine *engine, const struct node *node, bool *outdated)
{
	*outdated = node->row.parent && name_was_guessed(engine, node->row.parent, node->row.name);
	if (!*outdated || !is_dir(node))
		return 0;
	close_catalog(engine, "the name of one of its directories was taken");
	return -EIO;
}

static void guess_free(struct offline *offline, struct guess *guess)
{
	list_remove(&guess->link);
	table_remove(&offline->by_name, &guess->by_name);
	free(guess);
}

int guesses_check_next(struct engine *engine)
{
	struct offline *offline = &engine->nodes->offline;
	struct guess *guess = CONTAINER_OF(offline->guesses.next, struct guess, link);
	char name[NAME_MAX + 1];
	struct wanted wanted = {guess->parent, name, guess->by_name.hash};

	text_copy(name, sizeof(name), guess->name);
	int err = node_load_outside_section(engine, &wanted);

	if (!err && (guess = find_guess(engine, wanted.number, name)))
		guess_free(offline, guess);
	nodes_apply_changes(engine);
	return err;
}

void guesses_free(struct engine *engine)
{
	struct offline *offline = &engine->nodes->offline;

	list_each (link, &offline->guesses)
		guess_free(offline, CONTAINER_OF(link, struct guess, link));
	table_free(&offline->by_name);
}
