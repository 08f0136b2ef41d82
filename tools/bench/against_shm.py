"""The table that the README quotes: every kind of put and get beside its baseline and target."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rig import GIB, KIB, MIB, Rig, RigError, wait_until
from rig.system import spawn

from .alone import CACHE, roomy_mount
from .load import Files, Plan, speed
from .peers import shm
from .races import LARGE, STEPS, ColdObject, Side, race, resident_files
from .tables import Result, Results, Table


class Work(NamedTuple):
    size: int
    targets: tuple[float | None, ...] = (None, None, None)  #: for each of STEPS
    threads: int = 1
    batch: int = 0  #: files a call of libtierfs, or 0 to go through the mount

    def files(self, plan: Plan) -> Files:
        files = resident_files(plan, self.size, self.threads)
        return files._replace(api="library", batch=self.batch) if self.batch else files


#: What a row's label ends with, the options of the mount, and the work that is done on it.
MOUNTS: tuple[tuple[str, tuple[str, ...], tuple[Work, ...]], ...] = (
    (
        "",
        CACHE,
        (
            Work(64 * KIB, (0.45, None, 0.5)),
            Work(MIB, (1.7, None, 1.1)),
            Work(LARGE, (2.0, None, 1.5)),
            Work(LARGE, (1.4, None, 1.4), threads=2),
        ),
    ),
    (", no passthrough", (*CACHE, "--passthrough", "off"), (Work(LARGE, (1.5, 0.9, 0.9)),)),
    (", `keep`", (), (Work(LARGE, (1.6, None, 1.5)),)),
    (", `--direct-writes`", (*CACHE, "--direct-writes"), (Work(LARGE, (3.0, None, 1.5)),)),
    (
        ", libtierfs",
        CACHE,
        (Work(64 * KIB, (2.0, None, 2.0), batch=512), Work(MIB, batch=64), Work(LARGE, batch=8)),
    ),
)


def compare(plan: Plan, label: str, work: Work, side: Side, baseline: Path) -> Iterator[Result]:
    ours, theirs = race(plan, side, Side(baseline, side.files._replace(api="file")))
    for step, target in zip(STEPS, work.targets):
        yield Result(side.files.label + label, step, ours[step], theirs[step], target)


def from_memory(rig: Rig, plan: Plan, baseline: Path) -> Iterator[Result]:
    for label, options, works in MOUNTS:
        mount = roomy_mount(rig, plan, *options)
        for work in works:
            yield from compare(plan, label, work, Side(mount.path, work.files(plan)), baseline)
        rig.discard(mount)


def hot_files(rig: Rig, plan: Plan, baseline: Path) -> Result:
    """The fourth get without passthrough, which is the first that finds its pages settled."""
    mount = roomy_mount(rig, plan, *CACHE, "--passthrough", "off")
    files, step = resident_files(plan, LARGE), STEPS[-1]
    ours, theirs = race(plan, Side(mount.path, files, checks=2), Side(baseline, files, checks=2))
    rig.discard(mount)
    return Result(f"{files.label}, no passthrough, the fourth get", step, ours[step], theirs[step])


def while_uploading(rig: Rig, plan: Plan, baseline: Path) -> Iterator[Result]:
    """Has fewer files, so that the wait for their uploads is no long pause."""
    mount = roomy_mount(rig, plan, *CACHE, remote=True)
    side = Side(mount.path, Files(LARGE, plan.total // LARGE), mount.sync)
    yield from compare(plan, ", with a bucket", Work(LARGE), side, baseline)
    rig.discard(mount)


def first_puts(rig: Rig, plan: Plan) -> Result:
    """Puts into memory that has lain free, which the host of a virtual machine may have taken.

    Nothing is deleted before the last round, so that no put gets pages that were just in use.
    """
    files = Files(LARGE, 2 * plan.total // LARGE)
    ours, theirs = [], []
    mounts = [roomy_mount(rig, plan, *CACHE) for _ in range(plan.rounds)]
    time.sleep(5 * plan.seconds)
    with shm() as baseline:
        for turn, mount in enumerate(mounts):
            ours.append(speed(files.do(mount.path, "put")["put"]))
            theirs.append(speed(files.fresh(turn).do(baseline, "put")["put"]))
    for mount in mounts:
        files.do(mount.path, "check")
        rig.discard(mount)
    return Result(f"{files.label}, first puts on a new mount", "put", ours, theirs)


def cold_object(rig: Rig, plan: Plan) -> Result:
    cold = ColdObject(rig, plan, "kv")
    writer = roomy_mount(rig, plan, remote=True)
    cold.write_through(writer.path)
    writer.sync(600)
    rig.discard(writer)
    ours, theirs = [], []
    for _ in range(plan.rounds):
        ours.append(cold.read_through(roomy_mount(rig, plan, remote=True)))
        theirs.append(cold.plain_gets())
    return Result(cold.label, "first get", ours, theirs, 0.9)


def tail(rig: Rig, plan: Plan, baseline: Path) -> Result:
    """A hit's p99 while a writer keeps the mount spilling and uploading."""
    # An upload starts a second after the close, so the disk must hold some seconds of writes.
    mount = rig.mount(*CACHE, memory=4 * plan.total, disk=4 * GIB, remote=True, prefix="tail")
    files, hot, flood = Files(MIB, plan.total // MIB), mount.path / "hot", mount.path / "flood"
    hot.mkdir()
    flood.mkdir()
    times: dict[Path, list[float]] = {hot: [], baseline: []}
    for folder in times:
        files.do(folder, "put,check")
    mount.ctl("warm", "--pin", hot)
    mount.sync()
    before = {name: mount.figure(name) for name in ("memory_evicted_bytes", "uploaded_bytes")}
    writer = spawn(Files(LARGE, 1_000_000).command(flood, "put"), rig.folder / "writer")
    try:
        wait_until(
            lambda: all(mount.figure(it) > before[it] for it in before), "spills and uploads"
        )
        for _ in range(plan.rounds):
            for folder, p99s in times.items():
                p99s.append(files.do(folder, "get", "--time", plan.seconds)["get"]["p99_us"])
        if writer.poll() is not None:
            raise RigError(f"the writer ended: {(rig.folder / 'writer').read_text()}")
    finally:
        writer.terminate()
        writer.wait()
    label = f"p99 of {files.label} beside a busy writer (less is better)"
    return Result(label, "repeated get", times[hot], times[baseline], 2, "µs", is_time=True)


def against_shm(rig: Rig, plan: Plan) -> Table:
    """Puts and gets of every kind, beside /dev/shm and their targets. The README quotes it."""
    unused = first_puts(rig, plan)  # before the others have freed any memory
    with shm() as baseline:
        results = [*from_memory(rig, plan, baseline), hot_files(rig, plan, baseline)]
        results += [*while_uploading(rig, plan, baseline), unused]
        results += [cold_object(rig, plan), tail(rig, plan, baseline)]
    return Results("against /dev/shm", results)
