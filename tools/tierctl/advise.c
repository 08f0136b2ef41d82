/* The advise command: the hit ratio against the size of the cache, and what follows from it. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define INDENT 10
#define DAYS_A_YEAR 365.25
/* A read-intensive drive is rated for one write of its size a day, over five years. */
#define ASSUMED_DRIVE_WRITES (5 * DAYS_A_YEAR)
#define AGES 100 /* years, beyond which wear does not matter */

static double number(const json_t *object, const char *name)
{
	return json_number_value(json_object_get(object, name));
}

static struct units_text size_text(const json_t *object, const char *name)
{
	return units_size(message_get_count(object, name));
}

static const json_t *tier_of(const json_t *advice, const char *forecast, const char *tier)
{
	return json_object_get(json_object_get(advice, forecast), tier);
}

static double percent_of(const json_t *point)
{
	return 100 * number(point, "hit_ratio");
}

static bool is_full(const json_t *point)
{
	return json_is_true(json_object_get(point, "full"));
}

/* Adds the drives' endurance and the years that it gives. The writes are spread over them all. */
static int add_lifetime(json_t *drives, const struct arguments *arguments)
{
	bool given = has_flag(arguments, FLAG_ENDURANCE);
	double count = (double)max_u64(message_get_count(drives, "count"), 1);
	double each = given ? (double)arguments->flags[FLAG_ENDURANCE].number
	                    : number(drives, "limit_bytes") / count * ASSUMED_DRIVE_WRITES;
	double a_year = number(drives, "written_bytes_per_day") * DAYS_A_YEAR;
	json_t *added =
	        json_pack("{so sb so}", "endurance_bytes",
	                  message_count(each < (double)INT64_MAX ? (uint64_t)each : INT64_MAX),
	                  "endurance_assumed", !given, "years",
	                  a_year > 0 ? json_real(each * count / a_year) : json_null());
	int failed = json_object_update(drives, added);

	json_decref(added);
	return failed ? -ENOMEM : 0;
}

static void print_traffic(const json_t *advice)
{
	const json_t *measured = json_object_get(advice, "measured");
	uint64_t skipped = message_get_count(advice, "skipped");

	screen_row(STYLE_BOLD, "seen", INDENT, "%s in %s, of which %s sampled",
	           screen_plural(message_get_count(advice, "lookups"), "lookup").text,
	           units_time((int64_t)number(advice, "seconds") * SECOND).text,
	           screen_count(message_get_count(advice, "samples")).text);
	if (json_is_object(measured))
		screen_row(STYLE_PLAIN, "", INDENT,
		           "%.1f%% hit in memory, prefetch included, and %.1f%% locally",
		           100 * number(measured, "memory_hit_ratio"),
		           100 * number(measured, "local_hit_ratio"));
	if (skipped)
		screen_row(STYLE_PLAIN, "", INDENT, "%s more came too fast to be simulated",
		           screen_count(skipped).text);
}

static const char *landmark(const json_t *advice, const json_t *point)
{
	static const char *const marks[][3] = {
	        {"now", "local", "  <- memory and disk now"},
	        {"now", "memory", "  <- memory now"},
	        {"double_disk", "local", "  <- with twice the disk"},
	        {"double_memory", "memory", "  <- twice the memory"},
	};

	for (size_t i = 0; i < COUNT_OF(marks); i++)
		if (message_get_count(tier_of(advice, marks[i][0], marks[i][1]), "size") ==
		    message_get_count(point, "size"))
			return marks[i][2];
	return "";
}

static void print_chart(const json_t *advice)
{
	const json_t *curve = json_object_get(advice, "curve");
	const json_t *largest = json_array_get(curve, json_array_size(curve) - 1);
	const double steps = 1000;

	screen_print("%s", "");
	screen_row(STYLE_BOLD, "curve", INDENT, "%9s  hit ratio", "files");
	for (size_t i = 0; i < json_array_size(curve); i++) {
		const json_t *point = json_array_get(curve, i);

		screen_print("%*s%9s  %s %5.1f%%%s%s", INDENT, "", size_text(point, "size").text,
		             screen_bar((uint64_t)(steps * percent_of(point)),
		                        (uint64_t)(steps * percent_of(largest)), SCREEN_MAX_BAR)
		                     .text,
		             percent_of(point), is_full(point) ? " " : "+",
		             landmark(advice, point));
	}
	if (!is_full(largest))
		screen_row(STYLE_PLAIN, "", INDENT,
		           "+ The traffic has not filled that size yet, so its ratio may rise.");
	screen_print("%s", "");
}

