/* Where a node's mode, owner and mtime come from, and which of them the bucket lacks. */
#include "cache/node/private.h"

#include "cache/node/attributes.h"

#define SET_ID (S_ISUID | S_ISGID)
#define OTHERS_ENTER (S_IROTH | S_IXOTH)

static bool is_assumed(const struct node *node)
{
	return node->row.flags & ROW_ATTRIBUTES_ASSUMED;
}

static struct remote_attributes attributes_of(const struct row *row)
{
	return (struct remote_attributes){REMOTE_ALL_ATTRIBUTES, row->mode, row->uid, row->gid,
	                                  row->mtime};
}

/* Sets those of the given fields that are not unsent (T2). Returns whether any has changed. */
static bool take(struct node *node, const struct remote_attributes *values)
{
	struct row *row = &node->row;
	struct remote_attributes own = attributes_of(row);
	unsigned fields = remote_attributes_differ(values, &own) & ~attributes_unsent(node);

	remote_attributes_take(&own, values, fields);
	/* A program must not come to run as an owner whom the bucket has chosen (T3). */
	row->mode = is_file(node) && fields & REMOTE_OWNER ? own.mode & ~SET_ID : own.mode;
	row->uid = own.uid;
	row->gid = own.gid;
	row->mtime = own.mtime;
	return fields;
}

bool attributes_travel(const struct node *node)
{
	if (is_dir(node))
		return node->parent && (node->class != CLASS_LOCAL || node->row.text);
	return node->class == CLASS_KEEP && (is_file(node) || S_ISLNK(node->row.mode));
}

bool attributes_are_provisional(const struct node *node)
{
	if (node->row.flags & ROW_ATTRIBUTES_CHECKED ||
	    (node->class == CLASS_CACHE && !is_dir(node)))
		return false;
	return is_assumed(node) || (is_file(node) && content_needs_object(node));
}

static uint32_t flags_of(unsigned fields)
{
	return (fields & REMOTE_MODE ? ROW_MODE_UNSENT : 0) |
	       (fields & REMOTE_OWNER ? ROW_OWNER_UNSENT : 0) |
	       (fields & REMOTE_MTIME ? ROW_MTIME_UNSENT : 0);
}

static unsigned fields_of(uint32_t flags)
{
	return (flags & ROW_MODE_UNSENT ? REMOTE_MODE : 0) |
	       (flags & ROW_OWNER_UNSENT ? REMOTE_OWNER : 0) |
	       (flags & ROW_MTIME_UNSENT ? REMOTE_MTIME : 0);
}

void attributes_mark_unsent(struct node *node, unsigned fields)
{
	/* The mtime of a `cache` directory is not worth a request. */
	if (is_dir(node) && node->class == CLASS_CACHE)
		fields &= ACCESS_FIELDS;
	node->row.flags |= flags_of(fields);
}

void attributes_mark_sent(struct node *node, unsigned fields)
{
	node->row.flags &= ~flags_of(fields);
}

unsigned attributes_unsent(const struct node *node)
{
	return fields_of(node->row.flags);
}

static bool has_same_owner(const struct node *a, const struct node *b)
{
	return a->row.uid == b->row.uid && a->row.gid == b->row.gid;
}

/*
 * Whether the directory keeps out somebody whom its parent lets in. Each mount has a root of its
 * own, so there it is enough that not everybody may enter.
 */
static bool is_restricted_in(const struct node *dir, const struct node *parent)
{
	return parent->row.mode & ~dir->row.mode & ACCESSPERMS ||
	       ((dir->row.mode & OTHERS_ENTER) != OTHERS_ENTER &&
	        (!parent->parent || !has_same_owner(dir, parent)));
}

void attributes_begin(struct node *node, const struct node *dir)
{
	node->row.flags |= ROW_ATTRIBUTES_CHECKED;
	/* Clients make `cache` directories by the thousand, and most are like their parents. */
	if (!is_dir(node) || node->class != CLASS_CACHE || node->row.mode != dir->row.mode ||
	    !has_same_owner(node, dir) || is_restricted_in(node, dir))
		attributes_mark_unsent(node, REMOTE_ALL_ATTRIBUTES);
}

bool attributes_await_write(const struct engine *engine, const struct node *node)
{
	return attributes_unsent(node) && engine->remote && is_linked(node) &&
	       attributes_travel(node);
}

bool attributes_are_awaited(const struct engine *engine, const struct node *node)
{
	return attributes_await_write(engine, node) &&
	       (!is_dir(node) || attributes_unsent(node) & ACCESS_FIELDS);
}

struct remote_attributes attributes_to_state(const struct node *node)
{
	struct remote_attributes stated = attributes_of(&node->row);

	if (!attributes_travel(node))
		stated.given = 0;
	/*
	 * Assumed values are this mount's defaults, and stay here. Once a client has set the mode
	 * or the owner, both are stated, since a mode means little without its owner.
	 */
	else if (is_assumed(node) && !(attributes_unsent(node) & ACCESS_FIELDS))
		stated.given = REMOTE_MTIME;
	return stated;
}

bool dir_is_restricted(const struct node *dir)
{
	return dir->parent && (!is_assumed(dir) || attributes_unsent(dir) & ACCESS_FIELDS) &&
	       is_restricted_in(dir, dir->parent);
}

void dir_mark_if_restricted(struct engine *engine, struct node *node)
{
	if (!is_dir(node) || node->row.key || !(node->row.flags & ROW_ATTRIBUTES_CHECKED) ||
	    attributes_unsent(node) & ACCESS_FIELDS || engine->read_only ||
	    !dir_is_restricted(node))
		return;
	attributes_mark_unsent(node, ACCESS_FIELDS);
	node_changed(engine, node, CHANGED_ROW);
}

