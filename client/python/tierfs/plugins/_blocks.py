"""What the KV cache plug-ins share: names that keep formats apart, and calls that never raise."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tierfs import Buffers, Client, Results

logger = logging.getLogger("tierfs.plugins")

DEFAULT_TIMEOUT = 10.0
# Part of every namespace: raise it when a block's bytes come to mean something else.
_FORMAT = 1
_SECONDS_BETWEEN_WARNINGS = 10


def namespace(model: str, identity: Mapping[str, object]) -> str:
    """The directory for blocks whose meaning is fixed by the model and all of `identity`."""
    described = json.dumps([_FORMAT, model, identity], sort_keys=True, default=str)
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", model)[-80:].strip("-.") or "model"
    return f"{readable}-{hashlib.sha256(described.encode()).hexdigest()[:24]}"


class Block(NamedTuple):
    name: str
    memory: Buffers
    size: int


def _whole(blocks: Sequence[Block], results: Results) -> list[bool]:
    """Whether each block's file was found, with the block's size."""
    return [ok and size == b.size for b, ok, size in zip(blocks, results.ok, results.sizes)]


class BlockCache:
    """Blocks named by their content. Any trouble is a miss: an exception would end a thread that
    the engine never starts again.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._client = Client(path, timeout=timeout)
        self._quiet_until = 0.0

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        """Logs an exception and goes on after the `with` block."""
        try:
            yield
        except Exception as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                logger.warning("tierfs: treating blocks as not cached: %r", error)

    def exists(self, names: Sequence[str]) -> list[bool]:
        found = [False] * len(names)
        with self.forgiving():
            results = self._client.exists(names)
            found = list(results.ok)
            results.check()
        return found

    def load(self, blocks: Sequence[Block]) -> list[bool]:
        loaded = [False] * len(blocks)
        with self.forgiving():
            results = self._client.get_into([b.name for b in blocks], [b.memory for b in blocks])
            loaded = _whole(blocks, results)
            results.check()
        return loaded

    def store(self, blocks: Sequence[Block]) -> list[bool]:
        """Writes those that are absent, or whose file has the wrong size."""
        stored = [False] * len(blocks)
        with self.forgiving():
            present = self._client.exists([block.name for block in blocks])
            stored = _whole(blocks, present)
            new = {at: block for at, block in enumerate(blocks) if not stored[at]}
            results = self._client.put(
                [block.name for block in new.values()], [block.memory for block in new.values()]
            )
            for at, ok in zip(new, results.ok):
                stored[at] = ok
            results.check()
        return stored

    def clear(self, folder: str) -> None:
        with self.forgiving(), suppress(FileNotFoundError):
            names = os.listdir(os.path.join(self._client.path, folder))
            self._client.remove(f"{folder}/{name}" for name in names).check()

    def close(self) -> None:
        self._client.close()
