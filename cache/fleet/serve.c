/*
 * Answering the requests of peers (G1, G6, G7). A request names a path, a version and whole pages.
 * The first hash of a reply is the version's checksum, or 0, and the others are the pages'.
 */
#include "cache/fleet/private.h"

#include "cache/data/data.h"
#include "cache/node/offline.h"
#include "cache/space/space.h"
#include "util/text.h"

#include <inttypes.h>

/* A peer is not kept waiting for a download that has made no progress for this long. */
#define STALL_TIME(fleet) (3 * (fleet)->patience)
/* The eviction policies take all peers for one client thread. */
#define PEER_THREAD UINT32_MAX

struct reply {
	struct range range;
	uint64_t charge; /* against fleet.serving */
};

void version_format(const struct node *node, char out[PEER_VERSION_MAX])
{
	text_format(out, PEER_VERSION_MAX, "%016" PRIx64 "-%016" PRIx64 "-%s",
	            version_checksum(node), node->row.size, has_object(node) ? node->row.etag : "");
}

static bool version_parse(const char *text, struct fleet_record *out)
{
	char *rest;

	*out = (struct fleet_record){.kind = RECORD_FILE, .checksum = strtoull(text, &rest, 16)};
	if (*rest != '-')
		return false;
	out->size = strtoull(rest + 1, &rest, 16);
	return *rest == '-' && text_copy(out->etag, sizeof(out->etag), rest + 1);
}

/* Whether the range is whole pages of a file of that size, and no more than fetch.c asks for. */
static bool is_run(const struct peer_range *range, uint64_t size)
{
	return range->length && range->length <= page_offset(RUN_PAGES) && range->offset < size &&
	       range->length <= size - range->offset && range->offset % ENGINE_PAGE == 0 &&
	       (range->length % ENGINE_PAGE == 0 || range->offset + range->length == size);
}

/* Returns once no page of the range is on its way from the bucket (G6). Waits. */
static int await_downloads(struct engine *engine, const struct caller *caller,
                           const struct range *range)
{
	for (uint32_t index = range->first; index < range->first + range->count;) {
		const struct page *page = page_find(range->node, index);
		const struct download *download = page ? page->download : NULL;

		if (!download) {
			index++;
			continue;
		}
		if (!download->started_at || download->awaits_peer ||
		    clock_now() - download->progress_at > STALL_TIME(engine->fleet))
			return -ENOENT;
		int err = download_wait(engine, caller, range->node, caller->cancel.deadline);

		if (err)
			return err;
	}
	return 0;
}

static bool is_in_memory(const struct range *range)
{
	for (uint32_t index = range->first; index < range->first + range->count; index++)
		if (page_source(range->node, page_find(range->node, index), index) > TIER_MEMORY)
			return false;
	return true;
}

/* Waits. */
static int await_turn(struct engine *engine, const struct caller *caller, struct reply *reply,
                      uint64_t bytes)
{
	struct fleet *fleet = engine->fleet;
	/* What comes from disk takes the room that is kept free, so it should fit in that. */
	uint64_t share = is_in_memory(&reply->range) ? engine->memory_budget.limit / 4
	                                             : memory_headroom(engine);

	while (fleet->serving && fleet->serving + bytes > share) {
		int err =
		        engine->halting ? -ESHUTDOWN : engine_wait(engine, &fleet->changed, caller);

		if (err)
			return err;
	}
	reply->charge = bytes;
	fleet->serving += bytes;
	return 0;
}

/* A peer's read counts for eviction, for the ttl and for upload=reused, as a client's does. */
static void note_read(struct engine *engine, struct node *node)
{
	int64_t now = engine_time(engine), ttl = (int64_t)stored_facts(engine)->shortest_ttl;

	space_note_use(engine, node, PEER_THREAD, false);
	if (now - node->row.used > (ttl ? ttl / 8 : 3600 * SECOND) && !catalog_is_offline(engine)) {
		node->row.used = now;
		node_changed(engine, node, CHANGED_ROW);
	}
	if (node->class == CLASS_CACHE && !is_synced(node) && !(node->row.flags & ROW_WAS_READ)) {
		node->row.flags |= ROW_WAS_READ;
		node_changed(engine, node, CHANGED_STATE);
	}
}

