/* The `revision` setting, whose value is the user's own text. */
#include "tests/engine/rig.h"

#define SETTINGS ".tierfs/settings/d/.settings"

EngineTest(revision, is_stored_where_older_releases_skip_it_and_survives_a_kill)
{
	struct rig *rig = start_engine(.bucket = test_bucket_create());
	struct settings settings;

	assert_ok(rig_mkdir(rig, "d"));
	rig_set(rig, "d", "class=cache revision=Step=7");
	rig_kill(rig);
	rig_sync(rig_start(rig));
	assert_text(test_bucket_get(rig->bucket, SETTINGS, NULL), "class=cache");
	assert_text(test_bucket_get(rig->bucket, SETTINGS "2", NULL), "revision=Step=7");
	assert_ok(engine_settings(rig->engine, rig_ino(rig, "d"), &settings));
	assert_text(settings.revision, "Step=7");
}

/* Assigning a class lets go of files that a directory holds in their old class. */
Test(revision, is_not_taken_for_another_setting)
{
	assert_that(!settings_assigns("ttl=1h revision=class=cache", SETTING_CLASS));
	assert_that(settings_assigns("revision=7\tCLASS=inherit", SETTING_CLASS));
}
