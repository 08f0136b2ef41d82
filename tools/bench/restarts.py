"""How long a caller waits while the server is replaced."""

from __future__ import annotations

import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from rig import GIB, KIB, Rig, RigError, Tierfs, wait_until

from .load import Files, Plan
from .tables import Table

MOST_OPEN = 1000
RECORD = 64


def record(number: int) -> bytes:
    return b"%*d" % (RECORD, number)


def call_until_told(folder: Path, count: int, pipe: Connection) -> None:
    """Holds files open, and appends to each in turn and reads that back.

    Each True from the pipe is answered with the longest call since the last, and False ends it.
    Writes always reach the server, where reads might go by passthrough.
    """
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
    files = [os.open(folder / f"open{index}", flags) for index in range(count)]
    calls, longest = 0, 0.0
    while True:
        file, began = files[calls % count], time.monotonic()
        os.write(file, record(calls))
        written = time.monotonic()
        if os.pread(file, 2 * RECORD, calls // count * RECORD) != record(calls):
            raise RigError(f"append {calls} was lost or repeated")
        longest = max(longest, written - began, time.monotonic() - written)
        calls += 1
        if pipe.poll():
            if not pipe.recv():
                break
            pipe.send(longest)
            longest = 0
    for file in files:
        os.close(file)


class Caller:
    """It is a process, because a child of the files' holder would flush them all as it starts."""

    def __init__(self, folder: Path, count: int) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=call_until_told, args=(folder, count, theirs))
        self.process.start()
        theirs.close()

    def longest_wait(self) -> float:
        """In seconds, since this was last asked."""
        try:
            self.pipe.send(True)
            if not self.pipe.poll(120):
                raise RigError("a call has waited for two minutes")
            return float(self.pipe.recv())
        except (EOFError, OSError) as error:
            raise RigError("a call failed") from error

    def finish(self) -> None:
        """Closes the files, which is where a loss of written bytes would be reported."""
        self.pipe.send(False)
        self.process.join(120)
        if self.process.exitcode != 0:
            raise RigError("a call failed")


def crash(mount: Tierfs) -> None:
    server = mount.server_pid
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: mount.server_pid != server, "the next server")


def restarts(rig: Rig, plan: Plan) -> Table:
    """A caller's longest wait across a crash and a restart, with --files files."""
    count = min(MOST_OPEN, plan.files)
    table = Table(f"{plan.files:,} files, {count:,} open")
    mount = rig.mount("--class", "cache", memory=2 * plan.total, disk=GIB + plan.files * 8 * KIB)
    Files(KIB, plan.files, api="library", batch=1000).do(mount.path, "put", timeout=4 * 3600)
    mount.sync(3600)
    events: dict[str, Callable[[], object]] = {
        "undisturbed": lambda: None,
        "`kill -9` of the server (target: under 1,000)": lambda: crash(mount),
        "`tierctl restart` (target: under 250)": lambda: mount.ctl("restart", mount.path),
    }
    caller = Caller(mount.path, count)
    try:
        caller.longest_wait()
        time.sleep(plan.seconds)
        for _ in range(plan.rounds):
            for label, event in events.items():
                caller.longest_wait()
                event()
                # The first calls to a new server may be slow too.
                time.sleep(plan.seconds)
                table.add(label, "longest wait, ms", 1000 * caller.longest_wait())
        caller.finish()
    finally:
        caller.process.kill()
    return table
