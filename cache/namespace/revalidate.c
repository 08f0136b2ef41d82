/* close-to-open: asking the bucket before a name is resolved. */
#include "cache/namespace/private.h"

#include "cache/index/index.h"
#include "cache/index/rename_record.h"
#include "cache/node/settings.h"
#include "cache/node/walk.h"
#include "util/text.h"

/* How long after its upload the release of a closed file is waited for. */
#define RELEASE_WAIT (200 * MILLISECOND)

struct question {
	struct engine *engine;
	struct caller caller;
	struct node *dir;
	const char *name; /* NULL for the whole directory */
	bool deep;
	char prefix[KEY_SIZE];
};

static int pause_for_remote(const struct question *question)
{
	struct engine *engine = question->engine;

	return engine_wait_for_remote(engine, &engine->remote_changed, &question->caller,
	                              question->caller.began + REMOTE_TIMEOUT);
}

/* An answer about a key in doubt is not applied, but makes that key's own check due. Waits. */
static int await_check(void *context, struct node *node)
{
	const struct question *question = context;
	int err = 0;

	if (!node->row.key || !text_starts_with(node->row.key, question->prefix) ||
	    question->engine->read_only)
		return 0;
	node_refresh(question->engine, node);
	while (!err && node->row.queue == QUEUE_DOUBT &&
	       (!node->upload_due || node->retry || node->state & NODE_DISPATCHED))
		err = pause_for_remote(question);
	return err;
}

/* Waits. */
static int ask_once(struct question *question)
{
	struct engine *engine = question->engine;
	const struct caller *caller = &question->caller;
	char key[KEY_SIZE];
	struct node *holder;
	int err = question->name
	                  ? index_revalidate_name(engine, caller, question->dir, question->name)
	                  : index_revalidate_dir(engine, caller, question->dir, question->deep);

	if (err || !dir_prefix(question->dir, question->prefix))
		return err;
	if (!question->name)
		return scan_walk(engine, caller, SCAN_QUEUE, QUEUE_DOUBT, &(struct position){0},
		                 await_check, question);
	if (!text_format(key, sizeof(key), "%s%s", question->prefix, question->name) ||
	    node_with_key(engine, key, &holder))
		return 0;
	err = await_check(question, node_hold(holder));
	node_release(holder);
	return err;
}

/* A brief outage must not fail a program, so the question is repeated until the deadline. Waits. */
static int ask(struct question *question)
{
	int err = ask_once(question);

	while ((err == -EAGAIN || err == -ENXIO) && !(err = pause_for_remote(question)))
		err = ask_once(question);
	if (!err || unless_remote_failed(err) ||
	    (err == -ETIMEDOUT && cancel_check(&question->caller.cancel)))
		return err;
	log_warn("the remote does not say what %s holds, which is close-to-open: %s",
	         node_display_path(question->dir).text, strerror(-err));
	return -EIO;
}

/* A file does not follow the bucket while it has a writer, even one that has closed it. Waits. */
static int await_release(struct engine *engine, const struct caller *caller, struct node *dir,
                         const char *name)
{
	struct node *node = NULL;
	int err = node_child_if_any(engine, dir, name, &node);

	if (err || !node)
		return err;
	node_hold(node);
	while (!err && node->writers && is_synced(node) && node->sent_at_close &&
	       clock_now() < node->sent_at_close + RELEASE_WAIT)
		err = node_wait(engine, node, caller);
	node_release(node);
	return err;
}

int revalidate_name(struct engine *engine, const struct caller *caller, struct node *dir,
                    const char *name)
{
	if (!engine->remote || !node_is_close_to_open(dir))
		return 0;
	struct question question = {engine, caller_begun(caller), dir, .name = name};
	int err = await_release(engine, caller, dir, name);

	return err ? err : ask(&question);
}

int revalidate_dir(struct engine *engine, const struct caller *caller, struct node *dir, bool deep)
{
	if (!engine->remote || !node_is_close_to_open(dir))
		return 0;
	return ask(&(struct question){engine, caller_begun(caller), dir, .deep = deep});
}

void note_name_given(struct node *node)
{
	node->name_never_cached = node->parent && node_is_close_to_open(node->parent);
}

/* Waits. */
static int revalidate_if_cached(struct engine *engine, const struct caller *caller,
                                const struct node *node)
{
	struct node *dir = node->parent;
	char name[NAME_MAX + 1];

	if (node->name_never_cached || !dir || !node_is_close_to_open(dir))
		return 0;
	text_copy(name, sizeof(name), node->row.name);
	int err = revalidate_name(engine, caller, node_hold(dir), name);

	node_release(dir);
	return err;
}

int revalidate_cached_node(struct engine *engine, const struct caller *caller, uint64_t ino)
{
	struct node *node;

	if (!caller->is_kernel || caller->has_handle || !engine->remote ||
	    node_get_live(engine, ino, &node) || !is_linked(node))
		return 0;
	int err = revalidate_if_cached(engine, caller, node_hold(node));
	/* A departed directory would still answer. ESTALE has the kernel look its name up. */
	bool departed = is_dir(node) && !is_linked(node);

	node_release(node);
	return !err && departed ? -ESTALE : err;
}

int revalidate_cached_name(struct engine *engine, const struct caller *caller, uint64_t parent,
                           const char *name)
{
	struct node *dir, *node;

	if (!caller->is_kernel || !engine->remote || dir_get(engine, parent, &dir) ||
	    !node_is_close_to_open(dir) || node_child(engine, dir, name, &node))
		return 0;
	return revalidate_if_cached(engine, caller, node);
}
