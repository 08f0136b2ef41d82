"""What became of each item of a batch."""

from __future__ import annotations

import enum
import errno
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload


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


def _warn_of_truth_test(subject: str) -> None:
    warnings.warn(
        f"{subject} is true even if every item failed: test .all_ok, or call .check()",
        RuntimeWarning,
        stacklevel=3,
    )


class _Successes(list[bool]):
    """A list that warns when its truth would hide a failure."""

    def __bool__(self) -> bool:
        if not all(self):
            _warn_of_truth_test("Results.ok, a list,")
        return len(self) > 0


class Results:
    """A `Result` for each key of a batch, in order. A slice is a `Results` too."""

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

    def __bool__(self) -> bool:
        _warn_of_truth_test("Results")
        return len(self) > 0

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> Results: ...
    def __getitem__(self, index: int | slice) -> Result | Results:
        if not isinstance(index, slice):
            return Result(-self._statuses[index], self.sizes[index], Tier(self._tiers[index]))
        # The message is about the batch's first error, and would be wrong for any other.
        positions = range(len(self))
        same_error = self._first_error(positions[index]) == self._first_error(positions)
        columns = self._keys[index], self._statuses[index], self.sizes[index], self._tiers[index]
        return Results(*columns, self._message if same_error else "")

    def _first_error(self, positions: range) -> int | None:
        return next((at for at in positions if self._statuses[at] not in (0, -errno.ENOENT)), None)

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Results: {self._statuses.count(0)} of {len(self)} succeeded>"

    @property
    def ok(self) -> list[bool]:
        """Whether each item succeeded."""
        return _Successes([status == 0 for status in self._statuses])

    @property
    def all_ok(self) -> bool:
        """Whether every item succeeded. A miss did not."""
        return not any(self._statuses)

    @property
    def leading(self) -> int:
        """How many items succeeded before the first that did not."""
        return next((at for at, status in enumerate(self._statuses) if status), len(self))

    def check(self, *, missing_ok: bool = True) -> Results:
        """Raises OSError for the first item that failed, or else returns the results.

        A miss counts only with `missing_ok=False`, and then raises FileNotFoundError.
        """
        for key, status in zip(self._keys, self._statuses):
            if status == 0 or (status == -errno.ENOENT and missing_ok):
                continue
            if status == -errno.ENOENT or not self._message:
                raise OSError(-status, os.strerror(-status), key)
            raise OSError(-status, self._message)
        return self
