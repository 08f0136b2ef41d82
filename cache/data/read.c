/* Reading through a handle, and reading ahead of it. */
#include "cache/data/private.h"

#include "backends/memory/window.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"

/* Below this, a copy costs less than a mapping. */
#define MIN_MAPPED_READ (128 * KIB)
#define KERNEL_RETRY_TIME (100 * MILLISECOND)

/* The bytes are copied to `buffer` if there is one, and otherwise passed to `deliver`. */
struct destination {
	void (*deliver)(void *context, const void *data, size_t length);
	void *context;
	void *buffer;
	size_t length; /* how many there are, which read_range() sets */
};

/*
 * Starts loading a page that is about to be read, and a window of pages after it. The window
 * doubles whenever a page that was read ahead is really read, and closes at a random read.
 */
static void read_ahead(struct handle *handle, uint32_t index)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	struct page *page = page_find(node, index);
	const struct page *before = index ? page_find(node, index - 1) : NULL;
	bool expected = page && page->flags & PAGE_READ_AHEAD;
	bool follows = index == handle->next_page || (before && before->flags & PAGE_RESIDENT);

	handle->next_page = index + 1;
	if (!expected && page_source(node, page, index) <= TIER_MEMORY)
		return;
	handle->read_ahead_pages =
	        expected || follows ? (uint32_t)max_u64(2, handle->read_ahead_pages << expected)
	                            : 0;
	enum tier source =
	        node->content.origin_limit && !(page && page->slot) ? TIER_REMOTE : TIER_DISK;

	handle->read_ahead_pages =
	        (uint32_t)min_u64(handle->read_ahead_pages, read_ahead_limit(engine, source));
	pages_start_loads(engine, node, index,
	                  read_ahead_end(engine, node, index + 1, handle->read_ahead_pages), true);
}

/* This and the next two functions are called unlocked. `file` is NULL for a range of holes. */
static int copy_out(struct memory_file *file, uint64_t offset, size_t length, void *buffer)
{
	if (file)
		return memory_read(file, buffer, length, offset);
	memset(buffer, 0, length);
	return 0;
}

static int deliver_copy(struct memory_file *file, uint64_t offset, const struct destination *to)
{
	void *buffer = malloc(to->length + 1);
	int err = buffer ? copy_out(file, offset, to->length, buffer) : -ENOMEM;

	if (!err)
		to->deliver(to->context, buffer, to->length);
	free(buffer);
	return err;
}

static int deliver_mapping(struct memory_file *file, uint64_t offset, const struct destination *to)
{
	struct memory_window window;
	int err = memory_window_open(&window, file, offset, to->length, false);

	/* A mapping takes memory for any hole within a page, and a copy does not. */
	if (err)
		return err == -ENOSPC ? deliver_copy(file, offset, to) : err;
	to->deliver(to->context, memory_window_at(&window, offset), to->length);
	memory_window_close(&window);
	return 0;
}

/* Counts a read, and notes what it shows about the file's copy in the kernel's page cache. */
static void note_read(struct handle *handle, size_t length)
{
	struct node *node = handle->node;

	traffic_count_read(handle->engine, node, handle->counted_whole ? 0 : length);
	if (!node->content.resident)
		return;
	struct kernel_copy *copy = &node->content.resident->copy;

	copy->emptied |= copy->charge && copy->revision == handle->emptied_revision;
	handle->bytes_read += length;
	if (handle->bytes_read >= node->row.size) {
		handle->bytes_read = 0;
		copy->read_whole_at = clock_now();
	}
}

/* Reads a range whose pages are resident or holes. Waits. */
static int read_loaded(struct handle *handle, uint64_t offset, const struct destination *to)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	struct page *pages[2];
	size_t length = to->length, count = 0;
	bool mappable = length >= MIN_MAPPED_READ;

	for (uint32_t index = (uint32_t)(offset / ENGINE_PAGE);
	     length && index < pages_in(offset + length); index++) {
		struct page *page = page_find(node, index);
		bool in_memory = page && page->flags & PAGE_RESIDENT;

		assert_rule(D2, !page || !(page->flags & (PAGE_LOADING | PAGE_DROPPING)));
		/* A mapping would allocate the holes, which no budget has counted. */
		mappable &= in_memory && page->length >= page_span(index, offset + length);
		if (in_memory) {
			page->flags &= ~PAGE_READ_AHEAD;
			page_pin(engine, pages[count++] = page);
		}
	}
	/* What the engine takes for a hole may have been written through a mapping. */
	bool from_file = length && (count || is_mapped_writable(node));
	struct memory_file *file = from_file ? node->content.resident->file : NULL;
	int err;

	node->content.busy++;
	note_read(handle, length);
	engine_unlock(engine);
	if (to->buffer)
		err = copy_out(file, offset, length, to->buffer);
	else
		err = mappable ? deliver_mapping(file, offset, to) : deliver_copy(file, offset, to);
	engine_lock(engine);
	bool lost = err && file && memory_file_was_removed(file);

	while (count)
		page_unpin(engine, pages[--count]);
	content_release(engine, node);
	/* Reclaim looks at a removed file only once, and skips the pages that readers pin. */
	if (lost)
		node_evict_pages(engine, node, UINT64_MAX);
	return err;
}

/*
 * When a read for the page cache fails, the kernel at once makes another. That one inherits the
 * first one's start, or the program would wait twice. Waits.
 */
static int load_for_read(struct handle *handle, const struct caller *caller, uint32_t first,
                         uint32_t end)
{
	struct caller begun = caller_begun(caller);
	bool repeats = caller->is_kernel && begun.began >= handle->failed_at &&
	               begun.began - handle->failed_at < KERNEL_RETRY_TIME;

	if (repeats)
		begun.began = handle->failed_began;
	int err = pages_load_verified(handle->engine, &begun, handle->node, first, end);

	if (err == -EIO && !repeats) {
		handle->failed_began = begun.began;
		handle->failed_at = clock_now();
	}
	return err;
}

static int read_range(struct handle *handle, const struct caller *caller, uint64_t offset,
                      size_t length, struct destination *to)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	if (length > ENGINE_PAGE)
		return -EINVAL;
	engine_lock(engine);
	int err = content_await_append(engine, caller, node);

	if (!err && offset < node->row.size && length) {
		uint32_t first = (uint32_t)(offset / ENGINE_PAGE);
		uint32_t end = pages_in(min_u64(offset + length, ENGINE_MAX_FILE_SIZE));

		for (uint32_t index = first; index < end; index++)
			read_ahead(handle, index);
		err = load_for_read(handle, caller, first, end);
	}
	to->length = min_u64(length, excess(node->row.size, offset));
	if (!err)
		err = read_loaded(handle, offset, to);
	return unlock_and_return(engine, err == -ESTALE || err == -ENOSPC ? -EIO : err);
}

int engine_read(struct handle *handle, const struct caller *caller, uint64_t offset, size_t length,
                void (*deliver)(void *context, const void *data, size_t length), void *context)
{
	return read_range(handle, caller, offset, length,
	                  &(struct destination){.deliver = deliver, .context = context});
}

int engine_read_into(struct handle *handle, const struct caller *caller, uint64_t offset, void *out,
                     size_t length)
{
	struct destination to = {.buffer = out};
	int err = out ? read_range(handle, caller, offset, length, &to) : -EINVAL;

	return !err && to.length < length ? -ESTALE : err;
}
