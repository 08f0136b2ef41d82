/* A libcurl at run time that is older than the one that tierfs was built with. */
#include "tests/backends/rig.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <stdarg.h>

#define OPTION_QUICK_EXIT 322 /* older headers have no name for it */

static _Thread_local int unknown_option;

/* Stands in for libcurl's throughout this program. Every option's value fits in a pointer. */
CURLcode(curl_easy_setopt)(CURL *curl, CURLoption option, ...)
{
	CURLcode (*real)(CURL *, CURLoption, ...) = dlsym(RTLD_NEXT, "curl_easy_setopt");
	va_list arguments;

	va_start(arguments, option);
	void *value = va_arg(arguments, void *);

	va_end(arguments);
	return (int)option == unknown_option ? CURLE_UNKNOWN_OPTION : real(curl, option, value);
}

Test(libcurl, an_option_that_only_tunes_may_be_unknown)
{
	static const int options[] = {OPTION_QUICK_EXIT, CURLOPT_MAXAGE_CONN, CURLOPT_TCP_KEEPALIVE,
	                              CURLOPT_UPLOAD_BUFFERSIZE, CURLOPT_BUFFERSIZE};
	struct rig *rig = rig_on_bucket(test_bucket_create());

	for (size_t i = 0; i < COUNT_OF(options); i++) {
		unknown_option = options[i];
		put_text(rig, "f", "text");
		assert_text(get_text(rig, "f"), "text");
	}
}

Test(libcurl, a_needed_option_that_is_unknown_is_named)
{
	struct rig *rig = rig_on_bucket(test_bucket_create());

	unknown_option = CURLOPT_PATH_AS_IS;
	assert_error(try_list(rig), EINVAL);
	assert_contains(rig->call.problem.text, "CURLOPT_PATH_AS_IS");
}
