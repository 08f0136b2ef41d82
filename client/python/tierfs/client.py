"""The binding of libtierfs: bytes in batches, ranges, views, reservations and jobs."""

from __future__ import annotations

import ctypes
import errno
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from tierfs import _native
from tierfs._batch import DATA, ITEM_SIZE, KEY, LENGTH, OFFSET, Batch, Key, key_list
from tierfs._buffers import Buffers
from tierfs._native import Connection, Op
from tierfs.results import Results, Tier

__all__ = ["Client", "Job", "Key", "Limits", "Reservation", "View"]

# Python runs signal handlers only between calls, so long waits are made of short ones.
_POLL_SECONDS = 0.05
# Views take mappings and memory, so those that only serve a copy are made a few at a time.
_VIEWS_AT_ONCE = 64


class Limits(NamedTuple):
    """The daemon's limits and how much of them is in use, in bytes."""

    max_key_length: int
    max_name_length: int
    max_value_size: int
    max_file_size: int
    page_size: int
    memory_size: int
    memory_used: int
    memory_lent: int
    disk_size: int
    disk_used: int


def _outcome(batch: Batch, result: int) -> Results:
    # When the daemon is away or late, the items say so, and those that were answered still count.
    if result not in (-errno.ETIMEDOUT, -errno.ENOTCONN):
        _native.check(result)
    results = batch.results(_native.last_error())
    batch.drop_buffers()
    return results


class Job:
    """A batch that runs in the background. Leave its buffers alone until it is done."""

    def __init__(self, connection: Connection, op: Op, batch: Batch, timeout: float | None) -> None:
        self._connection: Connection | None = connection
        self._library, self._batch = connection.library, batch
        self._pointer = ctypes.c_void_p()
        self._results: Results | None = None
        self._stopping = False  # the thread that holds the lock acts on it
        self._lock, self._pid = threading.Lock(), os.getpid()  # guards the pointer
        _native.check(
            self._library.tierfs_submit(
                connection.pointer,
                op,
                batch.address,
                batch.count,
                _native.milliseconds(timeout),
                ctypes.byref(self._pointer),
            )
        )

    def _finish(self, seconds: float, stop: bool) -> Results | None:
        if self._pid != os.getpid():  # its holder may not have come along
            self._lock, self._pid = threading.Lock(), os.getpid()
        if stop:
            self._stopping = True
        if not self._lock.acquire(timeout=-1 if stop else seconds):
            return self._results
        try:
            wait = _native.milliseconds(seconds)
            if self._pointer and (self._stopping or self._library.tierfs_poll(self._pointer, wait)):
                pointer, self._pointer = self._pointer, ctypes.c_void_p()
                self._library.tierfs_wait(pointer, 0)
                self._results = self._batch.results(_native.last_error())
                self._batch.drop_buffers()
                self._connection = None
            return self._results
        finally:
            self._lock.release()

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._finish(0, stop=False) is not None

    def wait(self, timeout: float | None = None) -> Results:
        """The results. After `timeout` seconds the job is stopped, and the items that it had not
        done fail with ETIMEDOUT. Once this returns, the buffers are never touched again.
        """
        results = self._poll(timeout)
        if results is None:
            results = self._finish(0, stop=True)
        assert results is not None
        return results

    def result(self, timeout: float | None = None) -> Results:
        """Like `wait`, but after `timeout` seconds it raises TimeoutError, and the job goes on."""
        results = self._poll(timeout)
        if results is None:
            raise TimeoutError(f"the job is still running after {timeout} s")
        return results

    def _poll(self, timeout: float | None) -> Results | None:
        _native.milliseconds(timeout)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            left = max(deadline - time.monotonic(), 0)
            results = self._finish(min(left, _POLL_SECONDS), stop=False)
            if results is not None or left == 0:
                return results

    def __del__(self) -> None:
        if self._pointer:
            self._library.tierfs_wait(self._pointer, 0)


def _own(batch: Batch, index: int, span: tuple[int, int], holder: Connection | None) -> memoryview:
    """A mapped item's bytes. They are unmapped when nothing refers to them any more."""
    release = _native.library().tierfs_release

    def unmap() -> None:
        release(holder.pointer if holder else None, batch.address + index * ITEM_SIZE, 1)

    memory = (ctypes.c_char * span[1]).from_address(span[0])
    # Not at exit, when other threads may still be reading it.
    weakref.finalize(memory, unmap).atexit = False  # type: ignore[misc]
    return memoryview(memory).cast("B")


