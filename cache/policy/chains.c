/* Guessing parents from threads, checking those guesses, and doing without them. */
#include "cache/policy/chains.h"

/* Some guesses are wrong anyway, where a request begins. */
#define MAX_WRONG_GUESSES 0.2
/* The share of wrong guesses is an average over about this many. */
#define GUESSES_AVERAGED 256

/* Threads that share a slot only break each other's runs. */
static struct run *run_of(struct chains *chains, uint32_t thread)
{
	struct run *run = &chains->runs[thread % RUN_SLOTS];

	if (run->thread != thread)
		*run = (struct run){.thread = thread};
	return run;
}

/*
 * The thread has come to its next file. Clients make the same few failed lookups before each write,
 * so more of them than last time means that the client was searching for a new chain.
 */
static void count_misses(struct run *run)
{
	run->searched = run->misses > run->last_misses;
	run->last_misses = run->misses;
	run->misses = 0;
}

/* Whether this use continues the thread's chain. A read does if it follows the order of writes. */
static bool continues(const struct run *run, const struct policy_entry *entry, bool write)
{
	if (write)
		return !run->wrote || !run->searched;
	return !run->wrote && entry->parent == run->previous;
}

/* The entry is being read for the first time since its write. A true parent has been read first. */
static void check_guess(struct chains *chains, const struct policy_store *store,
                        const struct policy_entry *entry, uint32_t now)
{
	bool wrong = now - store->entries[entry->parent].used_at > now - entry->used_at;

	chains->wrong_guesses += (wrong - chains->wrong_guesses) / GUESSES_AVERAGED;
}

/* Of the latest reuses, takes the one that came closest before the entry last time, if any. */
static struct reuse take_neighbour(struct chains *chains, uint32_t index, uint32_t used_at)
{
	struct reuse none = {0}, *found = &none;
	uint32_t closest = CHAIN_REACH;

	for (struct reuse *other = chains->reuses; other < chains->reuses + CHAIN_REACH; other++) {
		uint32_t distance = used_at - other->used_before_at;

		if (other->index && other->index != index && distance < closest) {
			closest = distance;
			found = other;
		}
	}

	struct reuse neighbour = *found;

	found->index = 0;
	return neighbour;
}

bool chains_trust_threads(const struct chains *chains)
{
	return chains->wrong_guesses < MAX_WRONG_GUESSES;
}

struct link chains_note_use(struct chains *chains, struct policy_store *store, uint32_t index,
                            const struct policy_use *use, uint32_t now, uint32_t files)
{
	struct policy_entry *entry = &store->entries[index];
	struct run *run = run_of(chains, use->thread);

	if (use->write && run->unclosed)
		run->unclosed--;
	else
		count_misses(run);

	uint32_t parent =
	        run->previous != index && continues(run, entry, use->write) ? run->previous : 0;
	bool follows = parent != 0;

	if (use->write)
		entry->parent = parent;
	else if (entry->parent_guessed)
		check_guess(chains, store, entry, now);
	entry->parent_guessed = use->write && parent;

	/*
	 * A chain that never ended would have each new file evicted before all the older ones. So
	 * it is cut, and the sooner if it may be mere coincidence.
	 */
	uint32_t length = run->length, longest = files / (use->write ? 4 : 2);

	if (!parent || !chains_trust_threads(chains)) {
		struct reuse neighbour = entry->uses ? take_neighbour(chains, index, entry->used_at)
		                                     : (struct reuse){0};

		parent = neighbour.index;
		length = neighbour.length;
		longest = files / 8;
		if (parent) {
			entry->parent = parent;
			entry->parent_guessed = false;
		}
	}

	bool cut = length > longest;

	run->length = parent && !cut ? length + 1 : 1;
	if (entry->uses) {
		chains->reuses[chains->next_reuse] =
		        (struct reuse){index, entry->used_at, run->length};
		chains->next_reuse = (chains->next_reuse + 1) % CHAIN_REACH;
	}
	run->previous = index;
	run->wrote = use->write;
	return (struct link){run, parent, follows, cut};
}

void chains_note_miss(struct chains *chains, uint32_t thread)
{
	run_of(chains, thread)->misses++;
}

void chains_note_create(struct chains *chains, uint32_t thread)
{
	struct run *run = run_of(chains, thread);

	run->unclosed++;
	count_misses(run);
}
