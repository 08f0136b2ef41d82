/* tierctl check: reading every stored copy back, and replacing a bad one from a good one. */
#include "cache/admin/private.h"

#include "cache/data/data.h"
#include "cache/index/index.h"
#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "cache/space/space.h"
#include "util/text.h"

#include <inttypes.h>

struct checking {
	struct admin_walk walk;
	bool repair;
	char *buffer;    /* of RUN_PAGES pages */
	uint64_t offset; /* of its first byte in the object */

	/* Of the file in hand: a failed drive that has some of its pages, and whether it still
	 * does. */
	const char *failed_dir;
	bool stranded;
};

static struct checking *checking_of(struct admin_walk *walk)
{
	return CONTAINER_OF(walk, struct checking, walk);
}

/* -EBADMSG if the slot is damaged. Any other error says nothing about it. */
static int check_slot(struct checking *checking, struct node *node, uint32_t number)
{
	struct engine *engine = checking->walk.engine;

	node->content.slots[number - 1].references++;
	int err = slot_read(engine, node, number, false, checking->buffer);

	slot_put(engine, node, number);
	return err;
}

/* Counts the damaged pages in *damaged, and those that are not repaired in *left. Waits. */
static int check_disk(struct checking *checking, struct node *node, uint32_t *damaged,
                      uint32_t *left)
{
	const struct content *content = &node->content;
	int err = 0;

	for (uint32_t index = 0, at;
	     !err && !(err = caller_check(checking->walk.engine, checking->walk.caller)) &&
	     (at = page_seek(node, index)) < content->page_count;
	     index++) {
		uint32_t slot = content->pages[at]->slot;

		index = content->pages[at]->index;
		if (!slot)
			continue;
		const struct disk_drive *drive =
		        page_drive(checking->walk.engine, content->pages[at]);
		int result = check_slot(checking, node, slot);
		struct page *page = page_find(node, index);

		if (result != -EBADMSG && result != -ENODEV) {
			err = result;
			continue;
		}

		if (!page || page->slot != slot || page->flags & PAGE_LOADING)
			continue;
		if (result == -ENODEV) {
			checking->failed_dir = drive->dir;
			checking->stranded |=
			        !checking->repair || !page_rescue(checking->walk.engine, page);
			continue;
		}
		++*damaged;
		*left += !checking->repair || !page_heal(checking->walk.engine, page);
	}
	return err;
}

static int receive(void *context, uint64_t offset, const void *data, size_t length)
{
	struct checking *checking = context;

	memcpy(checking->buffer + (offset - checking->offset), data, length);
	return 0;
}

/* Called unlocked. -EBADMSG if the object's bytes are not those that were uploaded. */
static int read_object(struct checking *checking, const char *key, const char *etag, uint64_t size,
                       uint64_t checksum, struct remote_call *call)
{
	struct remote *remote = checking->walk.engine->remote;
	struct remote_sink sink = {receive, checking};
	struct remote_object object;
	int err = remote_head(remote, call, key, &object);

	if (err || strcmp(object.etag, etag) != 0 || object.size != size)
		return err ? err : -ESTALE;
	/* An object that another tool wrote has no checksum, and passes. */
	checksum = checksum ? checksum : object.tags.checksum;
	uint64_t *hashes = checksum ? malloc((pages_in(size) + 1) * sizeof(*hashes)) : NULL;

	if (!hashes)
		return checksum ? -ENOMEM : 0;
	for (uint32_t index = 0; !err && index < pages_in(size); index++) {
		if (index % RUN_PAGES == 0) {
			checking->offset = page_offset(index);
			err = remote_get(remote, call, key, etag, checking->offset,
			                 min_u64(page_offset(RUN_PAGES), size - checking->offset),
			                 &sink, &object);
		}
		hashes[index] = page_hash(checking->buffer + page_offset(index % RUN_PAGES),
		                          page_span(index, size));
	}
	if (!err && checksum_add_up(hashes, pages_in(size)) != checksum)
		err = -EBADMSG;
	free(hashes);
	return err;
}

static int check_object(struct checking *checking, struct node *node)
{
	struct engine *engine = checking->walk.engine;
	struct remote_call call = {.cancel = &checking->walk.caller->cancel};
	char key[KEY_SIZE], etag[REMOTE_ETAG_SIZE];
	struct row row = node->row;

	if (!is_synced(node) || !row.key || !row.etag)
		return 0;
	text_copy(key, sizeof(key), row.key);
	text_copy(etag, sizeof(etag), row.etag);
	engine_unlock(engine);
	int err = read_object(checking, key, etag, row.size, row.checksum, &call);

	engine_lock(engine);
	if (!is_synced(node) || node->state & NODE_SENDING || strcmp(key, node->row.key) != 0 ||
	    strcmp(etag, node->row.etag) != 0)
		return 0;
	engine->counters.checksum_failures += err == -EBADMSG;
	return err;
}

