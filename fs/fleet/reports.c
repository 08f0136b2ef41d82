/* What `tierctl status`, `peers` and `doctor` and the metrics say about the fleet. */
#include "fs/fleet/fleet.h"

#include "backends/health.h"
#include "util/message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define PAGE_MEMBERS 128
#define PAGE_BYTES (48 * KIB)
#define PROBE_TIMEOUT (4 * SECOND)

void fleet_measure(const struct fleet *fleet, struct fleet_figures *out)
{
	struct cluster_stats stats;

	*out = (struct fleet_figures){0};
	if (!fleet)
		return;
	cluster_stats(fleet->cluster, &stats);
	peer_stats(fleet->peers, &out->peers);
	out->cluster_shards = stats.shards;
	out->cluster_shards_down = stats.shards_down;
	out->cluster_joined = cluster_is_up(fleet->cluster);
	out->cluster_round_trips = stats.round_trips;
	out->cluster_commands = stats.commands;
	out->cluster_failures = stats.failures;
	out->peers_failing = out->peers.failing;
	out->problem = stats.problem;
}

static json_t *text_or_null(const char *text)
{
	return text[0] ? message_text(text) : json_null();
}

/* JSON's numbers cannot hold all 64 bits. */
static json_t *id_json(uint64_t id)
{
	return json_sprintf("%016" PRIx64, id);
}

/* Releases the object and returns NULL if a field could not be added to it. */
static json_t *unless_failed(json_t *object, int failed)
{
	if (!failed)
		return object;
	json_decref(object);
	return NULL;
}

static json_t *peer_figures_json(const struct peer_stats *stats)
{
	json_t *object = json_pack("{so}", "failing", message_count(stats->failing));
	int failed = 0;

#define X(name, help) failed |= json_object_set_new(object, #name, message_count(stats->name));
	PEER_STATS(X)
#undef X
	return unless_failed(object, failed);
}

json_t *fleet_status_json(const struct fleet *fleet)
{
	struct cluster_member self = {0};
	struct fleet_figures now;

	if (!fleet)
		return json_null();
	fleet_measure(fleet, &now);
	peer_describe(fleet->peers, &self);
	/* clang-format off */
	return json_pack("{so sb so so sb so so so so so so so}",
	        "url", message_text(cluster_url(fleet->cluster)),
	        "joined", now.cluster_joined != 0,
	        "member", id_json(cluster_self(fleet->cluster)),
	        "address", text_or_null(self.address),
	        "tls", fleet->options->peer_tls != NULL,
	        "shards", message_count(now.cluster_shards),
	        "shards_down", message_count(now.cluster_shards_down),
	        "round_trips", message_count(now.cluster_round_trips),
	        "commands", message_count(now.cluster_commands),
	        "failures", message_count(now.cluster_failures),
	        "problem", text_or_null(now.problem.text),
	        "peers", peer_figures_json(&now.peers));
	/* clang-format on */
}

/* Some of the members, and how each has answered a ping. */
struct page {
	struct cluster_member *all; /* the caller frees it */
	const struct cluster_member *members;
	size_t count, remaining; /* on this page, and from its start on */
	struct peer_health health[PAGE_MEMBERS];
};

static int by_id(const void *left, const void *right)
{
	const struct cluster_member *a = left, *b = right;

	return (a->id > b->id) - (a->id < b->id);
}

static int read_page(const struct fleet *fleet, uint64_t after, const struct cancel *cancel,
                     struct page *page, struct problem *problem)
{
	struct cluster_stats stats;
	int err = cluster_members(fleet->cluster, cancel, &page->all, &page->remaining);

	if (err) {
		cluster_stats(fleet->cluster, &stats);
		return problem_set(problem, err, "cannot list the members of %s: %s",
		                   cluster_url(fleet->cluster),
		                   stats.problem.text[0]          ? stats.problem.text
		                   : cluster_self(fleet->cluster) ? "it does not answer"
		                                                  : "this mount has yet to join");
	}
	qsort(page->all, page->remaining, sizeof(*page->all), by_id);
	for (page->members = page->all; page->remaining && page->members->id <= after;
	     page->members++)
		page->remaining--;
	page->count = min_u64(page->remaining, PAGE_MEMBERS);
	peer_ping(fleet->peers, page->members, page->count, cancel, page->health);
	return 0;
}

