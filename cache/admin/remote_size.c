/*
 * Keeping the objects of a `cache` directory within its remote-size.
 *
 * Every mount knows the directory's bytes in the bucket, from its own index. One that sees too many
 * asks for the directory's lease, and whoever gets it makes a round: it reads the fleet's uses, and
 * deletes the least recently used objects as gc does, until a tenth of the size is free. The others
 * ask again for as long as they see too many, so one of them takes over if that node dies.
 */
#include "cache/admin/private.h"

#include "cache/index/index.h"
#include "cache/index/lease.h"
#include "cache/index/uses.h"
#include "cache/node/accounts.h"
#include "cache/node/keys.h"
#include "cache/node/offline.h"
#include "cache/node/tree.h"
#include "cache/node/walk.h"

/* Before a round, the other mounts get so long to write their uses (I3), and up to as much again.
 */
#define GATHERING (2 * SECOND)
/* The pause after a round that has failed, or that cannot get within the size. */
#define RETRY_PAUSE (60 * SECOND)
/* A mount asks for a lease at most this often in vain, however many directories are too large. */
#define REFUSAL_PAUSE SECOND
/* Ages are in milliseconds, and each doubling of them has 2^AGE_BITS bins. */
#define AGE_BITS 6
#define AGE_BINS (64 << AGE_BITS)
#define ENOUGH (-EALREADY) /* from a visit, to end the walk */

struct round {
	struct engine *engine;
	struct account *account;
	struct problem problem;
	struct known_uses uses;
	int64_t now; /* by the remote's clock, from which ages count */
	uint64_t bins[AGE_BINS];
	size_t cut;      /* every object in a later bin is deleted */
	uint64_t at_cut; /* and so many bytes of those in that one */
	uint64_t deleted;
	uint64_t pinned_bytes;
};

static bool is_over(const struct account *account)
{
	return account->remote_size && account->total.remote_bytes > account->remote_size &&
	       account->dir && is_linked(account->dir);
}

static uint64_t surplus(const struct account *account)
{
	uint64_t size = account->remote_size;

	return size ? excess(account->total.remote_bytes, size - size / 10) : 0;
}

static size_t bin_of(const struct round *round, const struct node *node)
{
	int64_t used = clock_later(uses_latest(&round->uses, node), 0);
	uint64_t age = (uint64_t)clock_later(round->now - used, 0) / MILLISECOND;
	size_t shift = excess(64 - (uint64_t)__builtin_clzll(age | 1), AGE_BITS + 1);

	return (shift << AGE_BITS) + (age >> shift);
}

/* A round can take long, and has the thread that also writes this mount's uses. Waits. */
static int keep_up(struct round *round)
{
	uses_publish(round->engine);
	if (catalog_is_offline(round->engine))
		return -EAGAIN;
	return lease_hold(round->engine, round->account->lease, &round->problem);
}

static bool may_delete(const struct round *round, struct node *node)
{
	return is_file(node) && object_is_collectable(round->engine, node) && !node->handles &&
	       node_is_under(node, round->account->dir);
}

static int weigh(void *context, struct node *node)
{
	struct round *round = context;

	if (may_delete(round, node))
		round->bins[bin_of(round, node)] += node->row.object_size;
	else if (is_file(node) && node->row.pin && node_is_under(node, round->account->dir))
		round->pinned_bytes += node->live.remote_bytes;
	return keep_up(round);
}

static int delete_if_old(void *context, struct node *node)
{
	struct round *round = context;
	struct engine *engine = round->engine;

	if (!surplus(round->account))
		return ENOUGH;
	size_t bin = may_delete(round, node) ? bin_of(round, node) + 1 : 0;

	if (bin > round->cut + 1 || (bin == round->cut + 1 && round->at_cut)) {
		if (bin == round->cut + 1)
			round->at_cut = excess(round->at_cut, node->row.object_size);
		round->deleted++;
		engine->counters.remote_evictions++;
		object_collect(engine, &engine->background, node);
	}
	return keep_up(round);
}

