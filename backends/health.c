#include "backends/health.h"

#include "util/log.h"
#include "util/message.h"
#include "util/text.h"
#include "util/units.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STEP_TIMEOUT (10 * SECOND)
/* S3 refuses requests at a skew of 15 minutes, but file times mislead well before that. */
#define MAX_CLOCK_SKEW (60 * SECOND)

struct checker {
	json_t *checks;
	struct remote *remote;
	struct cancel cancel;
	struct remote_call call;
};

void health_add(json_t *checks, const char *name, enum verdict verdict, const char *format, ...)
{
	static const char *const verdicts[] = {"ok", "warning", "failed", "skipped"};
	char detail[2 * sizeof(struct problem)];
	va_list arguments;

	va_start(arguments, format);
	if (vsnprintf(detail, sizeof(detail), format, arguments) < 0)
		detail[0] = '\0';
	va_end(arguments);
	if (json_array_append_new(checks,
	                          json_pack("{ss ss so}", "name", name, "verdict",
	                                    verdicts[verdict], "detail", message_text(detail))))
		log_error("out of memory for the result of the %s check", name);
}

static struct remote_call *next_call(struct checker *checker)
{
	checker->cancel.deadline = clock_now() + STEP_TIMEOUT;
	checker->call = (struct remote_call){.cancel = &checker->cancel};
	return &checker->call;
}

static const char *reason(const struct checker *checker, int err)
{
	return checker->call.problem.text[0] ? checker->call.problem.text : strerror(-err);
}

/* Names the variable and never its value, which may hold a password. */
static void check_proxy(const struct checker *checker, bool reached)
{
	const char *variable = remote_proxy_variable(checker->remote);

	if (variable)
		health_add(checker->checks, "proxy", reached ? VERDICT_OK : VERDICT_WARNING,
		           "%s is set; to go to the bucket directly, add its host to no_proxy",
		           variable);
	else
		health_add(checker->checks, "proxy", VERDICT_OK, "none comes before the bucket");
}

static void check_clock(const struct checker *checker)
{
	int64_t skew = llabs(remote_clock(checker->remote) - clock_wall());

	if (skew <= MAX_CLOCK_SKEW)
		health_add(checker->checks, "clock", VERDICT_OK, "agrees with the remote's");
	else
		health_add(checker->checks, "clock", VERDICT_WARNING,
		           "%s off the remote's; set it, as with timedatectl set-ntp true",
		           units_time(skew).text);
}

static int read_back(struct checker *checker, const char *key, const char *expected)
{
	struct remote_object object;
	char *data = NULL;
	int err = remote_get_bytes(checker->remote, next_call(checker), key, KIB, &data, &object);

	if (!err && (object.size != strlen(expected) || strcmp(data, expected) != 0))
		err = problem_set(&checker->call.problem, -EIO,
		                  "it came back changed; look for a proxy that alters bodies");
	free(data);
	return err;
}

static void fail_round_trip(const struct checker *checker, const char *step, int err)
{
	health_add(checker->checks, "round_trip", VERDICT_FAILED, "cannot %s a test object: %s%s",
	           step, reason(checker, err),
	           err == -EACCES ? "; allow that in the bucket's policy, or use --read-only" : "");
}

static void check_round_trip(struct checker *checker)
{
	const struct remote_tags tags = {0};
	int64_t began = clock_now();
	struct remote_object object;
	char key[64];
	int removed;

	text_format(key, sizeof(key), ".tierfs/doctor-%" PRIx64 "-%d", clock_wall(), getpid());

	int err = remote_put_bytes(checker->remote, next_call(checker), key, key, strlen(key),
	                           &tags, &object);

	if (err) {
		fail_round_trip(checker, "write", err);
		return;
	}
	err = read_back(checker, key, key);
	if (err)
		fail_round_trip(checker, "read", err);

	int remove_err = remote_remove(checker->remote, next_call(checker), (const char *[]){key},
	                               1, &removed);

	if (remove_err)
		fail_round_trip(checker, "delete", remove_err);
	else if (!err)
		health_add(checker->checks, "round_trip", VERDICT_OK,
		           "wrote, read and deleted an object in %s",
		           units_time(clock_now() - began).text);
}

/* Returns whether the remote answered at all, even with an error. */
static bool check_access(struct checker *checker, bool *usable)
{
	int64_t began = clock_now();
	int err = remote_probe(checker->remote, next_call(checker));
	bool silent = err == -EAGAIN || err == -ETIMEDOUT;

	*usable = !err;
	if (err)
		health_add(checker->checks, err == -EACCES ? "credentials" : "bucket",
		           VERDICT_FAILED, "%s%s", reason(checker, err),
		           silent ? "; check --endpoint and the network" : "");
	else
		health_add(checker->checks, "credentials", VERDICT_OK,
		           "listed %s in %s; credentials: %s", remote_url(checker->remote),
		           units_time(clock_now() - began).text,
		           remote_credentials_source(checker->remote));
	return !silent;
}

void health_check_remote(json_t *checks, struct remote *remote, bool read_only,
                         const struct cancel *cancel)
{
	struct checker checker = {.checks = checks, .remote = remote};
	bool usable;

	if (cancel)
		checker.cancel = *cancel;

	bool reached = check_access(&checker, &usable);

	if (text_starts_with(remote_url(remote), "s3://"))
		check_proxy(&checker, reached);
	if (usable)
		check_clock(&checker);
	if (usable && !read_only)
		check_round_trip(&checker);
	else
		health_add(checks, "round_trip", VERDICT_SKIPPED, "%s",
		           usable ? "the bucket is only to be read"
		                  : "the bucket cannot be listed");
}
