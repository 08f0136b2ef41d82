/* Signatures against the values that AWS publishes, and the parsers on their own. */
#include "backends/s3/reply.h"
#include "backends/s3/sigv4.h"
#include "tests/support/support.h"
#include "util/ini.h"

#define EMPTY_HASH "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

static const char *authorization(const struct sigv4_request *request)
{
	struct buffer out = {0};

	assert_ok(sigv4_authorization(request, &out));
	const char *text = strf("%s", buffer_text(&out));

	buffer_free(&out);
	return text;
}

Test(sigv4, get_vanilla_of_the_test_suite)
{
	char date[SIGV4_DATE_SIZE];
	const struct header headers[] = {{"x-amz-date", date},
	                                 {"host", "  example.amazonaws.com "}};
	const struct sigv4_request request = {"GET",
	                                      "/",
	                                      "",
	                                      headers,
	                                      2,
	                                      EMPTY_HASH,
	                                      date,
	                                      "us-east-1",
	                                      "service",
	                                      "AKIDEXAMPLE",
	                                      "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY"};

	sigv4_date(1440938160 * SECOND, date);
	assert_text(
	        authorization(&request),
	        "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20150830/us-east-1/service/aws4_request, "
	        "SignedHeaders=host;x-amz-date, "
	        "Signature=5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31");
}

Test(sigv4, the_examples_of_the_s3_api_reference)
{
	static const struct {
		const char *method, *path, *query, *body;
		struct header own[2];
		const char *signature;
	} examples[] = {
	        {"GET",
	         "/test.txt",
	         "",
	         "",
	         {{"range", "bytes=0-9"}},
	         "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41"},
	        {"PUT",
	         "/test$file.text",
	         "",
	         "Welcome to Amazon S3.",
	         {{"x-amz-storage-class", "REDUCED_REDUNDANCY"},
	          {"date", "Fri, 24 May 2013 00:00:00 GMT"}},
	         "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd"},
	        {"GET",
	         "/",
	         "lifecycle=",
	         "",
	         {{0}},
	         "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543"},
	        {"GET",
	         "/",
	         "max-keys=2&prefix=J",
	         "",
	         {{0}},
	         "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"},
	};

	for (size_t i = 0; i < COUNT_OF(examples); i++) {
		char hash[SIGV4_HASH_SIZE];
		const char *date = "20130524T000000Z";
		const struct header *own = examples[i].own;
		const struct header headers[] = {{"host", "examplebucket.s3.amazonaws.com"},
		                                 {"x-amz-date", date},
		                                 {"x-amz-content-sha256", hash},
		                                 own[0],
		                                 own[1]};
		struct buffer path = {0};

		assert_ok(sigv4_hash(examples[i].body, strlen(examples[i].body), hash));
		buffer_add_path(&path, examples[i].path);
		const struct sigv4_request request = {examples[i].method,
		                                      path.data,
		                                      examples[i].query,
		                                      headers,
		                                      3U + !!own[0].name + !!own[1].name,
		                                      hash,
		                                      date,
		                                      "us-east-1",
		                                      "s3",
		                                      "AKIAIOSFODNN7EXAMPLE",
		                                      "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"};

		assert_contains(authorization(&request), examples[i].signature);
		buffer_free(&path);
	}
}

static const char *first_key(const char *encoding)
{
	const char *xml = strf("<ListBucketResult xmlns='n'><Contents><Key>a+b%%2Fc&#38;&lt;</Key>"
	                       "<Size>7</Size><ETag>&quot;e-2&#34;</ETag></Contents>%s"
	                       "<NextContinuationToken>t+%%41</NextContinuationToken>"
	                       "<IsTruncated>true</IsTruncated></ListBucketResult>",
	                       encoding);
	struct reply_page page;

	assert_ok(reply_page(xml, strlen(xml), &page));
	assert_equal(reply_page_count(&page), 1);
	assert_text(reply_page_entry(&page, 0)->object.etag, "e-2");
	assert_text(page.token, "t+%41");
	const char *key = strf("%s", reply_page_key(&page, 0));

	reply_page_free(&page);
	return key;
}

Test(replies, keys_are_decoded_only_if_the_page_says_so)
{
	assert_text(first_key("<EncodingType>url</EncodingType>"), "a b/c&<");
	assert_text(first_key(""), "a+b%2Fc&<");
}

Test(replies, times)
{
	assert_equal(reply_time("2015-08-30T12:36:00Z"), 1440938160 * SECOND);
	assert_equal(reply_time("2015-08-30T14:36:00.25+02:00"), 1440938160250 * MILLISECOND);
	assert_equal(reply_time("9999-12-31T23:59:59Z"), 0);
	assert_equal(reply_time("2015-08-30"), 0);
}

static int describe(void *context, const struct ini_entry *entry)
{
	const char **text = context;

	*text = strf("%s%u[%s]%s=%s|", *text, entry->line, entry->section, entry->name,
	             entry->value ? entry->value : "(none)");
	return 0;
}

static const char *entries(const char *text, size_t length)
{
	struct problem problem;
	const char *found = "";

	return ini_parse(text, length, "f", describe, &found, &problem) ? strf("%s", problem.text)
	                                                                : found;
}

#define ENTRIES(literal) entries(literal, sizeof(literal) - 1)

Test(ini, values_comments_and_line_numbers)
{
	assert_text(ENTRIES("a=1\r\n\r\n; b=2\r\n[ s ]\r\n flag # x=y\r\nc = d=e#f ;g"),
	            "1[]a=1|5[s]flag=(none)|6[s]c=d=e#f|");
	assert_text(ENTRIES("a = \" x # y \" # z\nb = 'p q' r # z\nc = it's\nd = # z\n"),
	            "1[]a= x # y |2[]b='p q' r|3[]c=it's|4[]d=|");
	assert_text(ENTRIES("\xff\xfe"
	                    "k\0=\0\xe9\0\r\0\n\0"),
	            "1[]k=é|");
	assert_contains(ENTRIES("a=1\n[open\n"), "f, line 2");
	assert_contains(ENTRIES("a=1\0"), "not a text file");
}
