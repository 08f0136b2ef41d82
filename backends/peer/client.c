/* Gets and pings, and what their outcomes say about the peers. */
#include "backends/peer/private.h"

#include "util/text.h"

#include <stdlib.h>
#include <string.h>

#define GETS_AT_ONCE 16
#define PINGS_AT_ONCE 128

static void take_outcome(struct peers *peers, const struct transfer *transfer)
{
	const struct peer_get *get = transfer->get;

	peers->gets++;
	peers->misses += get->err == -ENOENT || get->err == -EBUSY;
	peers->received_bytes += get->err ? 0 : get->range.length;
	if (transfer->why[0]) {
		peers->failures++;
		roster_note_failure(peers, get->member, transfer->why);
	}
}

int peer_get(struct peers *peers, struct peer_get *gets, size_t count, const struct cancel *cancel)
{
	struct transfer *transfers = calloc(count + 1, sizeof(*transfers));
	int err = 0;

	for (size_t i = 0; i < count; i++) {
		gets[i].hash_count = 0;
		gets[i].err = -ENOMEM;
		if (!transfers)
			continue;
		transfers[i].get = &gets[i];
		gets[i].err = roster_locate(peers, &transfers[i], cancel);
		if (!gets[i].err)
			gets[i].err = -EINPROGRESS;
	}
	if (!transfers)
		return -ENOMEM;
	transfers_run(peers, transfers, count, GETS_AT_ONCE, cancel);
	for (size_t i = 0; i < count; i++) {
		take_outcome(peers, &transfers[i]);
		err = err ? err : gets[i].err;
	}
	free(transfers);
	return err;
}

void peer_ping(struct peers *peers, const struct cluster_member *members, size_t count,
               const struct cancel *cancel, struct peer_health *out)
{
	struct transfer *transfers = calloc(count + 1, sizeof(*transfers));
	struct peer_get *gets = calloc(count + 1, sizeof(*gets));
	bool ready = transfers && gets;

	for (size_t i = 0; ready && i < count; i++) {
		gets[i] = (struct peer_get){.member = members[i].id,
		                            .range = {.key = "", .version = ""},
		                            .err = members[i].address[0] ? -EINPROGRESS : -ENOENT};
		transfers[i].get = &gets[i];
		text_copy(transfers[i].address, sizeof(transfers[i].address), members[i].address);
		text_copy(transfers[i].pin, sizeof(transfers[i].pin), members[i].pin);
	}
	if (ready)
		transfers_run(peers, transfers, count, PINGS_AT_ONCE, cancel);
	for (size_t i = 0; i < count; i++) {
		const char *why = ready ? transfers[i].why : "";

		out[i] = (struct peer_health){.err = ready ? gets[i].err : -ENOMEM,
		                              .round_trip = ready ? transfers[i].elapsed : 0};
		if (out[i].err)
			text_copy(out[i].why, sizeof(out[i].why),
			          why[0] ? why : strerror(-out[i].err));
	}
	free(gets);
	free(transfers);
}
