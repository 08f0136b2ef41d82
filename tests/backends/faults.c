/* An S3 server that is slow, down or lying. */
#include "backends/s3/http.h"
#include "tests/backends/rig.h"

#include <time.h>

#define EMPTY_PAGE "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"

static struct rig *proxied(void)
{
	return rig_behind_proxy(test_bucket_create());
}

static int answer(struct rig *rig, int status, const char *headers, const char *body)
{
	return proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = status, .headers = headers,
	                    .body = body);
}

static const char *last_headers(struct rig *rig)
{
	struct proxy_request request;

	assert_that(proxy_logged(rig->proxy, proxy_count(rig->proxy, NULL, NULL) - 1, &request));
	return request.headers;
}

static int get_one_byte(struct rig *rig)
{
	return get_sample(rig->remote, &rig->call, "f", "tag", 1, 0, 1);
}

Test(faults, passing_errors_are_retried)
{
	const struct fault faults[] = {
	        {FAULT_REPLY, .status = 500, .body = S3_ERROR("InternalError")},
	        {FAULT_REPLY, .status = 503, .body = S3_ERROR("SlowDown")},
	        {FAULT_REPLY, .status = 429},
	        {FAULT_REPLY, .status = 400, .body = S3_ERROR("RequestTimeout")},
	        {FAULT_REPLY, .status = 200, .body = S3_ERROR("InternalError")},
	        {FAULT_REPLY, .status = 200, .body = "<html>Welcome to the guest network</html>"},
	        {.kind = FAULT_DROP},
	};
	struct rig *rig = proxied();

	for (size_t i = 0; i < COUNT_OF(faults); i++) {
		struct fault once = faults[i];

		once.times = 1;
		proxy_add(rig->proxy, &once);
		put_text(rig, "f", strf("%zu", i));
		proxy_add(rig->proxy, &once);
		assert_text(get_text(rig, "f"), strf("%zu", i));
		proxy_add(rig->proxy, &once);
		assert_text(list_keys(rig, (struct remote_listing){0}), "f");
		proxy_add(rig->proxy, &once);
		remove_key(rig, "f");
		assert_that(!test_bucket_has(rig->bucket, "f"));
	}
	assert_equal(stats_of(rig).retries, 4 * COUNT_OF(faults));
}

Test(faults, only_no_such_key_means_absent)
{
	static const struct {
		int status, error;
		const char *body;
	} replies[] = {
	        {404, ENOENT, S3_ERROR("NoSuchKey")},
	        {404, ENXIO, S3_ERROR("NoSuchBucket")},
	        {404, EAGAIN, "default backend - 404"},
	        {403, EACCES, S3_ERROR("AccessDenied")},
	        {403, EINVAL, S3_ERROR("InvalidObjectState")},
	        {400, EACCES, S3_ERROR("ExpiredToken")},
	        {400, EINVAL, S3_ERROR("InvalidArgument")},
	        {500, EAGAIN, S3_ERROR("NoSuchKey")},
	        {204, EAGAIN, NULL},
	};
	struct rig *rig = rig_on_mock();

	for (size_t i = 0; i < COUNT_OF(replies); i++) {
		proxy_heal(rig->proxy);
		answer(rig, replies[i].status, NULL, replies[i].body);
		assert_error(get_one_byte(rig), replies[i].error);
	}
}

Test(faults, a_reply_of_another_version_or_range_never_reaches_the_sink)
{
	static const struct {
		int status, error;
		const char *headers;
	} replies[] = {
	        {206, ESTALE, "ETag: \"other\"\r\nContent-Range: bytes 0-3/9\r\n"},
	        {206, EAGAIN, "ETag: \"tag\"\r\nContent-Range: bytes 4-7/9\r\n"},
	        {206, EAGAIN, "ETag: \"tag\"\r\nContent-Range: bytes 0-8/9\r\n"},
	        {206, EAGAIN, "ETag: \"tag\"\r\n"},
	        {206, EAGAIN, "Content-Range: bytes 0-3/9\r\n"},
	};
	struct rig *rig = rig_on_mock();

	for (size_t i = 0; i < COUNT_OF(replies); i++) {
		proxy_heal(rig->proxy);
		answer(rig, replies[i].status, replies[i].headers, "lies");
		assert_error(get_one_byte(rig), replies[i].error);
	}
}

