"""Very many files, in the two shapes that engines give them."""

import time
from pathlib import Path

from rig import GIB, KIB, MIB, Rig, Tierfs

from .load import Files, Plan
from .tables import Table

#: The options of each shape, and what part of --files it grows to.
SHAPES = {"one directory": ((), 1), "a directory each": (("--nested",), 5)}
SAMPLE = 10_000


def own_memory(mount: Tierfs) -> float:
    """The server's anonymous memory in MiB, which leaves out the memory tier."""
    status = Path(f"/proc/{mount.server_pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * KIB / MIB


def grow(table: Table, mount: Tierfs, shape: str, had: int, wanted: int) -> None:
    """The library writes the files, so the kernel has not cached a name when it is looked up."""
    row, nested = f"{wanted:,} files, {shape}", SHAPES[shape][0]
    added = Files(KIB, wanted - had, first=had, api="library", batch=1000)
    put = added.do(mount.path, "put", *nested, timeout=4 * 3600)["put"]
    table.add(row, "puts a second", put["files_per_second"])
    mount.sync(3600)
    # The oldest of them are the likeliest to have left the daemon's own cache too.
    sample = Files(KIB, min(SAMPLE, added.number), first=had)
    for step, result in sample.do(mount.path, "stat,miss", *nested).items():
        for percentile in ("p50", "p99"):
            table.add(row, f"{step} {percentile}, µs", result[f"{percentile}_us"])
    table.add(row, "daemon, MiB", own_memory(mount))

    mount.stop(timeout=3600)
    began = time.monotonic()
    mount.start()
    Files(KIB, 1).do(mount.path, "get", *nested)
    table.add(row, "mount and first get, s", time.monotonic() - began)


def scale(rig: Rig, plan: Plan) -> Table:
    """Lookups, the daemon's memory and a remount, at --files and at a tenth and a hundredth."""
    table = Table("scale")
    for shape, (_, part) in SHAPES.items():
        most = max(plan.files // part, 1)
        counts = sorted({0, most // 100, most // 10, most})
        room = GIB + plan.files * 8 * KIB
        mount = rig.mount("--class", "cache", memory=2 * plan.total, disk=room)
        for had, wanted in zip(counts, counts[1:]):
            grow(table, mount, shape, had, wanted)
        rig.discard(mount)
    return table
