/* The socket allows nothing that the mount refuses, and a client's mistakes stay its own. */
#include "tests/client/helpers.h"
#include "util/locate.h"
#include "util/wire.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

struct attempt {
	const char *key;
	enum tierfs_op op;
	int status;
};

static const struct attempt attempts[] = {
        {"open/readable0", TIERFS_GET, 0},         {"open/readable0", TIERFS_PUT, -EACCES},
        {"open/readable0", TIERFS_WRITE, -EACCES}, {"open/readable0", TIERFS_ALLOCATE, -EACCES},
        {"open/secret0", TIERFS_EXISTS, 0},        {"open/secret0", TIERFS_GET, -EACCES},
        {"open/secret0", TIERFS_READ, -EACCES},    {"open/secret0", TIERFS_FLUSH, -EACCES},
        {"open/setuid0", TIERFS_WRITE, 0},         {"open/new/mine", TIERFS_PUT, 0},
        {"private/f0", TIERFS_EXISTS, -EACCES},    {"private/absent", TIERFS_EXISTS, -EACCES},
        {"private/f0", TIERFS_WARM, -EACCES},      {"closed/f0", TIERFS_REMOVE, -EACCES},
        {"closed/new", TIERFS_PUT, -EACCES},       {"closed/new", TIERFS_ALLOCATE, -EACCES},
        {"closed/new/f", TIERFS_PUT, -EACCES},     {"sticky/f0", TIERFS_REMOVE, -EPERM},
        {"sticky/f0", TIERFS_PUT, -EPERM},         {"sticky/mine", TIERFS_PUT, 0},
        {"sticky/mine", TIERFS_REMOVE, 0},
};

/* Returns the number of the first attempt that goes wrong, from 1. */
static int try_as_another_user(void *path)
{
	struct tierfs *client;
	char bytes[8] = "";

	umask(027);
	if (tierfs_connect(path, NULL, &client))
		return 100;
	for (size_t i = 0; i < COUNT_OF(attempts); i++)
		if (run_one(client, attempts[i].op, .key = attempts[i].key, .data = bytes,
		            .length = sizeof(bytes)) != attempts[i].status)
			return (int)i + 1;
	return 0;
}

static struct stat stat_of(const char *path)
{
	struct stat found;

	assert_sys(stat(path, &found));
	return found;
}

Test(guards, hold_users_to_the_modes)
{
	require_root();

	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	const struct {
		const char *folder, *name;
		mode_t folder_mode, mode;
	} files[] = {
	        {"open", "readable", 0777, 0644}, {"open", "secret", 0777, 0600},
	        {"open", "setuid", 0777, 04777},  {"private", "f", 0700, 0666},
	        {"closed", "f", 0755, 0666},      {"sticky", "f", 01777, 0666},
	};

	for (size_t i = 0; i < COUNT_OF(files); i++) {
		const char *prefix = strf("%s/%s", files[i].folder, files[i].name);

		put_samples(client, prefix, 1, 8, 1);
		assert_sys(chmod(in_mount(mount, "%s0", prefix), files[i].mode));
		assert_sys(chmod(in_mount(mount, "%s", files[i].folder), files[i].folder_mode));
	}
	assert_equal(
	        process_wait(process_fork(try_as_another_user, (void *)mount->path, NOBODY)).status,
	        0);
	assert_ok(sample_verify(in_mount(mount, "open/readable0"), 1, 8));
	assert_equal(stat_of(in_mount(mount, "open/setuid0")).st_mode, S_IFREG | 0777);
	assert_equal(stat_of(in_mount(mount, "open/new")).st_mode, S_IFDIR | 0750);
	assert_equal(stat_of(in_mount(mount, "open/new/mine")).st_mode, S_IFREG | 0640);
	assert_equal(stat_of(in_mount(mount, "open/new/mine")).st_uid, NOBODY);
}

