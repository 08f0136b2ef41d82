"""FUSE daemons in the foreground, each with a folder of its own."""

from __future__ import annotations

import json
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .system import (
    RigError,
    children,
    detach,
    has_ended,
    mountpoints,
    program,
    run,
    spawn,
    wait_until,
)


class Mount:
    """Any FUSE daemon. `path` is its mountpoint, and `state` is for what it keeps on disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path, self.state, self.log = folder / "mnt", folder / "state", folder / "log"
        self.path.mkdir(parents=True)
        self.state.mkdir()

    def command(self) -> list[object]:
        raise NotImplementedError

    def start(self) -> None:
        """Mounts, or mounts again on the same state after stop() or kill()."""
        self.process = spawn(self.command(), self.log)
        try:
            wait_until(lambda: mountpoints(self.path) or not self.running, f"{self.path} to mount")
        except BaseException:
            self.kill()
            raise
        if not self.running:
            raise RigError(f"{self.path} did not mount: {self.log.read_text()[-2000:]}")

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def server_pid(self) -> int:
        """The process that answers requests."""
        return self.process.pid

    def stop(self, how: signal.Signals = signal.SIGTERM, timeout: float = 120) -> int:
        """Ends the daemon and returns its exit status."""
        servers = children(self.process.pid) if self.running else []
        self.process.send_signal(how)
        status = self.process.wait(timeout)
        # The server of a killed keeper dies a moment later, and takes requests until then.
        wait_until(lambda: all(map(has_ended, servers)), "the daemon's children to end", timeout)
        detach(self.path)
        return status

    def kill(self) -> None:
        self.stop(signal.SIGKILL)


class Tierfs(Mount):
    def __init__(self, folder: Path, options: Sequence[object]) -> None:
        super().__init__(folder)
        self.options = list(options)

    def command(self) -> list[object]:
        return [program("tierfs"), "-f", "--disk-dir", self.state, *self.options, self.path]

    def ctl(self, *words: object, timeout: float = 120) -> str:
        """Runs tierctl, and raises if it fails."""
        return run(program("tierctl"), *words, timeout=timeout)

    def status(self) -> Any:
        return json.loads(self.ctl("status", "--json", self.path))

    @property
    def server_pid(self) -> int:
        """`process` is the keeper, and this is its child of the moment."""
        return int(self.status()["server_pid"])

    def figure(self, name: str) -> int:
        """One of the engine's counters or gauges."""
        status = self.status()
        for group in (status, *status.values()):
            if isinstance(group, dict) and name in group:
                return int(group[name])
        raise RigError(f"the status has no {name}")

    def sync(self, timeout: float = 60) -> None:
        self.ctl("sync", "--timeout", timeout, self.path, timeout=timeout + 10)

    def evict(self, to: str, path: Path | None = None) -> None:
        self.ctl("evict", "--to", to, path or self.path)
