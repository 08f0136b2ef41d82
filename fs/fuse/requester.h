/* Finds out from /proc about the thread that waits for a FUSE request. */
#pragma once

#include "util/base.h"

enum requester_state {
	REQUESTER_LIVE,
	REQUESTER_KILLED, /* a signal will end its process as soon as the request is answered */
	REQUESTER_HIDDEN, /* it is in another PID namespace, or hidepid conceals it */
};

/* `thread` is the request's pid field, which is 0 for a thread outside our PID namespace. */
enum requester_state requester_state(uint32_t thread);
/* Whether /proc shows both threads, in different processes. */
bool requesters_differ(uint32_t thread, uint32_t other);
