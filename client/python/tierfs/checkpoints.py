"""Training state, saved at the speed of memory and uploaded in the background."""

from __future__ import annotations

import builtins
import contextlib
import errno
import importlib
import io
import os
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tierfs import _values
from tierfs._buffers import Buffers
from tierfs.client import Client, Job

_SHARD = re.compile(r"rank-\d+-of-(\d+)\.pt")
# How long to wait for a bucket that is only wanted for tidying up, in seconds.
_TIDY_TIMEOUT = 10
_RISKS = {
    b"none": "has class=cache, so checkpoints there may be dropped at any time; "
    "use a directory of class keep",
    b"disk": "is not uploaded, so checkpoints there are lost with this machine; "
    "use a directory of class keep on a mount with a remote",
}


class _Report(NamedTuple):
    """What one rank tells the others at the barrier."""

    failure: str | None
    saved: frozenset[str]
    failed: frozenset[str]


def _distributed() -> Any:
    """torch.distributed, if this process is in a group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _checked(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ValueError(f"a checkpoint's name is that of one directory, not {name!r}")
    return name


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(digits or -1), rest) for digits, rest in re.findall(r"([0-9]*)([^0-9]*)", name)]


def _risk(path: Path) -> str | None:
    try:
        return _RISKS.get(os.getxattr(path, "system.tierfs.assured"))
    except OSError as error:
        if error.errno != errno.ENODATA:  # which is what an older daemon says
            raise
        return None


class Checkpoints:
    """The checkpoints in a directory of class `keep`, which is made if it is missing.

    Each is a directory with one file for each rank. Under torch.distributed every rank of `group`
    saves its own state and calls `wait`. Use it from one thread at a time.

    A RuntimeWarning says if the directory's files are not sure to be uploaded.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, allow_pickle: bool = False, group: Any = None
    ) -> None:
        self.path = Path(path).resolve()
        # Connecting first, so that a mistyped path makes no directory outside a mount.
        existing = next(above for above in (self.path, *self.path.parents) if above.exists())
        with Client(existing):
            self.path.mkdir(parents=True, exist_ok=True)
        if risk := _risk(self.path):
            warnings.warn(f"{self.path} {risk}", RuntimeWarning, stacklevel=2)
        self._client = Client(self.path)
        self._allow_pickle, self._group = allow_pickle, group
        # The saves in their order. One whose state could not be copied has no job.
        self._saving: builtins.list[tuple[str, Job | None]] = []
        self._unsynced: set[str] = set()
        # The checkpoints that this rank has saved, and failed to save, since the last wait.
        self._saved: set[str] = set()
        self._failed: set[str] = set()

    def close(self) -> None:
        """Lets the saves reach the mount, and raises if one failed. It waits for no upload."""
        with self._client:
            self._finish_saving()

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _key(self, name: str, rank: int | None = None, ranks: int | None = None) -> str:
        group = _distributed()
        if rank is None:
            rank = group.get_rank(self._group) if group else 0
        if ranks is None:
            ranks = group.get_world_size(self._group) if group else 1
        return f"{_checked(name)}/rank-{rank:05}-of-{ranks:05}.pt"

    def _snapshot(self, state: Any) -> Buffers:
        numpy = sys.modules.get("numpy")
        is_flat = isinstance(
            state, (bytes, bytearray, memoryview, numpy.ndarray if numpy else bytes)
        )
        if "torch" in sys.modules and not is_flat:
            file = io.BytesIO()
            sys.modules["torch"].save(state, file)
            return file.getbuffer()
        tag, payload = _values.encode(state, self._allow_pickle)
        return [tag or _values.tag("bytes"), bytes(payload)]

    def save(self, name: str, state: Any, *, wait: bool = False) -> None:
        """Takes a copy of `state`, which may change at once, and stores that in the background."""
        key = self._key(name)
        self._await_saves()  # one copy in memory at a time
        try:
            job = self._client.submit_put([key], [self._snapshot(state)])
        except Exception:
            self._saving.append((key, None))
            if wait:  # the other ranks are waiting for this one
                with contextlib.suppress(OSError):
                    self.wait()
            raise
        self._saving.append((key, job))
        if wait:
            self.wait()

    def _finish_saving(self) -> None:
        """Raises the first failure, once every save has ended."""
        self._await_saves()
        saving, self._saving, failures = self._saving, [], []
        for key, job in saving:
            name = os.path.dirname(key)
            if job is None:
                self._failed.add(name)
                continue
            try:
                job.wait().check(missing_ok=False)
            except OSError as error:
                failures.append(error)
                self._failed.add(name)
                self._remove_if_empty(name)
            else:
                self._unsynced.add(key)
                self._saved.add(name)
                self._failed.discard(name)
        if failures:
            raise failures[0]

    def _remove_if_empty(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).rmdir()

    def _await_saves(self) -> None:
        """Leaves their failures for `wait` to report."""
        for _, job in self._saving:
            if job is not None:
                job.wait()

    def _upload(self, timeout: float | None) -> None:
        self._finish_saving()
        for key in sorted(self._unsynced):
            if self._client.exists([key])[0].missing:
                self._unsynced.remove(key)
                self._failed.add(os.path.dirname(key))
                raise OSError(errno.ENOENT, "it vanished before its upload", key)
        self._client.sync(sorted(self._unsynced), timeout=timeout)
        self._unsynced.clear()

    def wait(self, timeout: float | None = 600) -> None:
        """Returns once every rank's saves are in the bucket, or on disk if the mount has none.

        Raises OSError if a save failed, or an upload has not succeeded in `timeout` seconds. Every
        rank raises then, so that none is left waiting at the barrier. After a failed save, the
        other ranks' files of that checkpoint are removed.
        """
        group, failure = _distributed(), None
        try:
            self._upload(timeout)
        except OSError as error:
            failure = error
        own = _Report(
            str(failure) if failure else None, frozenset(self._saved), frozenset(self._failed)
        )
        self._saved, self._failed = set(), set()
        reports = []
        if group:
            reports = [own] * group.get_world_size(self._group)
            group.all_gather_object(reports, own, self._group)
            if any(report.failed for report in reports):
                self._remove_partial(reports)
        if failure:
            raise failure
        for rank, report in enumerate(reports):
            if report.failure or report.failed:
                why = report.failure or ", ".join(sorted(report.failed))
                raise OSError(errno.EIO, f"rank {rank} failed to save: {why}")
        if group:
            group.barrier(self._group)

    def _remove_partial(self, reports: builtins.list[_Report]) -> None:
        """Removes what only some ranks have saved. Every rank calls this, and none may raise.

        The other ranks' files of an older checkpoint with the same name go too: together with the
        new ones they would pass for a whole checkpoint.
        """
        whole = [report.saved - report.failed for report in reports]
        names = sorted(set().union(*(r.saved for r in reports)) - frozenset.intersection(*whole))
        keys = [self._key(name) for name in names]
        self._client.remove(keys)
        self._unsynced.difference_update(keys)
        # Each mount must learn of the others' removals before it sees the directory as empty.
        with contextlib.suppress(OSError):
            self._client.sync(names, timeout=_TIDY_TIMEOUT)
        _distributed().barrier(self._group)
        self._client.refresh(names, timeout=_TIDY_TIMEOUT)
        for name in names:
            self._remove_if_empty(name)
        _distributed().barrier(self._group)

    def _refresh(self, name: str = "") -> None:
        """Takes in what other machines have saved, without waiting for the change feed."""
        results = self._client.refresh([name])
        if name and results[0].missing:
            results = self._client.refresh()
        try:
            results.check()
        except OSError as error:
            # What this machine has must stay usable during an outage.
            message = f"{self.path} may lack other machines' latest checkpoints: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def load(
        self, name: str, *, rank: int | None = None, ranks: int | None = None, device: Any = None
    ) -> Any:
        """This rank's state, or that of `rank` among `ranks`. `device` is torch's map_location."""
        self._await_saves()
        key = self._key(name, rank, ranks)
        self._refresh(name)
        with (self.path / key).open("rb") as file:
            if file.read(len(_values.MAGIC)) != _values.MAGIC:
                file.seek(0)
                torch = importlib.import_module("torch")
                return torch.load(file, map_location=device, weights_only=not self._allow_pickle)
            file.seek(0)
            with contextlib.closing(_values.Decoder(self._allow_pickle, device)) as decoder:
                return decoder.decode(key, memoryview(file.read()))

    def _names(self, directory: str) -> builtins.list[str]:
        try:
            return os.listdir(self.path / directory)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _shards(self, name: str) -> builtins.list[re.Match[str]]:
        return [match for match in map(_SHARD.fullmatch, self._names(name)) if match]

    def _is_complete(self, name: str) -> bool:
        counts = Counter(int(shard[1]) for shard in self._shards(name))
        return any(ranks == found for ranks, found in counts.items())

    def list(self) -> builtins.list[str]:
        """The checkpoints that have every rank's file, by name, with step-9 before step-10."""
        self._await_saves()
        self._refresh()
        return sorted(filter(self._is_complete, self._names("")), key=_natural)

    def delete(self, name: str) -> None:
        """Removes every rank's file, and the directory unless it holds something else."""
        self._await_saves()
        self._refresh(_checked(name))
        keys = [f"{name}/{shard[0]}" for shard in self._shards(name)]
        self._client.remove(keys).check()
        self._unsynced.difference_update(keys)
        self._saved.discard(name)
        self._saving = [(key, job) for key, job in self._saving if key not in keys]
        try:
            (self.path / name).rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise
