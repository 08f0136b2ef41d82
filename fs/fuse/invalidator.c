#include "fs/fuse/invalidator.h"

#include "util/blocking.h"
#include "util/log.h"
#include "util/text.h"
#include "util/thread.h"

#include <stdlib.h>
#include <string.h>

/* What does not fit is left to the kernel's own timeouts. */
#define MOST_INODES 65536
#define MOST_NAMES 256
#define BATCH 256

struct gone_name {
	uint64_t parent;
	char name[NAME_MAX + 1];
};

struct invalidator {
	struct fuse_session *session;
	struct engine *engine;

	pthread_mutex_t draining; /* held while inodes are taken and not yet sent; before `lock` */

	struct stoppable thread; /* its lock guards the rest; taken after the engine's */
	bool asleep;
	size_t inode_count, name_count;
	uint64_t inodes[MOST_INODES];
	struct gone_name names[MOST_NAMES];
};

static void attributes_changed(void *context, uint64_t ino)
{
	struct invalidator *invalidator = context;

	pthread_mutex_lock(&invalidator->thread.lock);
	size_t count = invalidator->inode_count;

	if (count < MOST_INODES && !(count && invalidator->inodes[count - 1] == ino))
		invalidator->inodes[invalidator->inode_count++] = ino;
	if (invalidator->asleep)
		pthread_cond_signal(&invalidator->thread.changed);
	pthread_mutex_unlock(&invalidator->thread.lock);
}

static void name_gone(void *context, uint64_t parent, const char *name)
{
	struct invalidator *invalidator = context;

	pthread_mutex_lock(&invalidator->thread.lock);
	if (invalidator->name_count < MOST_NAMES) {
		struct gone_name *gone = &invalidator->names[invalidator->name_count++];

		gone->parent = parent;
		text_copy(gone->name, sizeof(gone->name), name);
	}
	pthread_cond_signal(&invalidator->thread.changed);
	pthread_mutex_unlock(&invalidator->thread.lock);
}

/* The kernel has usually never heard of the thing, or has forgotten it. */
static void check(int err)
{
	if (err && err != -ENOENT)
		log_debug("the kernel's cache was not invalidated: %s", strerror(-err));
}

void invalidator_settle(struct invalidator *invalidator)
{
	assert_may_block();
	pthread_mutex_lock(&invalidator->draining);
	for (size_t count = BATCH; count == BATCH;) {
		uint64_t batch[BATCH];

		pthread_mutex_lock(&invalidator->thread.lock);
		count = min_u64(invalidator->inode_count, BATCH);
		invalidator->inode_count -= count;
		memcpy(batch, invalidator->inodes + invalidator->inode_count,
		       count * sizeof(*batch));
		pthread_mutex_unlock(&invalidator->thread.lock);
		/* Attributes alone take no lock in the kernel. */
		for (size_t i = 0; i < count; i++)
			check(fuse_lowlevel_notify_inval_inode(invalidator->session, batch[i], -1,
			                                       0));
	}
	pthread_mutex_unlock(&invalidator->draining);
}

static void *run(void *argument)
{
	struct invalidator *invalidator = argument;

	pthread_mutex_lock(&invalidator->thread.lock);
	while (!invalidator->thread.stopping) {
		struct gone_name gone = {0};

		invalidator->asleep = !invalidator->inode_count && !invalidator->name_count;
		/* The pause gathers a batch, and lets a reply on its way arrive first. */
		if (!invalidator->name_count)
			clock_cond_wait(&invalidator->thread.changed, &invalidator->thread.lock,
			                invalidator->asleep ? 0 : clock_now() + MILLISECOND);
		if (invalidator->asleep)
			continue;
		if (invalidator->name_count)
			gone = invalidator->names[--invalidator->name_count];
		pthread_mutex_unlock(&invalidator->thread.lock);
		invalidator_settle(invalidator);
		if (gone.parent)
			check(fuse_lowlevel_notify_inval_entry(invalidator->session, gone.parent,
			                                       gone.name, strlen(gone.name)));
		pthread_mutex_lock(&invalidator->thread.lock);
	}
	pthread_mutex_unlock(&invalidator->thread.lock);
	return NULL;
}

int invalidator_start(struct fuse_session *session, struct engine *engine, struct invalidator **out)
{
	struct invalidator *invalidator = calloc(1, sizeof(*invalidator));

	if (!invalidator)
		return -ENOMEM;
	invalidator->session = session;
	invalidator->engine = engine;
	pthread_mutex_init(&invalidator->draining, NULL);
	int err = stoppable_start(&invalidator->thread, "invalidate", run, invalidator);

	if (err) {
		free(invalidator);
		return err;
	}
	engine_watch(engine, &(struct engine_watcher){attributes_changed, name_gone, invalidator});
	*out = invalidator;
	return 0;
}

void invalidator_stop(struct invalidator *invalidator)
{
	engine_watch(invalidator->engine, NULL);
	stoppable_stop(&invalidator->thread);
	free(invalidator);
}
