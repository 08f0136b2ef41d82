/*
 * Letting the kernel keep hot files in its page cache, on a mount that has no passthrough. Their
 * reads then take no request, at the price of a second copy in memory.
 *
 *   copy           what the page cache holds of a file (struct kernel_copy)
 *   cached handle  one whose reads and writes go through the page cache
 *   hot            read from end to end a moment ago. Filling the page cache is slower than a
 *                  direct read, so a file that was only probed, or read long ago, gets no copy.
 *
 * The kernel empties a file's page cache at each open, unless the reply tells it not to.
 *
 * PC1  An open keeps the page cache only if the file has no writer, and has not changed since an
 *      open emptied that. Only a read through the handle of that open shows that it has done so.
 * PC2  While a file has a cached handle, every new writer is cached too. Some kernels leave old
 *      bytes in the page cache if a direct write meets a cached read.
 * PC3  A copy is charged to the memory budget. All copies together take at most a quarter of the
 *      memory that is not pinned, and they give way before a request would be refused memory.
 * PC4  The kernel is told to drop pages that are not charged, once it has closed the file. A drop
 *      waits for reads in progress, even through a direct handle's mapping, and no signal ends
 *      that wait. If the keeper were killed meanwhile, the mount would hang instead of ending.
 *
 * The call that makes a cached handle is engine_choose_caching(), in cache/engine.h.
 */
#pragma once

#include "cache/data/data.h"

/* Makes the handle a cached one. */
void page_cache_add_handle(struct handle *handle);
/* For every closing handle of ROUTE_DAEMON, once node->daemon_routes no longer counts it. */
void page_cache_remove_handle(struct handle *handle);
/* Ends the file's copy, if it has one. */
void page_cache_end_copy(struct engine *engine, struct resident_file *resident);
/*
 * Ends the copies that have lain unused or exceed their share, or `all`. Returns when to call
 * again, or 0. Waits.
 */
int64_t page_cache_expire(struct engine *engine, bool all);
/* The sum of the copies' charges. */
uint64_t page_cache_bytes(const struct engine *engine);
