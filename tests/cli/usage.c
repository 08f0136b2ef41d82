/* tierctl top, advise and stat: who uses what, and how large a cache should be. */
#include "tests/cli/helpers.h"

#include <sys/stat.h>
#include <time.h>

#define BLOCK (64 * KIB)

static void use_block(const char *path, unsigned reads)
{
	assert_ok(sample_write(path, 1, BLOCK));
	while (reads--)
		assert_ok(sample_verify(path, 1, BLOCK));
}

/* "large" has the bytes, and the directory with the odd name has the hits. */
static struct test_mount *mount_with_tenants(void)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));

	assert_sys(mkdir(in_mount(mount, "large"), 0755));
	assert_sys(mkdir(in_mount(mount, "%s", ODD_NAME), 0755));
	use_block(in_mount(mount, "large/a"), 1);
	use_block(in_mount(mount, "large/b"), 0);
	use_block(in_mount(mount, "%s/a", ODD_NAME), 5);
	return mount;
}

static json_t *directory(json_t *top, size_t rank)
{
	return json_array_get(json_object_get(top, "directories"), rank);
}

Test(usage, top_ranks_directories_and_keeps_their_names_as_text)
{
	struct test_mount *mount = mount_with_tenants();
	json_t *by_bytes = tierctl_json("top", mount->path);
	json_t *by_hits = tierctl_json("top", "--sort", "hits", mount->path);
	const char *screen = succeeds(run_tierctl("top", "--sort", "traffic", mount->path));

	assert_text(json_text_at(directory(by_bytes, 0), "name"), "large");
	assert_that(json_number_at(directory(by_bytes, 0), "memory_bytes") == 2 * BLOCK);
	assert_that(json_number_at(by_bytes, "total.written_bytes") == 3 * BLOCK);
	assert_text(json_text_at(directory(by_hits, 0), "name"), ODD_NAME);
	assert_that(json_number_at(directory(by_hits, 0), "hits") == 5);
	assert_contains(screen, "320 KiB    64 KiB  " ODD_NAME_ESCAPED "\n  128 KiB");
	assert_that(count_lines(screen) == 5 && !strchr(screen, '\033'), "%s", screen);
}

Test(usage, top_watches_until_the_daemon_ends)
{
	struct test_mount *mount = mount_with_tenants();
	struct process *top = process_start(
	        &(struct command){.words = WORDS(built_program("tierctl"), "top", "--watch",
	                                         "--interval", "100ms", mount->path)});

	wait_until(strstr(read_text(top->out_path), "traffic a second"));
	assert_sys(mkdir(in_mount(mount, "newcomer"), 0755));
	wait_until(strstr(read_text(top->out_path), "newcomer"));
	test_mount_stop(mount);
	assert_that(process_wait(top).status != 0);
}

Test(usage, top_shows_another_user_no_private_name_or_figure)
{
	require_root();
	struct test_mount *mount = mount_with_tenants();

	assert_sys(mkdir(in_mount(mount, "large/secret"), 0755));
	assert_sys(chmod(in_mount(mount, "large"), 0711));

	const char *text = succeeds(tierctl_as(NOBODY, "top", "--json", mount->path));
	json_t *top = json_parsed(text), *large = directory(top, 1);

	assert_that(!strstr(text, "secret"));
	assert_text(json_text_at(large, "name"), "large");
	assert_that(json_is_null(json_object_get(large, "hits")));
	assert_that(json_number_at(top, "total.size") == BLOCK);
	assert_that(json_number_at(top, "total.partial"));
	assert_contains(succeeds(tierctl_as(NOBODY, "top", mount->path)), "large (no permission)");
	assert_contains(one_complaint(tierctl_as(NOBODY, "top", in_mount(mount, "large")), 1),
	                "Permission denied");
}

Test(usage, stat_gives_hits_and_last_use)
{
	time_t began = time(NULL);
	struct test_mount *mount = mount_with_tenants();

	assert_that(test_mount_stat(mount, mount->path, "hits") == 6);
	assert_that(test_mount_stat(mount, in_mount(mount, "large/b"), "hits") == 0);
	assert_that(test_mount_stat(mount, in_mount(mount, "large/a"), "last_use") >=
	            (uint64_t)began - 1);
	assert_contains(succeeds(run_tierctl("stat", in_mount(mount, "large/a"))),
	                "1 hit, last used ");
}