static int place(void *context, uint64_t offset, const void *data, size_t length)
{
	memcpy((char *)context + offset, data, length);
	return 0;
}

Test(faults, a_server_that_ignores_the_range_still_gives_just_the_range)
{
	struct rig *rig = rig_on_mock();
	char got[] = "..........";
	const struct remote_sink sink = {place, got};

	answer(rig, 200, "ETag: \"tag\"\r\n", "0123456789");
	call_succeeds(rig, remote_get(rig->remote, &rig->call, "f", "tag", 3, 4, &sink, NULL));
	assert_text(got, "...3456...");
}

Test(faults, a_body_that_is_cut_off_is_resumed)
{
	struct rig *rig = proxied();

	put_sample(rig, "f", 1, MIB);
	proxy_inject(rig->proxy, .kind = FAULT_CUT, .times = 2);
	assert_ok(get_sample(rig->remote, &rig->call, "f", NULL, 1, 0, MIB));
	assert_contains(last_headers(rig), "if-match: ");
	if (!stats_of(rig).hedges)
		assert_equal(stats_of(rig).kinds[REMOTE_KIND_get].bytes_received, MIB);
	proxy_inject(rig->proxy, .kind = FAULT_CUT);
	assert_error(get_sample(rig->remote, &rig->call, "f", NULL, 1, 0, MIB), EAGAIN);
	assert_error(try_list(rig), EAGAIN);
}

Test(faults, a_slow_get_is_overtaken_by_a_second)
{
	const enum fault_kind kinds[] = {FAULT_HOLD, FAULT_STALL};
	struct rig *rig = proxied();
	struct remote_object object = put_sample(rig, "f", 1, 5 * MIB);

	for (size_t i = 0; i < COUNT_OF(kinds); i++) {
		uint64_t before = stats_of(rig).hedges;

		proxy_inject(rig->proxy, .kind = kinds[i], .times = 1);
		assert_ok(get_sample(rig->remote, &rig->call, "f", object.etag, 1, 7, 5 * MIB - 7));
		assert_that(stats_of(rig).hedges > before);
	}
	/* The second request fails too, after the first has been dropped. */
	proxy_inject(rig->proxy, .kind = FAULT_DELAY, .delay = WAIT_MAX, .times = 1);
	proxy_inject(rig->proxy, .kind = FAULT_CUT, .times = 1);
	assert_ok(get_sample(rig->remote, &rig->call, "f", object.etag, 1, 0, 5 * MIB));
}

Test(faults, a_body_damaged_on_the_way_is_not_stored)
{
	struct rig *rig = proxied();

	if (strcmp(rig->bucket->server, "moto") == 0)
		test_skip("moto does not check Content-MD5");
	int fault = proxy_inject(rig->proxy, .kind = FAULT_FLIP_REQUEST, .times = 1);

	put_sample(rig, "f", 1, MIB);
	assert_equal(proxy_hits(rig->proxy, fault), 1);
	assert_that(test_bucket_has_sample(rig->bucket, "f", 1, MIB));
}

Test(faults, an_unanswered_write_is_in_doubt_even_if_a_retry_succeeds)
{
	struct rig *rig = proxied();

	/* The first request uses a new connection. On a reused one, libcurl retries silently. */
	for (int i = 0; i < 2; i++) {
		proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .times = 1);
		put_text(rig, "f", "x");
		assert_that(rig->call.in_doubt);
	}
	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .times = 1);
	remove_key(rig, "f");
	assert_that(rig->call.in_doubt);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = 504, .times = 1);
	put_text(rig, "f", "x");
	assert_that(rig->call.in_doubt);
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .status = 503, .times = 1);
	put_text(rig, "f", "x");
	assert_that(!rig->call.in_doubt);
}

Test(faults, a_write_that_was_never_sent_is_not_in_doubt)
{
	struct rig *rig = rig_open((struct remote_config){
	        .url = "s3://bucket", .endpoint = strf("http://127.0.0.1:%d", refusing_port())});

	assert_error(try_put_text(rig, "f", "x"), EAGAIN);
	assert_that(!rig->call.in_doubt);
	assert_error(remote_probe(rig->remote, &rig->call), EAGAIN);
	assert_contains(rig->call.problem.text, "cannot reach http://127.0.0.1:");
}

