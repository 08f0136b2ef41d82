#include "backends/memory/folder.h"

#include "util/io.h"
#include "util/log.h"
#include "util/mounts.h"
#include "util/text.h"
#include "util/units.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#define MOUNT_FLAGS (MS_NOSUID | MS_NODEV | MS_NOATIME)
/* This file exists while a run is not over, so after a crash it says that the files are usable. */
#define MARKER "valid"
/* This symlink holds the id of the catalog that the files belong to. Older releases wrote none. */
#define OWNER "owner"
#define HUGE_PAGES "/sys/kernel/mm/transparent_hugepage/"
/* A tmpfs that survived a crash is resized to have at least this much free, whatever it holds. */
#define MIN_FREE (12 * MIB)

struct owner_name {
	char text[32];
};

static struct owner_name name_of(uint64_t owner)
{
	struct owner_name name;

	text_format(name.text, sizeof(name.text), "tierfs-%016" PRIx64, owner);
	return name;
}

static bool is_own_tmpfs(const char *path)
{
	char parent[PATH_MAX];
	struct stat inside, outside;
	struct statfs filesystem;

	return text_format(parent, sizeof(parent), "%s/..", path) && !stat(path, &inside) &&
	       !stat(parent, &outside) && inside.st_dev != outside.st_dev &&
	       !statfs(path, &filesystem) && filesystem.f_type == TMPFS_MAGIC;
}

/*
 * An error counts as a marker, because unsaved files may be given up only if it is surely missing.
 */
static bool may_have_marker(const char *path)
{
	char marker[PATH_MAX];

	return text_format(marker, sizeof(marker), "%s/" MARKER, path) &&
	       (!access(marker, F_OK) || (errno != ENOENT && errno != ENOTDIR));
}

/*
 * With 64 KiB base pages a huge page is 512 MiB, which one access to a large file would allocate.
 */
static bool huge_pages_have_2_mib(void)
{
	char text[32];

	return !io_read_text(AT_FDCWD, HUGE_PAGES "hpage_pmd_size", text, sizeof(text)) &&
	       strtoull(text, NULL, 10) == 2 * MIB;
}

static void resize_tmpfs(const char *path, uint64_t size)
{
	struct statfs tmpfs;
	char options[64];

	if (!statfs(path, &tmpfs))
		size = max_u64(size, (tmpfs.f_blocks - tmpfs.f_bfree) * (uint64_t)tmpfs.f_bsize +
		                             MIN_FREE);
	text_format(options, sizeof(options), "size=%" PRIu64, size);
	if (mount(NULL, path, NULL, MS_REMOUNT | MOUNT_FLAGS, options))
		log_debug("the memory tier keeps its old size: %s", strerror(errno));
}

/* The engine keeps to the budget by itself. The kernel's limit stops writes that bypass it. */
static int mount_tmpfs(const char *path, uint64_t budget)
{
	uint64_t size = budget + budget / 16 + 4 * MIB;
	char options[128];

	if (mkdir(path, 0700) && errno != EEXIST)
		return -errno;
	if (is_own_tmpfs(path)) {
		resize_tmpfs(path, size);
		return 0;
	}
	for (int huge = huge_pages_have_2_mib(); huge >= 0; huge--) {
		text_format(options, sizeof(options), "size=%" PRIu64 ",nr_inodes=0,mode=0700%s",
		            size, huge ? ",huge=within_size" : "");
		if (!mount("tierfs-memory", path, "tmpfs", MOUNT_FLAGS, options))
			return 0;
	}
	int err = -errno;

	rmdir(path);
	return err;
}

static int make_subfolder(const char *parent, const struct memory_config *config, char *path,
                          struct problem *problem)
{
	struct statfs filesystem;
	int err = io_make_folders(parent, 0700);

