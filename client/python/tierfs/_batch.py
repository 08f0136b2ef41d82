"""An array of `struct tierfs_item`, filled and read a column at a time, which keeps loops in C."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Union

from tierfs._buffers import Address, Buffers, address_of
from tierfs.results import Results, Tier

Key = Union[str, bytes, os.PathLike[str]]

ITEM_SIZE = 80
# An item's fields, counted in 64-bit words, and then in 32-bit ones.
KEY, DATA, LENGTH, SEGMENTS, SEGMENT_COUNT, OFFSET, SIZE = range(7)
_STATUS, _TIER, _TARGET = 16, 17, 18
_WORDS, _HALVES = ITEM_SIZE // 8, ITEM_SIZE // 4


def key_list(keys: Iterable[Key]) -> list[Key]:
    if isinstance(keys, (str, bytes)):
        raise TypeError(f"expected a list of keys, not one key: write [{keys!r}]")
    return list(keys)


def _join(keys: Sequence[Any]) -> bytes:
    try:
        return os.fsencode("\0".join(keys))
    except TypeError:
        return b"\0".join(map(os.fsencode, keys))


class Batch:
    """Keeps alive all that its items point to."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self.keys = key_list(keys)
        self.count = len(self.keys)
        self._words = array("Q", bytes(ITEM_SIZE * self.count))
        self._halves = memoryview(self._words).cast("B").cast("i")
        self._buffers: list[object] = []
        self.address = self._words.buffer_info()[0]
        if self.keys:
            self._set_keys()

    def _set_keys(self) -> None:
        joined = _join(self.keys)
        names = joined.split(b"\0")
        if len(names) != self.count:
            raise ValueError("a key cannot hold a NUL byte")
        self._names = array("B", joined + b"\0")
        steps = [len(name) + 1 for name in names[:-1]]
        self.set(KEY, accumulate(steps, initial=self._names.buffer_info()[0]))

    def set(self, field: int, values: Iterable[int]) -> None:
        try:
            column = array("Q", values)
        except OverflowError:
            raise ValueError("offsets, sizes and addresses must be from 0 to 2**64 - 1") from None
        if len(column) != self.count:
            raise ValueError(f"got {len(column)} values for {self.count} keys: give one for each")
        if column:
            self._words[field::_WORDS] = column

    def get(self, field: int) -> list[int]:
        return self._words[field::_WORDS].tolist()

    def aimed_at(self, tier: Tier) -> Batch:
        self._halves[_TARGET::_HALVES] = array("i", [Tier(tier)]) * self.count
        return self

    def set_buffers(self, buffers: Iterable[Buffers], writable: bool) -> None:
        spans = [
            self._scatter(index, buffer, writable)
            if isinstance(buffer, (list, tuple)) and not isinstance(buffer, Address)
            else address_of(buffer, writable, self._buffers)
            for index, buffer in enumerate(buffers)
        ]
        self.set(DATA, [pointer for pointer, _ in spans])
        self.set(LENGTH, [length for _, length in spans])

    def _scatter(self, index: int, parts: Sequence[Buffers], writable: bool) -> tuple[int, int]:
        vectors = array("Q")
        for part in parts:
            vectors.extend(address_of(part, writable, self._buffers))
        self._buffers.append(vectors)
        if index < self.count:  # set() refuses the batch otherwise
            self._words[index * _WORDS + SEGMENTS] = vectors.buffer_info()[0]
            self._words[index * _WORDS + SEGMENT_COUNT] = len(parts)
        return 0, 0

    def drop_buffers(self) -> None:
        self._buffers.clear()

    def statuses(self) -> list[int]:
        return self._halves[_STATUS::_HALVES].tolist()

    def results(self, message: str) -> Results:
        tiers = self._halves[_TIER::_HALVES].tolist()
        return Results(self.keys, self.statuses(), self.get(SIZE), tiers, message)
