/* Writing and deleting a directory's extension (node/extension.h). */
#include "cache/upload/private.h"

#include "cache/index/index.h"
#include "cache/node/commit.h"
#include "cache/node/extension.h"

int extension_delete(struct engine *engine, const char *settings_key, struct remote_call *call)
{
	char key[KEY_SIZE];
	const char *keys[] = {key};
	int outcome;

	if (!extension_key(engine, settings_key, key))
		return 0;
	engine_unlock(engine);
	int err = remote_remove(engine->remote, call, keys, 1, &outcome);

	engine_lock(engine);
	index_mark_changed(engine, key);
	if (!err)
		index_publish(engine, key, NULL);
	return err;
}

int extension_send(struct engine *engine, struct node *dir, const struct node *target,
                   struct remote_call *call)
{
	struct remote_tags tags = {.writer = stored_facts(engine)->node_id};
	uint64_t revision = dir->content.revision;
	struct remote_object object;
	char key[KEY_SIZE];

	if (!is_dir(dir) || !extension_key(engine, target->row.key, key))
		return 0;
	/*
	 * Settings that are new at this key must not take over an earlier directory's extension.
	 * There may be one even if the key is free, since 0.1.0 leaves them behind.
	 */
	if (!extension_text(dir)) {
		int err = target != dir ? extension_delete(engine, target->row.key, call) : 0;

		/* Credentials that may not delete can still give a directory its first settings. */
		return err == -EACCES && !target->row.etag ? 0 : err;
	}
	char *text = strdup(extension_text(dir));

	if (!text)
		return -ENOMEM;
	engine_unlock(engine);
	int err = remote_put_bytes(engine->remote, call, key, text, strlen(text), &tags, &object);

	engine_lock(engine);
	index_mark_changed(engine, key);
	if (!err)
		index_publish(engine, key, &object);
	if (!err && dir->content.revision == revision)
		err = extension_store(engine, dir, text, &object);
	free(text);
	return err;
}
