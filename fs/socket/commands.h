/* Carries out tierctl's requests. */
#pragma once

#include "fs/socket/control.h"
#include "fs/socket/request.h"

/* Returns true for root and for the user who mounted. */
bool caller_is_privileged(const struct caller *caller);

/* Runs any request but `follow`, and answers on the socket. */
void commands_run(const struct control_targets *targets, const struct request *request,
                  const struct caller *peer, int socket);
/* Sends a request's last message. `result` may be NULL, and its reference is taken over. */
void commands_send_result(int socket, int err, const struct problem *problem, json_t *result);
