/*
 * Sending a file's bytes to the remote, with each page checked against its hash on the way. The
 * pages that a large file shares with its object are copied inside the remote instead.
 */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"
#include "util/text.h"

/* The source of one PUT. */
struct upload {
	struct engine *engine;
	struct node *node;
	const struct version *version;
	uint64_t taken;  /* by read_page(), under the engine's lock */
	uint64_t staged; /* a bit for each drive on which the disk file is linked into staging/ */
	uint64_t drive_changes; /* the engine's, as of then */
	/* For a patch. */
	const struct remote_call *call;
	char base_key[KEY_SIZE], base_etag[REMOTE_ETAG_SIZE];
	uint64_t copied; /* under the engine's lock */
};

/*
 * Reads a slot's bytes from the resident page, which spares the disk. False if there is none, or if
 * the hash shows that it has been written since. Waits.
 */
static bool read_from_memory(struct upload *upload, const struct extent *extent, struct slot slot,
                             void *buffer)
{
	struct engine *engine = upload->engine;
	struct node *node = upload->node;
	struct page *page = page_find(node, extent->index);

	if (page_source(node, page, extent->index) != TIER_MEMORY || page->slot != extent->slot ||
	    node->state & NODE_FROZEN)
		return false;
	struct memory_file *file = node->content.resident->file;

	node->content.busy++;
	engine_unlock(engine);
	bool good = !memory_read(file, buffer, slot.length, page_offset(extent->index)) &&
	            page_hash(buffer, slot.length) == slot.hash;

	engine_lock(engine);
	content_release(engine, node);
	return good;
}

/*
 * Reads a slot. If it is damaged, the result is -ERESTART when the file has changed, can be
 * healed or has been dropped, and -EIO when it stays without a good copy. Waits.
 */
static int read_from_disk(struct upload *upload, const struct extent *extent, struct slot slot,
                          void *buffer)
{
	struct engine *engine = upload->engine;
	int err = slot_read(engine, upload->node, extent->slot,
	                    !slot.place.slab && upload->staged >> slot.place.drive & 1, buffer);

	/* A drive that has failed and come back has lost the link. */
	if (err == -EBADMSG && upload->staged >> slot.place.drive & 1 &&
	    engine->drive_changes != upload->drive_changes)
		err = slot_read(engine, upload->node, extent->slot, false, buffer);
	if (err != -EBADMSG)
		return err ? -EAGAIN : 0;
	struct page *page = page_find(upload->node, extent->index);

	if (!page || page->slot != extent->slot || page->flags & PAGE_LOADING)
		return -ERESTART;
	return page_heal(engine, page) || !is_linked(upload->node) ? -ERESTART : -EIO;
}

static bool is_unchanged(const struct upload *upload)
{
	const struct node *node = upload->node;

	return node->content.revision == upload->version->revision && !node->writers &&
	       !(node->state & NODE_FROZEN);
}

/* Reads a page that has no slot. -ERESTART unless memory has had those bytes throughout. Waits. */
static int read_unsaved(struct upload *upload, const struct extent *extent, void *buffer)
{
	struct engine *engine = upload->engine;
	struct page *page = page_find(upload->node, extent->index);

	if (!is_unchanged(upload) || !page ||
	    (page->flags & (PAGE_RESIDENT | PAGE_DROPPING)) != PAGE_RESIDENT)
		return -ERESTART;
	struct memory_file *file = upload->node->content.resident->file;

	page_pin(engine, page);
	engine_unlock(engine);
	int err = memory_read(file, buffer, extent->length, page_offset(extent->index));

	engine_lock(engine);
	page_unpin(engine, page);
	return is_unchanged(upload) ? err : -ERESTART;
}

struct fetched_page {
	uint64_t offset;
	char *buffer;
};

static int receive(void *context, uint64_t offset, const void *data, size_t length)
{
	const struct fetched_page *page = context;

	memcpy(page->buffer + (offset - page->offset), data, length);
	return 0;
}

/* Fetches a page of the base that is in a part which cannot be copied. Waits. */
static int read_from_base(struct upload *upload, struct fetched_page page, size_t length)
{
	struct remote_call call = {.cancel = upload->call->cancel, .check = upload->call->check};
	const struct remote_sink sink = {receive, &page};

	engine_unlock(upload->engine);
	int err = remote_get(upload->engine->remote, &call, upload->base_key, upload->base_etag,
	                     page.offset, length, &sink, NULL);

	engine_lock(upload->engine);
	upload->engine->counters.downloaded_bytes += err ? 0 : length;
	return err;
}

