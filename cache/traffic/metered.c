/* The figures of the directories that have settings, for the metrics. */
#include "cache/traffic/private.h"

#include "cache/node/accounts.h"
#include "cache/node/attributes.h"
#include "cache/node/tree.h"

/* Whether every user may list each directory above, and so could learn the path anyway. */
static bool has_public_path(const struct node *dir)
{
	const mode_t everyone = S_IRGRP | S_IXGRP | S_IROTH | S_IXOTH;

	for (dir = dir->parent; dir; dir = dir->parent)
		if ((dir->row.mode & everyone) != everyone || attributes_are_provisional(dir))
			return false;
	return true;
}

static void describe(const struct engine *engine, const struct account *account,
                     struct metered_directory *out)
{
	*out = (struct metered_directory){
	        .ino = account->ino,
	        .traffic = traffic_of(engine, account->dir),
	        .local_bytes = account_local_bytes(account),
	        .remote_bytes = account->total.remote_bytes,
	        .max_size_bytes = account->max_size,
	        .remote_size_bytes = account->remote_size,
	};
	out->has_path = has_public_path(account->dir) &&
	                node_path(account->dir, out->path, sizeof(out->path)) == 0;
}

size_t engine_metered_directories(struct engine *engine,
                                  struct metered_directory out[MAX_METERED_DIRECTORIES])
{
	size_t count = 0;

	engine_lock(engine);
	each_account (account, engine) {
		if (count == MAX_METERED_DIRECTORIES)
			break;
		if (account->active && account->dir && is_linked(account->dir))
			describe(engine, account, &out[count++]);
	}
	engine_unlock(engine);
	return count;
}
