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
OTHERS_STEPS = 300
#: A new member polls the bucket's feed for its first seconds, like a mount with no cluster.
SETTLING = 5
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


def measure_fleet(rig: Rig, plan: Plan, size: int, prefix: str) -> tuple[float, float, float]:
    """All join while the bucket is empty. Only the measured node lists it again, as one machine
    could not carry the listings of 200."""

    def join(*options: str) -> Tierfs:
        return rig.member(*CACHE, *options, remote=True, prefix=prefix, memory=32 * MIB)

    others = [join("--refresh", "1h") for _ in range(size - 1)]
    node = join()
    time.sleep(SETTLING * plan.seconds)
    figures = Workload(node, max(1, round(OTHERS_STEPS * plan.seconds))).measure(others)
    for mount in (node, *others):
        rig.discard(mount)
    return figures


def members(rig: Rig, plan: Plan) -> Table:
    """One node's requests and CPU among --members mounts, beside ten."""
    few = measure_fleet(rig, plan, min(FEW, plan.members), "few")
    many = measure_fleet(rig, plan, plan.members, "many")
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
