/* The steps that read files. */
#include "fs/service/private.h"

#include <assert.h>
#include <fcntl.h>
#include <unistd.h>

static_assert((int)WIRE_TIER_MEMORY == TIER_MEMORY && (int)WIRE_TIER_DISK == TIER_DISK &&
                      (int)WIRE_TIER_REMOTE == TIER_REMOTE,
              "tiers cross the wire as they are");

int serve_stat(struct session *session, const struct step *step)
{
	struct attributes file;
	int err = session_find_file(session, step->key, 0, &file);

	if (!err)
		step->result->size = (uint64_t)file.stat.st_size;
	return err;
}

static int read_into_bounce(struct session *session, struct handle *handle, uint64_t offset,
                            uint64_t length, struct wire_result *result)
{
	char *room = session_reserve(session, length, result);
	int err = room ? 0 : -EMSGSIZE;

	for (size_t done = 0, part; !err && done < length; done += part) {
		part = within_page(offset + done, length - done);
		err = engine_read_into(handle, &session->caller, offset + done, room + done, part);
	}
	if (err)
		result->has &= ~WIRE_HAS_BYTES;
	return err;
}

static bool lend(struct session *session, struct handle *handle, uint64_t length,
                 struct wire_result *result)
{
	int fd;

	if (session->fds.count == WIRE_MAX_FDS || engine_lend(handle, length, &fd))
		return false;
	session_send_fd(session, fd, result);
	session->lent_handles[session->lent_count++] = handle;
	return true;
}

/* Takes over the handle, and sends its bytes by descriptor, bounce buffer or slot. */
static int send_contents(struct session *session, const struct step *step, struct handle *handle,
                         uint64_t offset, uint64_t length)
{
	bool fits = wire_fits(session->bounce_used, length, WIRE_BOUNCE_SIZE);
	bool small = length <= (step->wire.op == WIRE_VIEW ? 0 : WIRE_SMALL);

	if (!(fits && small) && lend(session, handle, length, step->result))
		return 0;
	if (!fits) {
		struct slot slot = {.handle = handle, .use = SLOT_READING};

		return session_add_slot(session, &slot, step->result);
	}

	int err = read_into_bounce(session, handle, offset, length, step->result);

	engine_close(handle);
	return err;
}

int serve_get(struct session *session, const struct step *step)
{
	const struct wire_step *wire = &step->wire;
	struct attributes file;
	struct handle_facts facts;
	struct handle *handle;
	int err = session_open(session, step->key, O_RDONLY, &file, &handle);

	if (err)
		return err;
	engine_handle_facts(handle, &facts);
	step->result->size = facts.size;
	session->served_by = facts.served_by;
	/* Released clients know no peer tier. */
	step->result->tier =
	        (uint8_t)(facts.served_by == TIER_PEER ? TIER_REMOTE : facts.served_by);

	if (wire->op == WIRE_RANGE && wire_fits(wire->offset, wire->length, facts.size))
		return send_contents(session, step, handle, wire->offset, wire->length);
	if (wire->op == WIRE_VIEW || (wire->op == WIRE_GET && facts.size <= wire->length))
		return send_contents(session, step, handle, 0, facts.size);
	engine_close(handle);
	return wire->op == WIRE_RANGE ? -ERANGE : -EMSGSIZE;
}

int serve_read(struct session *session, const struct step *step)
{
	const struct slot *slot = session_slot(session, step);

	if (!slot || slot->use != SLOT_READING)
		return -EBADF;
	if (!wire_fits(step->wire.offset, step->wire.length, ENGINE_MAX_FILE_SIZE))
		return -ERANGE;
	return read_into_bounce(session, slot->handle, step->wire.offset, step->wire.length,
	                        step->result);
}
