/* The tables of the nodes that are in memory: entering and freeing them. */
#include "cache/node/private.h"

#include "cache/node/entry.h"
#include "cache/node/filter.h"
#include "cache/node/hits.h"

/* So many nodes stay in memory, besides one for each resident file. */
#define IDLE_NODES 32768
/* nodes_trim() looks again after so many new nodes, or after a commit has made some idle. */
#define TRIM_EVERY 16
/* It then looks at no more than this many (L5). */
#define TRIM_TRIES 512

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

struct node *node_mark_found(struct engine *engine, struct node *node)
{
	node->found_at = engine->nodes->lookups.trims;
	list_remove(&node->link);
	list_append(&engine->nodes->lists.all, &node->link);
	return node;
}

void node_free(struct node *node)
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

void node_enter(struct engine *engine, struct node *node)
{
	node->found_at = engine->nodes->lookups.trims;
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
	return !node->holds && !node->content.busy && row_says_all(engine, node) &&
	       !lookups_need(engine, node);
}

/*
 * Only memory says that an upload has failed, and nodes that wait for each other's keys go by that
 * to end their wait. So such nodes stay, unless there are too many of them as well.
 */
static bool keeps_its_failure(const struct node *node, size_t over)
{
	return node->retry && node->row.since && over < IDLE_NODES;
}

/* From now on, only the catalog has the node (N7). */
static void leave_memory(struct engine *engine, struct node *node)
{
	filter_note_freed(engine, node);
	absences_forget(engine, node->by_ino.hash);
	if (node->parent)
		absences_forget(engine, node->by_name.hash);
	if (node->row.key)
		absences_forget(engine, node->by_key.hash);
	name_table_remove(engine, node);
	key_table_remove(engine, node);
	table_remove(&engine->nodes->by_ino, &node->by_ino);
	journal_forget(engine, node);
	node_leave_account(engine, node);
	node_free(node);
}

/* Nobody will ask for such a node again, so it is not worth a place among the idle ones. */
static bool is_gone_for_good(const struct node *node)
{
	return is_file(node) && node->class == CLASS_CACHE && !is_linked(node) && !node->row.key &&
	       !node->handles;
}

void node_demote_if_gone(struct engine *engine, struct node *node)
{
	if (!is_gone_for_good(node))
		return;
	list_remove(&node->link);
	list_prepend(&engine->nodes->lists.all, &node->link);
}

void nodes_trim(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;
	size_t over =
	        excess(nodes->by_ino.count, lookup_seam.cold ? 0 : nodes->usage.files + IDLE_NODES);

	assert_locked(engine);
	nodes->lookups.trims++;
	if (!lookup_seam.cold && nodes->by_ino.count < nodes->trimmed_to + TRIM_EVERY &&
	    nodes->trimmed_batch == nodes->commits.committed_batch)
		return;
	for (size_t tried = 0, tries = 4 * over;
	     tried < TRIM_TRIES && !list_empty(&nodes->lists.all); tried++) {
		struct node *node = CONTAINER_OF(nodes->lists.all.next, struct node, link);

		if ((!over || tried >= tries) &&
		    !(is_gone_for_good(node) && node_is_committed(engine, node)))
			break;
		list_remove(&node->link);
		if (!node->content.resident && !node->holds)
			hits_save(engine, node);
		if (!is_idle(engine, node) || keeps_its_failure(node, over)) {
			list_append(&nodes->lists.all, &node->link);
			offline_forget(engine, node);
			/* If nothing else is going to commit its pages, this makes it idle. */
			if (node->state & NODE_PAGES_CHANGED && !node->content.resident &&
			    !node->holds)
				node_mark_dirty(engine, node);
			continue;
		}
		leave_memory(engine, node);
		over = excess(over, 1);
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
	        &nodes->journal.pending, &nodes->journal.bases,   &nodes->departures,
	        &nodes->offline.guesses, &nodes->lookups.waiting};

	for (size_t i = 0; i < COUNT_OF(lists); i++)
		list_init(lists[i]);
	nodes->commits.open_batch = 1;
	nodes->walk_due = true;
	if (accounts_create(engine) || table_init(&nodes->overrides_by_path) ||
	    table_init(&nodes->by_ino) || table_init(&nodes->by_name) ||
	    table_init(&nodes->by_key) || table_init(&nodes->by_old_place) ||
	    table_init(&nodes->offline.by_name))
		return -ENOMEM;
	return slabs_create(engine) ? -ENOMEM : absences_create(engine);
}

void nodes_destroy(struct engine *engine)
{
	struct nodes *nodes = engine->nodes;

	if (!nodes)
		return;
	deferred_frees_release(engine, true);
	slabs_destroy(engine);
	resident_files_free(engine);
	guesses_free(engine);
	images_free(nodes->journal.images);
	for (struct list *link; (link = list_shift(&nodes->lists.all));)
		node_free(CONTAINER_OF(link, struct node, link));
	for (size_t i = 0; i < nodes->override_count; i++)
		free(nodes->overrides[i].path);
	free(nodes->overrides);
	table_free(&nodes->overrides_by_path);
	accounts_destroy(engine);
	absences_destroy(engine);
	free(nodes->lookups.filter);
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
