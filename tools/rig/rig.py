"""The owner of a temporary folder and of every process that works in it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from .minio import Minio
from .mounts import Mount, Tierfs
from .server import Server
from .system import GIB, MIB, detach, unused_port, wait_until
from .valkey import Valkey

AnyMount = TypeVar("AnyMount", bound=Mount)


class Rig:
    def __init__(self) -> None:
        # The disk tier needs a real disk, which /tmp often is not.
        parent = os.environ.get("TIERFS_SCRATCH", "/var/tmp")
        self.folder = Path(tempfile.mkdtemp(prefix="tierfs-rig-", dir=parent)).resolve()
        self.mounts: list[Mount] = []
        self.servers: list[Server] = []
        self._minio: Minio | None = None
        self._valkey: Valkey | None = None

    @property
    def minio(self) -> Minio:
        """Started when first asked for."""
        if self._minio is None:
            self._minio = Minio(self.folder / "minio")
        return self._minio

    @property
    def valkey(self) -> Valkey:
        """Started when first asked for."""
        if self._valkey is None:
            self._valkey = Valkey(self.folder / "valkey")
        return self._valkey

    def new_folder(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folder))

    def start(self, mount: AnyMount) -> AnyMount:
        """Starts a daemon, which the rig will end."""
        mount.start()
        self.mounts.append(mount)
        return mount

    def mount(
        self,
        *options: object,
        memory: int = 64 * MIB,
        disk: int = GIB,
        remote: bool = False,
        prefix: str = "kv",
    ) -> Tierfs:
        """Mounts tierfs with empty local tiers. With a remote, it has listed the bucket."""
        words = ["--memory", memory, "--disk-size", disk, *options]
        if remote:
            words += ["--remote", f"s3://{self.minio.bucket}/{prefix}"]
            words += ["--endpoint", self.minio.endpoint]
        mount = self.start(Tierfs(self.new_folder("tierfs"), words))
        if remote:
            wait_until(lambda: mount.figure("indexed"), "the first listing")
        return mount

    def member(self, *options: object, **settings: Any) -> Tierfs:
        """Like mount(), for one that has joined the rig's cluster and serves its peers."""
        fleet = ("--cluster", self.valkey.url, "--peer-listen", f"127.0.0.1:{unused_port()}")
        mount = self.mount(*fleet, *options, **settings)
        wait_until(lambda: mount.status()["cluster"]["joined"], "the mount to join the cluster")
        return mount

    def serve(self, command: Sequence[object], port: int, **options: Any) -> Server:
        """Starts an inference server, which the rig will end. The options are Server's."""
        self.servers.append(Server(command, port, self.new_folder("server"), **options))
        return self.servers[-1]

    def dismiss(self, server: Server) -> None:
        self.servers.remove(server)
        server.stop()

    def discard(self, mount: Mount) -> None:
        """Ends a daemon at once, and frees its memory and its disk space."""
        self.mounts.remove(mount)
        if mount.running and os.geteuid() != 0:
            mount.stop()  # only the daemon knows its folder in /dev/shm
        mount.kill()
        detach(mount.folder)
        shutil.rmtree(mount.folder, ignore_errors=True)

    def close(self) -> None:
        while self.servers:
            self.dismiss(self.servers[-1])
        while self.mounts:
            self.discard(self.mounts[-1])
        if self._minio:
            self._minio.stop()
        if self._valkey:
            self._valkey.stop()
        detach(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Rig:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
