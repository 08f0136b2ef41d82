/* The status command. It shows totals or, with --watch, what happened since the last screen. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#include <stdarg.h>
#include <string.h>

#define INDENT 10
#define BAR_WIDTH 24
#define MAX_OPS_SHOWN 5
#define MAX_OPS 32

struct view {
	const json_t *now;
	const json_t *before; /* the previous status, or NULL to show totals */
};

/* A comma-separated list that is being built. */
struct comma_list {
	char text[1024];
};

static void add(struct comma_list *list, const char *format, ...) PRINTF_LIKE(2);

static void add(struct comma_list *list, const char *format, ...)
{
	size_t used = strlen(list->text);
	va_list arguments;
	char item[256];

	va_start(arguments, format);
	if (vsnprintf(item, sizeof(item), format, arguments) >= 0)
		text_format(list->text + used, sizeof(list->text) - used, "%s%s", used ? ", " : "",
		            item);
	va_end(arguments);
}

static const json_t *nested_field(const json_t *status, const char *group, const char *name)
{
	return json_object_get(json_object_get(status, group), name);
}

static uint64_t gauge(const struct view *view, const char *name)
{
	return message_get_count(json_object_get(view->now, "gauges"), name);
}

static uint64_t total(const json_t *status, const char *name)
{
	return message_get_count(json_object_get(status, "counters"), name);
}

static uint64_t counter(const struct view *view, const char *name)
{
	return excess(total(view->now, name), total(view->before, name));
}

static uint64_t all_hits(const struct view *view)
{
	return counter(view, "memory_hits") + counter(view, "disk_hits") +
	       counter(view, "peer_hits") + counter(view, "remote_hits");
}

static uint64_t requests(const struct view *view, const char *group, const char *kind,
                         const char *field)
{
	return excess(message_get_count(nested_field(view->now, group, kind), field),
	              message_get_count(nested_field(view->before, group, kind), field));
}

static struct units_text seconds_text(const json_t *number)
{
	return units_time((int64_t)(json_number_value(number) * (double)SECOND + 0.5));
}

/* With --watch, turns an amount since the last screen into a rate. A total is left as it is. */
static uint64_t as_rate(const struct view *view, uint64_t amount)
{
	double span = json_number_value(json_object_get(view->now, "uptime_seconds")) -
	              json_number_value(json_object_get(view->before, "uptime_seconds"));

	return view->before && span > 0 ? (uint64_t)((double)amount / span + 0.5) : amount;
}

static const char *rate_suffix(const struct view *view)
{
	return view->before ? "/s" : "";
}

static void add_bytes(struct comma_list *list, const struct view *view, const char *name,
                      const char *what)
{
	add(list, "%s%s %s", units_size(as_rate(view, counter(view, name))).text, rate_suffix(view),
	    what);
}

static struct screen_text share_of_hits(const struct view *view, const char *hits)
{
	uint64_t opens = all_hits(view);
	struct screen_text share = {"no hits"};

	if (opens)
		text_format(share.text, sizeof(share.text), "%.1f%% of hits",
		            100 * (double)counter(view, hits) / (double)opens);
	return share;
}

static void print_tier(const struct view *view, const char *label, const char *hits, uint64_t part,
                       uint64_t whole)
{
	char use[64];

	text_format(use, sizeof(use), "%s of %s", units_size(part).text, units_size(whole).text);
	screen_row(STYLE_BOLD, label, INDENT, "%s  %-24s%16s",
	           screen_bar(part, whole, BAR_WIDTH).text, use, share_of_hits(view, hits).text);
}

static void print_drive(const json_t *drive)
{
	const char *failure = message_get_text(drive, "failure");
	const json_t *silence = json_object_get(drive, "silent_seconds");
	bool silent = json_number_value(silence) > 0;

	screen_row(failure[0] ? STYLE_BAD : STYLE_WARNING,
	           failure[0] ? "  FAILED"
	           : silent   ? "  STALLED"
	                      : "",
	           INDENT, "%s of %s in %s%s",
	           units_size(message_get_count(drive, "used_bytes")).text,
	           units_size(message_get_count(drive, "limit_bytes")).text,
	           message_get_text(drive, "dir"),
	           json_is_true(json_object_get(drive, "draining")) ? ", being emptied" : "");
	if (failure[0])
		screen_row(STYLE_PLAIN, "", INDENT, "%s", failure);
	else if (silent)
		screen_row(STYLE_PLAIN, "", INDENT, "it has not answered for %s",
		           seconds_text(silence).text);
}

