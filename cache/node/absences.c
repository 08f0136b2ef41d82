/*
 * The latest inode numbers, names and keys that are known to belong to no node outside memory, like
 * the kernel's negative dentries (N5, N7). Their number is fixed, so adding one cannot fail.
 */
#include "cache/node/private.h"

#include "util/text.h"

/* More than the components of the longest path, which one atomic section may look up. */
#define ABSENCES 4096

struct absence {
	struct list link;
	struct table_link by_hash;
	uint64_t number;
	char *text;
	bool in_use;
};

struct absences {
	struct table by_hash;
	struct list by_age; /* every one, unused first, and then least recently used first */
	struct absence all[ABSENCES];
};

int absences_create(struct engine *engine)
{
	struct absences *absences = engine->nodes->lookups.absences = calloc(1, sizeof(*absences));

	if (!absences)
		return -ENOMEM;
	list_init(&absences->by_age);
	for (size_t i = 0; i < ABSENCES; i++)
		list_append(&absences->by_age, &absences->all[i].link);
	return table_init(&absences->by_hash);
}

void absences_destroy(struct engine *engine)
{
	struct absences *absences = engine->nodes->lookups.absences;

	if (!absences)
		return;
	for (size_t i = 0; i < ABSENCES; i++)
		free(absences->all[i].text);
	table_free(&absences->by_hash);
	free(absences);
}

static void clear(struct absences *absences, struct absence *absence)
{
	if (absence->in_use)
		table_remove(&absences->by_hash, &absence->by_hash);
	list_remove(&absence->link);
	free(absence->text);
	*absence = (struct absence){0};
}

void absence_add(struct engine *engine, const struct wanted *wanted)
{
	struct absences *absences = engine->nodes->lookups.absences;

	if (absence_known(engine, wanted)) {
		free((char *)wanted->text);
		return;
	}
	struct absence *absence = CONTAINER_OF(absences->by_age.next, struct absence, link);

	clear(absences, absence);
	*absence = (struct absence){
	        .number = wanted->number, .text = (char *)wanted->text, .in_use = true};
	table_add(&absences->by_hash, &absence->by_hash, wanted->hash);
	list_append(&absences->by_age, &absence->link);
}

bool absence_known(struct engine *engine, const struct wanted *wanted)
{
	struct absences *absences = engine->nodes->lookups.absences;

	for (struct table_link *link = NULL;
	     (link = table_find(&absences->by_hash, wanted->hash, link));) {
		struct absence *absence = CONTAINER_OF(link, struct absence, by_hash);

		if (absence->number == wanted->number && text_equal(absence->text, wanted->text)) {
			list_remove(&absence->link);
			list_append(&absences->by_age, &absence->link);
			return true;
		}
	}
	return false;
}

void absences_forget(struct engine *engine, uint64_t hash)
{
	struct absences *absences = engine->nodes->lookups.absences;

	for (struct table_link *link; (link = table_find(&absences->by_hash, hash, NULL));) {
		struct absence *absence = CONTAINER_OF(link, struct absence, by_hash);

		clear(absences, absence);
		list_prepend(&absences->by_age, &absence->link);
	}
}
