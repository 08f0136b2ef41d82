#include "fs/fuse/kernel.h"

#include "util/io.h"
#include "util/log.h"

#include <assert.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
	INIT_PARALLEL_DIROPS = 1 << 18,
	INIT_EXTENDED = 1 << 30,
	INIT2_DIRECT_MMAP = 1 << 4,
	INIT2_PASSTHROUGH = 1 << 5,
	OPEN_DIRECT = 1 << 0,
	OPEN_KEEP_CACHE = 1 << 1,
	OPEN_NO_FLUSH = 1 << 5,
	OPEN_PARALLEL_WRITES = 1 << 6,
	OPEN_PASSTHROUGH = 1 << 7,
};

struct init_request {
	struct fuse_in_header header;
	uint32_t major, minor, max_readahead, flags, flags2;
};

struct init_reply {
	struct fuse_out_header header;
	uint32_t major, minor, max_readahead, flags;
	uint16_t max_background, congestion_threshold;
	uint32_t max_write, time_gran;
	uint16_t max_pages, map_alignment;
	uint32_t flags2, max_stack_depth, rest[6];
};

struct backing_map {
	int32_t fd;
	uint32_t flags;
	uint64_t padding;
};

static_assert(KERNEL_WRITE_HEADER == sizeof(struct fuse_in_header) + sizeof(struct fuse_write_in),
              "the size of a write's headers is part of the kernel's ABI");

#define BACKING_OPEN _IOW(229, 1, struct backing_map)
#define BACKING_CLOSE _IOW(229, 2, uint32_t)

#define MAX_PAGES_LIMIT "/proc/sys/fs/fuse/max_pages_limit"
/* The limit before Linux 6.13, and the one that the module will have if it is not loaded yet. */
#define DEFAULT_MAX_PAGES 256

size_t kernel_max_io(void)
{
	char text[16];
	uint64_t pages = io_read_text(AT_FDCWD, MAX_PAGES_LIMIT, text, sizeof(text))
	                         ? 0
	                         : strtoull(text, NULL, 10);

	return min_u64((pages ? pages : DEFAULT_MAX_PAGES) * (uint64_t)getpagesize(), ENGINE_PAGE);
}

/* Points libfuse at a pipe while it answers INIT, so that flags can be added to its reply. */
static int capture_reply(struct fuse_session *session, const struct fuse_buf *request,
                         struct init_reply *reply)
{
	int device = fuse_session_fd(session), ends[2], err = 0;

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
		return -errno;
	int saved = fcntl(device, F_DUPFD_CLOEXEC, 0);

	if (saved < 0 || dup3(ends[1], device, O_CLOEXEC) < 0) {
		err = -errno;
	} else {
		fuse_session_process_buf(session, request);
		if (dup3(saved, device, O_CLOEXEC) < 0)
			err = -errno;
		else if (read(ends[0], reply, sizeof(*reply)) != sizeof(*reply) ||
		         reply->header.error)
			err = -EPROTO;
	}
	if (saved >= 0)
		close(saved);
	close(ends[0]);
	close(ends[1]);
	return err;
}

static int read_init(int device, struct kernel_init *init, size_t *length)
{
	struct init_request *request = calloc(1, KERNEL_BUFFER(ENGINE_PAGE));

	if (!request)
		return -ENOMEM;
	ssize_t got = read(device, request, KERNEL_BUFFER(ENGINE_PAGE));
	int err = got < 0 ? -errno : request->header.opcode == FUSE_INIT ? 0 : -EPROTO;

	*length = min_u64((uint64_t)got, sizeof(init->request));
	memcpy(init->request, request, sizeof(init->request));
	free(request);
	return err;
}

int kernel_handshake(struct fuse_session *session, struct kernel_features wanted, size_t max_io,
                     struct kernel_init *init)
{
	struct kernel_features *agreed = &init->agreed;
	struct init_reply reply = {0};
	struct init_request request;
	int device = fuse_session_fd(session);
	size_t length = init->length;
	int err = length ? 0 : read_init(device, init, &length);

	if (!err)
		err = capture_reply(
		        session, &(struct fuse_buf){.size = length, .mem = init->request}, &reply);
	if (err || init->length)
		return err;
	memcpy(&request, init->request, sizeof(request));
	uint32_t offered = request.flags, offered2 = offered & INIT_EXTENDED ? request.flags2 : 0;

	init->length = (uint32_t)length;
	agreed->direct_mmap = wanted.direct_mmap && offered2 & INIT2_DIRECT_MMAP;
	agreed->passthrough =
	        wanted.passthrough && agreed->direct_mmap && offered2 & INIT2_PASSTHROUGH;
	reply.flags |= offered & (INIT_PARALLEL_DIROPS | INIT_EXTENDED);
	reply.flags2 |= (agreed->direct_mmap ? INIT2_DIRECT_MMAP : 0) |
	                (agreed->passthrough ? INIT2_PASSTHROUGH : 0);
	reply.max_stack_depth = agreed->passthrough;
	/* The count of pages is all that bounds a read. */
	reply.max_pages = (uint16_t)(max_io / (size_t)getpagesize());
	reply.max_write = (uint32_t)max_io;
	return write(device, &reply, sizeof(reply)) < 0 ? -errno : 0;
}

