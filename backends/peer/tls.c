/*
 * The certificate of --peer-tls. A member publishes the digest of its public key through the
 * cluster, and clients accept that key alone, so it needs no authority and no particular name.
 */
#include "backends/peer/private.h"

#include "util/io.h"

#include <fcntl.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FILE (64 * KIB)

static bool make_pin(X509 *certificate, char out[CLUSTER_PIN_SIZE])
{
	unsigned char digest[SHA256_DIGEST_LENGTH], *encoded = NULL;
	int length = i2d_X509_PUBKEY(X509_get_X509_PUBKEY(certificate), &encoded);
	bool made = length > 0 && SHA256(encoded, (size_t)length, digest) &&
	            EVP_EncodeBlock((unsigned char *)out, digest, sizeof(digest)) > 0;

	OPENSSL_free(encoded);
	return made;
}

/* Returns what is wrong with the text, or NULL. */
static const char *examine(const char *text, char pin[CLUSTER_PIN_SIZE])
{
	char no_passphrase[] = "";
	BIO *first = BIO_new_mem_buf(text, -1), *second = BIO_new_mem_buf(text, -1);
	X509 *certificate = first ? PEM_read_bio_X509(first, NULL, NULL, no_passphrase) : NULL;
	EVP_PKEY *key = second ? PEM_read_bio_PrivateKey(second, NULL, NULL, no_passphrase) : NULL;
	const char *fault = NULL;

	if (!certificate || !make_pin(certificate, pin))
		fault = "it has no certificate";
	else if (!key)
		fault = "it has no private key without a passphrase";
	else if (X509_check_private_key(certificate, key) != 1)
		fault = "its key is not that of its first certificate";
	EVP_PKEY_free(key);
	X509_free(certificate);
	BIO_free(first);
	BIO_free(second);
	return fault;
}

int peer_tls_load(struct peers *peers, const char *path, struct problem *problem)
{
	peers->certificate = malloc(MAX_FILE);

	int err = peers->certificate ? io_read_text(AT_FDCWD, path, peers->certificate, MAX_FILE)
	                             : -ENOMEM;
	const char *fault = err ? strerror(-err) : examine(peers->certificate, peers->pin);

	return fault ? problem_set(problem, -EINVAL,
	                           "--peer-tls %s: %s; give one PEM file with a certificate and "
	                           "its key",
	                           path, fault)
	             : 0;
}
