/* What doctor and the daemon say about memory limits, kernels and logind. */
#include "tools/tierctl/hazards.h"

#include "tests/cli/helpers.h"
#include "util/memory_limit.h"

#include <inttypes.h>
#include <pwd.h>

static json_t *checks;

/* Takes the one check that was added, as "verdict: detail", or "" if there is none. */
static const char *added(void)
{
	json_t *check = json_array_get(checks, 0);
	const char *text = check ? strf("%s: %s", json_text_at(check, "verdict"),
	                                json_text_at(check, "detail"))
	                         : "";

	assert_that(json_array_size(checks) <= 1);
	assert_ok(json_array_clear(checks));
	return text;
}

static void start_checks(void)
{
	checks = json_parsed("[]");
}

TestSuite(hazards, .init = start_checks);

Test(hazards, kernels_that_mishandle_shared_mappings)
{
	static const char *const faulty[] = {"6.6.0", "6.6.23-arch1", "6.7.11", "6.8.0-31-generic"};
	static const char *const sound[] = {"6.1.0-18-amd64", "6.6.24", "6.8.3",
	                                    "6.12",           "7.6.1",  ""};

	for (size_t i = 0; i < COUNT_OF(faulty); i++) {
		hazards_check_mappings(checks, faulty[i]);
		assert_contains(added(), "--page-cache");
	}
	for (size_t i = 0; i < COUNT_OF(sound); i++) {
		hazards_check_mappings(checks, sound[i]);
		assert_text(added(), "");
	}
}

Test(hazards, a_limit_that_leaves_no_room)
{
	hazards_check_room(checks, 400 * MIB, 0);
	assert_contains(added(), "up to 128 MiB");
	hazards_check_room(checks, 300 * MIB, 40);
	assert_contains(added(), "warning: ");
}

Test(hazards, a_memory_tier_that_fits_only_without_the_margin)
{
	uint64_t most = memory_largest_tier(memory_limit(), 0);
	struct test_mount *mount = mount_tierfs(.memory = "16M");

	assert_contains(succeeds(run_tierctl("doctor", mount->path)), "ok       memory");
	assert_that(!strstr(test_mount_log(mount), "lower --memory"));
	test_mount_stop(mount);

	require_root(); /* /dev/shm is too small for such a tier */
	mount->config.memory = strf("%" PRIu64, most + 16 * MIB);
	test_mount_start(mount);
	assert_contains(test_mount_log(mount), "lower --memory");
	assert_contains(succeeds(run_tierctl("doctor", mount->path)), "warning  memory");
}

static const char *logout_verdict(uid_t user, const char *memory_dir)
{
	hazards_check_logout(checks, scratch_root(), user, memory_dir);
	return added();
}

Test(hazards, logind_empties_the_shared_memory_of_a_user)
{
	const char *shm = "/dev/shm/tierfs-1";
	const struct passwd *account = getpwuid(NOBODY);

	assert_that(account);
	assert_text(logout_verdict(NOBODY, shm), "");
	scratch_folder("run/systemd/seats");
	assert_contains(logout_verdict(NOBODY, shm), "enable-linger");
	assert_text(logout_verdict(0, shm), "");
	assert_text(logout_verdict(NOBODY, "/run/kv/tierfs-1"), "");

	scratch_folder("etc/systemd/logind.conf.d");
	write_text(scratch_path("etc/systemd/logind.conf"),
	           "[Login]\nRemoveIPC = no\n#RemoveIPC=yes\n");
	assert_text(logout_verdict(NOBODY, shm), "");
	write_text(scratch_path("etc/systemd/logind.conf.d/site.conf"), "[Login]\nRemoveIPC=yes\n");
	assert_contains(logout_verdict(NOBODY, shm), "enable-linger");

	write_text(strf("%s/%s", scratch_folder("var/lib/systemd/linger"), account->pw_name), "");
	assert_text(logout_verdict(NOBODY, shm), "");
}