Test(guards, keep_a_read_only_mount_unchanged)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	const enum tierfs_op ops[] = {TIERFS_PUT, TIERFS_REMOVE, TIERFS_ALLOCATE, TIERFS_WRITE};
	struct tierfs_item *item = sample_items("f", 1, MIB, 2);

	put_samples(client, "f", 1, MIB, 1);
	test_mount_stop(mount);
	mount->config.options = WORDS("-o", "ro");
	test_mount_start(mount);
	for (size_t i = 0; i < COUNT_OF(ops); i++)
		assert_error(run_item(client, ops[i], item), EROFS);
	assert_ok(tierfs_reserve(client, item, 1));
	assert_equal(item->status, -EROFS);
	get_samples(client, "f", 1, MIB, 1);
}

/* A client that speaks the protocol by hand. It never asserts, so a forked child may use it. */
struct raw {
	int socket;
	struct wire_hello hello;
	struct wire_fds fds; /* the window, and then those of the replies */
};

static int raw_connect(const char *path, uint32_t version, struct raw *raw)
{
	struct location location;
	int err = locate_path(path, &location, NULL);

	*raw = (struct raw){.hello = {.magic = WIRE_MAGIC, .version = version}};
	if (!err)
		err = locate_connect(&location, PROTOCOL_DATA, &raw->socket, NULL);
	if (!err && (wire_send(raw->socket, &raw->hello, sizeof(raw->hello), NULL, 0) < 0 ||
	             wire_receive(raw->socket, &raw->hello, sizeof(raw->hello), &raw->fds, 0) < 0))
		err = -ECONNRESET;
	return err;
}

static int raw_send(struct raw *raw, const char *key, struct wire_step step, int flags)
{
	struct wire_request request = {.step_count = 1, .key_bytes = (uint32_t)strlen(key) + 1};
	char message[128], *end = mempcpy(message, &request, sizeof(request));

	end = mempcpy(mempcpy(end, &step, sizeof(step)), key, request.key_bytes);
	return (int)wire_send(raw->socket, message, (size_t)(end - message), NULL, flags);
}

#define raw_step(raw, key, ...) raw_take(raw, key, (struct wire_step){__VA_ARGS__})
static int raw_take(struct raw *raw, const char *key, struct wire_step step)
{
	struct wire_result result;

	if (raw_send(raw, key, step, 0) < 0 ||
	    wire_receive(raw->socket, &result, sizeof(result), &raw->fds, MSG_WAITALL) < 0)
		return -ECONNRESET;
	return result.status;
}

static int try_to_change_a_loan(void *path)
{
	struct raw raw;
	char name[64];

	if (raw_connect(path, WIRE_VERSION, &raw) || raw_step(&raw, "f0", .op = WIRE_VIEW) ||
	    raw.fds.count != 2)
		return 1;

	int fd = raw.fds.fds[1];

	(void)snprintf(name, sizeof(name), "/proc/self/fd/%d", fd);
	if (pwrite(fd, "x", 1, 0) >= 0 || ftruncate(fd, 0) == 0 || fchmod(fd, 0666) == 0)
		return 2;
	return open(name, O_RDWR) < 0 ? 0 : 3;
}

Test(guards, keep_a_reader_from_writing_to_its_loan)
{
	require_root();

	struct test_mount *mount = mount_tierfs();

	put_samples(connect_to(mount->path), "f", 1, MIB, 1);
	assert_sys(chmod(in_mount(mount, "f0"), 0644));
	assert_equal(process_wait(process_fork(try_to_change_a_loan, (void *)mount->path, NOBODY))
	                     .status,
	             0);
	assert_ok(sample_verify(in_mount(mount, "f0"), 1, MIB));
}

