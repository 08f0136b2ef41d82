/*
 * The remote tier: an object store behind blocking, thread-safe calls. Keys are relative to the
 * remote's prefix. A call makes a few quick attempts; retrying for ever is the engine's job.
 *
 * Beyond -ENOMEM and what a callback or cancel_check() returned, a call fails with:
 *   -ENOENT  the object is certainly absent
 *   -ESTALE  the object is no longer the version that was asked for
 *   -EAGAIN  the remote is unreachable, overloaded or talking nonsense: try later
 *   -EACCES  the credentials are missing, wrong or not allowed to do this
 *   -ENXIO   there is no such bucket or folder, or the guard says that another one answers
 *   -EINVAL  the remote refuses this request, and will again
 */
#pragma once

#include "util/cancel.h"
#include "util/problem.h"

#define REMOTE_ETAG_SIZE 96
#define REMOTE_KEY_MAX 1024 /* with the prefix */
#define REMOTE_REMOVE_MAX 1000
#define REMOTE_CHUNK (2 * MIB)
#define REMOTE_ADDRESS_SIZE 768

struct remote;

struct remote_config {
	const char *url;                               /* s3://bucket/prefix or file:///dir */
	const char *endpoint, *region, *profile;       /* NULL: as the AWS CLI would choose */
	const char *sse, *sse_kms_key, *storage_class; /* NULL: as the bucket would choose */
	bool anonymous;
	bool read_only;          /* every write fails with -EROFS */
	unsigned upload_workers; /* the limit on large request bodies in flight, over all calls */
	uint64_t part_size, multipart_threshold;
};

/* How a call makes sure that it has reached the right remote. See struct remote_guard. */
enum remote_check {
	REMOTE_CHECK_ANEW,   /* by a check that begins after the answer */
	REMOTE_CHECK_RECENT, /* by a check of the last second, to spare requests */
	REMOTE_CHECK_NONE,   /* not at all, for calls whose answer changes no state */
};

struct remote_call {
	const struct cancel *cancel; /* optional */
	enum remote_check check;
	struct problem problem; /* out, on failure; never holds a secret */
	/*
	 * Set, even on success, if a write was sent and never answered, so that it may still land.
	 */
	bool in_doubt;
	/* Set if -EACCES is about the credentials or a listing, and not just about this object. */
	bool locked_out;
	bool full; /* set if the remote has answered that it has no room */
};

enum {
	REMOTE_MODE = 1 << 0,
	REMOTE_UID = 1 << 1,
	REMOTE_GID = 1 << 2,
	REMOTE_MTIME = 1 << 3,
	REMOTE_OWNER = REMOTE_UID | REMOTE_GID,
	REMOTE_ALL_ATTRIBUTES = REMOTE_MODE | REMOTE_OWNER | REMOTE_MTIME,
};

/* A file's attributes, as its object states them. Whoever may write the bucket chooses them. */
struct remote_attributes {
	unsigned given; /* which of the fields it states */
	uint32_t mode;  /* with the type, unless the writer left that out */
	uint32_t uid, gid;
	int64_t mtime; /* clock_wall() units */
};

/* What tierfs stores beside an object's bytes. Zero means that the object does not say. */
struct remote_tags {
	uint64_t checksum;
	uint64_t writer;  /* the node that uploaded it */
	bool keep;        /* that node had it in class `keep` */
	uint64_t copy_of; /* see remote_is_retagged() */
	struct remote_attributes attributes;
};

struct remote_object {
	uint64_t size;               /* of the whole object */
	int64_t mtime;               /* clock_wall() units, by the remote's clock */
	char etag[REMOTE_ETAG_SIZE]; /* opaque, unquoted; equal in every call for one version */
	uint64_t mark;               /* see remote_journal.completing; may be zero */
	struct remote_tags tags;     /* as a rule, zero in listings */
	bool has_all_tags;           /* so an attribute that is not given is not in the object */
};

/* How a copy's tags differ from its source's. */
struct remote_retagging {
	uint64_t writer;
	struct remote_attributes attributes; /* these fill in what the source does not state */
	unsigned changed;                    /* and these of them replace what it does */
};

struct remote_sink {
	/*
	 * Runs on the calling thread, with an offset into the object. Gets each byte of the range
	 * once, in order. They are the right version's, even if the call then fails.
	 */
	int (*write)(void *context, uint64_t offset, const void *data, size_t length);
	void *context;
};

/* An existing object, from which the remote may copy chunks rather than have them sent. */
struct remote_base {
	const char *key, *etag;
	const bool *shared; /* for each chunk of the source: the base has it at the same offset */
	/* Reports a range that was copied. Gets the source's context, on any thread. */
	void (*copied)(void *context, uint64_t length);
};

