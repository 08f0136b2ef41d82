"""The work of the table against /dev/shm, and the one way in which anything is timed at it."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rig import KIB, MIB, Mount, Rig, RigError, run

from .load import GB, Files, Plan, speed

LARGE = 8 * MIB
STEPS = ("put", "first get", "repeated get")
#: The sizes and the numbers of threads at which peers are measured too.
SHAPES = ((64 * KIB, 1), (MIB, 1), (LARGE, 1), (LARGE, 2))
STREAMS = 8


class Side(NamedTuple):
    folder: Path
    files: Files
    #: Waits for uploads, which would otherwise take their time from the next step.
    settle: Callable[[], None] = lambda: None
    #: How often all bytes are checked between the first get and the repeated one.
    checks: int = 1


def resident_files(plan: Plan, size: int, threads: int = 1) -> Files:
    return Files(size, min(4 * plan.total // size, 2048), threads)


def one_round(side: Side, turn: int) -> dict[str, float]:
    """GB/s for each of STEPS, on new files, all of whose bytes are checked."""
    files = side.files.fresh(turn)
    put = files.do(side.folder, "put")["put"]
    side.settle()
    first = files.do(side.folder, "get")["get"]
    repeated = files.do(side.folder, "check," * side.checks + "get,remove")["get"]
    side.settle()
    return dict(zip(STEPS, map(speed, (put, first, repeated))))


def race(plan: Plan, *sides: Side) -> list[dict[str, list[float]]]:
    """Each side's rates, by step. They take turns, after one round that warms them up."""
    rounds = [[one_round(side, turn) for side in sides] for turn in range(plan.rounds + 1)][1:]
    return [{step: [each[step] for each in turns] for step in STEPS} for turns in zip(*rounds)]


class ColdObject:
    """One large file that only the bucket has."""

    NAME = "cold"

    def __init__(self, rig: Rig, plan: Plan, prefix: str) -> None:
        self.rig, self.prefix, self.size = rig, prefix, 4 * plan.total
        self.label = f"a cold object of {self.size // MIB} MiB, against eight plain GETs"
        self.original, self.offsets = rig.folder / self.NAME, range(0, self.size, LARGE)
        with self.original.open("wb") as file:
            for at in self.offsets:
                file.write(os.urandom(min(LARGE, self.size - at)))

    def write_through(self, folder: Path) -> None:
        shutil.copyfile(self.original, folder / self.NAME)

    def read_through(self, reader: Mount) -> float:
        """GB/s for one serial reader. The mount must be new, and is discarded."""
        path, began = reader.path / self.NAME, time.monotonic()
        run("dd", f"if={path}", "of=/dev/null", f"bs={LARGE}", timeout=600)
        seconds = time.monotonic() - began
        run("cmp", self.original, path, timeout=600)
        self.rig.discard(reader)
        return self.size / seconds / GB

    def plain_gets(self) -> float:
        """GB/s for GETs of 8 MiB, eight at a time, whose bytes are thrown away."""
        minio = self.rig.minio
        command: list[object] = [*minio.CURL, "--parallel", "--parallel-immediate"]
        command += ["--parallel-max", STREAMS]
        for at in self.offsets:
            command += ["--range", f"{at}-{at + LARGE - 1}", "--output", os.devnull]
            command += ["--write-out", r"%{size_download}\n"]
            command += [*minio.signed(f"{self.prefix}/{self.NAME}"), "--next"]
        began = time.monotonic()
        sizes = run(*command[:-1], timeout=600)
        seconds = time.monotonic() - began
        if sum(map(int, sizes.split())) != self.size:
            raise RigError("the plain GETs did not return the whole object")
        return self.size / seconds / GB
