"""How long the engine's lock is held, and what that leaves of a machine with many cores."""

import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from rig import GIB, KIB, MIB, Rig, Tierfs

from .against_peers import cpu_seconds
from .alone import CACHE
from .big_machine import await_rest, small_files
from .load import Files, Plan
from .tables import Table, Tables, Words, figure

CORES = 200


class Sample(NamedTuple):
    profile: Any  #: the status's `lock_profile`
    calls: int  #: files that were put or read
    seconds: float
    cpu: float  #: seconds, of the server and its clients


def all_cpu(server: int) -> float:
    clients = resource.getrusage(resource.RUSAGE_CHILDREN)
    return cpu_seconds({server}) + clients.ru_utime + clients.ru_stime


def profile(mount: Tierfs, work: Callable[[], Any]) -> Sample:
    """Runs the work on a new server, whose sums leave out what it did before the work."""
    mount.ctl("restart", mount.path, "--profile-lock")
    await_rest(mount)
    server, before = mount.server_pid, mount.status()["lock_profile"]
    cpu = all_cpu(server)
    result = work()
    cpu = all_cpu(server) - cpu
    after = mount.status()["lock_profile"]
    for name in ("holds", "held_seconds", "held_cpu_seconds", "over_1ms", "over_1ms_cpu"):
        after[name] -= before[name]
    return Sample(after, result["files"], result["seconds"], cpu)


def hits(mount: Tierfs, plan: Plan, files: Files) -> Sample:
    files.do(mount.path, "put")
    sample = profile(mount, lambda: files.do(mount.path, "get", "--time", 2 * plan.seconds)["get"])
    files.do(mount.path, "remove")
    return sample


def puts_among_others(mount: Tierfs, plan: Plan) -> Any:
    """Puts that spill, while others get hits, ask for the status and sync."""
    hot = Files(64 * KIB, 16)
    with ThreadPoolExecutor(1) as thread:
        writer = thread.submit(small_files(0, plan.files // 5).do, mount.path, "put")
        while wait([writer], plan.seconds).not_done:
            hot.do(mount.path, "put,get", "--time", plan.seconds / 10)
            mount.status()
            mount.sync(600)
    return writer.result()["put"]


def holds_table(samples: dict[str, Sample]) -> Table:
    table = Words(
        "holds of the lock (targets: a hit's median under 1 µs, none over 1 ms)",
        [
            "median, µs",
            "p99.99, µs",
            "longest, µs",
            "over 1 ms",
            "longest in CPU time, µs",
            "over 1 ms in CPU time",
            "where",
            "held, % of the time",
        ],
    )
    for label, (held, _, seconds, _) in samples.items():
        worst = held["places"][0]
        table.say(
            label,
            *(figure(1e6 * held[f"{name}_seconds"]) for name in ("p50", "p9999", "longest")),
            f"{held['over_1ms']:,} of {held['holds']:,}",
            figure(1e6 * worst["longest_cpu_seconds"]),
            f"{held['over_1ms_cpu']:,}",
            f"`{worst['from']}` to `{worst['to']}`",
            figure(100 * held["held_seconds"] / seconds),
        )
    return table


def cores_table(samples: dict[str, Sample]) -> Table:
    table = Words(
        "for each file",
        [
            "holds",
            "µs of CPU under the lock",
            "µs of CPU in all",
            "serial fraction, %",
            f"**calculated:** speed-up on {CORES} cores",
            "**calculated:** thousands a second",
        ],
    )
    for label, (held, calls, _, cpu) in samples.items():
        locked, whole = held["held_cpu_seconds"] / calls, cpu / calls
        # The work outside the lock overlaps the holds, so whichever runs out first is the limit.
        speedup = min(CORES, whole / locked)
        figures = (held["holds"] / calls, 1e6 * locked, 1e6 * whole, 100 * locked / whole)
        table.say(label, *map(figure, (*figures, speedup, speedup / whole / 1000)))
    return table


def lock(rig: Rig, plan: Plan) -> Table:
    """The holds of the engine's lock for hits and under load, and the serial fraction."""
    mount = rig.mount(*CACHE, memory=2 * plan.total, disk=GIB + plan.files * 8 * KIB)
    samples = {}
    for size, api in ((4 * KIB, "library"), (64 * KIB, "library"), (MIB, "library"), (MIB, "file")):
        files = Files(size, min(plan.total // 2 // size, 1024), api=api, batch=32)
        way = "libtierfs" if api == "library" else "the mount"
        samples[f"hits of {files.label}, through {way}"] = hits(mount, plan, files)
    samples["puts of 1 KiB that spill, with hits, status and sync"] = profile(
        mount, lambda: puts_among_others(mount, plan)
    )
    return Tables(holds_table(samples), cores_table(samples))
