/* Any text is an extension of settings. It sets no basic one, and writing it again loses nothing.
 */
#include "cache/settings.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Parses the text, and returns what a mount would store in its place. */
static char *rewrite(const char *text, char understood[SETTINGS_TEXT_SIZE])
{
	struct settings settings = {0};

	settings_parse_extension(&settings, text);
	assert(!(settings.given & SETTINGS_BASIC));
	settings_format(&settings, understood);
	char *again = settings_format_extension(&settings, text);

	assert(again);
	return again;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char before[SETTINGS_TEXT_SIZE], after[SETTINGS_TEXT_SIZE];
	char *text = strndup((const char *)data, size);

	assert(text);
	char *once = rewrite(text, before), *twice = rewrite(once, after);

	assert(!strcmp(before, after) && !strcmp(once, twice));
	free(twice);
	free(once);
	free(text);
	return 0;
}
