/*
 * A client reads the ticket from the mount. A container that was given the mountpoint without
 * mount propagation never sees a new mount, so after a restart the old ticket is all that it has.
 *
 * The file holds the ticket, the boot id and the mountpoint, one a line. It is not synced, because
 * no client outlives a reboot.
 */
#include "fs/socket/ticket.h"

#include "util/io.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define TICKET_FILE "socket-ticket"
#define BOOT_ID_SIZE 64
#define RECORD_SIZE (LOCATE_TICKET_LENGTH + BOOT_ID_SIZE + PATH_MAX + 2)

static int save(const char *path, const char *record)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);

	if (fd < 0)
		return -errno;

	int err = io_write_at(fd, record, strlen(record), 0);

	return close(fd) && !err ? -errno : err;
}

int ticket_load_or_save(const char *mountpoint, const char *disk_dir,
                        char ticket[LOCATE_TICKET_LENGTH + 1])
{
	char path[PATH_MAX], boot_id[BOOT_ID_SIZE], fresh[RECORD_SIZE], saved[RECORD_SIZE];
	int err =
	        io_read_text(AT_FDCWD, "/proc/sys/kernel/random/boot_id", boot_id, sizeof(boot_id));

	if (err)
		return err;
	if (!text_format(path, sizeof(path), "%s/" TICKET_FILE, disk_dir) ||
	    !text_format(fresh, sizeof(fresh), "%s\n%s%s\n", ticket, boot_id, mountpoint))
		return -ENAMETOOLONG;
	if (io_read_text(AT_FDCWD, path, saved, sizeof(saved)) ||
	    strspn(saved, "0123456789abcdef") != LOCATE_TICKET_LENGTH ||
	    strcmp(saved + LOCATE_TICKET_LENGTH, fresh + LOCATE_TICKET_LENGTH) != 0)
		return save(path, fresh);
	memcpy(ticket, saved, LOCATE_TICKET_LENGTH);
	return 0;
}
