/* The keeper's loop. Each event only records what has happened, and advance() acts on that. */
#include "fs/keeper/keeper.h"

#include "fs/keeper/channel.h"
#include "fs/keeper/child.h"
#include "fs/keeper/process.h"
#include "fs/keeper/succession.h"
#include "util/clock.h"
#include "util/cmdline.h"
#include "util/log.h"
#include "util/text.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

/* Silence is counted in ticks, so that a pause of the whole machine or cgroup is not a hang. */
#define TICK (500 * MILLISECOND)
#define HUNG_TICKS 20
/* The most that a server may spend on either half of its start, and on retiring. */
#define START_TICKS 60
#define RETIRING_TICKS 2
/* How long a server whose channel has ended is given to be reaped, for the sake of its status. */
#define REAP_TIMEOUT (100 * MILLISECOND)
/* The pause after a server has failed to start, and how long they may go on failing. */
#define RETRY_DELAY (100 * MILLISECOND)
#define GIVE_UP_AFTER (30 * SECOND)
/* One server is started in this time at most, in case each crashes as soon as it is ready. */
#define MIN_LIFETIME (50 * MILLISECOND)

#define HUNG "stopped answering, and was killed"

enum stage { ABSENT, PREPARING, PREPARED, STARTING, SERVING, RETIRING, STOPPING };

struct server {
	enum stage stage;
	pid_t pid;   /* 0 for another keeper, which is taking over */
	int channel; /* -1 once it has ended */
	int program;
	bool on_trial; /* its program or its settings are not those of the last server */
	bool hung;
	unsigned silent_ticks, ticks; /* since its last packet, and since its stage began */
	int64_t reap_by;              /* set once the other end of its channel is closed */
	int err;                      /* what it has reported, if it has failed */
	struct problem problem;
};

struct keeper {
	const struct options *options;
	json_t *arguments;
	json_t *changes; /* the flags that each `tierctl restart` so far has given */
	char folder[PATH_MAX], installed[PATH_MAX], disk_dir[PATH_MAX];
	int signals, listener;

	struct server current, next;

	/* What the last server to become ready has handed over, and the program that it ran. */
	struct descriptors kept;
	json_t *record;
	int program;

	uint64_t restarts;
	const char *last_end; /* "retired", "died" or "hung" */
	struct problem why;   /* there is no server, for the log of the next */
	int64_t spawn_at, failing_since;

	int predecessor; /* the channel to the keeper that this one takes over from, or -1 */
	int requester;   /* the connection of a `tierctl restart` that is under way, or -1 */
	int restart_err;
	struct problem restart_problem;

	bool stop_wanted, stop_sent;
	bool finished, taken_over;
	int status;
};

