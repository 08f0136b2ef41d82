"""Loads weights in the background, into host memory or a device's."""

from __future__ import annotations

import errno
import functools
import importlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from tierfs import _safetensors, _staging, _values
from tierfs._buffers import Address, Buffer, address_of, is_tensor
from tierfs.client import Client

# Each reader takes this much at a time, so that several parts of a cold file are on their way.
_STRETCH = 64 << 20
_READERS = 4


class Chunk(NamedTuple):
    """`size` bytes from `offset` in a file go to the start of `destination`, which is a writable
    buffer or a contiguous tensor on any device.
    """

    offset: int
    size: int
    destination: Buffer


class _Source:
    """One version of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve(strict=True)  # model caches are full of symbolic links
        self.version = self._look()
        self.client = Client(self.path)

    def _look(self) -> tuple[int, int, int]:
        found = self.path.stat()
        return found.st_size, found.st_ino, found.st_mtime_ns

    def read(self, offsets: list[int], buffers: list[Buffer]) -> None:
        self.client.read(self.path.name, offsets, buffers).check(missing_ok=False)

    def check_unchanged(self) -> None:
        if self._look() != self.version:
            raise OSError(errno.ESTALE, "it changed while it was being loaded", str(self.path))

    def read_to_host(self, chunks: list[Chunk]) -> None:
        self.read([chunk.offset for chunk in chunks], [chunk.destination for chunk in chunks])

    def _read_from(self, start: int, at: int, host: Any) -> None:
        self.read([start + at], [host])

    def read_to_device(self, chunks: list[Chunk], earlier_work: Callable[[], object]) -> None:
        earlier_work()
        with _staging.borrow(chunks[0].destination.device) as staging:
            for offset, _, tensor in chunks:
                staging.to_device(tensor, functools.partial(self._read_from, offset))


def _stretches(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    stretch: list[Chunk] = []
    total = 0
    for chunk in sorted(chunks, key=lambda chunk: chunk.offset):
        stretch.append(chunk)
        total += chunk.size
        if total >= _STRETCH:
            yield stretch
            stretch, total = [], 0
    if stretch:
        yield stretch


def _cut(chunk: Chunk, keep: list[object]) -> Iterator[Chunk]:
    """The chunk in pieces whose destinations are addresses or flat tensors of just their size."""
    offset, size, destination = chunk
    on_device = is_tensor(destination) and _staging.is_on_device(destination)
    if on_device and not destination.is_contiguous():
        raise ValueError("a destination must be contiguous")
    flat = _staging.tensor_bytes(destination) if on_device else destination
    pointer, room = (0, len(flat)) if on_device else address_of(destination, True, keep)
    if size > room:
        raise ValueError(f"the chunk at {offset} has {size} bytes, and its destination {room}")
    for at in range(0, size, _STRETCH):
        length = min(_STRETCH, size - at)
        piece = flat[at : at + length] if on_device else Address(pointer + at, length)
        yield Chunk(offset + at, length, piece)


class _Plan:
    """The reads of a load, checked before the first of them starts."""

    def __init__(self) -> None:
        self.sources: list[_Source] = []
        self.reads: list[Callable[[], None]] = []
        self.tensors: dict[str, Any] = {}
        self._keep: list[object] = []

    def add(self, source: _Source, chunks: Iterable[Chunk]) -> None:
        self.sources.append(source)
        pieces: list[Chunk] = []
        for chunk in chunks:
            if not 0 <= chunk.offset <= chunk.offset + chunk.size <= source.version[0]:
                raise ValueError(f"{source.path} has no {chunk.size} bytes at {chunk.offset}")
            pieces.extend(_cut(chunk, self._keep))
        host = [piece for piece in pieces if isinstance(piece.destination, Address)]
        self.reads += [functools.partial(source.read_to_host, part) for part in _stretches(host)]
        by_device = defaultdict(list)
        for piece in pieces:
            if not isinstance(piece.destination, Address):
                by_device[piece.destination.device].append(piece)
        for device, own in by_device.items():
            # The readers copy on other streams, which could overtake this thread's queued work.
            read = functools.partial(
                source.read_to_device, earlier_work=_staging.mark_stream(device)
            )
            self.reads += [functools.partial(read, part) for part in _stretches(own)]


class Load:
    """A load in the background. Its destinations are its own until `wait` or `unload` returns."""

    def __init__(self, make_plan: Callable[[], _Plan]) -> None:
        self._make_plan: Callable[[], _Plan] | None = make_plan
        self._stopped = threading.Event()
        self._tensors: dict[str, Any] = {}
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="tierfs-load")
        self._thread.start()

    def _read(self, read: Callable[[], None]) -> None:
        if not self._stopped.is_set():
            read()

    def _carry_out(self, plan: _Plan) -> None:
        with ThreadPoolExecutor(_READERS, "tierfs-load") as readers:
            futures = [readers.submit(self._read, read) for read in plan.reads]
            ended, _ = wait(futures, return_when=FIRST_EXCEPTION)
            readers.shutdown(cancel_futures=True)
        for future in ended:
            future.result()
        for source in plan.sources:
            source.check_unchanged()
        self._tensors = plan.tensors

    def _run(self) -> None:
        make_plan, self._make_plan = self._make_plan, None
        assert make_plan is not None
        try:
            self._carry_out(make_plan())
        except Exception as error:
            self._error = error

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns a model's tensors by name, or raises what went wrong. After a TimeoutError the
        load goes on: wait again, or unload.
        """
        self._thread.join(timeout)
        if not self.done():
            raise TimeoutError(f"still loading after {timeout} s")
        if self._stopped.is_set():
            raise ValueError("it has been unloaded")
        if self._error is not None:
            raise self._error
        return self._tensors

    def unload(self) -> None:
        """Stops loading, and lets go of the tensors: it empties the dictionary from `wait`."""
        self._stopped.set()
        self._thread.join()
        self._tensors.clear()
        self._error = None


