#include "backends/s3/writing.h"

#include "backends/s3/xml.h"
#include "util/text.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>

#define DIGEST_STEP (32 * KIB)

static const char *const attribute_names[] = S3_META_ATTRIBUTES;

void s3_add_number(struct s3_request *request, const char *name, uint64_t number,
                   char text[S3_HEX_SIZE])
{
	text_format(text, S3_HEX_SIZE, "%016" PRIx64, number);
	if (number)
		s3_add_header(request, name, text);
}

void s3_add_tags(struct s3_request *request, const struct remote_tags *tags,
                 struct s3_tag_texts *texts)
{
	if (tags->keep)
		s3_add_header(request, S3_META_CLASS, "keep");
	s3_add_number(request, S3_META_CHECKSUM, tags->checksum, texts->checksum);
	s3_add_number(request, S3_META_WRITER, tags->writer, texts->writer);
	s3_add_number(request, S3_META_COPY_OF, tags->copy_of, texts->copy_of);
	for (unsigned i = 0; i < COUNT_OF(attribute_names); i++) {
		if (!(tags->attributes.given & 1U << i))
			continue;
		remote_attribute_format(&tags->attributes, 1U << i, texts->attributes[i]);
		s3_add_header(request, attribute_names[i], texts->attributes[i]);
	}
}

void s3_add_foreign_headers(struct s3_request *request, const struct foreign_headers *headers)
{
	for (size_t at = 0; headers && at < headers->used;) {
		const char *name = headers->texts + at, *value = name + strlen(name) + 1;

		s3_add_header(request, name, value);
		at += strlen(name) + strlen(value) + 2;
	}
}

void s3_add_storage(const struct s3 *s3, struct s3_request *request)
{
	const struct s3_settings *settings = &s3->settings;

	request->stores = true;
	if (settings->sse[0])
		s3_add_header(request, "x-amz-server-side-encryption", settings->sse);
	if (settings->sse_kms_key[0])
		s3_add_header(request, "x-amz-server-side-encryption-aws-kms-key-id",
		              settings->sse_kms_key);
	/* Colder classes bill a least size and age, and the feed's objects are small and brief. */
	if (settings->storage_class[0] && !text_starts_with(request->key, ".tierfs/"))
		s3_add_header(request, "x-amz-storage-class", settings->storage_class);
}

static const EVP_MD *md5_method;

/*
 * A machine in FIPS mode withholds MD5, which here only detects damage. A library context of its
 * own is free of the machine's configuration.
 */
static void find_md5(void)
{
#if OPENSSL_VERSION_MAJOR >= 3
	static OSSL_LIB_CTX *context;

	md5_method = EVP_MD_fetch(NULL, "MD5", "-fips");
	if (!md5_method && (context = OSSL_LIB_CTX_new()))
		md5_method = EVP_MD_fetch(context, "MD5", NULL);
#endif
	if (!md5_method)
		md5_method = EVP_md5();
}

int s3_body_md5(const struct http_body *body, const struct cancel *cancel, char out[S3_MD5_SIZE])
{
	unsigned char piece[DIGEST_STEP], digest[EVP_MAX_MD_SIZE];
	EVP_MD_CTX *md5 = EVP_MD_CTX_new();
	unsigned length = 0;
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_md5);
	int err = md5 && EVP_DigestInit_ex(md5, md5_method, NULL) ? 0 : -ENOMEM;

	for (uint64_t at = 0; !err && at < body->size;) {
		ssize_t got = body->read(body->context, at, piece,
		                         min_u64(sizeof(piece), body->size - at));

		if (got < 0 || !EVP_DigestUpdate(md5, piece, (size_t)got)) {
			err = got < 0 ? (int)got : -ENOMEM;
			break;
		}
		at += (uint64_t)got;
		if (at % REMOTE_CHUNK == 0)
			err = cancel_check(cancel);
	}
	if (!err && !EVP_DigestFinal_ex(md5, digest, &length))
		err = -ENOMEM;
	if (!err)
		EVP_EncodeBlock((unsigned char *)out, digest, (int)length);
	EVP_MD_CTX_free(md5);
	return err;
}

int s3_read_result(const struct http_transfer *reply, const char *root, struct remote_object *out)
{
	char etag[REMOTE_ETAG_SIZE + 2], modified[64];
	const struct xml_field fields[] = {
	        {"ETag", etag, sizeof(etag)}, {"LastModified", modified, sizeof(modified)}, {0}};
	int err = xml_read_fields(reply->content.data, reply->content.length, root, fields);

	if (err)
		return err;
	out->mtime = reply_time(modified);
	if (!out->mtime)
		out->mtime = reply->head.date ? reply->head.date : meter_clock(reply->meter);
	return reply_etag(etag, out->etag);
}
