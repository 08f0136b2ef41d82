"""The sections in which the peers that are installed each have a mount of one MinIO."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from statistics import median

from rig import KIB, MIB, Rig, Tierfs

from .load import GB, Files, Plan, fio, speed
from .machine import version
from .peers import PEERS, Peer, huge_tmpfs, shm
from .races import LARGE, SHAPES, STEPS, ColdObject, Side, race, resident_files
from .tables import Row, Skip, Table, Tables, Words, ratio

SHARED = "shared"


def to_best(peers: Sequence[str]) -> dict[str, Callable[[Row], float]]:
    return {"to the best peer": ratio("tierfs", *peers)} if peers else {}


def mount(rig: Rig, plan: Plan, name: str, prefix: str) -> Tierfs | Peer:
    if name in PEERS:
        return rig.start(PEERS[name](rig, prefix))
    sizes = {"memory": 8 * plan.total, "disk": 32 * plan.total}
    return rig.mount("--class", "cache", **sizes, remote=True, prefix=prefix)


def mount_each(rig: Rig, plan: Plan, names: Sequence[str]) -> dict[str, Tierfs | Peer]:
    return {name: mount(rig, plan, name, prefix=name) for name in names}


def share(rig: Rig, plan: Plan, write: Callable[[Tierfs | Peer], object]) -> None:
    """Fills the prefix SHARED so that tierfs and every peer can read it."""
    for name in ("tierfs", *(name for name in plan.peers if not PEERS[name].PLAIN_OBJECTS)):
        writer = mount(rig, plan, name, SHARED)
        write(writer)
        writer.sync()
        rig.discard(writer)


def tuning(plan: Plan) -> Table:
    table = Words("peer", ["version", "tuning, beside a cache folder on the disk"])
    for name in plan.peers:
        table.say(name, version(PEERS[name].PROGRAMS[0]), f"`{PEERS[name].TUNING}`")
    return table


def peers(rig: Rig, plan: Plan) -> Table:
    """The peers at the work of `speed`, as ratios to the same baselines."""
    if not plan.peers:
        raise Skip("no peer is on PATH")
    plan = plan._replace(rounds=min(plan.rounds, 3))  # a peer's round takes many seconds
    table = Table("as a multiple of /dev/shm")
    limit, mounts = huge_tmpfs(rig), mount_each(rig, plan, plan.peers)
    with shm() as baseline:
        for size, threads in SHAPES:
            files = resident_files(plan, size, threads)
            few = files._replace(number=max(min(files.number // 8, 128), threads))
            sides = {"huge-page tmpfs": Side(limit, files)}
            sides |= {name: Side(each.path, few, each.sync) for name, each in mounts.items()}
            # They do not take turns, since the baseline is slower after a peer's long round.
            [base] = race(plan, Side(baseline, files))
            for name, side in sides.items():
                [rates] = race(plan, side)
                for step in STEPS:
                    ratios = (rate / median(base[step]) for rate in rates[step])
                    table.add(f"{files.label}, {step}", name, *ratios)
    for each in mounts.values():
        rig.discard(each)
    cold = ColdObject(rig, plan, SHARED)
    share(rig, plan, lambda writer: cold.write_through(writer.path))
    for _ in range(plan.rounds):
        plain = cold.plain_gets()
        for name in plan.peers:
            table.add(cold.label, name, cold.read_through(mount(rig, plan, name, SHARED)) / plain)
    return Tables(table, tuning(plan))


def lookups(rig: Rig, plan: Plan) -> Table:
    """stat of names that exist, and of names never seen before."""
    table = Table("thousands a second", to_best(plan.peers))
    files, mounts = Files(64 * KIB, 32), mount_each(rig, plan, ("tierfs", *plan.peers))
    with shm() as baseline:
        folders = {name: each.path for name, each in mounts.items()} | {"/dev/shm": baseline}
        for folder in folders.values():
            files.do(folder, "put")
        for each in mounts.values():
            each.sync()
        for _ in range(plan.rounds):
            for name, folder in folders.items():
                results = files.do(folder, "stat,miss", "--time", plan.seconds / 10)
                for step, result in results.items():
                    table.add(step, name, result["files_per_second"] / 1000)
    return table


def disk(rig: Rig, plan: Plan) -> Table:
    """One serial reader of files that are on the local disk, beside fio."""
    others = [name for name in plan.peers if PEERS[name].CACHES_ON_DISK]
    table = Table("GB/s from disk", {"to fio": ratio("tierfs", "fio")} | to_best(others))
    mounts = mount_each(rig, plan, ("tierfs", *others))
    for files in (Files(MIB, plan.total // MIB), Files(LARGE, 2 * plan.total // LARGE)):
        for each in mounts.values():
            files.do(each.path, "put,get")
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
    table = Table("GB/s from MinIO", to_best(plan.peers))
    sets = [Files(size, plan.total // size) for size in (MIB, LARGE)]
    share(rig, plan, lambda writer: [files.do(writer.path, "put") for files in sets])
    for _ in range(plan.rounds):
        for name in ("tierfs", *plan.peers):
            reader = mount(rig, plan, name, SHARED)
            for files in sets:
                # Prefetch starts at the first lookup, so the clock runs between the steps too.
                began = time.monotonic()
                files.do(reader.path, "stat,get")
                table.add(f"get {files.label}", name, files.total / (time.monotonic() - began) / GB)
                files.do(reader.path, "check")
            rig.discard(reader)
    return table


def cpu_seconds(pids: set[int]) -> float:
    # The CPU clock of a whole process, as clock_getcpuclockid(3) names it.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def idle(rig: Rig, plan: Plan) -> Table:
    """The CPU time of daemons that hold some files and are asked for nothing."""
    table = Table("idle")
    mounts = {"tierfs, no remote": rig.mount(), **mount_each(rig, plan, ("tierfs", *plan.peers))}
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
