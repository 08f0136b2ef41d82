"""The sections in which tierfs is compared with the machine, or with itself."""

import json
import shutil
import time

from rig import KIB, MIB, Rig, Tierfs, program, run
from rig.server import OFFLINE
from rig.system import ROOT

from .load import GB, Files, Plan, fio
from .peers import shm
from .races import LARGE
from .tables import Skip, Table, Words, ratio, spread

CACHE = ("--class", "cache")


def roomy_mount(rig: Rig, plan: Plan, *options: str, remote: bool = False) -> Tierfs:
    return rig.mount(*options, memory=16 * plan.total, disk=32 * plan.total, remote=remote)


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


def sglang(rig: Rig, plan: Plan) -> Table:
    """SGLang's prefetch through the plug-in, beside its own `file` and `fast_file` backends."""
    python = ROOT / "build/frameworks/env/bin/python"
    if not python.exists():
        raise Skip("`make test-frameworks` has not made its environment yet")
    table = Words("GB/s in pages of 1 MiB", ["beside", "plug-in", "baseline", "ratio"])
    mount = rig.mount(*CACHE, memory=8 * plan.total, disk=16 * plan.total, remote=True)
    script = ROOT / "tests/frameworks/time_sglang.py"
    library = f"TIERFS_LIBRARY={program('libtierfs.so')}"
    command = ["env", library, python, script, mount.path]
    with shm() as tmpfs:
        output = run(*command, tmpfs, plan.total // MIB, plan.rounds, timeout=600)
    for tier, backends in json.loads(output.splitlines()[-1]).items():
        speeds = {name: [rate / GB for rate in rates] for name, rates in backends.items()}
        ours = speeds.pop("plug-in")
        for name, theirs in speeds.items():
            lead = ratio("plug-in", name)({"plug-in": ours, name: theirs})
            table.say(f"from {tier}", name, spread(ours), spread(theirs), f"**{lead:.2f}**")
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
