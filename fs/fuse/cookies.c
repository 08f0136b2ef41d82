#include "fs/fuse/cookies.h"

#include <string.h>

#define ONE_NAME ((uint64_t)1 << 32)

static uint64_t count_of(const struct stream *part)
{
	return part->extent / ONE_NAME;
}

static size_t used_of(const struct stream *part)
{
	return part->extent % ONE_NAME;
}

static void part_init(struct stream *part, uint64_t first)
{
	part->first = first;
	part->extent = 0;
	part->ino = 0;
}

void stream_init(struct stream *stream, uint64_t ino)
{
	part_init(stream, 1);
	stream->part_count = 0;
	stream->ino = ino;
}

bool streams_include(struct handle_table *table, uint64_t ino)
{
	for (size_t i = 0; i < table->array.count; i++)
		if (((struct stream *)shared_array_at(&table->array, i))->ino == ino)
			return true;
	return false;
}

/* The stream itself is part 0, which is never forgotten. NULL for a part that is. */
static struct stream *part_at(const struct cursor *cursor, uint64_t index)
{
	struct stream *stream = cursor->stream;

	return index ? handle_find(cursor->table, stream->parts[(index - 1) % STREAM_PARTS])
	             : stream;
}

void stream_free(struct handle_table *table, struct stream *stream)
{
	for (uint64_t i = 0; i < min_u64(stream->part_count, STREAM_PARTS); i++) {
		struct stream *part = handle_find(table, stream->parts[i]);

		if (part)
			handle_remove(table, &part->entry);
	}
	stream->ino = 0;
	handle_remove(table, &stream->entry);
}

static bool part_has(const struct stream *part, uint64_t cookie)
{
	return part && cookie >= part->first && cookie - part->first < count_of(part);
}

struct cursor cursor_at(struct handle_table *table, struct stream *stream, uint64_t cookie)
{
	struct cursor cursor = {table, stream, cookie, cookie ? NULL : "", NULL};
	const struct stream *part = stream;

	for (uint64_t i = 0; i < min_u64(stream->part_count, STREAM_PARTS); i++)
		if (cookie && !part_has(part, cookie))
			part = part_at(&cursor, stream->part_count - i);
	if (!part_has(part, cookie))
		return cursor;
	cursor.part = part;
	cursor.name = part->names;
	for (uint64_t at = part->first; at < cookie; at++)
		cursor.name += strlen(cursor.name) + 1;
	return cursor;
}

/* The oldest part goes first, so that a crash between two steps leaks none. */
static struct stream *add_part(const struct cursor *cursor, uint64_t first)
{
	struct stream *stream = cursor->stream;
	uint64_t *slot = &stream->parts[stream->part_count % STREAM_PARTS];
	struct stream *oldest =
	        stream->part_count >= STREAM_PARTS ? handle_find(cursor->table, *slot) : NULL;

	if (oldest)
		handle_remove(cursor->table, &oldest->entry);
	struct stream *part = handle_take(cursor->table);

	if (!part)
		return NULL;
	part_init(part, first);
	*slot = part->entry.number;
	stream->newest_first = first;
	order_stores();
	stream->part_count++;
	handle_publish(&part->entry);
	return part;
}

static int append(struct cursor *cursor, const char *name)
{
	struct stream *part = part_at(cursor, cursor->stream->part_count);
	size_t size = strlen(name) + 1;

	if (!part || used_of(part) + size > sizeof(part->names))
		part = add_part(cursor,
		                part ? part->first + count_of(part) : cursor->stream->newest_first);
	if (!part)
		return -ENOMEM;
	cursor->part = part;
	cursor->cookie = part->first + count_of(part);
	cursor->name = memcpy(part->names + used_of(part), name, size);
	order_stores();
	part->extent += ONE_NAME + size;
	return 0;
}

int cursor_advance(struct cursor *cursor, const char *name)
{
	struct cursor next = *cursor;

	if (part_has(cursor->part, ++next.cookie))
		next.name += strlen(next.name) + 1;
	else
		next = cursor_at(cursor->table, cursor->stream, next.cookie);
	if (!next.name || strcmp(next.name, name) != 0)
		return append(cursor, name);
	*cursor = next;
	return 0;
}