/* A single drive that is well needs no line of its own. An older daemon lists none. */
static void print_drives(const struct view *view)
{
	const json_t *drives = json_object_get(view->now, "disks");
	const json_t *first = json_array_get(drives, 0);
	struct units_text droppable = units_size(gauge(view, "disk_droppable_bytes"));

	if (json_array_size(drives) < 2 && !message_get_text(first, "failure")[0] &&
	    json_number_value(json_object_get(first, "silent_seconds")) <= 0) {
		screen_row(STYLE_PLAIN, "", INDENT, "%s droppable, in %s", droppable.text,
		           message_get_text(view->now, "disk_dir"));
	} else {
		screen_row(STYLE_PLAIN, "", INDENT, "%s droppable", droppable.text);
		for (size_t i = 0; i < json_array_size(drives); i++)
			print_drive(json_array_get(drives, i));
	}
	if (gauge(view, "catalog_offline"))
		screen_row(STYLE_BAD, "catalog", INDENT,
		           "offline: only `cache` directories can be changed");
}

static void print_local_tiers(const struct view *view)
{
	print_tier(view, "memory", "memory_hits", gauge(view, "memory_used_bytes"),
	           gauge(view, "memory_limit_bytes"));
	screen_row(STYLE_PLAIN, "", INDENT, "%s pinned, %s held by readers",
	           units_size(gauge(view, "memory_pinned_bytes")).text,
	           units_size(gauge(view, "memory_lent_bytes")).text);
	print_tier(view, "disk", "disk_hits", gauge(view, "disk_used_bytes"),
	           gauge(view, "disk_limit_bytes"));
	print_drives(view);
}

static void print_peer_tier(const struct view *view)
{
	const json_t *cluster = json_object_get(view->now, "cluster");
	const json_t *peers = json_object_get(cluster, "peers");
	const json_t *before = nested_field(view->before, "cluster", "peers");
	const char *problem = message_get_text(cluster, "problem");
	const char *address = message_get_text(cluster, "address");
	struct comma_list list = {""}, traffic = {""};

	if (!json_is_object(cluster))
		return;
	for (int sent = 0; sent < 2; sent++) {
		const char *name = sent ? "sent_bytes" : "received_bytes";
		uint64_t bytes =
		        excess(message_get_count(peers, name), message_get_count(before, name));

		add(&traffic, "%s%s %s", units_size(as_rate(view, bytes)).text, rate_suffix(view),
		    sent ? "sent" : "received");
	}
	screen_row(STYLE_BOLD, "peers", INDENT, "%-*s%16s", BAR_WIDTH + 26, traffic.text,
	           share_of_hits(view, "peer_hits").text);
	add(&list, "%s", message_get_text(cluster, "url"));
	add(&list, "serving %s%s", address[0] ? "at " : "nobody", address);
	if (message_get_count(peers, "failing"))
		add(&list, "%s failing",
		    screen_plural(message_get_count(peers, "failing"), "peer").text);
	screen_row(STYLE_BAD, json_is_true(json_object_get(cluster, "joined")) ? "" : "  ALONE",
	           INDENT, "%s", list.text);
	if (problem[0])
		screen_row(STYLE_BAD, "  FAILING", INDENT, "%s", problem);
}

static void print_remote_requests(const struct view *view)
{
	json_t *kinds = json_object_get(view->now, "remote_requests");
	struct comma_list list = {""};
	uint64_t failures = 0;

	for (void *at = json_object_iter(kinds); at; at = json_object_iter_next(kinds, at)) {
		const char *kind = json_object_iter_key(at);
		uint64_t count = requests(view, "remote_requests", kind, "count");

		failures += requests(view, "remote_requests", kind, "failures");
		if (count)
			add(&list, "%s %s%s", screen_count(as_rate(view, count)).text, kind,
			    rate_suffix(view));
	}
	if (failures)
		add(&list, "%s failed", screen_count(failures).text);
	screen_row(STYLE_BOLD, "requests", INDENT, "%s", list.text[0] ? list.text : "none");
}

/* The bar shows how much of the data that belongs in the bucket has been uploaded. */
static void print_remote_tier(const struct view *view)
{
	const char *url = message_get_text(view->now, "remote");
	uint64_t stored = gauge(view, "remote_bytes"), waiting = gauge(view, "backlog_bytes");
	bool failing = gauge(view, "remote_failing");
	struct comma_list list = {""};

	if (!url[0]) {
		screen_row(STYLE_BOLD, "remote", INDENT,
		           "none: the files are only on this machine");
		return;
	}
	print_tier(view, "remote", "remote_hits", stored, stored + waiting);
	add(&list, "%s", url);
	if (json_is_true(json_object_get(view->now, "read_only")))
		add(&list, "read-only");
	if (!gauge(view, "indexed"))
		add(&list, "not yet listed in full");
	screen_row(STYLE_BAD, failing ? "  FAILING" : "", INDENT, "%s", list.text);
}