Test(guards, refuse_steps_that_make_no_sense)
{
	struct test_mount *mount = mount_tierfs();
	struct raw raw;

	put_samples(connect_to(mount->path), "f", 1, 10, 1);
	assert_ok(raw_connect(mount->path, WIRE_VERSION, &raw));
	assert_errno(ftruncate(raw.fds.fds[0], 0), EPERM);
	assert_error(raw_step(&raw, "", .op = 200), ENOSYS);
	assert_error(raw_step(&raw, "", .op = WIRE_READ, .slot = UINT16_MAX), EBADF);
	assert_error(raw_step(&raw, "g", .op = WIRE_PUT, .at = WIRE_BOUNCE_SIZE, .length = 1),
	             EMSGSIZE);

	assert_ok(raw_step(&raw, "f0", .op = WIRE_EDIT));
	assert_error(raw_step(&raw, "", .op = WIRE_WRITE, .offset = 10, .length = 1), ERANGE);
	assert_error(raw_step(&raw, "", .op = WIRE_READ, .length = 1), EBADF);
	assert_error(raw_step(&raw, "", .op = WIRE_PUBLISH), EBADF);

	assert_ok(raw_step(&raw, "shrunk", .op = WIRE_CREATE, .length = MIB));
	assert_sys(ftruncate(raw.fds.fds[1], 5));
	wire_close_fds(&raw.fds);
	assert_error(raw_step(&raw, "", .op = WIRE_PUBLISH, .slot = 1), EINVAL);

	for (int i = 1; i < WIRE_MAX_SLOTS; i++)
		assert_ok(raw_step(&raw, "f0", .op = WIRE_EDIT));
	assert_error(raw_step(&raw, "f0", .op = WIRE_EDIT), EMFILE);
	close(raw.socket);
	assert_nothing_held(mount);
	assert_text(folder_names(mount->path), "f0");
}

Test(guards, drop_a_client_that_speaks_otherwise)
{
	struct test_mount *mount = mount_tierfs();
	struct wire_request oversized = {.step_count = 1, .key_bytes = UINT32_MAX};
	struct raw raw;
	char byte;

	assert_ok(raw_connect(mount->path, WIRE_VERSION + 1, &raw));
	assert_equal(raw.hello.status, -EPROTONOSUPPORT);
	assert_equal(raw.hello.version, WIRE_VERSION);

	assert_ok(raw_connect(mount->path, WIRE_VERSION, &raw));
	assert_sys(write(raw.socket, &oversized, sizeof(oversized)));
	assert_equal(read(raw.socket, &byte, 1), 0);
	assert_contains(test_mount_log(mount), "dropped a client");
}

Test(guards, let_others_work_beside_a_client_that_never_listens)
{
	struct test_mount *mount = mount_tierfs();
	struct tierfs *client = connect_to(mount->path);
	struct wire_step view = {.op = WIRE_VIEW};
	struct raw raw;

	put_samples(client, "f", 1, MIB, 1);
	assert_ok(raw_connect(mount->path, WIRE_VERSION, &raw));
	while (raw_send(&raw, "f0", view, MSG_DONTWAIT) > 0)
		continue;
	put_samples(client, "f", 8, MIB, 2);
	get_samples(client, "f", 8, MIB, 2);
	test_mount_stop(mount);
}

Test(guards, take_back_what_a_client_added_to_its_reserved_file)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct tierfs *client = connect_to(mount->path);
	struct raw raw;

	put_samples(client, "f", 2, MIB, 1);
	assert_ok(raw_connect(mount->path, WIRE_VERSION, &raw));
	assert_ok(raw_step(&raw, "grown", .op = WIRE_CREATE, .length = MIB));
	assert_ok(sample_write_at(raw.fds.fds[1], 1, 0, 12 * MIB));
	get_samples(client, "f", 2, MIB, 1);
	wire_close_fds(&raw.fds);
	assert_error(raw_step(&raw, "", .op = WIRE_PUBLISH), EINVAL);

	put_samples(client, "g", 8, 4 * MIB, 1);
	assert_nothing_held(mount);
	assert_that(!path_exists(in_mount(mount, "grown")));
}

