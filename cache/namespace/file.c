/* Opening, flushing and syncing files. */
#include "cache/namespace/private.h"

#include "cache/data/data.h"
#include "cache/fleet/fleet.h"
#include "cache/index/index.h"
#include "cache/index/uses.h"
#include "cache/node/attributes.h"
#include "cache/node/commit.h"
#include "cache/node/hits.h"
#include "cache/node/journal.h"
#include "cache/node/keys.h"
#include "cache/node/offline.h"
#include "cache/node/settings.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"
#include "cache/upload/upload.h"

#include <fcntl.h>

#define READER_RELEASE_TIMEOUT (100 * MILLISECOND)
/* Eviction cannot take an empty memory file from a writer, so few are made in advance. */
#define MAX_EXPECTED_WRITERS 256

void node_used(struct engine *engine, struct node *node, uint32_t thread, enum tier served_by)
{
	bool write = served_by == TIER_NONE;
	int64_t now = engine_time(engine), ttl = (int64_t)stored_facts(engine)->shortest_ttl;

	if (!is_linked(node))
		return;
	bool follows = space_note_use(engine, node, thread, write);

	traffic_note_use(engine, node, &(struct file_use){thread, follows, served_by});
	if (!write) {
		hits_add(node, now);
		uses_note(engine, node);
	}
	prefetch_on_use(engine, node, thread, write);
	/*
	 * Writing the row at every read would be costly, so `used` may lag by an eighth of the
	 * shortest ttl. Expiry allows for that.
	 */
	if (write || (now - node->row.used > (ttl ? ttl / 8 : 3600 * SECOND) &&
	              !catalog_is_offline(engine))) {
		hits_save(engine, node);
		node->row.used = now;
		node_changed(engine, node, CHANGED_ROW);
	}
}

/*
 * A file that has passthrough readers must stay in memory, so a writer that joins them cannot
 * outgrow it. Often those readers have closed the file and only their releases are still on the
 * way, which is worth a short wait. Waits.
 */
static void await_readers(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct caller bounded =
	        caller_until(caller, caller_waiting_since(caller, 0) + READER_RELEASE_TIMEOUT);

	while (node->content.resident && node->content.resident->loan.routed && node->writers == 1)
		if (node_wait(engine, node, &bounded))
			break;
}

/*
 * Loads a small file whole, or else a page, and turns a failure into what open() should give:
 * -ESTALE to have the name looked up again, -ENOENT for a miss in a `cache` directory, and
 * otherwise -EIO. A writer needs all of a peer's copy, as no peer has a changed file's pages.
 * Waits.
 */
static int fetch_for_open(struct handle *handle, const struct caller *caller)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	bool cache = node->class == CLASS_CACHE;
	struct caller bounded =
	        cache ? caller_until(caller, caller_waiting_since(caller, 0) + MISS_DEADLINE)
	              : *caller;
	int err = node->row.size <= ENGINE_WHOLE_FILE ? content_fetch(engine, &bounded, node)
	                                              : content_probe(engine, &bounded, node);

	if (!err && handle->writable && is_peer_copy(node))
		err = content_materialize(engine, &bounded, node);
	if (!err || err == -EINTR || err == -EINPROGRESS ||
	    (err == -ETIMEDOUT && cancel_check(&caller->cancel)))
		return err;
	if (node->state & NODE_VANISHED && (err == -ESTALE || handle->writable))
		return -ESTALE;
	if (!cache)
		return err == -ESTALE && handle->writable && is_synced(node) ? err : -EIO;
	/* The name is a miss for a second, so that the client can write the block again. */
	node->miss_until = clock_now() + SECOND;
	node_invalidate(engine, node);
	traffic_count_miss(engine, node->parent);
	return handle->writable && content_source(node) == TIER_REMOTE ? -ESTALE : -ENOENT;
}

static void count_read(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	if (engine->fleet)
		handle->served_by = fleet_note_open(node, handle->served_by);
	engine->counters.peer_hits += handle->served_by == TIER_PEER;
	engine->counters.memory_hits += handle->served_by == TIER_MEMORY;
	engine->counters.disk_hits += handle->served_by == TIER_DISK;
	engine->counters.remote_hits += handle->served_by == TIER_REMOTE;
	prefetch_outcome(engine, node, true);
	node_used(engine, node, handle->thread, handle->served_by);
	if (node->class == CLASS_CACHE && !is_synced(node) && !(node->row.flags & ROW_WAS_READ)) {
		node->row.flags |= ROW_WAS_READ;
		node_changed(engine, node, CHANGED_STATE);
	}
}

