/* What all kinds of remote share: the checks before a call, and the bookkeeping after it. */
#include "backends/remote/ops.h"
#include "util/blocking.h"
#include "util/text.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <xxhash.h>

#define PAGE_ALIGNMENT 4096

bool remote_path_is_plain(const char *path)
{
	while (*path) {
		size_t length = strcspn(path, "/");

		if (length <= 2 && strspn(path, ".") == length)
			return false;
		path += length + (path[length] == '/');
	}
	return true;
}

bool remote_tidy_path(char *out, size_t size, const char *path)
{
	size_t used = 0;

	for (; *path; path++) {
		if (*path == '/' && (!used || path[1] == '/' || !path[1]))
			continue;
		if (used + 1 >= size)
			return false;
		out[used++] = *path;
	}
	out[used] = '\0';
	return true;
}

int remote_cancelled(const struct cancel *cancel, struct problem *problem)
{
	int err = cancel_check(cancel);

	if (err == -ETIMEDOUT)
		return problem_set(problem, err, "the remote did not answer in time");
	return err ? problem_set(problem, err, "the request was cancelled") : 0;
}

int remote_stale(struct remote_call *call, const char *key)
{
	return problem_set(&call->problem, -ESTALE, "%s has been replaced in the remote", key);
}

static size_t chunk_room(uint64_t object_size)
{
	return round_up(min_u64(max_u64(object_size, 1), REMOTE_CHUNK), PAGE_ALIGNMENT);
}