	if (!err && statfs(parent, &filesystem))
		err = -errno;
	if (err)
		return problem_set(problem, err,
		                   "cannot use %s for the memory tier: %s; "
		                   "choose a tmpfs folder with --memory-dir",
		                   parent, strerror(-err));
	if (filesystem.f_type != TMPFS_MAGIC)
		return problem_set(problem, -EINVAL,
		                   "%s is not on a tmpfs; "
		                   "give --memory-dir a folder that is, such as /dev/shm",
		                   parent);
	uint64_t capacity = filesystem.f_blocks * (uint64_t)filesystem.f_bsize;

	if (capacity && capacity < config->size)
		return problem_set(problem, -ENOSPC,
		                   "%s holds %s, less than the memory tier's %s; "
		                   "lower --memory, or name a larger tmpfs with --memory-dir",
		                   parent, units_size(capacity).text,
		                   units_size(config->size).text);
	if (!text_format(path, PATH_MAX, "%s/%s", parent, name_of(config->owner).text))
		return problem_set(problem, -ENAMETOOLONG, "--memory-dir is too long");
	if (mkdir(path, 0700) && errno != EEXIST)
		return problem_set(problem, -errno,
		                   "cannot create %s: %s; "
		                   "choose another folder with --memory-dir",
		                   path, strerror(errno));
	return 0;
}

static int is_huge_mount(void *device, const struct mount_entry *entry)
{
	return entry->device == *(dev_t *)device && strstr(entry->options, "huge=");
}

static void probe_huge_pages(dev_t device, struct memory_facts *facts)
{
	const char *why = NULL;
	char policy[128];

	if (io_read_text(AT_FDCWD, HUGE_PAGES "shmem_enabled", policy, sizeof(policy)) == -ENOENT)
		why = "this kernel has no transparent huge pages";
	else if (!huge_pages_have_2_mib())
		why = "this kernel's are not of 2 MiB; one with 4 KiB pages has those";
	else if (strstr(policy, "[deny]"))
		why = "transparent_hugepage/shmem_enabled is `deny`";
	else if (mounts_each(is_huge_mount, &device) != 1 && !strstr(policy, "[force]"))
		why = "the tmpfs has none; run as root, "
		      "or give --memory-dir a tmpfs mounted with huge=within_size";
	facts->huge_pages = !why;
	text_copy(facts->huge_pages_why, sizeof(facts->huge_pages_why), why ? why : "");
}

static int choose(const struct memory_config *config, struct memory_facts *facts,
                  struct problem *problem)
{
	char own[PATH_MAX];

	if (!text_format(own, sizeof(own), "%s/memory", config->disk_dir))
		return problem_set(problem, -ENAMETOOLONG, "--disk-dir is too long");
	/*
	 * The folder of a crashed run may hold unsaved files, so it is reused whatever the options
	 * say now. The exception is a private tmpfs at another path: that belongs to the disk
	 * folder from which this one was copied or moved.
	 */
	if (config->previous && text_ends_with(config->previous, name_of(config->owner).text) &&
	    may_have_marker(config->previous)) {
		text_copy(facts->path, sizeof(facts->path), config->previous);
		return 0;
	}
	if ((!config->memory_dir || may_have_marker(own)) && !mount_tmpfs(own, config->size)) {
		text_copy(facts->path, sizeof(facts->path), own);
		facts->bounded = true;
		return 0;
	}
	return make_subfolder(config->memory_dir ? config->memory_dir : "/dev/shm", config,
	                      facts->path, problem);
}

