#include "tests/support/sample.h"

#include "tests/support/check.h"
#include "util/io.h"

#include <endian.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define GOLDEN_RATIO 0x9e3779b97f4a7c15
#define CHUNK MIB

/* Checking each byte of bulk data would take most of a sanitized run, and find nothing. */
#define BULK __attribute__((no_sanitize("address", "thread", "undefined")))

/* SplitMix64's finaliser. The golden files depend on these bytes. */
BULK static inline uint64_t mix(uint64_t value)
{
	value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
	value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
	return value ^ (value >> 31);
}

uint64_t random_next(uint64_t *state)
{
	*state += GOLDEN_RATIO;
	return mix(*state);
}

uint64_t random_below(uint64_t *state, uint64_t bound)
{
	return random_next(state) % bound;
}

BULK void sample_fill(uint64_t seed, uint64_t offset, void *out, size_t length)
{
	typedef uint64_t __attribute__((aligned(1), may_alias)) loose_word;
	uint64_t base = mix(seed + GOLDEN_RATIO);
	unsigned char *bytes = out;

	for (size_t done = 0; done < length;) {
		uint64_t at = offset + done, word = mix(base + at / 8 * GOLDEN_RATIO);

		if (at % 8 == 0 && length - done >= 8) {
			*(loose_word *)(bytes + done) = htole64(word);
			done += 8;
		} else {
			bytes[done++] = (unsigned char)(word >> (at % 8 * 8));
		}
	}
}

bool sample_matches(uint64_t seed, uint64_t offset, const void *data, size_t length)
{
	unsigned char expected[16 * KIB];

	for (size_t done = 0; done < length; done += sizeof(expected)) {
		size_t part = min_u64(length - done, sizeof(expected));

		sample_fill(seed, offset + done, expected, part);
		if (memcmp(expected, (const char *)data + done, part) != 0)
			return false;
	}
	return true;
}

void *sample_bytes(uint64_t seed, size_t size)
{
	void *bytes = test_alloc(size);

	sample_fill(seed, 0, bytes, size);
	return bytes;
}

int sample_write_at(int fd, uint64_t seed, uint64_t offset, uint64_t length)
{
	char *buffer = malloc(min_u64(length, CHUNK) + 1);
	int err = buffer ? 0 : -ENOMEM;

	for (uint64_t done = 0; !err && done < length; done += CHUNK) {
		size_t part = min_u64(length - done, CHUNK);

		sample_fill(seed, offset + done, buffer, part);
		ssize_t put = pwrite(fd, buffer, part, (off_t)(offset + done));

		/* The kernel splits a write, so an error may show only when the rest is tried. */
		if (put < 0)
			err = -errno;
		else if ((size_t)put < part)
			err = pwrite(fd, buffer + put, part - (size_t)put,
			             (off_t)(offset + done) + put) < 0
			              ? -errno
			              : -EIO;
	}
	free(buffer);
	return err;
}

int sample_verify_at(int fd, uint64_t seed, uint64_t offset, uint64_t length)
{
	char *buffer = malloc(min_u64(length, CHUNK) + 1);
	int err = buffer ? 0 : -ENOMEM;

	for (uint64_t done = 0; !err && done < length; done += CHUNK) {
		size_t part = min_u64(length - done, CHUNK), got;

		err = io_read_at(fd, buffer, part, offset + done, &got);
		if (!err && (got != part || !sample_matches(seed, offset + done, buffer, part)))
			err = -EILSEQ;
	}
	free(buffer);
	return err;
}

int sample_write(const char *path, uint64_t seed, uint64_t size)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);

	if (fd < 0)
		return -errno;
	int err = sample_write_at(fd, seed, 0, size);

	return close(fd) && !err ? -errno : err;
}

int sample_verify(const char *path, uint64_t seed, uint64_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	size_t beyond = 0;
	char byte;

	if (fd < 0)
		return -errno;
	int err = sample_verify_at(fd, seed, 0, size);

	if (!err)
		err = io_read_at(fd, &byte, 1, size, &beyond);
	close(fd);
	return beyond ? -EILSEQ : err;
}
