#include "util/hex.h"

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

/* Returns -1 for any other character. */
static int value_of(char digit)
{
	if (digit >= '0' && digit <= '9')
		return digit - '0';
	return digit >= 'a' && digit <= 'f' ? digit - 'a' + 10 : -1;
}

bool hex_decode(void *out, const char *text, size_t digits)
{
	unsigned char *bytes = out;

	if (digits % 2)
		return false;
	for (size_t i = 0; i < digits; i += 2) {
		int high = value_of(text[i]), low = value_of(text[i + 1]);

		if (high < 0 || low < 0)
			return false;
		bytes[i / 2] = (unsigned char)(high << 4 | low);
	}
	return true;
}
