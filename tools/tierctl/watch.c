/* The pace of the commands that repeat their screen. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/tierctl.h"
#include "util/clock.h"
#include "util/units.h"

#include <time.h>

#define MIN_INTERVAL (100 * MILLISECOND)

int watch_check_interval(const struct arguments *arguments, bool repeats)
{
	if (has_flag(arguments, FLAG_INTERVAL) &&
	    (!repeats || arguments->flags[FLAG_INTERVAL].number < MIN_INTERVAL))
		return screen_fail(EXIT_USAGE, "--interval goes with --watch, and is at least %s",
		                   units_time(MIN_INTERVAL).text);
	return EXIT_SUCCESS;
}

bool watch_pause(const struct arguments *arguments)
{
	int64_t interval = has_flag(arguments, FLAG_INTERVAL)
	                           ? arguments->flags[FLAG_INTERVAL].number
	                           : SECOND;

	if (fflush(stdout))
		return false;
	nanosleep(&(struct timespec){interval / SECOND, interval % SECOND}, NULL);
	return true;
}
