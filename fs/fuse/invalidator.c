#include "fs/fuse/invalidator.h"

#include "fs/fuse/cookies.h"
#include "fs/fuse/locks.h"
#include "util/blocking.h"
#include "util/log.h"
#include "util/text.h"
#include "util/thread.h"

#include <linux/close_range.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* When a queue is full, further changes are left to expire by the kernel's own timeouts. */
#define MAX_INODES 65536
#define MAX_NAMES 16384
#define BATCH 256

struct stale_name {
	uint64_t parent;
	char name[NAME_MAX + 1];
};

struct inode_queue {
	size_t count;
	uint64_t inodes[MAX_INODES];
};

struct invalidator {
	struct fuse_session *session;
	struct engine *engine;
	struct handle_table *dirs;

	/* Held from taking inodes off the queue until they are sent. Taken before thread.lock. */
	pthread_mutex_t flush_lock;

	struct stoppable thread; /* its lock guards the rest; taken after the engine's */
	bool asleep;
	struct inode_queue attributes, pages;
	size_t name_count;
	struct stale_name names[MAX_NAMES];
};

static void enqueue(struct invalidator *invalidator, struct inode_queue *queue, uint64_t ino)
{
	pthread_mutex_lock(&invalidator->thread.lock);
	if (queue->count < MAX_INODES && !(queue->count && queue->inodes[queue->count - 1] == ino))
		queue->inodes[queue->count++] = ino;
	if (invalidator->asleep)
		pthread_cond_signal(&invalidator->thread.changed);
	pthread_mutex_unlock(&invalidator->thread.lock);
}

static void attributes_changed(void *context, uint64_t ino)
{
	struct invalidator *invalidator = context;

	enqueue(invalidator, &invalidator->attributes, ino);
}

static void drop_pages(void *context, uint64_t ino)
{
	struct invalidator *invalidator = context;

	enqueue(invalidator, &invalidator->pages, ino);
}

static void name_gone(void *context, uint64_t parent, const char *name)
{
	struct invalidator *invalidator = context;

	pthread_mutex_lock(&invalidator->thread.lock);
	if (invalidator->name_count < MAX_NAMES) {
		struct stale_name *stale = &invalidator->names[invalidator->name_count++];

		stale->parent = parent;
		text_copy(stale->name, sizeof(stale->name), name);
	}
	pthread_cond_signal(&invalidator->thread.changed);
	pthread_mutex_unlock(&invalidator->thread.lock);
}

static bool is_open(void *context, uint64_t dir)
{
	return streams_include(((struct invalidator *)context)->dirs, dir);
}

/* -ENOENT is normal: the kernel has never cached the name or inode, or has forgotten it. */
static void log_failure(int err)
{
	if (err && err != -ENOENT)
		log_debug("the kernel's cache was not invalidated: %s", strerror(-err));
}

void invalidator_flush(struct invalidator *invalidator)
{
	assert_may_block();
	pthread_mutex_lock(&invalidator->flush_lock);
	for (size_t count = BATCH; count == BATCH;) {
		uint64_t batch[BATCH];

		pthread_mutex_lock(&invalidator->thread.lock);
		count = min_u64(invalidator->attributes.count, BATCH);
		invalidator->attributes.count -= count;
		memcpy(batch, invalidator->attributes.inodes + invalidator->attributes.count,
		       count * sizeof(*batch));
		pthread_mutex_unlock(&invalidator->thread.lock);
		/*
		 * Invalidating only attributes takes no lock in the kernel, so it cannot deadlock.
		 */
		for (size_t i = 0; i < count; i++)
			log_failure(fuse_lowlevel_notify_inval_inode(invalidator->session, batch[i],
			                                             -1, 0));
	}
	pthread_mutex_unlock(&invalidator->flush_lock);
}

/*
 * In some kernels no signal ends the wait for a directory's lock. If the server is killed then,
 * this thread lives until the next server has answered the request that holds the lock. So it must
 * not keep the server's descriptors open, whose end lets that next server start. Nor may it keep
 * stdout and stderr, as whoever reads those would wait on after the daemon has left the terminal.
 */
static void leave_descriptors(const struct invalidator *invalidator)
{
	unsigned device = (unsigned)fuse_session_fd(invalidator->session);

	/* The C library has no wrapper before glibc 2.34. */
	if (syscall(SYS_close_range, device + 1, ~0U, CLOSE_RANGE_UNSHARE) ||
	    syscall(SYS_close_range, 0, device - 1, 0))
		log_warn("a crash may leave the mount hanging, as close_range() fails: %s",
		         strerror(errno));
}

static void *run_invalidator(void *argument)
{
	struct invalidator *invalidator = argument;

	leave_descriptors(invalidator);
	pthread_mutex_lock(&invalidator->thread.lock);
	while (!invalidator->thread.stopping) {
		struct stale_name stale = {0};
		struct inode_queue *pages = &invalidator->pages;
		bool has_work = invalidator->name_count || pages->count;

		invalidator->asleep = !has_work && !invalidator->attributes.count;
		/* The pause gathers a batch, and lets a reply that is in flight arrive first. */
		if (!has_work)
			clock_cond_wait(&invalidator->thread.changed, &invalidator->thread.lock,
			                invalidator->asleep ? 0 : clock_now() + MILLISECOND);
		if (invalidator->asleep)
			continue;
		if (invalidator->name_count)
			stale = invalidator->names[--invalidator->name_count];
		uint64_t uncached = pages->count ? pages->inodes[--pages->count] : 0;

		pthread_mutex_unlock(&invalidator->thread.lock);
		invalidator_flush(invalidator);
		if (stale.parent)
			log_failure(fuse_lowlevel_notify_inval_entry(invalidator->session,
			                                             stale.parent, stale.name,
			                                             strlen(stale.name)));
		/* This waits for the pages' locks, so only this thread may do it. */
		if (uncached)
			log_failure(fuse_lowlevel_notify_inval_inode(invalidator->session, uncached,
			                                             0, 0));
		pthread_mutex_lock(&invalidator->thread.lock);
	}
	pthread_mutex_unlock(&invalidator->thread.lock);
	return NULL;
}

int invalidator_start(struct mount *mount, struct invalidator **out)
{
	struct invalidator *invalidator = calloc(1, sizeof(*invalidator));

	if (!invalidator)
		return -ENOMEM;
	invalidator->session = mount->session;
	invalidator->engine = mount->engine;
	invalidator->dirs = &mount->dirs;
	pthread_mutex_init(&invalidator->flush_lock, NULL);
	int err = stoppable_start(&invalidator->thread, "invalidate", run_invalidator, invalidator);

	if (err) {
		free(invalidator);
		return err;
	}
	engine_watch(mount->engine,
	             &(struct engine_watcher){attributes_changed, name_gone, invalidator, is_open,
	                                      file_is_locked, mount->config.device, drop_pages});
	*out = invalidator;
	return 0;
}

void invalidator_stop(struct invalidator *invalidator)
{
	engine_watch(invalidator->engine, NULL);
	stoppable_stop(&invalidator->thread);
	free(invalidator);
}
