"""The programs that make the load: tierctl bench and fio."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from rig import KIB, MIB, RigError, program, run

GB = 1e9


class Plan(NamedTuple):
    rounds: int
    total: int  #: bytes; every amount of data is a multiple of this
    seconds: float  #: every duration is a multiple of this
    files: int
    members: int = 200
    trace: Path | None = None
    peers: tuple[str, ...] = ()


class Files(NamedTuple):
    """A set of files, which stays in a directory until a `remove` step."""

    size: int
    number: int
    threads: int = 1
    first: int = 0
    api: str = "file"
    batch: int = 1

    @property
    def label(self) -> str:
        size = f"{self.size // MIB} MiB" if self.size >= MIB else f"{self.size // KIB} KiB"
        return size + (f", {self.threads} threads" if self.threads > 1 else "")

    @property
    def total(self) -> int:
        return self.size * self.number

    def fresh(self, turn: int) -> Files:
        """As many files again, under names that no other turn uses."""
        return self._replace(first=turn * self.number)

    def command(self, folder: Path, steps: str, *more: object) -> list[object]:
        return [
            *(program("tierctl"), "bench", "--json", "--keep", "--steps", steps, *more),
            *("--size", self.size, "--count", self.number, "--first", self.first),
            *("--threads", self.threads, "--api", self.api, "--batch", self.batch, folder),
        ]

    def do(self, folder: Path, steps: str, *more: object, timeout: float = 600) -> dict[str, Any]:
        """The result of each step."""
        results = json.loads(run(*self.command(folder, steps, *more), timeout=timeout))["results"]
        if any(result["missed"] for result in results):
            raise RigError(f"{folder} lost files of {self.size} bytes during {steps}")
        return {result["step"]: result for result in results}


def speed(result: Any) -> float:
    """In GB/s."""
    return float(result["bytes_per_second"]) / GB


def fio(path: Path, direction: str, size: int, block: int = MIB, depth: int = 16) -> float:
    """The disk's own GB/s for a sequential read or write."""
    how = (
        f"--bs={block}",
        "--direct=1",
        "--ioengine=io_uring",
        f"--iodepth={depth}",
        "--end_fsync=1",
    )
    what = (f"--filename={path}", f"--size={size}", f"--rw={direction}")
    report = json.loads(run("fio", "--name=disk", "--output-format=json", *how, *what, timeout=600))
    return float(report["jobs"][0][direction]["bw_bytes"]) / GB
