"""Moves bytes to and from a device through pinned buffers, which are used in turn.

While the device copies one buffer, the host reads into the next or writes out the last.
"""

from __future__ import annotations

import contextlib
import importlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

BUFFER_SIZE = 16 << 20
BUFFER_COUNT = 2

#: Moves the bytes at an offset into or out of a host tensor.
Mover = Callable[[int, Any], object]


def is_on_device(tensor: Any) -> bool:
    return bool(tensor.device.type != "cpu")


def tensor_bytes(tensor: Any) -> Any:
    """A contiguous tensor as a flat one of bytes that shares its memory."""
    torch = importlib.import_module("torch")
    if tensor.numel() == 0:
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def mark_stream(device: Any) -> Callable[[], object]:
    """Returns what waits, in any thread, for the work now queued on this thread's stream."""
    if device.type != "cuda":
        return lambda: None
    cuda = importlib.import_module("torch").cuda
    reached = cuda.Event()
    reached.record(cuda.current_stream(device))
    wait: Callable[[], object] = reached.synchronize
    return wait


def start_copy(target: Any, source: Any, device: Any) -> Callable[[], object]:
    """Starts a copy on the device's current stream, and returns what waits for it."""
    target.copy_(source, non_blocking=device.type == "cuda")
    return mark_stream(device)


class Staging:
    """One thread's buffers. It borrows them with `borrow`."""

    def __init__(self, pinned: bool) -> None:
        torch = importlib.import_module("torch")
        # The buffers outlive this caller, so they must take on none of its modes.
        with torch.inference_mode(False):
            self._free = deque(
                torch.empty(BUFFER_SIZE, dtype=torch.uint8, device="cpu", pin_memory=pinned)
                for _ in range(BUFFER_COUNT)
            )
        self._busy: deque[tuple[Any, Callable[[], object]]] = deque()

    def _finish_oldest(self) -> None:
        buffer, finish = self._busy.popleft()
        self._free.append(buffer)
        finish()

    def _pieces(self, flat: Any) -> Iterator[tuple[int, Any, Any]]:
        for at in range(0, flat.numel(), BUFFER_SIZE):
            if not self._free:
                self._finish_oldest()
            piece = flat[at : at + BUFFER_SIZE]
            yield at, piece, self._free[0][: piece.numel()]

    def to_device(self, tensor: Any, read: Mover) -> None:
        """The last copies are still running on return, so that the next read overlaps them."""
        for at, piece, host in self._pieces(tensor_bytes(tensor)):
            read(at, host)
            wait = start_copy(piece, host, tensor.device)
            self._busy.append((self._free.popleft(), wait))

    def from_device(self, tensor: Any, write: Mover) -> None:
        for at, piece, host in self._pieces(tensor_bytes(tensor)):
            wait = start_copy(host, piece, tensor.device)
            self._busy.append((self._free.popleft(), _then(wait, write, at, host)))
        self.finish()

    def finish(self) -> None:
        while self._busy:
            self._finish_oldest()


def _then(wait: Callable[[], object], write: Mover, at: int, host: Any) -> Callable[[], None]:
    def finish() -> None:
        wait()
        write(at, host)

    return finish


# Pushing and popping are atomic, so there is no lock for a fork to leave held.
_spare: dict[bool, list[Staging]] = {True: [], False: []}


@contextlib.contextmanager
def borrow(device: Any) -> Iterator[Staging]:
    """Pinning is slow, so the buffers are kept for the next borrower. All copies end on exit."""
    pinned = device.type == "cuda"
    try:
        staging = _spare[pinned].pop()
    except IndexError:
        staging = Staging(pinned)
    try:
        yield staging
    finally:
        staging.finish()
        _spare[pinned].append(staging)
