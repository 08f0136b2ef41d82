/* The nodes that are in memory: finding, loading, naming and freeing them. */
#include "cache/node/private.h"

#include "cache/node/settings.h"
#include "util/text.h"

#include <inttypes.h>
#include <xxhash.h>

/* Nodes kept beyond those that have a memory file. */
#define IDLE_NODES 32768
/* Trying again is worth it after so many new nodes, or after a commit has let some go. */
#define TRIM_EVERY 256

uint64_t name_hash(uint64_t parent, const char *name)
{
	return XXH3_64bits_withSeed(name, strlen(name), parent);
}

uint64_t key_hash(const char *key)
{
	return name_hash(0, key);
}

struct node *node_hold(struct node *node)
{
	node->holds++;
	return node;
}

void node_release(struct node *node)
{
	node->holds--;
}

struct node *node_in_memory(struct engine *engine, uint64_t ino)
{
	struct table_link *link = table_find(&engine->nodes->by_ino, table_hash_number(ino), NULL);

	return link ? CONTAINER_OF(link, struct node, by_ino) : NULL;
}

static struct node *refreshed(struct engine *engine, struct node *node)
{
	list_remove(&node->link);
	list_append(&engine->nodes->lists.all, &node->link);
	return node;
}

/* Frees its memory and nothing else: the files and the row stay. */
static void node_free(struct node *node)
{
	struct content *content = &node->content;
	struct version *versions[] = {content->committed, content->durable};

	for (uint32_t i = 0; i < content->page_count; i++)
		free(content->pages[i]);
	for (size_t i = 0; i < COUNT_OF(versions); i++)
		if (versions[i] && !--versions[i]->references)
			free(versions[i]);
	free(content->pages);
	free(content->slots);
	free(node->settings);
	free(node->retry);
	row_free(&node->row);
	free(node);
}

static int load_content(struct engine *engine, struct node *node, const struct record *record)
{
	struct content *content = &node->content;
	int err =
	        record->durable.data ? version_decode(node, record->durable, &content->durable) : 0;

	if (!err && record->committed.data)
		err = version_decode(node, record->committed, &content->committed);
	if (err)
		return err;
	/* A file that is unstable, and not in memory already, is recovery's to restore. */
	if (node->row.unstable || !content->durable)
		return 0;
	content->committed = version_hold(content->durable);
	content->durable->revision = content->revision;
	return content_restore(engine, node, content->durable);
}

static int read_node(struct engine *engine, uint64_t ino, struct node **out)
{
	struct record record;
	int err = catalog_read(engine->catalog, ino, &record);

	if (err)
		return err == -ENOENT ? -ESTALE : err == -EUCLEAN ? -EIO : err;
	struct node *node = calloc(1, sizeof(*node));

	if (!node) {
		record_free(&record);
		return -ENOMEM;
	}
	node->row = record.row;
	node->content.revision = 1;
	node->state =
	        NODE_IN_CATALOG | (node->row.parent || ino == ENGINE_ROOT ? 0 : NODE_UNLINKED);
	err = node->row.parent && !node->row.name ? -EUCLEAN : load_content(engine, node, &record);
	free(record.durable.data);
	free(record.committed.data);
	if (err)
		node_free(node);
	else
		*out = node;
	return err;
}

static void enter(struct engine *engine, struct node *node)
{
	table_add(&engine->nodes->by_ino, &node->by_ino, table_hash_number(node->row.ino));
	list_append(&engine->nodes->lists.all, &node->link);
}

static void enter_name(struct engine *engine, struct node *node, struct node *dir)
{
	node->parent = node_hold(dir);
	table_add(&engine->nodes->by_name, &node->by_name, name_hash(dir->row.ino, node->row.name));
}

static void leave_name(struct engine *engine, struct node *node)
{
	if (!node->parent)
		return;
	table_remove(&engine->nodes->by_name, &node->by_name);
	node_release(node->parent);
	node->parent = NULL;
}

static void enter_key(struct engine *engine, struct node *node)
{
	if (node->row.key)
		table_add(&engine->nodes->by_key, &node->by_key, key_hash(node->row.key));
}