class View:
    """A file's bytes in place, read-only. It outlasts eviction, removal and a put of its key."""

    def __init__(self, data: memoryview, tier: Tier) -> None:
        self._data: memoryview | None = data.toreadonly()
        self.tier = tier

    @property
    def data(self) -> memoryview:
        if self._data is None:
            raise ValueError("the view has been released")
        return self._data

    def release(self) -> None:
        """Gives the memory back, as soon as no array or memoryview made from it is left."""
        self._data = None

    def __enter__(self) -> memoryview:
        return self.data

    def __exit__(self, *_: object) -> None:
        self.release()


class Reservation:
    """A file to fill in place. A `with` block commits it, or discards it after an exception."""

    def __init__(self, connection: Connection, key: Key, size: int) -> None:
        self._batch = batch = Batch([key])
        batch.set(LENGTH, [size])
        reserved = connection.library.tierfs_reserve(connection.pointer, batch.address, 1)
        _outcome(batch, reserved).check(missing_ok=False)
        data = _own(batch, 0, (batch.get(DATA)[0], size), connection)
        self._open: tuple[Connection, memoryview] | None = connection, data

    def _state(self) -> tuple[Connection, memoryview]:
        if self._open is None:
            raise ValueError("the reservation has been committed or discarded")
        return self._open

    @property
    def data(self) -> memoryview:
        return self._state()[1]

    def commit(self) -> None:
        """Makes the file appear under its key. From then on `data` no longer holds the file.

        If the daemon is away this raises ENOTCONN, and may be called again once it is back.
        """
        connection, _mapped = self._state()
        result = connection.library.tierfs_commit(connection.pointer, self._batch.address, 1)
        if result != -errno.ENOTCONN:
            self._open = None
        _outcome(self._batch, result).check(missing_ok=False)

    def discard(self) -> None:
        """Gives the space back, as soon as no array or memoryview made from it is left."""
        self._open = None

    def __enter__(self) -> memoryview:
        return self.data

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None and self._open is not None:
                self.commit()
        finally:
            self.discard()


def _wait_for_all(jobs: set[Job]) -> None:
    while jobs:
        jobs.pop().wait()