Test(usage, advise_says_when_it_has_seen_too_little_and_takes_an_endurance)
{
	struct test_mount *mount = mount_with_tenants();

	assert_contains(succeeds(run_tierctl("advise", mount->path)), "Too little traffic");
	succeeds(run_tierctl("evict", "--to", "disk", mount->path));

	json_t *assumed = tierctl_json("advise", mount->path);
	json_t *given = tierctl_json("advise", "--endurance", "600T", mount->path);
	double a_day = (double)json_number_at(given, "written_bytes_per_day");
	double years = json_real_value(json_find(given, "years"));

	assert_that(!json_number_at(given, "enough") && json_is_null(json_find(given, "now")));
	assert_that(json_number_at(assumed, "endurance_assumed"));
	assert_that(!json_number_at(given, "endurance_assumed"));
	assert_that((int)(years * 365.25 * a_day / (double)(GIB << 10) + 0.5) == 600);
}

Test(usage, bad_arguments_are_named)
{
	struct test_mount *mount = mount_with_tenants();

	assert_contains(one_complaint(run_tierctl("top", "--sort", "size", mount->path), 2),
	                "bytes, hits or traffic");
	assert_contains(one_complaint(run_tierctl("top", in_mount(mount, "large/a")), 1),
	                "tierctl stat");
	assert_contains(one_complaint(run_tierctl("advise", "--endurance", "0", mount->path), 2),
	                "TBW");
	one_complaint(run_tierctl("advise", "--endurance", "long", mount->path), 2);
}

static const char *scrape(const struct test_mount *mount)
{
	const char *address = json_text_at(tierctl_json("status", mount->path), "metrics");

	return succeeds(run_program("curl", "-sSf", strf("http://%s/metrics", address)));
}

static const char *make_tenant(const struct test_mount *mount, const char *name)
{
	const char *path = in_mount(mount, "%s", name);

	assert_sys(mkdir(path, 0755));
	succeeds(run_tierctl("set", path, "class=cache", "max-size=16M"));
	use_block(strf("%s/block", path), 2);
	return path;
}

static const char *hits_by_inode(const char *path)
{
	struct stat dir;

	assert_sys(stat(path, &dir));
	return strf("\ntierfs_directory_hits_total{dir=\"%ju\"} 2\n", (uintmax_t)dir.st_ino);
}

Test(usage, directories_with_settings_have_metrics_that_name_nothing_private)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--metrics", "0"));

	assert_sys(mkdir(in_mount(mount, "home"), 0711));
	make_tenant(mount, "a\"b");

	const char *secret = make_tenant(mount, "home/secret"), *odd = make_tenant(mount, ODD_NAME);
	const char *page = scrape(mount);

	assert_contains(page, "\ntierfs_directory_hits_total{dir=\"/a\\\"b\"} 2\n");
	assert_contains(page, "\ntierfs_directory_local_bytes{dir=\"/a\\\"b\"} 65536\n");
	assert_contains(page, "\ntierfs_directory_max_size_bytes{dir=\"/a\\\"b\"} 16777216\n");
	assert_contains(page, hits_by_inode(secret));
	assert_contains(page, hits_by_inode(odd));
	assert_that(!strstr(page, "secret") && !strstr(page, "/home"));
	remove_tree(in_mount(mount, "a\"b"));
	assert_that(!strstr(scrape(mount), "dir=\"/a"));
}

Test(usage, only_so_many_directories_have_metrics)
{
	const char *config = scratch_path("tierfs.conf"), *lines = "";
	size_t series = 0;

	for (unsigned i = 0; i < 300; i++)
		lines = strf("%sset = d%u class=cache\n", lines, i);
	write_text(config, lines);

	struct test_mount *mount =
	        mount_tierfs(.options = WORDS("--metrics", "0", "--config", config));

	for (const char *at = scrape(mount); (at = strstr(at, "\ntierfs_directory_hits_total{"));
	     at++)
		series++;
	assert_equal(series, 256);
}
