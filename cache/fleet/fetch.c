/*
 * Getting a run of pages from a peer (G2). The holders of the whole file are asked first. Failing
 * that, members that want the same pages of an object claim them one by one: whoever has the claim
 * downloads a page from the bucket, and the others get it from there.
 */
#include "cache/fleet/private.h"

#include "cache/data/data.h"
#include "util/text.h"

#include <inttypes.h>

/* How long a peer may take to have the bytes ready, and how long the whole get may take. */
#define HANDLER_WAIT(fleet) clock_earlier((fleet)->patience / 5 * 3, PEER_WAIT_MAX)
#define GET_TIMEOUT(fleet) ((fleet)->patience / 5 * 12)
#define BUSY_PAUSE (10 * MILLISECOND)
/* More at once would only share one link, until each get ran into its timeout. */
#define MAX_FROM_ONE_MEMBER (32 * MIB)

#define CLAIM_LIFETIME (120 * SECOND)
#define CLAIM_ATTEMPTS 3
#define CLAIM_NAME_SIZE 32

struct fetch {
	struct engine *engine;
	struct download *download;
	uint64_t *hashes;
	char path[KEY_SIZE], version[PEER_VERSION_MAX];
	uint64_t size, checksum;
	int64_t give_up_at; /* no further get begins after this */
	int64_t unanswered; /* the time that the cluster's silence has taken */
};

/* Called unlocked and often, so it never waits for the lock. */
static bool is_unwanted(void *context)
{
	const struct download *download = context;
	const struct node *node = download->node;

	if (download->engine->halting || !engine_try_lock(download->engine))
		return download->engine->halting;
	return unlock_and_return(download->engine,
	                         node->state & NODE_FROZEN || (!is_linked(node) && !node->handles));
}

static bool is_intact(const struct fetch *fetch, const struct peer_get *get, const char *bytes)
{
	uint32_t count = pages_in(get->range.length);

	if (get->hash_count != 1 + count ||
	    (fetch->checksum && get->hashes[0] && get->hashes[0] != fetch->checksum))
		return false;
	for (uint32_t i = 0; i < count; i++)
		if (get->hashes[1 + i] !=
		    page_hash(bytes + page_offset(i), page_span(i, get->range.length)))
			return false;
	return true;
}

/* The window allocates a page at a time, while the peer goes on sending. Called unlocked. */
static int receive(void *window, uint64_t offset, const void *data, size_t length)
{
	return memory_window_write(window, data, length, offset);
}

/* Gets the run straight into the memory file. -EBADMSG for wrong bytes. Called unlocked. */
static int transfer(const struct fetch *fetch, struct memory_file *file, struct peer_get *get)
{
	struct peers *peers = fetch->engine->fleet->peers;
	struct memory_window window;
	int err = memory_window_open(&window, file, get->range.offset, get->range.length, true);

	if (err)
		return err;
	const struct cancel cancel = {clock_now() + GET_TIMEOUT(fetch->engine->fleet), is_unwanted,
	                              fetch->download};

	get->sink = (struct peer_sink){receive, &window};
	err = peer_get(peers, get, 1, &cancel);
	if (!err && !is_intact(fetch, get, memory_window_at(&window, get->range.offset)))
		err = -EBADMSG;
	memory_window_close(&window);
	return err;
}

static void note_supplied(const struct fetch *fetch, const struct peer_get *get)
{
	struct engine *engine = fetch->engine;
	struct node *node = fetch->download->node;
	struct sharing *sharing = &node->sharing;
	struct row *row = &node->row;
	bool small = row->size <= ENGINE_WHOLE_FILE;

	memcpy(fetch->hashes, get->hashes + 1, fetch->download->count * sizeof(*fetch->hashes));
	engine->counters.peer_downloaded_bytes += get->range.length;
	engine->counters.peer_hits += sharing->hit_awaited;
	sharing->unread |= small || !node->handles;
	sharing->hit_awaited = false;
	sharing->supplier = get->member;
	if (!small || !mirrors_origin(node))
		return;
	/* A listing does not show an object's checksum, which the peer has had from the bucket. */
	row->checksum = row->checksum ? row->checksum : get->hashes[0];
	row->flags |= row->checksum ? ROW_UNVERIFIED : 0;
}

/* Waits. */
static void pause_briefly(struct engine *engine)
{
	for (int64_t until = clock_now() + BUSY_PAUSE; !engine->halting && clock_now() < until;)
		engine_wait_until(engine, &engine->fleet->changed, until);
}

/*
 * Whether to repeat a question that the cluster has left unanswered. Its timeout suits a lookup,
 * and a download from the bucket costs much more than a moment's wait. Waits.
 */
static bool may_ask_again(struct fetch *fetch, int64_t asked_at)
{
	struct engine *engine = fetch->engine;

	if (fetch->unanswered > engine->fleet->patience / 2 || engine->halting ||
	    !cluster_is_up(engine->fleet->cluster))
		return false;
	pause_briefly(engine);
	fetch->unanswered += clock_now() - asked_at;
	fetch->give_up_at += clock_now() - asked_at;
	return true;
}

