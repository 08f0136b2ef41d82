"""The hit ratio of a trace through a mount, beside that of LRU."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from rig import MIB, Rig, RigError

from .fleet_size import BLOCK, block, read_trace
from .load import Plan
from .tables import Skip, Table, Words

MEMORY = 16 * MIB
#: The disk holds this share of the trace's distinct blocks, or else the least that a mount takes.
SHARE = 0.02
LEAST_DISK = 32 * MIB
#: The folder's files are counted this often in the second half of a replay.
COUNTS = 30
#: For each row: the requests that run at once, and the threads that they run on.
CLIENTS = {
    "one request at a time": (1, 1),
    "four at a time, on a thread each": (4, 4),
    "four at a time, on one thread": (4, 1),
}


class Access(NamedTuple):
    #: A lane runs one request at a time.
    lane: int
    number: int
    begins_request: bool


def interleave(requests: Sequence[list[int]], lanes: int) -> list[Access]:
    """Each lane takes the next request when it is free, and they advance a block each in turn."""
    waiting = iter(requests)

    def run(lane: int) -> Iterator[Access]:
        for chain in waiting:
            yield from (Access(lane, number, at == 0) for at, number in enumerate(chain))

    running, order = [run(lane) for lane in range(lanes)], []
    while turn := [access for lane in running if (access := next(lane, None))]:
        order += turn
    return order


def lru_hits(order: Sequence[Access], capacity: int) -> int:
    cache: OrderedDict[int, None] = OrderedDict()
    unbroken: dict[int, bool] = {}
    hits = 0
    for lane, number, begins_request in order:
        unbroken[lane] = (begins_request or unbroken[lane]) and number in cache
        hits += unbroken[lane]
        cache[number] = None
        cache.move_to_end(number)
        if len(cache) > capacity:
            cache.popitem(last=False)
    return hits


def read_or_write(folder: Path, number: int, reading: bool) -> bool:
    """Whether the block was a hit. After its first miss, a request only writes what is missing."""
    path = folder / str(number)
    if reading:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            pass
        else:
            if data != block(number):
                raise RigError("a block came back wrong")
            return True
    if not path.exists():
        path.write_bytes(block(number))
    return False


def mount_hits(folder: Path, order: Sequence[Access], threads: int) -> tuple[int, int]:
    """The hits, and how many blocks the folder held on average in the second half."""
    unbroken: dict[int, bool] = {}
    hits, held = 0, []
    counted = range(len(order) - 1, len(order) // 2 - 1, -max(1, len(order) // 2 // COUNTS))
    with ExitStack() as stack:
        others = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(threads - 1)]
        for at, (lane, number, begins_request) in enumerate(order):
            step = (folder, number, begins_request or unbroken[lane])
            if thread := lane % threads:
                unbroken[lane] = others[thread - 1].submit(read_or_write, *step).result()
            else:
                unbroken[lane] = read_or_write(*step)
            hits += unbroken[lane]
            if at in counted:
                held.append(sum(1 for _ in folder.iterdir()))
    return hits, round(mean(held))


def eviction(rig: Rig, plan: Plan) -> Table:
    """The hit ratio of --trace beside LRU's, with requests in turn and interleaved."""
    if not plan.trace:
        raise Skip("it needs --trace, such as Mooncake's conversation trace")
    requests = read_trace(plan.trace)
    distinct = len({number for chain in requests for number in chain})
    if not distinct:
        raise RigError(f"--trace: {plan.trace} has no blocks")
    disk = max(int(SHARE * distinct) * BLOCK, LEAST_DISK)
    table = Words("hit ratio in %", ["blocks held", "tierfs", "LRU", "lead in points"])
    for label, (lanes, threads) in CLIENTS.items():
        order = interleave(requests, lanes)
        mount = rig.mount("--class", "cache", memory=MEMORY, disk=disk)
        hits, held = mount_hits(mount.path, order, threads)
        rig.discard(mount)
        ours, lru = (100 * count / len(order) for count in (hits, lru_hits(order, held)))
        table.say(label, f"{held:,}", f"{ours:.1f}", f"{lru:.1f}", f"**{ours - lru:+.1f}**")
    return table
