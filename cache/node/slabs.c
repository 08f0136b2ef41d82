/* Handing out the cells of slabs, and giving the space of idle ones back. */
#include "cache/node/private.h"

#include "cache/catalog/places.h"

#include <endian.h>

#define WORDS (SLAB_CELLS / 64)
#define CLASSES (MAX_CELL / DISK_BLOCK)
/* A slab's idle cells are trimmed once it has had some for this long. */
#define IDLE_FOR (2 * SECOND)
/* The most punches that are queued at once. They share the drive's workers with its syncs. */
#define MAX_PUNCHES 4

struct slab {
	struct table_link by_id;
	struct list link;       /* in slabs.all */
	struct list class_link; /* in its class's `with_idle`, or else `with_free`, or neither */
	struct list idle_link;  /* in slabs.to_trim, while it has idle cells or no live one */
	uint64_t id;
	int64_t idle_since;
	uint32_t drive, cell_size;
	uint32_t live, idle_count, taken_count;
	uint32_t
	        cursor; /* where the search for an idle cell starts, so that saves get neighbours */
	unsigned punching;      /* threads */
	uint32_t sync_failures; /* that its drive had had at the slab's last sync */
	bool named;             /* its name was durable then */
	bool unswept;           /* see Z3 */
	uint64_t *idle;         /* a bitmap, or NULL while no cell is idle */
	uint64_t taken[WORDS];  /* the cells that are live, idle, or being punched */
};

/* The slabs of one drive and one cell size that can give a cell. */
struct size_class {
	struct list with_idle, with_free;
};

struct slabs {
	struct table by_id;
	struct list all;
	struct list to_trim;                    /* longest on the list first */
	struct size_class *classes[MAX_DRIVES]; /* CLASSES for each drive that has slabs */
	uint64_t idle_bytes;
	bool crashed;
};

static bool has_bit(const uint64_t *bits, uint32_t at)
{
	return bits && bits[at / 64] >> at % 64 & 1;
}

static void flip_bit(uint64_t *bits, uint32_t at)
{
	bits[at / 64] ^= (uint64_t)1 << at % 64;
}

/* The first bit from `from` on that has the value, or SLAB_CELLS. */
static uint32_t find_bit(const uint64_t *bits, uint32_t from, bool value)
{
	for (uint32_t at = from; at < SLAB_CELLS; at = (at / 64 + 1) * 64) {
		uint64_t word = (value ? bits[at / 64] : ~bits[at / 64]) >> at % 64;

		if (word)
			return at + (uint32_t)__builtin_ctzll(word);
	}
	return SLAB_CELLS;
}

static struct slab *find_slab(const struct engine *engine, uint64_t id)
{
	struct table_link *link =
	        table_find(&engine->nodes->slabs->by_id, table_hash_number(id), NULL);

	return link ? CONTAINER_OF(link, struct slab, by_id) : NULL;
}

/* NULL without memory. */
static struct size_class *class_of(struct slabs *slabs, unsigned drive, uint32_t size)
{
	if (!slabs->classes[drive]) {
		struct size_class *classes = calloc(CLASSES, sizeof(*classes));

		if (!classes)
			return NULL;
		for (size_t i = 0; i < CLASSES; i++) {
			list_init(&classes[i].with_idle);
			list_init(&classes[i].with_free);
		}
		slabs->classes[drive] = classes;
	}
	return &slabs->classes[drive][size / DISK_BLOCK - 1];
}

/* Puts the slab on the lists that its counts call for. */
static void file_slab(struct engine *engine, struct slab *slab)
{
	struct slabs *slabs = engine->nodes->slabs;
	struct size_class *class = &slabs->classes[slab->drive][slab->cell_size / DISK_BLOCK - 1];

	if (!slab->idle_count) {
		free(slab->idle);
		slab->idle = NULL;
	}
	list_remove(&slab->class_link);
	/* The front goes on being used, which keeps the number of slabs in use low. */
	if (!slab->unswept && (slab->idle_count || slab->taken_count < SLAB_CELLS))
		list_prepend(slab->idle_count ? &class->with_idle : &class->with_free,
		             &slab->class_link);
	if (!slab->idle_count && (slab->live || slab->punching)) {
		list_remove(&slab->idle_link);
	} else if (!list_linked(&slab->idle_link)) {
		slab->idle_since = clock_now();
		list_append(&slabs->to_trim, &slab->idle_link);
		timer_wake(engine, TIMER_RECLAIM_DISK, IDLE_FOR);
	}
}

