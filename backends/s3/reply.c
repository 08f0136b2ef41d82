#include "backends/s3/reply.h"

#include "backends/s3/xml.h"
#include "util/text.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#define HEADER_LINE_MAX 2560
#define PAGE_ENTRIES_MAX 20000
/* Times are limited to half the range of int64_t nanoseconds, so that sums and differences fit. */
#define SECONDS_MAX (INT64_MAX / 2 / SECOND)

/* Returns what follows the digits, or NULL. */
static const char *scan_number(const char *text, int base, uint64_t *out)
{
	char *end;

	if (!text || !isxdigit((unsigned char)*text))
		return NULL;
	errno = 0;
	*out = strtoull(text, &end, base);
	return errno || end == text || (base == 10 && *out > INT64_MAX) ? NULL : end;
}

static bool is_number(const char *text, int base, uint64_t *out)
{
	const char *end = scan_number(text, base, out);

	if (end && !*end)
		return true;
	*out = 0;
	return false;
}

/* Returns what follows the literal, or NULL. */
static const char *scan_text(const char *text, const char *literal)
{
	return text && text_starts_with(text, literal) ? text + strlen(literal) : NULL;
}

static int64_t from_seconds(int64_t seconds)
{
	return seconds > 0 && seconds < SECONDS_MAX ? seconds * SECOND : 0;
}

int64_t reply_time(const char *text)
{
	struct tm fields = {0}, zone = {0};
	const char *rest = strptime(text, "%Y-%m-%d", &fields);
	int64_t fraction = 0;

	rest = rest && *rest ? strptime(rest + 1, "%H:%M:%S", &fields) : NULL;
	if (!rest)
		return 0;
	if (*rest == '.')
		for (int64_t unit = SECOND / 10; isdigit((unsigned char)*++rest); unit /= 10)
			fraction += unit * (*rest - '0');
	if ((*rest == '+' || *rest == '-') && !strptime(rest, "%z", &zone))
		return 0;
	int64_t whole = from_seconds(timegm(&fields) - zone.tm_gmtoff);

	return whole ? whole + fraction : 0;
}

bool is_region_name(const char *text)
{
	size_t length = 0;

	while (isalnum((unsigned char)text[length]) || text[length] == '-' || text[length] == '_')
		length++;
	return length && length < S3_REGION_SIZE && !text[length];
}

int reply_etag(const char *text, char out[REMOTE_ETAG_SIZE])
{
	if (text_starts_with(text, "W/\""))
		text += 2;
	size_t length = strlen(text);

	if (length >= 2 && text[0] == '"' && text[length - 1] == '"') {
		text++;
		length -= 2;
	}
	out[0] = '\0';
	if (!length || length >= REMOTE_ETAG_SIZE)
		return -EBADMSG;
	for (size_t i = 0; i < length; i++)
		if (text[i] <= ' ' || text[i] > '~' || text[i] == '"')
			return -EBADMSG;
	text_copy(out, length + 1, text);
	return 0;
}

static bool read_range(struct reply_head *head, const char *text)
{
	text = scan_number(scan_text(text, "bytes "), 10, &head->first);
	text = scan_number(scan_text(text, "-"), 10, &head->last);
	return is_number(scan_text(text, "/"), 10, &head->total) && head->first <= head->last &&
	       head->last < head->total;
}

/* Returns whether the header is one of the attributes. */
static bool read_attribute(struct remote_attributes *attributes, const char *name,
                           const char *value)
{
	static const char *const names[] = S3_META_ATTRIBUTES;

	for (unsigned i = 0; i < COUNT_OF(names); i++) {
		if (strcmp(name, names[i]) == 0) {
			remote_attribute_parse(attributes, 1U << i, value);
			return true;
		}
	}
	return false;
}

static bool is_foreign(const char *name)
{
	static const char *const standard[] = {"cache-control",    "content-disposition",
	                                       "content-encoding", "content-language",
	                                       "content-type",     "expires"};

	for (size_t i = 0; i < COUNT_OF(standard); i++)
		if (strcmp(name, standard[i]) == 0)
			return true;
	return text_starts_with(name, "x-amz-meta-") &&
	       !text_starts_with(name, "x-amz-meta-tierfs-");
}

/* Whether the text can be signed and sent back in a header as it is. */
static bool is_plain(const char *text)
{
	for (const char *at = text; *at; at++)
		if (*at < ' ' || *at > '~')
			return false;
	return text[0] && !strstr(text, "  ");
}

static void keep_foreign(struct foreign_headers *kept, const char *name, const char *value)
{
	size_t name_size = strlen(name) + 1, value_size = strlen(value) + 1;

	if (!is_foreign(name) || !is_plain(name) || !is_plain(value) ||
	    kept->count == S3_FOREIGN_HEADERS_MAX ||
	    name_size + value_size > sizeof(kept->texts) - kept->used)
		return;
	memcpy(mempcpy(kept->texts + kept->used, name, name_size), value, value_size);
	kept->used += name_size + value_size;
	kept->count++;
}