Test(faults, a_header_with_a_line_break_is_named_and_never_sent)
{
	struct proxy *server = proxy_start(0);
	struct http_pool *pool;

	assert_ok(http_pool_new(NULL, &pool));
	for (const char *const *value = WORDS("a\rb", "a\nb"); *value; value++) {
		struct http_transfer transfer = {
		        .method = "GET", .direct = true, .stall_timeout = WAIT_MAX};

		buffer_add_text(&transfer.url, proxy_endpoint(server));
		http_add_header(&transfer, "if-match", *value);
		assert_error(http_run(pool, &transfer, NULL), EINVAL);
		assert_contains(transfer.reason, "if-match header has a line break");
		http_release(&transfer);
	}
	assert_equal(proxy_count(server, NULL, NULL), 0);
	http_pool_free(pool);
}

Test(faults, a_held_write_outwaits_a_read_and_trips_the_breaker)
{
	struct rig *rig = proxied();

	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "PUT");
	struct background_put *put = put_in_background(rig, "f", 1000);

	wait_until(proxy_count(rig->proxy, "PUT", NULL) == 1 && remote_failing(rig->remote));
	proxy_inject(rig->proxy, .kind = FAULT_HOLD, .methods = "HEAD", .times = 1);
	assert_error(try_head(rig, "f"), ENOENT); /* from the attempt after the one that stalled */
	assert_that(!put->done);
	proxy_heal(rig->proxy);
	assert_ok(await_put(put));
	assert_that(!put->call.in_doubt && !remote_failing(rig->remote));
	assert_equal(proxy_count(rig->proxy, "PUT", NULL), 1);
}

Test(faults, a_cancelled_write_is_in_doubt)
{
	struct rig *rig = rig_on_mock();

	proxy_inject(rig->proxy, .kind = FAULT_HOLD);
	struct background_put *put = put_in_background(rig, "f", 1000);

	wait_until(proxy_count(rig->proxy, "PUT", NULL) == 1);
	put->cancelled = true;
	assert_error(await_put(put), EINTR);
	assert_that(put->call.in_doubt);
}

Test(faults, the_breaker_trips_at_the_third_failure_and_closes_at_a_good_reply)
{
	struct rig *rig = rig_on_mock();

	for (int i = 0; i < 3; i++) {
		assert_that(!remote_failing(rig->remote));
		assert_error(get_one_byte(rig), EAGAIN);
	}
	assert_that(remote_failing(rig->remote));
	answer(rig, 404, NULL, S3_ERROR("NoSuchKey"));
	assert_error(get_one_byte(rig), ENOENT);
	assert_that(!remote_failing(rig->remote));
}

static unsigned times_logged(const char *words)
{
	unsigned count = 0;

	for (const char *at = read_text(scratch_path("log")); (at = strstr(at, words)); at++)
		count++;
	return count;
}

Test(faults, the_breaker_logs_one_line_each_way)
{
	struct rig *rig = rig_on_mock();

	for (int i = 0; i < 5; i++)
		assert_error(get_one_byte(rig), EAGAIN);
	assert_equal(times_logged("the remote is failing"), 1);
	assert_equal(times_logged(proxy_endpoint(rig->proxy)), 1);
	assert_equal(times_logged("the remote works again"), 0);
	answer(rig, 404, NULL, S3_ERROR("NoSuchKey"));
	for (int i = 0; i < 2; i++)
		assert_error(get_one_byte(rig), ENOENT);
	assert_equal(times_logged("the remote works again"), 1);
}

Test(faults, silence_trips_the_breaker_though_each_caller_gives_up_early)
{
	struct rig *rig = rig_on_mock();

	proxy_inject(rig->proxy, .kind = FAULT_HOLD);
	for (int i = 0; i < 100 && !remote_failing(rig->remote); i++) {
		limit_calls(rig, 500 * MILLISECOND);
		assert_error(get_one_byte(rig), ETIMEDOUT);
	}
	assert_that(remote_failing(rig->remote));
	assert_equal(times_logged("the remote is failing"), 1);
}