static void leave_key(struct engine *engine, struct node *node)
{
	if (node->row.key)
		table_remove(&engine->nodes->by_key, &node->by_key);
}

static int enter_loaded(struct engine *engine, struct node *node, struct node *dir)
{
	struct settings settings;

	node->parent = dir;
	int err = is_dir(node) && is_linked(node) ? dir_load_settings(engine, node) : 0;

	if (err)
		return err;
	node_settings(node, &settings);
	node->class = (uint8_t)settings.class;
	enter(engine, node);
	enter_key(engine, node);
	if (dir)
		enter_name(engine, node, dir);
	return 0;
}

/* Reads up to an ancestor that is in memory, chaining through `parent`, then enters downwards. */
static int load(struct engine *engine, uint64_t ino, struct node **out)
{
	struct node *top = NULL, *dir = NULL;
	int err = 0;

	for (size_t depth = 0; !err && ino && !(dir = node_in_memory(engine, ino)); depth++) {
		struct node *node = NULL;

		err = depth > MIB ? -EUCLEAN : read_node(engine, ino, &node);
		if (!err) {
			node->parent = top;
			top = node;
			ino = node->row.parent;
		}
	}
	for (struct node *below; top; top = below) {
		below = top->parent;
		if (!err)
			err = enter_loaded(engine, top, dir);
		if (err)
			node_free(top);
		else
			*out = dir = top;
	}
	if (err == -EUCLEAN)
		log_error("the catalog's entry for inode %" PRIu64 " is damaged", ino);
	return err;
}

int node_get(struct engine *engine, uint64_t ino, struct node **out)
{
	struct node *node = node_in_memory(engine, ino);
	int err = node || !ino ? 0 : load(engine, ino, &node);

	if (err || !node)
		return err ? err : -ESTALE;
	*out = refreshed(engine, node);
	return 0;
}

int node_get_live(struct engine *engine, uint64_t ino, struct node **out)
{
	int err = node_get(engine, ino, out);

	if (err || is_linked(*out) || (*out)->handles)
		return err == -EUCLEAN ? -EIO : err;
	/* The kernel keeps fifos and directories open without telling us. */
	return is_file(*out) || ((*out)->state & NODE_VANISHED) ? -ESTALE : 0;
}

/* The row that the catalog found counts only if its node is not in memory (N1). */
static int load_found(struct engine *engine, int err, uint64_t ino, struct node **out)
{
	if (!err)
		err = node_in_memory(engine, ino) ? -ENOENT : node_get(engine, ino, out);
	return err == -EUCLEAN ? -EIO : err;
}

int node_child(struct engine *engine, struct node *dir, const char *name, struct node **out)
{
	uint64_t hash = name_hash(dir->row.ino, name), ino = 0;

	for (struct table_link *link = NULL;
	     (link = table_find(&engine->nodes->by_name, hash, link));) {
		struct node *node = CONTAINER_OF(link, struct node, by_name);

		if (node->parent == dir && !strcmp(node->row.name, name)) {
			*out = refreshed(engine, node);
			return 0;
		}
	}
	if (!dir->row.children)
		return -ENOENT;
	int err = catalog_find_name(engine->catalog, dir->row.ino, name, &ino);

	return load_found(engine, err, ino, out);
}

int node_with_key(struct engine *engine, const char *key, struct node **out)
{
	uint64_t hash = key_hash(key), ino = 0;

	for (struct table_link *link = NULL;
	     (link = table_find(&engine->nodes->by_key, hash, link));) {
		struct node *node = CONTAINER_OF(link, struct node, by_key);

		if (!strcmp(node->row.key, key)) {
			*out = node;
			return 0;
		}
	}
	int err = catalog_find_key(engine->catalog, key, &ino);

	return load_found(engine, err, ino, out);
}

int node_new(struct engine *engine, mode_t mode, struct node **out)
{
	struct node *node = calloc(1, sizeof(*node));

	if (!node)
		return -ENOMEM;
	node->row.ino = engine->nodes->facts.next_id++;
	node->row.mode = mode;
	node->row.atime = node->row.mtime = node->row.ctime = clock_wall();
	node->row.used = engine_time(engine);
	node->content.revision = 1;
	node->state = NODE_UNLINKED;
	enter(engine, node);
	*out = node;
	return 0;
}