static int slab_new(struct engine *engine, uint64_t id, unsigned drive, uint32_t size,
                    struct slab **out)
{
	struct slabs *slabs = engine->nodes->slabs;

	if (!size || size > MAX_CELL || size % DISK_BLOCK)
		return -EUCLEAN;
	struct slab *slab = class_of(slabs, drive, size) ? malloc(sizeof(*slab)) : NULL;

	if (!slab)
		return -ENOMEM;
	*slab = (struct slab){.id = id, .drive = drive, .cell_size = size};
	table_add(&slabs->by_id, &slab->by_id, table_hash_number(id));
	list_append(&slabs->all, &slab->link);
	*out = slab;
	return 0;
}

static void slab_free(struct slabs *slabs, struct slab *slab)
{
	table_remove(&slabs->by_id, &slab->by_id);
	list_remove(&slab->link);
	list_remove(&slab->class_link);
	list_remove(&slab->idle_link);
	free(slab->idle);
	free(slab);
}

static void set_idle(struct slabs *slabs, struct slab *slab, uint32_t cell, bool idle)
{
	flip_bit(slab->idle, cell);
	slab->idle_count += idle ? 1 : UINT32_MAX;
	slabs->idle_bytes += idle ? slab->cell_size : -(uint64_t)slab->cell_size;
}

static void set_taken(struct slab *slab, uint32_t cell, bool taken)
{
	flip_bit(slab->taken, cell);
	slab->taken_count += taken ? 1 : UINT32_MAX;
}

int cell_take(struct engine *engine, unsigned drive, uint32_t size, struct slot_place *out)
{
	struct slabs *slabs = engine->nodes->slabs;
	struct size_class *class = class_of(slabs, drive, size);
	struct slab *slab;

	assert_locked(engine);
	if (!class)
		return -ENOMEM;
	bool reuse = !list_empty(&class->with_idle);
	struct list *list = reuse ? &class->with_idle : &class->with_free;

	if (!list_empty(list))
		slab = CONTAINER_OF(list->next, struct slab, class_link);
	else if (slab_new(engine, engine->nodes->facts.next_id++, drive, size, &slab))
		return -ENOMEM;
	/* Of the free cells the lowest is taken, so that the file stays as short as it can. */
	uint32_t cell =
	        reuse ? find_bit(slab->idle, slab->cursor, true) : find_bit(slab->taken, 0, false);

	if (reuse) {
		cell = cell < SLAB_CELLS ? cell : find_bit(slab->idle, 0, true);
		slab->cursor = cell + 1;
		set_idle(slabs, slab, cell, false);
	} else {
		set_taken(slab, cell, true);
		drive_charge(engine, drive, size);
	}
	slab->live++;
	file_slab(engine, slab);
	*out = (struct slot_place){slab->id, cell, drive};
	return 0;
}

bool cell_is_live(const struct engine *engine, struct slot_place place, uint32_t size)
{
	const struct slab *slab = find_slab(engine, place.slab);

	return slab && slab->drive == place.drive && slab->cell_size == size &&
	       has_bit(slab->taken, place.cell) && !has_bit(slab->idle, place.cell);
}

void cell_put(struct engine *engine, struct slot_place place)
{
	struct slab *slab = find_slab(engine, place.slab);

	assert_rule(Z1, slab && cell_is_live(engine, place, slab->cell_size));
	if (!slab->idle && !(slab->idle = calloc(WORDS, sizeof(*slab->idle)))) {
		note_freed(engine, -ENOMEM);
		return;
	}
	slab->live--;
	set_idle(engine->nodes->slabs, slab, place.cell, true);
	file_slab(engine, slab);
}

