"""Running programs and waiting for them."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROOT = Path(__file__).resolve().parents[2]
ACCESS_KEY, SECRET_KEY, REGION = "rig", "rig-secret-key", "us-east-1"


class RigError(Exception):
    """A program failed, or a wait ran out."""


def program(name: str) -> Path:
    """The path of tierfs, tierctl or another product of the build."""
    return ROOT / os.environ.get("TIERFS_BUILD", "build") / name


def environment() -> dict[str, str]:
    """The caller's environment, less whatever could lead a child to a real bucket."""
    foreign = ("AWS_", "TIERFS_", "RCLONE_", "MINIO_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(foreign) and not name.lower().endswith("_proxy")
    }
    return kept | {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def run(*words: object, timeout: float = 120) -> str:
    """Runs a command to its end and returns what it printed."""
    command = [str(word) for word in words]
    try:
        done = subprocess.run(
            command, env=environment(), capture_output=True, text=True, timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise RigError(f"{' '.join(command)}: not done in {timeout} s") from error
    if done.returncode:
        raise RigError(f"{' '.join(command)}: status {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def spawn(words: list[object], log: Path) -> "subprocess.Popen[bytes]":
    """Starts a server whose output is appended to a file."""
    with log.open("ab") as output:
        return subprocess.Popen(
            [str(word) for word in words],
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def _tasks(folder: str) -> Iterator[tuple[int, str, int]]:
    """The id, state and parent of each process or thread in a folder of /proc."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for name in filter(str.isdigit, os.listdir(folder)):
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                fields = Path(folder, name, "stat").read_bytes().rpartition(b") ")[2].split()
                yield int(name), fields[0].decode(), int(fields[1])


def _threads_are(pid: int, states: str) -> bool:
    return all(state in states for _, state, _ in _tasks(f"/proc/{pid}/task"))


def children(pid: int) -> list[int]:
    return [child for child, _, parent in _tasks("/proc") if parent == pid]


def has_ended(pid: int) -> bool:
    """Whether the process has closed its files. It may be a zombie that nobody reaps."""
    return _threads_are(pid, "ZX")


@contextmanager
def frozen(pid: int) -> Iterator[None]:
    """Every thread of the process stands still for the length of the block."""
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: _threads_are(pid, "T"), f"process {pid} to stop")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def wait_until(
    condition: Callable[[], object], what: str, timeout: float = 30, pause: float = 0.01
) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise RigError(f"waited {timeout} s for {what}")
        time.sleep(pause)


def unused_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _unescaped(field: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field)))


def mountpoints(folder: Path) -> list[Path]:
    """What is mounted at or below a folder, newest first. Never touches the mounts themselves."""
    with open("/proc/self/mounts", "rb") as table:
        points = [_unescaped(line.split(b" ")[1]) for line in table]
    return [point for point in reversed(points) if point.is_relative_to(folder)]


def detach(folder: Path) -> None:
    """Unmounts whatever is left at or below a folder."""
    command = ["umount", "--lazy"] if os.geteuid() == 0 else ["fusermount3", "-uz"]
    for point in mountpoints(folder):
        subprocess.run([*command, str(point)], capture_output=True, check=False)
