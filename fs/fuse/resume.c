/*
 * Taking up what the last server left: its handles, and the requests that it had read.
 *
 * A request that the kernel still waits for is carried out again. That is harmless for most kinds,
 * and the others skip their work if their receipt shows it done. A request that has been answered
 * is over, except for an append, which is answered before its copy.
 */
#include "fs/fuse/private.h"

#include "fs/fuse/cookies.h"
#include "util/log.h"

#include <stdlib.h>

/* A request that has brought down this many servers gets EIO. */
#define MAX_CRASHES 2
/* A kill from outside may have had nothing to do with the request, so it takes more of those. */
#define MAX_DEATHS 5

static bool is_poison(const struct request *request)
{
	return request->crashes >= MAX_CRASHES || request->deaths >= MAX_DEATHS;
}

static bool is_unfinished_append(const struct request *request)
{
	return request->answered && !request->receipt.position;
}

static void forget_handle(struct handle_table *table, uint64_t number)
{
	struct handle_entry *entry = handle_find(table, number);

	if (entry)
		handle_remove(table, entry);
}

static void review_request(struct mount *mount, struct request *request,
                           const struct shared_log *journal, enum server_end end)
{
	const void *bytes = request_bytes(request);

	receipt_validate(&request->receipt, journal);
	request->crashes += request->running && end == SERVER_HUNG;
	/* A request may also hang the server after a wait of its own. */
	request->deaths += end == SERVER_HUNG || (request->running && end == SERVER_DIED);
	request->running = false;
	if (is_unfinished_append(request))
		return;
	if (!kernel_awaits_reply(mount->device, bytes)) {
		request_end(request);
		requests_give_back(&mount->requests, request);
		return;
	}
	/* The kernel never learnt of the handle that the last attempt made. */
	if (kernel_request_kind(bytes) != KERNEL_OPENDIR)
		forget_handle(&mount->files, request->handle);
	else if (handle_find(&mount->dirs, request->handle))
		stream_free(&mount->dirs, handle_find(&mount->dirs, request->handle));
}

static int list_files(struct mount *mount)
{
	struct resumption *resumption = &mount->resumption;
	size_t count = 0;

	for (size_t index = 0; handle_next(&mount->files, &index);)
		count++;
	resumption->files = calloc(count + 1, sizeof(*resumption->files));
	if (!resumption->files)
		return -ENOMEM;
	const struct file_entry *file;

	for (size_t index = 0; (file = handle_next(&mount->files, &index));)
		resumption->files[resumption->file_count++] = (struct resumed_file){
		        .ino = file->ino,
		        .writable = file->writable,
		        .readable = file->readable,
		        .cached = file->cached,
		        .route = (enum route)file->route,
		        .backing_id = file->backing_id,
		};
	return 0;
}

int mount_prepare_resumption(struct mount *mount, const struct shared_log *journal,
                             enum server_end end, struct resumption **out)
{
	struct request *request;

	for (size_t index = 0; (request = requests_next(&mount->requests, &index));)
		review_request(mount, request, journal, end);
	mount->resumption.passthrough = &mount->passthrough;
	*out = &mount->resumption;
	return list_files(mount);
}

int resume_handles(struct mount *mount)
{
	const struct resumed_file *resumed = mount->resumption.files;
	int *used = calloc(mount->resumption.file_count + 1, sizeof(*used));
	struct file_entry *file;
	size_t count = 0;

	if (!used)
		return -ENOMEM;
	for (size_t index = 0; (file = handle_next(&mount->files, &index)); resumed++) {
		file->handle = resumed->handle;
		if (file->handle)
			used[count++] = file->backing_id;
	}
	backing_close_unused(&mount->backing, used, count);
	free(used);
	return 0;
}

static void refuse(struct mount *mount, struct request *request)
{
	const void *bytes = request_bytes(request);

	log_error("a request was in hand each time that the last servers died, so it gets EIO");
	if (is_unfinished_append(request))
		engine_fail_writers(mount->engine, kernel_request_ino(bytes));
	kernel_reply_error(mount->device, bytes, -EIO);
	/* If this ends the server too, the next one finds the request answered. */
	if (kernel_request_kind(bytes) == KERNEL_RELEASE)
		file_release(mount, kernel_request_handle(bytes));
	request_end(request);
}

void resume_requests(struct mount *mount, struct list *waiting)
{
	struct request *request;

	requests_watch_crashes();
	/* The writer of an answered append has moved on, so it comes before every other request. */
	for (size_t index = 0; (request = requests_next(&mount->requests, &index));) {
		if (!is_unfinished_append(request))
			continue;
		if (is_poison(request))
			refuse(mount, request);
		else
			request_process(request, mount->session);
		requests_give_back(&mount->requests, request);
	}
	for (size_t index = 0; (request = requests_next(&mount->requests, &index));) {
		if (!is_poison(request)) {
			list_append(waiting, &request->link);
			continue;
		}
		refuse(mount, request);
		requests_give_back(&mount->requests, request);
	}
}
