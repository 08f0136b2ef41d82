"""A Valkey server that keeps nothing on disk."""

import socket
from pathlib import Path

from .service import Service
from .system import RigError


class Valkey(Service):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.start()

    def start(self) -> None:
        """After stop(), it comes back empty on the same port."""
        words: list[object] = ["valkey-server", "--bind", "127.0.0.1", "--port", self.port]
        self._launch("Valkey", [*words, "--save", "", "--dir", self.folder], self._answers)

    def ask(self, command: str) -> str:
        """Sends an inline command, such as FLUSHALL, and returns the reply as it came."""
        with socket.create_connection(("127.0.0.1", self.port), 30) as connection:
            connection.sendall(f"{command}\r\nQUIT\r\n".encode())
            with connection.makefile("rb") as replies:
                return replies.read().decode(errors="replace").removesuffix("+OK\r\n")

    def figure(self, name: str) -> int:
        """A number from INFO, such as used_memory."""
        return int(self.ask("INFO").partition(f"\n{name}:")[2].split()[0])

    def _answers(self) -> bool:
        if self.process.poll() is not None:
            raise RigError(f"Valkey did not start: {(self.folder / 'log').read_text()[-2000:]}")
        try:
            return "PONG" in self.ask("PING")
        except OSError:
            return False
