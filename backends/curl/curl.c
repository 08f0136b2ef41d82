#include "backends/curl/curl.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>

static CURLcode library_state;

static void start_library(void)
{
	library_state = curl_global_init(CURL_GLOBAL_DEFAULT);
}

int libcurl_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, start_library);
	return library_state ? -ENOMEM : 0;
}

/* An older or smaller libcurl lacks some options that it can do without. */
static bool is_tolerable(CURLcode result)
{
	return !result || result == CURLE_UNKNOWN_OPTION || result == CURLE_NOT_BUILT_IN;
}

/* A program that the daemon starts, such as a credential_process, must not get the connection. */
static int close_on_exec(void *context, curl_socket_t socket, curlsocktype purpose)
{
	(void)context, (void)purpose;
	return fcntl(socket, F_SETFD, FD_CLOEXEC) ? CURL_SOCKOPT_ERROR : CURL_SOCKOPT_OK;
}

bool libcurl_go_direct(CURL *easy)
{
	return !curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L) &&
	       !curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
	       !curl_easy_setopt(easy, CURLOPT_SOCKOPTFUNCTION, close_on_exec) &&
	       is_tolerable(curl_easy_setopt(easy, CURLOPT_PROXY, "")) &&
	       is_tolerable(curl_easy_setopt(easy, OPTION_QUICK_EXIT, 1L));
}
