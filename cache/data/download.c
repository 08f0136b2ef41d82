/* Downloading from the bucket or a peer: runs of pages, on workers, and symlinks' targets. */
#include "cache/data/private.h"

#include "backends/memory/window.h"
#include "cache/node/attributes.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"
#include "util/text.h"

/*
 * A download at this many bytes a second shows a quick remote, which gets long runs. One connection
 * to AWS brings a quarter of this, so there many short runs side by side do better.
 */
#define QUICK_RATE (400 * MIB)

/* A download makes progress each time that it gains this much. Less is a trickle. */
#define PROGRESS_STEP (128 * KIB)

/* What a download needs while the lock is released. Only its worker uses it. */
struct transfer {
	struct download *download;
	struct memory_file *file;
	struct memory_window window;
	char key[KEY_SIZE], etag[REMOTE_ETAG_SIZE];
	uint64_t offset, length; /* of the pages that are still loading */
	uint64_t reached, noted; /* the offset of the next byte, now and at the last progress */
	bool stalled;            /* it was cancelled for lack of progress */
	bool verify; /* the pages are hashed, so that content_fetch() can verify the file */
	bool share;  /* they are hashed in any case, so that peers can check what they get */
	uint64_t hashes[LONG_RUN_PAGES];
	struct remote_object object;
	struct remote_call call;
};

static pthread_cond_t *ended_condition(struct engine *engine, const struct node *node)
{
	return &engine->downloads.ended[node->row.ino % NODE_CONDITIONS];
}

/* The time since the download's last progress was well spent, which moves downloads.flowed_at. */
void download_note_progress(struct download *download)
{
	struct downloads *all = &download->engine->downloads;
	int64_t now = clock_now(), share = 2 * (now - download->progress_at) / all->running;

	all->flowed_at =
	        clock_earlier(now, clock_later(all->flowed_at, now - REMOTE_TIMEOUT) + share);
	download->progress_at = now;
}

int64_t download_waiting_since(const struct engine *engine, const struct caller *caller,
                               const struct page *page)
{
	const struct download *download = page ? page->download : NULL;
	int64_t turn = engine->downloads.flowed_at;

	/* Once the page has had its turn, the progress of other downloads says nothing about it. */
	if (page && page->tried_at)
		turn = clock_earlier(turn, page->tried_at);
	int64_t since = caller_waiting_since(caller, turn);

	if (!download)
		return since;
	/* A retry may bring the same first bytes again at once, so only time in flow counts. */
	return clock_earlier(since + download->progress_at - download->started_at,
	                     clock_later(since, download->progress_at));
}

int download_wait(struct engine *engine, const struct caller *caller, const struct node *node,
                  int64_t deadline)
{
	return engine_wait_for_remote(engine, ended_condition(engine, node), caller, deadline);
}

static void leave_download(struct engine *engine, struct page *page, int err)
{
	engine->downloading -= page->charge;
	page->download = NULL;
	page->tried_at = err && err != -ERESTART ? page->tried_at : 0;
}

/* Ends the load of a page that has left its download. `hash` is optional. Waits after an error. */
static void end_page(struct engine *engine, struct page *page, uint32_t length,
                     const uint64_t *hash, int err)
{
	page->hash = hash ? *hash : 0;
	page->flags = (page->flags & ~PAGE_HASHED) | (hash ? PAGE_HASHED : 0);
	page->flags |= err ? 0 : PAGE_IN_OBJECT;
	page_end_load(engine, page, length, err);
}

static void wake_waiters(struct engine *engine, const struct node *node)
{
	pthread_cond_broadcast(&engine->space_changed);
	pthread_cond_broadcast(&engine->downloads.any_ended);
	pthread_cond_broadcast(ended_condition(engine, node));
}

static uint64_t hash_page(const struct transfer *transfer, uint32_t i)
{
	return page_hash(memory_window_at(&transfer->window, transfer->offset + page_offset(i)),
	                 page_span(i, transfer->length));
}

