#include "util/blocking.h"

static _Thread_local bool forbidden;

void blocking_forbid(void)
{
	assert(!forbidden);
	forbidden = true;
}

void blocking_allow(void)
{
	assert(forbidden);
	forbidden = false;
}

bool blocking_is_allowed(void)
{
	return !forbidden;
}
