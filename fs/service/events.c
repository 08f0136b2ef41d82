/* Reporting each step to the latency histograms and the access log, like a request of the kernel.
 */
#include "fs/service/private.h"

#include "util/text.h"

/* A file that travels in pieces is one get or put, and a read or a write for each other step. */
static enum mount_op op_of(uint8_t wire_op)
{
	switch (wire_op) {
	case WIRE_STAT:
	case WIRE_LOCATE:
		return MOUNT_OP_lib_exists;
	case WIRE_GET:
	case WIRE_VIEW:
	case WIRE_RANGE:
		return MOUNT_OP_lib_get;
	case WIRE_READ:
		return MOUNT_OP_lib_read;
	case WIRE_PUT:
	case WIRE_PUBLISH:
		return MOUNT_OP_lib_put;
	case WIRE_CREATE:
	case WIRE_RESERVE:
	case WIRE_EDIT:
	case WIRE_WRITE:
		return MOUNT_OP_lib_write;
	case WIRE_REMOVE:
		return MOUNT_OP_lib_remove;
	default:
		return MOUNT_OP_lib_other;
	}
}

static bool uses_slot(uint8_t wire_op)
{
	return wire_op == WIRE_READ || wire_op == WIRE_WRITE || wire_op == WIRE_PUBLISH ||
	       wire_op == WIRE_CLOSE;
}

/* A step may free its slot, so the file is named beforehand. */
static void name_file(struct session *session, const struct step *step, struct step_event *out)
{
	const struct slot *slot = uses_slot(step->wire.op) ? session_slot(session, step) : NULL;
	struct handle_facts facts;

	if (!slot) {
		text_format(out->name, sizeof(out->name), "%s%s%s", session->base,
		            session->base[0] && step->key[0] ? "/" : "", step->key);
		out->event.ino = ENGINE_ROOT;
		out->event.name = out->name[0] ? out->name : NULL;
	} else if (slot->use == SLOT_CREATING) {
		text_copy(out->name, sizeof(out->name), slot->name);
		out->event.ino = slot->parent;
		out->event.name = out->name;
		out->event.length = step->wire.op == WIRE_PUBLISH ? slot->size : step->wire.length;
	} else {
		engine_handle_facts(slot->handle, &facts);
		out->event.ino = facts.ino;
	}
}

void step_event_begin(struct session *session, const struct step *step, struct step_event *out)
{
	out->event = (struct mount_event){
	        .op = op_of(step->wire.op),
	        .offset = step->wire.offset,
	        .length = step->wire.length,
	        .uid = session->caller.uid,
	        .thread = session->caller.thread,
	};
	session->served_by = TIER_NONE;
	if (session->metrics && metrics_want_paths(session->metrics))
		name_file(session, step, out);
}

void step_event_end(struct session *session, const struct step *step, struct step_event *record)
{
	struct mount_event *event = &record->event;
	int64_t now = clock_now();

	event->result = step->result->status;
	event->duration = now - record->began;
	event->served_by = session->served_by;
	record->began = now;
	/* In these steps the client says only how much room it has. */
	if (step->wire.op == WIRE_GET || step->wire.op == WIRE_VIEW)
		event->length = event->result ? 0 : step->result->size;
	if (session->metrics)
		metrics_record(session->metrics, session->engine, event);
}
