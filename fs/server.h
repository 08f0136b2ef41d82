/* The server: the child of the keeper that runs the filesystem. */
#pragma once

/* Takes its orders from the keeper on `channel`, and returns the exit status. */
int server_run(int channel);
