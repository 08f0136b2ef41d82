#include "cache/remote_identity.h"

#include "util/text.h"

#define SETUP "setup"
#define URL_SIZE (PATH_MAX + 8)

static const char *current_url(const struct engine *engine)
{
	return engine->remote ? remote_url(engine->remote) : "";
}

static int read_url(void *url, const char *name, const char *value)
{
	if (!strcmp(name, "remote"))
		text_copy(url, URL_SIZE, value);
	return 0;
}

/* Another bucket would look like one from which every file has been deleted. */
int identity_check(struct engine *engine, const char *dir, struct problem *problem)
{
	char url[URL_SIZE] = "";
	int err = catalog_each_note(engine->catalog, SETUP, read_url, url);

	if (err)
		return problem_set(
		        problem, err,
		        "cannot read the catalog in %s: %s; start again to have it checked", dir,
		        strerror(-err));
	if (!strcmp(url, current_url(engine)))
		return 0;
	engine->facts.indexed = false;
	if (!engine->totals.objects)
		return 0;
	return problem_set(problem, -EINVAL,
	                   "the disk folder %s belongs to the remote %s; give that as "
	                   "--remote, or choose another --disk-dir",
	                   dir, url);
}

int identity_record(struct engine *engine)
{
	return note_set(engine, SETUP, "remote", current_url(engine));
}
