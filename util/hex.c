#include "util/hex.h"

#include <string.h>

static const char alphabet[] = "0123456789abcdef";

char *hex_encode(char *out, const void *data, size_t length)
{
	const unsigned char *bytes = data;

	for (size_t i = 0; i < length; i++) {
		out[2 * i] = alphabet[bytes[i] >> 4];
		out[2 * i + 1] = alphabet[bytes[i] & 15];
	}
	out[2 * length] = '\0';
	return out;
}

bool hex_decode(void *out, const char *text, size_t digits)
{
	unsigned char *bytes = out;

	if (digits % 2)
		return false;
	for (size_t i = 0; i < digits; i += 2) {
		const char *high = memchr(alphabet, text[i], 16);
		const char *low = high ? memchr(alphabet, text[i + 1], 16) : NULL;

		if (!low)
			return false;
		bytes[i / 2] = (unsigned char)((high - alphabet) << 4 | (low - alphabet));
	}
	return true;
}
