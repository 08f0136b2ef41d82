/* Where the log's lines go. Only log.c uses this. */
#pragma once

#include <stdbool.h>

bool log_sink_is_syslog(void);
/* Writes or queues a line, which ends in a newline. Returns false if it had to be dropped. */
bool log_sink_put(const char *line);