static bool repair_object(struct engine *engine, struct node *node, int err)
{
	bool whole = !content_needs_object(node) && !(node->row.flags & ROW_UNVERIFIED);

	/*
	 * An object that was replaced is another writer's work, and the file follows it. A file
	 * whose object is gone, and that is not whole here, loses its name.
	 */
	if (err == -ESTALE || (err == -ENOENT && !whole)) {
		index_object_lost(engine, node, err);
		return err == -ESTALE || node->class == CLASS_CACHE;
	}
	if (engine->read_only || (!whole && node->class != CLASS_CACHE))
		return false;
	if (whole)
		node_upload_again(engine, node);
	else if (is_linked(node))
		node_remove(engine, node, true);
	engine->counters.healed_files += whole;
	return true;
}

static int report_damage(struct admin_walk *walk, const char *path, const char *damage,
                         bool repaired)
{
	struct report *report = walk->report;
	char what[PATH_MAX + 200];

	text_format(what, sizeof(what), "%s; %s", damage,
	            repaired                    ? "repaired"
	            : checking_of(walk)->repair ? "there is no good copy"
	                                        : "try --repair");
	if (report->finding) {
		engine_unlock(walk->engine);
		report->finding(report->context, path, what);
		engine_lock(walk->engine);
	}
	return !repaired;
}

static int check_file(struct admin_walk *walk, struct node *node)
{
	struct checking *checking = checking_of(walk);
	uint32_t damaged = 0, left = 0;
	char path[PATH_MAX], damage[PATH_MAX + 100];
	int bad = 0;

	if (node_path(node, path, sizeof(path)))
		text_copy(path, sizeof(path), node_display_path(node).text);
	checking->failed_dir = NULL;
	checking->stranded = false;
	int remote = check_object(checking, node);
	bool object_bad = remote == -ENOENT || remote == -ESTALE || remote == -EBADMSG;
	int err = check_disk(checking, node, &damaged, &left);

	if (err)
		return admin_walk_fail(walk, node, err, NULL);
	if (damaged) {
		text_format(damage, sizeof(damage), "%" PRIu32 " of its pages on disk %s damaged",
		            damaged, damaged == 1 ? "is" : "are");
		bad |= report_damage(
		        walk, path, damage,
		        !is_linked(node) || (!left && !(object_bad && content_needs_object(node))));
	}
	if (checking->failed_dir) {
		text_format(damage, sizeof(damage), "part of it is on the failed drive %s",
		            checking->failed_dir);
		bad |= report_damage(walk, path, damage, !checking->stranded);
	}
	if (object_bad)
		bad |= report_damage(
		        walk, path,
		        remote == -EBADMSG  ? "its object is damaged"
		        : remote == -ENOENT ? "its object is missing"
		                            : "its object was replaced",
		        checking->repair &&
		                (!is_synced(node) || repair_object(walk->engine, node, remote)));
	if (remote && !object_bad && !bad)
		return admin_walk_fail(walk, node, -EIO, "its object cannot be read now");
	walk->report->tally.failures += (uint64_t)bad;
	admin_walk_advance(walk, node->row.size);
	return 0;
}

int engine_check(struct engine *engine, const struct caller *caller, uint64_t ino, bool repair,
                 struct report *report)
{
	struct checking checking = {.repair = repair,
	                            .buffer = aligned_alloc(DISK_BLOCK, page_offset(RUN_PAGES))};
	struct admin_walk *walk = &checking.walk;
	int err = admin_walk_begin(walk, engine, caller, ino, repair ? ACCESS_CHANGE : ACCESS_READ,
	                           report);

	if (!err && !checking.buffer)
		err = -ENOMEM;
	if (!err && ino == ENGINE_ROOT) {
		engine_unlock(engine);
		err = catalog_verify(engine->catalog);
		engine_lock(engine);
		if (err == -EUCLEAN)
			err = problem_set(
			        &report->problem, -EIO,
			        "the catalog is damaged; run `tierctl sync`, copy "
			        "out what is only here, and restart tierfs, which sets it aside");
	}
	if (!err)
		err = admin_walk_files(walk, admin_walk_count);
	uint64_t refused = report->tally.failures;

	if (!err)
		err = admin_walk_files(walk, check_file);
	if (!err && repair)
		err = write_back_unsaved(engine, caller, walk->top, clock_now());
	if (!err)
		err = commit_durably(engine);
	if (!err && report->tally.failures > refused)
		err = problem_set(&report->problem, -EIO,
		                  "%" PRIu64 " of %" PRIu64
		                  " files have a copy that is bad or cannot be read",
		                  report->tally.failures - refused, report->tally.total_files);
	free(checking.buffer);
	return admin_walk_end(walk, err);
}
