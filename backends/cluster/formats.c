#include "backends/cluster/formats.h"

#include "util/message.h"
#include "util/text.h"

#include <assert.h>
#include <curl/curl.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DEFAULT_PORT 6379
#define MAX_DATABASE 65535
#define MAX_ELEMENTS (2 * SLOT_COUNT)
#define MAX_DEPTH 6 /* the stream's entries come in 5 levels of arrays */
#define MAX_MEMBER_RECORD (8 * KIB)
#define DIGITS "0123456789"
#define ALPHANUMERIC DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* Reads decimal digits, and moves *text past them. */
static bool take_number(const char **text, uint64_t max, uint64_t *out)
{
	size_t digits = strspn(*text, DIGITS);

	*out = digits ? strtoull(*text, NULL, 10) : 0;
	*text += digits;
	return digits && *out <= max;
}

static bool take_host(const char *text, size_t length, struct endpoint *out)
{
	return text_copy_part(out->host, sizeof(out->host), text, length) &&
	       strspn(out->host, ALPHANUMERIC ".-_:") == length;
}

static bool take_port(const char **text, struct endpoint *out)
{
	uint64_t port;
	bool valid = take_number(text, UINT16_MAX, &port) && port;

	out->port = (uint16_t)port;
	return valid;
}

static bool take_credential(const char *text, size_t length, char out[CREDENTIAL_SIZE])
{
	int size = 0;

	if (!length || length >= 3 * (size_t)CREDENTIAL_SIZE)
		return !length;

	char *decoded = curl_easy_unescape(NULL, text, (int)length, &size);
	bool valid = decoded && strlen(decoded) == (size_t)size &&
	             text_copy(out, CREDENTIAL_SIZE, decoded);

	curl_free(decoded);
	return valid;
}

/* Without a colon it is a password, as for valkey-cli. */
static bool take_credentials(const char *text, const char *end, struct valkey_url *out)
{
	const char *colon = memchr(text, ':', (size_t)(end - text));
	const char *password = colon ? colon + 1 : text;

	return take_credential(text, colon ? (size_t)(colon - text) : 0, out->user) &&
	       take_credential(password, (size_t)(end - password), out->password);
}

static int refuse_url(struct problem *problem, const char *why)
{
	return problem_set(problem, -EINVAL,
	                   "--cluster: %s; write it like valkey://host:6379, or "
	                   "rediss://user:password@host:6379/0 for TLS",
	                   why);
}

int valkey_url_parse(const char *text, struct valkey_url *out, struct problem *problem)
{
	static const char *const schemes[] = {"redis://", "rediss://", "valkey://", "valkeys://"};
	const char *scheme = NULL;
	uint64_t database = 0;

	*out = (struct valkey_url){.endpoint.port = DEFAULT_PORT};
	for (size_t i = 0; i < COUNT_OF(schemes); i++)
		if (strncasecmp(text, schemes[i], strlen(schemes[i])) == 0)
			scheme = schemes[i];
	if (!scheme)
		return refuse_url(problem,
		                  "the URL starts with none of redis://, rediss:// and valkey://");
	out->tls = text_equal(scheme, "rediss://") || text_equal(scheme, "valkeys://");
	text += strlen(scheme);

	const char *at = strrchr(text, '@');

	if (at && !take_credentials(text, at, out))
		return refuse_url(problem, "the user or the password is too long, or has a NUL");
	text = at ? at + 1 : text;

	bool bracketed = text[0] == '[';
	size_t length = bracketed ? strcspn(++text, "]") : strcspn(text, ":/");

	if (!length || !take_host(text, length, &out->endpoint) || (bracketed && !text[length]))
		return refuse_url(problem, "the URL does not name one host");
	text += length + bracketed;
	if (*text == ':' && (text++, !take_port(&text, &out->endpoint)))
		return refuse_url(problem, "the port is not a number from 1 to 65535");
	if (*text == '/' && *++text && !take_number(&text, MAX_DATABASE, &database))
		return refuse_url(problem, "the URL's path is not the number of a database");
	if (*text)
		return refuse_url(problem, "the URL goes on after its port or its database");
	out->database = (unsigned)database;
	text_format(out->shown, sizeof(out->shown), "%s%s%s%.0u", scheme,
	            endpoint_text(&out->endpoint).text, database ? "/" : "", out->database);
	return 0;
}

