"""What the figures were measured on."""

import os
import platform
import re
from pathlib import Path

from rig import GIB, Rig, program, run

from .peers import Rclone, S3fs
from .tables import Table, Words

PROGRAMS = ("fio", "rclone", "s3fs")


def version(command: object) -> str:
    return run(command, "--version").splitlines()[0]


def describe(rig: Rig) -> Table:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    filesystem = run("findmnt", "--noheadings", "--output", "FSTYPE", "--target", rig.folder)
    facts = {
        "CPU": f"{len(os.sched_getaffinity(0))} of {model[1] if model else platform.machine()}",
        "memory": f"{memory / GIB:.0f} GiB",
        "kernel": f"Linux {platform.release().partition('-')[0]}",
        "disk": filesystem.split()[-1],
        "programs": "; ".join(map(version, (program("tierfs"), "minio", *PROGRAMS))),
        "rclone mount": f"`{Rclone.TUNING}`",
        "s3fs": f"`use_cache,{S3fs.TUNING}`",
    }
    table = Words("measured on", [""])
    for fact in facts.items():
        table.say(*fact)
    return table
