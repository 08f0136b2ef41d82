/* The input is what a libtierfs client sends after its hello. A real engine serves it. */
#include "fs/service/service.h"
#include "util/log.h"
#include "util/text.h"
#include "util/wire.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* An input and its replies fit in a socket's buffer, so one thread can play both ends. */
#define MAX_INPUT_SIZE 4096
/* The engine is replaced this often, so that files from earlier inputs do not fill the tiers. */
#define INPUTS_PER_ENGINE 2000

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static struct service service;
static char disk_dir[64], memory_dir[64];

static void require(bool condition, const char *what)
{
	if (condition)
		return;
	(void)fprintf(stderr, "%s\n", what);
	abort();
}

static int remove_entry(const char *path, const struct stat *stat, int type, struct FTW *place)
{
	(void)stat, (void)type, (void)place;
	return remove(path);
}

static void end_engine(void)
{
	if (!service.engine)
		return;
	engine_abandon(service.engine);
	service.engine = NULL;
	nftw(disk_dir, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
	nftw(memory_dir, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void begin_engine(void)
{
	struct engine_config config = {
	        .disk_dir = disk_dir,
	        .memory_dir = memory_dir,
	        .memory = ENGINE_MIN_MEMORY,
	        .disk_size = 2 * ENGINE_MIN_DISK,
	        .root_class = "cache",
	        .root_mode = 01777,
	};
	struct problem problem;

	text_copy(disk_dir, sizeof(disk_dir), "/var/tmp/tierfs-fuzz-XXXXXX");
	text_copy(memory_dir, sizeof(memory_dir), "/dev/shm/tierfs-fuzz-XXXXXX");
	require(mkdtemp(disk_dir) && mkdtemp(memory_dir), "cannot make the engine's folders");
	require(engine_start(&config, &service.engine, &problem) == 0, problem.text);
}

/* Steps such as sync may rightly wait, so they are cancelled before the fuzzer's timeout. */
static bool is_past_deadline(void *deadline)
{
	return clock_now() > *(const int64_t *)deadline;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static unsigned long inputs;
	struct wire_hello hello = {.magic = WIRE_MAGIC, .version = WIRE_VERSION};
	int64_t deadline = clock_now() + 200 * MILLISECOND;
	struct caller peer = {.uid = size % 2, .cancel = {0, is_past_deadline, &deadline}};
	struct problem problem;
	int ends[2];

	if (inputs == 0) {
		log_set_level(LOG_LEVEL_ERROR);
		require(atexit(end_engine) == 0, "atexit");
	}
	if (inputs++ % INPUTS_PER_ENGINE == 0) {
		end_engine();
		begin_engine();
	}
	size = min_u64(size, MAX_INPUT_SIZE);
	require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "socketpair");
	require(write(ends[0], &hello, sizeof(hello)) == sizeof(hello) &&
	                write(ends[0], data, size) == (ssize_t)size &&
	                shutdown(ends[0], SHUT_WR) == 0,
	        "cannot send the input");
	service_run(&service, ends[1], &peer);
	close(ends[0]);
	close(ends[1]);
	require(engine_check_invariants(service.engine, &problem) == 0, problem.text);
	return 0;
}
