/*
 * Looking at a key before deleting it (U8). Its object is spared if
 *
 *   - it is a version that this node neither saw nor may have written;
 *   - it was written as `keep`, and no client asked for the deletion; or
 *   - it holds the settings of a removed directory, under which another node has files.
 */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

/* No key is looked at later than this after the first, since its verdict is ageing meanwhile. */
#define VERDICT_TTL (500 * MILLISECOND)
/* A page of a listing costs about as much as this many HEADs. */
#define HEADS_PER_PAGE 8
/* An upload is dated by its reply, in whole seconds. */
#define DATE_TOLERANCE SECOND
#define FOUND (-EALREADY) /* from a visit, to end a listing */

struct vetting {
	struct engine *engine;
	struct remote_call call;
	struct deletion *deletions;
	size_t count, listed; /* how many the latest page has shown */
};

/* The prefix of the keys under a directory that has gone from here, if the key is its settings. */
static bool orphaned_prefix(struct engine *engine, const char *key, char prefix[KEY_SIZE])
{
	char path[KEY_SIZE];
	enum key_kind kind;

	if (!text_starts_with(key, SETTINGS_PREFIX) || key_parse(key, path, &kind))
		return false;
	const struct node *nearest = key_nearest_node(engine, key);

	return nearest && node_path_length(nearest) != strlen(path) &&
	       !key_for(path, KEY_MARKER, prefix);
}

static int copy_key(void *next, uint64_t ino, uint32_t mode, const char *key)
{
	(void)ino, (void)mode;
	text_copy(next, KEY_SIZE, key);
	return 0;
}

/* Whether some key with the prefix has yet to be deleted or moved. */
static bool has_pending_keys(struct engine *engine, const char *prefix)
{
	char key[KEY_SIZE], next[KEY_SIZE];
	struct node *holder;

	for (text_copy(key, sizeof(key), prefix);; text_copy(key, sizeof(key), next)) {
		next[0] = '\0';
		if (catalog_each_after(engine->catalog, 0, key, 1, copy_key, next))
			return true;
		if (!text_starts_with(next, prefix))
			return false;
		if (!node_with_key(engine, next, &holder) &&
		    (is_linked(holder) || holder->row.queue != QUEUE_DOUBT))
			return true;
	}
}

bool deletion_awaits_contents(struct engine *engine, const struct node *tombstone)
{
	char prefix[KEY_SIZE];

	return orphaned_prefix(engine, tombstone->row.key, prefix) &&
	       has_pending_keys(engine, prefix);
}

/* Whether the object found has the known bytes, and was not uploaded again after `time`. */
static bool is_known_version(const struct deletion *deletion, int64_t time)
{
	const struct row *row = &deletion->tombstone->row;

	return row->etag && !strcmp(row->etag, deletion->found.etag) &&
	       (deletion->found.mtime <= time ||
	        deletion->found.mtime <= row->object_mtime + DATE_TOLERANCE);
}

/* Judges the object found. Without its tags, the verdict may have to stay open. */
static enum verdict judge(struct engine *engine, const struct deletion *deletion, bool has_tags)
{
	const struct row *row = &deletion->tombstone->row;
	const struct remote_tags *tags = &deletion->found.tags;
	int64_t removed_at = row->ctime + remote_clock(engine->remote) - clock_wall();

	if (row->flags & ROW_DISCARDED) {
		/* The checksum is known only if the other tags have been seen too. */
		bool tags_known = row->checksum && is_known_version(deletion, INT64_MIN);

		if (!has_tags && !tags_known)
			return VERDICT_NONE;
		if (has_tags ? tags->keep : row->flags & ROW_KEEP_OBJECT)
			return VERDICT_SPARE;
	}
	if (is_known_version(deletion, removed_at) || deletion->earlier_doubts & ROW_MAY_BE_COPY)
		return VERDICT_DELETE;
	if (!(deletion->earlier_doubts & ROW_IN_DOUBT))
		return VERDICT_SPARE;
	if (!has_tags)
		return VERDICT_NONE;
	return is_own_node_id(engine, tags->writer) ? VERDICT_DELETE : VERDICT_SPARE;
}

static int compare_key(const void *key, const void *deletion)
{
	return strcmp(key, ((const struct deletion *)deletion)->tombstone->row.key);
}

static int compare_deletions(const void *a, const void *b)
{
	return compare_key(((const struct deletion *)a)->tombstone->row.key, b);
}

/* A callback of a listing, called without the lock. */
static int note_listed(void *context, const char *key, const struct remote_object *object)
{
	struct vetting *vetting = context;

	engine_lock(vetting->engine);
	struct deletion *deletion =
	        bsearch(key, vetting->deletions, vetting->count, sizeof(*deletion), compare_key);

	/* Settings are judged one by one, since what lies under them counts too. */
	if (deletion && object && !deletion->verdict && !text_starts_with(key, SETTINGS_PREFIX)) {
		deletion->found = *object;
		deletion->verdict = judge(vetting->engine, deletion, false);
		vetting->listed += deletion->verdict != VERDICT_NONE;
	}
	return unlock_and_return(vetting->engine, 0);
}

/* Shortens the text to at most `length` bytes, and to whole characters. */
static void cut_text(char *text, size_t length)
{
	while (length && (text[length] & 0xc0) == 0x80)
		length--;
	text[length] = '\0';
}