int cell_claim(struct engine *engine, struct slot_place place, uint32_t size)
{
	struct slab *slab = find_slab(engine, place.slab);
	int err = place.drive >= MAX_DRIVES || place.cell >= SLAB_CELLS ? -EUCLEAN
	          : slab                                                ? 0
	                 : slab_new(engine, place.slab, place.drive, size, &slab);

	if (err || has_bit(slab->taken, place.cell))
		return err;
	slab->unswept = true;
	slab->live++;
	set_taken(slab, place.cell, true);
	file_slab(engine, slab);
	return 0;
}

struct drive_request slab_sync_request(const struct engine *engine, struct slot_place place)
{
	const struct slab *slab = find_slab(engine, place.slab);
	/* After a failure the file may be a new one: it was deleted, or the drive was replaced. */
	bool named =
	        slab->named && slab->sync_failures == engine->drives[place.drive].sync_failures;

	return (struct drive_request){
	        .drive = place.drive,
	        .request = {.op = named ? DISK_SYNC_DATA : DISK_SYNC, .name.id = place.slab},
	};
}

void slab_note_synced(struct engine *engine, struct slot_place place, int err)
{
	const struct disk_drive *drive = &engine->drives[place.drive];
	struct slab *slab = find_slab(engine, place.slab);

	slab->named = !err && !drive->failed;
	slab->sync_failures = drive->sync_failures;
}

uint64_t slabs_idle_bytes(const struct engine *engine)
{
	return engine->nodes->slabs->idle_bytes;
}

/* Finds the next runs of cells that have the value, from *from on. Returns how many. */
static size_t find_runs(const struct slab *slab, const uint64_t *bits, bool value, uint32_t *from,
                        struct drive_request punches[MAX_PUNCHES])
{
	size_t count = 0;

	for (uint32_t first;
	     count < MAX_PUNCHES && (first = find_bit(bits, *from, value)) < SLAB_CELLS; count++) {
		*from = find_bit(bits, first, !value);
		punches[count] = (struct drive_request){
		        .drive = slab->drive,
		        .request = {.op = DISK_PUNCH,
		                    .name.id = slab->id,
		                    .offset = (uint64_t)first * slab->cell_size,
		                    .length = (uint64_t)(*from - first) * slab->cell_size},
		};
	}
	return count;
}

/* Punches out a few runs of idle cells, and returns their bytes. Waits. */
static uint64_t punch_idle(struct engine *engine, struct slab *slab)
{
	struct drive_request punches[MAX_PUNCHES];
	uint32_t from = 0;
	size_t count = find_runs(slab, slab->idle, true, &from, punches);
	uint64_t bytes = 0;

	for (uint32_t cell = 0; (cell = find_bit(slab->idle, cell, true)) < from;)
		set_idle(engine->nodes->slabs, slab, cell, false);
	slab->punching++;
	file_slab(engine, slab);
	int err = drives_run(engine, punches, count);

	note_freed(engine, err);
	slab->unswept |= err == -ENODEV;
	for (size_t i = 0; i < count; i++) {
		const struct disk_request *punch = &punches[i].request;

		for (uint64_t at = 0; at < punch->length; at += slab->cell_size)
			set_taken(slab, (uint32_t)((punch->offset + at) / slab->cell_size), false);
		bytes += punch->length;
	}
	slab->punching--;
	file_slab(engine, slab);
	drive_refund(engine, slab->drive, bytes);
	return bytes;
}

/* Returns the bytes that it had. Waits. */
static uint64_t remove_slab(struct engine *engine, struct slab *slab)
{
	struct drive_request removal = {.drive = slab->drive,
	                                .request = {.op = DISK_REMOVE, .name.id = slab->id}};
	uint64_t bytes = (uint64_t)slab->idle_count * slab->cell_size;

	engine->nodes->slabs->idle_bytes -= bytes;
	slab_free(engine->nodes->slabs, slab);
	note_freed(engine, drives_run(engine, &removal, 1));
	drive_refund(engine, removal.drive, bytes);
	return bytes;
}

