#include "fs/fuse/requests.h"

#include "util/log.h"

#include <assert.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

/* Version 1 of the state has slots for 1 MiB, even where the kernel sends less. */
#define SLOT_SIZE(max_io) (SHARED_ARRAY_ALIGNMENT + KERNEL_BUFFER((max_io) > MIB ? 2 * MIB : MIB))
/* This place in a slot page-aligns a write's data. */
#define REQUEST_OFFSET (SHARED_ARRAY_ALIGNMENT - KERNEL_WRITE_HEADER)
/* So many slots keep their pages. The others are needed only while many requests wait. */
#define WARM_SLOTS 32

static_assert(SLOT_SIZE(MIB) == 1152 * KIB && SLOT_SIZE(ENGINE_PAGE) == 2176 * KIB &&
                      offsetof(struct request, link) == 32,
              "the next release reads the slots");

static _Thread_local struct request *current;

void *request_bytes(const struct request *request)
{
	return (char *)request + REQUEST_OFFSET;
}

/* The kernel's header begins with the length of the request, and an empty slot has 0 there. */
static uint32_t *length_of(const struct request *request)
{
	return request_bytes(request);
}

/* Lists the empty slots from `first` on, and forgets what the last process noted in the others. */
static void find_spare_slots(struct requests *requests, size_t first)
{
	for (size_t index = first; index < requests->array.count; index++) {
		struct request *request = shared_array_at(&requests->array, index);

		memset(&request->link, 0, sizeof(*request) - offsetof(struct request, link));
		request->index = index;
		if (*length_of(request))
			continue;
		request_end(request);
		list_append(&requests->spare, &request->link);
	}
}

int requests_open(struct requests *requests, int fd, size_t max_io)
{
	assert(max_io && KERNEL_BUFFER(max_io) <= SLOT_SIZE(max_io) - REQUEST_OFFSET);
	int err = shared_array_open(&requests->array, "tierfs-requests", fd, SLOT_SIZE(max_io));

	requests->max_io = max_io;
	pthread_mutex_init(&requests->lock, NULL);
	list_init(&requests->spare);
	if (!err)
		find_spare_slots(requests, 0);
	return err;
}

void requests_close(struct requests *requests)
{
	shared_array_close(&requests->array);
}

struct request *requests_next(const struct requests *requests, size_t *index)
{
	while (*index < requests->array.count) {
		struct request *request = shared_array_at(&requests->array, (*index)++);

		if (*length_of(request))
			return request;
	}
	return NULL;
}

bool requests_any_running(const struct requests *requests)
{
	for (size_t index = 0; index < requests->array.count; index++)
		if (((const struct request *)shared_array_at(&requests->array, index))->running)
			return true;
	return false;
}

struct request *requests_take(struct requests *requests)
{
	pthread_mutex_lock(&requests->lock);
	size_t count = requests->array.count;

	if (list_empty(&requests->spare) && !shared_array_grow(&requests->array))
		find_spare_slots(requests, count);
	struct list *link = list_shift(&requests->spare);

	pthread_mutex_unlock(&requests->lock);
	struct request *request = link ? CONTAINER_OF(link, struct request, link) : NULL;

	/*
	 * If the kernel meets a page fault while it copies a request to a process that is being
	 * killed, it fails that request with EIO. Touching the pages beforehand prevents that.
	 */
	if (request && request->index < WARM_SLOTS)
		memset(request_bytes(request), 0, KERNEL_WRITE_HEADER + requests->max_io);
	return request;
}

void requests_give_back(struct requests *requests, struct request *request)
{
	size_t index = request->index;

	assert(!*length_of(request));
	if (index >= WARM_SLOTS)
		shared_array_discard(&requests->array, index);
	request->index = index;
	pthread_mutex_lock(&requests->lock);
	if (index < WARM_SLOTS)
		list_prepend(&requests->spare, &request->link);
	else
		list_append(&requests->spare, &request->link);
	pthread_mutex_unlock(&requests->lock);
}

int request_read(const struct requests *requests, struct request *request, int device)
{
	ssize_t length = read(device, request_bytes(request), KERNEL_BUFFER(requests->max_io));

	if (length > 0) {
		request->running = true;
		return 0;
	}
	/* A read that fails may have copied the header of a request that the kernel has ended. */
	*length_of(request) = 0;
	return length ? -errno : -ENODEV;
}

void request_process(struct request *request, struct fuse_session *session)
{
	const struct fuse_buf bytes = {.size = *length_of(request), .mem = request_bytes(request)};

	request->running = true;
	request->deferred = false;
	current = request;
	fuse_session_process_buf(session, &bytes);
	current = NULL;
	if (request->deferred)
		request->running = false;
	else
		request_end(request);
}

void request_end(struct request *request)
{
	order_stores();
	*length_of(request) = 0;
	order_stores();
	request->receipt = (struct receipt){0};
	request->handle = 0;
	request->answered = false;
	request->crashes = request->deaths = 0;
	request->began = 0;
	atomic_store_explicit(&request->running, false, memory_order_release);
}

struct request *request_current(void)
{
	return current;
}

static void count_crash(int number)
{
	if (current)
		current->crashes++;
	/* The handler has been reset, so the process ends as it would have without one. */
	(void)raise(number);
}

void requests_watch_crashes(void)
{
	static const int fatal[] = {SIGABRT, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP};
	const struct sigaction counting = {.sa_handler = count_crash, .sa_flags = SA_RESETHAND};
	sigset_t signals;

	sigemptyset(&signals);
	for (size_t i = 0; i < COUNT_OF(fatal); i++) {
		struct sigaction old;

		/* A sanitizer's handler stays, for the sake of its report. */
		if (!sigaction(fatal[i], NULL, &old) && old.sa_handler == SIG_DFL &&
		    sigaction(fatal[i], &counting, NULL))
			log_debug("cannot handle signal %d: %s", fatal[i], strerror(errno));
		sigaddset(&signals, fatal[i]);
	}
	/* The kernel runs no handler for a fault in a thread that blocks its signal. */
	if (pthread_sigmask(SIG_UNBLOCK, &signals, NULL))
		log_debug("cannot unblock the signals of a crash");
}
