#include "tests/cli/helpers.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

__attribute__((constructor)) static void run_side_by_side(void)
{
	tests_mostly_wait();
}

const char *one_complaint(struct outcome outcome, int status)
{
	assert_that(outcome.status == status, "status %d: %s", outcome.status, outcome.err);
	assert_that(count_lines(outcome.err) == 1, "not one line: %s", outcome.err);
	return outcome.err;
}

const char *json_text_at(json_t *root, const char *name)
{
	const char *text = json_string_value(json_find(root, name));

	assert_that(text, "no string is called %s", name);
	return text;
}

const char *verdict_on(json_t *report, const char *name)
{
	const json_t *checks = json_object_get(report, "checks");

	for (size_t i = 0; i < json_array_size(checks); i++) {
		json_t *check = json_array_get(checks, i);

		if (strcmp(json_text_at(check, "name"), name) == 0)
			return strf("%s: %s", json_text_at(check, "verdict"),
			            json_text_at(check, "detail"));
	}
	test_fail("doctor did not check %s", name);
}

size_t count_lines(const char *text)
{
	size_t count = 0;

	for (; *text; text++)
		count += *text == '\n';
	return count;
}

size_t widest_line(const char *text)
{
	size_t widest = 0, width = 0;

	for (; *text; text++) {
		width = *text == '\n' ? 0 : width + ((*text & 0xc0) != 0x80);
		widest = max_u64(widest, width);
	}
	return widest;
}

const char *on_terminal(const char *command)
{
	int terminal = assert_sys(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
	char *shown = test_alloc(MIB);
	size_t used = 0;

	assert_sys(unlockpt(terminal));
	assert_sys(ioctl(terminal, TIOCSWINSZ, &(struct winsize){.ws_row = 24, .ws_col = 80}));

	struct process *shell = process_start(&(struct command){
	        .words = WORDS("sh", "-c", strf("exec >%s 2>&1; %s", ptsname(terminal), command)),
	        .environment = WORDS("TERM=xterm", "NO_COLOR"),
	});

	/* Reading fails once the command has closed its end. */
	for (ssize_t got = 1; got > 0; used += got > 0 ? (size_t)got : 0)
		got = read(terminal, shown + used, MIB - 1 - used);
	process_wait(shell);
	close(terminal);
	return shown;
}
