#include "fs/options/options.h"

#include "fs/fuse/mount.h"
#include "tests/cli/helpers.h"
#include "util/log.h"

#define MACHINE_MEMORY (16 * GIB)
#define NO_VARIABLES ((const char *const[]){NULL})

static struct options options;
static struct problem problem;

static int parse(const char *const *variables, const char *const *words)
{
	options_free(&options);
	return options_parse(&options, (char *const *)words, (char *const *)variables,
	                     MACHINE_MEMORY, &problem);
}

static const char *config_of(const char *text)
{
	write_text(scratch_path("tierfs.conf"), text);
	return strf("--config=%s", scratch_path("tierfs.conf"));
}

static const char *refusal(const char *const *words)
{
	assert_that(parse(NO_VARIABLES, words), "took %s", words[1]);
	return problem.text;
}

Test(options, defaults)
{
	assert_ok(parse(NO_VARIABLES, WORDS("/mnt")));
	assert_text(options.mountpoint, "/mnt");
	assert_equal(options.memory, 4 * GIB);
	assert_that(options.disk_size.bytes == 0 && options.disk_size.percent == 80);
	assert_equal(options.drain_timeout, 20 * SECOND);
	assert_equal(options.log_level, LOG_LEVEL_INFO);
	assert_that(!options.remote && !options.root_class && !options.foreground);
}

static uint64_t memory_under(uint64_t limit, const char *const *words)
{
	options_free(&options);
	assert_ok(options_parse(&options, (char *const *)words, (char *const *)NO_VARIABLES, limit,
	                        &problem));
	return options.memory;
}

Test(options, the_default_memory_leaves_the_daemon_its_margin)
{
	assert_equal(memory_under(512 * MIB, WORDS("/mnt")), 128 * MIB);
	assert_equal(memory_under(292 * MIB, WORDS("/mnt")), 32 * MIB);
	assert_equal(memory_under(372 * MIB, WORDS("s3://bucket", "/mnt")), 32 * MIB);
	assert_equal(memory_under(64 * MIB, WORDS("/mnt")), ENGINE_MIN_MEMORY);
	assert_equal(memory_under(292 * MIB, WORDS("/mnt", "--memory=25%")), 73 * MIB);
}

Test(options, flags_beat_o_which_beats_variables_which_beat_the_file)
{
	const char *config = config_of("region=file\nprofile=file\nendpoint=file\nremote=file\n");

	assert_ok(parse(WORDS("TIERFS_REGION=variable", "TIERFS_PROFILE=variable",
	                      "TIERFS_ENDPOINT=variable", "TIERFS_REMOTE=", "TIERFS_PORT=tcp://x"),
	                WORDS("--region", "flag", "-o", "region=o,profile=o", config, "/mnt")));
	assert_text(options.region, "flag");
	assert_text(options.profile, "o");
	assert_text(options.endpoint, "variable");
	assert_text(options.remote, "file");
}

Test(options, a_stronger_source_can_turn_things_off)
{
	const char *config = config_of("read-only\nremote = s3://b\nmetrics = 9567\n");

	assert_ok(parse(WORDS("TIERFS_METRICS=off"),
	                WORDS(config, "--read-only=no", "--remote", "none", "/mnt")));
	assert_that(!options.read_only && !options.remote && !options.metrics);
}

Test(options, sets_of_every_source_count_with_the_strongest_last)
{
	static const char *const expected[] = {"a", "b", "c", "d,e", "f", "g"};

	assert_ok(parse(WORDS("TIERFS_SET=c"), WORDS("--set", "f", "-oset=d\\,e", "--set=g",
	                                             config_of("set=a\nset=b\n"), "/mnt")));
	assert_equal(options.sets.count, COUNT_OF(expected));
	for (size_t i = 0; i < COUNT_OF(expected); i++)
		assert_text(options.sets.items[i], expected[i]);
}

