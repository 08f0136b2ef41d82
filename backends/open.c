#include "backends/open.h"

#include "backends/dir/dir.h"
#include "backends/s3/s3.h"

#include <string.h>
#include <strings.h>

static const struct remote_ops *const kinds[] = {&s3_ops, &dir_ops};

static int refuse_url(const char *url, struct problem *problem)
{
	if (strncasecmp(url, "http", 4) == 0)
		return problem_set(problem, -EINVAL,
		                   "--remote takes s3://bucket/prefix; "
		                   "give the server's address with --endpoint");
	if (url[0] == '/')
		return problem_set(problem, -EINVAL,
		                   "the remote '%s' is not a URL; for a folder, write file://%s",
		                   url, url);
	/* What comes before an @ may be a password. */
	return problem_set(problem, -EINVAL,
	                   "the remote '%s' is not understood; "
	                   "write s3://bucket/prefix or file:///dir",
	                   strchr(url, '@') ? strrchr(url, '@') : url);
}

int remote_open(const struct remote_config *config, struct remote **out, struct problem *problem)
{
	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		if (strncasecmp(config->url, kinds[i]->scheme, strlen(kinds[i]->scheme)) == 0)
			return remote_create(kinds[i], config, out, problem);
	return refuse_url(config->url, problem);
}
