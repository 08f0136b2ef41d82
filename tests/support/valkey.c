#include "tests/support/valkey.h"

#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <arpa/inet.h>
#include <signal.h>
#include <unistd.h>

#define MAX_WORDS 48
#define MAX_REPLY (256 * KIB)

/* Returns false if the server has exited, as it does if someone else has taken the port. */
static bool launch(struct test_valkey *valkey)
{
	const char *words[MAX_WORDS] = {
	        "valkey-server", "--bind", "127.0.0.1", "--port",      strf("%d", valkey->port),
	        "--save",        "",       "--dir",     valkey->folder};
	size_t count = 0;

	while (words[count])
		count++;
	for (const char *const *option = valkey->options; option && *option; option++) {
		assert_that(count + 1 < MAX_WORDS);
		words[count++] = *option;
	}
	valkey->server = process_start(&(struct command){.words = words});
	wait_until(!process_running(valkey->server) ||
	           strstr(read_text(valkey->server->out_path), "Ready to accept connections"));
	return process_running(valkey->server);
}

struct test_valkey *test_valkey_start(const char *const *options)
{
	struct test_valkey *valkey = test_alloc(sizeof(*valkey));

	if (!find_program("valkey-server"))
		test_skip("valkey-server is not installed");
	valkey->options = words_kept(options);
	for (int attempt = 0;; attempt++) {
		valkey->port = free_port();
		valkey->url = strf("valkey://127.0.0.1:%d", valkey->port);
		valkey->folder = scratch_folder(strf("valkey-%d", valkey->port));
		if (launch(valkey))
			return valkey;
		assert_that(attempt < 3, "%s", read_text(valkey->server->out_path));
	}
}

void test_valkey_kill(struct test_valkey *valkey)
{
	process_signal(valkey->server, SIGKILL);
	process_wait(valkey->server);
}

void test_valkey_restart(struct test_valkey *valkey)
{
	/* A connection of some other test may have the port for a moment. */
	wait_until(launch(valkey));
}

const char *test_valkey_ask(const struct test_valkey *valkey, const char *commands)
{
	const struct sockaddr_in address = {.sin_family = AF_INET,
	                                    .sin_port = htons((uint16_t)valkey->port),
	                                    .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	const char *request = strf("%s\r\nQUIT\r\n", commands);
	char reply[MAX_REPLY];
	int fd = assert_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));

	assert_sys(connect(fd, (const struct sockaddr *)&address, sizeof(address)));
	assert_equal(send(fd, request, strlen(request), MSG_NOSIGNAL), strlen(request));
	int length = assert_sys(recv(fd, reply, sizeof(reply), MSG_WAITALL));
	int farewell = (int)strlen("+OK\r\n");

	close(fd);
	assert_that(length >= farewell && (size_t)length < sizeof(reply));
	return strf("%.*s", length - farewell, reply);
}
