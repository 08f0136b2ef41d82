/* Every counter and gauge of the engine, declared once for status, JSON, metrics and the manual. */
#pragma once

#include <stdint.h>

/* X(name, help). Counters start at 0 with each mount and only grow. */
#define ENGINE_COUNTERS(X)                                                                        \
	X(memory_hits, "Files opened for reading that were in memory")                            \
	X(disk_hits, "Files opened for reading that needed the disk")                             \
	X(remote_hits, "Files opened for reading that needed the remote")                         \
	X(peer_hits, "Files opened for reading that a peer supplied")                             \
	X(misses, "Lookups of absent names, and opens of files that could not be had")            \
	X(passthrough_opens, "Files whose reads went straight to the memory tier")                \
	X(page_cache_opens, "Files whose reads went to a copy in the page cache")                 \
	X(written_bytes, "Bytes that clients wrote")                                              \
	X(read_bytes, "Bytes that clients read; a file read past the daemon counts once in full") \
	X(disk_written_bytes, "Bytes written to the disk tier")                                   \
	X(disk_read_bytes, "Bytes read from the disk tier")                                       \
	X(uploads, "Files uploaded or copied in the bucket")                                      \
	X(uploaded_bytes, "Bytes of files uploaded")                                              \
	X(upload_failures, "Uploads and deletions that failed and will be tried again")           \
	X(downloaded_bytes, "Bytes of files downloaded")                                          \
	X(peer_downloaded_bytes, "Bytes of files that came from peers, and passed their check")   \
	X(memory_evicted_bytes, "Bytes that left memory to make room")                            \
	X(disk_evictions, "Files that lost their local copies to make room, or by ttl")           \
	X(dropped_files, "Files of class cache that lost their only copy")                        \
	X(prefetch_used_bytes, "Bytes prefetched and then opened")                                \
	X(prefetch_wasted_bytes, "Bytes prefetched and evicted unread")                           \
	X(checksum_failures, "Pages and objects that failed their checksum")                      \
	X(disk_errors, "Failed reads and writes of the disk tier and the catalog")                \
	X(disk_skipped_bytes, "Bytes of cache files that --disk-writes kept off the drives")      \
	X(healed_files, "Files whose bad copy was replaced from another tier")                    \
	X(space_waits, "Requests that waited for memory or disk space")                           \
	X(space_refusals, "Requests refused with ENOSPC")                                         \
	X(quota_evictions, "Files that lost their local copies to a max-size")                    \
	X(quota_refusals, "Requests refused with EDQUOT")                                         \
	X(remote_evictions, "Objects that this mount deleted to keep a remote-size")              \
	X(listings, "Completed listings of the whole bucket")                                     \
	X(remote_changes, "Changes by other nodes and tools that were taken in")

#define ENGINE_GAUGES(X)                                                                           \
	X(files, "Files, directories and links in the catalog")                                    \
	X(open_files, "Open file handles")                                                         \
	X(memory_limit_bytes, "Budget of the memory tier, lowered by a full tmpfs and by files "   \
	                      "held from the last run")                                            \
	X(memory_used_bytes, "Bytes in the memory tier")                                           \
	X(memory_pinned_bytes, "Bytes pinned in memory")                                           \
	X(memory_lent_bytes, "Bytes held by passthrough readers, mappings and views")              \
	X(memory_page_cache_bytes, "The part of the memory used that is copies in the page cache") \
	X(disk_limit_bytes,                                                                        \
	  "Bound of the disk tier, lowered while the filesystem is short of space")                \
	X(disk_used_bytes, "Bytes on the disk tier, or reserved there")                            \
	X(disk_droppable_bytes, "Bytes on the disk tier that can be given up")                     \
	X(catalog_offline, "1 while the catalog's drive takes no changes")                         \
	X(remote_bytes, "Bytes known to be in the bucket")                                         \
	X(unsaved_files, "Files of class keep or local that a power loss would still set back")    \
	X(backlog_files, "Uploads, renames and deletions that the bucket has yet to see")          \
	X(backlog_bytes, "Bytes that wait for upload")                                             \
	X(backlog_age_seconds, "Age of the oldest change that the bucket has yet to see")          \
	X(remote_failing, "1 while the remote is taken to be down")                                \
	X(indexed, "1 once this mount has listed the whole bucket")

#define ENGINE_FIELD(name, help) uint64_t name;

struct engine_counters {
	ENGINE_COUNTERS(ENGINE_FIELD)
};

struct engine_gauges {
	ENGINE_GAUGES(ENGINE_FIELD)
};
