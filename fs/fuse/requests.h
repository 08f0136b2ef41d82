/*
 * The kernel's requests, from their arrival to the end of their work. The kernel does not send a
 * request again once it has been read, so each is read straight into a slot of shared memory, where
 * the next server finds it.
 *
 *              request_read()                   request_end()
 *      EMPTY ------------------> IN HAND ----------------------> EMPTY
 *                                 ^   |
 *                a worker is free |   | it would wait for the remote, and too many do already;
 *                                 |   v or its server has died
 *                                DEFERRED
 */
#pragma once

#include "cache/resume.h"
#include "fs/fuse/kernel.h"
#include "util/list.h"
#include "util/shared_array.h"

/* The head of a slot. The bytes of the request come later in it. */
struct request {
	/* The next server reads these. */
	struct receipt receipt;
	uint64_t handle;     /* the number that its answer is to give, if it opens something */
	atomic_bool running; /* a thread is at work on it, and has not had to wait */
	bool answered;       /* it is a write that has been answered, perhaps before its copy */
	uint8_t crashes;     /* servers that crashed in its thread, or hung while it was running */
	uint8_t deaths;      /* servers that were killed while it was running, or hung at all */

	/* These are valid only in this process. */
	struct list link; /* in requests.spare, or among the deferred ones */
	size_t index;
	int64_t began;    /* its first attempt */
	int64_t retry_at; /* while it is deferred */
	bool no_remote_wait, deferred;
	/* These track the caller's signals. Any thread that works for the request may set them. */
	_Atomic int64_t checked_at, interrupted_at;
};

struct requests {
	struct shared_array array;
	size_t max_io;        /* of a read or a write */
	pthread_mutex_t lock; /* guards `spare`, and the array's growth */
	struct list spare;    /* the slots that nobody has */
};

/*
 * Takes up the slots that `fd` holds, or makes new ones if `fd` is negative. Their size follows
 * from `max_io`, which must be the same in every server of a mount.
 */
MUST_CHECK int requests_open(struct requests *requests, int fd, size_t max_io);
void requests_close(struct requests *requests);
/* The first slot from *index on that holds a request, or NULL. It moves *index past that slot. */
struct request *requests_next(const struct requests *requests, size_t *index);
bool requests_any_running(const struct requests *requests);

/* Gives an empty slot, or NULL without memory. */
struct request *requests_take(struct requests *requests);
void requests_give_back(struct requests *requests, struct request *request);

/* Reads one request without blocking. -EAGAIN if there is none. */
MUST_CHECK int request_read(const struct requests *requests, struct request *request, int device);
void *request_bytes(const struct request *request);
/* Carries the request out, and empties its slot unless the attempt has left it `deferred`. */
void request_process(struct request *request, struct fuse_session *session);
void request_end(struct request *request);
/* The one that this thread is processing, or NULL. */
struct request *request_current(void);

/* From now on, a crash in the calling thread counts against the request that it has in hand. */
void requests_watch_crashes(void);
