"""`Client`'s calls as coroutines, for asyncio."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tierfs._batch import LENGTH, Batch, Key
from tierfs._buffers import Buffers
from tierfs._native import Op
from tierfs.client import Client, Job, Limits, Reservation, View
from tierfs.results import Results, Tier

_Outcome = TypeVar("_Outcome")

# The threads only wait. They are not the loop's own, which a few slow calls would use up.
_THREADS = 64


class AsyncClient:
    """Each method is `Client`'s of that name. For options, give it a `Client` in place of a path.

    Once a call's cancellation has arrived, its buffers are never touched. So `asyncio.wait_for`
    gives any call a timeout. Writes, other than `commit`, run in the order of their start.
    """

    def __init__(self, where: Client | str | os.PathLike[str]) -> None:
        self.client = where if isinstance(where, Client) else Client(where)
        self._owns_client = self.client is not where
        self._threads = ThreadPoolExecutor(_THREADS, "tierfs-async")

    async def close(self) -> None:
        """Waits for the calls under way, and closes the client unless it was given one."""
        await asyncio.to_thread(self._threads.shutdown)
        if self._owns_client:
            await asyncio.to_thread(self.client.close)

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, function: Callable[..., _Outcome], *arguments: object) -> _Outcome:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _finish(self, job: Job) -> Results:
        try:
            return job.wait() if job.done() else await self._call(job.wait)
        except (asyncio.CancelledError, RuntimeError):  # the latter after close()
            # Every one of our threads may be taken, so one of the loop's stops the job.
            stopped = asyncio.get_running_loop().run_in_executor(None, job.wait, 0)
            while not stopped.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(stopped)
            raise

    async def _run(self, op: Op, batch: Batch) -> Results:
        return await self._finish(self.client._submit(op, batch, self.client.timeout))

    async def _upkeep(self, op: Op, batch: Batch, timeout: float | None) -> Results:
        return await self._finish(self.client._submit(op, batch, timeout))

    async def limits(self) -> Limits:
        return await self._call(self.client.limits)

    async def revision(self, key: Key = "") -> str | None:
        return await self._call(self.client.revision, key)

    async def exists(self, keys: Iterable[Key]) -> Results:
        return await self._finish(self.client.submit_exists(keys))

    async def locate(self, keys: Iterable[Key]) -> Results:
        return await self._run(Op.LOCATE, Batch(keys))

    async def get(self, keys: Iterable[Key]) -> list[bytes | None]:
        return await self._call(self.client.get, keys)

    async def get_into(self, keys: Iterable[Key], buffers: Iterable[Buffers]) -> Results:
        return await self._finish(self.client.submit_get(keys, buffers))

    async def put(self, keys: Iterable[Key], buffers: Iterable[Buffers]) -> Results:
        return await self._finish(self.client.submit_put(keys, buffers))

    async def remove(self, keys: Iterable[Key]) -> Results:
        return await self._finish(self.client.submit_remove(keys))

    async def allocate(self, key: Key, size: int) -> None:
        batch = Batch([key])
        batch.set(LENGTH, [size])
        (await self._run(Op.ALLOCATE, batch)).check(missing_ok=False)

    async def read(self, key: Key, offsets: Sequence[int], buffers: Iterable[Buffers]) -> Results:
        return await self._finish(self.client.submit_read(key, offsets, buffers))

    async def write(self, key: Key, offsets: Sequence[int], buffers: Iterable[Buffers]) -> Results:
        return await self._finish(self.client.submit_write(key, offsets, buffers))

    async def flush(self, key: Key) -> None:
        (await self._run(Op.FLUSH, Batch([key]))).check(missing_ok=False)

    async def view(self, keys: Iterable[Key]) -> list[View | None]:
        return await self._call(self.client.view, keys)

    async def reserve(self, key: Key, size: int) -> Reservation:
        return await self._call(self.client.reserve, key, size)

    async def commit(self, reservation: Reservation) -> None:
        """Use this for `Reservation.commit` and its `with` block, which would hold up the loop."""
        await self._call(reservation.commit)

    async def warm(
        self, keys: Iterable[Key], to: Tier = Tier.MEMORY, *, timeout: float | None = None
    ) -> Results:
        return await self._upkeep(Op.WARM, Batch(keys).aimed_at(to), timeout)

    async def pin(
        self, keys: Iterable[Key], to: Tier = Tier.MEMORY, *, timeout: float | None = None
    ) -> Results:
        return await self._upkeep(Op.PIN, Batch(keys).aimed_at(to), timeout)

    async def unpin(self, keys: Iterable[Key], *, timeout: float | None = None) -> Results:
        return await self._upkeep(Op.UNPIN, Batch(keys), timeout)

    async def evict(
        self, keys: Iterable[Key], to: Tier = Tier.DISK, *, timeout: float | None = None
    ) -> Results:
        return await self._upkeep(Op.EVICT, Batch(keys).aimed_at(to), timeout)

    async def sync(self, keys: Iterable[Key] = ("",), *, timeout: float | None = None) -> None:
        (await self._upkeep(Op.SYNC, Batch(keys), timeout)).check(missing_ok=False)

    async def refresh(
        self, keys: Iterable[Key] = ("",), *, timeout: float | None = None
    ) -> Results:
        return await self._upkeep(Op.REFRESH, Batch(keys), timeout)

    async def list(self, directory: Key = "", *, recursive: bool = True) -> list[str]:
        return await self._call(functools.partial(self.client.list, directory, recursive=recursive))
