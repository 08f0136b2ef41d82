/* The steps that change files. */
#include "fs/service/private.h"

#include "util/text.h"

#include <fcntl.h>
#include <unistd.h>

static mode_t file_mode(const struct session *session)
{
	return S_IFREG | (0666 & ~session->umask);
}

int write_from_bounce(struct handle *handle, const struct caller *caller, uint64_t offset,
                      const char *bounce, const struct wire_step *wire)
{
	int err = wire_fits(wire->at, wire->length, WIRE_BOUNCE_SIZE) ? 0 : -EMSGSIZE;

	for (size_t done = 0, part; !err && done < wire->length; done += part) {
		part = within_page(offset + done, wire->length - done);
		err = engine_write(handle, caller, offset + done, bounce + wire->at + done, part);
	}
	return err;
}

int put_begin(struct session *session, const struct step *step, struct slot *slot)
{
	struct stat parent;
	const char *name;

	if (!session_has_room_for(session, step->wire.length))
		return -EFBIG;

	int err = session_find_parent(session, step->key, true, &parent, &name);

	if (!err)
		err = session_may_put(session, &parent, name);
	if (err)
		return err;
	*slot = (struct slot){
	        .use = SLOT_CREATING, .size = step->wire.length, .parent = parent.st_ino};
	text_copy(slot->name, sizeof(slot->name), name);
	return engine_create_unnamed(session->engine, &session->caller, slot->parent,
	                             file_mode(session), &slot->handle);
}

/* A cancelled put is not published, as it could overwrite a newer put of the same key. */
int put_publish(struct session *session, struct handle *handle, const char *name)
{
	int err = cancel_check(&session->caller.cancel);

	session->changed = true;
	return err ? err : engine_publish(handle, &session->caller, name);
}

int serve_create(struct session *session, const struct step *step)
{
	bool reserving = step->wire.op == WIRE_RESERVE;
	/*
	 * Reservations are long-lived, so they may use only half of the slots. Puts need the rest.
	 */
	bool too_many = reserving && session->slot_count >= WIRE_MAX_SLOTS / 2;
	struct slot slot;
	int fd = -1;
	int err = put_begin(session, step, &slot);

	if (err)
		return err;
	err = -EAGAIN;
	if (slot.size && !too_many && session->fds.count < WIRE_MAX_FDS)
		err = engine_lend_writable(slot.handle, &session->caller, slot.size, &fd);
	if (err && (err != -EAGAIN || reserving)) {
		engine_close(slot.handle);
		return err == -EAGAIN ? 0 : err;
	}
	slot.lent = !err;
	err = session_add_slot(session, &slot, step->result);
	if (slot.lent && err)
		close(fd);
	else if (slot.lent)
		session_send_fd(session, fd, step->result);
	return err;
}

/* As in the kernel, a write by anyone but root clears the setuid and setgid bits. */
static int drop_privileges(struct session *session, const struct stat *file)
{
	mode_t privileges = S_ISUID | (file->st_mode & S_IXGRP ? S_ISGID : 0);
	struct stat values = {.st_mode = file->st_mode & ~privileges};
	struct attributes changed;

	if (session->caller.uid == 0 || values.st_mode == file->st_mode)
		return 0;
	return engine_setattr(session->engine, &session->caller, file->st_ino, &values, CHANGE_MODE,
	                      &changed);
}

static int open_for_writing(struct session *session, const char *key, struct handle **out)
{
	struct attributes file;
	int err = session_open(session, key, O_WRONLY, &file, out);

	if (err)
		return err;
	session->changed = true;
	err = drop_privileges(session, &file.stat);
	if (err)
		engine_close(*out);
	return err;
}

static uint64_t size_of(struct handle *handle)
{
	struct handle_facts facts;

	engine_handle_facts(handle, &facts);
	return facts.size;
}

int serve_edit(struct session *session, const struct step *step)
{
	struct slot slot = {.use = SLOT_EDITING};
	int err = open_for_writing(session, step->key, &slot.handle);

	if (err)
		return err;
	step->result->size = slot.size = size_of(slot.handle);
	return session_add_slot(session, &slot, step->result);
}

int serve_write(struct session *session, const struct step *step)
{
	struct slot *slot = session_slot(session, step);

	if (!slot || slot->use == SLOT_READING)
		return -EBADF;
	if (slot->failure)
		return slot->failure;

	int err = wire_fits(step->wire.offset, step->wire.length, slot->size)
	                  ? write_from_bounce(slot->handle, &session->caller, step->wire.offset,
	                                      session->bounce, &step->wire)
	                  : -ERANGE;

	if (slot->use == SLOT_CREATING)
		slot->failure = err;
	return err;
}

struct copy {
	struct session *session;
	struct handle *to;
	uint64_t done;
	int status;
};

