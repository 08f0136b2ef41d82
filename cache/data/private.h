/* What only this module's files share. */
#pragma once

#include "cache/data/data.h"

/* download.c */

/* Downloads `count` pages from this one on, which have their charges. */
void page_start_download(struct engine *engine, struct page *page, uint32_t count, bool urgent);

/* load.c */

/* Returns with every page of a range, two at most, resident or a hole. Waits. */
MUST_CHECK int pages_load(struct engine *engine, const struct caller *caller, struct node *node,
                          uint32_t first, uint32_t end);
/* The end of a window, moved back so that the next one starts with a whole request. */
uint32_t read_ahead_end(const struct engine *engine, const struct node *node, uint32_t first,
                        uint32_t window);
