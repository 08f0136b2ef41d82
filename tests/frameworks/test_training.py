"""Two ranks on two mounts with consistency=close-to-open, killed at random moments."""

import os
import random
import re
import subprocess
import sys
import time

import drive_training
import pytest

RANKS = 2
ROUNDS = 12 if os.environ.get("TIERFS_SOAK") else 3
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


def cold_mount(rig):
    return rig.mount("--set", "run consistency=close-to-open", remote=True)


def start_rank(style, mount, meeting, rank):
    words = (sys.executable, drive_training.__file__, style, mount.path / "run", meeting)
    return subprocess.Popen(
        [*words, str(rank), str(RANKS)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        text=True,
    )


def await_step(rank, event):
    words = rank.stdout.readline().split()
    assert words[:1] == [event], "the job has failed"
    return int(words[1])


def train_and_kill(rig, style, fraction):
    """Kills the job at that fraction of its third save, going by how long the second took.

    Returns the steps that it reported as saved.
    """
    mounts = [cold_mount(rig) for _ in range(RANKS)]
    meeting = rig.new_folder("meeting") / "file"
    ranks = [start_rank(style, mount, meeting, rank) for rank, mount in enumerate(mounts)]
    steps = []
    try:
        for _ in range(2):
            await_step(ranks[0], "saving")
            began = time.monotonic()
            steps.append(await_step(ranks[0], "saved"))
            duration = time.monotonic() - began
        await_step(ranks[0], "saving")
        with pytest.raises(subprocess.TimeoutExpired):
            ranks[0].wait(fraction * duration)
    finally:
        for process in [mount.process for mount in mounts] + ranks:
            process.kill()
        rest = ranks[0].stdout.read()
        for rank in ranks:
            rank.communicate()
        for mount in mounts:
            rig.discard(mount)
    return steps + [int(step) for step in re.findall(r"saved (\d+)", rest)]


@pytest.mark.parametrize("name", drive_training.STYLES)
def test_a_job_restarts_on_cold_mounts_after_a_kill_at_any_moment(rig, name):
    style, last = drive_training.STYLES[name], 0
    for number in range(ROUNDS):
        fraction = (number + random.random()) / ROUNDS
        steps = train_and_kill(rig, name, fraction)
        assert steps[0] == last + 1
        third = cold_mount(rig)
        left = third.path.glob(f"run/*checkpoint-{steps[1] + 1}/*")
        print(f"killed at {fraction:.2f}, leaving", [f"{f.parent.name}/{f.name}" for f in left])
        whole = style.whole_steps(third.path / "run")
        last = whole[-1]
        assert last >= steps[-1] and whole == list(range(1, last + 1))
        for step in whole[-2:]:
            drive_training.verify(style, third.path / "run", step, RANKS)
        rig.discard(third)
