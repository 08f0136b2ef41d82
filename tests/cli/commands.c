/* tierctl against real mounts. */
#include "tests/cli/helpers.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *where(struct test_mount *mount, const char *name)
{
	json_t *found = tierctl_json("stat", in_mount(mount, "%s", name));

	return strf("%s%s%s%s", json_number_at(found, "memory_bytes") ? "M" : "-",
	            json_number_at(found, "disk_bytes") ? "D" : "-",
	            json_number_at(found, "remote_bytes") ? "R" : "-",
	            json_number_at(found, "pinned") ? " pinned" : "");
}

Test(commands, bad_usage_is_one_line_and_status_2)
{
	static const char *const cases[][4] = {
	        {"stauts", NULL, NULL, "did you mean status?"},
	        {"umount", NULL, NULL, "did you mean unmount?"},
	        {"warm", "--pinn", ".", "did you mean --pin?"},
	        {"gc", "--dry", ".", "did you mean --dry-run?"},
	        {"sync", "--timeout", "--json", "--timeout: needs a value: TIME"},
	        {"sync", "--pin", ".", "see tierctl sync --help"},
	        {"bench", "--thr=0", ".", "--threads: '0' is not a number"},
	        {"warm", "--to=remote", ".", "--to memory or --to disk"},
	        {"evict", ".", NULL, "needs --to disk or --to remote"},
	        {"gc", ".", NULL, "needs --older-than"},
	        {"gc", "--dry-run=no", ".", "takes no value"},
	        {"sync", "--timeout=soon", ".", "'soon' is not a time"},
	        {"set", ".", "cache", "is not name=value"},
	        {"stat", NULL, NULL, "no path"},
	        {"restart", "--json", NULL, "no path"},
	        {"restart", "--memory=1G", ".", "the path comes before the options"},
	        {"guard", "a", "b", "too many paths"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++)
		assert_contains(
		        one_complaint(run_tierctl(cases[i][0], cases[i][1], cases[i][2]), 2),
		        cases[i][3]);
}

Test(commands, a_path_outside_a_mount_is_named)
{
	struct outcome outcome = run_tierctl("stat", "--json", scratch_root());

	assert_contains(one_complaint(outcome, 1), "is not in a tierfs mount");
	assert_equal(json_number_at(json_parsed(outcome.out), "ok"), false);
	assert_contains(one_complaint(run_tierctl("unmount", "/proc"), 1), "is not a tierfs mount");
	assert_contains(one_complaint(run_tierctl("sync", scratch_path(ODD_NAME)), 1),
	                ODD_NAME_ESCAPED ": No such file");
}

Test(commands, files_move_between_the_tiers)
{
	struct test_mount *mount = mount_tierfs(.bucket = test_bucket_create());
	const char *model = in_mount(mount, "model");

	assert_sys(mkdir(model, 0755));
	assert_ok(sample_write(in_mount(mount, "model/a"), 1, 3 * MIB));
	assert_ok(sample_write(in_mount(mount, "model/b"), 2, MIB));
	assert_text(succeeds(run_tierctl("sync", model)), "");
	succeeds(run_tierctl("evict", "--to", "remote", model));
	assert_text(where(mount, "model/a"), "--R");
	assert_contains(succeeds(run_tierctl("warm", "--to", "disk", model)),
	                "2 files (4 MiB) on disk");
	assert_contains(where(mount, "model/a"), "DR");
	assert_equal(json_number_at(tierctl_json("warm", "--pin", model), "bytes"), 4 * MIB);
	assert_text(where(mount, "model"), "MDR pinned");
	assert_contains(succeeds(run_tierctl("stat", model)),
	                "4 MiB in 2 files, class keep, 2 pinned");
	succeeds(run_tierctl("unpin", model));
	succeeds(run_tierctl("evict", "--to=disk", model));
	assert_text(where(mount, "model/b"), "-DR");
	assert_equal(json_number_at(tierctl_json("check", model), "failures"), 0);
	assert_ok(sample_verify(in_mount(mount, "model/a"), 1, 3 * MIB));
}

Test(commands, set_warns_if_an_option_of_the_mount_overrides_it)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class", "cache"));
	json_t *result = tierctl_json("set", mount->path, "class=keep", "ttl=1h");
	const json_t *findings = json_object_get(result, "findings");

	assert_text(json_text_at(result, "settings.class"), "cache");
	assert_equal(json_array_size(findings), 1);
	assert_contains(json_text_at(json_array_get(findings, 0), "what"),
	                "class=keep is stored, but this mount's options give class=cache");
	result = tierctl_json("set", mount->path, "class=cache");
	assert_equal(json_array_size(json_object_get(result, "findings")), 0);
}

