/* Reading the `revision` setting. tests/python/test_revision.py tests the setting itself. */
#include "tests/client/helpers.h"

#include <string.h>

Test(revision, is_read_whole_or_not_at_all)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--set", "kv revision=step-7"));
	struct tierfs *client = connect_to(mount->path);
	char revision[TIERFS_REVISION_SIZE];

	assert_ok(tierfs_get_revision(client, "kv", revision, sizeof(revision)));
	assert_text(revision, "step-7");
	assert_ok(tierfs_get_revision(client, "", revision, sizeof(revision)));
	assert_text(revision, "");
	assert_error(tierfs_get_revision(client, "kv", revision, strlen("step-7")), EMSGSIZE);
	assert_text(revision, "");
	assert_error(tierfs_get_revision(client, NULL, revision, sizeof(revision)), EINVAL);
	assert_error(tierfs_get_revision(client, "kv", NULL, 0), EINVAL);
}
