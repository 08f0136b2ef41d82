/* The modes, owners and mtimes that objects carry, to and from text. */
#include "backends/remote/remote.h"
#include "util/clock.h"
#include "util/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define DIGITS "0123456789"
/* What s3fs writes for every symlink. In octal it would be a directory of mode 1471. */
#define S3FS_SYMLINK "41471"

void remote_attribute_format(const struct remote_attributes *attributes, unsigned field,
                             char out[REMOTE_ATTRIBUTE_SIZE])
{
	int64_t time = attributes->mtime;

	/* s3fs takes a fraction for a count of nanoseconds, so it has all nine digits. */
	if (field == REMOTE_MTIME)
		text_format(out, REMOTE_ATTRIBUTE_SIZE, "%s%lld.%09lld", time < 0 ? "-" : "",
		            llabs(time / SECOND), llabs(time % SECOND));
	else
		text_format(out, REMOTE_ATTRIBUTE_SIZE, "%" PRIu32,
		            field == REMOTE_MODE  ? attributes->mode
		            : field == REMOTE_UID ? attributes->uid
		                                  : attributes->gid);
}

static bool parse_number(const char *text, int base, uint32_t max, uint32_t *out)
{
	char *end;
	unsigned long long number = strtoull(text, &end, base);

	if (!strspn(text, DIGITS) || *end || number > max)
		return false;
	*out = (uint32_t)number;
	return true;
}

/*
 * s3fs writes decimal, and rclone octal, which has six digits for a file and five for a directory.
 * The only decimal modes that look like the latter are those of symlinks.
 */
static int base_of_mode(const char *text)
{
	size_t length = strlen(text);

	if (text[0] == '0' || length > 5)
		return 8;
	return length == 5 && text[0] == '4' && strcmp(text, S3FS_SYMLINK) != 0 ? 8 : 10;
}

static bool parse_time(const char *text, int64_t *out)
{
	bool negative = text[0] == '-';
	const char *at = text + negative;
	unsigned long long seconds = strtoull(at, NULL, 10);

	if (!strspn(at, DIGITS) || seconds >= INT64_MAX / SECOND)
		return false;
	int64_t time = (int64_t)seconds * SECOND;

	at += strspn(at, DIGITS);
	if (*at == '.')
		for (int64_t unit = SECOND / 10; strspn(++at, DIGITS); unit /= 10)
			time += unit * (*at - '0');
	if (!*at)
		*out = negative ? -time : time;
	return !*at;
}

void remote_attribute_parse(struct remote_attributes *attributes, unsigned field, const char *text)
{
	bool valid = true;

	if (field == REMOTE_MTIME)
		valid = parse_time(text, &attributes->mtime);
	else if (field != REMOTE_MODE)
		valid = parse_number(text, 10, UINT32_MAX - 1, /* the last one is chown's -1 */
		                     field == REMOTE_UID ? &attributes->uid : &attributes->gid);
	else if (!parse_number(text, base_of_mode(text), S_IFMT | ALLPERMS, &attributes->mode))
		attributes->mode = S_IRWXU;
	attributes->given |= valid ? field : 0;
}

void remote_attributes_format(const struct remote_attributes *attributes,
                              char out[4 * REMOTE_ATTRIBUTE_SIZE])
{
	char texts[4][REMOTE_ATTRIBUTE_SIZE] = {"-", "-", "-", "-"};

	for (unsigned i = 0; i < COUNT_OF(texts); i++)
		if (attributes->given & 1U << i)
			remote_attribute_format(attributes, 1U << i, texts[i]);
	text_format(out, sizeof(texts), "%s %s %s %s", texts[0], texts[1], texts[2], texts[3]);
}

void remote_attributes_parse(struct remote_attributes *attributes, const char *text)
{
	char copy[4 * REMOTE_ATTRIBUTE_SIZE], *rest = copy;
	const char *word;

	*attributes = (struct remote_attributes){0};
	text_copy(copy, sizeof(copy), text);
	for (unsigned field = 1; field & REMOTE_ALL_ATTRIBUTES && (word = strsep(&rest, " "));
	     field *= 2)
		if (strcmp(word, "-") != 0)
			remote_attribute_parse(attributes, field, word);
}

void remote_attributes_take(struct remote_attributes *to, const struct remote_attributes *from,
                            unsigned fields)
{
	fields &= from->given;
	to->given |= fields;
	to->mode = fields & REMOTE_MODE ? from->mode : to->mode;
	to->uid = fields & REMOTE_UID ? from->uid : to->uid;
	to->gid = fields & REMOTE_GID ? from->gid : to->gid;
	to->mtime = fields & REMOTE_MTIME ? from->mtime : to->mtime;
}

unsigned remote_attributes_differ(const struct remote_attributes *stated,
                                  const struct remote_attributes *known)
{
	unsigned unequal = (stated->mode != known->mode ? REMOTE_MODE : 0) |
	                   (stated->uid != known->uid ? REMOTE_UID : 0) |
	                   (stated->gid != known->gid ? REMOTE_GID : 0) |
	                   (stated->mtime != known->mtime ? REMOTE_MTIME : 0);

	return stated->given & (unequal | ~known->given);
}