struct remote_source {
	uint64_t size;
	struct remote_tags tags;
	/*
	 * May run on several threads at once, and more than once for a chunk. The offset is a
	 * multiple of REMOTE_CHUNK; length is REMOTE_CHUNK or what is left. The buffer is aligned
	 * to 4096 and has room for length rounded up to that.
	 */
	int (*read)(void *context, uint64_t offset, void *buffer, size_t length);
	void *context;
	const struct remote_base *base; /* optional; read() must still deliver any chunk */
};

/* Optional. Lets the caller record unfinished uploads, to remote_abort() them after a crash. */
struct remote_journal {
	int (*began)(void *context, const char *key, const char *upload_id);
	/*
	 * Called once the upload is completed or aborted. It is not called if the abort failed too,
	 * or if a part may still land after the abort.
	 */
	void (*ended)(void *context, const char *upload_id);
	void *context;
	/*
	 * Optional, as a pair. Between the two, the key may have an upload whose id nobody knows,
	 * for remote_abort_strays(). If a request for an id got no answer, created() is not called.
	 */
	int (*creating)(void *context, const char *key);
	void (*created)(void *context);
	/*
	 * Optional. A put with a base calls it just before the object is replaced, with the mark
	 * that a head of the new object will show. An error stops the put.
	 */
	int (*completing)(void *context, uint64_t mark);
};

/* The uploads of a key that were created, but whose ids never arrived. They have no parts. */
struct remote_strays {
	const char *key;
	int64_t since; /* by remote_clock() */
	/* Whether an upload may be one that the caller is still using. */
	bool (*in_use)(void *context, const char *upload_id);
	void *context;
};

struct remote_listing {
	const char *prefix;
	const char *start_after; /* optional; a hint that a remote may ignore */
	bool shallow;            /* stop at the next slash, and report those prefixes */
	unsigned max_keys;       /* the size of a page; 0 for the remote's own limit */
	/* In and out: NULL for the first page, and again after the last. The caller frees it. */
	char *token;
	/*
	 * Called once the whole page has proved valid, in no particular order. A common prefix has
	 * a NULL object. Nonzero ends the call with that result.
	 */
	int (*visit)(void *context, const char *key, const struct remote_object *object);
	/*
	 * Optional. Names a path that could not be read, so the listing does not say which keys
	 * are under it. Unless the path ends in a slash, it may also be a key itself.
	 */
	void (*unreadable)(void *context, const char *path);
	void *context;
};

/*
 * The same URL can lead to another bucket or folder: a server is replaced, or a share is not
 * mounted. The guard is therefore consulted before and after each write, and after each answer
 * that could pass for a deletion or a new version. If it objects, the call fails with its error.
 */
struct remote_guard {
	/*
	 * Returns 0 if the right remote has answered at some time after `since`, a clock_now()
	 * value. Runs on the calling thread, and may make calls with REMOTE_CHECK_NONE.
	 */
	int (*confirm)(void *context, struct remote_call *call, int64_t since, bool before_write);
	void *context;
};

/* Returns the path in a valid file:// URL, or NULL for any other URL. */
const char *remote_folder(const char *url);

/* Frees a remote from remote_open() in backends/open.h. NULL is allowed. */
void remote_close(struct remote *remote);

/* No call may be under way. A zeroed guard removes the guard. */
void remote_set_guard(struct remote *remote, struct remote_guard guard);
/* Records that the wrong remote answers. remote_failing() is then true even if requests work. */
void remote_set_wrong(struct remote *remote, bool wrong);
/* Consults the guard now, as call->check says. */
MUST_CHECK int remote_confirm(struct remote *remote, struct remote_call *call);
/*
 * Describes where the URL leads, without a request: an S3 endpoint, or a folder's filesystem type
 * and inode.
 */
MUST_CHECK int remote_address(struct remote *remote, struct remote_call *call,
                              char out[REMOTE_ADDRESS_SIZE]);

/* Returns the URL in its canonical spelling, with defaults filled in. */
const char *remote_url(const struct remote *remote);
/* Returns the length of the longest key that fits behind the prefix. */
size_t remote_key_room(const struct remote *remote);
/* Returns the environment variable that sends the remote's traffic through a proxy, or NULL. */
const char *remote_proxy_variable(const struct remote *remote);

/*
 * Where the credentials in use came from, as a static name such as "environment". It is "none"
 * until a call has found some, and for a remote that needs none.
 */
const char *remote_credentials_source(struct remote *remote);

/* Checks that the bucket exists and that the credentials can list it. It changes nothing. */
MUST_CHECK int remote_probe(struct remote *remote, struct remote_call *call);
MUST_CHECK int remote_head(struct remote *remote, struct remote_call *call, const char *key,
                           struct remote_object *out);
/*
 * Delivers exactly [offset, offset + length) of the version `etag`, or fails. With a NULL etag it
 * delivers the whole of the current version, or -EFBIG if that is longer than length.
 */
MUST_CHECK int remote_get(struct remote *remote, struct remote_call *call, const char *key,
                          const char *etag, uint64_t offset, uint64_t length,
                          const struct remote_sink *sink, struct remote_object *out);