int kernel_backing_open(int device, int fd, int *id)
{
	struct backing_map map = {.fd = fd};
	int result = ioctl(device, BACKING_OPEN, &map);

	if (result <= 0)
		return result ? -errno : -EPROTO;
	*id = result;
	return 0;
}

void kernel_backing_close(int device, int id)
{
	uint32_t number = (uint32_t)id;

	if (ioctl(device, BACKING_CLOSE, &number) && errno != ENOENT)
		log_debug("cannot take a file back from the kernel: %s", strerror(errno));
}

static struct fuse_entry_out encode_entry(const struct fuse_entry_param *entry)
{
	const struct stat *stat = &entry->attr;

	return (struct fuse_entry_out){
	        .nodeid = entry->ino,
	        .entry_valid = (uint64_t)entry->entry_timeout,
	        .attr_valid = (uint64_t)entry->attr_timeout,
	        .attr = {.ino = stat->st_ino,
	                 .size = (uint64_t)stat->st_size,
	                 .blocks = (uint64_t)stat->st_blocks,
	                 .atime = (uint64_t)stat->st_atim.tv_sec,
	                 .mtime = (uint64_t)stat->st_mtim.tv_sec,
	                 .ctime = (uint64_t)stat->st_ctim.tv_sec,
	                 .atimensec = (uint32_t)stat->st_atim.tv_nsec,
	                 .mtimensec = (uint32_t)stat->st_mtim.tv_nsec,
	                 .ctimensec = (uint32_t)stat->st_ctim.tv_nsec,
	                 .mode = stat->st_mode,
	                 .nlink = (uint32_t)stat->st_nlink,
	                 .uid = stat->st_uid,
	                 .gid = stat->st_gid,
	                 .blksize = (uint32_t)stat->st_blksize},
	};
}

int kernel_reply_open(fuse_req_t request, const struct fuse_entry_param *entry,
                      const struct open_reply *open_reply)
{
	struct create_reply {
		struct fuse_entry_out entry;
		uint64_t handle;
		uint32_t flags;
		int32_t backing_id;
	} reply = {
	        .handle = open_reply->handle,
	        .flags = (open_reply->direct ? OPEN_DIRECT | OPEN_PARALLEL_WRITES : 0) |
	                 (open_reply->keep_cache ? OPEN_KEEP_CACHE : 0) |
	                 (open_reply->no_flush ? OPEN_NO_FLUSH : 0) |
	                 (open_reply->backing_id ? OPEN_PASSTHROUGH : 0),
	        .backing_id = open_reply->backing_id,
	};
	size_t start = entry ? 0 : offsetof(struct create_reply, handle);

	if (entry)
		reply.entry = encode_entry(entry);
	return fuse_reply_buf(request, (const char *)&reply + start, sizeof(reply) - start);
}

uint32_t kernel_requester(const void *request)
{
	const struct fuse_in_header *header = request;

	return header->opcode == FUSE_RELEASE || header->opcode == FUSE_RELEASEDIR ? 0
	                                                                           : header->pid;
}

enum kernel_request_kind kernel_request_kind(const void *request)
{
	uint32_t opcode = ((const struct fuse_in_header *)request)->opcode;

	if (opcode == FUSE_OPENDIR)
		return KERNEL_OPENDIR;
	return opcode == FUSE_RELEASE ? KERNEL_RELEASE : KERNEL_OTHER;
}

uint64_t kernel_request_ino(const void *request)
{
	return ((const struct fuse_in_header *)request)->nodeid;
}

uint64_t kernel_request_handle(const void *request)
{
	return *(const uint64_t *)((const struct fuse_in_header *)request + 1);
}

static int reply_without_data(int device, uint64_t unique, int err)
{
	const struct fuse_out_header reply = {.len = sizeof(reply), .error = err, .unique = unique};

	return write(device, &reply, sizeof(reply)) < 0 ? -errno : 0;
}

/*
 * The id with its lowest bit set is that of the request's interrupt. A reply to that does nothing,
 * but is refused if the kernel no longer has the request.
 */
bool kernel_awaits_reply(int device, const void *request)
{
	const struct fuse_in_header *header = request;

	return header->opcode != FUSE_INTERRUPT &&
	       !reply_without_data(device, header->unique | 1, 0);
}

void kernel_reply_error(int device, const void *request, int err)
{
	err = reply_without_data(device, ((const struct fuse_in_header *)request)->unique, err);
	if (err && err != -ENOENT)
		log_debug("the kernel did not take a reply: %s", strerror(-err));
}