/* Waits. */
static void reply_free(struct engine *engine, struct reply *reply)
{
	range_close(engine, &reply->range);
	node_release(reply->range.node);
	engine->fleet->serving -= reply->charge;
	pthread_cond_broadcast(&engine->fleet->changed);
	free(reply);
}

/* Whether the node is the version that is asked for, and may be served. Waits. */
static bool has_version(struct engine *engine, struct node *node,
                        const struct fleet_record *version)
{
	/* A node that has been loaded from the catalog has its checksum in its slots' hashes. */
	if (needs_checksum(node) && checksum_compute(engine, node))
		return false;
	return is_shareable(node) && is_same_version(node, version);
}

/* Waits. */
static int fill_reply(struct engine *engine, const struct caller *caller,
                      const struct fleet_record *version, uint64_t length, struct reply *reply)
{
	struct node *node = reply->range.node;
	int err = has_version(engine, node, version) ? 0 : -ENOENT;
	uint64_t revision = node->content.revision;

	if (!err)
		err = await_downloads(engine, caller, &reply->range);
	if (!err)
		err = await_turn(engine, caller, reply, length);
	if (!err)
		err = revision == node->content.revision ? range_open(engine, caller, &reply->range)
		                                         : -ENOENT;
	if (err || !is_shareable(node))
		return err ? err : -ENOENT;
	assert_rule(G1, node->class != CLASS_LOCAL && revision == node->content.revision);
	node->sharing.served = true;
	if (!reply->range.first)
		note_read(engine, node);
	return 0;
}

/* Called unlocked. */
static int open_range(void *context, const struct peer_range *asked, const struct cancel *cancel,
                      struct peer_reply *out)
{
	struct fleet *fleet = context;
	struct engine *engine = fleet->engine;
	const struct caller peer = {.cancel = cancel ? *cancel : (struct cancel){0}};
	const struct caller caller =
	        caller_until(&peer, clock_now() + clock_earlier(asked->wait, 2 * fleet->patience));
	struct fleet_record version;
	struct reply *reply;

	if (!version_parse(asked->version, &version) || !is_run(asked, version.size))
		return -ENOENT;
	engine_lock(engine);
	struct node *node = node_at(engine, asked->key);

	/* The record has outlived its file, as after a crash. */
	if (!node && strlen(asked->key) < KEY_SIZE)
		announce_path(engine, asked->key, NULL);
	if (!node || !(reply = calloc(1, sizeof(*reply))))
		return unlock_and_return(engine, node ? -ENOMEM : -ENOENT);
	reply->range = (struct range){.node = node_hold(node),
	                              .first = pages_in(asked->offset),
	                              .count = pages_in(asked->length)};
	int err = fill_reply(engine, &caller, &version, asked->length, reply);

	if (err) {
		reply_free(engine, reply);
		return unlock_and_return(engine, err);
	}
	*out = (struct peer_reply){.data = reply->range.data,
	                           .fd = reply->range.fd,
	                           .offset = asked->offset,
	                           .hashes = {version_checksum(node)},
	                           .hash_count = 1 + reply->range.count,
	                           .token = reply};
	memcpy(out->hashes + 1, reply->range.hashes, reply->range.count * sizeof(*out->hashes));
	return unlock_and_return(engine, 0);
}

/* Called unlocked. */
static void release_range(void *context, struct peer_reply *reply)
{
	struct engine *engine = ((struct fleet *)context)->engine;

	engine_lock(engine);
	reply_free(engine, reply->token);
	engine_unlock(engine);
}

struct peer_handler serve_handler(struct fleet *fleet)
{
	return (struct peer_handler){open_range, release_range, fleet};
}