/* Whether whoever asks for the file may have resolved its name after it was removed. */
static bool is_stale(const struct node *node)
{
	return node->state & NODE_VANISHED && !list_linked(&node->grace_link);
}

/* Truncates the file, or loads it if it is small enough to be checked whole. Waits. */
static int prepare(struct handle *handle, const struct caller *caller, int flags)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;
	bool small = node->row.size <= ENGINE_WHOLE_FILE;
	int err = 0;

	if (handle->writable) {
		traffic_note_discard(engine, node);
		await_readers(engine, caller, node);
		upload_offer(engine, caller, node);
	}
	if (flags & O_TRUNC) {
		node->row.mtime = node->row.ctime = clock_wall();
		attributes_mark_unsent(node, REMOTE_MTIME);
		node_changed(engine, node, CHANGED_STATE);
		err = content_truncate(engine, caller, node, 0);
		/* A load that this has waited for may have found damage, and dropped the file. */
		if (!err && is_stale(node))
			err = -ESTALE;
		if (!err)
			journal_sign(engine, caller, node);
		return err;
	}
	if (flags & O_CREAT)
		err = content_prepare_change(engine, node);
	if (!err && has_direct_writer(node))
		err = content_import_writes(engine, node);
	handle->served_by = content_source(node);
	if (small && handle->served_by > TIER_MEMORY)
		pages_start_loads(engine, node, 0, read_ahead_limit(engine, handle->served_by),
		                  true);
	if (small && handle->readable && !caller->no_remote_wait &&
	    (handle->served_by > TIER_MEMORY || node->state & NODE_PREFETCHED))
		prefetch_successors(engine, node);
	/* Only open() can report a miss, so a large `cache` file has to show that it can be had. */
	bool must_fetch =
	        small ? handle->served_by > TIER_MEMORY || node->row.flags & ROW_UNVERIFIED
	              : handle->served_by == TIER_REMOTE && node->class == CLASS_CACHE;

	if (!err && (must_fetch || (handle->writable && is_peer_copy(node))))
		err = fetch_for_open(handle, caller);
	for (uint32_t i = 0; small && err != -EINPROGRESS && i < node->content.page_count; i++)
		node->content.pages[i]->flags &= ~PAGE_READ_AHEAD;
	if (!err && handle->readable && node->row.size)
		count_read(handle);
	return err;
}

/*
 * Closes the handle of an open that has failed. A file ignores changes in the bucket while it has a
 * writer, so one whose object was replaced catches up now. Waits.
 */
static void abandon_open(struct handle *handle, int err)
{
	struct engine *engine = handle->engine;
	struct node *node = node_hold(handle->node);

	handle_close(handle);
	if (err == -ESTALE && node->class != CLASS_CACHE && is_linked(node) && is_synced(node))
		index_object_lost(engine, node, err);
	node_release(node);
}

int engine_open(struct engine *engine, const struct caller *caller, uint64_t ino, int flags,
                struct handle **out)
{
	bool writable = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
	struct handle *handle = NULL;
	struct node *node;

	engine_lock(engine);
	int err = revalidate_cached_node(engine, caller, ino);

	if (!err)
		err = node_get_live(engine, ino, &node);
	if (err)
		return unlock_and_return(engine, err);
	if (!is_file(node))
		return unlock_and_return(engine, is_dir(node) ? -EISDIR : -EINVAL);
	if (is_stale(node))
		return unlock_and_return(engine, -ESTALE);
	if (node_is_hidden(engine, node) && !(flags & O_TRUNC)) {
		traffic_count_miss(engine, node->parent);
		return unlock_and_return(engine, writable ? -ESTALE : -ENOENT);
	}
	err = handle_new(engine, caller, node, writable, &handle);
	if (err)
		return unlock_and_return(engine, err);
	handle->readable = (flags & O_ACCMODE) != O_WRONLY;
	err = content_await_append(engine, caller, node);
	if (!err && is_stale(node))
		err = -ESTALE;
	if (!err && writable)
		err = check_changeable(engine, node);
	if (!err)
		err = prepare(handle, caller, flags);
	if (err)
		abandon_open(handle, err);
	else
		*out = handle;
	return unlock_and_return(engine, err);
}

void engine_expect_write(struct engine *engine, uint64_t ino)
{
	engine_lock(engine);
	struct node *node = node_in_memory(engine, ino);

	if (!node || !node->writers || node->content.resident || node->state & NODE_FROZEN ||
	    handles_count(engine) > MAX_EXPECTED_WRITERS || !memory_has_room(engine, node, 0) ||
	    resident_file_make(engine, node)) {
		engine_unlock(engine);
		return;
	}
	struct memory_file *file = node->content.resident->file;
	int fd;

	node_hold(node)->content.busy++;
	engine_unlock(engine);
	/* The first use creates the file. If that fails, the write tries again and reports it. */
	if (!memory_acquire(file, &fd))
		memory_release(file);
	engine_lock(engine);
	content_release(engine, node);
	node_release(node);
	engine_unlock(engine);
}

