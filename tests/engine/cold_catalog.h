/*
 * Makes every lookup that can be cold so. The engine keeps no idle node and builds no filter, and
 * each read of the catalog frees what it can and lets other threads run before its result is used.
 * TIERFS_COLD_CATALOG=1 does this for every engine test.
 */
#pragma once

/* Call before an engine starts. It lasts for the rest of the test. */
void make_catalog_cold(void);
