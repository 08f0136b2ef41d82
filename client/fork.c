/* Keeps clients usable in a forked child, and drops the parent's connections and jobs there. */
#include "client/client.h"

#include "util/thread.h"

/* Lock order: fork_lock, clients_lock, a client's lock. */
static pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER; /* guards clients */
static struct list clients = {&clients, &clients};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static int once_status;

static void before_fork(void)
{
	pthread_rwlock_wrlock(&fork_lock);
	pthread_mutex_lock(&clients_lock);
	list_each (link, &clients)
		pthread_mutex_lock(&CONTAINER_OF(link, struct tierfs, link)->lock);
}

static void unlock_all(void)
{
	list_each (link, &clients)
		pthread_mutex_unlock(&CONTAINER_OF(link, struct tierfs, link)->lock);
	pthread_mutex_unlock(&clients_lock);
}

static void in_parent(void)
{
	unlock_all();
	pthread_rwlock_unlock(&fork_lock);
}

static void in_child(void)
{
	list_each (link, &clients) {
		struct tierfs *client = CONTAINER_OF(link, struct tierfs, link);

		thread_cond_init(&client->changed);
		pool_close_all(client);
		jobs_abandon(client);
	}
	in_parent();
	/*
	 * The lock records its owner's thread id and its waiters, none of which exist in the child.
	 */
	fork_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static void install(void)
{
	once_status = -pthread_atfork(before_fork, in_parent, in_child);
}

int fork_register(struct tierfs *client)
{
	pthread_once(&once, install);
	if (once_status)
		return once_status;
	pthread_mutex_lock(&clients_lock);
	list_append(&clients, &client->link);
	pthread_mutex_unlock(&clients_lock);
	return 0;
}

void fork_unregister(struct tierfs *client)
{
	pthread_mutex_lock(&clients_lock);
	list_remove(&client->link);
	pthread_mutex_unlock(&clients_lock);
}

void fork_block(void)
{
	pthread_rwlock_rdlock(&fork_lock);
}

void fork_unblock(void)
{
	pthread_rwlock_unlock(&fork_lock);
}