void node_link(struct engine *engine, struct node *node, struct node *dir, char *name)
{
	node->row.name = name;
	node->row.parent = dir->row.ino;
	node->state &= ~NODE_UNLINKED;
	enter_name(engine, node, dir);
	dir->row.children++;
	dir->row.subdirs += is_dir(node);
	engine->nodes->facts.longest_path =
	        max_u64(engine->nodes->facts.longest_path, node_path_length(node));
	node_changed(engine, dir, CHANGED_ROW);
	node_changed(engine, node, CHANGED_ROW);
}

void node_unlink(struct engine *engine, struct node *node)
{
	struct node *dir = node->parent;

	leave_name(engine, node);
	free(node->row.name);
	node->row.name = NULL;
	node->row.parent = 0;
	node->state |= NODE_UNLINKED;
	dir->row.children--;
	dir->row.subdirs -= is_dir(node);
	node_changed(engine, dir, CHANGED_ROW);
	node_changed(engine, node, CHANGED_ROW);
}

/* Its versions were compared with the object that it had before. */
static void object_replaced(struct engine *engine, struct node *node)
{
	if (node->content.durable)
		node->content.durable->mirrors_object = false;
	enter_key(engine, node);
	node_changed(engine, node, CHANGED_ROW);
}

void node_set_key(struct engine *engine, struct node *node, char *key, char *etag)
{
	struct row *row = &node->row;

	leave_key(engine, node);
	free(row->key);
	free(row->etag);
	row->key = key;
	row->etag = etag;
	row->object_size = row->checksum = 0;
	row->object_mtime = 0;
	row->flags &= ~(ROW_SYNCED | ROW_MOVED | ROW_DOUBTS);
	object_replaced(engine, node);
}

int node_set_object(struct engine *engine, struct node *node, const struct remote_object *object)
{
	free(node->row.etag);
	node->row.etag = strdup(object->etag);
	node->row.object_size = object->size;
	node->row.object_mtime = object->mtime;
	node->row.checksum = object->tags.checksum;
	node_changed(engine, node, CHANGED_ROW);
	return node->row.etag ? 0 : -ENOMEM;
}

static void copy_object_fields(struct row *to, const struct row *from)
{
	to->key = from->key;
	to->etag = from->etag;
	to->object_size = from->object_size;
	to->object_mtime = from->object_mtime;
	to->checksum = from->checksum;
	to->flags &= ~(ROW_SYNCED | ROW_MOVED | ROW_DOUBTS);
	to->flags |= from->flags & ROW_DOUBTS;
}

void node_swap_keys(struct engine *engine, struct node *a, struct node *b)
{
	struct row first = a->row;

	leave_key(engine, a);
	leave_key(engine, b);
	copy_object_fields(&a->row, &b->row);
	copy_object_fields(&b->row, &first);
	object_replaced(engine, a);
	object_replaced(engine, b);
}

size_t node_path_length(const struct node *node)
{
	size_t length = 0;

	for (; node->parent && node->row.name; node = node->parent)
		length += strlen(node->row.name) + 1;
	return excess(length, 1);
}

int node_path(const struct node *node, char *out, size_t size)
{
	size_t end = node_path_length(node);

	if (!is_linked(node))
		return -ENOENT;
	if (end >= size)
		return -ENAMETOOLONG;
	out[end] = '\0';
	for (; node->parent && node->row.name; node = node->parent) {
		size_t length = strlen(node->row.name);

		end -= length;
		memcpy(out + end, node->row.name, length);
		if (end)
			out[--end] = '/';
	}
	return 0;
}

bool node_is_under(const struct node *node, const struct node *top)
{
	while (node && node != top)
		node = node->parent;
	return node != NULL;
}

struct display_path node_display_path(const struct node *node)
{
	const char *name = node->row.name ? node->row.name : node->row.key;
	struct display_path shown;

	if (node_path(node, shown.text, sizeof(shown.text)))
		text_copy(shown.text, sizeof(shown.text), name ? name : "a deleted file");
	else if (!shown.text[0])
		text_copy(shown.text, sizeof(shown.text), ".");
	return shown;
}

