#include "fs/socket/request.h"

#include "util/text.h"

#include <stdlib.h>
#include <string.h>

/* A duration is limited so that adding it to the clock cannot overflow. */
#define MAX_DURATION (INT64_MAX / 2)

const char *request_tier_name(enum tier tier)
{
	static const char *const names[] = {
	        [TIER_MEMORY] = "memory", [TIER_DISK] = "disk", [TIER_REMOTE] = "remote"};

	return names[tier];
}

static enum tier find_tier(const char *name)
{
	for (enum tier tier = TIER_MEMORY; tier <= TIER_REMOTE; tier++)
		if (strcmp(name, request_tier_name(tier)) == 0)
			return tier;
	return TIER_NONE;
}

static enum command find_command(const char *name)
{
#define X(name) #name,
	static const char *const names[] = {REQUEST_COMMANDS(X)};
#undef X
	enum command command = 0;

	while (command < COMMAND_COUNT && strcmp(name, names[command]) != 0)
		command++;
	return command;
}

/*
 * An absent number gives -1. A field of the wrong type is an error here and below, because treating
 * "dry_run": 1 as absent would delete files.
 */
static bool get_number(const json_t *message, const char *name, int64_t max, int64_t *out)
{
	const json_t *field = json_object_get(message, name);

	*out = field ? json_integer_value(field) : -1;
	return !field || (json_is_integer(field) && *out >= 0 && *out <= max);
}

static bool get_switch(const json_t *message, const char *name, bool *out)
{
	const json_t *field = json_object_get(message, name);

	*out = json_is_true(field);
	return !field || json_is_boolean(field);
}

static bool get_bytes(const json_t *message, const char *name, char *out, size_t size)
{
	const json_t *field = json_object_get(message, name);

	return !field || message_get_bytes(field, out, size) == 0;
}

static bool get_arguments(const json_t *message, struct request *out)
{
	const json_t *words = json_object_get(message, "arguments");
	size_t used = 0;

	out->argument_count = json_array_size(words);
	if ((words && !json_is_array(words)) || out->argument_count > REQUEST_MAX_ARGUMENTS)
		return false;
	for (size_t i = 0; i < out->argument_count; i++) {
		if (used == sizeof(out->arguments) ||
		    message_get_bytes(json_array_get(words, i), out->arguments + used,
		                      sizeof(out->arguments) - used))
			return false;
		used += strlen(out->arguments + used) + 1;
	}
	return true;
}

static bool get_fields(const json_t *message, struct request *out)
{
	int64_t max_size = -1;
	bool valid =
	        get_bytes(message, "path", out->path, sizeof(out->path)) &&
	        get_bytes(message, "assignments", out->assignments, sizeof(out->assignments)) &&
	        get_bytes(message, "folder", out->folder, sizeof(out->folder)) &&
	        get_arguments(message, out) &&
	        get_number(message, "timeout", MAX_DURATION, &out->timeout) &&
	        get_number(message, "older_than", MAX_DURATION, &out->gc.older_than) &&
	        get_number(message, "max_size", INT64_MAX, &max_size) &&
	        get_switch(message, "pin", &out->pin) &&
	        get_switch(message, "no_wait", &out->no_wait) &&
	        get_switch(message, "placement", &out->placement) &&
	        get_switch(message, "repair", &out->repair) &&
	        get_switch(message, "by_use", &out->gc.by_use) &&
	        get_switch(message, "dry_run", &out->gc.dry_run);

	out->gc.max_size = max_size < 0 ? UINT64_MAX : (uint64_t)max_size;
	out->after = strtoull(message_get_text(message, "after"), NULL, 16);
	out->to = find_tier(message_get_text(message, "to"));
	return valid;
}

static bool is_complete(const struct request *request)
{
	switch (request->command) {
	case COMMAND_warm:
		return request->to == TIER_MEMORY || request->to == TIER_DISK;
	case COMMAND_evict:
		return request->to == TIER_DISK || request->to == TIER_REMOTE;
	case COMMAND_gc:
		return request->gc.older_than >= 0 || request->gc.max_size != UINT64_MAX;
	default:
		return true;
	}
}

int request_parse(const json_t *message, struct request *out, struct problem *problem)
{
	*out = (struct request){.command = find_command(message_get_text(message, "command"))};
	if (message_get_count(message, "version") != MESSAGE_VERSION ||
	    out->command == COMMAND_COUNT)
		return problem_set(
		        problem, -EPROTO,
		        "the daemon does not know this request; use the tierctl of tierfs %s",
		        TIERFS_VERSION);
	if (!get_fields(message, out) || !is_complete(out))
		return problem_set(problem, -EINVAL,
		                   "a field of the request is missing, too long or malformed");
	return 0;
}
