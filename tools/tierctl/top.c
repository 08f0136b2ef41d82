/*
 * The top command: the subdirectories of a directory by bytes, hits or traffic. The daemon has the
 * traffic at hand, but visits every file to count the bytes, so a live view asks for those rarely.
 */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* Counting bytes takes no more than one part in this many of the time. */
#define COUNTING_SHARE 20
/* The lines of a screen that are not subdirectories. */
#define OTHER_LINES 5
#define LINE_FORMAT "%9s %9s %10s %10s %9s %9s  %s%s"

enum order { BY_BYTES, BY_HITS, BY_TRAFFIC, ORDER_COUNT };

static const char *const order_names[ORDER_COUNT] = {"bytes", "hits", "traffic"};

struct view {
	const struct arguments *arguments;
	enum order order;
	bool live;
	json_t *before; /* the rows of the previous screen by name, or NULL to show totals */
	int64_t shown_at, elapsed;
	int64_t count_due; /* when the bytes are next counted */
};

struct line {
	json_t *row;
	uint64_t rank;
};

static enum order order_of(const struct arguments *arguments)
{
	enum order order = BY_BYTES;

	while (has_flag(arguments, FLAG_SORT) && order < ORDER_COUNT &&
	       strcmp(arguments->flags[FLAG_SORT].text, order_names[order]) != 0)
		order++;
	return order;
}

static json_t *previous(const struct view *view, const json_t *row)
{
	return json_object_get(view->before, message_get_text(row, "name"));
}

/* A counter's total, or once there has been a screen, its rate since. */
static uint64_t figure(const struct view *view, const json_t *row, const char *name)
{
	uint64_t total = message_get_count(row, name);

	if (!view->before)
		return total;
	return (uint64_t)((double)excess(total, message_get_count(previous(view, row), name)) *
	                          (double)SECOND / (double)view->elapsed +
	                  0.5);
}

static uint64_t rank_of(const struct view *view, const json_t *row)
{
	if (view->order == BY_HITS)
		return figure(view, row, "hits");
	if (view->order == BY_TRAFFIC)
		return figure(view, row, "read_bytes") + figure(view, row, "written_bytes");
	return message_get_count(row, "memory_bytes") + message_get_count(row, "disk_bytes");
}

static int highest_first(const void *left, const void *right)
{
	const struct line *a = left, *b = right;

	if (a->rank != b->rank)
		return a->rank < b->rank ? 1 : -1;
	return strcmp(message_get_text(a->row, "name"), message_get_text(b->row, "name"));
}

/* Gives a row that was not counted this time the bytes that it last had. */
static int carry_over(const struct view *view, json_t *row)
{
	static const char *const names[] = {"files",      "size",         "memory_bytes",
	                                    "disk_bytes", "remote_bytes", "partial"};
	const json_t *old = previous(view, row);

	for (size_t i = 0; old && i < COUNT_OF(names); i++)
		if (json_object_set(row, names[i], json_object_get(old, names[i])))
			return -ENOMEM;
	return 0;
}

/* Makes the result from the rows, of which the last is the whole. */
static int arrange(const struct view *view, struct session *session, bool counted)
{
	size_t count = excess(json_array_size(session->rows), 1);
	struct line *lines = calloc(count + 1, sizeof(*lines));
	json_t *sorted = json_array();
	int err = lines ? 0 : -ENOMEM;

	for (size_t i = 0; !err && i <= count; i++) {
		lines[i].row = json_array_get(session->rows, i);
		err = counted ? 0 : carry_over(view, lines[i].row);
		lines[i].rank = rank_of(view, lines[i].row);
	}
	if (!err)
		qsort(lines, count, sizeof(*lines), highest_first);
	for (size_t i = 0; !err && i < count; i++)
		err = json_array_append(sorted, lines[i].row) ? -ENOMEM : 0;
	json_decref(session->result);
	session->result =
	        err ? NULL : json_pack("{sO sO}", "total", lines[count].row, "directories", sorted);
	json_decref(sorted);
	free(lines);
	return session->result ? 0 : -ENOMEM;
}

