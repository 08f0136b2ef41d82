/* Opening a cluster, who this member is, and the names of its keys. */
#include "backends/cluster/private.h"

#include "util/hex.h"
#include "util/text.h"

#include <assert.h>
#include <inttypes.h>
#include <openssl/sha.h>
#include <stdlib.h>

int cluster_open(const struct cluster_config *config, struct cluster **out, struct problem *problem)
{
	struct cluster *cluster = calloc(1, sizeof(*cluster));

	if (!cluster)
		return problem_set(problem, -ENOMEM, "out of memory");

	int err = router_open(config, &cluster->router, problem);

	if (err) {
		free(cluster);
		return err;
	}
	cluster->timeout = config->timeout ? config->timeout : CLUSTER_TIMEOUT;
	text_copy(cluster->name, sizeof(cluster->name), config->name ? config->name : "");
	pthread_mutex_init(&cluster->describers_lock, NULL);
	err = heartbeat_start(cluster);
	if (err) {
		router_close(cluster->router);
		free(cluster);
		return problem_set(problem, err, "cannot start a thread: %s", strerror(-err));
	}
	*out = cluster;
	return 0;
}

int cluster_probe(struct cluster *cluster, const struct cancel *cancel, struct problem *problem)
{
	const struct login *login = router_login(cluster->router);
	struct connection *connection;
	struct problem why;
	int err = valkey_connect(login, &login->url.endpoint, cancel, &connection, &why);

	if (err)
		return problem_set(problem, err, "--cluster %s: %s", login->url.shown, why.text);
	router_note_connection(cluster->router, connection);
	valkey_disconnect(connection);
	return 0;
}

void cluster_close(struct cluster *cluster)
{
	if (!cluster)
		return;
	heartbeat_stop(cluster);
	router_close(cluster->router);
	pthread_mutex_destroy(&cluster->describers_lock);
	free(cluster);
}

/* If OpenSSL fails, the digest is zero. That makes a wrong hint, which does no harm (CL1). */
static void digest(const void *data, size_t length, unsigned char out[DIGEST_BYTES])
{
	unsigned char whole[SHA256_DIGEST_LENGTH] = {0};

	SHA256(data, length, whole);
	memcpy(out, whole, DIGEST_BYTES);
}

void cluster_join(struct cluster *cluster, const char *scope, uint64_t id)
{
	struct identity identity = {.id = id};

	assert(id);
	digest(scope, strlen(scope), identity.scope);
	pthread_mutex_lock(&cluster->thread.lock);
	if (memcmp(cluster->identity.scope, identity.scope, DIGEST_BYTES) != 0)
		cluster->secret_count = 0;
	if (memcmp(&cluster->identity, &identity, sizeof(identity)) != 0) {
		cluster->identity = identity;
		cluster->identity_is_new = true;
		pthread_cond_broadcast(&cluster->thread.changed);
	}
	pthread_mutex_unlock(&cluster->thread.lock);
}

int cluster_identity(struct cluster *cluster, struct identity *out)
{
	pthread_mutex_lock(&cluster->thread.lock);
	*out = cluster->identity;
	pthread_mutex_unlock(&cluster->thread.lock);
	return out->id ? 0 : -EAGAIN;
}

uint64_t cluster_self(struct cluster *cluster)
{
	struct identity identity;

	return cluster_identity(cluster, &identity) ? 0 : identity.id;
}

uint64_t cluster_generation(struct cluster *cluster)
{
	pthread_mutex_lock(&cluster->thread.lock);
	uint64_t generation = cluster->generation;

	pthread_mutex_unlock(&cluster->thread.lock);
	return generation;
}

bool cluster_is_up(struct cluster *cluster)
{
	return cluster_generation(cluster) && router_is_up(cluster->router);
}

size_t cluster_secrets(struct cluster *cluster, unsigned char out[2][CLUSTER_SECRET_SIZE])
{
	pthread_mutex_lock(&cluster->thread.lock);
	size_t count = cluster->secret_count;

	memcpy(out, cluster->secrets, sizeof(cluster->secrets));
	pthread_mutex_unlock(&cluster->thread.lock);
	return count;
}

void cluster_set_describer(struct cluster *cluster, enum cluster_part part,
                           cluster_describe_fn *describe, void *context)
{
	pthread_mutex_lock(&cluster->describers_lock);
	cluster->describers[part] = (struct describer){describe, context};
	pthread_mutex_unlock(&cluster->describers_lock);
}

bool cluster_local_address(struct cluster *cluster, union address *out)
{
	return router_local_address(cluster->router, out);
}

const char *cluster_url(const struct cluster *cluster)
{
	return router_login(cluster->router)->url.shown;
}

void cluster_stats(struct cluster *cluster, struct cluster_stats *out)
{
	router_stats(cluster->router, out);
	pthread_mutex_lock(&cluster->thread.lock);
	if (!out->problem.text[0])
		out->problem = cluster->refusal;
	pthread_mutex_unlock(&cluster->thread.lock);
}

struct route background_route(const struct cluster *cluster, const struct cancel *cancel)
{
	return (struct route){.patience = clock_later(cluster->timeout, BACKGROUND_PATIENCE),
	                      .cancel = cancel};
}

struct name name_of_key(const struct identity *identity, char kind, const char *key)
{
	unsigned char whole[DIGEST_BYTES + CLUSTER_KEY_MAX + 1], sum[DIGEST_BYTES];
	size_t length = strlen(key);
	char hex[HEX_SIZE(DIGEST_BYTES)];
	struct name name;

	assert(length <= CLUSTER_KEY_MAX);
	memcpy(mempcpy(whole, identity->scope, DIGEST_BYTES), key, length + 1);
	digest(whole, DIGEST_BYTES + length, sum);
	text_format(name.text, sizeof(name.text), "tierfs:%c:%s", kind,
	            hex_encode(hex, sum, sizeof(sum)));
	return name;
}

struct name name_in_scope(const struct identity *identity, const char *what)
{
	char hex[HEX_SIZE(DIGEST_BYTES)];
	struct name name;

	text_format(name.text, sizeof(name.text), "tierfs:{%s}:%s",
	            hex_encode(hex, identity->scope, DIGEST_BYTES), what);
	return name;
}

struct name name_of_member(const struct identity *identity, uint64_t id)
{
	char what[24];

	text_format(what, sizeof(what), "m:%016" PRIx64, id);
	return name_in_scope(identity, what);
}

struct digits milliseconds(int64_t duration)
{
	struct digits digits;

	text_format(digits.text, sizeof(digits.text), "%" PRId64,
	            clock_later(duration / MILLISECOND, 1));
	return digits;
}
