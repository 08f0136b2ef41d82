/* What a node's row says about its object in the bucket. */
#include "cache/node/private.h"

/* Enters the node under its new key. Its durable version mirrored only the object that it had. */
static void object_replaced(struct engine *engine, struct node *node)
{
	if (node->content.durable)
		node->content.durable->mirrors_object = false;
	key_table_add(engine, node);
	node_changed(engine, node, CHANGED_ROW);
}

void node_set_key(struct engine *engine, struct node *node, char *key, char *etag)
{
	struct row *row = &node->row;

	assert_locked(engine);
	key_table_remove(engine, node);
	free(row->key);
	free(row->etag);
	row->key = key;
	row->etag = etag;
	row->object_size = row->checksum = 0;
	row->object_mtime = 0;
	row->flags &= ~(ROW_SYNCED | ROW_MOVED | ROW_OF_OBJECT);
	object_replaced(engine, node);
}

int node_set_object(struct engine *engine, struct node *node, const struct remote_object *object)
{
	assert_locked(engine);
	free(node->row.etag);
	node->row.etag = strdup(object->etag);
	node->row.object_size = object->size;
	node->row.object_mtime = object->mtime;
	node->row.checksum = object->tags.checksum;
	node->row.flags &= ~(ROW_KEEP_OBJECT | ROW_DISCARDED);
	node->row.flags |= object->tags.keep ? ROW_KEEP_OBJECT : 0;
	node_changed(engine, node, CHANGED_ROW);
	return node->row.etag ? 0 : -ENOMEM;
}

void node_clear_object(struct engine *engine, struct node *node)
{
	assert_locked(engine);
	free(node->row.etag);
	node->row.etag = NULL;
	node->row.object_size = 0;
	node->row.flags &= ~ROW_SYNCED;
	node_changed(engine, node, CHANGED_ROW);
}

static void copy_object_fields(struct row *to, const struct row *from)
{
	to->key = from->key;
	to->etag = from->etag;
	to->object_size = from->object_size;
	to->object_mtime = from->object_mtime;
	to->checksum = from->checksum;
	to->flags &= ~(ROW_SYNCED | ROW_MOVED | ROW_OF_OBJECT);
	/* A write that may yet land concerns the key, so the doubt moves with it. */
	to->flags |= from->flags & ROW_OF_OBJECT;
}

void node_swap_keys(struct engine *engine, struct node *a, struct node *b)
{
	struct row first = a->row;

	assert_locked(engine);
	key_table_remove(engine, a);
	key_table_remove(engine, b);
	copy_object_fields(&a->row, &b->row);
	copy_object_fields(&b->row, &first);
	object_replaced(engine, a);
	object_replaced(engine, b);
}

void key_check_place(struct engine *engine, struct node *node)
{
	char key[KEY_SIZE];
	bool moved = node->row.key && is_linked(node) &&
	             (key_of(engine, node, key) || strcmp(key, node->row.key) != 0);

	if (moved == !!(node->row.flags & ROW_MOVED))
		return;
	node->row.flags ^= ROW_MOVED;
	node_changed(engine, node, CHANGED_ROW);
}

bool node_is_patched(const struct node *node)
{
	return node->row.etag && node->content.origin_limit > ENGINE_WHOLE_FILE &&
	       content_needs_object(node);
}

bool is_tied_to_object(const struct node *node)
{
	const struct row *row = &node->row;

	/* Any other file simply follows the bucket to the new object. */
	return row->key && node->content.origin_limit &&
	       (!is_synced(node) ||
	        (node->class == CLASS_KEEP && (node->writers || row->flags & ROW_IN_DOUBT)));
}

void node_upload_again(struct engine *engine, struct node *node)
{
	node->row.flags &= ~ROW_SYNCED;
	/* It joins its queue afresh, with a new time and a new delay. */
	node->row.queue = QUEUE_NONE;
	/* The bad object must not be copied from. */
	node->content.origin_limit = node->row.checksum = 0;
	if (is_file(node) && is_linked(node)) {
		node_changed(engine, node, CHANGED_PAGES);
		node_mark_unsaved(engine, node);
	}
	node_changed(engine, node, CHANGED_ROW);
}

void node_delay_upload(struct node *node, int64_t delay)
{
	node->delayed_at = clock_now();
	node->upload_due = node->delayed_at + (delay ? delay : UPLOAD_DELAY);
}