/* Takes the first page out of the run, so that its reader need not wait for the rest. Unlocked. */
static void end_first_page(struct transfer *transfer)
{
	struct download *download = transfer->download;
	struct engine *engine = download->engine;
	uint64_t hash = transfer->share ? hash_page(transfer, 0) : 0;

	transfer->offset += ENGINE_PAGE;
	transfer->length -= ENGINE_PAGE;
	engine_lock(engine);
	struct page *page = page_find(download->node, download->index++);

	download->count--;
	engine->counters.downloaded_bytes += ENGINE_PAGE;
	leave_download(engine, page, 0);
	end_page(engine, page, ENGINE_PAGE, transfer->share ? &hash : NULL, 0);
	wake_waiters(engine, download->node);
	engine_unlock(engine);
}

/* The last page ends with the download, and so does every page that awaits the checksum. */
static int receive(void *context, uint64_t offset, const void *data, size_t length)
{
	struct transfer *transfer = context;

	/* A page that has left the run may have been changed or evicted since. */
	assert(offset == transfer->reached);
	int err = memory_window_write(&transfer->window, data, length, offset);

	if (err)
		return err;
	transfer->reached += length;
	while (!transfer->verify && transfer->length > ENGINE_PAGE &&
	       transfer->reached - transfer->offset >= ENGINE_PAGE)
		end_first_page(transfer);
	return 0;
}

/*
 * Notes the download's progress, and says whether to cancel it. It is called unlocked and often, so
 * it never waits for the lock.
 */
static bool should_stop(void *context)
{
	struct transfer *transfer = context;
	struct download *download = transfer->download;
	const struct node *node = download->node;

	if (download->engine->halting)
		return true;
	if (!engine_try_lock(download->engine))
		return false;
	if (transfer->reached - transfer->noted >= PROGRESS_STEP) {
		transfer->noted = transfer->reached;
		download_note_progress(download);
	}
	bool unwanted = node->state & NODE_FROZEN || (!is_linked(node) && !node->handles);

	transfer->stalled = clock_now() - download->progress_at >= REMOTE_TIMEOUT;
	engine_unlock(download->engine);
	return unwanted || transfer->stalled;
}

/* Downloads the run straight into the memory file. Called unlocked. */
static int transfer_run(struct transfer *transfer, struct remote *remote)
{
	struct cancel cancel = {.gone = should_stop, .context = transfer};
	struct memory_window *window = &transfer->window;
	struct remote_sink sink = {receive, transfer};
	int err = memory_window_open(window, transfer->file, transfer->offset, transfer->length,
	                             true);

	if (err)
		return err;
	transfer->call.cancel = &cancel;
	err = remote_get(remote, &transfer->call, transfer->key, transfer->etag, transfer->offset,
	                 transfer->length, &sink, &transfer->object);
	transfer->call.cancel = NULL;
	if (err == -EINTR && transfer->stalled)
		err = problem_set(&transfer->call.problem, -EAGAIN,
		                  "next to nothing has come for %d s",
		                  (int)(REMOTE_TIMEOUT / SECOND));
	transfer->verify &= transfer->object.tags.checksum != 0;
	uint32_t hashed =
	        !err && (transfer->verify || transfer->share) ? pages_in(transfer->length) : 0;

	for (uint32_t i = 0; i < hashed; i++)
		transfer->hashes[i] = hash_page(transfer, i);
	memory_window_close(window);
	return err;
}

static bool has_other_object(const struct row *row, const struct transfer *transfer)
{
	return row->key && row->etag &&
	       (strcmp(row->key, transfer->key) != 0 || strcmp(row->etag, transfer->etag) != 0);
}

/*
 * Turns the remote's error into the pages' error. -ERESTART has a reader try again at once, and
 * -EAGAIN after a pause. Waits.
 */
static int classify_error(const struct transfer *transfer, int err)
{
	struct engine *engine = transfer->download->engine;
	struct node *node = transfer->download->node;
	const struct row *row = &node->row;

	if (err == -EINTR)
		return engine->halting ? -ESHUTDOWN : -ERESTART;
	if (err == -ENOENT || err == -ESTALE) {
		/* A rename may have moved the object meanwhile. */
		if (has_other_object(row, transfer))
			return -ERESTART;
		/* A chmod that is being sent may have changed the ETag. Its answer will say. */
		if (err == -ESTALE && node->state & NODE_SENDING && is_synced(node) &&
		    attributes_await_write(engine, node) && !(row->flags & ROW_MOVED))
			return -EAGAIN;
		engine->hooks->object_lost(engine, node, err);
		/* If what replaced it has the same pages, that is the node's object by now. */
		if (has_other_object(row, transfer))
			return -ERESTART;
		/* A changed file has kept its ETag if the remote did not say what it has. */
		return row->etag && !is_synced(node) ? -EAGAIN : -ESTALE;
	}
	if (err == -ENOMEM || err == -ENOSPC)
		return err;
	log_warn("cannot download %s: %s", node_display_path(node).text,
	         transfer->call.problem.text);
	return err == -EINVAL || (err == -EACCES && !transfer->call.locked_out) ? -EIO : -EAGAIN;
}

