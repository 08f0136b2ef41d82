/*
 * Finding nodes. A lookup is answered from memory if the node is there, or if it is known not to
 * exist. Otherwise the lookup is cold: it releases the lock, reads the catalog, and loads the node.
 * Either way, its answer is true at the moment when it returns.
 *
 * Code that needs several answers to be true at once puts its lookups in an atomic section:
 *
 *   atomically (engine) {
 *           err = node_child_if_any(engine, from_dir, from_name, &from);
 *           if (!err)
 *                   err = node_child_if_any(engine, to_dir, to_name, &to);
 *   }
 *
 * Nothing in a section waits. A cold lookup fails there, and once the body has ended, the node is
 * loaded and the body runs again. So the body may run many times, and only its last run counts. It
 * sets its results anew in each run, changes nothing on the word of a failed lookup, and is left
 * only through its end. A section inside another is just a part of the outer one's body.
 *
 * N5  After a lookup or a section, repeating its lookups does not wait, until the next wait or
 *     nodes_trim(). Neither does looking up a name that has been taken away since.
 * N6  While a lookup or a section waits, no node is freed that has been found or committed since it
 *     began. So a row that it reads is current unless its node is in memory (N1), and what one run
 *     has loaded is there for the next. Any other node that the body uses has to be held.
 * N7  The filter and the absences speak only of nodes that are not in memory. They are brought up
 *     to date when a node is freed, so neither ever denies a node that exists.
 */
#pragma once

#include "cache/core/core.h"

/* None of these holds the node that it gives (N3). All wait, if cold and not in a section. */

/* Finds any node, linked or not. -ESTALE if there is none, and -EUCLEAN if its row is damaged. */
MUST_CHECK int node_get(struct engine *engine, uint64_t ino, struct node **out);
/* Finds a node for a client: one that is gone for clients is -ESTALE, and damage is -EIO. */
MUST_CHECK int node_get_live(struct engine *engine, uint64_t ino, struct node **out);
/* -ENOENT if the directory has no such name, as when it is removed. The bucket is not asked. */
MUST_CHECK int node_child(struct engine *engine, struct node *dir, const char *name,
                          struct node **out);
/* The same, but a name that is free gives 0 and NULL. */
MUST_CHECK int node_child_if_any(struct engine *engine, struct node *dir, const char *name,
                                 struct node **out);
/* Finds the node that answers for the key, linked or not. -ENOENT if there is none. */
MUST_CHECK int node_with_key(struct engine *engine, const char *key, struct node **out);

/* These two never wait, and give NULL for a node that only the catalog has. */
struct node *node_in_memory(struct engine *engine, uint64_t ino);
struct node *node_child_in_memory(struct engine *engine, const struct node *dir, const char *name);

/* Atomic sections. */

/* What a lookup asks for: an inode number, a name in the directory `number`, or with 0, a key. */
struct wanted {
	uint64_t number;
	const char *text; /* NULL for an inode number */
	uint64_t hash;    /* as in the table of such nodes */
};

/* The state of one section, which is private to lookup.c. */
struct atomic_section {
	struct engine *engine;
	struct list link;      /* in lookups.waiting, from its first wait on */
	uint64_t trims, batch; /* nodes_trim()'s count and the committed batch, as of that wait */
	uint64_t next_id;      /* and the next inode number */
	bool cold;             /* a lookup has failed in this run */
	struct wanted wanted;  /* the first such lookup's, with a text on the heap */
	int error;             /* of a load that has failed; every later cold lookup gets it */
};

/* The comma shows the compiler that the body runs at least once. */
#define atomically(engine)                                             \
	for (struct atomic_section section,                            \
	     *running = (section_begin((engine), &section), &section); \
	     running; running = section_end(running))

void section_begin(struct engine *engine, struct atomic_section *section);
/* Returns the section if its body has to run again, and otherwise NULL. Waits. */
struct atomic_section *section_end(struct atomic_section *section);
/* Whether this run of the section will not count, for a body that cannot tell from its results. */
bool section_will_repeat(const struct engine *engine);

/* Tests set this before an engine starts, to make every lookup as cold and as slow as can be. */
struct lookup_seam {
	bool cold;                                 /* no idle node is kept, and no filter built */
	void (*after_read)(struct engine *engine); /* called unlocked, once threads run */
};

extern struct lookup_seam lookup_seam;
