/*
 * The steps that report on files or move them between tiers, as tierctl's commands do. The engine
 * itself checks who may move a file.
 */
#include "fs/service/private.h"

#include "cache/admin.h"
#include "util/text.h"

#include <assert.h>
#include <string.h>
#include <unistd.h>

static struct wire_limits read_limits(struct session *session)
{
	struct engine_status status;

	engine_status(session->engine, &status);
	session->max_value_size =
	        max_u64(status.gauges.disk_limit_bytes, status.gauges.memory_limit_bytes);
	session->memory_size = status.gauges.memory_limit_bytes;
	return (struct wire_limits){
	        .max_value_size = session->max_value_size,
	        .max_file_size = ENGINE_MAX_FILE_SIZE,
	        .page_size = ENGINE_PAGE,
	        .memory_size = status.gauges.memory_limit_bytes,
	        .memory_used = status.gauges.memory_used_bytes,
	        .memory_lent = status.gauges.memory_lent_bytes,
	        .disk_size = status.gauges.disk_limit_bytes,
	        .disk_used = status.gauges.disk_used_bytes,
	};
}

bool session_has_room_for(struct session *session, uint64_t size)
{
	return size <= session->max_value_size || size <= read_limits(session).max_value_size;
}

static int send_bytes(struct session *session, const struct step *step, const void *bytes,
                      size_t length)
{
	void *room = session_reserve(session, length, step->result);

	if (!room)
		return -EMSGSIZE;
	memcpy(room, bytes, length);
	return 0;
}

int serve_limits(struct session *session, const struct step *step)
{
	struct wire_limits limits = read_limits(session);

	return send_bytes(session, step, &limits, sizeof(limits));
}

int serve_revision(struct session *session, const struct step *step)
{
	struct attributes dir;
	struct settings settings;

	if (!engine_knows_settings(session->engine))
		return -EAGAIN;
	int err = session_find_directory(session, step->key, X_OK, &dir);

	if (!err)
		err = engine_settings(session->engine, dir.stat.st_ino, &settings);
	if (err)
		return err == -ESTALE ? -ENOENT : err;
	return send_bytes(session, step, settings.revision, strlen(settings.revision) + 1);
}

static enum wire_tier slowest_tier(const struct placement *place)
{
	if (place->memory_bytes >= place->size)
		return WIRE_TIER_MEMORY;
	if (place->remote_bytes && place->memory_bytes + place->disk_bytes < place->size)
		return WIRE_TIER_REMOTE;
	return place->disk_bytes ? WIRE_TIER_DISK : WIRE_TIER_MEMORY; /* the remainder is holes */
}

static void queue_hint(struct session *session, const struct attributes *file,
                       const struct step *step)
{
	assert(session->hint_count < WIRE_MAX_STEPS);
	session->hints[session->hint_count++] =
	        (struct prefetch){file->stat.st_ino, step->wire.offset, step->wire.length};
}

/*
 * Also serves hints. Their results report the file's tier now, because the get that follows will
 * find the file in memory.
 */
int serve_locate(struct session *session, const struct step *step)
{
	struct attributes file;
	struct placement place;
	struct report report = {0};
	int err = session_find_file(session, step->key, R_OK, &file);

	if (!err && step->wire.op == WIRE_HINT && file.in_memory) {
		step->result->size = (uint64_t)file.stat.st_size;
		step->result->tier = WIRE_TIER_MEMORY;
		return 0;
	}
	/* A large file is not located: that scans its pages, and a batch may hint many ranges. */
	if (!err && step->wire.op == WIRE_HINT && (uint64_t)file.stat.st_size > ENGINE_WHOLE_FILE) {
		queue_hint(session, &file, step);
		return 0;
	}
	if (!err)
		err = engine_locate(session->engine, &session->caller, file.stat.st_ino, &place,
		                    &report);
	if (err)
		return err == -ESTALE ? -ENOENT : err;
	step->result->size = place.size;
	step->result->tier = slowest_tier(&place);
	if (step->wire.op == WIRE_HINT && step->result->tier != WIRE_TIER_MEMORY)
		queue_hint(session, &file, step);
	return 0;
}

static void keep_first_finding(void *context, const char *path, const char *what)
{
	struct problem *first = context;

	if (!first->text[0])
		problem_set(first, 0, "%s: %s", path, what);
}

static void send_error_text(struct session *session, const struct step *step,
                            const struct report *report)
{
	const char *summary = report->problem.text;
	const char *finding = ((const struct problem *)report->context)->text;
	struct problem whole;

	problem_set(&whole, 0, "%s%s%s", summary, summary[0] && finding[0] ? "; " : "", finding);

	size_t length = strlen(whole.text);
	void *room = length ? session_reserve(session, length, step->result) : NULL;

	if (room)
		memcpy(room, whole.text, length);
}

static int run_admin_step(struct session *session, const struct wire_step *wire, uint64_t ino,
                          struct report *report)
{
	struct engine *engine = session->engine;
	const struct caller *caller = &session->caller;
	enum tier default_tier = wire->op == WIRE_EVICT ? TIER_DISK : TIER_MEMORY;
	enum tier to = wire->tier ? (enum tier)wire->tier : default_tier;
	struct warm_request warm = {.to = to, .pin = wire->op == WIRE_PIN};

	if (wire->op == WIRE_SYNC)
		return engine_sync(engine, caller, ino, report);
	if (wire->op == WIRE_REFRESH) {
		session->changed = true;
		return engine_refresh(engine, caller, ino, report);
	}
	if (wire->op == WIRE_UNPIN)
		return engine_unpin(engine, caller, ino, report);
	if (wire->op == WIRE_EVICT && (to == TIER_DISK || to == TIER_REMOTE))
		return engine_evict(engine, caller, ino, to, report);
	if (wire->op != WIRE_EVICT && (to == TIER_MEMORY || to == TIER_DISK))
		return engine_warm(engine, caller, ino, &warm, report);
	return problem_set(&report->problem, -EINVAL, "the target must be %s",
	                   wire->op == WIRE_EVICT ? "the disk or the remote"
	                                          : "memory or the disk");
}

int serve_admin(struct session *session, const struct step *step)
{
	struct problem finding = {.text = ""};
	struct report report = {.finding = keep_first_finding, .context = &finding};
	struct attributes file;
	int err = session_find(session, step->key, &file);

	if (err)
		return err;
	err = run_admin_step(session, &step->wire, file.stat.st_ino, &report);
	if (!err && report.tally.failures)
		err = -EIO;
	if (err)
		send_error_text(session, step, &report);
	step->result->size = report.tally.bytes;
	return err;
}