/* Ends the load of each page of the run, and frees the download. `hashes` is optional. Waits. */
static void download_end(struct download *download, uint64_t limit, const uint64_t *hashes, int err)
{
	struct engine *engine = download->engine;
	struct node *node = node_hold(download->node);
	uint32_t index = download->index, count = download->count;

	for (uint32_t i = 0; i < count; i++)
		leave_download(engine, page_find(node, index + i), err);
	free(download);
	engine->downloads.count--;
	for (uint32_t i = 0; i < count; i++)
		end_page(engine, page_find(node, index + i), page_span(index + i, limit),
		         hashes ? &hashes[i] : NULL, err);
	/* Weights stay open for as long as they are served, and peers should know of them by then.
	 */
	if (engine->fleet && !err && node->handles && node->row.size > ENGINE_WHOLE_FILE)
		node_changed(engine, node, CHANGED_USERS);
	wake_waiters(engine, node);
	node_release(node);
}

static void begin_running(struct download *download)
{
	int64_t now = clock_now();

	download->started_at = download->progress_at = now;
	for (uint32_t i = 0; i < download->count; i++) {
		struct page *page = page_find(download->node, download->index + i);

		page->tried_at = page->tried_at ? page->tried_at : now;
	}
	download->engine->downloads.running++;
}

/* Asks the remote for the run. Waits. */
static int request(struct download *download, struct transfer *transfer)
{
	struct engine *engine = download->engine;
	struct node *node = download->node;
	int64_t quick_until = clock_now() + (int64_t)(transfer->length * SECOND / QUICK_RATE);

	text_copy(transfer->key, sizeof(transfer->key), node->row.key);
	text_copy(transfer->etag, sizeof(transfer->etag), node->row.etag);
	begin_running(download);
	engine_unlock(engine);
	int err = transfer_run(transfer, engine->remote);

	engine_lock(engine);
	if (!err)
		download_note_progress(download);
	engine->downloads.running--;
	err = err ? classify_error(transfer, err) : 0;
	engine->downloads.failing = err == -EAGAIN;
	if (!err && clock_now() < quick_until)
		node->content.quick_remote = true;
	return err;
}

/* Whether it has queued for so long behind stalled downloads that its readers have given up. */
static bool has_expired(const struct download *download)
{
	int64_t since = clock_later(download->queued_at, download->engine->downloads.flowed_at);

	return clock_now() - since >= REMOTE_TIMEOUT;
}

/* Returns whether that has ended the download. If not, it may have become shorter. Waits. */
static bool ask_peers(struct download *download)
{
	struct engine *engine = download->engine;
	struct node *node = download->node;
	uint64_t limit = node->content.origin_limit, hashes[LONG_RUN_PAGES];

	begin_running(download);
	int err = engine->hooks->download_from_peers(engine, download, hashes);

	if (!err)
		download_note_progress(download);
	engine->downloads.running--;
	if (err == -ENOENT && !is_peer_copy(node))
		return false;
	download_end(download, limit, err ? NULL : hashes, err == -ENOENT ? -EIO : err);
	return true;
}

