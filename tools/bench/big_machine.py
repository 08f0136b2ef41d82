"""The targets for a server with many drives and files. Each is a ratio within one run."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import tierfs
from rig import GIB, KIB, MIB, Rig, RigError, Tierfs, wait_until

from .against_peers import cpu_seconds
from .alone import CACHE
from .drives import throttled_mount
from .load import GB, Files, Plan, fio, speed
from .release import ReleasedTierfs, build_release
from .scale import SAMPLE, own_memory
from .tables import Table, Targets, ratio

BATCH = 1000
DEPTH = 64
DRIVE_RATE = 64 * 10**6


def small_files(first: int, end: int) -> Files:
    return Files(KIB, end - first, first=first, api="library", batch=BATCH)


def put_rate(mount: Tierfs, first: int, end: int) -> float:
    result = small_files(first, end).do(mount.path, "put", timeout=4 * 3600)["put"]
    return float(result["files_per_second"])


def puts(rig: Rig, plan: Plan) -> Table:
    """Puts of 1 KiB at --files, beside a hundredth of that and the last release."""
    few, last_tenth = max(plan.files // 100, 1), plan.files * 9 // 10
    options = (*CACHE, "--memory", 2 * plan.total, "--disk-size", GIB + plan.files * 8 * KIB)
    release, at_few, at_most = build_release(), [], []
    for _ in range(plan.rounds):
        mount = rig.start(Tierfs(rig.new_folder("tierfs"), options))
        at_few.append(put_rate(mount, 0, few))
        rig.discard(mount)
    for mount in (
        Tierfs(rig.new_folder("tierfs"), options),
        ReleasedTierfs(release, rig.new_folder("release"), *options),
    ):
        rig.start(mount)
        put_rate(mount, 0, last_tenth)
        at_most.append(put_rate(mount, last_tenth, plan.files))
        if mount.figure("dropped_files"):
            raise RigError("the disk had no room for every file")
        small_files(0, min(SAMPLE, last_tenth)).do(mount.path, "check")
        rig.discard(mount)
    table = Targets(f"puts of 1 KiB a second, at {plan.files:,} files")
    table.compare(f"beside {few:,} files", at_most[0], median(at_few), at_least=0.7)
    table.compare("beside the last release", at_most[0], at_most[1], at_least=5)
    return table


def name_of(number: int) -> str:
    """64 digits that sort by number, so that the catalog's index grows only at its end."""
    return f"{number:016x}{number * 0x9E3779B97F4A7C15 % 2**64:016x}" * 2


def fill(mount: Tierfs, first: int, end: int, step: int) -> None:
    """Every `step`th file has 1 KiB, and the others are empty."""
    block = bytes(KIB)
    # The next batch is made ready while the daemon works on the last.
    with tierfs.Client(mount.path) as client, ThreadPoolExecutor(2) as threads:

        def put(start: int) -> None:
            numbers = range(start, min(start + 10 * BATCH, end))
            values = [b"" if number % step else block for number in numbers]
            client.put(map(name_of, numbers), values).check()

        list(threads.map(put, range(first, end, 10 * BATCH)))
    mount.sync(3600)


def await_rest(mount: Tierfs) -> None:
    """Returns once the server has done what it does in the background after a start."""
    server = {mount.server_pid}

    def is_at_rest() -> bool:
        before = cpu_seconds(server)
        time.sleep(0.5)
        return cpu_seconds(server) - before < 0.01

    wait_until(is_at_rest, "the server to come to rest", timeout=600)


def stat_cost(folder: Path, names: list[str], size: int | None) -> float:
    """The median in µs. A `size` of None means that the names are absent."""
    descriptor, costs = os.open(folder, os.O_RDONLY), []
    try:
        for name in names:
            found, began = None, time.perf_counter_ns()
            with suppress(FileNotFoundError):
                found = os.stat(name, dir_fd=descriptor).st_size
            costs.append(time.perf_counter_ns() - began)
            if found != size:
                raise RigError(f"{name} has the size {found}, and not {size}")
    finally:
        os.close(descriptor)
    return median(costs) / 1000