/* Waits. */
static int make_round(struct round *round)
{
	struct engine *engine = round->engine;
	struct node *dir = round->account->dir;
	int err = lease_hold(engine, round->account->lease, &round->problem);

	if (!err)
		err = uses_read(engine, &engine->background, &round->uses, &round->problem);
	/* Times of use are rounded up to seconds, and may lie a little ahead. */
	round->now = remote_clock(engine->remote) + SECOND;
	if (!err)
		err = tree_walk(engine, &engine->background, dir, weigh, round);
	round->at_cut = surplus(round->account);
	for (round->cut = AGE_BINS - 1; round->cut && round->bins[round->cut] < round->at_cut;)
		round->at_cut -= round->bins[round->cut--];
	if (!err)
		err = tree_walk(engine, &engine->background, dir, delete_if_old, round);
	return err == ENOUGH ? 0 : err;
}

/*
 * While what must be spared exceeds the size, the directory is over it after every round. The next
 * round then waits as it does otherwise, for a tenth of the size to arrive, or else for a pause.
 */
static void note_outcome(const struct round *round)
{
	struct account *account = round->account;
	bool stuck =
	        is_over(account) && (!round->deleted || round->pinned_bytes > account->remote_size);

	if (!stuck) {
		account->stuck_until = 0;
		return;
	}
	account->stuck_bytes = account->total.remote_bytes + account->remote_size / 10;
	if (clock_now() < account->stuck_until)
		return;
	account->stuck_until = clock_now() + RETRY_PAUSE;
	log_warn("%s stays over its remote-size, as the rest is pinned, open or changed",
	         node_display_path(account->dir).text);
}

/* Returns when to make the next round, if one is still needed then. Waits. */
static int64_t collect(struct engine *engine, struct account *account)
{
	struct node *dir = node_hold(account->dir);
	struct round *round = calloc(1, sizeof(*round));
	int err = -ENOMEM;

	if (!account->lease)
		account->lease = calloc(1, sizeof(*account->lease));
	if (round && account->lease) {
		uint64_t name = key_hash(node_display_path(dir).text);

		if (account->lease->name != name)
			*account->lease = (struct lease){.name = name};
		round->engine = engine;
		round->account = account;
		err = make_round(round);
	}
	if (!err)
		note_outcome(round);
	else if (err != -EBUSY && !engine->halting)
		log_warn("cannot keep %s within its remote-size: %s", node_display_path(dir).text,
		         round && round->problem.text[0] ? round->problem.text : strerror(-err));
	free(round ? round->uses.set.all : NULL);
	free(round);
	node_release(dir);
	if (err == -EBUSY)
		engine->maintenance->lease_refused_at = clock_now();
	if (err == -EBUSY || err == -EAGAIN)
		return lease_retry_at(engine);
	return clock_now() + (err ? RETRY_PAUSE : GATHERING);
}

/* Makes a round if one is due. Returns when to look at the account again, or 0. Waits. */
static int64_t tend(struct engine *engine, struct account *account)
{
	int64_t now = clock_now();

	if (!is_over(account) || engine->read_only) {
		account->stuck_until = 0;
		return 0;
	}
	/* A part of the index does not tell which objects are the oldest. */
	if (!account->collect_at || !index_is_complete(engine) || catalog_is_offline(engine))
		return now + GATHERING + lease_jitter(engine, GATHERING);
	if (now < account->stuck_until && account->total.remote_bytes <= account->stuck_bytes)
		return now + GATHERING;
	int64_t due = clock_later(account->collect_at,
	                          engine->maintenance->lease_refused_at + REFUSAL_PAUSE);

	return now < due ? due : collect(engine, account);
}

int64_t remote_size_run(struct engine *engine)
{
	struct list *due = &accounts_of(engine)->remote_due, again;
	int64_t next = INT64_MAX;

	list_init(&again);
	uses_publish(engine);
	while (!list_empty(due) && !engine->halting) {
		struct account *account = CONTAINER_OF(due->next, struct account, remote_link);

		account->collect_at = tend(engine, account);
		list_remove(&account->remote_link);
		if (account->collect_at) {
			list_append(&again, &account->remote_link);
			next = clock_earlier(next, account->collect_at);
		} else {
			account_release(engine, account);
		}
		engine_pause(engine);
	}
	for (struct list *link; (link = list_shift(&again));)
		list_append(due, link);
	int64_t publish_at = uses_publish(engine);

	next = publish_at ? clock_earlier(next, publish_at) : next;
	return next == INT64_MAX ? 0 : next;
}
