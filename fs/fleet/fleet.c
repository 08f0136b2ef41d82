#include "fs/fleet/fleet.h"

#include "cache/admin.h"
#include "util/log.h"
#include "util/text.h"

#include <stdlib.h>
#include <sys/utsname.h>

static int probe_cluster(struct cluster *cluster, const struct cancel *cancel,
                         struct problem *problem)
{
	int err = cluster_probe(cluster, cancel, problem);

	if (err != -EAGAIN && err != -ETIMEDOUT)
		return err;
	log_warn("this mount serves without its peers until the cluster answers: %s",
	         problem->text);
	return 0;
}

int fleet_open(const struct options *options, const char *mountpoint, const struct cancel *probe,
               struct fleet **out, struct problem *problem)
{
	struct utsname machine;
	char name[CLUSTER_NAME_SIZE];
	const struct cluster_config config = {
	        .url = options->cluster,
	        .password_file = options->cluster_password_file,
	        .ca_file = options->cluster_ca,
	        .name = name,
	        .timeout = options->cluster_timeout,
	};

	if (!options->cluster) {
		if (options->peer_listen)
			log_warn("--peer-listen does nothing without --cluster: no peer is served");
		return 0;
	}
	text_format(name, sizeof(name), "%s:%s", uname(&machine) ? "" : machine.nodename,
	            mountpoint);

	struct fleet *fleet = calloc(1, sizeof(*fleet));

	if (!fleet)
		return problem_set(problem, -ENOMEM, "out of memory");
	fleet->options = options;

	int err = cluster_open(&config, &fleet->cluster, problem);

	if (!err && probe)
		err = probe_cluster(fleet->cluster, probe, problem);
	if (err)
		fleet_close(fleet);
	else
		*out = fleet;
	return err;
}

int fleet_listen(struct fleet *fleet, const struct descriptors *inherited, struct problem *problem)
{
	if (!fleet)
		return 0;

	const struct peer_config config = {
	        .cluster = fleet->cluster,
	        .listen = fleet->options->peer_listen,
	        .advertise = fleet->options->peer_advertise,
	        .tls_file = fleet->options->peer_tls,
	        .inherited = descriptors_find(inherited, "peers"),
	        .timeout = fleet->options->peer_timeout,
	};

	return peer_open(&config, &fleet->peers, problem);
}

void fleet_keep(const struct fleet *fleet, struct descriptors *kept)
{
	if (fleet)
		descriptors_add(kept, "peers", peer_socket(fleet->peers));
}

static void describe_tiers(void *context, struct cluster_member *self)
{
	const struct engine_room room = engine_room(context);

	self->usage.memory_used_bytes = room.memory_used;
	self->usage.memory_limit_bytes = room.memory_limit;
	self->usage.disk_used_bytes = room.disk_used;
	self->usage.disk_limit_bytes = room.disk_limit;
}

void fleet_start(struct fleet *fleet, struct engine *engine)
{
	if (fleet)
		cluster_set_describer(fleet->cluster, CLUSTER_PART_TIERS, describe_tiers, engine);
}

void fleet_stop(struct fleet *fleet)
{
	if (fleet)
		cluster_set_describer(fleet->cluster, CLUSTER_PART_TIERS, NULL, NULL);
}

void fleet_close(struct fleet *fleet)
{
	if (!fleet)
		return;
	peer_close(fleet->peers);
	cluster_close(fleet->cluster);
	free(fleet);
}
