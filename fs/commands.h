/* Carries out tierctl's requests. */
#pragma once

#include "fs/daemon.h"
#include "fs/request.h"

/* Root, and the user who mounted. */
bool commands_trust(const struct caller *caller);

/* Runs any request but `follow`, and answers on the socket. */
void commands_run(const struct daemon *daemon, const struct request *request,
                  const struct caller *peer, int socket);
/* Sends a request's last message. Releases the result, which is optional. */
void commands_finish(int socket, int err, const struct problem *problem, json_t *result);
