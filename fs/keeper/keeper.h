/*
 * The keeper: the process that the user starts. It runs the filesystem in a child, the server, and
 * holds a copy of the descriptors that the server gives it: the kernel's connection, the listening
 * sockets, the locks and the shared memory. So the mount outlives any server, and the keeper hands
 * them to the next. It knows nothing of what they are, which lets it run the servers of later
 * releases, and it has no part in any request.
 *
 * A server is replaced in one way, whether it crashed, hung, or is being upgraded:
 *
 *   spawn()             prepared           go               ready
 *   -------> PREPARING ---------> PREPARED ----> STARTING --------> SERVING ---> RETIRING
 *                                          ^                           |
 *                                          |                           | stopping
 *                           once the last server is dead               v
 *                                                                   STOPPING
 *
 * If a server with new settings or a new program fails at any stage, the old ones are used again.
 *
 * keeper.c has that loop, channel.h the packets, child.c the child process, succession.c the socket
 * through which another keeper takes over, and link.c the server's end.
 */
#pragma once

#include "fs/options/options.h"

/* The argument that makes the program a server. Its channel's descriptor follows. */
#define SERVER_FLAG "--server-of-keeper="

/*
 * Runs until the mount has ended or has been taken over, and returns the exit status. `arguments`
 * are those that gave the options. `take_from` is a disk folder, or NULL without --take-over.
 */
int keeper_run(const struct options *options, const char *const *arguments, const char *take_from);
