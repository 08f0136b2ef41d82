/*
 * Looking at a key before deleting it (U8). Its object is spared if
 *
 *   - it is a version that this node neither saw nor may have written;
 *   - it was written as `keep`, and no client asked for the deletion;
 *   - it is the marker of a directory that another node has made or changed since the removal; or
 *   - it protects files that another node has in a removed directory: it holds their settings, or
 *     is the marker whose mode keeps other users out.
 */
#include "cache/upload/private.h"

#include "cache/node/commit.h"
#include "cache/node/keys.h"
#include "util/text.h"

/* No key is looked at later than this after the first, since its verdict is ageing meanwhile. */
#define VERDICT_TTL (500 * MILLISECOND)
/* If one request takes longer than this, the verdicts before it are given anew. */
#define STALL (2 * SECOND)
/* A page of a listing costs about as much as this many HEADs. */
#define HEADS_PER_PAGE 8
/* An upload is dated by its reply, in whole seconds. */
#define DATE_TOLERANCE SECOND
#define OTHERS_ENTER (S_IROTH | S_IXOTH)
#define FOUND (-EALREADY) /* from a visit, to end a listing */

struct vetting {
	struct engine *engine;
	struct remote_call call;
	struct deletion *deletions;
	size_t count, listed; /* how many the latest page has shown */
};

static bool has_marker(const struct node *tombstone)
{
	return text_ends_with(tombstone->row.key, "/");
}

/* Whether files under the tombstone's directory would be worse off without its object. */
static bool protects_contents(const struct node *tombstone)
{
	return text_starts_with(tombstone->row.key, SETTINGS_PREFIX) ||
	       (is_dir(tombstone) && !(tombstone->row.flags & ROW_ATTRIBUTES_ASSUMED) &&
	        (tombstone->row.mode & OTHERS_ENTER) != OTHERS_ENTER);
}

/* The prefix of the keys that the tombstone's object protects, if their directory has gone here.
 * Waits. */
static bool orphaned_prefix(struct engine *engine, const struct node *tombstone,
                            char prefix[KEY_SIZE])
{
	const char *key = tombstone->row.key;
	char path[KEY_SIZE];
	enum key_kind kind;

	if (!protects_contents(tombstone) || key_parse(key, path, &kind))
		return false;
	const struct node *nearest = key_nearest_node(engine, key);

	return nearest && node_path_length(nearest) != strlen(path) &&
	       !key_for(path, KEY_MARKER, prefix);
}

/* Whether some key with the prefix has yet to be deleted or moved. Waits. */
static bool has_pending_keys(struct engine *engine, const char *prefix)
{
	char key[KEY_SIZE];
	struct node *holder;

	text_copy(key, sizeof(key), prefix);
	for (;;) {
		if (next_written_key(engine, key))
			return true;
		if (!text_starts_with(key, prefix))
			return false;
		if (!node_with_key(engine, key, &holder) &&
		    (is_linked(holder) || holder->row.queue != QUEUE_DOUBT))
			return true;
	}
}

bool deletion_awaits_contents(struct engine *engine, const struct node *tombstone)
{
	char prefix[KEY_SIZE];

	return orphaned_prefix(engine, tombstone, prefix) && has_pending_keys(engine, prefix);
}

/* Whether the object found has the known bytes, and was not uploaded again after `time`. */
static bool is_known_version(const struct deletion *deletion, int64_t time)
{
	const struct row *row = &deletion->tombstone->row;

	return row->etag && !strcmp(row->etag, deletion->found.etag) &&
	       (deletion->found.mtime <= time ||
	        deletion->found.mtime <= row->object_mtime + DATE_TOLERANCE);
}

/*
 * Whether ROW_KEEP_OBJECT can be believed when it is clear. A checksum is learnt together with the
 * other tags, but not by 0.1.0, whose rows have neither flag of attributes.
 */
static bool knows_class(const struct deletion *deletion)
{
	const struct row *row = &deletion->tombstone->row;

	return is_synced(deletion->tombstone) && row->checksum &&
	       row->flags & (ROW_ATTRIBUTES_CHECKED | ROW_ATTRIBUTES_ASSUMED) &&
	       is_known_version(deletion, INT64_MIN);
}

