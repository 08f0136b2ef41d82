"""What became of each item of a batch."""

from __future__ import annotations

import enum
import errno
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Tier(enum.IntEnum):
    """Where bytes live."""

    NONE = 0
    MEMORY = 1
    DISK = 2
    REMOTE = 3


class Result(NamedTuple):
    """One item's outcome. It is true if the item succeeded."""

    error: int  #: 0, or an errno value; ENOENT is a miss
    size: int  #: of the file
    tier: Tier  #: that served a read

    def __bool__(self) -> bool:
        return self.error == 0

    @property
    def missing(self) -> bool:
        return self.error == errno.ENOENT


class Results:
    """A `Result` for each key of a batch, in order."""

    def __init__(
        self,
        keys: Sequence[Any],
        statuses: list[int],
        sizes: list[int],
        tiers: list[int],
        message: str,
    ) -> None:
        self._keys, self._statuses, self._tiers, self._message = keys, statuses, tiers, message
        self.sizes = sizes

    def __len__(self) -> int:
        return len(self._statuses)

    def __getitem__(self, index: int) -> Result:
        return Result(-self._statuses[index], self.sizes[index], Tier(self._tiers[index]))

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Results: {self._statuses.count(0)} of {len(self)} succeeded>"

    @property
    def ok(self) -> list[bool]:
        """Whether each item succeeded."""
        return [status == 0 for status in self._statuses]

    @property
    def leading(self) -> int:
        """How many items succeeded before the first that did not."""
        return next((at for at, status in enumerate(self._statuses) if status), len(self))

    def check(self, *, missing_ok: bool = True) -> Results:
        """Raises OSError for the first item that failed, or else returns the results."""
        for key, status in zip(self._keys, self._statuses):
            if status == -errno.ENOENT and not missing_ok:
                raise OSError(-status, os.strerror(-status), key)
            if status not in (0, -errno.ENOENT):
                raise OSError(-status, self._message or os.strerror(-status))
        return self
