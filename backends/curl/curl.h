/* What the backends that use libcurl share. */
#pragma once

#include "util/base.h"

#include <curl/curl.h>

/*
 * CURLOPT_QUICK_EXIT lets a cancelled call leave without joining a name look-up that hangs. It goes
 * by number, so that a build with headers from before 7.87 uses it on a newer library too.
 */
#define OPTION_QUICK_EXIT ((CURLoption)322)

/* Initialises the library, once in a process. */
MUST_CHECK int libcurl_start(void);
/* Sets a handle up for HTTP/1.1 inside the fleet, with no signals and no proxy. */
MUST_CHECK bool libcurl_go_direct(CURL *easy);
