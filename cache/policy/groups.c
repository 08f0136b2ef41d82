/* The groups: one of new files for each kind of request, and then pairs by the count of uses. */
#include "cache/policy/groups.h"

#include <assert.h>

#define SOME_BLOCKS 5
#define MANY_BLOCKS 12

/* Files used 2, 3, 4, 5-6, 7-12 and more times have a pair of groups each. */
static const uint8_t pair_by_uses[MANY_USES + 1] = {[2] = 0, 1, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5};

static_assert(REQUEST_KINDS + 2 * 6 == GROUP_ADMITTED, "every group has a number");

/* Each use makes the next more likely, and a request that adds much makes it less so. */
const double group_priors[HAZARD_GROUPS] = {
        1, 0.3, 2, 1, 1, 2,   1, 1,               /* new files, by enum request_kind */
        2, 1.5, 3, 2, 4, 2.5, 5, 3, 6, 3.5, 7, 7, /* the pairs */
        1,                                        /* admitted files */
};

enum request_kind request_kind_of(uint32_t added, bool extends)
{
	return (extends ? REQUEST_EXTENDS_FEW : REQUEST_STARTS_FEW) + (added >= SOME_BLOCKS) +
	       (added >= MANY_BLOCKS);
}

static bool added_more_than_few(enum request_kind request)
{
	return request > REQUEST_STARTS_FEW && request != REQUEST_EXTENDS_FEW;
}

unsigned group_for(unsigned uses, enum request_kind request)
{
	if (uses <= 1)
		return request;
	/* One request says nothing of a block that many share. */
	return REQUEST_KINDS + 2 * pair_by_uses[uses] +
	       (uses < MANY_USES && added_more_than_few(request));
}
