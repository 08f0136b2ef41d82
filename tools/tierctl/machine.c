#include "tools/tierctl/machine.h"

#include "backends/health.h"
#include "util/io.h"
#include "util/mounts.h"
#include "util/text.h"
#include "util/units.h"

#include <fcntl.h>
#include <liburing.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SHMEM_HUGE "/sys/kernel/mm/transparent_hugepage/shmem_enabled"
#define HUGE_PAGE_SIZE "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size"
/* The memory tier works in pages of this size, and has no use for larger huge pages. */
#define TIER_PAGE (2 * MIB)
#define LOW_FREE_SPACE GIB
#define MIN_FREE_SPACE (16 * MIB)

static bool may_mount(void)
{
	struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};

	return syscall(SYS_capget, &header, sets) == 0 &&
	       sets[CAP_TO_INDEX(CAP_SYS_ADMIN)].effective & CAP_TO_MASK(CAP_SYS_ADMIN);
}

/* Only the initial user namespace maps every id. */
static bool in_initial_user_namespace(void)
{
	char map[128];
	int err = io_read_text(AT_FDCWD, "/proc/self/uid_map", map, sizeof(map));

	return err == -ENOENT || strstr(map, "4294967295");
}

static bool has_fusermount(void)
{
	const char *folders = getenv("PATH");
	char program[PATH_MAX];

	for (const char *at = folders ? folders : ""; *at; at += strspn(at, ":")) {
		size_t length = strcspn(at, ":");

		text_format(program, sizeof(program), "%.*s/fusermount3", (int)length, at);
		if (access(program, X_OK) == 0)
			return true;
		at += length;
	}
	return access("/usr/bin/fusermount3", X_OK) == 0;
}

void machine_check_fuse(json_t *checks)
{
	struct problem problem;

	if (mounts_check_device(&problem))
		health_add(checks, "fuse", VERDICT_FAILED, "%s", problem.text);
	else if (may_mount())
		health_add(checks, "fuse", VERDICT_OK, "/dev/fuse opens, and this user may mount");
	else if (geteuid() == 0)
		health_add(checks, "fuse", VERDICT_FAILED,
		           "root lacks CAP_SYS_ADMIN here; "
		           "start the container with --cap-add SYS_ADMIN");
	else if (has_fusermount())
		health_add(checks, "fuse", VERDICT_OK, "/dev/fuse opens, and fusermount3 is there");
	else
		health_add(checks, "fuse", VERDICT_FAILED,
		           "fusermount3 is missing; install fuse3, or mount as root");
}

struct utsname machine_kernel(void)
{
	struct utsname system;

	return uname(&system) ? (struct utsname){0} : system;
}

struct kernel_version machine_parse_release(const char *release)
{
	struct kernel_version version = {0};
	char *rest;

	version.major = strtol(release, &rest, 10);
	if (*rest == '.')
		version.minor = strtol(rest + 1, &rest, 10);
	if (*rest == '.')
		version.patch = strtol(rest + 1, NULL, 10);
	return version;
}

static void check_passthrough(json_t *checks)
{
	struct kernel_version kernel = machine_parse_release(machine_kernel().release);

	if (kernel.major < 6 || (kernel.major == 6 && kernel.minor < 9))
		health_add(checks, "passthrough", VERDICT_WARNING,
		           "this is Linux %ld.%ld; with 6.9 or later, reads from memory are faster",
		           kernel.major, kernel.minor);
	else if (!may_mount() || !in_initial_user_namespace())
		health_add(checks, "passthrough", VERDICT_WARNING,
		           "it needs CAP_SYS_ADMIN; mount as the host's root for faster reads");
	else
		health_add(checks, "passthrough", VERDICT_OK,
		           "Linux %ld.%ld and this user allow it; a mount will tell", kernel.major,
		           kernel.minor);
}

static void check_huge_pages(json_t *checks)
{
	char setting[128], text[32];
	uint64_t size = io_read_text(AT_FDCWD, HUGE_PAGE_SIZE, text, sizeof(text))
	                        ? 0
	                        : strtoull(text, NULL, 10);

	if (io_read_text(AT_FDCWD, SHMEM_HUGE, setting, sizeof(setting)))
		health_add(
		        checks, "huge_pages", VERDICT_WARNING,
		        "the kernel has none for tmpfs; use one with CONFIG_TRANSPARENT_HUGEPAGE");
	else if (size && size != TIER_PAGE)
		health_add(checks, "huge_pages", VERDICT_WARNING,
		           "this kernel's are %s, and tierfs uses only those of %s; "
		           "a kernel with 4 KiB pages has them",
		           units_size(size).text, units_size(TIER_PAGE).text);
	else if (strstr(setting, "[deny]"))
		health_add(checks, "huge_pages", VERDICT_WARNING,
		           "they are denied; write never, the usual value, to " SHMEM_HUGE);
	else if (!may_mount() && !strstr(setting, "[force]"))
		health_add(checks, "huge_pages", VERDICT_WARNING,
		           "this user cannot mount a tmpfs; "
		           "mount as root, or give --memory-dir a tmpfs with huge=within_size");
	else
		health_add(checks, "huge_pages", VERDICT_OK, "a tmpfs can have them");
}

