/*
 * Reading the journal. Callers wait for that, so it only finds each node's entries, and their pages
 * are put together when the node is restored.
 */
#include "cache/node/entry.h"

static const struct entry_page *entry_pages(const struct entry *entry)
{
	return (const struct entry_page *)(entry + 1);
}

struct row entry_row(const struct entry *entry)
{
	char *at = (char *)(entry_pages(entry) + entry->page_count);
	struct row row = {.ino = entry->ino};

#define X(type, column) row.column = entry->row.column;
	ROW_NUMBERS(X)
#undef X
#define X(column)                                      \
	row.column = entry->column##_size ? at : NULL; \
	at += entry->column##_size;
	ROW_TEXTS(X)
#undef X
	row.xattrs = (struct blob){entry->xattrs_size ? at : NULL, entry->xattrs_size};
	return row;
}

struct image *images_find(const struct images *images, uint64_t ino)
{
	struct table_link *link =
	        images ? table_find(&images->by_ino, table_hash_number(ino), NULL) : NULL;

	return link ? CONTAINER_OF(link, struct image, by_ino) : NULL;
}

/* The position of the first page from `index` on. */
static uint32_t seek(const struct image_pages *list, uint32_t index)
{
	uint32_t low = 0, high = list->count;

	while (low < high) {
		uint32_t middle = low + (high - low) / 2;

		if (list->pages[middle].index < index)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static int apply(struct image_pages *list, const struct entry *entry)
{
	uint32_t from = seek(list, entry->first), to = seek(list, entry->end);
	uint32_t after = list->count - to, count = from + entry->page_count + after;

	if (count > list->room) {
		uint32_t room = (uint32_t)max_u64(count, 2 * (uint64_t)list->room);
		struct entry_page *pages = reallocarray(list->pages, room, sizeof(*pages));

		if (!pages)
			return -ENOMEM;
		list->pages = pages;
		list->room = room;
	}
	if (count) {
		memmove(list->pages + from + entry->page_count, list->pages + to,
		        after * sizeof(*list->pages));
		memcpy(list->pages + from, entry_pages(entry),
		       entry->page_count * sizeof(*list->pages));
	}
	list->count = count;
	return 0;
}

int image_pages(const struct image *image, struct image_pages *out)
{
	int err = 0;

	*out = (struct image_pages){0};
	for (const struct image_part *part = image->base; !err && part; part = part->next)
		err = apply(out, part->entry);
	return err;
}

static void add_entry(struct images *images, const struct entry *entry)
{
	struct image *image = images_find(images, entry->ino);
	bool is_base = !entry->first && entry->end == UINT32_MAX;

	images->last = entry;
	/* The base of this entry has been cleaned away, so the node has a later one or needs none.
	 */
	if (!image && !is_base)
		return;
	struct image_part *part = &images->parts[images->part_count++];

	if (!image) {
		image = &images->all[images->count++];
		table_add(&images->by_ino, &image->by_ino, table_hash_number(entry->ino));
	}
	part->entry = entry;
	*(is_base ? &image->base : &image->latest->next) = part;
	image->latest = part;
	image->memory_id = entry->memory_id;
	image->memory_bytes = entry->memory_bytes;
	image->flags = entry->flags;
}

static int add_entries(struct images *images)
{
	struct shared_log_reader *reader = &images->reader;

	for (uint64_t at = reader->tail; at < reader->head;) {
		/* An entry begins with its size, at a multiple of 8, so that is never a copy. */
		uint32_t size = *(const uint32_t *)shared_log_view(reader, at, sizeof(size));

		if (size < sizeof(struct entry) || size % 8 || size > reader->head - at)
			return -EUCLEAN;
		const struct entry *entry = shared_log_view(reader, at, size);

		if (!entry)
			return -ENOMEM;
		add_entry(images, entry);
		at += size;
	}
	return 0;
}

int images_read(const struct shared_log *log, struct images **out)
{
	struct images *images = calloc(1, sizeof(*images));

	if (!images)
		return -ENOMEM;
	int err = shared_log_reader_open(&images->reader, log);
	size_t most = (images->reader.head - images->reader.tail) / sizeof(struct entry) + 1;

	images->all = calloc(most, sizeof(*images->all));
	images->parts = calloc(most, sizeof(*images->parts));
	if (!err)
		err = images->all && images->parts ? table_init(&images->by_ino) : -ENOMEM;
	if (!err)
		err = add_entries(images);
	if (err)
		images_free(images);
	else
		*out = images;
	return err;
}

void images_free(struct images *images)
{
	if (!images)
		return;
	shared_log_reader_close(&images->reader);
	table_free(&images->by_ino);
	free(images->all);
	free(images->parts);
	free(images);
}
