/* Metrics and the access log. */
#include "fs/metrics/access_log.h"
#include "fs/metrics/http.h"
#include "fs/metrics/latency.h"
#include "tests/cli/helpers.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static const char *fetch(const char *address, const char *path)
{
	return succeeds(run_program("curl", "-sS", "-w", "%{http_code}",
	                            strf("http://%s%s", address, path)));
}

static double sample_of(const char *page, const char *series)
{
	const char *line = strstr(page, strf("\ntierfs_%s ", series));

	assert_that(line, "no %s", series);
	return strtod(strchr(line, ' '), NULL);
}

Test(metrics, count_what_happened_and_listen_on_loopback)
{
	struct test_mount *mount =
	        test_mount_create(&(struct test_mount_config){.options = WORDS("--metrics", ":0")});

	mount->path = scratch_folder("quo\"te\\");
	test_mount_start(mount);

	const char *address = json_text_at(tierctl_json("status", mount->path), "metrics");

	assert_contains(address, "127.0.0.1:");
	wait_until(strcmp(fetch(address, "/ready"), "ready\n200") == 0);
	assert_contains(fetch(address, "/other"), "404");
	assert_ok(sample_write(in_mount(mount, "file"), 1, 3 * MIB));
	wait_until(sample_of(fetch(address, "/metrics"),
	                     "request_duration_seconds_count{op=\"create\"}") == 1);

	const char *page = fetch(address, "/metrics");

	assert_equal(sample_of(page, "written_bytes_total"), 3 * MIB);
	assert_equal(sample_of(page, "memory_limit_bytes"), 64 * MIB);
	assert_equal(sample_of(page, "request_duration_seconds_bucket{op=\"create\",le=\"+Inf\"}"),
	             1);
	assert_contains(page, "quo\\\"te\\\\\"} 1\n");

	struct test_mount *second = test_mount_create(
	        &(struct test_mount_config){.options = WORDS("--metrics", address)});

	assert_contains(test_mount_refused(second), "choose another --metrics");
}

Test(metrics, the_lock_is_profiled_only_on_request)
{
	struct test_mount *mount = mount_tierfs();

	assert_that(json_is_null(json_find(tierctl_json("status", mount->path), "lock_profile")));
	succeeds(run_tierctl("restart", mount->path, "--profile-lock"));
	write_text(in_mount(mount, "file"), "text");

	json_t *profile = json_find(tierctl_json("status", mount->path), "lock_profile");
	double held = json_real_value(json_find(profile, "held_seconds"));
	double on_cpu = json_real_value(json_find(profile, "held_cpu_seconds"));
	json_t *place;
	size_t i, creations = 0;

	assert_that(0 < on_cpu && on_cpu <= held);
	assert_that(held < json_real_value(json_find(profile, "seconds")));
	json_array_foreach(json_find(profile, "places"), i,
	                   place) if (!strcmp(json_text_at(place, "to"), "engine_create"))
	        creations += json_integer_value(json_find(place, "holds"));
	assert_equal(creations, 1);
}

Test(metrics, are_not_ready_before_the_mount)
{
	struct http_server *http;

	assert_ok(http_open("localhost:0", -1, NULL, NULL, &http, NULL));
	assert_text(fetch(http_address(http), "/ready"), "not mounted\n503");
	http_close(http);
}

Test(metrics, a_bucket_holds_what_took_at_most_its_bound)
{
	static const struct mount_event events[] = {
	        {MOUNT_OP_read, 0, .duration = 10 * MICROSECOND},
	        {MOUNT_OP_read, -ENOENT, .duration = 10 * MICROSECOND + 1},
	        {MOUNT_OP_read, -EIO, .duration = 11 * SECOND},
	        {MOUNT_OP_write, 0, .duration = 1},
	};
	struct histogram reads;
	struct latency *latency;

	assert_ok(latency_create(&latency));
	for (size_t i = 0; i < COUNT_OF(events); i++)
		latency_record(latency, &events[i]);
	latency_read(latency, MOUNT_OP_read, &reads);
	assert_that(reads.buckets[0] == 1 && reads.buckets[1] == 1 &&
	            reads.buckets[LATENCY_BOUNDS] == 1);
	assert_that(reads.count == 3 && reads.failures == 1);
	assert_equal(reads.nanoseconds, 11 * SECOND + 20 * MICROSECOND + 1);
	free(latency);
}

/* Parses every line, and returns the first about that request. */
static json_t *logged(const char *path, const char *op, const char *name)
{
	json_t *found = NULL;

	for (const char *line = read_text(path); line && strchr(line, '\n');
	     line = strchr(line, '\n') + 1) {
		json_t *entry = json_parsed(strf("%.*s", (int)strcspn(line, "\n"), line));
		const char *about = json_string_value(json_object_get(entry, "path"));

		if (!found && about && !strcmp(about, name) &&
		    !strcmp(json_text_at(entry, "op"), op))
			found = entry;
	}
	return found;
}

Test(access_log, has_a_line_of_json_for_each_request_and_can_be_rotated)
{
	const char *path = scratch_path("access");
	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--access-log", path, "--class=local"));

	write_text(in_mount(mount, "%s", ODD_NAME), "12345");
	assert_that(!path_exists(in_mount(mount, "caf\xe9")));
	wait_until(logged(path, "write", "/" ODD_NAME) && logged(path, "lookup", "/caf\\xe9"));
	assert_equal(json_number_at(logged(path, "write", "/" ODD_NAME), "length"), 5);
	assert_equal(json_number_at(logged(path, "lookup", "/caf\\xe9"), "errno"), ENOENT);

	assert_sys(rename(path, scratch_path("access.old")));
	process_signal(mount->daemon, SIGHUP);
	wait_until(sample_write(in_mount(mount, "later"), 1, 1) == 0 &&
	           logged(path, "write", "/later"));
}

Test(access_log, a_reader_that_stalls_costs_lines_and_holds_up_nothing)
{
	const struct mount_event event = {.op = MOUNT_OP_read};
	const char *path = scratch_path("pipe"), *name = strf("%1000s", "");
	struct access_log *log;

	assert_sys(mkfifo(path, 0600));

	int reader = assert_sys(open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));

	assert_ok(access_log_open(path, ACCESS_LOG_ROTATE_AT, &log, NULL));
	for (int i = 0; i < 5000; i++)
		access_log_add(log, &event, name);
	assert_that(access_log_dropped(log) > 2000);
	access_log_close(log);
	close(reader);
}

Test(access_log, a_full_file_makes_way_for_a_new_one)
{
	const struct mount_event event = {.op = MOUNT_OP_read};
	const char *path = scratch_path("access");
	struct access_log *log;

	assert_ok(access_log_open(path, 100, &log, NULL));
	access_log_add(log, &event, "first");
	wait_until(logged(path, "read", "/first"));
	access_log_add(log, &event, "second");
	access_log_close(log);
	assert_that(logged(strf("%s.1", path), "read", "/first"));
	assert_that(logged(path, "read", "/second") && !logged(path, "read", "/first"));
}
