/* tierctl gc. */
#include "cache/admin/private.h"

/* Objects by age, in a fixed space: each pass narrows the range of time in which the cut lies. */
#define AGE_BINS 4096

struct collection {
	struct survey survey;
	const struct gc_request *request;
	int64_t from, width; /* of the first bin */
	uint64_t bins[AGE_BINS];
	int64_t oldest, newest;
	int64_t cut;     /* all that is older goes */
	uint64_t at_cut; /* and so many bytes of what is exactly that old */
};

static bool is_collectable(struct survey *survey, struct node *node)
{
	node_review(survey->engine, node);
	return node->class == CLASS_CACHE && is_synced(node) && node->parent && !node->row.pin &&
	       !node->writers && caller_may_remove(survey->caller, node);
}

static int measure_object(struct survey *survey, struct node *node)
{
	struct collection *collection = CONTAINER_OF(survey, struct collection, survey);
	int64_t time = node->row.object_mtime;

	if (!is_collectable(survey, node))
		return 0;
	if (!survey->report->tally.total_files || time < collection->oldest)
		collection->oldest = time;
	if (!survey->report->tally.total_files || time > collection->newest)
		collection->newest = time;
	return survey_count(survey, node);
}

static int bin_object(struct survey *survey, struct node *node)
{
	struct collection *collection = CONTAINER_OF(survey, struct collection, survey);
	int64_t offset = node->row.object_mtime - collection->from;

	if (is_collectable(survey, node) && offset >= 0 && offset / collection->width < AGE_BINS)
		collection->bins[offset / collection->width] += node->row.size;
	return 0;
}

static int find_cut(struct collection *collection, uint64_t surplus)
{
	int64_t span = collection->newest - collection->oldest + 1;

	for (collection->from = collection->oldest; span > 1; span = collection->width) {
		collection->width = (span + AGE_BINS - 1) / AGE_BINS;
		memset(collection->bins, 0, sizeof(collection->bins));
		int err = survey_files(&collection->survey, bin_object);

		if (err)
			return err;
		for (size_t bin = 0; bin + 1 < AGE_BINS && collection->bins[bin] < surplus; bin++) {
			surplus -= collection->bins[bin];
			collection->from += collection->width;
		}
	}
	if (collection->from >= collection->cut) {
		collection->cut = collection->from;
		collection->at_cut = surplus;
	}
	return 0;
}

static int collect_object(struct survey *survey, struct node *node)
{
	struct collection *collection = CONTAINER_OF(survey, struct collection, survey);
	int64_t time = node->row.object_mtime;
	uint64_t size = node->row.size;

	if (!is_collectable(survey, node) || time > collection->cut ||
	    (time == collection->cut && !collection->at_cut))
		return 0;
	if (time == collection->cut)
		collection->at_cut = excess(collection->at_cut, size);
	if (!collection->request->dry_run)
		node_delete(survey->engine, survey->caller, node);
	survey_advance(survey, size);
	return 0;
}

static int collect(struct collection *collection)
{
	struct survey *survey = &collection->survey;
	struct engine *engine = survey->engine;
	const struct gc_request *request = collection->request;
	struct report *report = survey->report,
	              deleted = {.finding = report->finding, .context = report->context};
	int err = survey_need_remote(survey);

	if (err)
		return err;
	node_review(engine, survey->top);
	if (!is_dir(survey->top) || survey->top->class != CLASS_CACHE)
		return problem_set(
		        &report->problem, -EINVAL,
		        "gc deletes only from a directory of class cache; see `tierctl set`");
	if (!caller_may(survey->caller, survey->top, ACCESS_CHANGE))
		return -EACCES;
	if (engine->read_only && !request->dry_run)
		return problem_set(&report->problem, -EROFS,
		                   "the mount is read-only; run gc on another");
	collection->cut = request->older_than < 0
	                          ? INT64_MIN
	                          : remote_clock(engine->remote) - request->older_than;
	err = index_refresh(engine, survey->caller, survey->top, &report->problem);
	if (!err)
		err = survey_files(survey, measure_object);
	if (!err && report->tally.total_bytes > request->max_size)
		err = find_cut(collection, report->tally.total_bytes - request->max_size);
	if (!err)
		err = survey_files(survey, collect_object);
	if (!err && !request->dry_run &&
	    (err = sync_tree(engine, survey->caller, survey->top, &deleted)))
		report->problem = deleted.problem;
	return err;
}

int engine_gc(struct engine *engine, const struct caller *caller, uint64_t dir,
              const struct gc_request *request, struct report *report)
{
	struct collection collection = {.request = request};
	int err = survey_begin(&collection.survey, engine, caller, dir, ACCESS_LOOK, report);

	return survey_end(&collection.survey, err ? err : collect(&collection));
}
