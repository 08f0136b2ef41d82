#include "backends/s3/endpoint.h"

#include "backends/s3/environment.h"
#include "util/text.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define URL_SIZE 1024

/* A part that the URL lacks becomes empty. False if it does not fit. */
static bool get_part(CURLU *url, CURLUPart which, const char *lead, char *out, size_t size)
{
	char *part = NULL;

	out[0] = '\0';
	if (curl_url_get(url, which, &part, CURLU_NO_DEFAULT_PORT))
		return true;
	bool fits = text_format(out, size, "%s%s", lead, part);

	curl_free(part);
	return fits;
}

static bool split(const char *text, struct endpoint *out)
{
	CURLU *url = curl_url();
	bool valid = url && !strpbrk(text, " ?#") && !curl_url_set(url, CURLUPART_URL, text, 0) &&
	             get_part(url, CURLUPART_HOST, "", out->name, sizeof(out->name) - 64) &&
	             get_part(url, CURLUPART_PORT, ":", out->port, sizeof(out->port)) &&
	             get_part(url, CURLUPART_PATH, "", out->path, sizeof(out->path));

	curl_url_cleanup(url);
	for (size_t length = strlen(out->path); length && out->path[length - 1] == '/';)
		out->path[--length] = '\0';
	for (char *at = out->name; *at; at++)
		*at = (char)tolower((unsigned char)*at);
	return valid && out->name[0];
}

int endpoint_parse(const char *url, const char *origin, struct endpoint *out,
                   struct problem *problem)
{
	char text[URL_SIZE];
	bool fits = text_copy_trimmed(text, sizeof(text), url);

	*out = (struct endpoint){.secure = strncasecmp(text, "https://", 8) == 0};
	if (strchr(url, '@'))
		return problem_set(problem, -EINVAL,
		                   "%s has a user name in it; give keys in AWS_ACCESS_KEY_ID "
		                   "and AWS_SECRET_ACCESS_KEY instead",
		                   origin);
	if (!out->secure && strncasecmp(text, "http://", 7) != 0)
		return problem_set(problem, -EINVAL,
		                   "%s is '%s'; start it with https:// or http://", origin, text);
	if (!fits || !split(text, out))
		return problem_set(
		        problem, -EINVAL,
		        "%s is '%s', which is not a URL; write it like https://host:9000", origin,
		        text);
	return 0;
}

void endpoint_of_s3(const char *region, struct aws_variant variant, struct endpoint *out)
{
	*out = (struct endpoint){.secure = true};
	text_format(out->name, sizeof(out->name), "s3%s%s.%s.amazonaws.com%s",
	            variant.fips ? "-fips" : "", variant.dualstack ? ".dualstack" : "", region,
	            text_starts_with(region, "cn-") ? ".cn" : "");
}

void endpoint_of_sts(const char *region, struct aws_variant variant, struct endpoint *out)
{
	bool china = text_starts_with(region, "cn-");
	/* GovCloud's ordinary endpoint is its FIPS one. */
	bool fips = variant.fips && (variant.dualstack || !text_starts_with(region, "us-gov-"));
	const char *plain = china ? "amazonaws.com.cn" : "amazonaws.com";
	const char *dual = china ? "api.amazonwebservices.com.cn" : "api.aws";

	*out = (struct endpoint){.secure = true};
	text_format(out->name, sizeof(out->name), "sts%s.%s.%s", fips ? "-fips" : "", region,
	            variant.dualstack ? dual : plain);
}

bool endpoint_is_aws_s3(const struct endpoint *endpoint)
{
	static const char pattern[] =
	        "(^|\\.)s3(-fips|-accelerate)?(\\.dualstack)?([.-][a-z]{2}(-[a-z]+)+-[0-9]+)?"
	        "(\\.vpce)?\\.amazonaws\\.com(\\.cn)?$";
	regex_t hosts;

	if (!endpoint->secure || regcomp(&hosts, pattern, REG_EXTENDED | REG_NOSUB))
		return false;
	bool matches = regexec(&hosts, endpoint->name, 0, NULL, 0) == 0;

	regfree(&hosts);
	return matches;
}

const char *endpoint_scheme(const struct endpoint *endpoint)
{
	return endpoint->secure ? "https://" : "http://";
}

/* Whether the name is an IPv4 address in a network such as 10.0.0.0/8. */
static bool is_in_network(const char *name, const char *network)
{
	const char *slash = strchr(network, '/');
	unsigned long bits = slash ? strtoul(slash + 1, NULL, 10) : 0;
	char base_text[INET_ADDRSTRLEN];
	struct in_addr address, base;

	if (bits < 1 || bits > 32)
		return false;
	text_copy_part(base_text, sizeof(base_text), network, (size_t)(slash - network));
	return inet_pton(AF_INET, name, &address) == 1 &&
	       inet_pton(AF_INET, base_text, &base) == 1 &&
	       ntohl(address.s_addr ^ base.s_addr) >> (32 - bits) == 0;
}

bool endpoint_is_loopback(const struct endpoint *endpoint)
{
	return strcmp(endpoint->name, "localhost") == 0 || strcmp(endpoint->name, "[::1]") == 0 ||
	       is_in_network(endpoint->name, "127.0.0.0/8");
}

/* Whether one item of no_proxy matches the name, by libcurl's rule. */
static bool item_covers(const char *item, const char *name)
{
	size_t length = strlen(name);

	if (name[0] == '[')
		return strlen(item) == length - 2 && strncasecmp(item, name + 1, length - 2) == 0;
	if (strchr(item, '/'))
		return curl_version_info(CURLVERSION_NOW)->version_num >=
		               CURL_VERSION_BITS(7, 86, 0) &&
		       is_in_network(name, item);
	item += item[0] == '.';
	size_t tail = strlen(item);

	return tail && tail <= length && strcasecmp(name + length - tail, item) == 0 &&
	       (tail == length || name[length - tail - 1] == '.');
}

static bool is_exempt(const char *name)
{
	const char *list = variable("no_proxy") ? variable("no_proxy") : variable("NO_PROXY");
	char item[ENDPOINT_HOST_SIZE];

	if (list && strcmp(list, "*") == 0)
		return true;
	while (list && *list) {
		size_t length = strcspn(list, ", \t");

		text_copy_part(item, sizeof(item), list, length);
		if (item_covers(item, name))
			return true;
		list += length + (list[length] != '\0');
	}
	return false;
}

const char *endpoint_proxy_variable(const struct endpoint *endpoint)
{
	static const char *const plain[] = {"http_proxy", "all_proxy", "ALL_PROXY", NULL};
	static const char *const secure[] = {"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY",
	                                     NULL};
	const char *const *name = endpoint->secure ? secure : plain;

	while (*name && !variable(*name))
		name++;
	return *name && !is_exempt(endpoint->name) ? *name : NULL;
}
