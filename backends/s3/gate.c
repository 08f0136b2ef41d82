#include "backends/s3/gate.h"

void gate_init(struct gate *gate, unsigned slots)
{
	pthread_mutex_init(&gate->lock, NULL);
	clock_cond_init(&gate->changed);
	gate->free = slots;
	list_init(&gate->waiters);
}

void gate_destroy(struct gate *gate)
{
	pthread_cond_destroy(&gate->changed);
	pthread_mutex_destroy(&gate->lock);
}

int gate_enter(struct gate *gate, const struct cancel *cancel)
{
	struct list place;
	int err = 0;

	pthread_mutex_lock(&gate->lock);
	list_append(&gate->waiters, &place);
	while (!err && (!gate->free || gate->waiters.next != &place)) {
		clock_cond_wait(&gate->changed, &gate->lock, clock_now() + CANCEL_POLL);
		err = cancel_check(cancel);
	}
	list_remove(&place);
	if (!err)
		gate->free--;
	if (gate->free)
		pthread_cond_broadcast(&gate->changed);
	pthread_mutex_unlock(&gate->lock);
	return err;
}

void gate_leave(struct gate *gate)
{
	pthread_mutex_lock(&gate->lock);
	gate->free++;
	pthread_cond_broadcast(&gate->changed);
	pthread_mutex_unlock(&gate->lock);
}