Test(faults, an_error_inside_a_200_does_not_complete_or_copy)
{
	struct rig *rig = proxied();
	struct fault lie = {FAULT_REPLY, "POST",        "uploadId=",
	                    .times = 2,  .status = 200, .body = "\n  " S3_ERROR("InternalError")};
	int fault = proxy_add(rig->proxy, &lie);

	put_sample(rig, "big", 1, PUTS_IN_PARTS);
	assert_equal(proxy_hits(rig->proxy, fault), 2);
	assert_that(test_bucket_has_sample(rig->bucket, "big", 1, PUTS_IN_PARTS));
	struct remote_object small = put_text(rig, "small", "x");

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "PUT", .status = 200,
	             .body = lie.body);
	assert_error(remote_copy(rig->remote, &rig->call, "small", small.etag, 1, "to", NULL, NULL),
	             EAGAIN);
}

Test(faults, a_completion_whose_answer_was_lost_is_recognised)
{
	struct rig *rig = proxied();

	proxy_inject(rig->proxy, .kind = FAULT_DROP_REPLY, .methods = "POST",
	             .target = "uploadId=", .times = 1);
	struct remote_object object = put_sample(rig, "f", 1, PUTS_IN_PARTS);

	assert_that(rig->call.in_doubt);
	assert_ok(get_sample(rig->remote, &rig->call, "f", object.etag, 1, PART, 100));

	/* The older object has the same size and tags, and is still not this upload's. */
	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "POST",
	             .target = "uploadId=", .status = 404, .body = S3_ERROR("NoSuchUpload"));
	assert_error(await_put(put_in_background(rig, "f", PUTS_IN_PARTS)), EAGAIN);
}

Test(faults, an_upload_that_cannot_be_aborted_stays_in_the_journal)
{
	struct rig *rig = proxied();

	proxy_inject(rig->proxy, .kind = FAULT_DROP, .target = "uploadId=");
	struct background_put *put = put_in_background(rig, "f", PUTS_IN_PARTS);

	assert_error(await_put(put), EAGAIN);
	assert_that(!put->call.in_doubt, "a part cannot become an object");
	assert_equal(put->journal->ended, 0);
	assert_equal(test_bucket_unfinished_uploads(rig->bucket), 1);
	assert_equal(test_bucket_unfinished_uploads(test_bucket_create()), 0);
	proxy_heal(rig->proxy);
	call_succeeds(rig, remote_abort(rig->remote, &rig->call, "f", put->journal->id));
	assert_equal(test_bucket_unfinished_uploads(rig->bucket), 0);
}

Test(faults, a_stuck_large_upload_leaves_a_slot_for_others)
{
	struct rig *rig = proxied();
	struct proxy *proxy = rig->proxy;

	rig->config.upload_workers = 3;
	rig = rig_open(rig->config);
	proxy_inject(proxy, .kind = FAULT_HOLD, .target = "partNumber=");
	struct background_put *large = put_in_background(rig, "large", 4 * PART);

	wait_until(proxy_count(proxy, "PUT", "partNumber=") == 2);
	put_sample(rig, "small", 2, MIB);
	assert_equal(proxy_count(proxy, "PUT", "partNumber="), 2);
	large->cancelled = true;
	assert_error(await_put(large), EINTR);
	assert_equal(large->journal->ended, 0); /* the held parts may land after the abort */
}

Test(faults, upload_workers_bounds_large_bodies_but_not_small_ones)
{
	struct rig *rig = proxied();
	struct proxy *proxy = rig->proxy;
	struct background_put *puts[4];

	rig->config.upload_workers = 2;
	rig = rig_open(rig->config);
	proxy_inject(proxy, .kind = FAULT_HOLD, .target = "/held");
	for (size_t i = 0; i < COUNT_OF(puts); i++)
		puts[i] = put_in_background(rig, strf("held%zu", i), MIB);
	wait_until(proxy_count(proxy, "PUT", "/held") == 2);
	put_text(rig, "note", "x");
	assert_equal(proxy_count(proxy, "PUT", "/held"), 2);
	proxy_heal(proxy);
	for (size_t i = 0; i < COUNT_OF(puts); i++)
		assert_ok(await_put(puts[i]));
}

Test(faults, deletions_fall_back_to_one_request_each)
{
	struct rig *rig = proxied();
	const char *keys[] = {"a", "b", "c"};
	int results[COUNT_OF(keys)];

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "POST", .status = 501,
	             .body = S3_ERROR("NotImplemented"));
	for (int round = 0; round < 2; round++) {
		put_text(rig, "b", "x");
		call_succeeds(rig, remote_remove(rig->remote, &rig->call, keys, 3, results));
		assert_text(test_bucket_files(rig->bucket), "");
	}
	assert_equal(proxy_count(rig->proxy, "POST", NULL), 1);
}