static void read_header(struct reply_head *head, const char *name, const char *value)
{
	if (read_attribute(&head->tags.attributes, name, value))
		return;
	/* A copy leaves the ctime out, so that its own tags count. See reply_object(). */
	if (strcmp(name, "x-amz-meta-ctime") == 0)
		head->has_ctime = true;
	else
		keep_foreign(&head->foreign, name, value);
	if (strcasecmp(name, "content-length") == 0)
		head->has_length = is_number(value, 10, &head->length);
	else if (strcasecmp(name, "content-range") == 0)
		head->has_range = read_range(head, value);
	else if (strcasecmp(name, "date") == 0)
		head->date = from_seconds(curl_getdate(value, NULL));
	else if (strcasecmp(name, "last-modified") == 0)
		head->modified = from_seconds(curl_getdate(value, NULL));
	else if (strcasecmp(name, "etag") == 0 && reply_etag(value, head->etag))
		head->etag[0] = '\0';
	else if (strcasecmp(name, "x-amz-bucket-region") == 0 && is_region_name(value))
		text_copy(head->region, sizeof(head->region), value);
	else if (strcasecmp(name, "x-amz-tagging-count") == 0)
		head->foreign.has_tagging = strcmp(value, "0") != 0;
	else if (strcasecmp(name, "x-amz-request-id") == 0)
		head->has_request_id = true;
	else if (strcasecmp(name, "content-type") == 0)
		head->is_xml = strstr(value, "/xml") != NULL;
	else if (strcasecmp(name, "x-minio-error-code") == 0)
		text_copy(head->error_code, sizeof(head->error_code), value);
	else if (strcasecmp(name, S3_META_CHECKSUM) == 0)
		is_number(value, 16, &head->tags.checksum);
	else if (strcasecmp(name, S3_META_CLASS) == 0)
		head->tags.keep = strcmp(value, "keep") == 0;
	else if (strcasecmp(name, S3_META_COPY_OF) == 0)
		is_number(value, 16, &head->tags.copy_of);
	else if (strcasecmp(name, S3_META_WRITER) == 0)
		is_number(value, 16, &head->tags.writer);
	else if (strcasecmp(name, S3_META_UPLOAD) == 0)
		is_number(value, 16, &head->upload_mark);
}

void reply_head_line(struct reply_head *head, const char *line, size_t length)
{
	char text[HEADER_LINE_MAX];
	uint64_t status = 0;

	while (length && isspace((unsigned char)line[length - 1]))
		length--;
	length = min_u64(length, sizeof(text) - 1); /* nothing of use is that long */
	memcpy(text, line, length);
	text[length] = '\0';
	if (text_starts_with(text, "HTTP/")) {
		bool valid = scan_number(scan_text(strchr(text, ' '), " "), 10, &status);

		*head = (struct reply_head){.status = valid && status < 1000 ? (int)status : 0};
		return;
	}
	char *value = strchr(text, ':');

	if (value) {
		*value++ = '\0';
		for (char *at = text; *at; at++)
			*at = (char)tolower((unsigned char)*at);
		read_header(head, text, value + strspn(value, " \t"));
	}
}

int reply_object(const struct reply_head *head, struct remote_object *out)
{
	bool partial = head->status == 206;

	if (!head->etag[0] ||
	    !(partial ? head->has_range : head->status == 200 && head->has_length))
		return -EBADMSG;
	if (partial && head->has_length && head->length != head->last - head->first + 1)
		return -EBADMSG;
	*out = (struct remote_object){.size = partial ? head->total : head->length,
	                              .mtime = head->modified,
	                              .mark = head->upload_mark,
	                              .tags = head->tags,
	                              .has_all_tags = true};
	/* s3fs keeps the metadata when it changes the bytes, so these may be of other bytes. */
	if (head->has_ctime)
		out->mark = out->tags.checksum = out->tags.copy_of = 0;
	text_copy(out->etag, sizeof(out->etag), head->etag);
	return 0;
}

bool reply_error(const char *body, size_t length, struct reply_error *out)
{
	char server_time[64];
	const struct xml_field fields[] = {
	        {"Code", out->code, sizeof(out->code)},
	        {"Message", out->message, sizeof(out->message)},
	        {"Region", out->region, sizeof(out->region)},
	        {"ServerTime", server_time, sizeof(server_time)},
	        {0},
	};

	if (xml_read_fields(body, length, "Error", fields) &&
	    xml_read_fields(body, length, "ErrorResponse", fields)) {
		*out = (struct reply_error){0};
		return false;
	}
	if (!is_region_name(out->region))
		out->region[0] = '\0';
	out->server_time = reply_time(server_time);
	return true;
}

struct page_reader {
	struct reply_page *page;
	struct reply_entry entry;
	bool has_key, has_size;
	bool encoded, truncated, complete;
};

static int take_key(struct page_reader *reader, const char *text)
{
	reader->entry.key_at = reader->page->keys.length;
	reader->has_key = true;
	buffer_add(&reader->page->keys, text, strlen(text) + 1);
	return 0;
}

