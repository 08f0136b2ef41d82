/* What the servers of earlier versions left to the next, which this one must still take up. */
#include "cache/resume.h"
#include "fs/state.h"
#include "tests/support/janitor.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define LINES 600
#define LINE_SIZE 4001

static const struct caller as_root;

/* Checks for what `lines` writes in generate-state. */
static void assert_has_lines(struct handle *handle)
{
	struct handle_facts facts;
	char line[LINE_SIZE + 1] = "";

	assert_that(handle);
	engine_handle_facts(handle, &facts);
	assert_equal(facts.size, LINES * LINE_SIZE);
	for (int i = 0; i < LINES; i++) {
		assert_ok(engine_read_into(handle, &as_root, (uint64_t)i * LINE_SIZE, line,
		                           LINE_SIZE));
		assert_text(line, strf("%04000d\n", i + 1));
	}
	engine_close(handle);
}

/* Puts the memory tier's files on a tmpfs, and returns the folder to give as --memory-dir. */
static const char *place_memory_tier(void)
{
	char folder[] = "/dev/shm/tierfs-golden-XXXXXX";

	assert_that(mkdtemp(folder));
	janitor_add_folder(test_janitor(), strf("%s", folder));
	succeeds(run_program("cp", "-a", scratch_path("state/memory/."), folder));
	return strf("%s", folder);
}

Test(state_1, journal)
{
	struct resumed_file files[3] = {{.readable = true}, {.writable = true}, {.writable = true}};
	struct resumption resumption = {.disk_lock = -1, .files = files, .file_count = 3};
	struct shared_log *journal;
	struct engine *engine;
	struct attributes found;
	struct problem problem;
	struct handle *block;

	succeeds(run_program("tar", "--no-same-owner", "-xzf", "tests/golden/state-1/state.tar.gz",
	                     "-C", scratch_root()));
	char *inodes = (char *)read_text(scratch_path("state/inodes"));
	int fd = assert_sys(open(scratch_path("state/journal"), O_RDWR | O_CLOEXEC));

	for (size_t i = 0; i < COUNT_OF(files); i++)
		files[i].ino = strtoull(inodes, &inodes, 10);
	assert_ok(shared_log_open("golden", fd, &journal));
	const struct engine_config config = {
	        .disk_dir = scratch_path("state/disk"),
	        .memory_dir = place_memory_tier(),
	        .memory = 32 * MIB,
	        .disk_size = 64 * MIB,
	        .sets = WORDS("kv class=cache"),
	        .set_count = 1,
	        .journal = journal,
	        .resumption = &resumption,
	};

	assert_that(!engine_start(&config, &engine, &problem), "%s", problem.text);
	assert_that(!engine_check_invariants(engine, &problem), "%s", problem.text);
	assert_error(engine_resolve(engine, &as_root, ENGINE_ROOT, "unlinked", &found), ENOENT);
	assert_error(engine_resolve(engine, &as_root, ENGINE_ROOT, "kv/tmp", &found), ENOENT);
	assert_ok(engine_resolve(engine, &as_root, ENGINE_ROOT, "kv/block", &found));
	assert_ok(engine_open(engine, &as_root, found.stat.st_ino, O_RDONLY, &block));
	assert_has_lines(block);
	for (size_t i = 0; i < COUNT_OF(files); i++)
		assert_has_lines(files[i].handle);
	assert_ok(engine_stop(engine, 0));
	shared_log_close(journal);
	assert_sys(close(fd));
}

static json_t *kept_state(void)
{
	return json_parsed(
	        "{\"version\":1,\"mountpoint\":\"/mnt/%C3%A9\",\"disk_dir\":\"/d\",\"memory_dir\":"
	        "\"/d/"
	        "memory\",\"abstract_name\":\"tierfs-1\",\"socket_path\":\"\",\"ticket\":\"ab\","
	        "\"device\":51,\"memory_device\":52,\"started\":7}");
}

Test(state_1, as_the_keeper_has_it_and_no_later_version)
{
	json_t *kept = kept_state();
	struct problem problem;
	struct state state;

	assert_ok(state_decode(kept, &state, &problem));
	assert_text(state.mountpoint, "/mnt/é");
	assert_text(state.location.ticket, "ab");
	assert_equal(state.device, 51);
	assert_ok(json_object_set_new(kept, "version", json_integer(STATE_VERSION + 1)));
	assert_error(state_decode(kept, &state, &problem), EPROTO);
	assert_contains(problem.text, "install a later one");
}

static void assert_left_as_found(json_t *kept, uint64_t max_io)
{
	struct problem problem;
	struct state state;

	assert_ok(state_decode(kept, &state, &problem));
	assert_equal(state.max_io, max_io);
	json_t *left = state_encode(&state);

	assert_that(json_equal(left, kept));
	json_decref(left);
}

Test(state_1, is_what_a_mount_with_requests_of_1_mib_still_leaves)
{
	assert_left_as_found(kept_state(), MIB);
}

/* A server that knows only version 1 would look for the slots in the wrong places. */
Test(state_2, is_what_larger_requests_need)
{
	json_t *kept = kept_state();
	struct problem problem;
	struct state state;

	assert_ok(json_object_set_new(kept, "max_io", json_integer(2 * MIB)));
	assert_error(state_decode(kept, &state, &problem), EBADMSG);
	assert_ok(json_object_set_new(kept, "version", json_integer(2)));
	assert_left_as_found(kept, 2 * MIB);
	assert_ok(json_object_set_new(kept, "max_io", json_integer(4 * MIB)));
	assert_error(state_decode(kept, &state, &problem), EBADMSG);
}
