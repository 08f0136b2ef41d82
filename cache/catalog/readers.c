/*
 * The reading side's connections (K1, K2). A reader keeps its transaction, or view, open from one
 * call to the next, which spares each lookup SQLite's file locks and the check of its cache.
 */
#include "cache/catalog/private.h"

#include "util/blocking.h"

void readers_init(struct readers *readers)
{
	pthread_mutex_init(&readers->lock, NULL);
	pthread_cond_init(&readers->one_is_idle, NULL);
	pthread_cond_init(&readers->view_ended, NULL);
}

void readers_close(struct readers *readers)
{
	for (struct reader *reader = readers->all; reader < readers->all + READERS; reader++) {
		for (int i = 0; i < SQL_COUNT; i++)
			sqlite3_finalize(reader->statements[i]);
		sqlite3_close(reader->connection);
	}
	pthread_cond_destroy(&readers->view_ended);
	pthread_cond_destroy(&readers->one_is_idle);
	pthread_mutex_destroy(&readers->lock);
}

/*
 * Ends the view of a reader that this thread has made busy, unless that is as new as any. Called
 * with readers->lock held, which it releases for SQLite's system calls.
 */
static void catch_up(struct catalog *catalog, struct reader *reader)
{
	struct readers *readers = &catalog->readers;
	uint64_t generation = readers->generation;

	if (reader->generation == generation)
		return;
	pthread_mutex_unlock(&readers->lock);
	/* Ending a transaction that only read cannot fail, once its statements are reset. */
	if (!sqlite3_get_autocommit(reader->connection) &&
	    catalog_run(catalog, reader->statements[SQL_END_VIEW]))
		abort();
	pthread_mutex_lock(&readers->lock);
	reader->generation = generation;
	pthread_cond_broadcast(&readers->view_ended);
}

static void make_idle(struct readers *readers, struct reader *reader)
{
	reader->busy = false;
	pthread_cond_signal(&readers->one_is_idle);
	pthread_cond_broadcast(&readers->view_ended);
}

/* The first one is preferred, so that the others fill no cache until reads overlap. */
static struct reader *idle_reader(struct readers *readers)
{
	for (struct reader *reader = readers->all; reader < readers->all + READERS; reader++)
		if (!reader->busy)
			return reader;
	return NULL;
}

struct reader *reader_take(struct catalog *catalog)
{
	struct readers *readers = &catalog->readers;
	struct reader *reader;

	assert_may_block();
	pthread_mutex_lock(&readers->lock);
	while (!(reader = idle_reader(readers)))
		pthread_cond_wait(&readers->one_is_idle, &readers->lock);
	reader->busy = true;
	catch_up(catalog, reader);
	pthread_mutex_unlock(&readers->lock);
	return reader;
}

void reader_give_back(struct catalog *catalog, struct reader *reader)
{
	struct readers *readers = &catalog->readers;

	pthread_mutex_lock(&readers->lock);
	make_idle(readers, reader);
	pthread_mutex_unlock(&readers->lock);
}

void readers_note_write(struct catalog *catalog)
{
	pthread_mutex_lock(&catalog->readers.lock);
	catalog->readers.generation++;
	pthread_mutex_unlock(&catalog->readers.lock);
}

void readers_end_views(struct catalog *catalog)
{
	struct readers *readers = &catalog->readers;

	pthread_mutex_lock(&readers->lock);
	uint64_t generation = ++readers->generation;

	for (struct reader *reader = readers->all; reader < readers->all + READERS; reader++) {
		/* Whoever takes the reader next ends its view too. */
		while (reader->busy && reader->generation < generation)
			pthread_cond_wait(&readers->view_ended, &readers->lock);
		if (reader->generation < generation) {
			reader->busy = true;
			catch_up(catalog, reader);
			make_idle(readers, reader);
		}
	}
	pthread_mutex_unlock(&readers->lock);
}