Test(commands, set_refresh_and_gc)
{
	struct test_bucket *bucket = test_bucket_create();
	struct test_mount *mount = mount_tierfs(.bucket = bucket);
	const char *blocks = in_mount(mount, "blocks");

	assert_sys(mkdir(blocks, 0755));
	succeeds(run_tierctl("set", blocks, "class=cache", "ttl=1h"));
	assert_contains(succeeds(run_tierctl("set", blocks)), "ttl=1h                    set here");
	assert_contains(succeeds(run_tierctl("set", blocks)),
	                "consistency=eventual      inherited");
	assert_text(json_text_at(tierctl_json("set", blocks), "settings.class"), "cache");
	assert_contains(one_complaint(run_tierctl("set", blocks, "class=kv"), 1),
	                "keep, cache or local");

	test_bucket_put_text(bucket, "blocks/old", "12345");
	succeeds(run_tierctl("refresh", blocks));
	assert_text(folder_names(blocks), "old");
	assert_contains(succeeds(run_tierctl("gc", blocks, "--max-size=0", "--dry-run")),
	                "1 file (5 B) would be deleted");
	assert_equal(json_number_at(tierctl_json("gc", blocks, "--older-than=1d"), "files"), 0);
	assert_equal(
	        json_number_at(tierctl_json("gc", blocks, "--older-than=1d", "--by-use"), "files"),
	        0);
	assert_that(test_bucket_has(bucket, "blocks/old"));
	succeeds(run_tierctl("gc", blocks, "--max-size=0"));
	test_mount_sync(mount);
	assert_that(!test_bucket_has(bucket, "blocks/old"));
}

Test(commands, names_stay_text_and_reach_the_right_file)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--class=local"));
	const char *odd = in_mount(mount, "%s", ODD_NAME), *latin = in_mount(mount, "caf\xe9");

	write_text(odd, "123");
	write_text(latin, "12345");
	assert_contains(succeeds(run_tierctl("stat", odd)), ODD_NAME_ESCAPED ": 3 B");
	assert_text(json_text_at(tierctl_json("stat", odd), "path"), odd);
	assert_equal(test_mount_stat(mount, latin, "size"), 5);
	assert_contains(json_text_at(tierctl_json("stat", latin), "path"), "/caf\\xe9");
	assert_equal(count_lines(succeeds(run_tierctl("stat", "--json", odd, latin))), 2);
}

Test(commands, sync_and_unmount_name_what_an_outage_holds_back)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);
	struct test_mount *mount = mount_tierfs(.bucket = bucket, .proxy = proxy);

	proxy_inject(proxy, .kind = FAULT_DROP, .methods = WRITE_METHODS);
	write_text(in_mount(mount, "%s", "late\"one"), "text");
	wait_until(test_mount_counter(mount, "backlog_files"));

	struct outcome outcome = run_tierctl("sync", "--timeout=300ms", mount->path);

	assert_equal(outcome.status, 3);
	assert_contains(outcome.err, in_mount(mount, "late\"one: "));
	assert_that(!strchr(outcome.err, '\r'), "a progress bar without a terminal");
	assert_contains(
	        on_terminal(strf("%s sync --timeout 1 %s", built_program("tierctl"), mount->path)),
	        "\r\033[Ksyncing ");

	outcome = run_tierctl("unmount", "--json", "--timeout=0", mount->path);
	assert_equal(json_number_at(json_parsed(succeeds(outcome)), "drained"), false);
	assert_contains(outcome.err, "mounted, now or later");
	assert_equal(process_wait(mount->daemon).status, 0);

	proxy_heal(proxy);
	succeeds(run_tierctl("unmount", test_mount_start(mount)->path));
	assert_text(test_bucket_files(bucket), "late\"one");
}

Test(commands, unmount_names_who_keeps_it_busy)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct process *sleeper = process_start(
	        &(struct command){.words = WORDS("sleep", "100"), .folder = mount->path});

	wait_until(strcmp(read_text(strf("/proc/%d/comm", sleeper->pid)), "sleep\n") == 0);
	assert_contains(fails(run_tierctl("unmount", mount->path)),
	                strf("sleep (pid %d) has its working directory there", sleeper->pid));
	assert_that(is_mounted(mount->path));
	process_signal(sleeper, SIGKILL);
	process_wait(sleeper);
	succeeds(run_command(&(struct command){
	        .words = WORDS(built_program("tierctl"), "unmount", "."), .folder = mount->path}));
	assert_that(!is_mounted(mount->path));
	assert_equal(process_wait(mount->daemon).status, 0);
}

Test(commands, unmount_reads_relative_paths_from_where_it_started)
{
	struct test_mount *here = mount_tierfs(.memory = "16M");
	struct test_mount *other = mount_tierfs(.memory = "16M");
	const char *way = strf("../../..%s", other->path + strlen(scratch_root()));

	assert_sys(mkdir(in_mount(here, "dir"), 0755));
	succeeds(run_command(&(struct command){
	        .words = WORDS(built_program("tierctl"), "unmount", "..", way),
	        .folder = in_mount(here, "dir"),
	}));
	assert_that(!is_mounted(here->path) && !is_mounted(other->path));
}

