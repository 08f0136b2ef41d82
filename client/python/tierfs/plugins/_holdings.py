"""The blocks that a plug-in has told routers this node holds."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from tierfs import Client, Tier

logger = logging.getLogger("tierfs.plugins")

Label = TypeVar("Label")

DEFAULT_CAPACITY = 200_000
_SWEEP_SECONDS, _BLOCKS_PER_SWEEP, _TIMEOUT = 0.5, 4096, 10


class Holdings(Generic[Label]):
    """Remembers each announced block by its file's name, with the label that BlockRemoved needs.

    The daemon reports no evictions, so a thread asks it about the blocks in turn. Past `capacity`,
    the block that was announced longest ago counts as gone: a router must not go on believing in
    a block that nobody watches. Only the constructor and close() wait for the daemon.
    """

    def __init__(self, path: str, capacity: int = DEFAULT_CAPACITY) -> None:
        self._client, self._capacity = Client(path, timeout=_TIMEOUT), capacity
        self._lock = threading.Lock()  # guards the next three
        self._held: OrderedDict[str, Label] = OrderedDict()  # the latest announcement comes last
        self._gone: dict[str, Label] = {}
        self._asking: set[str] = set()  # a new announcement takes a name out, and voids the answer
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tierfs-holdings", daemon=True)
        self._thread.start()

    def __contains__(self, name: str) -> bool:
        with self._lock:
            return name in self._held

    def add(self, name: str, label: Label) -> bool:
        """Call once the file is on this node. False if routers already believe that it is."""
        with self._lock:
            is_news = name not in self._held and name not in self._gone
            self._gone.pop(name, None)
            self._asking.discard(name)
            self._held[name] = label
            self._held.move_to_end(name)
            if len(self._held) > self._capacity:
                self._lose(next(iter(self._held)))
            return is_news

    def drop_all(self) -> None:
        """Counts every block as gone, as is right when the revision changes."""
        with self._lock:
            for name in list(self._held):
                self._lose(name)

    def has_gone(self) -> bool:
        with self._lock:
            return bool(self._gone)

    def take_gone(self) -> list[Label]:
        """The blocks that have left memory and disk since the last call. Each is given once."""
        with self._lock:
            gone, self._gone = self._gone, {}
        return list(gone.values())

    def _lose(self, name: str) -> None:
        self._asking.discard(name)
        self._gone[name] = self._held.pop(name)

    def _check(self, names: list[str]) -> None:
        with self._lock:
            self._asking = {name for name in names if name in self._held}
        # A daemon that does not answer has lost nothing by that, so other errors do not count.
        places = zip(names, self._client.locate(names))
        left = {name for name, at in places if at.missing or (at and at.tier == Tier.REMOTE)}
        with self._lock:
            for name in left & self._asking:
                self._lose(name)

    def _watch(self) -> None:
        due: list[str] = []
        while not self._closed.wait(_SWEEP_SECONDS):
            if not due:
                with self._lock:
                    due = list(self._held)
            names, due = due[:_BLOCKS_PER_SWEEP], due[_BLOCKS_PER_SWEEP:]
            try:
                self._check(names)
            except OSError as error:
                logger.debug("tierfs: cannot ask where the blocks are: %r", error)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._client.close()
