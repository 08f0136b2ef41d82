/* What a kind of remote must implement, and the helpers that it may use. Only for backends/. */
#pragma once

#include "backends/remote/meter.h"

#include <limits.h>

/* This is the first member of each kind's own state. */
struct remote {
	const struct remote_ops *ops;
	char url[PATH_MAX + 8];
	size_t key_room;
	const char *proxy_variable; /* optional */
	bool read_only;
	struct remote_meter meter;
	struct remote_guard guard;
	atomic_bool wrong;
	atomic_uint holds; /* of remote_hold() */
};

/* The arguments of remote_get(). */
struct remote_range {
	const char *key, *etag;
	uint64_t offset, length;
	const struct remote_sink *sink;
};

/*
 * These implement the calls of remote.h. Keys have been checked, writes are allowed, and `out` is
 * never NULL. Each counts its own requests and reports its good replies to the meter.
 */
struct remote_ops {
	const char *scheme;
	size_t size; /* of the state, which arrives zeroed */
	/* A guard's check counts as recent for this long. It is 0 where checks cost nothing. */
	int64_t check_ttl;
	/* `location` is the URL without its scheme. Fills in url and key_room. */
	int (*open)(struct remote *remote, const char *location, const struct remote_config *config,
	            struct problem *problem);
	/* This is also called after an open() that failed. */
	void (*close)(struct remote *remote);
	const char *(*credentials_source)(struct remote *remote); /* optional */

	int (*address)(struct remote *remote, struct remote_call *call,
	               char out[REMOTE_ADDRESS_SIZE]);
	int (*probe)(struct remote *remote, struct remote_call *call);
	int (*head)(struct remote *remote, struct remote_call *call, const char *key,
	            struct remote_object *out);
	/* With an etag, the range is not empty. */
	int (*get)(struct remote *remote, struct remote_call *call,
	           const struct remote_range *range, struct remote_object *out);
	int (*put)(struct remote *remote, struct remote_call *call, const char *key,
	           const struct remote_source *source, const struct remote_journal *journal,
	           struct remote_object *out);
	/*
	 * `version` is what a head of `from` has just returned. If it is `retagged`, it has the
	 * tags that the copy is to have, and only then may the keys be the same.
	 */
	int (*copy)(struct remote *remote, struct remote_call *call, const char *from,
	            const struct remote_object *version, bool retagged, const char *to,
	            const struct remote_journal *journal, struct remote_object *out);
	/* At most REMOTE_REMOVE_MAX keys. Fills in the results that are REMOVE_PENDING. */
	void (*remove)(struct remote *remote, struct remote_call *call, const char *const *keys,
	               const char *const *etags, size_t count, int *results);
	int (*list)(struct remote *remote, struct remote_call *call,
	            struct remote_listing *listing);
	int (*abort)(struct remote *remote, struct remote_call *call, const char *key,
	             const char *upload_id);
	/* Optional, for a kind whose uploads get their ids from the remote. */
	int (*abort_strays)(struct remote *remote, struct remote_call *call,
	                    const struct remote_strays *strays);
};

#define REMOVE_PENDING 1
#define REMOTE_FILE_SCHEME "file://"

/* Opens a remote of this kind. The URL must start with the kind's scheme. */
MUST_CHECK int remote_create(const struct remote_ops *ops, const struct remote_config *config,
                             struct remote **out, struct problem *problem);

/* Keeps the remote for a thread that may outlive its owner, until one more remote_close(). */
void remote_hold(struct remote *remote);

/* False if a part of the path is empty, `.` or `..`. One slash may end it. */
bool remote_path_is_plain(const char *path);
/* Copies a path without its leading, doubled and trailing slashes. False if it does not fit. */
bool remote_tidy_path(char *out, size_t size, const char *path);
/* Like cancel_check(), but also fills in the problem. */
MUST_CHECK int remote_cancelled(const struct cancel *cancel, struct problem *problem);
/* Sets the problem for a version that is gone, and returns -ESTALE. */
int remote_stale(struct remote_call *call, const char *key);

/*
 * Allocates a buffer for remote_source.read on an object of this size, or returns NULL. It uses
 * mmap(), so that a burst of uploads leaves no memory behind in malloc's arenas.
 */
void *remote_chunk_new(uint64_t object_size);
void remote_chunk_free(void *chunk, uint64_t object_size);
