/* Parsers for all that an S3 server sends. They trust nothing, and fail with -EBADMSG. */
#pragma once

#include "backends/remote/remote.h"
#include "backends/s3/buffer.h"

#define S3_REGION_SIZE 64
#define S3_CODE_SIZE 64

/* User metadata, each a number in hexadecimal. Part of the bucket's format. */
#define S3_META_CHECKSUM "x-amz-meta-tierfs-xxh3"
#define S3_META_CLASS "x-amz-meta-tierfs-class"
#define S3_META_COPY_OF "x-amz-meta-tierfs-copy-of"
#define S3_META_WRITER "x-amz-meta-tierfs-writer"
#define S3_META_UPLOAD "x-amz-meta-tierfs-upload"
/* The attributes, in the order of their bits in remote.h. These are s3fs's names. */
#define S3_META_ATTRIBUTES                                                                \
	{                                                                                 \
		"x-amz-meta-mode", "x-amz-meta-uid", "x-amz-meta-gid", "x-amz-meta-mtime" \
	}

#define S3_FOREIGN_HEADERS_MAX 24

/* What other tools have stored with an object, as far as it fits: a name, a value, and so on. */
struct foreign_headers {
	size_t count, used;
	char texts[2560];
	bool has_tagging; /* S3's own tags, which take another request */
};

/* A reply's headers. What is absent or malformed stays zero. */
struct reply_head {
	int status;
	bool has_length, has_range;
	bool has_request_id, is_xml;
	uint64_t length;
	uint64_t first, last, total; /* Content-Range */
	int64_t date, modified;
	char etag[REMOTE_ETAG_SIZE];
	char region[S3_REGION_SIZE];
	char error_code[S3_CODE_SIZE]; /* some servers say here why a HEAD failed */
	struct remote_tags tags;
	uint64_t upload_mark;
	bool has_ctime; /* which s3fs adds to every object that it changes */
	struct foreign_headers foreign;
};

/* Parses one header line, which need not be terminated. A status line resets the head. */
void reply_head_line(struct reply_head *head, const char *line, size_t length);
/* The object that a successful GET or HEAD describes. */
MUST_CHECK int reply_object(const struct reply_head *head, struct remote_object *out);

struct reply_error {
	char code[S3_CODE_SIZE], message[400];
	char region[S3_REGION_SIZE];
	int64_t server_time;
};

/* Returns false, and zeroes *out, if the body is not an error document. */
bool reply_error(const char *body, size_t length, struct reply_error *out);

struct reply_entry {
	size_t key_at; /* into the page's keys */
	bool is_prefix;
	struct remote_object object;
};

struct reply_page {
	struct buffer keys;    /* decoded, each with its terminator */
	struct buffer entries; /* of struct reply_entry */
	char *token;           /* NULL on the last page */
};

/* A page of ListObjectsV2. Free the page whatever the result. */
MUST_CHECK int reply_page(const char *body, size_t length, struct reply_page *out);
size_t reply_page_count(const struct reply_page *page);
struct reply_entry *reply_page_entry(const struct reply_page *page, size_t index);
const char *reply_page_key(const struct reply_page *page, size_t index);
void reply_page_free(struct reply_page *page);

/* Reports each key that a DeleteObjects failed to delete. */
MUST_CHECK int reply_undeleted(const char *body, size_t length,
                               void (*report)(void *context, const char *key, const char *code),
                               void *context);

/* Copies an ETag without its quotes. Refuses one that could not be sent back in a header. */
MUST_CHECK int reply_etag(const char *text, char out[REMOTE_ETAG_SIZE]);
/* Parses an ISO 8601 time into clock_wall() units. Returns 0 if it is malformed. */
int64_t reply_time(const char *text);
/* Regions become part of host names, so their spelling is checked wherever they come from. */
bool is_region_name(const char *text);
