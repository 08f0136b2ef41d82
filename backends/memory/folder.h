/* Where the memory tier lives: finding, mounting and removing its folder. */
#pragma once

#include "backends/memory/memory.h"

/* Fills in every fact but `leases`, and opens and locks the folder. */
MUST_CHECK int memory_folder_open(const struct memory_config *config, struct memory_facts *facts,
                                  int *fd, struct problem *problem);
MUST_CHECK int memory_folder_mark_valid(int folder);
/* Recreates a folder that was removed, marks it valid, and logs the outcome. */
MUST_CHECK int memory_folder_remake(const struct memory_facts *facts, uint64_t owner, int *fd);
/* Unmounts or removes the folder, which is empty and closed. */
void memory_folder_remove(const struct memory_facts *facts);
