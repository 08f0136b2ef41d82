/*
 * Starting from what the last run left. If the memory tier is still there, the machine has stayed
 * up, and files are as they were recorded. If not, they go back to their stable versions.
 */
#include "cache/internal.h"

#include "cache/remote_identity.h"
#include "util/text.h"

#include <inttypes.h>
#include <sys/random.h>

#define SETUP "setup"
/* More numbers than a run can hand out between two commits. */
#define UNRECORDED_IDS (1 << 24)

struct recovery {
	struct engine *engine;
	char memory[PATH_MAX];
	uint64_t *adopted; /* memory files */
	size_t adopted_count, adopted_room;
	uint64_t set_back, lost;
};

static int set_aside(struct engine *engine, const char *dir, const char *const *names,
                     struct problem *problem)
{
	char folder[64];
	int err = disk_set_aside(engine->disk, names, folder, sizeof(folder));

	if (err)
		return problem_set(problem, err,
		                   "the catalog in %s is damaged, and cannot be set aside: %s; "
		                   "move the folder away, or choose another --disk-dir",
		                   dir, strerror(-err));
	log_error("the catalog was damaged or missing: what there was is set aside, with its data, "
	          "in %s/%s; %s",
	          dir, folder,
	          engine->remote ? "all that was uploaded is rebuilt from the bucket, but not "
	                           "`local` files, unsent changes, pins, modes and owners"
	                         : "with no remote to rebuild from, the mount starts empty");
	return 0;
}

static int open_catalog(struct engine *engine, const char *dir, struct problem *problem)
{
	static const char *const no_files[] = {NULL};
	int64_t shortest_override = (int64_t)engine->facts.shortest_ttl;
	int err = catalog_open(dir, &engine->catalog, problem);

	if ((err == -ENOSPC || err == -EIO) && disk_drop_ballast(engine->disk))
		err = catalog_open(dir, &engine->catalog, problem);
	if (err == -EUCLEAN && !(err = set_aside(engine, dir, catalog_files, problem)))
		err = catalog_open(dir, &engine->catalog, problem);
	if (err)
		return err;
	catalog_summary(engine->catalog, &engine->facts, &engine->totals);
	expiry_note_ttl(engine, shortest_override);
	bool has_data = false;

	err = engine->facts.node_id ? 0 : disk_has_data(engine->disk, &has_data);
	if (err)
		return problem_set(problem, err,
		                   "cannot list %s/data: %s; nothing was changed, so mend that, "
		                   "or choose another --disk-dir",
		                   dir, strerror(-err));
	return has_data ? set_aside(engine, dir, no_files, problem) : 0;
}

static int read_setup(void *context, const char *name, const char *value)
{
	struct recovery *recovery = context;

	if (!strcmp(name, "memory"))
		text_copy(recovery->memory, sizeof(recovery->memory), value);
	return 0;
}

static int make_root(struct engine *engine, const struct engine_config *config)
{
	struct facts *facts = &engine->facts;
	mode_t permissions = config->root_mode ? config->root_mode & 07777 : 0755;

	if (getrandom(&facts->node_id, sizeof(facts->node_id), 0) != sizeof(facts->node_id))
		return -EIO;
	facts->node_id |= 1; /* 0 means a new catalog */
	facts->next_id = ENGINE_ROOT;
	int err = node_new(engine, S_IFDIR | permissions, &engine->root);

	if (err)
		return err;
	engine->root->state = 0;
	engine->root->row.uid = config->root_uid;
	engine->root->row.gid = config->root_gid;
	return dir_load_settings(engine, engine->root);
}

static int load_root(struct engine *engine, const struct engine_config *config)
{
	struct facts *facts = &engine->facts;
	int err;

	if (facts->node_id) {
		engine->sweep_due = !facts->clean;
		facts->next_id += facts->clean ? 0 : UNRECORDED_IDS;
		err = node_get(engine, ENGINE_ROOT, &engine->root);
	} else {
		err = make_root(engine, config);
	}
	if (err)
		return err;
	facts->clean = false;
	engine->first_id = facts->next_id;
	node_touch(engine, node_hold(engine->root));
	node_review(engine, engine->root);
	return 0;
}

static int remember_adopted(struct recovery *recovery, uint64_t id)
{
	if (recovery->adopted_count == recovery->adopted_room) {
		size_t room = 2 * recovery->adopted_room + 1024;
		uint64_t *ids = realloc(recovery->adopted, room * sizeof(*ids));

		if (!ids)
			return -ENOMEM;
		recovery->adopted = ids;
		recovery->adopted_room = room;
	}
	recovery->adopted[recovery->adopted_count++] = id;
	return 0;
}

