/* Reading the journal: folding each node's entries into its image. */
#include "cache/node/entry.h"

#include "util/shared_log.h"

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

static bool entry_fits(const struct entry *entry, size_t room)
{
	if (room < sizeof(*entry))
		return false;
	uint64_t size =
	        sizeof(*entry) + entry->page_count * sizeof(struct entry_page) + entry->xattrs_size;

#define X(column) size += entry->column##_size;
	ROW_TEXTS(X)
#undef X
	return entry->size == round_up(size, sizeof(uint64_t)) && entry->size <= room &&
	       entry->first <= entry->end;
}

static struct image *find(const struct images *images, uint64_t ino)
{
	struct table_link *link = table_find(&images->by_ino, table_hash_number(ino), NULL);

	return link ? CONTAINER_OF(link, struct image, by_ino) : NULL;
}

const struct image *images_find(const struct images *images, uint64_t ino)
{
	return images ? find(images, ino) : NULL;
}

/* The position of the image's first page from `index` on. */
static uint32_t seek(const struct image *image, uint32_t index)
{
	uint32_t low = 0, high = image->page_count;

	while (low < high) {
		uint32_t middle = low + (high - low) / 2;

		if (image->pages[middle].index < index)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static int apply(struct image *image, const struct entry *entry)
{
	uint32_t from = seek(image, entry->first), to = seek(image, entry->end);
	uint32_t after = image->page_count - to, count = from + entry->page_count + after;

	if (count > image->page_room) {
		uint32_t room = (uint32_t)max_u64(count, 2 * (uint64_t)image->page_room);
		struct entry_page *pages = reallocarray(image->pages, room, sizeof(*pages));

		if (!pages)
			return -ENOMEM;
		image->pages = pages;
		image->page_room = room;
	}
	if (count) {
		memmove(image->pages + from + entry->page_count, image->pages + to,
		        after * sizeof(*image->pages));
		memcpy(image->pages + from, entry_pages(entry),
		       entry->page_count * sizeof(*image->pages));
	}
	image->page_count = count;
	image->entry = entry;
	return 0;
}

static int add_entry(struct images *images, const struct entry *entry)
{
	struct image *image = find(images, entry->ino);

	if (image)
		return apply(image, entry);
	/* The base of this entry has been cleaned away, so the node has a later one or needs none.
	 */
	if (entry->first || entry->end != UINT32_MAX)
		return 0;
	image = calloc(1, sizeof(*image));
	if (!image)
		return -ENOMEM;
	table_add(&images->by_ino, &image->by_ino, table_hash_number(entry->ino));
	list_append(&images->all, &image->link);
	return apply(image, entry);
}

int images_read(const struct shared_log *log, struct images **out)
{
	struct images *images = calloc(1, sizeof(*images));
	size_t length = 0;

	if (!images)
		return -ENOMEM;
	list_init(&images->all);
	int err = table_init(&images->by_ino);

	if (!err)
		err = shared_log_read(log, &images->bytes, &length);
	for (size_t at = 0; !err && at < length;) {
		const struct entry *entry = (const struct entry *)(images->bytes + at);

		err = entry_fits(entry, length - at) ? add_entry(images, entry) : -EUCLEAN;
		at += err ? 0 : entry->size;
	}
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
	list_each (link, &images->all) {
		struct image *image = CONTAINER_OF(link, struct image, link);

		free(image->pages);
		free(image);
	}
	table_free(&images->by_ino);
	free(images->bytes);
	free(images);
}
