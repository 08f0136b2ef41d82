/* Making and freeing the state that every module shares. */
#include "cache/core/threads.h"

#include "util/thread.h"

/* Each file in memory costs the daemon about 1 KiB, so their number is bounded too. */
#define BYTES_PER_MEMORY_FILE (64 * KIB)
#define MIN_MEMORY_FILES 16384

static bool is_halting(void *context)
{
	return ((const struct engine *)context)->halting;
}

static void init_lock(struct engine *engine)
{
	pthread_mutexattr_t attributes;

	/* The lock is held for a microsecond or so, which is less than going to sleep takes. */
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP);
	pthread_mutex_init(&engine->lock, &attributes);
	pthread_mutexattr_destroy(&attributes);
	for (size_t i = 0; i < NODE_CONDITIONS; i++) {
		thread_cond_init(&engine->node_conditions[i]);
		thread_cond_init(&engine->downloads.ended[i]);
	}
	thread_cond_init(&engine->downloads.any_ended);
	thread_cond_init(&engine->space_changed);
	thread_cond_init(&engine->catalog_changed);
	thread_cond_init(&engine->remote_changed);
}

int core_create(const struct engine_config *config, const struct engine_hooks *hooks,
                struct engine **out)
{
	struct engine *engine = calloc(1, sizeof(*engine));

	if (!engine || !(engine->threads = threads_new())) {
		free(engine);
		return -ENOMEM;
	}
	init_lock(engine);
	engine->hooks = hooks;
	engine->remote = config->remote;
	engine->read_only = config->read_only;
	engine->defaults = config->defaults;
	engine->refresh = config->refresh;
	engine->upload_workers = config->upload_workers ? config->upload_workers : 8;
	engine->download_workers = config->download_workers ? config->download_workers : 32;
	engine->memory_budget.limit = engine->memory_budget.size = config->memory;
	engine->memory_file_limit =
	        max_u64(config->memory / BYTES_PER_MEMORY_FILE, MIN_MEMORY_FILES);
	engine->wall_offset = clock_wall() - clock_now();
	engine->background.cancel = (struct cancel){.gone = is_halting, .context = engine};
	*out = engine;
	return 0;
}

void core_destroy(struct engine *engine)
{
	engine_unlock(engine);
	pthread_mutex_destroy(&engine->lock);
	free(engine->lock_timer);
	free(engine->threads);
	free(engine);
}