class Client:
    """A connection to the daemon. Threads may share it, and a forked child may go on using it.

    Keys are paths from `path`, a directory in a mount; the daemon's --socket stands for the root.
    `timeout` bounds each call but those of upkeep, in seconds. `reconnect` is how long connecting,
    or a call, waits for a daemon that is away.

    Methods that return `Results` raise only for wrong arguments: each item has its own outcome,
    which is ETIMEDOUT or ENOTCONN if the daemon did not answer. The others raise OSError for any
    failure but a miss.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float | None = None,
        reconnect: float = 0,
        copy_threads: int = 0,
    ) -> None:
        self._timeout_ms = _native.milliseconds(timeout)
        if timeout == 0:
            raise ValueError("a timeout of 0 would fail every call: give None for no limit")
        if b"\0" in os.fsencode(path):
            raise ValueError("a path cannot hold a NUL byte")
        options = _native.Options(
            size=ctypes.sizeof(_native.Options),
            copy_threads=copy_threads,
            timeout_ms=max(self._timeout_ms, 0),
            reconnect_ms=_native.milliseconds(reconnect),
        )
        self._open: Connection | None = Connection(os.fsencode(path), options)
        real = os.fsdecode(self._open.library.tierfs_path(self._open.pointer))
        #: The directory that keys start from.
        self.path = real if os.path.isdir(real) else os.path.dirname(real)
        self.timeout = timeout
        self._jobs: set[Job] = set()  # so that a job which nobody waits for still ends
        self._reap_at = 0
        self._drain = weakref.finalize(self, _wait_for_all, self._jobs)

    def close(self) -> None:
        """Waits for the jobs and disconnects. Views stay valid."""
        self._open = None
        self._drain()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connection(self) -> Connection:
        connection = self._open
        if connection is None:
            raise ValueError("the client is closed")
        return connection

    def _run(self, op: Op, batch: Batch) -> Results:
        connection = self._connection()
        result = connection.library.tierfs_run(
            connection.pointer, op, batch.address, batch.count, self._timeout_ms
        )
        return _outcome(batch, result)

    def _submit(self, op: Op, batch: Batch, timeout: float | None) -> Job:
        if len(self._jobs) >= self._reap_at:
            self._jobs.difference_update([job for job in list(self._jobs) if job.done()])
            self._reap_at = 2 * len(self._jobs)
        job = Job(self._connection(), op, batch, timeout)
        self._jobs.add(job)
        return job

    def limits(self) -> Limits:
        connection = self._connection()
        fields = (ctypes.c_uint64 * len(Limits._fields))()
        size = ctypes.sizeof(fields)
        _native.check(connection.library.tierfs_get_limits(connection.pointer, fields, size))
        return Limits(*fields)

    def revision(self, key: Key = "") -> str | None:
        """The `revision` setting in force for a directory, or None if it has none.

        Raises BlockingIOError until the mount has read the bucket's settings.
        """
        connection, batch = self._connection(), Batch([key])
        text = ctypes.create_string_buffer(_native.REVISION_SIZE)
        get = connection.library.tierfs_get_revision
        _native.check(get(connection.pointer, batch.get(KEY)[0], text, len(text)))
        return text.value.decode() or None

    # Whole files.

    def exists(self, keys: Iterable[Key]) -> Results:
        """Sizes too. `.ok` has a bool for each key, and `.leading` counts the leading hits."""
        return self._run(Op.EXISTS, Batch(keys))

    def locate(self, keys: Iterable[Key]) -> Results:
        """Like `exists`, with the tier that would serve each key."""
        return self._run(Op.LOCATE, Batch(keys))

    def get(self, keys: Iterable[Key]) -> list[bytes | None]:
        """Each file's bytes, or None. `get_into` is faster when the sizes are known."""
        return [None if data is None else bytes(data) for data in each_view(self, keys)]

    def get_into(self, keys: Iterable[Key], buffers: Iterable[Buffers]) -> Results:
        """Reads each file into its buffer, or list of buffers. A file that is too large fails with
        EMSGSIZE. A smaller one succeeds, so compare `.sizes` if the size matters.
        """
        return self._run(Op.GET, _with_buffers(keys, buffers, writable=True))

    def put(self, keys: Iterable[Key], buffers: Iterable[Buffers]) -> Results:
        """Replaces each file at once, and makes missing directories."""
        return self._run(Op.PUT, _with_buffers(keys, buffers, writable=False))

    def remove(self, keys: Iterable[Key]) -> Results:
        return self._run(Op.REMOVE, Batch(keys))

    # Ranges of one file.

    def allocate(self, key: Key, size: int) -> None:
        """Makes a sparse file of at least `size` bytes, and keeps what is there."""
        batch = Batch([key])
        batch.set(LENGTH, [size])
        self._run(Op.ALLOCATE, batch).check(missing_ok=False)

    def read(self, key: Key, offsets: Sequence[int], buffers: Iterable[Buffers]) -> Results:
        """Fills each buffer from its offset. One that passes the file's end fails with ERANGE."""
        return self._run(Op.READ, _ranges(key, offsets, buffers, writable=True))

    def write(self, key: Key, offsets: Sequence[int], buffers: Iterable[Buffers]) -> Results:
        """Writes each buffer in place. One that passes the file's end fails with ERANGE."""
        return self._run(Op.WRITE, _ranges(key, offsets, buffers, writable=False))

    def flush(self, key: Key) -> None:
        """Makes the file survive a power loss, like fsync."""
        self._run(Op.FLUSH, Batch([key])).check(missing_ok=False)

    # Zero copy.

    def view(self, keys: Iterable[Key]) -> list[View | None]:
        """Each file in place, or None."""
        connection, batch = self._connection(), Batch(keys)
        result = connection.library.tierfs_view(connection.pointer, batch.address, batch.count)
        results = _outcome(batch, result)
        spans = zip(batch.get(DATA), batch.get(LENGTH))
        views = [
            View(_own(batch, index, span, None), results[index].tier) if span[0] else None
            for index, span in enumerate(spans)
        ]
        results.check()
        return views

    def reserve(self, key: Key, size: int) -> Reservation:
        """`size` zeroed bytes that become the file when they are committed."""
        return Reservation(self._connection(), key, size)

    # In the background. Writes run in order; reads, writes and upkeep never wait for each other.

    def submit_exists(self, keys: Iterable[Key]) -> Job:
        return self._submit(Op.EXISTS, Batch(keys), self.timeout)

    def submit_get(self, keys: Iterable[Key], buffers: Iterable[Buffers]) -> Job:
        return self._submit(Op.GET, _with_buffers(keys, buffers, writable=True), self.timeout)

    def submit_put(self, keys: Iterable[Key], buffers: Iterable[Buffers]) -> Job:
        return self._submit(Op.PUT, _with_buffers(keys, buffers, writable=False), self.timeout)

    def submit_remove(self, keys: Iterable[Key]) -> Job:
        return self._submit(Op.REMOVE, Batch(keys), self.timeout)

    def submit_read(self, key: Key, offsets: Sequence[int], buffers: Iterable[Buffers]) -> Job:
        return self._submit(Op.READ, _ranges(key, offsets, buffers, writable=True), self.timeout)

    def submit_write(self, key: Key, offsets: Sequence[int], buffers: Iterable[Buffers]) -> Job:
        return self._submit(Op.WRITE, _ranges(key, offsets, buffers, writable=False), self.timeout)

    def submit_warm(self, keys: Iterable[Key], to: Tier = Tier.MEMORY) -> Job:
        return self._submit(Op.WARM, Batch(keys).aimed_at(to), None)

    # Upkeep, as by tierctl. A key may be a directory; "" is the client's own.

    def _upkeep(self, op: Op, batch: Batch, timeout: float | None) -> Results:
        return Job(self._connection(), op, batch, timeout).wait()

    def warm(
        self, keys: Iterable[Key], to: Tier = Tier.MEMORY, *, timeout: float | None = None
    ) -> Results:
        """Loads files or trees into a tier, in parallel."""
        return self._upkeep(Op.WARM, Batch(keys).aimed_at(to), timeout)

    def pin(
        self, keys: Iterable[Key], to: Tier = Tier.MEMORY, *, timeout: float | None = None
    ) -> Results:
        """Warms them and keeps them there, across restarts too."""
        return self._upkeep(Op.PIN, Batch(keys).aimed_at(to), timeout)

    def unpin(self, keys: Iterable[Key], *, timeout: float | None = None) -> Results:
        return self._upkeep(Op.UNPIN, Batch(keys), timeout)

    def evict(
        self, keys: Iterable[Key], to: Tier = Tier.DISK, *, timeout: float | None = None
    ) -> Results:
        """Writes down what is needed, then drops the copies above a tier."""
        return self._upkeep(Op.EVICT, Batch(keys).aimed_at(to), timeout)

    def sync(self, keys: Iterable[Key] = ("",), *, timeout: float | None = None) -> None:
        """Waits until they are in the lowest tier that their class reaches, or raises an OSError
        that names what is not, and why.
        """
        self._upkeep(Op.SYNC, Batch(keys), timeout).check(missing_ok=False)

    def refresh(self, keys: Iterable[Key] = ("",), *, timeout: float | None = None) -> Results:
        """Takes in what the bucket holds there now. A key that the mount lacks is a miss."""
        return self._upkeep(Op.REFRESH, Batch(keys), timeout)

    # This comes last, as its name hides the built-in from the annotations after it.

    def list(self, directory: Key = "", *, recursive: bool = True) -> list[str]:
        """The sorted keys of the files under a directory; none if it is missing.

        Without `recursive`, each directory in it is one entry that ends in "/". The names are read
        through the mount, so `timeout` covers only the check that the daemon answers.
        """
        found = self.exists([directory])
        if found[0].error != errno.EISDIR:
            if found.check().all_ok:
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), directory)
            return []
        prefix = "".join(f"{name}/" for name in PurePosixPath(os.fsdecode(directory)).parts)
        return sorted(_keys_under(self.path, prefix, recursive))


