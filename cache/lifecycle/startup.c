/* Opening the catalog and both local tiers, and setting a damaged catalog aside. */
#include "cache/lifecycle/private.h"

#include "cache/admin/maintenance.h"
#include "cache/index/index.h"
#include "cache/node/accounts.h"
#include "cache/node/commit.h"
#include "cache/node/journal.h"
#include "cache/node/node.h"
#include "cache/node/setup.h"
#include "cache/node/slabs.h"
#include "cache/space/space.h"
#include "cache/upload/upload.h"
#include "util/text.h"

#define SETUP "setup"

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

/* Under a live mount nothing is set aside, as a new catalog would reuse its inode numbers. */
static int open_catalog(struct engine *engine, const char *dir, bool resuming,
                        struct problem *problem)
{
	static const char *const no_files[] = {NULL};
	int err = catalog_open(dir, resuming, &engine->catalog, problem);

	if ((err == -ENOSPC || err == -EIO) && disk_drop_ballast(engine->disk))
		err = catalog_open(dir, resuming, &engine->catalog, problem);
	if (err == -EUCLEAN && !resuming && !(err = set_aside(engine, dir, catalog_files, problem)))
		err = catalog_open(dir, resuming, &engine->catalog, problem);
	if (err)
		return err;
	facts_load(engine);
	if (resuming && !stored_facts(engine)->node_id)
		return problem_set(problem, -EUCLEAN,
		                   "the catalog in %s has been removed; unmount, and mount again",
		                   dir);
	bool has_data = false;

	err = stored_facts(engine)->node_id ? 0 : disk_has_data(engine->disk, &has_data);
	if (err)
		return problem_set(problem, err,
		                   "cannot list %s/data: %s; nothing was changed, so mend that, "
		                   "or choose another --disk-dir",
		                   dir, strerror(-err));
	return has_data ? set_aside(engine, dir, no_files, problem) : 0;
}

static int read_memory_path(void *path, const char *name, const char *value)
{
	if (!strcmp(name, "memory"))
		text_copy(path, PATH_MAX, value);
	return 0;
}

/*
 * Commits the start. On a full disk the mount goes on without that, so that files can be read and
 * deleted. Waits.
 */
static int record_start(struct engine *engine, const char *node_note, bool resuming)
{
	int err = commit_recovery(engine);

	if (!err)
		err = node_id_record(engine, node_note);
	if (!err)
		err = identity_record(engine);
	if (!err)
		err = commit_note(engine, SETUP, "memory", memory_facts(engine->memory)->path);
	if (!err)
		err = drives_record(engine);
	/* Programs are waiting for a server that resumes, so it is spared these syncs. */
	if (!err && !resuming)
		err = generations_advance(engine);
	if (!err)
		disk_take_ballast(engine->disk);
	if (err != -ENOSPC || !stored_totals(engine)->files)
		return err;
	drives_leave_out_new(engine);
	return 0;
}

static int open_disk_folder(struct engine *engine, const struct engine_config *config,
                            char last_memory[PATH_MAX], struct problem *problem)
{
	const char *dir = config->disk_dir;
	int err = main_drive_open(engine, config, problem);

	if (!err)
		err = open_catalog(engine, dir, config->resumption, problem);
	if (!err &&
	    ((err = catalog_each_note(engine->catalog, SETUP, read_memory_path, last_memory)) ||
	     (err = accounts_read(engine)) ||
	     (err = slabs_load(engine, !stored_facts(engine)->clean)) ||
	     (err = allowance_start(engine, config))))
		problem_set(problem, err,
		            "cannot read the catalog in %s: %s; start again to have it checked",
		            dir, strerror(-err));
	if (!err)
		err = identity_check(engine, dir,
		                     !config->resumption || config->resumption->remote_changed,
		                     problem);
	return err ? err : drives_open(engine, config, problem);
}

static void point_to_set_aside(struct engine *engine, const char *dir)
{
	char folder[NAME_MAX + 1];

	if (disk_find_set_aside(engine->disk, folder, sizeof(folder)))
		log_warn("%s/%s holds files that were set aside; take it up again as "
		         "reliability.md in the docs says, or delete it",
		         dir, folder);
}

int open_tiers(struct engine *engine, const struct engine_config *config, struct problem *problem)
{
	struct problem cause = {""};
	char last_memory[PATH_MAX] = "", node_note[NODE_NOTE_SIZE];
	const char *dir = config->disk_dir;
	int err = open_disk_folder(engine, config, last_memory, problem);
	bool is_new = !stored_facts(engine)->node_id,
	     crashed = !is_new && !stored_facts(engine)->clean;

	if (!err && config->resumption && (err = journal_load(engine, config->journal)))
		problem_set(problem, err,
		            "cannot read the last server's journal: %s; unmount, and mount again",
		            strerror(-err));
	if (!err)
		disk_budget_start(engine);
	if (!err && (err = root_load(engine, config)))
		problem_set(problem, err,
		            "cannot read the disk folder %s: %s; choose another with --disk-dir",
		            dir, strerror(-err));
	struct memory_config memory = {
	        .disk_dir = dir,
	        .memory_dir = config->memory_dir,
	        .previous = last_memory[0] ? last_memory : NULL,
	        .owner = stored_facts(engine)->node_id,
	        .new_owner = is_new,
	        .size = config->memory,
	};

	if (!err && (err = node_id_choose(engine, &memory, config->resumption, node_note)))
		problem_set(problem, err, "cannot choose a node id for %s: %s; start again", dir,
		            strerror(-err));
	memory.owner = stored_facts(engine)->node_id;
	if (!err)
		err = memory_open(&memory, &engine->memory, problem);
	if (err)
		return err;
	maintenance_begin_run(engine, crashed);
	err = config->resumption ? resume_files(engine, config->resumption)
	                         : recover_files(engine, &cause);
	if (!err)
		journal_start(engine, config->journal);
	if (!err)
		err = accounts_load_dirs(engine);
	if (!err)
		err = uploads_load_orphans(engine);
	if (!err)
		err = uploads_load_renames(engine);
	if (!err)
		err = record_start(engine, node_note, config->resumption);
	if (cause.text[0])
		return problem_set(problem, err, "%s", cause.text);
	if (err)
		return problem_set(problem, err,
		                   "cannot start from the disk folder %s: %s; mend that, or choose "
		                   "another --disk-dir",
		                   dir, strerror(-err));
	point_to_set_aside(engine, dir);
	return 0;
}
