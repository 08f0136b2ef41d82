/* The half of the change feed that queues this node's changes and publishes them in batches. */
#pragma once

#include "cache/feed/feed.h"

struct feed_writer;

/* The configuration has its tick filled in, and outlives the writer. */
MUST_CHECK int feed_writer_start(const struct feed_config *config, struct feed_writer **out);
void feed_writer_stop(struct feed_writer *writer);

void feed_writer_note(struct feed_writer *writer, const struct feed_change *change);
MUST_CHECK int feed_writer_flush(struct feed_writer *writer, const struct cancel *cancel);
