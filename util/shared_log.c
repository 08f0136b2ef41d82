/*
 * The bytes are in segments, which are reused so that a steady writer allocates nothing. Each
 * segment says which part of the log it holds, and the array's first element is the header.
 */
#include "util/shared_log.h"

#include "util/log.h"
#include "util/shared_array.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEGMENT_SIZE (256 * KIB)
#define SEGMENT_ROOM (SEGMENT_SIZE - 32)

struct header {
	uint64_t broken;
	uint64_t head, tail; /* as committed */
};

struct segment {
	uint64_t end; /* the position after its last byte, once it is full; 0 if it has none */
	uint64_t unused;
	struct list link; /* in `used` or `spare`, and valid only in the writer's process */
	char bytes[SEGMENT_ROOM];
};

static_assert(sizeof(struct segment) == SEGMENT_SIZE, "another release may read this layout");

struct shared_log {
	struct shared_array array;
	struct header *header;
	uint64_t head;
	struct list used, spare; /* `used` is in the order of the positions */
	size_t untouched;        /* the first element that has never been a segment */
};

static struct segment *segment_of(const struct list *link)
{
	return CONTAINER_OF(link, struct segment, link);
}

static uint64_t segment_start(const struct segment *segment)
{
	return segment->end - SEGMENT_ROOM;
}

/* Sorts the segments of a log that is being taken up into the two lists. */
static int find_segments(struct shared_log *log)
{
	uint64_t first = log->header->tail / SEGMENT_ROOM;
	size_t count = round_up(log->head, SEGMENT_ROOM) / SEGMENT_ROOM - first;
	struct segment **used = calloc(count + 1, sizeof(struct segment *));
	int err = used ? 0 : -ENOMEM;

	for (; !err && log->untouched < log->array.count; log->untouched++) {
		struct segment *segment = shared_array_at(&log->array, log->untouched);
		uint64_t place = segment_start(segment) / SEGMENT_ROOM - first;

		if (segment->end && place < count) {
			used[place] = segment;
			continue;
		}
		/* It may hold bytes that were never committed, at positions that will be reused. */
		segment->end = 0;
		list_append(&log->spare, &segment->link);
	}
	for (size_t i = 0; !err && i < count; i++) {
		if (used[i])
			list_append(&log->used, &used[i]->link);
		else
			err = -EUCLEAN;
	}
	free(used);
	return err;
}

int shared_log_open(const char *name, int fd, struct shared_log **out)
{
	struct shared_log *log = calloc(1, sizeof(*log));
	int err = log ? shared_array_open(&log->array, name, fd, SEGMENT_SIZE) : -ENOMEM;

	if (err) {
		free(log);
		return err;
	}
	log->header = shared_array_at(&log->array, 0);
	log->head = log->header->head;
	log->untouched = 1;
	list_init(&log->used);
	list_init(&log->spare);
	err = find_segments(log);
	if (err)
		shared_log_close(log);
	else
		*out = log;
	return err;
}

void shared_log_close(struct shared_log *log)
{
	shared_array_close(&log->array);
	free(log);
}

int shared_log_fd(const struct shared_log *log)
{
	return log->array.fd;
}

static int add_segment(struct shared_log *log)
{
	struct list *link = list_shift(&log->spare);
	int err = !link && log->untouched == log->array.count ? shared_array_grow(&log->array) : 0;

	if (err)
		return err;
	struct segment *segment =
	        link ? segment_of(link) : shared_array_at(&log->array, log->untouched++);

	segment->end = log->head + SEGMENT_ROOM;
	list_append(&log->used, &segment->link);
	return 0;
}

void shared_log_append(struct shared_log *log, const void *data, size_t length)
{
	while (length && !log->header->broken) {
		size_t offset = log->head % SEGMENT_ROOM;
		size_t part = min_u64(length, SEGMENT_ROOM - offset);
		int err = offset ? 0 : add_segment(log);

		if (err) {
			log->header->broken = true;
			log_error(
			        "cannot grow shared memory: %s; the mount will not outlast a crash "
			        "or a restart until it is mounted again, with higher ulimits",
			        strerror(-err));
			return;
		}
		memcpy(segment_of(log->used.prev)->bytes + offset, data, part);
		data = (const char *)data + part;
		length -= part;
		log->head += part;
	}
}

uint64_t shared_log_head(const struct shared_log *log)
{
	return log->head;
}

void shared_log_commit(struct shared_log *log, uint64_t tail)
{
	assert(tail <= log->head);
	tail = max_u64(tail, log->header->tail);
	order_stores();
	log->header->head = log->head;
	order_stores();
	log->header->tail = tail;
	order_stores();
	while (!list_empty(&log->used) && segment_of(log->used.next)->end <= tail)
		list_append(&log->spare, list_shift(&log->used));
}

bool shared_log_is_broken(int fd)
{
	struct header header;

	return pread(fd, &header, sizeof(header), 0) != sizeof(header) || header.broken;
}

int shared_log_reader_open(struct shared_log_reader *reader, const struct shared_log *log)
{
	size_t count = 0;

	*reader = (struct shared_log_reader){.tail = log->header->tail, .head = log->header->head};
	list_init(&reader->copies);
	if (log->header->broken)
		return -ENOSPC;
	reader->segments = calloc((log->head - reader->tail) / SEGMENT_ROOM + 2, sizeof(char *));
	if (!reader->segments)
		return -ENOMEM;
	list_each (link, &log->used)
		reader->segments[count++] = segment_of(link)->bytes;
	return 0;
}

static const char *byte_at(const struct shared_log_reader *reader, uint64_t position)
{
	return reader->segments[position / SEGMENT_ROOM - reader->tail / SEGMENT_ROOM] +
	       position % SEGMENT_ROOM;
}

const void *shared_log_view(struct shared_log_reader *reader, uint64_t position, size_t length)
{
	assert(length && reader->tail <= position && position + length <= reader->head);
	if (position % SEGMENT_ROOM + length <= SEGMENT_ROOM)
		return byte_at(reader, position);
	struct list *copy = malloc(sizeof(*copy) + length);

	if (!copy)
		return NULL;
	list_append(&reader->copies, copy);
	for (size_t done = 0, part; done < length; done += part) {
		part = min_u64(length - done, SEGMENT_ROOM - (position + done) % SEGMENT_ROOM);
		memcpy((char *)(copy + 1) + done, byte_at(reader, position + done), part);
	}
	return copy + 1;
}

void shared_log_reader_close(struct shared_log_reader *reader)
{
	for (struct list *copy; (copy = list_shift(&reader->copies));)
		free(copy);
	free(reader->segments);
}
