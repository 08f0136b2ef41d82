/* Starting and stopping the feed's two halves, the reader and the writer. */
#include "cache/feed/feed.h"

#include "cache/feed/reader.h"
#include "cache/feed/writer.h"

#include <stdlib.h>

struct feed {
	struct feed_config config;
	struct feed_reader *reader;
	struct feed_writer *writer; /* NULL if the feed only listens */
};

int feed_start(const struct feed_config *config, struct feed **out)
{
	struct feed *feed = calloc(1, sizeof(*feed));

	if (!feed)
		return -ENOMEM;
	feed->config = *config;
	if (!config->tick)
		feed->config.tick = SECOND;

	int err = config->read_only ? 0 : feed_writer_start(&feed->config, &feed->writer);

	if (!err)
		err = feed_reader_start(&feed->config, &feed->reader);
	if (err)
		feed_stop(feed);
	else
		*out = feed;
	return err;
}

void feed_stop(struct feed *feed)
{
	if (!feed)
		return;
	/* The reader goes first, because a delivery may note a change. */
	if (feed->reader)
		feed_reader_stop(feed->reader);
	if (feed->writer)
		feed_writer_stop(feed->writer);
	free(feed);
}

void feed_note(struct feed *feed, const struct feed_change *change)
{
	if (feed->writer)
		feed_writer_note(feed->writer, change);
}

int feed_flush(struct feed *feed, const struct cancel *cancel)
{
	return feed->writer ? feed_writer_flush(feed->writer, cancel) : 0;
}