int64_t slabs_trim_due(const struct engine *engine)
{
	const struct list *list = &engine->nodes->slabs->to_trim;

	return list_empty(list)
	               ? 0
	               : CONTAINER_OF(list->next, struct slab, idle_link)->idle_since + IDLE_FOR;
}

void slabs_trim(struct engine *engine, uint64_t bytes)
{
	struct list *list = &engine->nodes->slabs->to_trim;
	/* What is only old goes a little at a time, since the timer that asks has other duties. */
	unsigned unforced = 16;

	assert_locked(engine);
	while (!engine->abandoned && !list_empty(list) &&
	       (bytes || (slabs_trim_due(engine) <= clock_now() && unforced--))) {
		struct slab *slab = CONTAINER_OF(list->next, struct slab, idle_link);
		bool empty = !slab->live && !slab->punching;

		if (empty)
			list_shift(list);
		engine->nodes->freeing_slots++;
		bytes = excess(bytes, empty ? remove_slab(engine, slab) : punch_idle(engine, slab));
		engine->nodes->freeing_slots--;
	}
}

bool slab_exists(const struct engine *engine, unsigned drive, uint64_t id)
{
	const struct slab *slab = find_slab(engine, id);

	return slab && slab->drive == drive;
}

/* No cell of the slab is taken meanwhile, so those that are free stay so. Waits. */
static int sweep_slab(struct engine *engine, struct slab *slab)
{
	struct drive_request punches[MAX_PUNCHES];
	uint32_t from = 0;
	int err = 0;

	for (size_t count; !err && (count = find_runs(slab, slab->taken, false, &from, punches));) {
		err = engine->halting ? -ESHUTDOWN : drives_run(engine, punches, count);
		err = err == -EOPNOTSUPP ? 0 : err;
	}
	slab->unswept = err != 0;
	return err;
}

int slabs_sweep(struct engine *engine, unsigned drive)
{
	const struct list *all = &engine->nodes->slabs->all;
	int err = 0;

	for (struct list *link = all->next; !err && link != all; link = link->next) {
		struct slab *slab = CONTAINER_OF(link, struct slab, link);

		if (!slab->unswept || slab->drive != drive)
			continue;
		/* That keeps the slab, and so its place in the list. */
		slab->punching++;
		file_slab(engine, slab);
		err = sweep_slab(engine, slab);
		slab->punching--;
		file_slab(engine, slab);
	}
	return err;
}

int slabs_create(struct engine *engine)
{
	struct slabs *slabs = engine->nodes->slabs = calloc(1, sizeof(*slabs));

	if (!slabs)
		return -ENOMEM;
	list_init(&slabs->all);
	list_init(&slabs->to_trim);
	return table_init(&slabs->by_id);
}

static int load_slab(void *context, const struct stored_slab *stored)
{
	struct engine *engine = context;
	struct slab *slab;
	int err = slab_new(engine, stored->id, stored->drive, stored->cell_size, &slab);

	if (err)
		return err;
	_Static_assert(BYTE_ORDER == LITTLE_ENDIAN, "the bitmap is read as words");
	if (stored->size)
		memcpy(slab->taken, stored->cells, stored->size);
	for (size_t i = 0; i < WORDS; i++)
		slab->live += (uint32_t)__builtin_popcountll(slab->taken[i]);
	slab->taken_count = slab->live;
	slab->unswept = engine->nodes->slabs->crashed;
	file_slab(engine, slab);
	return 0;
}

int slabs_load(struct engine *engine, bool crashed)
{
	engine->nodes->slabs->crashed = crashed;
	return catalog_each_slab(engine->catalog, load_slab, engine);
}

void slabs_destroy(struct engine *engine)
{
	struct slabs *slabs = engine->nodes ? engine->nodes->slabs : NULL;

	if (!slabs)
		return;
	list_each (link, &slabs->all)
		slab_free(slabs, CONTAINER_OF(link, struct slab, link));
	for (size_t i = 0; i < MAX_DRIVES; i++)
		free(slabs->classes[i]);
	table_free(&slabs->by_id);
	free(slabs);
}