static void close_fd(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

static json_t *field(const struct keeper *keeper, const char *name)
{
	return json_object_get(keeper->record, name);
}

static void give_up(struct keeper *keeper, int status, const struct problem *problem)
{
	if (keeper->record)
		log_error("%s; run tierfs again to recover the mount", problem->text);
	else
		process_print_failure(problem);
	keeper->finished = true;
	keeper->status = status;
}

/* Starting a server. */

static void forget(struct server *server)
{
	close_fd(&server->channel);
	close_fd(&server->program);
	*server = (struct server){.channel = -1, .program = -1};
}

/* Gives the next server up. A child is forgotten only once it is dead. */
static void abandon_next(struct keeper *keeper, int err, const char *why)
{
	struct server *next = &keeper->next;

	if (next->stage != ABSENT && !next->err)
		next->err = problem_set(&next->problem, err, "%s", why);
	if (next->pid)
		kill(next->pid, SIGKILL);
	else
		close_fd(&next->channel);
}

static void send_to_next(struct keeper *keeper, const char *type, json_t *fields,
                         const struct descriptors *descriptors)
{
	int err = channel_send(keeper->next.channel, type, fields, descriptors);

	/* A server that has ended may have said why, which is yet to be read. */
	if (err && err != -EPIPE && err != -ECONNRESET)
		abandon_next(keeper, err, strerror(-err));
}

/* Releases `orders`. A server that cannot be started counts as one that has failed. */
static void spawn(struct keeper *keeper, const char *path, json_t *orders,
                  const struct descriptors *descriptors)
{
	struct server *next = &keeper->next;

	next->stage = PREPARING;
	next->on_trial = path != NULL;
	next->err = path ? child_open_program(path, &next->program, &next->problem) : 0;
	if (!next->err)
		next->err = child_spawn(path ? next->program : keeper->program, &next->pid,
		                        &next->channel, &next->problem);
	keeper->spawn_at = clock_now() + MIN_LIFETIME;
	if (next->err)
		json_decref(orders);
	else
		send_to_next(keeper, "start", orders, descriptors);
}

/* The orders for a server like the last. With `check`, it first tests that it can follow that. */
static json_t *orders_to_follow(const struct keeper *keeper, bool check)
{
	return json_pack("{sO sO sO so sb}", "settings", field(keeper, "settings"), "last_settings",
	                 field(keeper, "settings"), "state", field(keeper, "state"), "folder",
	                 message_bytes(keeper->folder), "check", check);
}

/* `offer` is the `start` packet of the keeper that this one takes over from, if there is one. */
static void spawn_first(struct keeper *keeper, const struct packet *offer)
{
	const json_t *last = offer ? offer->body : NULL;

	spawn(keeper, "/proc/self/exe",
	      json_pack("{so sO* sO* so sb}", "settings",
	                words_encode(keeper->options->words.items), "last_settings",
	                json_object_get(last, "last_settings"), "state",
	                json_object_get(last, "state"), "folder", message_bytes(keeper->folder),
	                "check", true),
	      offer ? &offer->descriptors : NULL);
}

static void answer_requester(int *requester, int err, const char *why, pid_t server)
{
	if (message_send(*requester,
	                 json_pack("{s{si so* s{si}}}", "done", "errno", -err, "error",
	                           err ? message_text(why) : NULL, "result", "server_pid", server)))
		log_debug("tierctl did not wait for the restart");
	close_fd(requester);
}

static void begin_restart(struct keeper *keeper, struct packet *request)
{
	int requester = descriptors_take(&request->descriptors, "requester");

	if (keeper->next.stage != ABSENT || keeper->requester >= 0 || keeper->stop_wanted) {
		answer_requester(&requester, -EBUSY,
		                 "it is restarting or stopping; try again later",
		                 keeper->current.pid);
		return;
	}
	json_t *orders = orders_to_follow(keeper, true), *changes = json_copy(keeper->changes);

	if (json_array_extend(changes, json_object_get(request->body, "arguments")) ||
	    json_object_update_new(orders, json_pack("{sO sO sO}", "arguments", keeper->arguments,
	                                             "changes", changes, "changes_folder",
	                                             json_object_get(request->body, "folder")))) {
		json_decref(orders);
		orders = NULL;
	}
	json_decref(changes);
	keeper->requester = requester;
	keeper->restart_err = 0;
	spawn(keeper, keeper->installed, orders, &keeper->kept);
}

static void admit_successor(struct keeper *keeper)
{
	if (succession_accept(keeper->listener, &keeper->next.channel))
		return;
	keeper->next.stage = PREPARING;
	keeper->next.on_trial = true;
	send_to_next(keeper, "start", orders_to_follow(keeper, true), &keeper->kept);
}

/* What servers say. */

static void announce_mount(struct keeper *keeper)
{
	char state[64];

	if (keeper->predecessor >= 0)
		channel_signal(keeper->predecessor, "ready");
	close_fd(&keeper->predecessor);
	process_choose_log(keeper->options);
	int err = message_get_bytes(field(keeper, "disk_dir"), keeper->disk_dir, PATH_MAX);

	if (!err)
		err = succession_listen(keeper->disk_dir, &keeper->listener);
	if (err)
		log_warn("--take-over will not work: cannot listen in %s: %s", keeper->disk_dir,
		         strerror(-err));
	text_format(state, sizeof(state), "READY=1\nMAINPID=%d", getpid());
	process_notify(state);
	if (!keeper->options->foreground)
		process_detach();
}

static void promote_next(struct keeper *keeper, struct packet *ready)
{
	bool first = !keeper->record;

	descriptors_close(&keeper->kept);
	keeper->kept = ready->descriptors;
	ready->descriptors.count = 0;
	if (!keeper->next.pid) {
		keeper->finished = keeper->taken_over = true;
		return;
	}
	json_decref(keeper->record);
	keeper->record = json_incref(ready->body);
	if (json_is_array(field(keeper, "changes"))) {
		json_decref(keeper->changes);
		keeper->changes = json_incref(field(keeper, "changes"));
	}
	if (keeper->next.on_trial) {
		close_fd(&keeper->program);
		keeper->program = keeper->next.program;
	}
	keeper->current = (struct server){.stage = SERVING,
	                                  .pid = keeper->next.pid,
	                                  .channel = keeper->next.channel,
	                                  .program = -1};
	keeper->next = (struct server){.channel = -1, .program = -1};
	keeper->restarts = message_get_count(keeper->record, "restarts");
	keeper->failing_since = 0;
	keeper->stop_sent = false;
	if (first)
		announce_mount(keeper);
}

/* Callers must not wait for a server that will never come, so the descriptors go now. */
static void begin_stop(struct keeper *keeper)
{
	keeper->current.stage = STOPPING;
	abandon_next(keeper, -ESHUTDOWN, "the mount is stopping");
	descriptors_close(&keeper->kept);
	close_fd(&keeper->listener);
	succession_remove(keeper->disk_dir);
	process_notify("STOPPING=1");
}

static void handle_packet(struct keeper *keeper, struct server *server, struct packet *packet)
{
	bool is_next = server == &keeper->next;

	server->silent_ticks = 0;
	if (packet_is(packet, "failed"))
		server->err =
		        problem_set(&server->problem,
		                    -(int)max_u64(message_get_count(packet->body, "errno"), 1),
		                    "%s", message_get_text(packet->body, "error"));
	else if (packet_is(packet, "prepared") && server->stage == PREPARING)
		server->stage = PREPARED;
	else if (packet_is(packet, "ready") && server->stage == STARTING && !server->err)
		promote_next(keeper, packet);
	else if (packet_is(packet, "restart") && !is_next)
		begin_restart(keeper, packet);
	else if (packet_is(packet, "stopping") && !is_next)
		begin_stop(keeper);
}

static void read_packets(struct keeper *keeper, struct server *server)
{
	while (server->channel >= 0 && !keeper->finished) {
		struct packet packet;
		int err = channel_receive(server->channel, false, &packet);

		if (err) {
			if (err != -EAGAIN) {
				close_fd(&server->channel);
				server->reap_by = clock_now() + REAP_TIMEOUT;
			}
			return;
		}
		handle_packet(keeper, server, &packet);
		packet_free(&packet);
	}
}

/* The running keeper's orders are meant for this keeper's server, and are passed on to it. */
static void read_predecessor(struct keeper *keeper)
{
	struct packet packet;
	int err = channel_receive(keeper->predecessor, false, &packet);

	if (err == -EAGAIN)
		return;
	if (err) {
		struct problem problem = {
		        "the running tierfs ended the take-over, as it is stopping "
		        "or lost its server; run this again"};

		give_up(keeper, EXIT_FAILURE, &problem);
		return;
	}
	if (packet_is(&packet, "ping")) {
		channel_signal(keeper->predecessor, "pong");
	} else if (packet_is(&packet, "start")) {
		spawn_first(keeper, &packet);
	} else if (packet_is(&packet, "go")) {
		send_to_next(keeper, "go", json_incref(packet.body), &packet.descriptors);
	}
	packet_free(&packet);
}

/* The ends of servers. */

static void next_failed(struct keeper *keeper, const char *how)
{
	struct server *next = &keeper->next;

	if (!next->err)
		next->err =
		        problem_set(&next->problem, -EIO, "the new server %s while starting", how);
	if (!keeper->record) {
		give_up(keeper, EXIT_FAILURE, &next->problem);
	} else if (next->on_trial) {
		keeper->restart_err = next->err;
		keeper->restart_problem = next->problem;
		if (next->stage == STARTING)
			problem_set(&keeper->why, 0, "the old settings serve again: %s",
			            next->problem.text);
	} else {
		keeper->failing_since = keeper->failing_since ? keeper->failing_since : clock_now();
		keeper->spawn_at = clock_now() + RETRY_DELAY;
		if (clock_now() - keeper->failing_since > GIVE_UP_AFTER)
			give_up(keeper, EXIT_FAILURE, &next->problem);
	}
	if (next->stage == STARTING)
		keeper->last_end = next->hung ? "hung" : "died";
	forget(next);
}

static void current_ended(struct keeper *keeper, int status, const char *how)
{
	const struct server *current = &keeper->current;

	if (current->stage == STOPPING) {
		keeper->finished = true;
		keeper->status = WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
		if (!WIFEXITED(status))
			log_error("the server %s while stopping; mount again to recover", how);
	} else if (current->stage == RETIRING) {
		keeper->last_end = "retired";
		keeper->why.text[0] = '\0';
	} else {
		keeper->last_end = current->hung ? "hung" : "died";
		problem_set(&keeper->why, 0, "the last server, pid %d, %s", current->pid, how);
		/* Callers are waiting, and a server on trial may take long to prepare. */
		abandon_next(keeper, -EAGAIN, "the running server died meanwhile; try again");
	}
	forget(&keeper->current);
}

static void reap(struct keeper *keeper)
{
	int status;

	for (pid_t pid; !keeper->finished && (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
		char how[128];

		/* A server's last words may make it the current one, or say that it is stopping. */
		read_packets(keeper, &keeper->next);
		read_packets(keeper, &keeper->current);
		struct server *server = pid == keeper->next.pid ? &keeper->next : &keeper->current;

		if (pid != server->pid)
			continue;
		if (server->hung)
			text_copy(how, sizeof(how), HUNG);
		else
			child_describe_end(status, how, sizeof(how));
		if (server == &keeper->next)
			next_failed(keeper, how);
		else
			current_ended(keeper, status, how);
	}
}

/*
 * A dead server cannot be reaped while one of its threads is waiting in the kernel for the next
 * server (see fs/fuse/invalidator.c). The end of its channel shows that the others have gone.
 */
static bool is_past_reaping(const struct server *server)
{
	return server->pid && server->stage != STOPPING && server->reap_by &&
	       clock_now() >= server->reap_by && !kill(server->pid, SIGKILL);
}

static void tick(struct keeper *keeper, struct server *server)
{
	bool starting = server->stage == PREPARING || server->stage == STARTING;
	/* Nobody waits for the first server of a mount, whose recovery may take long. */
	bool awaited = keeper->record || keeper->predecessor >= 0;

	if (!awaited || server->stage == ABSENT || server->stage == PREPARED ||
	    server->stage == STOPPING)
		return;
	bool late = (starting || server->stage == RETIRING) &&
	            server->ticks++ >= (starting ? START_TICKS : RETIRING_TICKS);

	if (!late && server->stage == PREPARING)
		return;
	if (!late && server->silent_ticks++ < HUNG_TICKS) {
		if (server->channel >= 0)
			channel_signal(server->channel, "ping");
		return;
	}
	server->hung = true;
	if (server->pid)
		kill(server->pid, SIGKILL);
	else
		close_fd(&server->channel);
}

static void read_signals(struct keeper *keeper)
{
	struct signalfd_siginfo signal;

	while (read(keeper->signals, &signal, sizeof(signal)) == sizeof(signal)) {
		if (signal.ssi_signo == SIGCHLD) {
			reap(keeper);
		} else if (signal.ssi_signo != SIGHUP) {
			keeper->stop_wanted = true;
		} else if (keeper->current.pid) {
			process_choose_log(keeper->options);
			kill(keeper->current.pid, SIGHUP);
		}
	}
}

/* Acting on all that. */

static void start_next(struct keeper *keeper)
{
	keeper->next.stage = STARTING;
	keeper->next.ticks = 0;
	if (keeper->predecessor >= 0)
		channel_signal(keeper->predecessor, "prepared");
	else
		send_to_next(keeper, "go",
		             json_pack("{ss so so}", "last_end", keeper->last_end, "why",
		                       message_text(keeper->why.text), "restarts",
		                       message_count(keeper->record ? keeper->restarts + 1 : 0)),
		             &keeper->kept);
}

static void pass_stop_on(struct keeper *keeper)
{
	/* The first server can stop before it mounts. Any other has to take the mount up first. */
	pid_t target = keeper->record ? keeper->current.pid : keeper->next.pid;

	if (target)
		keeper->stop_sent = !kill(target, SIGTERM);
	else if (!keeper->record)
		give_up(keeper, EXIT_FAILURE,
		        &(struct problem){"stopped by a signal before mounting"});
}

static void advance(struct keeper *keeper)
{
	struct server *current = &keeper->current, *next = &keeper->next;

	if (is_past_reaping(current))
		current_ended(keeper, 0, current->hung ? HUNG : "ended");
	if ((next->stage != ABSENT && !next->pid && next->channel < 0) || is_past_reaping(next))
		next_failed(keeper, next->hung ? HUNG : "ended");
	if (keeper->stop_wanted && !keeper->stop_sent && !keeper->finished)
		pass_stop_on(keeper);
	if (keeper->finished)
		return;
	if (next->stage == PREPARED && !next->err && current->stage == SERVING &&
	    !keeper->stop_wanted) {
		current->stage = RETIRING;
		channel_signal(current->channel, "retire");
	} else if (next->stage == PREPARED && !next->err && current->stage == ABSENT) {
		start_next(keeper);
	} else if (next->stage == ABSENT && current->stage == ABSENT && keeper->record &&
	           clock_now() >= keeper->spawn_at) {
		spawn(keeper, NULL, orders_to_follow(keeper, false), &keeper->kept);
	} else if (next->stage == ABSENT && keeper->requester >= 0 &&
	           (current->stage == SERVING || current->stage == STOPPING)) {
		answer_requester(&keeper->requester, keeper->restart_err,
		                 keeper->restart_problem.text, current->pid);
	}
}

static bool is_idle(const struct keeper *keeper)
{
	return keeper->current.stage == SERVING && keeper->next.stage == ABSENT &&
	       keeper->requester < 0 && !keeper->stop_wanted;
}

static void await_events(struct keeper *keeper, int64_t until)
{
	struct pollfd sources[] = {
	        {.fd = is_idle(keeper) ? keeper->listener : -1, .events = POLLIN},
	        {.fd = keeper->predecessor, .events = POLLIN},
	        {.fd = keeper->signals, .events = POLLIN},
	        {.fd = keeper->next.channel, .events = POLLIN},
	        {.fd = keeper->current.channel, .events = POLLIN},
	};
	uint64_t left = excess((uint64_t)until, (uint64_t)clock_now());

	if (poll(sources, COUNT_OF(sources), (int)(round_up(left, MILLISECOND) / MILLISECOND)) <= 0)
		return;
	if (sources[0].revents)
		admit_successor(keeper);
	if (sources[1].revents)
		read_predecessor(keeper);
	read_packets(keeper, &keeper->next);
	read_packets(keeper, &keeper->current);
	read_signals(keeper);
}

/* `other` may be 0 for never. */
static int64_t earlier(int64_t time, int64_t other)
{
	return other ? clock_earlier(time, other) : time;
}

static void keep(struct keeper *keeper)
{
	int64_t tick_at = clock_now() + TICK;

	for (advance(keeper); !keeper->finished; advance(keeper)) {
		bool must_spawn =
		        keeper->record && !keeper->current.pid && keeper->next.stage == ABSENT;
		int64_t until = earlier(tick_at, must_spawn ? keeper->spawn_at : 0);

		if (keeper->current.stage != STOPPING)
			until = earlier(until, keeper->current.reap_by);
		await_events(keeper, earlier(until, keeper->next.reap_by));
		if (clock_now() < tick_at)
			continue;
		tick_at = clock_now() + TICK;
		tick(keeper, &keeper->current);
		tick(keeper, &keeper->next);
	}
}

static void release(struct keeper *keeper)
{
	int *fds[] = {&keeper->signals, &keeper->listener, &keeper->program, &keeper->predecessor,
	              &keeper->requester};

	if (keeper->next.pid)
		kill(keeper->next.pid, SIGKILL);
	forget(&keeper->next);
	for (size_t i = 0; i < COUNT_OF(fds); i++)
		close_fd(fds[i]);
	descriptors_close(&keeper->kept);
	json_decref(keeper->record);
	json_decref(keeper->arguments);
	json_decref(keeper->changes);
}

int keeper_run(const struct options *options, const char *const *arguments, const char *take_from)
{
	struct keeper keeper = {
	        .options = options,
	        .signals = -1,
	        .listener = -1,
	        .current = {.channel = -1, .program = -1},
	        .next = {.channel = -1, .program = -1},
	        .program = -1,
	        .last_end = "retired",
	        .predecessor = -1,
	        .requester = -1,
	};
	struct problem problem;
	int err = options->foreground ? 0 : process_fork(&problem);

	if (!getcwd(keeper.folder, sizeof(keeper.folder)))
		text_copy(keeper.folder, sizeof(keeper.folder), "/");
	child_installed_path(keeper.folder, keeper.installed);
	keeper.arguments = words_encode(arguments);
	cmdline_hide_passwords((char *const *)arguments);
	keeper.changes = json_array();
	if (!err)
		err = process_prepare(&problem);
	if (!err)
		err = process_open_signals(&keeper.signals, &problem);
	if (!err && take_from)
		err = succession_connect(take_from, &keeper.predecessor, &problem);
	if (err)
		give_up(&keeper, EXIT_FAILURE, &problem);
	else if (keeper.predecessor < 0)
		spawn_first(&keeper, NULL);
	keep(&keeper);
	release(&keeper);
	if (keeper.taken_over)
		log_info("another tierfs has taken the mount over");
	while (keeper.taken_over && options->linger && !keeper.stop_wanted &&
	       process_wait() != PROCESS_STOP)
		continue;
	return keeper.status;
}
