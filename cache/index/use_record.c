#include "cache/index/use_record.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define HEADER "tierfs uses 1\n"
#define HEADER_SIZE (sizeof(HEADER) - 1)
#define ENTRY_SIZE (sizeof(uint64_t) + sizeof(uint32_t))

static int compare_uses(const void *a, const void *b)
{
	uint64_t first = ((const struct use *)a)->hash, second = ((const struct use *)b)->hash;

	return (first > second) - (first < second);
}

void use_set_sort(struct use_set *set)
{
	if (set->count)
		qsort(set->all, set->count, sizeof(*set->all), compare_uses);
}

uint32_t use_set_find(const struct use_set *set, uint64_t hash)
{
	const struct use *use = set->count ? bsearch(&(struct use){.hash = hash}, set->all,
	                                             set->count, sizeof(*use), compare_uses)
	                                   : NULL;

	return use ? use->time : 0;
}

static size_t count_since(const struct use_set *set, uint64_t time)
{
	size_t count = 0;

	for (size_t i = 0; i < set->count; i++)
		count += set->all[i].time >= time;
	return count;
}

static void keep_latest(struct use_set *set, size_t limit)
{
	uint64_t cut = 0;
	size_t kept = 0;

	/* This finds the latest time from which on there are still enough uses, bit by bit. */
	for (uint64_t bit = 1U << 31; bit; bit >>= 1)
		if (count_since(set, cut | bit) >= limit)
			cut |= bit;
	size_t at_cut = limit - count_since(set, cut + 1);

	for (size_t i = 0; i < set->count; i++) {
		struct use use = set->all[i];

		if (use.time < cut || (use.time == cut && !at_cut))
			continue;
		at_cut -= use.time == cut;
		set->all[kept++] = use;
	}
	set->count = kept;
}

int use_set_merge(struct use_set *set, const struct use_set *more, size_t limit)
{
	struct use_set merged = {calloc(set->count + more->count + 1, sizeof(*merged.all)), 0};

	if (!merged.all)
		return -ENOMEM;
	for (size_t i = 0, j = 0; i < set->count || j < more->count;) {
		bool from_set = j == more->count ||
		                (i < set->count && set->all[i].hash <= more->all[j].hash);
		struct use use = from_set ? set->all[i++] : more->all[j++];
		struct use *last = merged.count ? &merged.all[merged.count - 1] : NULL;

		if (last && last->hash == use.hash)
			last->time = (uint32_t)max_u64(last->time, use.time);
		else
			merged.all[merged.count++] = use;
	}
	if (merged.count > limit)
		keep_latest(&merged, limit);
	free(set->all);
	*set = merged;
	return 0;
}

char *use_record_encode(const struct use_set *set, size_t *size)
{
	*size = HEADER_SIZE + set->count * ENTRY_SIZE;
	char *data = malloc(*size), *at = data ? mempcpy(data, HEADER, HEADER_SIZE) : NULL;

	for (size_t i = 0; data && i < set->count; i++) {
		uint64_t hash = htole64(set->all[i].hash);
		uint32_t time = htole32(set->all[i].time);

		at = mempcpy(mempcpy(at, &hash, sizeof(hash)), &time, sizeof(time));
	}
	return data;
}

int use_record_decode(const char *data, size_t size, uint32_t latest, struct use_set *out)
{
	*out = (struct use_set){0};
	if (size < HEADER_SIZE || memcmp(data, HEADER, HEADER_SIZE) != 0)
		return -EPROTO;
	size_t count = (size - HEADER_SIZE) / ENTRY_SIZE;

	if ((size - HEADER_SIZE) % ENTRY_SIZE || count > MAX_USES)
		return -EUCLEAN;
	struct use *all = calloc(count + 1, sizeof(*all));

	if (!all)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++) {
		const char *entry = data + HEADER_SIZE + i * ENTRY_SIZE;
		uint64_t hash;
		uint32_t time;

		memcpy(&hash, entry, sizeof(hash));
		memcpy(&time, entry + sizeof(hash), sizeof(time));
		all[i] = (struct use){le64toh(hash), (uint32_t)min_u64(le32toh(time), latest)};
		if (i && all[i].hash <= all[i - 1].hash) {
			free(all);
			return -EUCLEAN;
		}
	}
	*out = (struct use_set){all, count};
	return 0;
}
