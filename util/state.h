/* Where this user's mounts keep their disk folders, unless told otherwise. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Gives /var/lib/tierfs for root, else $XDG_STATE_HOME/tierfs. False for a user with no home. */
bool state_folder(char out[PATH_MAX]);
