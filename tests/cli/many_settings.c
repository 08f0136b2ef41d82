/* More `set` lines than fit in a packet between the keeper and its server. */
#include "tests/cli/helpers.h"

#include <signal.h>
#include <stdio.h>

static void assert_last_setting_holds(const struct test_mount *mount)
{
	assert_text(
	        json_text_at(tierctl_json("set", in_mount(mount, "tenant-9999")), "settings.ttl"),
	        "9999s");
}

Test(many_settings, reach_every_server_of_a_mount)
{
	const char *path = strf("%s/tierfs.conf", scratch_folder("config"));
	FILE *file = fopen(path, "we");

	assert_that(file);
	for (unsigned i = 1; i < 10000; i++)
		assert_that(fprintf(file, "set = tenant-%u class=cache ttl=%us\n", i, i) > 0);
	assert_sys(fclose(file));
	struct test_mount *mount = mount_tierfs(.options = WORDS("--config", path));

	assert_last_setting_holds(mount);
	test_mount_crash_server(mount, SIGKILL);
	assert_last_setting_holds(mount);
	succeeds(run_tierctl("restart", mount->path));
	assert_last_setting_holds(mount);
	test_mount_stop(mount);
}
