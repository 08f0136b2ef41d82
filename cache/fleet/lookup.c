/* Asking the cluster for names that are missing here, one at a time or for a batch (G5). */
#include "cache/fleet/private.h"

#include "cache/index/index.h"
#include "util/text.h"

/* A path to ask about, of whose directories the first `known` bytes exist here. */
struct question {
	char path[KEY_SIZE];
	size_t known;
};

static bool has_live_holder(struct fleet *fleet, const struct node *node)
{
	for (size_t i = 0; i < SHARING_HOLDERS && node->sharing.holders[i]; i++)
		if (!peer_is_failing(fleet->peers, node->sharing.holders[i]))
			return true;
	return false;
}

/* Whether it is a copy that nobody can supply. */
static bool is_stranded(struct fleet *fleet, const struct node *node)
{
	return is_peer_copy(node) && content_source(node) == TIER_REMOTE &&
	       !has_live_holder(fleet, node);
}

static bool is_doubtful(struct engine *engine, const struct node *node)
{
	char path[KEY_SIZE];

	if (!is_file(node) || node->writers || !node->content.origin_limit)
		return false;
	if (is_peer_copy(node))
		return is_stranded(engine->fleet, node);
	if (clock_now() - node->sharing.asked_at < ANSWER_LIFETIME ||
	    content_source(node) != TIER_REMOTE)
		return false;
	/* A listing may have brought back an object that is about to be replaced or deleted. */
	return remote_failing(engine->remote) ||
	       (!node_timestamp(node) && shared_path(engine, node, path) &&
	        invalidation_of(engine->fleet, path).everywhere);
}

bool fleet_should_ask(struct engine *engine, const struct caller *caller, const struct node *dir,
                      const struct node *node)
{
	if (dir->class != CLASS_CACHE || (node && !is_doubtful(engine, node)))
		return false;
	return !caller->looked_ahead_at || clock_now() - caller->looked_ahead_at >= ANSWER_LIFETIME;
}

/* Whether the directory is still where the question has it. `name` is the end of `path`. */
static bool is_in_place(const struct node *dir, const char *path, const char *name)
{
	size_t length = excess((size_t)(name - path), 1);
	char found[KEY_SIZE];

	return !node_path(dir, found, sizeof(found)) && strlen(found) == length &&
	       !memcmp(found, path, length);
}

/* Applies the answer for one entry of a held directory. Returns the entry, or NULL. Waits. */
static struct node *apply_entry(struct engine *engine, const struct inquiry *inquiry,
                                struct node *dir, const char *path, const char *name)
{
	struct fleet *fleet = engine->fleet;
	struct verdict verdict;
	struct node *node;
	bool answered;

	/* If the file goes, perhaps during a wait, what was found before that no longer counts. */
	do {
		if (node_child_if_any(engine, dir, name, &node) || !is_linked(dir))
			return NULL;
		node_refresh(engine, dir);
		if (dir->class != CLASS_CACHE || (node && !is_file(node)) ||
		    !is_in_place(dir, path, name))
			return node;
		answered = inquiry_judge(fleet, inquiry, path, &verdict);
	} while (answered && node && !verdict_apply(engine, node, &verdict));
	if (answered && !node && verdict.latest.kind) {
		if (copy_make(engine, dir, name, &verdict.latest, &node))
			return NULL;
		copy_settle_by_record(engine, node_hold(node), &verdict.latest);
		node_release(node);
	}
	if (!node || !is_file(node) || !is_linked(node))
		return node;
	inquiry_take_holders(fleet, inquiry, path, node);
	if (is_stranded(fleet, node) && !node->handles)
		node_remove(engine, node, true);
	return node;
}

/* Waits. */
static void apply_answer(struct engine *engine, const struct inquiry *inquiry,
                         struct question *question)
{
	struct node *node = root_node(engine);
	char *path = question->path;

	for (char *name = path; node && is_dir(node);) {
		char *slash = strchr(name, '/');
		struct node *dir = node_hold(node);

		if (slash)
			*slash = '\0';
		node = apply_entry(engine, inquiry, dir, path, name);
		node_release(dir);
		if (!slash)
			break;
		*slash = '/';
		name = slash + 1;
	}
}

/* Waits. */
static void ask(struct engine *engine, const struct caller *caller, struct question *questions,
                size_t count)
{
	struct inquiry inquiry = {0};

	if (cluster_is_up(engine->fleet->cluster)) {
		caller_blocks(caller);
		engine_unlock(engine);
		for (size_t i = 0; i < count; i++)
			inquiry_add_path(&inquiry, questions[i].path, questions[i].known);
		inquiry_send(engine->fleet, &inquiry, &caller->cancel);
		engine_lock(engine);
	}
	/* Other threads get the lock between the answers of a batch. */
	for (size_t i = 0; i < count; i++) {
		if (i) {
			engine_unlock(engine);
			engine_lock(engine);
		}
		apply_answer(engine, &inquiry, &questions[i]);
	}
	inquiry_free(&inquiry);
}

void fleet_ask(struct engine *engine, const struct caller *caller, struct node *dir,
               const char *name)
{
	struct question question = {.known = node_path_length(dir)};
	char path[KEY_SIZE];

	assert_locked(engine);
	if (!node_path(dir, path, sizeof(path)) &&
	    text_format(question.path, sizeof(question.path), "%s%s%s", path, path[0] ? "/" : "",
	                name))
		ask(engine, caller, &question, 1);
}

/* Adds the components of `more` to the path, but for empty ones and dots. */
static bool extend_path(char path[KEY_SIZE], const char *more)
{
	for (size_t used = strlen(path), length; *more; more += length + (more[length] == '/')) {
		length = strcspn(more, "/");
		if (!length || (length == 1 && *more == '.'))
			continue;
		if (!text_format(path + used, KEY_SIZE - used, "%s%.*s", used ? "/" : "",
		                 (int)length, more))
			return false;
		used += strlen(path + used);
	}
	return true;
}

/* Whether the cluster may know more about the question's path, whose `known` it sets. Waits. */
static bool is_open_question(struct engine *engine, struct question *question)
{
	struct node *node = key_nearest_node(engine, question->path);
	const struct caller anew = {0};

	if (!node)
		return false;
	node_refresh(engine, node);
	question->known = node_path_length(node);
	if (question->known == strlen(question->path))
		return node->parent && fleet_should_ask(engine, &anew, node->parent, node);
	return is_dir(node) && fleet_should_ask(engine, &anew, node, NULL);
}

int64_t engine_look_ahead(struct engine *engine, const struct caller *caller, const char *base,
                          const char *const *paths, size_t count)
{
	struct question *questions =
	        engine->fleet && count ? malloc(count * sizeof(*questions)) : NULL;
	size_t open = 0;

	if (!questions)
		return 0;
	for (size_t i = 0; i < count; i++) {
		struct question *question = &questions[open];

		question->path[0] = '\0';
		if (!extend_path(question->path, base) || !extend_path(question->path, paths[i]))
			continue;
		engine_lock(engine);
		open += is_open_question(engine, question);
		engine_unlock(engine);
	}
	if (open) {
		engine_lock(engine);
		ask(engine, caller, questions, open);
		engine_unlock(engine);
	}
	free(questions);
	return clock_now();
}
