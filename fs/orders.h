/* What the keeper's `start` packet asks of a server, read and checked. */
#pragma once

#include "fs/keeper/channel.h"
#include "fs/state.h"

struct orders {
	struct options options;
	struct paths paths;
	struct state state; /* the last server's; in the first, only `started` is set */
	bool follows;       /* an earlier server has mounted */
	bool check;         /* these settings have not served yet, and the last server still does */
	bool remote_changed;          /* its options differ from those of the last server */
	char **words, **change_words; /* which the options point into */
};

/* Call orders_free() afterwards, also after a failure. For the first server, it may fork. */
MUST_CHECK int orders_read(struct orders *orders, const struct packet *start,
                           struct problem *problem);
void orders_free(struct orders *orders);