Test(faults, each_key_of_a_batch_has_its_own_result)
{
	struct rig *rig = rig_on_mock();
	const char *keys[] = {"gone", "denied", "again"};
	int results[COUNT_OF(keys)];

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .methods = "POST", .status = 200,
	             .body = "<DeleteResult>"
	                     "<Error><Key>kv/denied</Key><Code>AccessDenied</Code></Error>"
	                     "<Error><Key>kv/again</Key><Code>InternalError</Code></Error>"
	                     "</DeleteResult>");
	assert_error(remote_remove(rig->remote, &rig->call, keys, 3, results), EACCES);
	assert_ok(results[0]);
	assert_error(results[1], EACCES);
	assert_error(results[2], EAGAIN);
	assert_equal(proxy_count(rig->proxy, "DELETE", NULL),
	             proxy_count(rig->proxy, "DELETE", "/kv/again"));
}

Test(faults, a_doubtful_page_is_never_shown)
{
#define ENTRY "<Contents><Key>kv/a</Key><Size>1</Size><ETag>e</ETag></Contents>"
	const char *pages[] = {
	        "<ListBucketResult>" ENTRY,
	        "<ListBucketResult>" ENTRY "</ListBucketResult>",
	        "<ListBucketResult>" ENTRY "<IsTruncated>true</IsTruncated></ListBucketResult>",
	        "<ListBucketResult>" ENTRY "<Contents><Key>outside</Key><Size>1</Size></Contents>"
	        "<IsTruncated>false</IsTruncated></ListBucketResult>",
	        "<ListBucketResult>" ENTRY "<Contents><Key>kv/b</Key><Size>-1</Size></Contents>"
	        "<IsTruncated>false</IsTruncated></ListBucketResult>",
	        "<ListAllMyBucketsResult/>",
	        "<!DOCTYPE a [<!ENTITY b 'c'>]>" EMPTY_PAGE,
	        strf("%*s" EMPTY_PAGE, (int)(9 * MIB), ""),
	};
	struct rig *rig = rig_on_mock();

	for (size_t i = 0; i < COUNT_OF(pages); i++) {
		proxy_heal(rig->proxy);
		answer(rig, 200, NULL, pages[i]);
		assert_error(try_list(rig), EAGAIN);
	}
}

Test(faults, requests_are_signed_by_the_time_of_a_server_that_refuses_ours)
{
	struct rig *rig = rig_on_mock();
	const char *date = "Date: Wed, 01 Jan 2070 12:00:00 GMT\r\n";

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .header = "x-amz-date: 20700101T120",
	             .status = 200, .headers = date, .body = EMPTY_PAGE);
	int refusal = answer(rig, 403, date, S3_ERROR("RequestTimeTooSkewed"));

	assert_ok(try_list(rig));
	assert_ok(try_list(rig));
	assert_equal(proxy_hits(rig->proxy, refusal), 1);
	time_t now = (time_t)(remote_clock(rig->remote) / SECOND);

	assert_equal(gmtime(&now)->tm_year + 1900, 2070);
}

Test(faults, a_reply_that_comes_late_does_not_set_the_clock_back)
{
	struct rig *rig = rig_on_mock();
	time_t now = time(NULL);
	char date[64];

	assert_that(strftime(date, sizeof(date), "Date: %a, %d %b %Y %T GMT\r\n", gmtime(&now)));
	proxy_inject(rig->proxy, .kind = FAULT_DELAY, .delay = 3 * SECOND);
	answer(rig, 200, date, EMPTY_PAGE);
	assert_ok(try_list(rig));
	int64_t before = clock_wall();

	assert_that(remote_clock(rig->remote) > before - 2 * SECOND);
}

Test(faults, a_redirect_names_the_region)
{
	struct rig *rig = rig_on_mock();

	proxy_inject(rig->proxy, .kind = FAULT_REPLY, .header = "/eu-north-1/s3/", .status = 200,
	             .body = EMPTY_PAGE);
	int redirect = answer(rig, 301, "x-amz-bucket-region: eu-north-1\r\n", NULL);

	assert_ok(try_list(rig));
	assert_ok(try_list(rig));
	assert_equal(proxy_hits(rig->proxy, redirect), 1);
}
