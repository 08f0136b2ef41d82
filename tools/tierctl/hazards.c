#include "tools/tierctl/hazards.h"

#include "backends/health.h"
#include "tools/tierctl/guard.h"
#include "tools/tierctl/machine.h"
#include "util/io.h"
#include "util/memory_limit.h"
#include "util/message.h"
#include "util/mounts.h"
#include "util/text.h"
#include "util/units.h"

#include <fcntl.h>
#include <glob.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

/* logind does not clean up after system users, whose ids end here on the usual distributions. */
#define LAST_SYSTEM_UID 999

/* The release number is checked, because no capability bit shows the fix (Linux 9511176bbaee). */
static bool lacks_mapping_fix(struct kernel_version kernel)
{
	static const struct kernel_version first_fixed[] = {{6, 6, 24}, {6, 7, 12}, {6, 8, 3}};

	for (size_t i = 0; i < COUNT_OF(first_fixed); i++)
		if (kernel.major == first_fixed[i].major && kernel.minor == first_fixed[i].minor)
			return kernel.patch < first_fixed[i].patch;
	return false;
}

void hazards_check_mappings(json_t *checks, const char *release)
{
	if (lacks_mapping_fix(machine_parse_release(release)))
		health_add(
		        checks, "mappings", VERDICT_WARNING,
		        "unless Linux %s has the FUSE fixes of April 2024, writes through a "
		        "shared mapping can fail with EIO; update it, or mount with --page-cache",
		        release);
}

void hazards_check_room(json_t *checks, uint64_t limit, unsigned transfers)
{
	uint64_t max = memory_largest_tier(limit, transfers);

	if (max)
		health_add(checks, "memory", VERDICT_OK,
		           "this machine or cgroup has %s, enough for a --memory of up to %s",
		           units_size(limit).text, units_size(max).text);
	else
		health_add(checks, "memory", VERDICT_WARNING,
		           "this machine or cgroup has %s, and the daemon may need %s beside "
		           "--memory; raise the limit",
		           units_size(limit).text, units_size(memory_margin(0, transfers)).text);
}

void hazards_check_margin(json_t *checks, uint64_t limit, uint64_t needed)
{
	bool fits = needed <= limit;

	health_add(checks, "memory", fits ? VERDICT_OK : VERDICT_WARNING,
	           "the daemon may need %s in all, and its machine or cgroup has %s%s",
	           units_size(needed).text, units_size(limit).text,
	           fits ? "" : "; lower --memory or raise the limit, or it may get killed");
}

static void warn_of_unguarded(json_t *checks, const char *folder, bool of_a_user)
{
	health_add(
	        checks, "mountpoint", VERDICT_WARNING,
	        "unguarded: with no tierfs mounted, writes to it fill the disk under it; %s %s%s",
	        of_a_user ? "run chmod a-w" : "as root, run tierctl guard", folder,
	        of_a_user ? ", and see guard in tierctl(1) for how to mount on it then" : "");
}

void hazards_check_bare_folder(json_t *checks, const char *folder)
{
	int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	struct stat facts;

	if (fd < 0)
		return;

	/* Root's guard would keep the folder's owner from mounting, so theirs is the mode. */
	bool of_a_user = fstat(fd, &facts) == 0 && facts.st_uid != 0 && facts.st_uid == geteuid();

	if (guard_finds_files(fd))
		health_add(checks, "mountpoint", VERDICT_WARNING,
		           "the bare folder holds files, which a mount would hide; "
		           "if it is a mountpoint, move them away and guard it");
	else if (io_folder_is_read_only(fd))
		health_add(checks, "mountpoint", VERDICT_OK, "guarded: writes to it fail");
	else if (of_a_user && !(facts.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)))
		health_add(checks, "mountpoint", VERDICT_OK, "guarded: only root can write to it");
	else
		warn_of_unguarded(checks, folder, of_a_user);
	close(fd);
}

void hazards_check_guard(json_t *checks, const json_t *status)
{
	const json_t *guarded = json_object_get(status, "mountpoint_guarded");

	if (json_is_true(guarded))
		health_add(checks, "mountpoint", VERDICT_OK,
		           "guarded: with no tierfs mounted, writes to it fail");
	else if (guarded)
		warn_of_unguarded(checks, message_get_text(status, "mountpoint"), false);
	else
		health_add(
		        checks, "mountpoint", VERDICT_SKIPPED,
		        "this daemon cannot tell whether it is guarded; see guard in tierctl(1)");
}

static bool exists(const char *root, const char *folder, const char *name)
{
	char path[PATH_MAX];

	return text_format(path, sizeof(path), "%s/%s/%s", root, folder, name) &&
	       access(path, F_OK) == 0;
}

/* Updates *removes from each RemoveIPC= line of one of logind's files. */
static void read_remove_ipc(const char *path, bool *removes)
{
	static const char *const noes[] = {"no", "n", "false", "f", "off", "0"};
	FILE *file = fopen(path, "re");
	char line[256], value[8];

	if (!file)
		return;
	while (fgets(line, sizeof(line), file)) {
		if (sscanf(line, " RemoveIPC = %7s", value) != 1)
			continue;
		*removes = true;
		for (size_t i = 0; i < COUNT_OF(noes); i++)
			*removes &= strcasecmp(value, noes[i]) != 0;
	}
	(void)fclose(file);
}

/* Drop-ins override the main file, and the administrator's override the distribution's. */
static bool logind_removes_ipc(const char *root)
{
	char pattern[PATH_MAX];
	bool removes = true;
	glob_t files;

	text_format(pattern, sizeof(pattern),
	            "%s/{{usr/lib,etc}/systemd/logind.conf,"
	            "{usr/lib,run,etc}/systemd/logind.conf.d/*.conf}",
	            root);
	if (glob(pattern, GLOB_BRACE, NULL, &files))
		return removes;
	for (size_t i = 0; i < files.gl_pathc; i++)
		read_remove_ipc(files.gl_pathv[i], &removes);
	globfree(&files);
	return removes;
}

void hazards_check_logout(json_t *checks, const char *root, uid_t user, const char *memory_dir)
{
	if (user <= LAST_SYSTEM_UID || !mounts_path_within(memory_dir, "/dev/shm") ||
	    !exists(root, "run/systemd", "seats") || !logind_removes_ipc(root))
		return;

	const struct passwd *account = getpwuid(user);

	if (!account || !exists(root, "var/lib/systemd/linger", account->pw_name))
		health_add(checks, "memory_dir", VERDICT_WARNING,
		           "systemd-logind deletes the memory tier from /dev/shm when this user "
		           "logs out; run loginctl enable-linger, set RemoveIPC=no in "
		           "logind.conf, or give --memory-dir another tmpfs");
}
