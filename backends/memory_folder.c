#include "backends/memory_folder.h"

#include "util/io.h"
#include "util/log.h"
#include "util/text.h"
#include "util/units.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define MOUNT_FLAGS (MS_NOSUID | MS_NODEV | MS_NOATIME)

static bool is_own_tmpfs(const char *path)
{
	char parent[PATH_MAX];
	struct stat inside, outside;
	struct statfs filesystem;

	return text_format(parent, sizeof(parent), "%s/..", path) && !stat(path, &inside) &&
	       !stat(parent, &outside) && inside.st_dev != outside.st_dev &&
	       !statfs(path, &filesystem) && filesystem.f_type == TMPFS_MAGIC;
}

static bool has_marker(const char *path)
{
	char marker[PATH_MAX];

	return text_format(marker, sizeof(marker), "%s/" MEMORY_MARKER, path) &&
	       !access(marker, F_OK);
}

/* The engine keeps to the budget; the kernel's limit is for writes that bypass it. */
static int mount_tmpfs(const char *path, uint64_t budget)
{
	uint64_t size = budget + budget / 16 + 4 * MIB;
	char options[128];

	if (mkdir(path, 0700) && errno != EEXIST)
		return -errno;
	if (is_own_tmpfs(path)) {
		text_format(options, sizeof(options), "size=%" PRIu64, size);
		if (mount(NULL, path, NULL, MS_REMOUNT | MOUNT_FLAGS, options))
			log_debug("the memory tier keeps its old size: %s", strerror(errno));
		return 0;
	}
	for (int huge = 1; huge >= 0; huge--) {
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
	if (!text_format(path, PATH_MAX, "%s/tierfs-%016" PRIx64, parent, config->owner))
		return problem_set(problem, -ENAMETOOLONG, "--memory-dir is too long");
	if (mkdir(path, 0700) && errno != EEXIST)
		return problem_set(problem, -errno,
		                   "cannot create %s: %s; "
		                   "choose another folder with --memory-dir",
		                   path, strerror(errno));
	return 0;
}

static bool file_has_line_with(const char *path, const char *start, const char *needle)
{
	FILE *file = fopen(path, "re");
	char line[4096];
	bool found = false;

	while (file && !found && fgets(line, sizeof(line), file))
		found = strstr(line, start) && strstr(line, needle);
	if (file && fclose(file))
		return false;
	return found;
}

static void probe_huge_pages(const struct stat *folder, struct memory_facts *facts)
{
	static const char policy[] = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
	const char *why = NULL;
	char device[32];

	text_format(device, sizeof(device), " %u:%u ", major(folder->st_dev),
	            minor(folder->st_dev));
	if (access(policy, F_OK))
		why = "this kernel has no transparent huge pages";
	else if (file_has_line_with(policy, "", "[deny]"))
		why = "transparent_hugepage/shmem_enabled is `deny`";
	else if (!file_has_line_with("/proc/self/mountinfo", device, "huge=") &&
	         !file_has_line_with(policy, "", "[force]"))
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
	/* What a crashed run left holds closed files, wherever the options point now. */
	if (config->previous && has_marker(config->previous) && !is_own_tmpfs(own)) {
		text_copy(facts->path, sizeof(facts->path), config->previous);
		return 0;
	}
	if ((!config->memory_dir || has_marker(own)) && !mount_tmpfs(own, config->size)) {
		text_copy(facts->path, sizeof(facts->path), own);
		facts->bounded = true;
		return 0;
	}
	return make_subfolder(config->memory_dir ? config->memory_dir : "/dev/shm", config,
	                      facts->path, problem);
}

int memory_folder_open(const struct memory_config *config, struct memory_facts *facts, int *fd,
                       struct problem *problem)
{
	struct stat folder;
	int err = choose(config, facts, problem);

	if (err)
		return err;
	*fd = open(facts->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (*fd < 0)
		return problem_set(problem, -errno,
		                   "cannot open the memory tier %s: %s; "
		                   "choose another folder with --memory-dir",
		                   facts->path, strerror(errno));
	if (fstat(*fd, &folder) || folder.st_uid != geteuid() || (folder.st_mode & 077)) {
		close(*fd);
		return problem_set(problem, -EACCES,
		                   "the memory tier %s is not private to this user; "
		                   "remove it, or choose another folder with --memory-dir",
		                   facts->path);
	}
	facts->survived = has_marker(facts->path);
	probe_huge_pages(&folder, facts);
	return 0;
}

void memory_folder_remove(const struct memory_facts *facts)
{
	if (facts->bounded && umount2(facts->path, MNT_DETACH))
		log_warn("cannot unmount the memory tier %s: %s", facts->path, strerror(errno));
	else if (rmdir(facts->path) && errno != ENOENT)
		log_debug("cannot remove %s: %s", facts->path, strerror(errno));
}
