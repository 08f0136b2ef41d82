"""One rank of a training job that knows nothing of tierfs, and never sleeps.

Usage: drive_training.py STYLE OUTPUT-DIR MEETING-FILE RANK RANKS
It resumes from the last checkpoint, and prints each step's number before and after its save.
"""

import itertools
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


def state_of(step, rank):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return {f"rank{rank}": torch.randn(256, 1024, generator=generator)}


def steps_in(output):
    names = (re.fullmatch(r"checkpoint-(\d+)", name) for name in os.listdir(output))
    return sorted(int(name[1]) for name in names if name)


class Distributed:
    """torch.distributed.checkpoint, whose last act is to rename .metadata into place."""

    def save(self, output, step, rank):
        dcp.save(state_of(step, rank), checkpoint_id=output / f"checkpoint-{step}")

    def whole_steps(self, output):
        return [s for s in steps_in(output) if (output / f"checkpoint-{s}/.metadata").exists()]

    def load(self, folder, rank):
        state = {name: torch.empty_like(tensor) for name, tensor in state_of(0, rank).items()}
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        return state


class Trainer:
    """As the Hugging Face Trainer does: a staging folder, a barrier, and a rename by rank 0."""

    def save(self, output, step, rank):
        staging = output / f"tmp-checkpoint-{step}"
        os.makedirs(staging, exist_ok=True)
        torch.save(state_of(step, rank), staging / f"rank{rank}.pt")
        dist.barrier()
        if rank == 0:
            os.rename(staging, output / f"checkpoint-{step}")
            descriptor = os.open(output / f"checkpoint-{step}", os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def whole_steps(self, output):
        return steps_in(output)

    def load(self, folder, rank):
        return torch.load(folder / f"rank{rank}.pt")


STYLES = {"distributed": Distributed(), "trainer": Trainer()}


def verify(style, output, step, ranks):
    for rank in range(ranks):
        got, wanted = style.load(output / f"checkpoint-{step}", rank), state_of(step, rank)
        assert all(got[name].equal(wanted[name]) for name in wanted)


def main(style, output, meeting, rank, ranks):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    last = max(style.whole_steps(output), default=0)
    if last:
        verify(style, output, last, ranks)
    dist.barrier()
    for step in itertools.count(last + 1):
        print("saving", step, flush=True)
        style.save(output, step, rank)
        dist.barrier()
        print("saved", step, flush=True)
        assert style.whole_steps(output)[-1] == step
        verify(style, output, step, ranks)
        dist.barrier()


if __name__ == "__main__":
    main(STYLES[sys.argv[1]], Path(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:]))
