/* The input is words that end in NUL, and then the text of a configuration file. */
#include "fs/options/options.h"

#include "cache/engine.h"
#include "util/io.h"
#include "util/log.h"
#include "util/text.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_WORDS 32

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_invariants(const struct options *options)
{
	assert(options->mountpoint && options->mountpoint[0]);
	assert(options->memory >= ENGINE_MIN_MEMORY);
	assert(options->disk_size.bytes >= ENGINE_MIN_DISK ||
	       (options->disk_size.percent > 0 && options->disk_size.percent <= 100));
	assert(options->upload_workers && options->download_workers);
	assert(options->drain_timeout >= 0 && options->refresh >= 0);
	assert(options->log_level <= LOG_LEVEL_DEBUG && options->disk_io <= DISK_IO_THREADS);
	assert(!options->disk_dir || options->disk_dir[0] == '/');
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *words[MAX_WORDS + 3] = {NULL}, *variables[MAX_WORDS + 1] = {NULL}, config[48];
	const char *text = (const char *)data, *end = text + size;
	size_t word_count = 0, variable_count = 0;
	int fd = memfd_create("config", MFD_CLOEXEC);
	struct problem problem = {""};
	struct options options;

	/*
	 * This flag overrides -o and variables. Other --config flags are dropped below, so that the
	 * input cannot name a file to read.
	 */
	text_format(config, sizeof(config), "--config=/proc/self/fd/%d", fd);
	words[word_count++] = config;
	for (; word_count + variable_count < MAX_WORDS && memchr(text, 0, (size_t)(end - text));
	     text += strlen(text) + 1) {
		if (text_starts_with(text, "TIERFS_"))
			variables[variable_count++] = (char *)text;
		else if (strncasecmp(text, "--config", strlen("--config")) != 0)
			words[word_count++] = (char *)text;
	}
	if (io_write_at(fd, text, (size_t)(end - text), 0))
		abort();
	log_set_level(LOG_LEVEL_ERROR);
	if (options_parse(&options, words, variables, 16 * GIB, &problem))
		assert(problem.text[0]);
	else if (!options.help && !options.version)
		check_invariants(&options);
	options_free(&options);
	close(fd);
	return 0;
}
