/* Recognising the object that a patch has made, when its answer is late or lost (U7). */
#include "cache/index/private.h"

#include "cache/node/keys.h"
#include "util/text.h"

int index_adopt_patch(struct engine *engine, struct node *node, struct problem *problem)
{
	const struct caller caller =
	        caller_until(&engine->background, clock_now() + REMOTE_TIMEOUT);
	struct remote_call call = {.cancel = &caller.cancel};
	struct remote_object object;
	uint64_t mark = node->row.checksum;
	char key[KEY_SIZE];

	assert_locked(engine);
	text_copy(key, sizeof(key), node->row.key);
	engine_unlock(engine);
	int err = remote_head(engine->remote, &call, key, &object);

	engine_lock(engine);
	if (!patch_may_have_landed(node) || node->row.checksum != mark ||
	    strcmp(node->row.key, key) != 0)
		return 0;
	if (err && err != -ENOENT)
		return problem_set(problem, -EAGAIN, "%s", call.problem.text);
	if (err || object.mark != mark)
		return -ESTALE;
	index_mark_changed(engine, key);
	return node_set_object(engine, node, &object);
}
