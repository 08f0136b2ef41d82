/* The half of the change feed that polls for other nodes' entries, and trims old ones. */
#pragma once

#include "cache/feed/feed.h"

/* An entry stays in the bucket for at least this long. */
#define FEED_RETENTION_TICKS 120

struct feed_reader;

/* The configuration has its tick filled in, and outlives the reader. */
MUST_CHECK int feed_reader_start(const struct feed_config *config, struct feed_reader **out);
void feed_reader_stop(struct feed_reader *reader);