/* One get. Waits. */
static int get_once(struct fetch *fetch, uint64_t member)
{
	struct engine *engine = fetch->engine;
	struct fleet *fleet = engine->fleet;
	struct download *download = fetch->download;
	uint64_t offset = page_offset(download->index);
	uint64_t length = min_u64(page_offset(download->count), fetch->size - offset);
	uint64_t *in_flight = &fleet->in_flight[member % MEMBER_SLOTS];
	struct peer_get get = {
	        .member = member,
	        .range = {fetch->path, fetch->version, offset, length, HANDLER_WAIT(fleet)}};
	struct memory_file *file = download->node->content.resident->file;
	int64_t queued_at = clock_now();

	while (*in_flight + length > MAX_FROM_ONE_MEMBER)
		engine_wait(engine, &fleet->changed, NULL);
	if (peer_is_failing(fleet->peers, member))
		return -EAGAIN;
	/* A wait behind gets that worked is no sign that the peer is slow. */
	fetch->give_up_at += clock_now() - queued_at;
	*in_flight += length;
	engine_unlock(engine);
	int err = transfer(fetch, file, &get);

	engine_lock(engine);
	*in_flight -= length;
	pthread_cond_broadcast(&fleet->changed);
	if (!err)
		note_supplied(fetch, &get);
	return err;
}

/*
 * Gives -ENOENT if the member has not supplied the run. With `claimed`, it is downloading the run
 * itself, and answers that it is busy for only as long as that makes progress. Waits.
 */
static int get_from(struct fetch *fetch, uint64_t member, bool claimed)
{
	struct engine *engine = fetch->engine;
	struct download *download = fetch->download;
	int64_t limit = clock_now() + REMOTE_TIMEOUT / 2;
	int err = -EBUSY, mismatches = 0;
	int split = download->count > RUN_PAGES ? download_split(download, RUN_PAGES) : 0;

	if (split)
		return split;
	download->awaits_peer = true;
	while (clock_now() < fetch->give_up_at) {
		int64_t began = clock_now();

		err = get_once(fetch, member);
		/* One mismatch may be a file that was overwritten while it was being sent. */
		if (err == -EBADMSG)
			engine->counters.checksum_failures++;
		if (err != -EBUSY && (err != -EBADMSG || mismatches++))
			break;
		if (err == -EBUSY && clock_now() - began < HANDLER_WAIT(engine->fleet) / 2) {
			pause_briefly(engine);
		} else if (err == -EBUSY && claimed && clock_now() < limit) {
			download_note_progress(download);
			fetch->give_up_at = clock_now() + engine->fleet->patience;
		}
	}
	download->awaits_peer = false;
	if (err == -EBADMSG || err == -ETIMEDOUT)
		peer_blame(engine->fleet->peers, member);
	if (err == -EINTR)
		return engine->halting ? -ESHUTDOWN : -ERESTART;
	return !err || err == -ENOSPC || err == -ENOMEM ? err : -ENOENT;
}

/* A block is seldom wanted by several members at once, so its claim would be wasted. */
static bool is_worth_claiming(const struct node *node)
{
	return node->class == CLASS_KEEP || node->row.size > ENGINE_WHOLE_FILE;
}

/* Waits. */
static void find_holders(struct fetch *fetch)
{
	struct engine *engine = fetch->engine;
	struct node *node = fetch->download->node;
	const struct sharing *sharing = &node->sharing;
	struct inquiry inquiry = {0};
	int64_t asked_at;

	inquiry_add(&inquiry, KEY_OF_NAME, fetch->path, strlen(fetch->path));
	do {
		asked_at = clock_now();
		engine_unlock(engine);
		inquiry_send(engine->fleet, &inquiry, &engine->background.cancel);
		engine_lock(engine);
		inquiry_take_holders(engine->fleet, &inquiry, fetch->path, node);
	} while (sharing->asked_at < asked_at && !sharing->holders[0] &&
	         (is_peer_copy(node) || is_worth_claiming(node)) && may_ask_again(fetch, asked_at));
	inquiry_free(&inquiry);
}

static size_t count_holders(const struct sharing *sharing)
{
	size_t count = 0;

	while (count < SHARING_HOLDERS && sharing->holders[count])
		count++;
	return count;
}

static void forget_holder(struct sharing *sharing, uint64_t member)
{
	size_t kept = 0;

	for (size_t i = 0; i < SHARING_HOLDERS; i++) {
		uint64_t holder = sharing->holders[i];

		sharing->holders[i] = 0;
		if (holder != member)
			sharing->holders[kept++] = holder;
	}
}

/* Waits. */
static int get_from_holders(struct fetch *fetch)
{
	struct sharing *sharing = &fetch->download->node->sharing;
	/* A small file comes from one holder, who is then to blame if it fails its checksum. */
	size_t turn = fetch->size > ENGINE_WHOLE_FILE ? fetch->download->index / RUN_PAGES : 0;
	int err = -ENOENT;

	for (size_t tries = 0, count;
	     err == -ENOENT && tries < SHARING_HOLDERS && clock_now() < fetch->give_up_at &&
	     (count = count_holders(sharing));
	     tries++) {
		uint64_t member = sharing->holders[turn % count];

		err = get_from(fetch, member, false);
		if (err == -ENOENT)
			forget_holder(sharing, member);
	}
	return err;
}

