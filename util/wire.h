/*
 * The protocol between libtierfs and the daemon, over a Unix stream socket and in the machine's own
 * byte order. A daemon answers a step that it does not know with -ENOSYS, so steps can be added.
 * Any other change needs a new WIRE_VERSION.
 *
 * The client opens with a hello and the path that its keys start from. The daemon answers with a
 * hello of its own and the window, which is sealed shared memory divided into bounce buffers.
 *
 * Each request is a header, its steps, and their keys. The daemon runs the steps in order and
 * replies with one result for each. A request names one bounce buffer, which belongs to the daemon
 * until the reply. A client keeps a request in flight for each buffer, so both sides work at once.
 *
 * File data travels in one of three ways:
 *  - the reply carries a descriptor of the file in the memory tier;
 *  - the data is in the request's bounce buffer;
 *  - the daemon keeps the file open in a numbered slot, and later steps move it in pieces.
 * The daemon never touches any other memory of the client.
 */
#pragma once

#include "util/base.h"

#include <sys/types.h>

#define WIRE_MAGIC 0x73667274u
#define WIRE_VERSION 1

#define WIRE_BOUNCE_BUFFERS 4
#define WIRE_BOUNCE_SIZE MIB
#define WIRE_WINDOW_SIZE (WIRE_BOUNCE_BUFFERS * WIRE_BOUNCE_SIZE)
/* The replies in flight must fit in the socket's buffer, or both sides could block in send(). */
#define WIRE_MAX_STEPS 256
#define WIRE_MAX_KEY_BYTES (24 * KIB)
#define WIRE_MAX_KEY 4095
#define WIRE_MAX_FDS 64
#define WIRE_MAX_SLOTS 1024
/* Up to these sizes, a second copy costs less than passing a descriptor to read, or to fill. */
#define WIRE_SMALL (16 * KIB)
#define WIRE_SMALL_PUT (128 * KIB)

/* The hello has this layout in every version, so that a mismatch can be reported. */
struct wire_hello {
	uint32_t magic, version;
	/*
	 * The daemon answers 0 or -errno. The client may send how many connections it has already,
	 * and then gets -EUSERS if it should make do with those.
	 */
	int32_t status;
	uint16_t umask; /* set by the client */
	/*
	 * The client sends the length of its path. The daemon answers with the length of the part
	 * that is a directory.
	 */
	uint16_t path_length;
};

struct wire_request {
	uint16_t bounce, step_count;
	uint32_t key_bytes;  /* one key for each step, each ended by a NUL */
	uint32_t timeout_ms; /* 0 for no limit */
};

enum wire_op {
	WIRE_LIMITS, /* puts a struct wire_limits in the bounce buffer */
	WIRE_STAT,
	WIRE_LOCATE,
	WIRE_HINT,    /* the key is about to be read, or `length` bytes of it from `offset` */
	WIRE_GET,     /* the whole file, if it is no longer than `length` */
	WIRE_VIEW,    /* the whole file, by descriptor if at all possible */
	WIRE_RANGE,   /* `length` bytes from `offset` */
	WIRE_READ,    /* a piece of a slot's file, into the bounce buffer */
	WIRE_PUT,     /* a whole file, from the bounce buffer */
	WIRE_CREATE,  /* an unnamed file of `length` in a slot, perhaps with a descriptor */
	WIRE_RESERVE, /* like WIRE_CREATE, but gives both a slot and a descriptor, or neither */
	WIRE_EDIT,    /* opens a file for writing, in a slot */
	WIRE_WRITE,   /* a piece of a slot's file, from the bounce buffer */
	WIRE_PUBLISH, /* names a slot's file and frees the slot */
	WIRE_CLOSE,   /* frees a slot */
	WIRE_REMOVE,
	WIRE_ALLOCATE,
	WIRE_FLUSH,
	WIRE_WARM,
	WIRE_PIN,
	WIRE_UNPIN,
	WIRE_EVICT,
	WIRE_SYNC,
	WIRE_REFRESH,
	WIRE_REVISION, /* puts a directory's revision, with its NUL, in the bounce buffer */
	WIRE_OP_COUNT
};

enum wire_tier { WIRE_TIER_NONE, WIRE_TIER_MEMORY, WIRE_TIER_DISK, WIRE_TIER_REMOTE };

struct wire_step {
	uint8_t op, tier;
	uint16_t slot;
	uint32_t at; /* in the bounce buffer */
	uint64_t offset, length;
};

enum {
	WIRE_HAS_FD = 1 << 0,    /* the result owns the next of the reply's descriptors */
	WIRE_HAS_SLOT = 1 << 1,  /* the file is open in `slot` */
	WIRE_HAS_BYTES = 1 << 2, /* the bounce buffer has data, or an error's message */
};

struct wire_result {
	int32_t status;
	uint8_t has, tier;
	uint16_t slot;
	uint32_t at, length; /* in the bounce buffer */
	uint64_t size;       /* the size of the whole file */
};

struct wire_limits {
	uint64_t max_value_size, max_file_size, page_size;
	uint64_t memory_size, memory_used, memory_lent, disk_size, disk_used;
};

struct wire_fds {
	int fds[WIRE_MAX_FDS];
	size_t count;
};

/* Whether `length` bytes from `offset` lie within `size`. */
static inline bool wire_fits(uint64_t offset, uint64_t length, uint64_t size)
{
	return offset <= size && length <= size - offset;
}

bool wire_request_is_valid(const struct wire_request *request);
/* Points keys[] into the text. False unless it is exactly `count` keys of a legal length. */
bool wire_split_keys(const char *text, size_t length, const char **keys, size_t count);

/* These make one system call, and return the bytes moved or -errno (-ECONNRESET at the end). */
ssize_t wire_send(int socket, const void *data, size_t length, const struct wire_fds *fds,
                  int flags);
/* Appends to `fds`. If the process runs out of descriptors, the last ones sent are lost. */
ssize_t wire_receive(int socket, void *data, size_t length, struct wire_fds *fds, int flags);
void wire_close_fds(struct wire_fds *fds);
