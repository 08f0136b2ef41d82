/*
 * Syncing the slots of the versions that a write-back is to make durable, on all their drives at
 * once.
 *
 * Linux reports a failed write-back once, and then calls the bytes clean. So after a failed sync,
 * a slot counts only once it has been written again. A disk file's failure concerns that file. That
 * of a slab, a filesystem or the whole drive concerns slots that nobody has asked to sync yet. So
 * it is counted for the drive, and a slot is in doubt if the count has grown since it was written.
 */
#include "cache/space/private.h"

#include "cache/node/slabs.h"

/* Beyond this many disk files, one sync of a filesystem is quicker than one for each. */
#define SYNC_EACH_UP_TO 16

/* A sync of a slab that is under way. */
struct slab_sync {
	struct list link; /* in space.slab_syncs, oldest first */
	struct slot_place place;
	uint64_t ticket;
};

static struct slot *slot_at(const struct unsynced *file, uint32_t at)
{
	return &file->node->content.slots[file->version->extents[at].slot - 1];
}

/* The version's cell, or NULL. Only a first page can be in one. */
static struct slot *cell_of(const struct unsynced *file)
{
	return file->version->count && slot_at(file, 0)->place.slab ? slot_at(file, 0) : NULL;
}

static bool is_durable(const struct unsynced *file, uint32_t at)
{
	const struct version *last = file->node->content.durable;
	const struct extent *extent = &file->version->extents[at];
	const struct extent *durable =
	        last && last->slots_synced ? version_find(last, extent->index) : NULL;

	return durable && durable->slot == extent->slot;
}

/* A cell may be in a durable version and yet never have been synced (S5). */
static bool slot_in_doubt(const struct engine *engine, const struct unsynced *file, uint32_t at)
{
	const struct slot *slot = slot_at(file, at);

	return slot->sync_failures != engine->drives[slot->place.drive].sync_failures &&
	       (slot->place.slab || !is_durable(file, at));
}

static bool has_slot_in_doubt(const struct engine *engine, const struct unsynced *file)
{
	for (uint32_t i = 0; i < file->version->count; i++)
		if (slot_in_doubt(engine, file, i))
			return true;
	return false;
}

/* Reads a slot back, checks it, and writes it again. -ERESTART if its page was healed. Waits. */
static int rewrite_slot(struct engine *engine, const struct unsynced *file, uint32_t at,
                        void *buffer)
{
	const struct extent *extent = &file->version->extents[at];
	struct drive_request write = slot_request(file->node, extent->slot, DISK_WRITE);
	uint32_t failures = engine->drives[write.drive].sync_failures;
	int err = slot_read(engine, file->node, extent->slot, false, buffer);

	write.data = buffer;
	if (err != -EBADMSG) {
		if (!err && !(err = drives_run(engine, &write, 1))) {
			engine->counters.disk_written_bytes += write.request.length;
			slot_at(file, at)->sync_failures = failures;
		}
		return err;
	}
	struct page *page = page_find(file->node, extent->index);

	if (page && page->slot == extent->slot)
		return !(page->flags & PAGE_LOADING) && page_heal(engine, page) ? -ERESTART : -EIO;
	return -ERESTART;
}

/* Writes the slots again that an earlier sync may have given up on. Waits. */
static int rewrite_in_doubt(struct engine *engine, const struct unsynced *file)
{
	void *buffer = NULL;
	int err = 0;

	for (uint32_t i = 0; (!err || err == -ERESTART) && i < file->version->count; i++) {
		if (!slot_in_doubt(engine, file, i) &&
		    (!file->node->content.sync_in_doubt || is_durable(file, i)))
			continue;
		buffer = buffer ? buffer : malloc(ENGINE_PAGE);
		int result = buffer ? rewrite_slot(engine, file, i, buffer) : -ENOMEM;

		err = result ? result : err;
	}
	free(buffer);
	return err;
}

/* A failed drive is left out if it has nothing new. */
static uint64_t drives_to_sync(const struct engine *engine, const struct unsynced *file)
{
	uint64_t drives = 0;

	for (uint32_t i = 0; !file->err && i < file->version->count; i++) {
		struct slot_place place = slot_at(file, i)->place;

		if (!place.slab && !(engine->drives[place.drive].failed && is_durable(file, i)))
			drives |= (uint64_t)1 << place.drive;
	}
	return drives;
}

static size_t find_slab_sync(const struct slab_sync *syncs, size_t count, uint64_t slab)
{
	size_t at = 0;

	while (at < count && syncs[at].place.slab != slab)
		at++;
	return at;
}

/* Whether another sync of one of the slabs, begun by `ticket`, may yet turn out to have failed. */
static bool has_rival(const struct space *space, const struct slab_sync *syncs, size_t count,
                      uint64_t ticket)
{
	list_each (link, &space->slab_syncs) {
		const struct slab_sync *other = CONTAINER_OF(link, struct slab_sync, link);

		if (other->ticket <= ticket &&
		    find_slab_sync(syncs, count, other->place.slab) < count)
			return true;
	}
	return false;
}

/* Waits. */
static void run_slab_syncs(struct engine *engine, struct slab_sync *syncs,
                           struct drive_request *requests, size_t count)
{
	struct space *space = engine->space;

