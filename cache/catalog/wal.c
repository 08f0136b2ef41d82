/* Syncing and checkpointing the WAL. */
#include "cache/catalog/private.h"

#include "util/blocking.h"
#include "util/text.h"

#include <inttypes.h>
#include <unistd.h>

int catalog_health(const struct catalog *catalog)
{
	return catalog->sync_failed ? -EIO : 0;
}

int catalog_sync(struct catalog *catalog)
{
	assert_may_block();
	if (fdatasync(catalog->log_fd))
		return catalog_note_failed_sync(catalog, -errno);
	return catalog_health(catalog);
}

uint64_t catalog_log_size(const struct catalog *catalog)
{
	return catalog->log_size;
}

int catalog_checkpoint(struct catalog *catalog)
{
	assert_may_block();
	int err = catalog_health(catalog);

	readers_end_views(catalog);
	return err ? err
	           : catalog_execute(catalog, catalog->checkpointer,
	                             "PRAGMA wal_checkpoint(PASSIVE)");
}

int catalog_reset_log(struct catalog *catalog, uint64_t keep)
{
	assert_may_block();
	char sql[128];
	int err = catalog_health(catalog);

	readers_end_views(catalog);
	/*
	 * The first write after a complete checkpoint restarts the WAL, and pays for a sync. This
	 * one changes nothing, and spares the next commit that cost.
	 */
	text_format(sql, sizeof(sql), "PRAGMA journal_size_limit = %" PRIu64 ";" SET_APPLICATION_ID,
	            keep);
	return err ? err : catalog_execute(catalog, catalog->writer, sql);
}
