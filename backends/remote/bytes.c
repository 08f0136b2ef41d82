/* Small objects, put from and fetched into memory. */
#include "backends/remote/remote.h"

#include <stdlib.h>
#include <string.h>

static int read_bytes(void *context, uint64_t offset, void *buffer, size_t length)
{
	memcpy(buffer, (const char *)context + offset, length);
	return 0;
}

int remote_put_bytes(struct remote *remote, struct remote_call *call, const char *key,
                     const void *data, size_t length, const struct remote_tags *tags,
                     struct remote_object *out)
{
	struct remote_source source = {.size = length, .read = read_bytes, .context = (void *)data};

	if (tags)
		source.tags = *tags;
	return remote_put(remote, call, key, &source, NULL, out);
}

struct bytes {
	char *data;
	size_t room;
};

static int make_room(struct bytes *bytes, size_t needed)
{
	if (needed <= bytes->room)
		return 0;
	size_t room = max_u64(needed, 2 * bytes->room);
	char *data = realloc(bytes->data, room);

	if (!data)
		return -ENOMEM;
	*bytes = (struct bytes){data, room};
	return 0;
}

static int write_bytes(void *context, uint64_t offset, const void *data, size_t length)
{
	struct bytes *bytes = context;
	int err = make_room(bytes, offset + length + 1);

	if (!err)
		memcpy(bytes->data + offset, data, length);
	return err;
}

int remote_get_bytes(struct remote *remote, struct remote_call *call, const char *key, size_t limit,
                     char **data, struct remote_object *out)
{
	struct bytes bytes = {calloc(1, 1), 1};
	struct remote_sink sink = {write_bytes, &bytes};
	struct remote_object unused;

	*data = NULL;
	if (!bytes.data)
		return problem_set(&call->problem, -ENOMEM, "out of memory");
	out = out ? out : &unused;
	int err = remote_get(remote, call, key, NULL, 0, limit, &sink, out);

	if (err) {
		free(bytes.data);
		return err;
	}
	bytes.data[out->size] = '\0';
	*data = bytes.data;
	return 0;
}