/* Waits. */
static void ask_remote(struct download *download)
{
	struct engine *engine = download->engine;
	struct node *node = download->node;
	struct row *row = &node->row;
	uint64_t limit = node->content.origin_limit, offset = page_offset(download->index);
	struct transfer transfer = {
	        .download = download,
	        .file = node->content.resident->file,
	        .offset = offset,
	        .length = min_u64(page_offset(download->count), excess(limit, offset)),
	        .reached = offset,
	        .noted = offset,
	        .verify = is_synced(node) && row->size <= ENGINE_WHOLE_FILE,
	        .share = engine->fleet != NULL,
	};
	int err = -ESTALE;

	/* With no length, the file has stopped needing this part since the job was queued. */
	if (!transfer.length || has_expired(download))
		err = -ERESTART;
	else if (engine->remote && row->key && row->etag && (is_linked(node) || node->handles))
		err = request(download, &transfer);
	if (!err && transfer.verify && is_synced(node)) {
		row->checksum = transfer.object.tags.checksum;
		row->flags |= ROW_UNVERIFIED | (transfer.object.tags.keep ? ROW_KEEP_OBJECT : 0);
	}
	engine->counters.downloaded_bytes += err ? 0 : transfer.length;
	download_end(download, limit,
	             !err && (transfer.verify || transfer.share) ? transfer.hashes : NULL, err);
}

/* Waits. */
static void run_download(struct worker *worker, struct job *job)
{
	struct download *download = CONTAINER_OF(job, struct download, job);

	if (!worker->engine->fleet || has_expired(download) || !ask_peers(download))
		ask_remote(download);
}

struct download *download_start(struct engine *engine, struct page *page, bool urgent)
{
	struct download *download = malloc(sizeof(*download));
	struct downloads *all = &engine->downloads;

	if (!download)
		return NULL;
	*download = (struct download){.job.run = run_download,
	                              .engine = engine,
	                              .node = page->node,
	                              .index = page->index,
	                              .pool = has_peer_source(engine, page->node) ? POOL_PEER
	                                                                          : POOL_DOWNLOAD,
	                              .queued_at = clock_now()};
	if (!all->count++ && !all->failing)
		all->flowed_at = download->queued_at;
	download_add(download, page);
	pool_add(engine, download->pool, &download->job, urgent);
	return download;
}

void download_add(struct download *download, struct page *page)
{
	assert(!download->started_at && page->index == download->index + download->count);
	download->count++;
	download->engine->downloading += page->charge;
	download->node->content.busy++;
	page->flags |= PAGE_LOADING;
	page->download = download;
}

int download_split(struct download *download, uint32_t count)
{
	struct engine *engine = download->engine;
	struct download *rest = engine->halting ? NULL : malloc(sizeof(*rest));

	assert(download->started_at && count && count < download->count);
	if (!rest)
		return engine->halting ? -ESHUTDOWN : -ENOMEM;
	*rest = (struct download){.job.run = run_download,
	                          .engine = engine,
	                          .node = download->node,
	                          .index = download->index + count,
	                          .count = download->count - count,
	                          .pool = download->pool,
	                          .queued_at = clock_now()};
	download->count = count;
	for (uint32_t i = 0; i < rest->count; i++)
		page_find(rest->node, rest->index + i)->download = rest;
	engine->downloads.count++;
	pool_add(engine, rest->pool, &rest->job, true);
	return 0;
}

int downloads_stop(struct engine *engine, const struct caller *caller, struct node *node)
{
	const struct content *content = &node->content;
	struct caller waiting = caller_begun(caller);
	int err = 0;

	assert_rule(D4, node->state & NODE_FROZEN);
	/* A running download sees NODE_FROZEN in a moment, unless it is stuck in a system call. */
	waiting.no_remote_wait = false;
	for (uint32_t at = 0; !err && at < content->page_count;) {
		struct download *download = content->pages[at]->download;

		if (download && download->started_at) {
			err = download_wait(engine, &waiting, node, waiting.began + REMOTE_TIMEOUT);
			continue;
		}
		if (download) {
			pool_remove(engine, download->pool, &download->job);
			download_end(download, 0, NULL, -ERESTART);
		}
		at++;
	}
	return err == -ETIME ? -EIO : err;
}

int symlink_fetch(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct caller bounded =
	        caller_until(caller, caller_waiting_since(caller, 0) + REMOTE_TIMEOUT);
	struct remote_call call = {.cancel = &bounded.cancel};
	struct remote_object object;
	char key[KEY_SIZE], *target = NULL;

	assert_locked(engine);
	if (!engine->remote || !node->row.key || clock_now() >= bounded.cancel.deadline)
		return -EIO;
	if (caller->no_remote_wait)
		return -EINPROGRESS;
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
