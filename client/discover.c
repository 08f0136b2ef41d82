/* Finding the daemon: from the path that the program gave, and again after a restart. */
#include "client/client.h"

#include "util/mounts.h"
#include "util/text.h"

#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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
static int locate_by_socket(struct tierfs *client, const char *path, const struct stat *socket,
                            struct problem *problem)
{
	if (!find_mount_of(socket, client->path))
		return problem_set(problem, -ENOTCONN,
		                   "no running tierfs that is mounted here listens on %s; "
		                   "start it, and give a container the mount as well as the socket",
		                   path);
	return locate_path(client->path, &client->location, problem);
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

static int locate(struct tierfs *client, const char *path, struct problem *problem)
{
	struct stat file;
	int err = locate_path(path, &client->location, problem);

	if (err == -EOPNOTSUPP && stat(path, &file) == 0 && S_ISSOCK(file.st_mode))
		return locate_by_socket(client, path, &file, problem);
	if (!err && !realpath(path, client->path))
		return problem_set(problem, -errno, "%s: %s", path, strerror(errno));
	return err;
}

int discover(struct tierfs *client, const char *path, bool *away, struct problem *problem)
{
	int err = locate(client, path, problem);

	/* The mount may have appeared just now, so only a second ENOENT is final. */
	if (err == -ENOENT && is_under_live_mount(path)) {
		err = locate(client, path, problem);
		*away = err == -ENOTCONN;
	} else {
		/* A killed daemon leaves a dead mount, and a stopped one leaves a bare folder. */
		*away = err == -ENOTCONN || err == -EOPNOTSUPP || err == -ENOENT;
	}
	if (!err)
		text_copy(client->inner_path, sizeof(client->inner_path), client->location.path);
	return err;
}

int discover_again(const struct tierfs *client, struct location *location, struct problem *problem)
{
	char path[PATH_MAX], inner_path[PATH_MAX];
	struct location found;
	int err;

	text_copy(path, sizeof(path), client->path);
	text_copy(inner_path, sizeof(inner_path), client->inner_path);
	/* The path may have been removed since the client connected, so try its ancestors too. */
	do
		err = locate_path(path, &found, problem);
	while (err == -ENOENT && go_up(path) && go_up(inner_path));
	if (err == -ENOTCONN)
		return err;
	if (err || strcmp(found.path, inner_path) != 0)
		return problem_set(problem, -ENOTCONN,
		                   "%s is no longer mounted; run tierfs on it again", client->path);
	text_copy(found.path, sizeof(found.path), location->path);
	*location = found;
	return 0;
}
