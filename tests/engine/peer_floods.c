/* Peers that ask for too much, and never take the answers. */
#include "cache/fleet/private.h"
#include "tests/engine/members.h"

#define MEMORY (32 * MIB)
#define FILES 16

/* Asks as the peers' server does, but waits for nothing. */
static int ask(struct rig *rig, const char *path, uint64_t length, struct peer_reply *reply)
{
	const struct peer_handler handler = serve_handler(rig->engine->fleet);
	char version[PEER_VERSION_MAX];

	engine_lock(rig->engine);
	version_format(node_at(rig->engine, path), version);
	engine_unlock(rig->engine);
	return handler.open(handler.context, &(struct peer_range){path, version, 0, length, 0},
	                    NULL, reply);
}

static void release(struct rig *rig, struct peer_reply *reply)
{
	const struct peer_handler handler = serve_handler(rig->engine->fleet);

	handler.release(handler.context, reply);
}

EngineTest(peer_floods, leave_local_clients_their_memory)
{
	struct rig *rig = start_member(.class = "cache", .memory = MEMORY, .disk = 256 * MIB);
	struct peer_reply replies[FILES], refused;
	unsigned held = 0;

	rig_put_many(rig, "cold", FILES, MIB);
	await_announcements(rig);
	rig_evict(rig, "", TIER_DISK);
	rig_put_many(rig, "hot", FILES, MIB);
	await_announcements(rig);
	for (unsigned i = 0; i < FILES; i++)
		held += !ask(rig, strf("hot%u", i), MIB, &replies[held]);
	assert_that(held && held <= MEMORY / 4 / MIB, "%u replies", held);
	for (unsigned i = 0; i < FILES; i++)
		assert_error(ask(rig, strf("cold%u", i), MIB, &refused), ETIMEDOUT);

	rig_verify_many(rig, "hot", FILES, MIB);
	assert_equal(counter_of(rig, memory_hits), FILES);
	rig_verify_many(rig, "cold", FILES, MIB);
	rig_put_many(rig, "new", MEMORY / MIB, MIB);
	rig_verify_many(rig, "new", MEMORY / MIB, MIB);
	while (held)
		release(rig, &replies[--held]);
}

EngineTest(peer_floods, get_no_longer_a_run_than_members_ask_for)
{
	struct rig *rig = start_member(.class = "cache", .memory = MEMORY);
	struct peer_reply reply;

	share(rig, "f", 1, MEMORY / 2);
	assert_error(ask(rig, "f", MEMORY / 2, &reply), ENOENT);
}

EngineTest(peer_floods, are_sent_from_the_memory_file_itself)
{
	struct rig *rig = start_member(.class = "cache");
	struct peer_reply reply;
	void *bytes = test_alloc(MIB);

	share(rig, "f", 1, MIB);
	assert_ok(ask(rig, "f", MIB, &reply));
	assert_that(!reply.data);
	assert_equal(pread(reply.fd, bytes, MIB, (off_t)reply.offset), MIB);
	assert_that(!memcmp(bytes, sample_bytes(1, MIB), MIB));
	release(rig, &reply);
}