static json_t *member_json(const struct fleet *fleet, const struct cluster_member *member,
                           const struct peer_health *health)
{
	bool serves = member->address[0];
	const char *state = !serves                                     ? "reader"
	                    : health->err                               ? "unreachable"
	                    : peer_is_failing(fleet->peers, member->id) ? "failing"
	                                                                : "ok";
	/* clang-format off */
	json_t *object = json_pack("{so so so sb sb ss so so}",
	        "id", id_json(member->id),
	        "name", message_text(member->name),
	        "address", text_or_null(member->address),
	        "tls", member->pin[0] != '\0',
	        "self", member->id == cluster_self(fleet->cluster),
	        "health", state,
	        "why", text_or_null(serves ? health->why : ""),
	        "round_trip_seconds",
	        health->err ? json_null() : json_real((double)health->round_trip / (double)SECOND));
	/* clang-format on */
	int failed = 0;

#define X(name) failed |= json_object_set_new(object, #name, message_count(member->usage.name));
	CLUSTER_USAGE(X)
#undef X
	return unless_failed(object, failed);
}

int fleet_list(const struct fleet *fleet, uint64_t after, const struct cancel *cancel, json_t **out,
               struct problem *problem)
{
	struct page page = {0};
	size_t listed = 0, bytes = 0;

	if (!fleet)
		return problem_set(problem, -EINVAL,
		                   "this mount is in no cluster; join one with "
		                   "tierctl restart PATH --cluster URL --peer-listen ADDRESS:PORT");

	int err = read_page(fleet, after, cancel, &page, problem);

	if (err)
		return err;

	json_t *members = json_array();

	for (; !err && listed < page.count && bytes < PAGE_BYTES; listed++) {
		json_t *member = member_json(fleet, &page.members[listed], &page.health[listed]);

		bytes += json_dumpb(member, NULL, 0, JSON_ENSURE_ASCII);
		err = json_array_append_new(members, member);
	}
	*out = unless_failed(
	        json_pack("{so sb}", "members", members, "more", listed < page.remaining), err);
	free(page.all);
	return *out ? 0 : -ENOMEM;
}

static void examine_own_address(const struct fleet *fleet, json_t *checks,
                                const struct cancel *cancel)
{
	struct cluster_member self = {.id = cluster_self(fleet->cluster)};
	struct peer_health health;

	peer_describe(fleet->peers, &self);
	peer_ping(fleet->peers, &self, 1, cancel, &health);
	if (!fleet->options->peer_listen)
		health_add(checks, "peer_address", VERDICT_SKIPPED,
		           "this mount serves no peer; give it --peer-listen");
	else if (!self.address[0])
		health_add(checks, "peer_address", VERDICT_FAILED,
		           "this machine's address is unknown; give it with --peer-advertise");
	else if (health.err)
		health_add(checks, "peer_address", VERDICT_FAILED, "%s: %s", self.address,
		           health.why);
	else
		health_add(checks, "peer_address", VERDICT_OK,
		           "%s answers here; tierctl peers on another node tries it from there",
		           self.address);
}

static void examine_others(const struct fleet *fleet, const struct page *page, json_t *checks)
{
	size_t asked = 0, silent = 0, example = 0;

	for (size_t i = 0; i < page->count; i++) {
		if (!page->members[i].address[0] ||
		    page->members[i].id == cluster_self(fleet->cluster))
			continue;
		asked++;
		if (page->health[i].err && !silent++)
			example = i;
	}
	if (silent)
		health_add(checks, "peers", silent == asked ? VERDICT_FAILED : VERDICT_WARNING,
		           "%zu of %zu cannot be read from, such as %s at %s: %s", silent, asked,
		           page->members[example].name, page->members[example].address,
		           page->health[example].why);
	else if (asked)
		health_add(checks, "peers", VERDICT_OK, "%zu of %zu answer", asked, asked);
	else
		health_add(checks, "peers", VERDICT_WARNING,
		           "no other member serves; give others --peer-listen and the same remote");
}

void fleet_examine(const struct fleet *fleet, json_t *checks, const struct cancel *cancel)
{
	const struct cancel probe = {clock_now() + PROBE_TIMEOUT, cancel->gone, cancel->context};
	struct fleet_figures now;
	struct problem problem;
	struct page page = {0};

	if (!fleet)
		return;
	if (cluster_probe(fleet->cluster, &probe, &problem) ||
	    read_page(fleet, 0, cancel, &page, &problem)) {
		health_add(checks, "cluster", VERDICT_FAILED, "%s", problem.text);
		return;
	}
	fleet_measure(fleet, &now);
	if (now.problem.text[0])
		health_add(checks, "cluster", VERDICT_FAILED, "%s", now.problem.text);
	else
		health_add(checks, "cluster", VERDICT_OK,
		           "%s answers; shards: %" PRIu64 ", members: %zu",
		           cluster_url(fleet->cluster), now.cluster_shards, page.remaining);
	examine_own_address(fleet, checks, cancel);
	examine_others(fleet, &page, checks);
	free(page.all);
}