/*
 * Stores a whole object or nothing. A key that ends in a slash marks a directory. -ENOENT and
 * -ESTALE are about the source's base.
 */
MUST_CHECK int remote_put(struct remote *remote, struct remote_call *call, const char *key,
                          const struct remote_source *source, const struct remote_journal *journal,
                          struct remote_object *out);
/* Copies one version with its tags, inside the remote. -EOPNOTSUPP if the remote cannot. */
MUST_CHECK int remote_copy(struct remote *remote, struct remote_call *call, const char *from,
                           const char *etag, uint64_t size, const char *to,
                           const struct remote_journal *journal, struct remote_object *out);
/*
 * remote_copy(), with other tags unless `retagging` is NULL. `to` may be `from`: the object then
 * keeps its ETag wherever the remote allows that.
 */
MUST_CHECK int remote_copy_retagged(struct remote *remote, struct remote_call *call,
                                    const char *from, const char *etag, uint64_t size,
                                    const char *to, const struct remote_retagging *retagging,
                                    const struct remote_journal *journal,
                                    struct remote_object *out);
/* Whether such a copy has made the object from this version, whose bytes it therefore has. */
bool remote_is_retagged(const struct remote_object *object, const char *etag, uint64_t size);
/* Fills in a result for each key, and returns the first failure. An absent key is a success. */
MUST_CHECK int remote_remove(struct remote *remote, struct remote_call *call,
                             const char *const *keys, size_t count, int *results);
/*
 * The same, but asks the remote to leave an object whose ETag is not the given one, with -ESTALE.
 * Many servers ignore that, and so do folders. A NULL ETag, or array, makes no condition.
 */
MUST_CHECK int remote_remove_versions(struct remote *remote, struct remote_call *call,
                                      const char *const *keys, const char *const *etags,
                                      size_t count, int *results);
/* Lists one page. */
MUST_CHECK int remote_list(struct remote *remote, struct remote_call *call,
                           struct remote_listing *listing);
/* Aborts an unfinished upload. One that is already gone is a success. */
MUST_CHECK int remote_abort(struct remote *remote, struct remote_call *call, const char *key,
                            const char *upload_id);
MUST_CHECK int remote_abort_strays(struct remote *remote, struct remote_call *call,
                                   const struct remote_strays *strays);

/* remote_put() of bytes in memory. */
MUST_CHECK int remote_put_bytes(struct remote *remote, struct remote_call *call, const char *key,
                                const void *data, size_t length, const struct remote_tags *tags,
                                struct remote_object *out);
/*
 * Gets the current version, of at most `limit` bytes. The caller frees *data, which has a NUL after
 * its out->size bytes.
 */
MUST_CHECK int remote_get_bytes(struct remote *remote, struct remote_call *call, const char *key,
                                size_t limit, char **data, struct remote_object *out);

/* Attributes as text, in the form of s3fs's metadata. `field` is one of the four. */

#define REMOTE_ATTRIBUTE_SIZE 24

void remote_attribute_format(const struct remote_attributes *attributes, unsigned field,
                             char out[REMOTE_ATTRIBUTE_SIZE]);
/* Reads rclone's form too. A malformed mode counts as a private one, and other fields as absent. */
void remote_attribute_parse(struct remote_attributes *attributes, unsigned field, const char *text);
/* All four in one line, with `-` for those that are not given. */
void remote_attributes_format(const struct remote_attributes *attributes,
                              char out[4 * REMOTE_ATTRIBUTE_SIZE]);
void remote_attributes_parse(struct remote_attributes *attributes, const char *text);
/* Copies those of the fields that `from` gives. */
void remote_attributes_take(struct remote_attributes *to, const struct remote_attributes *from,
                            unsigned fields);
/* Returns the fields that `stated` gives, and `known` lacks or has otherwise. */
unsigned remote_attributes_differ(const struct remote_attributes *stated,
                                  const struct remote_attributes *known);

/* The kinds of request, as S3 bills them. Every attempt counts as a request. */
#define REMOTE_KINDS(X) X(get) X(head) X(list) X(put) X(post) X(copy) X(delete)

enum remote_kind {
#define X(name) REMOTE_KIND_##name,
	REMOTE_KINDS(X)
#undef X
	        REMOTE_KIND_COUNT
};

const char *remote_kind_name(enum remote_kind kind);

struct remote_stats {
	struct {
		uint64_t requests, failures, bytes_sent, bytes_received;
	} kinds[REMOTE_KIND_COUNT];
	uint64_t retries, hedges;
};

void remote_stats(struct remote *remote, struct remote_stats *out);

/*
 * The circuit breaker. It is true from the third call in a row that ended in -EAGAIN or -ENXIO
 * or was locked out, or once requests have been waiting for 3 s with no byte from or to any of
 * them. The next good reply resets it. It stops no call: callers decide what not to try. It is
 * cheap, and never blocks.
 */
bool remote_failing(struct remote *remote);
/* The current time by the remote's clock, as well as it is known. */
int64_t remote_clock(struct remote *remote);
