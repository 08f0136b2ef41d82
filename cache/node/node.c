/* The tables of the nodes that are in memory: finding, loading and freeing them. */
#include "cache/node/private.h"

#include "cache/node/entry.h"

#include <inttypes.h>
#include <xxhash.h>

/* So many nodes stay in memory, besides one for each resident file. */
#define IDLE_NODES 32768
/* nodes_trim() looks again after so many new nodes, or after a commit has made some idle. */
#define TRIM_EVERY 16
/* It then looks at no more than this many (L5). */
#define TRIM_TRIES 512
/* A longer chain of parents can only be a cycle in a damaged catalog. */
#define MAX_DEPTH MIB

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
	assert_rule(N3, node->holds);
	node->holds--;
}

struct node *node_in_memory(struct engine *engine, uint64_t ino)
{
	struct table_link *link = table_find(&engine->nodes->by_ino, table_hash_number(ino), NULL);

	return link ? CONTAINER_OF(link, struct node, by_ino) : NULL;
}

static struct node *mark_used(struct engine *engine, struct node *node)
{
	list_remove(&node->link);
	list_append(&engine->nodes->lists.all, &node->link);
	return node;
}

/* Frees the node's memory and nothing else: its files and its row stay. */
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
	free(node->departure);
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
	/* Only a crash leaves an unstable row with no node, and recovery picks its version. */
	bool stable = !node->row.unstable && content->durable;

	if (stable)
		content->committed = version_hold(content->durable);
	if (journal_has_image(engine, node->row.ino))
		return journal_override_row(engine, node);
	if (!stable)
		return 0;
	content->durable->revision = content->revision;
	return content_restore(engine, node, content->durable);
}

static int read_node(struct engine *engine, uint64_t ino, struct node **out)
{
	struct record record;
	int err = catalog_read(engine->catalog, ino, &record);
	bool only_journaled = err == -ENOENT && journal_has_image(engine, ino);

	if (only_journaled)
		record = (struct record){.row.ino = ino};
	else if (err)
		return err == -ENOENT ? -ESTALE : err == -EUCLEAN ? -EIO : err;
	struct node *node = calloc(1, sizeof(*node));

	if (!node) {
		record_free(&record);
		return -ENOMEM;
	}
	node->row = record.row;
	node->content.revision = 1;
	node->state = only_journaled ? 0 : NODE_IN_CATALOG;
	err = node->row.parent && !node->row.name ? -EUCLEAN : load_content(engine, node, &record);
	node->state |= node->row.parent || ino == ENGINE_ROOT ? 0 : NODE_UNLINKED;
	free(record.durable.data);
	free(record.committed.data);
	if (err)
		node_free(node);
	else
		*out = node;
	return err;
}

static void node_enter(struct engine *engine, struct node *node)
{
	table_add(&engine->nodes->by_ino, &node->by_ino, table_hash_number(node->row.ino));
	list_append(&engine->nodes->lists.all, &node->link);
}

void name_table_add(struct engine *engine, struct node *node, struct node *dir)
{
	node->parent = node_hold(dir);
	table_add(&engine->nodes->by_name, &node->by_name, name_hash(dir->row.ino, node->row.name));
}

void name_table_remove(struct engine *engine, struct node *node)
{
	if (!node->parent)
		return;
	table_remove(&engine->nodes->by_name, &node->by_name);
	node_release(node->parent);
	node->parent = NULL;
}

void key_table_add(struct engine *engine, struct node *node)
{
	if (node->row.key)
		table_add(&engine->nodes->by_key, &node->by_key, key_hash(node->row.key));
}

void key_table_remove(struct engine *engine, struct node *node)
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
	node_enter(engine, node);
	key_table_add(engine, node);
	if (dir)
		name_table_add(engine, node, dir);
	journal_restore_settled(engine, node);
	return 0;
}

/*
 * Loads a node, and those of its ancestors that are not in memory (N4). They are read upwards, with
 * `parent` borrowed to point at the node below, and then entered downwards.
 */
