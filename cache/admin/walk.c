#include "cache/admin/private.h"

#include <inttypes.h>
#include <unistd.h>

#define MOST_FINDINGS 1000

bool caller_may(const struct caller *caller, const struct node *node, enum access access)
{
	struct stat stat = {
	        .st_mode = node->row.mode, .st_uid = node->row.uid, .st_gid = node->row.gid};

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

int survey_need_remote(const struct survey *survey)
{
	return survey->engine->remote
	               ? 0
	               : problem_set(&survey->report->problem, -EINVAL,
	                             "this mount has no remote; start tierfs with --remote");
}

int survey_begin(struct survey *survey, struct engine *engine, const struct caller *caller,
                 uint64_t ino, enum access access, struct report *report)
{
	struct node *top;

	*survey = (struct survey){
	        .engine = engine, .caller = caller, .report = report, .access = access};
	report->tally = (struct tally){0};
	report->problem.text[0] = '\0';
	lock(engine);
	int err = node_get_live(engine, ino, &top);

	if (err)
		return err;
	survey->top = node_hold(top);
	return caller_may(caller, top, is_dir(top) ? ACCESS_READ : access) ? 0 : -EACCES;
}

int survey_end(struct survey *survey, int err)
{
	struct report *report = survey->report;

	if (survey->top)
		node_release(survey->top);
	unlock(survey->engine);
	if (!err && report->tally.failures)
		return problem_set(&report->problem, survey->first_error, "%" PRIu64 " %s not done",
		                   report->tally.failures,
		                   report->tally.failures == 1 ? "entry was" : "entries were");
	return err && !report->problem.text[0]
	               ? problem_set(&report->problem, err, "%s", strerror(-err))
	               : err;
}

static void note(struct survey *survey, const struct node *node, const char *what)
{
	struct report *report = survey->report;
	char path[PATH_MAX];

	if (!report->finding || node_path(node, path, sizeof(path)))
		return;
	unlock(survey->engine);
	report->finding(report->context, path, what);
	lock(survey->engine);
}

int survey_fail(struct survey *survey, const struct node *node, int err, const char *what)
{
	int cancelled = cancel_check(&survey->caller->cancel);

	if (cancelled)
		return cancelled;
	survey->first_error = survey->first_error ? survey->first_error : err;
	if (survey->report->tally.failures++ < MOST_FINDINGS)
		note(survey, node, what ? what : strerror(-err));
	return 0;
}

void survey_advance(struct survey *survey, uint64_t bytes)
{
	struct report *report = survey->report;

	report->tally.files++;
	report->tally.bytes += bytes;
	if (!report->progress || clock_now() - survey->reported_at < 200 * MILLISECOND)
		return;
	survey->reported_at = clock_now();
	unlock(survey->engine);
	report->progress(report->context, &report->tally);
	lock(survey->engine);
}

int survey_count(struct survey *survey, struct node *node)
{
	survey->report->tally.total_files++;
	survey->report->tally.total_bytes += node->row.size;
	return 0;
}

static int visit_permitted(void *context, struct node *node)
{
	struct survey *survey = context;

	if (!is_dir(node) && !is_file(node))
		return 0;
	if (caller_may(survey->caller, node, is_dir(node) ? ACCESS_READ : survey->access))
		return is_dir(node) ? 0 : survey->visit(survey, node);
	int err = survey->quiet ? 0 : survey_fail(survey, node, -EACCES, NULL);

	return err ? err : TREE_SKIP;
}

int survey_files(struct survey *survey, int (*visit)(struct survey *survey, struct node *node))
{
	struct engine *engine = survey->engine;
	int err = is_dir(survey->top) && !survey->quiet
	                  ? index_cover_dir(engine, survey->caller, survey->top, true)
	                  : 0;

	if (err)
		return problem_set(&survey->report->problem, err, "the bucket cannot be listed: %s",
		                   strerror(-err));
	survey->visit = visit;
	err = tree_walk(engine, survey->caller, survey->top, visit_permitted, survey);
	survey->quiet = true;
	return err;
}