void engine_handle_facts(struct handle *handle, struct handle_facts *out)
{
	const struct node *node = handle->node;

	engine_lock(handle->engine);
	*out = (struct handle_facts){node->row.ino, node->row.size, node->class, handle->served_by};
	engine_unlock(handle->engine);
}

int engine_assured_tier(struct engine *engine, uint64_t ino, enum tier *out)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err)
		return unlock_and_return(engine, err);
	node_refresh(engine, node);
	if (node->class == CLASS_CACHE)
		*out = TIER_NONE;
	else
		*out = node->class == CLASS_KEEP && engine->remote ? TIER_REMOTE : TIER_DISK;
	return unlock_and_return(engine, 0);
}

int engine_flush(struct handle *handle, const struct caller *caller)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	engine_lock(engine);
	int err = content_await_append(engine, caller, node);

	if (!err && handle->writable)
		err = node->content.write_error;
	if (!err && handle->writable && is_mapped_writable(node))
		err = content_import_writes(engine, node);

	if (err || !handle->writable || node->class == CLASS_CACHE || !is_linked(node))
		return unlock_and_return(engine, err);
	upload_note_flush(engine, node);
	if (node->state & NODE_PAGES_CHANGED)
		node_changed(engine, node, CHANGED_ROW);
	if (!node_is_committed(engine, node))
		err = commit(engine);
	return unlock_and_return(engine, err ? err : await_close(handle, caller));
}

static bool wants_remote_fsync(const struct engine *engine, const struct node *node)
{
	struct settings settings;

	node_settings(node, &settings);
	return (settings.fsync == FSYNC_REMOTE || node_is_close_to_open(node)) &&
	       node->class == CLASS_KEEP && engine->remote &&
	       (is_dir(node) || (is_file(node) && node_is_uploaded(engine, node)));
}

int await_upload(struct engine *engine, const struct caller *caller, struct node *node)
{
	const struct caller begun = caller_begun(caller);
	uint64_t revision = node->content.revision;
	int err = 0;

	node->remote_fsyncs++;
	node_refresh(engine, node);
	/* A call that is made again must not cut short the pause after a failed upload. */
	if (!node->retry || node->delayed_at <= begun.began)
		node->delayed_at = node->upload_due = 0;
	uploads_expedite(engine, 0);
	while (!err && is_linked(node) &&
	       (node->row.flags & ROW_MOVED ||
	        (is_synced(node) ? attributes_are_awaited(engine, node)
	                         : node->uploaded_revision < revision))) {
		int64_t since = caller_waiting_since(&begun, upload_progress_at(engine, node));

		err = node->state & NODE_UPLOAD_BLOCKED
		              ? -EIO
		              : engine_wait_for_remote(engine, &engine->remote_changed, caller,
		                                       since + REMOTE_FSYNC_TIMEOUT);
	}
	node->remote_fsyncs--;
	node->fsync_will_return = err == -EINPROGRESS;
	/* Other mounts see nothing in a renamed directory until that is whole. */
	if (!err)
		err = renames_await(engine, &begun, node);
	return err == -ETIME ? -EIO : err;
}

/* Waits. */
static int save_for_fsync(struct engine *engine, const struct caller *caller, struct node *node)
{
	upload_note_fsync(engine, node);
	int err = write_back(engine, caller, &node, 1);

	/* What has been written through a mapping is known only now. */
	if (!err && is_mapped_writable(node))
		upload_note_fsync(engine, node);
	if (!err)
		upload_offer(engine, caller, node);
	return err;
}

int engine_fsync(struct engine *engine, const struct caller *caller, uint64_t ino)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, ino, &node);

	if (err || node->class == CLASS_CACHE || !is_linked(node))
		return unlock_and_return(engine, err);
	caller_blocks(caller);
	err = content_await_append(engine, caller, node_hold(node));
	if (!err)
		err = node->content.write_error;
	if (!err && is_file(node))
		err = save_for_fsync(engine, caller, node);
	node_refresh(engine, node);
	if (!err)
		err = commit_durably(engine);
	if (!err && !engine->read_only && wants_remote_fsync(engine, node))
		err = is_dir(node) ? uploads_await_names(engine, caller, node)
		                   : await_upload(engine, caller, node);
	node_release(node);
	return unlock_and_return(engine, err);
}
