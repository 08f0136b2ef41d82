#include "fs/keeper/link.h"

#include "util/log.h"
#include "util/thread.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

static int expect(struct link *link, const char *type, struct packet *out)
{
	int err;

	while (!(err = channel_receive(link->channel, true, out)) && !packet_is(out, type))
		packet_free(out);
	return err;
}

int link_open(struct link *link, int channel, struct packet *start)
{
	*link = (struct link){.channel = channel, .lock = PTHREAD_MUTEX_INITIALIZER};
	return fcntl(channel, F_SETFD, FD_CLOEXEC) ? -errno : expect(link, "start", start);
}

/* A server that retires is taken up like one that crashed, so that there is one path to trust. */
static void obey(struct link *link, const struct packet *packet)
{
	const struct link_hooks *hooks = &link->hooks;

	pthread_mutex_lock(&link->lock);
	if (packet_is(packet, "ping")) {
		if (hooks->check)
			hooks->check(hooks->context);
		channel_signal(link->channel, "pong");
	} else if (packet_is(packet, "retire") && hooks->pause) {
		hooks->pause(hooks->context);
		kill(getpid(), SIGKILL);
	}
	pthread_mutex_unlock(&link->lock);
}

static void *run_link(void *argument)
{
	struct link *link = argument;
	struct packet packet;

	while (!channel_receive(link->channel, true, &packet)) {
		obey(link, &packet);
		packet_free(&packet);
	}
	return NULL;
}

int link_await_go(struct link *link, struct packet *go)
{
	int err = channel_send(link->channel, "prepared", json_object(), NULL);

	if (!err)
		err = expect(link, "go", go);
	if (!err)
		err = thread_start(&link->thread, "keeper-link", run_link, link);
	link->running = !err;
	return err;
}

int link_ready(struct link *link, json_t *record, const struct descriptors *kept,
               const struct link_hooks *hooks)
{
	pthread_mutex_lock(&link->lock);
	int err = channel_send(link->channel, "ready", record, kept);

	if (!err)
		link->hooks = *hooks;
	pthread_mutex_unlock(&link->lock);
	return err;
}

void link_failed(struct link *link, int err, const struct problem *problem)
{
	if (channel_send(link->channel, "failed",
	                 json_pack("{si so}", "errno", -err, "error", message_text(problem->text)),
	                 NULL))
		log_error("%s", problem->text);
}

int link_request_restart(struct link *link, const char *const *arguments, const char *folder,
                         int requester)
{
	struct descriptors connection = {0};

	descriptors_add(&connection, "requester", requester);
	return channel_send(link->channel, "restart",
	                    json_pack("{so so}", "arguments", words_encode(arguments), "folder",
	                              message_bytes(folder)),
	                    &connection);
}

void link_stopping(struct link *link)
{
	pthread_mutex_lock(&link->lock);
	link->hooks = (struct link_hooks){0};
	channel_signal(link->channel, "stopping");
	pthread_mutex_unlock(&link->lock);
}

void link_close(struct link *link)
{
	if (link->running && !shutdown(link->channel, SHUT_RD))
		pthread_join(link->thread, NULL);
}