static void check_io_uring(json_t *checks)
{
	struct io_uring ring;
	int err = io_uring_queue_init(2, &ring, 0);

	if (err) {
		health_add(checks, "io_uring", VERDICT_WARNING,
		           "%s, so threads will do the disk's I/O; "
		           "allow it in the seccomp profile and in kernel.io_uring_disabled",
		           strerror(-err));
		return;
	}
	io_uring_queue_exit(&ring);
	health_add(checks, "io_uring", VERDICT_OK, "a ring can be made");
}

void machine_check_fast_paths(json_t *checks)
{
	check_passthrough(checks);
	check_huge_pages(checks);
	check_io_uring(checks);
}

static bool is_one_of(const char *type, const char *const *types)
{
	for (; *types; types++)
		if (strcmp(type, *types) == 0)
			return true;
	return false;
}

const struct folder_role as_disk_dir = {"disk_dir", "--disk-dir"};
const struct folder_role as_extra_disk = {"extra_disk", "--extra-disk"};

/* `existing` is the folder itself, or its nearest parent that exists. */
static void check_permissions(json_t *checks, const struct folder_role *role, const char *folder,
                              const char *existing, const struct stat *file)
{
	static const char *const networked[] = {"nfs",    "nfs4", "cifs",   "smb3", "ceph", "9p",
	                                        "lustre", "gpfs", "beegfs", "afs",  NULL};
	static const char *const volatiles[] = {"tmpfs", "ramfs", NULL};
	bool exists = strcmp(folder, existing) == 0;
	struct mount_entry mount;

	if (mounts_find(existing, &mount))
		text_copy(mount.type, sizeof(mount.type), "an unknown filesystem");
	if (!S_ISDIR(file->st_mode) || access(existing, W_OK | X_OK))
		health_add(checks, role->check, VERDICT_FAILED,
		           "cannot write in %s: %s; choose another %s", existing,
		           strerror(S_ISDIR(file->st_mode) ? errno : ENOTDIR), role->option);
	else if (is_one_of(mount.type, networked) || text_starts_with(mount.type, "fuse."))
		health_add(checks, role->check, VERDICT_FAILED,
		           "%s is on %s; give %s a local filesystem", folder, mount.type,
		           role->option);
	else if (is_one_of(mount.type, volatiles))
		health_add(checks, role->check, VERDICT_WARNING,
		           "%s is in memory, and lost at a reboot; give %s a disk", folder,
		           role->option);
	else if (exists && file->st_mode & (S_IWGRP | S_IWOTH))
		health_add(checks, role->check, VERDICT_WARNING,
		           "other users can write in %s; chmod go-w it", folder);
	else
		health_add(checks, role->check, VERDICT_OK, "%s %s, on %s", folder,
		           exists ? "is writable" : "can be made", mount.type);
}

static void check_space(json_t *checks, const struct folder_role *role, const char *existing)
{
	struct statvfs space;

	if (statvfs(existing, &space)) {
		health_add(checks, "free_space", VERDICT_SKIPPED, "%s: %s", existing,
		           strerror(errno));
		return;
	}

	uint64_t bytes = (uint64_t)space.f_bavail * space.f_frsize;

	if (space.f_files && !space.f_favail)
		health_add(checks, "free_space", VERDICT_FAILED,
		           "no inodes are left; delete files, or choose another %s", role->option);
	else if (bytes < LOW_FREE_SPACE)
		health_add(checks, "free_space",
		           bytes < MIN_FREE_SPACE ? VERDICT_FAILED : VERDICT_WARNING,
		           "only %s; make room, or choose another %s", units_size(bytes).text,
		           role->option);
	else
		health_add(checks, "free_space", VERDICT_OK, "%s", units_size(bytes).text);
}

void machine_check_folder(json_t *checks, const struct folder_role *role, const char *folder)
{
	char resolved[PATH_MAX], existing[PATH_MAX];
	struct stat file = {0};
	int err = mounts_resolve(folder, resolved);

	if (err) {
		health_add(checks, role->check, VERDICT_FAILED, "%s: %s; choose another %s", folder,
		           strerror(-err), role->option);
		return;
	}
	text_copy(existing, sizeof(existing), resolved);
	while (stat(existing, &file) && existing[1]) {
		char *slash = strrchr(existing, '/');

		slash[slash == existing ? 1 : 0] = '\0';
	}
	check_permissions(checks, role, resolved, existing, &file);
	check_space(checks, role, existing);
}
