/* What the FUSE operations share. Each turns a request into an engine call, and decides nothing. */
#pragma once

#include "fs/fuse/backing.h"
#include "fs/fuse/handles.h"
#include "fs/fuse/mount.h"
#include "fs/fuse/requests.h"

/*
 * These three are in shared memory, where the next release may read them. A change to one needs a
 * new version of the server's state (fs/state.h).
 */

struct connection {
	struct kernel_init init;
	uint64_t pid_namespace; /* the one in which the kernel gives callers' ids */
	struct backing_ids backing_ids;
};

struct file_entry {
	struct handle_entry entry;
	uint64_t ino;
	int32_t backing_id;
	uint8_t route; /* enum route */
	bool writable, readable;
	bool cached; /* as in struct resumed_file; releases that lack it leave it as it was */
	struct handle *handle; /* valid only in this process; NULL if the file was lost */
};

#define STREAM_PARTS 255

/*
 * An open directory, or a later part of its log of names (cookies.h). It needs no lock, because the
 * kernel sends its requests one at a time.
 */
struct stream {
	struct handle_entry entry;
	uint64_t first;       /* the cookie of the first of `names` */
	uint64_t extent;      /* their count, above their size, so that one store adds a name */
	_Atomic uint64_t ino; /* of the directory; 0 in a later part, and in a free entry */
	/* These three are only in the directory's own entry. */
	uint64_t part_count;
	uint64_t newest_first; /* `first` of the newest part, which a crash may have left unmade */
	uint64_t parts[STREAM_PARTS]; /* a ring of the numbers of their entries */
	char names[60 * KIB];
};

#define CONNECTION_SIZE (9 * SHARED_ARRAY_ALIGNMENT)
#define FILE_ENTRY_SIZE 64
#define STREAM_SIZE SHARED_ARRAY_ALIGNMENT

struct mount {
	struct mount_config config;
	struct mount_status status;
	struct engine *engine;
	struct fuse_session *session;
	struct workers *workers;
	struct invalidator *invalidator;
	struct passthrough passthrough;
	struct backing backing;
	int device;        /* the connection to the kernel, or -1 before the first mount */
	bool sees_callers; /* this process is in the connection's PID namespace */

	struct shared_array shared; /* holds `connection` */
	struct connection *connection;
	struct requests requests;
	struct handle_table files, dirs;
	struct resumption resumption; /* has `files` exactly if an earlier server mounted */

	atomic_bool stopping;
	atomic_bool foreign_callers; /* see struct mount_status */
	/*
	 * A handle passes from one worker to another through the kernel. That orders their
	 * accesses, but C's memory model cannot see it. A release in mount_hand_over() and an
	 * acquire in call_begin() on this counter state the same order.
	 */
	atomic_uint handovers;
};

/* One attempt at a request, up to its reply. */
struct call {
	fuse_req_t request;
	struct request *slot;
	struct mount *mount;
	struct engine *engine;
	struct caller caller;
	struct mount_event event;
	bool done; /* an earlier attempt has taken effect, on the file that the slot's receipt names
	            */
	atomic_bool killed;
};

void call_begin(struct call *call, fuse_req_t request, enum mount_op op, uint64_t ino,
                const char *name);
/* Call it before a reply that lets another worker use memory which this one has written. */
void mount_hand_over(struct mount *mount);
/* Call it after a reply. `sent` is what the fuse_reply_*() function returned. */
void call_replied(struct call *call, int sent);
/* Replies with only a status, 0 or -errno, and calls call_replied(). -EINPROGRESS defers. */
void call_end(struct call *call, int err);
struct fuse_entry_param entry_of(const struct attributes *attributes);

void ops_add_names(struct fuse_lowlevel_ops *ops);
void ops_add_files(struct fuse_lowlevel_ops *ops);
void ops_add_dirs(struct fuse_lowlevel_ops *ops);
/* Closes an open file, unless that has been done. */
void file_release(struct mount *mount, uint64_t number);

/* Gives the open files the handles that the new engine has made for them. */
MUST_CHECK int resume_handles(struct mount *mount);
/* Finishes the last server's answered appends, and lists its requests that still need an answer. */
void resume_requests(struct mount *mount, struct list *waiting);
