/* A counting semaphore that serves its waiters in order, and lets them give up. */
#pragma once

#include "util/cancel.h"
#include "util/list.h"

struct gate {
	pthread_mutex_t lock; /* guards free and waiters */
	pthread_cond_t changed;
	unsigned free;
	struct list waiters;
};

void gate_init(struct gate *gate, unsigned slots);
void gate_destroy(struct gate *gate);
/* 0, or what cancel_check() said. */
MUST_CHECK int gate_enter(struct gate *gate, const struct cancel *cancel);
void gate_leave(struct gate *gate);
