/* The peers command. It lists the members of a mount's cluster, as that mount sees them. */
#include "tools/tierctl/screen.h"
#include "tools/tierctl/session.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#include <errno.h>
#include <string.h>

#define INDENT 13

static struct units_text size_of(const json_t *member, const char *name)
{
	return units_size(message_get_count(member, name));
}

static void print_member(const json_t *member)
{
	const char *health = message_get_text(member, "health");
	const char *address = message_get_text(member, "address");
	const json_t *round_trip = json_object_get(member, "round_trip_seconds");
	char label[INDENT], answer[64] = "";

	if (json_is_number(round_trip))
		text_format(
		        answer, sizeof(answer), ", %s away",
		        units_time((int64_t)(json_number_value(round_trip) * (double)SECOND)).text);
	screen_row(text_equal(health, "ok")       ? STYLE_GOOD
	           : text_equal(health, "reader") ? STYLE_PLAIN
	                                          : STYLE_BAD,
	           text_escape(label, sizeof(label), health), INDENT, "%s%s%s%s%s",
	           message_get_text(member, "name"), address[0] ? " at " : "", address,
	           json_is_true(json_object_get(member, "tls")) ? " with TLS" : "",
	           json_is_true(json_object_get(member, "self")) ? ", this mount" : answer);
	if (message_get_text(member, "why")[0])
		screen_row(STYLE_PLAIN, "", INDENT, "%s", message_get_text(member, "why"));
	screen_row(STYLE_PLAIN, "", INDENT, "memory %s of %s, disk %s of %s",
	           size_of(member, "memory_used_bytes").text,
	           size_of(member, "memory_limit_bytes").text,
	           size_of(member, "disk_used_bytes").text,
	           size_of(member, "disk_limit_bytes").text);
	screen_row(STYLE_PLAIN, "", INDENT, "%s sent to peers, %s received",
	           size_of(member, "sent_bytes").text, size_of(member, "received_bytes").text);
}

/* A large fleet does not fit one message. The session is left with the last page, or the failure.
 */
static int read_pages(struct session *session, json_t *members)
{
	for (;;) {
		const json_t *last = json_array_get(members, json_array_size(members) - 1);
		int err = session_run(session, "peers",
		                      json_pack("{ss}", "after", message_get_text(last, "id")));

		if (!err && json_array_extend(members, json_object_get(session->result, "members")))
			err = problem_set(&session->problem, -EPROTO,
			                  "the daemon's answer makes no sense");
		if (err || !json_is_true(json_object_get(session->result, "more")))
			return err;

		const char *path = session->path;

		session_close(session);
		*session = (struct session){.path = path};
	}
}

static int list_members(const struct arguments *arguments, const char *path)
{
	struct session session = {.path = path};
	json_t *members = json_array();
	int err = read_pages(&session, members);

	json_decref(session.result);
	session.result = err ? NULL : json_pack("{sO}", "members", members);
	for (size_t i = 0; !err && !has_flag(arguments, FLAG_JSON) && i < json_array_size(members);
	     i++)
		print_member(json_array_get(members, i));

	int status = session_report(&session, arguments, err);

	session_close(&session);
	json_decref(members);
	return status;
}

int command_peers(const struct arguments *arguments)
{
	return run_on_each_path(arguments, list_members);
}