Test(options, drives_of_every_source_count_and_the_strongest_gives_the_size)
{
	const struct extra_disk *drives = options.extra_disks;
	const char *config = config_of("extra-disk=/a:1T\nextra-disk=near\n");

	assert_ok(parse(WORDS("TIERFS_EXTRA_DISK=/c:50%,/d\\,e:0"),
	                WORDS("--extra-disk=/a/:64M", "--extra-disk=/pci:1/x", config,
	                      "-oextra-disk=/b:c:1G", "/mnt")));
	assert_equal(options.extra_disk_count, 6);
	assert_that(!strcmp(drives[0].dir, "/a") && drives[0].size == 64 * MIB);
	assert_that(!strcmp(drives[1].dir, "/pci:1/x") && drives[1].percent == 80);
	assert_that(!strcmp(drives[2].dir, "/b:c") && drives[2].size == GIB);
	assert_that(!strcmp(drives[3].dir, "/c") && drives[3].percent == 50 && !drives[3].drain);
	assert_that(!strcmp(drives[4].dir, "/d,e") && drives[4].drain);
	assert_text(drives[5].dir, scratch_path("near"));
}

Test(options, a_later_restart_changes_the_size_of_a_drive)
{
	const struct option_changes changes = {
	        (char *const *)WORDS("--extra-disk=b:1G", "--extra-disk=/a:0", "--extra-disk=b:2G"),
	        "/here"};

	options_free(&options);
	assert_ok(options_parse_changed(&options, (char *const *)WORDS("--extra-disk=/a", "/mnt"),
	                                &changes, (char *const *)NO_VARIABLES, GIB, &problem));
	assert_equal(options.changes.count, 2);
	assert_text(options.changes.items[0], "--extra-disk=/here/b:2G");
	assert_text(options.changes.items[1], "--extra-disk=/a:0");
	assert_equal(options.extra_disk_count, 2);
}

Test(options, bad_drives_are_refused)
{
	assert_contains(refusal(WORDS("/mnt", "--extra-disk=/a", "--extra-disk=/a/:1G")), "twice");
	assert_contains(refusal(WORDS("/mnt", "--extra-disk=/a:b")), "colon");
	assert_contains(refusal(WORDS("/mnt", "--extra-disk=/a:1M")), "at least 8 MiB");
	assert_contains(refusal(WORDS("/mnt", "--extra-disk=:1G")), "needs a folder");
	assert_contains(refusal(WORDS("/mnt", config_of("disk-dir=/a\ndisk-dir=/b\n"))),
	                "extra-disk");
}

Test(options, disk_writes_may_be_none_at_all_or_unbounded)
{
	assert_ok(parse(NO_VARIABLES, WORDS("--disk-writes=0", "/mnt")));
	assert_that(options.disk_writes.given && !options.disk_writes.bytes);
	assert_ok(parse(WORDS("TIERFS_DISK_WRITES=1T"), WORDS("--disk-writes=off", "/mnt")));
	assert_that(!options.disk_writes.given);
	assert_contains(refusal(WORDS("/mnt", "--disk-writes=5%")), "5%");
}

Test(options, choices_match_their_enums)
{
	assert_ok(parse(NO_VARIABLES, WORDS("-fo", "passthrough=OFF,disk_io=threads,class=Cache",
	                                    "--log-level=warn", "--", "-dir")));
	assert_that(options.foreground && options.passthrough == PASSTHROUGH_OFF);
	assert_that(options.disk_io == DISK_IO_THREADS && options.log_level == LOG_LEVEL_WARN);
	assert_text(options.root_class, "cache");
	assert_text(options.mountpoint, "-dir");
	assert_ok(parse(NO_VARIABLES, WORDS("--passthrough=on", "--disk-io=uring", "/mnt")));
	assert_that(options.passthrough == PASSTHROUGH_ON && options.disk_io == DISK_IO_URING);
}

Test(options, a_flag_may_be_in_any_case_but_values_and_operands_are_left_alone)
{
	assert_ok(parse(NO_VARIABLES, WORDS("--Read_Only", "--REGION=--A_b", "--profile", "-P_q",
	                                    "-o", "", "--", "--My_Dir")));
	assert_that(options.read_only);
	assert_text(options.region, "--A_b");
	assert_text(options.profile, "-P_q");
	assert_text(options.mountpoint, "--My_Dir");
}

Test(options, a_line_of_fstab)
{
	assert_ok(parse(
	        NO_VARIABLES,
	        WORDS("s3://b/p", "/mnt", "-o",
	              "ro,nosuid,relatime,_netdev,x-systemd.requires=a,allow_other,memory=1G")));
	assert_text(options.remote, "s3://b/p");
	assert_that(options.read_only && options.allow_other && options.memory == GIB);
	assert_equal(options.mount_flags.count, 3);
	assert_text(options.mount_flags.items[1], "nosuid");
	assert_ok(parse(NO_VARIABLES, WORDS("none", "/mnt", "-o", "rw,remote=s3://b")));
	assert_that(options.remote && !options.read_only);
}

