/* Sending a frozen version's bytes, each page checked on the way, and the multipart journal. */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"
#include "util/text.h"

#define JOURNAL "upload"

/* A multipart upload that the bucket may still be charging for. */
struct orphan {
	struct list link;
	char key[KEY_SIZE];
	char id[];
};

struct upload {
	struct engine *engine;
	struct node *node;
	const struct version *version;
	int fd; /* of the staged file */
	struct orphan *unfinished;
};

/* Memory spares the disk a read. The page may be written meanwhile, which the hash shows. */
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

static int read_from_disk(struct upload *upload, const struct extent *extent, struct slot slot,
                          void *buffer)
{
	struct engine *engine = upload->engine;

	engine_unlock(engine);
	int err = upload->fd < 0 ? -EIO
	                         : disk_read_staged(upload->fd, buffer, slot.length,
	                                            page_offset(extent->slot - 1));
	bool rotten = !err && page_hash(buffer, slot.length) != slot.hash;

	engine_lock(engine);
	if (!err && !rotten)
		return 0;
	struct page *page = page_find(upload->node, extent->index);

	engine->counters.checksum_failures += rotten;
	engine->counters.disk_errors += !rotten;
	if (!rotten && !disk_error_is_damage(err))
		return -EAGAIN;
	if (!page || page->slot != extent->slot || page->flags & PAGE_LOADING)
		return -ERESTART;
	return page_heal(engine, page) ? -ERESTART : -EIO;
}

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
	void *room =
	        slot.length > length ? aligned_alloc(DISK_BLOCK, footprint(slot.length)) : buffer;

	uploads_advance(engine, length);
	if (!room)
		err = -ENOMEM;
	else if (!is_linked(upload->node))
		err = -ERESTART;
	else if (extent && !read_from_memory(upload, extent, slot, room))
		err = read_from_disk(upload, extent, slot, room);
	engine_unlock(engine);
	if (room && room != buffer) {
		memcpy(buffer, room, filled);
		free(room);
	}
	memset((char *)buffer + filled, 0, length - filled);
	return err;
}

/* The slots' hashes give most of the object's checksum without a read. Waits. */
static int add_up(struct upload *upload, uint64_t *checksum)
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

static struct orphan *orphan_new(const char *key, const char *id)
{
	size_t size = strlen(id) + 1;
	struct orphan *orphan = calloc(1, sizeof(*orphan) + size);

	if (orphan) {
		text_copy(orphan->key, sizeof(orphan->key), key);
		memcpy(orphan->id, id, size);
	}
	return orphan;
}

static void abandon_unfinished(struct upload *upload)
{
	if (!upload->unfinished)
		return;
	list_append(&upload->engine->uploads->orphan_uploads, &upload->unfinished->link);
	upload->unfinished = NULL;
	timer_wake(upload->engine, TIMER_MAINTENANCE, SECOND);
}

static int journal_began(void *context, const char *key, const char *upload_id)
{
	struct upload *upload = context;

	engine_lock(upload->engine);
	abandon_unfinished(upload);
	upload->unfinished = orphan_new(key, upload_id);
	return unlock_and_return(upload->engine,
	                         upload->unfinished
	                                 ? commit_note(upload->engine, JOURNAL, upload_id, key)
	                                 : -ENOMEM);
}

static void journal_ended(void *context, const char *upload_id)
{
	struct upload *upload = context;

	engine_lock(upload->engine);
	/* If the note stays, aborting the upload later does no harm. */
	if (!commit_note(upload->engine, JOURNAL, upload_id, NULL)) {
		free(upload->unfinished);
		upload->unfinished = NULL;
	}
	engine_unlock(upload->engine);
}

int upload_version(struct engine *engine, struct node *node, const struct version *version,
                   const char *key, struct remote_call *call, struct remote_object *out)
{
	/* NOLINTNEXTLINE(misc-redundant-expression): the two are defined apart */
	_Static_assert(REMOTE_CHUNK == ENGINE_PAGE, "a chunk is read as one page");
	struct upload upload = {.engine = engine, .node = node, .version = version, .fd = -1};
	struct remote_source source = {
	        version->size, {0, stored_facts(engine)->node_id}, read_page, &upload};
	struct remote_journal journal = {journal_began, journal_ended, &upload};
	struct disk_name name = disk_name_of(node);

	engine_unlock(engine);
	int err = version->count ? disk_stage(engine->disk, name, &upload.fd) : 0;

	engine_lock(engine);
	/* A disk file that has gone missing shows when a page is needed from it. */
	if (!err || err == -EIO)
		err = add_up(&upload, &source.tags.checksum);
	engine_unlock(engine);
	if (!err)
		err = remote_put(engine->remote, call, key, &source, &journal, out);
	if (upload.fd >= 0)
		disk_unstage(engine->disk, name, upload.fd);
	engine_lock(engine);
	abandon_unfinished(&upload);
	out->tags = source.tags;
	return err == -EIO ? problem_set(&call->problem, err, "its only copy is damaged") : err;
}

int upload_copy(struct engine *engine, const struct node *node, const char *key,
                struct remote_call *call, struct remote_object *out)
{
	struct upload upload = {.engine = engine};
	struct remote_journal journal = {journal_began, journal_ended, &upload};
	char from[KEY_SIZE], etag[REMOTE_ETAG_SIZE];
	uint64_t size = node->row.object_size, checksum = node->row.checksum;

	if (!node->row.key || !node->row.etag)
		return -ERESTART;
	text_copy(from, sizeof(from), node->row.key);
	text_copy(etag, sizeof(etag), node->row.etag);
	engine_unlock(engine);
	int err = remote_copy(engine->remote, call, from, etag, size, key, &journal, out);

	engine_lock(engine);
	abandon_unfinished(&upload);
	out->tags.checksum = checksum;
	return err;
}

static int load_orphan(void *context, const char *id, const char *key)
{
	struct engine *engine = context;
	struct orphan *orphan = orphan_new(key, id);

	if (orphan)
		list_append(&engine->uploads->orphan_uploads, &orphan->link);
	return orphan ? 0 : -ENOMEM;
}

int uploads_load_orphans(struct engine *engine)
{
	return catalog_each_note(engine->catalog, JOURNAL, load_orphan, engine);
}

void uploads_free_orphans(struct engine *engine)
{
	for (struct list *link; (link = list_shift(&engine->uploads->orphan_uploads));)
		free(CONTAINER_OF(link, struct orphan, link));
}

int uploads_abort_orphans(struct engine *engine)
{
	int err = 0;

	for (struct list *link; !err && (link = list_shift(&engine->uploads->orphan_uploads));) {
		struct orphan *orphan = CONTAINER_OF(link, struct orphan, link);
		struct remote_call call = {.cancel = &engine->background.cancel};

		engine_unlock(engine);
		err = remote_abort(engine->remote, &call, orphan->key, orphan->id);
		engine_lock(engine);
		if (!err || err == -EINVAL)
			err = commit_note(engine, JOURNAL, orphan->id, NULL);
		if (err)
			list_append(&engine->uploads->orphan_uploads, link);
		else
			free(orphan);
	}
	return err;
}
