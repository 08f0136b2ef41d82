/* Starting and stopping the module. */
#include "cache/fleet/private.h"

#include "cache/node/commit.h"
#include "util/thread.h"

#define PEER_WORKERS 16
#define FLUSH_TIMEOUT SECOND

int fleet_create(struct engine *engine, const struct engine_config *config)
{
	if (!config->cluster)
		return 0;
	struct fleet *fleet = calloc(1, sizeof(*fleet));

	if (!fleet)
		return -ENOMEM;
	fleet->engine = engine;
	fleet->cluster = config->cluster;
	fleet->peers = config->peers;
	fleet->serves = peer_socket(config->peers) >= 0;
	fleet->patience = config->peer_timeout ? config->peer_timeout : PEER_PATIENCE;
	fleet->relay = stream_relay(fleet);
	thread_cond_init(&fleet->changed);
	list_init(&fleet->queue);
	list_init(&fleet->retries);
	list_init(&fleet->recent);
	list_init(&fleet->kept);
	list_init(&fleet->news);
	engine->fleet = fleet;
	return 0;
}

int fleet_join(struct engine *engine)
{
	static const struct {
		enum timer_id id;
		const char *name;
		int64_t (*run)(struct engine *engine);
	} timers[] = {
	        {TIMER_NEWS, "fleet-news", news_run},
	        {TIMER_STREAM, "fleet-stream", stream_run},
	        {TIMER_ANNOUNCE, "fleet-announce", announce_run},
	        {TIMER_SWEEP, "fleet-sweep", sweep_run},
	        {TIMER_COPIES, "fleet-copies", copies_run},
	};
	struct fleet *fleet = engine->fleet;
	const struct peer_handler handler = serve_handler(fleet);
	/* Gets from peers have a pool of their own, so that none waits behind a bucket that hangs.
	 */
	int err = pool_start(engine, POOL_PEER, "peer-download", PEER_WORKERS);

	fleet->self = stored_facts(engine)->node_id;
	for (size_t i = 0; !err && i < COUNT_OF(timers); i++)
		err = timer_start(engine, timers[i].id, timers[i].name, timers[i].run);
	if (err)
		return err;
	engine_unlock(engine);
	peer_serve(fleet->peers, &handler);
	engine_lock(engine);
	return 0;
}

const struct feed_relay *fleet_relay(struct engine *engine)
{
	return &engine->fleet->relay;
}

void fleet_flush(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;
	int64_t deadline = clock_now() + FLUSH_TIMEOUT;

	while (fleet->queued && cluster_is_up(fleet->cluster) && clock_now() < deadline)
		engine_wait_until(engine, &fleet->changed, deadline);
}

void fleet_halt(struct engine *engine)
{
	assert(engine->halting);
	pthread_cond_broadcast(&engine->fleet->changed);
	engine_unlock(engine);
	peer_serve(engine->fleet->peers, NULL);
	engine_lock(engine);
}

void fleet_destroy(struct engine *engine)
{
	struct fleet *fleet = engine->fleet;

	announcements_free(fleet);
	for (struct list *link; (link = list_shift(&fleet->news));)
		free(link);
	pthread_cond_destroy(&fleet->changed);
	free(fleet);
	engine->fleet = NULL;
}
