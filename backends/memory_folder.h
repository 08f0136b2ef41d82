/* Where the memory tier lives: finding, mounting and removing its folder. */
#pragma once

#include "backends/memory.h"

/* The file whose presence says that the folder belongs to a run that is not over. */
#define MEMORY_MARKER "valid"

/* Fills in every fact but `leases`, and opens the folder. */
MUST_CHECK int memory_folder_open(const struct memory_config *config, struct memory_facts *facts,
                                  int *fd, struct problem *problem);
/* Unmounts or removes the folder, which is empty and closed. */
void memory_folder_remove(const struct memory_facts *facts);
