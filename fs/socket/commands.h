/* Carries out tierctl's requests. */
#pragma once

#include "fs/socket/control.h"
#include "fs/socket/request.h"

/* Root, and the user who mounted. */
bool commands_trust(const struct caller *caller);

/* Runs any request but `follow`, and answers on the socket. */
void commands_run(const struct control_targets *targets, const struct request *request,
                  const struct caller *peer, int socket);
/* Sends a request's last message. Releases the result, which is optional. */
void commands_finish(int socket, int err, const struct problem *problem, json_t *result);
