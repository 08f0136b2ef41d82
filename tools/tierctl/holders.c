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

struct hunt {
	dev_t device;
	json_t *holders;
};

/* 1 if the link leads to the device. */
static int leads_there(void *context, int folder_fd, const char *link)
{
	const struct hunt *hunt = context;
	struct statx facts;

	return statx(folder_fd, link, AT_STATX_DONT_SYNC, 0, &facts) == 0 &&
	       makedev(facts.stx_dev_major, facts.stx_dev_minor) == hunt->device;
}

static bool maps_a_file(const struct hunt *hunt, const char *pid)
{
	char path[64], device[32], *line = NULL;
	bool found = false;
	size_t room = 0;

	text_format(path, sizeof(path), "/proc/%s/maps", pid);
	text_format(device, sizeof(device), " %02x:%02x ", major(hunt->device),
	            minor(hunt->device));

	FILE *maps = fopen(path, "re");

	if (!maps)
		return false;
	while (!found && getline(&line, &room, maps) > 0) {
		line[strcspn(line, "/")] = '\0'; /* the file's name could say anything */
		found = strstr(line, device) != NULL;
	}
	free(line);
	fclose(maps);
	return found;
}

static const char *how_it_holds(struct hunt *hunt, int process_fd, const char *pid)
{
	if (io_each_entry(process_fd, "fd", leads_there, hunt) == 1)
		return "has a file open";
	if (leads_there(hunt, process_fd, "cwd") || leads_there(hunt, process_fd, "root"))
		return "has its working directory there";
	if (leads_there(hunt, process_fd, "exe"))
		return "runs a program from there";
	return maps_a_file(hunt, pid) ? "has a file mapped" : NULL;
}

static json_t *process_name(int process_fd)
{
	char name[128];

	if (io_read_text(process_fd, "comm", name, sizeof(name)) == 0 && name[0])
		name[strlen(name) - 1] = '\0'; /* the newline */
	return message_text(name);
}

static int examine(void *context, int proc_fd, const char *pid)
{
	struct hunt *hunt = context;
	int process_fd = pid[strspn(pid, "0123456789")]
	                         ? -1
	                         : openat(proc_fd, pid, O_PATH | O_DIRECTORY | O_CLOEXEC);
	int err = 0;

	if (process_fd < 0)
		return 0;

	const char *how = how_it_holds(hunt, process_fd, pid);

	if (how)
		err = json_array_append_new(
		        hunt->holders, json_pack("{sI so ss}", "pid", strtoll(pid, NULL, 10),
		                                 "name", process_name(process_fd), "how", how));
	close(process_fd);
	return err;
}

json_t *holders_find(dev_t device)
{
	struct hunt hunt = {device, json_array()};

	if (io_each_entry(AT_FDCWD, "/proc", examine, &hunt))
		json_array_clear(hunt.holders);
	return hunt.holders;
}
