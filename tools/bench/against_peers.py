"""The sections in which tierfs, rclone mount and s3fs each have a mount of one MinIO."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig import KIB, MIB, Rig, Tierfs

from .load import GB, Files, Plan, fio, speed
from .peers import PEERS, Peer, huge_tmpfs, shm
from .tables import Table, ratio

NAMES = ("tierfs", *PEERS)
MAX_FILES = 512
TO_BEST_PEER = {"to the best peer": ratio("tierfs", *PEERS)}


def mount(rig: Rig, plan: Plan, name: str, prefix: str) -> Tierfs | Peer:
    if name in PEERS:
        return rig.start(PEERS[name](rig, prefix))
    sizes = {"memory": 8 * plan.total, "disk": 32 * plan.total}
    return rig.mount("--class", "cache", **sizes, remote=True, prefix=prefix)


class Contenders:
    """Directories that take turns at the same work."""

    def __init__(self, rig: Rig, plan: Plan, plain: dict[str, Path]) -> None:
        self.mounts = {name: mount(rig, plan, name, prefix=name) for name in NAMES}
        paths = {name: each.path for name, each in self.mounts.items()}
        self.folders = {"tierfs": paths["tierfs"]} | plain | paths

    def settle(self, name: str) -> None:
        """Keeps one contender's uploads out of the next measurement."""
        if name in self.mounts:
            self.mounts[name].sync()


@contextmanager
def with_memory_baselines(rig: Rig, plan: Plan) -> Iterator[Contenders]:
    with shm() as folder:
        yield Contenders(rig, plan, {"/dev/shm": folder, "huge-page tmpfs": huge_tmpfs(rig)})


def memory(rig: Rig, plan: Plan) -> Table:
    """Puts, and gets of what was just put, beside /dev/shm and the peers."""
    table = Table("GB/s", {"to /dev/shm": ratio("tierfs", "/dev/shm")} | TO_BEST_PEER)
    with with_memory_baselines(rig, plan) as contenders:
        for size, threads in ((64 * KIB, 1), (MIB, 1), (8 * MIB, 1), (8 * MIB, 2)):
            for turn in range(plan.rounds):
                files = Files(size, min(plan.total // size, MAX_FILES), threads)
                files = files.fresh(threads * plan.rounds + turn)
                for name, folder in contenders.folders.items():
                    # The peers are far slower, so they get a quarter of the files.
                    share = files._replace(number=max(files.number // 4, threads))
                    theirs = share if name in PEERS else files
                    results = theirs.do(folder, "put")
                    contenders.settle(name)
                    results |= theirs.do(folder, "check,get,remove")
                    contenders.settle(name)
                    for step in ("put", "get"):
                        table.add(f"{step} {files.label}", name, speed(results[step]))
    return table


def lookups(rig: Rig, plan: Plan) -> Table:
    """stat of names that exist, and of names never seen before."""
    table = Table("thousands a second", TO_BEST_PEER)
    files = Files(64 * KIB, 32)
    with with_memory_baselines(rig, plan) as contenders:
        for name, folder in contenders.folders.items():
            files.do(folder, "put")
            contenders.settle(name)
        for _ in range(plan.rounds):
            for name, folder in contenders.folders.items():
                results = files.do(folder, "stat,miss", "--time", plan.seconds / 10)
                for step, result in results.items():
                    table.add(step, name, result["files_per_second"] / 1000)
    return table


def disk(rig: Rig, plan: Plan) -> Table:
    """One serial reader of files that are on the local disk, beside fio."""
    table = Table("GB/s from disk", {"to fio": ratio("tierfs", "fio")} | TO_BEST_PEER)
    mounts = Contenders(rig, plan, {}).mounts
    for files in (Files(MIB, plan.total // MIB), Files(8 * MIB, 2 * plan.total // (8 * MIB))):
        for each in mounts.values():
            files.do(each.path, "put")
            each.sync()
        fio(rig.folder / "fio", "write", files.total)
        for _ in range(plan.rounds):
            for name, each in mounts.items():
                if isinstance(each, Peer):
                    each.leave_only_on_disk()
                result = files.do(each.path, "get-disk")["get-disk"]
                table.add(f"get {files.label}", name, speed(result))
            table.add(f"get {files.label}", "fio", fio(rig.folder / "fio", "read", files.total))
        for each in mounts.values():
            files.do(each.path, "check")
    return table


def remote(rig: Rig, plan: Plan) -> Table:
    """One serial reader on a new mount, which looks its blocks up first as engines do."""
    table = Table("GB/s from MinIO", TO_BEST_PEER)
    sets = [Files(size, plan.total // size) for size in (MIB, 8 * MIB, plan.total)]
    writer = mount(rig, plan, "tierfs", prefix="shared")
    for files in sets:
        files.do(writer.path, "put")
    writer.sync()
    rig.discard(writer)
    for _ in range(plan.rounds):
        for name in NAMES:
            reader = mount(rig, plan, name, prefix="shared")
            for files in sets:
                # Prefetch starts at the first lookup, so the clock runs between the steps too.
                began = time.monotonic()
                results = files.do(reader.path, "stat,get" if files.number > 1 else "get")
                seconds = (
                    time.monotonic() - began if files.number > 1 else results["get"]["seconds"]
                )
                table.add(f"get {files.label}", name, files.total / seconds / GB)
                files.do(reader.path, "check")
            rig.discard(reader)
    return table


def cpu_seconds(pids: set[int]) -> float:
    # The CPU clock of a whole process, as clock_getcpuclockid(3) names it.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def idle(rig: Rig, plan: Plan) -> Table:
    """The CPU time of daemons that hold some files and are asked for nothing."""
    table = Table("idle")
    mounts = {"tierfs, no remote": rig.mount(), **Contenders(rig, plan, {}).mounts}
    for each in mounts.values():
        Files(MIB, 16).do(each.path, "put,get")
        each.sync()
    daemons = {name: {each.process.pid, each.server_pid} for name, each in mounts.items()}
    time.sleep(3 * plan.seconds)
    for _ in range(plan.rounds):
        before = {name: cpu_seconds(pids) for name, pids in daemons.items()}
        time.sleep(2 * plan.seconds)
        for name, pids in daemons.items():
            used = cpu_seconds(pids) - before[name]
            table.add("CPU ms a second", name, 1000 * used / (2 * plan.seconds))
    return table
