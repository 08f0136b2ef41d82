#include "fs/fuse/locks.h"

#include "util/blocking.h"
#include "util/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>

bool file_is_locked(dev_t device, uint64_t ino)
{
	char wanted[64], line[256];
	bool locked = false;

	assert_may_block();
	FILE *locks = fopen("/proc/locks", "re");

	if (!locks)
		return false;
	text_format(wanted, sizeof(wanted), " %02x:%02x:%" PRIu64 " ", major(device), minor(device),
	            ino);
	while (!locked && fgets(line, sizeof(line), locks))
		locked = strstr(line, wanted);
	(void)fclose(locks);
	return locked;
}