static bool is_idle(const struct engine *engine, const struct node *node)
{
	return !node->holds && !node->content.busy && !node->content.resident &&
	       !(node->state & NODE_PAGES_CHANGED) && !node->row.unstable &&
	       node->batch <= engine->nodes->commits.committed_batch &&
	       !list_linked(&node->dirty_link) && !list_linked(&node->unsaved_link) &&
	       !list_linked(&node->dead_slots_link);
}

void nodes_trim(struct engine *engine)
{
	size_t over = excess(engine->nodes->by_ino.count, engine->nodes->usage.files + IDLE_NODES);

	if (engine->nodes->by_ino.count < engine->nodes->trimmed_to + TRIM_EVERY &&
	    engine->nodes->trimmed_batch == engine->nodes->commits.committed_batch)
		return;
	for (size_t tries = min_u64(4 * over, 8192); over && tries; tries--) {
		struct node *node =
		        CONTAINER_OF(list_shift(&engine->nodes->lists.all), struct node, link);

		if (!is_idle(engine, node)) {
			if (node->state & NODE_PAGES_CHANGED && !node->content.resident &&
			    !node->holds)
				node_mark_dirty(engine, node);
			list_append(&engine->nodes->lists.all, &node->link);
			continue;
		}
		leave_name(engine, node);
		leave_key(engine, node);
		table_remove(&engine->nodes->by_ino, &node->by_ino);
		node_free(node);
		over--;
	}
	engine->nodes->trimmed_to = engine->nodes->by_ino.count;
	engine->nodes->trimmed_batch = engine->nodes->commits.committed_batch;
}

void engine_yield(struct engine *engine)
{
	/* A mutex is not fair: without the pause, this thread would win it straight back. */
	const struct timespec pause = {.tv_nsec = 20 * MICROSECOND};

	nodes_trim(engine);
	engine_unlock(engine);
	nanosleep(&pause, NULL);
	engine_lock(engine);
}

int node_wait(struct engine *engine, const struct node *node, const struct caller *caller)
{
	return engine_wait(engine, &engine->node_conditions[node->row.ino % NODE_CONDITIONS],
	                   caller);
}

void node_signal(struct engine *engine, const struct node *node)
{
	pthread_cond_broadcast(&engine->node_conditions[node->row.ino % NODE_CONDITIONS]);
}

int nodes_create(struct engine *engine)
{
	struct nodes *nodes = engine->nodes = calloc(1, sizeof(*nodes));

	if (!nodes)
		return -ENOMEM;
	struct list *lists[] = {
	        &nodes->lists.all,         &nodes->lists.unsaved,   &nodes->lists.in_grace,
	        &nodes->changed,           &nodes->dirty,           &nodes->deferred_frees[0],
	        &nodes->deferred_frees[1], &nodes->with_dead_slots, &nodes->usage.resident,
	        &nodes->usage.large,       &nodes->usage.droppable, &nodes->dead};

	for (size_t i = 0; i < COUNT_OF(lists); i++)
		list_init(lists[i]);
	nodes->commits.open_batch = 1;
	nodes->walk_due = true;
	return table_init(&nodes->by_ino) || table_init(&nodes->by_name) ||
	                       table_init(&nodes->by_key)
	               ? -ENOMEM
	               : 0;
}

void nodes_destroy(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;

	if (!nodes)
		return;
	deferred_frees_release(engine, true);
	resident_files_free(engine);
	for (struct list *link; (link = list_shift(&nodes->lists.all));)
		node_free(CONTAINER_OF(link, struct node, link));
	for (size_t i = 0; i < nodes->override_count; i++)
		free(nodes->overrides[i].path);
	free(nodes->overrides);
	table_free(&nodes->by_ino);
	table_free(&nodes->by_name);
	table_free(&nodes->by_key);
	free(nodes);
}

const struct node_lists *node_lists(const struct engine *engine)
{
	return &engine->nodes->lists;
}

size_t nodes_in_memory(const struct engine *engine)
{
	return engine->nodes->by_ino.count;
}
