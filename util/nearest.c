#include "util/nearest.h"

#include <string.h>

#define MAX_LENGTH 40

/* Counts the insertions, deletions, changes and swaps of neighbours that turn a into b. */
static size_t edit_distance(const char *a, size_t rows, const char *b, size_t columns)
{
	uint8_t cost[MAX_LENGTH + 1][MAX_LENGTH + 1] = {{0}};

	for (size_t i = 0; i <= rows; i++)
		cost[i][0] = (uint8_t)i;
	for (size_t j = 0; j <= columns; j++)
		cost[0][j] = (uint8_t)j;
	for (size_t i = 1; i <= rows; i++) {
		for (size_t j = 1; j <= columns; j++) {
			uint64_t best = min_u64(cost[i - 1][j], cost[i][j - 1]) + 1;

			best = min_u64(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1] ? 1U : 0U));
			if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
				best = min_u64(best, cost[i - 2][j - 2] + 1U);
			cost[i][j] = (uint8_t)best;
		}
	}
	return cost[rows][columns];
}

void nearest_offer(struct nearest *nearest, const char *name)
{
	size_t typed_length = strlen(nearest->typed), length = strlen(name);

	if (typed_length > MAX_LENGTH || length > MAX_LENGTH)
		return;

	size_t distance = edit_distance(nearest->typed, typed_length, name, length);
	bool overlap = typed_length >= 3 && length >= 3 &&
	               (strstr(name, nearest->typed) || strstr(nearest->typed, name));

	if (!overlap && distance > max_u64(typed_length, length) / 3)
		return;
	if (!nearest->best || distance < nearest->distance) {
		nearest->best = name;
		nearest->distance = distance;
	}
}
