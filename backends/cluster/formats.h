/* The parsers of what comes from users and from Valkey. They trust nothing, and do no I/O. */
#pragma once

#include "backends/cluster/cluster.h"

#include <hiredis/hiredis.h>

#define SLOT_COUNT 16384
#define HOST_SIZE 256
#define CREDENTIAL_SIZE 1024

struct endpoint {
	char host[HOST_SIZE]; /* a name or an address, without brackets */
	uint16_t port;
};

struct valkey_url {
	bool tls;
	char user[CREDENTIAL_SIZE], password[CREDENTIAL_SIZE];
	struct endpoint endpoint;
	unsigned database;
	char shown[HOST_SIZE + 64]; /* all but the user and the password */
};

/* An error never quotes the URL, in which a password could be anywhere. */
MUST_CHECK int valkey_url_parse(const char *text, struct valkey_url *out, struct problem *problem);

struct endpoint_text {
	char text[HOST_SIZE + 8];
};

struct endpoint_text endpoint_text(const struct endpoint *endpoint);

/* A reader that refuses arrays that are longer or deeper than any of ours. NULL on failure. */
redisReader *reply_reader_create(void);
/* These take NULL too. */
bool reply_is(const redisReply *reply, int type);
bool reply_is_error(const redisReply *reply, const char *start);
/* Returns NULL unless the reply is an array that has this element, of this type. */
const redisReply *reply_element(const redisReply *reply, size_t index, int type);

unsigned key_slot(const char *key);

/* Which server has which slots. An empty host is that of the server that answered. */
struct slot_range {
	unsigned first, last;
	struct endpoint endpoint;
};

/* Reads an element of the reply to CLUSTER SLOTS. */
MUST_CHECK bool slot_range_parse(const redisReply *element, struct slot_range *out);
/* Reads a MOVED or an ASK. */
MUST_CHECK bool redirect_parse(const redisReply *reply, struct slot_range *out);

/* A key's value is a row of holders. Each is its number, a byte of length, and its record. */
#define MEMBER_BYTES 8
#define HOLDER_MAX (MEMBER_BYTES + 1 + CLUSTER_RECORD_MAX)

void member_number_put(char out[MEMBER_BYTES], uint64_t id);
/* Returns 0 unless the reply is such a number. */
uint64_t member_number_parse(const redisReply *reply);
/* Returns its length. */
size_t holder_format(char out[HOLDER_MAX], uint64_t member, const void *record, size_t length);
/* Stops at the first holder that is malformed, and returns how many there were before. */
size_t holders_parse(const char *value, size_t length, struct cluster_holder out[CLUSTER_HOLDERS]);

/* A member's record is a JSON object, whose readers skip unknown names. The caller frees it. */
char *member_format(const struct cluster_member *member);
/* Fills in all but the number. */
MUST_CHECK bool member_parse(const char *text, size_t length, struct cluster_member *out);

/* An entry of the stream. The pointers are into the reply. */
struct change {
	const char *id;
	uint64_t position, member; /* both 0 if the rest of the entry is malformed */
	const char *data;
	size_t length;
};

/* False if not even its id can be read. */
MUST_CHECK bool change_parse(const redisReply *entry, struct change *out);
