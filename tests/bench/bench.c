/* tierctl bench: what it counts and what it refuses. Nothing here depends on speed. */
#include "tests/support/support.h"
#include "util/durations.h"

#include <math.h>
#include <signal.h>
#include <unistd.h>

#define run_bench(folder, ...)                                                             \
	run_tierctl("bench", "--json", "--size", "70K", "--count", "20", "--threads", "3", \
	            "--batch", "4", __VA_ARGS__, folder)

/* Each row as "api step files+missed;". */
static const char *summary(struct outcome outcome)
{
	json_t *rows = json_find(json_parsed(succeeds(outcome)), "results");
	const char *text = "";

	for (size_t i = 0; i < json_array_size(rows); i++) {
		json_t *row = json_array_get(rows, i);

		assert_that(json_real_value(json_find(row, "p99_us")) >=
		            json_real_value(json_find(row, "p50_us")));
		text = strf("%s%s %s %d+%d;", text, json_string_value(json_find(row, "api")),
		            json_string_value(json_find(row, "step")),
		            (int)json_number_at(row, "files"), (int)json_number_at(row, "missed"));
	}
	return text;
}

Test(bench, works_on_any_directory_and_leaves_it_as_it_was)
{
	const char *folder = scratch_folder("plain");

	write_text(strf("%s/mine", folder), "text");
	assert_text(
	        summary(run_bench(folder, "--nested")),
	        "file put 20+0;file get 20+0;file stat 20+0;file miss 20+0;file get-disk 20+0;");
	assert_text(folder_names(folder), "mine");
}

Test(bench, uses_the_library_and_the_tiers_of_a_mount)
{
	struct test_mount *mount = mount_tierfs(.bucket = test_bucket_create());

	assert_text(
	        summary(run_bench(mount->path, "--steps", "put,view,get-remote,check,remove,stat")),
	        "file put 20+0;file get-remote 20+0;file remove 20+0;file stat 0+20;"
	        "library put 20+0;library view 20+0;library get-remote 20+0;library remove "
	        "20+0;library stat 0+20;");
	assert_that(test_mount_counter(mount, "downloaded_bytes") >= 2 * 20 * 70 * KIB);
	assert_text(folder_names(mount->path), "");
}

Test(bench, finds_wrong_bytes_and_counts_lost_files)
{
	const char *folder = scratch_folder("plain");

	succeeds(run_bench(folder, "--keep", "--steps", "put"));
	const char **files = folder_files(folder);

	assert_sys(unlink(files[0]));
	assert_text(summary(run_bench(folder, "--keep", "--steps", "check,get")), "file get 19+1;");
	damage_file(files[1], 50001);
	assert_contains(fails(run_bench(folder, "--keep", "--steps", "check")), "not the bytes");
	damage_file(files[1], 64 * KIB);
	assert_contains(fails(run_bench(folder, "--keep", "--steps", "get")), "not the bytes");
}

Test(bench, replays_a_trace_by_prefix)
{
	const char *trace = scratch_path("trace");
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));

	write_text(trace, "{\"hash_ids\": [1, 2, 3, 4, 5, 6]}\n\n"
	                  "{\"hash_ids\": [1, 2, 3, 4, 5, 7]}\n"
	                  "{\"hash_ids\": [1, 8, 3, 4, 5, 7]}\n");
	assert_text(summary(run_bench(mount->path, "--trace", trace)),
	            "file replay 6+12;library replay 6+12;");
	write_text(trace, "{\"hash_ids\": [1]}\n{\"hash_ids\": [\"x\"]}\n");
	assert_contains(fails(run_bench(mount->path, "--trace", trace)), "trace:2: expected");
	assert_text(folder_names(mount->path), "");
}

Test(bench, cleans_up_when_interrupted)
{
	const char *folder = scratch_folder("plain");
	struct process *bench = process_start(
	        &(struct command){.words = WORDS(built_program("tierctl"), "bench", "--count", "2",
	                                         "--time", "1h", folder)});

	wait_until(folder_files(folder)[0]);
	process_signal(bench, SIGTERM);
	assert_contains(fails(process_wait(bench)), "interrupted");
	assert_text(folder_names(folder), "");
}

Test(bench, names_what_is_wrong_with_its_arguments)
{
	const char *folder = scratch_folder("plain");

	assert_contains(fails(run_bench(folder, "--size", "4")), "--size: '4' is not between");
	assert_contains(fails(run_bench(folder, "--threads", "1,,2")), "--threads: ''");
	assert_contains(fails(run_bench(folder, "--count", "-1")), "--count: '-1'");
	assert_contains(fails(run_bench(folder, "--steps", "fly")), "'fly' is unknown");
	assert_contains(fails(run_bench(folder, "--fast")), "--fast is not an option");
	assert_contains(fails(run_bench(folder, "--api", "library")), "--api library");
	assert_contains(fails(run_bench(folder, "--steps", "get-remote")), "needs a tierfs mount");
	assert_contains(fails(run_tierctl("bench", scratch_path("absent"))), "cannot work in");
	assert_text(folder_names(folder), "");
}

Test(bench, percentiles_are_within_two_percent)
{
	struct durations *latency = test_alloc(sizeof *latency);

	for (int64_t duration = 1; duration <= 1000; duration++)
		durations_add(latency, duration * MICROSECOND);
	assert_that(fabs(durations_percentile(latency, 50) / (500 * MICROSECOND) - 1) < 0.02);
	assert_that(fabs(durations_percentile(latency, 99) / (990 * MICROSECOND) - 1) < 0.02);
}
