/* Every option of the daemon, declared once, and the help that follows from them. */
#include "cache/engine.h"
#include "fs/options/private.h"

#define HELP_COLUMN 30
#define MAX_WORKERS 1024

#define STORES(kind, field) .type = OPTION_##kind, .offset = offsetof(struct options, field)

/* The words of an OPTION_CHOICE must be in the order of the enum that it is stored as. */
const struct option_spec option_table[] = {
        {"Local tiers", "memory", "SIZE", STORES(MEMORY_SIZE, memory),
         "budget of the memory tier; a percentage is of RAM or of the cgroup's limit",
         .preset = "25%", .min = ENGINE_MIN_MEMORY},
        {NULL, "memory-dir", "DIR", STORES(PATH, memory_dir),
         .help = "a tmpfs folder for the memory tier, in place of a private one"},
        {NULL, "disk-dir", "DIR", STORES(PATH, disk_dir),
         .help = "local folder for the catalog, the disk tier and staged uploads (default: one per "
                 "mountpoint, under /var/lib/tierfs or $XDG_STATE_HOME/tierfs)"},
        {NULL, "disk-size", "SIZE", STORES(DISK_SIZE, disk_size),
         "hard bound of the disk tier in that folder; a percentage is of what its filesystem can "
         "give",
         .preset = DEFAULT_DISK_SIZE, .min = ENGINE_MIN_DISK},
        {NULL, "extra-disk", "DIR[:SIZE]", STORES(DRIVES, extra_disks),
         "add a drive to the disk tier, with a size like --disk-size, or 0 to empty and remove "
         "it; repeatable",
         .min = ENGINE_MIN_DISK},
        {NULL, "disk-writes", "SIZE", STORES(SIZE_OR_OFF, disk_writes),
         "bytes of cache files to write to each drive in a day, or off", .preset = "off"},

        {"Remote tier", "remote", "URL", STORES(TEXT, remote),
         .help = "s3://bucket/prefix, file:///dir or none"},
        {NULL, "endpoint", "URL", STORES(TEXT, endpoint), .help = "an S3 server other than AWS"},
        {NULL, "region", "NAME", STORES(TEXT, region), .help = "the bucket's region"},
        {NULL, "profile", "NAME", STORES(TEXT, profile), .help = "a profile in AWS's own files"},
        {NULL, "anonymous", NULL, STORES(SWITCH, anonymous),
         .help = "send no credentials, for a public bucket"},
        {NULL, "sse", "KIND", STORES(TEXT, sse),
         .help = "ask for server-side encryption: AES256, aws:kms or aws:kms:dsse"},
        {NULL, "sse-kms-key", "KEY", STORES(TEXT, sse_kms_key),
         .help = "the id or ARN of the KMS key to encrypt with"},
        {NULL, "storage-class", "NAME", STORES(TEXT, storage_class),
         .help = "the storage class of files' objects, such as INTELLIGENT_TIERING"},
        {NULL, "read-only", NULL, STORES(SWITCH, read_only), .help = "never change the bucket"},
        {NULL, "refresh", "TIME", STORES(TIME, refresh),
         "how soon other tools' changes to the bucket appear (default: 60s, longer for a huge "
         "bucket)",
         .min = 100 * MILLISECOND},
        {NULL, "drain-timeout", "TIME", STORES(TIME, drain_timeout),
         "how long a stop goes on uploading", .preset = "20s"},
        {NULL, "uid", "N", STORES(ID, uid),
         "owner of objects that state none (default: their directory's)", .max = UINT32_MAX - 1},
        {NULL, "gid", "N", STORES(ID, gid), "their group (default: their directory's)",
         .max = UINT32_MAX - 1},
        {NULL, "umask", "OCTAL", STORES(MASK, umask),
         "permissions that they lack (default: those that their directory lacks)", .max = 0777},

        {"Fleet", "cluster", "URL", STORES(TEXT, cluster),
         .help = "join the mounts that have the same remote, through valkey://host:port, redis:// "
                 "or rediss://"},
        {NULL, "cluster-password-file", "FILE", STORES(PATH, cluster_password_file),
         .help = "read the cluster's password from here, rather than from its URL"},
        {NULL, "cluster-ca", "FILE", STORES(PATH, cluster_ca),
         .help = "the authorities of a rediss:// cluster (default: the system's)"},
        {NULL, "cluster-timeout", "TIME", STORES(TIME, cluster_timeout),
         "how long a lookup waits for the cluster", .preset = "50ms", .min = MILLISECOND,
         .max = 60 * SECOND},
        {NULL, "peer-listen", "ADDRESS:PORT", STORES(TEXT, peer_listen),
         .help = "serve this mount's copies to the other members"},
        {NULL, "peer-advertise", "ADDRESS:PORT", STORES(TEXT, peer_advertise),
         .help = "where they reach that port, if it is behind NAT"},
        {NULL, "peer-tls", "FILE", STORES(PATH, peer_tls),
         .help = "a certificate with its key; all traffic with peers is then over TLS"},
        {NULL, "peer-timeout", "TIME", STORES(TIME, peer_timeout),
         "how long a peer may take for each MiB", .preset = "500ms", .min = MILLISECOND,
         .max = 60 * SECOND},

        {"Classes", "class", "keep|cache|local", STORES(CHOICE_TEXT, root_class),
         .help = "the root directory's class: never lost, dropped when space runs out, or never "
                 "uploaded (default: keep)"},
        {NULL, "set", "'DIR name=value ...'", STORES(TEXT_LIST, sets),
         .help = "create DIR and give it settings, such as a class; repeatable"},

        {"Speed", "passthrough", "auto|on|off", STORES(CHOICE, passthrough),
         "let the kernel read the memory tier directly", .preset = "auto"},
        {NULL, "disk-io", "auto|uring|threads", STORES(CHOICE, disk_io),
         "how the disk tier does its I/O", .preset = "auto"},
        {NULL, "direct-writes", NULL, STORES(SWITCH, direct_writes),
         .help = "let writes to cache files bypass the daemon"},
        {NULL, "page-cache", NULL, STORES(SWITCH, page_cache),
         .help = "read through the kernel's page cache, as every mount does before Linux 6.6"},
        {NULL, "upload-workers", "N", STORES(COUNT, upload_workers), "uploads in flight",
         .preset = "8", .min = 1, .max = MAX_WORKERS},
        {NULL, "download-workers", "N", STORES(COUNT, download_workers), "downloads in flight",
         .preset = "32", .min = 1, .max = MAX_WORKERS},
        {NULL, "part-size", "SIZE", STORES(SIZE, part_size), "smallest part of a multipart upload",
         .preset = "8MiB", .min = 5 * MIB, .max = 5 * GIB},
        {NULL, "multipart-threshold", "SIZE", STORES(SIZE, multipart_threshold),
         "larger files are uploaded in parts", .preset = "100MiB", .min = 5 * MIB, .max = 5 * GIB},

        {"Running and watching", "foreground", NULL, STORES(SWITCH, foreground),
         .help = "stay in the foreground; also -f"},
        {NULL, "take-over", NULL, STORES(SWITCH, take_over),
         .help = "take the mount from the tierfs that has the same disk folder, if one is running"},
        {NULL, "linger", NULL, STORES(SWITCH, linger),
         .help = "after being taken over, wait for a signal before exiting"},
        {NULL, "config", "FILE", STORES(PATH, config), .help = "read name = value lines"},
        {NULL, "socket", "PATH", STORES(PATH, socket),
         .help = "also listen here, for tierctl and libtierfs in other network namespaces"},
        {NULL, "metrics", "[ADDRESS:]PORT", STORES(TEXT, metrics),
         .help = "serve /metrics and /ready; on loopback unless an address is given"},
        {NULL, "log-level", "error|warn|info|debug", STORES(CHOICE, log_level),
         "the least severe messages to log", .preset = "info"},
        {NULL, "log-file", "FILE", STORES(PATH, log_file),
         .help = "log here, not to stderr (with -f) or syslog"},
        {NULL, "access-log", "FILE", STORES(PATH, access_log),
         .help = "write a line of JSON for every request"},
        {NULL, "profile-lock", NULL, STORES(SWITCH, profile_lock),
         .help = "time every hold of the engine's lock, for tierctl status --json"},
};

