"""What the tests of every real server share. conftest.py has the fixtures.

port = unused_port()
server = rig.serve([python_of("NAME"), "-m", "engine", "--port", port], port)
server.post("/generate", {"text": long_prompt("one test's own")})
wait_until_shared(mounts.first, mounts.second)
"""

import errno
import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from rig import MIB, RigError, Tierfs, wait_until
from rig.installs import python_with

MEMORY, DISK = 256 * MIB, 512 * MIB
TOLERANCE = 1e-3


def python_of(name):
    """The interpreter that has the packages of environments/NAME.txt. Installs them if need be."""
    return python_with(Path(__file__).with_name("environments") / f"{name}.txt", name)


class Answer(NamedTuple):
    text: str
    first_logprob: float
    cached_tokens: int


def assert_same(answer, recomputed):
    assert answer.text == recomputed.text
    assert answer.first_logprob == pytest.approx(recomputed.first_logprob, abs=TOLERANCE)


class Mounts(NamedTuple):
    """Two nodes that share a bucket or a cluster."""

    first: Tierfs
    second: Tierfs


def cache_mount(rig, prefix="kv"):
    """One more node, with empty local tiers."""
    return rig.mount("--class", "cache", memory=MEMORY, disk=DISK, remote=True, prefix=prefix)


def members(rig):
    """Two nodes with no bucket, so that a block can reach the other only from its peer."""
    return Mounts(*(rig.member("--class", "cache", memory=MEMORY, disk=DISK) for _ in range(2)))


def wait_until_announced(writer, reader):
    """A listing shows only what a node has asked for, so this asks for each file by name."""
    wait_until(
        lambda: all((reader.path / name).exists() for name in files_in(writer.path)),
        "the reader to find the writer's files",
    )


def files_in(folder):
    """The size of each file in a tree, by its path from `folder`."""
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            if path.is_file():
                sizes[path.relative_to(folder)] = path.stat().st_size
    return sizes


def wait_until_shared(writer, reader):
    """A sync is not enough: the reader hears of an upload a moment later."""
    writer.sync()
    wait_until(
        lambda: files_in(writer.path).items() <= files_in(reader.path).items(),
        "the reader to show the writer's files",
        timeout=60,
        pause=0.1,
    )


@contextmanager
def subscribed_to(rig, python, endpoint, medium, publish):
    """Gives a function that lists the medium's events of one type so far.

    A new subscriber misses the first events, so `publish` is called until one of its own arrives.
    """
    output = rig.new_folder("subscriber") / "events"
    command = [python, Path(__file__).with_name("subscriber.py"), endpoint]

    def events(kind):
        heard = map(json.loads, output.read_text().split("\n")[:-1])
        return [it for it in heard if it["type"] == kind and it["medium"] == medium]

    def hears():
        publish()
        return output.read_text()

    with output.open("w") as file, subprocess.Popen(command, stdout=file) as subscriber:
        try:
            wait_until(hears, "the subscription", timeout=120)
            yield events
        finally:
            subscriber.kill()


# The disturbances. Each is a context manager, and the mount is healthy again after its block.


@contextmanager
def crash(rig, mount):
    """The block begins while the keeper replaces the killed server."""
    killed = mount.server_pid

    def replaced():
        with suppress(RigError):
            return mount.server_pid != killed

    os.kill(killed, signal.SIGKILL)
    yield
    wait_until(replaced, "the next server")


@contextmanager
def restart(rig, mount):
    before = mount.server_pid
    mount.ctl("restart", mount.path)
    assert mount.server_pid != before
    yield


@contextmanager
def outage(rig, mount):
    with rig.minio.down():
        yield


def _fill(folder, count):
    """Writes files of 1 MiB. False if the mount ran out of room first."""
    try:
        for number in range(count):
            (folder / str(number)).write_bytes(b"x" * MIB)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        return False
    return True


@contextmanager
def full_cache(rig, mount):
    """Files that cannot be evicted fill the disk, and have pushed every block out of memory."""
    folder = mount.path / "filler"
    folder.mkdir()
    try:
        mount.ctl("set", folder, "class=local")
        assert not _fill(folder, 2 * (MEMORY + DISK) // MIB)
        yield
    finally:
        shutil.rmtree(folder)


DISTURBANCES = [crash, restart, outage, full_cache]


def long_prompt(tag="", lines=80):
    """About ten tokens a line. Prompts with different tags share no block."""
    cities = ("Lisbon", "Osaka", "Nairobi", "Lima", "Oslo", "Perth", "Quebec")
    log = "".join(f"Ship {n} sails to {cities[n * n % 7]}. " for n in range(lines))
    return f"Harbour log {tag}\n{log}\nThe list above describes"