def load_chunks(path: str | os.PathLike[str], chunks: Iterable[tuple[int, int, Buffer]]) -> Load:
    """Reads (offset, size, destination) chunks of a file in a mount.

    Copies to a CUDA device begin after the work that is queued on the caller's current stream.
    """
    plan = _Plan()
    plan.add(_Source(Path(path)), [Chunk(*chunk) for chunk in chunks])
    return Load(lambda: plan)


def _allocate(entry: _safetensors.Entry, module: Any, device: Any) -> tuple[Any, Buffer]:
    """The tensor, and the same as a destination."""
    dtype = vars(module).get(entry.dtype, bool if entry.dtype == "bool" else None)
    if dtype is None:
        raise ValueError(
            f"{entry.name!r} is {entry.dtype}, which this {module.__name__} lacks: "
            "load it with a recent torch"
        )
    if module.__name__ == "numpy":
        array = module.empty(entry.shape, dtype)
        return array, _values.array_bytes(array)
    tensor = module.empty(entry.shape, dtype=dtype, device=device)
    return tensor, tensor


def _plan_model(shards: list[Path], module: Any, device: Any) -> _Plan:
    plan = _Plan()
    for source in map(_Source, shards):
        chunks = []
        for entry in _safetensors.read_entries(source.path):
            if entry.name in plan.tensors:
                raise ValueError(
                    f"{entry.name!r} is in two files: load one model's files at a time"
                )
            plan.tensors[entry.name], destination = _allocate(entry, module, device)
            chunks.append(Chunk(entry.offset, entry.size, destination))
        plan.add(source, chunks)
    return plan


def load_model(
    path: str | os.PathLike[str], device: Any = "cpu", *, framework: str = "torch"
) -> Load:
    """Loads a safetensors folder or file in a mount, as "torch" tensors or "numpy" arrays."""
    if framework not in ("torch", "numpy"):
        raise ValueError(f"the framework is 'torch' or 'numpy', not {framework!r}")
    if framework == "numpy" and str(device) != "cpu":
        raise ValueError(f"numpy has no device {device}: use framework='torch'")
    module = importlib.import_module(framework)
    if framework == "torch":
        # "cuda" means the calling thread's device, which the loading thread would not know.
        device = module.empty(0, device=device).device
    shards = _safetensors.find_shards(Path(path))
    return Load(lambda: _plan_model(shards, module, device))