/* I3. The file may hold clean pages, half-done loads, and writes that came after the record. */
static int punch_unrecorded(struct memory_file *file, const struct version *version)
{
	uint64_t from = 0;
	int err = memory_resize(file, version->size);

	for (uint32_t i = 0; !err && i <= version->count; i++) {
		if (i < version->count && version->extents[i].slot)
			continue;
		uint64_t to = i < version->count ? page_offset(version->extents[i].index)
		                                 : round_up(version->size, ENGINE_PAGE);

		if (to > from)
			err = memory_punch(file, from, to - from);
		from = to + ENGINE_PAGE;
	}
	return err;
}

/* A process that has outlived the daemon maps the file, so we move to a copy. */
static int move_out(struct engine *engine, struct memory_file **file, const struct version *version)
{
	struct memory_file *copy =
	        memory_file_new(engine->memory, engine->facts.next_id++, version->size);
	void *buffer = malloc(ENGINE_PAGE);
	int err = copy && buffer ? 0 : -ENOMEM;

	for (uint32_t i = 0; !err && i < version->count; i++) {
		uint32_t index = version->extents[i].index, span = page_span(index, version->size);

		if (!version->extents[i].slot &&
		    !(err = memory_read(*file, buffer, span, page_offset(index))))
			err = memory_write(copy, buffer, span, page_offset(index));
	}
	free(buffer);
	if (copy)
		memory_file_free(err ? copy : *file, err != 0);
	if (!err)
		*file = copy;
	return err;
}

static uint64_t memory_needed(const struct version *version)
{
	for (uint32_t i = version->count; i--;)
		if (!version->extents[i].slot)
			return page_offset(version->extents[i].index) + version->extents[i].length;
	return 0;
}

/* -ENOENT if the memory file cannot give what was recorded. */
static int adopt_memory(struct recovery *recovery, struct node *node)
{
	struct engine *engine = recovery->engine;
	const struct version *version = node->content.recorded;
	struct memory_file *file;
	uint64_t size = 0;
	int err = memory_file_adopt(engine->memory, version->memory_id, &file);

	if (err)
		return err;
	err = memory_size(file, &size);
	if (!err && size < memory_needed(version))
		err = -ENOENT;
	/* Without room for a copy, the file's own data matters more than a dead mount's mapping. */
	if (!err && (!memory_facts(engine->memory)->leases || !memory_is_shared(file) ||
	             move_out(engine, &file, version)))
		err = punch_unrecorded(file, version);
	if (!err)
		err = remember_adopted(recovery, memory_file_id(file));
	if (err) {
		memory_file_free(file, false);
		return err;
	}
	node->row.flags &= ~ROW_SYNCED;
	return holding_attach(engine, node, file);
}

static int set_back(struct recovery *recovery, struct node *node)
{
	struct engine *engine = recovery->engine;
	struct version *stable = node->content.stable;
	struct row *row = &node->row;

	if (!stable) {
		struct node *dir = node->parent;

		/* An old `cache` object must not come back. An old `keep` one is all there is. */
		if (node->class != CLASS_CACHE)
			node_set_key(engine, node, NULL, NULL);
		recovery->lost += node->class != CLASS_CACHE;
		node_remove(engine, node, false);
		dir_changed(engine, dir);
		return 0;
	}
	recovery->set_back++;
	row->flags &= ~ROW_SYNCED;
	if (stable->mirrors_object && row->key && row->etag)
		row->flags |= ROW_SYNCED | (stable->origin_limit ? ROW_UNVERIFIED : 0);
	stable->revision = node->content.revision;
	node_set_recorded(engine, node, version_hold(stable));
	return content_restore(engine, node, stable);
}

static int recover_file(void *context, struct node *node)
{
	struct recovery *recovery = context;
	struct engine *engine = recovery->engine;
	const struct version *recorded = node->content.recorded;
	int err = recorded && memory_facts(engine->memory)->survived ? 0 : -ENOENT;

	if (!err && recorded->memory_id)
		err = adopt_memory(recovery, node);
	if (!err) {
		node->state |= NODE_RESHAPED;
		/* The last run may have ended because its syncs were failing. */
		node->content.sync_in_doubt = version_has_slots(recorded);
		err = content_restore(engine, node, recorded);
		node_mark_unsaved(engine, node);
		node_touch(engine, node);
	} else if (err == -ENOENT) {
		err = set_back(recovery, node);
	}
	node_review(engine, node);
	node_settle(engine, node);
	return err;
}

