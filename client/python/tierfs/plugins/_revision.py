"""Follows a directory's `revision` setting while an engine runs."""

from __future__ import annotations

import enum
import logging
import threading
import time
from typing import Union

from tierfs import Client

logger = logging.getLogger("tierfs.plugins")


class Unknown(enum.Enum):
    UNKNOWN = "unknown"


#: The daemon cannot say. A plug-in then neither loads nor stores.
UNKNOWN = Unknown.UNKNOWN
#: None is a directory without a revision.
Revision = Union[str, None, Unknown]

_POLL_SECONDS = 0.1
#: No answer is trusted for longer, so a change shows within this time or not at all.
MAX_AGE_SECONDS = 2.0


class RevisionFollower:
    """Asks the daemon from a thread of its own, over a connection of its own.

    A block's name must be fixed from `current()` when the engine hands the block over, and not
    when it is written: the revision may change while the write is queued.
    """

    def __init__(self, path: str) -> None:
        """Raises OSError if `path` is in no mount. Waits for the first answer, but not long."""
        self._client = Client(path, timeout=MAX_AGE_SECONDS)
        self._asking = threading.Lock()  # so that an earlier answer never replaces a later one
        self._answer: tuple[Revision, float] = UNKNOWN, float("-inf")  # and when it was asked for
        self._complained = False
        self._closed = threading.Event()
        self.refresh()
        self._thread = threading.Thread(target=self._poll, name="tierfs-revision", daemon=True)
        self._thread.start()

    def current(self) -> Revision:
        """Never blocks."""
        revision, asked_at = self._answer
        return revision if time.monotonic() - asked_at <= MAX_AGE_SECONDS else UNKNOWN

    def refresh(self) -> Revision:
        """Asks the daemon now. It may wait for seconds, so it is not for an engine's own thread."""
        with self._asking:
            asked_at = time.monotonic()
            try:
                self._accept(self._ask(), asked_at)
            except (OSError, ValueError) as error:  # the latter after close()
                self._complain(error)
                return UNKNOWN
            return self.current()

    def _ask(self) -> str | None:
        try:
            return self._client.revision()
        except FileNotFoundError:
            # The next store makes the directory again, but would not bring a revision back.
            if self._answer[0] is not None:
                raise
            return None

    def _accept(self, revision: str | None, asked_at: float) -> None:
        if revision != self._answer[0] or self._complained:
            logger.info("tierfs: the revision of %r is %r", self._client.path, revision)
        self._answer, self._complained = (revision, asked_at), False

    def _complain(self, error: Exception) -> None:
        if self.current() is UNKNOWN and not self._complained:
            self._complained = True
            logger.warning("tierfs: not caching while the revision is unknown: %r", error)

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self.refresh()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._client.close()
