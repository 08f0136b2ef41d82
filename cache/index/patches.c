/*
 * Recognising a new object that still has the pages which a file needs from the old one: that of
 * its own patch, when the answer is late or lost (U7), or a copy in place that a chmod has made.
 */
#include "cache/index/private.h"

#include "cache/node/attributes.h"
#include "cache/node/keys.h"
#include "util/text.h"

static const char *etag_of(const struct node *node)
{
	return node->row.etag ? node->row.etag : "";
}

int index_adopt_object(struct engine *engine, struct node *node, struct problem *problem)
{
	const struct caller caller =
	        caller_until(&engine->background, clock_now() + REMOTE_TIMEOUT);
	struct remote_call call = {.cancel = &caller.cancel};
	struct remote_object object;
	uint64_t mark = node->row.checksum;
	char key[KEY_SIZE], etag[REMOTE_ETAG_SIZE];

	assert_locked(engine);
	text_copy(key, sizeof(key), node->row.key);
	text_copy(etag, sizeof(etag), etag_of(node));
	engine_unlock(engine);
	int err = remote_head(engine->remote, &call, key, &object);

	engine_lock(engine);
	if (!is_tied_to_object(node) || node->row.checksum != mark ||
	    strcmp(node->row.key, key) != 0 || strcmp(etag_of(node), etag) != 0)
		return 0;
	if (err && err != -ENOENT)
		return problem_set(problem, -EAGAIN, "%s", call.problem.text);
	if (err || !strcmp(object.etag, etag))
		return -ESTALE;
	/* After a chmod the row keeps its mark, since a patch may be about to land as well. */
	if (etag[0] && remote_is_retagged(&object, etag, node->row.object_size))
		object.tags.checksum = mark;
	else if (!mark || object.mark != mark)
		return -ESTALE;
	index_mark_changed(engine, key);
	attributes_adopt(engine, node, &object.tags);
	return node_set_object(engine, node, &object);
}
