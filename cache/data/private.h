/* What the files of cache/data/ call in each other. */
#pragma once

#include "cache/data/data.h"

/* The length of a run from a remote that has proved quick. */
#define LONG_RUN_PAGES 16

/* Returns with each page of the range, which has two at most (D1), resident or a hole. Waits. */
MUST_CHECK int pages_load(struct engine *engine, const struct caller *caller, struct node *node,
                          uint32_t first, uint32_t end);
/* The same, and it verifies a small file again if a part had to be downloaded anew. Waits. */
MUST_CHECK int pages_load_verified(struct engine *engine, const struct caller *caller,
                                   struct node *node, uint32_t first, uint32_t end);
/* The end of a read-ahead window, moved back so that the next window starts with a whole run. */
uint32_t read_ahead_end(const struct engine *engine, const struct node *node, uint32_t first,
                        uint32_t window);
/* Queues the download of a run of `count` pages from this one on. The caller has charged them. */
void page_start_download(struct engine *engine, struct page *page, uint32_t count, bool urgent);

/* Sets NODE_FROZEN, once no other thread has it set. Fails only if the caller gives up. Waits. */
int node_freeze(struct engine *engine, const struct caller *caller, struct node *node);
void node_thaw(struct engine *engine, struct node *node);
/* Zeroes a range within one page. -ERESTART if the file has shrunk below `end` meanwhile. Waits. */
MUST_CHECK int content_write_zeros(struct engine *engine, const struct caller *caller,
                                   struct node *node, uint64_t offset, uint64_t end);