struct endpoint_text endpoint_text(const struct endpoint *endpoint)
{
	struct endpoint_text out;

	text_format(out.text, sizeof(out.text), strchr(endpoint->host, ':') ? "[%s]:%u" : "%s:%u",
	            endpoint->host, endpoint->port);
	return out;
}

#if HIREDIS_MAJOR >= 1
typedef size_t element_count;
#else
typedef int element_count;
#endif

static redisReplyObjectFunctions unlimited, limited;

/* hiredis allocates whatever an array's header asks for, and frees nested ones by recursion. */
static void *create_limited_array(const redisReadTask *task, element_count elements)
{
	int depth = 1;

	for (const redisReadTask *outer = task->parent; outer; outer = outer->parent)
		depth++;
	return elements <= MAX_ELEMENTS && depth <= MAX_DEPTH
	               ? unlimited.createArray(task, elements)
	               : NULL;
}

static void limit_arrays(redisReader *reader)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

	pthread_mutex_lock(&lock);
	if (!limited.createArray) {
		limited = unlimited = *reader->fn;
		limited.createArray = create_limited_array;
	}
	pthread_mutex_unlock(&lock);
	reader->fn = &limited;
}

redisReader *reply_reader_create(void)
{
	redisReader *reader = redisReaderCreate();

	if (reader)
		limit_arrays(reader);
	return reader;
}

bool reply_is(const redisReply *reply, int type)
{
	return reply && reply->type == type;
}

bool reply_is_error(const redisReply *reply, const char *start)
{
	return reply_is(reply, REDIS_REPLY_ERROR) && text_starts_with(reply->str, start);
}

const redisReply *reply_element(const redisReply *reply, size_t index, int type)
{
	bool has = reply_is(reply, REDIS_REPLY_ARRAY) && index < reply->elements;

	return has && reply_is(reply->element[index], type) ? reply->element[index] : NULL;
}

/* The CRC-16 of the key, or of the part in its first braces, as Valkey's specification has it. */
unsigned key_slot(const char *key)
{
	const char *open = strchr(key, '{'), *close = open ? strchr(open, '}') : NULL;
	bool tagged = close && close > open + 1;
	const char *end = tagged ? close : key + strlen(key);
	unsigned crc = 0;

	for (const char *at = tagged ? open + 1 : key; at < end; at++) {
		crc ^= (unsigned)(unsigned char)*at << 8;
		for (int bit = 0; bit < 8; bit++)
			crc = (crc << 1 ^ (crc & 0x8000 ? 0x1021 : 0)) & 0xffff;
	}
	return crc % SLOT_COUNT;
}

static bool take_integer(const redisReply *array, size_t index, long long max, unsigned *out)
{
	const redisReply *number = reply_element(array, index, REDIS_REPLY_INTEGER);

	*out = number ? (unsigned)number->integer : 0;
	return number && number->integer >= 0 && number->integer <= max;
}

bool slot_range_parse(const redisReply *element, struct slot_range *out)
{
	const redisReply *primary = reply_element(element, 2, REDIS_REPLY_ARRAY);
	const redisReply *host = reply_element(primary, 0, REDIS_REPLY_STRING);
	unsigned port;

	*out = (struct slot_range){0};
	if (!take_integer(element, 1, SLOT_COUNT - 1, &out->last) ||
	    !take_integer(element, 0, out->last, &out->first) ||
	    !take_integer(primary, 1, UINT16_MAX, &port) || !port)
		return false;
	out->endpoint.port = (uint16_t)port;
	return !host || take_host(host->str, host->len, &out->endpoint);
}

bool redirect_parse(const redisReply *reply, struct slot_range *out)
{
	if (!reply_is_error(reply, "MOVED ") && !reply_is_error(reply, "ASK "))
		return false;

	const char *text = strchr(reply->str, ' ') + 1, *port = strrchr(text, ':');
	uint64_t slot;

	if (!port || !take_number(&text, SLOT_COUNT - 1, &slot) || *text++ != ' ' ||
	    !take_host(text, (size_t)(port++ - text), &out->endpoint))
		return false;
	out->first = out->last = (unsigned)slot;
	return take_port(&port, &out->endpoint) && !*port;
}

