"""The example, with a real model from Hugging Face."""

import os
import subprocess
import sys
from pathlib import Path

from rig import MIB, program

EXAMPLE = Path(__file__).parents[2] / "examples/prefix_cache.py"


def test_a_cold_mount_gives_the_same_tokens_without_the_prefill(rig):
    first, cold = (rig.mount("--class", "cache", memory=512 * MIB, remote=True) for _ in range(2))
    path = f"{program('tierctl').parent}:{os.environ['PATH']}"
    command = [sys.executable, EXAMPLE, first.path, cold.path]
    table = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    print(table)
    rows = [line.split(maxsplit=4) for line in table.splitlines()[1:]]
    cached = {row[0]: int(row[1]) for row in rows}
    assert cached == {"recompute": 0, "memory": 2048, "disk": 2048, "S3": 2048}
    assert len({row[4] for row in rows}) == 1
    assert first.figure("disk_read_bytes") >= 90 * MIB
    assert cold.figure("downloaded_bytes") >= 90 * MIB
