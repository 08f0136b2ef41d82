/* Real Valkey servers on loopback, which keep nothing on disk. Each belongs to one test. */
#pragma once

#include "tests/support/process.h"

struct test_valkey {
	int port;
	const char *url, *folder;
	const char *const *options;
	struct process *server; /* for SIGSTOP and SIGCONT */
};

/* The options may be NULL, or like WORDS("--requirepass", "x"). Skips the test without Valkey. */
struct test_valkey *test_valkey_start(const char *const *options);
/* kill -9. */
void test_valkey_kill(struct test_valkey *valkey);
/* After a kill, it comes back empty on the same port. */
void test_valkey_restart(struct test_valkey *valkey);
/* Sends inline commands, such as "FLUSHALL", and returns the replies as they came. */
const char *test_valkey_ask(const struct test_valkey *valkey, const char *commands);
