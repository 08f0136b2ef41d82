/* The HTTP server of --metrics: Prometheus's text at /metrics, and a readiness check at /ready. */
#pragma once

#include "fs/daemon.h"

/* Listens on [ADDRESS:]PORT, and answers 503 until it is given a daemon. */
MUST_CHECK int metrics_open(const char *address, struct metrics **out, struct problem *problem);
/* The daemon must last until metrics_close(). */
void metrics_serve(struct metrics *metrics, const struct daemon *daemon);
void metrics_close(struct metrics *metrics);

/* As bound, with the real port if 0 was asked for. */
const char *metrics_address(const struct metrics *metrics);

/* The page itself, in metrics_page.c. */
void metrics_print(const struct daemon *daemon, FILE *out);
