/*
 * The state of one client's connection. It needs no lock, as only that connection's thread uses it.
 *
 * Nothing from the client is trusted. The client can change the shared memory at any moment, so the
 * daemon only copies to and from it. Every file that a client holds open is in one of its slots,
 * which are closed when the connection ends.
 */
#pragma once

#include "cache/engine.h"
#include "fs/metrics/metrics.h"
#include "util/wire.h"

/* How often a key is looked up again if its file is replaced between the lookup and its use. */
#define MAX_OPEN_ATTEMPTS 64

enum slot_use { SLOT_READING, SLOT_EDITING, SLOT_CREATING };

struct slot {
	struct handle *handle;
	enum slot_use use;
	uint64_t size;
	/* The rest is used only by SLOT_CREATING. */
	int failure; /* a write's error, after which the file cannot be published */
	bool lent;   /* the client fills it through a descriptor */
	uint64_t parent;
	char name[NAME_MAX + 1];
};

/* Caches the directory of the latest key, for the length of one request. */
struct dir_cache {
	bool known;
	size_t length;
	char text[WIRE_MAX_KEY + 1]; /* as the key spells it */
	int status;
	struct attributes attributes;
};

struct session {
	struct engine *engine;
	const struct metrics *metrics; /* optional */
	struct caller caller;
	bool read_only;
	mode_t umask;
	char base[PATH_MAX]; /* the directory that keys are relative to */
	char *window;
	uint64_t max_value_size; /* cached, and read again before a put is refused */
	struct slot *slots[WIRE_MAX_SLOTS];
	size_t slot_count;

	/* The rest belongs to the current request. */
	char *bounce;
	size_t bounce_used;
	struct dir_cache dir_cache;
	enum tier served_by; /* of the current step's get */
	bool changed;        /* a step changed something that the kernel may have cached */
	struct wire_fds fds;
	struct handle *lent_handles[WIRE_MAX_FDS]; /* closed after their lent descriptors */
	size_t lent_count;
	struct prefetch hints[WIRE_MAX_STEPS];
	size_t hint_count;
};

struct step {
	struct wire_step wire;
	const char *key;
	struct wire_result *result;
};

/* Limits a transfer to one page, because lent files may leave no room in memory for two. */
static inline size_t within_page(uint64_t offset, uint64_t length)
{
	return min_u64(length, ENGINE_PAGE - offset % ENGINE_PAGE);
}

/* session.c: slots, shared memory and descriptors. */

/* Stores a slot and puts its number in the result. On failure it closes the slot's handle. */
MUST_CHECK int session_add_slot(struct session *session, const struct slot *slot,
                                struct wire_result *result);
/* Returns the step's slot, or NULL if that is not in use. */
struct slot *session_slot(struct session *session, const struct step *step);
void session_free_slot(struct session *session, size_t index);
/* Reserves room in the bounce buffer for the result's bytes. Returns NULL if they do not fit. */
void *session_reserve(struct session *session, uint64_t length, struct wire_result *result);
void session_send_fd(struct session *session, int fd, struct wire_result *result);

/* keys.c: key lookup and permission checks. */

/* Looks up a key of any file type. */
MUST_CHECK int session_find(struct session *session, const char *key, struct attributes *out);
/* Looks up a regular file, and checks the access in `wanted`: R_OK, W_OK or 0. */
MUST_CHECK int session_find_file(struct session *session, const char *key, int wanted,
                                 struct attributes *out);
/* Looks up a directory, and checks the access in `wanted`. */
MUST_CHECK int session_find_directory(struct session *session, const char *key, int wanted,
                                      struct attributes *out);
/* `flags` is O_RDONLY or O_WRONLY. */
MUST_CHECK int session_open(struct session *session, const char *key, int flags,
                            struct attributes *attributes, struct handle **out);
/* Finds the key's directory and last name. If `make` is set, it creates missing directories. */
MUST_CHECK int session_find_parent(struct session *session, const char *key, bool make,
                                   struct stat *parent, const char **name);
MUST_CHECK int session_may_remove(const struct session *session, const struct stat *parent,
                                  const struct stat *file);
MUST_CHECK int session_may_put(struct session *session, const struct stat *parent,
                               const char *name);

/* events.c: reporting steps. */

struct step_event {
	int64_t began; /* the caller sets it for a request's first step, and the next follows on */
	struct mount_event event;
	char name[PATH_MAX];
};

void step_event_begin(struct session *session, const struct step *step, struct step_event *out);
void step_event_end(struct session *session, const struct step *step, struct step_event *record);

/* A handler runs one step, and returns the status for its result. */
typedef int step_handler(struct session *session, const struct step *step);

/* read.c */
step_handler serve_stat, serve_get, serve_read;
/* write.c */
step_handler serve_put, serve_create, serve_edit, serve_write, serve_publish, serve_close;
step_handler serve_remove, serve_allocate, serve_flush;
/* admin.c */
step_handler serve_limits, serve_revision, serve_locate, serve_admin;

/* Returns false if a file of this size is larger than both local tiers. */
bool session_has_room_for(struct session *session, uint64_t size);
