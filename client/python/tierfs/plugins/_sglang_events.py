"""The KV events by which the SGLang plug-in tells routers which pages this node holds."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from sglang.srt.disaggregation.kv_events import BlockRemoved, StorageMedium

from tierfs.plugins._holdings import Holdings

# Routers take this medium for a tier of one worker. The events name no `ownership`, since routers
# skip those of an owner that they do not know.
_MEDIUM = StorageMedium.DISK.value


class Events:
    """Withdraws every page when `epoch()` changes. After a flush, routers forget all of a server's
    pages, and SGLang announces a page again only if it was withdrawn in between.
    """

    def __init__(self, path: str, epoch: Callable[[], object]) -> None:
        self._holdings: Holdings[int] = Holdings(path)
        self._current_epoch = epoch
        self._lock = threading.Lock()  # guards the next two, and keeps the events in order
        self._epoch = epoch()
        self._queue: list[Any] = []

    def _queue_removals(self) -> None:
        epoch = self._current_epoch()
        if epoch != self._epoch:
            self._epoch = epoch
            self._holdings.drop_all()
        self._queue += (BlockRemoved([page], _MEDIUM) for page in self._holdings.take_gone())

    def announce(self, stored: Mapping[str, Any], epoch: object) -> None:
        """`stored` has SGLang's BlockStored by file name, for a move that began in `epoch`."""
        with self._lock:
            self._queue_removals()
            for name, event in stored.items():
                if epoch == self._epoch and self._holdings.add(name, event.block_hashes[0]):
                    self._queue.append(msgspec.structs.replace(event, medium=_MEDIUM))

    def pending(self) -> int:
        with self._lock:
            self._queue_removals()
            return len(self._queue)

    def take(self) -> list[Any]:
        with self._lock:
            events, self._queue = self._queue, []
        return events

    def close(self) -> None:
        self._holdings.close()
