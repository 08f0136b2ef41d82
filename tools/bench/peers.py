"""What tierfs is compared with. Each peer is tuned for speed as its own docs advise.

None may call anything but the rig's servers: each gets an explicit endpoint, the rig's environment
turns off the instance metadata service, and JuiceFS is told not to report its usage.
"""

from __future__ import annotations

import http.client
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig import Mount, Rig, run, wait_until
from rig.system import ACCESS_KEY, REGION, SECRET_KEY, unused_port

from .machine import printed_by


class Peer(Mount):
    PROGRAMS: tuple[str, ...]  #: its own, then any other that it needs
    TUNING: str
    #: A version is too old for its tuning unless its help has this option, if one is named.
    NEWEST_OPTION: str | None = None
    HELP: tuple[str, ...] = ("--help",)
    #: Whether a file that has been read can be read again from the local disk alone.
    CACHES_ON_DISK = True
    #: Whether it reads the objects that others write.
    PLAIN_OBJECTS = True

    def __init__(self, rig: Rig, prefix: str) -> None:
        super().__init__(rig.new_folder("peer"))
        self.minio, self.prefix = rig.minio, prefix
        self.minio.request("PUT", f"{prefix}/")  # s3fs refuses a prefix that does not exist

    @classmethod
    def obstacle(cls) -> str | None:
        """Why it cannot run here."""
        missing = [name for name in cls.PROGRAMS if not shutil.which(name)]
        if missing:
            return f"{missing[0]} is not on PATH"
        if cls.NEWEST_OPTION and cls.NEWEST_OPTION not in printed_by(cls.PROGRAMS[0], *cls.HELP):
            return f"this {cls.PROGRAMS[0]} is too old for {cls.NEWEST_OPTION}; install a newer one"
        return None

    def sync(self) -> None:
        """Waits for the uploads."""

    def leave_only_on_disk(self) -> None:
        """Takes the peer's cache files out of the page cache."""
        for path in filter(Path.is_file, self.state.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Rclone(Peer):
    PROGRAMS = ("rclone",)
    NEWEST_OPTION, HELP = "vfs-read-chunk-streams", ("mount", "--help")
    TUNING = (
        "--vfs-cache-mode=full --vfs-write-back=1s --vfs-fast-fingerprint --use-server-modtime"
        " --vfs-read-chunk-size=8M --vfs-read-chunk-streams=8 --max-read-ahead=1M --transfers=16"
        " --dir-cache-time=1h --attr-timeout=1h --s3-no-head --s3-no-check-bucket"
    )

    def command(self) -> list[object]:
        self.control = f"127.0.0.1:{unused_port()}"
        return [
            *("rclone", "mount", f":s3:{self.minio.bucket}/{self.prefix}", self.path),
            *("--s3-provider=Minio", "--s3-env-auth", "--s3-endpoint", self.minio.endpoint),
            *("--config", os.devnull, "--cache-dir", self.state, "--rc", "--rc-addr", self.control),
            *self.TUNING.split(),
        ]

    def _uploads(self) -> int:
        connection = http.client.HTTPConnection(self.control, timeout=30)
        connection.request("POST", "/vfs/stats")
        cache = json.load(connection.getresponse())["diskCache"]
        connection.close()
        return int(cache["uploadsQueued"] + cache["uploadsInProgress"])

    def sync(self) -> None:
        wait_until(lambda: not self._uploads(), "rclone's uploads", timeout=300)


class S3fs(Peer):
    """Its close() waits for the upload."""

    PROGRAMS = ("s3fs",)
    NEWEST_OPTION = "max_thread_count"
    TUNING = "kernel_cache,max_thread_count=16,multipart_size=8,stat_cache_expire=3600"

    def command(self) -> list[object]:
        return [
            *("s3fs", f"{self.minio.bucket}:/{self.prefix}", self.path, "-f"),
            *("-o", f"url={self.minio.endpoint},endpoint={REGION},use_path_request_style"),
            *("-o", f"compat_dir,use_cache={self.state},{self.TUNING}"),
        ]


class Juicefs(Peer):
    """A rig has one volume, whatever the prefix, and its Valkey holds the metadata."""

    PROGRAMS = ("juicefs", "valkey-server")
    NEWEST_OPTION, HELP = "max-fuse-io", ("mount", "--no-agent", "--help")
    TUNING = (
        "--writeback --buffer-size=1024 --max-uploads=50 --max-fuse-io=1M --open-cache=1h"
        " --attr-cache=1h --entry-cache=1h --dir-entry-cache=1h --negative-entry-cache=1h"
        " --backup-meta=0"
    )
    PLAIN_OBJECTS = False

    def __init__(self, rig: Rig, prefix: str) -> None:
        super().__init__(rig, prefix)
        self.metadata = f"redis://127.0.0.1:{rig.valkey.port}/1"
        run(
            *("juicefs", "format", "--no-agent", "--no-update", "--trash-days=0"),
            *("--storage=minio", f"--bucket={self.minio.endpoint}/{self.minio.bucket}"),
            *("--access-key", ACCESS_KEY, "--secret-key", SECRET_KEY, self.metadata, "volume"),
        )

    def command(self) -> list[object]:
        return [
            *("juicefs", "mount", "--no-usage-report", "--no-agent", "--no-syslog"),
            *("--metrics", f"127.0.0.1:{unused_port()}", "--cache-dir", self.state),
            *(*self.TUNING.split(), self.metadata, self.path),
        ]

    @property
    def server_pid(self) -> int:
        """`process` only supervises this one."""
        return int(json.loads((self.path / ".config").read_text())["Pid"])

    def kill(self) -> None:
        """A supervisor that is killed leaves its server running."""
        self.stop()

    def sync(self) -> None:
        def is_done() -> bool:
            return "juicefs_staging_blocks 0" in (self.path / ".stats").read_text().splitlines()

        wait_until(is_done, "JuiceFS's uploads", timeout=300, pause=0.05)


class Geesefs(Peer):
    PROGRAMS = ("geesefs",)
    TUNING = (
        "--no-checksum --memory-limit=4000 --max-flushers=32 --max-parallel-parts=32"
        " --part-sizes=25 --stat-cache-ttl=1h"
    )
    CACHES_ON_DISK = False  # its disk cache takes only what its memory cannot hold

    def command(self) -> list[object]:
        return [
            *("geesefs", "-f", "--endpoint", self.minio.endpoint, "--region", REGION),
            *("--cache", self.state, *self.TUNING.split()),
            *(f"{self.minio.bucket}:{self.prefix}", self.path),
        ]

    def sync(self) -> None:
        """Goes file by file, because its fsync of a directory can hang after deletes."""
        for path in filter(Path.is_file, self.path.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)


class Mountpoint(Peer):
    """Its close() waits for the upload, and only a read fills its cache."""

    PROGRAMS = ("mount-s3",)
    NEWEST_OPTION = "metadata-ttl"
    TUNING = "--metadata-ttl=indefinite --maximum-throughput-gbps=100"

    def command(self) -> list[object]:
        return [
            *("mount-s3", "--foreground", "--allow-delete", "--allow-overwrite"),
            *("--endpoint-url", self.minio.endpoint, "--region", REGION, "--force-path-style"),
            *("--prefix", f"{self.prefix}/", "--cache", self.state, *self.TUNING.split()),
            *(self.minio.bucket, self.path),
        ]


PEERS: dict[str, type[Peer]] = {
    "JuiceFS": Juicefs,
    "GeeseFS": Geesefs,
    "Mountpoint": Mountpoint,
    "rclone": Rclone,
    "s3fs": S3fs,
}


def choose(wanted: str | None) -> tuple[str, ...]:
    """The peers of a comma-separated list, which must all be able to run, or else all that can."""
    names = {name.lower(): name for name in PEERS}
    words = list(names) if wanted is None else wanted.lower().split(",")
    chosen = []
    for word in dict.fromkeys(word for word in words if word != "none"):
        if word not in names:
            raise ValueError(f"there is no peer {word!r}; choose from {','.join(names)}")
        why = PEERS[names[word]].obstacle()
        if not why:
            chosen.append(names[word])
        elif wanted is None:
            print(f"{names[word]} is left out: {why}")
        else:
            raise ValueError(f"{names[word]} cannot run: {why}")
    return tuple(chosen)


@contextmanager
def shm() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tierfs-bench-", dir="/dev/shm") as name:
        yield Path(name)


def huge_tmpfs(rig: Rig) -> Path:
    """The kind of filesystem that the memory tier is, and so its limit. The rig unmounts it."""
    folder = rig.new_folder("huge")
    run("mount", "-t", "tmpfs", "-o", "huge=within_size", "tmpfs", folder)
    return folder
