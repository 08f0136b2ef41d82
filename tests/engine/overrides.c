/* --set: settings that hold for one run. */
#include "tests/engine/rig.h"

static _Thread_local uint64_t comparisons;

/* The linker sends every call of strcmp() here. NOLINTBEGIN(bugprone-reserved-identifier) */
int __real_strcmp(const char *a, const char *b);
int __wrap_strcmp(const char *a, const char *b);

int __wrap_strcmp(const char *a, const char *b)
{
	comparisons++;
	return __real_strcmp(a, b);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static struct settings settings_of(struct rig *rig, const char *path)
{
	struct settings settings;

	assert_ok(engine_settings(rig->engine, rig_ino(rig, path), &settings));
	return settings;
}

EngineTest(overrides, cost_work_in_proportion_to_their_number)
{
	const unsigned count = 2000;
	const char **sets = test_alloc((count + 1) * sizeof(*sets));

	for (unsigned i = 0; i < count; i++)
		sets[i] = strf("tenants/%u class=cache ttl=%uh", i, i + 1);
	comparisons = 0;
	struct rig *rig = start_engine(.sets = sets);

	assert_that(comparisons < 50 * count, "%llu comparisons", (unsigned long long)comparisons);
	assert_equal(settings_of(rig, "tenants/1234").ttl, 1235 * 3600 * SECOND);
}

EngineTest(overrides, add_up_for_one_directory_and_the_later_wins)
{
	struct rig *rig = start_engine(.sets = WORDS("d class=cache ttl=1h", "e class=local",
	                                             "./d/ ttl=2h upload=never"));
	struct settings settings = settings_of(rig, "d");

	assert_equal(settings.class, CLASS_CACHE);
	assert_equal(settings.ttl, 2 * 3600 * SECOND);
	assert_equal(settings.upload, UPLOAD_NEVER);
}