bool memory_survives(const struct memory_config *config, bool is_copy)
{
	char own[PATH_MAX];

	if (text_format(own, sizeof(own), "%s/memory", config->disk_dir) && is_own_tmpfs(own) &&
	    may_have_marker(own))
		return true;
	if (is_copy || !config->previous ||
	    !text_ends_with(config->previous, name_of(config->owner).text) ||
	    !may_have_marker(config->previous))
		return false;
	int fd = open(config->previous, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	bool in_use = fd >= 0 && io_lock(fd) == -EWOULDBLOCK;

	if (fd >= 0)
		close(fd);
	return !in_use;
}

static int open_private(const char *path, int *fd, struct stat *folder, struct problem *problem)
{
	int err = 0;

	*fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (*fd < 0)
		return problem_set(problem, -errno,
		                   "cannot open the memory tier %s: %s; "
		                   "choose another folder with --memory-dir",
		                   path, strerror(errno));
	if (fstat(*fd, folder) || folder->st_uid != geteuid() || (folder->st_mode & 077))
		err = problem_set(problem, -EACCES,
		                  "the memory tier %s is not private to this user; "
		                  "remove it, or choose another folder with --memory-dir",
		                  path);
	else if (io_lock(*fd))
		err = problem_set(problem, -EBUSY,
		                  "the memory tier %s is in use by a tierfs with a copy of this "
		                  "disk folder; stop that one, or choose another --disk-dir",
		                  path);
	if (err)
		close(*fd);
	return err;
}

static int remove_if_there(int folder, const char *name)
{
	return unlinkat(folder, name, 0) && errno != ENOENT ? -errno : 0;
}

static int set_owner(int folder, uint64_t owner)
{
	int err = remove_if_there(folder, OWNER);

	return err || !symlinkat(name_of(owner).text, folder, OWNER) ? err : -errno;
}

/* Finds out whether the last run's files are here. -EEXIST if they are another catalog's. */
static int claim(const struct memory_config *config, int folder, bool *survived)
{
	struct owner_name found = {0};
	int err = config->new_owner ? remove_if_there(folder, MARKER) : 0;

	if (err)
		return err;
	*survived = !faccessat(folder, MARKER, F_OK, 0);
	if (!*survived)
		return errno == ENOENT ? set_owner(folder, config->owner) : -errno;
	if (readlinkat(folder, OWNER, found.text, sizeof(found.text) - 1) < 0)
		return errno == ENOENT ? 0 : -errno;
	return strcmp(found.text, name_of(config->owner).text) ? -EEXIST : 0;
}

int memory_folder_open(const struct memory_config *config, struct memory_facts *facts, int *fd,
                       struct problem *problem)
{
	struct statfs tmpfs;
	struct stat folder = {0};
	int err = choose(config, facts, problem);

	if (!err)
		err = open_private(facts->path, fd, &folder, problem);
	if (err)
		return err;
	err = fstatfs(*fd, &tmpfs) ? -errno : claim(config, *fd, &facts->survived);
	if (!err) {
		facts->page_size = (uint32_t)tmpfs.f_bsize;
		probe_huge_pages(folder.st_dev, facts);
		return 0;
	}
	close(*fd);
	if (err == -EEXIST)
		return problem_set(problem, err,
		                   "the memory tier %s holds the unsaved files of another catalog; "
		                   "put that back and unmount it cleanly, or run `umount` on the "
		                   "memory tier to give them up",
		                   facts->path);
	return problem_set(problem, err,
	                   "cannot use the memory tier %s: %s; mend that, "
	                   "or choose another folder with --memory-dir",
	                   facts->path, strerror(-err));
}

int memory_folder_mark_valid(int folder)
{
	int fd = openat(folder, MARKER, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	return fd < 0 || close(fd) ? -errno : 0;
}

int memory_folder_remake(const struct memory_facts *facts, uint64_t owner, int *fd)
{
	struct stat folder;
	int err = io_make_folders(facts->path, 0700);

	if (!err)
		err = open_private(facts->path, fd, &folder, NULL);
	if (!err && ((err = set_owner(*fd, owner)) || (err = memory_folder_mark_valid(*fd))))
		close(*fd);
	log_error("the memory tier %s was removed, and %s%s; logind does that at a logout, "
	          "unless RemoveIPC=no is set or `loginctl enable-linger` was run",
	          facts->path, err ? "cannot be made again: " : "is made again",
	          err ? strerror(-err) : "");
	return err;
}

void memory_folder_remove(const struct memory_facts *facts)
{
	if (facts->bounded && umount2(facts->path, MNT_DETACH))
		log_warn("cannot unmount the memory tier %s: %s", facts->path, strerror(errno));
	else if (rmdir(facts->path) && errno != ENOENT)
		log_debug("cannot remove %s: %s", facts->path, strerror(errno));
}
