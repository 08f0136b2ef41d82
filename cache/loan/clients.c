/* Lending a memory file to a client of the library, as a descriptor to read or to fill. */
#include "cache/loan/private.h"

#include "cache/space/quotas.h"
#include "cache/space/space.h"
#include "cache/traffic/traffic.h"

#include <fcntl.h>

/* Opens a descriptor for the client. Waits. */
static int reopen(struct engine *engine, struct memory_file *file, int flags, int *fd)
{
	engine_unlock(engine);
	int err = memory_reopen(file, flags, fd);

	engine_lock(engine);
	return err;
}

int engine_lend(struct handle *handle, uint64_t to_read, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	engine_lock(engine);
	/* Making room may release the lock, so the file is checked again after that. */
	if (!node_is_lendable(node) || !loan_make_room(engine, node, node->row.size) ||
	    !node_is_lendable(node))
		return unlock_and_return(engine, -EAGAIN);
	loan_begin(engine, node, node->row.size);
	int err = reopen(engine, node->content.resident->file, O_RDONLY, fd);

	loan_user_left(engine, node->content.resident);
	traffic_count_read(engine, node, err ? 0 : to_read);
	return unlock_and_return(engine, err);
}

/* Returns with room for the loan and in both budgets, or gives -EAGAIN if B4 forbids it. Waits. */
static int await_writable_room(struct engine *engine, const struct caller *caller,
                               struct node *node, uint64_t bytes)
{
	int err = 0;

	while (!err) {
		memory_measure(engine);
		if (!quota_allows_loan(node, bytes) || !loan_make_room(engine, node, bytes))
			return -EAGAIN;
		if (!quota_has_room(node, bytes))
			err = quota_await_room(engine, caller, node, bytes);
		else if (node->class != CLASS_CACHE && !disk_has_room(engine, bytes))
			err = disk_await_room(engine, caller, node, bytes);
		else if (!memory_has_room(engine, node, bytes))
			err = memory_await_room(engine, caller, node, bytes);
		else
			break;
	}
	return err;
}

/*
 * The daemon allocates the pages, because each stays charged to the cgroup of whoever did. It also
 * caps the file's size, which the client's descriptor could grow. Waits.
 */
static int allocate_pages(struct engine *engine, const struct caller *caller, struct node *node)
{
	struct memory_file *file = node->content.resident->file;
	uint64_t size = node->row.size;
	int64_t full_since = 0;
	int err;

	do {
		engine_unlock(engine);
		err = memory_allocate(file, 0, size);
		if (!err)
			memory_cap_size(file, size);
		engine_lock(engine);
	} while (err == -ENOSPC &&
	         !(err = memory_await_eviction(engine, caller, node, size, &full_since)));
	return err;
}

int engine_lend_writable(struct handle *handle, const struct caller *caller, uint64_t size, int *fd)
{
	struct engine *engine = handle->engine;
	struct node *node = handle->node;

	engine_lock(engine);
	if (!(node->state & NODE_ANONYMOUS) || node->row.size || node->content.resident)
		return unlock_and_return(engine, -EINVAL);
	int err =
	        !size || size > engine->memory_budget.limit
	                ? -EAGAIN
	                : await_writable_room(engine, caller, node, memory_footprint(engine, size));

	if (err)
		return unlock_and_return(engine, err);
	node->row.size = size;
	err = resident_file_make(engine, node);
	for (uint32_t index = 0; !err && index < pages_in(size); index++)
		err = page_adopt(engine, node, index);
	if (err)
		return unlock_and_return(engine, err);
	content_changed(engine, node);
	handle->lent_writable = true;
	traffic_count_written(engine, node, size);
	loan_begin(engine, node, size);
	err = allocate_pages(engine, caller, node);
	return unlock_and_return(
	        engine, err ? err : reopen(engine, node->content.resident->file, O_RDWR, fd));
}

int loan_take_back(struct handle *handle)
{
	struct engine *engine = handle->engine;
	struct resident_file *resident = handle->node->content.resident;

	assert_locked(engine);
	engine_unlock(engine);
	int err = memory_remove_cap(resident->file);

	engine_lock(engine);
	if (err)
		return err;
	handle->lent_writable = false;
	resident->loan.users--;
	loan_end(engine, resident, resident->loan.serial);
	return 0;
}