Test(commands, status_fits_a_screen_and_has_colour_only_when_wanted)
{
	struct test_mount *mount = mount_tierfs(.bucket = test_bucket_create());
	const char *command = strf("%s status %s", built_program("tierctl"), mount->path);

	assert_ok(sample_write(in_mount(mount, "file"), 1, 32 * MIB));

	const char *screen = succeeds(run_command(&(struct command){
	        .words = WORDS(built_program("tierctl"), "status"),
	        .environment = WORDS("LC_ALL=C"),
	        .folder = mount->path,
	}));

	assert_that(widest_line(screen) < 80 && count_lines(screen) < 24, "%s", screen);
	assert_contains(screen, "memory    ############............  32 MiB of 64 MiB");
	assert_contains(screen, strf("pid %d", mount->daemon->pid));
	assert_that(!strchr(screen, '\033'));
	assert_contains(on_terminal(command), "\033[1mmemory");
	assert_that(!strchr(on_terminal(strf("NO_COLOR=1 %s", command)), '\033'));
}

Test(commands, watch_shows_rates_and_latency_until_the_daemon_ends)
{
	struct test_mount *mount = mount_tierfs(.memory = "16M");
	struct process *watch = process_start(
	        &(struct command){.words = WORDS(built_program("tierctl"), "status", "--watch",
	                                         "--interval=100ms", mount->path)});

	wait_until(sample_write(in_mount(mount, "file"), 1, MIB) == 0 &&
	           strstr(read_text(watch->out_path), "\n          write "));
	assert_contains(read_text(watch->out_path), "iB/s written");
	test_mount_stop(mount);
	assert_equal(process_wait(watch).status, 1);
}

Test(commands, doctor_tests_a_setup_before_it_is_mounted)
{
	struct test_bucket *bucket = test_bucket_create();
	struct proxy *proxy = proxy_start(bucket->port);
	const char *const *words =
	        WORDS(built_program("tierctl"), "doctor", "--json", "--remote", bucket->url,
	              "--endpoint", proxy_endpoint(proxy), "--disk-dir", scratch_path("new/disk"));

	require_fuse();

	json_t *report = json_parsed(succeeds(run_command(&(struct command){.words = words})));

	assert_contains(verdict_on(report, "round_trip"), "ok: ");
	assert_contains(verdict_on(report, "clock"), "ok: ");
	assert_that(!test_bucket_list(bucket, "")[0] && !path_exists(scratch_path("new")));

	write_text(scratch_path("new"), "a file in the way");
	proxy_inject(proxy, .kind = FAULT_REPLY, .methods = "PUT", .status = 403,
	             .body = S3_ERROR("AccessDenied"));

	struct outcome outcome = run_command(&(struct command){.words = words});

	assert_equal(outcome.status, 1);
	assert_contains(verdict_on(json_parsed(outcome.out), "round_trip"), "failed: cannot write");
	assert_contains(verdict_on(json_parsed(outcome.out), "disk_dir"), "another --disk-dir");
}

Test(commands, doctor_names_the_proxy_and_the_credentials_in_use)
{
	struct test_bucket *bucket = test_bucket_create();
	const char *proxy = strf("http_proxy=http://127.0.0.1:%d", free_port());
	struct command doctor = {
	        .words =
	                WORDS(built_program("tierctl"), "doctor", "--json", "--remote", bucket->url,
	                      "--endpoint", bucket->endpoint, "--disk-dir", scratch_path("disk")),
	        .environment = WORDS(proxy, "no_proxy=127.0.0.1"),
	};
	json_t *report = json_parsed(run_command(&doctor).out);

	assert_contains(verdict_on(report, "proxy"), "ok: none");
	assert_contains(verdict_on(report, "credentials"), "credentials: environment");
	doctor.environment = WORDS(proxy, "no_proxy", "NO_PROXY");
	assert_contains(verdict_on(json_parsed(run_command(&doctor).out), "proxy"),
	                "warning: http_proxy");
}

Test(commands, doctor_has_a_daemon_use_its_own_credentials)
{
	struct test_mount *mount =
	        mount_tierfs(.bucket = test_bucket_create(), .options = WORDS("--passthrough=off"));
	json_t *report = json_parsed(succeeds(run_command(&(struct command){
	        .words = WORDS(built_program("tierctl"), "doctor", "--json", mount->path),
	        .environment = WORDS("AWS_SECRET_ACCESS_KEY=wrong"),
	})));

	assert_contains(verdict_on(report, "round_trip"), "ok: ");
	assert_contains(verdict_on(report, "passthrough"), "warning: off: ");
}
