#include "tests/support/check.h"

#include "tests/support/bucket.h"
#include "tests/support/scratch.h"
#include "util/text.h"

#include <criterion/options.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#define SHOWN_FILES 8
#define SHOWN_BYTES 3000

/* Chained, so that the leak checker finds every block in use. */
struct block {
	struct block *next;
	max_align_t bytes[];
};

static struct block *_Atomic blocks;
static const char *shown_files[SHOWN_FILES];
static _Atomic unsigned shown_count;

_Atomic unsigned threads_awaiting_io;

static bool is_foreign_setting(const char *name)
{
	static const char *const ours[] = {"TIERFS_BUILD", "TIERFS_SOAK", "TIERFS_SEED",
	                                   "TIERFS_TEST_", "TIERFS_PAGE_CACHE"};

	for (size_t i = 0; i < COUNT_OF(ours); i++)
		if (text_starts_with(name, ours[i]))
			return false;
	return text_starts_with(name, "AWS_") || text_starts_with(name, "S3_") ||
	       text_starts_with(name, "TIERFS_") || strcasestr(name, "_proxy");
}

/* No test may reach a real account, whatever the developer's shell has set. */
__attribute__((constructor)) static void seal_environment(void)
{
	static const char *const settings[][2] = {
	        {"AWS_ACCESS_KEY_ID", TEST_ACCESS_KEY},
	        {"AWS_SECRET_ACCESS_KEY", TEST_SECRET_KEY},
	        {"AWS_REGION", TEST_REGION},
	        {"AWS_CONFIG_FILE", "/dev/null"},
	        {"AWS_SHARED_CREDENTIALS_FILE", "/dev/null"},
	        {"AWS_EC2_METADATA_DISABLED", "true"},
	};

	for (size_t i = 0; environ[i];) {
		char name[256];

		text_format(name, sizeof(name), "%.*s", (int)strcspn(environ[i], "="), environ[i]);
		if (!is_foreign_setting(name) || !getenv(name) || unsetenv(name))
			i++;
	}
	for (size_t i = 0; i < COUNT_OF(settings); i++)
		if (setenv(settings[i][0], settings[i][1], 1))
			abort();
}

void *test_alloc(size_t size)
{
	struct block *block = calloc(1, sizeof(*block) + size);

	if (!block)
		abort();
	block->next = atomic_exchange(&blocks, block);
	return block->bytes;
}

__attribute__((format(printf, 1, 0))) static const char *format_list(const char *format,
                                                                     va_list arguments)
{
	char *text;
	int length = vasprintf(&text, format, arguments);

	if (length < 0)
		abort();
	char *kept = memcpy(test_alloc((size_t)length + 1), text, (size_t)length + 1);

	free(text);
	return kept;
}

const char *strf(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	const char *text = format_list(format, arguments);

	va_end(arguments);
	return text;
}

void show_on_failure(const char *path)
{
	shown_files[shown_count++ % SHOWN_FILES] = path;
}

static const char *shown_text(void)
{
	const char *all = "";

	for (size_t i = 0; i < SHOWN_FILES && shown_files[i]; i++) {
		const char *text = read_text(shown_files[i]);

		if (text && text[0])
			all = strf("%s\n--- %s\n%s", all, strrchr(shown_files[i], '/') + 1,
			           text + excess(strlen(text), SHOWN_BYTES));
	}
	return all;
}

void test_fail(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	const char *text = format_list(format, arguments);

	va_end(arguments);
	text = strf("%s%s", text, shown_text());

	/* Criterion's reports must be UTF-8, and only the test's own thread can be unwound. */
	char *plain = (char *)text;

	if (!text_is_utf8(text, strlen(text)))
		for (char *at = plain; *at; at++)
			*at = (char)(*at & 0x80 ? '?' : *at);
	if (gettid() == getpid())
		cr_assert_fail("%s", plain);
	(void)fprintf(stderr, "%s\n", plain);
	abort();
}

static bool variable_is(const char *name, const char *value)
{
	const char *actual = getenv(name);

	return actual && strcmp(actual, value) == 0;
}

void test_skip(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	const char *why = format_list(format, arguments);

	va_end(arguments);
	if (variable_is("CI", "true"))
		test_fail("CI=true allows no skips: %s", why);
	criterion_skip_test("%s", why);
}

void require_root(void)
{
	if (geteuid() != 0)
		test_skip("needs root");
}

bool soaking(void)
{
	return variable_is("TIERFS_SOAK", "1");
}

uint64_t test_seed(void)
{
	const char *given = getenv("TIERFS_SEED");
	uint64_t seed = given ? strtoull(given, NULL, 0) : (uint64_t)clock_wall() % 1000000007;
	const char *note = scratch_path("seed");

	write_text(note, strf("TIERFS_SEED=%" PRIu64 "\n", seed));
	show_on_failure(note);
	/* A crash shows no files. */
	(void)fprintf(stderr, "%s::%s: TIERFS_SEED=%" PRIu64 "\n", criterion_current_test->category,
	              criterion_current_test->name, seed);
	return seed;
}

void tests_mostly_wait(void)
{
	criterion_options.jobs = min_u64(3 * (uint64_t)sysconf(_SC_NPROCESSORS_ONLN), 16);
}

void let_pass(int64_t duration)
{
	struct timespec left = {.tv_sec = duration / SECOND, .tv_nsec = duration % SECOND};

	while (nanosleep(&left, &left) && errno == EINTR)
		continue;
}

struct waiter waiter_begin(int64_t limit)
{
	return (struct waiter){.began = clock_now(), .limit = limit, .pause = MILLISECOND};
}

void waiter_pause(struct waiter *waiter, const char *what, const char *file, int line)
{
	if (clock_now() - waiter->began > waiter->limit)
		check_failed(file, line, what,
		             strf(" not within %.1f s", (double)waiter->limit / SECOND));
	let_pass(waiter->pause);
	if (waiter->pause < 50 * MILLISECOND)
		waiter->pause *= 2;
}

void check_failed(const char *file, int line, const char *what, const char *why)
{
	test_fail("%s:%d: %s:%s", file, line, what, why);
}

static const char *result_text(int64_t result)
{
	return result < 0 ? strf("\"%s\"", strerror((int)-result)) : strf("%" PRId64, result);
}

void check_result(int64_t result, int expected, const char *what, const char *file, int line)
{
	if (result != expected)
		check_failed(file, line, what,
		             strf(" gave %s, not %s", result_text(result), result_text(expected)));
}

int check_system(int64_t result, int error, const char *what, const char *file, int line)
{
	check_result(result < 0 ? -errno : 0, -error, what, file, line);
	return (int)result;
}

void check_equal(int64_t actual, int64_t expected, const char *what, const char *file, int line)
{
	if (actual != expected)
		check_failed(file, line, what,
		             strf(" is %" PRId64 ", not %" PRId64, actual, expected));
}

void check_text(const char *actual, const char *expected, bool part, const char *file, int line)
{
	if (!actual)
		test_fail("%s:%d: nothing, where \"%s\" was expected", file, line, expected);
	if (part ? !strstr(actual, expected) : strcmp(actual, expected) != 0)
		test_fail("%s:%d: \"%.4000s\" %s \"%s\"", file, line, actual,
		          part ? "lacks" : "is not", expected);
}
