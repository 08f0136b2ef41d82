/*
 * One client's connection, shared by the parts of the service. Only its own thread uses it.
 *
 * Nothing from the client is trusted. The bounce buffer can change at any moment, so it is only
 * ever copied from or to, and all that a client holds is in its slots, which end with the
 * connection.
 */
#pragma once

#include "cache/engine.h"
#include "util/wire.h"

/* A name may be replaced between its lookup and its use. It is then looked up again. */
#define SERVICE_ATTEMPTS 64

enum slot_use { SLOT_READING, SLOT_EDITING, SLOT_CREATING };

struct slot {
	struct handle *handle;
	enum slot_use use;
	uint64_t size;
	/* While creating: */
	int failure; /* of a write; the file can then no longer be published */
	bool lent;   /* the client fills it through a descriptor */
	uint64_t parent;
	char name[NAME_MAX + 1];
};

/* The directory of the latest key. It is forgotten with each request. */
struct folder {
	bool known;
	size_t length;
	char text[WIRE_MAX_KEY + 1]; /* as the key spells it */
	int status;
	struct attributes attributes;
};

struct session {
	struct engine *engine;
	struct caller caller;
	bool read_only;
	mode_t umask;
	char base[PATH_MAX]; /* where keys start, from the root */
	char *window;
	uint64_t max_value_size; /* as last seen */
	struct slot *slots[WIRE_MAX_SLOTS];
	size_t slot_count;

	/* The request in hand. */
	char *bounce;
	size_t bounce_used;
	struct folder folder;
	bool changed; /* something that the kernel may have cached */
	struct wire_fds fds;
	struct handle *lenders[WIRE_MAX_FDS]; /* closed after the descriptors that they lent */
	size_t lender_count;
	struct prefetch hints[WIRE_MAX_STEPS];
	size_t hint_count;
};

struct step {
	struct wire_step wire;
	const char *key;
	struct wire_result *result;
};

/* The engine is asked for one page at a time: beside the loans, there may be no room for two. */
static inline size_t within_page(uint64_t offset, uint64_t length)
{
	return min_u64(length, ENGINE_PAGE - offset % ENGINE_PAGE);
}

/* service_session.c */

/* Takes over the handle, and notes the slot in the result. After a failure the handle is closed. */
MUST_CHECK int session_keep(struct session *session, const struct slot *slot,
                            struct wire_result *result);
/* NULL if the slot is not in use. */
struct slot *session_slot(struct session *session, const struct step *step);
void session_free_slot(struct session *session, size_t index);
/* Room in the bounce buffer for bytes that go with the result, or NULL. */
void *session_claim(struct session *session, uint64_t length, struct wire_result *result);
void session_send_fd(struct session *session, int fd, struct wire_result *result);

/* service_names.c: keys, and the permission checks that the kernel makes for the mount. */

/* Whatever the key names. */
MUST_CHECK int session_find(struct session *session, const char *key, struct attributes *out);
/* A regular file that the caller may use as `wanted` says: R_OK, W_OK or 0. */
MUST_CHECK int session_find_file(struct session *session, const char *key, int wanted,
                                 struct attributes *out);
/* flags: O_RDONLY or O_WRONLY. */
MUST_CHECK int session_open(struct session *session, const char *key, int flags,
                            struct attributes *attributes, struct handle **out);
/* The key's directory, made if `make` is set, and the name in it. */
MUST_CHECK int session_find_parent(struct session *session, const char *key, bool make,
                                   struct stat *parent, const char **name);
MUST_CHECK int session_may_remove(const struct session *session, const struct stat *parent,
                                  const struct stat *file);
MUST_CHECK int session_may_put(struct session *session, const struct stat *parent,
                               const char *name);

/* The steps. Each returns the result's status. */
typedef int step_handler(struct session *session, const struct step *step);

/* service_read.c */
step_handler serve_stat, serve_get, serve_read;
/* service_write.c */
step_handler serve_put, serve_create, serve_edit, serve_write, serve_publish, serve_close;
step_handler serve_remove, serve_allocate, serve_flush;
/* service_upkeep.c */
step_handler serve_limits, serve_locate, serve_upkeep;

/* Whether a file of this size could ever be put. */
bool session_has_room_for(struct session *session, uint64_t size);
