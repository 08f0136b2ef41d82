/* Asking the cluster about many paths in one round trip, and adding up its records (G4, G5). */
#include "cache/fleet/private.h"

#include "util/text.h"

#define MAX_LOOKUPS 4096

/* Returns the key's hash. */
static uint64_t format_key(char key[CLUSTER_KEY_SIZE], char kind, const char *path, size_t length)
{
	key[0] = kind;
	text_copy_part(key + 1, CLUSTER_KEY_SIZE - 1, path, length);
	return key_hash(key);
}

static const struct cluster_lookup *lookup_of(const struct inquiry *inquiry, char kind,
                                              const char *path, size_t length)
{
	char key[CLUSTER_KEY_SIZE];
	uint64_t hash = format_key(key, kind, path, length);

	for (size_t i = 0; i < inquiry->count; i++)
		if (inquiry->hashes[i] == hash && !strcmp(inquiry->lookups[i].key, key))
			return &inquiry->lookups[i];
	return NULL;
}

static bool make_room(struct inquiry *inquiry)
{
	size_t room = max_u64(2 * inquiry->room, 4);

	if (inquiry->count < inquiry->room || room > MAX_LOOKUPS)
		return inquiry->count < inquiry->room;
	struct cluster_lookup *lookups = reallocarray(inquiry->lookups, room, sizeof(*lookups));
	uint64_t *hashes = reallocarray(inquiry->hashes, room, sizeof(*hashes));

	inquiry->lookups = lookups ? lookups : inquiry->lookups;
	inquiry->hashes = hashes ? hashes : inquiry->hashes;
	inquiry->room = lookups && hashes ? room : inquiry->room;
	return lookups && hashes;
}

void inquiry_add(struct inquiry *inquiry, char kind, const char *path, size_t length)
{
	char key[CLUSTER_KEY_SIZE];

	if (lookup_of(inquiry, kind, path, length) || !make_room(inquiry))
		return;
	struct cluster_lookup *lookup = &inquiry->lookups[inquiry->count];

	inquiry->hashes[inquiry->count] = format_key(key, kind, path, length);
	lookup->key = strdup(key);
	lookup->err = -EAGAIN;
	lookup->count = 0;
	inquiry->count += lookup->key != NULL;
}

void inquiry_add_path(struct inquiry *inquiry, const char *path, size_t known)
{
	for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
		size_t length = (size_t)(slash - path);

		inquiry_add(inquiry, KEY_OF_TREE, path, length);
		if (length > known)
			inquiry_add(inquiry, KEY_OF_NAME, path, length);
	}
	inquiry_add(inquiry, KEY_OF_NAME, path, strlen(path));
}

void inquiry_send(struct fleet *fleet, struct inquiry *inquiry, const struct cancel *cancel)
{
	if (inquiry->count &&
	    cluster_find(fleet->cluster, inquiry->lookups, inquiry->count, cancel))
		log_debug("the cluster has left a lookup unanswered");
}

void inquiry_free(struct inquiry *inquiry)
{
	for (size_t i = 0; i < inquiry->count; i++)
		free((char *)inquiry->lookups[i].key);
	free(inquiry->lookups);
	free(inquiry->hashes);
	*inquiry = (struct inquiry){0};
}

static bool read_record(const struct cluster_holder *holder, struct fleet_record *out)
{
	return record_decode(holder->record, holder->length, timestamp_limit(), out);
}

/* Notes the removals among a key's records. Returns NULL if the key has had no answer. */
static const struct cluster_lookup *take_removals(struct fleet *fleet,
                                                  const struct inquiry *inquiry, char kind,
                                                  const char *path, size_t length)
{
	const struct cluster_lookup *lookup = lookup_of(inquiry, kind, path, length);
	struct fleet_record record;

	if (!lookup || lookup->err)
		return NULL;
	for (size_t i = 0; i < lookup->count; i++)
		if (read_record(&lookup->holders[i], &record) && record.kind >= RECORD_REMOVAL)
			invalidation_note(fleet, kind, path, length, record.timestamp, true);
	return lookup;
}

static bool name_one_version(const struct fleet_record *a, const struct fleet_record *b)
{
	if (a->kind != b->kind || a->size != b->size)
		return false;
	return a->checksum && b->checksum ? a->checksum == b->checksum : !strcmp(a->etag, b->etag);
}