static int load(struct engine *engine, uint64_t ino, struct node **out)
{
	struct node *top = NULL, *dir = NULL;
	int err = 0;

	for (size_t depth = 0; !err && ino && !(dir = node_in_memory(engine, ino)); depth++) {
		struct node *node = NULL;

		err = depth > MAX_DEPTH ? -EUCLEAN : read_node(engine, ino, &node);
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
	assert_locked(engine);
	struct node *node = node_in_memory(engine, ino);
	int err = node || !ino ? 0 : load(engine, ino, &node);

	if (err || !node)
		return err ? err : -ESTALE;
	*out = mark_used(engine, node);
	return 0;
}

int node_get_live(struct engine *engine, uint64_t ino, struct node **out)
{
	int err = node_get(engine, ino, out);

	if (err || is_linked(*out) || (*out)->handles || (*out)->departure)
		return err == -EUCLEAN ? -EIO : err;
	/* The kernel keeps fifos and directories open with no handle, even once it removes them. */
	return is_file(*out) || ((*out)->state & NODE_VANISHED) ? -ESTALE : 0;
}

/*
 * Loads the node that a search of the catalog has found. If it is in memory, the tables would have
 * had it unless its name or key has changed since, so the row does not count (N1).
 */
static int load_found(struct engine *engine, int err, uint64_t ino, struct node **out)
{
	if (!err)
		err = node_in_memory(engine, ino) ? -ENOENT : node_get(engine, ino, out);
	return err == -EUCLEAN ? -EIO : err;
}

int node_child(struct engine *engine, struct node *dir, const char *name, struct node **out)
{
	assert_locked(engine);
	uint64_t hash = name_hash(dir->row.ino, name), ino = 0;

	for (struct table_link *link = NULL;
	     (link = table_find(&engine->nodes->by_name, hash, link));) {
		struct node *node = CONTAINER_OF(link, struct node, by_name);

		if (node->parent == dir && !strcmp(node->row.name, name)) {
			*out = mark_used(engine, node);
			return 0;
		}
	}
	if (!dir->row.children)
		return -ENOENT;
	int err = catalog_find_name(engine->catalog, dir->row.ino, name, &ino);

	return load_found(engine, err, ino, out);
}

int node_child_if_any(struct engine *engine, struct node *dir, const char *name, struct node **out)
{
	int err = node_child(engine, dir, name, out);

	if (err)
		*out = NULL;
	return err == -ENOENT ? 0 : err;
}

int node_with_key(struct engine *engine, const char *key, struct node **out)
{
	assert_locked(engine);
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
	assert_locked(engine);
	struct node *node = calloc(1, sizeof(*node));

	if (!node)
		return -ENOMEM;
	node->row.ino = engine->nodes->facts.next_id++;
	node->row.mode = mode;
	node->row.atime = node->row.mtime = node->row.ctime = clock_wall();
	node->row.used = engine_time(engine);
	node->content.revision = 1;
	node->state = NODE_UNLINKED;
	node_enter(engine, node);
	*out = node;
	return 0;
}

bool row_says_all(const struct engine *engine, const struct node *node)
{
	return !node->content.resident && !(node->state & NODE_PAGES_CHANGED) &&
	       !node->row.unstable && node_is_committed(engine, node) &&
	       !list_linked(&node->unsaved_link) && !list_linked(&node->dead_slots_link);
}

static bool is_idle(const struct engine *engine, const struct node *node)
{
	return !node->holds && !node->content.busy && row_says_all(engine, node);
}

void nodes_trim(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;
	size_t over = excess(nodes->by_ino.count, nodes->usage.files + IDLE_NODES);

	assert_locked(engine);
	if (nodes->by_ino.count < nodes->trimmed_to + TRIM_EVERY &&
	    nodes->trimmed_batch == nodes->commits.committed_batch)
		return;
	for (size_t tries = min_u64(4 * over, TRIM_TRIES); over && tries; tries--) {
		struct node *node = CONTAINER_OF(list_shift(&nodes->lists.all), struct node, link);

		if (!is_idle(engine, node)) {
			/* If nothing else is going to commit its pages, this makes it idle. */
			if (node->state & NODE_PAGES_CHANGED && !node->content.resident &&
			    !node->holds)
				node_mark_dirty(engine, node);
			list_append(&nodes->lists.all, &node->link);
			continue;
		}
		name_table_remove(engine, node);
		key_table_remove(engine, node);
		table_remove(&nodes->by_ino, &node->by_ino);
		journal_forget(engine, node);
		node_free(node);
		over--;
	}
	nodes->trimmed_to = nodes->by_ino.count;
	nodes->trimmed_batch = nodes->commits.committed_batch;
}

void engine_yield(struct engine *engine)
{
	nodes_trim(engine);
	engine_pause(engine);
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
	        &nodes->lists.all,       &nodes->lists.unsaved,   &nodes->lists.in_grace,
	        &nodes->changed,         &nodes->dirty,           &nodes->free_after_commit,
	        &nodes->free_after_sync, &nodes->with_dead_slots, &nodes->usage.resident,
	        &nodes->usage.large,     &nodes->usage.droppable, &nodes->dead,
	        &nodes->journal.pending, &nodes->journal.bases,   &nodes->departures};

	for (size_t i = 0; i < COUNT_OF(lists); i++)
		list_init(lists[i]);
	nodes->commits.open_batch = 1;
	nodes->walk_due = true;
	if (table_init(&nodes->by_ino) || table_init(&nodes->by_name) ||
	    table_init(&nodes->by_key) || table_init(&nodes->by_old_place))
		return -ENOMEM;
	return 0;
}

void nodes_destroy(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;

	if (!nodes)
		return;
	deferred_frees_release(engine, true);
	resident_files_free(engine);
	images_free(nodes->journal.images);
	for (struct list *link; (link = list_shift(&nodes->lists.all));)
		node_free(CONTAINER_OF(link, struct node, link));
	for (size_t i = 0; i < nodes->override_count; i++)
		free(nodes->overrides[i].path);
	free(nodes->overrides);
	table_free(&nodes->by_ino);
	table_free(&nodes->by_name);
	table_free(&nodes->by_key);
	table_free(&nodes->by_old_place);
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
