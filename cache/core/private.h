/* What only this module's files share. */
#pragma once

#include "cache/core/threads.h"

/* threads.c */

/* NULL without memory. */
struct threads *threads_new(void);
