#include "fs/state.h"

#include "cache/engine.h"
#include "util/message.h"
#include "util/mounts.h"
#include "util/shared_log.h"
#include "util/text.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define STATE_TEXTS(X)                             \
	X("mountpoint", mountpoint)                \
	X("disk_dir", disk_dir)                    \
	X("memory_dir", memory_dir)                \
	X("abstract_name", location.abstract_name) \
	X("socket_path", location.socket_path)     \
	X("ticket", location.ticket)
#define STATE_NUMBERS(X) X(dev_t, device) X(dev_t, memory_device) X(int64_t, started)

/* What a state means if it gives no `max_io`, and the most that version 1 has room for. */
#define DEFAULT_MAX_IO MIB

static unsigned version_of(const struct state *state)
{
	return state->max_io > DEFAULT_MAX_IO ? 2 : 1;
}

json_t *state_encode(const struct state *state)
{
	json_t *object = json_pack("{si}", "version", (int)version_of(state));
	int failed = 0;

	if (state->max_io != DEFAULT_MAX_IO)
		failed |= json_object_set_new(object, "max_io", message_count(state->max_io));
#define X(name, member) failed |= json_object_set_new(object, name, message_bytes(state->member));
	STATE_TEXTS(X)
#undef X
#define X(type, member) \
	failed |= json_object_set_new(object, #member, message_count((uint64_t)state->member));
	STATE_NUMBERS(X)
#undef X
	if (failed)
		json_decref(object);
	return failed ? NULL : object;
}

int state_decode(const json_t *encoded, struct state *out, struct problem *problem)
{
	uint64_t version = message_get_count(encoded, "version");
	uint64_t max_io = message_get_count(encoded, "max_io");
	int failed = 0;

	if (!version || version > STATE_VERSION)
		return problem_set(
		        problem, -EPROTO,
		        "the running server's state has version %" PRIu64
		        ", and this tierfs knows none after %d; install a later one, or unmount "
		        "and mount again",
		        version, STATE_VERSION);
#define X(name, member)                                                          \
	failed |= message_get_bytes(json_object_get(encoded, name), out->member, \
	                            sizeof(out->member));
	STATE_TEXTS(X)
#undef X
#define X(type, member) out->member = (type)message_get_count(encoded, #member);
	STATE_NUMBERS(X)
#undef X
	out->max_io = max_io ? max_io : DEFAULT_MAX_IO;
	failed |= max_io > ENGINE_PAGE || version != version_of(out);
	return failed ? problem_set(problem, -EBADMSG, "the running server's state is malformed")
	              : 0;
}

static bool is_same_folder(const char *path, int fd)
{
	struct stat named, open;

	return !stat(path, &named) && !fstat(fd, &open) && named.st_dev == open.st_dev &&
	       named.st_ino == open.st_ino;
}

static int check_memory_tier(const struct state *state, const struct paths *paths,
                             struct problem *problem)
{
	bool inside = mounts_path_within(state->memory_dir, state->disk_dir);
	char path[PATH_MAX];
	struct stat folder;

	/* Another container may have the same disk folder at another path. */
	text_format(path, sizeof(path), "%s%s", inside ? paths->disk_dir : "",
	            state->memory_dir + (inside ? strlen(state->disk_dir) : 0));
	if (!stat(path, &folder) && folder.st_dev == state->memory_device)
		return 0;
	return problem_set(
	        problem, -ENOENT,
	        "the running server's memory tier is not at %s here; share it between the "
	        "containers, with --memory-dir or with mount propagation",
	        path);
}

int state_check(const struct state *state, const struct options *last,
                const struct descriptors *descriptors, const struct options *options,
                const struct paths *paths, struct problem *problem)
{
	const char *fixed =
	        is_same_folder(paths->disk_dir, descriptors_find(descriptors, "disk-lock"))
	                ? options_find_fixed_change(last, options)
	                : "--disk-dir";
	struct mount_entry mount;

	if (fixed)
		return problem_set(problem, -EINVAL,
		                   "%s cannot change under a live mount; leave that as it is, or "
		                   "unmount and mount again",
		                   fixed);
	if (mounts_find(paths->mountpoint, &mount) || mount.device != state->device ||
	    strcmp(mount.point, paths->mountpoint) != 0)
		return problem_set(problem, -ENOENT,
		                   "%s is not the running server's mount here; name that one, and "
		                   "share it between the containers with mount propagation",
		                   paths->mountpoint);
	if (shared_log_is_broken(descriptors_find(descriptors, "journal")))
		return problem_set(problem, -ENOSPC,
		                   "the running server could not keep its journal; unmount, and "
		                   "mount again with higher ulimits");
	return check_memory_tier(state, paths, problem);
}
