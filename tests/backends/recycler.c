/* The pages of deleted files that the memory tier holds on to. */
#include "backends/memory/recycler.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <unistd.h>

/* The write end of a pipe stands in for a file: the read end shows when it is closed. */
static int add(struct recycler *recycler, uint64_t bytes)
{
	int ends[2];

	assert_sys(pipe2(ends, O_NONBLOCK | O_CLOEXEC));
	recycler_add(recycler, ends[1], bytes);
	return ends[0];
}

static bool is_freed(int watch)
{
	char byte;

	return read(watch, &byte, 1) == 0;
}

Test(recycler, frees_files_as_pages_are_needed_and_stays_within_its_bounds)
{
	struct recycler *recycler = recycler_create(8 * MIB, 3);
	int first = add(recycler, 4 * MIB), second = add(recycler, 4 * MIB);

	assert_that(is_freed(add(recycler, MIB)));
	recycler_expect(recycler, MIB);
	assert_that(!is_freed(first));
	recycler_meet_demand(recycler);
	assert_that(is_freed(first) && !is_freed(second));
	recycler_expect(recycler, 3 * MIB);
	recycler_meet_demand(recycler);
	assert_that(!is_freed(second));
	int third = add(recycler, MIB), fourth = add(recycler, MIB);

	assert_that(is_freed(add(recycler, MIB)));
	recycler_expect(recycler, 1);
	recycler_meet_demand(recycler);
	assert_that(is_freed(second) && !is_freed(third));
	recycler_destroy(recycler);
	assert_that(is_freed(third) && is_freed(fourth));
}

Test(recycler, frees_files_that_nobody_needs)
{
	struct recycler *recycler = recycler_create(8 * MIB, 3);
	int file = add(recycler, MIB);

	wait_until(!recycler_expire(recycler));
	assert_that(is_freed(file));
	recycler_destroy(recycler);
}
