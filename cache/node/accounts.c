/* The accounts: making, nesting and freeing them, and keeping their totals. */
#include "cache/node/private.h"

#include "cache/policy/policy.h"

#define SUBTRACT UINT64_MAX

struct accounts *accounts_of(const struct engine *engine)
{
	return &engine->nodes->accounts;
}

struct account *account_after(const struct engine *engine, const struct account *account)
{
	struct list *all = &accounts_of(engine)->all,
	            *next = account ? account->link.next : all->next;

	return next == all ? NULL : CONTAINER_OF(next, struct account, link);
}

struct account *account_find(const struct engine *engine, uint64_t ino)
{
	struct table_link *link =
	        table_find(&accounts_of(engine)->by_ino, table_hash_number(ino), NULL);

	return link ? CONTAINER_OF(link, struct account, by_ino) : NULL;
}

/* NULL without memory. */
static struct account *account_new(struct engine *engine, uint64_t ino)
{
	struct accounts *accounts = accounts_of(engine);
	struct account *account = calloc(1, sizeof(*account));

	if (!account)
		return NULL;
	account->ino = ino;
	list_init(&account->children);
	table_add(&accounts->by_ino, &account->by_ino, table_hash_number(ino));
	list_append(&accounts->all, &account->link);
	return account;
}

static void account_free(struct account *account)
{
	policy_destroy(account->policy);
	free(account->lease);
	free(account);
}

struct account *account_of(const struct node *node)
{
	if (is_file(node))
		return node->account;
	while (node && !(is_dir(node) && node->account && node->account->active))
		node = node->parent;
	return node ? node->account : NULL;
}

struct account *bound_of(struct account *account)
{
	while (account && !account->max_size)
		account = account->parent;
	return account;
}

uint64_t account_local_bytes(const struct account *account)
{
	uint64_t bytes = 0;

	for (enum usage_kind kind = 0; kind < USAGE_KINDS; kind++)
		bytes += account->total.local_bytes[kind];
	return bytes;
}

static bool is_empty(const struct account *account)
{
	return !account_local_bytes(account) && !account->total.remote_bytes;
}

struct account *account_hold(struct account *account)
{
	account->references++;
	return account;
}

void account_release(struct engine *engine, struct account *account)
{
	struct accounts *accounts = accounts_of(engine);

	while (account && !--account->references && is_empty(account)) {
		struct account *parent = account->parent;

		accounts->bounds -= account->max_size != 0;
		accounts->policy_entries -= account->policy_entries;
		table_remove(&accounts->by_ino, &account->by_ino);
		list_remove(&account->link);
		list_remove(&account->sibling_link);
		account_free(account);
		account = parent;
	}
}

void account_needs_room(struct engine *engine, struct account *bound)
{
	if (!list_linked(&bound->local_link))
		list_append(&accounts_of(engine)->local_due, &account_hold(bound)->local_link);
	timer_wake(engine, TIMER_QUOTAS, 0);
}

/* Applies what follows from an account's total and its bounds. */
static void review(struct engine *engine, struct account *account)
{
	bool hold = account->dir && !is_empty(account);

	if (hold && !account->holds_dir)
		node_hold(account->dir);
	else if (!hold && account->holds_dir)
		node_release(account->dir);
	account->holds_dir = hold;
	if (account->max_size && account_local_bytes(account) > account->max_size &&
	    !list_linked(&account->local_link) &&
	    (account->total.local_bytes[USAGE_DROPPABLE] || !account->warned))
		account_needs_room(engine, account);
	if (account->remote_size && account->total.remote_bytes > account->remote_size &&
	    !list_linked(&account->remote_link) && engine->remote && !engine->read_only) {
		list_append(&accounts_of(engine)->remote_due, &account_hold(account)->remote_link);
		timer_wake(engine, TIMER_REMOTE_SIZE, 0);
	}
}

void account_add(struct engine *engine, struct account *account, const struct usage *usage,
                 uint64_t sign)
{
	int64_t arrived = (int64_t)(sign * usage->remote_bytes);

	for (; account; account = account->parent) {
		usage_add(&account->total, usage, sign);
		review(engine, account);
		if (!account->remote_size || arrived <= 0 ||
		    (account->turnover += (uint64_t)arrived) < account->remote_size / 8)
			continue;
		account->turnover = 0;
		accounts_of(engine)->turned_over = true;
		timer_wake(engine, TIMER_REMOTE_SIZE, 0);
	}
}

