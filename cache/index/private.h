/* What observe.c, listing.c and hearsay.c share. */
#pragma once

#include "cache/index/index.h"

struct index {
	struct feed *feed; /* NULL while it is not running */
	struct history *history;
	struct identity *identity; /* NULL until recovery has checked the remote */
	struct list passes;        /* the listings under way */
	unsigned questions;        /* HEAD requests that the feed has queued */
	bool settings_known, complete;
	int last_error;
};

/* No listing that is under way may take this key for deleted. */
void passes_note_key(struct engine *engine, const char *key);
/* 1 if taking in this object, or its absence, would change something. `holder` may become NULL. */
MUST_CHECK int index_would_change(struct engine *engine, const char *key,
                                  const struct remote_object *object, struct node **holder);
/* Makes the directories of a path that the bucket shows as a marker or a prefix. */
MUST_CHECK int index_imply_dir(struct engine *engine, const char *path, struct node **out);
