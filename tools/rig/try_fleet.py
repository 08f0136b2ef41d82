"""`make run-fleet`: MinIO, Valkey and three mounts on loopback, and a block that one wrote being
read on the others. On a terminal the fleet stays until Enter is pressed. It leaves nothing behind.
"""

import os
import signal
import sys
from pathlib import Path

from . import MIB, Rig, RigError, program, run, wait_until

#: A loaded machine must not turn the demonstration's hit into a miss.
PATIENT = ("--cluster-timeout", "10s", "--peer-timeout", "10s")


def show(rig: Rig, *words: object) -> None:
    line = " ".join(map(str, words)).replace(f"{rig.folder}/", "")
    print("$", line.replace(str(program("tierctl")), "tierctl"))
    print(run(*words), end="", flush=True)


def demonstrate(rig: Rig) -> list[Path]:
    """Returns the mountpoints."""
    print(f"# MinIO is at {rig.minio.endpoint}, and Valkey at {rig.valkey.url}.", flush=True)
    writer, *readers = (rig.member("--class", "cache", *PATIENT, remote=True) for _ in range(3))
    original = rig.folder / "block"
    original.write_bytes(os.urandom(8 * MIB))
    with rig.minio.frozen():
        print("# Three mounts have joined. MinIO is now stopped, so it can carry nothing.")
        show(rig, "cp", original, writer.path / "block")
        for reader in readers:
            wait_until((reader.path / "block").exists, "the block to appear")
            show(rig, "cmp", original, reader.path / "block")
            if not reader.figure("peer_hits"):
                raise RigError("the block did not come from a peer")
            print(f"  peer_hits: {reader.figure('peer_hits')}")
    print("# MinIO runs again, and gets the block too.")
    show(rig, program("tierctl"), "sync", writer.path)
    show(rig, program("tierctl"), "peers", writer.path)
    return [mount.path for mount in rig.mounts]


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit("run-fleet: stopped"))
    try:
        with Rig() as rig:
            paths = demonstrate(rig)
            print("\nThe block came back intact from a peer's memory, on both other mounts.")
            if sys.stdin.isatty() and sys.stdout.isatty():
                print("Try them from another terminal:", *paths, sep="\n  ")
                input("Press Enter to stop the fleet and delete it. ")
    except RigError as error:
        sys.exit(f"run-fleet: {error}")
    except (KeyboardInterrupt, EOFError):
        print()


if __name__ == "__main__":
    main()
