"""The curve of `tierctl advise`, against real replays of a trace at three sizes."""

from __future__ import annotations

import json
import math
from typing import Any

from rig import MIB, Rig, RigError

from .fleet_size import BLOCK, hit_ratio, read_trace
from .load import Plan
from .tables import Skip, Table, Words

MEMORY = 16 * MIB
#: The disks hold these shares of the trace's distinct blocks.
SHARES = (0.02, 0.05, 0.15)
MOST_POINTS_OFF = 2


def predicted(curve: list[dict[str, Any]], size: int) -> float:
    """The curve's percentage at a size, between its two nearest points on a logarithmic scale."""
    for below, above in zip(curve, curve[1:]):
        if below["size"] <= size <= above["size"]:
            share = math.log(size / below["size"]) / math.log(above["size"] / below["size"])
            return 100 * float((1 - share) * below["hit_ratio"] + share * above["hit_ratio"])
    raise RigError(f"the curve does not reach {size} bytes")


def compare(disks: list[int], measured: list[float], reports: list[Any]) -> Table:
    """Holds each replay against the curves that all of them drew."""
    columns = ["real replay", *(f"advised at {disk} MiB" for disk in disks)]
    table = Words("hit ratio in %, by disk size", [*columns, f"within {MOST_POINTS_OFF} points"])
    for disk, real, own in zip(disks, measured, reports):
        size = own["now"]["local"]["size"]
        ratios = [predicted(report["curve"], size) for report in reports]
        met = all(abs(ratio - real) <= MOST_POINTS_OFF for ratio in ratios)
        figures = (f"{ratio:.1f}" for ratio in (real, *ratios))
        table.say(f"{disk} MiB", *figures, "yes" if met else "**no**")
    return table


def advice(rig: Rig, plan: Plan) -> Table:
    """The curve of tierctl advise against real replays of --trace."""
    if not plan.trace:
        raise Skip("it needs --trace, such as Mooncake's conversation trace")
    requests = read_trace(plan.trace)
    distinct = len({block for chain in requests for block in chain})
    disks = [max(int(share * distinct) * BLOCK, MEMORY) // MIB for share in SHARES]
    measured, reports = [], []
    for disk in disks:
        mount = rig.mount("--class", "cache", memory=MEMORY, disk=disk * MIB)
        measured.append(hit_ratio([mount], requests))
        reports.append(json.loads(mount.ctl("advise", "--json", mount.path)))
        rig.discard(mount)
        if not reports[-1]["enough"]:
            raise RigError("the trace is too short for advice")
    return compare(disks, measured, reports)
