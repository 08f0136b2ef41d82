/* A log that takes no more lines stops nobody. */
#include "tests/cli/helpers.h"
#include "util/log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FIFO scratch_path("fifo")

/* Returns the reading end of a FIFO that is full. */
static int full_fifo(void)
{
	assert_sys(mkfifo(FIFO, 0600));
	int fd = open(FIFO, O_RDWR | O_NONBLOCK | O_CLOEXEC);

	assert_sys(fd);
	while (write(fd, "\n", 1) == 1)
		continue;
	return fd;
}

/* Empties the FIFO, and returns whether the text was in it. */
static bool brings(int fd, const char *text)
{
	static char got[MIB];
	ssize_t length = read(fd, got, sizeof(got));

	return length > 0 && memmem(got, (size_t)length, text, strlen(text));
}

static void log_lines(unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		log_write(&(struct log_site){0}, LOG_LEVEL_WARN, "%0200u", i);
}

static void assert_drops_and_resumes(bool with_thread)
{
	int fd = full_fifo();

	assert_ok(log_to_file(FIFO));
	if (with_thread)
		assert_ok(log_start_thread());
	log_lines(2000);
	uint64_t dropped = log_dropped();

	assert_that(with_thread ? dropped > 0 && dropped < 2000 : dropped == 2000);
	wait_until(brings(fd, "lines were dropped") || (log_lines(1), false));
}

Test(blocked_log, drops_and_counts_what_its_queue_cannot_hold)
{
	assert_drops_and_resumes(true);
}

Test(blocked_log, drops_and_counts_without_a_thread)
{
	assert_drops_and_resumes(false);
}

Test(blocked_log, stops_neither_the_mount_nor_its_exit)
{
	full_fifo();
	struct test_mount *mount =
	        mount_tierfs(.disk_size = "8M",
	                     .options = WORDS("--log-file", FIFO, "--access-log", FIFO));

	/* The refusal is logged under the engine's lock. */
	fails(run_program("dd", "if=/dev/zero", strf("of=%s", in_mount(mount, "f")), "bs=1M",
	                  "count=16"));
	assert_sys(unlink(in_mount(mount, "f")));
	write_text(in_mount(mount, "g"), "served");
	assert_text(read_text(in_mount(mount, "g")), "served");
	assert_equal(test_mount_counter(mount, "log_dropped"), 0);
	test_mount_stop(mount);
}