static void print_doubling(const json_t *advice, const char *label, const char *forecast,
                           const char *tier, const char *hits)
{
	const json_t *now = tier_of(advice, "now", tier), *then = tier_of(advice, forecast, tier);

	screen_row(STYLE_BOLD, label, INDENT,
	           "%s in place of %s would take %s from %.1f%% to %.1f%% (%+.1f points).%s",
	           size_text(then, "limit_bytes").text, size_text(now, "limit_bytes").text, hits,
	           percent_of(now), percent_of(then), percent_of(then) - percent_of(now),
	           is_full(now) ? "" : " It is not full yet.");
}

static void print_uploads(const json_t *uploads)
{
	double count = number(uploads, "count"), saved = number(uploads, "saved_by_reused");

	if (count > 0)
		screen_row(STYLE_BOLD, "uploads", INDENT,
		           "upload=reused would have saved about %s of %s (%.0f%%), for the blocks "
		           "that this node never read again. Other nodes would miss those.",
		           screen_count((uint64_t)saved).text,
		           screen_plural((uint64_t)count, "PUT request").text, 100 * saved / count);
	else
		screen_row(STYLE_BOLD, "uploads", INDENT,
		           "No cache file goes up unread, so upload=reused would save nothing.");
}

static void print_drives(const json_t *drives)
{
	double years = number(drives, "years");
	char life[64];

	if (!json_is_number(json_object_get(drives, "years"))) {
		screen_row(STYLE_BOLD, "drives", INDENT, "No file has been written to them.");
		return;
	}
	if (years > AGES)
		text_format(life, sizeof(life), "over %d years", AGES);
	else if (years >= 1)
		text_format(life, sizeof(life), "%.1f years", years);
	else
		text_format(life, sizeof(life), "%.1f days", years * DAYS_A_YEAR);
	screen_row(STYLE_BOLD, "drives", INDENT,
	           "At %s a day, %s would last %s from new, if a drive endures %s.%s",
	           size_text(drives, "written_bytes_per_day").text,
	           screen_plural(message_get_count(drives, "count"), "drive").text, life,
	           size_text(drives, "endurance_bytes").text,
	           json_is_true(json_object_get(drives, "endurance_assumed"))
	                   ? " That assumes drives no larger than the disk tier, rated for one "
	                     "write a "
	                     "day over five years. Give yours with --endurance TBW."
	                   : "");
}

static void print_advice(const json_t *advice)
{
	print_traffic(advice);
	if (json_is_true(json_object_get(advice, "enough"))) {
		print_chart(advice);
		print_doubling(advice, "memory", "double_memory", "memory",
		               "hits in memory, prefetch aside,");
		print_doubling(advice, "disk", "double_disk", "local", "local hits");
		print_uploads(json_object_get(advice, "uploads"));
	} else {
		screen_row(STYLE_WARNING, "curve", INDENT,
		           "Too little traffic to advise: it takes %s sampled lookups, and at most "
		           "one file in eight is sampled. Run the workload, and ask again.",
		           screen_count(message_get_count(advice, "samples_needed")).text);
	}
	print_drives(json_object_get(advice, "drives"));
}

static int advise_path(const struct arguments *arguments, const char *path)
{
	struct session session = {.path = path};
	int err = session_run(&session, "advise", json_object());

	if (!err && add_lifetime(json_object_get(session.result, "drives"), arguments))
		err = problem_set(&session.problem, -ENOMEM, "out of memory");
	if (!err && !has_flag(arguments, FLAG_JSON))
		print_advice(session.result);

	int status = session_report(&session, arguments, err);

	session_close(&session);
	return status;
}

int command_advise(const struct arguments *arguments)
{
	if (arguments->flags[FLAG_ENDURANCE].number == 0)
		return screen_fail(EXIT_USAGE,
		                   "--endurance cannot be 0; give one drive's TBW, such as 7000T");
	return run_on_each_path(arguments, advise_path);
}