void account_restart_scan(struct account *account, int64_t end)
{
	account->scan = (struct account_scan){.end = end};
	for (; account; account = account->parent)
		account->scan.below = true;
}

struct account *account_next_within(const struct account *top, struct account *account,
                                    bool descend)
{
	if (descend && !list_empty(&account->children))
		return CONTAINER_OF(account->children.next, struct account, sibling_link);
	for (; account != top; account = account->parent)
		if (account->sibling_link.next != &account->parent->children)
			return CONTAINER_OF(account->sibling_link.next, struct account,
			                    sibling_link);
	return NULL;
}

void account_rescan(struct account *account, int64_t end)
{
	for (struct account *at = account; at; at = account_next_within(account, at, true))
		account_restart_scan(at, end);
}

static void move(struct engine *engine, struct account *account, struct account *parent)
{
	struct account *former = account->parent;

	account_add(engine, former, &account->total, SUBTRACT);
	list_remove(&account->sibling_link);
	account->parent = parent;
	if (parent)
		list_append(&account_hold(parent)->children, &account->sibling_link);
	account_add(engine, parent, &account->total, 1);
	account_rescan(account, engine_time(engine));
	account_release(engine, former);
}

static struct account *account_above(const struct account *account)
{
	return account->dir->parent ? account_of(account->dir->parent) : NULL;
}

/*
 * Nests the account as its directory is. Those above it may be waiting for a walk to do the same
 * (M3), and could then still be nested in this one, so the outermost that is out of place goes
 * first.
 */
static void nest(struct engine *engine, struct account *account)
{
	for (;;) {
		struct account *misplaced = NULL;

		for (struct account *at = account; at; at = account_above(at))
			if (at->parent != account_above(at))
				misplaced = at;
		if (!misplaced)
			return;
		move(engine, misplaced, account_above(misplaced));
	}
}

int dir_update_account(struct engine *engine, struct node *dir)
{
	bool active = dir->settings && dir->settings->given;
	struct account *account = dir->account ? dir->account : account_find(engine, dir->row.ino);

	if (!account && !active)
		return 0;
	if (!account && !(account = account_new(engine, dir->row.ino)))
		return -ENOMEM;
	if (!dir->account) {
		dir->account = account_hold(account);
		account->dir = dir;
	}
	uint64_t max_size = active ? dir->settings->max_size : 0;

	if (max_size != account->max_size) {
		accounts_of(engine)->bounds += (max_size != 0) - (account->max_size != 0);
		account->max_size = max_size;
		account->ceiling = 0;
		account->warned = false;
		account_rescan(account, engine_time(engine));
	}
	account->remote_size = active ? dir->settings->remote_size : 0;
	account->active = active;
	nest(engine, account);
	review(engine, account);
	return 0;
}

void accounts_note_walk(struct engine *engine, const struct node *dir)
{
	struct account *account = account_of(dir);

	if (bound_of(account))
		account_rescan(account, engine_time(engine));
	timer_wake(engine, TIMER_QUOTAS, 0);
}

static int take_stored(void *engine, uint64_t ino, const struct usage *usage)
{
	struct account *account = account_new(engine, ino);

	if (!account)
		return -ENOMEM;
	account->total = *usage;
	account_restart_scan(account, engine_time(engine));
	return 0;
}

int accounts_read(struct engine *engine)
{
	accounts_of(engine)->stored = catalog_has_usage(engine->catalog);
	return catalog_each_account(engine->catalog, take_stored, engine);
}

int accounts_load_dirs(struct engine *engine)
{
	/* With only one thread, nothing frees an account meanwhile. */
	assert(!engine->threads_running);
	each_account (account, engine) {
		struct node *dir;
		int err = account->dir ? 0 : node_get(engine, account->ino, &dir);

		/* A damaged row has been logged, and must not keep the rest from being served. */
		if (err && err != -ESTALE && err != -EUCLEAN)
			return err;
	}
	return 0;
}

int accounts_create(struct engine *engine)
{
	struct accounts *accounts = accounts_of(engine);

	list_init(&accounts->all);
	list_init(&accounts->local_due);
	list_init(&accounts->remote_due);
	return table_init(&accounts->by_ino);
}

void accounts_destroy(struct engine *engine)
{
	struct accounts *accounts = accounts_of(engine);

	for (struct list *link; (link = list_shift(&accounts->all));)
		account_free(CONTAINER_OF(link, struct account, link));
	table_free(&accounts->by_ino);
}
