/* Answering lookups, and running an atomic section again once its cold lookup has been loaded. */
#include "cache/node/private.h"

#include "cache/node/filter.h"

#include <xxhash.h>

struct lookup_seam lookup_seam;

uint64_t name_hash(uint64_t parent, const char *name)
{
	return XXH3_64bits_withSeed(name, strlen(name), parent);
}

uint64_t key_hash(const char *key)
{
	return name_hash(0, key);
}

/* Memory. */

struct node *node_in_memory(struct engine *engine, uint64_t ino)
{
	struct table_link *link = table_find(&engine->nodes->by_ino, table_hash_number(ino), NULL);

	return link ? CONTAINER_OF(link, struct node, by_ino) : NULL;
}

static struct node *find_in_memory(struct engine *engine, const struct wanted *wanted)
{
	struct nodes *nodes = engine->nodes;
	const struct table *table = wanted->number ? &nodes->by_name : &nodes->by_key;

	if (!wanted->text)
		return node_in_memory(engine, wanted->number);
	for (struct table_link *link = NULL; (link = table_find(table, wanted->hash, link));) {
		struct node *node = wanted->number ? CONTAINER_OF(link, struct node, by_name)
		                                   : CONTAINER_OF(link, struct node, by_key);

		if (wanted->number ? node->row.parent == wanted->number &&
		                             !strcmp(node->row.name, wanted->text)
		                   : !strcmp(node->row.key, wanted->text))
			return node;
	}
	return NULL;
}

static struct wanted by_text(uint64_t parent, const char *text)
{
	return (struct wanted){parent, text, name_hash(parent, text)};
}

struct node *node_child_in_memory(struct engine *engine, const struct node *dir, const char *name)
{
	struct wanted wanted = by_text(dir->row.ino, name);

	return find_in_memory(engine, &wanted);
}

/* Atomic sections. */

void section_begin(struct engine *engine, struct atomic_section *section)
{
	struct lookups *lookups = &engine->nodes->lookups;

	*section = (struct atomic_section){.engine = engine};
	forbid_waits(engine);
	if (!lookups->running)
		lookups->running = section;
}

/* From now until the section is taken off the list, N6 holds for it. */
static void start_waiting(struct atomic_section *section)
{
	struct nodes *nodes = section->engine->nodes;

	section->trims = nodes->lookups.trims;
	section->batch = nodes->commits.committed_batch;
	section->next_id = nodes->facts.next_id;
	list_append(&nodes->lookups.waiting, &section->link);
}

/* Brings the wanted node into memory, or notes its absence. Takes over the text. Waits. */
static int resolve(struct engine *engine, const struct wanted *wanted)
{
	int err = node_load(engine, wanted);

	if (!err && !find_in_memory(engine, wanted))
		absence_add(engine, wanted);
	else
		free((char *)wanted->text);
	return err;
}

struct atomic_section *section_end(struct atomic_section *section)
{
	struct engine *engine = section->engine;
	struct nodes *nodes = engine->nodes;

	allow_waits(engine);
	if (nodes->lookups.running != section)
		return NULL;
	nodes->lookups.running = NULL;
	if (!section->cold) {
		list_remove(&section->link);
		return NULL;
	}
	if (!list_linked(&section->link))
		start_waiting(section);
	section->cold = false;
	section->error = resolve(engine, &section->wanted);
	forbid_waits(engine);
	nodes->lookups.running = section;
	return section;
}

bool section_will_repeat(const struct engine *engine)
{
	const struct atomic_section *section = engine->nodes->lookups.running;

	return section && section->cold;
}

int node_load_outside_section(struct engine *engine, const struct wanted *wanted)
{
	struct atomic_section section = {.engine = engine};

	start_waiting(&section);
	int err = node_load(engine, wanted);

	list_remove(&section.link);
	return err;
}

