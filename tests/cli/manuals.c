/* Checks the help and the manuals against the options that the programs really have. */
#include "fs/options/table.h"
#include "tests/cli/helpers.h"

#include <ctype.h>

static const char *manual(const char *name)
{
	const char *text = read_text(strf("man/%s", name));

	assert_that(text, "cannot read man/%s: run the tests from the root of the source", name);
	return text;
}

static bool has_word(const char *text, const char *word)
{
	for (const char *at = strstr(text, word); at; at = strstr(at + 1, word))
		if (at > text && isspace((unsigned char)at[-1]) &&
		    isspace((unsigned char)at[strlen(word)]))
			return true;
	return false;
}

/* Returns the word after the next `lead` and advances *text to it, or returns NULL at the end. */
static const char *next_after(const char **text, const char *lead)
{
	const char *at = strstr(*text, lead);

	if (!at)
		return NULL;
	*text = at + strlen(lead);
	return strf("%.*s", (int)strcspn(*text, " \n"), *text);
}

Test(manuals, have_every_option_of_the_daemon)
{
	const char *help = succeeds(run_tierfs("--help"));

	assert_that(widest_line(help) < 80);
	for (const struct option_spec *at = option_table; at < option_table + option_count; at++) {
		assert_that(has_word(help, strf("--%s", at->name)), "--help lacks %s", at->name);
		assert_that(has_word(manual("tierfs.1"), strf("Fl -%s", at->name)),
		            "tierfs.1 lacks %s", at->name);
		assert_that(has_word(manual("tierfs.conf.5"), at->name) ||
		                    !strcmp(at->name, "config"),
		            "tierfs.conf.5 lacks %s", at->name);
	}
}

Test(manuals, have_every_command_and_its_options)
{
	const char *help = succeeds(run_tierctl("--help")), *page = manual("tierctl.1"), *command;
	unsigned commands = 0;

	assert_that(widest_line(help) < 80);
	for (; (command = next_after(&help, "\n  ")); commands++) {
		const char *usage = succeeds(run_tierctl(command, "--help")), *flag;

		assert_that(has_word(page, strf(".It Cm %s", command)), "tierctl.1 lacks %s",
		            command);
		assert_that(widest_line(usage) < 80, "%s", usage);
		while ((flag = next_after(&usage, "\n  --")))
			assert_that(has_word(page, strf("-%s", flag)), "tierctl.1 lacks --%s",
			            flag);
	}
	assert_that(commands >= 13);
}

Test(manuals, have_every_metric_and_field_and_the_alerts_use_no_other)
{
	struct test_mount *mount = mount_tierfs(.options = WORDS("--metrics", "0"));
	json_t *status = tierctl_json("status", mount->path);
	const char *url = strf("http://%s/metrics", json_text_at(status, "metrics"));
	const char *page = succeeds(run_program("curl", "-sSf", url)), *rest = page, *name;
	const char *alerts = read_text("docs/alerts.yml");
	unsigned metrics = 0;

	for (; (name = next_after(&rest, "# TYPE tierfs_")); metrics++)
		assert_that(has_word(manual("tierfs.1"), strf(".It Li %s", name)),
		            "tierfs.1 lacks %s", name);
	assert_that(metrics > 40 && alerts);
	while ((name = next_after(&alerts, "tierfs_")))
		assert_contains(page, strf("\ntierfs_%.*s", (int)strcspn(name, "[{)"), name));
	for (void *at = json_object_iter(status); at; at = json_object_iter_next(status, at))
		assert_that(has_word(manual("tierctl.1"), json_object_iter_key(at)),
		            "tierctl.1 lacks %s", json_object_iter_key(at));
}

Test(manuals, both_programs_give_their_version)
{
	assert_text(succeeds(run_tierfs("--version")), "tierfs " TIERFS_VERSION "\n");
	assert_text(succeeds(run_tierctl("--version")), "tierctl " TIERFS_VERSION "\n");
}

static const char *completions(const char *program, const char *words)
{
	return succeeds(run_program(
	        "bash", "-c",
	        strf(". tools/tierctl/tierctl.bash; COMP_WORDS=(%s %s); "
	             "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _%s; echo \"${COMPREPLY[*]}\"",
	             built_program(program), words, program)));
}

Test(manuals, bash_completes_commands_options_and_choices)
{
	assert_text(completions("tierctl", "un"), "unpin unmount\n");
	assert_text(completions("tierctl", "warm --p"), "--pin\n");
	assert_text(completions("tierctl", "evict --to ''"), "disk remote\n");
	assert_text(completions("tierctl", "restart . --disk-"),
	            "--disk-size --disk-writes --disk-io\n");
	assert_text(completions("tierctl", "restart . --class ''"), "keep cache local\n");
	assert_text(completions("tierfs", "--disk-"),
	            "--disk-dir --disk-size --disk-writes --disk-io\n");
	assert_text(completions("tierfs", "--class ''"), "keep cache local\n");
}
