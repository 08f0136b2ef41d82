/* Sending a file's bytes to the remote, with each page checked against its hash on the way. */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"
#include "util/text.h"

/* The source of one PUT. */
struct upload {
	struct engine *engine;
	struct node *node;
	const struct version *version;
	uint64_t taken; /* by read_page(), under the engine's lock */
	int fd;         /* of the disk file, through its link in staging/; -1 if there is none */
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
 * Reads a slot. If it is damaged, the result is -ERESTART when the file has changed or can be
 * healed, and -EIO when this was the only copy. Waits.
 */
static int read_from_disk(struct upload *upload, const struct extent *extent, struct slot slot,
                          void *buffer)
{
	struct engine *engine = upload->engine;

	engine_unlock(engine);
	int err = upload->fd < 0 ? -EIO
	                         : disk_read_staged(upload->fd, buffer, slot.length,
	                                            page_offset(extent->slot - 1));
	bool corrupt = !err && page_hash(buffer, slot.length) != slot.hash;

	engine_lock(engine);
	if (!err && !corrupt)
		return 0;
	struct page *page = page_find(upload->node, extent->index);

	engine->counters.checksum_failures += corrupt;
	engine->counters.disk_errors += !corrupt;
	if (!corrupt && !disk_error_is_damage(err))
		return -EAGAIN;
	if (!page || page->slot != extent->slot || page->flags & PAGE_LOADING)
		return -ERESTART;
	return page_heal(engine, page) ? -ERESTART : -EIO;
}

/* The remote's source callback. It is called without the lock, from several threads at once. */
static int read_page(void *context, uint64_t offset, void *buffer, size_t length)
{
	struct upload *upload = context;
	struct engine *engine = upload->engine;
	const struct extent *extent =
	        version_find(upload->version, (uint32_t)(offset / ENGINE_PAGE));
	size_t filled = extent ? extent->length : 0;
	int err = 0;

	engine_lock(engine);
	const struct slot *slots = upload->node->content.slots;
	struct slot slot = extent && slots ? slots[extent->slot - 1] : (struct slot){0};
	/* A truncation can leave a slot longer than the page. */
	void *scratch =
	        slot.length > length ? aligned_alloc(DISK_BLOCK, footprint(slot.length)) : buffer;

	upload->taken += length;
	upload_note_sent(engine, upload->node, upload->taken);
	if (!scratch)
		err = -ENOMEM;
	else if (!is_linked(upload->node))
		err = -ERESTART;
	else if (extent && !read_from_memory(upload, extent, slot, scratch))
		err = read_from_disk(upload, extent, slot, scratch);
	engine_unlock(engine);
	if (scratch && scratch != buffer) {
		memcpy(buffer, scratch, filled);
		free(scratch);
	}
	memset((char *)buffer + filled, 0, length - filled);
	return err;
}

/*
 * Computes the object's checksum from the slots' hashes. Only a page that its slot does not match
 * exactly, such as a hole, is read. Waits.
 */
static int compute_checksum(struct upload *upload, uint64_t *checksum)
{
	const struct version *version = upload->version;
	uint32_t count = pages_in(version->size);
	uint64_t *hashes = malloc((count + 1) * sizeof(*hashes));
	void *buffer = NULL;
	int err = hashes ? 0 : -ENOMEM;

	for (uint32_t index = 0; !err && index < count; index++) {
		const struct extent *extent = version_find(version, index);
		const struct slot *slot =
		        extent ? &upload->node->content.slots[extent->slot - 1] : NULL;
		uint32_t span = page_span(index, version->size);

		if (slot && slot->length == span && extent->length == span) {
			hashes[index] = slot->hash;
			continue;
		}
		engine_unlock(upload->engine);
		buffer = buffer ? buffer : aligned_alloc(DISK_BLOCK, ENGINE_PAGE);
		err = buffer ? read_page(upload, page_offset(index), buffer, span) : -ENOMEM;
		hashes[index] = err ? 0 : page_hash(buffer, span);
		engine_lock(upload->engine);
	}
	if (!err)
		*checksum = checksum_add_up(hashes, count);
	free(buffer);
	free(hashes);
	return err;
}

int upload_version(struct engine *engine, struct node *node, const struct version *version,
                   const char *key, const struct remote_tags *tags, struct remote_call *call,
                   struct remote_object *out)
{
	/* NOLINTNEXTLINE(misc-redundant-expression): the two are defined apart */
	_Static_assert(REMOTE_CHUNK == ENGINE_PAGE, "a chunk is read as one page");
	struct upload upload = {.engine = engine, .node = node, .version = version, .fd = -1};
	struct remote_source source = {version->size, *tags, read_page, &upload};
	struct journal journal = {.engine = engine};
	struct remote_journal callbacks = journal_callbacks(&journal);
	struct disk_name name = disk_name_of(node);

	assert_rule(U4, !version->origin_limit);
	engine_unlock(engine);
	int err = version->count ? disk_stage(engine->disk, name, &upload.fd) : 0;

	engine_lock(engine);
	/* A missing disk file (-EIO) matters only if a page is not in memory either. */
	if (!err || err == -EIO)
		err = compute_checksum(&upload, &source.tags.checksum);
	engine_unlock(engine);
	if (!err)
		err = remote_put(engine->remote, call, key, &source, &callbacks, out);
	if (upload.fd >= 0)
		disk_unstage(engine->disk, name, upload.fd);
	engine_lock(engine);
	journal_abandon(&journal);
	out->tags = source.tags;
	return err == -EIO ? problem_set(&call->problem, err, "its only copy is damaged") : err;
}

int upload_copy(struct engine *engine, const struct node *node, const char *key,
                const struct remote_retagging *retagging, struct remote_call *call,
                struct remote_object *out)
{
	struct journal journal = {.engine = engine};
	struct remote_journal callbacks = journal_callbacks(&journal);
	char from[KEY_SIZE], etag[REMOTE_ETAG_SIZE];
	uint64_t size = node->row.object_size, checksum = node->row.checksum;

	if (!node->row.key || !node->row.etag)
		return -ERESTART;
	text_copy(from, sizeof(from), node->row.key);
	text_copy(etag, sizeof(etag), node->row.etag);
	engine_unlock(engine);
	int err = remote_copy_retagged(engine->remote, call, from, etag, size, key,
	                               retagging->changed ? retagging : NULL, &callbacks, out);

	engine_lock(engine);
	journal_abandon(&journal);
	out->tags.checksum = checksum;
	return err;
}
