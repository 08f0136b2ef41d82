/* What the files of cache/data/ call in each other. */
#pragma once

#include "cache/data/data.h"
#include "cache/data/download.h"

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

/* Queues the download of a run that begins with this page, which is charged. NULL without memory.
 */
struct download *download_start(struct engine *engine, struct page *page, bool urgent);
/* Adds the next page to the run, before the lock is released. */
void download_add(struct download *download, struct page *page);
/* From when the caller has been waiting in vain for the page, which may be NULL (D7). */
int64_t download_waiting_since(const struct engine *engine, const struct caller *caller,
                               const struct page *page);
/* Ends the downloads of a frozen node, however many others are queued before them. Waits. */
MUST_CHECK int downloads_stop(struct engine *engine, const struct caller *caller,
                              struct node *node);

/* Zeroes a range within one page. -ERESTART if the file has shrunk below `end` meanwhile. Waits. */
MUST_CHECK int content_write_zeros(struct engine *engine, const struct caller *caller,
                                   struct node *node, uint64_t offset, uint64_t end);