static void print_line(const struct view *view, const json_t *row, const char *name)
{
	bool counted = json_is_integer(json_object_get(row, "memory_bytes"));

	if (!json_is_integer(json_object_get(row, "hits"))) {
		screen_print(LINE_FORMAT, "-", "-", "-", "-", "-", "-", name, " (no permission)");
		return;
	}
	screen_print(LINE_FORMAT,
	             counted ? units_size(message_get_count(row, "memory_bytes")).text : "?",
	             counted ? units_size(message_get_count(row, "disk_bytes")).text : "?",
	             screen_count(figure(view, row, "hits")).text,
	             screen_count(figure(view, row, "misses")).text,
	             units_size(figure(view, row, "read_bytes")).text,
	             units_size(figure(view, row, "written_bytes")).text, name,
	             json_is_true(json_object_get(row, "partial")) ? " (bytes in part)" : "");
}

static size_t lines_that_fit(const struct view *view)
{
	struct winsize window;

	if (!view->live || ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) || !window.ws_row)
		return SIZE_MAX;
	return max_u64(excess(window.ws_row, OTHER_LINES), 1);
}

static void print_screen(const struct view *view, const char *path, const json_t *result)
{
	const json_t *rows = json_object_get(result, "directories");
	size_t shown = min_u64(json_array_size(rows), lines_that_fit(view));

	if (view->live)
		screen_next_page(!view->before);
	screen_print("%s, by %s; traffic %s", path, order_names[view->order],
	             view->before ? "a second" : "since the server started");
	screen_print(LINE_FORMAT, "memory", "disk", "hits", "misses", "read", "written",
	             "directory", "");
	print_line(view, json_object_get(result, "total"), "(all)");
	for (size_t i = 0; i < shown; i++)
		print_line(view, json_array_get(rows, i),
		           message_get_text(json_array_get(rows, i), "name"));
	if (shown < json_array_size(rows))
		screen_print("and %s more", screen_count(json_array_size(rows) - shown).text);
}

static int remember(struct view *view, const json_t *rows)
{
	json_decref(view->before);
	view->before = json_object();
	for (size_t i = 0; i < json_array_size(rows); i++) {
		json_t *row = json_array_get(rows, i);

		if (json_object_set(view->before, message_get_text(row, "name"), row))
			return -ENOMEM;
	}
	return 0;
}

static int show_once(struct view *view, const char *path)
{
	bool counts = clock_now() >= view->count_due;
	struct session session = {.path = path, .label = view->before ? NULL : "counting"};
	int err = session_run(&session, "top", json_pack("{sb}", "placement", counts));
	int64_t now = clock_now();

	view->elapsed = now - view->shown_at;
	view->shown_at = now;
	if (counts)
		view->count_due = now + COUNTING_SHARE * session.elapsed;
	if (!err && arrange(view, &session, counts))
		err = problem_set(&session.problem, -ENOMEM, "out of memory");
	if (!err && !has_flag(view->arguments, FLAG_JSON))
		print_screen(view, path, session.result);
	if (!err && remember(view, session.rows))
		err = problem_set(&session.problem, -ENOMEM, "out of memory");

	int status = session_report(&session, view->arguments, err);

	session_close(&session);
	return status;
}

static bool is_live(const struct arguments *arguments)
{
	return has_flag(arguments, FLAG_WATCH) ||
	       (screen_is_terminal() && !has_flag(arguments, FLAG_JSON));
}

static int show_path(const struct arguments *arguments, const char *path)
{
	struct view view = {arguments, order_of(arguments), .live = is_live(arguments)};
	int status;

	setvbuf(stdout, NULL, _IOFBF, 0); /* writing a whole screen at once avoids flicker */
	do
		status = show_once(&view, path);
	while (status == EXIT_SUCCESS && view.live && watch_pause(arguments));
	json_decref(view.before);
	return status;
}

int command_top(const struct arguments *arguments)
{
	if (order_of(arguments) == ORDER_COUNT)
		return screen_fail(EXIT_USAGE, "--sort takes bytes, hits or traffic");

	int status = watch_check_interval(arguments, is_live(arguments));

	return status ? status : run_on_each_path(arguments, show_path);
}
