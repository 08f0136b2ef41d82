/* The tier as a whole: opening and closing it, and keeping its folder in order. */
#include "backends/memory/folder.h"
#include "backends/memory/private.h"
#include "util/io.h"
#include "util/log.h"
#include "util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_IDLE_DESCRIPTORS 4096

struct memory_file_name memory_file_name(uint64_t id)
{
	struct memory_file_name name;

	text_format(name.text, sizeof(name.text), "%" PRIx64, id);
	return name;
}

static bool probe_leases(int folder)
{
	int fd = openat(folder, "probe", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	bool works = fd >= 0 && memory_is_only_holder(fd);

	if (fd >= 0)
		close(fd);
	return !unlinkat(folder, "probe", 0) && works;
}

int memory_open(const struct memory_config *config, struct memory **out, struct problem *problem)
{
	struct memory *memory = calloc(1, sizeof(*memory));
	struct rlimit descriptors;

	if (!memory)
		return problem_set(problem, -ENOMEM, "out of memory");
	int folder, err = memory_folder_open(config, &memory->facts, &folder, problem);

	if (err) {
		free(memory);
		return err;
	}
	memory->owner = config->owner;
	memory->folder = folder;
	memory->removed_folder = -1;
	pthread_mutex_init(&memory->folder_lock, NULL);
	memory->facts.leases = probe_leases(memory->folder);
	memory->idle_limit = getrlimit(RLIMIT_NOFILE, &descriptors)
	                             ? 64
	                             : min_u64(descriptors.rlim_cur / 4, MAX_IDLE_DESCRIPTORS);
	pthread_mutex_init(&memory->lock, NULL);
	list_init(&memory->idle);
	pthread_mutex_init(&memory->cap_lock, NULL);
	list_init(&memory->capped);
	memory->recycler = recycler_create(config->size / 4, memory->idle_limit);
	if (!memory->recycler) {
		memory_close(memory, false);
		return problem_set(problem, -ENOMEM, "out of memory");
	}
	*out = memory;
	return 0;
}

int memory_unlink(void *context, int folder, const char *name)
{
	(void)context;
	return unlinkat(folder, name, 0) && errno != ENOENT ? -errno : 0;
}

void memory_close(struct memory *memory, bool discard)
{
	int err = discard ? io_each_entry(memory->folder, ".", memory_unlink, NULL) : 0;

	if (err && err != -ENOENT)
		log_warn("cannot empty the memory tier %s: %s", memory->facts.path, strerror(-err));
	if (memory->recycler)
		recycler_destroy(memory->recycler);
	close(memory->folder);
	if (memory->removed_folder >= 0)
		close(memory->removed_folder);
	if (discard)
		memory_folder_remove(&memory->facts);
	pthread_mutex_destroy(&memory->lock);
	pthread_mutex_destroy(&memory->cap_lock);
	pthread_mutex_destroy(&memory->folder_lock);
	free(memory);
}

const struct memory_facts *memory_facts(const struct memory *memory)
{
	return &memory->facts;
}

int memory_mark_valid(struct memory *memory)
{
	return memory_folder_mark_valid(memory->folder);
}

void memory_restore_folder(struct memory *memory)
{
	struct stat old;
	int folder;

	pthread_mutex_lock(&memory->folder_lock);
	if (!fstat(memory->folder, &old) && !old.st_nlink &&
	    !memory_folder_remake(&memory->facts, memory->owner, &folder)) {
		if (memory->removed_folder >= 0)
			close(memory->removed_folder);
		memory->removed_folder = memory->folder;
		memory->folder = folder;
		memory->generation++;
		memory->loss_noticed = true;
	}
	pthread_mutex_unlock(&memory->folder_lock);
}

bool memory_noticed_removals(struct memory *memory, bool acknowledge)
{
	return acknowledge ? atomic_exchange(&memory->loss_noticed, false) : memory->loss_noticed;
}

struct sweep {
	int (*wanted)(void *context, uint64_t id);
	void *context;
};

static int sweep_entry(void *context, int folder, const char *name)
{
	const struct sweep *sweep = context;
	uint64_t id = strtoull(name, NULL, 16);
	int wanted =
	        strcmp(name, memory_file_name(id).text) ? 1 : sweep->wanted(sweep->context, id);

	if (wanted)
		return wanted < 0 ? wanted : 0;
	return memory_unlink(NULL, folder, name);
}

int memory_sweep(struct memory *memory, int (*wanted)(void *context, uint64_t id), void *context)
{
	struct sweep sweep = {wanted, context};

	return io_each_entry(memory->folder, ".", sweep_entry, &sweep);
}