/* Returns whether any of the fields has changed. The node is linked. */
static bool take_defaults(const struct engine *engine, struct node *node, unsigned fields)
{
	const struct default_attributes *defaults = &engine->defaults;
	const struct row *dir = &node->parent->row;
	mode_t permissions = defaults->has_umask
	                             ? (is_dir(node) ? ACCESSPERMS : DEFFILEMODE) & ~defaults->umask
	                             : dir->mode & (is_dir(node) ? ALLPERMS : 0664);
	const struct remote_attributes assumed = {
	        .given = ACCESS_FIELDS & fields,
	        .mode = (node->row.mode & S_IFMT) |
	                (S_ISLNK(node->row.mode) ? ACCESSPERMS : permissions),
	        .uid = defaults->has_uid ? defaults->uid : dir->uid,
	        .gid = defaults->has_gid ? defaults->gid : dir->gid,
	};

	return take(node, &assumed);
}

void attributes_assume(const struct engine *engine, struct node *node)
{
	node->row.flags |= ROW_ATTRIBUTES_ASSUMED;
	take_defaults(engine, node, ACCESS_FIELDS);
}

void attributes_follow_defaults(struct engine *engine, struct node *node)
{
	if (is_assumed(node) && node->parent && !attributes_are_provisional(node) &&
	    take_defaults(engine, node, ACCESS_FIELDS))
		node_changed(engine, node, CHANGED_ROW);
}

void attributes_succeed(struct node *node, const struct row *before)
{
	struct row *row = &node->row;

	row->mode = before->mode & ~SET_ID;
	row->uid = before->uid;
	row->gid = before->gid;
	row->flags &= ~ROW_ATTRIBUTES_ASSUMED;
	row->flags |= before->flags & ROW_ATTRIBUTES_ASSUMED;
	attributes_mark_unsent(node, fields_of(before->flags) & ACCESS_FIELDS);
}

/* What the node takes of all that its object states (T3). */
static struct remote_attributes accepted(const struct node *node, const struct remote_tags *tags)
{
	struct remote_attributes stated = tags->attributes, own = attributes_of(&node->row);
	mode_t type = node->row.mode & S_IFMT, permissions = stated.mode & ALLPERMS;

	if (S_ISLNK(type))
		permissions = ACCESSPERMS;
	/* Other tools store a symlink or a device as an object, with a mode that suits no file. */
	else if (S_ISREG(type) && stated.mode & S_IFMT && !S_ISREG(stated.mode))
		permissions &= 0644;
	stated.mode = type | permissions;
	/* A set-id bit is kept only if the file has this very mode and owner already. */
	if (S_ISREG(type) && remote_attributes_differ(&stated, &own) & ACCESS_FIELDS)
		stated.mode &= ~SET_ID;
	if (!is_dir(node) && !is_synced(node))
		stated.given &= ~REMOTE_MTIME;
	return stated;
}

unsigned attributes_differ(const struct node *node, const struct remote_tags *tags)
{
	struct remote_attributes stated = accepted(node, tags), own = attributes_of(&node->row);

	/* An assumed value differs even from an equal one, since it changes with the defaults. */
	own.given &= is_assumed(node) ? REMOTE_MTIME : REMOTE_ALL_ATTRIBUTES;
	return remote_attributes_differ(&stated, &own) & ~attributes_unsent(node);
}

void attributes_narrow(struct node *node, const struct remote_tags *tags)
{
	struct remote_attributes stated = accepted(node, tags);

	stated.given &= ACCESS_FIELDS;
	stated.mode &= node->row.mode;
	take(node, &stated);
}

/*
 * Whether a release that sent no attributes uploaded the node from here, and other mounts would
 * therefore give it the wrong mode or owner.
 */
static bool was_left_out(struct engine *engine, const struct node *node,
                         const struct remote_tags *tags)
{
	const struct node *dir = node->parent;

	return !tags->attributes.given && is_own_node_id(engine, tags->writer) && dir &&
	       !is_assumed(node) && !engine->read_only &&
	       (is_dir(node)
	                ? dir_is_restricted(node)
	                : is_file(node) && (!has_same_owner(node, dir) ||
	                                    (node->row.mode & ALLPERMS) != (dir->row.mode & 0664)));
}

void attributes_adopt(struct engine *engine, struct node *node, const struct remote_tags *tags)
{
	struct row *row = &node->row;
	uint32_t flags = row->flags;

	assert_locked(engine);
	const struct remote_attributes stated = accepted(node, tags);
	bool changed =
	        is_assumed(node) && node->parent && take_defaults(engine, node, ~stated.given);

	if (stated.given & ACCESS_FIELDS)
		row->flags &= ~ROW_ATTRIBUTES_ASSUMED;
	if (!(flags & ROW_ATTRIBUTES_CHECKED) && was_left_out(engine, node, tags))
		attributes_mark_unsent(node, ACCESS_FIELDS);
	row->flags |= ROW_ATTRIBUTES_CHECKED;
	changed |= take(node, &stated);
	/* The kernel has cached nothing of a node that nobody had asked about. */
	if (changed && (flags & ROW_ATTRIBUTES_CHECKED || !(flags & ROW_ATTRIBUTES_ASSUMED)))
		node_invalidate(engine, node);
	if (changed || row->flags != flags)
		node_changed(engine, node, CHANGED_ROW);
}
