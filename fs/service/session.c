/* What a session holds for its client: slots, bounce buffer space, and descriptors to send. */
#include "fs/service/private.h"

#include <assert.h>
#include <stdlib.h>

int session_add_slot(struct session *session, const struct slot *slot, struct wire_result *result)
{
	bool full = session->slot_count == WIRE_MAX_SLOTS;
	struct slot *kept = full ? NULL : malloc(sizeof(*kept));
	uint16_t index = 0;

	if (!kept) {
		engine_close(slot->handle);
		return full ? -EMFILE : -ENOMEM;
	}
	while (session->slots[index])
		index++;
	assert(index < WIRE_MAX_SLOTS);
	*kept = *slot;
	session->slots[index] = kept;
	session->slot_count++;
	result->has |= WIRE_HAS_SLOT;
	result->slot = index;
	return 0;
}

struct slot *session_slot(struct session *session, const struct step *step)
{
	return step->wire.slot < WIRE_MAX_SLOTS ? session->slots[step->wire.slot] : NULL;
}

void session_free_slot(struct session *session, size_t index)
{
	assert(session->slot_count && session->slots[index]);
	engine_close(session->slots[index]->handle);
	free(session->slots[index]);
	session->slots[index] = NULL;
	session->slot_count--;
}

void *session_reserve(struct session *session, uint64_t length, struct wire_result *result)
{
	if (!wire_fits(session->bounce_used, length, WIRE_BOUNCE_SIZE))
		return NULL;
	result->has |= WIRE_HAS_BYTES;
	result->at = (uint32_t)session->bounce_used;
	result->length = (uint32_t)length;
	session->bounce_used += length;
	return session->bounce + result->at;
}

void session_send_fd(struct session *session, int fd, struct wire_result *result)
{
	assert(session->fds.count < WIRE_MAX_FDS);
	session->fds.fds[session->fds.count++] = fd;
	result->has |= WIRE_HAS_FD;
}
