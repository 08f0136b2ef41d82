/* The pages of deleted files that the memory tier holds on to. */
#include "backends/memory_spares.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <unistd.h>

/* The write end of a pipe stands in for a file: the read end shows when it is closed. */
static int add(struct spares *spares, uint64_t bytes)
{
	int ends[2];

	assert_sys(pipe2(ends, O_NONBLOCK | O_CLOEXEC));
	spares_add(spares, ends[1], bytes);
	return ends[0];
}

static bool is_freed(int watch)
{
	char byte;

	return read(watch, &byte, 1) == 0;
}

Test(spares, are_freed_as_pages_are_needed_and_stay_within_their_bounds)
{
	struct spares *spares = spares_create(8 * MIB, 3);
	int first = add(spares, 4 * MIB), second = add(spares, 4 * MIB);

	assert_that(is_freed(add(spares, MIB)));
	spares_expect(spares, MIB);
	assert_that(!is_freed(first));
	spares_pay(spares);
	assert_that(is_freed(first) && !is_freed(second));
	spares_expect(spares, 3 * MIB);
	spares_pay(spares);
	assert_that(!is_freed(second));
	int third = add(spares, MIB), fourth = add(spares, MIB);

	assert_that(is_freed(add(spares, MIB)));
	spares_expect(spares, 1);
	spares_pay(spares);
	assert_that(is_freed(second) && !is_freed(third));
	spares_destroy(spares);
	assert_that(is_freed(third) && is_freed(fourth));
}

Test(spares, that_nobody_needs_expire)
{
	struct spares *spares = spares_create(8 * MIB, 3);
	int spare = add(spares, MIB);

	wait_until(!spares_expire(spares));
	assert_that(is_freed(spare));
	spares_destroy(spares);
}