static void copy_piece(void *context, const void *data, size_t length)
{
	struct copy *copy = context;

	copy->status =
	        length ? engine_write(copy->to, &copy->session->caller, copy->done, data, length)
	               : -EINVAL;
	copy->done += length;
}

/*
 * Publishes a copy of the file, because another process can still write to the original: for
 * example, a child that the client forked while filling it.
 */
static int publish_copy(struct session *session, const struct slot *slot)
{
	struct copy copy = {.session = session};
	int err = engine_create_unnamed(session->engine, &session->caller, slot->parent,
	                                file_mode(session), &copy.to);

	if (err)
		return err;
	while (!err && copy.done < slot->size) {
		err = engine_read(slot->handle, &session->caller, copy.done,
		                  min_u64(slot->size - copy.done, ENGINE_PAGE), copy_piece, &copy);
		err = err ? err : copy.status;
	}
	if (!err)
		err = put_publish(session, copy.to, slot->name);
	engine_close(copy.to);
	return err;
}

int put_publish_slot(struct session *session, const struct slot *slot)
{
	struct attributes parent;

	if (slot->failure)
		return slot->failure;
	if (size_of(slot->handle) != slot->size)
		return -EINVAL;

	/* Modes and owners may have changed while the file was being filled. */
	int err = engine_getattr(session->engine, &session->caller, slot->parent, &parent);

	if (!err)
		err = session_may_put(session, &parent.stat, slot->name);
	if (!err)
		err = put_publish(session, slot->handle, slot->name);
	return err == -EBUSY && slot->lent ? publish_copy(session, slot) : err;
}

int serve_publish(struct session *session, const struct step *step)
{
	const struct slot *slot = session_slot(session, step);

	if (!slot || slot->use != SLOT_CREATING)
		return -EBADF;

	int err = put_publish_slot(session, slot);

	step->result->size = slot->size;
	session_free_slot(session, step->wire.slot);
	return err;
}

int serve_close(struct session *session, const struct step *step)
{
	const struct slot *slot = session_slot(session, step);
	int err = 0;

	if (!slot)
		return -EBADF;
	if (slot->use == SLOT_EDITING) {
		session->changed = true;
		err = engine_flush(slot->handle, &session->caller);
	}
	session_free_slot(session, step->wire.slot);
	return err;
}

int serve_remove(struct session *session, const struct step *step)
{
	struct attributes file;
	struct stat parent;
	const char *name;
	int err = session_find_parent(session, step->key, false, &parent, &name);

	if (err)
		return err;
	err = session_find(session, step->key, &file);
	/* A client takes this miss for success if it repeats a removal that a crash cut short. */
	if (err == -ENOENT) {
		err = engine_await_name(session->engine, &session->caller, parent.st_ino, name);
		return err ? err : -ENOENT;
	}
	if (!err)
		err = session_may_remove(session, &parent, &file.stat);
	if (!err)
		err = cancel_check(&session->caller.cancel);
	if (err)
		return err;
	session->changed = true;
	return engine_unlink(session->engine, &session->caller, parent.st_ino, name);
}

static int open_or_create(struct session *session, const char *key, struct handle **out)
{
	struct attributes file;
	struct stat parent;
	const char *name;
	int err = open_for_writing(session, key, out);

	if (err != -ENOENT)
		return err;
	err = session_find_parent(session, key, true, &parent, &name);
	if (err)
		return err;
	if (!engine_permits(&session->caller, &parent, W_OK | X_OK))
		return -EACCES;
	session->changed = true;
	err = engine_create(session->engine, &session->caller, parent.st_ino, name,
	                    file_mode(session), &file, out);
	return err == -EEXIST ? open_for_writing(session, key, out) : err;
}

int serve_allocate(struct session *session, const struct step *step)
{
	uint64_t size = step->wire.length;
	struct handle *handle;

	if (size > ENGINE_MAX_FILE_SIZE)
		return -EFBIG;

	int err = open_or_create(session, step->key, &handle);

	if (err)
		return err;
	/* fallocate only grows the file. A truncate could undo another client's append. */
	if (size > size_of(handle))
		err = engine_fallocate(handle, &session->caller, 0, size - 1, 1);
	if (!err)
		err = engine_flush(handle, &session->caller);
	step->result->size = size_of(handle);
	engine_close(handle);
	return err;
}

static int flush_once(struct session *session, const struct step *step)
{
	struct attributes file;
	int err = session_find(session, step->key, &file);

	if (err)
		return err;
	if (!engine_permits(&session->caller, &file.stat, R_OK) &&
	    !engine_permits(&session->caller, &file.stat, W_OK))
		return -EACCES;
	step->result->size = (uint64_t)file.stat.st_size;
	return engine_fsync(session->engine, &session->caller, file.stat.st_ino);
}

int serve_flush(struct session *session, const struct step *step)
{
	return RETRY_IF_REPLACED(flush_once(session, step));
}
