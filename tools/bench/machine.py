"""What the figures were measured on."""

import os
import platform
import re
from pathlib import Path

from rig import GIB, Rig, program, run

from .tables import Table, Words

PROGRAMS = ("minio", "fio")


def printed_by(*words: object) -> str:
    """Both streams, since some programs print their help and version as errors."""
    return run("/bin/sh", "-c", 'exec "$@" 2>&1', "sh", *words)


def version(command: object) -> str:
    return printed_by(command, "--version").splitlines()[0]


def processors() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} processors ({model[1] if model else platform.machine()})"
    )


def kernel() -> str:
    return f"Linux {platform.release().partition('-')[0]}"


def describe(rig: Rig) -> Table:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    filesystem = run("findmnt", "--noheadings", "--output", "FSTYPE", "--target", rig.folder)
    facts = {
        "CPU": processors(),
        "memory": f"{memory / GIB:.0f} GiB",
        "kernel": kernel(),
        "disk": filesystem.split()[-1],
        "programs": "; ".join(map(version, (program("tierfs"), *PROGRAMS))),
    }
    table = Words("measured on", [""])
    for fact in facts.items():
        table.say(*fact)
    return table