/*
 * All markers have the same bytes, and one is written again whenever its directory's entries have
 * changed, maybe before the removal. So the mtime that it states has to be later too.
 */
static enum verdict judge_marker(struct engine *engine, const struct deletion *deletion,
                                 int64_t removed_at, bool has_tags)
{
	const struct remote_tags *tags = &deletion->found.tags;

	if (deletion->found.mtime <= removed_at)
		return VERDICT_DELETE;
	if (!has_tags)
		return VERDICT_NONE;
	return !is_own_node_id(engine, tags->writer) && tags->attributes.given & REMOTE_MTIME &&
	                       tags->attributes.mtime > deletion->tombstone->row.ctime
	               ? VERDICT_SPARE
	               : VERDICT_DELETE;
}

/* Judges the object found. Without its tags, the verdict may have to stay open. */
static enum verdict judge(struct engine *engine, const struct deletion *deletion, bool has_tags)
{
	const struct row *row = &deletion->tombstone->row;
	const struct remote_tags *tags = &deletion->found.tags;
	int64_t removed_at = row->ctime + remote_clock(engine->remote) - clock_wall();

	if (has_marker(deletion->tombstone))
		return judge_marker(engine, deletion, removed_at, has_tags);
	if (row->flags & ROW_DISCARDED) {
		if (!has_tags && !knows_class(deletion))
			return VERDICT_NONE;
		if (has_tags ? tags->keep : row->flags & ROW_KEEP_OBJECT)
			return VERDICT_SPARE;
	}
	if (is_known_version(deletion, removed_at))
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

	/* An object that protects others is judged by itself, since what lies under it counts too.
	 */
	if (deletion && object && !deletion->verdict && !protects_contents(deletion->tombstone)) {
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
	/*
	 * In a folder, an earlier deletion may have yet to be made durable. And some servers list a
	 * marker that a HEAD does not find.
	 */
	deletion->verdict =
	        remote_folder(remote_url(engine->remote)) || has_marker(deletion->tombstone)
	                ? VERDICT_DELETE
	                : VERDICT_GONE;
	return 0;
}

static int find_file(void *context, const char *key, const struct remote_object *object)
{
	(void)context, (void)object;
	return text_ends_with(key, "/") ? 0 : FOUND;
}

/* Spares an object that protects files which the bucket still has. Waits. */
static int look_under(struct vetting *vetting, struct deletion *deletion)
{
	struct engine *engine = vetting->engine;
	char prefix[KEY_SIZE];
	struct remote_listing listing = {.prefix = prefix, .visit = find_file};
	int err;

	if (!deletion->found.etag[0] || !orphaned_prefix(engine, deletion->tombstone, prefix))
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

/* The marker of a directory that was not removed, but has moved to another key, is not looked at.
 */
static bool needs_look(const struct node *tombstone)
{
	return !has_marker(tombstone) || is_dir(tombstone);
}

/* Takes back the verdicts to delete, but for that on `fresh`. */
static void forget_verdicts(struct vetting *vetting, const struct deletion *fresh)
{
	for (struct deletion *at = vetting->deletions; at < vetting->deletions + vetting->count;
	     at++)
		if (at != fresh && at->verdict == VERDICT_DELETE && needs_look(at->tombstone))
			at->verdict = VERDICT_NONE;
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
		    !text_starts_with(at->tombstone->row.key, SETTINGS_PREFIX)) {
			listing_pays =
			        !list_from(vetting, at, last) && vetting->listed >= HEADS_PER_PAGE;
			if (vetting->listed && until == INT64_MAX)
				until = clock_now() + VERDICT_TTL;
		}
		if (!at->verdict)
			err = ask_about(vetting, at);
		if (!err && at->verdict == VERDICT_DELETE)
			err = look_under(vetting, at);
		if (err && err != -EACCES && err != -EINVAL)
			return err;
		if (clock_now() - STALL > until)
			forget_verdicts(vetting, at);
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
		if (!needs_look(deletions[i].tombstone))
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
