"""The sections in which tierfs is compared with the machine, or with itself."""

import json
import shutil
import time
from pathlib import Path

from rig import KIB, MIB, Rig, RigError, Tierfs, program, run, wait_until
from rig.server import OFFLINE
from rig.system import ROOT, spawn

from .load import GB, Files, Plan, fio, speed
from .peers import shm
from .tables import Skip, Table, ratio

CACHE = ("--class", "cache")
LARGE = 8 * MIB


def roomy_mount(rig: Rig, plan: Plan, *options: str) -> Tierfs:
    return rig.mount(*options, memory=16 * plan.total, disk=32 * plan.total)


def resident_files(plan: Plan, size: int) -> Files:
    return Files(size, min(4 * plan.total // size, 2048))


def race_shm(table: Table, plan: Plan, mount: Tierfs, files: Files, label: str) -> None:
    with shm() as baseline:
        sides = {"tierfs": (mount.path, files), "/dev/shm": (baseline, files._replace(api="file"))}
        for turn in range(plan.rounds):
            for name, (folder, theirs) in sides.items():
                results = theirs.fresh(turn).do(folder, "put,check,get,remove")
                for step in ("put", "get"):
                    table.add(f"{step} {files.label}, {label}", name, speed(results[step]))


def modes(rig: Rig, plan: Plan) -> Table:
    """The classes and the fast paths without a remote, beside /dev/shm."""
    table = Table("GB/s", {"to /dev/shm": ratio("tierfs", "/dev/shm")})
    for label, options, sizes in (
        ("`cache`", CACHE, (64 * KIB, MIB, LARGE)),
        ("`keep`", (), (LARGE,)),
        ("`--direct-writes`", (*CACHE, "--direct-writes"), (LARGE,)),
        ("`--passthrough off`", (*CACHE, "--passthrough", "off"), (LARGE,)),
    ):
        mount = roomy_mount(rig, plan, *options)
        for size in sizes:
            race_shm(table, plan, mount, resident_files(plan, size), label)
        rig.discard(mount)
    return table


def library(rig: Rig, plan: Plan) -> Table:
    """libtierfs's batches, beside a loop over files in /dev/shm with the same buffers."""
    table = Table("GB/s", {"to /dev/shm": ratio("tierfs", "/dev/shm")})
    mount = roomy_mount(rig, plan, *CACHE)
    for size, batch in ((64 * KIB, 512), (MIB, 64), (LARGE, 8)):
        files = resident_files(plan, size)._replace(api="library", batch=batch)
        race_shm(table, plan, mount, files, f"{batch} a call")
    return table


def calls(rig: Rig, plan: Plan) -> Table:
    """libtierfs's views and existence checks."""
    table = Table("libtierfs")
    mount = roomy_mount(rig, plan, *CACHE)
    large = Files(LARGE, plan.total // LARGE, api="library")
    small = Files(4 * KIB, 4000, api="library", batch=1000)
    for files in (large, small):
        files.do(mount.path, "put")
    for _ in range(plan.rounds):
        view = large.do(mount.path, "view", "--time", plan.seconds / 4)["view"]
        for percentile in ("p50", "p99"):
            table.add(f"view of 8 MiB, {percentile} in µs", "tierfs", view[f"{percentile}_us"])
        results = small.do(mount.path, "stat,miss", "--time", plan.seconds / 4)
        for step, kind in (("stat", "present"), ("miss", "absent")):
            table.add(f"exists a second, {kind} keys", "tierfs", results[step]["files_per_second"])
    return table


def sustained(rig: Rig, plan: Plan) -> Table:
    """Writes of ten times the memory tier until all is on disk, beside fio."""
    table = Table("GB/s to disk", {"to fio": ratio("tierfs", "fio")})
    files = Files(LARGE, 10 * plan.total // LARGE)
    for _ in range(plan.rounds):
        baseline = fio(rig.folder / "fio", "write", files.total)
        (rig.folder / "fio").unlink()
        for kind in ("cache", "keep"):
            mount = rig.mount("--class", kind, memory=plan.total, disk=4 * files.total)
            began = time.monotonic()
            files.do(mount.path, "put")
            mount.sync()
            rate = files.total / (time.monotonic() - began) / GB
            table.add(f"put {files.label}, `{kind}`", "tierfs", rate)
            table.add(f"put {files.label}, `{kind}`", "fio", baseline)
            rig.discard(mount)
    return table


def order(rig: Rig, plan: Plan) -> Table:
    """Writes until all is in the bucket, with order=safe beside order=any."""
    table = Table("MB/s to MinIO", {"safe to any": ratio("safe", "any")})
    small = 10_000 * plan.total // (128 * MIB)
    # Files of one size never wait for each other, so the second row has sizes that must.
    mixed = [Files(KIB << turn % 5, small // 50, first=turn * small) for turn in range(50)]
    loads = {
        f"{small:,} files of 4 KiB": [Files(4 * KIB, small)],
        f"{small:,} files of 1 to 16 KiB": mixed,
        f"8 shards of {plan.total // MIB} MiB, and a marker": [
            Files(plan.total, 8),
            Files(KIB, 1, first=8),
        ],
    }
    for turn in range(plan.rounds):
        for row, (label, sets) in enumerate(loads.items()):
            for rule in ("safe", "any") if turn % 2 else ("any", "safe"):
                options = ("--set", f"out order={rule}")
                prefix = f"{turn}-{row}-{rule}"
                mount = rig.mount(
                    *options,
                    memory=16 * plan.total,
                    disk=32 * plan.total,
                    remote=True,
                    prefix=prefix,
                )
                mount.sync()
                began = time.monotonic()
                for files in sets:
                    files.do(mount.path / "out", "put")
                mount.sync(600)
                seconds = time.monotonic() - began
                table.add(label, rule, sum(files.total for files in sets) / seconds / 1e6)
                # The bucket would otherwise fill the disk under test.
                shutil.rmtree(mount.path / "out")
                mount.sync(600)
                rig.discard(mount)
    return table


def latency(rig: Rig, plan: Plan) -> Table:
    """A memory hit when idle, and while a writer keeps spills and uploads going."""
    with shm() as baseline:
        return latency_beside(baseline, rig, plan)


def latency_beside(baseline: Path, rig: Rig, plan: Plan) -> Table:
    table = Table("µs for a get of 1 MiB", {"busy to idle": ratio("busy", "idle")})
    mount = rig.mount(*CACHE, memory=2 * plan.total, disk=16 * plan.total, remote=True)
    hot, flood = Files(MIB, 16), mount.path / "flood"
    folders = {"tierfs": mount.path, "/dev/shm": baseline}
    for folder in folders.values():
        hot.do(folder, "put")
    mount.ctl("warm", "--pin", mount.path)

    def measure(column: str) -> None:
        for name, folder in folders.items():
            result = hot.do(folder, "get", "--time", plan.seconds)["get"]
            for percentile in ("p50", "p99"):
                table.add(f"{name}, {percentile}", column, result[f"{percentile}_us"])

    def await_more(counter: str) -> None:
        before = mount.figure(counter)
        wait_until(lambda: mount.figure(counter) > before, f"more {counter}")

    for turn in range(plan.rounds):
        mount.sync()
        measure("idle")
        flood.mkdir(exist_ok=True)
        writer = spawn(
            Files(LARGE, 1_000_000).fresh(turn).command(flood, "put"), rig.folder / "writer"
        )
        try:
            await_more("memory_evicted_bytes")
            await_more("uploaded_bytes")
            measure("busy")
            if writer.poll() is not None:
                raise RigError(f"the writer ended: {(rig.folder / 'writer').read_text()}")
        finally:
            writer.terminate()
            writer.wait()
        # The cache may drop a file between the listing and its removal.
        shutil.rmtree(flood, ignore_errors=True)
    return table


def sglang(rig: Rig, plan: Plan) -> Table:
    """SGLang's prefetch through the plug-in, beside its `file` backend on the same mount."""
    python = ROOT / "build/frameworks/env/bin/python"
    if not python.exists():
        raise Skip("`make test-frameworks` has not made its environment yet")
    table = Table("GB/s in pages of 1 MiB", {"plug-in to `file`": ratio("plug-in", "file")})
    mount = rig.mount(*CACHE, memory=8 * plan.total, disk=16 * plan.total, remote=True)
    script = ROOT / "tests/frameworks/time_sglang.py"
    library = f"TIERFS_LIBRARY={program('libtierfs.so')}"
    output = run(
        "env", library, python, script, mount.path, plan.total // MIB, plan.rounds, timeout=600
    )
    for tier, backends in json.loads(output.splitlines()[-1]).items():
        for backend, rates in backends.items():
            table.add(f"from {tier}", backend, *(rate / GB for rate in rates))
    return table


def lmcache(rig: Rig, plan: Plan) -> Table:
    """LMCache's tasks through the plug-in, beside its `fs` adapter on the mount and on /dev/shm."""
    python = ROOT / "build-tools/servers/lmcache-0.5.7.post1/bin/python"
    if not python.exists():
        raise Skip("`make test-servers` has not made its environment yet")
    others = ("`fs` on the mount", "`fs` on /dev/shm")
    table = Table("chunks of 1 MiB", {f"plug-in to {it}": ratio("plug-in", it) for it in others})
    rows = {
        "store": ("store, GB/s", MIB / GB),
        "lookup": ("lookup, thousands a second", 1e-3),
        "load": ("load, GB/s", MIB / GB),
    }
    mount = roomy_mount(rig, plan, *CACHE)
    variables = OFFLINE | {"TIERFS_LIBRARY": str(program("libtierfs.so"))}
    command = ["env", *map("=".join, variables.items()), python]
    command += [ROOT / "tests/servers/time_lmcache.py", mount.path]
    with shm() as tmpfs:
        output = run(*command, tmpfs, plan.total // MIB, plan.rounds, timeout=600)
    for task, adapters in json.loads(output.splitlines()[-1]).items():
        label, unit = rows[task]
        for adapter, rates in adapters.items():
            table.add(label, adapter, *(rate * unit for rate in rates))
    return table
