"""The targets for reading from peers. Each is a ratio within one run, on loopback."""

import json
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import tierfs
from rig import MIB, Rig, RigError, Tierfs, Valkey, run, unused_port, wait_until
from rig.system import spawn

from .alone import CACHE
from .far_bucket import far_endpoint
from .load import GB, Files, Plan, speed
from .races import LARGE
from .tables import Skip, Table, Targets

BUCKET_DELAY = 0.03


def await_announcements(writer: Tierfs, reader: Tierfs) -> None:
    """Waits until the reader sees a file that was written after all the others."""
    name = f"marker-{time.monotonic_ns()}"
    (writer.path / name).write_bytes(b"marker")
    wait_until((reader.path / name).exists, "an announcement")


def tcp_stream(rig: Rig, seconds: float) -> float:
    """iperf3's GB/s for one stream."""
    port, log = unused_port(), rig.new_folder("iperf3") / "log"
    server = spawn(["iperf3", "-s", "-1", "--forceflush", "-B", "127.0.0.1", "-p", port], log)
    try:
        wait_until(lambda: "listening" in log.read_text(), "iperf3 to listen")
        report = run("iperf3", "--json", "-c", "127.0.0.1", "-p", port, "-t", max(1, int(seconds)))
    finally:
        server.kill()
        server.wait()
    return float(json.loads(report)["end"]["sum_received"]["bits_per_second"]) / 8 / GB


def valkey_values(valkey: Valkey, files: Files) -> float:
    """GB/s for GETs of such blocks, each straight into one buffer, as LMCache's client does it."""
    block, buffer = os.urandom(files.size), bytearray(files.size)
    with (
        socket.create_connection(("127.0.0.1", valkey.port)) as link,
        link.makefile("rb") as replies,
    ):
        for number in range(files.number):
            link.sendall(
                b"*3\r\n$3\r\nSET\r\n$8\r\n%08d\r\n$%d\r\n%s\r\n" % (number, len(block), block)
            )
            replies.readline()
        began = time.monotonic()
        for number in range(files.number):
            link.sendall(b"GET %08d\r\n" % number)
            if replies.readline() != b"$%d\r\n" % files.size:
                raise RigError("Valkey has lost a block")
            replies.readinto(buffer)
            replies.readline()
        seconds = time.monotonic() - began
    valkey.ask("DEL " + " ".join(f"{number:08d}" for number in range(files.number)))
    if buffer != block:
        raise RigError("Valkey has sent a wrong block")
    return files.total / seconds / GB


