/* Runs a command on each of its operands, or on the default mount if it has none. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/tierctl.h"
#include "util/mounts.h"
#include "util/text.h"

#include <errno.h>
#include <string.h>

struct mount_count {
	char *last;
	unsigned count;
};

static int count_mount(void *context, const struct mount_entry *entry)
{
	struct mount_count *found = context;

	if (strcmp(entry->type, MOUNTS_TIERFS) == 0) {
		text_copy(found->last, PATH_MAX, entry->point);
		found->count++;
	}
	return 0;
}

/* Picks the mount that holds the working directory, or else the only mount. */
static int find_default_path(char out[PATH_MAX], struct problem *problem)
{
	struct mount_count found = {.last = out};
	struct mount_entry entry;

	if (mounts_resolve(".", out) == 0 && mounts_find(out, &entry) == 0)
		count_mount(&found, &entry);

	int err = found.count ? 0 : mounts_each(count_mount, &found);

	if (err)
		return problem_set(problem, err, "cannot list the mounts: %s; give a path",
		                   strerror(-err));
	if (!found.count)
		return problem_set(problem, -ENOENT, "no tierfs is mounted; tierfs DIR mounts one");
	if (found.count > 1)
		return problem_set(problem, -EINVAL,
		                   "%u tierfs mounts are here; name one, such as %s", found.count,
		                   out);
	return 0;
}

int run_on_each_path(const struct arguments *arguments,
                     int (*run)(const struct arguments *arguments, const char *path))
{
	int worst = EXIT_SUCCESS;

	if (!arguments->operand_count) {
		struct problem problem;
		char path[PATH_MAX];

		if (find_default_path(path, &problem))
			return screen_fail(EXIT_FAILURE, "%s", problem.text);
		return run(arguments, path);
	}
	for (size_t i = 0; i < arguments->operand_count; i++) {
		int status = run(arguments, arguments->operands[i]);

		if (status != EXIT_SUCCESS && worst != EXIT_FAILURE)
			worst = status;
	}
	return worst;
}