/* Of two records of one version or directory, `into` takes what it lacks. */
static void merge(struct fleet_record *into, const struct fleet_record *other)
{
	if (!into->etag[0]) {
		text_copy(into->etag, sizeof(into->etag), other->etag);
		into->object_mtime = other->object_mtime;
	}
	if (into->kind != RECORD_DIR || other->flags & RECORD_ASSUMED)
		return;
	/* Members that differ about a directory get the strictest of their modes. */
	if (into->flags & RECORD_ASSUMED)
		*into = *other;
	into->mode &= other->mode | ~ACCESSPERMS;
}

static void weigh(struct verdict *verdict, const struct fleet_record *record)
{
	struct fleet_record *latest = &verdict->latest, other = *record;
	bool same = name_one_version(latest, record);

	verdict->contested |= latest->kind && !same;
	if (!latest->kind || record->timestamp > latest->timestamp ||
	    (record->timestamp == latest->timestamp && record->checksum > latest->checksum)) {
		other = *latest;
		*latest = *record;
	}
	if (same)
		merge(latest, &other);
}

bool inquiry_judge(struct fleet *fleet, const struct inquiry *inquiry, const char *path,
                   struct verdict *out)
{
	const struct cluster_lookup *lookup =
	        take_removals(fleet, inquiry, KEY_OF_NAME, path, strlen(path));
	struct fleet_record record, own = {0};

	for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))
		if (!take_removals(fleet, inquiry, KEY_OF_TREE, path, (size_t)(slash - path)))
			lookup = NULL;
	if (!lookup)
		return false;
	*out = (struct verdict){.invalid = invalidation_of(fleet, path)};
	for (size_t i = 0; i < lookup->count; i++) {
		if (!read_record(&lookup->holders[i], &record) || record.kind >= RECORD_REMOVAL ||
		    !(record.flags & RECORD_CACHE))
			continue;
		/* What this member has said is no news to it, but it outdates the earlier records.
		 */
		if (lookup->holders[i].member == fleet->self)
			own = record;
		else
			weigh(out, &record);
	}
	const struct fleet_record *latest = &out->latest;
	bool outdated = own.kind == RECORD_FILE && latest->timestamp < own.timestamp &&
	                !name_one_version(latest, &own);

	if (latest->kind &&
	    (outdated || (out->invalid.here && latest->timestamp <= out->invalid.here))) {
		out->latest = (struct fleet_record){0};
		out->contested = true;
	}
	return true;
}

void inquiry_take_holders(struct fleet *fleet, const struct inquiry *inquiry, const char *path,
                          struct node *node)
{
	const struct cluster_lookup *lookup = lookup_of(inquiry, KEY_OF_NAME, path, strlen(path));
	struct sharing *sharing = &node->sharing;
	struct fleet_record record;
	size_t count = 0;

	if (!lookup || lookup->err)
		return;
	memset(sharing->holders, 0, sizeof(sharing->holders));
	sharing->asked_at = clock_now();
	/* Each member starts somewhere else, which spreads the readers over the holders. */
	for (size_t i = 0; i < lookup->count && count < SHARING_HOLDERS; i++) {
		const struct cluster_holder *holder =
		        &lookup->holders[(i + fleet->self % CLUSTER_HOLDERS) % lookup->count];

		if (holder->member == fleet->self || !read_record(holder, &record) ||
		    !is_same_version(node, &record))
			continue;
		if (record.flags & RECORD_HELD && !peer_is_failing(fleet->peers, holder->member))
			sharing->holders[count++] = holder->member;
		/* A listing shows no checksum, so the pages are checked against the announced one.
		 */
		if (has_object(node) && !node->row.checksum && record.checksum &&
		    !sharing->distrusts && node->row.size <= ENGINE_WHOLE_FILE) {
			node->row.checksum = record.checksum;
			node_changed(fleet->engine, node, CHANGED_ROW);
		}
	}
}

bool verdict_apply(struct engine *engine, struct node *node, const struct verdict *verdict)
{
	const struct fleet_record *latest = &verdict->latest;
	int64_t void_until = verdict->invalid.everywhere;

	if (node->writers)
		return true;
	if (!is_same_version(node, latest)) {
		if (latest->kind == RECORD_FILE)
			void_until = clock_later(void_until, latest->timestamp - 1);
		bool known = node->row.etag && key_hash(node->row.etag) == verdict->invalid.object;

		return !invalidate_file(engine, node, void_until,
		                        known ? KNOWN_OBJECT_SLACK : NEW_OBJECT_SLACK, false);
	}
	if (latest->timestamp > node_timestamp(node)) {
		record_adopt(engine, node, latest);
		node_invalidate(engine, node);
	}
	copy_settle_by_record(engine, node_hold(node), latest);
	node_release(node);
	return is_linked(node);
}