bool lookups_need(const struct engine *engine, const struct node *node)
{
	const struct list *waiting = &engine->nodes->lookups.waiting;

	if (list_empty(waiting))
		return false;
	const struct atomic_section *oldest =
	        CONTAINER_OF(waiting->next, struct atomic_section, link);

	/* A read that a drive holds for ever must not keep every file that comes and goes. */
	if (!is_linked(node) && !(node->state & NODE_IN_CATALOG) &&
	    node->row.ino >= CONTAINER_OF(waiting->prev, struct atomic_section, link)->next_id)
		return false;
	return node->found_at >= oldest->trims || node->batch > oldest->batch;
}

/* Lookups. */

/* Whether the lookup is of a name that is taken to be absent, without the catalog's word (C8). */
static bool is_guessed(struct engine *engine, const struct wanted *wanted)
{
	const struct node *dir = wanted->text && names_are_guessed(engine)
	                                 ? node_in_memory(engine, wanted->number)
	                                 : NULL;

	return dir && dir->class == CLASS_CACHE;
}

/* Returns -EAGAIN if the lookup is cold. */
static int find_warm(struct engine *engine, const struct wanted *wanted, struct node **out)
{
	struct node *node = find_in_memory(engine, wanted);

	if (node) {
		*out = node_mark_found(engine, node);
		return 0;
	}
	return (wanted->text && filter_denies(engine, wanted->hash)) ||
	                       absence_known(engine, wanted) || is_guessed(engine, wanted)
	               ? -ENOENT
	               : -EAGAIN;
}

/* Fails a cold lookup in a section, and has the section load what it wanted. */
static int fail_cold(struct atomic_section *section, const struct wanted *wanted)
{
	if (section->error || section->cold)
		return section->error ? section->error : -EAGAIN;
	section->wanted = *wanted;
	if (wanted->text && !(section->wanted.text = strdup(wanted->text)))
		return section->error = -ENOMEM;
	section->cold = true;
	return -EAGAIN;
}

/* A lookup outside a section is a section of its own. Waits. */
static int find_cold(struct engine *engine, struct wanted wanted, struct node **out)
{
	/* The text may be some node's name or key, which can be freed during the wait. */
	char *copy = wanted.text ? strdup(wanted.text) : NULL;
	int err;

	if (wanted.text && !copy)
		return -ENOMEM;
	wanted.text = copy;
	atomically (engine) {
		err = find_warm(engine, &wanted, out);
		if (err == -EAGAIN)
			err = fail_cold(engine->nodes->lookups.running, &wanted);
	}
	free(copy);
	return err;
}

static int find(struct engine *engine, struct wanted wanted, struct node **out)
{
	assert_locked(engine);
	struct atomic_section *section = engine->nodes->lookups.running;
	int err = find_warm(engine, &wanted, out);

	if (err == -EAGAIN)
		err = section ? fail_cold(section, &wanted) : find_cold(engine, wanted, out);
	return err == -EUCLEAN && wanted.text ? -EIO : err;
}

int node_get(struct engine *engine, uint64_t ino, struct node **out)
{
	int err = ino ? find(engine, (struct wanted){ino, NULL, table_hash_number(ino)}, out)
	              : -ENOENT;

	return err == -ENOENT ? -ESTALE : err;
}

int node_get_live(struct engine *engine, uint64_t ino, struct node **out)
{
	bool unreadable = catalog_is_unreadable(engine) && !node_in_memory(engine, ino);
	int err = unreadable ? -EIO : node_get(engine, ino, out);

	/* The client then asks by name, and the directory's class decides between a miss and EIO.
	 */
	if (err == -EIO && catalog_is_unreadable(engine))
		return -ESTALE;

	if (err || is_linked(*out) || (*out)->handles || (*out)->departure)
		return err == -EUCLEAN ? -EIO : err;
	/* The kernel keeps fifos and directories open with no handle, even once it removes them. */
	return is_file(*out) || ((*out)->state & NODE_VANISHED) ? -ESTALE : 0;
}

int node_child(struct engine *engine, struct node *dir, const char *name, struct node **out)
{
	/* By N6, this keeps the caller's pointer good. */
	dir->found_at = engine->nodes->lookups.trims;
	return dir->row.children ? find(engine, by_text(dir->row.ino, name), out) : -ENOENT;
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
	return find(engine, by_text(0, key), out);
}