/* The remote's source callback. It is called without the lock, from several threads at once. */
static int read_page(void *context, uint64_t offset, void *buffer, size_t length)
{
	struct upload *upload = context;
	struct engine *engine = upload->engine;
	uint32_t index = (uint32_t)(offset / ENGINE_PAGE);
	const struct extent *extent = version_find(upload->version, index);
	size_t filled = extent ? extent->length : page_span(index, upload->version->origin_limit);
	int err = 0;

	engine_lock(engine);
	const struct slot *slots = upload->node->content.slots;
	struct slot slot = extent && extent->slot ? slots[extent->slot - 1] : (struct slot){0};
	/* A truncation can leave a slot longer than the page. */
	void *scratch =
	        slot.length > length ? aligned_alloc(DISK_BLOCK, footprint(slot.length)) : buffer;

	upload->taken += length;
	upload_note_sent(engine, upload->node, upload->taken);
	if (!scratch)
		err = -ENOMEM;
	else if (!is_linked(upload->node))
		err = -ERESTART;
	else if (extent && !extent->slot)
		err = read_unsaved(upload, extent, scratch);
	else if (extent && !read_from_memory(upload, extent, slot, scratch))
		err = read_from_disk(upload, extent, slot, scratch);
	else if (!extent && filled)
		err = read_from_base(upload, (struct fetched_page){offset, buffer}, filled);
	engine_unlock(engine);
	if (scratch && scratch != buffer) {
		memcpy(buffer, scratch, filled);
		free(scratch);
	}
	memset((char *)buffer + filled, 0, length - filled);
	return err;
}

/*
 * Computes the checksum of the first `size` bytes from the slots' hashes. Only a page that its slot
 * does not match exactly, such as a hole, is read. Waits.
 */
static int compute_checksum(struct upload *upload, uint64_t size, uint64_t *checksum)
{
	const struct version *version = upload->version;
	uint32_t count = pages_in(size);
	uint64_t *hashes = malloc((count + 1) * sizeof(*hashes));
	void *buffer = NULL;
	int err = hashes ? 0 : -ENOMEM;

	for (uint32_t index = 0; !err && index < count; index++) {
		const struct extent *extent = version_find(version, index);
		const struct slot *slot = extent && extent->slot
		                                  ? &upload->node->content.slots[extent->slot - 1]
		                                  : NULL;
		uint32_t span = page_span(index, size), whole = page_span(index, version->size);

		if (slot && slot->length == span && extent->length == span) {
			hashes[index] = slot->hash;
			continue;
		}
		engine_unlock(upload->engine);
		buffer = buffer ? buffer : aligned_alloc(DISK_BLOCK, ENGINE_PAGE);
		err = buffer ? read_page(upload, page_offset(index), buffer, whole) : -ENOMEM;
		hashes[index] = err ? 0 : page_hash(buffer, span);
		engine_lock(upload->engine);
	}
	if (!err)
		*checksum = checksum_add_up(hashes, count);
	free(buffer);
	free(hashes);
	return err;
}

static void note_copied(void *context, uint64_t length)
{
	struct upload *upload = context;

	engine_lock(upload->engine);
	upload->copied += length;
	upload->taken += length;
	upload_note_sent(upload->engine, upload->node, upload->taken);
	engine_unlock(upload->engine);
}

/* Whether the object has the version's page, of which it may have a copy here too. */
static bool is_in_object(const struct upload *upload, uint32_t index)
{
	const struct version *version = upload->version;
	const struct extent *extent = version_find(version, index);
	const struct page *page = page_find(upload->node, index);
	uint64_t end = page_offset(index) + page_span(index, version->size);

	if (!extent)
		return end <= version->origin_limit;
	return end <= min_u64(version->origin_limit, upload->node->content.origin_limit) && page &&
	       page->slot == extent->slot && page->flags & PAGE_IN_OBJECT &&
	       !is_mapped_writable(upload->node);
}

/*
 * Finds the pages that can be copied from the object. *out stays NULL if it is not to be a base. A
 * file that is all here is patched if the object's checksum shows that it has only grown. Waits.
 */
static int find_shared_pages(struct upload *upload, bool **out)
{
	const struct version *version = upload->version;
	const struct row *row = &upload->node->row;
	uint64_t size = row->object_size, expected = row->checksum, checksum = 0;

	if (!row->etag)
		return version->origin_limit ? -ERESTART : 0;
	text_copy(upload->base_key, sizeof(upload->base_key), row->key);
	text_copy(upload->base_etag, sizeof(upload->base_etag), row->etag);
	if (!version->origin_limit) {
		if (size <= ENGINE_WHOLE_FILE || size >= version->size || !expected)
			return 0;
		int err = compute_checksum(upload, size, &checksum);

		if (err || checksum != expected)
			return err;
	}
	*out = calloc(pages_in(version->size), sizeof(**out));
	for (uint32_t index = 0; *out && index < pages_in(version->size); index++)
		(*out)[index] = version->origin_limit ? is_in_object(upload, index)
		                                      : page_offset(index + 1) <= size;
	return *out ? 0 : -ENOMEM;
}