def cold_costs(mount: Tierfs, rounds: int, numbers: list[int]) -> dict[str, float]:
    """Each round follows a remount, so that neither the kernel nor the daemon knows a name."""
    present = [name_of(number) for number in random.sample(numbers, len(numbers))]
    absent = [f"{name[:-1]}x" for name in present]
    results: dict[str, list[float]] = {"stat": [], "miss": [], "idle": [], "memory": []}
    for _ in range(rounds):
        mount.stop(timeout=3600)
        mount.start()
        await_rest(mount)
        results["idle"].append(own_memory(mount))
        results["miss"].append(stat_cost(mount.path, absent, None))
        results["stat"].append(stat_cost(mount.path, present, KIB))
        results["memory"].append(own_memory(mount))
    return {name: median(values) for name, values in results.items()}


def cold_files(rig: Rig, plan: Plan) -> Table:
    """Lookups and the daemon's memory at ten times --files, beside a tenth of --files."""
    few, some, most = max(plan.files // 10, 1), plan.files, 10 * plan.files
    costs, filled = {}, {}
    for counts in ((few,), (some, most)):
        mount = rig.mount(*CACHE, memory=2 * plan.total, disk=2 * GIB)
        for had, count in zip((0, *counts), counts):
            step = max(count // SAMPLE, 1)
            fill(mount, had, count, step)
            filled[count] = own_memory(mount)
            numbers = [number for number in range(0, count, step) if number >= had]
            costs[count] = cold_costs(mount, plan.rounds, numbers)
        rig.discard(mount)
    further = (costs[most]["idle"] - costs[some]["idle"]) * MIB / (most - some)
    table = Targets(f"at {most:,} files")
    for name, label in (("stat", "first stat"), ("miss", "miss")):
        label += f", µs, beside {few:,} files"
        table.compare(label, costs[most][name], costs[few][name], at_most=2)
    table.bound("daemon after a remount and those lookups, MiB", costs[most]["memory"], 400)
    table.bound("daemon after putting them, MiB", filled[most], 400)
    table.bound(f"bytes for each file beyond {some:,}", further, 16)
    return table


def put_and_sync(mount: Tierfs, files: Files) -> float:
    """In GB/s, until all is on disk."""
    began = time.monotonic()
    files.do(mount.path, "put")
    mount.sync(600)
    return files.total / (time.monotonic() - began) / GB


def blocks(rig: Rig, plan: Plan) -> Table:
    """Batches of 64 KiB blocks to and from disk, beside fio at that size and depth."""
    table = Table("GB/s (target: 0.8)", {"to fio": ratio("tierfs", "fio")})
    files = Files(64 * KIB, 10 * plan.total // (64 * KIB), api="library", batch=DEPTH)
    rows = {"write": "64 KiB to disk, sustained", "read": f"64 KiB from disk, {DEPTH} a call"}
    for _ in range(plan.rounds):
        for direction, row in rows.items():
            table.add(row, "fio", fio(rig.folder / "fio", direction, files.total, 64 * KIB, DEPTH))
        (rig.folder / "fio").unlink()
        mount = rig.mount(*CACHE, memory=plan.total, disk=4 * files.total)
        table.add(rows["write"], "tierfs", put_and_sync(mount, files))
        table.add(rows["read"], "tierfs", speed(files.do(mount.path, "get-disk")["get-disk"]))
        rig.discard(mount)
    return table


def drives(rig: Rig, plan: Plan) -> Table:
    """Two drives beside one, each throttled to the same rate."""
    title = f"MB/s, with drives of {DRIVE_RATE // 10**6} (target: 1.8)"
    table = Table(title, {"two to one": ratio("two drives", "one drive")})
    files = Files(MIB, 2 * plan.total // MIB, api="library", batch=16)
    size, options = 2 * files.total + 64 * MIB, (*CACHE, "--memory", plan.total)
    for _ in range(plan.rounds):
        for count, column in enumerate(("one drive", "two drives"), 1):
            with throttled_mount(rig, count, size, DRIVE_RATE, *options) as mount:
                table.add("1 MiB to disk", column, 1000 * put_and_sync(mount, files))
                read = files.do(mount.path, "get-disk")["get-disk"]
                table.add("1 MiB from disk", column, 1000 * speed(read))
    return table