def _keys_under(root: str, prefix: str, recursive: bool) -> Iterator[str]:
    pending = [prefix]
    while pending:
        prefix = pending.pop()
        # Another client may remove a directory at any time.
        with suppress(FileNotFoundError), os.scandir(os.path.join(root, prefix)) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    yield prefix + entry.name
                elif entry.is_dir(follow_symlinks=False):
                    if recursive:
                        pending.append(f"{prefix}{entry.name}/")
                    else:
                        yield f"{prefix}{entry.name}/"


def each_view(client: Client, keys: Iterable[Key]) -> Iterator[memoryview | None]:
    """The bytes of any number of files, for a reader that copies each and moves on."""
    wanted = key_list(keys)
    for at in range(0, len(wanted), _VIEWS_AT_ONCE):
        for view in client.view(wanted[at : at + _VIEWS_AT_ONCE]):
            yield None if view is None else view.data
            if view is not None:
                view.release()


def _with_buffers(keys: Iterable[Key], buffers: Iterable[Buffers], writable: bool) -> Batch:
    batch = Batch(keys)
    batch.set_buffers(buffers, writable)
    return batch


def _ranges(key: Key, offsets: Sequence[int], buffers: Iterable[Buffers], writable: bool) -> Batch:
    batch = _with_buffers([key] * len(offsets), buffers, writable)
    batch.set(OFFSET, offsets)
    return batch