	for (size_t i = 0; i < count; i++) {
		requests[i] = slab_sync_request(engine, syncs[i].place);
		syncs[i].ticket = ++space->slab_sync_tickets;
		list_append(&space->slab_syncs, &syncs[i].link);
	}
	drives_run(engine, requests, count);
	for (size_t i = 0; i < count; i++) {
		list_remove(&syncs[i].link);
		engine->counters.disk_errors += requests[i].err != 0;
		engine->drives[requests[i].drive].sync_failures += requests[i].err != 0;
		slab_note_synced(engine, syncs[i].place, requests[i].err);
	}
	pthread_cond_broadcast(&engine->space_changed);
	for (uint64_t ticket = space->slab_sync_tickets; has_rival(space, syncs, count, ticket);)
		engine_wait(engine, &engine->space_changed, NULL);
}

/* One sync of a slab covers all its cells. Waits. */
static int sync_slabs(struct engine *engine, struct unsynced *files, size_t count)
{
	struct slab_sync *syncs = calloc(count + 1, sizeof(*syncs));
	struct drive_request *requests = calloc(count + 1, sizeof(*requests));
	size_t slabs = 0;
	int err = syncs && requests ? 0 : -ENOMEM;

	for (size_t i = 0; !err && i < count; i++) {
		const struct slot *cell = files[i].err ? NULL : cell_of(&files[i]);

		if (cell && find_slab_sync(syncs, slabs, cell->place.slab) == slabs)
			syncs[slabs++].place = cell->place;
	}
	if (slabs)
		run_slab_syncs(engine, syncs, requests, slabs);
	for (size_t i = 0; slabs && i < count; i++) {
		const struct slot *cell = files[i].err ? NULL : cell_of(&files[i]);

		if (cell)
			files[i].err = requests[find_slab_sync(syncs, slabs, cell->place.slab)].err;
	}
	free(syncs);
	free(requests);
	return err;
}

/* Takes each drive on which one syncfs() has served out of the files' `drives`. Waits. */
static void sync_filesystems(struct engine *engine, struct unsynced *files, size_t count)
{
	struct drive_work *work = engine->space->drives;
	struct drive_request requests[MAX_DRIVES];
	size_t wanted = 0;

	each_drive (drive, engine) {
		size_t users = 0;

		for (size_t i = 0; i < count; i++)
			users += files[i].drives >> drive->number & 1;
		/* syncfs() reports any file's failure once, to whoever asks first, so one runs at a
		 * time. */
		if (users <= SYNC_EACH_UP_TO || drive->failed || work[drive->number].in_syncfs ||
		    work[drive->number].syncfs_failed || !disk_facts(drive->disk)->reliable_syncfs)
			continue;
		work[drive->number].in_syncfs = true;
		requests[wanted++] =
		        (struct drive_request){.drive = drive->number, .request.op = DISK_SYNC_ALL};
	}
	drives_run(engine, requests, wanted);
	for (const struct drive_request *request = requests; request < requests + wanted;
	     request++) {
		uint64_t bit = (uint64_t)1 << request->drive;

		work[request->drive].in_syncfs = false;
		work[request->drive].syncfs_failed = request->err != 0;
		engine->drives[request->drive].sync_failures += request->err != 0;
		for (size_t i = 0; i < count; i++) {
			struct content *content = &files[i].node->content;

			content->sync_in_doubt |= request->err && files[i].drives & bit;
			if (!content->sync_in_doubt)
				files[i].drives &= ~bit;
		}
	}
}

/* Syncs each file's disk file on each of its `drives`. Waits. */
static int sync_disk_files(struct engine *engine, struct unsynced *files, size_t count)
{
	size_t total = 0, at = 0;

	for (size_t i = 0; i < count; i++)
		total += (size_t)__builtin_popcountll(files[i].drives);
	struct drive_request *requests = calloc(total + 1, sizeof(*requests));

	if (!requests)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		at += store_requests(files[i].node, files[i].drives, DISK_SYNC, requests + at);
	drives_run(engine, requests, total);
	at = 0;
	for (size_t i = 0; i < count; i++) {
		for (int left = __builtin_popcountll(files[i].drives); left; left--, at++) {
			engine->counters.disk_errors += requests[at].err != 0;
			files[i].err = files[i].err ? files[i].err : requests[at].err;
		}
		if (files[i].drives || !files[i].err)
			files[i].node->content.sync_in_doubt = files[i].err != 0;
	}
	free(requests);
	return 0;
}

void sync_slots(struct engine *engine, struct unsynced *files, size_t count)
{
	for (size_t i = 0; i < count; i++)
		files[i].drives = drives_to_sync(engine, &files[i]);
	sync_filesystems(engine, files, count);
	for (size_t i = 0; i < count; i++) {
		/* What is written again needs another sync, on each of the file's drives. */
		if (files[i].node->content.sync_in_doubt || has_slot_in_doubt(engine, &files[i]))
			files[i].drives = drives_to_sync(engine, &files[i]);
		files[i].err = rewrite_in_doubt(engine, &files[i]);
		if (files[i].err)
			files[i].drives = 0;
	}
	int err = sync_slabs(engine, files, count);

	if (!err)
		err = sync_disk_files(engine, files, count);
	for (size_t i = 0; i < count; i++) {
		if (err || files[i].err == -ENODEV)
			files[i].err = err ? err : -EIO;
		else if (!files[i].err && has_slot_in_doubt(engine, &files[i]))
			files[i].err = -ERESTART;
	}
}