/* Holes inside the file offset the blocks past its end, so st_blocks looks right. */
Test(guards, keep_nothing_that_lay_past_the_end_of_a_reserved_file)
{
	require_root();

	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct statvfs tier;
	struct raw raw;

	assert_ok(raw_connect(mount->path, WIRE_VERSION, &raw));
	assert_ok(raw_step(&raw, "f", .op = WIRE_CREATE, .length = 4 * MIB));
	assert_sys(fallocate(raw.fds.fds[1], FALLOC_FL_KEEP_SIZE, 4 * MIB, 4 * MIB));
	wire_close_fds(&raw.fds);
	assert_ok(raw_step(&raw, "", .op = WIRE_PUBLISH));
	int fd = assert_sys(open(in_mount(mount, "f"), O_WRONLY | O_CLOEXEC));

	assert_ok(sample_write_at(fd, 1, 0, 4 * MIB));
	assert_sys(close(fd));
	assert_sys(statvfs(mount->memory_dir, &tier));
	assert_equal((tier.f_blocks - tier.f_bfree) * tier.f_frsize, 4 * MIB);
}

/* Takes all the room that the tmpfs has left, past the end of a reserved file of 1 MiB. */
static void fill_memory_tier(int blank, int mode)
{
	off_t end = MIB;

	while (!fallocate(blank, mode, end, 64 * KIB))
		end += 64 * KIB;
	assert_equal(errno, ENOSPC);
}

Test(guards, let_others_work_beside_a_client_that_fills_the_memory_tier)
{
	require_root();

	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item reserved = {.key = "reserved", .length = MIB};
	struct raw raw;

	put_samples(client, "cold", 1, MIB, 1);
	assert_ok(run_one(client, TIERFS_EVICT, .key = "cold0"));
	assert_ok(raw_connect(mount->path, WIRE_VERSION, &raw));
	assert_ok(raw_step(&raw, "grown", .op = WIRE_CREATE, .length = MIB));
	int blank = raw.fds.fds[1];

	fill_memory_tier(blank, 0);
	put_samples(client, "put", 1, MIB, 2);
	fill_memory_tier(blank, FALLOC_FL_KEEP_SIZE);
	assert_ok(sample_write(in_mount(mount, "written"), 3, MIB));
	assert_ok(sample_verify(in_mount(mount, "written"), 3, MIB));
	fill_memory_tier(blank, 0);
	get_samples(client, "cold", 1, MIB, 1);

	/*
	 * The client keeps filling the tmpfs after its file is refused, and after another gets one.
	 */
	assert_error(raw_step(&raw, "", .op = WIRE_PUBLISH), EINVAL);
	assert_ok(tierfs_reserve(client, &reserved, 1));
	assert_ok(reserved.status);
	fill_memory_tier(blank, 0);
	sample_fill(4, 0, reserved.data, MIB);
	assert_ok(tierfs_commit(client, &reserved, 1));
	assert_ok(sample_verify(in_mount(mount, "reserved"), 4, MIB));
	put_samples(client, "last", 1, MIB, 5);
}

/* Reading a hole through a mapping takes a page, and is a SIGBUS if there is none. */
Test(guards, read_a_hole_beside_a_client_that_fills_the_memory_tier)
{
	require_root();

	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct tierfs *client = connect_to(mount->path);
	struct tierfs_item *item = sample_items("sparse", 1, MIB / 2, 1);
	static const char zeros[MIB / 2];
	struct raw raw;

	/* A file that has a writer is not lent, so the daemon copies it. */
	int writer =
	        assert_sys(open(in_mount(mount, "sparse0"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));

	assert_ok(sample_write_at(writer, 1, MIB, 1));
	assert_ok(raw_connect(mount->path, WIRE_VERSION, &raw));
	assert_ok(raw_step(&raw, "grown", .op = WIRE_CREATE, .length = MIB));
	assert_sys(fallocate(writer, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, MIB));
	fill_memory_tier(raw.fds.fds[1], 0);
	assert_ok(run_item(client, TIERFS_READ, item));
	assert_that(!memcmp(item->data, zeros, sizeof(zeros)));
	assert_sys(close(writer));
}
