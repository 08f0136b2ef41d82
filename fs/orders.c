#include "fs/orders.h"

#include "util/clock.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/mounts.h"
#include "util/text.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static char *const no_environment[] = {NULL};

/* Settings that have been parsed before stand by themselves, whatever a file says by now. */
static int parse_settings(const json_t *settings, char ***words, struct options *out,
                          struct problem *problem)
{
	*words = words_decode(settings);
	return *words ? options_parse(out, *words, no_environment, memory_limit(), problem)
	              : problem_set(problem, -EBADMSG, "the keeper's orders are malformed");
}

static int parse_restart(struct orders *orders, const json_t *start, struct problem *problem)
{
	char folder[PATH_MAX];

	orders->words = words_decode(json_object_get(start, "arguments"));
	orders->change_words = words_decode(json_object_get(start, "changes"));
	if (!orders->words || !orders->change_words ||
	    message_get_bytes(json_object_get(start, "changes_folder"), folder, sizeof(folder)))
		return problem_set(problem, -EBADMSG, "the keeper's orders are malformed");
	int err = options_parse_changed(&orders->options, orders->words,
	                                &(struct option_changes){orders->change_words, folder},
	                                environ, memory_limit(), problem);

	return err ? -EINVAL : 0;
}

/* Relative paths count from where the keeper was started, unless that would call on the mount. */
static void enter_folder(const struct orders *orders, const json_t *start)
{
	char folder[PATH_MAX];

	if (!message_get_bytes(json_object_get(start, "folder"), folder, sizeof(folder)) &&
	    !mounts_path_within(folder, orders->state.mountpoint) && chdir(folder))
		log_debug("cannot enter %s: %s", folder, strerror(errno));
}

static int check_succession(struct orders *orders, const struct packet *start,
                            struct problem *problem)
{
	struct options last = {0};
	char **words = NULL;
	int err = parse_settings(json_object_get(start->body, "last_settings"), &words, &last,
	                         problem);

	/* A restart keeps the keeper, with its terminal or without, and where that has the mount.
	 */
	if (!err && orders->change_words) {
		orders->options.mountpoint = orders->state.mountpoint;
		if (orders->options.foreground != last.foreground)
			err = problem_set(problem, -EINVAL,
			                  "--foreground cannot change at a restart");
	}
	if (!err)
		err = paths_resolve(&orders->options, &orders->paths, problem);
	if (!err)
		err = state_check(&orders->state, &last, &start->descriptors, &orders->options,
		                  &orders->paths, problem);
	orders->remote_changed = !options_share_remote(&last, &orders->options);
	options_free(&last);
	free(words);
	return err;
}

int orders_read(struct orders *orders, const struct packet *start, struct problem *problem)
{
	const json_t *body = start->body, *state = json_object_get(body, "state");

	orders->follows = state;
	orders->check = json_is_true(json_object_get(body, "check"));
	orders->state.started = clock_now();
	int err = state ? state_decode(state, &orders->state, problem) : 0;

	if (!err && state)
		enter_folder(orders, body);
	if (!err)
		err = json_object_get(body, "arguments")
		              ? parse_restart(orders, body, problem)
		              : parse_settings(json_object_get(body, "settings"), &orders->words,
		                               &orders->options, problem);
	if (err || !state)
		return err ? err : paths_prepare(&orders->options, &orders->paths, problem);
	if (orders->check)
		return check_succession(orders, start, problem);
	/* No path may be looked at: with no server, one that led through the mount would hang. */
	text_copy(orders->paths.mountpoint, PATH_MAX, orders->state.mountpoint);
	text_copy(orders->paths.disk_dir, PATH_MAX, orders->state.disk_dir);
	return 0;
}

void orders_free(struct orders *orders)
{
	options_free(&orders->options);
	free(orders->words);
	free(orders->change_words);
}
