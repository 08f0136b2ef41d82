/*
 * The state of one client's connection. It needs no lock, as only that connection's thread uses it,
 * apart from a run of puts.
 *
 * Nothing from the client is trusted. The client can change the shared memory at any moment, so the
 * daemon only copies to and from it. Every file that a client holds open is in one of its slots,
 * which are closed when the connection ends.
 */
#pragma once

#include "cache/engine.h"
#include "fs/metrics/metrics.h"
#include "util/wire.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

/* How often a key is looked up again if its file is replaced between the lookup and its use. */
#define MAX_OPEN_ATTEMPTS 64
/* Repeats a call that looks a key up and uses its file, like TEMP_FAILURE_RETRY for -ESTALE. */
#define RETRY_IF_REPLACED(call)                                                                    \
	({                                                                                         \
		int status = -ESTALE;                                                              \
		for (int attempt = 0; status == -ESTALE && attempt < MAX_OPEN_ATTEMPTS; attempt++) \
			status = (call);                                                           \
		status;                                                                            \
	})
#define MAX_RUN_PUTS (WIRE_BOUNCE_SIZE / WIRE_SMALL)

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

struct put {
	struct slot slot;
	const struct wire_step *wire;
	atomic_bool filled; /* until then, slot.failure belongs to the thread that has taken it */
};

struct filler {
	pthread_t thread;
	sem_t offered, finished; /* each is posted once for a run */
	bool started, stopping;
	bool busy; /* it has been offered the run, and not been recalled */
};

/* Consecutive WIRE_PUT steps of a request. It has ended when `served` reaches `count`. */
struct put_run {
	struct caller caller; /* a copy, as the session's changes with each step */
	const char *bounce;
	size_t count, served;
	atomic_size_t taken; /* the puts before this one are being filled, or have been */
	bool shared;         /* with the filler */
	struct filler filler;
	struct put puts[MAX_RUN_PUTS];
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
	unsigned processors;
	uint64_t max_value_size, memory_size; /* cached, and read again before a put is refused */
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
	struct put_run run;
};

struct step {
	struct wire_step wire;
	const char *key;
	struct wire_result *result;
	size_t following; /* how many steps of the request come after it, in the same array */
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

/* write.c: the parts of a put. */

/* Opens the unnamed file that will become the step's key. */
MUST_CHECK int put_begin(struct session *session, const struct step *step, struct slot *slot);
MUST_CHECK int write_from_bounce(struct handle *handle, const struct caller *caller,
                                 uint64_t offset, const char *bounce, const struct wire_step *wire);
MUST_CHECK int put_publish(struct session *session, struct handle *handle, const char *name);
/* put_publish(), after checking the slot's file, and the permissions once more. */
MUST_CHECK int put_publish_slot(struct session *session, const struct slot *slot);

/* put_runs.c */

/* Discards the puts whose steps have not run, and ends the filler. */
void put_runs_stop(struct put_run *run);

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
/* put_runs.c */
step_handler serve_put;
/* write.c */
step_handler serve_create, serve_edit, serve_write, serve_publish, serve_close;
step_handler serve_remove, serve_allocate, serve_flush;
/* admin.c */
step_handler serve_limits, serve_revision, serve_locate, serve_admin;

/* Returns false if a file of this size is larger than both local tiers. */
bool session_has_room_for(struct session *session, uint64_t size);
