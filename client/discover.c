/* Finding the daemon: from the path that the program gave, and again after a restart. */
#include "client/client.h"

#include "util/mounts.h"
#include "util/text.h"

#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* All that a search reads and writes, since it may outlast its caller and the client. */
struct search {
	char given[PATH_MAX]; /* the program's path; after a restart, the client's inner_path */
	char path[PATH_MAX];  /* absolute */
	struct location location;
	bool away;
	struct problem problem;
};

static bool listens_on(const struct mntent *mount, const struct stat *socket)
{
	struct location location;
	struct stat own;

	return strcmp(mount->mnt_type, MOUNTS_TIERFS) == 0 &&
	       locate_path(mount->mnt_dir, &location, NULL) == 0 && !location.path[0] &&
	       stat(location.socket_path, &own) == 0 && own.st_dev == socket->st_dev &&
	       own.st_ino == socket->st_ino;
}

static bool find_mount_of(const struct stat *socket, char mountpoint[PATH_MAX])
{
	FILE *table = setmntent("/proc/self/mounts", "r");
	char line[2 * PATH_MAX];
	struct mntent mount;
	bool found = false;

	if (!table)
		return false;
	while (!found && getmntent_r(table, &mount, line, sizeof(line)))
		found = listens_on(&mount, socket) &&
		        text_copy(mountpoint, PATH_MAX, mount.mnt_dir);
	endmntent(table);
	return found;
}

/* Connects by a daemon's --socket. The ticket must still be read from the root of its mount. */
static int locate_by_socket(struct search *search, const char *path, const struct stat *socket,
                            struct problem *problem)
{
	if (!find_mount_of(socket, search->path))
		return problem_set(problem, -ENOTCONN,
		                   "no running tierfs that is mounted here listens on %s; "
		                   "start it, and give a container the mount as well as the socket",
		                   path);
	return locate_path(search->path, &search->location, problem);
}

/* Drops the last component of a path. Returns false if there is none. */
static bool go_up(char *path)
{
	char *slash = strrchr(path, '/');

	if (!path[0])
		return false;
	*(slash ? slash : path) = '\0';
	return true;
}

/* Whether a path that does not exist would be in a mount whose daemon answers. */
static bool is_under_live_mount(const char *path)
{
	char parent[PATH_MAX];
	struct location location;
	int err = -ENOENT;

	if (!text_format(parent, sizeof(parent), "%s%s", path[0] == '/' ? "" : "./", path))
		return false;
	while (err == -ENOENT && go_up(parent))
		err = locate_path(parent, &location, NULL);
	return !err;
}

static int locate(struct search *search, const char *path, struct problem *problem)
{
	struct stat file;
	int err = locate_path(path, &search->location, problem);

	if (err == -EOPNOTSUPP && stat(path, &file) == 0 && S_ISSOCK(file.st_mode))
		return locate_by_socket(search, path, &file, problem);
	if (!err && !realpath(path, search->path))
		return problem_set(problem, -errno, "%s: %s", path, strerror(errno));
	return err;
}

static int search_first(void *data)
{
	struct search *search = data;
	int err = locate(search, search->given, &search->problem);

	/* The mount may have appeared just now, so only a second ENOENT is final. */
	if (err == -ENOENT && is_under_live_mount(search->given)) {
		err = locate(search, search->given, &search->problem);
		search->away = err == -ENOTCONN;
	} else {
		/* A killed daemon leaves a dead mount, and a stopped one leaves a bare folder. */
		search->away = err == -ENOTCONN || err == -EOPNOTSUPP || err == -ENOENT;
	}
	return err;
}

static int search_again(void *data)
{
	struct search *search = data;
	int err;

	/* The path may have been removed since the client connected, so try its ancestors too. */
	do
		err = locate_path(search->path, &search->location, &search->problem);
	while (err == -ENOENT && go_up(search->path) && go_up(search->given));
	return err || !strcmp(search->location.path, search->given) ? err : -ENOENT;
}

static int run_search(int (*run)(void *data), struct search *search, const char *path,
                      const struct cancel *cancel, struct problem *problem)
{
	int err = errand_run(run, search, sizeof(*search), cancel);

	if (err == -ETIMEDOUT)
		return problem_set(problem, err, "%s: the mount did not answer in time", path);
	return err ? problem_set(problem, err, "%s", search->problem.text) : 0;
}

int discover(struct tierfs *client, const char *path, const struct cancel *cancel, bool *away,
             struct problem *problem)
{
	struct search search = {.away = false};
	int err = text_copy(search.given, sizeof(search.given), path)
	                  ? run_search(search_first, &search, path, cancel, problem)
	                  : problem_set(problem, -ENAMETOOLONG, "the path is too long");

	*away = search.away;
	if (err)
		return err;
	client->location = search.location;
	text_copy(client->path, sizeof(client->path), search.path);
	text_copy(client->inner_path, sizeof(client->inner_path), search.location.path);
	return 0;
}

int discover_again(const struct tierfs *client, struct location *location,
                   const struct cancel *cancel, struct problem *problem)
{
	struct search search = {.away = false};

	text_copy(search.path, sizeof(search.path), client->path);
	text_copy(search.given, sizeof(search.given), client->inner_path);
	int err = run_search(search_again, &search, client->path, cancel, problem);

	if (err == -ENOTCONN || err == -ETIMEDOUT)
		return err;
	if (err)
		return problem_set(problem, -ENOTCONN,
		                   "%s is no longer mounted; run tierfs on it again", client->path);
	text_copy(search.location.path, sizeof(search.location.path), location->path);
	*location = search.location;
	return 0;
}
