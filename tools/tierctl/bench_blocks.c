#include "tools/tierctl/bench_blocks.h"

#include "util/clock.h"
#include "util/io.h"
#include "util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define STAMP_SPACING (32 * KIB)
#define BUFFER_BYTES (32 * MIB)
#define MAX_BATCH 1000

static atomic_bool interrupted;

void bench_interrupt(void)
{
	interrupted = true;
}

/* This hash is a bijection, so different numbers never share a name. */
static uint64_t hash(uint64_t value)
{
	for (int round = 0; round < 3; round++)
		value = ((value ^ value >> 29) + 1) * 0xd1342543de82ef95;
	return value ^ value >> 32;
}

/* Names are as long and as scattered as the hashes that inference engines use. */
static void make_name(char *name, const struct bench_case *work, uint64_t number)
{
	uint64_t word = number;

	for (int digit = 0; digit < 64; digit++) {
		if (digit % 16 == 0)
			word = hash(word + work->size);
		*name++ = "0123456789abcdef"[word >> digit % 16 * 4 & 15];
		if (digit == 15 && work->target->nested)
			*name++ = '/';
	}
	*name = '\0';
}

/* Every file is one incompressible pattern, with stamps that tell files and offsets apart. */
static uint64_t stamp_at(uint64_t number, uint64_t offset)
{
	return hash(hash(number) + offset);
}

static void stamp(char *data, uint64_t size, uint64_t number)
{
	for (uint64_t at = 0; at + sizeof(uint64_t) <= size; at += STAMP_SPACING)
		memcpy(data + at, &(uint64_t){stamp_at(number, at)}, sizeof(uint64_t));
}

static bool has_stamps(const char *data, uint64_t size, uint64_t number)
{
	for (uint64_t at = 0; at + sizeof(uint64_t) <= size; at += STAMP_SPACING)
		if (memcmp(data + at, &(uint64_t){stamp_at(number, at)}, sizeof(uint64_t)))
			return false;
	return true;
}

static bool is_read(enum bench_step step)
{
	return step == STEP_CHECK || step == STEP_GET || step == STEP_GET_DISK ||
	       step == STEP_GET_REMOTE;
}

static bool needs_buffers(enum bench_step step)
{
	return step == STEP_PUT || is_read(step);
}

static size_t choose_batch(const struct bench_case *work, enum bench_step step)
{
	uint64_t fit = needs_buffers(step) ? BUFFER_BYTES / work->size : MAX_BATCH;
	uint64_t share = round_up(work->count, work->threads) / work->threads;

	if (step == STEP_VIEW)
		return 1;
	return max_u64(min_u64(work->batch ? work->batch : min_u64(fit, MAX_BATCH), share), 1);
}

static int make_buffers(struct bench_worker *worker)
{
	size_t page = (size_t)getpagesize();

	worker->stride = round_up(worker->work->size, page);
	worker->buffers = aligned_alloc(page, (worker->batch + 1) * worker->stride);
	if (!worker->buffers)
		return -ENOMEM;
	worker->pattern = worker->buffers + worker->batch * worker->stride;
	for (size_t at = 0; at < worker->stride; at += sizeof(uint64_t))
		memcpy(worker->pattern + at, &(uint64_t){hash(at)}, sizeof(uint64_t));
	for (size_t i = 0; i < worker->batch; i++)
		memcpy(worker->buffers + i * worker->stride, worker->pattern, worker->stride);
	return 0;
}

int bench_worker_init(struct bench_worker *worker, const struct bench_case *work,
                      enum bench_step step)
{
	size_t batch = choose_batch(work, step);

	*worker = (struct bench_worker){.work = work, .batch = batch};
	worker->stats.batch = work->api == API_LIBRARY ? batch : 1;
	worker->numbers = calloc(batch, sizeof *worker->numbers);
	worker->names = calloc(batch, sizeof *worker->names);
	worker->items = calloc(batch, sizeof *worker->items);
	if (!worker->numbers || !worker->names || !worker->items ||
	    (needs_buffers(step) && make_buffers(worker)))
		return problem_set(&worker->problem, -ENOMEM,
		                   "out of memory; lower --batch, --size or --threads");
	return 0;
}

void bench_worker_destroy(struct bench_worker *worker)
{
	free(worker->buffers);
	free(worker->numbers);
	free(worker->names);
	free(worker->items);
}

static int make_parent(const struct bench_target *target, const char *name)
{
	char parent[BENCH_NAME_SIZE];

	text_copy(parent, strcspn(name, "/") + 1, name);
	return mkdirat(target->folder, parent, 0755) && errno != EEXIST ? -errno : 0;
}

static int put_file(const struct bench_target *target, const struct tierfs_item *item)
{
	int err = target->nested ? make_parent(target, item->key) : 0;

	if (err)
		return err;
	int fd = openat(target->folder, item->key, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0644);

	if (fd < 0)
		return -errno;
	err = io_write_at(fd, item->data, item->length, 0);
	if (close(fd) && !err)
		err = -errno;
	return err;
}

static int get_file(const struct bench_target *target, struct tierfs_item *item)
{
	int fd = openat(target->folder, item->key, O_RDONLY);
	size_t got = 0;

	if (fd < 0)
		return -errno;
	int err = io_read_at(fd, item->data, item->length, 0, &got);

	close(fd);
	item->size = got;
	return err;
}

