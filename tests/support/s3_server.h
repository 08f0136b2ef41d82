/* One S3 server of each kind for all the tests of a program, each of which is a process. */
#pragma once

#include "util/base.h"

/* The server's port, once `answers` says that it does. Starts it if no test has yet. */
int s3_server_port(const char *server, bool (*answers)(int port));
