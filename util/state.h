/* Where this user's mounts keep their disk folders, unless told otherwise. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* /var/lib/tierfs for root, else $XDG_STATE_HOME/tierfs. False for a user without a home. */
bool state_folder(char out[PATH_MAX]);
