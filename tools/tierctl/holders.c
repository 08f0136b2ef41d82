#include "tools/tierctl/holders.h"

#include "util/io.h"
#include "util/message.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

struct search {
	dev_t device;
	json_t *holders;
};

/* Returns 1 if the link's target is on the device, which also stops io_each_entry(). */
static int is_on_device(void *context, int folder_fd, const char *link)
{
	const struct search *search = context;
	struct statx file;

	return statx(folder_fd, link, AT_STATX_DONT_SYNC, 0, &file) == 0 &&
	       makedev(file.stx_dev_major, file.stx_dev_minor) == search->device;
}

static bool maps_a_file(const struct search *search, const char *pid)
{
	char path[64], device[32], *line = NULL;
	bool found = false;
	size_t room = 0;

	text_format(path, sizeof(path), "/proc/%s/maps", pid);
	text_format(device, sizeof(device), " %02x:%02x ", major(search->device),
	            minor(search->device));

	FILE *maps = fopen(path, "re");

	if (!maps)
		return false;
	while (!found && getline(&line, &room, maps) > 0) {
		line[strcspn(line, "/")] = '\0'; /* a file name could look like a device */
		found = strstr(line, device) != NULL;
	}
	free(line);
	fclose(maps);
	return found;
}

static const char *describe_use(struct search *search, int process_fd, const char *pid)
{
	if (io_each_entry(process_fd, "fd", is_on_device, search) == 1)
		return "has a file open";
	if (is_on_device(search, process_fd, "cwd") || is_on_device(search, process_fd, "root"))
		return "has its working directory there";
	if (is_on_device(search, process_fd, "exe"))
		return "runs a program from there";
	return maps_a_file(search, pid) ? "has a file mapped" : NULL;
}

static json_t *process_name(int process_fd)
{
	char name[128];

	if (io_read_text(process_fd, "comm", name, sizeof(name)) == 0 && name[0])
		name[strlen(name) - 1] = '\0'; /* the newline */
	return message_text(name);
}

static int check_process(void *context, int proc_fd, const char *pid)
{
	struct search *search = context;
	int process_fd = pid[strspn(pid, "0123456789")]
	                         ? -1
	                         : openat(proc_fd, pid, O_PATH | O_DIRECTORY | O_CLOEXEC);
	int err = 0;

	if (process_fd < 0)
		return 0;

	const char *how = describe_use(search, process_fd, pid);

	if (how)
		err = json_array_append_new(
		        search->holders, json_pack("{sI so ss}", "pid", strtoll(pid, NULL, 10),
		                                   "name", process_name(process_fd), "how", how));
	close(process_fd);
	return err;
}

json_t *holders_find(dev_t device)
{
	struct search search = {device, json_array()};

	if (io_each_entry(AT_FDCWD, "/proc", check_process, &search))
		json_array_clear(search.holders);
	return search.holders;
}
