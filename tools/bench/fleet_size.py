"""What a larger fleet costs one node, and what it gives a cache."""

import json
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path

import tierfs
from rig import KIB, MIB, Rig, RigError, Tierfs

from .against_peers import cpu_seconds
from .alone import CACHE
from .load import Plan
from .tables import Skip, Table, Targets

FEW = 10
BLOCK = 32 * KIB
#: The measured node writes a block and reads another's this often, in seconds.
STEP = 0.05
#: Each of the others writes a block once in this many steps.
OTHERS_STEPS = 100
NODES = 4


def block(number: int) -> bytes:
    return number.to_bytes(8, "little") * (BLOCK // 8)


def requests_of(node: Tierfs) -> int:
    """To the bucket, to Valkey and to peers."""
    status = node.status()
    to_bucket = sum(kind["count"] for kind in status["remote_requests"].values())
    return int(to_bucket + status["cluster"]["commands"] + status["cluster"]["peers"]["gets"])


class Workload:
    """One node's own work stays the same, while every other member adds to the cache."""

    def __init__(self, node: Tierfs, steps: int) -> None:
        self.node, self.steps, self.numbers = node, steps, count()

    def write(self, member: Tierfs) -> int:
        number = next(self.numbers)
        (member.path / str(number)).write_bytes(block(number))
        return number

    def measure(self, others: Sequence[Tierfs]) -> tuple[float, float, float]:
        """A second: the node's requests, its milliseconds of CPU, and the most requests of any."""
        wanted = [self.write(others[step % len(others)]) for step in range(self.steps)]
        for member in others:
            member.sync()
        pids = {self.node.process.pid, self.node.server_pid}
        earlier = [(time.monotonic(), requests_of(member)) for member in others]
        requests, cpu, began = requests_of(self.node), cpu_seconds(pids), time.monotonic()
        for step, number in enumerate(wanted):
            self.write(self.node)
            if (self.node.path / str(number)).read_bytes() != block(number):
                raise RigError("a block came back wrong")
            for member in others[step % OTHERS_STEPS :: OTHERS_STEPS]:
                self.write(member)
            time.sleep(max(0, began + (step + 1) * STEP - time.monotonic()))
        self.node.sync()
        cpu, requests = cpu_seconds(pids) - cpu, requests_of(self.node) - requests
        rates = [
            (requests_of(member) - before) / (time.monotonic() - since)
            for member, (since, before) in zip(others, earlier)
        ]
        return requests / self.steps / STEP, 1000 * cpu / self.steps / STEP, max(rates)


def members(rig: Rig, plan: Plan) -> Table:
    """One node's requests and CPU among --members mounts, beside ten."""

    def join() -> Tierfs:
        return rig.member(*CACHE, remote=True, memory=32 * MIB, disk=128 * MIB)

    others = [join() for _ in range(min(FEW, plan.members) - 1)]
    workload = Workload(join(), max(1, round(15 * plan.seconds / STEP)))
    few = workload.measure(others)
    others += [join() for _ in range(plan.members - 1 - len(others))]
    many = workload.measure(others)
    table = Targets(f"a second, among {plan.members} members beside {min(FEW, plan.members)}")
    table.compare("one node's requests", many[0], few[0], at_most=1.5)
    table.compare("its ms of CPU", many[1], few[1], at_most=1.5)
    table.say("the most requests of any other", f"{many[2]:.0f}", f"{few[2]:.0f}", "", "", "")
    return table


def hit_ratio(nodes: Sequence[Tierfs], chains: Sequence[list[int]]) -> float:
    """In percent. A request reads the longest prefix that exists, and writes what is missing."""
    choice, hits = random.Random(1), 0
    with ExitStack() as stack:
        clients = [stack.enter_context(tierfs.Client(node.path)) for node in nodes]
        for chain in chains:
            client = choice.choice(clients)
            present = [bool(result) for result in client.exists(map(str, chain))]
            prefix = chain[: len(list(takewhile(bool, present)))]
            values = list(takewhile(bool, client.get(map(str, prefix))))
            if values != list(map(block, prefix[: len(values)])):
                raise RigError("a block came back wrong")
            hits += len(values)
            missing = prefix[len(values) :] + [it for it, has in zip(chain, present) if not has]
            client.put(map(str, missing), map(block, missing)).check()
    return 100 * hits / sum(map(len, chains))


def read_trace(path: Path) -> list[list[int]]:
    try:
        return [json.loads(line)["hash_ids"] for line in path.read_text().splitlines() if line]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RigError(f"--trace: {path} is not lines of JSON with hash_ids: {error!r}") from None


def trace(rig: Rig, plan: Plan) -> Table:
    """--trace spread at random over four nodes with no bucket, beside one with their room."""
    if not plan.trace:
        raise Skip("give --trace FILE, such as Mooncake's conversation trace")
    chains, memory, disk = read_trace(plan.trace), 16 * MIB, 48 * MIB
    alone = rig.mount(*CACHE, memory=NODES * memory, disk=NODES * disk)
    baseline = hit_ratio([alone], chains)
    rig.discard(alone)
    nodes = [rig.member(*CACHE, memory=memory, disk=disk) for _ in range(NODES)]
    table = Targets(f"% of blocks hit, in {len(chains):,} requests")
    table.compare("four nodes, beside one with their room", hit_ratio(nodes, chains), baseline, 0.8)
    return table
