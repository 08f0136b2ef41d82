#include "tests/backends/fleet_rig.h"

#include <poll.h>
#include <unistd.h>

struct cluster *open_cluster(struct cluster_config config)
{
	struct problem problem;
	struct cluster *cluster;

	config.timeout = config.timeout ? config.timeout : WAIT_MAX;
	assert_that(!cluster_open(&config, &cluster, &problem), "%s", problem.text);
	return cluster;
}

struct cluster *join_cluster(struct cluster_config config, const char *scope, uint64_t id)
{
	struct cluster *cluster = open_cluster(config);

	cluster_join(cluster, scope, id);
	wait_until(cluster_is_up(cluster));
	return cluster;
}

const char *make_certificate(const char *name)
{
	const char *path = scratch_path(name), *key = strf("%s.key", path);
	const char *certificate = strf("%s.crt", path);

	if (!find_program("openssl"))
		test_skip("openssl is needed");
	succeeds(run_program("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
	                     "ec_paramgen_curve:prime256v1", "-nodes", "-subj",
	                     strf("/CN=%s", name), "-addext", "subjectAltName=IP:127.0.0.1",
	                     "-keyout", key, "-out", certificate));
	write_text(strf("%s.pem", path), strf("%s%s", read_text(certificate), read_text(key)));
	return path;
}

static union address loopback(int port)
{
	union address address;

	assert_that(address_parse(strf("127.0.0.1:%d", port), &address));
	return address;
}

int connect_to(int port)
{
	const union address address = loopback(port);
	const struct timeval limit = {.tv_sec = WAIT_MAX / SECOND};
	int fd = assert_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));

	assert_sys(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)));
	assert_sys(connect(fd, &address.any, sizeof(address.v4)));
	return fd;
}

static void *answer_once(void *context)
{
	const struct impostor *impostor = context;
	char request[4096];

	if (poll(&(struct pollfd){impostor->listener, POLLIN, 0}, 1, WAIT_MAX / MILLISECOND) != 1)
		return NULL;

	int fd = accept4(impostor->listener, NULL, NULL, SOCK_CLOEXEC);

	if (read(fd, request, sizeof(request)) > 0 &&
	    send(fd, impostor->answer, strlen(impostor->answer), MSG_NOSIGNAL) > 0)
		shutdown(fd, SHUT_WR);
	close(fd);
	return NULL;
}

struct impostor *impostor_start(const char *answer)
{
	struct impostor *impostor = test_alloc(sizeof(*impostor));
	union address address = loopback(0);

	impostor->answer = answer;
	impostor->listener = address_listen(&address, -1);
	assert_ok(address_of_socket(impostor->listener, &address));
	impostor->address = address_text(&address, test_alloc(ADDRESS_TEXT_SIZE));
	assert_ok(pthread_create(&impostor->thread, NULL, answer_once, impostor));
	return impostor;
}

void impostor_finish(struct impostor *impostor)
{
	pthread_join(impostor->thread, NULL);
	close(impostor->listener);
}
