/* Assertions, waits and skips. */
#pragma once

#include "util/base.h"
#include "util/clock.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

/* How long to wait for something that should happen soon, on a busy machine under a sanitizer. */
#define WAIT_MAX (30 * SECOND)

/* Unlike Criterion's own, these assertions show the logs of the test's daemons when they fail. */
#define assert_that(condition, ...) \
	((condition) ? (void)0      \
	             : check_failed(__FILE__, __LINE__, #condition, strf(" " __VA_ARGS__)))
/* For calls that return 0 or -errno. */
#define assert_ok(call) check_result((call), 0, #call, __FILE__, __LINE__)
#define assert_error(call, error) check_result((call), -(error), #call, __FILE__, __LINE__)
/* For system calls, which return -1 and set errno. assert_sys() yields the call's result. */
#define assert_sys(call) check_system((call), 0, #call, __FILE__, __LINE__)
#define assert_errno(call, error) check_system((call), (error), #call, __FILE__, __LINE__)
/* These two show both sides when they fail. */
#define assert_equal(actual, expected) \
	check_equal((int64_t)(actual), (int64_t)(expected), #actual, __FILE__, __LINE__)
#define assert_text(actual, expected) check_text(actual, expected, false, __FILE__, __LINE__)
#define assert_contains(text, part) check_text(text, part, true, __FILE__, __LINE__)

/* Polls until the condition holds, and fails the test if it does not in time. */
#define wait_within(limit, condition)                                    \
	for (struct waiter waiter_ = waiter_begin(limit); !(condition);) \
	waiter_pause(&waiter_, #condition, __FILE__, __LINE__)
#define wait_until(condition) wait_within(WAIT_MAX, condition)

/* A formatted string that lasts as long as the test. Any thread. */
const char *strf(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));
/* Zeroed memory that lasts as long as the test. Any thread. */
void *test_alloc(size_t size) __attribute__((returns_nonnull));

_Noreturn void test_fail(const char *format, ...) PRINTF_LIKE(1);
/* Skips the test for want of something on this machine. With CI=true it fails instead. */
_Noreturn void test_skip(const char *format, ...) PRINTF_LIKE(1);
/* The end of this file is shown if the test fails. */
void show_on_failure(const char *path);
void require_root(void);
/* TIERFS_SOAK=1: randomised tests run long. */
bool soaking(void);
/* TIERFS_SEED, or else a fresh seed. Either is shown if the test fails. */
uint64_t test_seed(void);
/* Call from a constructor: the program then runs several tests a core, unless told not to. */
void tests_mostly_wait(void);
/* For time that has to pass, as when something must not happen. Otherwise wait on a condition. */
void let_pass(int64_t duration);
/* How many threads of the test are blocked only until a real server or drive has done its work. */
extern _Atomic unsigned threads_awaiting_io;

/* The machinery of the macros above. */

struct waiter {
	int64_t began, limit, pause;
};

struct waiter waiter_begin(int64_t limit);
void waiter_pause(struct waiter *waiter, const char *what, const char *file, int line);
_Noreturn void check_failed(const char *file, int line, const char *what, const char *why);
void check_result(int64_t result, int expected, const char *what, const char *file, int line);
int check_system(int64_t result, int error, const char *what, const char *file, int line);
void check_equal(int64_t actual, int64_t expected, const char *what, const char *file, int line);
void check_text(const char *actual, const char *expected, bool part, const char *file, int line);
