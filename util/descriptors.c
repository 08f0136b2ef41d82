#include "util/descriptors.h"

#include "util/text.h"

#include <assert.h>
#include <string.h>
#include <unistd.h>

void descriptors_add(struct descriptors *set, const char *name, int fd)
{
	if (fd < 0)
		return;
	assert(set->count < MAX_DESCRIPTORS_KEPT);
	text_copy(set->names[set->count], DESCRIPTOR_NAME_SIZE, name);
	set->fds[set->count++] = fd;
}

static size_t position_of(const struct descriptors *set, const char *name)
{
	size_t at = 0;

	while (at < set->count && strcmp(set->names[at], name) != 0)
		at++;
	return at;
}

int descriptors_find(const struct descriptors *set, const char *name)
{
	size_t at = position_of(set, name);

	return at < set->count ? set->fds[at] : -1;
}

int descriptors_take(struct descriptors *set, const char *name)
{
	size_t at = position_of(set, name);

	if (at == set->count)
		return -1;
	int fd = set->fds[at];

	set->fds[at] = set->fds[--set->count];
	memmove(set->names[at], set->names[set->count], DESCRIPTOR_NAME_SIZE);
	return fd;
}

void descriptors_close(struct descriptors *set)
{
	while (set->count)
		close(set->fds[--set->count]);
}
