/* Downloading from the bucket: runs of pages, on the download workers, and symlinks' targets. */
#include "cache/data/private.h"

#include "backends/memory/window.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"
#include "util/text.h"

/*
 * A download at this many bytes a second shows a quick remote, which gets long runs. One connection
 * to AWS brings a quarter of this, so there many short runs side by side do better.
 */
#define QUICK_RATE (400 * MIB)

/* What a download needs while the lock is released. */
struct download {
	struct engine *engine;
	struct node *node;
	struct memory_file *file;
	char key[KEY_SIZE], etag[REMOTE_ETAG_SIZE];
	uint64_t offset, length;
	bool hash; /* the pages are hashed, so that content_fetch() can verify the file */
	uint64_t hashes[LONG_RUN_PAGES];
	struct remote_object object;
	struct remote_call call;
};

static int receive(void *window, uint64_t offset, const void *data, size_t length)
{
	return memory_window_write(window, data, length, offset);
}

/*
 * Whether to cancel the download. It is called unlocked and often, so it never waits for the lock.
 */
static bool is_unwanted(void *context)
{
	const struct download *download = context;
	const struct node *node = download->node;

	if (download->engine->halting)
		return true;
	if (!engine_try_lock(download->engine))
		return false;
	bool unwanted = node->state & NODE_FROZEN || (!is_linked(node) && !node->handles);

	engine_unlock(download->engine);
	return unwanted;
}

/* Downloads the run straight into the memory file. Called unlocked. */
static int transfer(struct download *download)
{
	struct cancel cancel = {.gone = is_unwanted, .context = download};
	struct memory_window window;
	struct remote_sink sink = {receive, &window};
	int err = memory_window_open(&window, download->file, download->offset, download->length,
	                             true);

	if (err)
		return err;
	download->call.cancel = &cancel;
	err = remote_get(download->engine->remote, &download->call, download->key, download->etag,
	                 download->offset, download->length, &sink, &download->object);
	download->call.cancel = NULL;
	download->hash &= !err && download->object.tags.checksum != 0;
	for (uint32_t i = 0; download->hash && i < pages_in(download->length); i++)
		download->hashes[i] =
		        page_hash(memory_window_at(&window, download->offset + page_offset(i)),
		                  page_span(i, download->length));
	memory_window_close(&window);
	return err;
}

/*
 * Turns the remote's error into the pages' error. -ERESTART has a reader try again at once, and
 * -EAGAIN after a pause. Waits.
 */
static int classify_error(struct download *download, int err)
{
	struct engine *engine = download->engine;
	struct node *node = download->node;
	const struct row *row = &node->row;

	if (err == -EINTR)
		return engine->halting ? -ESHUTDOWN : -ERESTART;
	if (err == -ENOENT || err == -ESTALE) {
		/* A rename may have moved the object meanwhile. */
		if (row->key && row->etag &&
		    (strcmp(row->key, download->key) != 0 ||
		     strcmp(row->etag, download->etag) != 0))
			return -ERESTART;
		engine->hooks->object_lost(engine, node, err);
		return -ESTALE;
	}
	if (err == -ENOMEM || err == -ENOSPC)
		return err;
	log_warn("cannot download %s: %s", node_display_path(node).text,
	         download->call.problem.text);
	return err == -EINVAL ? -EIO : -EAGAIN;
}

/* Downloads a run, and ends the load of each of its pages. Waits. */
static void run_download(struct worker *worker, struct job *job)
{
	struct engine *engine = worker->engine;
	const struct page *first = CONTAINER_OF(job, struct page, job);
	struct node *node = first->node;
	struct row *row = &node->row;
	uint32_t index = first->index, count = first->run;
	uint64_t limit = node->content.origin_limit, charge = 0;
	struct download download = {
	        .engine = engine,
	        .node = node,
	        .file = node->content.resident->file,
	        .offset = page_offset(index),
	        .length = min_u64(page_offset(count), excess(limit, page_offset(index))),
	        .hash = is_synced(node) && row->size <= ENGINE_WHOLE_FILE,
	};
	int64_t began = clock_now();
	int err = -ESTALE;

	/* The file has stopped needing this part of its object since the job was queued. */
	if (!download.length) {
		err = -ERESTART;
	} else if (engine->remote && row->key && row->etag && (is_linked(node) || node->handles)) {
		text_copy(download.key, sizeof(download.key), row->key);
		text_copy(download.etag, sizeof(download.etag), row->etag);
		engine_unlock(engine);
		err = transfer(&download);
		engine_lock(engine);
		err = err ? classify_error(&download, err) : 0;
	}
	if (!err && download.hash && is_synced(node)) {
		row->checksum = download.object.tags.checksum;
		row->flags |= ROW_UNVERIFIED;
	}
	if (!err && (uint64_t)(clock_now() - began) < download.length * SECOND / QUICK_RATE)
		node->content.quick_remote = true;
	engine->counters.downloaded_bytes += err ? 0 : download.length;
	for (uint32_t i = 0; i < count; i++)
		charge += page_find(node, index + i)->charge;
	engine->downloading -= charge;
	pthread_cond_broadcast(&engine->space_changed);
	for (uint32_t i = 0; i < count; i++) {
		struct page *page = page_find(node, index + i);

		page->hash = download.hashes[i];
		page->flags =
		        (page->flags & ~PAGE_HASHED) | (!err && download.hash ? PAGE_HASHED : 0);
		page->flags |= err ? 0 : PAGE_IN_OBJECT;
		page_end_load(engine, page, page_span(index + i, limit), err);
	}
}

void page_start_download(struct engine *engine, struct page *page, uint32_t count, bool urgent)
{
	struct node *node = page->node;

	for (uint32_t i = 0; i < count; i++) {
		struct page *member = page_find(node, page->index + i);

		member->flags |= PAGE_LOADING;
		engine->downloading += member->charge;
	}
	node->content.busy += count;
	page->run = (uint16_t)count;
	page->job.run = run_download;
	pool_add(engine, POOL_DOWNLOAD, &page->job, urgent);
}

int symlink_fetch(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct remote_call call = {.cancel = &caller->cancel};
	struct remote_object object;
	char key[KEY_SIZE], *target = NULL;

	assert_locked(engine);
	if (!engine->remote || !node->row.key)
		return -EIO;
	text_copy(key, sizeof(key), node->row.key);
	caller_blocks(caller);
	engine_unlock(engine);
	int err = remote_get_bytes(engine->remote, &call, key, PATH_MAX - 1, &target, &object);

	engine_lock(engine);
	if (err)
		return err == -EINTR || err == -ENOENT ? err : -EIO;
	free(node->row.text);
	node->row.text = target;
	node->row.size = strlen(target);
	node_changed(engine, node, CHANGED_ROW);
	return 0;
}
