"""What tierfs is compared with. Each peer gets its local cache, and parallel transfers."""

import http.client
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig import Mount, Rig, run, wait_until
from rig.system import REGION, unused_port


class Peer(Mount):
    def __init__(self, rig: Rig, prefix: str) -> None:
        super().__init__(rig.new_folder("peer"))
        self.minio, self.prefix = rig.minio, prefix
        self.minio.request("PUT", f"{prefix}/")  # s3fs refuses a prefix that does not exist

    def sync(self) -> None:
        """Waits for the uploads."""

    def leave_only_on_disk(self) -> None:
        """Takes the peer's cache files out of the page cache."""
        for path in filter(Path.is_file, self.state.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Rclone(Peer):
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

    TUNING = "kernel_cache,max_thread_count=16,multipart_size=8,stat_cache_expire=3600"

    def command(self) -> list[object]:
        return [
            *("s3fs", f"{self.minio.bucket}:/{self.prefix}", self.path, "-f"),
            *("-o", f"url={self.minio.endpoint},endpoint={REGION},use_path_request_style"),
            *("-o", f"compat_dir,use_cache={self.state},{self.TUNING}"),
        ]


PEERS: dict[str, type[Peer]] = {"rclone": Rclone, "s3fs": S3fs}


@contextmanager
def shm() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tierfs-bench-", dir="/dev/shm") as name:
        yield Path(name)


def huge_tmpfs(rig: Rig) -> Path:
    """The kind of filesystem that the memory tier is, and so its limit. The rig unmounts it."""
    folder = rig.new_folder("huge")
    run("mount", "-t", "tmpfs", "-o", "huge=within_size", "tmpfs", folder)
    return folder