static int close_file(void *context, struct node *node)
{
	node_review(((struct recovery *)context)->engine, node);
	return 0;
}

static int compare_ids(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) -
	       (*(const uint64_t *)a < *(const uint64_t *)b);
}

static bool is_adopted(void *context, uint64_t id)
{
	const struct recovery *recovery = context;

	return recovery->adopted_count &&
	       bsearch(&id, recovery->adopted, recovery->adopted_count, sizeof(id), compare_ids);
}

static int recover_files(struct recovery *recovery)
{
	struct engine *engine = recovery->engine;
	struct position unstable = {0}, open = {0};
	int err = scan_walk(engine, &engine->background, SCAN_UNSTABLE, QUEUE_NONE, &unstable,
	                    recover_file, recovery);

	if (!err)
		err = scan_walk(engine, &engine->background, SCAN_QUEUE, QUEUE_OPEN, &open,
		                close_file, recovery);
	if (!err)
		err = uploads_load_orphans(engine);
	if (recovery->adopted_count) {
		qsort(recovery->adopted, recovery->adopted_count, sizeof(uint64_t), compare_ids);
		log_info("took up %zu files from the memory tier of the last run",
		         recovery->adopted_count);
	}
	if (recovery->set_back || recovery->lost)
		log_warn("the memory tier did not survive: %" PRIu64
		         " files are back at their last saved "
		         "state, and %" PRIu64 " that had none are gone",
		         recovery->set_back, recovery->lost);
	return err;
}

/* A catalog that cannot be written yet, as on a full disk, still serves what it has. */
static int record_start(struct recovery *recovery)
{
	struct engine *engine = recovery->engine;

	engine->recovered = true;
	node_touch(engine, engine->root);
	int err = commit_durably(engine);

	if (!err)
		err = identity_record(engine);
	if (!err)
		err = note_set(engine, SETUP, "memory", memory_facts(engine->memory)->path);
	if (!err)
		err = memory_sweep(engine->memory, is_adopted, recovery);
	if (!err)
		disk_take_ballast(engine->disk);
	return err == -ENOSPC && engine->totals.files ? 0 : err;
}

static int size_disk(struct engine *engine, const struct engine_config *config)
{
	uint64_t available = 0;
	int err = disk_available(engine->disk, &available);
	double share = (config->disk_percent > 0 ? config->disk_percent : 80) / 100;

	engine->disk_budget.used = engine->totals.disk_bytes;
	engine->disk_size =
	        config->disk_size
	                ? config->disk_size
	                : max_u64((uint64_t)((double)(available + engine->totals.disk_bytes) *
	                                     share),
	                          ENGINE_MIN_DISK);
	engine->disk_budget.limit = engine->disk_size;
	engine->untracked_end = engine->totals.droppable_bytes ? INT64_MAX : 0;
	return err;
}

int recover(struct engine *engine, const struct engine_config *config, struct problem *problem)
{
	struct recovery recovery = {.engine = engine};
	const char *dir = config->disk_dir;
	int err = disk_open(dir, &engine->disk, problem);

	if (!err)
		err = open_catalog(engine, dir, problem);
	if (!err && (err = catalog_each_note(engine->catalog, SETUP, read_setup, &recovery)))
		problem_set(problem, err,
		            "cannot read the catalog in %s: %s; start again to have it checked",
		            dir, strerror(-err));
	if (!err)
		err = identity_check(engine, dir, problem);
	if (!err)
		err = disk_prepare(engine->disk, problem);
	if (!err && ((err = size_disk(engine, config)) || (err = load_root(engine, config))))
		problem_set(problem, err,
		            "cannot read the disk folder %s: %s; choose another with --disk-dir",
		            dir, strerror(-err));
	struct memory_config memory = {dir, config->memory_dir,
	                               recovery.memory[0] ? recovery.memory : NULL,
	                               engine->facts.node_id, config->memory};

	if (!err)
		err = memory_open(&memory, &engine->memory, problem);
	if (!err && ((err = recover_files(&recovery)) || (err = record_start(&recovery))))
		problem_set(
		        problem, err,
		        "cannot start from the disk folder %s: %s; mend that, or choose another "
		        "--disk-dir",
		        dir, strerror(-err));
	free(recovery.adopted);
	return err;
}