static int call_kernel(const struct bench_target *target, enum bench_step step,
                       struct tierfs_item *item)
{
	struct stat status;

	if (step == STEP_PUT)
		return put_file(target, item);
	if (is_read(step))
		return get_file(target, item);
	if (step == STEP_REMOVE)
		return unlinkat(target->folder, item->key, 0) ? -errno : 0;
	if (fstatat(target->folder, item->key, &status, 0))
		return -errno;
	item->size = status.st_size;
	return 0;
}

/* The result is not needed, because a failure of the whole call also shows in each item. */
static void call_library(struct tierfs *client, enum bench_step step, struct tierfs_item *items,
                         size_t count)
{
	if (step == STEP_PUT)
		tierfs_put(client, items, count);
	else if (is_read(step))
		tierfs_get(client, items, count);
	else if (step == STEP_VIEW)
		tierfs_view(client, items, count);
	else if (step == STEP_REMOVE)
		tierfs_remove(client, items, count);
	else
		tierfs_exists(client, items, count, NULL);
}

static void prepare(struct bench_worker *worker, enum bench_step step, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		struct tierfs_item *item = &worker->items[i];

		make_name(worker->names[i], worker->work, worker->numbers[i]);
		*item = (struct tierfs_item){.key = worker->names[i]};
		if (needs_buffers(step)) {
			item->data = worker->buffers + i * worker->stride;
			item->length = worker->work->size;
		}
		if (step == STEP_PUT)
			stamp(item->data, item->length, worker->numbers[i]);
		/* The buffer is cleared, or a read that skipped some bytes would still pass. */
		if (step == STEP_CHECK)
			memset(item->data, 0, item->length);
	}
}

static bool is_intact(struct bench_worker *worker, enum bench_step step, size_t index)
{
	const struct tierfs_item *item = &worker->items[index];
	uint64_t size = worker->work->size, number = worker->numbers[index];

	if (step == STEP_PUT || step == STEP_REMOVE)
		return true;
	if (step == STEP_MISS || item->size != size)
		return false;
	if (step != STEP_CHECK)
		return step == STEP_STAT || has_stamps(item->data, size, number);
	stamp(worker->pattern, size, number);
	return !memcmp(item->data, worker->pattern, size);
}

static int check_result(struct bench_worker *worker, enum bench_step step, size_t index)
{
	const struct tierfs_item *item = &worker->items[index];
	const char *name = bench_step_names[step];

	if (item->status == TIERFS_MISS && step != STEP_PUT) {
		worker->stats.done += step == STEP_MISS;
		worker->stats.missed += step != STEP_MISS;
		return 0;
	}
	if (item->status)
		return problem_set(&worker->problem, item->status, "%s of %s: %s", name, item->key,
		                   strerror(-item->status));
	if (!is_intact(worker, step, index))
		return problem_set(&worker->problem, -EBADMSG,
		                   "%s of %s: not the bytes that were written", name, item->key);
	worker->stats.done++;
	if (needs_buffers(step) || step == STEP_VIEW)
		worker->stats.bytes += worker->work->size;
	return 0;
}

int bench_worker_run(struct bench_worker *worker, enum bench_step step, size_t count)
{
	const struct bench_target *target = worker->work->target;
	int err = 0;

	if (interrupted)
		return problem_set(&worker->problem, -EINTR, "interrupted");
	prepare(worker, step, count);
	for (size_t at = 0; at < count; at += worker->stats.batch) {
		int64_t began = clock_now();

		if (worker->work->api == API_LIBRARY)
			call_library(target->client, step, worker->items, count);
		else
			worker->items[at].status = call_kernel(target, step, &worker->items[at]);
		durations_add(&worker->stats.latency, clock_now() - began);
	}
	for (size_t i = 0; i < count && !err; i++)
		err = check_result(worker, step, i);
	if (step == STEP_VIEW)
		tierfs_release(target->client, worker->items, count);
	return err;
}

static int drop_from_page_cache(const struct bench_case *work, uint64_t number)
{
	char name[BENCH_NAME_SIZE];

	make_name(name, work, number);
	int fd = openat(work->target->folder, name, O_RDONLY);

	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	int err = fdatasync(fd) ? -errno : -posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);

	close(fd);
	return err;
}

int bench_evict(const struct bench_case *work, enum tierfs_tier tier, struct problem *problem)
{
	struct tierfs_item all = {.key = "", .target = tier};
	int err = 0;

	if (work->target->client) {
		tierfs_run(work->target->client, TIERFS_EVICT, &all, 1, TIERFS_FOREVER);
		return all.status ? problem_set(problem, all.status, "%s", tierfs_error()) : 0;
	}
	if (tier == TIERFS_TIER_REMOTE)
		return problem_set(problem, -EINVAL, "get-remote needs a tierfs mount");
	for (uint64_t i = 0; i < work->count && !err; i++)
		err = interrupted ? -EINTR : drop_from_page_cache(work, work->first + i);
	return err ? problem_set(problem, err, "emptying the page cache: %s", strerror(-err)) : 0;
}
