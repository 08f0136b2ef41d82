/* What a directory holds, and what its bounds leave, as tierctl and statfs() show it. */
#include "cache/admin/private.h"

#include "cache/node/accounts.h"

static uint64_t staying_bytes(const struct account *account)
{
	return account_local_bytes(account) - account->total.local_bytes[USAGE_DROPPABLE];
}

int engine_usage(struct engine *engine, uint64_t dir, struct dir_usage *out)
{
	struct node *node;

	engine_lock(engine);
	int err = node_get_live(engine, dir, &node);
	const struct account *account = err || !is_dir(node) ? NULL : node->account;

	if (!account || !account->active)
		return unlock_and_return(engine, err ? err : -ENODATA);
	*out = (struct dir_usage){
	        .local_bytes = account_local_bytes(account),
	        .droppable_bytes = account->total.local_bytes[USAGE_DROPPABLE],
	        .remote_bytes = account->total.remote_bytes,
	};
	return unlock_and_return(engine, 0);
}

void engine_bound_statfs(struct engine *engine, uint64_t ino, struct statvfs *numbers)
{
	uint64_t size = UINT64_MAX, room = UINT64_MAX;
	struct node *node;

	engine_lock(engine);
	/* The numbers of the whole mount will do for a node that cannot be found. */
	bool found = accounts_of(engine)->bounds && !node_get(engine, ino, &node);

	each_bound (bound, found ? account_of(node) : NULL) {
		size = min_u64(size, bound->max_size);
		room = min_u64(room, excess(bound->max_size, staying_bytes(bound)));
		numbers->f_blocks = size / numbers->f_frsize;
		/* A disk that has less room lowers what is available, and adds nothing to the use.
		 */
		numbers->f_bfree = room / numbers->f_frsize;
		numbers->f_bavail = min_u64(numbers->f_bavail, numbers->f_bfree);
	}
	engine_unlock(engine);
}