/* Lists one page that begins at this deletion's key, and may reach to the last one's. Waits. */
static int list_from(struct vetting *vetting, const struct deletion *first,
                     const struct deletion *last)
{
	char prefix[KEY_SIZE], after[KEY_SIZE];
	struct remote_listing listing = {
	        .prefix = prefix, .visit = note_listed, .context = vetting};
	size_t shared = 0;

	text_copy(after, sizeof(after), first->tombstone->row.key);
	text_copy(prefix, sizeof(prefix), after);
	while (prefix[shared] && prefix[shared] == last->tombstone->row.key[shared])
		shared++;
	cut_text(prefix, shared);
	cut_text(after, strlen(after) - 1);
	listing.start_after = strlen(after) > strlen(prefix) ? after : NULL;
	listing.max_keys = first == last;
	vetting->listed = 0;
	engine_unlock(vetting->engine);
	int err = remote_list(vetting->engine->remote, &vetting->call, &listing);

	engine_lock(vetting->engine);
	free(listing.token);
	return err;
}

/* Waits. */
static int ask_about(struct vetting *vetting, struct deletion *deletion)
{
	struct engine *engine = vetting->engine;

	engine_unlock(engine);
	int err = remote_head(engine->remote, &vetting->call, deletion->tombstone->row.key,
	                      &deletion->found);

	engine_lock(engine);
	if (!err)
		deletion->verdict = judge(engine, deletion, true);
	/* An object that may not be read can still be listed. */
	if (err == -EACCES) {
		struct problem denial = vetting->call.problem;

		if (!list_from(vetting, deletion, deletion) && deletion->verdict)
			return 0;
		vetting->call.problem = denial;
	}
	if (err != -ENOENT)
		return err;
	deletion->found.etag[0] = '\0';
	/* In a folder, an earlier deletion may have yet to be made durable. */
	deletion->verdict =
	        remote_folder(remote_url(engine->remote)) ? VERDICT_DELETE : VERDICT_GONE;
	return 0;
}

static int find_file(void *context, const char *key, const struct remote_object *object)
{
	(void)context, (void)object;
	return text_ends_with(key, "/") ? 0 : FOUND;
}

/* Spares the settings of a removed directory if the bucket has files under it. Waits. */
static int look_under(struct vetting *vetting, struct deletion *deletion)
{
	struct engine *engine = vetting->engine;
	char prefix[KEY_SIZE];
	struct remote_listing listing = {.prefix = prefix, .visit = find_file};
	int err;

	if (!orphaned_prefix(engine, deletion->tombstone->row.key, prefix))
		return 0;
	engine_unlock(engine);
	do
		err = remote_list(engine->remote, &vetting->call, &listing);
	while (!err && listing.token);
	engine_lock(engine);
	free(listing.token);
	if (err)
		deletion->verdict = err == FOUND ? VERDICT_SPARE : VERDICT_NONE;
	return err == FOUND ? 0 : err;
}

/* A marker holds nothing, and servers make some up, so it has no versions. */
static bool has_versions(const char *key)
{
	char path[KEY_SIZE];
	enum key_kind kind;

	return !key_parse(key, path, &kind) && kind != KEY_MARKER;
}

/* Waits. */
static int give_verdicts(struct vetting *vetting)
{
	struct deletion *deletions = vetting->deletions, *last = &deletions[vetting->count - 1];
	int64_t until = INT64_MAX;
	bool listing_pays = true;

	for (struct deletion *at = deletions; at <= last && clock_now() < until; at++) {
		int err = 0;

		if (at->verdict)
			continue;
		/* Settings sort first, and lie far from the other keys. */
		if (listing_pays && last - at >= HEADS_PER_PAGE &&
		    !text_starts_with(at->tombstone->row.key, SETTINGS_PREFIX))
			listing_pays =
			        !list_from(vetting, at, last) && vetting->listed >= HEADS_PER_PAGE;
		if (!at->verdict)
			err = ask_about(vetting, at);
		if (!err && at->verdict == VERDICT_DELETE)
			err = look_under(vetting, at);
		if (err && err != -EACCES && err != -EINVAL)
			return err;
		if (err)
			*at->result = err;
		else if (until == INT64_MAX)
			until = clock_now() + VERDICT_TTL;
	}
	return 0;
}

void deletions_vet(struct engine *engine, struct deletion *deletions, size_t count,
                   struct problem *problem)
{
	struct vetting vetting = {
	        .engine = engine,
	        .call = {.cancel = &engine->background.cancel, .check = REMOTE_CHECK_NONE},
	        .deletions = deletions,
	        .count = count,
	};
	bool ends_unsent = false;

	qsort(deletions, count, sizeof(*deletions), compare_deletions);
	for (size_t i = 0; i < count; i++)
		if (!has_versions(deletions[i].tombstone->row.key))
			deletions[i].verdict = VERDICT_DELETE;
	int err = give_verdicts(&vetting);

	for (size_t i = 0; i < count; i++)
		ends_unsent |= deletions[i].verdict > VERDICT_DELETE;
	/* The word of the wrong remote must not end a tombstone (X5). */
	if (!err && ends_unsent) {
		vetting.call.check = REMOTE_CHECK_ANEW;
		engine_unlock(engine);
		err = remote_confirm(engine->remote, &vetting.call);
		engine_lock(engine);
	}
	if (vetting.call.problem.text[0])
		*problem = vetting.call.problem;
	for (size_t i = 0; i < count; i++) {
		if (err)
			deletions[i].verdict = VERDICT_NONE;
		if (err || deletions[i].verdict)
			*deletions[i].result = err;
	}
}
