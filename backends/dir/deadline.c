/*
 * Deadlines for a folder. A system call on a share that hangs cannot be cancelled, so a call with a
 * deadline makes its system calls on another thread, and leaves that behind when the time is up.
 */
#include "backends/dir/private.h"

#include "util/thread.h"

#include <stdlib.h>
#include <string.h>

/* With so many threads left behind, calls fail at once until some of those have returned. */
#define MAX_ABANDONED 256

/* It belongs to the caller until it is abandoned, and from then on to its thread. */
struct task {
	struct dir *dir;
	const struct dir_operation *operation;
	struct cancel cancel;
	struct remote_call call;
	int err;

	pthread_mutex_t lock; /* guards the changes of the two flags, of which only one is set */
	pthread_cond_t ended;
	bool done;
	atomic_bool abandoned;

	max_align_t state[];
};

static void task_free(struct task *task)
{
	pthread_cond_destroy(&task->ended);
	pthread_mutex_destroy(&task->lock);
	free(task);
}

static bool is_abandoned(void *context)
{
	return ((struct task *)context)->abandoned;
}

static void *run_task(void *context)
{
	struct task *task = context;
	struct dir *dir = task->dir;

	task->err = task->operation->run(dir, &task->call, task->state);
	pthread_mutex_lock(&task->lock);
	bool abandoned = task->abandoned;

	task->done = !abandoned;
	pthread_cond_signal(&task->ended);
	pthread_mutex_unlock(&task->lock);
	if (!abandoned)
		return NULL;
	if (task->operation->discard)
		task->operation->discard(dir, task->state);
	task_free(task);
	dir->abandoned--;
	remote_close(&dir->remote);
	return NULL;
}

/* Returns 0 once the task is done, or the call's error after abandoning it. */
static int await_task(struct task *task, struct remote_call *call)
{
	int err = 0;

	pthread_mutex_lock(&task->lock);
	while (!task->done && !(err = remote_cancelled(call->cancel, &call->problem)))
		clock_cond_wait(&task->ended, &task->lock,
		                clock_earlier(clock_now() + CANCEL_POLL, call->cancel->deadline));
	if (err) {
		remote_hold(&task->dir->remote);
		task->dir->abandoned++;
		task->abandoned = true;
	}
	pthread_mutex_unlock(&task->lock);
	return err;
}

bool dir_has_deadline(const struct remote_call *call)
{
	return call->cancel && call->cancel->deadline;
}

int dir_run(struct dir *dir, struct remote_call *call, const struct dir_operation *operation,
            void *state)
{
	if (!dir_has_deadline(call))
		return operation->run(dir, call, state);
	if (dir->abandoned >= MAX_ABANDONED)
		return problem_set(&call->problem, -EAGAIN,
		                   "%d calls hang in %s; check the share that it is on",
		                   MAX_ABANDONED, dir->root);
	struct task *task = malloc(sizeof(*task) + operation->state_size);
	pthread_t thread;

	if (!task)
		return problem_set(&call->problem, -ENOMEM, "out of memory");
	*task = (struct task){.dir = dir,
	                      .operation = operation,
	                      .cancel = {.gone = is_abandoned, .context = task},
	                      .call = *call};
	task->call.cancel = &task->cancel;
	memcpy(task->state, state, operation->state_size);
	pthread_mutex_init(&task->lock, NULL);
	thread_cond_init(&task->ended);
	int err = thread_start(&thread, "folder", run_task, task);

	if (err) {
		task_free(task);
		return problem_set(&call->problem, -EAGAIN, "cannot start a thread: %s",
		                   strerror(-err));
	}
	err = await_task(task, call);
	if (err) {
		pthread_detach(thread);
		memset(state, 0, operation->state_size);
		return err;
	}
	pthread_join(thread, NULL);
	memcpy(state, task->state, operation->state_size);
	task->call.cancel = call->cancel;
	*call = task->call;
	err = task->err;
	task_free(task);
	return err;
}