const size_t option_count = COUNT_OF(option_table);
_Static_assert(COUNT_OF(option_table) < CMDLINE_MAX_OPTIONS, "the flags and -o must fit");

struct cmdline_option option_as_flag(const struct option_spec *spec)
{
	return (struct cmdline_option){spec->name, spec->argument, spec->help, spec->preset,
	                               spec->offset == offsetof(struct options, foreground) ? 'f'
	                                                                                    : 0};
}

void options_print_help(FILE *out)
{
	fputs("Usage: tierfs [SOURCE] MOUNTPOINT [-f] [--name VALUE]... [-o name=value,...]\n"
	      "\n"
	      "Mounts a filesystem that keeps files in memory, on disk and in a bucket.\n"
	      "SOURCE is a remote's URL, or none.\n"
	      "\n"
	      "  tierfs /mnt/kv\n"
	      "  tierfs s3://bucket/kv /mnt/kv --class cache --memory 64G\n",
	      out);
	for (size_t i = 0; i < option_count; i++) {
		const struct cmdline_option flag = option_as_flag(&option_table[i]);

		if (option_table[i].topic)
			fprintf(out, "\n%s:\n", option_table[i].topic);
		cmdline_print_option(out, &flag, HELP_COLUMN);
	}
	fputs("  -h, --help, -V, --version\n"
	      "\n"
	      "An option comes from a flag, -o name=value, $TIERFS_NAME or the --config\n"
	      "file, in that order. -o also takes mount's own, such as ro and allow_other.\n"
	      "Sizes are bytes, or like 512M, 1.5GiB. Times are seconds, or like 500ms, 7d.\n"
	      "Exit status: 0 success, 1 failure, 2 bad usage. See tierfs(1) and tierctl(1).\n",
	      out);
}
