/* Walking a tree for a command: the caller's rights (A1), findings and progress. */
#include "cache/admin/private.h"

#include "cache/index/index.h"
#include "cache/namespace/namespace.h"
#include "cache/node/walk.h"

#include <inttypes.h>
#include <unistd.h>

#define MAX_FINDINGS 1000

bool caller_may(const struct caller *caller, const struct node *node, enum access access)
{
	struct attributes attributes;

	node_attributes(node, &attributes);
	const struct stat stat = attributes.stat;

	if (access == ACCESS_CHANGE)
		return caller->uid == stat.st_uid || engine_permits(caller, &stat, W_OK);
	if (is_dir(node))
		return engine_permits(caller, &stat, R_OK | X_OK);
	return access == ACCESS_LOOK || engine_permits(caller, &stat, R_OK);
}

bool caller_may_remove(const struct caller *caller, const struct node *node)
{
	const struct node *dir = node->parent;

	if (!dir || !caller_may(caller, dir, ACCESS_CHANGE) ||
	    !caller_may(caller, dir, ACCESS_READ))
		return false;
	return !(dir->row.mode & S_ISVTX) || !caller->uid || caller->uid == dir->row.uid ||
	       caller->uid == node->row.uid;
}

/* Root may do anything, so its commands are spared the requests. Waits. */
int admin_walk_learn_rights(const struct admin_walk *walk, struct node *node)
{
	return walk->caller->uid ? index_ensure_attributes(walk->engine, walk->caller, node) : 0;
}

int admin_walk_need_remote(const struct admin_walk *walk)
{
	return walk->engine->remote
	               ? 0
	               : problem_set(&walk->report->problem, -EINVAL,
	                             "this mount has no remote; start tierfs with --remote");
}

int admin_walk_begin(struct admin_walk *walk, struct engine *engine, const struct caller *caller,
                     uint64_t ino, enum access access, struct report *report)
{
	struct node *top;

	*walk = (struct admin_walk){
	        .engine = engine, .caller = caller, .report = report, .access = access};
	report->tally = (struct tally){0};
	report->problem.text[0] = '\0';
	engine_lock(engine);
	int err = node_get_live(engine, ino, &top);

	if (err)
		return err;
	walk->top = node_hold(top);
	err = admin_walk_learn_rights(walk, top);
	if (err)
		return err;
	return caller_may(caller, top, is_dir(top) ? ACCESS_READ : access) ? 0 : -EACCES;
}

int admin_walk_end(struct admin_walk *walk, int err)
{
	struct report *report = walk->report;

	if (walk->top)
		node_release(walk->top);
	engine_unlock(walk->engine);
	if (!err && report->tally.failures)
		return problem_set(&report->problem, walk->first_error, "%" PRIu64 " %s not done",
		                   report->tally.failures,
		                   report->tally.failures == 1 ? "entry was" : "entries were");
	return err && !report->problem.text[0]
	               ? problem_set(&report->problem, err, "%s", strerror(-err))
	               : err;
}

void admin_walk_report(const struct admin_walk *walk, const struct node *node, const char *what)
{
	struct report *report = walk->report;
	char path[PATH_MAX];

	if (!report->finding || node_path(node, path, sizeof(path)))
		return;
	engine_unlock(walk->engine);
	report->finding(report->context, path, what);
	engine_lock(walk->engine);
}

int admin_walk_fail(struct admin_walk *walk, const struct node *node, int err, const char *what)
{
	int cancelled = caller_check(walk->engine, walk->caller);

	if (cancelled)
		return cancelled;
	walk->first_error = walk->first_error ? walk->first_error : err;
	if (walk->report->tally.failures++ < MAX_FINDINGS)
		admin_walk_report(walk, node, what ? what : strerror(-err));
	return 0;
}

void admin_walk_advance(struct admin_walk *walk, uint64_t bytes)
{
	struct report *report = walk->report;

	report->tally.files++;
	report->tally.bytes += bytes;
	if (!report->progress || clock_now() - walk->reported_at < 200 * MILLISECOND)
		return;
	walk->reported_at = clock_now();
	engine_unlock(walk->engine);
	report->progress(report->context, &report->tally);
	engine_lock(walk->engine);
}

int admin_walk_count(struct admin_walk *walk, struct node *node)
{
	walk->report->tally.total_files++;
	walk->report->tally.total_bytes += node->row.size;
	return 0;
}

static int visit_permitted(void *context, struct node *node)
{
	struct admin_walk *walk = context;

	if (!is_dir(node) && !is_file(node))
		return 0;
	int err = admin_walk_learn_rights(walk, node);

	if (err || !is_linked(node))
		return err ? err : TREE_SKIP;
	if (caller_may(walk->caller, node, is_dir(node) ? ACCESS_READ : walk->access))
		return is_dir(node) ? 0 : walk->visit(walk, node);
	err = walk->quiet ? 0 : admin_walk_fail(walk, node, -EACCES, NULL);
	return err ? err : TREE_SKIP;
}

int admin_walk_files(struct admin_walk *walk,
                     int (*visit)(struct admin_walk *walk, struct node *node))
{
	struct engine *engine = walk->engine;
	int err = is_dir(walk->top) && !walk->quiet
	                  ? index_ensure_listed(engine, walk->caller, walk->top, true)
	                  : 0;

	if (err)
		return problem_set(&walk->report->problem, err, "the bucket cannot be listed: %s",
		                   strerror(-err));
	walk->visit = visit;
	err = tree_walk(engine, walk->caller, walk->top, visit_permitted, walk);
	walk->quiet = true;
	return err;
}
