/*
 * Failing fast while the daemon is frozen. A call that times out may only have asked for something
 * slow, so the next one sends a probe: a hello on a new socket, which any live daemon answers at
 * once. Until then, a call's timeout counts from when the silence began.
 */
#include "client/client.h"

#include <poll.h>
#include <unistd.h>

/* A daemon that is merely busy has this long to answer the probe. */
#define PROBE_GRACE SECOND
#define PROBE_POLL_MS 1

void silence_begin(struct tierfs *client, int64_t since)
{
	pthread_mutex_lock(&client->lock);
	if (!client->silence.since)
		client->silence = (struct silence){.since = since, .probe = -1};
	pthread_mutex_unlock(&client->lock);
}

void silence_end(struct tierfs *client)
{
	if (client->silence.since && client->silence.probe >= 0)
		close(client->silence.probe);
	client->silence.since = 0;
}

/* Whether the probe has had neither an answer nor a refusal. It never blocks. */
static bool is_silent(struct tierfs *client)
{
	const struct cancel at_once = {.deadline = 1};
	struct silence *silence = &client->silence;
	int err = 0;

	if (!silence->probed_at)
		silence->probed_at = clock_now();
	if (silence->probe < 0) {
		err = locate_connect_until(&client->location, PROTOCOL_DATA, &at_once,
		                           &silence->probe, NULL);
		if (!err)
			err = connection_send_hello(silence->probe, "", client->umask, 0, &at_once);
	}
	if (err)
		return err == -ETIMEDOUT;
	return poll(&(struct pollfd){.fd = silence->probe, .events = POLLIN}, 1, 0) <= 0;
}

int silence_await_end(struct tierfs *client, int64_t began, const struct cancel *cancel)
{
	const struct silence *silence = &client->silence;
	int err = 0;

	if (!cancel->deadline)
		return 0;
	pthread_mutex_lock(&client->lock);
	while (!err && silence->since) {
		if (!is_silent(client)) {
			silence_end(client);
		} else if (cancel_check(cancel) ||
		           clock_now() >= clock_later(silence->since + cancel->deadline - began,
		                                      silence->probed_at + PROBE_GRACE)) {
			err = -ETIMEDOUT;
		} else {
			pthread_mutex_unlock(&client->lock);
			poll(NULL, 0, PROBE_POLL_MS);
			pthread_mutex_lock(&client->lock);
		}
	}
	pthread_mutex_unlock(&client->lock);
	return err;
}
