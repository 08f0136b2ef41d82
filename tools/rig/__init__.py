"""Throwaway mounts, MinIO and Valkey for Python tests and the benchmark. Put tools/ on the path.

    with Rig() as rig:
        first = rig.mount("--class", "cache", remote=True)
        (first.path / "block").write_bytes(b"kv")
        first.sync()
        cold = rig.mount("--class", "cache", remote=True)

Everything listens on loopback and lives in one temporary folder, under $TIERFS_SCRATCH or
/var/tmp. The programs come from $TIERFS_BUILD, or build/.
"""

from .minio import Minio
from .mounts import Mount, Tierfs
from .rig import Rig
from .server import HttpError, Server
from .system import GIB, KIB, MIB, RigError, frozen, program, run, unused_port, wait_until
from .valkey import Valkey

__all__ = [
    "GIB",
    "KIB",
    "MIB",
    "HttpError",
    "Minio",
    "Mount",
    "Rig",
    "RigError",
    "Server",
    "Tierfs",
    "Valkey",
    "frozen",
    "program",
    "run",
    "unused_port",
    "wait_until",
]
