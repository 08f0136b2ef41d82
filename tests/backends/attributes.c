/* The modes, owners and mtimes that objects carry. */
#include "backends/s3/reply.h"
#include "tests/backends/rig.h"

#include <sys/stat.h>

static const struct remote_attributes private = {REMOTE_ALL_ATTRIBUTES, S_IFREG | 0600, 1234, 5678,
                                                 1600000000 * SECOND + 5};

static const char *text_of(const struct remote_attributes *attributes)
{
	char text[4 * REMOTE_ATTRIBUTE_SIZE];

	remote_attributes_format(attributes, text);
	return strf("%s", text);
}

static const char *attributes_at(struct rig *rig, const char *key)
{
	struct remote_object object;

	call_succeeds(rig, remote_head(rig->remote, &rig->call, key, &object));
	assert_that(object.has_all_tags);
	return text_of(&object.tags.attributes);
}

TEST_EVERY_REMOTE(attributes_change_in_place_and_the_version_stays)
{
	const struct remote_retagging chmod = {
	        7, {REMOTE_ALL_ATTRIBUTES, S_IFREG | 0755, 1, 1, 1}, REMOTE_MODE};
	const uint64_t sizes[] = {0, 0, 100, PUTS_IN_PARTS};

	for (uint64_t i = 0; i < COUNT_OF(sizes); i++) {
		const char *key = i ? "f" : "d/";
		struct remote_source source = sample_source(&i, sizes[i]);
		struct remote_object stored, changed;

		source.tags.attributes = private;
		call_succeeds(rig,
		              remote_put(rig->remote, &rig->call, key, &source, NULL, &stored));
		assert_text(attributes_at(rig, key), "33152 1234 5678 1600000000.000000005");
		call_succeeds(rig, remote_copy_retagged(rig->remote, &rig->call, key, stored.etag,
		                                        sizes[i], key, &chmod, NULL, &changed));
		assert_text(attributes_at(rig, key), "33261 1234 5678 1600000000.000000005");
		assert_equal(changed.tags.checksum, stored.tags.checksum);
		if (!i)
			continue;
		assert_text(changed.etag, stored.etag);
		assert_ok(get_sample(rig->remote, &rig->call, key, stored.etag, i, 0, sizes[i]));
		call_succeeds(rig, remote_copy(rig->remote, &rig->call, key, stored.etag, sizes[i],
		                               "g", NULL, NULL));
		assert_text(attributes_at(rig, "g"), attributes_at(rig, key));
		assert_error(remote_copy_retagged(rig->remote, &rig->call, key, "old", sizes[i],
		                                  key, &chmod, NULL, NULL),
		             ESTALE);
	}
}

Test(attributes, a_copy_in_place_keeps_what_other_tools_stored)
{
	struct rig *rig = rig_on_mock();
	const struct remote_retagging chmod = {7, private, REMOTE_MODE};

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "HEAD", .status = 200,
	             .headers =
	                     "ETag: \"e\"\r\nContent-Type: text/html\r\nX-Amz-Meta-Tag: a b\r\n");
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .status = 200,
	             .body = "<CopyObjectResult><ETag>e</ETag></CopyObjectResult>");
	call_succeeds(rig, remote_copy_retagged(rig->remote, &rig->call, "f", "e", 0, "f", &chmod,
	                                        NULL, NULL));
	struct proxy_request copy;

	assert_that(proxy_logged(rig->proxy, proxy_count(rig->proxy, NULL, NULL) - 1, &copy));
	assert_contains(copy.headers, "content-type: text/html");
	assert_contains(copy.headers, "x-amz-meta-tag: a b");
	assert_contains(copy.headers, "x-amz-meta-mode: 33152");
}

Test(attributes, the_forms_of_s3fs_and_rclone_are_read)
{
	static const char *const cases[][2] = {
	        {"mode: 33184", "33184 - - -"},
	        {"Mode: 100640", "33184 - - -"},
	        {"mode: 0100640", "33184 - - -"},
	        {"mode: 16877", "16877 - - -"},
	        {"mode: 40755", "16877 - - -"},
	        {"mode: 41777", "17407 - - -"},
	        {"mode: 41471", "41471 - - -"},
	        {"mode: 493", "493 - - -"},
	        {"mode: rwxrwxrwx", "448 - - -"},
	        {"mode: 7777777777777777777777777", "448 - - -"},
	        {"uid: 1000", "- 1000 - -"},
	        {"uid: -1", "- - - -"},
	        {"gid: 4294967295", "- - - -"},
	        {"mtime: 1700000000", "- - - 1700000000.000000000"},
	        {"mtime: 1700000000.05", "- - - 1700000000.050000000"},
	        {"mtime: -0.1234567891", "- - - -0.123456789"},
	        {"mtime: 9223372036.9", "- - - -"},
	        {"mtime: 2023-11-14", "- - - -"},
	};

	for (size_t i = 0; i < COUNT_OF(cases); i++) {
		const char *line = strf("X-Amz-Meta-%s\r\n", cases[i][0]);
		struct reply_head head = {0};
		struct remote_attributes again;

		reply_head_line(&head, line, strlen(line));
		assert_text(text_of(&head.tags.attributes), cases[i][1]);
		remote_attributes_parse(&again, cases[i][1]);
		assert_text(text_of(&again), cases[i][1]);
	}
}