void *remote_chunk_new(uint64_t object_size)
{
	void *chunk = mmap(NULL, chunk_room(object_size), PROT_READ | PROT_WRITE,
	                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	return chunk == MAP_FAILED ? NULL : chunk;
}

void remote_chunk_free(void *chunk, uint64_t object_size)
{
	if (chunk)
		munmap(chunk, chunk_room(object_size));
}

const char *remote_folder(const char *url)
{
	if (strncasecmp(url, REMOTE_FILE_SCHEME, strlen(REMOTE_FILE_SCHEME)) != 0)
		return NULL;
	const char *path = url + strlen(REMOTE_FILE_SCHEME);

	if (text_starts_with(path, "localhost/"))
		path = strchr(path, '/');
	return path[0] == '/' ? path : NULL;
}

int remote_create(const struct remote_ops *ops, const struct remote_config *config,
                  struct remote **out, struct problem *problem)
{
	struct remote *remote = calloc(1, ops->size);

	if (!remote)
		return problem_set(problem, -ENOMEM, "out of memory");
	remote->ops = ops;
	remote->read_only = config->read_only;
	meter_init(&remote->meter);
	int err = ops->open(remote, config->url + strlen(ops->scheme), config, problem);

	if (err)
		remote_close(remote);
	else
		*out = remote;
	return err;
}

void remote_hold(struct remote *remote)
{
	remote->holds++;
}

void remote_close(struct remote *remote)
{
	if (!remote || remote->holds--)
		return;
	remote->ops->close(remote);
	meter_destroy(&remote->meter);
	free(remote);
}

const char *remote_url(const struct remote *remote)
{
	return remote->url;
}

size_t remote_key_room(const struct remote *remote)
{
	return remote->key_room;
}

const char *remote_proxy_variable(const struct remote *remote)
{
	return remote->proxy_variable;
}

const char *remote_credentials_source(struct remote *remote)
{
	return remote->ops->credentials_source ? remote->ops->credentials_source(remote) : "none";
}

const char *remote_kind_name(enum remote_kind kind)
{
#define X(name) #name,
	static const char *const names[] = {REMOTE_KINDS(X)};
#undef X
	return names[kind];
}

void remote_stats(struct remote *remote, struct remote_stats *out)
{
	meter_read(&remote->meter, out);
}

bool remote_failing(struct remote *remote)
{
	return remote->wrong || meter_failing(&remote->meter);
}

int64_t remote_clock(struct remote *remote)
{
	return meter_clock(&remote->meter);
}

void remote_set_guard(struct remote *remote, struct remote_guard guard)
{
	remote->guard = guard;
	remote->wrong = false;
}

void remote_set_wrong(struct remote *remote, bool wrong)
{
	remote->wrong = wrong;
}

int remote_address(struct remote *remote, struct remote_call *call, char out[REMOTE_ADDRESS_SIZE])
{
	assert_may_block();
	return remote->ops->address(remote, call, out);
}

static int ask_guard(const struct remote *remote, struct remote_call *call, enum remote_check check,
                     bool before_write)
{
	const struct remote_guard *guard = &remote->guard;
	int64_t age = check == REMOTE_CHECK_RECENT ? remote->ops->check_ttl : 0;

	if (!guard->confirm || call->check == REMOTE_CHECK_NONE)
		return 0;
	int err = guard->confirm(guard->context, call, clock_now() - age, before_write);

	call->locked_out |= err == -EACCES;
	return err;
}

int remote_confirm(struct remote *remote, struct remote_call *call)
{
	assert_may_block();
	return ask_guard(remote, call, call->check, false);
}

/* Returns the call's result, or the guard's error if the wrong remote gave the answer. */
static int confirm_answer(struct remote *remote, struct remote_call *call, int err)
{
	int refusal = !err || err == -ENOENT || err == -ESTALE ? remote_confirm(remote, call) : 0;

	return refusal ? refusal : err;
}

/* A write that cannot be confirmed may still have reached the right remote. */
static int confirm_write(struct remote *remote, struct remote_call *call, int err)
{
	int confirmed = confirm_answer(remote, call, err);

	call->in_doubt |= !err && confirmed;
	return confirmed;
}

/* Some servers resolve `..`, which would reach outside the prefix. */
static int check_key(const struct remote *remote, struct remote_call *call, const char *key)
{
	size_t length = strlen(key);

	if (length > remote->key_room)
		return problem_set(&call->problem, -EINVAL,
		                   "a key has room for %zu bytes, and this has %zu: %s",
		                   remote->key_room, length, key);
	if (!length || !text_is_utf8(key, length) || !remote_path_is_plain(key))
		return problem_set(&call->problem, -EINVAL,
		                   "'%s' cannot be a key: "
		                   "it must be UTF-8, with no empty, . or .. part",
		                   key);
	return 0;
}

/* Every request starts here. The key is NULL for a call that has none. */
static int begin_read(const struct remote *remote, struct remote_call *call, const char *key)
{
	assert_may_block();
	call->in_doubt = call->locked_out = false;
	call->problem.text[0] = '\0';
	int err = key ? check_key(remote, call, key) : 0;

	return err ? err : remote_cancelled(call->cancel, &call->problem);
}

static int begin_write(const struct remote *remote, struct remote_call *call, const char *key,
                       enum remote_check check)
{
	int err = begin_read(remote, call, key);

	if (remote->read_only)
		return problem_set(&call->problem, -EROFS, "%s is read-only (--read-only)",
		                   remote->url);
	return err ? err : ask_guard(remote, call, check, true);
}

static int finish(struct remote *remote, struct remote_call *call, int err)
{
	if (!err)
		call->problem.text[0] = '\0';
	else if (!call->problem.text[0])
		problem_set(&call->problem, err, "%s", strerror(-err));
	if (err == -EACCES ? call->locked_out : is_outage(err))
		meter_failed_call(&remote->meter, call->problem.text);
	return err;
}

/* Wraps a caller's callback and records its error, so that it is not blamed on the remote. */
struct relay {
	const struct remote_sink *sink;
	const struct remote_source *source;
	atomic_int err;
};

static int relayed(struct relay *relay, int err)
{
	if (err)
		relay->err = err;
	return err;
}

static int relay_write(void *context, uint64_t offset, const void *data, size_t length)
{
	struct relay *relay = context;

	return relayed(relay, relay->sink->write(relay->sink->context, offset, data, length));
}

static int relay_read(void *context, uint64_t offset, void *buffer, size_t length)
{
	struct relay *relay = context;

	return relayed(relay, relay->source->read(relay->source->context, offset, buffer, length));
}

static void relay_copied(void *context, uint64_t length)
{
	const struct remote_source *source = ((struct relay *)context)->source;

	source->base->copied(source->context, length);
}

/* Wraps a listing's callbacks, so that the caller sees no key until the guard has agreed. */
struct page_relay {
	struct relay relay;
	struct remote *remote;
	struct remote_call *call;
	const struct remote_listing *listing;
	bool confirmed;
	int refusal;
};

static int confirm_page(struct page_relay *page)
{
	if (!page->confirmed)
		page->refusal = remote_confirm(page->remote, page->call);
	page->confirmed = true;
	return page->refusal;
}

static int relay_visit(void *context, const char *key, const struct remote_object *object)
{
	struct page_relay *page = context;
	int err = confirm_page(page);

	return err ? err
	           : relayed(&page->relay,
	                     page->listing->visit(page->listing->context, key, object));
}

static void relay_unreadable(void *context, const char *path)
{
	const struct page_relay *page = context;

	if (page->listing->unreadable)
		page->listing->unreadable(page->listing->context, path);
}

static int finish_relayed(struct remote *remote, struct remote_call *call, struct relay *relay,
                          int err)
{
	int own = relay->err;

	if (!own)
		return finish(remote, call, err);
	return problem_set(&call->problem, own, "the transfer was stopped on this machine: %s",
	                   strerror(abs(own)));
}

int remote_probe(struct remote *remote, struct remote_call *call)
{
	int err = begin_read(remote, call, NULL);

	if (err)
		return err;
	err = remote->ops->probe(remote, call);
	call->locked_out = err == -EACCES;
	return confirm_answer(remote, call, finish(remote, call, err));
}

int remote_head(struct remote *remote, struct remote_call *call, const char *key,
                struct remote_object *out)
{
	struct remote_object unused;
	int err = begin_read(remote, call, key);

	if (err)
		return err;
	err = finish(remote, call, remote->ops->head(remote, call, key, out ? out : &unused));
	return confirm_answer(remote, call, err);
}

static int head_version(struct remote *remote, struct remote_call *call, const char *key,
                        const char *etag, struct remote_object *out)
{
	int err = remote->ops->head(remote, call, key, out);

	return !err && etag && strcmp(etag, out->etag) != 0 ? remote_stale(call, key) : err;
}

int remote_get(struct remote *remote, struct remote_call *call, const char *key, const char *etag,
               uint64_t offset, uint64_t length, const struct remote_sink *sink,
               struct remote_object *out)
{
	struct relay relay = {.sink = sink};
	struct remote_sink wrapped = {relay_write, &relay};
	struct remote_range range = {key, etag, etag ? offset : 0, length, &wrapped};
	struct remote_object unused;
	int err = begin_read(remote, call, key);

	if (err)
		return err;
	if (length > UINT64_MAX - range.offset)
		return problem_set(&call->problem, -EINVAL, "no object has such a range");
	out = out ? out : &unused;
	if (etag && !length)
		err = head_version(remote, call, key, etag, out);
	else
		err = remote->ops->get(remote, call, &range, out);
	err = finish_relayed(remote, call, &relay, err);
	/* The bytes of the version that was asked for are right wherever they come from. */
	return !err && etag ? 0 : confirm_answer(remote, call, err);
}

int remote_put(struct remote *remote, struct remote_call *call, const char *key,
               const struct remote_source *source, const struct remote_journal *journal,
               struct remote_object *out)
{
	struct relay relay = {.source = source};
	struct remote_source wrapped = {source->size, source->tags, relay_read, &relay, NULL};
	struct remote_base base;
	struct remote_object unused;
	int err = begin_write(remote, call, key, REMOTE_CHECK_RECENT);

	if (err)
		return err;
	if (source->size && text_ends_with(key, "/"))
		return problem_set(&call->problem, -EINVAL,
		                   "the directory marker %s cannot hold data", key);
	if (source->base) {
		base = *source->base;
		base.copied = relay_copied;
		wrapped.base = &base;
		err = check_key(remote, call, base.key);
	}
	if (!err)
		err = remote->ops->put(remote, call, key, &wrapped, journal, out ? out : &unused);
	return confirm_write(remote, call, finish_relayed(remote, call, &relay, err));
}

int remote_copy(struct remote *remote, struct remote_call *call, const char *from, const char *etag,
                uint64_t size, const char *to, const struct remote_journal *journal,
                struct remote_object *out)
{
	return remote_copy_retagged(remote, call, from, etag, size, to, NULL, journal, out);
}

static uint64_t etag_hash(const char *etag)
{
	return XXH3_64bits(etag, strlen(etag));
}

bool remote_is_retagged(const struct remote_object *object, const char *etag, uint64_t size)
{
	return object->size == size && object->tags.copy_of == etag_hash(etag);
}

/* Gives the version the tags that its copy is to have. Returns whether any attribute changes. */
static bool retag(struct remote_object *version, const struct remote_retagging *retagging)
{
	struct remote_tags *tags = &version->tags;
	unsigned fields = remote_attributes_differ(&retagging->attributes, &tags->attributes) &
	                  (retagging->changed | ~tags->attributes.given);

	if (!fields)
		return false;
	remote_attributes_take(&tags->attributes, &retagging->attributes, fields);
	tags->writer = retagging->writer;
	tags->copy_of = etag_hash(version->etag);
	return true;
}

int remote_copy_retagged(struct remote *remote, struct remote_call *call, const char *from,
                         const char *etag, uint64_t size, const char *to,
                         const struct remote_retagging *retagging,
                         const struct remote_journal *journal, struct remote_object *out)
{
	struct remote_object version, copy;
	int err = begin_write(remote, call, to, REMOTE_CHECK_RECENT);

	if (!err)
		err = check_key(remote, call, from);
	if (err)
		return err;
	/* A copy in parts has to be given the tags, and no reply to a copy names them. */
	err = head_version(remote, call, from, etag, &version);
	if (!err && version.size != size)
		err = remote_stale(call, from);
	if (err)
		return confirm_answer(remote, call, finish(remote, call, err));
	bool retagged = retagging && retag(&version, retagging);

	/* A copy at another key names its writer even if no attribute changes. */
	if (retagging && strcmp(from, to) != 0 && version.tags.writer != retagging->writer) {
		version.tags.writer = retagging->writer;
		retagged = true;
	}
	const struct remote_source marker = {.tags = version.tags};

	copy = version;
	/* A marker that a listing or a head shows may not be an object that can be copied. */
	if (retagged && text_ends_with(to, "/"))
		err = remote->ops->put(remote, call, to, &marker, NULL, &copy);
	else if (retagged || strcmp(from, to) != 0)
		err = remote->ops->copy(remote, call, from, &version, retagged, to, journal, &copy);
	if (!err && out)
		*out = copy;
	return confirm_write(remote, call, finish(remote, call, err));
}

int remote_remove(struct remote *remote, struct remote_call *call, const char *const *keys,
                  size_t count, int *results)
{
	return remote_remove_versions(remote, call, keys, NULL, count, results);
}

int remote_remove_versions(struct remote *remote, struct remote_call *call, const char *const *keys,
                           const char *const *etags, size_t count, int *results)
{
	/* A deletion in the wrong remote cannot be undone, so it needs a fresh check. */
	int err = begin_write(remote, call, NULL, REMOTE_CHECK_ANEW);
	bool any = false;

	for (size_t i = 0; i < count; i++) {
		results[i] = err ? err : check_key(remote, call, keys[i]);
		if (!results[i])
			results[i] = REMOVE_PENDING;
		any |= results[i] == REMOVE_PENDING;
	}
	if (!any)
		return count ? results[0] : err;
	for (size_t at = 0; at < count; at += REMOTE_REMOVE_MAX)
		remote->ops->remove(remote, call, keys + at, etags ? etags + at : NULL,
		                    min_u64(count - at, REMOTE_REMOVE_MAX), results + at);
	bool removed = false;

	for (size_t i = 0; i < count; i++) {
		err = err ? err : results[i];
		removed |= !results[i];
	}
	err = finish(remote, call, err);
	int refusal = removed ? confirm_write(remote, call, 0) : 0;

	for (size_t i = 0; refusal && i < count; i++)
		results[i] = refusal;
	return refusal ? refusal : err;
}

int remote_list(struct remote *remote, struct remote_call *call, struct remote_listing *listing)
{
	struct page_relay page = {.remote = remote, .call = call, .listing = listing};
	struct remote_listing wrapped = *listing;
	int err = begin_read(remote, call, NULL);

	if (err)
		return err;
	wrapped.prefix = listing->prefix ? listing->prefix : "";
	wrapped.visit = relay_visit;
	wrapped.unreadable = relay_unreadable;
	wrapped.context = &page;
	size_t length = strlen(wrapped.prefix);

	if (length > remote->key_room || !text_is_utf8(wrapped.prefix, length))
		return 0; /* no key starts like that */
	err = remote->ops->list(remote, call, &wrapped);
	listing->token = wrapped.token;
	call->locked_out |= err == -EACCES;
	if (page.refusal)
		return page.refusal;
	err = finish_relayed(remote, call, &page.relay, err);
	return err ? err : confirm_page(&page);
}

int remote_abort(struct remote *remote, struct remote_call *call, const char *key,
                 const char *upload_id)
{
	int err = begin_write(remote, call, key, REMOTE_CHECK_RECENT);

	/* Without an id, the request would be a deletion of the object. */
	if (err || !upload_id[0])
		return err;
	err = finish(remote, call, remote->ops->abort(remote, call, key, upload_id));
	return confirm_answer(remote, call, err);
}

int remote_abort_strays(struct remote *remote, struct remote_call *call,
                        const struct remote_strays *strays)
{
	int err = begin_write(remote, call, strays->key, REMOTE_CHECK_RECENT);

	if (err || !remote->ops->abort_strays)
		return err;
	err = finish(remote, call, remote->ops->abort_strays(remote, call, strays));
	return confirm_answer(remote, call, err);
}