struct claims {
	struct cluster_claim all[RANGE_PAGES];
	char names[RANGE_PAGES][CLAIM_NAME_SIZE];
};

/* Waits. */
static void release_claims(struct engine *engine, const struct cluster_claim *claims, size_t count)
{
	if (!count)
		return;
	engine_unlock(engine);
	if (cluster_release(engine->fleet->cluster, claims, count, &engine->background.cancel))
		log_debug("some claims of pages are left to expire");
	engine_lock(engine);
}

/*
 * Claims the run's pages, and cuts it back to those that have the first one's owner, whom it
 * returns. It keeps no claim on a page that it is not about to download (G6). 0 on failure. Waits.
 */
static uint64_t claim_run(struct fetch *fetch, struct claims *claims)
{
	struct engine *engine = fetch->engine;
	struct fleet *fleet = engine->fleet;
	struct download *download = fetch->download;
	uint64_t object = name_hash(key_hash(fetch->path), download->node->row.etag);
	struct cluster_claim spare[RANGE_PAGES];
	uint32_t count = download->count, same = 0, spares = 0;

	for (uint32_t i = 0; i < count; i++) {
		text_format(claims->names[i], CLAIM_NAME_SIZE, "%016" PRIx64 "-%" PRIx32, object,
		            download->index + i);
		claims->all[i] = (struct cluster_claim){claims->names[i], 0};
	}
	int64_t asked_at;
	int err;

	do {
		asked_at = clock_now();
		engine_unlock(engine);
		err = cluster_claim(fleet->cluster, claims->all, count, CLAIM_LIFETIME,
		                    &engine->background.cancel);
		engine_lock(engine);
	} while (err && may_ask_again(fetch, asked_at));
	while (same < count && claims->all[same].owner == claims->all[0].owner)
		same++;
	for (uint32_t i = fleet->serves ? same : 0; i < count; i++)
		if (claims->all[i].owner == fleet->self)
			spare[spares++] = claims->all[i];
	release_claims(engine, spare, spares);
	return same < count && download_split(download, same) ? 0 : claims->all[0].owner;
}

/* Gives -ENOENT if the run is this member's to download. Waits. */
static int share_download(struct fetch *fetch)
{
	struct engine *engine = fetch->engine;
	struct claims claims;
	int err = -ENOENT;

	for (int i = 0; err == -ENOENT && i < CLAIM_ATTEMPTS && has_object(fetch->download->node);
	     i++) {
		uint64_t owner = claim_run(fetch, &claims);

		if (!owner || owner == engine->fleet->self || clock_now() >= fetch->give_up_at)
			break;
		err = get_from(fetch, owner, true);
		if (err != -ENOENT)
			break;
		release_claims(engine, claims.all, fetch->download->count);
	}
	return err;
}

int fleet_download(struct engine *engine, struct download *download, uint64_t *hashes)
{
	struct node *node = download->node;
	bool copy = is_peer_copy(node), up = cluster_is_up(engine->fleet->cluster);
	struct fetch fetch = {.engine = engine,
	                      .download = download,
	                      .size = node->row.size,
	                      .checksum = version_checksum(node),
	                      /* A copy has no bucket to turn to, and so gets longer. */
	                      .give_up_at = clock_now() + (copy ? 2 : 1) * engine->fleet->patience};

	fetch.hashes = hashes;
	assert(download->count <= RANGE_PAGES);
	if (!(copy || (has_object(node) && !node->sharing.distrusts)) ||
	    node->class == CLASS_LOCAL || node->content.origin_limit != node->row.size ||
	    !shared_path(engine, node, fetch.path))
		return -ENOENT;
	version_format(node, fetch.version);
	bool ask = up && clock_now() - node->sharing.asked_at >= ANSWER_LIFETIME;

	if (ask)
		find_holders(&fetch);
	int err = get_from_holders(&fetch);

	/* Another member may have become a holder, and a copy has no other source. */
	if (err == -ENOENT && copy && up && !ask && clock_now() < fetch.give_up_at) {
		find_holders(&fetch);
		err = get_from_holders(&fetch);
	}
	if (err == -ENOENT && up && is_worth_claiming(node))
		err = share_download(&fetch);
	return err;
}

void fleet_peer_was_wrong(struct engine *engine, struct node *node)
{
	struct sharing *sharing = &node->sharing;

	/* Every reader of the file finds the same mismatch. */
	if (!peer_is_failing(engine->fleet->peers, sharing->supplier))
		peer_blame(engine->fleet->peers, sharing->supplier);
	forget_holder(sharing, sharing->supplier);
	sharing->distrusts = true;
	sharing->unread = false;
	/* The checksum may be the peer's word too, and a download from the bucket sets it again. */
	if (is_synced(node)) {
		node->row.checksum = 0;
		node_changed(engine, node, CHANGED_ROW);
	}
}