static void print_uploads(const struct view *view)
{
	uint64_t files = gauge(view, "backlog_files");

	if (files)
		screen_row(STYLE_BOLD, "backlog", INDENT, "%s, %s; the oldest has waited %s",
		           screen_plural(files, "change").text,
		           units_size(gauge(view, "backlog_bytes")).text,
		           units_time((int64_t)gauge(view, "backlog_age_seconds") * SECOND).text);
	else
		screen_row(STYLE_BOLD, "backlog", INDENT, "none");
	print_remote_requests(view);
}

static void print_activity(const struct view *view)
{
	struct comma_list traffic = {""}, prefetch = {""};

	screen_row(STYLE_BOLD, "files", INDENT, "%s known, %s open, %s not yet safe on disk",
	           screen_count(gauge(view, "files")).text,
	           screen_count(gauge(view, "open_files")).text,
	           screen_count(gauge(view, "unsaved_files")).text);
	add_bytes(&prefetch, view, "prefetch_used_bytes", "used");
	add_bytes(&prefetch, view, "prefetch_wasted_bytes", "wasted");
	screen_row(STYLE_BOLD, "reads", INDENT, "%s hits%s, %s misses%s; prefetch: %s",
	           screen_count(as_rate(view, all_hits(view))).text, rate_suffix(view),
	           screen_count(as_rate(view, counter(view, "misses"))).text, rate_suffix(view),
	           prefetch.text);
	add_bytes(&traffic, view, "read_bytes", "read");
	add_bytes(&traffic, view, "written_bytes", "written");
	add_bytes(&traffic, view, "uploaded_bytes", "up");
	add_bytes(&traffic, view, "downloaded_bytes", "down");
	screen_row(STYLE_BOLD, "traffic", INDENT, "%s", traffic.text);
}

static uint64_t in_bucket(const json_t *status, const char *op, size_t bucket)
{
	const json_t *buckets = json_object_get(nested_field(status, "requests", op), "buckets");

	return (uint64_t)json_integer_value(json_array_get(buckets, bucket));
}

/* Returns the bucket bound within which that share of the requests was answered. */
static struct screen_text quantile(const struct view *view, const char *op, double share)
{
	const json_t *bounds = json_object_get(view->now, "bucket_bounds_seconds");
	double wanted = share * (double)requests(view, "requests", op, "count");
	uint64_t so_far = 0;
	struct screen_text out = {"?"};

	for (size_t i = 0; i < json_array_size(bounds); i++) {
		so_far += excess(in_bucket(view->now, op, i), in_bucket(view->before, op, i));
		text_format(out.text, sizeof(out.text), "%s%s",
		            (double)so_far >= wanted ? "<" : ">",
		            seconds_text(json_array_get(bounds, i)).text);
		if ((double)so_far >= wanted)
			break;
	}
	return out;
}

struct load {
	const char *op;
	uint64_t count;
};

static int busiest_first(const void *left, const void *right)
{
	const struct load *a = left, *b = right;

	return a->count != b->count ? (a->count < b->count ? 1 : -1) : strcmp(a->op, b->op);
}

static void print_latency(const struct view *view)
{
	json_t *ops = json_object_get(view->now, "requests");
	struct load loads[MAX_OPS];
	size_t count = 0;

	for (void *at = json_object_iter(ops); at && count < MAX_OPS;
	     at = json_object_iter_next(ops, at)) {
		const char *op = json_object_iter_key(at);

		loads[count++] = (struct load){op, requests(view, "requests", op, "count")};
	}
	qsort(loads, count, sizeof(*loads), busiest_first);
	screen_row(STYLE_BOLD, "latency", INDENT, "%-10s%12s%10s%10s", "request", "a second",
	           "median", "99%");
	for (size_t i = 0; i < count && i < MAX_OPS_SHOWN && loads[i].count; i++)
		screen_row(STYLE_PLAIN, "", INDENT, "%-10s%12s%10s%10s", loads[i].op,
		           screen_count(as_rate(view, loads[i].count)).text,
		           quantile(view, loads[i].op, 0.5).text,
		           quantile(view, loads[i].op, 0.99).text);
}

static void print_limits(const json_t *status)
{
	const json_t *limits = json_object_get(status, "limits");
	struct comma_list list = {""};

	if (message_get_text(status, "remote")[0]) {
		add(&list, "%s up and %s down at once",
		    screen_count(message_get_count(limits, "upload_workers")).text,
		    screen_count(message_get_count(limits, "download_workers")).text);
		add(&list, "parts of %s", units_size(message_get_count(limits, "part_size")).text);
		add(&list, "refresh %s",
		    seconds_text(json_object_get(limits, "refresh_seconds")).text);
		add(&list, "drain %s",
		    seconds_text(json_object_get(limits, "drain_timeout_seconds")).text);
	}
	add(&list, "%s in memory",
	    screen_plural(message_get_count(limits, "memory_files"), "file").text);
	add(&list, "%s",
	    screen_plural(message_get_count(limits, "descriptors"), "descriptor").text);
	screen_row(STYLE_BOLD, "limits", INDENT, "%s", list.text);
}