Test(options, a_file_as_windows_saves_it)
{
	const char *config = config_of("\xef\xbb\xbf# a comment\r\n[Tierfs]\r\n\r\n"
	                               "  MEMORY\t=  \"1.5 GiB\"   ; why\r\n"
	                               "Disk_Dir = 'state #1'\r\n--direct-writes = TRUE");

	assert_ok(parse(NO_VARIABLES, WORDS(config, "/mnt")));
	assert_equal(options.memory, 1536 * MIB);
	assert_text(options.disk_dir, scratch_path("state #1"));
	assert_that(options.direct_writes);
}

Test(options, a_no_break_space_separates_settings)
{
	assert_ok(parse(NO_VARIABLES, WORDS(config_of("set = dir\u00a0class=keep"), "/mnt")));
	assert_text(options.sets.items[0], "dir class=keep");
}

Test(options, mistakes_in_a_file_are_given_with_their_line)
{
	static const char *const cases[][2] = {
	        {"\nmemroy = 1G\n", "tierfs.conf:2: unknown option memroy; did you mean memory?"},
	        {"memory=1G\n#\nMemory=2G\n", "tierfs.conf:3: memory is already set on line 1"},
	        {"memory = 1,5G\n", "tierfs.conf:1: memory: '1,5G' is not a size"},
	        {"memory: 1G\n", "tierfs.conf:1: write the line as name = value"},
	        {"remote =\n", "tierfs.conf:1: remote: needs a value"},
	        {"[other]\nmemory=1G\n", "tierfs.conf:2: under [other]"},
	        {"config = x\n", "tierfs.conf:1: one file cannot name another"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++)
		assert_contains(refusal(WORDS("/mnt", config_of(cases[i][0]))), cases[i][1]);
}

Test(options, mistakes_on_the_command_line_come_with_the_fix)
{
	static const char *const cases[][3] = {
	        {"--memroy", "1G", "did you mean --memory?"},
	        {"--disk", "1G", "did you mean --disk-"},
	        {"--anon", NULL, "did you mean --anonymous?"},
	        {"-foreground", NULL, "write --foreground, with two dashes"},
	        {"-fx", NULL, "-x is not an option; see tierfs --help"},
	        {"-o", NULL, "-o: needs a value"},
	        {"--zzz", NULL, "see tierfs --help"},
	        {"-memory", "1G", "write --memory, with two dashes"},
	        {"-o", "dsik-size=1G", "did you mean -o disk-size?"},
	        {"--memory", "lots", "--memory: 'lots' is not a size; write"},
	        {"--memory", "64", "is 64 B; give at least 8 MiB"},
	        {"--memory", "--read-only", "--memory: needs a value"},
	        {"--disk-size", "0%", "give at least"},
	        {"--class", "kv", "not one of keep|cache|local"},
	        {"--upload-workers", "0", "from 1 to 1024"},
	        {"--refresh", "0", "give at least 100ms"},
	        {"--read-only=maybe", NULL, "neither yes nor no"},
	        {"/other", NULL, "'/mnt' is not a SOURCE"},
	        {"/other", "/third", "too many arguments"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++)
		assert_contains(refusal(WORDS("/mnt", cases[i][0], cases[i][1])), cases[i][2]);
	assert_contains(refusal(WORDS("-f", "s3://bucket")), "no mountpoint");
	assert_contains(refusal(WORDS("s3://a", "/mnt", "--remote=s3://b")), "different remotes");
}

Test(options, a_misplaced_secret_is_not_repeated)
{
	assert_that(!strstr(refusal(WORDS("/mnt", "--secret-key=hunter2")), "hunter2"));
	assert_contains(problem.text, "AWS_SECRET_ACCESS_KEY");
	assert_that(!strstr(refusal(WORDS("/mnt", config_of("token = hunter2\n"))), "hunter2"));
	assert_that(!strstr(refusal(WORDS("/mnt", config_of("hunter2\n"))), "hunter2"));
}
