/*
 * What libtierfs and the daemon say to each other over a Unix stream socket, in the machine's own
 * byte order. Any change to it takes a new WIRE_VERSION.
 *
 * The client opens with a hello and the path that its keys start from. The daemon answers with a
 * hello of its own and the window: sealed shared memory, cut into lanes.
 *
 * Then come requests: a header, its steps, and their keys. The daemon takes the steps in order and
 * replies with one result for each. A client keeps a request in flight for each lane, so that both
 * sides work at once. A lane is the daemon's from the request until the reply.
 *
 * Bytes travel in one of three ways: a descriptor of the memory tier's own file comes with the
 * reply; or they lie in the lane; or the daemon keeps the file open in a slot, and later steps move
 * it through the lanes in pieces. The daemon never touches any other memory of the client.
 */
#pragma once

#include "util/base.h"

#include <sys/types.h>

#define WIRE_MAGIC 0x73667274u
#define WIRE_VERSION 1

#define WIRE_LANES 4
#define WIRE_LANE_SIZE MIB
#define WIRE_WINDOW_SIZE (WIRE_LANES * WIRE_LANE_SIZE)
/* The replies in flight must fit in the socket's buffer, or both sides could block in send(). */
#define WIRE_MAX_STEPS 256
#define WIRE_MAX_KEY_BYTES (24 * KIB)
#define WIRE_MAX_KEY 4095
#define WIRE_MAX_FDS 64
#define WIRE_MAX_SLOTS 1024
/* Up to this size, a second copy costs less than passing a descriptor. */
#define WIRE_SMALL (16 * KIB)

/* The same in every version. */
struct wire_hello {
	uint32_t magic, version;
	int32_t status;       /* the daemon's */
	uint16_t umask;       /* the client's */
	uint16_t path_length; /* the daemon's is how much of the client's path is a directory */
};

struct wire_request {
	uint16_t lane, step_count;
	uint32_t key_bytes;  /* one key for each step, each ended by a NUL */
	uint32_t timeout_ms; /* 0: none */
};

enum wire_op {
	WIRE_LIMITS, /* puts a struct wire_limits in the lane */
	WIRE_STAT,
	WIRE_LOCATE,
	WIRE_HINT,    /* the key is about to be read, or `length` bytes of it from `offset` */
	WIRE_GET,     /* the whole file, if it is no longer than `length` */
	WIRE_VIEW,    /* the whole file, by descriptor if at all possible */
	WIRE_RANGE,   /* `length` bytes from `offset` */
	WIRE_READ,    /* a piece of a slot's file, into the lane */
	WIRE_PUT,     /* a whole file, from the lane */
	WIRE_CREATE,  /* an unnamed file of `length` in a slot, perhaps with a descriptor */
	WIRE_RESERVE, /* the same, but with both or neither */
	WIRE_EDIT,    /* opens a file for writing, in a slot */
	WIRE_WRITE,   /* a piece of a slot's file, from the lane */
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
	WIRE_OP_COUNT
};

enum wire_tier { WIRE_TIER_NONE, WIRE_TIER_MEMORY, WIRE_TIER_DISK, WIRE_TIER_REMOTE };

struct wire_step {
	uint8_t op, tier;
	uint16_t slot;
	uint32_t at; /* in the lane */
	uint64_t offset, length;
};

enum {
	WIRE_HAS_FD = 1 << 0,    /* the next of the reply's descriptors */
	WIRE_HAS_SLOT = 1 << 1,  /* in `slot` */
	WIRE_HAS_BYTES = 1 << 2, /* in the lane; after a failure, they say why */
};

struct wire_result {
	int32_t status;
	uint8_t has, tier;
	uint16_t slot;
	uint32_t at, length; /* in the lane */
	uint64_t size;       /* of the file */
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

/* One sendmsg() or recvmsg(). Each returns the bytes moved, or -errno; -ECONNRESET at the end. */
ssize_t wire_send(int socket, const void *data, size_t length, const struct wire_fds *fds,
                  int flags);
/* Appends to `fds`. Descriptors for which the process has no room are lost, from the end. */
ssize_t wire_receive(int socket, void *data, size_t length, struct wire_fds *fds, int flags);
void wire_close_fds(struct wire_fds *fds);