def blocks(rig: Rig, plan: Plan) -> Table:
    """Blocks of 8 MiB from a peer's memory, beside iperf3 and Valkey's own values."""
    if not shutil.which("iperf3"):
        raise Skip("iperf3 is not installed")
    room = {"memory": 8 * plan.total, "disk": 16 * plan.total}
    writer, reader = rig.member(*CACHE, **room), rig.member(*CACHE, **room)
    files = Files(LARGE, 2 * plan.total // LARGE)
    ways = {
        "one reader of files": files,
        "8 a library call": files._replace(api="library", batch=8),
    }
    rates: dict[str, list[float]] = {name: [] for name in (*ways, "tcp", "valkey")}
    for turn in range(plan.rounds):
        for index, (name, way) in enumerate(ways.items()):
            fresh = way.fresh(turn * len(ways) + index)
            before = reader.figure("peer_downloaded_bytes")
            fresh.do(writer.path, "put")
            await_announcements(writer, reader)
            rates[name].append(speed(fresh.do(reader.path, "get")["get"]))
            if reader.figure("peer_downloaded_bytes") - before < fresh.total:
                raise RigError("the blocks did not come from the peer")
            fresh.do(reader.path, "check,remove")
        rates["tcp"].append(tcp_stream(rig, plan.seconds))
        rates["valkey"].append(valkey_values(rig.valkey, files))
    table = Targets("GB/s of 8 MiB blocks from a peer's memory")
    for name in ways:
        ours = median(rates[name])
        table.compare(f"{name}, beside one TCP stream", ours, median(rates["tcp"]), at_least=0.7)
        table.compare(f"{name}, beside Valkey values", ours, median(rates["valkey"]), at_least=2)
    return table


def read_in_turn(folder: Path, contents: list[bytes]) -> tuple[float, float]:
    """The milliseconds for the first block, and for each of the rest."""
    buffers, ends = [bytearray(len(content)) for content in contents], [time.monotonic()]
    for number, buffer in enumerate(buffers):
        with open(folder / f"{number:06d}", "rb", buffering=0) as file:
            file.readinto(buffer)
        ends.append(time.monotonic())
    if buffers != list(map(bytearray, contents)):
        raise RigError("a block came back wrong")
    return 1000 * (ends[1] - ends[0]), 1000 * (ends[-1] - ends[1]) / (len(contents) - 1)


def serial(rig: Rig, plan: Plan) -> Table:
    """A serial reader of 1 MiB blocks on a new mount, with the bucket 30 ms away."""
    room: dict[str, Any] = {"memory": 4 * plan.total, "disk": 8 * plan.total}
    writer = rig.member(*CACHE, remote=True, **room)
    contents = [os.urandom(MIB) for _ in range(plan.total // MIB)]
    for number, content in enumerate(contents):
        (writer.path / f"{number:06d}").write_bytes(content)
    writer.sync()
    times: dict[str, list[tuple[float, float]]] = {"peer": [], "remote": []}
    with far_endpoint(rig.minio, BUCKET_DELAY) as endpoint:
        far = (*CACHE, "--remote", f"s3://{rig.minio.bucket}/kv", "--endpoint", endpoint)
        for _ in range(plan.rounds):
            for tier, start in (("peer", rig.member), ("remote", rig.mount)):
                reader = start(*far, "--peer-listen", "off", **room)
                wait_until(partial(reader.figure, "indexed"), "the first listing")
                times[tier].append(read_in_turn(reader.path, contents))
                if not reader.figure(f"{tier}_hits"):
                    raise RigError(f"no block came from the {tier} tier")
                rig.discard(reader)
    (first, rest), (far_first, far_rest) = (map(median, zip(*it)) for it in times.values())
    table = Targets("ms for a block of 1 MiB, beside a bucket 30 ms away")
    table.compare("the first", first, far_first, at_most=0.1)
    table.compare("each of the rest", rest, far_rest, at_most=1)
    return table


def until_readable(written: Path, read: Path, content: bytes) -> float:
    """The milliseconds from the call of close() until the other mount has given all the bytes."""
    with open(written, "wb", buffering=0) as file:
        file.write(content)
        began = time.monotonic()
    while time.monotonic() < began + 30:
        try:
            if read.read_bytes() != content:
                raise RigError("a block came back wrong")
            return 1000 * (time.monotonic() - began)
        except FileNotFoundError:
            time.sleep(0.0001)
    raise RigError("a block never became readable")


def round_trips(mount: Tierfs) -> int:
    return int(mount.status()["cluster"]["round_trips"])


def lookups(rig: Rig, plan: Plan) -> Table:
    """How soon a closed block is readable on another node, and what a miss costs."""
    writer, reader = (rig.member(*CACHE, remote=True, memory=2 * plan.total) for _ in range(2))
    await_announcements(writer, reader)
    delays = [
        until_readable(writer.path / f"b{number}", reader.path / f"b{number}", os.urandom(MIB))
        for number in range(20 * plan.rounds)
    ]
    writer.sync()
    singles, batches = [], []
    # The median leaves out the turns that a heartbeat has fallen into.
    with tierfs.Client(reader.path) as client:
        for turn in range(20 * plan.rounds):
            before = round_trips(reader)
            found = (reader.path / f"absent{turn}").exists()
            between = round_trips(reader)
            if found or any(client.exists(f"absent{turn}-{number}" for number in range(200))):
                raise RigError("an absent block was found")
            singles.append(between - before)
            batches.append(round_trips(reader) - between)
    table = Targets("at the median")
    table.bound("ms from close() of 1 MiB until another node has read it", median(delays), 10)
    table.bound("round trips to Valkey for a miss", median(singles), 1)
    table.bound("round trips for a batch of 200 misses", median(batches), 1)
    return table


def weights(rig: Rig, plan: Plan) -> Table:
    """Four nodes that load the same cold weights at once."""
    size, copies = 2 * plan.total, []
    room: dict[str, Any] = {"memory": 2 * size, "disk": 4 * size}
    original = rig.folder / "weights"
    original.write_bytes(os.urandom(size))
    writer = rig.mount(remote=True, **room)
    for turn in range(plan.rounds):
        shutil.copyfile(original, writer.path / f"weights{turn}")
        writer.sync(600)
    rig.discard(writer)
    nodes = [rig.member(remote=True, **room) for _ in range(4)]

    def downloaded() -> int:
        return sum(node.status()["remote_requests"]["get"]["received_bytes"] for node in nodes)

    for turn in range(plan.rounds):
        before, paths = downloaded(), [node.path / f"weights{turn}" for node in nodes]
        with ThreadPoolExecutor(len(nodes)) as threads:
            list(threads.map(lambda path: run("cmp", original, path), paths))
        copies.append((downloaded() - before) / size)
    table = Targets(f"four nodes load {size // MIB} MiB at once")
    table.bound("copies from the bucket, at the median", median(copies), 1.2)
    table.bound("copies from the bucket, in the worst round", max(copies), 1.2)
    return table
