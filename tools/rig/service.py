"""What the rig's MinIO and Valkey have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from .system import frozen, spawn, unused_port, wait_until


class Service(ABC):
    """A process with a folder and a port of its own, which it keeps from one start to the next."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.port = unused_port()

    @abstractmethod
    def start(self) -> None: ...

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def frozen(self) -> AbstractContextManager[None]:
        """An outage in which requests get no answer."""
        return frozen(self.process.pid)

    def _launch(self, name: str, command: list[object], ready: Callable[[], bool]) -> None:
        self.process = spawn(command, self.folder / "log")
        try:
            wait_until(ready, f"{name} to start")
        except BaseException:
            self.stop()
            raise
