/* Comparing the options of a server with those of the one that it is to replace. */
#include "fs/options/options.h"

#include "util/text.h"

static bool same_flags(const struct text_list *a, const struct text_list *b)
{
	bool same = a->count == b->count;

	for (size_t i = 0; same && i < a->count; i++)
		same = text_equal(a->items[i], b->items[i]);
	return same;
}

/* The kernel has been told of these, or has files open in them, or clients know them. */
const char *options_find_fixed_change(const struct options *a, const struct options *b)
{
	if (!text_equal(a->memory_dir, b->memory_dir))
		return "--memory-dir";
	if (!text_equal(a->socket, b->socket))
		return "--socket";
	if (a->passthrough != b->passthrough)
		return "--passthrough";
	if (a->page_cache != b->page_cache)
		return "--page-cache";
	return same_flags(&a->mount_flags, &b->mount_flags) ? NULL : "the flags of -o";
}

bool options_share_remote(const struct options *a, const struct options *b)
{
	return text_equal(a->remote, b->remote) && text_equal(a->endpoint, b->endpoint) &&
	       text_equal(a->region, b->region) && text_equal(a->profile, b->profile) &&
	       a->anonymous == b->anonymous;
}
