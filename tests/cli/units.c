/* Tests of the small parsers and formatters in util/. */
#include "util/units.h"

#include "tests/cli/helpers.h"
#include "util/log.h"
#include "util/memory_limit.h"
#include "util/mounts.h"

#include <unistd.h>

Test(units, sizes_in_every_spelling)
{
	static const struct {
		const char *text;
		uint64_t bytes;
	} cases[] = {
	        {"0", 0},           {"4096", 4096},       {"512M", 512 * MIB},
	        {"8GiB", 8 * GIB},  {"1.5g", 1536 * MIB}, {" 2 GB ", 2 * GIB},
	        {"16Gi", 16 * GIB}, {".5k", 512},         {"25%", 250},
	        {"12.5 %", 125},    {"100%", 1000},       {"1P", GIB << 20},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		uint64_t bytes;

		assert_ok(units_parse_size(cases[i].text, 1000, &bytes, NULL));
		assert_equal(bytes, cases[i].bytes);
	}
}

Test(units, unclear_sizes_are_refused)
{
	static const char *const cases[] = {"",
	                                    "G",
	                                    "-1",
	                                    "1,5G",
	                                    "1.024",
	                                    "1e9",
	                                    "0x10",
	                                    "1X",
	                                    "1GiBs",
	                                    "1 2",
	                                    "101%",
	                                    "8192P",
	                                    "99999999999999999999999"};
	struct problem problem;
	uint64_t bytes;

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		assert_that(units_parse_size(cases[i], 1000, &bytes, &problem), "took %s",
		            cases[i]);
		assert_contains(problem.text, strf("'%s'", cases[i]));
	}
	assert_error(units_parse_size("5%", 0, &bytes, NULL), EINVAL);
}

Test(units, times)
{
	static const struct {
		const char *text;
		int64_t milliseconds;
	} good[] = {{"20", 20000},     {"0.25", 250},      {"500ms", 500},      {"10m", 600000},
	            {"7d", 604800000}, {"1h30m", 5400000}, {"2 Hours", 7200000}};
	static const char *const bad[] = {"", "s", "-1", "1h30", "5x", "1,5s", "99999999d"};
	int64_t time;

	for (size_t i = 0; i < COUNT_OF(good); i++) {
		assert_ok(units_parse_time(good[i].text, &time, NULL));
		assert_equal(time, good[i].milliseconds * MILLISECOND);
	}
	for (size_t i = 0; i < COUNT_OF(bad); i++)
		assert_that(units_parse_time(bad[i], &time, NULL), "took %s", bad[i]);
}

Test(units, printed_for_people)
{
	assert_text(units_size(1023).text, "1023 B");
	assert_text(units_size(1536 * MIB).text, "1.5 GiB");
	assert_text(units_size(GIB - 1).text, "1 GiB");
	assert_text(units_size(UINT64_MAX).text, "16 EiB");
	assert_text(units_time(0).text, "0s");
	assert_text(units_time(2500 * MICROSECOND).text, "2.5ms");
	assert_text(units_time(5400 * SECOND).text, "1h30m");
}

Test(log, a_flood_is_cut_short_and_names_stay_text)
{
	const char *path = scratch_path("log");
	struct problem last;

	assert_ok(log_to_file(path));
	for (int i = 0; i < 1000; i++)
		log_warn("%d: %s", i, ODD_NAME);
	log_debug("not wanted");
	log_info("another place still has its say");
	assert_equal(count_lines(read_text(path)), 11);
	assert_contains(read_text(path), "warn  9: " ODD_NAME_ESCAPED "\n");
	assert_contains(read_text(path), "still has its say");
	assert_that(log_last_problem(&last));
	assert_text(last.text, "999: " ODD_NAME);
}

Test(log, what_was_left_out_is_counted)
{
	struct log_site site = {clock_now() - 61 * SECOND, 10, 42};
	const char *path = scratch_path("log");

	assert_ok(log_to_file(path));
	log_write(&site, LOG_LEVEL_WARN, "again");
	assert_contains(read_text(path), "again (and 42 like it, not logged)");
}

Test(cgroup, the_tightest_limit_on_the_way_up_counts)
{
	const char *root = scratch_folder("cgroup"), *membership = scratch_path("membership");

	write_text(strf("%s/memory.max", scratch_folder("cgroup/job/step")), "max\n");
	write_text(scratch_path("cgroup/job/memory.max"), "2147483648\n");
	write_text(strf("%s/memory.limit_in_bytes", scratch_folder("cgroup/memory")),
	           "1073741824\n");
	write_text(membership, "0::/job/step\n");
	assert_equal(memory_limit_of_cgroup(membership, root), 2 * GIB);
	write_text(membership, "5:cpu:/job\n4:memory:/docker/not-visible-here\n");
	assert_equal(memory_limit_of_cgroup(membership, root), GIB);
	write_text(membership, "0::/\n");
	assert_that(memory_limit_of_cgroup(membership, root) == UINT64_MAX);
}

Test(paths, resolve_through_links_to_what_is_yet_to_be_made)
{
	const char *real = scratch_folder("real");
	char resolved[PATH_MAX];

	assert_sys(symlink("real", scratch_path("link")));
	assert_ok(mounts_resolve(scratch_path("link/"), resolved));
	assert_text(resolved, real);
	assert_ok(mounts_resolve(scratch_path("link/new/deeper"), resolved));
	assert_text(resolved, strf("%s/new/deeper", real));
	assert_that(mounts_path_within(resolved, real) && mounts_path_within(real, "/"));
	assert_that(!mounts_path_within(strf("%sm", real), real));
}