static int take_entry(struct page_reader *reader, bool is_prefix)
{
	if (!reader->has_key || reply_page_count(reader->page) >= PAGE_ENTRIES_MAX ||
	    (!is_prefix && !reader->has_size))
		return -EBADMSG;
	reader->entry.is_prefix = is_prefix;
	buffer_add(&reader->page->entries, &reader->entry, sizeof(reader->entry));
	reader->entry = (struct reply_entry){0};
	reader->has_key = reader->has_size = false;
	return 0;
}

static int read_page_element(void *context, const char *path, const char *text)
{
	struct page_reader *reader = context;

	path += strlen("ListBucketResult");
	if (strcmp(path, "/Contents/Key") == 0 || strcmp(path, "/CommonPrefixes/Prefix") == 0)
		return take_key(reader, text);
	if (strcmp(path, "/Contents") == 0 || strcmp(path, "/CommonPrefixes") == 0)
		return take_entry(reader, strcmp(path, "/Contents") != 0);
	/* Gateways to filesystems list their directories with an empty ETag. */
	if (strcmp(path, "/Contents/ETag") == 0 && strspn(text, "\"") != strlen(text))
		return reply_etag(text, reader->entry.object.etag);
	if (strcmp(path, "/Contents/Size") == 0) {
		reader->has_size = is_number(text, 10, &reader->entry.object.size);
	} else if (strcmp(path, "/Contents/LastModified") == 0) {
		reader->entry.object.mtime = reply_time(text);
	} else if (strcmp(path, "/EncodingType") == 0) {
		reader->encoded = strcasecmp(text, "url") == 0;
	} else if (strcmp(path, "/IsTruncated") == 0) {
		reader->truncated = strcasecmp(text, "true") == 0;
		reader->complete = strcasecmp(text, "false") == 0;
	} else if (strcmp(path, "/NextContinuationToken") == 0 && *text) {
		free(reader->page->token);
		reader->page->token = strdup(text);
		return reader->page->token ? 0 : -ENOMEM;
	}
	return 0;
}

/* Percent-decodes a key in place. A key with a NUL in it cannot be a path, and becomes empty. */
static void decode_key(char *key)
{
	char *to = key;

	for (const char *from = key; *from; from++) {
		char byte = *from;

		if (byte == '+') {
			byte = ' ';
		} else if (byte == '%' && isxdigit((unsigned char)from[1]) &&
		           isxdigit((unsigned char)from[2])) {
			byte = (char)strtoul((char[]){from[1], from[2], '\0'}, NULL, 16);
			from += 2;
		}
		if (!byte) {
			to = key;
			break;
		}
		*to++ = byte;
	}
	*to = '\0';
}

int reply_page(const char *body, size_t length, struct reply_page *out)
{
	struct page_reader reader = {.page = out};

	*out = (struct reply_page){0};
	int err = xml_read(body, length, "ListBucketResult", read_page_element, &reader);

	if (err)
		return err;
	if (out->keys.failed || out->entries.failed)
		return -ENOMEM;
	/* A listing cut short would look like deletions, so its end has to be explicit. */
	if (!reader.complete && !(reader.truncated && out->token))
		return -EBADMSG;
	if (reader.complete) {
		free(out->token);
		out->token = NULL;
	}
	for (size_t i = 0; reader.encoded && i < reply_page_count(out); i++)
		decode_key(out->keys.data + reply_page_entry(out, i)->key_at);
	return 0;
}

size_t reply_page_count(const struct reply_page *page)
{
	return page->entries.length / sizeof(struct reply_entry);
}

struct reply_entry *reply_page_entry(const struct reply_page *page, size_t index)
{
	return (struct reply_entry *)(void *)page->entries.data + index;
}

const char *reply_page_key(const struct reply_page *page, size_t index)
{
	return page->keys.data + reply_page_entry(page, index)->key_at;
}

void reply_page_free(struct reply_page *page)
{
	buffer_free(&page->keys);
	buffer_free(&page->entries);
	free(page->token);
	page->token = NULL;
}

struct deletion_reader {
	void (*report)(void *context, const char *key, const char *code);
	void *context;
	char key[REMOTE_KEY_MAX + 2], code[S3_CODE_SIZE];
};

static int read_deletion_element(void *context, const char *path, const char *text)
{
	struct deletion_reader *reader = context;

	if (strcmp(path, "DeleteResult/Error/Key") == 0) {
		text_copy(reader->key, sizeof(reader->key), text);
	} else if (strcmp(path, "DeleteResult/Error/Code") == 0) {
		text_copy(reader->code, sizeof(reader->code), text);
	} else if (strcmp(path, "DeleteResult/Error") == 0) {
		reader->report(reader->context, reader->key, reader->code);
		reader->key[0] = reader->code[0] = '\0';
	}
	return 0;
}

int reply_undeleted(const char *body, size_t length,
                    void (*report)(void *context, const char *key, const char *code), void *context)
{
	struct deletion_reader reader = {.report = report, .context = context};

	return xml_read(body, length, "DeleteResult", read_deletion_element, &reader);
}