void member_number_put(char out[MEMBER_BYTES], uint64_t id)
{
	id = htole64(id);
	memcpy(out, &id, MEMBER_BYTES);
}

static uint64_t member_number_get(const char *bytes)
{
	uint64_t id;

	memcpy(&id, bytes, MEMBER_BYTES);
	return le64toh(id);
}

uint64_t member_number_parse(const redisReply *reply)
{
	bool valid = reply_is(reply, REDIS_REPLY_STRING) && reply->len == MEMBER_BYTES;

	return valid ? member_number_get(reply->str) : 0;
}

size_t holder_format(char out[HOLDER_MAX], uint64_t member, const void *record, size_t length)
{
	assert(length <= CLUSTER_RECORD_MAX);
	member_number_put(out, member);
	out[MEMBER_BYTES] = (char)length;
	if (length)
		memcpy(out + MEMBER_BYTES + 1, record, length);
	return MEMBER_BYTES + 1 + length;
}

size_t holders_parse(const char *value, size_t length, struct cluster_holder out[CLUSTER_HOLDERS])
{
	size_t count = 0;

	for (size_t at = 0; count < CLUSTER_HOLDERS && at + MEMBER_BYTES < length; count++) {
		struct cluster_holder *holder = &out[count];

		holder->member = member_number_get(value + at);
		holder->length = (unsigned char)value[at + MEMBER_BYTES];
		at += MEMBER_BYTES + 1;
		if (!holder->member || holder->length > min_u64(CLUSTER_RECORD_MAX, length - at))
			break;
		memcpy(holder->record, value + at, holder->length);
		at += holder->length;
	}
	return count;
}

char *member_format(const struct cluster_member *member)
{
	json_t *record = json_pack("{so ss ss}", "name", message_text(member->name), "address",
	                           member->address, "pin", member->pin);
	int failed = 0;

#define X(name) failed |= json_object_set_new(record, #name, message_count(member->usage.name));
	CLUSTER_USAGE(X)
#undef X
	char *text = failed ? NULL : json_dumps(record, JSON_COMPACT);

	json_decref(record);
	return text;
}

static bool is_peer_address(const char *text)
{
	union address address;

	return address_parse(text, &address) && address_is_of_a_host(&address) &&
	       address_port(&address);
}

bool member_parse(const char *text, size_t length, struct cluster_member *out)
{
	json_t *record = length <= MAX_MEMBER_RECORD ? json_loadb(text, length, 0, NULL) : NULL;
	bool valid = json_is_object(record) &&
	             text_copy(out->address, sizeof(out->address),
	                       message_get_text(record, "address")) &&
	             text_copy(out->pin, sizeof(out->pin), message_get_text(record, "pin"));

	text_copy(out->name, sizeof(out->name), message_get_text(record, "name"));
#define X(name) out->usage.name = message_get_count(record, #name);
	CLUSTER_USAGE(X)
#undef X
	json_decref(record);
	return valid && (!out->address[0] || is_peer_address(out->address)) &&
	       !out->pin[strspn(out->pin, ALPHANUMERIC "+/=")];
}

bool change_parse(const redisReply *entry, struct change *out)
{
	const redisReply *id = reply_element(entry, 0, REDIS_REPLY_STRING);
	const redisReply *fields = reply_element(entry, 1, REDIS_REPLY_ARRAY);
	const redisReply *position = reply_element(fields, 1, REDIS_REPLY_STRING);
	const redisReply *data = reply_element(fields, 5, REDIS_REPLY_STRING);
	const char *digits = position ? position->str : "";

	if (!id || !id->len || id->len >= CLUSTER_ID_SIZE || strspn(id->str, DIGITS "-") != id->len)
		return false;
	*out = (struct change){
	        .id = id->str,
	        .member = member_number_parse(reply_element(fields, 3, REDIS_REPLY_STRING)),
	        .data = data ? data->str : NULL,
	        .length = data ? data->len : 0,
	};
	if (!take_number(&digits, INT64_MAX, &out->position) || !out->member || !data ||
	    data->len > CLUSTER_CHANGE_MAX)
		*out = (struct change){.id = id->str};
	return true;
}
