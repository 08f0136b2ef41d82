"""The curve of `tierctl advise`, against real replays of a trace at three sizes."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from rig import KIB, MIB, Rig, RigError

from .load import Plan
from .tables import Skip, Table, Words

BLOCK = 32 * KIB
MEMORY = 16 * MIB
#: The disks hold these shares of the trace's distinct blocks.
SHARES = (0.02, 0.05, 0.15)
MOST_POINTS_OFF = 2


def replay(requests: list[list[int]], folder: Path) -> float:
    """Each request reads its longest cached prefix, and writes the blocks that are missing.

    Returns the percentage of blocks that were read.
    """
    hits, data = 0, bytes(BLOCK)
    for number, chain in enumerate(requests):
        unbroken = True
        for block in chain:
            path = folder / f"{block}.bin"
            if unbroken:
                try:
                    hits += path.read_bytes() == data
                    continue
                except FileNotFoundError:
                    unbroken = False
            if not path.exists():
                temporary = folder / f"{block}.{number}.tmp"
                temporary.write_bytes(data)
                temporary.rename(path)
    return 100 * hits / sum(map(len, requests))


def predicted(curve: list[dict[str, Any]], size: int) -> float:
    """The curve's percentage at a size, between its two nearest points on a logarithmic scale."""
    for below, above in zip(curve, curve[1:]):
        if below["size"] <= size <= above["size"]:
            share = math.log(size / below["size"]) / math.log(above["size"] / below["size"])
            return 100 * float((1 - share) * below["hit_ratio"] + share * above["hit_ratio"])
    raise RigError(f"the curve does not reach {size} bytes")


def advice(rig: Rig, plan: Plan) -> Table:
    """The curve of tierctl advise against real replays of --trace."""
    if not plan.trace:
        raise Skip("it needs --trace, such as Mooncake's conversation trace")
    requests = [json.loads(line)["hash_ids"] for line in plan.trace.read_text().splitlines()]
    distinct = len({block for chain in requests for block in chain})
    disks = [max(int(share * distinct) * BLOCK, MEMORY) // MIB for share in SHARES]
    measured, reports = [], []
    for disk in disks:
        mount = rig.mount("--class", "cache", memory=MEMORY, disk=disk * MIB)
        measured.append(replay(requests, mount.path))
        reports.append(json.loads(mount.ctl("advise", "--json", mount.path)))
        rig.discard(mount)
        if not reports[-1]["enough"]:
            raise RigError("the trace is too short for advice")
    columns = ["real replay", *(f"advised at {disk} MiB" for disk in disks)]
    table = Words("hit ratio in %, by disk size", [*columns, f"within {MOST_POINTS_OFF} points"])
    for disk, real, own in zip(disks, measured, reports):
        size = own["now"]["local"]["size"]
        ratios = [predicted(report["curve"], size) for report in reports]
        met = all(abs(ratio - real) <= MOST_POINTS_OFF for ratio in ratios)
        figures = (f"{ratio:.1f}" for ratio in (real, *ratios))
        table.say(f"{disk} MiB", *figures, "yes" if met else "**no**")
    return table