static void print_fast_paths(const json_t *status)
{
	json_t *paths = json_object_get(status, "fast_paths");
	struct comma_list on = {""};

	for (void *at = json_object_iter(paths); at; at = json_object_iter_next(paths, at))
		if (json_is_true(json_object_get(json_object_iter_value(at), "on")))
			add(&on, "%s", json_object_iter_key(at));
	if (on.text[0])
		screen_row(STYLE_GOOD, "on", INDENT, "%s", on.text);
	for (void *at = json_object_iter(paths); at; at = json_object_iter_next(paths, at))
		if (!json_is_true(json_object_get(json_object_iter_value(at), "on")))
			screen_row(STYLE_BOLD, "off", INDENT, "%s: %s", json_object_iter_key(at),
			           message_get_text(json_object_iter_value(at), "why_not"));
}

static void print_trouble(const json_t *status)
{
	static const char *const troubles[][2] = {
	        {"checksum_failures", "checksum failure"}, {"disk_errors", "disk error"},
	        {"healed_files", "healed file"},           {"upload_failures", "failed upload"},
	        {"space_refusals", "ENOSPC refusal"},
	};
	const json_t *last = json_object_get(status, "last_error");
	const char *message = message_get_text(last, "message");
	struct comma_list list = {""};

	for (size_t i = 0; i < COUNT_OF(troubles); i++)
		if (total(status, troubles[i][0]))
			add(&list, "%s",
			    screen_plural(total(status, troubles[i][0]), troubles[i][1]).text);
	if (list.text[0])
		screen_row(STYLE_WARNING, "trouble", INDENT, "%s", list.text);
	if (json_is_object(last))
		screen_row(STYLE_WARNING, "error", INDENT, "%s ago: %.*s%s",
		           seconds_text(json_object_get(last, "age_seconds")).text,
		           3 * SCREEN_WIDTH,
		           message[0] ? message : "shown only to root and the user who mounted",
		           strlen(message) > 3 * SCREEN_WIDTH ? "..." : "");
	else
		screen_row(STYLE_BOLD, "error", INDENT, "none");
}

/* An older daemon is a single process, and reports no server. */
static void print_server(const json_t *status)
{
	if (json_object_get(status, "server_pid"))
		screen_row(STYLE_BOLD, "server", INDENT, "pid %lld, %s",
		           (long long)message_get_count(status, "server_pid"),
		           screen_plural(message_get_count(status, "server_restarts"), "restart")
		                   .text);
}

static void print_screen(const struct view *view)
{
	const json_t *status = view->now;

	screen_row(STYLE_BOLD, "tierfs", INDENT, "%s, version %s, pid %lld, up %s",
	           message_get_text(status, "mountpoint"), message_get_text(status, "version"),
	           (long long)message_get_count(status, "pid"),
	           seconds_text(json_object_get(status, "uptime_seconds")).text);
	print_server(status);
	putchar('\n');
	print_local_tiers(view);
	print_peer_tier(view);
	print_remote_tier(view);
	putchar('\n');
	print_activity(view);
	if (message_get_text(status, "remote")[0])
		print_uploads(view);
	if (!view->before) {
		print_limits(status);
		print_fast_paths(status);
	}
	print_trouble(status);
	if (view->before)
		print_latency(view);
}

/* Shows one screen. *last holds the status of the previous screen, and is replaced. */
static int show_once(const struct arguments *arguments, const char *path, json_t **last)
{
	struct session session = {.path = path};
	int err = session_run(&session, "status", json_object());

	if (!err && !has_flag(arguments, FLAG_JSON)) {
		if (has_flag(arguments, FLAG_WATCH))
			screen_next_page(!*last);
		print_screen(&(struct view){session.result, *last});
	}
	json_decref(*last);
	*last = json_incref(session.result);

	int status = session_report(&session, arguments, err);

	session_close(&session);
	return status;
}

static int show_path(const struct arguments *arguments, const char *path)
{
	json_t *last = NULL;

	setvbuf(stdout, NULL, _IOFBF, 0); /* writing a whole screen at once avoids flicker */

	int status = show_once(arguments, path, &last);

	while (status == EXIT_SUCCESS && has_flag(arguments, FLAG_WATCH) && watch_pause(arguments))
		status = show_once(arguments, path, &last);
	json_decref(last);
	return status;
}

int command_status(const struct arguments *arguments)
{
	int status = watch_check_interval(arguments, has_flag(arguments, FLAG_WATCH));

	return status ? status : run_on_each_path(arguments, show_path);
}
