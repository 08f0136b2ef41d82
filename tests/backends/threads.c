/* Starting and stopping threads, and the assertion that a thread may block. */
#include "backends/open.h"
#include "tests/support/support.h"
#include "util/blocking.h"
#include "util/thread.h"

#include <signal.h>

static void *sleep_until_stopped(void *thread)
{
	sigset_t blocked;

	assert_ok(-pthread_sigmask(SIG_SETMASK, NULL, &blocked));
	assert_that(sigismember(&blocked, SIGTERM));
	assert_that(!stoppable_sleep_until(thread, clock_now() + 3600 * SECOND));
	return NULL;
}

Test(threads, have_a_name_take_no_signals_and_stop_in_their_sleep)
{
	struct stoppable thread;
	sigset_t own;
	char name[16];

	assert_ok(stoppable_start(&thread, "sleeper", sleep_until_stopped, &thread));
	assert_ok(-pthread_getname_np(thread.id, name, sizeof(name)));
	assert_text(name, "sleeper");
	assert_ok(-pthread_sigmask(SIG_SETMASK, NULL, &own));
	assert_that(!sigismember(&own, SIGTERM));
	stoppable_stop(&thread);
}

Test(threads, abort_at_a_request_while_blocking_is_forbidden, .signal = SIGABRT)
{
	const struct remote_config config = {.url = "file:///nonexistent"};
	struct remote_call call = {0};
	struct remote *remote;

	assert_ok(remote_open(&config, &remote, &call.problem));
	assert_error(remote_probe(remote, &call), ENXIO);
	blocking_forbid();
	assert_error(remote_probe(remote, &call), ENXIO);
}