/* Puts the source, and again without its base if that has gone and is not needed. Waits. */
static int put(struct upload *upload, const char *key, struct remote_source *source,
               struct remote_call *call, struct remote_object *out)
{
	struct engine *engine = upload->engine;
	bool needs_base = upload->version->origin_limit;
	struct journal journal = {
	        .engine = engine,
	        .patched = needs_base && !strcmp(key, upload->base_key) ? upload->node : NULL};
	struct remote_journal callbacks = journal_callbacks(&journal);

	engine_unlock(engine);
	int err = remote_put(engine->remote, call, key, source, &callbacks, out);

	if (source->base && !needs_base && !call->in_doubt &&
	    (err == -ENOENT || err == -ESTALE || err == -EACCES)) {
		source->base = NULL;
		upload->copied = 0;
		err = remote_put(engine->remote, call, key, source, &callbacks, out);
	}
	engine_lock(engine);
	return journal_finish(&journal, err, &call->problem);
}

/* A disk file that cannot be linked, as on a full disk, is read where it is. Waits. */
static void stage(struct upload *upload)
{
	struct drive_request links[MAX_DRIVES];
	uint64_t drives = 0;

	for (uint32_t i = 0; i < upload->version->count; i++) {
		uint32_t slot = upload->version->extents[i].slot;

		if (slot && !upload->node->content.slots[slot - 1].place.slab)
			drives |= (uint64_t)1 << upload->node->content.slots[slot - 1].place.drive;
	}
	size_t count = store_requests(upload->node, drives, DISK_STAGE, links);

	upload->drive_changes = upload->engine->drive_changes;
	drives_run(upload->engine, links, count);
	for (size_t i = 0; i < count; i++)
		upload->staged |= (uint64_t)!links[i].err << links[i].drive;
}

/* Waits. */
static void unstage(const struct upload *upload)
{
	struct drive_request removals[MAX_DRIVES];
	size_t count = store_requests(upload->node, upload->staged, DISK_REMOVE, removals);

	for (size_t i = 0; i < count; i++)
		removals[i].request.name.staged = true;
	int err = drives_run(upload->engine, removals, count);

	if (err && err != -ENODEV)
		log_warn("cannot remove a link from staging/: %s", strerror(-err));
}

int upload_version(struct engine *engine, struct node *node, const struct version *version,
                   const char *key, const struct remote_tags *tags, struct remote_call *call,
                   struct remote_object *out, uint64_t *copied)
{
	/* NOLINTNEXTLINE(misc-redundant-expression): the two are defined apart */
	_Static_assert(REMOTE_CHUNK == ENGINE_PAGE, "a chunk is read as one page");
	struct upload upload = {.engine = engine, .node = node, .version = version, .call = call};
	struct remote_source source = {
	        .size = version->size, .tags = *tags, .read = read_page, .context = &upload};
	bool *shared = NULL;

	source.tags.keep = node->class == CLASS_KEEP;
	stage(&upload);
	int err = find_shared_pages(&upload, &shared);

	/* The hashes of pages that are only in the object are not known. */
	if (!err && !version->origin_limit)
		err = compute_checksum(&upload, version->size, &source.tags.checksum);
	const struct remote_base base = {upload.base_key, upload.base_etag, shared, note_copied};

	source.base = shared ? &base : NULL;
	if (!err)
		err = put(&upload, key, &source, call, out);
	free(shared);
	unstage(&upload);
	out->tags = source.tags;
	*copied = min_u64(upload.copied, version->size);
	return err == -EIO ? problem_set(&call->problem, err, "its only copy is damaged") : err;
}

int settle_patch(struct engine *engine, struct node *node, struct problem *problem)
{
	char key[KEY_SIZE];

	if (!is_tied_to_object(node) || !(node->row.flags & ROW_IN_DOUBT))
		return 0;
	text_copy(key, sizeof(key), node->row.key);
	int err = orphans_fence(engine, key, problem);

	if (!err && is_tied_to_object(node))
		err = index_adopt_object(engine, node, problem);
	return err == -ESTALE ? 0 : err;
}

int upload_copy(struct engine *engine, const struct node *node, const char *key,
                const struct remote_retagging *retagging, struct remote_call *call,
                struct remote_object *out)
{
	struct journal journal = {.engine = engine};
	struct remote_journal callbacks = journal_callbacks(&journal);
	char from[KEY_SIZE], etag[REMOTE_ETAG_SIZE];
	uint64_t size = node->row.object_size, checksum = node->row.checksum;
	/* Every copy names its writer, so that one whose answer is lost is recognised (U8). */
	const struct remote_retagging only_writer = {.writer = retagging->writer};

	if (!node->row.key || !node->row.etag)
		return -ERESTART;
	text_copy(from, sizeof(from), node->row.key);
	text_copy(etag, sizeof(etag), node->row.etag);
	engine_unlock(engine);
	int err = remote_copy_retagged(engine->remote, call, from, etag, size, key,
	                               retagging->changed ? retagging : &only_writer, &callbacks,
	                               out);

	engine_lock(engine);
	out->tags.checksum = checksum;
	return journal_finish(&journal, err, &call->problem);
}
